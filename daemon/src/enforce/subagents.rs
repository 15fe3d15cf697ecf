//! Sub-agents. Each task is a turn of a child session, which ends no later than its parent's.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::Value;
use tokio::sync::{Semaphore, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{Enforcer, TURN_ENDED};

/// How many sub-agents may run at once below one turn, and how many it may start in all.
const MAX_RUNNING: usize = 8;
const MAX_STARTED: u32 = 100;

/// A sub-agent's link to the turn that started it.
#[derive(Clone)]
pub struct ParentTurn {
    pub enforcer: Arc<Enforcer>,
    /// The names of the sub-agents from the root down to this one, joined by `/`.
    pub(super) path: String,
}

/// A request to run a prompt as a sub-agent. The parent's turn does not end until it is dropped.
pub struct SubagentTask {
    pub parent: ParentTurn,
    pub name: String,
    pub prompt: String,
    /// Cancelled when the parent's turn ends.
    pub stop: CancellationToken,
    /// Takes the sub-agent's answer, or why there is none.
    pub outcome: oneshot::Sender<Result<String, String>>,
    pub running: TaskTrackerToken,
}

/// The sub-agents that one turn has started.
pub struct Subagents {
    running: Semaphore,
    started: AtomicU32,
    stop: CancellationToken,
    tasks: TaskTracker,
}

impl Default for Subagents {
    fn default() -> Self {
        let (started, stop, tasks) = Default::default();
        Self { running: Semaphore::new(MAX_RUNNING), started, stop, tasks }
    }
}

impl Subagents {
    /// Cancels them, and returns once their processes are gone.
    pub async fn end(&self) {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

impl Enforcer {
    pub(super) async fn delegate(&self, input: &Value) -> Result<String, String> {
        let all = &self.root().subagents;
        // Waiting for a permit could deadlock, because the parents hold theirs.
        let _permit = all.running.try_acquire().map_err(|_| {
            format!("{MAX_RUNNING} sub-agents are running, which is the limit; try again when one has answered")
        })?;
        if all.started.fetch_add(1, Ordering::Relaxed) >= MAX_STARTED {
            return Err(format!(
                "this turn has started {MAX_STARTED} sub-agents, which is the limit"
            ));
        }
        let [name, prompt] =
            ["agent", "task"].map(|key| input[key].as_str().unwrap_or_default().to_owned());
        let is_running = !self.subagents.stop.is_cancelled();
        let enforcer = self.weak_self.upgrade().filter(|_| is_running).ok_or(TURN_ENDED)?;
        let path = match self.agent() {
            "" => name.clone(),
            above => format!("{above}/{name}"),
        };
        let (outcome, answered) = oneshot::channel();
        let task = SubagentTask {
            parent: ParentTurn { enforcer, path },
            name,
            prompt,
            stop: self.subagents.stop.clone(),
            outcome,
            running: self.subagents.tasks.token(),
        };
        // If it cannot be sent, it is dropped, and so has no answer.
        let _ = self.context.subagent_tasks.send(task).await;
        answered.await.map_err(|_| "the sub-agent failed without an answer")?
    }
}
