//! Puts contents into the store, and finds them again.
//!
//! A pack holds three kinds of record: bytes under their hash, the list of a file's pieces, and the hash of the file
//! that had a certain stamp.

use std::fs::File;
use std::io::{self, Cursor, ErrorKind, Read};

use cavvy_beneath as beneath;
use rustix::fs::FileType;

use super::Store;
use super::pack::{self, Key};
use super::room::StorePurpose;
use crate::file_state::Stamp;
use crate::place::{ModeOverride, NameInFolder};
use crate::{Content, FileState};

/// A larger file is stored in pieces, which it shares with its other versions.
const UNSPLIT_BYTES: usize = 64 << 10;
const MAX_PIECE_BYTES: usize = 256 << 10;
const MIN_PIECE_BYTES: usize = 1 << 10;

/// How a file may be kept. A link is safe only for one that is about to lose its last name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeepMethod {
    Copy,
    CopyOrLink,
    LinkOrCopy,
    /// It is copied only if nothing has to be evicted for it.
    CopyIfRoomy,
}

/// How a file was stored.
pub enum KeptAs {
    Already,
    Packed,
    Copied,
    Linked,
}

/// Why a file could not be stored.
pub enum KeepError {
    NoRoom,
    Failed(io::Error),
}

/// Contents from the store: in memory if they were packed, and otherwise as an open file.
pub enum Stored {
    Bytes(Vec<u8>),
    File(File),
}

impl Store {
    /// Stores bytes that only a diff needs, unless room is short.
    pub fn put(&self, hash: &[u8; 32], bytes: &[u8]) -> bool {
        self.has_hash(hash) || self.pack(hash, bytes, StorePurpose::Diff).is_ok()
    }

    /// Stores the file or link that an entry describes, under the entry's stamp.
    pub fn keep(
        &self,
        place: &NameInFolder,
        entry: &FileState,
        method: KeepMethod,
    ) -> Result<KeptAs, KeepError> {
        let Some(stamp) = entry.content.stamp() else { return Ok(KeptAs::Already) };
        if self.claim(&stamp) || self.has_hash_of(&stamp) {
            return Ok(KeptAs::Already);
        }
        let copy = |purpose| self.copy(place, entry, &stamp, purpose);
        let link = |_| self.link(place, &stamp);
        match method {
            KeepMethod::CopyIfRoomy => copy(StorePurpose::Diff),
            KeepMethod::Copy => copy(StorePurpose::Undo),
            _ if entry.file_type() == FileType::Symlink => copy(StorePurpose::Undo),
            KeepMethod::CopyOrLink => {
                copy(StorePurpose::Diff).or_else(link).or_else(|_| copy(StorePurpose::Undo))
            }
            KeepMethod::LinkOrCopy => {
                self.link(place, &stamp).or_else(|_| copy(StorePurpose::Undo))
            }
        }
    }

    /// Notes what a file with this stamp held, for an entry that knows only the stamp.
    pub fn note_hash(&self, stamp: &Stamp, hash: &[u8; 32]) -> bool {
        self.append(pack::key(stamp), hash).is_ok()
    }

    /// The entry with its hash, if the store knows it.
    pub fn resolve(&self, entry: FileState) -> FileState {
        match entry.content {
            Content::Stamped(_) | Content::Unknown | Content::Large(_) if !entry.is_folder() => {
                let hash = entry.stamps().find_map(|stamp| self.hash_of(&stamp));
                hash.map_or(entry, |hash| FileState { content: Content::Hashed(hash), ..entry })
            }
            _ => entry,
        }
    }

    /// Whether the entry's bytes are kept. Asking counts as a use.
    pub fn has(&self, entry: &FileState) -> bool {
        match entry.content {
            Content::Hidden => false,
            Content::Hashed(hash) if entry.size == 0 || self.has_hash(&hash) => true,
            _ => {
                entry.stamps().any(|stamp| self.whole(&stamp).is_some() || self.has_hash_of(&stamp))
            }
        }
    }

    /// Whether it stands for the start of a large file that has grown, of which only the hash is known.
    pub fn is_start_only(&self, entry: &FileState) -> bool {
        matches!(entry.content, Content::Hashed(_))
            && entry.size > self.file_bytes
            && !self.has(entry)
    }

    /// Packed contents are verified.
    pub fn get(&self, entry: &FileState) -> Option<Stored> {
        let packed = |hash| if entry.size == 0 { Some(Vec::new()) } else { self.unpack(&hash) };
        let by_stamp = |stamp| match self.hash_of(&stamp).and_then(packed) {
            Some(bytes) => Some(Stored::Bytes(bytes)),
            None => self.open_whole(&stamp).map(Stored::File),
        };
        match entry.content {
            Content::Hidden => None,
            Content::Hashed(hash) => {
                packed(hash).map(Stored::Bytes).or_else(|| entry.stamps().find_map(by_stamp))
            }
            _ => entry.stamps().find_map(by_stamp),
        }
    }

    /// All of the bytes, whose size the caller has checked.
    pub fn contents(&self, entry: &FileState) -> Option<Vec<u8>> {
        match self.get(entry)? {
            Stored::Bytes(bytes) => Some(bytes),
            Stored::File(file) => beneath::read_up_to(file, entry.size).ok(),
        }
    }

    /// The keys of all that holds an entry's bytes, whether the store has them or not.
    pub(super) fn keys(&self, entry: &FileState) -> Vec<Key> {
        if entry.is_folder() || entry.is_secret() {
            return Vec::new();
        }
        let mut keys: Vec<_> = entry.stamps().map(|stamp| pack::key(&stamp)).collect();
        let hashes = match entry.content {
            Content::Hashed(hash) => vec![hash],
            _ => keys.iter().filter_map(|key| self.peek(key)?.try_into().ok()).collect(),
        };
        for hash in hashes {
            keys.push(pack::key(&hash));
            if entry.size > UNSPLIT_BYTES as u64 {
                keys.extend(self.peek(&list_key(&hash)).unwrap_or_default().as_chunks().0);
                keys.push(list_key(&hash));
            }
        }
        keys
    }

