//! The lines that `--json` prints.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::Duration;

use cavvy::v1::event::Kind;
use cavvy::v1::{
    Approval, CheckPolicyResponse, Done, Event, FileChange, Harness, Output, OutputStream,
    PlannedChange, PolicyFile, Session, SessionOptions, SubAgent, Task, Tool, Upload,
};
use prost_types::Timestamp;
use serde::Serialize;
use serde_json::value::RawValue;

use super::words;
use crate::options::{self, Field};
use crate::terminal::escape::{self, Decoder};
use crate::terminal::screen::{Screen, Stream};

/// A JSON object whose fields stay in the order in which they were added.
#[derive(Default)]
pub struct Object {
    fields: String,
}

impl Object {
    pub fn of_type(name: &str) -> Self {
        Self::default().with("type", name)
    }

    pub fn with(self, key: &'static str, value: impl Serialize) -> Self {
        let json = serde_json::to_string(&value).expect("plain values can be serialised");
        self.with_valid(key, &json)
    }

    /// Adds JSON text as the value that it spells, with its key order and its exact numbers.
    /// Text that is not JSON is added as a string.
    fn with_json(self, key: &'static str, json: Option<&str>) -> Self {
        match json.filter(|json| is_json(json)) {
            Some(json) => self.with_valid(key, json),
            None => self.with(key, json),
        }
    }

    fn with_present(self, key: &'static str, value: Option<impl Serialize>) -> Self {
        match value {
            Some(value) => self.with(key, value),
            None => self,
        }
    }

    pub fn with_list(self, key: &'static str, objects: impl Iterator<Item = Self>) -> Self {
        let objects: Vec<_> = objects.map(Self::close).collect();
        self.with_valid(key, &format!("[{}]", objects.join(",")))
    }

    fn with_valid(mut self, key: &'static str, json: &str) -> Self {
        let comma = if self.fields.is_empty() { "" } else { "," };
        self.fields.extend([comma, "\"", key, "\":", json]);
        self
    }

    fn close(self) -> String {
        format!("{{{}}}", self.fields)
    }

    /// The object as one line, with its line end.
    pub fn finish(self) -> String {
        safe_line(&self.close()) + "\n"
    }

    pub fn show(self, screen: &mut Screen) {
        screen.raw(Stream::Out, self.finish().as_bytes());
    }
}

pub fn is_json(text: &str) -> bool {
    serde_json::from_str::<&RawValue>(text).is_ok()
}

