//! Staged runs: the agent writes to an overlay's upper layer, and the real workdir is its lower one.
//!
//! The `index` has a slot for each path that the upper layer decides, with the lower entry as it was at the first
//! touch. A `walk` keeps it current, during a `turn` and before each question, and the `journal` keeps it on disk.
//! Nothing here mounts the overlay, or scans the lower tree.

mod apply;
mod bases;
mod folder;
mod index;
mod layers;
mod log;
mod recover;
mod state;
mod turn;
mod walk;

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::hidden::HiddenPaths;
use crate::net_edits::Delta;
use crate::outcome::Renderer;
use crate::recorder::ChangeSource;
use crate::waker::Waker;
use crate::{
    Change, ChangedFile, ChosenPaths, Error, Extent, Files, Patch, PatchOptions, Recording,
    Restore, Shared, UndoOptions, off_thread, restore, scan,
};
use folder::Lock;
pub(crate) use recover::recover as recover_staged;
use state::StageState;

/// One session's changes to a workdir, held apart from it. All its state is on disk.
#[derive(Clone)]
pub struct Stage {
    shared: Arc<Shared>,
    dir: PathBuf,
    workdir: PathBuf,
}

/// The folders for an overlay's `upperdir` and `workdir`. It must be mounted with `userxattr`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layers {
    pub upper: PathBuf,
    pub work: PathBuf,
}

impl Files {
    /// The stage in the private folder `dir`, which need not exist yet, over the canonical path `workdir`.
    pub fn stage(&self, dir: &Path, workdir: &Path) -> Stage {
        Stage { shared: self.shared(), dir: dir.to_owned(), workdir: workdir.to_owned() }
    }
}

impl Stage {
    /// The folder of what the agent has written, which may not exist yet.
    pub fn upper(&self) -> PathBuf {
        folder::layers(&self.dir).upper
    }

    /// Opens a regular file as the overlay shows it, and follows no link. It may block.
    pub fn open(&self, path: &[u8]) -> rustix::io::Result<std::fs::File> {
        let upper = match cavvy_beneath::open_root(&self.upper()) {
            Err(rustix::io::Errno::NOENT) => None,
            upper => Some(upper?),
        };
        let lower = cavvy_beneath::open_root(&self.workdir)?;
        let (upper, lower) = (upper.as_ref().map(AsFd::as_fd), Some(lower.as_fd()));
        layers::LayerPair { upper, lower }.open(path)
    }

    /// Makes the folders for a mount, and gives the upper one the workdir's mode.
    pub async fn prepare(&self) -> Result<Layers, Error> {
        self.work(|Stage { shared, dir, workdir }| {
            shared.hidden.within(workdir)?;
            folder::create(dir, workdir)?;
            folder::copy_mode(dir, workdir)?;
            Ok(folder::layers(dir))
        })
        .await
    }

    /// Starts to record the overlay's view. A stage has one recording at a time, and a second waits for the first.
    ///
    /// It must have been prepared. Its recorder stores only the upper layer's files, since the real folder stays
    /// as it is.
    pub fn begin(&self, options: UndoOptions) -> Recording {
        let (stage, scope, shared) = (self.clone(), options.scope, Arc::clone(&self.shared));
        // The upper folder is the daemon's own, and holds none of its other files.
        let mut hidden = HiddenPaths::new(Vec::new());
        hidden.secrets = shared.hidden.secrets.clone();
        let upper = Recording::of_recorder(
            Arc::new(Shared { hidden, ..Shared::clone(&shared) }),
            vec![self.workdir.clone(), self.upper()],
            ChangeSource::Sandbox(options),
        );
        let run = move |waker: &Arc<Waker>, sender| turn::run(&stage, scope, waker, sender);
        Recording::of_thread(shared, self.folders(), run).beside_recorder(upper)
    }

    /// The net changes to files that an apply would bring, sorted by the bytes of their paths.
    pub async fn pending(&self, extent: Extent) -> Result<Vec<Change>, Error> {
        self.work(move |stage| {
            let deltas = stage.deltas(extent)?;
            let mut renderer = Renderer::new(&stage.shared, &stage.folders());
            Ok(deltas.iter().map(|delta| renderer.change(delta)).collect())
        })
        .await
    }

    /// The pending changes as a whole patch, if there are any.
    pub async fn patch(
        &self,
        extent: Extent,
        options: PatchOptions,
    ) -> Result<Option<Patch>, Error> {
        let asked = options.clone();
        let deltas = self.work(move |stage| extent.of_patch(&asked, |it| stage.deltas(it))).await?;
        if deltas.is_empty() {
            return Ok(None);
        }
        Patch::start(Arc::clone(&self.shared), deltas, self.folders(), options).map(Some)
    }

    /// The folders that hold the files of the overlay's view.
    pub fn folders(&self) -> Vec<PathBuf> {
        vec![folder::layers(&self.dir).upper, self.workdir.clone()]
    }

