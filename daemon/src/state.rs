//! The state folder: what is where in it, and that only one daemon uses it.

use std::fs::{DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail};

use crate::request::{Refusal, SessionId};

const LOCK_POLL: Duration = Duration::from_millis(20);
/// No turn starts with less than this free on the state folder's disk.
const ROOM_TO_START: u64 = 2 << 20;
/// With less than this, a runtime may have failed to write its conversation.
const ROOM_TO_END: u64 = 64 << 10;

/// The daemon's state folder, locked for as long as this lives. It names the paths inside.
#[derive(Debug)]
pub struct State {
    root: PathBuf,
    _lock: File,
}

/// The point in a turn at which free disk space is checked.
#[derive(Debug, Clone, Copy)]
pub enum Moment {
    TurnStart,
    TurnEnd,
}

impl Moment {
    fn has_room(self, free: u64) -> bool {
        free >= match self {
            Self::TurnStart => ROOM_TO_START,
            Self::TurnEnd => ROOM_TO_END,
        }
    }
}

impl State {
    /// Creates and locks the folder. It waits up to `max_wait` for a daemon that is just exiting.
    pub fn open(path: &Path, max_wait: Duration) -> anyhow::Result<Self> {
        let io =
            |error: io::Error| anyhow!("cannot use the state folder {}: {error}", path.display());
        private_folder(path).map_err(io)?;
        let root = path.canonicalize().map_err(io)?;
        let found = root.metadata().map_err(io)?;
        if found.uid() != rustix::process::geteuid().as_raw() || found.mode() & 0o1000 != 0 {
            return Err(io(io::Error::other(
                "it is shared or another user's; name a folder of its own",
            )));
        }
        let lock = File::create(root.join("lock")).map_err(io)?;
        let deadline = Instant::now() + max_wait;
        while let Err(error) = lock.try_lock() {
            match error {
                TryLockError::WouldBlock if Instant::now() < deadline => {
                    std::thread::sleep(LOCK_POLL)
                }
                TryLockError::WouldBlock => bail!(
                    "another cavvyd is using {}; stop it with `cavvy shutdown`, or give this one its own --state-dir",
                    root.display()
                ),
                TryLockError::Error(error) => return Err(io(error)),
            }
        }
        std::fs::set_permissions(&root, std::fs::Permissions::from_mode(0o700)).map_err(io)?;
        let state = Self { root, _lock: lock };
        empty_folder(&state.scratch()).map_err(io)?;
        Ok(state)
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn journal(&self) -> PathBuf {
        self.root.join("journal.sqlite")
    }

    pub fn audit(&self) -> PathBuf {
        self.root.join("audit")
    }

    /// The file tracker's indexes and earlier contents.
    pub fn store(&self) -> PathBuf {
        self.root.join("store")
    }

    /// Since when sandboxes could write to each folder.
    pub fn writable_since(&self) -> PathBuf {
        self.root.join("provenance")
    }

    pub fn runtimes(&self) -> PathBuf {
        self.root.join("runtimes")
    }

    /// Emptied at every start.
    pub fn scratch(&self) -> PathBuf {
        self.root.join("cavvy-scratch")
    }

    /// The files in which a session's runtime keeps its conversation.
    pub fn conversation(&self, session: &SessionId) -> PathBuf {
        self.all_conversations().join(&**session)
    }

    pub fn all_conversations(&self) -> PathBuf {
        self.root.join("conversations")
    }

    /// The session's conversation as it was after each of its turns.
    pub fn earlier_conversations(&self, session: &SessionId) -> PathBuf {
        self.all_earlier_conversations().join(&**session)
    }

    pub fn all_earlier_conversations(&self) -> PathBuf {
        self.root.join("earlier-conversations")
    }

    /// What a session has added to package caches.
    pub fn caches(&self, session: &SessionId) -> PathBuf {
        self.all_caches().join(&**session)
    }

    pub fn all_caches(&self) -> PathBuf {
        self.root.join("caches")
    }

    /// The list of the folders that agents have been given.
    pub fn workdirs(&self) -> PathBuf {
        self.root.join("workdirs")
    }

    /// A runner's key and certificate, and the chunks that it has sent and received.
    pub fn fleet(&self) -> PathBuf {
        self.root.join("fleet")
    }

    /// The folder of [`Self::hub_marker`] files.
    pub fn hub_markers(&self) -> PathBuf {
        self.fleet().join("sessions")
    }

    /// The file that marks a session as placed here by a hub. It holds the hub's id for the
    /// session.
    pub fn hub_marker(&self, session: &SessionId) -> PathBuf {
        self.hub_markers().join(&**session)
    }

    pub fn all_between_turns(&self) -> PathBuf {
        self.root.join("between-turns")
    }

    /// The file from which a crashed daemon recovers what a session wrote after its last turn.
    pub fn between_turns(&self, session: &SessionId) -> PathBuf {
        self.all_between_turns().join(&**session)
    }

    /// The file with the number of the last turn whose changes have left a session's clone.
    pub fn pushed(&self, session: &SessionId) -> PathBuf {
        self.root.join("pushed").join(&**session)
    }

    /// A staged session's changes.
    pub fn stage(&self, session: &SessionId) -> PathBuf {
        self.all_stages().join(&**session)
    }

    pub fn all_stages(&self) -> PathBuf {
        self.root.join("stages")
    }

    pub fn free_bytes(&self) -> Option<u64> {
        free_bytes(&self.root)
    }

    /// A runtime carries on in silence when it cannot write its conversation, so ask the disk.
    pub fn check_room(&self, moment: Moment) -> Result<(), Refusal> {
        if self.free_bytes().is_none_or(|free| moment.has_room(free)) {
            return Ok(());
        }
        Err(Refusal::storage(format!(
            "the disk that holds {} is full; free some space, for example with `cavvy rm` or \
             `cavvy storage prune`",
            self.root.display()
        )))
    }
}

/// What is free on a folder's disk, if its file system says.
pub fn free_bytes(folder: &Path) -> Option<u64> {
    let disk = rustix::fs::statvfs(folder).ok().filter(|disk| disk.f_blocks > 0)?;
    Some(disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// Replaces a file that only its owner can read. It survives a loss of power once this returns.
pub fn save(file: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = file.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let mut fresh = tempfile::NamedTempFile::new_in(folder)?;
    fresh.write_all(bytes)?;
    fresh.as_file().sync_all()?;
    fresh.persist(file)?;
    std::fs::File::open(folder)?.sync_all()
}

/// Replaces a folder, if there is one, with an empty private one.
pub fn empty_folder(path: &Path) -> io::Result<()> {
    crate::dir_tree::remove(path).and_then(|()| private_folder(path))
}

/// Creates a folder, and any above it, for its owner alone.
pub fn private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_needs_2_mib_to_start_and_64_kib_to_end() {
        for (moment, needed) in [(Moment::TurnStart, 2 << 20), (Moment::TurnEnd, 64 << 10)] {
            assert_eq!([needed, needed - 1].map(|free| moment.has_room(free)), [true, false]);
        }
    }
}
