//! Runs git for a session: clones a repository, and turns changes into a commit on a branch.
//!
//! git runs only in sandboxes, and a commit takes two. A filter may run what an agent wrote, so `blobs`
//! hashes the files that `changes` has written out where the repository is read-only and there is no
//! network. `tree` and `branch` write to the repository where no file of the workdir exists. `merge`
//! decides what each path gets.

mod blobs;
mod branch;
mod changes;
mod clone;
mod clone_state;
mod commit;
mod git;
mod merge;
mod tree;

use std::time::Duration;

pub use self::changes::Changes;
pub use self::clone::clone;
pub use self::commit::{Commit, Outcome, check_request};

/// How long a clone or a commit may take. A hub waits ten minutes for its runner.
pub const TIME_LIMIT: Duration = Duration::from_secs(9 * 60);
/// What a clone or a commit leaves free on its disk.
const RESERVED_BYTES: u64 = 64 << 20;

fn has_room(folder: &std::path::Path, bytes: u64) -> bool {
    crate::state::free_bytes(folder).is_none_or(|free| free.saturating_sub(bytes) >= RESERVED_BYTES)
}
