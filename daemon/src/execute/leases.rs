//! Tracks which turns use which folders, across sessions.
//!
//! Changing the folder under a mounted overlay is undefined, so staged turns and the daemon's own
//! writes exclude each other, in order of arrival. Other writers may work side by side, and each is
//! told of the overlap.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use tokio_util::sync::{CancellationToken, DropGuard};

use crate::lock::lock;

/// How a turn uses its folder.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WorkdirUse {
    /// It changes nothing, and has no overlay.
    Read,
    /// An agent writes to it.
    Write,
    /// It is the lower layer of an overlay.
    Stage,
    /// The daemon writes to it, for an undo or an apply.
    Restore,
}

/// The table of all current [`WorkdirLease`]s.
#[derive(Default)]
pub struct WorkdirLeases(Mutex<Vec<Holder>>);

struct Holder {
    folder: PathBuf,
    workdir_use: WorkdirUse,
    overlapped: CancellationToken,
    released: CancellationToken,
}

/// One turn's use of a folder, which ends when this is dropped.
pub struct WorkdirLease {
    /// Cancelled once another turn could write to the same files.
    pub overlapped: CancellationToken,
    /// One token for each earlier lease that this one waits for, cancelled when that is released.
    waits_for: Vec<CancellationToken>,
    _release: DropGuard,
}

impl WorkdirLeases {
    pub fn acquire(&self, folder: &Path, workdir_use: WorkdirUse) -> WorkdirLease {
        use WorkdirUse::{Read, Restore, Stage, Write};
        let (overlapped, released) = (CancellationToken::new(), CancellationToken::new());
        let mut waits_for = Vec::new();
        let mut holders = lock(&self.0);
        holders.retain(|holder| !holder.released.is_cancelled());
        let is_related =
            |it: &&Holder| it.folder.starts_with(folder) || folder.starts_with(&it.folder);
        for other in holders.iter().filter(is_related) {
            match (other.workdir_use, workdir_use) {
                (Restore, Restore | Stage) | (Stage, Restore) => {
                    waits_for.push(other.released.clone())
                }
                (Write, Write | Restore) | (Restore, Write) => {
                    other.overlapped.cancel();
                    overlapped.cancel();
                }
                (Read, _) | (_, Read) | (Stage, Stage | Write) | (Write, Stage) => {}
            }
        }
        holders.push(Holder {
            folder: folder.into(),
            workdir_use,
            overlapped: overlapped.clone(),
            released: released.clone(),
        });
        WorkdirLease { overlapped, waits_for, _release: released.drop_guard() }
    }
}

impl WorkdirLease {
    pub fn may_begin(&self) -> bool {
        self.waits_for.iter().all(CancellationToken::is_cancelled)
    }

    pub async fn wait(&self) {
        for earlier in &self.waits_for {
            earlier.cancelled().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_apply_waits_for_earlier_stages_and_later_stages_wait_for_it() {
        let leases = WorkdirLeases::default();
        let acquire = |folder, workdir_use| leases.acquire(Path::new(folder), workdir_use);
        let (first, second) =
            (acquire("/a", WorkdirUse::Stage), acquire("/a/b", WorkdirUse::Stage));
        let (apply, later, elsewhere) = (
            acquire("/a", WorkdirUse::Restore),
            acquire("/a", WorkdirUse::Stage),
            acquire("/ab", WorkdirUse::Restore),
        );
        assert_eq!(
            [&first, &second, &apply, &later, &elsewhere].map(WorkdirLease::may_begin),
            [true, true, false, false, true]
        );
        drop((first, second));
        assert_eq!([&apply, &later].map(WorkdirLease::may_begin), [true, false]);
        drop(apply);
        assert!(later.may_begin());
    }

    #[test]
    fn only_writers_of_the_same_files_overlap() {
        let leases = WorkdirLeases::default();
        let held = [
            ("/a", WorkdirUse::Write),
            ("/a", WorkdirUse::Read),
            ("/a", WorkdirUse::Stage),
            ("/b", WorkdirUse::Write),
            ("/a/b", WorkdirUse::Write),
        ]
        .map(|(folder, workdir_use)| leases.acquire(Path::new(folder), workdir_use));
        assert_eq!(
            held.each_ref().map(|lease| lease.overlapped.is_cancelled()),
            [true, false, false, false, true]
        );
    }
}
