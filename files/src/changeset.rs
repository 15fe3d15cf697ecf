//! Finished turns, kept for a session's diff and for undo.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::restore::{self, Want};
use crate::store::turns::Edit;
use crate::tree::{as_path, split};
use crate::{Entry, Error, Files, Kind, Outcome, Restore, Root, off_thread};

impl Files {
    /// Stores a finished turn's net changes, and protects the contents that they name from collection as far as
    /// the store's cap allows. `session` is a short alphanumeric id.
    pub async fn keep(&self, session: &str, turn: u32, outcome: &Outcome) -> Result<(), Error> {
        let (shared, session, edits) = (self.shared(), session.to_owned(), edits(outcome));
        off_thread(move || shared.store.keep_turn(&session, turn, &edits)).await
    }

    /// Drops all of a session's kept turns.
    pub async fn forget(&self, session: &str) -> Result<(), Error> {
        let (shared, session) = (self.shared(), session.to_owned());
        off_thread(move || shared.store.forget_turns(&session)).await
    }

    /// Compares the folder as it is now with what taking that turn back needs. It only reads.
    pub async fn plan_undo(&self, session: &str, turn: u32, root: Root) -> Result<Restore, Error> {
        let (shared, session) = (self.shared(), session.to_owned());
        off_thread(move || {
            let reverse = |edit: Edit| Want {
                path: as_path(&edit.path).into(),
                expected: edit.after,
                wanted: edit.before,
                source: None,
                conflict: None,
            };
            let wants = shared.store.kept_turn(&session, turn)?.into_iter().map(reverse).collect();
            restore::plan(shared, root, wants)
        })
        .await
    }
}

/// One edit for each path. A rename becomes two, and is found again from their entries.
fn edits(outcome: &Outcome) -> Vec<Edit> {
    let mut sides = BTreeMap::<Vec<u8>, (Option<Entry>, Option<Entry>)>::new();
    let mut note = |path: &Path, before: Option<Entry>, after: Option<Entry>| {
        let known = sides.entry(path.as_os_str().as_bytes().to_vec()).or_default();
        *known = (known.0.or(before), known.1.or(after));
    };
    for change in &outcome.files {
        let from = if let Kind::Renamed { from } = &change.kind { from } else { &change.path };
        note(from, change.before, None);
        note(&change.path, None, change.after);
    }
    for folder in &outcome.folders {
        note(&folder.path, folder.before.map(Entry::folder), folder.after.map(Entry::folder));
    }
    // The index knows a `.git` that it does not enter, and an undo must not make an empty one in its place.
    let is_untracked_repository = |path: &[u8]| {
        let inside = [path, b"/"].concat();
        split(path).1 == b".git"
            && !sides.range(inside.clone()..).next().is_some_and(|next| next.0.starts_with(&inside))
    };
    let edit = |(path, &(before, after)): (&Vec<u8>, &(Option<Entry>, Option<Entry>))| {
        let tracked = |side: &Entry| !side.is_folder() || !is_untracked_repository(path);
        let (before, after) = (before.filter(tracked), after.filter(tracked));
        before.or(after).map(|_| Edit { path: path.clone(), before, after })
    };
    sides.iter().filter_map(edit).collect()
}
