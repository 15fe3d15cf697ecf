//! Supervises one runtime process with its harness's driver.

use std::sync::Arc;
use std::time::Duration;

use cavvy_sandbox::{Control, Process};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::descriptor::Harness;
use super::driver::{DriverIo, QUEUED_REPORTS};
use super::exit::run_until_exit;
use super::interface::{InterfaceDriver, InterfaceEvent, InterfaceIo, InterfaceProcesses};
use super::lines::Lines;
use super::{Order, Report, RuntimeConfig};

/// How long a runtime gets to store a turn.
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

    /// Gives the runtime a moment to store its last turn, before it is killed.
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
