//! How building or driving a sandbox fails.

use std::fmt::Display;
use std::io;

use serde::{Deserialize, Serialize};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A layer could not be applied, so nothing ran.
    #[error("cannot build the sandbox: {0}")]
    Build(String),
    /// The sandbox is sound, but the program did not start.
    #[error("cannot run {program}: {source}")]
    Spawn { program: String, source: io::Error },
    /// Init did not do what it was asked.
    #[error("lost control of the sandbox: {0}")]
    Control(#[from] io::Error),
}

/// A failed step, as the helper reports it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub layer: Layer,
    /// What was being done, worded to follow "cannot".
    pub action: String,
    pub cause: String,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Layer {
    Namespaces,
    Root,
    Proc,
    Overlay,
    Privileges,
    Landlock,
    Seccomp,
}

impl Layer {
    pub(crate) fn failed<E: Display>(self, action: impl Display) -> impl FnOnce(E) -> Failure {
        move |cause| Failure { layer: self, action: action.to_string(), cause: cause.to_string() }
    }

    fn remedy(self) -> &'static str {
        match self {
            Self::Namespaces | Self::Privileges => {
                "cavvy needs unprivileged user namespaces: check that the sysctl \
                 user.max_user_namespaces is above 0 and kernel.unprivileged_userns_clone is 1; \
                 on Ubuntu 24.04 and later, give cavvyd an AppArmor profile with `userns,`; in \
                 Docker, use a seccomp and AppArmor profile that allow them"
            }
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
            Self::Seccomp => "cavvy needs an x86-64 or arm64 kernel with CONFIG_SECCOMP_FILTER",
        }
    }
}

impl From<Failure> for Error {
    fn from(Failure { layer, action, cause }: Failure) -> Self {
        Self::Build(format!("cannot {action}: {cause}; {}", layer.remedy()))
    }
}
