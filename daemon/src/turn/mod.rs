//! The rules of one turn, as a state machine that does no I/O. The runtime, the gateway and the
//! clock feed it, and it decides when the agent's work is over. It is the same for every harness.
//! A cancel, a denied prompt or a resource limit ends a turn from outside, in `execute`.
//!
//! `reports` handles what the runtime reports, `calls` admits and counts model calls, `answer`
//! decides what follows a final answer, and `clock` keeps the time limits. `goal` and `loop_guards`
//! hold the rules of unattended runs, and `streak` stops a loop in any turn. `compaction` deals
//! with a full context window, and `unreported` with the tool calls that a runtime keeps quiet about.
//! `observed` gives events to the calls of an agent that misreports them.

mod answer;
mod answer_text;
mod calls;
mod clock;
mod compaction;
mod goal;
mod loop_guards;
mod observed;
mod open_approval;
mod reports;
mod schema;
mod streak;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod tests_limits;
#[cfg(test)]
mod tests_observed;
#[cfg(test)]
mod tests_unattended;
mod unreported;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{Approval, ApprovalResolved, StopReason, UserSource};
use cavvy_wire::TokenUsage;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::compaction::NOTHING_TO_COMPACT;
pub use self::goal::{Goal, GoalRules, GoalTool, Task};
use self::loop_guards::LoopGuards;
pub use self::loop_guards::{LoopGuardRules, ProposedCall};
pub use self::open_approval::OpenApproval;
pub use self::schema::Schema;
use self::streak::Streak;
pub use self::streak::ToolOutcome;
pub use self::unreported::FinishedCall;
use crate::events;
use crate::gateway::{CallEvent, Purpose};
use crate::harness::Report;
use crate::journal::Cost;

/// The limit on `done.text`.
pub const MAX_TEXT: usize = 1 << 20;

/// How many steering messages (those of `cavvy say`) may wait for the next model call.
const MAX_STEERING_MESSAGES: usize = 12;

/// The limits and checks that a [`Turn`] applies, fixed at its start.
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
    /// What the turns that share its cost limits have cost so far, if it is one of several attempts.
    pub other_attempts: Option<f64>,
    /// Whether the model's price is known.
    pub priced: bool,
    pub schema: Option<Schema>,
    pub corrections: u32,
    /// Whether policies check replies. Reasoning is then not shown, since they do not check that.
    pub judges_output: bool,
    /// Whether the gateway, and not the runtime, tells of tool calls and of a turn's failure.
    pub observes_calls: bool,
    /// It matches the result of such a call if its command has failed.
    pub failed_command: Option<regex::Regex>,
    /// Whether a final answer has to pass a check.
    pub until: bool,
    /// Whether the caller is asked about a final answer.
    pub continuation: bool,
    /// Whether its work is only to compact the conversation.
    pub compacts: bool,
    pub goal: Option<Goal>,
    pub loop_guards: LoopGuardRules,
}

/// An event that is fed to a [`Turn`].
#[derive(Debug, Clone)]
pub enum Input {
    /// The runtime or the command has been given its work.
    Began,
    Report(Report),
    /// The runtime wants to call the model. Each of these is answered by one `Effect::Admit`, in
    /// order.
    CallRequested {
        purpose: Purpose,
        /// The limit that a parent turn has reached, if any.
        parent_limit: Option<Ending>,
    },
    /// The results that a model call is about to carry, in a conversation of this length.
    Outcomes {
        purpose: Purpose,
        position: usize,
        outcomes: Vec<ToolOutcome>,
    },
    /// The same as events, from a runtime that reports only some of its calls.
    FinishedCalls(Vec<FinishedCall>),
    /// The calls that a runtime whose calls are observed is about to get.
    Passed(Vec<ProposedCall>),
    /// Its calls whose results a model call is about to carry.
    Results(Vec<(ProposedCall, String)>),
    Call(CallEvent),
    /// An event of a sub-agent's model call, whose cost counts for this turn too.
    ChildCall(CallEvent),
    /// A policy kept a call from running.
    Denied {
        call: ProposedCall,
        marker: String,
    },
    /// No further model call may be made, and the turn is to have this ending.
    Halt(Ending),
    ApprovalRequested(Approval),
    ApprovalResolved(ApprovalResolved),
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

/// An action that a [`Turn`] asks its driver to perform.
#[derive(Debug, PartialEq)]
pub enum Effect {
    Emit(Kind),
    Admit(CallDecision),
    Prompt(String),
    /// Send the turn's own prompt again.
    RepeatPrompt,
    /// Have the runtime compact its conversation.
    Compact,
    /// Run the check of a final answer.
    Check,
    /// Ask the caller about this final answer.
    Consult(String),
    SaveConversation(String),
    SaveProgress,
    SaveTasks(Vec<Task>),
    /// Restart the runtime, which could not find its conversation.
    Reopen,
    End(Ending),
}

/// A turn's decision on a model call that the runtime wants to make.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CallDecision {
    /// The call is sent, with these steering messages added.
    Go(Vec<String>),
    Stop,
    /// The call is not sent. The runtime gets this text as the model's final reply, which leaves
    /// its history well-formed.
    Answer(String),
}

