//! The rules of one turn, as a state machine that does no I/O. The runtime, the gateway and the
//! clock feed it, and it alone decides how the turn ends. It is the same for every harness.
//!
//! `reports` takes what the runtime says, `calls` lets model calls out and counts them, `answer`
//! decides what follows a final answer, and `clock` keeps the time limits. `goal` and `guards`
//! hold the rules of unattended runs, and `streak` stops a loop in any turn.

mod answer;
mod calls;
mod clock;
mod goal;
mod guards;
mod open_ask;
mod reports;
mod schema;
mod streak;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod tests_limits;
#[cfg(test)]
mod tests_unattended;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{Approval, ApprovalResolved, StopReason, UserSource};
use cavvy_wire::TokenUsage;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::goal::{Goal, GoalRules, GoalTool, Task};
use self::guards::LoopGuards;
pub use self::guards::{GuardRules, ProposedCall};
pub use self::open_ask::OpenAsk;
pub use self::schema::Schema;
use self::streak::Streak;
pub use self::streak::ToolOutcome;
use crate::events;
use crate::gateway::{CallEvent, Purpose};
use crate::harness::Report;
use crate::journal::Cost;

/// The limit on `done.text`.
pub const MAX_TEXT: usize = 1 << 20;

/// How many of the owner's messages may wait for the next model call.
const MAX_SAYS: usize = 12;

#[derive(Default)]
pub struct TurnRules {
    /// The runtime's name, for messages.
    pub runtime: String,
    pub timeout: Option<Duration>,
    /// How long the runtime may be silent while it waits for neither the model nor a tool.
    pub stall: Option<Duration>,
    /// The same while it runs a tool.
    pub tool_stall: Option<Duration>,
    pub max_iterations: Option<u32>,
    pub max_cost: Option<f64>,
    pub max_session_cost: Option<f64>,
    /// What the session's earlier turns cost.
    pub spent: f64,
    /// Whether the model's price is known.
    pub priced: bool,
    pub schema: Option<Schema>,
    pub corrections: u32,
    /// Whether replies are judged, so that the user must see nothing else that the model says.
    pub judges_output: bool,
    /// Whether a final answer has to pass a check.
    pub until: bool,
    /// Whether the caller is asked about a final answer.
    pub continuation: bool,
    pub goal: Option<Goal>,
    pub guards: GuardRules,
}

#[derive(Debug, Clone)]
pub enum Input {
    /// The runtime or the command has been given its work.
    Began,
    Report(Report),
    /// A model call wants to leave. Each is answered by one `Admit`, in order.
    CallAsked {
        purpose: Purpose,
        /// The limit of a parent's turn that it would pass.
        barred: Option<Ending>,
    },
    /// The results that a model call is about to carry, in a conversation of this length.
    Outcomes {
        purpose: Purpose,
        position: usize,
        outcomes: Vec<ToolOutcome>,
    },
    Call(CallEvent),
    /// The same of a sub-agent's session, whose cost is this turn's too.
    ChildCall(CallEvent),
    /// A policy kept a call from running.
    Denied {
        call: ProposedCall,
        marker: String,
    },
    /// No further model call may be made, and the turn ends so.
    Halt(Ending),
    Asked(Approval),
    Resolved(ApprovalResolved),
    /// A host tool began or ended. Each has a time limit of its own.
    HostTool {
        running: bool,
    },
    /// The answer to `Check`: what to tell the agent if it failed.
    Checked(Option<String>),
    /// The answer to `Consult`: the next user message, if there is one.
    Continued(Option<String>),
    /// The time that `deadline` gave has come.
    Deadline,
}

#[derive(Debug, PartialEq)]
pub enum Effect {
    Emit(Kind),
    Admit(CallDecision),
    Prompt(String),
    /// Run the check of a final answer.
    Check,
    /// Ask the caller about this final answer.
    Consult(String),
    SaveConversation(String),
    SaveProgress,
    SaveTasks(Vec<Task>),
    /// The runtime does not have the conversation.
    Reopen,
    End(Ending),
}

/// What becomes of a model call.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CallDecision {
    /// It goes, and takes these messages of the owner's along.
    Go(Vec<String>),
    Stop,
    /// The runtime gets this as the model's last word, which leaves its history in good order.
    Answer(String),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Ending {
    pub reason: StopReason,
    pub text: String,
    pub output_json: Option<String>,
    pub exit_code: Option<i32>,
    pub report_json: Option<String>,
    pub tasks: Vec<Task>,
}

impl Ending {
    pub fn new(reason: StopReason, text: impl ToString) -> Self {
        Self { reason, text: text.to_string(), ..Self::default() }
    }

    pub fn error(cause: impl ToString) -> Self {
        Self::new(StopReason::RuntimeError, cause)
    }

    pub fn cancelled() -> Self {
        Self::new(StopReason::Cancelled, "the turn was cancelled")
    }

    pub fn interrupted() -> Self {
        Self::new(StopReason::Interrupted, "the daemon stopped during the turn")
    }

    pub fn untracked(error: impl std::fmt::Display) -> Self {
        Self::error(format!("cannot track the workdir's files: {error}"))
    }

    fn blocked(why: impl std::fmt::Display) -> Self {
        Self::new(StopReason::Blocked, format!("BLOCKED: {why}"))
    }
}

