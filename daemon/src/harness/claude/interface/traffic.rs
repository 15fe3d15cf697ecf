//! Reads Claude Code's model calls on their way to the gateway. Its interface prints no events, so
//! a reply gives the text and the tool calls, and the next request gives their results.

use std::collections::BTreeMap;

use cavvy_wire::json::{list, string};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use crate::harness::Report;
use crate::harness::claude::{streamed, tool_block};
use crate::harness::interface_server::Body;
use crate::harness::lines::{self, LineSplitter};

/// What Claude Code begins its own additions to a conversation with.
const REMINDER: &str = "<system-reminder>";
/// The id of the tool call that stands for a line of the user's own.
const SHELL_CALL: &str = "user-shell";
/// The most tool calls of a reply that are unfinished at once, and the most of their arguments.
const MAX_OPEN_CALLS: usize = 64;
const MAX_ARGUMENTS: usize = 16 << 20;
/// How many of a request's last messages are read.
const MAX_NEW_MESSAGES: usize = 16;

/// The user's blocks that follow the model's last message in a request.
pub(super) struct NewBlocks(Vec<Value>);

impl NewBlocks {
    pub(super) fn of(request: &[u8]) -> Self {
        #[derive(Deserialize, Default)]
        struct Request<'a> {
            #[serde(borrow)]
            messages: Vec<&'a RawValue>,
        }
        let Request { messages } = serde_json::from_slice(request).unwrap_or_default();
        let last = messages.iter().rev().take(MAX_NEW_MESSAGES);
        let last = last.filter_map(|message| lines::parse(message.get()).ok());
        let mut new: Vec<_> = last.take_while(|message| message["role"] != "assistant").collect();
        new.retain(|message| message["role"] == "user");
        let blocks = |mut message: Value| match message["content"].take() {
            Value::Array(blocks) => blocks,
            text => vec![json!({"type": "text", "text": text})],
        };
        Self(new.into_iter().rev().flat_map(blocks).collect())
    }

    fn texts(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|block| block["text"].as_str())
    }

    /// The results of tool calls, and the output of a line of the user's own.
    pub(super) fn results(&self) -> Vec<Report> {
        let output = self.texts().filter_map(|text| text.strip_prefix("<bash-stdout>")).last();
        let output = output.map(|text| {
            let text = text.trim_end().trim_end_matches("</bash-stderr>");
            shell_result(text.replacen("</bash-stdout><bash-stderr>", "", 1))
        });
        self.0.iter().filter_map(tool_block).chain(output).collect()
    }

    /// What the user has said, or else all that is said.
    pub(super) fn prompt(&self) -> String {
        let said: Vec<_> = self.texts().filter(|it| !it.starts_with(REMINDER)).collect();
        if said.is_empty() { self.texts().collect() } else { said.join("\n") }
    }

    pub(super) fn has_only_reminders(&self) -> bool {
        self.texts().all(|text| text.starts_with(REMINDER))
    }

    /// Whether this is the question of a `/btw`.
    pub(super) fn is_side_question(&self) -> bool {
        self.texts().any(|text| text.starts_with("<system-reminder>This is a side question"))
    }
}

pub(super) fn shell_call(line: &str) -> Report {
    Report::tool_call(&json!(SHELL_CALL), "bash", "!", json!({"command": line}))
}

pub(super) fn shell_result(output: String) -> Report {
    Report::ToolResult { id: SHELL_CALL.into(), output, is_error: false, failed: false }
}

/// The user's line in the script that Claude Code makes of it.
pub(super) fn shell_line(script: &str) -> String {
    let words = shlex::split(script).unwrap_or_default();
    let line = words.windows(3).rfind(|words| words[0] == "&&" && words[1] == "eval");
    line.map_or(script, |words| &words[2]).into()
}

/// What of a reply is reported.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reported {
    All,
    /// A sub-agent's words are its tool call's result, not the reply.
    ToolCalls,
    Nothing,
}

/// Turns one streamed reply into reports.
pub(super) struct ReplyReader {
    reported: Reported,
    reports: mpsc::Sender<Report>,
    /// It is used when the reply is complete, and dropped if Claude Code leaves before that.
    complete: Option<oneshot::Sender<()>>,
    splitter: LineSplitter,
    /// The unfinished tool calls with their arguments so far, by the index of their block.
    calls: BTreeMap<u64, (Value, String)>,
}

impl ReplyReader {
    pub(super) fn new(
        reported: Reported,
        reports: mpsc::Sender<Report>,
        complete: oneshot::Sender<()>,
    ) -> Self {
        let (splitter, calls) = Default::default();
        Self { reported, reports, complete: Some(complete), splitter, calls }
    }

    /// Passes a body on, each piece after its reports.
    pub(super) fn watch(self, body: Incoming) -> Body {
        let frames = futures_util::stream::unfold((self, body), async |(mut reader, mut body)| {
            let frame = body.frame().await;
            match frame.as_ref().and_then(|frame| frame.as_ref().ok()) {
                Some(frame) => reader.read(frame.data_ref().map_or(&[], |bytes| bytes)).await,
                None => reader.end(),
            }
            Some((frame?, (reader, body)))
        });
        StreamBody::new(frames).boxed_unsync()
    }

    async fn read(&mut self, bytes: &[u8]) {
        self.splitter.push(bytes);
        while let Ok(Some(line)) = self.splitter.line() {
            let event = line.strip_prefix("data:").and_then(|data| lines::parse(data).ok());
            if let Some(report) = event.and_then(|event| self.translate(&event)) {
                let _ = self.reports.send(report).await;
            }
        }
    }

    fn end(&mut self) {
        if let Some(complete) = self.complete.take() {
            let _ = complete.send(());
        }
    }

    fn translate(&mut self, event: &Value) -> Option<Report> {
        let (index, block) = (event["index"].as_u64().unwrap_or(0), &event["content_block"]);
        match event["type"].as_str()? {
            "message_stop" | "error" => self.end(),
            _ if self.reported == Reported::Nothing => {}
            "content_block_start"
                if block["type"] == "tool_use" && self.calls.len() < MAX_OPEN_CALLS =>
            {
                self.calls.insert(index, (block.clone(), String::new()));
            }
            "content_block_delta" if event["delta"]["type"] == "input_json_delta" => {
                let size: usize = self.calls.values().map(|(_, arguments)| arguments.len()).sum();
                let (_, arguments) = self.calls.get_mut(&index).filter(|_| size < MAX_ARGUMENTS)?;
                *arguments += &string(&event["delta"]["partial_json"]);
            }
            "content_block_stop" => {
                let (mut block, arguments) = self.calls.remove(&index)?;
                if let Ok(input) = lines::parse(&arguments) {
                    block["input"] = input;
                }
                return tool_block(&block);
            }
            _ => return streamed(event).filter(|_| self.reported == Reported::All),
        }
        None
    }
}

/// The files of the pictures that were pasted into a prompt, as mentions.
pub(super) fn mentions(hook: &Value) -> String {
    let paths = list(&hook["attachments"]).filter_map(|picture| picture["file_path"].as_str());
    paths.flat_map(|path| [" @", path]).collect()
}
