//! Measures what a sandbox uses in one turn, and ends the turn when it runs into a limit.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use cavvy_proto::v1::StopReason;
use cavvy_sandbox::{Limits, ResourceUsage, UsageReader};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::Alert;
use crate::blocking::blocking;
use crate::lock::lock;
use crate::turn::{Ending, Tally};

/// How often a sandbox is looked at while a turn runs. The kernel enforces the limits meanwhile.
const INTERVAL: Duration = Duration::from_millis(100);

/// Samples a sandbox's memory, CPU time and process count during each turn.
pub struct ResourceMeter {
    reader: UsageReader,
    limits: Limits,
    alert_sender: mpsc::Sender<Alert>,
    turn: Option<(Arc<Mutex<Usage>>, AbortOnDropHandle<()>)>,
}

impl ResourceMeter {
    /// Starts measuring at once, so that the first turn's figures include the runtime's start.
    pub fn new(reader: UsageReader, limits: Limits, alert_sender: mpsc::Sender<Alert>) -> Self {
        let mut meter = Self { reader, limits, alert_sender, turn: None };
        meter.watch(ResourceUsage::default());
        meter
    }

    pub async fn begin(&mut self) {
        if self.turn.is_none() {
            self.watch(read(&self.reader).await);
        }
    }

    fn watch(&mut self, start: ResourceUsage) {
        let usage = Arc::new(Mutex::new(Usage::new(self.limits, start)));
        let (reader, alert_sender, seen) =
            (self.reader.clone(), self.alert_sender.clone(), usage.clone());
        let task = tokio::spawn(async move {
            loop {
                tokio::time::sleep(INTERVAL).await;
                let reading = read(&reader).await;
                let breach = lock(&seen).observe(reading);
                if let Some(cause) = breach {
                    let _ = alert_sender.send(Alert::End(Ending::error(cause))).await;
                    return;
                }
            }
        });
        self.turn = Some((usage, AbortOnDropHandle::new(task)));
    }

    /// Adds the turn's figures to `tally`, and returns whether it stayed within its limits. A limit
    /// that was hit becomes the cause of its end, because a command or a runtime usually dies of it
    /// before the next sample.
    pub async fn end(&mut self, ending: &mut Ending, tally: &mut Tally) -> bool {
        let Some((usage, task)) = self.turn.take() else { return true };
        drop(task);
        let reading = read(&self.reader).await;
        let mut usage = lock(&usage);
        let by_itself = matches!(ending.reason, StopReason::Done | StopReason::RuntimeError);
        let breach = usage.observe(reading);
        let is_within = breach.is_none();
        if let Some(cause) = breach.filter(|_| by_itself) {
            *ending = Ending::error(cause);
        }
        (tally.peak_memory, tally.cpu_seconds) = (usage.peak_memory, usage.cpu_seconds);
        is_within
    }
}

async fn read(reader: &UsageReader) -> ResourceUsage {
    let reader = reader.clone();
    blocking(move || reader.read()).await
}

/// One turn's share of readings that cover a sandbox's whole life.
struct Usage {
    limits: Limits,
    start: ResourceUsage,
    peak_memory: Option<u64>,
    cpu_seconds: Option<f64>,
    breach: Option<String>,
}

impl Usage {
    fn new(limits: Limits, start: ResourceUsage) -> Self {
        Self { limits, start, peak_memory: start.memory, cpu_seconds: None, breach: None }
    }

    /// Gives the first limit that the turn has run into, if any.
    fn observe(&mut self, now: ResourceUsage) -> Option<String> {
        // The kernel's peak is this turn's only if it has risen. Otherwise the samples must do.
        let record = now.peak_memory.filter(|_| now.peak_memory > self.start.peak_memory);
        self.peak_memory = self.peak_memory.max(now.memory).max(record);
        if let Some(cpu) = now.cpu {
            let used = cpu.saturating_sub(self.start.cpu.unwrap_or_default()).as_secs_f64();
            self.cpu_seconds = Some(used.max(self.cpu_seconds.unwrap_or_default()));
        }
        self.breach = self.breach.take().or_else(|| self.breach_in(&now));
        self.breach.clone()
    }

    fn breach_in(&self, now: &ResourceUsage) -> Option<String> {
        let Self { limits: Limits { memory, pids, .. }, start, .. } = self;
        if now.memory_kills > start.memory_kills {
            Some(match memory.filter(|_| now.memory_refusals > start.memory_refusals) {
                Some(bytes) => format!(
                    "the sandbox needed more than its {} MiB of memory, and was killed; raise \
                     --memory",
                    bytes >> 20
                ),
                None => "the machine ran out of memory, and the kernel killed the sandbox; \
                         --memory stops one before that"
                    .into(),
            })
        } else if now.fork_refusals > start.fork_refusals || now.tasks > u64::from(*pids) {
            Some(format!(
                "the sandbox wanted more than its {pids} processes and threads; raise --pids"
            ))
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_turn_is_charged_with_nothing_of_an_earlier_one() {
        let reading = |seconds, memory, peak| ResourceUsage {
            cpu: Some(Duration::from_secs(seconds)),
            memory: Some(memory),
            peak_memory: Some(peak),
            fork_refusals: 3,
            ..ResourceUsage::default()
        };
        let mut usage = Usage::new(Limits::default(), reading(5, 10, 900));
        let mut observe = |now| (usage.observe(now), usage.cpu_seconds, usage.peak_memory);
        assert_eq!(observe(reading(6, 40, 900)), (None, Some(1.0), Some(40)));
        assert_eq!(observe(reading(7, 20, 900)), (None, Some(2.0), Some(40)));
        assert_eq!(observe(reading(7, 20, 950)), (None, Some(2.0), Some(950)));
    }

    #[test]
    fn a_kill_is_blamed_on_the_limit_only_if_that_was_reached_and_is_not_forgotten() {
        for (memory_refusals, cause) in [(1, "its 64 MiB"), (0, "the machine ran out")] {
            let limits = Limits { memory: Some(64 << 20), ..Limits::default() };
            let mut usage = Usage::new(limits, ResourceUsage::default());
            usage.observe(ResourceUsage {
                memory_kills: 1,
                memory_refusals,
                ..ResourceUsage::default()
            });
            assert!(usage.observe(ResourceUsage::default()).unwrap().contains(cause));
        }
    }
}