/// What a turn has used.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    pub tokens: TokenUsage,
    pub calls: u32,
    /// The calls that were its own, and not its sub-agents'.
    pub iterations: u32,
    pub cost: Cost,
    pub peak_memory: Option<u64>,
    pub cpu_seconds: Option<f64>,
}

#[derive(Default)]
pub struct Turn {
    rules: TurnRules,
    effects: Vec<Effect>,
    tally: Tally,
    clock: clock::Clock,
    calls: calls::Calls,
    heard: reports::Reported,
    guards: LoopGuards,
    streak: Streak,
    /// That of the runtime's own sub-agents.
    sub_agent_streak: Streak,
    /// Why no further call may leave.
    limit: Option<Ending>,
    /// The calls that wait for the guards to learn how the last tools ended.
    asking: VecDeque<(Purpose, Option<Ending>)>,
    open_asks: Vec<OpenAsk>,
    host_tools: u32,
    /// The owner's messages that the model has not had yet.
    says: Vec<String>,
    corrected: u32,
    /// The ending that stands unless the check or the caller sends the agent back.
    concluded: Option<Ending>,
    /// Whether the runtime has a prompt that it has not finished.
    at_work: bool,
}

impl Turn {
    pub fn new(rules: TurnRules, now: Instant) -> Self {
        Self { rules, clock: clock::Clock::start(now), ..Self::default() }
    }

    pub fn apply(&mut self, input: Input, now: Instant) -> Vec<Effect> {
        if !matches!(input, Input::Deadline | Input::Call(CallEvent::Refused(_))) {
            self.clock.heard = Some(now);
        }
        match input {
            Input::Began => self.at_work = true,
            Input::Report(report) => self.report(report, now),
            Input::CallAsked { purpose, barred } => self.asking.push_back((purpose, barred)),
            Input::Outcomes { purpose, position, outcomes } => {
                self.count_streak(purpose, position, outcomes)
            }
            Input::Call(event) => self.own_call(event),
            Input::ChildCall(event) => self.count(&event),
            Input::Denied { call, marker } => self.denied(&call, &marker),
            Input::Halt(ending) => self.halt(ending),
            Input::Asked(approval) => self.asked(approval, now),
            Input::Resolved(resolved) => self.resolved(resolved, now),
            Input::HostTool { running: true } => self.host_tools += 1,
            Input::HostTool { running: false } => {
                self.host_tools = self.host_tools.saturating_sub(1)
            }
            Input::Checked(failure) => self.checked(failure),
            Input::Continued(text) => self.continued(text),
            Input::Deadline => self.expire(now),
        }
        self.admit_waiting(now);
        self.take_effects()
    }

    /// The effects of the methods that return something else.
    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    /// Takes a message for the next model call, or says why there will be none.
    pub fn say(&mut self, text: &str) -> Result<(), &'static str> {
        if self.limit.is_some() {
            return Err("the turn is ending");
        }
        if self.says.len() == MAX_SAYS {
            return Err("too many messages wait for the next model call");
        }
        self.streak = Streak::default();
        self.emit(events::user(text, UserSource::Say));
        self.says.push(format!("The owner says: {text}"));
        self.effects.push(Effect::SaveProgress);
        Ok(())
    }

    /// Runs one of the goal's tools.
    pub fn goal_tool(&mut self, tool: GoalTool, input: &Value) -> Result<String, String> {
        let goal = self.rules.goal.as_mut().ok_or("this turn has no goal")?;
        let outcome = goal.run(tool, input)?;
        if tool != GoalTool::Finish {
            let tasks = goal.tasks.clone();
            self.emit(goal::tasks_event(&tasks));
            self.effects.push(Effect::SaveTasks(tasks));
        }
        Ok(outcome)
    }

    pub fn open_asks(&self) -> &[OpenAsk] {
        &self.open_asks
    }

    /// The owner's messages that the model has not had.
    pub fn unsaid(&self) -> &[String] {
        &self.says
    }

    /// Whether the runtime could take another prompt now.
    pub fn is_idle(&self) -> bool {
        !self.at_work
    }

    /// Completes an ending, and gives the events that close whatever is still open.
    pub fn close(&mut self, ending: &mut Ending) -> Vec<Kind> {
        ending.tasks = self.rules.goal.as_ref().map(|goal| goal.tasks.clone()).unwrap_or_default();
        let asks = self.open_asks.drain(..).map(OpenAsk::expired);
        asks.chain(self.heard.close_open_tools(ending)).chain(self.heard.take_tails()).collect()
    }

    fn emit(&mut self, kind: Kind) {
        self.effects.push(Effect::Emit(kind));
    }

    fn end(&mut self, ending: Ending) {
        self.effects.push(Effect::End(ending));
    }

    fn halt(&mut self, ending: Ending) {
        self.limit.get_or_insert(ending);
    }

    fn asked(&mut self, approval: Approval, now: Instant) {
        self.clock.pause(now);
        self.open_asks.push(OpenAsk::of(&approval));
        self.emit(Kind::Approval(approval));
        self.effects.push(Effect::SaveProgress);
    }

    fn resolved(&mut self, resolved: ApprovalResolved, now: Instant) {
        self.open_asks.retain(|open| open.id != resolved.id);
        if self.open_asks.is_empty() {
            self.clock.resume(now);
        }
        self.emit(Kind::ApprovalResolved(resolved));
        self.effects.push(Effect::SaveProgress);
    }
}
