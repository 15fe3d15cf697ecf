//! The system calls that no safe wrapper offers. This is the project's only `unsafe` code.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::mount::{MountAttrFlags, MountPropagationFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Which side of [`fork_into_namespaces`] this process is.
pub(crate) enum Forked {
    /// The caller, with the id and a pidfd of the new process.
    Original(u32, OwnedFd),
    /// PID 1 of the new namespaces.
    Init,
}

/// Forks into new namespaces of every kind but mounts and time. The new process is a child of the
/// caller's parent, so the caller can exit and the daemon still reaps init.
///
/// The process must have one thread. The helper calls this before it does anything else.
pub(crate) fn fork_into_namespaces() -> io::Result<Forked> {
    let flags = libc::CLONE_NEWUSER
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
    Ok(Forked::Original(pid as u32, unsafe { OwnedFd::from_raw_fd(pidfd) }))
}

/// Forks, and gives the original process the id of the new one. Any other thread of the process
/// must do nothing but wait for this one.
pub(crate) fn fork() -> io::Result<Option<u32>> {
    // SAFETY: Such a thread holds no lock but the allocator's, which libc's `fork` takes care of.
    // nix's wrapper is unsafe too.
    let pid = check(unsafe { libc::fork() }.into())?;
    Ok((pid != 0).then_some(pid as u32))
}

/// Applies a seccomp filter to the calling thread.
pub(crate) fn filter(program: &[libc::sock_filter]) -> io::Result<()> {
    apply_filter(program, 0).map(drop)
}

/// Applies a seccomp filter, and gives the descriptor that gets the calls which it hands over.
pub(crate) fn filter_with_listener(program: &[libc::sock_filter]) -> io::Result<OwnedFd> {
    // With the second, a signal cannot restart a call that is already being carried out.
    let flags =
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    let fd = apply_filter(program, flags)?;
    // SAFETY: The kernel has just opened this descriptor for us, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

fn apply_filter(program: &[libc::sock_filter], flags: libc::c_ulong) -> io::Result<libc::c_long> {
    let len = program.len().try_into().map_err(io::Error::other)?;
    let program = libc::sock_fprog { len, filter: program.as_ptr().cast_mut() };
    // SAFETY: The kernel only reads the program, which outlives the call. seccompiler takes no
    // flags.
    check(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
    })
}

/// Has a held call and its answer switch threads directly. Before Linux 6.6 it does nothing.
pub(crate) fn wake_on_same_processor(listener: BorrowedFd<'_>) {
    const SYNC_WAKE_UP: u64 = 1;
    let request = libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS;
    // SAFETY: The request touches no memory. Neither nix nor rustix wraps it.
    unsafe { libc::ioctl(listener.as_raw_fd(), request, SYNC_WAKE_UP) };
}

/// Gives the calling thread, and those that it starts, a umask apart from the process's.
pub(crate) fn unshare_umask() -> io::Result<()> {
    // SAFETY: The call touches no memory. rustix's wrapper is unsafe for the sake of CLONE_FILES.
    check(unsafe { libc::unshare(libc::CLONE_FS) }.into()).map(drop)
}

/// Whether any process can still write to a file that is open for reading here, through a
/// descriptor or a mapping. The kernel grants a read lease only if none can. It tells nothing
/// about another user's file, or on a file system without leases.
pub fn has_writers(file: BorrowedFd<'_>) -> Option<bool> {
    const F_SETSIG: i32 = 10;
    let set = |request, value: i32| {
        // SAFETY: These requests take an integer and touch no memory. Neither nix nor rustix wraps them.
        check(unsafe { libc::fcntl(file.as_raw_fd(), request, value) }.into())
    };
    // A writer that comes during the lease has this process signalled. SIGIO would end it.
    set(F_SETSIG, libc::SIGURG).ok()?;
    match set(libc::F_SETLEASE, libc::F_RDLCK) {
        Ok(_) => set(libc::F_SETLEASE, libc::F_UNLCK).ok().map(|_| false),
        Err(error) => (error.kind() == io::ErrorKind::WouldBlock).then_some(true),
    }
}

