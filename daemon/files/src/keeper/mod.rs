//! Keeps a file at the moment when it is about to change, and records who changed it.
//!
//! Whoever writes, be it a sandbox or a restore, first announces an [`Intent`]. The `record` notes each path's first
//! touch and stores what would be destroyed. One thread then `sweep`s the touched paths for live changes, and at
//! the end makes the `summary`. A change that was not announced is someone else's.

mod links;
mod record;
mod summary;
mod sweep;
mod touch;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use cavvy_beneath as beneath;
use serde::{Deserialize, Serialize};

pub(crate) use self::record::rescue_name;
use self::record::{Affected, Record};
pub(crate) use self::summary::recover;
pub(crate) use self::sweep::run;
use crate::areas::Areas;
use crate::place::Ground;
use crate::waker::Bell;
use crate::{Entry, Error, Globs, Root, Scope, Shared, lock};

/// A change that is about to be made. Paths are from the workdir.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Intent {
    /// The name is made, or the file that has it is opened for writing.
    Write(Vec<u8>),
    /// Its mode, owner, times or extended attributes are set.
    Attributes(Vec<u8>),
    Remove(Vec<u8>),
    /// A new file takes the name in one step.
    Replace(Vec<u8>),
    Rename {
        from: Vec<u8>,
        to: Vec<u8>,
        exchange: bool,
    },
    Link {
        from: Vec<u8>,
        to: Vec<u8>,
    },
}

/// In the order of their strictness.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Verdict {
    Proceed,
    /// The file has names outside the workdir, so it must first be replaced by a copy of its own.
    CopyFirst,
    /// The call is to fail with this `errno`.
    Refuse(i32),
}

/// Tells whether any process can still write to a file, if that can be known.
pub type WriterProbe = fn(std::os::fd::BorrowedFd<'_>) -> Option<bool>;

/// What is kept for a turn in which a sandbox writes.
#[derive(Clone)]
pub struct Keeping {
    pub scope: Scope,
    /// These files may be changed without being kept.
    pub exempt: Globs,
    /// The files that the sandbox can write already: [`Outcome::held`](crate::Outcome::held) of its last turn.
    pub held: Vec<PathBuf>,
    pub has_writers: WriterProbe,
}

/// Whose changes a keeper records.
#[derive(Clone)]
pub(crate) enum Writer {
    Sandbox(Keeping),
    /// An undo or an apply, for which everything is kept.
    Restore(Scope),
}

/// The handle through which changes are announced. It refuses them all once its recording has ended.
#[derive(Clone)]
pub struct Keeper(Arc<Inner>);

struct Inner {
    ground: Ground,
    writer: Writer,
    /// It is locked from an intent until its call has ended.
    record: Mutex<Record>,
    bell: Arc<Bell>,
}

/// The time between an intent and the end of its call.
pub struct Permit<'a> {
    keeper: &'a Inner,
    record: MutexGuard<'a, Record>,
    affected: Affected,
    pub verdict: Verdict,
}

impl Keeper {
    /// `layers` is a workdir, and then the upper folder of its stage if it has one. The last is the one that changes.
    pub(crate) fn open(
        shared: &Arc<Shared>,
        layers: &[PathBuf],
        writer: Writer,
        bell: Arc<Bell>,
    ) -> Result<Keeper, Error> {
        let (workdir, written) = (&layers[0], &layers[layers.len() - 1]);
        let ground = Ground::open(Arc::clone(shared), Root::Path(written.clone()))?;
        let (store, mut roots, mut guarded) = (&shared.store, Vec::new(), BTreeSet::new());
        for layer in layers {
            roots.push(beneath::reach_root(layer).map_err(Error::io("open", layer))?);
            guarded.extend(store.guarded(layer).map_err(Error::io("read", store.dir()))?);
        }
        let areas = Areas::new(workdir, roots, writer.scope(), guarded);
        let record = Mutex::new(Record::new(shared, written, &writer, areas)?);
        Ok(Keeper(Arc::new(Inner { ground, writer, record, bell })))
    }

    /// Keeps whatever the change would destroy. It blocks.
    pub fn prepare(&self, intent: &Intent) -> Permit<'_> {
        let (keeper, mut affected) = (&*self.0, Affected::default());
        let mut record = lock(&keeper.record);
        let verdict = record
            .prepare(keeper, intent, &mut affected)
            .unwrap_or_else(|errno| Verdict::Refuse(errno.raw_os_error()));
        Permit { keeper, record, affected, verdict }
    }

    /// Says what a file holds that the daemon has just written, and that is too large to be read for that.
    pub(crate) fn note_contents(&self, path: &[u8], like: &Entry) {
        if like.size > self.0.ground.shared.limits.file_bytes.into() {
            lock(&self.0.record).note_contents(&self.0, path, like);
        }
    }

    /// Says that a draft for this path is about to be made, so that a recovery can remove it.
    pub(crate) fn note_draft(&self, path: &[u8]) -> std::io::Result<()> {
        Ok(lock(&self.0.record).note_draft(path)?)
    }

    /// Makes a change of the daemon's own.
    pub(crate) fn change<T>(
        &self,
        intent: &Intent,
        call: impl FnOnce() -> std::io::Result<T>,
    ) -> std::io::Result<T> {
        let permit = self.prepare(intent);
        let result = match permit.verdict {
            Verdict::Refuse(errno) => Err(std::io::Error::from_raw_os_error(errno)),
            Verdict::Proceed | Verdict::CopyFirst => call(),
        };
        permit.finish(result.is_ok());
        result
    }
}

impl Permit<'_> {
    pub fn finish(mut self, succeeded: bool) {
        if self.record.conclude(self.keeper, self.affected, succeeded) {
            self.keeper.bell.ring();
        }
    }
}

impl Writer {
    fn scope(&self) -> Scope {
        match self {
            Writer::Sandbox(keeping) => keeping.scope,
            Writer::Restore(scope) => *scope,
        }
    }
}
