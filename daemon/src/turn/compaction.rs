//! Has the runtime compact where it does not by itself, and ends a turn that does little else.

use cavvy_proto::v1::{StopReason, UserSource};
use cavvy_wire::is_overflow;

use super::{Effect, Ending, Turn};
use crate::events::notice;
use crate::gateway::CallEnd;

/// How many compactions in a row may come with no tool call between them.
const MAX_IDLE: u32 = 3;
/// How many may come with only one model call between them.
const MAX_CLOSE: u32 = 12;
const CARRY_ON: &str = "The conversation was replaced by a summary of it, to make room. Carry on \
    with the task from where you were.";
/// The text of a turn that was to compact a conversation which the model has had no part in.
pub const NOTHING_TO_COMPACT: &str = "there is nothing to summarise";
const REMEDY: &str = "choose a model with a larger window, or shorten the prompt and the \
    instructions; --harness builtin needs the least room";

/// A turn's compactions so far.
#[derive(Default)]
pub(super) struct Compactions {
    /// Whether the latest call failed in a way that a compaction may cure.
    overflowed: bool,
    /// Whether a reply has called a tool since the latest compaction.
    saw_tools: bool,
    /// How many of the turn's model calls have had a reply, in all and at the latest compaction.
    replies: u32,
    latest: u32,
    idle: u32,
    close: u32,
    /// Whether there has been one since the runtime's latest order.
    happened: bool,
    /// The count of replies at which the turn ordered one, while the runtime is at it.
    ordered: Option<u32>,
}

impl Compactions {
    pub(super) fn call_ended(&mut self, end: &CallEnd) {
        self.overflowed = end.is_overflow;
        if end.failure.is_none() {
            self.replies = self.replies.saturating_add(1);
            self.saw_tools |= end.tool_calls;
        }
    }
}

impl Turn {
    pub(super) fn compacted(&mut self) {
        self.loop_guards.forget();
        self.reported.answer.begin_message();
        self.emit(notice("compaction", "the runtime summarised the conversation to make room"));
        let state = &mut self.compactions;
        // One of the calls since the last was for the summary.
        let calls = state.replies.saturating_sub(state.latest);
        state.close = if calls <= 2 { state.close + 1 } else { 1 };
        state.idle = if std::mem::take(&mut state.saw_tools) { 1 } else { state.idle + 1 };
        (state.latest, state.happened) = (state.replies, true);
        if state.idle > MAX_IDLE || state.close > MAX_CLOSE {
            let count = state.idle.max(state.close);
            self.end(Ending::error(format!(
                "the context window was full again right after each of {count} compactions, so it \
                 is too small for this work; {REMEDY}"
            )));
        }
    }

    /// Handles the end of an order if a compaction was its purpose or is its cure, and returns
    /// whether it did.
    pub(super) fn finish_compaction(&mut self, outcome: &Result<(), String>) -> bool {
        let state = &mut self.compactions;
        let (happened, ordered) = (std::mem::take(&mut state.happened), state.ordered.take());
        let failure = self.calls.failure.as_ref();
        // Claude Code may find by its own count that a request would not fit.
        let is_full = std::mem::take(&mut state.overflowed)
            || (failure.is_none() && outcome.as_ref().is_err_and(|error| is_overflow(error)));
        let has_failed = outcome.is_err() || failure.is_some();
        match ordered {
            _ if has_failed && (self.rules.compacts || ordered.is_some() || !is_full) => {
                return false;
            }
            _ if self.rules.compacts => {
                let text =
                    if happened { "the conversation is summarised" } else { NOTHING_TO_COMPACT };
                self.end(Ending::new(StopReason::Done, text));
            }
            Some(_) if !happened => self.end(Ending::error(format!(
                "the request does not fit the context window, and {NOTHING_TO_COMPACT}; {REMEDY}"
            ))),
            // The model has not seen the prompt, and a summary may have only a part of it.
            Some(0) => {
                self.is_working = true;
                self.effects.push(Effect::RepeatPrompt);
            }
            Some(_) => self.send_back(CARRY_ON.into(), UserSource::Nudge),
            None if has_failed => {
                (state.ordered, self.calls.failure) = (Some(state.replies), None);
                self.is_working = true;
                self.effects.push(Effect::Compact);
            }
            None => {
                (state.idle, state.close) = (0, 0);
                return false;
            }
        }
        true
    }
}
