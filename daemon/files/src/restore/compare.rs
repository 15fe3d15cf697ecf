//! Tells whether a file holds what an entry describes.

use std::io::{self, Read};
use std::path::Path;

use cavvy_beneath as beneath;
use rustix::fs::{FileType, Statx};

use crate::git::Objects;
use crate::place::{NameInFolder, PathResolver};
use crate::reader::hash_blocks;
use crate::sparse::same_bytes;
use crate::store::Stored;
use crate::{Content, FileState};

/// A key that is equal for files with the same contents, as far as their hashes or statuses tell.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum ContentKey {
    Hash(Content, u32),
    /// A rename changes `ctime`, so it has no part in this.
    Status {
        identity: u64,
        size: u64,
        mtime: i64,
    },
}

impl ContentKey {
    pub fn of(entry: &FileState) -> ContentKey {
        match entry.content {
            Content::Hashed(_) | Content::Large(_) => {
                ContentKey::Hash(entry.content, entry.file_type().as_raw_mode())
            }
            Content::Unknown | Content::Git(_) | Content::Hidden | Content::Stamped(_) => {
                ContentKey::by_status(entry)
            }
        }
    }

    pub fn by_status(entry: &FileState) -> ContentKey {
        ContentKey::Status { identity: entry.identity, size: entry.size, mtime: entry.mtime }
    }
}

/// The mode that a restored file gets, which is never setuid or setgid.
pub fn safe_mode(entry: &FileState) -> u32 {
    entry.mode & !0o6000
}

pub fn has_mode(status: &Statx, entry: &FileState) -> bool {
    [entry.mode, safe_mode(entry)].contains(&status.stx_mode.into())
}

impl PathResolver {
    /// Whether the file or link has the entry's mode and contents.
    pub fn matches(&self, place: &NameInFolder, status: &Statx, entry: &FileState) -> bool {
        has_mode(status, entry) && self.resembles(place, status, entry)
    }

    /// As [`Self::holds`], but it may also be a copy that a restore has made, with the same size and time. That is
    /// enough for a file that is to be moved or replaced, since neither loses it.
    pub fn resembles(&self, place: &NameInFolder, status: &Statx, entry: &FileState) -> bool {
        self.compare(place, status, entry)
            .unwrap_or_else(|| FileState::new(status).mtime == entry.mtime)
    }

    /// Whether the file or link has the entry's contents. Where they cannot be hashed, its status decides.
    pub fn holds(&self, place: &NameInFolder, status: &Statx, entry: &FileState) -> bool {
        let found = FileState::new(status);
        let identity = if self.is_overlay() { entry.identity } else { found.identity };
        self.compare(place, status, entry)
            .unwrap_or_else(|| entry.same_version(&FileState { identity, ..found }))
    }

    /// `None` if neither a hash nor a stored copy can tell.
    fn compare(&self, place: &NameInFolder, status: &Statx, entry: &FileState) -> Option<bool> {
        let found = FileState::new(status);
        let is_link = found.file_type() == FileType::Symlink;
        // Some file systems give a link a size that is not its target's.
        if found.file_type() != entry.file_type() || (found.size != entry.size && !is_link) {
            return Some(false);
        }
        match entry.content {
            Content::Hashed(hash) => plain_hash(place, &found).map(|found| found == hash),
            Content::Large(hash) => block_hash(place).map(|found| found == hash),
            Content::Git(oid) => bytes(self, place, status).map(|all| Objects::is_blob(&all, &oid)),
            Content::Unknown | Content::Stamped(_) if found.same_status(entry) => Some(true),
            Content::Unknown | Content::Stamped(_) => equals_kept(self, place, entry),
            Content::Hidden => None,
        }
    }
}

/// Whether the file begins with the entry's contents, and goes on.
pub fn begins_with(place: &NameInFolder, status: &Statx, entry: &FileState) -> bool {
    let hash = || {
        let (file, _) = place.open().ok()?;
        Some(blake3::Hasher::new().update_reader(file.take(entry.size)).ok()?.finalize().into())
    };
    status.stx_size > entry.size && hash().map(Content::Hashed) == Some(entry.content)
}

fn bytes(resolver: &PathResolver, place: &NameInFolder, status: &Statx) -> Option<Vec<u8>> {
    if beneath::file_type(status) == FileType::Symlink {
        return place.target().ok();
    }
    beneath::read(&place.folder, &place.name, resolver.shared.limits.file_bytes.into()).ok()
}

fn equals_kept(resolver: &PathResolver, place: &NameInFolder, entry: &FileState) -> Option<bool> {
    let Stored::File(kept) = resolver.shared.store.get(entry)? else { return None };
    same_bytes([&place.open().ok()?.0, &kept], entry.size).ok()
}

/// Compares with a source directly, for contents that have no hash.
pub fn equals_source(place: &NameInFolder, source: &Path) -> io::Result<bool> {
    let (source, status, _override) = NameInFolder::source(source)?;
    if beneath::file_type(&status) == FileType::Symlink {
        return Ok(source.target()? == place.target()?);
    }
    let (a, a_status) = place.open()?;
    let (b, size) = (source.open()?.0, status.stx_size);
    Ok(a_status.stx_size == size && same_bytes([&a, &b], size)?)
}

fn plain_hash(place: &NameInFolder, found: &FileState) -> Option<blake3::Hash> {
    if found.file_type() == FileType::Symlink {
        return Some(blake3::hash(&place.target().ok()?));
    }
    let (file, _) = place.open().ok()?;
    Some(blake3::Hasher::new().update_reader(file.take(found.size + 1)).ok()?.finalize())
}

fn block_hash(place: &NameInFolder) -> Option<[u8; 32]> {
    let (file, status) = place.open().ok()?;
    hash_blocks(&file, &status).ok()
}
