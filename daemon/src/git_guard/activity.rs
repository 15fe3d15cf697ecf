//! What a session's sandboxes have done in git's folders, as their writes show.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;

use super::index_marks::IndexMarks;

/// The most refused paths and tags that are remembered in a turn.
pub const MAX_REMEMBERED: usize = 32;

/// It is shared by a session's write guards and its turns, since a turn may start a second sandbox.
#[derive(Default)]
pub struct GitActivity {
    /// The state files of unfinished commands that were written in any turn. One may still be open.
    pub(super) state_files: Mutex<BTreeSet<PathBuf>>,
    pub(super) turn: Mutex<TurnActivity>,
    /// Present during a turn whose commits have to leave some files alone.
    pub(super) marks: Mutex<Option<IndexMarks>>,
    /// Set while a sandbox runs between turns. Nothing would check what it then left in git's folder.
    pub is_between_turns: AtomicBool,
}

/// What has happened since the last turn ended.
#[derive(Default)]
pub struct TurnActivity {
    /// The protected paths that a sandbox tried to create.
    pub refused: BTreeSet<PathBuf>,
    /// Present once git has written a commit's message.
    pub first_message: Option<Base>,
    /// Whether a reference has moved since then.
    pub has_committed: bool,
    pub tags: BTreeSet<PathBuf>,
}

/// The commit that was checked out at some moment, if that is known.
pub struct Base(pub Option<String>);
