//! Git's text format for one file's change, and the short diffs that events carry.

use std::time::{Duration, Instant};

use cavvy_beneath::paths::join;
use rustix::fs::FileType;
use similar::{Algorithm, DiffOp, DiffTag};

use crate::contents::Contents;
use crate::net_edits::Side;
use crate::{Content, FileState, Omitted, RepositoryLayout};

/// The largest file that is compared line by line.
pub const MAX_SIDE_BYTES: u64 = 4 << 20;
const MAX_DIFF_BYTES: usize = 256 << 10;
/// Past this time the search settles for a longer diff, which is still right.
const SEARCH_TIME: Duration = Duration::from_millis(250);
const CONTEXT_LINES: usize = 3;

pub fn patch(
    contents: &Contents,
    before: Option<&Side>,
    after: Option<&Side>,
) -> Result<String, Omitted> {
    let text = match (before, after) {
        (Some(a), Some(b)) if a.entry.file_type() != b.entry.file_type() => {
            patch(contents, before, None)? + &patch(contents, None, after)?
        }
        (Some(a), Some(b)) if a.entry.same_content(&b.entry) => without_edit(a, b),
        _ => {
            // A creation or deletion holds the whole file.
            let limit = if before.is_some() && after.is_some() {
                MAX_SIDE_BYTES
            } else {
                MAX_DIFF_BYTES as u64
            };
            let (old, new) = (read(contents, before, limit)?, read(contents, after, limit)?);
            String::from_utf8(of_text(before, after, old.as_bytes(), new.as_bytes()))
                .map_err(|_| Omitted::Binary)?
        }
    };
    if text.len() > MAX_DIFF_BYTES { Err(Omitted::TooLarge) } else { Ok(text) }
}

fn read(contents: &Contents, side: Option<&Side>, limit: u64) -> Result<String, Omitted> {
    let Some(Side { path, entry }) = side else { return Ok(String::new()) };
    let bytes = match entry.content {
        _ if entry.size > MAX_SIDE_BYTES => return Err(Omitted::TooLarge),
        Content::Large(_) => return Err(Omitted::TooLarge),
        Content::Hidden => return Err(Omitted::Hidden),
        Content::Unknown | Content::Git(_) => {
            contents.read(path, entry).ok_or(Omitted::Unreadable)?
        }
        Content::Hashed(_) | Content::Stamped(_) => {
            contents.read(path, entry).ok_or(Omitted::Limit)?
        }
    };
    let text =
        String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or(Omitted::Binary)?;
    if entry.size > limit { Err(Omitted::TooLarge) } else { Ok(text) }
}

/// The patch between two sides with the same contents. It is empty if git sees no difference.
pub fn without_edit(before: &Side, after: &Side) -> String {
    let is_visible = before.path != after.path || git_mode(&before.entry) != git_mode(&after.entry);
    if is_visible { header(Some(before), Some(after)) } else { String::new() }
}

pub fn of_text(before: Option<&Side>, after: Option<&Side>, old: &[u8], new: &[u8]) -> Vec<u8> {
    let mut text = header(before, after).into_bytes();
    if old != new {
        let (a, b) = (with_end(name("a/", before)), with_end(name("b/", after)));
        text.extend(format!("--- {a}\n+++ {b}\n").bytes());
        add_hunks(&mut text, old, new);
    }
    text
}

/// The short diff of a change between these paths, with the paths that a whole patch would have.
pub fn with_layout(diff: &str, from: &[u8], to: &[u8], layout: &RepositoryLayout) -> String {
    let (from, to) = (join(&layout.prefix, from), join(&layout.prefix, to));
    let (a, b) = (quote("a/", &from), quote("b/", &to));
    let headers = [
        ("diff --git ", format!("{a} {b}")),
        ("rename from ", quote("", &from)),
        ("rename to ", quote("", &to)),
        ("--- ", with_end(a)),
        ("+++ ", with_end(b)),
    ];
    let (mut text, mut in_hunks) = (String::new(), false);
    for line in diff.split_inclusive('\n') {
        in_hunks = (in_hunks || line.starts_with("@@")) && !line.starts_with("diff --git ");
        match headers.iter().find(|(start, _)| !in_hunks && line.starts_with(start)) {
            Some((start, names)) if line[start.len()..] != *"/dev/null\n" => {
                text += &format!("{start}{names}\n");
            }
            Some(_) | None => text += line,
        }
    }
    text
}

