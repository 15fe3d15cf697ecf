//! Finds the files that taking turns back would get wrong: because of a rebase, or because a stage has lost them.

use std::collections::{BTreeMap, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use cavvy_beneath::paths::as_path;

use crate::changeset::{Gaps, compose};
use crate::file_state::{alike, file};
use crate::place::{FolderAccess, PathResolver};
use crate::{Error, Files, RestoreRoot, Step, off_thread};

impl Files {
    /// Records the paths whose base a rebase is about to replace with the user's version.
    pub async fn keep_rebased(
        &self,
        session: &str,
        turn: u32,
        paths: Vec<PathBuf>,
    ) -> Result<(), Error> {
        let (shared, session) = (self.shared(), session.to_owned());
        off_thread(move || shared.store.keep_rebased(&session, turn, &paths)).await
    }

    /// The path of a step that would drop the user's side of a rebase, which the next apply would then take out
    /// of the user's file. Only an edit that the rebase wrote, and that can be merged, survives an undo.
    pub async fn first_against_rebase(
        &self,
        session: &str,
        turn: u32,
        steps: &[Step],
    ) -> Result<Option<PathBuf>, Error> {
        let (shared, session) = (self.shared(), session.to_owned());
        let (rebased, edits) = off_thread(move || {
            Ok((shared.store.rebased(&session, turn), shared.store.kept_turn(&session, turn)))
        })
        .await?;
        let written: HashSet<_> = edits.into_iter().flatten().map(|edit| edit.path).collect();
        let drops = |step: &&Step| {
            let path = step.path.as_os_str().as_bytes();
            rebased.as_ref().is_none_or(|all| all.contains(path))
                && (step.conflict.is_some() || !written.contains(path))
        };
        Ok(steps.iter().find(drops).map(|step| step.path.clone()))
    }

    /// A file that would not be as the `earlier` turns left it, once the `later` ones are taken back in `root`.
    pub async fn first_lost(
        &self,
        session: &str,
        [earlier, later]: [Vec<u32>; 2],
        root: RestoreRoot,
    ) -> Result<Option<PathBuf>, Error> {
        let (shared, session) = (self.shared(), session.to_owned());
        off_thread(move || {
            let (store, _lease) = (&shared.store, shared.store.transient_lease());
            let kept = |turns: Vec<u32>| -> Result<Vec<_>, Error> {
                turns.into_iter().map(|turn| store.kept_turn(&session, turn)).collect()
            };
            let state = |side| file(side).map(|it| store.resolve(it));
            let left = kept(earlier)?.into_iter().flatten().filter(|edit| edit.undone);
            let left: BTreeMap<_, _> = left.map(|edit| (edit.path, edit.after)).collect();
            let undone = compose(store, kept(later)?, Gaps::Merge).into_iter();
            let undone: BTreeMap<_, _> = undone.map(|edit| (edit.path, edit.before)).collect();
            let resolver = PathResolver::open(shared.clone(), root)?;
            let is_lost = |path: &[u8], left| match undone.get(path) {
                Some(wanted) => !alike(state(*wanted), left),
                None => match (resolver.find(path, FolderAccess::Look), left) {
                    (Ok(Some((place, status))), Some(left)) => {
                        !resolver.matches(&place, &status, &left)
                    }
                    (Ok(Some((_, status))), None) => !crate::FileState::new(&status).is_folder(),
                    (Ok(None), left) => left.is_some(),
                    // It is hidden or closed, and no undo would touch it.
                    (Err(_), _) => false,
                },
            };
            let lost = left.iter().find(|(path, left)| is_lost(path, state(**left)));
            Ok(lost.map(|(path, _)| as_path(path).into()))
        })
        .await
    }
}
