//! Collection: it decides what fits, the most needed first, and removes all else. Recordings keep running.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs;
use std::io;
use std::path::Path;

use super::log::LogRecord;
use super::pack::{self, Key, PackRange};
use super::room::{StorePurpose, Wanted};
use super::{Store, numbered, turns};
use crate::error::unless_missing;
use crate::{Error, FileState, Usage, lock};

/// The records of turns may always take this fraction of the store's cap.
const RECORD_SHARE: u64 = 16;
/// A collection that has to give up an undo frees this fraction more, so that the next is not due at once.
const SLACK_SHARE: u64 = 32;
/// A log of this size belongs to a recording of many thousand files.
const LARGE_LOG_BYTES: u64 = 8 << 20;

/// Room under the cap, and on the disk. A link takes only the second.
#[derive(Clone, Copy)]
struct Budget {
    cap: u64,
    disk: u64,
}

/// What a collection has decided to keep so far.
#[derive(Default)]
struct Marks {
    named: HashSet<Key>,
    capped: u64,
    total: u64,
}

impl Store {
    pub fn collect(&self) -> Result<(), Error> {
        self.collect_for(Wanted::default())
    }

    pub(super) fn collect_for(&self, wanted: Wanted) -> Result<(), Error> {
        let _alone = lock(&self.collecting);
        let lease = self.transient_lease();
        let horizon = lock(&self.table).leases.iter().copied().min().unwrap_or_default();
        let result = self
            .mark(wanted)
            .and_then(|named| self.sweep(|key, used| used >= horizon || named.contains(key)));
        drop(lease);
        result.and(self.measure()).map_err(Error::io("clean up the file store in", &self.dir))
    }

    pub fn has_large_recording(&self) -> bool {
        let is_large =
            |number| self.log_path(number).metadata().is_ok_and(|it| it.len() > LARGE_LOG_BYTES);
        let numbers = numbered(&self.logs(), "log").unwrap_or_default();
        numbers.into_iter().any(|number| self.is_pinned(number) && is_large(number))
    }

    /// Removes the logs that no recording uses.
    pub fn remove_unused_logs(&self) -> Result<(), Error> {
        let remove = |numbers: Vec<u64>| {
            numbers.into_iter().try_for_each(|it| self.remove_log(it).map(drop))
        };
        numbered(&self.logs(), "log").and_then(remove).map_err(Error::io("clean up", &self.logs()))
    }

    pub fn usage(&self) -> Result<Usage, Error> {
        let _lease = self.transient_lease();
        let measure = || -> io::Result<_> {
            let mut sessions = HashMap::<_, Marks>::new();
            for (path, metadata) in self.turn_files()? {
                let marks =
                    sessions.entry(turns::identify(&path).unwrap_or_default().0).or_default();
                marks.total += metadata.len();
                let edits = turns::read(&path)?.unwrap_or_default();
                self.take(edits.flat_map(|edit| [edit.before, edit.after]), Budget::ANY, marks);
            }
            self.measure()?;
            let sessions =
                sessions.into_iter().map(|(session, marks)| (session, marks.total)).collect();
            Ok(Usage { total: self.used() + self.linked_bytes(), sessions })
        };
        measure().map_err(Error::io("measure the file store in", &self.dir))
    }

    /// What running turns need for their undo always stays. Then come finished turns, the newest first, and last
    /// what only diffs need.
    fn mark(&self, wanted: Wanted) -> io::Result<HashSet<Key>> {
        let (mut marks, mut for_diffs, mut unused_logs) =
            (Marks::default(), Vec::new(), Vec::new());
        for number in numbered(&self.logs(), "log")?.into_iter().rev() {
            let Some(metadata) = unless_missing(self.log_path(number).metadata())? else {
                continue;
            };
            if metadata.modified()?.elapsed().is_ok_and(|age| age >= self.keep)
                && self.remove_log(number)?
            {
                continue;
            }
            marks.add(metadata.len(), metadata.len());
            unless_missing(self.read_log(number, u64::MAX, |record| {
                if let LogRecord::Touch(_, first) | LogRecord::Rescue(_, first) = record {
                    self.take([first.before], Budget::ANY, &mut marks);
                }
            }))?;
            if self.is_pinned(number) { &mut for_diffs } else { &mut unused_logs }.push(number);
        }
        let budget = self.budget(wanted, &marks);
        let mut kept = self.turn_files()?;
        kept.sort_by_key(|(_, metadata)| std::cmp::Reverse(metadata.modified().ok()));
        let mut records = 0;
        for (path, metadata) in &kept {
            records += metadata.len();
            self.mark_turn(path, metadata.len(), records, budget, &mut marks)?;
        }
        let budget =
            Budget { cap: budget.cap.min(self.room.cap_for(StorePurpose::Diff) / 4 * 3), ..budget };
        let mark_log = |number, marks: &mut Marks| {
            unless_missing(self.read_log(number, u64::MAX, |record| {
                if let LogRecord::Set(_, entry) = record {
                    self.take([entry], budget, marks);
                }
            }))
        };
        for_diffs.into_iter().try_for_each(|number| mark_log(number, &mut marks).map(drop))?;
        for (path, _) in &kept {
            let edits = turns::read(path)?.unwrap_or_default();
            self.take(edits.flat_map(|edit| [edit.before, edit.after]), budget, &mut marks);
        }
        unused_logs.into_iter().try_for_each(|number| mark_log(number, &mut marks).map(drop))?;
        Ok(marks.named)
    }