/// Puts valid JSON on one line, and escapes what a terminal would interpret. Its value is the same.
pub fn safe_line(json: &str) -> String {
    let mut line = String::with_capacity(json.len() + 1);
    for character in json.chars() {
        match character {
            // In valid JSON these are only between tokens, and the others only inside strings.
            '\n' | '\r' | '\t' => {}
            _ if escape::is_unsafe(character) => _ = write!(line, "\\u{:04x}", character as u32),
            _ => line.push(character),
        }
    }
    line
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

/// As [`show_event`] prints it.
pub fn event(event: &Event, data: &str) -> Object {
    let head = |name| {
        // The events of a watch belong to no session.
        let session = present(&event.session);
        Object::of_type(name)
            .with_present("session", session)
            .with_present("turn", session.and(Some(event.turn)))
            .with("seq", event.seq)
            .with("time", time(event.time))
            .with_present("cursor", present(&event.cursor))
            .with_present("more", present(&event.cursor).and(Some(event.more)))
    };
    match &event.kind {
        Some(Kind::Started(started)) => head("started")
            .with("name", present(&started.name))
            .with("harness", &started.harness)
            .with("model", &started.model)
            .with("workdir", &started.workdir)
            .with("permissions", words::permissions(started.permissions))
            .with("isolation", &started.isolation)
            .with("staged", started.staged)
            .with("action", words::action(started.action))
            .with("undoes", Some(started.undoes).filter(|turn| *turn > 0))
            .with("to", started.to),
        Some(Kind::User(user)) => {
            let object = head("user")
                .with("text", &user.text)
                .with("source", words::user_source(user.source));
            if user.images.is_empty() { object } else { object.with("images", &user.images) }
        }
        Some(Kind::Text(text)) => head("text").with("delta", &text.delta),
        Some(Kind::Reasoning(text)) => head("reasoning").with("delta", &text.delta),
        Some(Kind::ToolCall(call)) => head("tool_call")
            .with("id", &call.id)
            .with("name", &call.name)
            .with("native_name", &call.native_name)
            .with_json("input", Some(&call.input_json)),
        Some(Kind::ToolResult(result)) => head("tool_result")
            .with("id", &result.id)
            .with("output", &result.output)
            .with("is_error", result.is_error)
            .with("truncated", result.truncated),
        Some(Kind::Output(output)) => head("output")
            .with("stream", words::output_stream(output.stream))
            .with("data", data)
            .with("omitted", output.omitted)
            .with("tail", output.tail),
        Some(Kind::FileChange(change)) => with_change(head("file_change"), change),
        Some(Kind::Notice(notice)) => {
            head("notice").with("code", &notice.code).with("message", &notice.message)
        }
        Some(Kind::Network(attempt)) => head("network")
            .with("host", &attempt.host)
            .with("port", attempt.port)
            .with("allowed", attempt.allowed)
            .with("reason", present(&attempt.reason)),
        Some(Kind::Approval(approval)) => with_approval(head("approval"), approval),
        Some(Kind::ApprovalResolved(resolved)) => head("approval_resolved")
            .with("id", &resolved.id)
            .with("verdict", words::verdict(resolved.verdict))
            .with("by", &resolved.by)
            .with("phase", words::phase(resolved.phase))
            .with("policy", &resolved.policy)
            .with("reason", present(&resolved.reason)),
        Some(Kind::ToolRequest(request)) => head("tool_request")
            .with("id", &request.id)
            .with("name", &request.name)
            .with_json("input", Some(&request.input_json))
            .with("agent", present(&request.agent)),
        Some(Kind::ContinuationRequest(request)) => {
            head("continuation_request").with("id", &request.id).with("text", &request.text)
        }
        Some(Kind::Tasks(list)) => head("tasks").with_list("tasks", list.tasks.iter().map(task)),
        Some(Kind::Done(done)) => with_done(head("done"), done),
        // An event from a later release still gets a line, so that `seq` has no gaps.
        None => head("unknown"),
    }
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

fn with_change(object: Object, change: &FileChange) -> Object {
    object
        .with("path", &change.path)
        .with("kind", words::change_kind(change.kind))
        .with("from", &change.from)
        .with("mode", change.mode)
        .with("size", change.size)
        .with("diff", &change.diff)
        .with("diff_omitted", &change.diff_omitted)
        .with_present("path_bytes", change.path_bytes.as_ref())
        .with_present("from_bytes", change.from_bytes.as_ref())
}

fn with_done(object: Object, done: &Done) -> Object {
    let files = done.files.iter().map(|change| with_change(Object::default(), change));
    let usage = done.usage.unwrap_or_default();
    let usage = Object::default()
        .with("input_tokens", usage.input_tokens)
        .with("cached_input_tokens", usage.cached_input_tokens)
        .with("cache_write_tokens", usage.cache_write_tokens)
        .with("output_tokens", usage.output_tokens)
        .with("calls", usage.calls);
    object
        .with("stop_reason", words::stop_reason(done.stop_reason))
        .with("text", &done.text)
        .with_json("output", done.output_json.as_deref())
        .with_list("files", files)
        .with_valid("usage", &usage.close())
        .with("cost", done.cost)
        .with("cost_estimated", done.cost_estimated)
        .with("session_cost", done.session_cost)
        .with("session_cost_estimated", done.session_cost_estimated)
        .with("exit_code", done.exit_code)
        .with("skipped", &done.skipped)
        .with("unrestorable", &done.unrestorable)
        .with("outside", &done.outside)
        .with_list("folders", done.folders.iter().map(folder))
        .with("overlapped", done.overlapped)
        .with("peak_memory", done.peak_memory)
        .with("cpu_seconds", done.cpu_seconds)
        .with_json("report", done.report_json.as_deref())
        .with_list("tasks", done.tasks.iter().map(task))
        .with("iterations", done.iterations)
}

fn folder(count: &cavvy::v1::FolderCount) -> Object {
    Object::default()
        .with("path", &count.path)
        .with("created", count.created)
        .with("modified", count.modified)
        .with("deleted", count.deleted)
}

pub fn approval(session: &str, approval: &Approval) -> Object {
    with_approval(Object::of_type("approval").with("session", session), approval)
}

fn with_approval(object: Object, approval: &Approval) -> Object {
    object
        .with("id", &approval.id)
        .with("phase", words::phase(approval.phase))
        .with("policy", &approval.policy)
        .with("reason", &approval.reason)
        .with("preview", &approval.preview)
        .with("diff", present(&approval.diff))
        .with("tool", present(&approval.tool))
        .with("always", present(&approval.always))
        .with("expires", time(approval.expires))
        .with("agent", present(&approval.agent))
}

pub fn policy_check(answer: &CheckPolicyResponse) -> Object {
    Object::of_type("policy_check")
        .with("policies", &answer.policies)
        .with("action", present(&answer.action))
        .with("policy", present(&answer.policy))
        .with("reason", present(&answer.reason))
        .with("set_labels", BTreeMap::from_iter(&answer.set_labels))
}

fn task(task: &Task) -> Object {
    Object::default().with("title", &task.title).with("done", task.done).with("note", &task.note)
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

/// The text, or `None` if it is empty.
pub fn present(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

fn time(timestamp: Option<Timestamp>) -> Option<String> {
    words::time(timestamp).map(|time| humantime::format_rfc3339_micros(time).to_string())
}

pub fn seconds(span: Option<prost_types::Duration>) -> Option<f64> {
    Some(Duration::try_from(span?).ok()?.as_secs_f64())
}
