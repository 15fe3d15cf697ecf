//! Tells whether a file holds what an entry describes.

use std::io::{self, Read};
use std::path::Path;

use cavvy_beneath as beneath;
use rustix::fs::{FileType, Statx};

use crate::git::Objects;
use crate::look::hash_blocks;
use crate::place::{Ground, Place};
use crate::sparse::same_bytes;
use crate::store::Stored;
use crate::{Content, Entry};

/// Equal for entries with the same contents, as far as they tell.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Likeness {
    Hash(Content, u32),
    /// A rename changes `ctime`, so it has no part in this.
    Status {
        identity: u64,
        size: u64,
        mtime: i64,
    },
}

impl Likeness {
    pub fn of(entry: &Entry) -> Likeness {
        match entry.content {
            Content::Hashed(_) | Content::Large(_) => {
                Likeness::Hash(entry.content, entry.file_type().as_raw_mode())
            }
            Content::Unknown | Content::Git(_) | Content::Hidden | Content::Stamped(_) => {
                Likeness::by_status(entry)
            }
        }
    }

    pub fn by_status(entry: &Entry) -> Likeness {
        Likeness::Status { identity: entry.identity, size: entry.size, mtime: entry.mtime }
    }
}

/// The mode that a restored file gets, which is never setuid or setgid.
pub fn safe_mode(entry: &Entry) -> u32 {
    entry.mode & !0o6000
}

pub fn has_mode(status: &Statx, entry: &Entry) -> bool {
    [entry.mode, safe_mode(entry)].contains(&status.stx_mode.into())
}

/// Whether the file or link has the entry's mode and contents.
pub fn matches(ground: &Ground, place: &Place, status: &Statx, entry: &Entry) -> bool {
    has_mode(status, entry) && resembles(ground, place, status, entry)
}

/// As [`holds`], but it may also be a copy that a restore has made, with the same size and time. That is enough for a
/// file that is to be moved or replaced, since neither loses it.
pub fn resembles(ground: &Ground, place: &Place, status: &Statx, entry: &Entry) -> bool {
    same_contents(ground, place, status, entry)
        .unwrap_or_else(|| Entry::new(status).mtime == entry.mtime)
}

/// Whether the file or link has the entry's contents. Where they cannot be hashed, its status decides.
pub fn holds(ground: &Ground, place: &Place, status: &Statx, entry: &Entry) -> bool {
    let found = Entry::new(status);
    let identity = if ground.is_overlay() { entry.identity } else { found.identity };
    same_contents(ground, place, status, entry)
        .unwrap_or_else(|| entry.same_version(&Entry { identity, ..found }))
}

fn same_contents(ground: &Ground, place: &Place, status: &Statx, entry: &Entry) -> Option<bool> {
    let found = Entry::new(status);
    let is_link = found.file_type() == FileType::Symlink;
    // Some file systems give a link a size that is not its target's.
    if found.file_type() != entry.file_type() || (found.size != entry.size && !is_link) {
        return Some(false);
    }
    match entry.content {
        Content::Hashed(hash) => plain_hash(place, &found).map(|found| found == hash),
        Content::Large(hash) => block_hash(place).map(|found| found == hash),
        Content::Git(oid) => bytes(ground, place, status).map(|all| Objects::is_blob(&all, &oid)),
        Content::Unknown | Content::Stamped(_) if found.same_status(entry) => Some(true),
        Content::Unknown | Content::Stamped(_) => equals_kept(ground, place, entry),
        Content::Hidden => None,
    }
}

/// Whether the file begins with the entry's contents, and goes on.
pub fn begins_with(place: &Place, status: &Statx, entry: &Entry) -> bool {
    let hash = || {
        let (file, _) = beneath::open_file(&place.folder, &place.name).ok()?;
        Some(blake3::Hasher::new().update_reader(file.take(entry.size)).ok()?.finalize().into())
    };
    status.stx_size > entry.size && hash().map(Content::Hashed) == Some(entry.content)
}

fn bytes(ground: &Ground, place: &Place, status: &Statx) -> Option<Vec<u8>> {
    if beneath::file_type(status) == FileType::Symlink {
        return place.target().ok();
    }
    beneath::read(&place.folder, &place.name, ground.shared.limits.file_bytes.into()).ok()
}

fn equals_kept(ground: &Ground, place: &Place, entry: &Entry) -> Option<bool> {
    let Stored::File(kept) = ground.shared.store.get(entry)? else { return None };
    same_bytes([&beneath::open_file(&place.folder, &place.name).ok()?.0, &kept], entry.size).ok()
}

/// Compares with a source directly, for contents that have no hash.
pub fn equals_source(place: &Place, source: &Path) -> io::Result<bool> {
    let (source, status, _loan) = Place::source(source)?;
    if beneath::file_type(&status) == FileType::Symlink {
        return Ok(source.target()? == place.target()?);
    }
    let (a, a_status) = beneath::open_file(&place.folder, &place.name)?;
    let (b, size) = (beneath::open_file(&source.folder, &source.name)?.0, status.stx_size);
    Ok(a_status.stx_size == size && same_bytes([&a, &b], size)?)
}

fn plain_hash(place: &Place, found: &Entry) -> Option<blake3::Hash> {
    if found.file_type() == FileType::Symlink {
        return Some(blake3::hash(&place.target().ok()?));
    }
    let (file, _) = beneath::open_file(&place.folder, &place.name).ok()?;
    Some(blake3::Hasher::new().update_reader(file.take(found.size + 1)).ok()?.finalize())
}

fn block_hash(place: &Place) -> Option<[u8; 32]> {
    let (file, status) = beneath::open_file(&place.folder, &place.name).ok()?;
    hash_blocks(&file, &status).ok()
}
