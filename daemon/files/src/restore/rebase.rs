//! Plans to merge the user's changes into a session's own files, with conflict markers where they overlap.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::FileType;

use super::merging::{Current, MAX_MERGED_BYTES, contents};
use super::{Goal, Restore, RestoreRoot};
use crate::merge::{Adjacent, contrast, has_markers, is_text, merge};
use crate::place::{FolderAccess, PathResolver};
use crate::recorder::rescue_name;
use crate::{Error, FileState, Files, off_thread};

/// A file that both the user and the session have changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChangedFile {
    pub path: PathBuf,
    /// The contents from which both started, if they are known.
    pub base: Option<Vec<u8>>,
    /// The user's version, unless the user has deleted it.
    pub current: Option<Vec<u8>>,
    /// The permission bits of the user's version.
    pub mode: u32,
}

/// What a rebase makes of one file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rebased {
    Merged,
    /// It has conflict markers.
    Marked,
    /// The user has deleted it, and the session's version stays.
    DeletedByUser,
    /// The session had deleted it, and gets the user's version.
    DeletedBySession,
    /// It is no text, so the user's version is put at this path.
    Beside(PathBuf),
    /// It is hidden, too large or no plain file, and stays a conflict.
    Left,
}

impl Files {
    /// Plans the writes to the session's files in `root`, and says what becomes of each of `files`. It only reads.
    pub async fn plan_rebase(
        &self,
        root: RestoreRoot,
        files: Arc<[ChangedFile]>,
    ) -> Result<(Restore, Vec<Rebased>), Error> {
        let shared = self.shared();
        off_thread(move || {
            let resolver = PathResolver::open(shared, root)?;
            let plan = |file| rebase(&resolver, file).unwrap_or((None, Rebased::Left));
            let (goals, results): (Vec<_>, _) = files.iter().map(plan).unzip();
            Ok((Restore::new(resolver, None, goals.into_iter().flatten())?, results))
        })
        .await
    }
}

fn rebase(resolver: &PathResolver, file: &ChangedFile) -> Option<(Option<Goal>, Rebased)> {
    let path = file.path.as_os_str().as_bytes();
    let Some(ours) = &file.current else { return Some((None, Rebased::DeletedByUser)) };
    let is_free = |path: &[u8]| matches!(resolver.find(path, FolderAccess::Look), Ok(None));
    let mode = FileType::RegularFile.as_raw_mode() | (file.mode & 0o777);
    let copy = |path| Some(Goal::writing(path, None, mode, ours.clone()));
    if is_free(path) {
        return Some((copy(path.into()), Rebased::DeletedBySession));
    }
    let Current { state, bytes: theirs, attributes } = Current::read(resolver, path)?;
    let merged = match &file.base {
        _ if *ours == theirs => return Some((None, Rebased::Merged)),
        Some(base) if base == ours => {
            return Some((
                None,
                if has_markers(&theirs) { Rebased::Marked } else { Rebased::Merged },
            ));
        }
        _ if !file.base.iter().chain([ours, &theirs]).all(|text| is_text(text)) => {
            let name = (0..100).map(|taken| rescue_name(path, taken)).find(|name| is_free(name))?;
            let beside = Rebased::Beside(cavvy_beneath::paths::as_path(&name).into());
            return Some((copy(name), beside));
        }
        Some(base) => merge(base, ours, &theirs, Adjacent::Conflict),
        None => contrast(ours, &theirs),
    };
    let result = if has_markers(&merged.text) { Rebased::Marked } else { Rebased::Merged };
    let goal = Goal::writing(path.into(), Some(state), state.mode, merged.text);
    Some((Some(Goal { attributes: Some(attributes.into()), ..goal }), result))
}

impl Restore {
    /// The files of an apply that the user has changed too, and the paths of those that cannot be read for a rebase.
    /// `base` gives the state from which both started, if that is certain.
    pub(crate) fn changed_files(
        &self,
        base: impl Fn(&[u8]) -> Option<FileState>,
    ) -> (Vec<ChangedFile>, Vec<PathBuf>) {
        let (mut files, mut left, mut room) = (Vec::new(), Vec::new(), MAX_MERGED_BYTES);
        for step in self
            .steps
            .iter()
            .filter(|step| step.is_merged || step.unrestorable || step.conflict.is_some())
        {
            let path = step.path.as_os_str().as_bytes();
            let current = Current::read(&self.resolver, path);
            let is_gone = matches!(self.resolver.find(path, FolderAccess::Look), Ok(None));
            if step.unrestorable || room == 0 || (current.is_none() && !is_gone) {
                left.push(step.path.clone());
                continue;
            }
            let base = base(path).filter(|_| !step.is_repeated());
            let base = base.and_then(|base| contents(&self.resolver, &base, None));
            let mode = current.as_ref().map_or(0, |it| it.state.mode);
            let current = current.map(|it| it.bytes);
            room = room.saturating_sub(base.iter().chain(&current).map(Vec::len).sum());
            files.push(ChangedFile { path: step.path.clone(), base, current, mode });
        }
        (files, left)
    }
}
