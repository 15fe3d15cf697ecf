//! What init does to all of a sandbox's processes at once.

use std::collections::HashSet;
use std::error::Error;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
use nix::unistd::Pid;

/// How long processes get to come to a stop. After that the daemon kills them instead.
const PAUSE_LIMIT: Duration = Duration::from_secs(2);
/// How long before that those with a terminal get to stop one by one.
const JOBS_LIMIT: Duration = Duration::from_millis(200);
const PAUSE_POLL: Duration = Duration::from_micros(200);
/// `PF_FORKNOEXEC`, among a process's flags.
const FORKED_WITHOUT_EXEC: u32 = 0x40;

/// Whether Landlock has been seen to keep this process's signals within the sandbox.
static SCOPED: AtomicBool = AtomicBool::new(false);

/// During a pause, the processes that have a terminal, the oldest first.
static JOBS: Mutex<Vec<Job>> = Mutex::new(Vec::new());

/// A process that a shell's job control may be watching.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Job {
    started: u64,
    pid: u32,
    /// Whether it was stopped before the pause, as by Ctrl-Z.
    is_stopped: bool,
}

/// Lets a process that is not PID 1 use this module. `scope` must confine its signals.
pub(super) fn adopt(scope: fn() -> Result<(), Box<dyn Error>>) -> Result<(), Box<dyn Error>> {
    // It is the daemon, or nothing that this test could use.
    let outsider = Some(Pid::parent()).filter(|pid| pid.as_raw() > 0).ok_or(Errno::ESRCH)?;
    kill(outsider, None)?;
    scope()?;
    if kill(outsider, None) != Err(Errno::EPERM) {
        return Err("they still reach the daemon".into());
    }
    SCOPED.store(true, Ordering::Relaxed);
    Ok(nix::sys::prctl::set_child_subreaper(true)?)
}

/// Returns once no thread can run, so that none is still in the middle of a write.
pub(super) fn pause() -> io::Result<()> {
    let mut jobs = JOBS.lock().unwrap_or_else(PoisonError::into_inner);
    if jobs.is_empty() {
        *jobs = others()?.filter_map(|(pid, _)| Job::of(pid)).collect();
        jobs.sort();
        // A shell that saw its job stop would take the terminal back. So it stops first.
        let deadline = Instant::now() + JOBS_LIMIT;
        for job in jobs.iter().filter(|job| !job.is_stopped) {
            let _ = kill(Pid::from_raw(job.pid.cast_signed()), Signal::SIGSTOP);
            while Instant::now() < deadline && Job::of(job.pid).is_some_and(|it| !it.is_stopped) {
                std::thread::sleep(PAUSE_POLL);
            }
        }
    }
    until(|| signal_all(Signal::SIGSTOP).and_then(|()| all_stopped()))
}

/// Waits for the processes to come to a stop.
pub(super) fn until(mut stopped: impl FnMut() -> io::Result<bool>) -> io::Result<()> {
    let deadline = Instant::now() + PAUSE_LIMIT;
    loop {
        if stopped()? {
            return Ok(());
        }
        if Instant::now() > deadline {
            return Err(Errno::ETIMEDOUT.into());
        }
        std::thread::sleep(PAUSE_POLL);
    }
}

pub(super) fn resume() -> io::Result<()> {
    let jobs = std::mem::take(&mut *JOBS.lock().unwrap_or_else(PoisonError::into_inner));
    if jobs.is_empty() {
        return signal_all(Signal::SIGCONT);
    }
    let known: HashSet<_> = jobs.iter().map(|job| job.pid).collect();
    let rest: Vec<_> = others()?.map(|(pid, _)| pid).filter(|pid| !known.contains(pid)).collect();
    // A shell goes on last, and so never finds its job stopped.
    let in_order = jobs.iter().rev().filter(|job| !job.is_stopped).map(|job| job.pid);
    for pid in rest.into_iter().chain(in_order) {
        let _ = kill(Pid::from_raw(pid.cast_signed()), Signal::SIGCONT);
    }
    Ok(())
}

impl Job {
    fn of(pid: u32) -> Option<Self> {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let fields: Vec<_> = stat.rsplit(") ").next()?.split(' ').take(20).collect();
        let [state, _, _, _, terminal, .., started] = fields[..] else { return None };
        let is_stopped = state == "T";
        (terminal != "0" && state != "Z").then_some(Self {
            started: started.parse().ok()?,
            pid,
            is_stopped,
        })
    }
}

/// Returns once init has no child, and so the sandbox no other process.
pub(super) fn clear() -> io::Result<()> {
    // The kernel lets no fork slip past this signal.
    signal_all(Signal::SIGKILL)?;
    loop {
        match waitpid(None, Some(WaitPidFlag::__WALL)) {
            Err(Errno::ECHILD) => return Ok(()),
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

fn signal_all(signal: Signal) -> io::Result<()> {
    // Anywhere else, this would reach every process of the user's.
    if Pid::this().as_raw() != 1 && !SCOPED.load(Ordering::Relaxed) {
        return Err(Errno::EPERM.into());
    }
    match kill(Pid::from_raw(-1), signal) {
        Ok(()) | Err(Errno::ESRCH) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// The id and the folder in `/proc` of every process but init.
fn others() -> io::Result<impl Iterator<Item = (u32, PathBuf)>> {
    let entries = std::fs::read_dir("/proc")?.flatten();
    let processes =
        entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())));
    // Without a PID namespace, the sandbox's are those that init can signal.
    let (own, scoped) = (std::process::id(), SCOPED.load(Ordering::Relaxed));
    let is_inside = move |pid: u32| !scoped || kill(Pid::from_raw(pid.cast_signed()), None).is_ok();
    Ok(processes.filter(move |(pid, _)| *pid != own && is_inside(*pid)))
}

/// For init's own children, one call tells that every thread has stopped.
pub(super) fn is_stopped_child(pid: u32) -> bool {
    let peek = WaitPidFlag::WSTOPPED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    matches!(waitid(Id::Pid(Pid::from_raw(pid.cast_signed())), peek), Ok(WaitStatus::Stopped(..)))
}

fn all_stopped() -> io::Result<bool> {
    // A parent waits in state D until the child of its `vfork` executes, which a stopped one does not.
    let (mut waiting, mut held_by_child) = (HashSet::new(), HashSet::new());
    for (_, process) in others()?.filter(|(pid, _)| !is_stopped_child(*pid)) {
        // A process or thread that has vanished has stopped.
        for thread in std::fs::read_dir(process.join("task")).into_iter().flatten().flatten() {
            let stat = std::fs::read(thread.path().join("stat")).unwrap_or_default();
            let stat = String::from_utf8_lossy(&stat);
            // These follow the name, which is in brackets and can hold any of its own.
            let fields: Vec<_> =
                stat.rsplit(") ").next().unwrap_or_default().split(' ').take(7).collect();
            let [state, parent, _, _, _, _, flags] = fields[..] else { continue };
            match state {
                // The second is a stop for a tracer. Each further SIGSTOP brings one more thread there.
                "T" | "t"
                    if flags.parse().is_ok_and(|flags: u32| flags & FORKED_WITHOUT_EXEC != 0) =>
                {
                    held_by_child.insert(Path::new("/proc").join(parent));
                }
                "D" => waiting.extend([process.clone()]),
                "T" | "t" | "Z" | "X" => {}
                _ => return Ok(false),
            }
        }
    }
    Ok(waiting.is_subset(&held_by_child))
}
