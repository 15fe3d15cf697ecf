//! Runs host tools and the `until` check, and asks the caller whether to continue.

use std::time::Duration;

use cavvy_policy::{Call, Subject};
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{ContinuationRequest, ToolRequest};
use serde_json::{Value, json};

use super::{Enforcer, Signal, TURN_ENDED};
use crate::events::notice;
use crate::gateway::HostToolCall;
use crate::harness::command::{Captured, capture};
use crate::harness::fold_name;
use crate::lock::lock;
use crate::plan::host_tools::{HostTool, ToolKind};
use crate::text;
use crate::turn::{Ending, Input};

/// The limit on a host tool's arguments, and on the result that the model gets.
const MAX_ARGUMENTS: usize = 1 << 20;
const MAX_RESULT: usize = 1 << 20;
/// How much of the end of a failed check's output the agent gets.
const CHECK_TAIL: usize = 8 << 10;
/// How long a tool's command gets to end by itself once its time is up.
const KILL_AFTER: Duration = Duration::from_secs(2);
const NO_SUCH_CALL: &str = "the model made no such call, or it has run already";

impl Enforcer {
    pub(super) fn take_allowed_call(&self, call: &HostToolCall) -> Result<Value, String> {
        let (mut allowed, name) = (lock(&self.allowed_calls), fold_name(&call.name));
        let same_name =
            || allowed.iter().enumerate().filter(|(_, made)| fold_name(&made.name) == name);
        // Whether it matches by id or by arguments, it runs with the arguments that the
        // policies saw.
        let found = same_name().find(|(_, made)| Some(&made.id) == call.id.as_ref());
        let found = found.or_else(|| same_name().find(|(_, made)| made.input == call.arguments));
        let at = found.map(|(at, _)| at).ok_or(NO_SUCH_CALL)?;
        Ok(allowed.remove(at).input)
    }

    pub(super) async fn run_host_tool(&self, call: HostToolCall) -> Result<String, String> {
        let tool = self.context.policy.host_tools.find(&call.name).ok_or(NO_SUCH_CALL)?;
        let input = self.take_allowed_call(&call)?;
        tool.validate(&input)?;
        self.input(Input::HostTool { running: true }).await;
        let outcome = self.run(tool, input).await;
        self.input(Input::HostTool { running: false }).await;
        let cut = |text: String| text::without_middle(&text, MAX_RESULT).into_owned();
        match outcome {
            Ok(text) if !reports_error(&text) => Ok(cut(text)),
            Ok(text) | Err(text) => Err(cut(text)),
        }
    }

    async fn run(&self, tool: &HostTool, input: Value) -> Result<String, String> {
        let input_json = input.to_string();
        if input_json.len() > MAX_ARGUMENTS {
            return Err("the arguments are larger than 1 MiB".into());
        }
        let name = tool.spec.name.clone();
        let late =
            || format!("{name} gave no result in {}", humantime::format_duration(tool.timeout));
        match &tool.kind {
            ToolKind::Goal(which) => self
                .query(|reply| Signal::GoalTool(*which, input, reply))
                .await
                .ok_or(TURN_ENDED)?,
            ToolKind::Delegate => self.delegate(&input).await,
            ToolKind::Caller => {
                let request = |id| {
                    Kind::ToolRequest(ToolRequest {
                        id,
                        name: name.clone(),
                        input_json,
                        agent: self.agent().into(),
                    })
                };
                let reply = tokio::time::timeout(tool.timeout, self.request(request))
                    .await
                    .map_err(|_| late())?;
                reply.ok_or_else(|| format!("the client that runs {name} is gone"))?
            }
            ToolKind::Command(argv) => {
                let seconds = |span: Duration| span.as_secs_f64().to_string();
                let limited =
                    ["timeout".into(), "-k".into(), seconds(KILL_AFTER), seconds(tool.timeout)];
                let run = self.capture([&limited[..], argv].concat(), input_json + "\n");
                let ran = tokio::time::timeout(tool.timeout + 2 * KILL_AFTER, run)
                    .await
                    .map_err(|_| late())??;
                match ran.code {
                    0 => Ok(ran.stdout),
                    124 => Err(late()),
                    code => Err(format!(
                        "{name} failed with exit code {code}:\n{}{}",
                        ran.stdout, ran.stderr
                    )),
                }
            }
        }
    }

