//! The rules of one turn, as a state machine that does no I/O. The runtime, the gateway and the
//! clock feed it, and it alone decides how the turn ends.

use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{Output, OutputStream, StopReason, UserSource};
use serde::{Deserialize, Serialize};

use super::events::{self, notice};
use super::schema::Schema;
use crate::gateway::{CallEnd, Tokens};
use crate::harness::{Fault, Report};
use crate::journal::Cost;
use crate::text;

/// The limit on `done.text`.
pub const MAX_TEXT: usize = 1 << 20;
/// How much of a command's output the journal keeps.
const KEPT_OUTPUT: usize = 1 << 20;
/// Claude Code answers a 400 with twelve requests, each with fewer optional features.
const MAX_FAILED_CALLS: u32 = 16;
const MAX_REFUSAL_NOTICES: u32 = 10;
const MAX_OPEN_TOOLS: usize = 1024;
/// How long a finished turn waits for the usage of a call that is still in flight.
const LAST_CALL_GRACE: Duration = Duration::from_secs(1);

/// How long changes to files wait for the report of the tool call that made them. codex reports
/// a quick command only once it has ended.
const TOOL_REPORT_GRACE: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Rules {
    /// The runtime's name, for messages.
    pub runtime: &'static str,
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
}

#[derive(Debug)]
pub enum Input {
    /// The runtime or the command has been given its work.
    Began,
    Report(Report),
    /// A model call wants to leave. The effects have one `Admit`.
    CallAsked,
    CallAccepted {
        guess: f64,
    },
    CallRetrying(String),
    CallEnded(CallEnd),
    CallRefused(String),
    /// The time that `deadline` gave has come.
    Deadline,
}

#[derive(Debug, PartialEq)]
pub enum Effect {
    Emit(Kind),
    Admit(bool),
    Prompt(String),
    SaveConversation(String),
    SaveTally,
    /// The runtime does not have the conversation.
    Reopen,
    End(Ending),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Ending {
    pub reason: StopReason,
    pub text: String,
    pub output_json: Option<String>,
    pub exit_code: Option<i32>,
}

impl Ending {
    pub fn new(reason: StopReason, text: impl ToString) -> Self {
        Self { reason, text: text.to_string(), ..Self::default() }
    }

    pub fn error(cause: impl ToString) -> Self {
        Self::new(StopReason::RuntimeError, cause)
    }
}

/// What a turn has used.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub tokens: Tokens,
    pub calls: u32,
    pub cost: Cost,
}

pub struct Turn {
    rules: Rules,
    tally: Tally,
    began: Instant,
    /// The last sign of life, once the runtime has its prompt.
    heard: Option<Instant>,
    /// Calls that were let out, less those that the provider turned down.
    iterations: u32,
    in_flight: u32,
    /// Accepted calls whose cost is not known yet, or never will be.
    uncosted: u32,
    failed_calls: u32,
    refusals: u32,
    /// Why the latest call failed, and why the latest request was refused.
    failure: Option<String>,
    refusal: Option<String>,
    /// The limit that has kept a call from leaving.
    limit: Option<Ending>,
    /// The latest reply asked for tools, and not all tools make reports.
    tools_asked: bool,
    /// The ids of the calls that have no result yet, as their events have them.
    open_tools: Vec<String>,
    /// Whether a tool call has been reported since the latest model call left.
    tool_reported: bool,
    answer: String,
    new_message: bool,
    corrected: u32,
    output_bytes: usize,
    /// The runtime has finished, and the turn waits for a call in flight until this time.
    finishing: Option<(Result<(), String>, Instant)>,
}

impl Turn {
    pub fn new(rules: Rules, now: Instant) -> Self {
        Self {
            rules,
            tally: Tally::default(),
            began: now,
            heard: None,
            iterations: 0,
            in_flight: 0,
            uncosted: 0,
            failed_calls: 0,
            refusals: 0,
            failure: None,
            refusal: None,
            limit: None,
            tools_asked: false,
            open_tools: Vec::new(),
            tool_reported: false,
            answer: String::new(),
            new_message: false,
            corrected: 0,
            output_bytes: 0,
            finishing: None,
        }
    }

