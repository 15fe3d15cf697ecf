//! The interface between a harness's protocol code and the process that it talks to.

use std::sync::Arc;

use cavvy_sandbox::Control;
use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::mpsc;

use super::instructions::Instructions;
use super::lines::Lines;
use super::{Fault, Order, Report, RuntimeConfig, StartSpec, mcp_server};

/// Reports that wait for the turn. After that, the runtime waits.
pub(super) const QUEUED_REPORTS: usize = 1024;
/// The same for those that may be large, which is all but a short piece of text.
const QUEUED_LARGE_REPORTS: usize = 64;
const SHORT_TEXT: usize = 1024;

/// The code that configures a runtime and speaks its protocol.
pub trait HarnessDriver: std::fmt::Debug + Send + Sync {
    /// Finds the instructions, skills and preferences that the runtime would load without cavvy.
    fn gather(&self, found: &mut Instructions);

    /// Says how to start the runtime, on an earlier conversation if an id is given.
    fn start_spec(&self, setup: &RuntimeConfig, conversation: Option<&str>) -> StartSpec;

    /// Talks to the started runtime until there are no more prompts.
    fn drive(&self, io: DriverIo) -> BoxFuture<'static, Result<(), Fault>>;

    /// Whether a file of this name in the conversation folder can hold the one with this id.
    fn holds_conversation(&self, file: &str, id: &str) -> bool;
}

/// A driver's connections: to the runtime's pipes and sandbox, and to the turn's prompts and
/// reports.
pub struct DriverIo {
    pub(super) stdin: pipe::Sender,
    pub(super) stdout: Lines,
    pub(super) sandbox: Control,
    pub(super) setup: Arc<RuntimeConfig>,
    /// The conversation to resume.
    pub(super) conversation: Option<String>,
    pub(super) prompts: mpsc::Receiver<Order>,
    pub(super) reports: mpsc::Sender<Report>,
}

impl DriverIo {
    pub(super) async fn send(&mut self, message: &Value) -> Result<(), Fault> {
        self.stdin.write_all(format!("{message}\n").as_bytes()).await.map_err(|_| Fault::Closed)
    }

    pub(super) async fn report(&self, reports: impl IntoIterator<Item = Report>) {
        for report in reports {
            enqueue(&self.reports, report).await;
        }
    }

    /// Tells the user that one of the configured MCP servers did not start.
    pub(super) async fn report_failed_server(&self, name: &str, reason: &str) {
        if let Some(server) = self.setup.mcp_servers.get(name) {
            let message = mcp_server::failure(&self.sandbox, &self.setup.home, name, reason).await;
            self.report([Report::Notice("mcp_failed", server.redact(message))]).await;
        }
    }
}

pub(super) async fn enqueue(reports: &mpsc::Sender<Report>, report: Report) {
    let room = match &report {
        Report::Text(text) | Report::Reasoning(text) if text.len() <= SHORT_TEXT => 1,
        _ => QUEUED_REPORTS - QUEUED_LARGE_REPORTS + 1,
    };
    // No one listens once the runtime is being stopped.
    if let Ok(Some(place)) = reports.reserve_many(room).await.map(|mut places| places.next()) {
        place.send(report);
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
