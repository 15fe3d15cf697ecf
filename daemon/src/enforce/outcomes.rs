//! Reads the results of the latest tool calls from a model request, so that the turn can detect a
//! loop, and show the calls that the runtime has not reported.
//!
//! The runtime's own reports are not enough: codex reports no call that it cannot parse, and no
//! runtime reports the calls of its own sub-agents.

use cavvy_wire::{LastStep, NativeCall};

use super::Enforcer;
use super::replies::MAX_CALLS;
use crate::blocking::blocking;
use crate::events;
use crate::gateway::Purpose;
use crate::harness::{DENIED_TOOL_PREFIX, MappedCall, NativeToolKind, UnreportedCall, fold_name};
use crate::turn::{FinishedCall, Input, ToolOutcome};

impl Enforcer {
    pub(super) async fn report_outcomes(&self, purpose: Purpose, step: LastStep) {
        if self.observes_calls() && purpose == Purpose::Conversation && !step.results.is_empty() {
            let proposed = |(call, result): &(NativeCall, String)| {
                (self.proposal(call, &self.map_call(call)), result.clone())
            };
            self.input(Input::Results(step.results.iter().take(MAX_CALLS).map(proposed).collect()))
                .await;
        }
        let finished: Vec<_> = (step.results.iter().take(MAX_CALLS))
            .filter_map(|(call, result)| self.finished_call(call, result))
            .collect();
        if !finished.is_empty() {
            self.input(Input::FinishedCalls(finished)).await;
        }
        if matches!(purpose, Purpose::Conversation | Purpose::SubAgent) && !step.results.is_empty()
        {
            let mut outcomes = Vec::new();
            for (call, result) in step.results {
                outcomes.push(self.outcome(call, result).await);
            }
            self.input(Input::Outcomes { purpose, position: step.length, outcomes }).await;
        }
    }

    /// The events of a call, if its runtime is one that may not have reported it.
    fn finished_call(&self, native: &NativeCall, result: &str) -> Option<FinishedCall> {
        let went = self.context.unreported_call?(native, result);
        if went == UnreportedCall::Covered || native.name.starts_with(DENIED_TOOL_PREFIX) {
            return None;
        }
        let call = self.map_call(native).call;
        let name = call.names.first().unwrap_or(&native.name);
        let events = [
            events::tool_call(&native.id, name, &native.name, &call.input),
            events::tool_result(&native.id, result, went == UnreportedCall::Failed),
        ];
        Some(FinishedCall { id: events::name(&native.id), events })
    }

    async fn outcome(&self, native: NativeCall, result: String) -> ToolOutcome {
        // A denied call was replaced by one with a random name, so the original is compared
        // instead.
        let name = self.native_tools().called_name(&native);
        let denied = self.memory().state().swaps.get(&name).cloned();
        let has_run = denied.is_none();
        let (native, result) = denied.unwrap_or((native, result));
        let MappedCall { call, is_host } = self.map_call(&native);
        let tool = call.names.first().cloned().unwrap_or_default();
        let kind = self.native_tools().kind(&tool).or(self
            .native_tools()
            .kind(&fold_name(&native.name))
            .filter(|_| self.observes_calls()));
        let waits = match kind {
            _ if is_host => {
                self.context.policy.host_tools.find(&tool).is_some_and(|it| it.repeatable)
            }
            Some(NativeToolKind::Shell(_)) => {
                any_waits(Vec::from_iter(call.input["command"].as_str().map(String::from))).await
            }
            Some(NativeToolKind::Script) => any_waits(commands_in(&native.arguments)).await,
            Some(NativeToolKind::Stdin) => call.inert,
            kind => matches!(kind, Some(NativeToolKind::Wait)),
        };
        if waits && has_run {
            return ToolOutcome::Waited;
        }
        let mut digest = blake3::Hasher::new();
        digest.update(format!("{tool} {}\n", call.input).as_bytes());
        for line in stable_lines(&result) {
            digest.update(line.as_bytes()).update(b"\n");
        }
        ToolOutcome::Ran { tool, digest: digest.finalize() }
    }
}

async fn any_waits(lines: Vec<String>) -> bool {
    blocking(move || cavvy_policy::waits(&lines.join("\n"))).await
}

/// The strings that a script gives as `cmd`.
fn commands_in(script: &str) -> Vec<String> {
    let literal = |rest: &str| {
        let mut chars =
            rest.trim_start_matches(['"', '\'']).strip_prefix(':')?.trim_start().chars();
        let (quote, mut text) = (chars.next().filter(|c| "\"'`".contains(*c))?, String::new());
        while let Some(c) = chars.next().filter(|c| *c != quote) {
            text.push(match c {
                '\\' => chars.next().map(|c| if c == 'n' { '\n' } else { c })?,
                _ => c,
            });
        }
        Some(text)
    };
    script.split("cmd").skip(1).filter_map(literal).collect()
}

/// A result without the ids, timings and reminders that runtimes add to it.
fn stable_lines(result: &str) -> impl Iterator<Item = &str> {
    let own = result.split_once("<system-reminder>").map_or(result, |(own, _)| own);
    own.trim_end().lines().filter(|line| {
        !(line.starts_with("Chunk ID:")
            || line.starts_with("Process Group PGID:")
            || line.starts_with("Wall time")
            || line.contains("Full output saved to:"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_commands_of_a_script_are_found() {
        let script = r#"await tools.exec_command({cmd: 'ls\nsleep 5'}); // wait
            await tools.exec_command({"cmd":"grep \"wait\" ."})"#;
        assert_eq!(commands_in(script), ["ls\nsleep 5", "grep \"wait\" ."]);
    }
}