/// Waits for a call on what [`filter_with_listener`] gave.
pub(crate) fn next_call(listener: BorrowedFd<'_>) -> io::Result<libc::seccomp_notif> {
    let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
    let mut call = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
    let request = libc::SECCOMP_IOCTL_NOTIF_RECV;
    // SAFETY: The request writes one `seccomp_notif`. Neither nix nor rustix wraps it.
    check(unsafe { libc::ioctl(listener.as_raw_fd(), request, &raw mut call) }.into())?;
    Ok(call)
}

/// Makes a call return `result`, which is negative for an error, or lets it `proceed` in the kernel.
pub(crate) fn answer_call(
    listener: BorrowedFd<'_>,
    id: u64,
    result: i32,
    proceed: bool,
) -> io::Result<()> {
    let flags = if proceed { libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32 } else { 0 };
    let answer =
        libc::seccomp_notif_resp { id, val: result.max(0).into(), error: result.min(0), flags };
    let request = libc::SECCOMP_IOCTL_NOTIF_SEND;
    // SAFETY: The request reads one `seccomp_notif_resp`. Neither nix nor rustix wraps it.
    check(unsafe { libc::ioctl(listener.as_raw_fd(), request, &raw const answer) }.into()).map(drop)
}

/// Moves `fd` into the process that made a call, and gives its number there.
///
/// The kernel could answer the call in the same step. But the caller would then run on while this
/// process still has the file open, and could neither execute it nor release a lock on it.
pub(crate) fn give_descriptor(
    listener: BorrowedFd<'_>,
    id: u64,
    fd: OwnedFd,
    close_on_exec: bool,
) -> io::Result<i32> {
    let answer = libc::seccomp_notif_addfd {
        id,
        flags: 0,
        srcfd: fd.as_raw_fd().cast_unsigned(),
        newfd: 0,
        newfd_flags: if close_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
    };
    let request = libc::SECCOMP_IOCTL_NOTIF_ADDFD;
    // SAFETY: The request reads one `seccomp_notif_addfd`. Neither nix nor rustix wraps it.
    check(unsafe { libc::ioctl(listener.as_raw_fd(), request, &raw const answer) }.into())
        .map(|number| number as i32)
}

/// Lets a stopped tracee go on untraced, with this signal or with 0 for none.
pub(crate) fn detach(tracee: i32, signal: i32) -> io::Result<()> {
    let (request, tracee) = (libc::PTRACE_DETACH as libc::c_long, libc::c_long::from(tracee));
    // SAFETY: The request touches no memory. nix's wrapper takes no real-time signal.
    check(unsafe {
        libc::syscall(libc::SYS_ptrace, request, tracee, 0usize, libc::c_long::from(signal))
    })
    .map(drop)
}

/// Sets an option of a TCP socket.
pub(crate) fn set_tcp_option(socket: BorrowedFd<'_>, name: i32, value: &[u8]) -> io::Result<()> {
    let (fd, length) = (socket.as_raw_fd(), value.len() as libc::socklen_t);
    // SAFETY: The kernel reads at most `length` bytes. No safe wrapper sets a signing key.
    let result =
        unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, name, value.as_ptr().cast(), length) };
    check(result.into()).map(drop)
}

/// Moves into a copy of the mount namespace.
pub(crate) fn unshare_mounts() -> io::Result<()> {
    // SAFETY: The call touches no memory. rustix's wrapper is unsafe for the sake of CLONE_FILES.
    check(unsafe { libc::unshare(libc::CLONE_NEWNS) }.into()).map(drop)
}

/// Makes the command's process write to a file after its fork. If that fails, it does not start.
pub(crate) fn write_before_exec(command: &mut Command, file: OwnedFd, bytes: &'static [u8]) {
    let write = move || Ok(rustix::io::write(&file, bytes).map(drop)?);
    // SAFETY: The closure makes one system call, and neither allocates nor locks. Nothing else
    // runs code between a fork and its exec.
    unsafe { command.pre_exec(write) };
}

/// Makes the command's process lead a new session, with this controlling terminal.
pub(crate) fn take_terminal_before_exec(command: &mut Command, terminal: OwnedFd) {
    let take = move || {
        rustix::process::setsid()?;
        Ok(rustix::process::ioctl_tiocsctty(&terminal)?)
    };
    // SAFETY: The closure makes two system calls, and neither allocates nor locks. Nothing else
    // runs code between a fork and its exec.
    unsafe { command.pre_exec(take) };
}

