//! A session as it stood after its last finished turn, for forks and exports.
//!
//! A runtime changes its conversation's files during a turn, so they are copied beforehand. They
//! are copied as bytes and never interpreted: the agent can write them.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use cavvy_beneath as beneath;
use tempfile::TempDir;

use super::log::EventLog;
use crate::blocking::blocking;
use crate::dir_tree;
use crate::journal::{Conversation, Cost};
use crate::request::{Refusal, SessionId};
use crate::state::{State, private_folder};

/// A larger conversation still runs, but cannot be forked or exported.
pub const MAX_BYTES: u64 = 1 << 30;
pub const MAX_FILES: usize = 10_000;

/// A session's counters and a copy of its conversation's files, taken between two turns.
pub struct Checkpoint {
    pub conversation: Option<Conversation>,
    pub turns: u32,
    pub last_seq: u64,
    pub cost: Cost,
    files: Option<TempDir>,
}

impl Checkpoint {
    /// The runtime must be gone, paused or idle.
    pub async fn take(state: &State, session: &SessionId, log: &EventLog) -> Result<Self, Refusal> {
        let mut files = None;
        if log.conversation.is_some() {
            let (live, scratch) = (state.conversation(session), state.scratch());
            let copied = blocking(move || {
                let folder = tempfile::tempdir_in(scratch)?;
                copy(&live, folder.path()).map(|()| folder)
            });
            files = Some(copied.await.map_err(copy_failed)?);
        }
        Ok(Self {
            conversation: log.conversation.clone(),
            turns: log.finished,
            last_seq: log.last_seq,
            cost: log.cost,
            files,
        })
    }

    /// The folder that holds the copy, if there is a conversation.
    pub fn files(&self) -> Option<&Path> {
        self.files.as_ref().map(TempDir::path)
    }

    /// Copies the conversation's files into another session's folder. It may block.
    pub fn copy_to(&self, folder: &Path) -> Result<(), Refusal> {
        self.files().map_or(Ok(()), |files| copy(files, folder)).map_err(copy_failed)
    }
}

impl Drop for Checkpoint {
    /// Removing the copy takes milliseconds, and a turn's `done` would wait for that.
    fn drop(&mut self) {
        if let Some((files, runtime)) =
            self.files.take().zip(tokio::runtime::Handle::try_current().ok())
        {
            runtime.spawn_blocking(move || drop(files));
        }
    }
}

fn copy_failed(error: io::Error) -> Refusal {
    Refusal::storage(format!("cannot copy the session's conversation: {error}"))
}

/// Whether a conversation's folder has a file whose name passes the test. It may block.
pub fn has_file(folder: &Path, test: impl Fn(&str) -> bool) -> bool {
    let named = |(path, size): (PathBuf, u64)| {
        size > 0 && path.file_name().and_then(|name| name.to_str()).is_some_and(&test)
    };
    dir_tree::files(folder).take(MAX_FILES).flatten().any(named)
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let source = match beneath::reach_root(from) {
        Err(rustix::io::Errno::NOENT) => return Ok(()),
        source => source?,
    };
    let mut room = MAX_BYTES;
    for (count, file) in dir_tree::files(from).enumerate() {
        let (name, size) = file?;
        if size > room || count >= MAX_FILES {
            let why = format!("it has more than {} MiB or {MAX_FILES} files", MAX_BYTES >> 20);
            return Err(io::Error::other(why));
        }
        room -= size;
        // This is SQLite's shared memory, which it rebuilds from the log beside it.
        if name.as_os_str().as_encoded_bytes().ends_with(b"-shm") {
            continue;
        }
        let (file, _) = beneath::open_file(&source, name.as_os_str().as_encoded_bytes())?;
        io::copy(&mut file.take(size), &mut create(to, &name)?)?;
    }
    Ok(())
}

/// Creates a new file below a folder that only the daemon has written.
pub fn create(folder: &Path, name: &Path) -> io::Result<File> {
    let path = folder.join(name);
    private_folder(path.parent().unwrap_or(folder))?;
    File::create_new(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_conversation_may_have_1_gib_in_10_000_files() {
        // Files of this name count, and are not copied.
        let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (first, fits) = (from.path().join("0-shm"), || copy(from.path(), to.path()).is_ok());
        let large = File::create(first).unwrap();
        for size in [(1 << 30) + 1, 1 << 30] {
            large.set_len(size).unwrap();
            assert_eq!(fits(), size == 1 << 30);
        }
        let add = |number| File::create(from.path().join(format!("{number}-shm"))).map(drop);
        (1..10_000).try_for_each(add).unwrap();
        assert!(fits());
        add(10_000).unwrap();
        assert!(!fits());
    }

    #[test]
    fn a_copy_goes_24_levels_deep() {
        let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let names = [24, 25].map(|levels| PathBuf::from("a/".repeat(levels - 1) + "f"));
        for name in &names {
            create(from.path(), name).unwrap();
        }
        copy(from.path(), to.path()).unwrap();
        assert_eq!(names.map(|name| to.path().join(name).exists()), [true, false]);
    }
}
