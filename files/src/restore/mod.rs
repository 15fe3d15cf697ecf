//! Brings paths in a folder from the state that is expected to the one that is wanted, for undo and apply.
//!
//! `survey` compares each path with both states and decides what can be done, and `perform` does it. Neither keeps
//! a journal: every state on the way is one that a new survey understands, so planning again finishes an
//! interrupted restore. `place` is the only way to a name, `compare` the only judge of contents, and `fresh` the only
//! writer of bytes.

mod compare;
mod edits;
mod fresh;
mod perform;
mod place;
mod survey;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, PathBuf};
use std::sync::Arc;

use crate::{Entry, Error, Kind, Shared, off_thread};
pub use edits::{Edit, Shape};
use place::{Access, Ground};

/// The folder that a restore works in.
#[derive(Debug)]
pub enum Root {
    /// A canonical path. A link in it is refused.
    Path(PathBuf),
    /// A folder's descriptor, which may be `O_PATH` and may belong to another mount namespace.
    Open(OwnedFd),
}

/// A plan. Nothing has been touched until it is run.
pub struct Restore {
    ground: Ground,
    wants: Wants,
    steps: Vec<Step>,
}

/// Whether files that have changed again are overwritten.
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
    pub kind: Kind,
    /// A short sentence on why the step needs force.
    pub conflict: Option<String>,
    /// The path is left alone, even with force.
    pub unrestorable: bool,
}

/// The end of a restore.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Restored {
    pub stopped: bool,
    /// The unrestorable paths, and any that someone else changed while the restore ran, sorted.
    pub left: Vec<PathBuf>,
}

/// What one path should become. Either entry may be a folder.
pub(crate) struct Want {
    pub path: PathBuf,
    pub expected: Option<Entry>,
    pub wanted: Option<Entry>,
    /// A path without links, below a private folder, that has the wanted bytes or target in place of the store.
    pub source: Option<PathBuf>,
    /// A conflict that the caller already knows.
    pub conflict: Option<String>,
}

/// By the bytes of their paths, which puts a folder before all that it holds.
type Wants = BTreeMap<Vec<u8>, Want>;

/// Compares the folder with the wants. It only reads, and it blocks.
pub(crate) fn plan(shared: Arc<Shared>, root: Root, wants: Vec<Want>) -> Result<Restore, Error> {
    let (ground, wants) = (Ground::open(shared, root)?, by_path(wants)?);
    let steps = {
        let _visit = ground.shared.store.visit();
        survey::steps(&survey::survey(&ground, &wants, Access::Look, &[])?)
    };
    Ok(Restore { ground, wants, steps })
}

impl Restore {
    /// The files and links that are not yet as wanted, sorted by path. A folder is listed only to name a conflict,
    /// or that it cannot be made.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// Takes the steps, but for the unrestorable. `stop` is polled between files.
    ///
    /// Without force, a conflict gives [`Error::Conflict`] and nothing is touched, even if it arose after the plan.
    pub async fn run(
        self,
        force: Force,
        stop: impl Fn() -> bool + Send + 'static,
    ) -> Result<Restored, Error> {
        refuse_conflicts(&self.steps, force)?;
        off_thread(move || {
            // The plan may be old. This survey also verifies all contents, which the visit then keeps in the store.
            let _visit = self.ground.shared.store.visit();
            let items = survey::survey(&self.ground, &self.wants, Access::Search, &self.steps)?;
            refuse_conflicts(&survey::steps(&items), force)?;
            perform::perform(&self.ground, &items, force, &stop)
        })
        .await
    }
}

fn refuse_conflicts(steps: &[Step], force: Force) -> Result<(), Error> {
    let conflicts = steps.iter().filter(|step| force == Force::No && step.conflict.is_some());
    let paths: Vec<_> = conflicts.map(|step| step.path.clone()).collect();
    if paths.is_empty() { Ok(()) } else { Err(Error::Conflict { paths }) }
}

/// Two wants for one path, as when a file gives way to a folder, become one.
fn by_path(list: Vec<Want>) -> Result<Wants, Error> {
    let mut wants = Wants::new();
    for mut want in list {
        let is_name = |part| matches!(part, Component::Normal(_));
        if want.path.file_name().is_none() || !want.path.components().all(is_name) {
            return Err(Error::invalid("restore", &want.path, "it is not inside the folder"));
        }
        let path = want.path.components().collect::<PathBuf>().into_os_string().into_vec();
        if let Some(other) = wants.remove(&path) {
            want.expected = want.expected.or(other.expected);
            want.wanted = want.wanted.or(other.wanted);
            want.source = want.source.or(other.source);
            want.conflict = want.conflict.or(other.conflict);
        }
        wants.insert(path, want);
    }
    Ok(wants)
}
