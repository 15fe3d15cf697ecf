//! Shows changed files and their diffs to people.

use std::collections::HashSet;

use cavvy::v1::{Action, ChangeKind, Done, FileChange};

use super::{warn, words};
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Stream, Style};

/// How many lines of one diff are shown.
const DIFF_LIMIT: usize = 24;
/// How many files a closing list names.
const LIST_LIMIT: usize = 20;

/// One line that says what happened to a file.
pub fn headline(change: &FileChange, stream: Stream, indent: &str, screen: &mut Screen) {
    let (style, verb) = match change.kind() {
        ChangeKind::Created => (Style::Green, "created "),
        ChangeKind::Modified => (Style::Yellow, "modified "),
        ChangeKind::Deleted => (Style::Red, "deleted "),
        ChangeKind::Renamed => (Style::Cyan, "renamed "),
        ChangeKind::Unspecified => (Style::Yellow, "changed "),
    };
    let tally = |sign| match tally(change, sign) {
        0 => String::new(),
        lines => format!(" {sign}{lines}"),
    };
    let omitted = match change.diff_omitted.as_deref() {
        None | Some("limit" | "not_asked") => String::new(),
        Some(why) => {
            format!(" ({}, {})", escape::name(why).replace('_', " "), words::bytes(change.size))
        }
    };
    screen.line(
        stream,
        &[
            (Style::Plain, indent),
            (style, verb),
            (Style::Bold, &names(change)),
            (Style::Green, &tally('+')),
            (Style::Red, &tally('-')),
            (Style::Dim, &omitted),
        ],
    );
}

/// A file's name, after its earlier one if it was renamed.
pub fn names(change: &FileChange) -> String {
    let name = |text: &str, exact: &Option<Vec<u8>>| {
        exact.as_deref().map_or_else(|| escape::name(text), escape::name_bytes)
    };
    let path = name(&change.path, &change.path_bytes);
    match &change.from {
        Some(from) => format!("{} → {path}", name(from, &change.from_bytes)),
        None => path,
    }
}

pub fn count(files: usize) -> String {
    match files {
        0 => "no files changed".into(),
        files => format!("{} changed", words::count(files, "file")),
    }
}

/// How many files a turn changed, including those that are only counted by folder.
pub fn total(done: &Done) -> usize {
    let counted: u64 = done.folders.iter().map(|it| it.created + it.modified + it.deleted).sum();
    done.files.len() + counted as usize
}

/// How many lines of a file's diff begin with this sign.
pub fn tally(change: &FileChange, sign: char) -> usize {
    body(change).filter(|line| line.starts_with(sign)).count()
}

/// The style of a line in a hunk.
pub fn style(line: &str) -> Style {
    match line.as_bytes().first() {
        Some(b'+') => Style::Green,
        Some(b'-') => Style::Red,
        Some(b'@') => Style::Cyan,
        _ => Style::Dim,
    }
}

/// The beginning of a file's diff, and how much more there is.
pub fn diff(change: &FileChange, columns: usize, screen: &mut Screen) {
    let mut lines = body(change);
    for line in lines.by_ref().take(DIFF_LIMIT) {
        screen.note(&[(Style::Dim, "  │ "), (style(line), &escape::line(line, columns))]);
    }
    more(lines.count(), "more line", "  │ ", screen);
}

/// The files of a finished turn.
pub fn list(files: &[FileChange], screen: &mut Screen) {
    files.iter().take(LIST_LIMIT).for_each(|change| headline(change, Stream::Err, "  ", screen));
    more(files.len().saturating_sub(LIST_LIMIT), "more file", "  ", screen);
}

/// What a finished turn's list of files does not show.
pub fn caveats(done: &Done, action: Action, screen: &mut Screen) {
    for folder in done.folders.iter().take(LIST_LIMIT) {
        let counts = [
            (folder.created, "created"),
            (folder.modified, "modified"),
            (folder.deleted, "deleted"),
        ];
        let counts = counts.iter().filter(|(count, _)| *count > 0);
        let counts: Vec<_> =
            counts.map(|(count, verb)| format!("{} {verb}", words::digits(*count))).collect();
        let name = format!("  {}/", escape::name(&folder.path));
        screen.note(&[(Style::Bold, &name), (Style::Dim, &format!(" {}", counts.join(", ")))]);
    }
    more(done.folders.len().saturating_sub(LIST_LIMIT), "more folder", "  ", screen);
    if done.overlapped {
        warn("someone else changed some of the same files, so their diffs may hold both", screen);
    }
    let is_run = matches!(action, Action::Run | Action::Compact | Action::Unspecified);
    let changed: HashSet<_> =
        done.files.iter().flat_map(|file| file.from.iter().chain([&file.path])).collect();
    let (lost, left): (Vec<_>, Vec<_>) =
        done.unrestorable.iter().partition(|path| is_run || changed.contains(path));
    for (paths, what) in [
        (done.outside.iter().collect(), "someone else meanwhile changed"),
        (left, "could not restore"),
        (lost, "undo will not be able to restore"),
    ] {
        if !paths.is_empty() {
            warn(&format!("{what} {}:", words::count(paths.len(), "file")), screen);
        }
        for path in paths.iter().take(LIST_LIMIT) {
            screen.note(&[(Style::Plain, "  "), (Style::Bold, &escape::name(path))]);
        }
        more(paths.len().saturating_sub(LIST_LIMIT), "more file", "  ", screen);
    }
}

/// What can be done with a session's staged changes.
pub fn stage_commands(session: &str, screen: &mut Screen) {
    let session = escape::name(session);
    for command in ["diff", "apply", "discard"] {
        screen.note(&[(Style::Dim, &format!("  cavvy {command} {session}"))]);
    }
}

/// Says how much was left out, if anything was.
pub fn more(number: usize, noun: &str, indent: &str, screen: &mut Screen) {
    if number > 0 {
        screen.note(&[(Style::Dim, &format!("{indent}… {}", words::count(number, noun)))]);
    }
}

/// A diff's lines, each with whether it belongs to a hunk. A CR stays in its line, since it may
/// be all that changed.
pub fn lines(diff: &str) -> impl Iterator<Item = (&str, bool)> {
    let mut in_hunks = false;
    diff.split_terminator('\n').map(move |line| {
        in_hunks = (in_hunks || line.starts_with("@@")) && !line.starts_with("diff --git ");
        (line, in_hunks)
    })
}

/// A diff's lines without the headers that repeat the file's name.
fn body(change: &FileChange) -> impl Iterator<Item = &str> {
    lines(change.diff()).filter_map(|(line, in_hunks)| {
        let is_mode = line.starts_with("old mode ") || line.starts_with("new mode ");
        (in_hunks || is_mode).then_some(line)
    })
}
