//! The weaker mode for hosts without user namespaces: the daemon's side of it.
//!
//! Nothing can be mounted, so `grants` turns a [`Spec`](crate::Spec) into Landlock rules on the
//! host's own paths, or refuses it, and `private_dirs` is a real folder that stands for
//! [`OWN`](crate::OWN). `loopback` stands for a network namespace. The other side is
//! `inside::landlock_init`.

mod loopback;
mod path_rules;
mod private_dirs;

use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub(crate) use self::loopback::Loopback;
pub(crate) use self::path_rules::{PathRules, Right};
pub(crate) use self::private_dirs::PrivateDirs;
pub use self::private_dirs::relocate;
use crate::error::{Error, Obstacle};
use crate::layout::Spec;
use crate::plan::WorkdirView;

/// Linux 6.12. Without its scope for signals, a sandbox could kill any process of the user's.
const LEAST_ABI: u32 = 6;

/// The kernel mechanism that isolates a sandbox.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Isolation {
    #[default]
    Namespaces,
    Landlock,
}

impl Isolation {
    /// The layers that every such sandbox has. If one cannot be applied, nothing runs.
    pub fn layers(self) -> &'static [&'static str] {
        match self {
            Self::Namespaces => &["namespaces", "root", "landlock", "seccomp", "init"],
            Self::Landlock => &["landlock", "seccomp", "init"],
        }
    }
}

/// Everything that the helper needs to build a sandbox without namespaces.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct LandlockPlan {
    pub grants: PathRules,
    pub private_dirs: PrivateDirs,
    pub loopback: Loopback,
    /// The workdir is setgid.
    pub setgid: bool,
    pub workdir_views: Vec<WorkdirView>,
}

impl LandlockPlan {
    /// It looks at the host, and may block.
    pub(crate) fn of(spec: &Spec, own: PathBuf) -> Result<Self, Error> {
        let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
        check_kernel(crate::landlock_abi(), scope.unwrap_or_default().trim())?;
        let workdir = rustix::fs::stat(&spec.workdir.source).map_err(io::Error::from)?;
        let grants = PathRules::of(spec, &own).map_err(Error::Unenforceable)?;
        let loopback = Loopback::random()?;
        loopback.socket().map_err(|error| Error::Layer {
            layer: "seccomp",
            obstacle: Obstacle::new(
                format!("cannot sign a sandbox's TCP connections: {error}"),
                "isolation = \"landlock\" needs a kernel with CONFIG_TCP_MD5SIG, outside FIPS mode",
            ),
        })?;
        let setgid = workdir.st_mode & libc::S_ISGID != 0;
        Ok(Self {
            grants,
            private_dirs: PrivateDirs::of(spec, own),
            loopback,
            setgid,
            workdir_views: spec.workdir_views(),
        })
    }
}

fn check_kernel(abi: u32, ptrace_scope: &str) -> Result<(), Error> {
    let (layer, cause, remedy) = if abi < LEAST_ABI {
        (
            "landlock",
            format!("the kernel's Landlock has ABI {abi}, which cannot confine signals"),
            "isolation = \"landlock\" needs Linux 6.12 or later, with `landlock` in the lsm= boot \
             parameter",
        )
    } else if matches!(ptrace_scope, "2" | "3") {
        (
            "seccomp",
            "Yama keeps init from reading the arguments of the calls that it answers".into(),
            "isolation = \"landlock\" needs the sysctl kernel.yama.ptrace_scope at 0 or 1",
        )
    } else {
        return Ok(());
    };
    Err(Error::Layer { layer, obstacle: Obstacle::new(cause, remedy) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_that_cannot_enforce_the_mode_is_refused_with_the_cure() {
        let refusal = |abi, scope| check_kernel(abi, scope).unwrap_err().to_string();
        assert!(refusal(5, "1").contains("Linux 6.12"));
        assert!(refusal(6, "2").contains("ptrace_scope"));
        assert!(check_kernel(6, "1").is_ok() && check_kernel(9, "").is_ok());
    }
}
