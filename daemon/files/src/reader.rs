//! Reads and hashes one file, and stores its contents for diffs.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;

use cavvy_beneath as beneath;
use cavvy_beneath::paths::{as_path, split};
use rustix::fs::{FileType, SeekFrom, Statx};
use rustix::io::Errno;

use crate::diff::MAX_SIDE_BYTES;
use crate::git::{CleanFiles, Objects};
use crate::hidden::HiddenPaths;
use crate::store::Store;
use crate::{Content, FileState, Shared, WatchFilter};

/// A file with more data than this, holes apart, is not hashed.
const MAX_HASHED_BYTES: u64 = 1 << 30;
const BLOCK_BYTES: u64 = 64 << 10;

/// The most that a watch copies at its start, so as to have the earlier side of a diff.
const MAX_AHEAD_BYTES: u64 = 64 << 20;

/// How much of a file a [`FileReader`] reads and stores.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReadDepth {
    Status,
    Hashed,
    /// It is hashed, and stored if there is room.
    Stored,
    /// It is stored only if a diff can show it, and within an allowance. Otherwise it is not read.
    Ahead,
}

/// Reads files for one pass over a tree.
pub struct FileReader<'a> {
    pub store: &'a Store,
    pub hidden: &'a HiddenPaths,
    pub file_bytes: u64,
    pub reading: ReadDepth,
    /// If present, only these files are read.
    pub selection: Option<&'a WatchFilter>,
    ahead_bytes: u64,
    /// Writers are running, so a large file is likely to change again: the work on it is put off.
    pub live: bool,
    /// Present in a first scan of a repository.
    pub clean: Option<CleanFiles>,
    /// The repository, once it has been asked for.
    pub objects: Option<Option<Objects>>,
    pub deferred: Vec<Vec<u8>>,
    pub store_full: bool,
    /// How many files it has had to open.
    pub opened: usize,
}

impl<'a> FileReader<'a> {
    pub fn new(shared: &'a Shared, hidden: &'a HiddenPaths) -> FileReader<'a> {
        FileReader {
            store: &shared.store,
            hidden,
            file_bytes: shared.limits.file_bytes.into(),
            reading: ReadDepth::Stored,
            selection: None,
            ahead_bytes: 0,
            live: false,
            clean: None,
            objects: None,
            deferred: Vec::new(),
            store_full: false,
            opened: 0,
        }
    }

    /// The entry for a file or link, or nothing if it has gone. `old` gains its hash if the bytes show it.
    pub fn examine(
        &mut self,
        folder: BorrowedFd,
        path: &[u8],
        status: &Statx,
        old: Option<&mut FileState>,
    ) -> Result<Option<FileState>, Errno> {
        let name = split(path).1;
        let mut entry = FileState::new(status);
        // A recovery knows the patterns alone, and the other names of secrets only from the index.
        if self.hidden.secrets.has_file(path) || old.as_ref().is_some_and(|old| old.is_secret()) {
            return Ok(Some(FileState { content: Content::Hidden, racy: false, ..entry }));
        }
        if self.reading == ReadDepth::Status
            || self.selection.is_some_and(|it| !it.selects(as_path(path)))
        {
            return Ok(Some(FileState { racy: false, ..entry }));
        }
        let bytes = if entry.file_type() == FileType::Symlink {
            match rustix::fs::readlinkat(folder, name, Vec::new()) {
                Ok(target) => target.into_bytes(),
                Err(errno) => return unread(entry, errno),
            }
        } else if entry.size == 0 {
            Vec::new()
        } else if entry.size <= self.file_bytes
            && let Some(oid) = self.clean.as_ref().and_then(|clean| clean.blob(path, status))
        {
            return Ok(Some(FileState { content: Content::Git(oid), racy: false, ..entry }));
        } else if self.reading == ReadDepth::Ahead
            && (entry.size > self.file_bytes || self.ahead_bytes > MAX_AHEAD_BYTES)
        {
            return Ok(Some(entry));
        } else {
            let (file, status) = match beneath::open_file(folder, name) {
                Ok((_, status)) if self.hidden.has_file(&status) => return Ok(None),
                // An overlay's whiteout, which has mode 0, may have taken its place.
                Err(Errno::ACCESS) if !is_still_file(folder, name) => return Ok(None),
                Ok(opened) => opened,
                Err(errno) => return unread(entry, errno),
            };
            self.opened += 1;
            entry = FileState::new(&status);
            if self.reading == ReadDepth::Ahead && !begins_as_text(&file) {
                return Ok(Some(entry));
            }
            self.ahead_bytes += entry.size;
            if entry.size > self.file_bytes {
                if self.live {
                    self.deferred.push(path.to_vec());
                } else if let Ok(hash) = hash_blocks(&file, &status) {
                    entry.content = Content::Large(hash);
                }
                return Ok(Some(entry));
            }
            match beneath::read_up_to(file, entry.size) {
                Ok(bytes) => bytes,
                Err(_) => return Ok(Some(entry)),
            }
        };
        entry.size = bytes.len() as u64;
        // A watch has no undo to keep them for.
        entry.content = if self.selection.is_some() && crate::credentials::are_in(path, &bytes) {
            Content::Hidden
        } else if self.live && entry.size > MAX_SIDE_BYTES {
            self.deferred.push(path.to_vec());
            Content::Hashed(blake3::hash(&bytes).into())
        } else {
            self.keep(&bytes)
        };
        if let Some(old) = old
            && matches!(old.content, Content::Git(oid) if old.size == entry.size && Objects::is_blob(&bytes, &oid))
        {
            old.content = self.keep(&bytes);
        }
        Ok(Some(entry))
    }

    /// Moves the blob of a file that has changed to the store, where git cannot prune it.
    pub fn rescue(&mut self, root: Option<BorrowedFd>, old: &mut FileState) {
        if let Content::Git(oid) = old.content
            && let Some(objects) = self.objects.get_or_insert_with(|| Objects::open(root?))
            && let Some(bytes) = objects.file(&oid, old.size)
        {
            old.content = self.keep(&bytes);
        }
    }

    fn keep(&mut self, bytes: &[u8]) -> Content {
        let hash = blake3::hash(bytes).into();
        // No event's diff shows a binary file, and a watch has no other.
        let is_wanted =
            self.reading != ReadDepth::Hashed && (self.selection.is_none() || !bytes.contains(&0));
        self.store_full |= is_wanted && !self.store.put(&hash, bytes);
        Content::Hashed(hash)
    }
}

