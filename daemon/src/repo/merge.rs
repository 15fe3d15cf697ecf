//! Makes a session's changes in another commit's files, as a cherry-pick would. What a file had before
//! the session changed it, such as the user's own edits, stays out.

use std::collections::BTreeMap;

use cavvy_files::Adjacent;

use super::blobs::Blobs;
use super::changes::{Change, Version};
use super::tree::{Edits, Entry, Tree};
use crate::request::Refusal;

const OVERLAP: &str = "the change overlaps with an uncommitted edit, or with a later commit";
const UNTRACKED: &str = "the session did not create it, and the base commit lacks it";
const EXISTS: &str = "the base commit has another file there";
const DIFFERS: &str = "the session deleted another version than the base commit has";

/// What the changes come to.
#[derive(Default)]
pub struct Merged {
    /// A conflict has the session's version.
    pub edits: Edits,
    pub conflicts: BTreeMap<Vec<u8>, &'static str>,
    pub left_out: Vec<(Vec<u8>, String)>,
}

/// With `is_own`, the base has nothing but earlier states of the session's files, so nothing is merged.
pub async fn merge(
    changes: &[Change],
    blobs: &Blobs,
    base: &Tree,
    is_own: bool,
) -> Result<Merged, Refusal> {
    let mut merged = Merged::default();
    for Change { before, after, .. } in changes {
        let (before, after) = (before.as_ref(), after.as_ref());
        let Some(latest) = after.or(before) else { continue };
        let left_out = if base.is_in_submodule(&latest.path) {
            Some("in_submodule")
        } else {
            after.filter(|it| blobs.of(it).is_none()).map(|_| "ignored")
        };
        merged.left_out.extend(left_out.map(|why| (latest.path.clone(), why.into())));
        // A file that was moved to such a place is gone from the commit.
        let after = after.filter(|_| left_out.is_none());
        let before = before.filter(|it| left_out.is_none() || it.path != latest.path);
        let Some(Version { path, .. }) = after.or(before) else { continue };

        let now = |path: &[u8]| merged.edits.get(path).map_or(base.file(path), Option::as_ref);
        let from = before.map(|it| &it.path).filter(|from| *from != path && now(from).is_some());
        let [old, new] = [before, after].map(|it| blobs.of(it?));
        let found = if is_own { old } else { now(from.unwrap_or(path)) };
        let mut outcome = merge_file(blobs, old, found, new).await?;
        if let (Some(_), Some(taken), Ok(entry)) = (from, now(path), &outcome)
            && entry.as_ref() != Some(taken)
        {
            outcome = Err(EXISTS);
        } else if before.is_some() && old.is_none() && now(path).is_none() && new.is_some() {
            // git ignored the file until now.
            outcome = Err(UNTRACKED);
        }
        let earlier = from.and_then(|from| merged.conflicts.remove(from));
        merged
            .conflicts
            .extend(outcome.as_ref().err().copied().or(earlier).map(|why| (path.clone(), why)));
        // The base may have an earlier change with more on top, as when the user has committed both.
        if old.is_some() && [old, new].contains(&base.file(path)) && from.is_none() {
            merged.conflicts.remove(path);
            outcome = Ok(new.cloned());
        }
        merged.edits.extend(from.map(|from| (from.clone(), None)));
        merged.edits.insert(path.clone(), outcome.unwrap_or_else(|_| new.cloned()));
    }
    Ok(merged)
}

/// Makes the change from `old` to `new` in `found`, or says why that is impossible.
async fn merge_file(
    blobs: &Blobs,
    old: Option<&Entry>,
    found: Option<&Entry>,
    new: Option<&Entry>,
) -> Result<Result<Option<Entry>, &'static str>, Refusal> {
    let (old, found, new) = match (old, found, new) {
        _ if found == old || found == new => return Ok(Ok(new.cloned())),
        (Some(old), Some(found), Some(new)) => (old, found, new),
        (_, _, None) => return Ok(Err(DIFFERS)),
        (None, ..) => return Ok(Err(EXISTS)),
        (_, None, _) => return Ok(Err(UNTRACKED)),
    };
    let mode = if old.mode == new.mode { found.mode } else { new.mode };
    let id = if old == new {
        Some(found.id.clone())
    } else if ![old, found, new].into_iter().all(Entry::is_regular) {
        None
    } else if old.id == new.id {
        Some(found.id.clone())
    } else if found.id == old.id || found.id == new.id {
        Some(new.id.clone())
    } else {
        merge_text(blobs, [&old.id, &found.id, &new.id]).await?
    };
    Ok(id.map(|id| Some(Entry { mode, id })).ok_or(OVERLAP))
}

async fn merge_text(blobs: &Blobs, ids: [&str; 3]) -> Result<Option<String>, Refusal> {
    let sizes = ["cat-file", "--batch-check=%(objectsize)"];
    let sizes = blobs.git.text(&sizes, super::git::lines(&ids)).await?;
    if !sizes.lines().all(|size| size.parse().is_ok_and(|size: u64| size <= 4 << 20)) {
        return Ok(None);
    }
    let texts = blobs.git.objects(&ids).await?;
    let merge = move || {
        let is_text = texts.iter().all(|text| cavvy_files::is_text(text));
        let merged = is_text
            .then(|| cavvy_files::merge(&texts[0], &texts[1], &texts[2], Adjacent::Conflict));
        merged.filter(|merged| merged.is_clean()).map(|merged| merged.text)
    };
    match crate::blocking::blocking(merge).await {
        Some(text) => blobs.store(text).await.map(Some),
        None => Ok(None),
    }
}