    fn copy(
        &self,
        place: &NameInFolder,
        entry: &FileState,
        stamp: &Stamp,
        purpose: StorePurpose,
    ) -> Result<KeptAs, KeepError> {
        let bytes = if entry.file_type() == FileType::Symlink {
            place.target().map_err(KeepError::from_errno)?
        } else {
            let opened = place.open().or_else(|_| {
                let (handle, status) = place.handle()?;
                let _override = ModeOverride::take(&handle, &status, 0o400);
                place.open()
            });
            let (file, status) = opened.map_err(KeepError::from_errno)?;
            if entry.size > self.file_bytes {
                return self.copy_whole(&file, &status, stamp, purpose);
            }
            beneath::read_up_to(file, entry.size)?
        };
        let hash = blake3::hash(&bytes).into();
        if !self.has_hash(&hash) {
            self.pack(&hash, &bytes, purpose)?;
        }
        if self.note_hash(stamp, &hash) { Ok(KeptAs::Packed) } else { Err(KeepError::NoRoom) }
    }

    fn pack(&self, hash: &[u8; 32], bytes: &[u8], purpose: StorePurpose) -> Result<(), KeepError> {
        let add = |key, bytes: &[u8]| match self.place(&key) {
            Some(_) => Ok(()),
            None if self.find_room(bytes.len() as u64, purpose) => Ok(self.append(key, bytes)?),
            None => Err(KeepError::NoRoom),
        };
        match bytes.len() {
            0 => Ok(()),
            1..=UNSPLIT_BYTES => add(pack::key(hash), bytes),
            _ => {
                let mut list = Vec::new();
                for piece in pieces(bytes) {
                    let key = pack::key(blake3::hash(piece).as_bytes());
                    add(key, piece)?;
                    list.extend(key);
                }
                add(list_key(hash), &list)
            }
        }
    }

    fn unpack(&self, hash: &[u8; 32]) -> Option<Vec<u8>> {
        let is_right = |key: &Key, bytes: &[u8]| blake3::hash(bytes).as_bytes().starts_with(key);
        let verified = |key: &Key| {
            let bytes = self.fetch(key)?;
            // A damaged copy is forgotten, so that the same bytes can be stored again.
            if is_right(key, &bytes) { Some(bytes) } else { self.forget(key).and(None) }
        };
        let bytes = verified(&pack::key(hash)).or_else(|| {
            let list = self.fetch(&list_key(hash))?;
            let whole = list.as_chunks().0.iter().map(verified).collect::<Option<Vec<_>>>();
            whole.map(|pieces| pieces.concat()).or_else(|| self.forget(&list_key(hash)).and(None))
        })?;
        (blake3::hash(&bytes) == *hash).then_some(bytes)
    }

    fn has_hash(&self, hash: &[u8; 32]) -> bool {
        let has_pieces = || {
            let list = self.fetch(&list_key(hash));
            list.is_some_and(|list| list.as_chunks().0.iter().all(|key| self.place(key).is_some()))
        };
        self.place(&pack::key(hash)).is_some() || blake3::hash(b"") == *hash || has_pieces()
    }

    fn has_hash_of(&self, stamp: &Stamp) -> bool {
        self.hash_of(stamp).is_some_and(|hash| self.has_hash(&hash))
    }

    fn hash_of(&self, stamp: &Stamp) -> Option<[u8; 32]> {
        self.fetch(&pack::key(stamp))?.try_into().ok()
    }

    /// Reads a record, which counts as a use.
    fn fetch(&self, key: &Key) -> Option<Vec<u8>> {
        self.place(key).and_then(|_| self.peek(key))
    }

    /// Reads a record, which does not count as a use.
    fn peek(&self, key: &Key) -> Option<Vec<u8>> {
        let place = || self.with_slots(|slots, _| slots.packed.get(key).map(|slot| slot.place));
        loop {
            let known = place()?;
            match known.read(&self.packs()) {
                Ok(bytes) => return Some(bytes),
                // A collection moved it meanwhile.
                Err(_) if place() != Some(known) => {}
                Err(cause)
                    if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) =>
                {
                    return self.forget(key).and(None);
                }
                Err(_) => return None,
            }
        }
    }

    pub(super) fn forget(&self, key: &Key) -> Option<()> {
        self.with_slots(|slots, _| slots.packed.remove(key)).map(drop)
    }
}

impl Stored {
    pub fn into_reader(self, size: u64) -> Box<dyn Read> {
        match self {
            Stored::Bytes(bytes) => Box::new(Cursor::new(bytes)),
            Stored::File(file) => Box::new(file.take(size)),
        }
    }
}

impl KeepError {
    pub(super) fn from_errno(errno: rustix::io::Errno) -> KeepError {
        io::Error::from(errno).into()
    }
}

impl From<io::Error> for KeepError {
    fn from(cause: io::Error) -> KeepError {
        match cause.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => KeepError::NoRoom,
            _ => KeepError::Failed(cause),
        }
    }
}

/// Each piece is as long as the largest power of two that fits, so an append changes only the last few.
fn pieces(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = 1 << bytes.len().checked_ilog2()?;
        let length =
            if length < MIN_PIECE_BYTES { bytes.len() } else { length.min(MAX_PIECE_BYTES) };
        bytes.split_off(..length)
    })
}

fn list_key(hash: &[u8; 32]) -> Key {
    pack::key(&blake3::derive_key("cavvy list of pieces", hash))
}