/// How a turn ended: the stop reason, the final text and any structured results.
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

/// What a turn has used: tokens, model calls, money, memory and CPU time. It is stored as JSON.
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

/// The state machine of one turn. [`Turn::apply`] takes an [`Input`] and returns [`Effect`]s.
#[derive(Default)]
pub struct Turn {
    rules: TurnRules,
    effects: Vec<Effect>,
    tally: Tally,
    clock: clock::Clock,
    calls: calls::Calls,
    compactions: compaction::Compactions,
    reported: reports::Reported,
    unreported: unreported::Unreported,
    observed: observed::Observed,
    loop_guards: LoopGuards,
    streak: Streak,
    /// The streak of the runtime's built-in sub-agents, which is counted separately.
    sub_agent_streak: Streak,
    /// The limit that has been reached, after which no model call is admitted.
    limit: Option<Ending>,
    /// The model calls that wait until the loop guards know how the last tool calls ended.
    waiting_calls: VecDeque<(Purpose, Option<Ending>)>,
    open_approvals: Vec<OpenApproval>,
    host_tools: u32,
    /// The steering messages that the model has not received yet.
    steering: Vec<String>,
    corrected: u32,
    unanswered: Option<answer::Unanswered>,
    /// The ending that stands unless the check or the caller sends the agent back.
    pending_ending: Option<Ending>,
    /// Whether the runtime has a prompt that it has not finished.
    is_working: bool,
}

impl Turn {
    pub fn new(rules: TurnRules, now: Instant) -> Self {
        let unanswered = Some(answer::Unanswered::First);
        Self { rules, clock: clock::Clock::start(now), unanswered, ..Self::default() }
    }

    pub fn apply(&mut self, input: Input, now: Instant) -> Vec<Effect> {
        if !matches!(input, Input::Deadline | Input::Call(CallEvent::Refused(_))) {
            self.clock.last_activity = Some(now);
        }
        match input {
            Input::Began => self.is_working = true,
            Input::Report(report) => self.report(report, now),
            Input::CallRequested { purpose, parent_limit } => {
                self.waiting_calls.push_back((purpose, parent_limit))
            }
            Input::Outcomes { purpose, position, outcomes } => {
                self.count_streak(purpose, position, outcomes)
            }
            Input::FinishedCalls(calls) => self.calls_finished(calls, now),
            Input::Passed(calls) => self.calls_passed(calls),
            Input::Results(results) => self.results_sent(results),
            Input::Call(event) => self.own_call(event),
            Input::ChildCall(event) => self.count(&event),
            Input::Denied { call, marker } => self.denied(&call, &marker),
            Input::Halt(ending) => self.halt(ending),
            Input::ApprovalRequested(approval) => self.approval_requested(approval, now),
            Input::ApprovalResolved(resolved) => self.approval_resolved(resolved, now),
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

    /// Takes the effects of `propose`, `say` and `goal_tool`, which do not return them.
    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    /// Queues a steering message for the next model call, or says why it cannot.
    pub fn say(&mut self, text: &str) -> Result<(), &'static str> {
        if self.limit.is_some() {
            return Err("the turn is ending");
        }
        if self.steering.len() == MAX_STEERING_MESSAGES {
            return Err("too many messages wait for the next model call");
        }
        self.streak = Streak::default();
        self.emit(events::user(text, UserSource::Say));
        self.steering.push(format!("The owner says: {text}"));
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

    pub fn open_approvals(&self) -> &[OpenApproval] {
        &self.open_approvals
    }

    /// The steering messages that the model has not received.
    pub fn undelivered_steering(&self) -> &[String] {
        &self.steering
    }

    /// Whether the runtime could take another prompt now.
    pub fn is_idle(&self) -> bool {
        !self.is_working
    }

    /// Completes an ending, and gives the events that close whatever is still open.
    pub fn close(&mut self, ending: &mut Ending) -> Vec<Kind> {
        ending.tasks = self.rules.goal.as_ref().map(|goal| goal.tasks.clone()).unwrap_or_default();
        self.close_observed();
        let emitted = |effect| if let Effect::Emit(kind) = effect { Some(kind) } else { None };
        let observed = self.take_effects().into_iter().filter_map(emitted);
        let approvals = self.open_approvals.drain(..).map(OpenApproval::expired);
        approvals
            .chain(observed)
            .chain(self.unreported.take_events())
            .chain(self.reported.close_open_tools(ending))
            .chain(self.reported.take_tails())
            .collect()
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

    fn approval_requested(&mut self, approval: Approval, now: Instant) {
        self.clock.pause(now);
        self.open_approvals.push(OpenApproval::of(&approval));
        self.emit(Kind::Approval(approval));
        self.effects.push(Effect::SaveProgress);
    }

    fn approval_resolved(&mut self, resolved: ApprovalResolved, now: Instant) {
        self.open_approvals.retain(|open| open.id != resolved.id);
        if self.open_approvals.is_empty() {
            self.clock.resume(now);
        }
        self.emit(Kind::ApprovalResolved(resolved));
        self.effects.push(Effect::SaveProgress);
    }
}
