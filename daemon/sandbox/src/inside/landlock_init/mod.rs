//! The init of a sandbox that has no namespaces.
//!
//! It cannot be PID 1, so it stays outside the sandbox's Landlock domain, where no signal from
//! inside reaches it, in a wider domain that lets its own signals reach nothing else. As a
//! subreaper it is the ancestor of all that runs. Its broker answers the calls that Landlock cannot judge.
//!
//! Commands come from its one child, the starter, so that they share a domain and a filter. They
//! can signal the starter. Whichever of the two loses the other kills everything.

mod filter;
mod rulesets;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::mpsc;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process;
use rustix::thread::CapabilitySet;

use super::broker::sockets::Sockets;
use super::broker::workdir::Workdir;
use super::broker::{self, DaemonSockets, LandlockMode, Mode};
use super::freezer::Freezer;
use super::{init, processes, seccomp, terminals};
use crate::channel::{self, Reply, Request};
use crate::error::{Failure, Layer};
use crate::landlock_mode::LandlockPlan;
use crate::{Isolation, sys};

struct LandlockInit<'a> {
    daemon: BorrowedFd<'a>,
    starter: OwnedFd,
    starter_pid: u32,
    freezer: Option<Freezer>,
    paused: bool,
}

pub(super) fn serve(daemon: BorrowedFd<'_>) -> io::Result<()> {
    let (Request::Confine(plan), mut cgroup) = channel::receive(daemon)? else {
        return Err(io::Error::other("the first request was not a plan"));
    };
    // Threads inherit this mask, and the starter sets its own.
    let signals =
        SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_set_mask()?;
    let outcome = match build(&plan, DaemonSockets::take(&mut cgroup, &plan.workdir_views)) {
        Ok((starter, starter_pid)) => {
            let freezer = Freezer::of(cgroup);
            LandlockInit { daemon, starter, starter_pid, freezer, paused: false }.watch(&signals)
        }
        Err(failure) => channel::send(daemon, &Reply::Unbuilt(failure), &[]),
    };
    // This fails if the build did not get as far as the scope, and then nothing has run.
    let _ = processes::clear();
    plan.private_dirs.remove().and(outcome)
}

/// Gives the socket to the starter, and its id.
fn build(plan: &LandlockPlan, daemon: DaemonSockets) -> Result<(OwnedFd, u32), Failure> {
    super::drop_privileges(None, CapabilitySet::empty()).map_err(failed("drop privileges"))?;
    plan.private_dirs.create().map_err(failed("create the sandbox's own folder"))?;
    processes::adopt(rulesets::outer).map_err(Layer::Landlock.failed("confine init's signals"))?;
    let (plan, (report, built)) = (plan.clone(), mpsc::sync_channel(1));
    // Landlock confines only this thread, with the threads and processes that it starts.
    let be_broker = move || match confine(&plan, daemon.writes) {
        Ok((starter, listener, workdir)) => {
            let (writable, sockets) = (plan.grants.writable(), Sockets::new(plan.loopback));
            let mode = Mode::Landlock(LandlockMode { writable, sockets });
            broker::serve(listener, workdir, mode, daemon.refusals, |started| {
                let started = started.map_err(failed("answer the sandbox's system calls"));
                drop(report.send(started.map(|()| starter)));
            });
        }
        Err(failure) => drop(report.send(Err(failure))),
    };
    std::thread::Builder::new().spawn(be_broker).map_err(failed("start a thread"))?;
    built.recv().map_err(Layer::Supervisor.failed("start a thread"))?
}

