//! Stops an agent that is stuck: one that repeats a call, or whose tools keep failing.

use std::collections::HashMap;

use serde_json::Value;

use super::{Ending, Turn};
use crate::events::{self, notice};
use crate::gateway::Purpose;
use crate::request::options::Options;

/// When this many different calls are remembered, they are all forgotten.
const MAX_SEEN: usize = 10_000;
/// How many identical calls in a row with identical results end a turn, unless it is told otherwise.
const DEFAULT_IDENTICAL: u32 = 30;
const NUMBERS: [&str; 11] =
    ["two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"];

/// The count at which each guard ends the turn, if it is on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct GuardRules {
    pub repeats: Option<u32>,
    pub failures: Option<u32>,
    /// Identical calls in a row with identical results. This guard needs no option.
    pub identical: Option<u32>,
}

impl GuardRules {
    pub fn of(options: &Options) -> Self {
        let on = |switch: Option<bool>| switch.or(options.goal) == Some(true);
        // Under the repeat guard, `max_repeats` counts refusals, and is small.
        let least = if on(options.repeat_guard) { DEFAULT_IDENTICAL } else { 0 };
        Self {
            identical: Some(options.max_repeats.unwrap_or(DEFAULT_IDENTICAL).max(least)),
            repeats: on(options.repeat_guard).then_some(options.max_repeats.unwrap_or(4)),
            failures: on(options.failure_guard).then_some(options.max_failures.unwrap_or(8)),
        }
    }

    /// Whether a guard has to see each call before the runtime does.
    pub fn hold_calls(self) -> bool {
        self.repeats.is_some() || self.failures.is_some()
    }
}

/// A call in a reply that the runtime has not seen yet.
#[derive(Debug, Clone, Default)]
pub struct ProposedCall {
    pub id: String,
    pub name: String,
    pub native_name: String,
    pub input: Value,
    pub repeatable: bool,
    /// Whether a runtime always reports it. One that it does not report has then failed.
    pub reported: bool,
}

#[derive(Default)]
pub(super) struct LoopGuards {
    /// The calls since the last change of a file or compaction.
    seen: HashMap<blake3::Hash, Outputs>,
    /// The file tracker's counter at the last reply.
    activity: u64,
    /// The calls of the last reply that have no result yet, by id.
    awaited: Vec<(String, blake3::Hash)>,
    repeats: u32,
    failures: u32,
}

#[derive(Default)]
struct Outputs {
    last: Option<blake3::Hash>,
    same_twice: bool,
}

impl LoopGuards {
    pub(super) fn forget(&mut self) {
        self.seen.clear();
    }

    pub(super) fn awaits_results(&self) -> bool {
        !self.awaited.is_empty()
    }
}

impl Turn {
    /// For each call of a reply, what the model is told instead if it is not to run. `activity`
    /// differs from the last time if a file has changed since.
    pub fn propose(
        &mut self,
        calls: &[ProposedCall],
        purpose: Purpose,
        activity: u64,
    ) -> Vec<Option<String>> {
        // A runtime's sub-agent has a context of its own, without the earlier results.
        if purpose != Purpose::Conversation {
            return vec![None; calls.len()];
        }
        if let Some(goal) = &mut self.rules.goal {
            goal.prose = 0;
        }
        if std::mem::replace(&mut self.guards.activity, activity) != activity
            || self.guards.seen.len() >= MAX_SEEN
        {
            self.guards.forget();
        }
        let mut may_change = false;
        let mut rule = |call: &ProposedCall| {
            let key = blake3::hash(format!("{} {}", call.name, call.input).as_bytes());
            let is_repeat = self
                .guards
                .seen
                .get(&key)
                .is_some_and(|seen| call.name != "bash" || seen.same_twice);
            if is_repeat && !call.repeatable && !may_change && self.rules.guards.repeats.is_some() {
                return Some(self.refuse_repeat(&call.name));
            }
            // A call that comes before it in the same reply may be about to change a file.
            may_change |= matches!(&*call.name, "bash" | "write" | "edit");
            self.guards.seen.entry(key).or_default();
            self.guards.awaited.extend(call.reported.then(|| (events::name(&call.id), key)));
            None
        };
        calls.iter().map(&mut rule).collect()
    }

    fn refuse_repeat(&mut self, tool: &str) -> String {
        self.guards.repeats += 1;
        self.emit(notice(
            "repeated_call",
            format!(
                "the agent already called {tool} with those arguments, so the call was not run"
            ),
        ));
        if self.rules.guards.repeats.is_some_and(|most| self.guards.repeats >= most) {
            self.halt(Ending::blocked(format!("stuck repeating {tool}")));
        }
        format!(
            "You already called {tool} with those arguments, and no file has changed since, so it was not run \
             again. Use the earlier result, or try something else."
        )
    }

    /// The runtime never sees such a call, so its events are made here.
    pub(super) fn denied(&mut self, call: &ProposedCall, marker: &str) {
        self.emit(events::tool_call(&call.id, &call.name, &call.native_name, &call.input));
        self.emit(events::tool_result(&call.id, marker, true));
        self.tool_ended(&events::name(&call.id), marker, true);
    }

    pub(super) fn tool_ended(&mut self, id: &str, output: &str, failed: bool) {
        let guards = &mut self.guards;
        if let Some(at) = guards.awaited.iter().position(|(awaited, _)| awaited == id)
            && let Some(seen) = guards.seen.get_mut(&guards.awaited.remove(at).1)
        {
            let output = blake3::hash(output.as_bytes());
            seen.same_twice = seen.last.replace(output) == Some(output);
        }
        guards.failures = if failed { guards.failures + 1 } else { 0 };
        if let Some(most) = self.rules.guards.failures.filter(|most| guards.failures >= *most) {
            self.halt(Ending::blocked(match NUMBERS.get((most as usize).wrapping_sub(2)) {
                Some(number) => format!("{number} tool calls in a row failed"),
                None if most == 1 => "a tool call failed".into(),
                None => format!("{most} tool calls in a row failed"),
            }));
        }
    }

    /// codex reports nothing of a call that it could not make sense of, and goes on beside a
    /// command that takes long.
    pub(super) fn give_up_on_results(&mut self) {
        for (id, _) in self.guards.awaited.clone() {
            if !self.heard.is_open(&id) {
                self.tool_ended(&id, "", true);
            }
        }
        self.guards.awaited.clear();
    }
}
