//! The file tracker and content store: what changed in a workdir, live and as an exact net list.
//!
//! inotify is only a hint to look. The truth is a comparison of the folder with an index in memory (`tree`), which
//! one thread per workdir (`tracker`) keeps current by walking the hinted names (`scan`). Every difference goes to
//! a log on disk, for recovery, and to the `ledger` of each recording. Contents go to the `store`, unless `git`
//! already has them. A finished turn is kept as a `changeset`, which `restore` can take back.

mod audience;
mod beneath;
mod change;
mod changeset;
mod contents;
mod diff;
mod entry;
mod error;
mod feed;
mod git;
mod globs;
mod hidden;
mod layout;
mod ledger;
mod limits;
mod listing;
mod look;
mod merge;
mod net;
mod outcome;
mod patch;
mod recording;
mod recover;
mod registry;
mod restore;
mod rules;
mod scan;
mod secrets;
mod stage;
mod store;
mod tracker;
mod tree;
mod watcher;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use change::{Change, Diff, FolderChange, Kind, Notice, Omitted, Outcome, Update};
pub use diff::with_layout;
pub use entry::{Content, Entry};
pub use error::Error;
pub use git::GitIndex;
#[cfg(fuzzing)]
pub use git::Objects;
pub use globs::{BadGlobs, Globs};
pub use layout::Layout;
pub use limits::Limits;
pub use listing::{Found, Listed, Listing, Origin, Selection};
pub use net::Extent;
pub use patch::{LeftOut, Patch, PatchOptions, Piece};
pub use recording::Recording;
pub use restore::{Edit, Force, Restore, Restored, Root, Shape, Step};
pub use rules::{Scope, is_part_of_repository};
pub use secrets::{Findings, Secrets};
pub use stage::*;
pub use store::log::Bookmark;

use hidden::Hidden;
use registry::Registry;
use store::Store;

/// The store, and one tracker for each workdir, scope and set of secrets in use. Clones share them.
#[derive(Clone)]
pub struct Files {
    shared: Arc<Shared>,
    owner: Arc<Owner>,
}

/// Ends the lingering trackers when the last [`Files`] is dropped.
struct Owner {
    registry: Arc<Registry>,
    /// What is hidden now, which may be more than a handle was made with.
    hidden: Mutex<Hidden>,
}

/// What trackers and recordings share.
#[derive(Clone)]
struct Shared {
    store: Arc<Store>,
    hidden: Hidden,
    limits: Limits,
    registry: Arc<Registry>,
}

impl Files {
    /// Opens or creates the store in `dir`, which one daemon uses at a time.
    ///
    /// `hidden` are absolute canonical paths that are never entered, read or reported. `dir` is always one of them.
    pub fn open(dir: &Path, mut hidden: Vec<PathBuf>, limits: Limits) -> Result<Files, Error> {
        let store = Arc::new(Store::open(dir, &limits)?);
        hidden.push(store.dir().to_owned());
        let shared =
            Shared { store, hidden: Hidden::new(hidden), limits, registry: Arc::default() };
        let owner =
            Owner { registry: Arc::clone(&shared.registry), hidden: shared.hidden.clone().into() };
        Ok(Files { owner: Arc::new(owner), shared: Arc::new(shared) })
    }

    /// Hides further absolute canonical paths from all that begins afterwards, on any handle.
    pub fn hide(&self, paths: &[PathBuf]) {
        let mut hidden = lock(&self.owner.hidden).clone();
        hidden.add(paths);
        *lock(&self.owner.hidden) = hidden;
    }

    /// A handle whose recordings, stages and restores neither read nor write these secrets.
    pub fn hiding(&self, secrets: Secrets) -> Files {
        if secrets == self.shared.hidden.secrets {
            return self.clone();
        }
        let mut shared = Shared::clone(&self.shared);
        shared.hidden.secrets = secrets;
        Files { shared: Arc::new(shared), owner: Arc::clone(&self.owner) }
    }

    /// Starts to record the canonical path `workdir`. The baseline is taken in the background.
    pub fn begin(&self, workdir: &Path, scope: Scope) -> Recording {
        Recording::begin(self.shared(), workdir, scope)
    }

    /// The net changes between a recording's baseline and the tree as it is now.
    pub async fn recover(&self, bookmark: &Bookmark) -> Result<Outcome, Error> {
        let (shared, bookmark) = (self.shared(), bookmark.clone());
        off_thread(move || recover::recover(&shared, &bookmark)).await
    }

    /// Frees the indexes and contents that are too old, or that do not fit under the cap, unless they are in use.
    pub async fn collect(&self) -> Result<(), Error> {
        let shared = self.shared();
        off_thread(move || shared.store.collect()).await
    }

    /// The verified bytes of one side of a [`Change`] (a link's are its target), if the store has them.
    pub async fn contents(&self, entry: &Entry) -> Result<Option<Vec<u8>>, Error> {
        let (shared, entry) = (self.shared(), *entry);
        off_thread(move || Ok(shared.store.contents(&entry))).await
    }

    fn shared(&self) -> Arc<Shared> {
        let now = lock(&self.owner.hidden);
        if now.count() == self.shared.hidden.count() {
            return Arc::clone(&self.shared);
        }
        let mut shared = Shared { hidden: now.clone(), ..Shared::clone(&self.shared) };
        shared.hidden.secrets = self.shared.hidden.secrets.clone();
        Arc::new(shared)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.registry.close();
    }
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|_| Error::Stopped)?
}

/// A panic in one tracker must not take the others with it, so poison is ignored.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