    pub fn tally(&self) -> Tally {
        let unknown = self.tally.cost.unknown || (self.uncosted > 0 && !self.rules.priced);
        Tally { cost: Cost { unknown, ..self.tally.cost }, ..self.tally }
    }

    /// A result for each call that has none, such as a server that the agent has left running.
    pub fn close_open_tools(&mut self, ending: &Ending) -> Vec<Kind> {
        let close = |id: String| {
            events::tool_result(
                &id,
                "[still running when the turn ended]",
                ending.reason != StopReason::Done,
            )
        };
        self.open_tools.drain(..).map(close).collect()
    }

    /// When to feed `Input::Deadline`, unless something else happens first.
    pub fn deadline(&self) -> Option<Instant> {
        [self.times_out(), self.stalls(), self.finishing.as_ref().map(|(_, at)| *at)]
            .into_iter()
            .flatten()
            .min()
    }

    /// Until when changes to files should wait, so that they follow the call that made them.
    pub fn changes_wait(&self) -> Option<Instant> {
        Some(self.heard.filter(|_| self.tools_asked && !self.tool_reported)? + TOOL_REPORT_GRACE)
    }

    fn times_out(&self) -> Option<Instant> {
        Some(self.began + self.rules.timeout?)
    }

    fn stalls(&self) -> Option<Instant> {
        // The gateway bounds a call's silence.
        Some(self.heard.filter(|_| self.in_flight == 0)? + self.patience()?)
    }

    fn patience(&self) -> Option<Duration> {
        if self.tools_asked || !self.open_tools.is_empty() {
            self.rules.tool_stall
        } else {
            self.rules.stall
        }
    }

    pub fn apply(&mut self, input: Input, now: Instant) -> Vec<Effect> {
        if !matches!(input, Input::Deadline | Input::CallRefused(_)) {
            self.heard = Some(now);
        }
        match input {
            Input::Began => Vec::new(),
            Input::Report(report) => self.report(report, now),
            Input::CallAsked => vec![Effect::Admit(self.admit())],
            Input::CallAccepted { guess } => {
                self.tally.calls += 1;
                self.tally.cost.guessed += guess;
                self.uncosted += 1;
                vec![Effect::SaveTally]
            }
            Input::CallRetrying(message) => vec![Effect::Emit(notice("retry", message))],
            Input::CallEnded(end) => self.call_ended(end),
            Input::CallRefused(message) => {
                self.refusals = self.refusals.saturating_add(1);
                self.refusal = Some(message.clone());
                let shown = self.refusals <= MAX_REFUSAL_NOTICES;
                shown
                    .then(|| Effect::Emit(notice("model_request_refused", message)))
                    .into_iter()
                    .collect()
            }
            Input::Deadline => self.expire(now),
        }
    }

