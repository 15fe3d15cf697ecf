//! Disk space that the journal gives up on a full disk, for a turn's `done` or to remove a session.
//!
//! Only a checkpoint frees the log's space, and it first has to copy the log's new pages to the
//! database. So the reserve is always larger than what the database has yet to grow by.

use std::fs::{self, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rusqlite::Connection;
use rustix::fs::FallocateFlags;

use super::Error;
use crate::lock::lock;

/// The least size, and the step in which it changes.
const STEP: u64 = 1 << 20;

/// A preallocated file beside the database, which is deleted when the disk is full.
pub(super) struct Reserve {
    database: PathBuf,
    path: PathBuf,
    /// Zero while it is given up.
    bytes: Mutex<u64>,
}

impl Reserve {
    pub(super) fn beside(database: &Path) -> Self {
        let path = database.with_extension("reserve");
        Self { bytes: Mutex::new(length(&path)), database: database.into(), path }
    }

    /// Allocates the reserve again if it was released, once the disk has room for twice its least
    /// size.
    pub(super) fn take(&self) {
        let roomy = || {
            let disk = self.path.parent().and_then(|folder| rustix::fs::statvfs(folder).ok());
            disk.is_some_and(|disk| disk.f_bavail.saturating_mul(disk.f_frsize) > 2 * STEP)
        };
        let mut bytes = lock(&self.bytes);
        if *bytes == 0 && roomy() {
            let _ = self.resize(&mut bytes, STEP);
        }
    }

    /// Fits the reserve to the open transaction, which must not be committed if this fails.
    pub(super) fn cover(&self, connection: &Connection) -> Result<(), Error> {
        let pragma = |sql| -> rusqlite::Result<u64> {
            connection.prepare_cached(sql)?.query_row([], |row| row.get::<_, u32>(0).map(u64::from))
        };
        let size = pragma("PRAGMA page_count")? * pragma("PRAGMA page_size")?;
        let wanted = (size.saturating_sub(length(&self.database)) / STEP + 1) * STEP;
        let mut bytes = lock(&self.bytes);
        if *bytes == 0 || *bytes == wanted { Ok(()) } else { self.resize(&mut bytes, wanted) }
    }

    /// Deletes the reserve, and returns whether there was one.
    pub(super) fn release(&self) -> bool {
        let mut bytes = lock(&self.bytes);
        *bytes = 0;
        fs::remove_file(&self.path).is_ok()
    }

    fn resize(&self, bytes: &mut u64, wanted: u64) -> Result<(), Error> {
        let allocate = || -> io::Result<()> {
            let file =
                OpenOptions::new().write(true).create(true).truncate(false).open(&self.path)?;
            let allocated = rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, wanted);
            file.set_len(if allocated.is_ok() { wanted } else { *bytes })?;
            Ok(allocated?)
        };
        match allocate().map_err(|error| error.kind()) {
            Err(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => Err(Error::Full),
            // A file system that cannot allocate ahead has no reserve.
            _ => {
                *bytes = wanted;
                Ok(())
            }
        }
    }
}

fn length(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |status| status.len())
}
