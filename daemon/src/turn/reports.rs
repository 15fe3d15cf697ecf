//! Turns the reports of a runtime or a command into events, and collects the final answer.

use std::collections::VecDeque;
use std::os::unix::process::ExitStatusExt;
use std::time::Instant;

use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{Output, OutputStream, StopReason};
use serde_json::Value;

use super::answer_text::AnswerText;
use super::clock::LAST_CALL_GRACE;
use super::{Effect, Ending, Turn};
use crate::events::{self, notice};
use crate::harness::{DENIED_TOOL_PREFIX, Fault, HOST_PREFIX, Report};

/// How much of the beginning of a command's output the journal keeps.
pub(super) const KEPT_OUTPUT: usize = 1 << 20;
/// How much of the end of the output it keeps. This is per stream, so that a flood on one does not
/// displace the other.
const KEPT_TAIL: usize = 256 << 10;
const MAX_OPEN_TOOLS: usize = 1024;

/// What the runtime or the command has reported so far in this turn.
#[derive(Default)]
pub(super) struct Reported {
    /// The ids of the calls that have no result yet, as their events have them.
    open_tools: Vec<String>,
    /// Whether a tool call has been reported since the latest model call left.
    pub tool_reported: bool,
    pub answer: AnswerText,
    output_bytes: usize,
    /// The end of what was omitted of each stream. The one that was written last comes last.
    tails: Vec<(OutputStream, VecDeque<u8>)>,
}

impl Reported {
    pub(super) fn has_open_tools(&self) -> bool {
        !self.open_tools.is_empty()
    }

    pub(super) fn is_open(&self, id: &str) -> bool {
        self.open_tools.iter().any(|open| open == id)
    }

    fn omit(&mut self, stream: OutputStream, bytes: &[u8]) {
        let known = self.tails.iter().position(|tail| tail.0 == stream);
        let mut tail = known.map(|at| self.tails.remove(at).1).unwrap_or_default();
        tail.extend(bytes);
        tail.drain(..tail.len().saturating_sub(KEPT_TAIL));
        self.tails.push((stream, tail));
    }

    pub(super) fn take_tails(&mut self) -> impl Iterator<Item = Kind> + use<> {
        std::mem::take(&mut self.tails).into_iter().map(|(stream, data)| {
            let (stream, data) = (stream.into(), data.into());
            Kind::Output(Output { stream, data, omitted: false, tail: true })
        })
    }

    /// A result for each call that has none, such as a server that the agent has left running.
    pub(super) fn close_open_tools(&mut self, ending: &Ending) -> Vec<Kind> {
        let failed = ending.reason != StopReason::Done;
        let close =
            |id: String| events::tool_result(&id, "[still running when the turn ended]", failed);
        self.open_tools.drain(..).map(close).collect()
    }
}

impl Turn {
    pub(super) fn report(&mut self, report: Report, now: Instant) {
        if let Report::NewMessage | Report::Reasoning(_) | Report::Compacted | Report::Finished(_) =
            report
        {
            self.show_unreported();
        }
        match report {
            Report::Conversation(id) => self.effects.push(Effect::SaveConversation(id)),
            Report::NewMessage => self.reported.answer.begin_message(),
            Report::Cut => self.reported.answer.keep(),
            Report::Text(delta) => {
                self.reported.answer.push(&delta);
                self.effects.extend(events::deltas(&delta).map(Kind::Text).map(Effect::Emit));
            }
            Report::Reasoning(_) if self.rules.judges_output => {}
            Report::Reasoning(delta) => {
                self.effects.extend(events::deltas(&delta).map(Kind::Reasoning).map(Effect::Emit));
            }
            Report::ToolCall { id, name, native_name, input } => {
                self.tool_call(&id, &name, &native_name, &input);
            }
            Report::ToolResult { id, output, is_error, failed } => {
                self.tool_result(&id, &output, is_error, failed)
            }
            Report::ToolBegan(id) => self.tool_reported(&id, None),
            Report::ToolEnded { id, output, failed } => {
                self.tool_reported(&id, Some((output, failed)))
            }
            Report::Compacted => self.compacted(),
            Report::Notice(code, message) => self.emit(notice(code, message)),
            Report::Finished(outcome) if self.calls.in_flight > 0 => {
                self.clock.finishing = Some((outcome, now + LAST_CALL_GRACE));
            }
            Report::Finished(outcome) => self.finish(outcome),
            Report::Interrupted => {
                self.is_working = false;
                self.end(Ending::cancelled());
            }
            Report::Lost(Fault::MissingConversation) => self.effects.push(Effect::Reopen),
            Report::Lost(Fault::Closed) => self.end(self.runtime_error("closed its output")),
            Report::Lost(Fault::Other(what)) => self.end(self.runtime_error(&what)),
            Report::Output(stream, bytes) => self.output(stream, &bytes),
            Report::Exited(status) => {
                let exit_code = status.code().or(status.signal().map(|signal| 128 + signal));
                self.is_working = false;
                self.end(Ending { exit_code, ..Ending::new(StopReason::Done, "") });
            }
        }
    }

    pub(super) fn tool_result(&mut self, id: &str, output: &str, is_error: bool, failed: bool) {
        let id = events::name(id);
        // A command that an earlier turn left running has had its result.
        if let Some(open) = self.reported.open_tools.iter().position(|open| *open == id) {
            self.reported.open_tools.remove(open);
            self.emit(events::tool_result(&id, output, is_error));
            self.tool_ended(&id, output, failed);
        }
    }

    pub(super) fn tool_call(&mut self, id: &str, name: &str, native_name: &str, input: &Value) {
        self.reported.tool_reported = true;
        self.reported.answer.supersede();
        if native_name.starts_with(DENIED_TOOL_PREFIX) || !self.before_report_of(&events::name(id))
        {
            return;
        }
        if self.reported.open_tools.len() == MAX_OPEN_TOOLS {
            let what = format!("began more than {MAX_OPEN_TOOLS} tool calls at once");
            return self.end(self.runtime_error(&what));
        }
        self.reported.open_tools.push(events::name(id));
        let name = name.strip_prefix(HOST_PREFIX).unwrap_or(name);
        self.emit(events::tool_call(id, name, native_name, input));
    }

    pub(super) fn runtime_error(&self, what: &str) -> Ending {
        let earlier =
            self.calls.failure.as_ref().map(|failure| format!("; before that, {failure}"));
        Ending::error(format!("{} {what}{}", self.rules.runtime, earlier.unwrap_or_default()))
    }

    fn output(&mut self, stream: OutputStream, bytes: &[u8]) {
        let was_whole = self.reported.output_bytes <= KEPT_OUTPUT;
        self.reported.output_bytes = self.reported.output_bytes.saturating_add(bytes.len());
        if self.reported.output_bytes <= KEPT_OUTPUT {
            let kept = Output { stream: stream.into(), data: bytes.into(), ..Output::default() };
            return self.emit(Kind::Output(kept));
        }
        if was_whole {
            let message = "of the rest of this command's output, the journal keeps only the end";
            self.emit(notice("output_cut", message));
        }
        self.reported.omit(stream, bytes);
        self.emit(Kind::Output(Output { omitted: true, ..Output::default() }));
    }
}