    async fn capture(&self, argv: Vec<String>, stdin: String) -> Result<Captured, String> {
        let (sandbox, command) =
            self.query(|reply| Signal::Command(argv, reply)).await.ok_or(TURN_ENDED)?;
        // A request to init that is abandoned half-way would end the sandbox.
        let run = tokio::spawn(capture(sandbox, command, stdin.into(), MAX_RESULT));
        run.await.map_err(|error| error.to_string())?
    }

    /// Sends a request to the top-level session's caller. Returns `None` if no caller is connected.
    async fn request(&self, event: impl FnOnce(String) -> Kind) -> Option<Result<String, String>> {
        let (pending, id, root) = (&self.context.pending, crate::random::id(), self.root());
        let replied = pending.add_request(&root.context.session, &id);
        root.signal(Signal::Event(event(id))).await;
        tokio::select! {
            reply = replied => reply.ok(),
            () = pending.no_responder(&root.context.session) => None,
        }
    }

    /// Runs the `until` command after a final answer. Policies treat its output as a result of
    /// `bash`.
    pub async fn check(&self) -> Signal {
        let line = self.context.settings.until.clone().unwrap_or_default();
        let argv = ["sh", "-c", &format!("exec 2>&1\n{line}")].map(String::from).into();
        let Captured { code, stdout, .. } = match self.capture(argv, String::new()).await {
            Ok(Captured { code: 0, .. }) => return Signal::Input(Input::Checked(None)),
            Ok(ran) => ran,
            Err(cause) => return Signal::End(Ending::error(format!("the check {cause}"))),
        };
        let output =
            stdout[stdout.ceil_char_boundary(stdout.len().saturating_sub(CHECK_TAIL))..].to_owned();
        let call =
            Call { names: vec!["bash".into()], input: json!({"command": line}), ..Call::default() };
        let judged = self.judge(Subject::ToolResult { call, output: output.clone() }).await;
        let output = judged.map_or_else(|denial| denial.marker(), |()| output);
        Signal::Input(Input::Checked(Some(format!(
            "The check `{line}` failed with exit code {code}, so the work is not done. Fix the cause. \
             The end of its output:\n\n{output}"
        ))))
    }

    /// Asks the caller whether the agent goes on after this answer.
    pub async fn consult(&self, text: String) -> Signal {
        let request = |id| Kind::ContinuationRequest(ContinuationRequest { id, text });
        let text = match self.request(request).await {
            Some(Ok(text)) => text,
            Some(Err(cause)) => {
                let cause = format!("the caller's continuation failed: {cause}");
                return Signal::End(Ending::error(cause));
            }
            None => {
                let message =
                    "the caller that would say whether to go on is gone, so the answer stands";
                self.signal(Signal::Event(notice("caller_gone", message))).await;
                String::new()
            }
        };
        if text.trim().is_empty() {
            return Signal::Input(Input::Continued(None));
        }
        match self.judge(Subject::Input(text.clone())).await {
            Ok(()) => Signal::Input(Input::Continued(Some(text))),
            Err(denial) => Signal::End(denial.ending()),
        }
    }
}

/// Many tools always have the key `error`, and leave it empty on success.
fn reports_error(text: &str) -> bool {
    let empty = [json!(null), json!(false), json!(0), json!(""), json!([]), json!({})];
    serde_json::from_str::<Value>(text).is_ok_and(|result| !empty.contains(&result["error"]))
}
