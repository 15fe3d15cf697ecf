//! Shows changed files and their diffs to people.

use cavvy::v1::{ChangeKind, FileChange};

use super::words;
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Style};

/// How many lines of one diff are shown.
const DIFF_LIMIT: usize = 24;
/// How many files a closing list names.
const LIST_LIMIT: usize = 20;

/// One line that says what happened to a file.
pub fn headline(change: &FileChange, indent: &str, screen: &mut Screen) {
    let name = |text: &str, exact: &Option<Vec<u8>>| {
        exact.as_deref().map_or_else(|| escape::name(text), escape::name_bytes)
    };
    let mut path = name(&change.path, &change.path_bytes);
    if let Some(from) = &change.from {
        path = format!("{} → {path}", name(from, &change.from_bytes));
    }
    let (style, verb) = match change.kind() {
        ChangeKind::Created => (Style::Green, "created "),
        ChangeKind::Modified => (Style::Yellow, "modified "),
        ChangeKind::Deleted => (Style::Red, "deleted "),
        ChangeKind::Renamed => (Style::Cyan, "renamed "),
        ChangeKind::Unspecified => (Style::Yellow, "changed "),
    };
    let tally = |sign| match body(change).filter(|line| line.starts_with(sign)).count() {
        0 => String::new(),
        lines => format!(" {sign}{lines}"),
    };
    let omitted = match change.diff_omitted.as_deref() {
        None | Some("limit") => String::new(),
        Some(why) => {
            format!(" ({}, {})", escape::name(why).replace('_', " "), words::bytes(change.size))
        }
    };
    screen.note(&[
        (Style::Plain, indent),
        (style, verb),
        (Style::Bold, &path),
        (Style::Green, &tally('+')),
        (Style::Red, &tally('-')),
        (Style::Dim, &omitted),
    ]);
}

/// The beginning of a file's diff, and how much more there is.
pub fn diff(change: &FileChange, columns: usize, screen: &mut Screen) {
    let mut lines = body(change);
    for line in lines.by_ref().take(DIFF_LIMIT) {
        let style = match line.as_bytes().first() {
            Some(b'+') => Style::Green,
            Some(b'-') => Style::Red,
            Some(b'@') => Style::Cyan,
            _ => Style::Dim,
        };
        screen.note(&[(Style::Dim, "  │ "), (style, &escape::line(line, columns))]);
    }
    more(lines.count(), "more line", "  │ ", screen);
}

/// The files of a finished turn.
pub fn list(files: &[FileChange], screen: &mut Screen) {
    files.iter().take(LIST_LIMIT).for_each(|change| headline(change, "  ", screen));
    more(files.len().saturating_sub(LIST_LIMIT), "more file", "  ", screen);
}

/// Says how much was left out, if anything was.
pub fn more(number: usize, noun: &str, indent: &str, screen: &mut Screen) {
    if number > 0 {
        screen.note(&[(Style::Dim, &format!("{indent}… {}", words::count(number, noun)))]);
    }
}

/// A diff's lines without the headers that repeat the file's name. A CR stays in its line, since
/// it may be all that changed.
fn body(change: &FileChange) -> impl Iterator<Item = &str> {
    let mut in_hunks = false;
    change.diff.as_deref().unwrap_or_default().split_terminator('\n').filter(move |line| {
        in_hunks = (in_hunks || line.starts_with("@@")) && !line.starts_with("diff --git ");
        in_hunks || line.starts_with("old mode ") || line.starts_with("new mode ")
    })
}
