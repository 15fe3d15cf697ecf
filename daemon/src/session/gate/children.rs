//! Sub-agents. Each task is a turn of a child session, which ends no later than its parent's.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use cavvy_proto::v1::StopReason;
use cavvy_proto::v1::event::Kind;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::{Gate, OVER, Signal};
use crate::request::refusal::Refusal;
use crate::session::events::notice;
use crate::session::{Changes, Errand, Request, Source, Submitted, Work, family};

/// How many sub-agents may run at once below one turn, and how many it may start in all.
const MAX_RUNNING: usize = 8;
const MAX_STARTED: u32 = 100;

/// What makes a turn a sub-agent's.
#[derive(Clone)]
pub struct Lineage {
    pub(super) parent: Arc<Gate>,
    pub(super) path: String,
}

impl Lineage {
    pub fn parent_session(&self) -> &str {
        &self.parent.post.session
    }
}

pub struct Children {
    running: Semaphore,
    started: AtomicU32,
    stop: CancellationToken,
    tasks: TaskTracker,
}

impl Default for Children {
    fn default() -> Self {
        let (started, stop, tasks) = Default::default();
        Self { running: Semaphore::new(MAX_RUNNING), started, stop, tasks }
    }
}

impl Children {
    /// Cancels them, and returns once their processes are gone.
    pub async fn end(&self) {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

impl Gate {
    pub(super) async fn delegate(&self, input: &Value) -> Result<String, String> {
        let all = &self.root().children;
        // Waiting for a place could wait for ever, because the parents hold theirs.
        let _place = all.running.try_acquire().map_err(|_| {
            format!("{MAX_RUNNING} sub-agents are running, which is the limit; try again when one has answered")
        })?;
        if all.started.fetch_add(1, Ordering::Relaxed) >= MAX_STARTED {
            return Err(format!(
                "this turn has started {MAX_STARTED} sub-agents, which is the limit"
            ));
        }
        let [name, task] =
            ["agent", "task"].map(|key| input[key].as_str().unwrap_or_default().to_owned());
        let gate =
            self.myself.upgrade().filter(|_| !self.children.stop.is_cancelled()).ok_or(OVER)?;
        let child = self.children.tasks.spawn(async move { gate.run_child(&name, task).await });
        child.await.map_err(|error| error.to_string())?.map_err(|refusal| refusal.message)?
    }

    async fn run_child(
        self: Arc<Self>,
        name: &str,
        task: String,
    ) -> Result<Result<String, String>, Refusal> {
        let post = &self.post;
        let sessions = post.services.sessions().ok_or_else(Refusal::shutting_down)?;
        let path =
            if self.agent().is_empty() { name.into() } else { format!("{}/{name}", self.agent()) };
        let request = Request {
            source: Source::Child(Lineage { parent: self.clone(), path }),
            workdir: Some(post.workdir.clone()),
            changes: Changes {
                options: family::child_options(&post.services.config(), &post.options, name)?,
                ..Changes::default()
            },
            caller: post.caller.clone(),
            errand: Errand::Work(Work::Prompt(task)),
            keep: false,
            receipt: None,
            birth: None,
            is_trial: false,
            is_from_hub: false,
            abandoned: CancellationToken::new(),
        };
        let Submitted { session, mut cursor, .. } = sessions.submit(request).await?;
        self.signal(Signal::Event(notice(
            "sub_agent",
            format!("{name} works on it as the session {session}"),
        )))
        .await;
        let mut stopped = false;
        loop {
            let event = tokio::select! {
                event = cursor.next() => event?.ok_or_else(Refusal::shutting_down)?,
                () = self.children.stop.cancelled(), if !stopped => {
                    stopped = true;
                    sessions.cancel(&session, None).await?;
                    continue;
                }
            };
            if let Some(Kind::Done(done)) = event.kind {
                let reason = cavvy_proto::word(done.stop_reason().as_str_name(), "STOP_REASON_");
                return Ok(match done.stop_reason() {
                    StopReason::Done => Ok(done.output_json.unwrap_or(done.text)),
                    _ => Err(format!("{name} ended as {reason}: {}", done.text)),
                });
            }
        }
    }
}
