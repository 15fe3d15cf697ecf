//! Logs: what a running recording has on disk, so that a collection spares its contents and a crash loses nothing.
//!
//! A turn's log has the first touch of each path. A watch's has its index, and then each change to it.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use cavvy_beneath::paths::join;
use rustix::fs::{FallocateFlags, fallocate};
use serde::{Deserialize, Serialize};

use super::{Store, create_private};
use crate::attributes::Attributes;
use crate::class::{Area, is_of_folder};
use crate::error::unless_missing;
use crate::file_index::FileIndex;
use crate::file_state::Sides;
use crate::rules::RuleSources;
use crate::{Error, FileState, lock};

const BUFFER_BYTES: usize = 64 << 10;
/// A log may hold this many records, besides two for each entry, before a new one is worth its cost.
const SLACK_RECORDS: usize = 50_000;
/// A log in use keeps all that it names, so it may add only this fraction of the store's cap.
const CAP_SHARE: u64 = 8;
/// A turn's log sets so much of the disk aside, which it gives back when the turn ends.
const RESERVE_BYTES: u64 = 1 << 20;

/// A position in a recording's log, from which its changes can be recovered after a crash. It stays valid until
/// the log is collected.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecoveryPoint {
    log: u64,
    length: u64,
    /// The hash of the log up to that length.
    digest: String,
}

