//! The system calls that no safe wrapper offers. This is the project's only `unsafe` code.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::mount::MountAttrFlags;
use tokio::io::unix::AsyncFd;

/// Which side of [`fork_into_namespaces`] this process is.
pub(crate) enum Forked {
    /// The caller, with a pidfd of the new process.
    Original(OwnedFd),
    /// PID 1 of the new namespaces.
    Init,
}

/// Forks into new namespaces of every kind but time. The new process is a child of the caller's
/// parent, so the caller can exit and the daemon still reaps init.
///
/// The process must have one thread. The helper calls this before it does anything else.
pub(crate) fn fork_into_namespaces() -> io::Result<Forked> {
    let flags = libc::CLONE_NEWUSER
        | libc::CLONE_NEWNS
        | libc::CLONE_NEWPID
        | libc::CLONE_NEWNET
        | libc::CLONE_NEWIPC
        | libc::CLONE_NEWUTS
        | libc::CLONE_NEWCGROUP
        | libc::CLONE_PARENT
        | libc::CLONE_PIDFD
        | libc::SIGCHLD;
    let mut pidfd: RawFd = -1;
    // SAFETY: With no stack and no CLONE_VM this is a fork, and with one thread no lock is held
    // in the copy. The kernel writes one int through the third argument, which is `parent_tid`
    // on x86-64 and arm64. libc's `fork` takes no flags and its `clone` needs a second stack.
    let pid = check(unsafe {
        libc::syscall(
            libc::SYS_clone,
            flags as libc::c_long,
            0usize,
            &raw mut pidfd,
            0usize,
            0usize,
        )
    })?;
    if pid == 0 {
        return Ok(Forked::Init);
    }
    // SAFETY: The kernel has just opened this descriptor for us, and nothing else owns it.
    Ok(Forked::Original(unsafe { OwnedFd::from_raw_fd(pidfd) }))
}

/// How far [`restrict_mount`] reaches.
#[derive(Clone, Copy)]
pub(crate) enum Reach {
    One,
    Recursive,
}

/// Adds flags such as read-only to a mount.
pub(crate) fn restrict_mount(
    mount: BorrowedFd<'_>,
    flags: MountAttrFlags,
    reach: Reach,
) -> io::Result<()> {
    // `struct mount_attr`: flags to set, flags to clear, propagation and a user namespace.
    let attributes: [u64; 4] = [flags.bits().into(), 0, 0, 0];
    let at = match reach {
        Reach::One => libc::AT_EMPTY_PATH,
        Reach::Recursive => libc::AT_EMPTY_PATH | libc::AT_RECURSIVE,
    };
    // SAFETY: The path and the attributes outlive the call, and the kernel only reads the size
    // given. Neither nix nor rustix wraps `mount_setattr`.
    check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            at,
            attributes.as_ptr(),
            size_of_val(&attributes),
        )
    })
    .map(drop)
}

/// Brings up the loopback interface of the namespace that `socket` belongs to.
pub(crate) fn raise_loopback(socket: BorrowedFd<'_>) -> io::Result<()> {
    let mut name = [0; libc::IFNAMSIZ];
    name[..2].copy_from_slice(&[b'l' as libc::c_char, b'o' as libc::c_char]);
    let flags = (libc::IFF_UP | libc::IFF_LOOPBACK | libc::IFF_RUNNING) as libc::c_short;
    let request = libc::ifreq {
        ifr_name: name,
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: flags },
    };
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`, which outlives the call. No safe wrapper sets an
    // interface's flags.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) }.into())
        .map(drop)
}

/// Closes every descriptor but the standard three. Call it first in `main`, before anything in
/// the process owns one.
pub fn close_inherited_descriptors() -> io::Result<()> {
    // SAFETY: The call touches no memory, and at the start of `main` no value owns any of these
    // descriptors. Neither nix nor rustix wraps `close_range`.
    check(unsafe { libc::syscall(libc::SYS_close_range, 3u32, u32::MAX, 0u32) }).map(drop)
}

/// Undoes the "ignore" dispositions that survive `exec`, such as those of `nohup`.
pub(crate) fn reset_signals() {
    for signal in (1..32).filter(|&signal| signal != libc::SIGPIPE) {
        // SAFETY: The default disposition runs no code of ours. nix's wrapper is unsafe too.
        // The call fails only for SIGKILL and SIGSTOP, which cannot have been ignored.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

/// Lets tokio wait on a descriptor of a kind that it has no type for, such as a pidfd.
pub(crate) fn register(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: The `AsyncFd` owns the descriptor, and no caller replaces it through `get_mut`.
    Ok(unsafe { AsyncFd::register(fd) }?)
}

fn check(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
