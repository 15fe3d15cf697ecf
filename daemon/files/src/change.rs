//! What a recording reports.

use std::path::PathBuf;

use crate::store::log::Log;
use crate::store::turns::TurnEdit;
use crate::{FileState, FolderCount, RecoveryPoint};

/// One item of a recording's live stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Update {
    /// The baseline is taken and the watch is complete.
    Ready(RecoveryPoint),
    /// A change since the recording last reported that path.
    Change(Change),
    Notice(Notice),
}

/// A remark for the user.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    /// `scanning`, `rescan`, `unreadable`, `moved`, `not_kept` or `store_full`.
    pub code: &'static str,
    pub message: String,
}

/// The result of a finished recording. Until it is dropped, the turn can still be recovered after a crash.
#[derive(Default)]
pub struct Outcome {
    /// The live changes and notices that `next` had not yet returned.
    pub late: Vec<Update>,
    /// The net changes to ordinary files and links, sorted by the bytes of their paths.
    pub files: Vec<Change>,
    /// The other folders in which files changed, in the same order.
    pub folders: Vec<FolderCount>,
    /// The folders whose files are not listed, in the same order.
    pub skipped: Vec<PathBuf>,
    /// What someone else changed meanwhile, in the same order.
    pub outside: Vec<PathBuf>,
    /// The changed files that an undo cannot put back.
    pub unrestorable: Vec<PathBuf>,
    /// The files that a process can still write.
    pub held: Vec<PathBuf>,
    /// Some of the files were changed by someone else too.
    pub contested: bool,
    /// Nothing is known of who made the changes.
    pub unattributed: bool,
    pub(crate) edits: Vec<TurnEdit>,
    pub(crate) logs: Vec<Log>,
}

/// A change to a file or a symbolic link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// The path from the workdir.
    pub path: PathBuf,
    pub kind: ChangeKind,
    /// `st_mode`. For a deleted file, its last.
    pub mode: u32,
    /// For a deleted file, its last.
    pub size: u64,
    pub diff: Diff,
    /// What was at `path`, or at `from` for a rename.
    pub before: Option<Box<FileState>>,
    /// What is at `path` now.
    pub after: Option<Box<FileState>>,
}

/// What happened to a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ChangeKind {
    Created,
    Modified,
    Deleted,
    /// `from` is gone, and nothing was at the new path before.
    Renamed {
        from: PathBuf,
    },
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
    /// A watch was told to make none.
    NotAsked,
}

impl Outcome {
    /// Whether anything changed, if only a folder.
    pub fn has_changes(&self) -> bool {
        !self.edits.is_empty()
    }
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
            Omitted::NotAsked => "not_asked",
        }
    }
}