/// The version of Landlock that the kernel offers, or 0.
pub fn landlock_abi() -> u32 {
    const VERSION: u32 = 1;
    // SAFETY: With this flag the call touches no memory. The landlock crate tells the version only
    // to a process that it has restricted.
    let abi = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, VERSION) };
    abi.try_into().unwrap_or(0)
}

/// How far [`restrict_mount`] reaches.
#[derive(Clone, Copy)]
pub(crate) enum MountScope {
    One,
    Recursive,
}

/// Adds flags such as read-only to a mount, and makes it private: no later mount of the host's,
/// which would lack them, can appear below it.
pub(crate) fn restrict_mount(
    mount: BorrowedFd<'_>,
    flags: MountAttrFlags,
    reach: MountScope,
) -> io::Result<()> {
    // `struct mount_attr`: flags to set, flags to clear, propagation and a user namespace.
    let attributes: [u64; 4] =
        [flags.bits().into(), 0, MountPropagationFlags::PRIVATE.bits().into(), 0];
    let at = match reach {
        MountScope::One => libc::AT_EMPTY_PATH,
        MountScope::Recursive => libc::AT_EMPTY_PATH | libc::AT_RECURSIVE,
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

/// The supplementary groups that the peer of a Unix socket had when it connected.
pub fn peer_groups(socket: BorrowedFd<'_>) -> io::Result<Vec<u32>> {
    let mut groups = Vec::<libc::gid_t>::new();
    loop {
        let mut size = size_of_val(&groups[..]) as libc::socklen_t;
        // SAFETY: The kernel writes at most `size` bytes to the vector, which has that many, and
        // then `size` itself. Neither nix nor rustix wraps SO_PEERGROUPS.
        let result = check(libc::c_long::from(unsafe {
            let (fd, buffer) = (socket.as_raw_fd(), groups.as_mut_ptr().cast());
            libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERGROUPS, buffer, &raw mut size)
        }));
        let needed = size as usize / size_of::<libc::gid_t>();
        match result {
            Err(_) if needed > groups.len() => groups.resize(needed, 0),
            result => return result.map(|_| groups.into_iter().take(needed).collect()),
        }
    }
}

/// Takes descriptor 3, in which a service manager passes a socket. Call it first in `main`, before
/// anything in the process could own that number. A second call fails.
pub fn take_passed_descriptor() -> io::Result<OwnedFd> {
    const FIRST_PASSED: RawFd = 3;
    static TAKEN: AtomicBool = AtomicBool::new(false);
    if TAKEN.swap(true, Ordering::Relaxed) {
        return Err(io::Error::from_raw_os_error(libc::EBADF));
    }
    // SAFETY: The call touches no memory, and fails if the descriptor is not open.
    check(unsafe { libc::fcntl(FIRST_PASSED, libc::F_SETFD, libc::FD_CLOEXEC) }.into())?;
    // SAFETY: It is open and was inherited, so no value owns it, and this runs once.
    Ok(unsafe { OwnedFd::from_raw_fd(FIRST_PASSED) })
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
    register_for(fd, Interest::READABLE | Interest::WRITABLE)
}

pub(crate) fn register_for(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: The `AsyncFd` owns the descriptor, and no caller replaces it through `get_mut`.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

fn check(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Gives the heap's unused pages back. By itself, glibc returns only those at the heap's end.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: It takes the allocator's locks, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The system's allocator, which gives unused pages back whenever a very large block comes or goes.
///
/// Such a block cannot reuse the gaps between small ones. A turn with many files would otherwise
/// hold the memory of all its steps at once.
pub struct Allocator;

impl Allocator {
    /// Has large blocks mapped apart from the heap. By itself, glibc stops that once one is freed.
    pub fn configure() {
        #[cfg(target_env = "gnu")]
        // SAFETY: It only sets a number of the allocator's, under its lock.
        unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        }
    }

    fn release_for(size: usize) {
        if size >= 8 << 20 {
            release_free_memory();
        }
    }
}

// SAFETY: Every call is passed on unchanged, and the release does not allocate.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        Self::release_for(layout.size());
        // SAFETY: The caller's promises are those that this call needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: As above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        Self::release_for(size);
        // SAFETY: As above.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: As above.
        unsafe { System.dealloc(block, layout) };
        Self::release_for(layout.size());
    }
}
