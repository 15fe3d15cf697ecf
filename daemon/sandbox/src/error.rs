//! How building or driving a sandbox fails.

use std::fmt::Display;
use std::io;

use serde::{Deserialize, Serialize};

/// Why a sandbox could not be built or controlled.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A layer could not be applied, so nothing ran.
    #[error("cannot build the sandbox: {}; {}", obstacle.cause, obstacle.remedy)]
    Layer { layer: &'static str, obstacle: Obstacle },
    /// Only a sandbox with namespaces can do what was asked.
    #[error("isolation = \"landlock\" cannot {0}")]
    Unenforceable(String),
    /// Something else kept it from being built.
    #[error("cannot build the sandbox: {0}")]
    Build(String),
    /// The sandbox is sound, but the program did not start.
    #[error("cannot run {program}: {source}")]
    Spawn { program: String, source: io::Error },
    /// Init did not do what it was asked.
    #[error("lost control of the sandbox: {0}")]
    Control(#[from] io::Error),
}

/// Why something does not work on this machine, and what to do about it.
#[derive(Debug, Clone)]
pub struct Obstacle {
    pub cause: String,
    pub remedy: String,
}

impl Obstacle {
    pub(crate) fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { cause: cause.into(), remedy: remedy.into() }
    }
}

/// A failed step, as the helper reports it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub layer: Layer,
    /// What was being done, worded to follow "cannot".
    pub action: String,
    pub cause: String,
}

/// The part of the isolation that a failed step belongs to, which decides the remedy.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Layer {
    Namespaces,
    Root,
    Proc,
    Overlay,
    Privileges,
    Landlock,
    Seccomp,
    Supervisor,
}

impl Layer {
    pub(crate) fn failed<E: Display>(self, action: impl Display) -> impl FnOnce(E) -> Failure {
        move |cause| Failure { layer: self, action: action.to_string(), cause: cause.to_string() }
    }

    /// The name among [the layers](crate::Isolation::layers) that it belongs to.
    fn name(self) -> &'static str {
        match self {
            Self::Namespaces => "namespaces",
            Self::Root | Self::Proc | Self::Overlay => "root",
            Self::Privileges | Self::Supervisor => "init",
            Self::Landlock => "landlock",
            Self::Seccomp => "seccomp",
        }
    }

    fn remedy(self) -> String {
        let fixed = match self {
            Self::Namespaces | Self::Privileges => return crate::diagnosis::namespaces(),
            Self::Root => {
                "check that the path exists and that the daemon's user can reach it without \
                 root's privileges, and that no security module forbids mounts in a user namespace"
            }
            Self::Proc => {
                "the kernel refuses a new /proc while parts of the host's are covered: in Docker \
                 pass --security-opt systempaths=unconfined; under systemd drop \
                 ProtectKernelTunables, ProtectProc and ProcSubset"
            }
            Self::Overlay => {
                "a staged run needs overlayfs, a state folder outside the workdir on a file \
                 system with extended attributes, and no other mount inside the workdir"
            }
            Self::Landlock => {
                "cavvy needs Linux 5.19 or later with Landlock enabled: add `landlock` to the \
                 lsm= boot parameter"
            }
            Self::Supervisor => {
                "check that the state folder has room, and that the daemon does not run under \
                 another supervisor of system calls"
            }
            Self::Seccomp => "cavvy needs an x86-64 or arm64 kernel with CONFIG_SECCOMP_FILTER",
        };
        fixed.into()
    }
}

impl From<Failure> for Error {
    fn from(Failure { layer, action, cause }: Failure) -> Self {
        let obstacle = Obstacle::new(format!("cannot {action}: {cause}"), layer.remedy());
        Self::Layer { layer: layer.name(), obstacle }
    }
}
