//! Reads from a request what the last tool calls gave, so that the turn can detect a loop.
//!
//! The runtime's reports would not do: codex reports no call that it cannot parse, and no runtime
//! reports those of its own sub-agents.

use super::Gate;
use super::requests::called;
use crate::gateway::{LastStep, NativeCall, Outgoing, Purpose};
use crate::harness::Understood;
use crate::session::turn::{Input, Outcome};

/// The runtimes' own tools that only poll or wait, in lower case.
const WAITING_TOOLS: [&str; 5] = ["wait", "wait_agent", "sleep", "taskoutput", "bashoutput"];

impl Gate {
    pub(super) async fn report_outcomes(&self, request: &Outgoing) {
        let step = LastStep::parse(request.wire, &request.body).unwrap_or_default();
        if request.purpose != Purpose::Compaction && !step.results.is_empty() {
            let outcome = |(call, result)| self.outcome(call, result);
            let outcomes = step.results.into_iter().map(outcome).collect();
            self.input(Input::Outcomes {
                purpose: request.purpose,
                position: step.length,
                outcomes,
            })
            .await;
        }
    }

    fn outcome(&self, native: NativeCall, result: String) -> Outcome {
        // A denied call has a stand-in, whose name is new each time.
        let denied = self.memory().recall().swaps.get(&called(&native)).cloned();
        let has_run = denied.is_none();
        let (native, result) = denied.unwrap_or((native, result));
        let Understood { call, is_host } = self.understand(&native);
        let tool = call.names.first().cloned().unwrap_or_default();
        let waits = match &*tool {
            _ if is_host => self.post.oversight.toolbox.find(&tool).is_some_and(|it| it.repeatable),
            "bash" => call.input["command"].as_str().is_some_and(sleeps),
            // In codex's code mode the input is a script.
            "exec" => sleeps(&native.arguments),
            "write_stdin" => call.inert,
            name => WAITING_TOOLS.contains(&&*name.to_lowercase()),
        };
        if waits && has_run {
            return Outcome::Waited;
        }
        let mut digest = blake3::Hasher::new();
        digest.update(format!("{tool} {}\n", call.input).as_bytes());
        for line in stable_lines(&result) {
            digest.update(line.as_bytes()).update(b"\n");
        }
        Outcome::Ran { tool, digest: digest.finalize() }
    }
}

/// Whether a command waits on purpose, as `sleep 5`, `time.sleep(5)` and `kubectl wait` do.
fn sleeps(command: &str) -> bool {
    let has_duration = |rest: &str| {
        let duration = rest.trim_start_matches([' ', '(', '"', '\'']);
        duration.len() < rest.len()
            && duration
                .trim_start_matches('.')
                .starts_with(|c: char| c.is_ascii_digit() || c == '$')
    };
    command.split("sleep").skip(1).any(has_duration)
        || command.split([' ', ';', '\n']).any(|word| word == "wait")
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
    fn a_command_that_only_mentions_sleep_does_not_wait() {
        for command in [
            "sleep 5; cat log",
            "curl example.com || /bin/sleep .5",
            "sleep \"$PAUSE\"",
            "python -c 'import time; time.sleep(2)'",
            "kubectl wait pod/a",
        ] {
            assert!(sleeps(command), "{command}");
        }
        for command in ["grep -rn sleep .", "cat sleep.log", "pytest test_sleep2.py", "rg await"] {
            assert!(!sleeps(command), "{command}");
        }
    }
}