pub fn header(before: Option<&Side>, after: Option<&Side>) -> String {
    let (Some(a), Some(b)) = (before.or(after), after.or(before)) else { return String::new() };
    let mut text = format!("diff --git {} {}\n", quote("a/", &a.path), quote("b/", &b.path));
    let (old_mode, new_mode) = (git_mode(&a.entry), git_mode(&b.entry));
    if before.is_none() {
        text += &format!("new file mode {new_mode}\n");
    } else if after.is_none() {
        text += &format!("deleted file mode {old_mode}\n");
    } else if old_mode != new_mode {
        text += &format!("old mode {old_mode}\nnew mode {new_mode}\n");
    }
    if a.path != b.path {
        text += &format!("rename from {}\nrename to {}\n", quote("", &a.path), quote("", &b.path));
    }
    text
}

/// The hunks of a unified diff between two texts.
pub fn hunks(old: &str, new: &str) -> String {
    let mut text = Vec::new();
    add_hunks(&mut text, old.as_bytes(), new.as_bytes());
    String::from_utf8_lossy(&text).into_owned()
}

fn add_hunks(text: &mut Vec<u8>, old: &[u8], new: &[u8]) {
    // Only a newline ends a line for git, so a return stays part of its line.
    let [old, new] =
        [old, new].map(|side| side.split_inclusive(|&byte| byte == b'\n').collect::<Vec<_>>());
    let steps = similar::capture_diff_slices_deadline(
        Algorithm::Myers,
        &old,
        &new,
        Some(Instant::now() + SEARCH_TIME),
    );
    // Positions are counted here, since a deletion's place in the new file, and the reverse, are only approximate.
    let (mut removed, mut added) = (0, 0);
    for hunk in similar::group_diff_ops(steps, CONTEXT_LINES) {
        let Some(first) = hunk.first() else { continue };
        let start = if first.tag() == DiffTag::Equal { first.old_range().start } else { 0 };
        let count = |range: fn(&DiffOp) -> std::ops::Range<usize>| {
            hunk.iter().map(|step| range(step).len()).sum()
        };
        let (old_count, new_count) = (count(DiffOp::old_range), count(DiffOp::new_range));
        let (old_span, new_span) =
            (span(start, old_count), span(start + added - removed, new_count));
        text.extend(format!("@@ -{old_span} +{new_span} @@\n").bytes());
        (removed, added) = (removed + old_count, added + new_count);
        for step in &hunk {
            if step.tag() == DiffTag::Equal {
                lines(text, b' ', &old[step.old_range()]);
            } else {
                lines(text, b'-', &old[step.old_range()]);
                lines(text, b'+', &new[step.new_range()]);
            }
        }
    }
}

fn span(start: usize, count: usize) -> String {
    match count {
        0 => format!("{start},0"),
        1 => format!("{}", start + 1),
        _ => format!("{},{count}", start + 1),
    }
}

fn lines(text: &mut Vec<u8>, sign: u8, lines: &[&[u8]]) {
    for line in lines {
        text.push(sign);
        text.extend_from_slice(line);
        if !line.ends_with(b"\n") {
            text.extend_from_slice(b"\n\\ No newline at end of file\n");
        }
    }
}

fn git_mode(entry: &FileState) -> &'static str {
    match entry.file_type() {
        FileType::Symlink => "120000",
        _ if entry.mode & 0o100 != 0 => "100755",
        _ => "100644",
    }
}

pub fn name(prefix: &str, side: Option<&Side>) -> String {
    side.map_or("/dev/null".into(), |side| quote(prefix, &side.path))
}

/// A tab tells where a name with spaces ends.
fn with_end(name: String) -> String {
    if name.contains(' ') { name + "\t" } else { name }
}

/// Quotes a path in git's way, if it could be misread or holds anything but printable text.
fn quote(prefix: &str, path: &[u8]) -> String {
    let is_plain = |text: &&str| {
        text.trim() == *text && !text.contains(|c: char| c.is_control() || c == '"' || c == '\\')
    };
    if let Some(text) = str::from_utf8(path).ok().filter(is_plain) {
        return format!("{prefix}{text}");
    }
    let escape = |&byte: &u8| match byte {
        b'"' | b'\\' | b'\n' | b'\t' => byte.escape_ascii().to_string(),
        b' '..=b'~' => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{prefix}{}\"", path.iter().map(escape).collect::<String>())
}
