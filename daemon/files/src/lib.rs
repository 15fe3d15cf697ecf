//! The file tracker and content store: what changed in a workdir, live and as an exact net list.
//!
//! During a turn, the `recorder` is told of each change before it is made, and copies what would be destroyed
//! into the `store`. Separately, one thread per workdir (`tracker`) keeps an in-memory index (`file_index`) current,
//! by scanning the names that inotify reports (`scan`). The index shows what others have changed, and is all
//! that a watch needs. A finished turn is stored as a `changeset`, which `restore` can take back.

mod attributes;
mod change;
mod changeset;
mod chosen_paths;
mod class;
mod contents;
mod credentials;
mod diff;
mod error;
mod feed;
mod file_index;
mod file_state;
mod git;
mod globs;
mod going_back;
mod hidden;
mod layout;
mod lazy_classifier;
mod limits;
mod listing;
mod merge;
mod net_edits;
mod new_file;
mod outcome;
mod patch;
pub mod patterns;
mod place;
mod reader;
mod recorder;
mod recording;
mod recover;
mod restore;
mod rules;
mod scan;
mod search;
mod session_diff;
mod sparse;
mod stage;
mod store;
mod throttle;
mod tracker;
mod usage;
mod waker;
mod watch;
mod watcher;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use change::{Change, ChangeKind, Diff, Notice, Omitted, Outcome, Update};
pub use changeset::RecoveryLogs;
pub use chosen_paths::ChosenPaths;
pub use class::FolderCount;
pub use credentials::{Cover, SecretFormat, is_in_private_folder, script_has_secret};
pub use diff::{MAX_SIDE_BYTES, hunks, with_layout};
pub use error::Error;
pub use file_state::{Content, FileState};
#[cfg(fuzzing)]
pub use git::Objects;
pub use git::{GitIndex, IndexEntry, Mark, Oid};
pub use globs::{BadGlobs, Globs, WatchFilter};
pub use hidden::Secrets;
pub use layout::RepositoryLayout;
pub use limits::Limits;
pub use listing::{FolderOwner, Listed, ListedKind, Listing, Selection};
pub use merge::{Adjacent, has_markers, is_text, merge};
pub use new_file::replace_with_copy;
pub use patch::{LeftOut, Patch, PatchOptions, PatchPiece};
pub use place::RestoreRoot;
pub use recorder::{
    PendingWrite, UndoOptions, UndoRecorder, WriteIntent, WriteVerdict, WriterProbe,
};
pub use recording::Recording;
pub use restore::{
    ChangedFile, CopyEdit, FileShape, Force, Rebased, Restore, Restored, Step, first_hunks,
};
pub use rules::{Scope, is_part_of_repository};
pub use search::{Credentials, FoundSecrets, SearchingSession, is_history};
pub use session_diff::Extent;
pub use stage::*;
pub use store::log::RecoveryPoint;
pub use usage::Usage;
pub use watch::{Cursor, Watch, WatchEvent};

use hidden::HiddenPaths;
use recorder::ChangeSource;
use search::Searches;
use store::Store;
use tracker::registry::TrackerRegistry;

/// The store, and one tracker for each workdir, scope and set of secrets in use. Clones share them.
#[derive(Clone)]
pub struct Files {
    shared: Arc<Shared>,
    owner: Arc<Owner>,
}

/// Ends the lingering trackers when the last [`Files`] is dropped.
struct Owner {
    registry: Arc<TrackerRegistry>,
    /// What is hidden now, which may be more than a handle was made with.
    hidden: Mutex<HiddenPaths>,
}

/// What trackers and recordings share.
#[derive(Clone)]
struct Shared {
    store: Arc<Store>,
    hidden: HiddenPaths,
    limits: Limits,
    registry: Arc<TrackerRegistry>,
    searches: Arc<Searches>,
    /// See [`Files::after_attempts`].
    attempts: Arc<[(String, u32)]>,
}

impl Files {
    /// Opens or creates the store in `dir`, which one daemon uses at a time.
    ///
    /// `hidden` are absolute canonical paths that are never entered, read or reported. `dir` is always one of them.
    pub fn open(dir: &Path, mut hidden: Vec<PathBuf>, limits: Limits) -> Result<Files, Error> {
        let store = Arc::new(Store::open(dir, &limits)?);
        hidden.push(store.dir().to_owned());
        let shared = Shared {
            store,
            hidden: HiddenPaths::new(hidden),
            limits,
            registry: Arc::default(),
            searches: Arc::default(),
            attempts: Arc::default(),
        };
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

    /// Starts to follow everyone's changes to the canonical path `folder`. The baseline is taken in the background.
    pub fn watch(&self, folder: &Path, scope: Scope, filter: WatchFilter) -> Recording {
        Recording::of_tracker(self.shared(), folder, scope, Some(filter))
    }

    /// As [`Files::watch`], with cursors and debouncing, and under the ignore rules of each moment.
    /// It returns once every change will be seen.
    pub async fn watch_from(
        &self,
        since: Option<Cursor>,
        folder: &Path,
        scope: Scope,
        filter: WatchFilter,
        debounce: std::time::Duration,
    ) -> Result<Watch, Error> {
        let subject =
            watch::Subject { shared: self.shared(), folder: folder.into(), scope, filter };
        Watch::start(subject, since, debounce).await
    }

    /// Starts to record what a sandbox changes in the canonical path `workdir`, and to keep what it destroys.
    pub fn begin(&self, workdir: &Path, options: UndoOptions) -> Recording {
        let index = Recording::of_tracker(self.shared(), workdir, options.scope, None);
        self.begin_alone(workdir, options).beside_index(index)
    }

    /// As [`Files::begin`], but without a scan, so it does not report the files that only others change.
    pub fn begin_alone(&self, workdir: &Path, options: UndoOptions) -> Recording {
        Recording::of_recorder(self.shared(), vec![workdir.into()], ChangeSource::Sandbox(options))
    }

    /// Starts to record a [`Restore`], and to keep all that it replaces.
    pub fn begin_restore(&self, workdir: &Path, scope: Scope) -> Recording {
        Recording::of_recorder(self.shared(), vec![workdir.into()], ChangeSource::Restore(scope))
    }

    /// The net changes between a recording's baseline and the tree as it is now.
    pub async fn recover(&self, recovery_point: &RecoveryPoint) -> Result<Outcome, Error> {
        let (shared, recovery_point) = (self.shared(), recovery_point.clone());
        off_thread(move || recover::recover(&shared, &recovery_point)).await
    }

    /// Frees the contents that nothing names, and the oldest that do not fit under the cap.
    pub async fn collect(&self) -> Result<(), Error> {
        let shared = self.shared();
        off_thread(move || {
            shared.searches.expire(shared.limits.linger);
            shared.store.collect()
        })
        .await
    }

    /// Whether a recording of very many files is running. It blocks.
    pub fn has_large_recording(&self) -> bool {
        self.shared.store.has_large_recording()
    }

    /// The bytes of one side of a [`Change`] (a link's are its target), if the store has them.
    pub async fn contents(&self, entry: &FileState) -> Result<Option<Vec<u8>>, Error> {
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
