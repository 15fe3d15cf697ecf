//! How much the store may take, and how it makes room.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::Store;
use crate::{Limits, lock};

/// Unless a cap is set, it is a quarter of the disk, and at least this.
const LEAST_DEFAULT_CAP: u64 = 8 << 30;
/// The store never takes the last of a disk, which the daemon needs in order to end turns.
const LEAST_FREE: u64 = 8 << 20;
/// So much may be stored before the disk is asked again.
const DISK_STEP: u64 = 256 << 10;
/// After a collection that did not help, or one that nothing waited for, the next comes no sooner.
const COLLECTION_PAUSE: Duration = Duration::from_secs(5);

/// The store's size limit, and the state of its attempts to stay under it.
pub struct Quota {
    pub cap: u64,
    allowance: AtomicU64,
    /// When a collection last failed to make room, and for how many bytes.
    last_failure: Mutex<Option<(Instant, u64)>>,
    last_tidying: Mutex<Option<Instant>>,
    /// Frees what else the daemon has on the disk and can do without.
    pub on_shortage: Mutex<Option<Arc<dyn Fn() + Send + Sync>>>,
}

/// The room that a collection is to make.
#[derive(Clone, Copy, Default)]
pub struct Wanted {
    pub bytes: u64,
    /// How much more of the disk has to be free for them.
    pub from_disk: u64,
}

/// What contents are stored for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StorePurpose {
    /// They take only what is free, and leave a quarter of the cap.
    Diff,
    /// Older contents give way to them.
    Undo,
}

impl Quota {
    pub fn new(dir: &Path, limits: &Limits) -> Quota {
        let default = || disk(dir).map_or(0, |(size, _)| size / 4).max(LEAST_DEFAULT_CAP);
        Quota {
            cap: limits.store_bytes.unwrap_or_else(default),
            allowance: AtomicU64::new(0),
            last_failure: Mutex::default(),
            last_tidying: Mutex::default(),
            on_shortage: Mutex::default(),
        }
    }

    pub fn cap_for(&self, purpose: StorePurpose) -> u64 {
        if purpose == StorePurpose::Diff { self.cap / 4 * 3 } else { self.cap }
    }
}

impl Store {
    /// Says whether so many bytes may be stored now. For an undo's sake it first frees what it can.
    pub(super) fn find_room(&self, bytes: u64, purpose: StorePurpose) -> bool {
        let fits = || {
            let excess = (self.used() + bytes).saturating_sub(self.room.cap_for(purpose));
            (excess == 0 || (purpose == StorePurpose::Undo && excess <= self.provisional_bytes()))
                && self.leaves_disk_room(bytes)
        };
        if fits() || purpose == StorePurpose::Diff {
            return fits();
        }
        let is_hopeless =
            |(when, failed): (Instant, u64)| when.elapsed() < COLLECTION_PAUSE && bytes >= failed;
        if lock(&self.room.last_failure).is_some_and(is_hopeless) {
            return false;
        }
        let free = lock(&self.room.on_shortage).clone();
        if let Some(free) = free.filter(|_| self.disk_shortfall(bytes) > 0) {
            free();
        }
        if !fits() {
            let wanted = Wanted { bytes, from_disk: self.disk_shortfall(bytes) };
            self.collect_for(wanted).unwrap_or_else(|error| tracing::warn!(%error));
        }
        let found = fits();
        *lock(&self.room.last_failure) = (!found).then(|| (Instant::now(), bytes));
        found
    }

    /// The same for the copy of a file that may stay as it is. Such copies have a cap's worth of room to themselves.
    pub(super) fn find_provisional_room(&self, bytes: u64, purpose: StorePurpose) -> bool {
        match purpose {
            StorePurpose::Diff => self.find_room(bytes, purpose),
            StorePurpose::Undo => {
                self.provisional_bytes() + bytes <= self.room.cap
                    && (self.leaves_disk_room(bytes) || self.find_room(bytes, purpose))
            }
        }
    }

    /// Whether so many bytes could be copied in, if all that finished turns have kept gave way. `spared` is the part
    /// of that which must stay.
    pub fn could_take(&self, bytes: u64, spared: u64) -> bool {
        let shortfall = self.disk_shortfall(bytes);
        bytes == 0
            || (bytes + spared <= self.room.cap
                && (shortfall == 0 || shortfall + spared <= self.used()))
    }

    /// Starts a collection in the background if there is no more room for diffs.
    pub fn collect_if_urgent(self: &Arc<Store>) {
        let mut last = lock(&self.room.last_tidying);
        if self.used() < self.room.cap_for(StorePurpose::Diff) / 10 * 9
            || last.is_some_and(|last| last.elapsed() < 6 * COLLECTION_PAUSE)
        {
            return;
        }
        *last = Some(Instant::now());
        let store = Arc::clone(self);
        let collect = move || store.collect().unwrap_or_else(|error| tracing::warn!(%error));
        if let Err(error) = std::thread::Builder::new().name("files-collect".into()).spawn(collect)
        {
            tracing::warn!(%error, "cannot start to clean up the file store");
        }
    }

    pub fn is_overfull(&self) -> bool {
        self.used() > self.room.cap && self.used() > self.room.cap + self.provisional_bytes()
    }

    pub(super) fn used(&self) -> u64 {
        self.used_bytes.load(Ordering::Relaxed)
    }

    fn leaves_disk_room(&self, bytes: u64) -> bool {
        let take = |allowance: u64| allowance.checked_sub(bytes);
        if self.room.allowance.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).is_ok() {
            return true;
        }
        let roomy = self.disk_shortfall(bytes) == 0;
        self.room.allowance.store(if roomy { DISK_STEP } else { 0 }, Ordering::Relaxed);
        roomy
    }

    /// A tenth of the disk stays free. On a disk that is fuller than that, the store takes half of what is left.
    fn disk_shortfall(&self, bytes: u64) -> u64 {
        let Some((size, free)) = disk(&self.dir) else { return 0 };
        let reserve = (size / 10).min((free + self.used()) / 2).max(LEAST_FREE);
        let missing = (reserve + DISK_STEP + bytes).saturating_sub(free);
        // Half of what is freed may be added to the reserve, until that is a tenth.
        missing + missing.min((size / 10).saturating_sub(reserve))
    }
}

/// The size of a folder's disk, and what is free on it.
fn disk(dir: &Path) -> Option<(u64, u64)> {
    let disk = rustix::fs::statvfs(dir).ok().filter(|disk| disk.f_blocks > 0)?;
    Some((disk.f_blocks.saturating_mul(disk.f_frsize), disk.f_bavail.saturating_mul(disk.f_frsize)))
}
