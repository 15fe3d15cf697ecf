//! The SQLite journal: sessions, their turns and every event.
//!
//! One thread writes, and commits whatever has queued up as one transaction. A write is visible
//! to readers, and survives the daemon's death, by the time that its future resolves.

mod events;
mod memos;
mod reserve;
mod retention;
mod sessions;
mod spending;
#[cfg(test)]
mod tests_callers;
mod turns;
mod writer;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags};
use tokio::sync::{Mutex, mpsc, oneshot};

pub use self::events::{Append, Finish, Page, Row};
use self::reserve::Reserve;
pub use self::retention::Eviction;
pub use self::sessions::{Acceptance, Conversation, Cost, Receipt, Record};
pub use self::spending::{KEPT_DAYS, MAX_SPENDINGS, UncountedTurn};
pub use self::turns::{Action, PastTurn};
use crate::blocking::blocking;
use crate::request::Refusal;

/// One script for each format, in order. `PRAGMA user_version` says how many have been applied.
const MIGRATIONS: [&str; 6] = [
    include_str!("schema.sql"),
    include_str!("memos.sql"),
    include_str!("room.sql"),
    include_str!("callers.sql"),
    include_str!("filters.sql"),
    include_str!("spending.sql"),
];
/// Writes that wait for the writer. After that, their sessions wait.
const QUEUED_WRITES: usize = 1024;
const BUSY_LIMIT: Duration = Duration::from_secs(10);

/// Why the journal could not be opened, read or written.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot write the journal: its disk is full; free some space, for example with `cavvy rm`"
    )]
    Full,
    #[error("{} has format {found}, and this cavvyd reads only up to {}; upgrade cavvyd", path.display(), MIGRATIONS.len())]
    Newer { path: PathBuf, found: u32 },
    #[error("cannot use the journal: {0}")]
    Other(String),
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        if error.sqlite_error_code() == Some(ErrorCode::DiskFull) {
            Self::Full
        } else {
            Self::Other(error.to_string())
        }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::storage(error)
    }
}

/// A handle to the SQLite database of sessions, turns and events. Clones share it.
#[derive(Clone)]
pub struct Journal {
    writes: mpsc::Sender<writer::Job>,
    reader: Arc<Mutex<Connection>>,
    reserve: Arc<Reserve>,
    path: Arc<Path>,
}

impl Journal {
    /// Opens or creates the journal, and brings it to the current format. It may block.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let reserve = Arc::new(Reserve::beside(path));
        let open = || -> Result<_, Error> {
            let mut connection = connect(path, OpenFlags::SQLITE_OPEN_CREATE)?;
            migrate(&mut connection, path).map(|()| connection)
        };
        // Even reading needs room, for the log's index.
        let connection = match open() {
            Err(Error::Full | Error::Other(_)) if reserve.release() => open(),
            opened => opened,
        }?;
        let (writes, queue) = mpsc::channel(QUEUED_WRITES);
        writer::start(connection, connect(path, OpenFlags::empty())?, reserve.clone(), queue)
            .map_err(|error| Error::Other(error.to_string()))?;
        Ok(Self {
            writes,
            reserve,
            path: path.into(),
            reader: Arc::new(Mutex::new(connect(path, OpenFlags::empty())?)),
        })
    }

    /// Puts everything on the disk, for a clean stop.
    pub async fn sync(&self) -> Result<(), Error> {
        self.read(|connection| {
            let deadline = Instant::now() + BUSY_LIMIT;
            // SQLite waits for readers and writers, but not for another checkpoint.
            while connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |busy| busy.get(0))?
                && Instant::now() < deadline
            {
                std::thread::sleep(Duration::from_millis(5));
            }
            Ok(())
        })
        .await?;
        // A commit fits the reserve to the log, which is now empty.
        self.write(|_| Ok(())).await
    }

    /// Makes a change, all of it or none.
    async fn write<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, outcome) = oneshot::channel();
        let stopped = || Error::Other("its writer has stopped".into());
        self.writes.send(writer::job(change, reply)).await.map_err(|_| stopped())?;
        outcome.await.map_err(|_| stopped())?
    }

    /// Frees what space the journal can. Call it after an essential write has failed on a full
    /// disk.
    pub async fn make_room(&self) {
        self.reserve.release();
        // A checkpoint empties the log. It may need room too, and the write may fit without it.
        let _ = self.sync().await;
    }

    /// As [`Self::write`], for a change that has to work on a full disk.
    async fn write_to_make_room<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Connection) -> rusqlite::Result<T> + Clone + Send + 'static,
    ) -> Result<T, Error> {
        match self.write(change.clone()).await {
            Err(Error::Full) => {
                self.make_room().await;
                self.write(change).await
            }
            outcome => outcome,
        }
    }

    async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let connection = self.reader.clone().lock_owned().await;
        Ok(blocking(move || query(&connection)).await?)
    }

    /// As [`Self::read`], for a query that goes through every session. It has a connection of its
    /// own, so that no client waits for it.
    async fn scan<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let path = self.path.clone();
        Ok(blocking(move || query(&connect(&path, OpenFlags::empty())?)).await?)
    }
}

fn connect(path: &Path, extra: OpenFlags) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX | extra;
    let connection = Connection::open_with_flags(path, flags)?;
    connection.busy_timeout(BUSY_LIMIT)?;
    connection.set_prepared_statement_cache_capacity(32);
    // A commit is not synced, so a power cut can lose it, but cannot leave half of it.
    connection.execute_batch(
        "PRAGMA synchronous = NORMAL; PRAGMA cache_size = -512; PRAGMA temp_store = MEMORY",
    )?;
    Ok(connection)
}

fn migrate(connection: &mut Connection, path: &Path) -> Result<(), Error> {
    let found: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if found as usize > MIGRATIONS.len() {
        // Closing would otherwise move the log's commits into the file.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        return Err(Error::Newer { path: path.into(), found });
    }
    // This writes even if nothing changes, which would keep the daemon from starting on a full disk.
    if found == 0 {
        connection.execute_batch("PRAGMA auto_vacuum = INCREMENTAL")?;
    }
    connection.execute_batch(
        "PRAGMA journal_mode = WAL;
         PRAGMA wal_autocheckpoint = 8192; PRAGMA journal_size_limit = 2097152",
    )?;
    for (version, script) in (1u32..).zip(MIGRATIONS).skip(found as usize) {
        let transaction = connection.transaction()?;
        transaction.execute_batch(script)?;
        transaction.pragma_update(None, "user_version", version)?;
        transaction.commit()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_journal_is_left_as_it_is_with_the_commits_in_its_log() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("journal.sqlite");
        let newer = Connection::open(&path).unwrap();
        newer.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).unwrap();
        newer.execute_batch("PRAGMA journal_mode = WAL; PRAGMA user_version = 999").unwrap();
        drop(newer);
        let files = || [&path, &path.with_extension("sqlite-wal")].map(|it| std::fs::read(it).ok());
        let before = files();
        assert!(before[1].as_ref().is_some_and(|log| !log.is_empty()));
        assert!(matches!(Journal::open(&path), Err(Error::Newer { found: 999, .. })));
        assert!(files() == before, "the newer journal was changed");
    }
}
