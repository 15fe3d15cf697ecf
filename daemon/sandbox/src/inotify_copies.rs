//! Keeps a runtime's inotify instances open until it is dead.
//!
//! The last close of one waits for the kernel for 10 ms or more, which would be half of the time
//! that the runtime takes to go. This way the daemon makes that close, and no turn waits for it.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

/// How far it looks. What it misses, or may not copy, only makes the stop slower.
const MAX_CHILDREN: usize = 4;
const MAX_DESCRIPTORS: usize = 128;

/// Duplicates of the inotify descriptors of a sandbox's processes.
pub(crate) struct InotifyCopies(Vec<OwnedFd>);

impl InotifyCopies {
    /// Copies those of the processes that this init has started.
    pub(crate) fn below(init: u32) -> Self {
        let children = fs::read_to_string(format!("/proc/{init}/task/{init}/children"));
        let children = children.unwrap_or_default();
        let children = children.split_whitespace().take(MAX_CHILDREN);
        Self(children.filter_map(copies).flatten().collect())
    }

    /// Closes them, once their processes are gone.
    pub(crate) async fn close(self) {
        if self.0.is_empty() {
            return;
        }
        // A process can swap a descriptor just before it is copied. If that is a file of the
        // workdir, the tracker has to see it closed before the turn ends.
        let is_genuine = |fd: &OwnedFd| is_inotify(cavvy_beneath::proc_path(fd));
        let are_genuine = self.0.iter().all(is_genuine);
        let closing = tokio::task::spawn_blocking(move || drop(self));
        if !are_genuine {
            let _ = closing.await;
        }
    }
}

fn copies(pid: &str) -> Option<Vec<OwnedFd>> {
    let process = pidfd_open(Pid::from_raw(pid.parse().ok()?)?, PidfdFlags::empty()).ok()?;
    let open = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.take(MAX_DESCRIPTORS).flatten();
    let copy = |link: fs::DirEntry| {
        let number = link.file_name().to_str()?.parse().ok()?;
        pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).ok()
    };
    Some(open.filter(|link| is_inotify(link.path())).filter_map(copy).collect())
}

fn is_inotify(link: impl AsRef<Path>) -> bool {
    fs::read_link(link).is_ok_and(|target| target == Path::new("anon_inode:inotify"))
}
