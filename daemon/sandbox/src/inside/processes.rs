//! What init does to all of a sandbox's processes at once.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

/// How long processes get to come to a stop. After that the daemon kills them instead.
const PAUSE_LIMIT: Duration = Duration::from_secs(2);
const PAUSE_POLL: Duration = Duration::from_micros(200);
/// `PF_FORKNOEXEC`, among a process's flags.
const FORKED_WITHOUT_EXEC: u32 = 0x40;
/// The limit on the list of mapped files.
const MAX_MAPPINGS: usize = 4 << 20;

/// Returns once no thread can run, so that none is still in the middle of a write.
pub(super) fn pause() -> io::Result<()> {
    let deadline = Instant::now() + PAUSE_LIMIT;
    loop {
        signal_all(Signal::SIGSTOP)?;
        if all_stopped()? {
            return Ok(());
        }
        if Instant::now() > deadline {
            return Err(Errno::ETIMEDOUT.into());
        }
        std::thread::sleep(PAUSE_POLL);
    }
}

pub(super) fn resume() -> io::Result<()> {
    signal_all(Signal::SIGCONT)
}

/// The paths of the files that are mapped shared, each on a line as the kernel prints it.
pub(super) fn shared_mappings(skip: impl Fn(u32) -> bool) -> io::Result<Vec<u8>> {
    let mut paths = Vec::new();
    for (_, process) in others()?.filter(|(pid, _)| !skip(*pid)) {
        // The process has gone, or has made itself private as key agents do.
        let Ok(maps) = File::open(process.join("maps")) else { continue };
        for line in BufReader::new(maps).split(b'\n').map_while(Result::ok) {
            let shared =
                line.split(|&byte| byte == b' ').nth(1).is_some_and(|mode| mode.ends_with(b"s"));
            if let Some(start) = line.iter().position(|&byte| byte == b'/').filter(|_| shared) {
                paths.extend(line[start..].iter().chain(b"\n"));
            }
            if paths.len() > MAX_MAPPINGS {
                return Err(Errno::E2BIG.into());
            }
        }
    }
    Ok(paths)
}

fn signal_all(signal: Signal) -> io::Result<()> {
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
    Ok(processes.filter(|(pid, _)| *pid > 1))
}

/// For init's own children, one call tells that every thread has stopped.
fn is_stopped_child(pid: u32) -> bool {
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
                "T" if flags.parse().is_ok_and(|flags: u32| flags & FORKED_WITHOUT_EXEC != 0) => {
                    held_by_child.insert(Path::new("/proc").join(parent));
                }
                "D" => waiting.extend([process.clone()]),
                "T" | "Z" | "X" => {}
                _ => return Ok(false),
            }
        }
    }
    Ok(waiting.is_subset(&held_by_child))
}