    fn deltas(&self, extent: Extent) -> Result<Vec<Delta>, Error> {
        let state = self.current(Lock::try_take(&self.dir)?)?;
        Ok(state.map(|mut state| state.deltas(extent)).unwrap_or_default())
    }

    /// Whether there is nothing to apply, not even an empty folder.
    pub async fn is_empty(&self, extent: Extent) -> Result<bool, Error> {
        self.work(move |stage| {
            let state = stage.current(Lock::try_take(&stage.dir)?)?;
            Ok(state.is_none_or(|state| {
                state.closed.is_empty() && state.index.pending(extent).next().is_none()
            }))
        })
        .await
    }

    /// Plans to bring the pending changes to the real workdir. The stage must stay as it is until that is done.
    ///
    /// Generated folders are left out, unless the extent is all.
    pub async fn plan_apply(&self, extent: Extent) -> Result<Restore, Error> {
        self.plan_apply_of(extent, ChosenPaths::default()).await
    }

    /// As [`Stage::plan_apply`], for the chosen paths alone. Each must have a change.
    pub async fn plan_apply_of(
        &self,
        extent: Extent,
        chosen: ChosenPaths,
    ) -> Result<Restore, Error> {
        self.work(move |stage| {
            stage.plan(stage.current(Lock::wait(&stage.dir)?)?.as_mut(), extent, &chosen)
        })
        .await
    }

    fn plan(
        &self,
        state: Option<&mut StageState>,
        extent: Extent,
        chosen: &ChosenPaths,
    ) -> Result<Restore, Error> {
        let (mut guarded, mut goals, mut withheld): (_, Vec<_>, _) = Default::default();
        if let Some(state) = state {
            guarded = apply::admit_moves(state);
            let deltas = if chosen.is_everything() { Vec::new() } else { state.deltas(extent) };
            let both = deltas.iter().filter_map(|it| it.before.as_ref().zip(it.after.as_ref()));
            let renames = both.map(|(from, to)| [&from.path[..], &to.path[..]]);
            goals = apply::goals(state, extent, &chosen.with_renames(renames))?;
            if extent != Extent::All && chosen.is_everything() {
                withheld = apply::withheld(state);
            }
        }
        chosen.check(goals.iter().map(|goal| &goal.path[..]))?;
        let mut restore = restore::plan_apply(Arc::clone(&self.shared), &self.workdir, goals)?;
        (restore.syncs, restore.withheld, restore.guarded) = (true, withheld, guarded);
        Ok(restore)
    }

    /// Takes the [paths](Restore::paths) of a finished apply out of the stage. The overlay must not be mounted.
    pub async fn forget(&self, paths: Vec<Vec<u8>>) -> Result<(), Error> {
        self.work(move |stage| {
            let state = stage.current(Lock::wait(&stage.dir)?)?;
            state.map_or(Ok(()), |mut state| bases::forget(&mut state, &paths))
        })
        .await
    }

    /// The staged files that have changed in the real folder too, and the paths of those that a rebase cannot take.
    pub async fn changed_files(&self) -> Result<(Vec<ChangedFile>, Vec<PathBuf>), Error> {
        self.work(|stage| {
            let Some(mut state) = stage.current(Lock::wait(&stage.dir)?)? else {
                return Ok(Default::default());
            };
            let apply = stage.plan(Some(&mut state), Extent::Ordinary, &ChosenPaths::default())?;
            Ok(apply.changed_files(|path| state.index.get(path).filter(|slot| !slot.doubted)?.base))
        })
        .await
    }

    /// Notes that the stage now has the user's changes to these files, so that they are no conflict any more.
    pub async fn rebased(&self, files: Vec<ChangedFile>) -> Result<(), Error> {
        self.work(move |stage| {
            let state = stage.current(Lock::wait(&stage.dir)?)?;
            state.map_or(Ok(()), |mut state| bases::advance(&mut state, &files))
        })
        .await
    }

    /// Removes the stage with all that it holds. The overlay must not be mounted.
    pub async fn clear(&self) -> Result<(), Error> {
        self.work(|stage| folder::remove(&stage.dir)).await
    }

    fn current(&self, lock: Option<Lock>) -> Result<Option<StageState<'_>>, Error> {
        let mut state = StageState::load(self, lock)?;
        state.as_mut().map(StageState::catch_up).transpose()?;
        Ok(state)
    }

    /// Runs a job under a lease, on a stack that is large enough for a walk.
    async fn work<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Stage) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let stage = self.clone();
        off_thread(move || {
            let _lease = stage.shared.store.transient_lease();
            std::thread::scope(|scope| {
                let thread = scan::thread().spawn_scoped(scope, || job(&stage));
                let thread = thread.map_err(Error::io("start to read the stage in", &stage.dir))?;
                thread.join().map_err(|_| Error::Stopped)?
            })
        })
        .await
    }
}
