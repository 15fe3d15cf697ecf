//! The files that a runtime finds in its home, and loads by itself.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

/// What a runtime gets of the user's and the repository's set-up. Paths start at its home.
#[derive(Debug, Default, PartialEq)]
pub struct Sources {
    /// The agent cannot change these, so it cannot add a hook that no policy would judge.
    pub read_only: BTreeMap<PathBuf, Entry>,
    pub texts: BTreeMap<PathBuf, String>,
    /// What passes of the settings of a runtime whose only file of settings is cavvy's.
    pub settings: Map<String, Value>,
    /// The rules of `permissions.ask`, for which Claude Code's interface shows its own question.
    pub ask_rules: Vec<String>,
    /// Whether there is anything for its tool that loads a skill.
    pub has_skills: bool,
    /// The names that may follow `/` at the start of a prompt.
    pub commands: BTreeSet<String>,
    /// The files, or parts of them, that would run a program or get round the sandbox's rules.
    pub left_out: Vec<String>,
}

/// One of the read-only files of [`Sources`].
#[derive(Debug, PartialEq)]
pub enum Entry {
    File {
        bytes: Vec<u8>,
        is_executable: bool,
    },
    /// A link to this path in the sandbox.
    Link(PathBuf),
    Folder,
}

impl Entry {
    pub(super) fn text(text: String) -> Self {
        Self::File { bytes: text.into(), is_executable: false }
    }
}

impl Sources {
    /// Writes the read-only files into an empty folder, and returns the paths to mount from there.
    pub fn write(&self, root: &Path) -> io::Result<BTreeSet<PathBuf>> {
        // Every folder comes before any link, so that nothing is made through one.
        for (path, entry) in &self.read_only {
            let folder = if *entry == Entry::Folder { Some(&**path) } else { path.parent() };
            std::fs::create_dir_all(root.join(folder.unwrap_or(path)))?;
        }
        for (path, entry) in &self.read_only {
            let made = match entry {
                Entry::Folder => Ok(()),
                Entry::Link(target) => std::os::unix::fs::symlink(target, root.join(path)),
                Entry::File { bytes, is_executable } => {
                    let mut options = std::fs::File::options();
                    options.write(true).create_new(true).mode(if *is_executable {
                        0o755
                    } else {
                        0o644
                    });
                    options.open(root.join(path)).and_then(|mut file| file.write_all(bytes))
                }
            };
            // One skill's file may have the path of another's folder.
            made.or_else(|error| {
                (error.kind() == ErrorKind::AlreadyExists).then_some(()).ok_or(error)
            })?;
        }
        // Each is a name in a runtime's own folder, which has to stay writable.
        let top = |path: &PathBuf| {
            path.iter().take(2 + usize::from(path.starts_with(".config"))).collect()
        };
        Ok(self.read_only.keys().map(top).collect())
    }
}
