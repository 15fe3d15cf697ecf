//! Builds events, each small enough for any gRPC client.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cavvy_files::{Change, Diff};
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{
    self, ChangeKind, Delta, FileChange, Notice, Started, ToolCall, ToolResult, User, UserSource,
};
use serde_json::{Value, json};

use crate::journal::Action;
use crate::request::Options;
use crate::request::options::api::ApiValue;
use crate::text;

const MAX_DELTA: usize = 64 << 10;
const MAX_NAME: usize = 256;
const MAX_TOOL_INPUT: usize = 256 << 10;
const MAX_TOOL_OUTPUT: usize = 64 << 10;
const MAX_NOTICE: usize = 4 << 10;

pub fn started(workdir: &str, options: &Options, action: Action, isolation: &[&str]) -> Kind {
    let (kind, undoes) = match action {
        Action::Run => (v1::Action::Run, 0),
        Action::Undo { turn, .. } => (v1::Action::Undo, turn),
        Action::Compact => (v1::Action::Compact, 0),
        Action::Apply => (v1::Action::Apply, 0),
        Action::Discard => (v1::Action::Discard, 0),
        Action::Rewind { conversation: true, .. } => (v1::Action::Rewind, 0),
        Action::Rewind { conversation: false, .. } => (v1::Action::Undo, 0),
        Action::Rebase => (v1::Action::Rebase, 0),
    };
    Kind::Started(Started {
        harness: options.harness.clone().unwrap_or_default(),
        model: options.model.clone().unwrap_or_default(),
        workdir: workdir.into(),
        permissions: Some(options.permissions.unwrap_or_default()).into_api(),
        isolation: isolation.iter().copied().map(String::from).collect(),
        staged: action.is_staged(options.staged == Some(true)),
        action: kind.into(),
        undoes,
        to: if let Action::Rewind { to, .. } = action { Some(to) } else { None },
        name: options.name.clone().unwrap_or_default(),
    })
}

pub fn user(text: &str, source: UserSource) -> Kind {
    Kind::User(User { text: text.into(), source: source.into(), images: Vec::new() })
}

/// The message that begins a turn, with the names of its pictures.
pub fn prompt(text: &str, images: Vec<String>) -> Kind {
    Kind::User(User { text: text.into(), source: UserSource::Prompt.into(), images })
}

pub fn notice(code: &str, message: impl AsRef<str>) -> Kind {
    Kind::Notice(Notice {
        code: code.into(),
        message: text::without_middle(message.as_ref(), MAX_NOTICE).into(),
    })
}

pub fn deltas(mut rest: &str) -> impl Iterator<Item = Delta> {
    std::iter::from_fn(move || {
        let piece = text::head(rest, MAX_DELTA);
        rest = &rest[piece.len()..];
        (!piece.is_empty()).then(|| Delta { delta: piece.into() })
    })
}

/// A runtime's name or id, cut to a sane length.
pub fn name(name: &str) -> String {
    text::head(name, MAX_NAME).into()
}

pub fn tool_call(id: &str, name: &str, native_name: &str, input: &Value) -> Kind {
    let mut input_json = if input.is_object() { input.to_string() } else { "{}".into() };
    if input_json.len() > MAX_TOOL_INPUT {
        input_json =
            json!({"truncated": true, "preview": text::head(&input_json, MAX_NOTICE)}).to_string();
    }
    let [id, name, native_name] = [id, name, native_name].map(self::name);
    Kind::ToolCall(ToolCall { id, name, native_name, input_json })
}

pub fn tool_result(id: &str, output: &str, is_error: bool) -> Kind {
    Kind::ToolResult(ToolResult {
        id: name(id),
        output: text::without_middle(output, MAX_TOOL_OUTPUT).into(),
        is_error,
        truncated: output.len() > MAX_TOOL_OUTPUT,
    })
}

pub fn change_kind(kind: &cavvy_files::ChangeKind) -> ChangeKind {
    match kind {
        cavvy_files::ChangeKind::Created => ChangeKind::Created,
        cavvy_files::ChangeKind::Modified => ChangeKind::Modified,
        cavvy_files::ChangeKind::Deleted => ChangeKind::Deleted,
        cavvy_files::ChangeKind::Renamed { .. } => ChangeKind::Renamed,
    }
}

pub fn file_change(change: Change) -> FileChange {
    let lossy = |path: &Path| path.to_string_lossy().into_owned();
    let exact = |path: &Path| path.to_str().is_none().then(|| path.as_os_str().as_bytes().to_vec());
    let from = match &change.kind {
        cavvy_files::ChangeKind::Renamed { from } => Some(from.as_path()),
        _ => None,
    };
    let (diff, diff_omitted) = match change.diff {
        Diff::Text(diff) => (Some(diff), None),
        Diff::Omitted(why) => (None, Some(why.as_str().into())),
    };
    FileChange {
        path: lossy(&change.path),
        path_bytes: exact(&change.path),
        kind: change_kind(&change.kind).into(),
        from: from.map(lossy),
        from_bytes: from.and_then(exact),
        mode: change.mode,
        size: change.size,
        diff,
        diff_omitted,
        ..FileChange::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_cut_only_past_its_limit() {
        for past in [0, 1] {
            let text = |limit: usize| "x".repeat(limit + past);
            let input = json!({"a": text((256 << 10) - 8)});
            let events = [
                tool_call(&text(256), "", "", &input),
                tool_result("", &text(64 << 10), false),
                notice("", text(4 << 10)),
            ];
            let [Kind::ToolCall(call), Kind::ToolResult(result), Kind::Notice(notice)] = events
            else {
                panic!()
            };
            let cut = [
                call.id != text(256),
                call.input_json.contains("truncated"),
                result.truncated,
                result.output != text(64 << 10),
                notice.message != text(4 << 10),
                deltas(&text(64 << 10)).count() > 1,
            ];
            assert_eq!(cut, [past == 1; 6]);
        }
    }
}
