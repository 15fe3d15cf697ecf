//! Patches in the form that `git apply` takes.

use std::time::{Duration, Instant};

use rustix::fs::FileType;
use similar::{Algorithm, DiffOp, DiffTag};

use crate::ledger::Side;
use crate::store::Store;
use crate::{Content, Entry, Omitted};

/// The largest file that is compared line by line.
pub const MAX_SIDE_BYTES: u64 = 4 << 20;
const MAX_DIFF_BYTES: usize = 256 << 10;
/// Past this time the search settles for a longer diff, which is still right.
const SEARCH_TIME: Duration = Duration::from_millis(250);
const CONTEXT_LINES: usize = 3;

pub fn patch(
    store: &Store,
    before: Option<&Side>,
    after: Option<&Side>,
) -> Result<String, Omitted> {
    let text = match (before, after) {
        (Some(a), Some(b)) if a.entry.file_type() != b.entry.file_type() => {
            patch(store, before, None)? + &patch(store, None, after)?
        }
        (Some(a), Some(b)) if a.entry.same_content(&b.entry) => {
            let is_visible = a.path != b.path || git_mode(&a.entry) != git_mode(&b.entry);
            if is_visible { header(before, after) } else { String::new() }
        }
        _ => {
            // A creation or deletion holds the whole file.
            let limit = if before.is_some() && after.is_some() {
                MAX_SIDE_BYTES
            } else {
                MAX_DIFF_BYTES as u64
            };
            let (old, new) = (read(store, before, limit)?, read(store, after, limit)?);
            let mut text = header(before, after);
            if old != new {
                text += &format!("--- {}\n+++ {}\n", label("a/", before), label("b/", after));
                hunks(&mut text, &old, &new);
            }
            text
        }
    };
    if text.len() > MAX_DIFF_BYTES { Err(Omitted::TooLarge) } else { Ok(text) }
}

fn read(store: &Store, side: Option<&Side>, limit: u64) -> Result<String, Omitted> {
    let Some(Side { entry, .. }) = side else { return Ok(String::new()) };
    let bytes = match entry.content {
        _ if entry.size > MAX_SIDE_BYTES => return Err(Omitted::TooLarge),
        Content::Large(_) => return Err(Omitted::TooLarge),
        Content::Unknown | Content::Git(_) => return Err(Omitted::Unreadable),
        Content::Hidden => return Err(Omitted::Hidden),
        Content::Hashed(_) => store.contents(entry).ok_or(Omitted::Limit)?,
    };
    let text =
        String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or(Omitted::Binary)?;
    if entry.size > limit { Err(Omitted::TooLarge) } else { Ok(text) }
}

fn header(before: Option<&Side>, after: Option<&Side>) -> String {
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

fn hunks(text: &mut String, old: &str, new: &str) {
    // Only a newline ends a line for git, so a return stays part of its line.
    let [old, new] = [old, new].map(|side| side.split_inclusive('\n').collect::<Vec<_>>());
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
        *text += &format!(
            "@@ -{} +{} @@\n",
            span(start, old_count),
            span(start + added - removed, new_count)
        );
        (removed, added) = (removed + old_count, added + new_count);
        for step in &hunk {
            if step.tag() == DiffTag::Equal {
                lines(text, ' ', &old[step.old_range()]);
            } else {
                lines(text, '-', &old[step.old_range()]);
                lines(text, '+', &new[step.new_range()]);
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

fn lines(text: &mut String, sign: char, lines: &[&str]) {
    for line in lines {
        text.push(sign);
        text.push_str(line);
        if !line.ends_with('\n') {
            text.push_str("\n\\ No newline at end of file\n");
        }
    }
}

fn git_mode(entry: &Entry) -> &'static str {
    match entry.file_type() {
        FileType::Symlink => "120000",
        _ if entry.mode & 0o100 != 0 => "100755",
        _ => "100644",
    }
}

fn label(prefix: &str, side: Option<&Side>) -> String {
    match side {
        // The tab tells where a name with spaces ends.
        Some(side) if side.path.contains(&b' ') => quote(prefix, &side.path) + "\t",
        Some(side) => quote(prefix, &side.path),
        None => "/dev/null".into(),
    }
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
