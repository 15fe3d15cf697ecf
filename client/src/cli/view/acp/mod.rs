//! Shows turns to an editor, as the session updates of the Agent Client Protocol.
//!
//! Editors read text as Markdown. Only the agent's own messages are passed on as such.

mod cards;
mod diffs;
mod markdown;

use std::path::{Path, PathBuf};

use cavvy::v1::event::Kind;
use cavvy::v1::{Action, Approval, Done, Event, StopReason, ToolCall, User, UserSource};
use serde_json::{Value, json};

use self::cards::Cards;
use super::{TranscriptMode, changes, words};
use crate::terminal::escape;

/// Turns the events of turns into updates.
pub struct Updates {
    mode: TranscriptMode,
    cards: Cards,
    action: Action,
    is_copy: bool,
    /// Whether the agent has said something since its last tool call.
    has_answered: bool,
    /// The last piece of the agent's text. The marker of a denial comes as one.
    last_text: String,
    /// A call's id, and the plan that holds if it succeeds.
    proposed: Option<(String, Value)>,
}

/// A session's workdir, and the editor's path to it, which may pass through a symbolic link.
#[derive(Clone)]
pub struct Folder {
    pub workdir: PathBuf,
    pub shown: PathBuf,
    /// Whether the session is staged or uploaded, so that changes wait for `cavvy apply`.
    pub is_copy: bool,
}

impl Folder {
    /// The editor's absolute path for one of the agent's.
    fn locate(&self, path: &str) -> String {
        let path = Path::new(path);
        let path = self.shown.join(path.strip_prefix(&self.workdir).unwrap_or(path));
        PathBuf::from_iter(path.components()).display().to_string()
    }
}

impl Updates {
    pub fn new(folder: Folder, mode: TranscriptMode) -> Self {
        let (is_copy, cards) = (folder.is_copy, Cards::new(folder));
        let (has_answered, last_text, proposed) = Default::default();
        Self { mode, cards, action: Action::Run, is_copy, has_answered, last_text, proposed }
    }

    /// The card of the approval that was the last event.
    pub fn question(&self, approval: &Approval) -> Value {
        self.cards.question(approval)
    }

    pub fn of(&mut self, event: &Event) -> Vec<Value> {
        let Some(kind) = &event.kind else { return Vec::new() };
        let update = match kind {
            Kind::Started(started) => {
                (self.action, self.has_answered) = (started.action(), false);
                self.last_text.clear();
                words::weaker_isolation(started).map(notice)
            }
            Kind::User(user) => self.user(user),
            Kind::Text(text) => {
                self.has_answered = true;
                self.last_text.clone_from(&text.delta);
                Some(chunk("agent_message_chunk", &text.delta))
            }
            Kind::Reasoning(text) => Some(chunk("agent_thought_chunk", &text.delta)),
            Kind::ToolCall(call) => {
                self.has_answered = false;
                if let Some(plan) = todos(call) {
                    self.proposed = Some((call.id.clone(), plan));
                }
                self.cards.call(event, call)
            }
            Kind::ToolResult(result) => {
                let plan = self.proposed.take_if(|(call, _)| *call == result.id);
                let plan = plan.filter(|_| !result.is_error).map(|(_, plan)| plan);
                return self.cards.result(result).into_iter().chain(plan).collect();
            }
            Kind::FileChange(change) if self.action == Action::Run => {
                self.cards.change(event, change)
            }
            Kind::Approval(approval) => Some(self.cards.approval(event.seq, approval)),
            Kind::ApprovalResolved(resolved) => self.cards.resolved(resolved),
            Kind::Tasks(list) => Some(plan(list.tasks.iter().map(|task| {
                (task.title.as_str(), if task.done { "completed" } else { "pending" })
            }))),
            Kind::Notice(remark) => Some(notice(&remark.message)),
            Kind::Network(attempt) => (!attempt.allowed).then(|| notice(&attempt.reason)),
            Kind::Done(done) => return self.done(&event.session, done),
            Kind::FileChange(_)
            | Kind::Output(_)
            | Kind::ToolRequest(_)
            | Kind::ContinuationRequest(_) => None,
        };
        Vec::from_iter(update)
    }

