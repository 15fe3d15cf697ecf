//! One cgroup for each sandbox, in the subtree that was delegated to the daemon.
//!
//! ```text
//! the delegated cgroup
//!   cavvyd         the daemon
//!   sandbox-PID    the limits
//!     work         the processes, and what is frozen between turns
//! ```
//!
//! Init steps out of `work` before the first freeze, or it could not end the sandbox when the daemon
//! dies. It begins inside so that its children need not move, because a move waits for an RCU grace
//! period. One into a threaded cgroup would not, but systemd 252 fails to stop a unit that has one.

mod delegation;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use self::delegation::Delegation;
use crate::limits::Limits;

const SANDBOX: &str = "sandbox-";
const WORK: &str = "work";
/// The kernel's usual period for a processor quota, in microseconds.
const PERIOD: u64 = 100_000;
/// How long a cgroup may take to empty once its processes have been killed.
const REMOVE_LIMIT: Duration = Duration::from_secs(10);
const REMOVE_POLL: Duration = Duration::from_millis(5);

/// A part of the kernel that enforces one kind of limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Controller {
    Memory,
    Pids,
    Cpu,
}

impl Controller {
    pub const ALL: [Self; 3] = [Self::Memory, Self::Pids, Self::Cpu];

    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Pids => "pids",
            Self::Cpu => "cpu",
        }
    }
}

/// The cgroups that the daemon manages.
#[derive(Debug)]
pub struct Subtree {
    pub root: PathBuf,
    pub controllers: Vec<Controller>,
    _lock: File,
}

impl Subtree {
    /// Moves an init into a new cgroup. It blocks for some milliseconds.
    pub(crate) fn enclose(&self, init: u32) -> io::Result<Cgroup> {
        let path = self.root.join(format!("{SANDBOX}{init}"));
        fs::create_dir(&path)?;
        let cgroup = Cgroup { path, controllers: self.controllers.clone() };
        let work = cgroup.path.join(WORK);
        fs::create_dir(&work)?;
        if cgroup.has(Controller::Memory) {
            // What is left of a sandbox after the kernel has picked one victim is of no use.
            write(&cgroup.path, "memory.oom.group", 1)?;
        }
        write(&work, "cgroup.procs", init)?;
        Ok(cgroup)
    }
}

/// A sandbox's cgroup. Dropping it kills what is left inside, and removes it.
#[derive(Debug)]
pub(crate) struct Cgroup {
    path: PathBuf,
    controllers: Vec<Controller>,
}

impl Cgroup {
    pub(crate) fn has(&self, controller: Controller) -> bool {
        self.controllers.contains(&controller)
    }

    /// Sets the limits, and opens the files with which init leaves, fills and freezes `work`.
    pub(crate) fn limit(&self, limits: &Limits) -> io::Result<[OwnedFd; 4]> {
        if let Some(bytes) = limits.memory {
            write(&self.path, "memory.max", bytes)?;
            match write(&self.path, "memory.swap.max", 0) {
                Err(error) if error.kind() == ErrorKind::NotFound && has_swap() => {
                    return Err(io::Error::other(
                        "swap would get round the memory limit; boot with swapaccount=1",
                    ));
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                other => other?,
            }
        }
        if self.has(Controller::Pids) {
            write(&self.path, "pids.max", u64::from(limits.pids) + 1)?;
        }
        if let Some(millicpus) = limits.millicpus {
            let quota = u64::from(millicpus) * PERIOD / 1000;
            write(&self.path, "cpu.max", format!("{quota} {PERIOD}"))?;
        }
        let work = self.path.join(WORK);
        let writer = |cgroup: &Path, name| File::options().write(true).open(cgroup.join(name));
        let files = [
            writer(&self.path, "cgroup.procs")?,
            writer(&work, "cgroup.procs")?,
            writer(&work, "cgroup.freeze")?,
            File::open(work.join("cgroup.events"))?,
        ];
        Ok(files.map(OwnedFd::from))
    }

    /// The number that follows `key` in one of its files. With no key, the file is the number.
    pub(crate) fn number(&self, file: &str, key: Option<&str>) -> Option<u64> {
        let text = fs::read_to_string(self.path.join(file)).ok()?;
        let value = match key {
            Some(key) => text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '))?,
            None => text.trim_end(),
        };
        value.parse().ok()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.path);
        // After a failure, it goes with the daemon's unit or at the daemon's next start.
        let clean = move || drop(remove(&path));
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) => drop(runtime.spawn_blocking(clean)),
            Err(_) => clean(),
        }
    }
}

fn remove(sandbox: &Path) -> io::Result<()> {
    write(sandbox, "cgroup.kill", 1)?;
    let deadline = Instant::now() + REMOVE_LIMIT;
    for folder in [&sandbox.join(WORK), sandbox] {
        while let Err(error) = fs::remove_dir(folder) {
            match error.kind() {
                ErrorKind::NotFound => break,
                ErrorKind::ResourceBusy if Instant::now() < deadline => {
                    std::thread::sleep(REMOVE_POLL);
                }
                _ => return Err(error),
            }
        }
    }
    Ok(())
}

fn write(cgroup: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    let opened = File::options().write(true).open(cgroup.join(file));
    opened
        .and_then(|mut opened| opened.write_all(value.to_string().as_bytes()))
        .map_err(|error| io::Error::new(error.kind(), format!("cannot write {file}: {error}")))
}

fn has_swap() -> bool {
    fs::read_to_string("/proc/swaps").is_ok_and(|table| table.lines().count() > 1)
}