    /// How much a collection may keep. If evicting finished turns could not free what is wanted, it evicts none
    /// for that.
    fn budget(&self, wanted: Wanted, running: &Marks) -> Budget {
        let (cap, total) = (self.room.cap, self.used() + self.linked_bytes());
        let disk = total.checked_sub(wanted.from_disk).filter(|left| *left >= running.total);
        match (cap.checked_sub(wanted.bytes).filter(|left| *left >= running.capped), disk) {
            (Some(left), Some(disk)) if wanted.bytes > 0 => Budget {
                cap: left.saturating_sub(cap / SLACK_SHARE),
                disk: if wanted.from_disk > 0 { disk - disk / SLACK_SHARE } else { u64::MAX },
            },
            _ => Budget { cap, disk: u64::MAX },
        }
    }

    /// A turn is of use without all its contents, so it keeps those that fit.
    fn mark_turn(
        &self,
        path: &Path,
        size: u64,
        records: u64,
        budget: Budget,
        marks: &mut Marks,
    ) -> io::Result<()> {
        let edits = turns::read(path)?.unwrap_or_default();
        let is_whole = if marks.capped + size > budget.cap && records > self.room.cap / RECORD_SHARE
        {
            unless_missing(fs::remove_file(path))?;
            false
        } else {
            marks.add(size, size);
            self.take(edits.filter(|edit| edit.undone).map(|edit| edit.before), budget, marks)
        };
        if !is_whole {
            lock(&self.evicted).extend(turns::identify(path));
        }
        Ok(())
    }

    /// Marks the contents of those entries that fit, and says whether all did.
    fn take(
        &self,
        entries: impl IntoIterator<Item = Option<FileState>>,
        budget: Budget,
        marks: &mut Marks,
    ) -> bool {
        let mut all_fit = true;
        for entry in entries.into_iter().flatten() {
            let mut keys = self.keys(&entry);
            keys.retain(|key| !marks.named.contains(key));
            keys.sort_unstable();
            keys.dedup();
            let (mut capped, mut linked) = (0, 0);
            self.with_slots(|slots, _| {
                keys.retain(|key| {
                    let (packed, whole) = (slots.packed.get(key), slots.whole.get(key));
                    capped += packed.map_or(0, |slot| slot.place.cost());
                    whole.inspect(|slot| {
                        let is_exempt = slot.place.is_link || slot.place.is_private;
                        *if is_exempt { &mut linked } else { &mut capped } += slot.place.bytes;
                    });
                    packed.is_some() || whole.is_some()
                });
            });
            let fits = (capped == 0 || marks.capped + capped <= budget.cap)
                && marks.total + capped + linked <= budget.disk;
            if fits || keys.is_empty() {
                marks.add(capped, capped + linked);
                marks.named.extend(keys);
            } else {
                all_fit = false;
            }
        }
        all_fit
    }

    fn linked_bytes(&self) -> u64 {
        let links = |slots: &mut super::Slots, _| {
            slots.whole.values().filter(|it| it.place.is_link).map(|it| it.place.bytes).sum()
        };
        self.with_slots(links)
    }

    fn sweep(&self, is_live: impl Fn(&Key, u32) -> bool) -> io::Result<()> {
        let dead: Vec<_> = self.with_slots(|slots, _| {
            let dead = slots.whole.iter().filter(|(key, slot)| !is_live(key, slot.used));
            dead.map(|(key, _)| *key).collect()
        });
        dead.iter().for_each(|key| self.remove_whole(key, |slot| !is_live(key, slot.used)));
        // The writer's lock keeps any record from being in a pack and not yet in the table.
        let mut open = lock(&self.writer);
        let mut live = HashMap::<_, Vec<_>>::new();
        self.with_slots(|slots, _| {
            slots.packed.retain(|key, slot| is_live(key, slot.used));
            slots.packed.iter().for_each(|(key, slot)| {
                live.entry(slot.place.pack).or_default().push((slot.place, *key))
            });
        });
        let mut stale = Vec::new();
        for number in pack::numbers(&self.packs())? {
            let moving = live.remove(&number).unwrap_or_default();
            if moving.iter().map(|(place, _)| place.cost()).sum::<u64>()
                < pack::size(&self.packs(), number)
            {
                open.take_if(|writer| writer.number == number);
                stale.push((number, moving));
            }
        }
        drop(open);
        // The emptiest go first, which makes room for the copies of the others.
        stale.sort_by_key(|(_, moving)| moving.len());
        stale.into_iter().try_for_each(|(number, moving)| self.rewrite(number, moving))
    }

    /// Moves what is live in a pack to the open one, and removes it.
    fn rewrite(&self, number: u32, mut moving: Vec<(PackRange, Key)>) -> io::Result<()> {
        // The pack stops counting now, or the copies would make the store seem full.
        self.release(pack::size(&self.packs(), number));
        moving.sort_unstable();
        let mut written = BTreeSet::new();
        for (place, key) in moving {
            match place.read(&self.packs()) {
                Ok(bytes) => self.write_record(&mut lock(&self.writer), key, &bytes)?,
                Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => _ = self.forget(&key),
                Err(cause) => return Err(cause),
            }
            written.extend(self.place(&key).map(|place| place.pack));
        }
        written.into_iter().try_for_each(|written| pack::sync(&self.packs(), written))?;
        pack::remove(&self.packs(), number)
    }
}

impl Budget {
    const ANY: Budget = Budget { cap: u64::MAX, disk: u64::MAX };
}

impl Marks {
    fn add(&mut self, capped: u64, total: u64) {
        (self.capped, self.total) = (self.capped + capped, self.total + total);
    }
}
