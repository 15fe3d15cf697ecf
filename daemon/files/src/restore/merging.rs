//! Merges the wanted edit into a file that someone else has changed, so that a restore has no conflict there.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cavvy_beneath as beneath;
use cavvy_beneath::paths::as_path;
use rustix::fs::FileType;

use super::attempts::Attempts;
use super::{Goal, Goals, Step};
use crate::attributes::Attributes;
use crate::diff::MAX_SIDE_BYTES;
use crate::merge::{Adjacent, contrast, has_markers, is_text, merge, merge_modes};
use crate::place::{FolderAccess, NameInFolder, PathResolver};
use crate::{Content, FileState, credentials};

/// The merged files of one restore wait in memory. Past this, a file is a conflict.
pub const MAX_MERGED_BYTES: usize = 256 << 20;
const MAX_HUNKS_BYTES: usize = 16 << 10;
/// A refusal travels in a header, of which clients take only 8 KiB.
const MAX_REFUSAL_HUNKS_BYTES: usize = 1200;
const UNRESOLVED: &str = "It still has the conflict markers of a rebase.";
pub const REPEATED: &str = "An earlier attempt has written it, and it has changed since.";

/// A file as it is now.
pub struct Current {
    pub state: FileState,
    pub bytes: Vec<u8>,
    pub attributes: Attributes,
}

/// Turns the goals of these steps' conflicts into merges where that is possible, and gives the others their hunks.
/// Says whether any goal has changed. `workdir` is the real path of the folder.
pub fn merge_conflicts(
    resolver: &PathResolver,
    workdir: &Path,
    goals: &mut Goals,
    steps: &[Step],
) -> bool {
    let (mut room, mut any) = (MAX_MERGED_BYTES, false);
    let attempts = std::cell::LazyCell::new(|| Attempts::read(&resolver.shared));
    for step in steps.iter().filter(|step| step.conflict.is_some() && !step.unrestorable) {
        let path = step.path.as_os_str().as_bytes();
        if let Some(goal) = goals.get_mut(path).filter(|_| room > 0) {
            any |= merge_goal(resolver, workdir, path, goal, &attempts).is_some();
            room = room.saturating_sub(goal.bytes.as_ref().map_or(0, Vec::len) + goal.hunks.len());
        }
    }
    any
}

/// Gives nothing if the goal stays as it is.
fn merge_goal(
    resolver: &PathResolver,
    workdir: &Path,
    path: &[u8],
    goal: &mut Goal,
    attempts: &Attempts,
) -> Option<()> {
    let (current, wanted) = (Current::read(resolver, path)?, goal.wanted?);
    let theirs = contents(resolver, &wanted, goal.source.as_deref())?;
    // With a conflict that the caller knows, the expected contents may not be those that the edit started from.
    let expected = goal.expected.filter(|_| goal.conflict.is_none());
    let base = expected.and_then(|it| contents(resolver, &it, goal.base_source.as_deref()));
    let (ours, is_unchanged) = (&current.bytes, base.as_ref() == Some(&current.bytes));
    let texts = || base.iter().chain([ours, &theirs]);
    if !texts().all(|text| is_text(text)) && !is_unchanged {
        return None;
    }
    let mut merged = match &base {
        Some(base) => merge(base, ours, &theirs, Adjacent::Conflict),
        None => contrast(ours, &theirs),
    };
    let holds =
        |it: &FileState| it.content == current.state.content || it.same_version(&current.state);
    if let Some(base) = base.as_ref().filter(|_| !is_unchanged && merged.text != *ours)
        && let Some([before, after]) = expected.and_then(|it| attempts.write(path, &it))
        && !holds(&before)
    {
        let before = contents(resolver, &before, None).filter(|_| holds(&after));
        if before.as_ref() == Some(base) && goal.source.is_some() {
            // It is an earlier version of the source, with nothing of the user's.
            merged = merge(ours, ours, &theirs, Adjacent::Conflict);
        } else if before
            .is_some_and(|it| merge(base, &it, &theirs, Adjacent::Conflict).text == *ours)
        {
            merged = merge(ours, ours, ours, Adjacent::Conflict);
        } else {
            goal.conflict = Some(REPEATED);
            return Some(());
        }
    }
    let Some(expected) = expected.filter(|_| base.is_some() && merged.is_clean()) else {
        let whole = workdir.join(as_path(path));
        let is_secret = texts().any(|text| credentials::are_in(whole.as_os_str().as_bytes(), text));
        // A file that was not expected may be one that an upload left out as hidden.
        if !is_secret && (goal.expected.is_some() || !goal.is_from_copy) {
            goal.hunks = merged.hunks(MAX_HUNKS_BYTES);
        }
        return None;
    };
    // Then the conflict is another, such as a program that has the file open.
    if is_unchanged && current.state.mode == expected.mode {
        return None;
    }
    let mode = merge_modes(expected.mode, current.state.mode, wanted.mode);
    let attributes = goal.attributes.take().or(Some(current.attributes.into()));
    *goal =
        Goal { attributes, ..Goal::writing(Vec::new(), Some(current.state), mode, merged.text) };
    Some(())
}

