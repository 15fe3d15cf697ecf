//! What the helper is told to do, as plain data.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// Everything that the helper needs to build a sandbox.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Plan {
    /// The new root's contents. Later entries lie on top of earlier ones.
    pub entries: Vec<Entry>,
    /// What Landlock lets processes read and execute.
    pub readable: Vec<PathBuf>,
    /// What Landlock lets them change.
    pub writable: Vec<PathBuf>,
    /// The workdir is setgid. Its folders inherit that bit, and tools that set a mode keep it.
    pub setgid: bool,
    /// A loopback port to listen on, on the daemon's behalf.
    pub listen: Option<u16>,
}

/// One step in building the root.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// The path inside the sandbox.
    pub at: PathBuf,
    pub what: What,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum What {
    /// A file or folder of the host, whose path has no links in it.
    Bind {
        source: PathBuf,
        access: Access,
    },
    /// A folder of the host whose changes go to a stage.
    Overlay {
        source: PathBuf,
        stage: Stage,
        access: Access,
    },
    /// The host's device of the same path.
    Device,
    /// An empty, writable folder in memory.
    Scratch {
        bytes: u64,
    },
    /// A new, read-only procfs that shows only the sandbox's processes.
    Proc,
    /// A private set of pseudo-terminals.
    Terminals,
    File {
        content: String,
    },
    Link {
        to: PathBuf,
    },
    /// Makes what is there a mount point, which cannot be renamed, removed or replaced.
    Pin,
    /// Pins what is there and makes it read-only.
    Freeze,
    /// Covers what is there with an empty folder, or with a file that has this content.
    Mask {
        content: String,
    },
}

/// Whether the sandbox may change something of the host's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    ReadOnly,
    Writable,
}

/// A file or folder of the host that appears in the sandbox.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mount {
    /// The canonical path on the host. A link in it stops the launch.
    pub source: PathBuf,
    /// The path inside the sandbox.
    pub target: PathBuf,
    pub access: Access,
}

impl Mount {
    pub fn read_only(source: impl Into<PathBuf>, target: impl Into<PathBuf>) -> Self {
        Self { source: source.into(), target: target.into(), access: Access::ReadOnly }
    }
}

/// Where an overlay keeps its changes: two canonical paths on one file system. `work` must be empty.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stage {
    pub upper: PathBuf,
    pub work: PathBuf,
}

/// A program to run in the sandbox. It gets exactly this environment.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Command {
    pub argv: Vec<String>,
    pub env: Vec<(String, String)>,
    pub cwd: PathBuf,
}
