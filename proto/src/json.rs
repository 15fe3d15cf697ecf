//! Events as JSON, in the one form that `cavvy --json` prints and the daemon's notifications carry.

use std::collections::BTreeMap;
use std::fmt::Write;

use prost_types::Timestamp;
use serde::Serialize;
use serde_json::value::RawValue;

use crate::text::is_unsafe;
use crate::v1::event::Kind;
use crate::v1::{Activity, Approval, Done, Event, FileChange, FolderCount, Task};
use crate::words;

/// Where lines of JSON go.
pub trait Sink {
    /// Takes a line with its line end.
    fn json_line(&mut self, line: &str);
}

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
    pub fn with_json(self, key: &'static str, json: Option<&str>) -> Self {
        match json.filter(|json| is_json(json)) {
            Some(json) => self.with_valid(key, json),
            None => self.with(key, json),
        }
    }

    pub fn with_present(self, key: &'static str, value: Option<impl Serialize>) -> Self {
        match value {
            Some(value) => self.with(key, value),
            None => self,
        }
    }

    pub fn with_list(self, key: &'static str, objects: impl Iterator<Item = Self>) -> Self {
        let objects: Vec<_> = objects.map(Self::close).collect();
        self.with_valid(key, &format!("[{}]", objects.join(",")))
    }

    pub fn with_valid(mut self, key: &'static str, json: &str) -> Self {
        let comma = if self.fields.is_empty() { "" } else { "," };
        self.fields.extend([comma, "\"", key, "\":", json]);
        self
    }

    pub fn close(self) -> String {
        format!("{{{}}}", self.fields)
    }

    /// The object as one line, with its line end.
    pub fn finish(self) -> String {
        safe_line(&self.close()) + "\n"
    }

    pub fn show(self, sink: &mut impl Sink) {
        sink.json_line(&self.finish());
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
            _ if is_unsafe(character) => _ = write!(line, "\\u{:04x}", character as u32),
            _ => line.push(character),
        }
    }
    line
}

/// `data` is the text of an `output` event.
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

/// An event with what is known of its session. One that has no `text` gets its summary as that.
pub fn activity(activity: &Activity) -> Object {
    let no_event = Event::default();
    let inner = activity.event.as_ref().unwrap_or(&no_event);
    let has_text = matches!(inner.kind, Some(Kind::Done(_)));
    event(inner, "")
        .with_present("text", (!has_text).then(|| words::summary(activity)))
        .with("creator", present(&activity.creator))
        .with("title", &activity.title)
        .with("meta", BTreeMap::from_iter(&activity.meta))
}

pub fn with_change(object: Object, change: &FileChange) -> Object {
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

fn folder(count: &FolderCount) -> Object {
    Object::default()
        .with("path", &count.path)
        .with("created", count.created)
        .with("modified", count.modified)
        .with("deleted", count.deleted)
}

pub fn with_approval(object: Object, approval: &Approval) -> Object {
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

pub fn task(task: &Task) -> Object {
    Object::default().with("title", &task.title).with("done", task.done).with("note", &task.note)
}

/// The text, or `None` if it is empty.
pub fn present(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

pub fn time(timestamp: Option<Timestamp>) -> Option<String> {
    words::time(timestamp).map(|time| humantime::format_rfc3339_micros(time).to_string())
}
