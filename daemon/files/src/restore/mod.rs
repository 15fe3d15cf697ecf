//! Brings paths in a folder from an expected state to a wanted one, for undo and apply.
//!
//! `survey` compares each path with both states and decides what can be done, and `perform` does it. In between,
//! `merging` gives a file that someone else has changed too the merge of both edits as its wanted state. There is
//! no journal: a new survey understands every intermediate state, so planning again finishes an interrupted
//! restore. Names are resolved only by `place`, contents are compared only by `compare`, and bytes are written
//! only by `new_file`. Each step is announced to a recorder, which stores what it replaces.

mod attempts;
mod compare;
mod edits;
mod items;
mod merging;
mod perform;
mod rebase;
mod room;
mod survey;
#[cfg(test)]
mod tests;
mod times;
mod writers;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cavvy_beneath::paths::{ancestors, as_path, split};

use crate::attributes::Attributes;
use crate::class::is_of_folder;
use crate::file_state::folder;
use crate::place::{FolderAccess, PathResolver, RestoreRoot};
use crate::rules::{has_generated_name, has_marker, is_marker};
use crate::store::turns;
use crate::{ChangeKind, Content, Error, FileState, Shared, UndoRecorder, off_thread};
pub use edits::{CopyEdit, FileShape};
pub use merging::first_hunks;
pub use rebase::{ChangedFile, Rebased};

/// The plan of an undo or an apply. Nothing is touched until it is run.
pub struct Restore {
    resolver: PathResolver,
    goals: Goals,
    steps: Vec<Step>,
    /// The source of the new files is about to be dropped, so they have to be on disk at the end.
    pub(crate) syncs: bool,
    pub(crate) withheld: Vec<PathBuf>,
    /// The generated folders into which it moves other files, and which count as ignored from then on.
    pub(crate) guarded: BTreeSet<Vec<u8>>,
}

/// Whether files that have changed again are overwritten, and the rest is done if some cannot be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Force {
    No,
    Yes,
}

/// What a restore does to one file or link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    pub path: PathBuf,
    /// `Created`, `Modified` or `Deleted`.
    pub kind: ChangeKind,
    /// A short sentence on why the step needs force.
    pub conflict: Option<String>,
    /// What it needs is lost, or what it would replace cannot be kept. Force leaves the path alone.
    pub unrestorable: bool,
    /// Someone else has changed the file too, and both edits are merged.
    pub is_merged: bool,
    /// For a conflict in a text that is no secret, the lines that both sides changed.
    pub hunks: String,
}

impl Step {
    /// Whether it is a conflict because an earlier attempt has written the file, so that its base is out of date.
    pub fn is_repeated(&self) -> bool {
        self.conflict.as_deref() == Some(merging::REPEATED)
    }
}

/// The result of running a [`Restore`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Restored {
    pub stopped: bool,
    /// The unrestorable paths, and any that someone else changed while the restore ran, sorted.
    pub left: Vec<PathBuf>,
}

/// The state that one path is expected to have, and the one that it should get. Either may be a folder.
#[derive(Default)]
pub(crate) struct Goal {
    /// A plan takes this out, and uses it as the key.
    pub path: Vec<u8>,
    pub expected: Option<FileState>,
    pub wanted: Option<FileState>,
    /// A path without links that has the wanted bytes or target in place of the store.
    pub source: Option<PathBuf>,
    /// Likewise for the expected bytes, which a merge needs.
    pub base_source: Option<PathBuf>,
    /// The wanted bytes, if a merge has made them.
    pub bytes: Option<Vec<u8>>,
    /// Where a merge has failed.
    pub hunks: String,
    /// The change was made in a copy of the folder, which may lack some of its files on purpose.
    pub is_from_copy: bool,
    /// A conflict that the caller already knows.
    pub conflict: Option<&'static str>,
    /// Not even force gets past that conflict.
    pub is_blocked: bool,
    pub attributes: Option<Box<Attributes>>,
    /// The file gets the wanted entry's time, and not the current one.
    pub keeps_time: bool,
}

impl Goal {
    pub fn new(path: Vec<u8>, expected: Option<FileState>, wanted: Option<FileState>) -> Goal {
        Goal { path, expected, wanted, ..Goal::default() }
    }

    /// The goal of a file with this mode and these bytes.
    fn writing(path: Vec<u8>, expected: Option<FileState>, mode: u32, bytes: Vec<u8>) -> Goal {
        let (size, content) = (bytes.len() as u64, Content::Hashed(blake3::hash(&bytes).into()));
        let wanted = FileState { mode, size, content, ..FileState::default() };
        Goal { bytes: Some(bytes), ..Goal::new(path, expected, Some(wanted)) }
    }
}

/// By the bytes of their paths, which puts a folder before all that it holds.
type Goals = BTreeMap<Vec<u8>, Box<Goal>>;

/// Compares the folder with the goals of an apply. It only reads, and it blocks.
pub(crate) fn plan_apply(
    shared: Arc<Shared>,
    folder: &Path,
    mut goals: Vec<Goal>,
) -> Result<Restore, Error> {
    let resolver = PathResolver::open(shared, RestoreRoot::Path(folder.into()))?;
    goals.iter_mut().for_each(|goal| merging::refuse_markers(&resolver, goal));
    Restore::new(resolver, Some(folder), goals)
}

