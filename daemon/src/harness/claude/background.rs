//! Keeps Claude Code's background work inside the turns that were asked for.
//!
//! When a background command ends, Claude Code tells the model, and starts a turn for that if none
//! is running. A hook stops such a turn before its first model call, and the news goes with the next
//! prompt instead. Another hook keeps sub-agents in the foreground, since they call the model.

use std::collections::BTreeMap;

use cavvy_wire::json::string;
use serde_json::{Value, json};

use crate::harness::{REPLY_TIMEOUT_MS, Report};
use crate::text;

/// What the model is told, because Claude Code's own descriptions promise otherwise.
pub(super) const NOTE: &str = "\n\nYour final answer ends the turn, and a background command that \
    ends later does not wake you. Before you answer, wait for each one whose outcome you need, for \
    example with a foreground command that polls its output file. Sub-agents always run in the \
    foreground.";

pub(super) const NEWS: &str = "<task-notification>";
/// The most news that waits for a prompt. Claude Code puts a longer addition into a file.
const MAX_NEWS: usize = 8 << 10;
/// The most commands that are followed at once, and the most of each one's description.
const MAX_COMMANDS: usize = 64;
const MAX_DESCRIPTION: usize = 200;

/// The state of one Claude Code process's background commands.
#[derive(Default)]
pub(super) struct Background {
    /// The prompt that was sent and has not begun, if it could be taken for news.
    lookalike: Option<String>,
    /// The id of the prompt that is being worked on.
    running: Option<Value>,
    news: String,
    /// The commands that this prompt has started and that still run, by id.
    commands: BTreeMap<String, String>,
}

impl Background {
    /// The request that installs the hooks.
    pub(super) fn hooks() -> Value {
        // The sandbox may be paused while a hook waits for its answer.
        let timeout = REPLY_TIMEOUT_MS / 1000;
        let hooks = json!({
            "UserPromptSubmit": [{"hookCallbackIds": ["prompt"], "timeout": timeout}],
            "PreToolUse": [{"matcher": "Agent", "hookCallbackIds": ["agent"], "timeout": timeout}],
        });
        let request = json!({"subtype": "initialize", "hooks": hooks});
        json!({"type": "control_request", "request_id": "hooks", "request": request})
    }

    pub(super) fn begin(&mut self, prompt: &str) {
        self.lookalike = Some(prompt.trim()).filter(|it| it.starts_with(NEWS)).map(String::from);
    }

    /// The answer to a message, if it is a hook's.
    pub(super) fn answer(&mut self, message: &Value) -> Option<Value> {
        if message["type"] != "control_request" {
            return None;
        }
        let input = &message["request"]["input"];
        let output = match message["request"]["callback_id"].as_str()? {
            "prompt" => self.judge_prompt(input),
            _ => {
                let mut updated = input["tool_input"].as_object().cloned().unwrap_or_default();
                updated.insert("run_in_background".into(), false.into());
                json!({"hookSpecificOutput": {
                    "hookEventName": "PreToolUse",
                    "permissionDecision": "allow",
                    "updatedInput": updated,
                }})
            }
        };
        let response =
            json!({"subtype": "success", "request_id": message["request_id"], "response": output});
        Some(json!({"type": "control_response", "response": response}))
    }

    fn judge_prompt(&mut self, input: &Value) -> Value {
        let prompt = input["prompt"].as_str().unwrap_or_default().trim();
        if self.running.as_ref() == Some(&input["prompt_id"]) {
            return json!({});
        }
        if prompt.starts_with(NEWS) && self.lookalike.take_if(|sent| sent == prompt).is_none() {
            self.news = text::without_middle(&format!("{}\n{prompt}", self.news), MAX_NEWS).into();
            return json!({"decision": "block", "reason": "it waits for the next prompt"});
        }
        self.running = Some(input["prompt_id"].clone());
        match std::mem::take(&mut self.news) {
            news if news.is_empty() => json!({}),
            news => json!({"hookSpecificOutput": {
                "hookEventName": "UserPromptSubmit",
                "additionalContext": format!("Since your last answer:{news}"),
            }}),
        }
    }

    /// Tells the user when a command of this prompt ends, or outlasts the answer.
    pub(super) fn observe(&mut self, message: &Value) -> Option<Report> {
        let short = |value: &Value| text::head(&string(value), MAX_DESCRIPTION).to_owned();
        let id = short(&message["task_id"]);
        let words = match message["subtype"].as_str() {
            _ if message["type"] == "result" => {
                self.running = None;
                let left: Vec<_> = std::mem::take(&mut self.commands).into_values().collect();
                let words = format!(
                    "the agent answered while {left:?} still ran; when the turn ends, that is \
                     stopped, or paused under --keep, unless the session has --background"
                );
                (!left.is_empty()).then_some(words)
            }
            Some("task_started")
                if message["is_backgrounded"] == true && self.commands.len() < MAX_COMMANDS =>
            {
                self.commands.insert(id, short(&message["description"]));
                None
            }
            Some("task_notification") => self.commands.remove(&id).map(|command| {
                if message["status"] == "stopped" {
                    format!("Background command {command:?} was stopped")
                } else {
                    string(&message["summary"])
                }
            }),
            _ => None,
        };
        words.map(|words| Report::Notice("background_command", words))
    }
}

/// Whether a message ends a turn that Claude Code began by itself.
pub(super) fn is_unasked(message: &Value) -> bool {
    message["type"] == "result" && message["origin"]["kind"] == "task-notification"
}
