//! Stands between a turn's sandbox and everything that the turn has a say in.
//!
//! The gateway calls in as to its `Interceptor`. `requests` prepares what goes to the model, `replies`
//! judges what comes back, `judge` applies the policies and asks, `host` runs host tools, and
//! `children` runs sub-agents. Whatever changes the turn's state goes to it as a `Signal`.

mod flattened;
mod host;
mod judge;
mod outcomes;
mod pending;
mod replies;
mod requests;
mod subagents;
#[cfg(test)]
mod tests_limits;

use std::sync::{Arc, Mutex, OnceLock, Weak};

use cavvy_policy::{Phase, Subject};
use cavvy_proto::v1::event::Kind;
use cavvy_sandbox::{Command, Control};
use cavvy_wire::HeldReply;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};

pub use self::judge::Denial;
pub use self::pending::{Answer, PendingRequests, Responder};
pub use self::subagents::{ParentTurn, SubagentTask, Subagents};
use crate::gateway::{
    Admission, CallEnd, CallEvent, Holds, HostToolCall, Interceptor, ModelRequest, Purpose,
};
use crate::harness::{FlatHistory, NativeTools};
use crate::history::memory::Memory;
use crate::plan::policies::PolicyPlan;
use crate::plan::settings::Settings;
use crate::request::caller::Caller;
use crate::request::ids::{SessionId, WorkdirPath};
use crate::request::refusal::{Reason, Refusal};
use crate::turn::{CallDecision, Ending, GoalTool, Input, ProposedCall};

/// Signals that wait for the turn. After that, their senders wait.
const QUEUED_SIGNALS: usize = 64;

/// What a gate tells its turn, or asks of it.
pub enum Signal {
    Input(Input),
    Event(Kind),
    /// The turn's first message may go to the runtime.
    Cleared,
    End(Ending),
    Admit(Purpose, Option<Ending>, oneshot::Sender<CallDecision>),
    Propose(Vec<ProposedCall>, Purpose, oneshot::Sender<Vec<Option<String>>>),
    GoalTool(GoalTool, Value, oneshot::Sender<Result<String, String>>),
    Say(String, oneshot::Sender<Result<u32, &'static str>>),
    TurnStats(oneshot::Sender<TurnStats>),
    /// How to run this program in the turn's sandbox.
    Command(Vec<String>, oneshot::Sender<(Control, Command)>),
}

/// Where a turn stands.
#[derive(Default)]
pub struct TurnStats {
    pub turn: u32,
    pub calls: u32,
    pub cost: Option<f64>,
    pub session_cost: Option<f64>,
    /// Why its sub-agents may make no further call.
    pub barred: Option<Ending>,
}

/// What a gate is made from.
pub struct EnforcerContext {
    pub pending: Arc<PendingRequests>,
    /// Where the tasks of sub-agents go, to become turns of new sessions.
    pub subagent_tasks: mpsc::Sender<SubagentTask>,
    /// Present if this turn is a sub-agent's.
    pub parent: Option<ParentTurn>,
    pub session: SessionId,
    pub workdir: WorkdirPath,
    pub settings: Arc<Settings>,
    pub caller: Caller,
    pub policy: PolicyPlan,
    pub flat_history: Option<Arc<FlatHistory>>,
    pub memory: Arc<Memory>,
}

pub struct Enforcer {
    pub context: EnforcerContext,
    myself: Weak<Self>,
    signals: mpsc::Sender<Signal>,
    pub subagents: Subagents,
    asks: tokio::sync::Semaphore,
    /// Requests are prepared one at a time, so that a result which two of them hold is judged once.
    preparing: tokio::sync::Mutex<()>,
    /// The calls to host tools that replies have released, and that have not run.
    released: Mutex<Vec<ProposedCall>>,
    /// The owner's messages in the latest request, for a summary that has no place for them.
    standing_says: Mutex<Vec<String>>,
    /// Those of this turn, which every request of its conversation must have.
    own_says: Mutex<Vec<String>>,
    /// That of its turn, once files may change.
    recorder: OnceLock<cavvy_files::UndoRecorder>,
}

impl Enforcer {
    pub fn open(context: EnforcerContext) -> (Arc<Self>, mpsc::Receiver<Signal>) {
        let (signals, received) = mpsc::channel(QUEUED_SIGNALS);
        let enforcer = Arc::new_cyclic(|myself| Self {
            context,
            myself: myself.clone(),
            signals,
            subagents: Subagents::default(),
            asks: tokio::sync::Semaphore::new(judge::MAX_ASKS),
            preparing: Default::default(),
            released: Mutex::default(),
            standing_says: Mutex::default(),
            own_says: Mutex::default(),
            recorder: OnceLock::new(),
        });
        (enforcer, received)
    }

    pub fn memory(&self) -> &Memory {
        &self.context.memory
    }