    fn user(&self, user: &User) -> Option<Value> {
        match user.source() {
            UserSource::Prompt if self.mode == TranscriptMode::Live => None,
            UserSource::Prompt | UserSource::Say if self.action == Action::Run => {
                let pictures: String = user.images.iter().map(|it| format!("\n[{it}]")).collect();
                Some(chunk("user_message_chunk", &format!("{}{pictures}", user.text)))
            }
            _ => Some(notice(&escape::cut(&user.text, 400))),
        }
    }

    fn done(&mut self, session: &str, done: &Done) -> Vec<Value> {
        let mut updates = self.cards.finish(session, done);
        let reason = words::stop_reason(done.stop_reason).unwrap_or_default().replace('_', " ");
        match done.stop_reason() {
            // A goal's summary comes from its `finish`, whatever the agent has said after that.
            StopReason::Done if !self.has_answered || done.text.starts_with("DONE: ") => {
                let is_shown = self.action == Action::Run && !done.text.is_empty();
                let text = format!("\n\n{}", done.text);
                updates.extend(is_shown.then(|| chunk("agent_message_chunk", &text)));
            }
            StopReason::Done => {}
            StopReason::Denied if self.last_text.trim() == done.text.trim() => {}
            // The answer to the prompt tells of these.
            StopReason::Cancelled
            | StopReason::Timeout
            | StopReason::Interrupted
            | StopReason::RuntimeError
                if self.mode == TranscriptMode::Live => {}
            _ => updates.push(notice(&format!("{reason}: {}", done.text.trim()))),
        }
        if !done.unrestorable.is_empty() {
            let files = escape::line(&done.unrestorable.join(", "), 400);
            updates.push(notice(&format!("undo cannot restore {files}")));
        }
        if self.is_copy && self.action == Action::Run && changes::total(done) > 0 {
            let message =
                format!("the agent works in a copy; `cavvy apply {session}` writes its changes");
            updates.push(notice(&message));
        }
        updates
    }
}

/// A remark of cavvy's own, set apart from the agent's text.
pub fn notice(message: &str) -> Value {
    chunk("agent_message_chunk", &format!("\n\n> **cavvy:** {}\n\n", markdown::line(message)))
}

/// Tells the editor which mode holds.
pub fn mode(permissions: i32) -> Option<Value> {
    let id = words::permissions(permissions)?;
    Some(json!({"sessionUpdate": "current_mode_update", "currentModeId": id}))
}

fn chunk(kind: &str, text: &str) -> Value {
    json!({"sessionUpdate": kind, "content": {"type": "text", "text": text}})
}

/// A list of tasks, each with its status.
fn plan<'a>(tasks: impl Iterator<Item = (&'a str, &'a str)>) -> Value {
    let entries = tasks.map(|(title, status)| {
        json!({"content": markdown::line(title), "priority": "medium", "status": status})
    });
    json!({"sessionUpdate": "plan", "entries": Vec::from_iter(entries)})
}

/// The tools with which opencode, Gemini CLI and Qwen Code keep a task list. Each call has all of it.
const TODO_TOOLS: [&str; 3] = ["todowrite", "write_todos", "todo_write"];

fn todos(call: &ToolCall) -> Option<Value> {
    let input = TODO_TOOLS.contains(&&*call.name).then_some(&call.input_json)?;
    let input: Value = serde_json::from_str(input).ok()?;
    Some(plan(input["todos"].as_array()?.iter().filter_map(|todo| {
        let status = todo["status"].as_str()?;
        let is_known = ["pending", "in_progress", "completed"].contains(&status);
        Some((
            todo["content"].as_str().or(todo["description"].as_str()).filter(|_| is_known)?,
            status,
        ))
    })))
}
