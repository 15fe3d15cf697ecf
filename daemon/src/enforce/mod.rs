//! Applies policies to model requests, tool calls and replies, and asks for approvals.
//!
//! The gateway calls the [`Enforcer`] as its `Interceptor`. `requests` and `flattened` rewrite what
//! goes to the model, `replies` checks what comes back, and `outcomes` feeds loop detection.
//! `judge` evaluates policies, with the sandbox's files from `file_tools`. `pending` holds what
//! waits for a client, `host` runs host tools, and `subagents` starts sub-agents. `described` has
//! what an agent with a descriptor needs. Anything that changes the turn's state is sent to the turn as a [`Signal`].

mod described;
mod file_tools;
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
use cavvy_proto::v1::{StopReason, UserSource};
use cavvy_sandbox::{Command, Control};
use cavvy_wire::{HeldReply, LastStep, NativeCall};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};

pub use self::judge::Denial;
pub use self::pending::{Answer, PendingRequests, Responder};
pub use self::subagents::{ParentTurn, SubagentTask, Subagents};
use crate::budget::{Call, Tab};
use crate::gateway::{
    Admission, CallEnd, CallEvent, Holds, HostToolCall, Interceptor, ModelRequest, Purpose,
};
use crate::harness::{Described, FlatHistory, NativeTools, UnreportedCall};
use crate::history::memory::Memory;
use crate::plan::Settings;
use crate::plan::policies::PolicyPlan;
use crate::request::{Caller, Reason, Refusal, SessionId, WorkdirPath};
use crate::runtime::SandboxView;
use crate::turn::{CallDecision, Ending, GoalTool, Input, ProposedCall};

/// Signals that wait for the turn. After that, their senders wait.
const QUEUED_SIGNALS: usize = 64;

/// A message or a query from an [`Enforcer`] to the task that runs its turn.
pub enum Signal {
    Input(Input),
    Event(Kind),
    /// The policies have allowed the turn's prompt or command.
    Allowed,
    End(Ending),
    Admit(Purpose, Option<Ending>, oneshot::Sender<CallDecision>),
    Propose(Vec<ProposedCall>, Purpose, oneshot::Sender<Vec<Option<String>>>),
    GoalTool(GoalTool, Value, oneshot::Sender<Result<String, String>>),
    Say(String, oneshot::Sender<Result<u32, &'static str>>),
    TurnStats(oneshot::Sender<TurnStats>),
    /// Asks for the sandbox's `Control`, and a `Command` for these arguments.
    Command(Vec<String>, oneshot::Sender<(Control, Command)>),
    View(oneshot::Sender<Arc<SandboxView>>),
}

/// A running turn's number, model calls and costs so far, which policies can test.
#[derive(Default)]
pub struct TurnStats {
    pub turn: u32,
    pub calls: u32,
    pub cost: Option<f64>,
    pub session_cost: Option<f64>,
    /// The limit that it has reached, if any, which stops its sub-agents' model calls too.
    pub subagent_limit: Option<Ending>,
}

/// The session, settings and shared services that one turn's [`Enforcer`] works with.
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
    /// A sub-agent has its parent's.
    pub tab: Arc<Tab>,
    pub policy: PolicyPlan,
    pub flat_history: Option<Arc<FlatHistory>>,
    pub unreported_call: Option<fn(&NativeCall, &str) -> UnreportedCall>,
    pub described: Option<Arc<Described>>,
    pub memory: Arc<Memory>,
}

/// Enforces one turn's policies on everything that passes between its agent and the model.
pub struct Enforcer {
    pub context: EnforcerContext,
    weak_self: Weak<Self>,
    signals: mpsc::Sender<Signal>,
    pub subagents: Subagents,
    approval_permits: tokio::sync::Semaphore,
    /// Requests are prepared one at a time, so that a result which two of them hold is judged once.
    preparing: tokio::sync::Mutex<()>,
    /// The allowed calls to host tools and to MCP servers over HTTP that have not run yet.
    allowed_calls: Mutex<Vec<ProposedCall>>,
    /// The text of the cut replies that the next reply continues.
    cut_text: Mutex<String>,
    /// The steering messages in the latest request. They are appended to a flattened history, which
    /// has no entries to insert them after.
    latest_steering: Mutex<Vec<String>>,
    /// The steering messages sent during this turn, which every request of its conversation must
    /// have.
    turn_steering: Mutex<Vec<String>>,
    /// Saves files' earlier contents for this turn. It is set once files may change.
    recorder: OnceLock<cavvy_files::UndoRecorder>,
}

impl Enforcer {
    pub fn new(context: EnforcerContext) -> (Arc<Self>, mpsc::Receiver<Signal>) {
        let (signals, received) = mpsc::channel(QUEUED_SIGNALS);
        let enforcer = Arc::new_cyclic(|weak_self| Self {
            context,
            weak_self: weak_self.clone(),
            signals,
            subagents: Subagents::default(),
            approval_permits: tokio::sync::Semaphore::new(judge::MAX_PENDING_APPROVALS),
            preparing: Default::default(),
            allowed_calls: Mutex::default(),
            cut_text: Mutex::default(),
            latest_steering: Mutex::default(),
            turn_steering: Mutex::default(),
            recorder: OnceLock::new(),
        });
        (enforcer, received)
    }

    pub fn memory(&self) -> &Memory {
        &self.context.memory
    }

