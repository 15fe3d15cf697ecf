//! The store: contents under their hashes in `packs/`, named by the indexes in `logs/` and the kept `turns/`.
//!
//! Nothing is synced on the way in. What was written survives a crash of the daemon, and after a power cut the
//! hashes turn damage into "not kept".

mod collect;
pub mod log;
mod pack;
pub mod turns;

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, Weak};
use std::time::{Duration, Instant};

use crate::{Content, Entry, Error, Limits, lock};
use pack::{Key, Place, Writer};

const FORMAT: &str = "1";
/// Contents never take the last of a disk, which the journal needs in order to end turns.
const DISK_LEFT: u64 = 4 << 20;
const DISK_STEP: u64 = 256 << 10;

pub struct Store {
    dir: PathBuf,
    cap: u64,
    keep: Duration,
    used_bytes: AtomicU64,
    /// What may be stored before the disk is asked again.
    allowance: AtomicU64,
    /// Its lock puts the writes to the open pack in order, and is taken before that of the table.
    writer: Mutex<Option<Writer>>,
    table: Mutex<Table>,
    /// The logs that are in use.
    pins: Mutex<HashMap<u64, Weak<()>>>,
    /// Held for the whole of a collection.
    collecting: Mutex<()>,
    last_urgent_collection: Mutex<Option<Instant>>,
}

#[derive(Default)]
struct Table {
    /// Read from disk at first need, and dropped when no tracker is left.
    slots: Option<HashMap<Key, Slot>>,
    clock: u32,
    /// When each open [`Lease`] began.
    leases: Vec<u32>,
}

#[derive(Clone, Copy)]
struct Slot {
    place: Place,
    /// When it was last stored or asked for.
    used: u32,
}

/// Keeps from collection whatever is stored while it lasts, which gives the holder time to name it in a log.
pub struct Lease<'a> {
    store: &'a Store,
    began: u32,
}

/// A lease for work outside any tracker, after which the table rests again if it did before.
pub struct Visit<'a> {
    lease: Option<Lease<'a>>,
    was_resting: bool,
}

impl Store {
    pub fn open(dir: &Path, limits: &Limits) -> Result<Store, Error> {
        let failed = || Error::io::<io::Error>("set up the file store in", dir);
        let create = |dir: &Path| {
            DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(failed())
        };
        create(dir)?;
        let format_file = dir.join("format");
        match fs::read_to_string(&format_file) {
            Ok(found) if found.trim() == FORMAT => {}
            Ok(found) if !found.is_empty() => {
                return Err(Error::Format { dir: dir.to_owned(), found: found.trim().into() });
            }
            Err(cause) if cause.kind() != ErrorKind::NotFound => return Err(failed()(cause)),
            Ok(_) | Err(_) => fs::write(&format_file, format!("{FORMAT}\n")).map_err(failed())?,
        }
        fs::set_permissions(dir, Permissions::from_mode(0o700)).map_err(failed())?;
        let store = Store {
            dir: dir.canonicalize().map_err(failed())?,
            cap: limits.store_bytes,
            keep: limits.keep,
            used_bytes: AtomicU64::new(0),
            allowance: AtomicU64::new(0),
            writer: Mutex::default(),
            table: Mutex::default(),
            pins: Mutex::default(),
            collecting: Mutex::default(),
            last_urgent_collection: Mutex::default(),
        };
        create(&store.packs())?;
        create(&store.logs())?;
        create(&store.turns())?;
        // Listing every session's turns would hold up the start. The first collection counts them.
        store.used_bytes.store(store.packs_and_logs().map_err(failed())?, Ordering::Relaxed);
        Ok(store)
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn lease(&self) -> Lease<'_> {
        let mut table = lock(&self.table);
        table.clock = table.clock.saturating_add(1);
        let began = table.clock;
        table.leases.push(began);
        Lease { store: self, began }
    }

