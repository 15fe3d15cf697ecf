//! Reads from outside what a sandbox has used.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{Dir, Mode, OFlags};

use crate::cgroup::Cgroup;

/// The unit of the times in `/proc`, on every architecture that the sandbox runs on.
const TICK: Duration = Duration::from_millis(10);

/// Reads a sandbox's use of processor time, memory and processes. Clones read the same sandbox.
#[derive(Debug, Clone)]
pub struct UsageReader {
    pub(crate) cgroup: Option<Arc<Cgroup>>,
    /// The sandbox's own `/proc`, if no cgroup counts its processes.
    pub(crate) proc: Option<Arc<OwnedFd>>,
}

/// The resources that a sandbox has used in its whole life. A figure that the kernel does not keep
/// is absent, or 0.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ResourceUsage {
    pub cpu: Option<Duration>,
    /// Bytes, now and at the most. They include in-memory folders and cached files.
    pub memory: Option<u64>,
    pub peak_memory: Option<u64>,
    /// How often it has needed more memory than its limit.
    pub memory_refusals: u64,
    /// The processes that were killed for want of memory, its own or the machine's.
    pub memory_kills: u64,
    pub fork_refusals: u64,
    /// Its processes and threads now, where refused forks cannot be counted.
    pub tasks: u64,
}

impl UsageReader {
    /// It may block.
    pub fn read(&self) -> ResourceUsage {
        let process_totals = self.proc.as_deref().and_then(process_totals);
        let number = |file, key| self.cgroup.as_ref()?.number(file, key);
        let exact = number("cpu.stat", Some("usage_usec")).map(Duration::from_micros);
        ResourceUsage {
            cpu: exact.or(process_totals.map(|(cpu, _)| cpu)),
            memory: number("memory.current", None),
            peak_memory: number("memory.peak", None),
            // The kernel counts a refusal before its kill, so they are read in the other order.
            memory_kills: number("memory.events", Some("oom_kill")).unwrap_or(0),
            memory_refusals: number("memory.events", Some("oom")).unwrap_or(0),
            fork_refusals: number("pids.events", Some("max")).unwrap_or(0),
            tasks: process_totals.map_or(0, |(_, tasks)| tasks),
        }
    }
}

/// The processor time of all processes, and the number of threads beside init's.
///
/// A process's times include those of the children that it has reaped. Parents are listed first,
/// so one that ends meanwhile is missed for this once and not counted twice.
fn process_totals(proc: &OwnedFd) -> Option<(Duration, u64)> {
    let open = |path: &str| {
        rustix::fs::openat(proc, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()
    };
    let (mut ticks, mut threads) = (0, 0);
    let mut buffer = [0; 1024];
    for entry in Dir::new(open(".")?).ok()?.map_while(Result::ok) {
        let pid = entry.file_name().to_str().ok().and_then(|name| name.parse::<u32>().ok());
        let Some(stat) = pid.and_then(|pid| open(&format!("{pid}/stat"))) else { continue };
        let length = File::from(stat).read(&mut buffer).unwrap_or(0);
        let Some(process) = parse(&String::from_utf8_lossy(&buffer[..length])) else { continue };
        ticks += process.0;
        threads += if pid == Some(1) { 0 } else { process.1 };
    }
    Some((TICK * u32::try_from(ticks).ok()?, threads))
}

/// The ticks and the threads in a `stat` file.
fn parse(stat: &str) -> Option<(u64, u64)> {
    // The name is in brackets, and can hold any of its own. These are fields 14 to 20.
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(7).collect();
    let [times @ .., _, _, threads] = &fields[..] else { return None };
    let ticks = times.iter().map(|time| time.parse::<u64>().ok()).sum::<Option<u64>>()?;
    Some((ticks, threads.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_cannot_forge_its_figures_with_its_name() {
        let stat = "7 (a) R 9 9) S 1 7 7 0 -1 4194304 80 0 0 0 1 20 300 4000 20 -5 3 0 99";
        assert_eq!([stat, ""].map(parse), [Some((4321, 3)), None]);
    }
}
