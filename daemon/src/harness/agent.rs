//! Supervises one runtime process: runs its harness's driver, and explains its death.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use cavvy_sandbox::{Control, Exit, Process};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::lines::Lines;
use super::{Fault, Harness, Report, Setup};

/// Reports that wait for the turn. After that, the runtime waits.
const QUEUED_REPORTS: usize = 1024;
/// The same for those that may be large, which is all but a short piece of text.
const QUEUED_LARGE_REPORTS: usize = 64;
const SHORT_TEXT: usize = 1024;
/// How much of the end of a runtime's standard error explains its death.
const STDERR_TAIL: usize = 2000;
/// How long an exit, the last output and the last errors may lag behind one another.
const LAST_WORDS: Duration = Duration::from_millis(500);
/// How long a runtime gets to store a turn that is cut short.
const WIND_DOWN: Duration = Duration::from_secs(2);

/// A started runtime.
pub struct Agent {
    pub prompts: mpsc::Sender<String>,
    pub reports: mpsc::Receiver<Report>,
    task: AbortOnDropHandle<()>,
    stores_late: bool,
}

/// What a driver works with.
pub(super) struct Link {
    pub stdin: pipe::Sender,
    pub stdout: Lines,
    pub sandbox: Control,
    pub setup: Arc<Setup>,
    /// The conversation to resume.
    pub conversation: Option<String>,
    pub prompts: mpsc::Receiver<String>,
    reports: mpsc::Sender<Report>,
}

impl Link {
    pub(super) async fn send(&mut self, message: &Value) -> Result<(), Fault> {
        self.stdin.write_all(format!("{message}\n").as_bytes()).await.map_err(|_| Fault::Closed)
    }

    pub(super) async fn report(&self, reports: impl IntoIterator<Item = Report>) {
        for report in reports {
            enqueue(&self.reports, report).await;
        }
    }
}

async fn enqueue(reports: &mpsc::Sender<Report>, report: Report) {
    let room = match &report {
        Report::Text(text) | Report::Reasoning(text) if text.len() <= SHORT_TEXT => 1,
        _ => QUEUED_REPORTS - QUEUED_LARGE_REPORTS + 1,
    };
    // No one listens once the runtime is being stopped.
    if let Ok(Some(place)) = reports.reserve_many(room).await.map(|mut places| places.next()) {
        place.send(report);
    }
}

impl Agent {
    pub fn supervise(
        harness: &'static Harness,
        process: Process,
        sandbox: Control,
        setup: Arc<Setup>,
        conversation: Option<String>,
    ) -> Self {
        let Process { stdin, stdout, stderr, exit } = process;
        let (prompts, prompts_in) = mpsc::channel(1);
        let (reports_out, reports) = mpsc::channel(QUEUED_REPORTS);
        let link = Link {
            stdin,
            stdout: Lines::new(stdout),
            sandbox,
            setup,
            conversation,
            prompts: prompts_in,
            reports: reports_out.clone(),
        };
        let task = tokio::spawn(async move {
            if let Err(fault) = watch_over((harness.drive)(link), stderr, exit).await {
                let _ = reports_out.send(Report::Lost(fault)).await;
            }
        });
        Self {
            prompts,
            reports,
            task: AbortOnDropHandle::new(task),
            stores_late: harness.stores_late,
        }
    }

    /// Gives the runtime a moment to store a turn that is cut short, before it is killed.
    pub async fn wind_down(self) {
        let Self { prompts, reports, task, stores_late } = self;
        drop((prompts, reports));
        if stores_late {
            let _ = timeout(WIND_DOWN, task).await;
        }
    }

    /// Drops what the runtime said between turns, and tells whether it can take another.
    pub fn is_ready(&mut self) -> bool {
        let stale = std::iter::from_fn(|| self.reports.try_recv().ok());
        !stale.take(QUEUED_REPORTS).any(|report| matches!(report, Report::Lost(_)))
            && !self.task.is_finished()
    }
}

async fn watch_over(
    driver: impl Future<Output = Result<(), Fault>>,
    stderr: pipe::Receiver,
    mut exit: Exit,
) -> Result<(), Fault> {
    let (tail_out, tail) = watch::channel(Vec::new());
    let reader = AbortOnDropHandle::new(tokio::spawn(keep_tail(stderr, tail_out)));
    let mut driver = std::pin::pin!(driver);
    let (outcome, status) = tokio::select! {
        outcome = &mut driver => (outcome, None),
        // A child that it left behind may hold its output open.
        status = exit.wait() => (timeout(LAST_WORDS, &mut driver).await.unwrap_or(Err(Fault::Closed)), Some(status)),
    };
    if outcome != Err(Fault::Closed) {
        return outcome;
    }
    let status = match status {
        Some(status) => Some(status),
        None => timeout(LAST_WORDS, exit.wait()).await.ok(),
    };
    let _ = timeout(LAST_WORDS, reader).await;
    let tail = String::from_utf8_lossy(&tail.borrow()).trim().to_owned();
    let words = if tail.is_empty() { String::new() } else { format!(": {tail}") };
    Err(Fault::Other(format!(
        "{}{words}",
        status.map_or_else(|| "closed its output".into(), describe)
    )))
}

fn describe(status: ExitStatus) -> String {
    match (
        status.code(),
        status.signal().and_then(|signal| nix::sys::signal::Signal::try_from(signal).ok()),
    ) {
        (Some(code), _) => format!("exited with status {code}"),
        (None, Some(signal)) => format!("was killed by signal {} ({signal})", signal as i32),
        (None, None) => format!("ended with {status}"),
    }
}

async fn keep_tail(mut stderr: pipe::Receiver, tail: watch::Sender<Vec<u8>>) {
    let mut buffer = vec![0; 8192];
    while let Ok(length @ 1..) = stderr.read(&mut buffer).await {
        tail.send_modify(|tail| {
            tail.extend_from_slice(&buffer[..length]);
            tail.drain(..tail.len().saturating_sub(STDERR_TAIL));
        });
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn only_short_texts_fill_the_queue() {
        for (length, most) in [(1024, 1024), (1025, 64)] {
            let (reports, _waiting) = mpsc::channel(QUEUED_REPORTS);
            let add = || enqueue(&reports, Report::Text("x".repeat(length)));
            let added = std::iter::from_fn(|| tokio::task::unconstrained(add()).now_or_never());
            assert_eq!(added.take(2000).count(), most);
        }
    }
}
