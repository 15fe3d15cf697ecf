//! Stores the memos of `history::memory`, as opaque text.

use rusqlite::params;

use super::sessions::execute;
use super::{Error, Journal};
use crate::request::SessionId;

const MEMOS_PER_READ: u32 = 256;

impl Journal {
    pub async fn add_memos(&self, session: SessionId, bodies: Vec<String>) -> Result<(), Error> {
        let sql = "INSERT INTO memos (session, body) VALUES (?, ?)";
        self.write(move |db| bodies.iter().try_for_each(|body| execute(db, sql, (&session, body))))
            .await
    }

    /// The next batch of memos after the one numbered `after`, each with its number.
    pub async fn memos(&self, session: SessionId, after: i64) -> Result<Vec<(i64, String)>, Error> {
        let sql = "SELECT number, body FROM memos WHERE session = ? AND number > ? ORDER BY number LIMIT ?";
        self.read(move |db| {
            db.prepare_cached(sql)?
                .query_map(params![session, after, MEMOS_PER_READ], |row| row.try_into())?
                .collect()
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_journal_of_format_1_gains_memos_and_keeps_its_rows() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("journal.sqlite");
        let old = rusqlite::Connection::open(&path).unwrap();
        old.execute_batch(super::super::MIGRATIONS[0]).unwrap();
        old.execute_batch("PRAGMA user_version = 1; INSERT INTO events VALUES ('s', 1, 0, x'07')")
            .unwrap();
        drop(old);
        let journal = Journal::open(&path).unwrap();
        journal.add_memos("s".into(), vec!["a".into(), "b".into()]).await.unwrap();
        assert_eq!(journal.memos("s".into(), 1).await.unwrap(), [(2, "b".into())]);
        assert_eq!(journal.rows("s".into(), 1).await.unwrap()[0].body, [7]);
    }
}
