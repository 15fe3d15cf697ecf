//! The part of a root that is the same in every sandbox, so that a spare helper can mount it in
//! advance.
//!
//! It holds only what is safe to show. Mounts that hide a host path belong to the plan, because
//! such a mount goes away when the host replaces that path.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::Interest;

use crate::plan::{Access, RootStep, StepKind};
use crate::sys;

/// Programs and libraries.
pub(crate) const SYSTEM: [&str; 8] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store"];

/// The parts of `/etc` that programs need and that hold no secrets. File modes are no guide,
/// because the sandbox's user may be root.
pub(crate) const ETC: [&str; 20] = [
    "/etc/alternatives",
    "/etc/ld.so.cache",
    "/etc/localtime",
    "/etc/os-release",
    "/etc/protocols",
    "/etc/services",
    "/etc/mime.types",
    "/etc/terminfo",
    "/etc/ssl/certs",
    "/etc/ssl/cert.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/pki/tls/cert.pem",
    "/etc/ssl/openssl.cnf",
    "/etc/ca-certificates/extracted",
    "/etc/pki/ca-trust/extracted",
    "/etc/pki/tls/certs",
    "/etc/crypto-policies",
    "/etc/fonts",
    "/etc/maven/m2.conf",
    "/etc/maven/logging",
];

pub(crate) const DEVICES: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];

const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

/// Parts of procfs that describe the host, most of them guarded only by being root's.
const PROC_MASKS: [&str; 10] = [
    "/proc/cmdline",
    "/proc/keys",
    "/proc/kcore",
    "/proc/kpagecgroup",
    "/proc/kpagecount",
    "/proc/kpageflags",
    "/proc/sched_debug",
    "/proc/slabinfo",
    "/proc/timer_list",
    "/proc/vmallocinfo",
];

/// The mounts that every sandbox starts with: system programs, parts of `/etc`, `/proc` and `/dev`.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct BaseRoot {
    pub entries: Vec<RootStep>,
    /// The device and inode of each source. A mount keeps showing a file that has been replaced.
    identities: Vec<Option<(u64, u64)>>,
}

impl BaseRoot {
    /// Looks at the host. It may block.
    pub(crate) fn now() -> Self {
        let mut base = Self::default();
        base.system();
        base.etc();
        base.kernel();
        base
    }

    /// The host's folders and files that it shows: each path inside, and its source.
    pub(crate) fn binds(&self) -> impl Iterator<Item = (&Path, &Path)> {
        self.entries.iter().filter_map(|RootStep { at, what }| match what {
            StepKind::Bind { source, .. } => Some((at.as_path(), source.as_path())),
            _ => None,
        })
    }

    fn add(&mut self, at: impl Into<PathBuf>, what: StepKind) {
        self.entries.push(RootStep { at: at.into(), what });
    }

    fn bind(&mut self, at: impl Into<PathBuf>, source: PathBuf) {
        self.identities.push(source.metadata().ok().map(|found| (found.dev(), found.ino())));
        self.add(at, StepKind::Bind { source, access: Access::ReadOnly });
    }

    fn system(&mut self) {
        for folder in SYSTEM.map(Path::new) {
            match folder.read_link() {
                Ok(to) => self.add(folder, StepKind::Link { to }),
                Err(_) if folder.is_dir() => self.bind(folder, folder.into()),
                Err(_) => {}
            }
        }
    }

    fn etc(&mut self) {
        self.add("/etc/mtab", StepKind::Link { to: "/proc/self/mounts".into() });
        // Distributions keep a part of each Java runtime here, under a name with its version.
        let names = std::fs::read_dir("/etc").into_iter().flatten().flatten();
        let java = names.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"java"));
        for path in ETC.map(PathBuf::from).into_iter().chain(java.map(|entry| entry.path())) {
            if let Ok(source) = path.canonicalize() {
                self.bind(path, source);
            }
        }
    }

    fn kernel(&mut self) {
        self.add("/proc", StepKind::Proc);
        for path in PROC_MASKS.into_iter().filter(|path| Path::new(path).exists()) {
            self.add(path, StepKind::Mask { content: String::new() });
        }
        for path in DEVICES.into_iter().filter(|path| Path::new(path).exists()) {
            self.add(path, StepKind::Device);
        }
        for (path, to) in DEVICE_LINKS {
            self.add(path, StepKind::Link { to: to.into() });
        }
        self.add("/dev/pts", StepKind::Terminals);
    }
}

/// Tells whether the daemon's mounts have changed since it was opened.
pub(crate) struct MountWatch(OwnedFd);

impl MountWatch {
    pub(crate) fn open() -> io::Result<Self> {
        Ok(Self(File::open("/proc/self/mountinfo")?.into()))
    }

    /// The kernel tells of a change only once, so this can be asked only once.
    pub(crate) fn saw_nothing(self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::PRI)], Some(&Timespec::default())) == Ok(0)
    }

    /// Resolves at the first change after this call.
    pub(crate) fn next_change() -> io::Result<impl Future<Output = ()>> {
        let table = sys::register_for(Self::open()?.0, Interest::PRIORITY)?;
        Ok(async move { drop(table.ready(Interest::PRIORITY).await) })
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[tokio::test]
    async fn a_watch_tells_of_a_mount_that_came_after_it() {
        const INSIDE: &str = "CAVVY_TEST_MOUNT_POINT";
        let Some(folder) = std::env::var_os(INSIDE) else {
            // The test runs itself again, in a mount namespace of its own.
            let folder = tempfile::tempdir().unwrap();
            let mut again = Command::new("unshare");
            again.args(["--map-root-user", "--mount"]).arg(std::env::current_exe().unwrap());
            again.arg("a_watch_tells_of_a_mount").env(INSIDE, folder.path());
            let report = String::from_utf8(again.output().unwrap().stdout).unwrap();
            return assert!(report.contains("ok. 1 passed"), "{report}");
        };
        assert!(MountWatch::open().unwrap().saw_nothing());
        let (before, change) = (MountWatch::open().unwrap(), MountWatch::next_change().unwrap());
        let flags = rustix::mount::MountFlags::empty();
        rustix::mount::mount("tmpfs", folder, "tmpfs", flags, None).unwrap();
        assert!(!before.saw_nothing());
        tokio::time::timeout(std::time::Duration::from_secs(60), change).await.unwrap();
    }
}
