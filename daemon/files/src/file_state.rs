//! The state of one file, link or folder at one moment.

use std::time::{Duration, SystemTime};

use rustix::fs::{FileType, Statx, StatxFlags, StatxTimestamp};
use serde::{Deserialize, Serialize};

/// More than the kernel's clock tick, within which two writes can get the same time.
const FINE_TICK: Duration = Duration::from_millis(25);
/// The tick of file systems that store no fractions of a second.
const COARSE_TICK: Duration = Duration::from_secs(2);

/// The metadata of a file, link or folder at one moment, and what identifies its contents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileState {
    /// `st_mode`.
    pub mode: u32,
    pub size: u64,
    pub content: Content,
    /// The time of the last write, in nanoseconds since 1970.
    pub mtime: i64,
    /// The time of the last change of any kind, which no program can set.
    pub ctime: i64,
    pub(crate) identity: u64,
    /// The file was read so soon after a write that another write could have left its times as they are.
    pub(crate) racy: bool,
    /// The file has other names, through which it can change without an event for this one.
    pub(crate) linked: bool,
}

/// What is at one path before a change, and after it.
pub(crate) type Sides = (Option<FileState>, Option<FileState>);

/// A hash of a file's identity, size and times. It names the bytes that the file had then, without reading
/// them.
pub type Stamp = [u8; 32];

/// What identifies a file's bytes, or a link's target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Content {
    /// It was not read. Only its times tell whether it changed.
    #[default]
    Unknown,
    /// Its BLAKE3 hash, under which the store has it if there was room.
    Hashed([u8; 32]),
    /// A hash of its blocks that are not zero. It is too large for a pack.
    Large([u8; 32]),
    /// The name of a blob in the workdir's repository, padded with zeros. When such a file changes, its blob moves
    /// to the store, so a change carries this only if the blob was lost.
    Git([u8; 32]),
    /// It is a secret, and was not read. Only its times tell whether it changed.
    Hidden,
    /// It was not read, and has not been written since it had this stamp, under which the store may have it.
    Stamped(Stamp),
}

impl Content {
    pub(crate) fn stamp(self) -> Option<Stamp> {
        if let Content::Stamped(stamp) = self { Some(stamp) } else { None }
    }
}

impl FileState {
    /// An entry whose content is still to be found. The status must be taken before the file is read.
    pub(crate) fn new(status: &Statx) -> FileState {
        let tick = if status.stx_ctime.tv_nsec == 0 { COARSE_TICK } else { FINE_TICK };
        let settled = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(tick);
        let ctime = nanoseconds(status.stx_ctime);
        FileState {
            mode: status.stx_mode.into(),
            size: status.stx_size,
            content: Content::Unknown,
            mtime: nanoseconds(status.stx_mtime),
            ctime,
            identity: identity(status),
            racy: i128::from(ctime) >= settled.as_nanos().cast_signed(),
            linked: status.stx_nlink > 1,
        }
    }

    pub(crate) fn folder(mode: u32) -> FileState {
        FileState { mode, ..FileState::default() }
    }

    pub(crate) fn file_type(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub(crate) fn is_folder(&self) -> bool {
        self.file_type() == FileType::Directory
    }

    pub(crate) fn is_secret(&self) -> bool {
        self.content == Content::Hidden
    }

    pub(crate) fn stamp(&self) -> Stamp {
        let parts =
            [self.identity, self.size, self.mtime.cast_unsigned(), self.ctime.cast_unsigned()];
        let mut hasher = blake3::Hasher::new_keyed(b"cavvy: the stamp of a file state");
        hasher.update(parts.map(u64::to_le_bytes).as_flattened()).finalize().into()
    }

    /// The stamps under which the store may have its bytes: the one that it was given, and that of its status.
    pub(crate) fn stamps(&self) -> impl Iterator<Item = Stamp> {
        let (given, own) = (self.content.stamp(), self.stamp());
        given.into_iter().chain((given != Some(own) && self.identity != 0).then_some(own))
    }

    /// Whether it is the same file, with no sign of a write. A move, a link or a new mode leaves none.
    pub(crate) fn same_version(&self, other: &FileState) -> bool {
        (self.identity, self.size, self.mtime) == (other.identity, other.size, other.mtime)
    }

    /// Whether the other may be the same file with more at its end. Only its hash can prove that.
    pub(crate) fn has_grown_into(&self, other: &FileState) -> bool {
        matches!(self.content, Content::Hashed(_))
            && self.identity == other.identity
            && self.size < other.size
    }

    pub(crate) fn same_status(&self, other: &FileState) -> bool {
        let status =
            |entry: &FileState| (entry.identity, entry.size, entry.mtime, entry.ctime, entry.mode);
        status(self) == status(other)
    }

    /// Whether a file with this status is sure to be unchanged, so that it need not be read again.
    pub(crate) fn is_current(&self, status: &Statx) -> bool {
        !self.racy && self.same_status(&FileState::new(status))
    }

    /// Where hashes cannot settle it, any sign of a write counts as a difference.
    pub(crate) fn same_content(&self, other: &FileState) -> bool {
        match (self.content, other.content) {
            (Content::Hashed(a), Content::Hashed(b)) | (Content::Large(a), Content::Large(b)) => {
                a == b
            }
            (Content::Stamped(a), Content::Stamped(b)) if a == b => true,
            _ => (self.is_folder() && other.is_folder()) || self.same_status(other),
        }
    }
}

/// Whether there is nothing to report between the two.
pub(crate) fn alike(one: Option<FileState>, other: Option<FileState>) -> bool {
    match (one, other) {
        (Some(a), Some(b)) => a.mode == b.mode && a.same_content(&b),
        (a, b) => a.is_none() && b.is_none(),
    }
}

/// Whether the two are equal in every field but `racy`.
pub(crate) fn same_but_for_racy(one: Option<FileState>, other: Option<FileState>) -> bool {
    let settled = |entry| FileState { racy: false, ..entry };
    one.map(settled) == other.map(settled)
}

/// Tells one file from another. Inode numbers are reused at once, so the time of birth is mixed in.
pub(crate) fn identity(status: &Statx) -> u64 {
    let has_birth = StatxFlags::from_bits_retain(status.stx_mask).contains(StatxFlags::BTIME);
    let birth = if has_birth { nanoseconds(status.stx_btime).cast_unsigned() } else { 0 };
    let mix =
        |sum: u64, part: u64| (sum ^ part).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
    [status.stx_ino, device(status), birth].into_iter().fold(0, mix)
}

/// The [`identity`] of an open file or folder.
pub(crate) fn identity_of(handle: impl std::os::fd::AsFd) -> rustix::io::Result<u64> {
    cavvy_beneath::status(handle, b"").map(|status| identity(&status))
}

pub(crate) fn device(status: &Statx) -> u64 {
    rustix::fs::makedev(status.stx_dev_major, status.stx_dev_minor)
}

fn nanoseconds(time: StatxTimestamp) -> i64 {
    time.tv_sec.wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec.into())
}

/// The entry, if it is a file or a link.
pub(crate) fn file(entry: Option<FileState>) -> Option<FileState> {
    entry.filter(|entry| !entry.is_folder())
}

/// The entry, if it is a folder.
pub(crate) fn folder(entry: Option<FileState>) -> Option<FileState> {
    entry.filter(FileState::is_folder)
}
