//! Stops an agent that is stuck: one that repeats a call, or whose tools keep failing.

use std::collections::HashMap;

use serde_json::Value;

use super::{Ending, Turn};
use crate::events::{self, notice};
use crate::gateway::Purpose;
use crate::request::Options;

/// When this many different calls are remembered, they are all forgotten.
const MAX_SEEN: usize = 10_000;
/// How many identical calls in a row with identical results end a turn, unless it is told otherwise.
const DEFAULT_IDENTICAL: u32 = 30;
const NUMBERS: [&str; 11] =
    ["two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"];

/// The count at which each loop guard ends the turn, or `None` if that guard is off.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LoopGuardRules {
    pub repeats: Option<u32>,
    pub failures: Option<u32>,
    /// Identical calls in a row with identical results. This guard needs no option.
    pub identical: Option<u32>,
}

impl LoopGuardRules {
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

/// A tool call in a model's reply, which the runtime has not seen yet.
#[derive(Debug, Clone, Default)]
pub struct ProposedCall {
    pub id: String,
    pub name: String,
    pub native_name: String,
    pub input: Value,
    pub repeatable: bool,
    /// Whether runtimes always report such a call, so that a missing report means that it failed.
    pub reported: bool,
}

/// The tool calls and failures that the loop guards have counted in this turn.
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
    /// Checks a reply's calls for repeats. Returns, for each that must not run, what the model is
    /// told instead. `activity` is a counter that changes whenever a file does.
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
        if std::mem::replace(&mut self.loop_guards.activity, activity) != activity
            || self.loop_guards.seen.len() >= MAX_SEEN
        {
            self.loop_guards.forget();
        }
        let mut may_change = false;
        let mut rule = |call: &ProposedCall| {
            let key = blake3::hash(format!("{} {}", call.name, call.input).as_bytes());
            let seen = self.loop_guards.seen.get(&key);
            let is_repeat = seen.is_some_and(|seen| call.name != "bash" || seen.same_twice);
            let is_guarded = self.rules.loop_guards.repeats.is_some() && !call.repeatable;
            if is_repeat && is_guarded && !may_change {
                return Some(self.refuse_repeat(&call.name));
            }
            // A call that comes before it in the same reply may be about to change a file.
            may_change |= matches!(&*call.name, "bash" | "write" | "edit");
            self.loop_guards.seen.entry(key).or_default();
            self.loop_guards.awaited.extend(call.reported.then(|| (events::name(&call.id), key)));
            None
        };
        calls.iter().map(&mut rule).collect()
    }

    fn refuse_repeat(&mut self, tool: &str) -> String {
        self.loop_guards.repeats += 1;
        let message = format!(
            "the agent already called {tool} with those arguments, so the call was not run"
        );
        self.emit(notice("repeated_call", message));
        if self.rules.loop_guards.repeats.is_some_and(|most| self.loop_guards.repeats >= most) {
            self.halt(Ending::blocked(format!("stuck repeating {tool}")));
        }
        format!(
            "You already called {tool} with those arguments, and no file has changed since, so it was not run \
             again. Use the earlier result, or try something else."
        )
    }

    /// Emits the events of a denied call, which the runtime never sees and so never reports.
    pub(super) fn denied(&mut self, call: &ProposedCall, marker: &str) {
        self.emit(events::tool_call(&call.id, &call.name, &call.native_name, &call.input));
        self.emit(events::tool_result(&call.id, marker, true));
        self.tool_ended(&events::name(&call.id), marker, true);
        self.note_denied(call);
    }

    pub(super) fn tool_ended(&mut self, id: &str, output: &str, failed: bool) {
        let loop_guards = &mut self.loop_guards;
        if let Some(at) = loop_guards.awaited.iter().position(|(awaited, _)| awaited == id)
            && let Some(seen) = loop_guards.seen.get_mut(&loop_guards.awaited.remove(at).1)
        {
            let output = blake3::hash(output.as_bytes());
            seen.same_twice = seen.last.replace(output) == Some(output);
        }
        loop_guards.failures = if failed { loop_guards.failures + 1 } else { 0 };
        if let Some(most) =
            self.rules.loop_guards.failures.filter(|most| loop_guards.failures >= *most)
        {
            self.halt(Ending::blocked(match NUMBERS.get((most as usize).wrapping_sub(2)) {
                Some(number) => format!("{number} tool calls in a row failed"),
                None if most == 1 => "a tool call failed".into(),
                None => format!("{most} tool calls in a row failed"),
            }));
        }
    }

    /// Stops waiting for results, and counts the calls that were never reported as failed. codex
    /// does not report a call that it cannot parse, and carries on while a long command still runs.
    pub(super) fn give_up_on_results(&mut self) {
        for (id, _) in self.loop_guards.awaited.clone() {
            if !self.reported.is_open(&id) {
                self.tool_ended(&id, "", true);
            }
        }
        self.loop_guards.awaited.clear();
    }
}
