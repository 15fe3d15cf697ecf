//! Collection: logs go by age and room and turns by room, then the contents that none names. Trackers keep running.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::log::Record;
use super::pack::{self, Key};
use super::{Slot, Store, numbered, turns};
use crate::{Content, Entry, Error, lock};

/// The least time between two collections that the store starts by itself.
const URGENT_INTERVAL: Duration = Duration::from_secs(30);
/// The records of turns may always take this fraction of the store's cap.
const RECORD_SHARE: u64 = 16;

/// Something that names contents.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Holder {
    Log(u64),
    Turn(PathBuf),
}

/// What a collection has decided to keep so far.
#[derive(Default)]
struct Marks {
    named: HashSet<Key>,
    total: u64,
    /// The part of the total that the records of turns take.
    records: u64,
}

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

    /// Keeps the logs in use and then the newest logs and turns that fit, and returns the contents that they name.
    fn mark(&self) -> io::Result<HashSet<Key>> {
        let mut holders = Vec::new();
        for number in numbered(&self.logs(), "log")? {
            let metadata = self.log_path(number).metadata()?;
            let pinned = lock(&self.pins).get(&number).is_some_and(|pin| pin.strong_count() > 0);
            holders.push((pinned, metadata.modified()?, Holder::Log(number), metadata.len()));
        }
        for (path, metadata) in self.turn_files()? {
            holders.push((false, metadata.modified()?, Holder::Turn(path), metadata.len()));
        }
        holders.sort_by(|a, b| b.cmp(a));
        let mut marks = Marks::default();
        for (_, modified, holder, size) in holders {
            let expired = modified.elapsed().is_ok_and(|age| age >= self.keep);
            match holder {
                Holder::Log(number) if expired && self.remove_log(number)? => {}
                Holder::Log(number) => self.mark_log(number, size, &mut marks)?,
                Holder::Turn(path) => self.mark_turn(&path, size, &mut marks)?,
            }
        }
        Ok(marks.named)
    }

    fn mark_log(&self, number: u64, size: u64, marks: &mut Marks) -> io::Result<()> {
        let mut keys = HashSet::new();
        self.read_log(number, u64::MAX, |record| {
            if let Record::Set(_, entry) = record {
                keys.extend(key(entry).filter(|key| !marks.named.contains(key)));
            }
        })?;
        let stored: u64 = self.with_slots(|slots, _| {
            keys.iter().filter_map(|key| slots.get(key)).map(|slot| slot.place.cost()).sum()
        });
        if marks.total + size + stored <= self.target() || !self.remove_log(number)? {
            marks.total += size + stored;
            marks.named.extend(keys);
        }
        Ok(())
    }

    /// A turn is of use without all its contents, so it keeps those that fit, and first those that undo needs.
    fn mark_turn(&self, path: &Path, size: u64, marks: &mut Marks) -> io::Result<()> {
        // Logs in use can pass the target by themselves, which is no reason to lose the small record of a turn.
        if marks.total + size > self.target() && marks.records + size > self.cap / RECORD_SHARE {
            return turns::unless_missing(fs::remove_file(path)).map(drop);
        }
        (marks.total, marks.records) = (marks.total + size, marks.records + size);
        let edits = turns::read(path)?.unwrap_or_default();
        let sides = edits.iter().map(|edit| edit.before).chain(edits.iter().map(|edit| edit.after));
        self.with_slots(|slots, _| {
            for key in sides.filter_map(key) {
                if let Some(cost) = slots.get(&key).map(|slot| slot.place.cost())
                    && marks.total + cost <= self.target()
                    && marks.named.insert(key)
                {
                    marks.total += cost;
                }
            }
        });
        Ok(())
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

fn key(entry: Option<Entry>) -> Option<Key> {
    if let Content::Hashed(hash) = entry?.content { Some(pack::key(&hash)) } else { None }
}
