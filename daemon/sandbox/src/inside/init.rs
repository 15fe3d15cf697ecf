//! PID 1 of a sandbox. It starts, reaps and pauses processes for the daemon, and returns when the
//! daemon's socket closes, which ends them all.
//!
//! `PR_SET_PDEATHSIG` would not do: it fires when the thread that spawned a process exits.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{WaitOptions, wait};

use super::freezer::Freezer;
use super::processes;
use crate::channel::{self, Namespace, Reply, Request};
use crate::plan::Command;
use crate::sys;

/// The pipes that want an exit code, by process id.
type Watched = HashMap<u32, OwnedFd>;

pub(super) fn serve(daemon: BorrowedFd<'_>, mut freezer: Option<Freezer>) -> io::Result<()> {
    let children = SigSet::from(Signal::SIGCHLD);
    children.thread_set_mask()?;
    let signals = SignalFd::with_flags(&children, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    let mut watched = Watched::new();
    loop {
        while signals.read_signal()?.is_some() {}
        reap(&mut watched);
        let mut fds = [PollFd::new(&daemon, PollFlags::IN), PollFd::new(&signals, PollFlags::IN)];
        match poll(&mut fds, None) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        if fds[0].revents().is_empty() {
            continue;
        }
        let (request, fds) = channel::receive(daemon)?;
        send_answer(daemon, answer(request, fds, &mut watched, freezer.as_mut()))?;
    }
}

pub(super) fn send_answer(
    daemon: BorrowedFd<'_>,
    answer: io::Result<Option<OwnedFd>>,
) -> io::Result<()> {
    match answer {
        Ok(fd) => channel::send(daemon, &Reply::Done, fd.as_ref().map(AsFd::as_fd).as_slice()),
        Err(error) => {
            channel::send(daemon, &Reply::Errno(error.raw_os_error().unwrap_or(libc::EINVAL)), &[])
        }
    }
}

pub(super) fn answer(
    request: Request,
    fds: Vec<OwnedFd>,
    watched: &mut Watched,
    freezer: Option<&mut Freezer>,
) -> io::Result<Option<OwnedFd>> {
    match request {
        Request::Spawn(command) => spawn(&command, fds, watched, freezer.as_deref())?,
        Request::Socket { ipv6 } => {
            let family = if ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            return Ok(Some(socket_with(family, SocketType::STREAM, flags, None)?));
        }
        Request::Open(path) => {
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
            return Ok(Some(rustix::fs::open(path, flags, Mode::empty())?));
        }
        Request::Namespace(kind) => {
            let link = match kind {
                Namespace::User => "/proc/self/ns/user",
                Namespace::Mount => "/proc/self/ns/mnt",
            };
            return Ok(Some(std::fs::File::open(link)?.into()));
        }
        Request::Pause => freezer.map_or_else(processes::pause, Freezer::freeze)?,
        Request::Resume => freezer.map_or_else(processes::resume, Freezer::thaw)?,
        Request::Clear => processes::clear()?,
        Request::MountBase { .. } | Request::Build { .. } | Request::Confine(_) => {
            return Err(Errno::INVAL.into());
        }
    }
    Ok(None)
}

fn spawn(
    command: &Command,
    fds: Vec<OwnedFd>,
    watched: &mut Watched,
    freezer: Option<&Freezer>,
) -> io::Result<()> {
    let [stdin, stdout, stderr, exit] = <[OwnedFd; 4]>::try_from(fds).map_err(|_| Errno::BADF)?;
    let (program, arguments) = command.argv.split_first().ok_or(Errno::INVAL)?;
    let start = |file: &Path| {
        let mut child = std::process::Command::new(file);
        if rustix::termios::isatty(&stdin) {
            sys::take_terminal_before_exec(&mut child, stdin.try_clone()?);
        } else if !rustix::process::getpid().is_init() {
            // Only PID 1 is deaf to the `kill 0` with which scripts clean up.
            child.process_group(0);
        }
        if let Some(freezer) = freezer {
            freezer.admit(&mut child)?;
        }
        child
            .arg0(program)
            .args(arguments)
            .env_clear()
            .envs(command.env.iter().map(|(name, value)| (name, value)))
            .current_dir(&command.cwd)
            .stdin(stdin.try_clone()?)
            .stdout(stdout.try_clone()?)
            .stderr(stderr.try_clone()?)
            .spawn()
    };
    // A child inherits the signal mask. A SIGCHLD that is lost meanwhile does no harm, because
    // the loop reaps before it waits.
    let children = SigSet::from(Signal::SIGCHLD);
    children.thread_unblock()?;
    // To search, the standard library has to copy this process. So the likely file is tried first.
    let child = match first_on_path(program, command).map(|file| start(&file)) {
        Some(Ok(child)) => Ok(child),
        Some(Err(_)) | None => start(program.as_ref()),
    };
    children.thread_block()?;
    watched.insert(child?.id(), exit);
    Ok(())
}

fn first_on_path(program: &str, command: &Command) -> Option<PathBuf> {
    let path = command.env.iter().rfind(|(name, _)| name == "PATH");
    let (_, folders) = path.filter(|_| !program.contains('/'))?;
    let mut files = folders.split(':').map(|folder| command.cwd.join(folder).join(program));
    files.find(|file| file.symlink_metadata().is_ok())
}

pub(super) fn reap(watched: &mut Watched) {
    while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
        if let Some(signal) = status.stopping_signal() {
            // It has asked its parent to trace it. The trap that follows an `exec` is for a debugger.
            let _ = sys::detach(pid.as_raw_pid(), if signal == libc::SIGTRAP { 0 } else { signal });
        } else if let Some(pipe) = watched.remove(&pid.as_raw_pid().unsigned_abs()) {
            // The daemon may have stopped listening for this one.
            let _ = rustix::io::write(pipe, &status.as_raw().to_le_bytes());
        }
    }
}