impl Restore {
    /// Compares the folder with the goals. Given the folder's real path, it also merges. It only reads, and it blocks.
    pub(crate) fn new(
        resolver: PathResolver,
        workdir: Option<&Path>,
        goals: impl IntoIterator<Item = Goal>,
    ) -> Result<Restore, Error> {
        let (mut goals, store) = (by_path(goals)?, Arc::clone(&resolver.shared.store));
        let _lease = store.transient_lease();
        let survey = |goals: &Goals| {
            survey::survey(&resolver, goals, FolderAccess::Look, &[]).map(|it| survey::steps(&it))
        };
        let mut steps = survey(&goals)?;
        if workdir.is_some_and(|it| merging::merge_conflicts(&resolver, it, &mut goals, &steps)) {
            steps = survey(&goals)?;
        }
        for step in steps.iter_mut().filter(|step| step.conflict.is_some()) {
            let goal = goals.get_mut(step.path.as_os_str().as_bytes());
            step.hunks = goal.map(|goal| std::mem::take(&mut goal.hunks)).unwrap_or_default();
        }
        let (withheld, guarded) = Default::default();
        Ok(Restore { resolver, goals, steps, syncs: false, withheld, guarded })
    }

    /// Every path that it has a goal for, even if that is reached already.
    pub fn paths(&self) -> Vec<Vec<u8>> {
        self.goals.keys().cloned().collect()
    }

    /// The files and links that are not yet as wanted, sorted by path. A folder is listed only to name a conflict,
    /// or that it cannot be made.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The generated folders, and the `.git`, whose changes it leaves out.
    pub fn withheld(&self) -> &[PathBuf] {
        &self.withheld
    }

    /// Names the generated folders, and the `.git`, that hold the files of these sorted edits.
    pub(crate) fn leave_out(&mut self, edits: &[turns::TurnEdit]) {
        let names = edits.iter().map(|edit| split(&edit.path));
        let marked: BTreeSet<_> = names.filter(|it| is_marker(it.1)).map(|it| it.0).collect();
        let is_generated = |folder: &&[u8]| {
            let is_marked = || self.resolver.folder(folder).is_ok_and(|it| has_marker(it.as_fd()));
            has_generated_name(folder) || marked.contains(folder) || is_marked()
        };
        for edit in edits.iter().filter(|edit| !is_of_folder([edit.before, edit.after])) {
            if self.withheld.last().is_none_or(|last| !as_path(&edit.path).starts_with(last)) {
                let folder = ancestors(&edit.path).find(is_generated);
                self.withheld.push(as_path(folder.unwrap_or(split(&edit.path).0)).into());
            }
        }
    }

    /// Gives the error with which a run would be refused at its start.
    pub fn check(&self, force: Force) -> Result<(), Error> {
        refuse_conflicts(&self.steps, force)
    }

    /// Takes the steps, but for the unrestorable. `stop` is polled between files.
    ///
    /// Without force, a conflict or an unrestorable step gives [`Error::Conflict`] and nothing is touched, even if it arose after the plan.
    pub async fn run(
        self,
        force: Force,
        recorder: UndoRecorder,
        stop: impl Fn() -> bool + Send + 'static,
    ) -> Result<Restored, Error> {
        refuse_conflicts(&self.steps, force)?;
        off_thread(move || {
            // The plan may be old. This survey also verifies all contents, which the lease then keeps in the store.
            let _lease = self.resolver.shared.store.transient_lease();
            let items =
                survey::survey(&self.resolver, &self.goals, FolderAccess::Search, &self.steps)?;
            refuse_conflicts(&survey::steps(&items), force)?;
            drop(self.steps);
            let (store, guarded) =
                (&self.resolver.shared.store, self.guarded.iter().map(Vec::as_slice));
            store
                .guard(self.resolver.path(), guarded.collect())
                .map_err(Error::io("write to", store.dir()))?;
            let restored = perform::perform(&self.resolver, &items, force, &recorder, &stop)?;
            if self.syncs {
                let synced = self.resolver.folder(b"").and_then(rustix::fs::syncfs);
                synced.map_err(Error::io("write out", self.resolver.path()))?;
            }
            Ok(restored)
        })
        .await
    }
}

fn refuse_conflicts(steps: &[Step], force: Force) -> Result<(), Error> {
    let conflicts = steps
        .iter()
        .filter(|step| force == Force::No && (step.conflict.is_some() || step.unrestorable));
    let paths: Vec<_> = conflicts.map(|step| step.path.clone()).collect();
    if paths.is_empty() { Ok(()) } else { Err(Error::Conflict { paths }) }
}

/// Two goals for one path, as when a file gives way to a folder, become one.
fn by_path(list: impl IntoIterator<Item = Goal>) -> Result<Goals, Error> {
    let mut goals = Goals::new();
    for mut goal in list {
        let path = std::mem::take(&mut goal.path);
        let is_root =
            path == b"." && [goal.expected, goal.wanted].map(folder).iter().all(Option::is_some);
        if !is_root
            && path.split(|&byte| byte == b'/').any(|name| matches!(name, b"" | b"." | b".."))
        {
            return Err(Error::invalid("restore", as_path(&path), "it is not inside the folder"));
        }
        if let Some(other) = goals.remove(&path) {
            goal.expected = goal.expected.or(other.expected);
            goal.wanted = goal.wanted.or(other.wanted);
            goal.source = goal.source.or(other.source);
            goal.conflict = goal.conflict.or(other.conflict);
            goal.is_blocked |= other.is_blocked;
        }
        goals.insert(path, goal.into());
    }
    Ok(goals.into_iter().collect())
}
