//! Reads from a request what the last tool calls gave, so that the turn can detect a loop.
//!
//! The runtime's reports would not do: codex reports no call that it cannot parse, and no runtime
//! reports those of its own sub-agents.

use cavvy_wire::{LastStep, NativeCall};

use super::Enforcer;
use super::requests::called;
use crate::blocking::blocking;
use crate::gateway::{ModelRequest, Purpose};
use crate::harness::Understood;
use crate::turn::{Input, ToolOutcome};

/// The runtimes' own tools that only poll or wait, in lower case.
const WAITING_TOOLS: [&str; 5] = ["wait", "wait_agent", "sleep", "taskoutput", "bashoutput"];

impl Enforcer {
    pub(super) async fn report_outcomes(&self, request: &ModelRequest) {
        let step = LastStep::parse(request.wire, &request.body).unwrap_or_default();
        if request.purpose != Purpose::Compaction && !step.results.is_empty() {
            let mut outcomes = Vec::new();
            for (call, result) in step.results {
                outcomes.push(self.outcome(call, result).await);
            }
            self.input(Input::Outcomes {
                purpose: request.purpose,
                position: step.length,
                outcomes,
            })
            .await;
        }
    }

    async fn outcome(&self, native: NativeCall, result: String) -> ToolOutcome {
        // A denied call has a stand-in, whose name is new each time.
        let denied = self.memory().recall().swaps.get(&called(&native)).cloned();
        let has_run = denied.is_none();
        let (native, result) = denied.unwrap_or((native, result));
        let Understood { call, is_host } = self.understand(&native);
        let tool = call.names.first().cloned().unwrap_or_default();
        let waits = match &*tool {
            _ if is_host => {
                self.context.policy.host_tools.find(&tool).is_some_and(|it| it.repeatable)
            }
            "bash" => {
                any_waits(Vec::from_iter(call.input["command"].as_str().map(String::from))).await
            }
            // In codex's code mode the input is a script.
            "exec" => any_waits(commands_in(&native.arguments)).await,
            "write_stdin" => call.inert,
            name => WAITING_TOOLS.contains(&&*name.to_lowercase()),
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
