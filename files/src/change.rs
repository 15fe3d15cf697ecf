//! What a recording reports.

use std::path::PathBuf;

use crate::{Bookmark, Entry};

/// One step of a recording.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Update {
    /// The baseline is taken and the watch is complete.
    Ready(Bookmark),
    /// A change since the recording last reported that path.
    Change(Change),
    Notice(Notice),
}

/// A remark for the user.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    /// `scanning`, `rescan`, `unreadable` or `store_full`.
    pub code: &'static str,
    pub message: String,
}

/// The end of a recording.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// The live changes and notices that `next` had not yet returned.
    pub late: Vec<Update>,
    /// The net changes to files and links, sorted by the bytes of their paths.
    pub files: Vec<Change>,
    /// The net changes to folders, empty ones included, in the same order.
    pub folders: Vec<FolderChange>,
    /// The folders that were not entered, in the same order.
    pub skipped: Vec<PathBuf>,
}

/// A change to a file or a symbolic link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// The path from the workdir.
    pub path: PathBuf,
    pub kind: Kind,
    /// `st_mode`. For a deleted file, its last.
    pub mode: u32,
    /// For a deleted file, its last.
    pub size: u64,
    pub diff: Diff,
    /// What was at `path`, or at `from` for a rename.
    pub before: Option<Entry>,
    /// What is at `path` now.
    pub after: Option<Entry>,
    /// Whether the store has all that is needed to take the change back.
    pub restorable: bool,
}

/// What happened to a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Created,
    Modified,
    Deleted,
    /// `from` is gone, and nothing was at the new path before.
    Renamed {
        from: PathBuf,
    },
}

/// A folder that was created, removed or given another mode.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FolderChange {
    pub path: PathBuf,
    /// `st_mode` at the baseline, if the folder existed.
    pub before: Option<u32>,
    /// `st_mode` now, if the folder exists.
    pub after: Option<u32>,
}

/// A patch in git's format, or why there is none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Diff {
    /// Empty if only permission bits changed that git does not record.
    Text(String),
    Omitted(Omitted),
}

/// Why a change has no diff.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Omitted {
    /// One side holds a NUL or is not UTF-8.
    Binary,
    /// One side, or the diff itself, is too large.
    TooLarge,
    /// One side could not be read.
    Unreadable,
    /// The store was full, or the outcome's allowance for diffs was spent.
    Limit,
    /// One side is a secret.
    Hidden,
}

impl Omitted {
    /// The word that the API uses.
    pub fn as_str(self) -> &'static str {
        match self {
            Omitted::Binary => "binary",
            Omitted::TooLarge => "too_large",
            Omitted::Unreadable => "unreadable",
            Omitted::Limit => "limit",
            Omitted::Hidden => "hidden",
        }
    }
}