    fn report(&mut self, report: Report, now: Instant) -> Vec<Effect> {
        let effect = match report {
            Report::Conversation(id) => Effect::SaveConversation(id),
            Report::NewMessage => {
                self.new_message = true;
                return Vec::new();
            }
            Report::Text(delta) => {
                if !delta.is_empty() && std::mem::take(&mut self.new_message) {
                    self.answer.clear();
                }
                self.answer += text::head(&delta, MAX_TEXT - self.answer.len());
                return events::deltas(&delta).map(Kind::Text).map(Effect::Emit).collect();
            }
            Report::Reasoning(delta) => {
                return events::deltas(&delta).map(Kind::Reasoning).map(Effect::Emit).collect();
            }
            Report::ToolCall { id, name, native_name, input } => {
                self.tool_reported = true;
                if self.open_tools.len() == MAX_OPEN_TOOLS {
                    return vec![self.runtime_error(&format!(
                        "began more than {MAX_OPEN_TOOLS} tool calls at once"
                    ))];
                }
                self.open_tools.push(events::name(&id));
                Effect::Emit(events::tool_call(&id, &name, &native_name, &input))
            }
            Report::ToolResult { id, output, is_error } => {
                let id = events::name(&id);
                // A command that an earlier turn left running has had its result.
                let Some(open) = self.open_tools.iter().position(|open| *open == id) else {
                    return Vec::new();
                };
                self.open_tools.remove(open);
                Effect::Emit(events::tool_result(&id, &output, is_error))
            }
            Report::Compacted => Effect::Emit(notice(
                "compaction",
                "the runtime summarised the conversation to make room",
            )),
            Report::Finished(outcome) if self.in_flight > 0 => {
                self.finishing = Some((outcome, now + LAST_CALL_GRACE));
                return Vec::new();
            }
            Report::Finished(outcome) => return self.finish(outcome),
            Report::Lost(Fault::MissingConversation) => Effect::Reopen,
            Report::Lost(Fault::Closed) => self.runtime_error("closed its output"),
            Report::Lost(Fault::Other(what)) => self.runtime_error(&what),
            Report::Output(stream, bytes) => return self.output(stream, &bytes),
            Report::Exited(status) => {
                let exit_code = status.code().or(status.signal().map(|signal| 128 + signal));
                Effect::End(Ending { exit_code, ..Ending::new(StopReason::Done, "") })
            }
        };
        vec![effect]
    }

    fn runtime_error(&self, what: &str) -> Effect {
        let earlier = self
            .failure
            .as_ref()
            .map(|failure| format!("; before that, {failure}"))
            .unwrap_or_default();
        Effect::End(Ending::error(format!("{} {what}{earlier}", self.rules.runtime)))
    }

    fn output(&mut self, stream: OutputStream, bytes: &[u8]) -> Vec<Effect> {
        let was_whole = self.output_bytes <= KEPT_OUTPUT;
        self.output_bytes = self.output_bytes.saturating_add(bytes.len());
        if self.output_bytes <= KEPT_OUTPUT {
            return vec![Effect::Emit(Kind::Output(Output {
                stream: stream.into(),
                data: bytes.into(),
                omitted: false,
            }))];
        }
        let cut = was_whole
            .then(|| notice("output_cut", "the journal keeps no more of this command's output"));
        cut.into_iter()
            .chain([Kind::Output(Output { omitted: true, ..Output::default() })])
            .map(Effect::Emit)
            .collect()
    }

    fn admit(&mut self) -> bool {
        self.limit = self.limit.take().or_else(|| self.reached_limit());
        (self.tools_asked, self.tool_reported) = (false, false);
        if self.limit.is_none() {
            self.iterations += 1;
            self.in_flight += 1;
            self.refusal = None;
        }
        self.limit.is_none()
    }

    fn reached_limit(&self) -> Option<Ending> {
        let Rules { max_iterations, max_cost, max_session_cost, spent, .. } = self.rules;
        let (cost, unknown) = (self.tally.cost.charged(), self.tally.cost.unknown);
        let budget = |text: String| Some(Ending::new(StopReason::Budget, text));
        // Sums of prices are not exact, and a limit that is met to the cent is met.
        let reached = |cost: f64| move |limit: &f64| cost >= limit * (1.0 - 1e-9);
        if let Some(limit) = max_iterations.filter(|limit| self.iterations >= *limit) {
            Some(Ending::new(
                StopReason::MaxIterations,
                format!("the turn reached its limit of {limit} model calls"),
            ))
        } else if let Some(limit) = max_cost.filter(reached(cost)) {
            budget(format!("the turn has cost ${cost:.4}, and its limit is ${limit}"))
        } else if let Some(limit) = max_session_cost.filter(reached(spent + cost)) {
            budget(format!("the session has cost ${:.4}, and its limit is ${limit}", spent + cost))
        } else if unknown && (max_cost.is_some() || max_session_cost.is_some()) {
            budget(
                "the provider did not say what a call used, so the cost limit cannot be kept"
                    .into(),
            )
        } else {
            None
        }
    }