/// One record of a [`Log`].
#[derive(Serialize, Deserialize)]
pub enum LogRecord<'a> {
    Workdir(&'a [u8]),
    Rules(Box<RuleSources>),
    Set(&'a [u8], Option<FileState>),
    /// The log is a turn's, and whether that is an undo or an apply.
    Turn(bool),
    /// A later one for the same path replaces it.
    Touch(&'a [u8], FirstTouch),
    /// Someone else's version of a file, and the name under which an undo brings it back.
    Rescue(&'a [u8], FirstTouch),
    /// A new file for this path may be lying beside it, under a draft's name.
    Draft(&'a [u8]),
}

/// Keeps a log from collection.
type Pin = Arc<()>;

/// The append-only file of one recording.
pub struct Log {
    store: Arc<Store>,
    number: u64,
    file: File,
    pin: Pin,
    buffer: Vec<u8>,
    hasher: blake3::Hasher,
    records: usize,
    /// The size of the contents that later records have replaced.
    replaced_bytes: u64,
    /// Whether the file stays when this is dropped, for a recovery.
    pub outlasts: bool,
    has_reserve: bool,
}

/// What was at a path before the turn.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct FirstTouch {
    pub before: Option<FileState>,
    pub attributes: Option<Box<Attributes>>,
    /// Its area as a file, and as a folder.
    pub areas: [Area; 2],
    /// It was reached by the move of a folder that is not inside a generated one.
    pub carried: bool,
}

impl FirstTouch {
    pub fn area_as_file(&self) -> Area {
        self.areas[0]
    }

    pub fn area_as_folder(&self) -> Area {
        self.areas[1]
    }

    /// The area of its change, which counts as a file's if either side is one.
    pub fn area(&self, after: Option<FileState>) -> Area {
        self.areas[usize::from(is_of_folder([self.before, after]))]
    }
}

/// All that a turn had recorded when it was cut short.
pub struct TurnLog {
    pub workdir: PathBuf,
    pub is_restore: bool,
    pub touches: BTreeMap<Vec<u8>, FirstTouch>,
    pub rescued: Vec<(Vec<u8>, FirstTouch)>,
    /// The paths for which a draft was begun.
    pub drafted: Vec<Vec<u8>>,
    /// The time of the last record, in nanoseconds since 1970.
    pub written_at: i64,
    pub log: Log,
}

/// What a recovery point points to.
pub struct Baseline {
    pub workdir: PathBuf,
    pub sources: RuleSources,
    pub tree: FileIndex,
    pub is_of_turn: bool,
    pub log: Log,
}

impl Log {
    /// Starts a log with all that the tree holds. The caller has a lease.
    pub fn create(store: &Arc<Store>, workdir: &Path, tree: &FileIndex) -> Result<Log, Error> {
        let mut number = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let (pin, file) = loop {
            let pin = store.pin(number);
            match create_private(&store.log_path(number)) {
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => number += 1,
                created => {
                    break (pin, created.map_err(Error::io("create", &store.log_path(number)))?);
                }
            }
        };
        let mut log = Log::of(store, number, file, pin);
        let mut result = log.write(&LogRecord::Workdir(workdir.as_os_str().as_bytes()));
        tree.walk(|path, folder| {
            let files = folder.files.iter().map(|(name, entry)| (name, *entry));
            let folders =
                folder.folders.iter().map(|(name, child)| (name, FileState::folder(child.mode)));
            for (name, entry) in files.chain(folders) {
                // A collection that is under way has not seen this log, and must spare what it names.
                log.store.has(&entry);
                if result.is_ok() {
                    result = log.write(&LogRecord::Set(&join(path, name), Some(entry)));
                }
            }
        });
        result.map(|()| log)
    }

    pub fn create_for_turn(
        store: &Arc<Store>,
        workdir: &Path,
        is_restore: bool,
    ) -> Result<Log, Error> {
        let mut log = Log::create(store, workdir, &FileIndex::default())?;
        log.add(&LogRecord::Turn(is_restore));
        log.outlasts = true;
        log.flush().map(|()| log)
    }

    fn of(store: &Arc<Store>, number: u64, file: File, pin: Pin) -> Log {
        Log {
            store: Arc::clone(store),
            number,
            file,
            pin,
            buffer: Vec::new(),
            hasher: blake3::Hasher::new(),
            records: 0,
            replaced_bytes: 0,
            outlasts: false,
            has_reserve: false,
        }
    }

    /// The entry before is written too, since its blob may just have moved from git to the store.
    pub fn edit(&mut self, path: &[u8], (before, after): Sides) -> Result<(), Error> {
        if let Some(entry) = before.filter(|entry| !entry.is_folder()) {
            if self.store.has(&entry) {
                self.replaced_bytes = self.replaced_bytes.saturating_add(entry.size);
            }
            self.write(&LogRecord::Set(path, before))?;
        }
        self.write(&LogRecord::Set(path, after))
    }

    pub fn write(&mut self, record: &LogRecord) -> Result<(), Error> {
        self.add(record);
        if self.buffer.len() >= BUFFER_BYTES { self.flush() } else { Ok(()) }
    }

    /// Adds a record that the next flush writes.
    pub fn add(&mut self, record: &LogRecord) {
        let is_change = matches!(record, LogRecord::Touch(..) | LogRecord::Draft(_));
        if is_change && !std::mem::replace(&mut self.has_reserve, true) {
            // On a full disk there is nothing to set aside.
            _ = fallocate(&self.file, FallocateFlags::KEEP_SIZE, 0, RESERVE_BYTES);
        }
        let start = self.buffer.len();
        self.buffer.extend([0; 4]);
        self.buffer = postcard::to_extend(record, std::mem::take(&mut self.buffer))
            .expect("a vector takes any record");
        let length = (self.buffer.len() - start - 4) as u32;
        self.buffer[start..start + 4].copy_from_slice(&length.to_le_bytes());
        self.records += 1;
    }

    /// After a failure, the next flush writes the same records in the same place.
    pub fn flush(&mut self) -> Result<(), Error> {
        self.file
            .write_all_at(&self.buffer, self.hasher.count())
            .map_err(|cause| self.failure(cause))?;
        self.hasher.update(&self.buffer);
        self.store.used_bytes.fetch_add(self.buffer.len() as u64, Ordering::Relaxed);
        self.buffer.clear();
        self.buffer.shrink_to(BUFFER_BYTES);
        Ok(())
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    /// Stands for all that has been flushed.
    pub fn recovery_point(&self) -> RecoveryPoint {
        RecoveryPoint {
            log: self.number,
            length: self.hasher.count(),
            digest: digest(&self.hasher),
        }
    }

    /// Gives all of its room back to the disk, at the price of a recovery.
    pub fn empty(&self) {
        _ = File::create(self.store.log_path(self.number));
    }

    pub fn is_outgrown(&self, tree: &FileIndex) -> bool {
        self.records > 2 * tree.counts.entries + SLACK_RECORDS
            || self.replaced_bytes > self.store.room.cap / CAP_SHARE
    }

    fn failure(&self, cause: io::Error) -> Error {
        Error::io("write", &self.store.log_path(self.number))(cause)
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.pin = Pin::default();
        if !self.outlasts
            && let Err(error) = self.store.remove_log(self.number)
        {
            tracing::warn!(%error);
        }
        self.store.rest();
    }
}

impl Baseline {
    /// Reads on from the recovery point, in the log of a turn.
    pub fn into_turn(self) -> Result<TurnLog, Error> {
        let Baseline { workdir, log, .. } = self;
        let (mut is_restore, mut touches) = (false, BTreeMap::new());
        let (mut rescued, mut drafted) = (Vec::new(), Vec::new());
        let read = log.store.read_log(log.number, u64::MAX, |record| match record {
            LogRecord::Turn(found) => is_restore = found,
            LogRecord::Touch(path, first) => _ = touches.insert(path.to_vec(), first),
            LogRecord::Rescue(path, first) => rescued.push((path.to_vec(), first)),
            LogRecord::Draft(path) => drafted.push(path.to_vec()),
            LogRecord::Workdir(_) | LogRecord::Rules(_) | LogRecord::Set(..) => {}
        });
        let metadata =
            read.and_then(|_| log.file.metadata()).map_err(|cause| log.failure(cause))?;
        let written_at = metadata.mtime() * 1_000_000_000 + metadata.mtime_nsec();
        Ok(TurnLog { workdir, is_restore, touches, rescued, drafted, written_at, log })
    }
}

impl Store {
    pub fn baseline(self: &Arc<Store>, recovery_point: &RecoveryPoint) -> Result<Baseline, Error> {
        let (pin, mut is_of_turn) = (self.pin(recovery_point.log), false);
        let (mut workdir, mut sources, mut tree) =
            (PathBuf::new(), RuleSources::default(), FileIndex::default());
        let read =
            self.read_log(recovery_point.log, recovery_point.length, |record| match record {
                LogRecord::Workdir(path) => workdir = OsStr::from_bytes(path).into(),
                LogRecord::Rules(found) => sources = *found,
                // Only damage breaks the order of records, and the digest shows that.
                LogRecord::Set(path, entry) => _ = tree.replay(path, entry),
                LogRecord::Turn(_)
                | LogRecord::Touch(..)
                | LogRecord::Rescue(..)
                | LogRecord::Draft(_) => is_of_turn = true,
            });
        match read.and_then(|found| Ok((found, File::open(self.log_path(recovery_point.log))?))) {
            Ok((found, file)) if found == recovery_point.digest => {
                let mut log = Log::of(self, recovery_point.log, file, pin);
                log.outlasts = true;
                Ok(Baseline { workdir, sources, tree, is_of_turn, log })
            }
            Err(cause) if cause.kind() != ErrorKind::NotFound => {
                Err(Error::io("read", &self.log_path(recovery_point.log))(cause))
            }
            Ok(_) | Err(_) => Err(Error::BaselineLost),
        }
    }

    /// Visits the whole records among a log's first bytes, and returns their digest.
    pub(super) fn read_log(
        &self,
        number: u64,
        length: u64,
        mut visit: impl FnMut(LogRecord),
    ) -> io::Result<String> {
        let mut input =
            BufReader::with_capacity(BUFFER_BYTES, File::open(self.log_path(number))?).take(length);
        let (mut hasher, mut bytes) = (blake3::Hasher::new(), Vec::new());
        loop {
            bytes.clear();
            input.by_ref().take(4).read_to_end(&mut bytes)?;
            let Some(&size) = bytes.first_chunk() else { break };
            input.by_ref().take(u32::from_le_bytes(size).into()).read_to_end(&mut bytes)?;
            let Ok(record) = postcard::from_bytes(&bytes[4..]) else { break };
            hasher.update(&bytes);
            visit(record);
        }
        Ok(digest(&hasher))
    }

    pub(super) fn log_path(&self, number: u64) -> PathBuf {
        self.logs().join(format!("{number}.log"))
    }

    pub(super) fn is_pinned(&self, number: u64) -> bool {
        lock(&self.pins).get(&number).is_some_and(|pin| pin.strong_count() > 0)
    }

    /// Removes a log unless it is in use. The lock keeps a recovery from starting on it meanwhile.
    pub(super) fn remove_log(&self, number: u64) -> io::Result<bool> {
        let pins = lock(&self.pins);
        if pins.get(&number).is_some_and(|pin| pin.strong_count() > 0) {
            return Ok(false);
        }
        let path = self.log_path(number);
        self.release(path.metadata().map_or(0, |metadata| metadata.len()));
        unless_missing(fs::remove_file(path)).map(|_| true)
    }

    fn pin(&self, number: u64) -> Pin {
        let mut pins = lock(&self.pins);
        pins.retain(|_, pin| pin.strong_count() > 0);
        let pin = pins.get(&number).and_then(std::sync::Weak::upgrade).unwrap_or_default();
        pins.insert(number, Arc::downgrade(&pin));
        pin
    }
}

fn digest(hasher: &blake3::Hasher) -> String {
    hasher.finalize().to_hex()[..32].to_owned()
}
