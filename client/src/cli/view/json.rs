//! The lines that `--json` prints.

use std::collections::BTreeMap;
use std::time::Duration;

use cavvy::v1::event::Kind;
use cavvy::v1::{
    Approval, CheckPolicyResponse, Event, FileChange, Harness, Output, OutputStream, PlannedChange,
    PolicyFile, Session, SessionOptions, SubAgent, Tool, Upload,
};
pub use cavvy_proto::json::{Object, event, is_json, present, safe_line, time};
use cavvy_proto::json::{Sink, task, with_approval, with_change};

use super::words;
use crate::options::{self, Field};
use crate::terminal::escape::Decoder;
use crate::terminal::screen::{Screen, Stream};

impl Sink for Screen {
    fn json_line(&mut self, line: &str) {
        self.raw(Stream::Out, line.as_bytes());
    }
}

pub fn error(reason: &str, message: &str) -> Object {
    Object::of_type("error").with("reason", reason).with("message", message)
}

/// Prints events, and keeps whole the characters that a command's output splits between two.
#[derive(Default)]
pub struct EventLines {
    stdout: Decoder,
    stderr: Decoder,
    /// An event that ends inside a character. It waits for the next, since it must show the
    /// broken character if no more output comes.
    held: Option<(Event, String)>,
}

impl EventLines {
    pub fn show(&mut self, event: &Event, screen: &mut Screen) {
        if matches!(event.kind, Some(Kind::Done(_))) {
            self.finish(screen);
        }
        if let Some((event, data)) = self.held.take() {
            show_event(&event, &data, screen);
        }
        let mut data = String::new();
        if let Some(Kind::Output(output)) = &event.kind {
            let decoder = self.decoder(output);
            data = decoder.push(&output.data);
            if decoder.is_partial() {
                self.held = Some((event.clone(), data));
                return;
            }
        }
        show_event(event, &data, screen);
    }

    pub fn finish(&mut self, screen: &mut Screen) {
        if let Some((event, mut data)) = self.held.take() {
            if let Some(Kind::Output(output)) = &event.kind {
                data += self.decoder(output).finish();
            }
            show_event(&event, &data, screen);
        }
        *self = Self::default();
    }

    fn decoder(&mut self, output: &Output) -> &mut Decoder {
        if output.stream() == OutputStream::Stderr { &mut self.stderr } else { &mut self.stdout }
    }
}

/// `data` is the text of an `output` event.
fn show_event(event: &Event, data: &str, screen: &mut Screen) {
    self::event(event, data).show(screen);
}

/// A change as `cavvy diff` prints it, without an event's fields.
pub fn file_change(change: &FileChange) -> Object {
    with_change(Object::of_type("file_change"), change)
}

pub fn planned_change(change: &PlannedChange) -> Object {
    Object::of_type("planned_change")
        .with("path", &change.path)
        .with("kind", words::change_kind(change.kind))
        .with("conflict", present(&change.conflict))
        .with("unrestorable", change.unrestorable)
        .with("merged", change.merged)
        .with("hunks", present(&change.hunks))
}

pub fn approval(session: &str, approval: &Approval) -> Object {
    with_approval(Object::of_type("approval").with("session", session), approval)
}

pub fn policy_check(answer: &CheckPolicyResponse) -> Object {
    Object::of_type("policy_check")
        .with("policies", &answer.policies)
        .with("action", present(&answer.action))
        .with("policy", present(&answer.policy))
        .with("reason", present(&answer.reason))
        .with("set_labels", BTreeMap::from_iter(&answer.set_labels))
}

fn tool(tool: &Tool) -> Object {
    Object::default()
        .with("name", &tool.name)
        .with("description", &tool.description)
        .with_json("input_schema", present(&tool.input_schema))
        .with("repeatable", tool.repeatable)
        .with("command", &tool.command)
        .with("timeout", seconds(tool.timeout))
}