    fn call_ended(&mut self, end: CallEnd) -> Vec<Effect> {
        self.in_flight = self.in_flight.saturating_sub(1);
        self.tools_asked = end.tool_calls && end.failure.is_none();
        self.tally.tokens.add(&end.tokens.unwrap_or_default());
        match end.cost {
            Some(cost) => {
                self.tally.cost.known += cost;
                self.tally.cost.guessed = (self.tally.cost.guessed - end.guess).max(0.0);
                self.uncosted = self.uncosted.saturating_sub(1);
            }
            None => self.tally.cost.unknown |= end.failure.is_none(),
        }
        if !end.accepted {
            self.iterations = self.iterations.saturating_sub(1);
        }
        self.failed_calls = if end.failure.is_some() { self.failed_calls + 1 } else { 0 };
        self.failure = end.failure;

        let mut effects = vec![Effect::SaveTally];
        if let Some(failure) =
            self.failure.as_ref().filter(|_| self.failed_calls >= MAX_FAILED_CALLS)
        {
            effects.push(Effect::End(Ending::error(failure)));
        } else if let Some((outcome, _)) = self.finishing.take_if(|_| self.in_flight == 0) {
            effects.extend(self.finish(outcome));
        }
        effects
    }

    fn expire(&mut self, now: Instant) -> Vec<Effect> {
        let due = |at: Option<Instant>, span: Option<Duration>| {
            at.filter(|at| *at <= now).and(span).map(humantime::format_duration)
        };
        if let Some((outcome, _)) = self.finishing.take_if(|(_, at)| *at <= now) {
            self.finish(outcome)
        } else if let Some(span) = due(self.times_out(), self.rules.timeout) {
            vec![Effect::End(Ending::new(
                StopReason::Timeout,
                format!("the turn reached its time limit of {span}"),
            ))]
        } else if let Some(span) = due(self.stalls(), self.patience()) {
            let when =
                if self.answer.is_empty() || self.tools_asked { "" } else { " after it answered" };
            let stalled = || self.runtime_error(&format!("hung{when}: it did nothing for {span}"));
            vec![self.limit.clone().map_or_else(stalled, Effect::End)]
        } else {
            Vec::new()
        }
    }

    fn finish(&mut self, outcome: Result<(), String>) -> Vec<Effect> {
        // The gateway knows the real cause. The runtime was told only that the call had ended.
        let failed = outcome.err().map(|error| {
            self.refusal.take().unwrap_or(format!("{} failed: {error}", self.rules.runtime))
        });
        if let Some(ending) =
            self.limit.take().or(self.failure.take().or(failed).map(Ending::error))
        {
            return vec![Effect::End(ending)];
        }
        let answer = std::mem::take(&mut self.answer);
        let ending = match self
            .rules
            .schema
            .as_ref()
            .map(|schema| schema.check(&answer))
            .transpose()
        {
            Ok(output_json) => Ending { output_json, ..Ending::new(StopReason::Done, answer) },
            Err(problem) if self.corrected < self.rules.corrections => {
                self.corrected += 1;
                let correction = Schema::correction(&problem);
                return vec![
                    Effect::Emit(events::user(&correction, UserSource::Nudge)),
                    Effect::Prompt(correction),
                ];
            }
            Err(problem) => Ending::error(format!(
                "the answer does not match the output schema after {} corrections: {problem}\n\nThe answer was:\n{answer}",
                self.corrected
            )),
        };
        vec![Effect::End(ending)]
    }
}

#[cfg(test)]
#[path = "turn_tests.rs"]
mod tests;
