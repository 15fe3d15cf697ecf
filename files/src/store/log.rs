//! The log of an index: the whole tree, then each change to it. A bookmark is a length of one log.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Store, create_private};
use crate::rules::Sources;
use crate::tree::{Tree, join};
use crate::{Entry, Error, lock};

const BUFFER_BYTES: usize = 64 << 10;
/// A log may hold this many records, besides two for each entry, before a new one is worth its cost.
const SLACK_RECORDS: usize = 50_000;
/// A log in use keeps all that it names, so it may add only this fraction of the store's cap.
const CAP_SHARE: u64 = 8;

/// Where a recording's baseline is kept. It stays valid until the log is collected.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bookmark {
    log: u64,
    length: u64,
    /// The hash of the log up to that length.
    digest: String,
}

#[derive(Serialize, Deserialize)]
pub enum Record<'a> {
    Workdir(&'a [u8]),
    Rules(Box<Sources>),
    Set(&'a [u8], Option<Entry>),
}

/// Keeps a log from collection.
pub type Pin = Arc<()>;

pub struct Log {
    store: Arc<Store>,
    number: u64,
    file: File,
    pub pin: Pin,
    buffer: Vec<u8>,
    hasher: blake3::Hasher,
    records: usize,
    /// The size of the contents that later records have replaced.
    replaced_bytes: u64,
}

/// What a bookmark points to.
pub struct Baseline {
    pub workdir: PathBuf,
    pub sources: Sources,
    pub tree: Tree,
    pub _pin: Pin,
}

impl Log {
    /// Starts a log with all that the tree holds. The caller has a lease.
    pub fn create(store: &Arc<Store>, workdir: &Path, tree: &Tree) -> Result<Log, Error> {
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
        let (store, hasher) = (Arc::clone(store), blake3::Hasher::new());
        let mut log = Log {
            store,
            number,
            file,
            pin,
            buffer: Vec::new(),
            hasher,
            records: 0,
            replaced_bytes: 0,
        };
        let mut result = log.write(&Record::Workdir(workdir.as_os_str().as_bytes()));
        tree.walk(|path, folder| {
            let files = folder.files.iter().map(|(name, entry)| (name, *entry));
            let folders =
                folder.folders.iter().map(|(name, child)| (name, Entry::folder(child.mode)));
            for (name, entry) in files.chain(folders) {
                // A collection that is under way has not seen this log, and must spare what it names.
                log.store.has(&entry);
                if result.is_ok() {
                    result = log.write(&Record::Set(&join(path, name), Some(entry)));
                }
            }
        });
        result.map(|()| log)
    }

    /// The entry before is written too, since its blob may just have moved from git to the store.
    pub fn edit(
        &mut self,
        path: &[u8],
        before: Option<Entry>,
        after: Option<Entry>,
    ) -> Result<(), Error> {
        if let Some(entry) = before.filter(|entry| !entry.is_folder()) {
            self.replaced_bytes = self.replaced_bytes.saturating_add(if self.store.has(&entry) {
                entry.size
            } else {
                0
            });
            self.write(&Record::Set(path, before))?;
        }
        self.write(&Record::Set(path, after))
    }

    pub fn write(&mut self, record: &Record) -> Result<(), Error> {
        let start = self.buffer.len();
        self.buffer.extend([0; 4]);
        self.buffer = postcard::to_extend(record, std::mem::take(&mut self.buffer))
            .expect("a vector takes any record");
        let length = (self.buffer.len() - start - 4) as u32;
        self.buffer[start..start + 4].copy_from_slice(&length.to_le_bytes());
        self.records += 1;
        if self.buffer.len() >= BUFFER_BYTES { self.flush() } else { Ok(()) }
    }

    pub fn flush(&mut self) -> Result<(), Error> {
        self.file.write_all(&self.buffer).map_err(|cause| self.failure(cause))?;
        self.hasher.update(&self.buffer);
        self.store.used_bytes.fetch_add(self.buffer.len() as u64, Ordering::Relaxed);
        self.buffer.clear();
        Ok(())
    }

    pub fn bookmark(&mut self) -> Result<Bookmark, Error> {
        self.flush()?;
        // The time of its last use decides when a log is collected.
        self.file.set_modified(SystemTime::now()).map_err(|cause| self.failure(cause))?;
        Ok(Bookmark { log: self.number, length: self.hasher.count(), digest: digest(&self.hasher) })
    }

    pub fn is_outgrown(&self, tree: &Tree) -> bool {
        self.records > 2 * tree.counts.entries + SLACK_RECORDS
            || self.replaced_bytes > self.store.cap / CAP_SHARE
    }

    fn failure(&self, cause: io::Error) -> Error {
        Error::io("write", &self.store.log_path(self.number))(cause)
    }
}

impl Store {
    pub fn baseline(&self, bookmark: &Bookmark) -> Result<Baseline, Error> {
        let _pin = self.pin(bookmark.log);
        let (mut workdir, mut sources, mut tree) =
            (PathBuf::new(), Sources::default(), Tree::default());
        let read = self.read_log(bookmark.log, bookmark.length, |record| match record {
            Record::Workdir(path) => workdir = OsStr::from_bytes(path).into(),
            Record::Rules(found) => sources = *found,
            // Only damage breaks the order of records, and the digest shows that.
            Record::Set(path, entry) => _ = tree.replay(path, entry),
        });
        match read {
            Ok(found) if found == bookmark.digest => Ok(Baseline { workdir, sources, tree, _pin }),
            Err(cause) if cause.kind() != ErrorKind::NotFound => {
                Err(Error::io("read", &self.log_path(bookmark.log))(cause))
            }
            Ok(_) | Err(_) => Err(Error::BaselineLost),
        }
    }

    /// Visits the whole records among a log's first bytes, and returns their digest.
    pub(super) fn read_log(
        &self,
        number: u64,
        length: u64,
        mut visit: impl FnMut(Record),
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