fn agent(agent: &SubAgent) -> Object {
    let options = with_options(Object::default(), agent.options.clone().unwrap_or_default());
    Object::default()
        .with("name", &agent.name)
        .with("description", &agent.description)
        .with_valid("options", &options.close())
}

fn with_options(object: Object, mut options: SessionOptions) -> Object {
    let policy =
        |file: &PolicyFile| Object::default().with("name", &file.name).with("text", &file.text);
    let object = object
        .with("name", present(&options.name))
        .with("workdir", &options.workdir)
        .with_present("repo", Some(&options.repo).filter(|repo| !repo.is_empty()))
        .with("harness", &options.harness)
        .with("model", &options.model);
    options::table(&mut options).into_iter().fold(object, |object, (key, _, field)| match field {
        // A session's `goal` is the text of its goal.
        Field::Switch(it) if key == "goal" => object.with("goal_mode", it),
        Field::Switch(it) => object.with(key, it),
        Field::Choice(it, choices) => object.with(key, words::choice(*it, choices)),
        Field::Count(it) => object.with(key, it),
        Field::Amount(it) | Field::Dollars(it) => object.with(key, it),
        Field::Bytes(it) => object.with(key, it),
        Field::Time(it) => object.with(key, seconds(*it)),
        Field::Text(it) => object.with(key, it),
        Field::Schema(it) => object.with_json(key, it.as_deref()),
        Field::Words(it) | Field::Paths(it) => object.with(key, it),
        Field::Pairs(it) => object.with(key, BTreeMap::from_iter(it)),
        Field::Policies(it) => object.with_list(key, it.iter().map(policy)),
        Field::Tools(it) => object.with_list(key, it.iter().map(tool)),
        Field::Agents(it) => object.with_list(key, it.iter().map(agent)),
    })
}

pub fn session(session: &Session) -> Object {
    let trees = |it: &Upload| Object::default().with("base", &it.base).with("tree", &it.tree);
    let upload = session.upload.as_ref().map(|upload| trees(upload).close());
    let head = Object::of_type("session")
        .with("session", &session.id)
        .with("state", words::session_state(session.state))
        .with("waiting_approvals", session.waiting_approvals)
        .with("title", &session.title);
    with_options(head, session.options.clone().unwrap_or_default())
        .with("labels", BTreeMap::from_iter(&session.labels))
        .with("goal", present(&session.goal))
        .with_list("tasks", session.tasks.iter().map(task))
        .with_present(
            "attempt_group",
            session.options.as_ref().and_then(|it| present(&it.attempt_group)),
        )
        .with("parent", present(&session.parent))
        .with("creator", present(&session.creator))
        .with("runner", present(&session.runner))
        .with_json("upload", upload.as_deref())
        .with("created", time(session.created))
        .with("updated", time(session.updated))
        .with("turns", session.turns)
        .with("last_seq", session.last_seq)
        .with("has_interface", session.has_interface)
        .with("last_stop_reason", words::stop_reason(session.last_stop_reason))
        .with("cost", session.cost)
        .with("cost_estimated", session.cost_estimated)
        .with("forked_from", present(&session.forked_from))
        .with_json("handle", session.handle.as_ref().map(cavvy::handle::to_json).as_deref())
}

pub fn harness(harness: &Harness) -> Object {
    let can = harness.capabilities.clone().unwrap_or_default();
    let capabilities = Object::default()
        .with("model", can.model)
        .with("resume", can.resume)
        .with("read_only", can.read_only)
        .with("disable_tools", can.disable_tools)
        .with("provider_tools", can.provider_tools);
    Object::of_type("harness")
        .with("name", &harness.name)
        .with("tested_version", present(&harness.tested_version))
        .with("program", present(&harness.program))
        .with("default_model", present(&harness.default_model))
        .with_valid("capabilities", &capabilities.close())
        .with("native_options", &harness.native_options)
}

pub fn seconds(span: Option<prost_types::Duration>) -> Option<f64> {
    Some(Duration::try_from(span?).ok()?.as_secs_f64())
}
