//! PID 1 of a sandbox. It starts, reaps and pauses processes for the daemon, and returns when the
//! daemon's socket closes, which ends them all.
//!
//! `PR_SET_PDEATHSIG` would not do: it fires when the thread that spawned a process exits.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{WaitOptions, wait};

use super::processes;
use crate::channel::{self, Reply, Request};
use crate::plan::Command;

/// The pipes that want an exit code, by process id.
type Watched = HashMap<u32, OwnedFd>;

pub(super) fn serve(daemon: BorrowedFd<'_>) -> io::Result<()> {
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
        match answer(request, fds, &mut watched) {
            Ok(fd) => channel::send(daemon, &Reply::Done, fd.as_ref().map(AsFd::as_fd).as_slice())?,
            Err(error) => channel::send(
                daemon,
                &Reply::Errno(error.raw_os_error().unwrap_or(libc::EINVAL)),
                &[],
            )?,
        }
    }
}

fn answer(
    request: Request,
    fds: Vec<OwnedFd>,
    watched: &mut Watched,
) -> io::Result<Option<OwnedFd>> {
    match request {
        Request::Spawn(command) => spawn(&command, fds, watched)?,
        Request::Socket => {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            return Ok(Some(socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?));
        }
        Request::Open(path) => {
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
            return Ok(Some(rustix::fs::open(path, flags, Mode::empty())?));
        }
        Request::Mapped => {
            // What init itself started is a runtime. Its list is long, and has no workdir's files.
            let paths = processes::shared_mappings(|pid| watched.contains_key(&pid))?;
            return channel::memory_file(&paths).map(Some);
        }
        Request::Pause => processes::pause()?,
        Request::Resume => processes::resume()?,
        Request::Build(_) => return Err(Errno::INVAL.into()),
    }
    Ok(None)
}

fn spawn(command: &Command, fds: Vec<OwnedFd>, watched: &mut Watched) -> io::Result<()> {
    let [stdin, stdout, stderr, exit] = <[OwnedFd; 4]>::try_from(fds).map_err(|_| Errno::BADF)?;
    let (program, arguments) = command.argv.split_first().ok_or(Errno::INVAL)?;
    // A child inherits the signal mask. A SIGCHLD that is lost meanwhile does no harm, because
    // the loop reaps before it waits.
    let children = SigSet::from(Signal::SIGCHLD);
    children.thread_unblock()?;
    let child = std::process::Command::new(program)
        .args(arguments)
        .env_clear()
        .envs(command.env.iter().map(|(name, value)| (name, value)))
        .current_dir(&command.cwd)
        .stdin(stdin)
        .stdout(stdout)
        .stderr(stderr)
        .spawn();
    children.thread_block()?;
    watched.insert(child?.id(), exit);
    Ok(())
}

fn reap(watched: &mut Watched) {
    while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
        if let Some(pipe) = watched.remove(&pid.as_raw_pid().unsigned_abs()) {
            // The daemon may have stopped listening for this one.
            let _ = rustix::io::write(pipe, &status.as_raw().to_le_bytes());
        }
    }
}