/// Makes a conflict of an apply's goal that would bring conflict markers into the folder.
pub fn refuse_markers(resolver: &PathResolver, goal: &mut Goal) {
    let is_marked = |goal: &Goal| {
        let text = contents(resolver, &goal.wanted?, Some(goal.source.as_ref()?))?;
        let current = || Current::read(resolver, &goal.path);
        Some(has_markers(&text) && !current().is_some_and(|it| has_markers(&it.bytes)))
    };
    if is_marked(goal) == Some(true) {
        goal.conflict = Some(UNRESOLVED);
    }
}

/// The first of these steps' hunks, as the end of a refusal's message.
pub fn first_hunks(steps: &[Step]) -> String {
    let mut text = String::new();
    for step in steps.iter().filter(|step| !step.hunks.is_empty()) {
        text += &format!("\n\nIn {:?}:\n{}", step.path, step.hunks.trim_end());
        if text.len() > MAX_REFUSAL_HUNKS_BYTES {
            text.truncate(text.floor_char_boundary(MAX_REFUSAL_HUNKS_BYTES));
            return text + "\n… --dry-run shows more";
        }
    }
    text
}

impl Current {
    /// Gives nothing unless it is a plain file that can be merged, and is not hidden.
    pub fn read(resolver: &PathResolver, path: &[u8]) -> Option<Current> {
        let (place, _) = resolver.find(path, FolderAccess::Look).ok()??;
        let (file, status) = place.open().ok()?;
        let (state, attributes) = (FileState::new(&status), Attributes::of(&place, &status));
        let bytes = is_small_file(&state).then(|| beneath::read_all(file, MAX_SIDE_BYTES))?.ok()?;
        let (size, content) = (bytes.len() as u64, Content::Hashed(blake3::hash(&bytes).into()));
        Some(Current { state: FileState { size, content, ..state }, bytes, attributes })
    }
}

/// The bytes of a plain file that can be merged, from the store or else from `source`.
pub fn contents(
    resolver: &PathResolver,
    entry: &FileState,
    source: Option<&Path>,
) -> Option<Vec<u8>> {
    if !is_small_file(entry) || entry.is_secret() {
        return None;
    }
    let Some(source) = source else { return resolver.shared.store.contents(entry) };
    let (place, _, _override) = NameInFolder::source(source).ok()?;
    let bytes = beneath::read_all(place.open().ok()?.0, MAX_SIDE_BYTES).ok()?;
    let is_right = match entry.content {
        Content::Hashed(hash) => blake3::hash(&bytes) == hash,
        _ => bytes.len() as u64 == entry.size,
    };
    is_right.then_some(bytes)
}

fn is_small_file(entry: &FileState) -> bool {
    entry.file_type() == FileType::RegularFile && entry.size <= MAX_SIDE_BYTES
}
