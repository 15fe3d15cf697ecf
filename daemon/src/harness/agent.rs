//! Supervises one runtime process: runs its harness's driver, and explains its death.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use cavvy_sandbox::{Control, Exit, Process};
use nix::sys::signal::Signal;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::descriptor::Harness;
use super::driver::{DriverIo, QUEUED_REPORTS};
use super::interface::{InterfaceDriver, InterfaceEvent, InterfaceIo, InterfaceProcesses};
use super::lines::Lines;
use super::{Fault, Order, Report, RuntimeConfig};

/// How much of the end of a runtime's standard error explains its death.
const STDERR_TAIL: usize = 2000;
/// How long an exit, the last output and the last errors may lag behind one another.
const EXIT_GRACE: Duration = Duration::from_millis(500);
/// How long a runtime gets to store a turn that is cut short.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);

/// A running runtime, which takes prompts and sends reports. Dropping it stops its driver.
pub struct AgentProcess {
    pub prompts: mpsc::Sender<Order>,
    pub reports: mpsc::Receiver<Report>,
    task: AbortOnDropHandle<()>,
    stores_late: bool,
}

impl AgentProcess {
    pub fn supervise(
        harness: &Harness,
        process: Process,
        sandbox: Control,
        setup: Arc<RuntimeConfig>,
        conversation: Option<String>,
    ) -> Self {
        let Process { stdin, stdout, stderr, exit } = process;
        let (prompts, prompts_in) = mpsc::channel(1);
        let (reports_out, reports) = mpsc::channel(QUEUED_REPORTS);
        let io = DriverIo {
            stdin,
            stdout: Lines::new(stdout),
            sandbox,
            setup,
            conversation,
            prompts: prompts_in,
            reports: reports_out.clone(),
        };
        let driver = harness.driver.drive(io);
        let task = tokio::spawn(async move {
            if let Err(fault) = run_until_exit(driver, stderr, exit).await {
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

    /// Runs the runtime with its interface, and tells the session if that ends by itself.
    pub fn with_interface(
        harness: &Harness,
        driver: InterfaceDriver,
        processes: InterfaceProcesses,
        conversation: Option<String>,
    ) -> Self {
        let (prompts, prompts_in) = mpsc::channel(1);
        let (reports_out, reports) = mpsc::channel(QUEUED_REPORTS);
        let session = processes.link.events.clone();
        let io = InterfaceIo {
            processes,
            conversation,
            prompts: prompts_in,
            reports: reports_out.clone(),
        };
        let task = tokio::spawn(async move {
            let outcome = driver(io).await;
            let last = outcome.clone().map_or_else(Report::Lost, |_| Report::Interrupted);
            // No one listens if the sandbox is being stopped, and the interface then starts again.
            if reports_out.send(last).await.is_ok() {
                let _ = session.send(InterfaceEvent::Ended(outcome)).await;
            }
        });
        let (task, stores_late) = (AbortOnDropHandle::new(task), harness.stores_late);
        Self { prompts, reports, task, stores_late }
    }

    /// Gives the runtime a moment to store a turn that is cut short, before it is killed.
    pub async fn shut_down(self) {
        let Self { prompts, reports, task, stores_late } = self;
        drop((reports, prompts));
        if stores_late {
            let _ = timeout(SHUTDOWN_GRACE, task).await;
        }
    }

    /// Drops what the runtime said between turns, and tells whether it can take another.
    pub fn is_ready(&mut self) -> bool {
        let stale = std::iter::from_fn(|| self.reports.try_recv().ok());
        !stale.take(QUEUED_REPORTS).any(|report| matches!(report, Report::Lost(_)))
            && !self.task.is_finished()
    }
}

pub(super) async fn run_until_exit<T>(
    driver: impl Future<Output = Result<T, Fault>>,
    stderr: pipe::Receiver,
    mut exit: Exit,
) -> Result<T, Fault> {
    let (tail_out, tail) = watch::channel(Vec::new());
    let reader = AbortOnDropHandle::new(tokio::spawn(keep_tail(stderr, tail_out)));
    let mut driver = std::pin::pin!(driver);
    let (outcome, status) = tokio::select! {
        outcome = &mut driver => (outcome, None),
        // A child that it left behind may hold its output open.
        status = exit.wait() => (timeout(EXIT_GRACE, &mut driver).await.unwrap_or(Err(Fault::Closed)), Some(status)),
    };
    if !matches!(outcome, Err(Fault::Closed)) {
        return outcome;
    }
    let status = match status {
        Some(status) => Some(status),
        None => timeout(EXIT_GRACE, exit.wait()).await.ok(),
    };
    let _ = timeout(EXIT_GRACE, reader).await;
    let tail = String::from_utf8_lossy(&tail.borrow()).trim().to_owned();
    let words = if tail.is_empty() { String::new() } else { format!(": {tail}") };
    let death = status.map_or_else(|| "closed its output".into(), describe);
    Err(Fault::Other(format!("{death}{words}")))
}

fn describe(status: ExitStatus) -> String {
    let signal = status.signal().and_then(|signal| Signal::try_from(signal).ok());
    match (status.code(), signal) {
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
