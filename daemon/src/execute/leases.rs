//! Who is working in which folder, across sessions.
//!
//! Changing the folder under a mounted overlay is undefined, so staged turns and the daemon's own
//! writes take turns, in the order in which they came. Other writers may work side by side, and
//! each is told of the other.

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

#[derive(Default)]
pub struct WorkdirLeases(Mutex<Vec<Holder>>);

struct Holder {
    folder: PathBuf,
    purpose: WorkdirUse,
    overlapped: CancellationToken,
    left: CancellationToken,
}

/// One turn's use of a folder, which ends when this is dropped.
pub struct WorkdirLease {
    /// Cancelled once another turn could write to the same files.
    pub overlapped: CancellationToken,
    /// The ends of the earlier visits that this one has to wait for.
    behind: Vec<CancellationToken>,
    _left: DropGuard,
}

impl WorkdirLeases {
    pub fn enter(&self, folder: &Path, purpose: WorkdirUse) -> WorkdirLease {
        use WorkdirUse::{Read, Restore, Stage, Write};
        let (overlapped, left) = (CancellationToken::new(), CancellationToken::new());
        let mut behind = Vec::new();
        let mut holders = lock(&self.0);
        holders.retain(|holder| !holder.left.is_cancelled());
        for other in holders
            .iter()
            .filter(|other| other.folder.starts_with(folder) || folder.starts_with(&other.folder))
        {
            match (other.purpose, purpose) {
                (Restore, Restore | Stage) | (Stage, Restore) => behind.push(other.left.clone()),
                (Write, Write | Restore) | (Restore, Write) => {
                    other.overlapped.cancel();
                    overlapped.cancel();
                }
                (Read, _) | (_, Read) | (Stage, Stage | Write) | (Write, Stage) => {}
            }
        }
        holders.push(Holder {
            folder: folder.into(),
            purpose,
            overlapped: overlapped.clone(),
            left: left.clone(),
        });
        WorkdirLease { overlapped, behind, _left: left.drop_guard() }
    }
}

impl WorkdirLease {
    pub fn may_begin(&self) -> bool {
        self.behind.iter().all(CancellationToken::is_cancelled)
    }

    pub async fn wait(&self) {
        for earlier in &self.behind {
            earlier.cancelled().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_apply_waits_for_earlier_stages_and_later_stages_wait_for_it() {
        let folders = WorkdirLeases::default();
        let enter = |folder, purpose| folders.enter(Path::new(folder), purpose);
        let (first, second) = (enter("/a", WorkdirUse::Stage), enter("/a/b", WorkdirUse::Stage));
        let (apply, later, elsewhere) = (
            enter("/a", WorkdirUse::Restore),
            enter("/a", WorkdirUse::Stage),
            enter("/ab", WorkdirUse::Restore),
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
        let folders = WorkdirLeases::default();
        let visits = [
            ("/a", WorkdirUse::Write),
            ("/a", WorkdirUse::Read),
            ("/a", WorkdirUse::Stage),
            ("/b", WorkdirUse::Write),
            ("/a/b", WorkdirUse::Write),
        ]
        .map(|(folder, purpose)| folders.enter(Path::new(folder), purpose));
        assert_eq!(
            visits.each_ref().map(|lease| lease.overlapped.is_cancelled()),
            [true, false, false, false, true]
        );
    }
}