    /// The recorders that hear of this turn's changes. What a sub-agent changes is its parents' work too.
    pub fn recorders(&self, own: cavvy_files::UndoRecorder) -> Vec<cavvy_files::UndoRecorder> {
        self.recorder.get_or_init(|| own);
        self.ancestry().filter_map(|enforcer| enforcer.recorder.get().cloned()).collect()
    }

    /// Whether its turn still listens.
    pub fn is_open(&self) -> bool {
        !self.signals.is_closed()
    }

    pub fn gates(&self, phase: Phase) -> bool {
        self.context.policy.policies.gates(phase)
    }

    fn native_tools(&self) -> &NativeTools {
        &self.context.policy.tool_mapper.native
    }

    /// This gate, then those of the turns that it is a sub-agent of.
    fn ancestry(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |enforcer| {
            Some(&*enforcer.context.parent.as_ref()?.enforcer)
        })
    }

    fn root(&self) -> &Self {
        self.ancestry().last().unwrap_or(self)
    }

    /// The names of the sub-agents that lead here from the root.
    fn agent(&self) -> &str {
        self.context.parent.as_ref().map_or("", |parent| &parent.path)
    }

    /// A turn that has ended no longer listens, and whatever works for it is about to be dropped.
    pub async fn signal(&self, signal: Signal) {
        let _ = self.signals.send(signal).await;
    }

    pub async fn input(&self, input: Input) {
        self.signal(Signal::Input(input)).await;
    }

    /// Nothing, if the turn has ended.
    async fn query<T>(&self, signal: impl FnOnce(oneshot::Sender<T>) -> Signal) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.signal(signal(reply)).await;
        answer.await.ok()
    }

    /// Puts a message into the turn, and returns the turn's number.
    pub async fn say(&self, text: String) -> Result<u32, Refusal> {
        let over = |why: &str| {
            let message = format!("{why}, so the message was not taken; send it as a new prompt");
            Refusal::new(Reason::NoRunningTurn, message)
        };
        if let Err(denial) = self.judge(Subject::Input(text.clone())).await
            && self.is_open()
        {
            return Err(Refusal::new(Reason::Denied, denial.marker()));
        }
        let taken = self.query(|reply| Signal::Say(text, reply)).await;
        taken.unwrap_or(Err("the turn has just ended")).map_err(over)
    }

    async fn admit_call(&self, request: &mut ModelRequest) -> Option<Admission> {
        let mut history = self.history_of(request);
        self.report_outcomes(request).await;
        let mut barred = None;
        for parent in self.ancestry().skip(1) {
            barred = barred.or(parent.query(Signal::TurnStats).await?.barred);
        }
        let says = match self.query(|reply| Signal::Admit(request.purpose, barred, reply)).await? {
            CallDecision::Go(says) => says,
            CallDecision::Stop => return None,
            CallDecision::Answer(text) => return Some(Admission::Answer(text)),
        };
        if let Err(failure) = self.prepare(request, history.take(), says).await {
            self.report(CallEvent::Ended(CallEnd { failure: Some(failure), ..CallEnd::default() }))
                .await;
            return None;
        }
        // With no tools, a prompt could make such a runtime's request look like one for a summary.
        let may_feign = self.context.flat_history.is_some()
            && self.context.settings.disabled_tools.iter().any(|tool| tool == "read");
        let text =
            self.gates(Phase::Output) && (request.purpose != Purpose::Compaction || may_feign);
        Some(Admission::Send(Holds { calls: self.context.policy.holds_calls, text }))
    }
}

impl Interceptor for Enforcer {
    fn report(&self, event: CallEvent) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            for parent in self.ancestry().skip(1) {
                parent.input(Input::ChildCall(event.clone())).await;
            }
            self.input(Input::Call(event)).await;
        })
    }

    fn admit<'a>(&'a self, request: &'a mut ModelRequest) -> BoxFuture<'a, Admission> {
        self.admit_call(request).map(|admission| admission.unwrap_or(Admission::Stop)).boxed()
    }

    fn review<'a>(
        &'a self,
        purpose: Purpose,
        held: &'a mut HeldReply,
    ) -> BoxFuture<'a, Result<(), String>> {
        Box::pin(async move {
            let reviewed = self.review_reply(purpose, held).await;
            if let Err(cause) = &reviewed {
                self.signal(Signal::End(Ending::error(cause))).await;
            }
            reviewed
        })
    }

    fn run_tool(&self, call: HostToolCall) -> BoxFuture<'_, Result<String, String>> {
        Box::pin(async move {
            let enforcer = self.myself.upgrade().ok_or(OVER)?;
            // The turn must hear of its end even if the runtime hangs up.
            let run = tokio::spawn(async move {
                tokio::select! {
                    outcome = enforcer.run_released(call) => outcome,
                    () = enforcer.signals.closed() => Err(OVER.into()),
                }
            });
            run.await.map_err(|error| error.to_string())?
        })
    }
}

const OVER: &str = "the turn has ended";
