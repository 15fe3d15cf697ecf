//! Builds events, each small enough for any gRPC client.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cavvy_files::{Change, Diff, FolderCount};
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{
    self, ChangeKind, Delta, Done, FileChange, ListFilesResponse, Notice, Started, ToolCall,
    ToolResult, Usage, User, UserSource,
};
use prost::Message;
use serde_json::{Value, json};

use super::changes::Changes;
use super::turn::{Ending, MAX_TEXT, Tally, Task};
use crate::journal::{Action, Cost, Page};
use crate::request::options::{Options, Permissions};
use crate::text;

const MAX_DELTA: usize = 64 << 10;
const MAX_NAME: usize = 256;
const MAX_TOOL_INPUT: usize = 256 << 10;
const MAX_TOOL_OUTPUT: usize = 64 << 10;
const MAX_NOTICE: usize = 4 << 10;
/// A page of changes ends with the first one that passes this.
const PAGE_BYTES: usize = 768 << 10;
/// The limits on each of the lists of names in a `done`.
const MAX_NAMED: usize = 1000;
const MAX_NAMED_BYTES: usize = 128 << 10;

impl From<Permissions> for v1::Permissions {
    fn from(permissions: Permissions) -> Self {
        match permissions {
            Permissions::ReadOnly => Self::ReadOnly,
            Permissions::Ask => Self::Ask,
            Permissions::Edit => Self::Edit,
            Permissions::Full => Self::Full,
        }
    }
}

pub fn started(workdir: &str, options: &Options, action: Action, isolation: &[&str]) -> Kind {
    let (kind, undoes) = match action {
        Action::Run => (v1::Action::Run, 0),
        Action::Undo { turn, .. } => (v1::Action::Undo, turn),
        Action::Apply => (v1::Action::Apply, 0),
        Action::Discard => (v1::Action::Discard, 0),
    };
    Kind::Started(Started {
        harness: options.harness.clone().unwrap_or_default(),
        model: options.model.clone().unwrap_or_default(),
        workdir: workdir.into(),
        permissions: v1::Permissions::from(options.permissions.unwrap_or_default()).into(),
        isolation: isolation.iter().copied().map(String::from).collect(),
        staged: action.is_staged(options),
        action: kind.into(),
        undoes,
        name: options.name.clone().unwrap_or_default(),
    })
}

pub fn user(text: &str, source: UserSource) -> Kind {
    Kind::User(User { text: text.into(), source: source.into() })
}

pub fn notice(code: &str, message: impl AsRef<str>) -> Kind {
    Kind::Notice(Notice {
        code: code.into(),
        message: text::without_middle(message.as_ref(), MAX_NOTICE).into(),
    })
}

pub fn tasks(tasks: &[Task]) -> Kind {
    Kind::Tasks(v1::Tasks { tasks: tasks.iter().cloned().map(v1::Task::from).collect() })
}

impl From<Task> for v1::Task {
    fn from(Task { title, done, note }: Task) -> Self {
        Self { title, done, note }
    }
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

pub fn change_kind(kind: &cavvy_files::Kind) -> ChangeKind {
    match kind {
        cavvy_files::Kind::Created => ChangeKind::Created,
        cavvy_files::Kind::Modified => ChangeKind::Modified,
        cavvy_files::Kind::Deleted => ChangeKind::Deleted,
        cavvy_files::Kind::Renamed { .. } => ChangeKind::Renamed,
    }
}

pub fn file_change(change: Change) -> FileChange {
    let lossy = |path: &Path| path.to_string_lossy().into_owned();
    let exact = |path: &Path| path.to_str().is_none().then(|| path.as_os_str().as_bytes().to_vec());
    let from = if let cavvy_files::Kind::Renamed { from } = &change.kind {
        Some(from.as_path())
    } else {
        None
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

/// The `done` of a turn, and the pages of changes that do not fit into it.
pub fn done(
    turn: u32,
    ending: Ending,
    tally: Tally,
    session_cost: Cost,
    changes: Changes,
) -> (Done, Vec<Page>) {
    let mut pages = vec![ListFilesResponse::default()];
    let mut bytes = 0;
    for change in changes.files.into_iter().map(file_change) {
        if bytes > PAGE_BYTES {
            let next = pages.len();
            pages[next - 1].next_page = next.to_string();
            pages.push(ListFilesResponse::default());
            bytes = 0;
        }
        bytes += change.encoded_len();
        pages.last_mut().expect("there is always one").files.push(change);
    }
    let first = pages.remove(0);
    let Tally { tokens, calls, cost, .. } = tally;
    let done = Done {
        stop_reason: ending.reason.into(),
        text: text::head(&ending.text, MAX_TEXT).into(),
        output_json: ending.output_json,
        files: first.files,
        next_files_page: first.next_page,
        usage: Some(Usage {
            input_tokens: tokens.input,
            cached_input_tokens: tokens.cached_input,
            cache_write_tokens: tokens.cache_write,
            output_tokens: tokens.output,
            calls,
        }),
        cost: cost.total(),
        cost_estimated: cost.is_estimate(),
        session_cost: session_cost.total(),
        session_cost_estimated: session_cost.is_estimate(),
        exit_code: ending.exit_code,
        skipped: names(&changes.skipped),
        unrestorable: names(&changes.unrestorable),
        overlapped: changes.contested || changes.unattributed,
        outside: names(&changes.outside),
        folders: folders(changes.folders),
        peak_memory: tally.peak_memory,
        cpu_seconds: tally.cpu_seconds,
        report_json: ending.report_json,
        tasks: ending.tasks.into_iter().map(v1::Task::from).collect(),
        iterations: tally.iterations,
    };
    (
        done,
        (1..)
            .zip(pages)
            .map(|(number, page)| Page { turn, number, body: page.encode_to_vec() })
            .collect(),
    )
}

fn folders(counts: Vec<FolderCount>) -> Vec<v1::FolderCount> {
    let paths: Vec<_> = counts.iter().map(|count| count.path.clone()).collect();
    let count = |(path, FolderCount { created, modified, deleted, .. })| v1::FolderCount {
        path,
        created,
        modified,
        deleted,
    };
    names(&paths).into_iter().zip(counts).map(count).collect()
}

fn names(paths: &[PathBuf]) -> Vec<String> {
    let mut room = MAX_NAMED_BYTES;
    let fits = |name: &String| room.checked_sub(name.len()).inspect(|left| room = *left).is_some();
    paths
        .iter()
        .map(|path| path.to_string_lossy().into())
        .take(MAX_NAMED)
        .take_while(fits)
        .collect()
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
                names(&vec!["a".into(); 1000 + past]).len() < 1000 + past,
                names(&[text(128 << 10).into()]).is_empty(),
            ];
            assert_eq!(cut, [past == 1; 8]);
        }
    }
}