    pub fn visit(&self) -> Visit<'_> {
        Visit { lease: Some(self.lease()), was_resting: lock(&self.table).slots.is_none() }
    }

    /// Keeps the bytes that have this hash, unless the store or its disk is full.
    pub fn put(&self, hash: &[u8; 32], bytes: &[u8]) -> bool {
        if bytes.is_empty() || self.place(&pack::key(hash)).is_some() {
            return true;
        }
        let fits = self.used_bytes.load(Ordering::Relaxed) + bytes.len() as u64 <= self.cap;
        fits && self.leaves_room(bytes.len() as u64)
            && self
                .append(pack::key(hash), bytes)
                .inspect_err(|error| tracing::debug!(%error, "cannot store a file"))
                .is_ok()
    }

    /// Whether the disk would still have room for the daemon's other files. It is asked once for each step.
    fn leaves_room(&self, bytes: u64) -> bool {
        let take = |allowance: u64| allowance.checked_sub(bytes);
        if self.allowance.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).is_ok() {
            return true;
        }
        let disk = rustix::fs::statvfs(&self.dir).ok().filter(|disk| disk.f_blocks > 0);
        let roomy = disk.is_none_or(|disk| {
            disk.f_bavail.saturating_mul(disk.f_frsize) > DISK_LEFT + DISK_STEP + bytes
        });
        self.allowance.store(if roomy { DISK_STEP } else { 0 }, Ordering::Relaxed);
        roomy
    }

    /// Whether the entry's bytes are kept. Asking counts as a use.
    pub fn has(&self, entry: &Entry) -> bool {
        matches!(entry.content, Content::Hashed(hash) if entry.size == 0 || self.place(&pack::key(&hash)).is_some())
    }

    pub fn contents(&self, entry: &Entry) -> Option<Vec<u8>> {
        let Content::Hashed(hash) = entry.content else { return None };
        if entry.size == 0 {
            return Some(Vec::new());
        }
        let key = pack::key(&hash);
        loop {
            let place = self.place(&key)?;
            match place.read(&self.packs()) {
                Ok(bytes) if blake3::hash(&bytes) == hash => return Some(bytes),
                // A collection moved it meanwhile.
                _ if self.place(&key) != Some(place) => {}
                Err(cause)
                    if !matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) =>
                {
                    return None;
                }
                // A damaged copy is forgotten, so that the same bytes can be stored again.
                _ => return self.with_slots(|slots, _| slots.remove(&key)).and(None),
            }
        }
    }

    /// Gives back the table's memory, unless something is using it.
    pub fn rest(&self) {
        let mut table = lock(&self.table);
        if table.leases.is_empty() {
            table.slots = None;
        }
    }

    fn append(&self, key: Key, bytes: &[u8]) -> io::Result<()> {
        let mut open = lock(&self.writer);
        let mut writer = match open.take() {
            Some(writer) if !writer.is_full() => writer,
            Some(_) | None => Writer::create(&self.packs())?,
        };
        let appended = writer.append(&key, bytes);
        *open = Some(writer);
        let place = appended?;
        self.used_bytes.fetch_add(place.cost(), Ordering::Relaxed);
        self.with_slots(|slots, now| slots.insert(key, Slot { place, used: now }));
        Ok(())
    }

    fn place(&self, key: &Key) -> Option<Place> {
        self.with_slots(|slots, now| {
            let slot = slots.get_mut(key)?;
            slot.used = now;
            Some(slot.place)
        })
    }

    fn with_slots<T>(&self, work: impl FnOnce(&mut HashMap<Key, Slot>, u32) -> T) -> T {
        let mut table = lock(&self.table);
        let now = table.clock;
        let load = || {
            pack::read_places(&self.packs())
                .map(|(key, place)| (key, Slot { place, used: 0 }))
                .collect()
        };
        work(table.slots.get_or_insert_with(load), now)
    }

    fn measure(&self) -> io::Result<()> {
        let turns: u64 = self.turn_files()?.iter().map(|(_, metadata)| metadata.len()).sum();
        self.used_bytes.store(turns + self.packs_and_logs()?, Ordering::Relaxed);
        Ok(())
    }

    fn packs_and_logs(&self) -> io::Result<u64> {
        let files = fs::read_dir(self.packs())?.chain(fs::read_dir(self.logs())?);
        Ok(files.filter_map(|file| Some(file.ok()?.metadata().ok()?.len())).sum())
    }

    fn packs(&self) -> PathBuf {
        self.dir.join("packs")
    }

    fn logs(&self) -> PathBuf {
        self.dir.join("logs")
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let leases = &mut lock(&self.store.table).leases;
        if let Some(at) = leases.iter().position(|&began| began == self.began) {
            leases.swap_remove(at);
        }
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        if let Some(store) = self.lease.take().map(|lease| lease.store)
            && self.was_resting
        {
            store.rest();
        }
    }
}

fn create_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)
}

/// The numbers of the files in a folder that are named `NUMBER.extension`, lowest first.
fn numbered<N: std::str::FromStr + Ord>(dir: &Path, extension: &str) -> io::Result<Vec<N>> {
    let number = |name: &str| name.strip_suffix(extension)?.strip_suffix('.')?.parse().ok();
    let mut numbers = Vec::new();
    for file in fs::read_dir(dir)? {
        numbers.extend(file?.file_name().to_str().and_then(number));
    }
    numbers.sort();
    Ok(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contents_may_fill_the_store() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), &Limits { store_bytes: 1000, ..Limits::default() });
        let store = store.unwrap();
        let room = (1000 - store.used_bytes.load(Ordering::Relaxed)) as usize;
        let puts = |size| store.put(blake3::hash(&vec![0; size]).as_bytes(), &vec![0; size]);
        assert_eq!([room + 1, room, 1].map(puts), [false, true, false]);
    }
}
