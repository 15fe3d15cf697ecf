//! Collection: logs go by age and room, then the contents that no log names. Trackers keep running meanwhile.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::log::Record;
use super::pack::{self, Key};
use super::{Slot, Store, numbered};
use crate::{Content, Entry, Error, lock};

/// The least time between two collections that the store starts by itself.
const URGENT_INTERVAL: Duration = Duration::from_secs(30);

impl Store {
    pub fn collect(&self) -> Result<(), Error> {
        let _alone = lock(&self.collecting);
        let (lease, was_resting) = (self.lease(), lock(&self.table).slots.is_none());
        let horizon = lock(&self.table).leases.iter().copied().min().unwrap_or(lease.began);
        let result = self
            .mark()
            .and_then(|named| self.sweep(|key, slot| slot.used >= horizon || named.contains(key)));
        drop(lease);
        if was_resting {
            self.rest();
        }
        result.and(self.measure()).map_err(Error::io("clean up the file store in", &self.dir))
    }

    /// Starts a collection in the background if the store is nearly full.
    pub fn collect_if_urgent(self: &Arc<Store>) {
        if self.used_bytes.load(Ordering::Relaxed) < self.cap / 10 * 9 {
            return;
        }
        let mut last = lock(&self.last_urgent_collection);
        if last.is_some_and(|last| last.elapsed() < URGENT_INTERVAL) {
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

    /// The size that a collection aims for, which leaves room for new contents.
    fn target(&self) -> u64 {
        self.cap / 4 * 3
    }

    /// Keeps the logs in use and then the newest that fit, and returns the contents that they name.
    fn mark(&self) -> io::Result<HashSet<Key>> {
        let mut logs = Vec::new();
        for number in numbered(&self.logs(), "log")? {
            let metadata = self.log_path(number).metadata()?;
            let pinned = lock(&self.pins).get(&number).is_some_and(|pin| pin.strong_count() > 0);
            logs.push((pinned, metadata.modified()?, number, metadata.len()));
        }
        logs.sort_by_key(|&log| Reverse(log));
        let (mut named, mut total) = (HashSet::new(), 0);
        for (_, modified, number, size) in logs {
            let expired = modified.elapsed().is_ok_and(|age| age >= self.keep);
            if expired && self.remove_log(number)? {
                continue;
            }
            let mut keys = HashSet::new();
            self.read_log(number, u64::MAX, |record| {
                if let Record::Set(_, Some(Entry { content: Content::Hashed(hash), .. })) = record {
                    keys.extend(Some(pack::key(&hash)).filter(|key| !named.contains(key)));
                }
            })?;
            let stored: u64 = self.with_slots(|slots, _| {
                keys.iter().filter_map(|key| slots.get(key)).map(|slot| slot.place.cost()).sum()
            });
            if total + size + stored <= self.target() || !self.remove_log(number)? {
                total += size + stored;
                named.extend(keys);
            }
        }
        Ok(named)
    }

    /// Removes a log unless it is in use. The lock keeps a recovery from starting on it meanwhile.
    fn remove_log(&self, number: u64) -> io::Result<bool> {
        let pins = lock(&self.pins);
        if pins.get(&number).is_some_and(|pin| pin.strong_count() > 0) {
            return Ok(false);
        }
        fs::remove_file(self.log_path(number)).map(|()| true)
    }

    fn sweep(&self, is_live: impl Fn(&Key, &Slot) -> bool) -> io::Result<()> {
        self.measure()?;
        let is_tight = self.used_bytes.load(Ordering::Relaxed) > self.target();
        for number in pack::numbers(&self.packs())? {
            let size = pack::size(&self.packs(), number);
            let live: u64 = self.with_slots(|slots, _| {
                let here = slots
                    .iter()
                    .filter(|(key, slot)| slot.place.pack == number && is_live(key, slot));
                here.map(|(_, slot)| slot.place.cost()).sum()
            });
            if live < if is_tight { size } else { size - size / 4 } {
                self.rewrite(number, &is_live)?;
            }
        }
        Ok(())
    }

    /// Moves what is live in a pack to the open one, and removes it.
    fn rewrite(&self, number: u32, is_live: impl Fn(&Key, &Slot) -> bool) -> io::Result<()> {
        lock(&self.writer).take_if(|writer| writer.number == number);
        // The pack stops counting now, or the copies would make the store seem full to the trackers.
        let size = pack::size(&self.packs(), number);
        self.used_bytes
            .update(Ordering::Relaxed, Ordering::Relaxed, |used| used.saturating_sub(size));
        let mut moving = Vec::new();
        self.with_slots(|slots, _| {
            slots.retain(|key, slot| slot.place.pack != number || is_live(key, slot));
            moving.extend(
                slots
                    .iter()
                    .filter(|(_, slot)| slot.place.pack == number)
                    .map(|(key, slot)| (slot.place, *key)),
            );
        });
        moving.sort_unstable();
        let mut written = BTreeSet::new();
        for (place, key) in moving {
            match place.read(&self.packs()) {
                Ok(bytes) => self.append(key, &bytes)?,
                Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {
                    _ = self.with_slots(|slots, _| slots.remove(&key))
                }
                Err(cause) => return Err(cause),
            }
            written.extend(self.place(&key).map(|place| place.pack));
        }
        written.into_iter().try_for_each(|written| pack::sync(&self.packs(), written))?;
        pack::remove(&self.packs(), number)
    }
}