fn begins_as_text(file: &File) -> bool {
    let mut head = [0; 1024];
    file.read_at(&mut head, 0).is_ok_and(|length| !head[..length].contains(&0))
}

fn is_still_file(folder: BorrowedFd, name: &[u8]) -> bool {
    match beneath::status(folder, name) {
        Ok(status) => beneath::file_type(&status) == FileType::RegularFile,
        Err(errno) => !beneath::is_gone(errno),
    }
}

fn unread(entry: FileState, errno: Errno) -> Result<Option<FileState>, Errno> {
    match errno {
        _ if beneath::is_exhaustion(errno) => Err(errno),
        // It was removed, or swapped for another type of file, which the next pass finds.
        Errno::NOENT | Errno::LOOP | Errno::INVAL | Errno::NXIO => Ok(None),
        Errno::ACCESS => Ok(Some(entry)),
        // The cause may pass, as a lease does, so the next look tries again.
        _ => Ok(Some(FileState { racy: true, ..entry })),
    }
}

/// Hashes the blocks that are not zero, so that holes cost nothing and do not matter.
pub fn hash_blocks(file: &File, status: &Statx) -> io::Result<[u8; 32]> {
    let too_large = || io::Error::from(io::ErrorKind::FileTooLarge);
    if status.stx_blocks.saturating_mul(512) > MAX_HASHED_BYTES {
        return Err(too_large());
    }
    let mut hasher = blake3::Hasher::new();
    hasher.update(&status.stx_size.to_le_bytes());
    let (mut buffer, zeros) = (vec![0; BLOCK_BYTES as usize], vec![0; BLOCK_BYTES as usize]);
    let mut offset = 0;
    for _ in 0..=MAX_HASHED_BYTES / BLOCK_BYTES {
        offset = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
            Ok(data) if data < status.stx_size => data - data % BLOCK_BYTES,
            Ok(_) | Err(Errno::NXIO) => return Ok(hasher.finalize().into()),
            Err(errno) => return Err(errno.into()),
        };
        let block = &mut buffer[..BLOCK_BYTES.min(status.stx_size - offset) as usize];
        file.read_exact_at(block, offset)?;
        if *block != zeros[..block.len()] {
            hasher.update(&offset.to_le_bytes()).update(block);
        }
        offset += BLOCK_BYTES;
    }
    Err(too_large())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_hashed_if_it_has_up_to_1_gib_of_data() {
        let file = tempfile::tempfile().unwrap();
        let is_hashed = |blocks| {
            let mut status = beneath::status(&file, b"").unwrap();
            status.stx_blocks = blocks;
            hash_blocks(&file, &status).is_ok()
        };
        assert_eq!([(1 << 30) / 512, (1 << 30) / 512 + 1].map(is_hashed), [true, false]);
    }
}
