//! The store: small contents under their hashes in `packs/`, and large ones under their stamps in `copies/` and
//! `links/`. The kept `turns/` name them, as do the `logs/` of running recordings.
//!
//! Small contents are not synced on the way in. What was written survives a crash of the daemon, and after a power
//! cut the hashes turn damage into "not kept".

mod collect;
mod contents;
mod guarded;
pub mod log;
mod pack;
mod room;
pub mod turns;
mod whole;

use std::collections::{HashMap, HashSet};
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, Weak};
use std::time::Duration;

use crate::{Error, Limits, lock};
pub use contents::{KeepError, KeepMethod, KeptAs, Stored};
use pack::{Key, PackRange, PackWriter};
use room::Quota;
use whole::WholeFile;
pub use whole::room_of;

const FORMAT: &str = "2";
/// Format 2 only adds to this one.
const OLDER_FORMAT: &str = "1";

/// The contents and records on disk from which diffs and undos are made.
pub struct Store {
    dir: PathBuf,
    pub room: Quota,
    keep: Duration,
    file_bytes: u64,
    /// All but the links, which took no room when they were made.
    used_bytes: AtomicU64,
    /// Its lock puts the writes to the open pack in order, and is taken before that of the table.
    writer: Mutex<Option<PackWriter>>,
    table: Mutex<Table>,
    /// The logs that are in use.
    pins: Mutex<HashMap<u64, Weak<()>>>,
    /// Held for the whole of a collection.
    collecting: Mutex<()>,
    /// The sessions and turns whose contents a collection has dropped.
    pub evicted: Mutex<HashSet<(String, u32)>>,
}

#[derive(Default)]
struct Table {
    /// Read from disk at first need, and dropped when nothing uses it.
    slots: Option<Slots>,
    clock: u32,
    /// When each open [`Lease`] began.
    leases: Vec<u32>,
}

struct Slots {
    packed: HashMap<Key, Slot<PackRange>>,
    whole: HashMap<Key, Slot<WholeFile>>,
}

#[derive(Clone, Copy)]
struct Slot<T> {
    place: T,
    /// When it was last stored or asked for.
    used: u32,
}

/// Protects all that is stored or read during its life from collection, so that its holder has time to name
/// that in a log.
pub struct Lease<'a> {
    store: &'a Store,
    began: u32,
}

/// A [`Lease`] for work outside any recording. Dropping it unloads the store's table again, unless that was
/// loaded before.
pub struct TransientLease<'a> {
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
            Ok(found) if !["", OLDER_FORMAT].contains(&found.trim()) => {
                return Err(Error::Format { dir: dir.to_owned(), found: found.trim().into() });
            }
            Err(cause) if cause.kind() != ErrorKind::NotFound => return Err(failed()(cause)),
            Ok(_) | Err(_) => fs::write(&format_file, format!("{FORMAT}\n")).map_err(failed())?,
        }
        fs::set_permissions(dir, Permissions::from_mode(0o700)).map_err(failed())?;
        let store = Store {
            dir: dir.canonicalize().map_err(failed())?,
            room: Quota::new(dir, limits),
            keep: limits.keep,
            file_bytes: limits.file_bytes.into(),
            used_bytes: AtomicU64::new(0),
            writer: Mutex::default(),
            table: Mutex::default(),
            pins: Mutex::default(),
            collecting: Mutex::default(),
            evicted: Mutex::default(),
        };
        for name in ["packs", "logs", "turns", whole::COPIES, whole::LINKS, guarded::FOLDER] {
            create(&store.dir.join(name))?;
        }
        store.remove_drafts();
        // Listing every session's turns would hold up the start. The first collection counts them.
        store.used_bytes.store(store.all_but_turns().map_err(failed())?, Ordering::Relaxed);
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

    pub fn transient_lease(&self) -> TransientLease<'_> {
        TransientLease { lease: Some(self.lease()), was_resting: lock(&self.table).slots.is_none() }
    }

    /// Frees the table's memory, unless something is using it.
    pub fn rest(&self) {
        let is_recording = lock(&self.pins).values().any(|pin| pin.strong_count() > 0);
        let mut table = lock(&self.table);
        if table.leases.is_empty() && !is_recording {
            table.slots = None;
        }
    }

    fn append(&self, key: Key, bytes: &[u8]) -> io::Result<()> {
        let open = &mut *lock(&self.writer);
        if self.place(&key).is_some() { Ok(()) } else { self.write_record(open, key, bytes) }
    }

    fn write_record(
        &self,
        open: &mut Option<PackWriter>,
        key: Key,
        bytes: &[u8],
    ) -> io::Result<()> {
        let mut writer = match open.take() {
            Some(writer) if !writer.is_full() => writer,
            Some(_) | None => PackWriter::create(&self.packs())?,
        };
        let appended = writer.append(&key, bytes);
        *open = Some(writer);
        let place = appended?;
        self.used_bytes.fetch_add(place.cost(), Ordering::Relaxed);
        self.with_slots(|slots, now| slots.packed.insert(key, Slot { place, used: now }));
        Ok(())
    }

    /// Asking counts as a use.
    fn place(&self, key: &Key) -> Option<PackRange> {
        self.with_slots(|slots, now| {
            let slot = slots.packed.get_mut(key)?;
            slot.used = now;
            Some(slot.place)
        })
    }

    fn with_slots<T>(&self, work: impl FnOnce(&mut Slots, u32) -> T) -> T {
        let mut table = lock(&self.table);
        let now = table.clock;
        let load = || Slots {
            packed: pack::read_places(&self.packs())
                .map(|(key, place)| (key, Slot { place, used: 0 }))
                .collect(),
            whole: whole::list(&self.dir)
                .map(|(key, place)| (key, Slot { place, used: 0 }))
                .collect(),
        };
        work(table.slots.get_or_insert_with(load), now)
    }

    fn release(&self, bytes: u64) {
        self.used_bytes
            .update(Ordering::Relaxed, Ordering::Relaxed, |used| used.saturating_sub(bytes));
    }

    fn measure(&self) -> io::Result<()> {
        let turns: u64 = self.turn_files()?.iter().map(|(_, metadata)| metadata.len()).sum();
        self.used_bytes.store(turns + self.all_but_turns()?, Ordering::Relaxed);
        Ok(())
    }

    fn all_but_turns(&self) -> io::Result<u64> {
        let files = fs::read_dir(self.packs())?.chain(fs::read_dir(self.logs())?);
        let sizes = files.filter_map(|file| Some(file.ok()?.metadata().ok()?.len()));
        Ok(sizes.chain(whole::list_in(&self.dir, false).map(|(_, copy)| copy.bytes)).sum())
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

impl Drop for TransientLease<'_> {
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