/// Gives the starter, the descriptor on which the sandbox's calls arrive, and the way to the daemon.
fn confine(
    plan: &LandlockPlan,
    writes: Option<OwnedFd>,
) -> Result<((OwnedFd, u32), OwnedFd, Workdir), Failure> {
    rulesets::files(&plan.grants).map_err(Layer::Landlock.failed("apply Landlock"))?;
    let starter = fork_starter(plan).map_err(failed("start a process"))?;
    let listener = match channel::receive(&starter.0).map_err(failed("start a process"))? {
        (Reply::Unbuilt(failure), _) => return Err(failure),
        (_, mut fds) => channel::expected(fds.pop()).map_err(failed("start a process"))?,
    };
    let workdir = Workdir::open(&plan.workdir_views, writes);
    Ok((starter, listener, workdir.map_err(failed("open the workdir"))?))
}

fn failed(action: &str) -> impl FnOnce(io::Error) -> Failure {
    Layer::Supervisor.failed(action)
}

fn fork_starter(plan: &LandlockPlan) -> io::Result<(OwnedFd, u32)> {
    let (ours, theirs) = channel::pair()?;
    if let Some(pid) = sys::fork()? {
        return Ok((ours, pid));
    }
    drop(ours);
    let _ = be_starter(theirs.as_fd(), plan);
    let _ = processes::clear();
    std::process::exit(1)
}

/// Returns when init has gone.
fn be_starter(supervisor: BorrowedFd<'_>, plan: &LandlockPlan) -> io::Result<()> {
    // The daemon's socket is not for the inside.
    nix::unistd::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    rustix::thread::set_name(c"cavvy-starter")?;
    // It has to see init's end even during a pause.
    process::set_parent_process_death_signal(Some(process::Signal::CONT))?;
    let confined = rulesets::inner()
        .map_err(Layer::Landlock.failed("apply Landlock"))
        .and_then(|()| seccomp::restrict(plan.setgid))
        .and_then(|()| {
            sys::filter(&filter::program())
                .and_then(|()| broker::filter::apply(Isolation::Landlock))
                .map_err(failed("supervise system calls"))
        });
    match confined {
        Ok(listener) => channel::send(supervisor, &Reply::Done, &[listener.as_fd()])?,
        Err(failure) => return channel::send(supervisor, &Reply::Unbuilt(failure), &[]),
    }
    init::serve(supervisor, None)
}

impl LandlockInit<'_> {
    /// Returns when the sandbox has to end. It never waits for the starter alone.
    fn watch(&mut self, signals: &SigSet) -> io::Result<()> {
        let signals = SignalFd::with_flags(signals, SfdFlags::SFD_NONBLOCK)?;
        channel::send(self.daemon, &Reply::Done, &[])?;
        loop {
            while let Some(signal) = signals.read_signal()? {
                if signal.ssi_signo != Signal::SIGCHLD as u32 {
                    return Ok(());
                }
            }
            init::reap(&mut Default::default());
            if !self.paused && processes::is_stopped_child(self.starter_pid) {
                return Ok(());
            }
            let fds = [self.starter.as_fd(), self.daemon, signals.as_fd()];
            let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            match poll(&mut fds, None) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            let [starter, daemon, _] = fds.map(|fd| !fd.revents().is_empty());
            if starter {
                let (reply, _): (Reply, _) = channel::receive(&self.starter)?;
                channel::send(self.daemon, &reply, &[])?;
            } else if daemon {
                self.answer()?;
            }
        }
    }

    fn answer(&mut self) -> io::Result<()> {
        let (request, fds): (Request, _) = channel::receive(self.daemon)?;
        match request {
            Request::Spawn(_) if self.paused => {
                return channel::send(self.daemon, &Reply::Errno(libc::EBUSY), &[]);
            }
            Request::Spawn(_) => {
                if let Some(input) = fds.first() {
                    terminals::remember(input.try_clone()?);
                }
                let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
                return channel::send(&self.starter, &request, &fds);
            }
            Request::Pause => self.paused = true,
            Request::Resume => self.paused = false,
            _ => {}
        }
        let answer = init::answer(request, fds, &mut Default::default(), self.freezer.as_mut());
        init::send_answer(self.daemon, answer)
    }
}
