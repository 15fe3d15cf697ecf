//! Remembers since when sandboxes could write to each folder.
//!
//! Nothing links back to an `alternates` file, so only its age can show that no agent wrote it.
//! A folder is known by its inode and creation time, which survive a rename and a restart.

use std::collections::HashSet;
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;

use rustix::fs::{Timespec, Timestamps, UTIME_NOW};

use crate::lock::lock;

/// A folder's inode, its creation time and when it became writable, as three numbers of eight
/// bytes.
const RECORD: usize = 24;
/// Past this size nothing is added, and no file that is newer than the last record is trusted.
const MAX_BYTES: u64 = 16 << 20;
/// A folder that is forgotten is only recorded a second time.
const MAX_REMEMBERED: usize = 4096;
const SECOND: u64 = 1_000_000_000;

type Folder = [u64; 2];

/// A list on disk of the folders that sandboxes could write to, each with the time since when.
pub struct WritableSince {
    file: PathBuf,
    recorded: Mutex<HashSet<Folder>>,
}

impl WritableSince {
    pub fn new(file: PathBuf) -> Self {
        Self { file, recorded: Mutex::default() }
    }

    /// Records that a sandbox is about to get this folder for writing.
    pub fn record(&self, folder: &Path) -> io::Result<()> {
        let folder = key(&folder.metadata()?);
        let recorded = || lock(&self.recorded);
        if recorded().contains(&folder) {
            return Ok(());
        }
        let mut file = File::options().append(true).create(true).open(&self.file)?;
        file.lock()?;
        // The clock that stamps files lags behind the one that programs read.
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        rustix::fs::futimens(&file, &Timestamps { last_access: now, last_modification: now })?;
        let found = file.metadata()?;
        if found.len() < MAX_BYTES {
            file.set_len(found.len() - found.len() % RECORD as u64)?;
            file.write_all(
                [folder[0], folder[1], changed(&found)].map(u64::to_le_bytes).as_flattened(),
            )?;
        }
        let mut recorded = recorded();
        if recorded.len() == MAX_REMEMBERED {
            recorded.clear();
        }
        recorded.insert(folder);
        Ok(())
    }

    /// Whether a file has not changed since a sandbox first got a folder that holds it.
    pub fn predates_agents(&self, file: &Path) -> io::Result<bool> {
        let written = changed(&file.symlink_metadata()?);
        // A file system without fractions of a second rounds down, by up to two.
        let written = written + if written.is_multiple_of(SECOND) { 2 * SECOND } else { 0 };
        Ok(!self.was_writable_by(file, written)?)
    }

    /// Whether a sandbox could ever write to this folder, or to one above it.
    pub fn was_writable(&self, folder: &Path) -> io::Result<bool> {
        self.was_writable_by(folder, u64::MAX)
    }

    fn was_writable_by(&self, path: &Path, time: u64) -> io::Result<bool> {
        let above = path.ancestors().map(|folder| Ok(key(&folder.metadata()?)));
        let above = above.collect::<io::Result<Vec<_>>>()?;
        let bytes = match std::fs::read(&self.file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            read => read?,
        };
        let mut records = bytes.as_chunks::<RECORD>().0.iter().map(|record| {
            let [inode, birth, time] =
                [0, 1, 2].map(|at| u64::from_le_bytes(record.as_chunks().0[at]));
            ([inode, birth], time)
        });
        let is_unknown = bytes.len() as u64 >= MAX_BYTES
            && records.clone().next_back().is_some_and(|(_, last)| last <= time);
        Ok(is_unknown || records.any(|(folder, since)| since <= time && above.contains(&folder)))
    }
}

fn key(found: &Metadata) -> Folder {
    let birth =
        found.created().ok().and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
    [found.ino(), birth.unwrap_or_default().as_nanos() as u64]
}

/// The time of the last change, which no program can set, in nanoseconds since 1970.
pub fn changed(found: &Metadata) -> u64 {
    found
        .ctime()
        .unsigned_abs()
        .saturating_mul(SECOND)
        .saturating_add(found.ctime_nsec().unsigned_abs())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_a_full_list_any_folder_counts_as_writable() {
        let [state, first, last, other] = [(); 4].map(|()| tempfile::tempdir().unwrap());
        let writable_since = WritableSince::new(state.path().join("list"));
        File::create(&writable_since.file).unwrap().set_len(699_049 * RECORD as u64).unwrap();
        for (folder, is_full) in [(&first, false), (&last, true)] {
            writable_since.record(folder.path()).unwrap();
            assert_eq!(writable_since.was_writable(other.path()).unwrap(), is_full);
        }
        writable_since.record(other.path()).unwrap();
        assert_eq!(writable_since.file.metadata().unwrap().len(), 699_051 * RECORD as u64);
    }
}