    /// Registers `own`, and returns it with the parent turns' recorders, since a sub-agent's
    /// changes count as its parents' too.
    pub fn recorders(&self, own: cavvy_files::UndoRecorder) -> Vec<cavvy_files::UndoRecorder> {
        self.recorder.get_or_init(|| own);
        self.ancestry().filter_map(|enforcer| enforcer.recorder.get().cloned()).collect()
    }

    /// Whether its turn is still running.
    pub fn is_open(&self) -> bool {
        !self.signals.is_closed()
    }

    pub fn has_policy_on(&self, phase: Phase) -> bool {
        self.context.policy.policies.gates(phase)
    }

    fn native_tools(&self) -> &NativeTools {
        &self.context.policy.tool_mapper.native
    }

    /// This enforcer, and then those of its parent turns, up to the top-level one.
    fn ancestry(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |enforcer| {
            Some(&*enforcer.context.parent.as_ref()?.enforcer)
        })
    }

    fn root(&self) -> &Self {
        self.ancestry().last().unwrap_or(self)
    }

    /// This sub-agent's path, such as `reviewer/tester`, or nothing for a top-level turn.
    fn agent(&self) -> &str {
        self.context.parent.as_ref().map_or("", |parent| &parent.path)
    }

    /// A signal to a turn that has ended is dropped, since its sender is about to be dropped too.
    pub async fn signal(&self, signal: Signal) {
        let _ = self.signals.send(signal).await;
    }

    pub async fn input(&self, input: Input) {
        self.signal(Signal::Input(input)).await;
    }

    /// Asks the turn something. Returns `None` if it has ended.
    async fn query<T>(&self, signal: impl FnOnce(oneshot::Sender<T>) -> Signal) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.signal(signal(reply)).await;
        answer.await.ok()
    }

    /// Adds a steering message to the turn, and returns the turn's number.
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

    /// Judges and journals a steering message that the runtime adds to the turn itself.
    pub async fn note_steering(&self, text: String) -> Result<(), String> {
        self.judge(Subject::Input(text.clone())).await.map_err(|denial| denial.marker())?;
        self.signal(Signal::Event(crate::events::user(&text, UserSource::Say))).await;
        Ok(())
    }

    async fn admit_call(&self, request: &mut ModelRequest) -> Option<Admission> {
        let mut history = self.history_of(request);
        let step = LastStep::parse(request.wire, &request.body).unwrap_or_default();
        if !step.has_tools
            && let Err(why) = self.set_aside(request, history.as_ref())
        {
            self.report(CallEvent::Refused(why.into())).await;
            return None;
        }
        self.report_outcomes(request.purpose, step).await;
        let mut parent_limit = None;
        for parent in self.ancestry().skip(1) {
            parent_limit = parent_limit.or(parent.query(Signal::TurnStats).await?.subagent_limit);
        }
        let steering =
            match self.query(|reply| Signal::Admit(request.purpose, parent_limit, reply)).await? {
                CallDecision::Go(steering) => steering,
                CallDecision::Stop => return None,
                CallDecision::Answer(text) => return Some(Admission::Answer(text)),
            };
        if let Err(failure) = self.prepare(request, history.take(), steering).await {
            self.report(CallEvent::Ended(CallEnd { failure: Some(failure), ..CallEnd::default() }))
                .await;
            return None;
        }
        // With no tools, a prompt could make such a runtime's request look like one for a summary.
        let disabled = &self.context.settings.disabled_tools;
        let may_be_spoofed = match &self.context.described {
            Some(described) => described.has_no_tools(disabled),
            None => self.context.flat_history.is_some() && disabled.iter().any(|it| it == "read"),
        };
        let text = self.has_policy_on(Phase::Output)
            && (request.purpose != Purpose::Compaction || may_be_spoofed);
        let text =
            text || (request.purpose == Purpose::Conversation && self.text_calls().is_some());
        let (calls, shown_calls) = (self.context.policy.holds_calls, self.observes_calls());
        Some(Admission::Send(Holds { calls, text, shown_calls }))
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

    fn begin_try(
        &self,
        guess: Option<f64>,
    ) -> BoxFuture<'_, Result<oneshot::Sender<CallEnd>, String>> {
        Box::pin(async move {
            let waiting =
                "waiting for the hub, which has to allow each model call under its budgets";
            let on_wait =
                self.root().signal(Signal::Event(crate::events::notice("budget_wait", waiting)));
            let call = Call { model: &self.context.settings.model, guess };
            let refusal = match self.context.tab.clone().begin(call, on_wait).await {
                Ok(on_end) => return Ok(on_end),
                Err(refusal) => refusal,
            };
            let ending = match refusal.reason {
                Reason::BudgetSpent | Reason::UnknownPrice => {
                    Ending::new(StopReason::Budget, &refusal)
                }
                _ => Ending::error(&refusal),
            };
            self.input(Input::Halt(ending)).await;
            Err(refusal.message)
        })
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
            let enforcer = self.weak_self.upgrade().ok_or(TURN_ENDED)?;
            // The turn must hear of its end even if the runtime hangs up.
            let run = tokio::spawn(async move {
                tokio::select! {
                    outcome = enforcer.run_host_tool(call) => outcome,
                    () = enforcer.signals.closed() => Err(TURN_ENDED.into()),
                }
            });
            run.await.map_err(|error| error.to_string())?
        })
    }

    fn take_allowed(&self, call: &HostToolCall) -> Result<Value, String> {
        self.take_allowed_call(call)
    }
}

const TURN_ENDED: &str = "the turn has ended";
