//! Queries for retention: how much space sessions take, and what has been evicted.

use std::time::SystemTime;

use rusqlite::{Connection, Params, params};

use super::sessions::{VISIBLE, creators, execute, from_micros, micros};
use super::{Error, Journal, Row};
use crate::request::{Account, CallerId, SessionId};

/// Older evictions are forgotten.
const KEPT_EVICTIONS: u32 = 10_000;

/// A session, or the undo of one turn, that the daemon has removed by itself.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Eviction {
    pub session: SessionId,
    /// 0 if the session is gone.
    pub turn: u32,
    pub time: SystemTime,
    pub message: String,
    pub creator: CallerId,
}

impl Journal {
    /// The sum of the sessions' recorded sizes.
    pub async fn measured_bytes(&self) -> Result<u64, Error> {
        let sql = "SELECT total(bytes) FROM sessions";
        self.scan(|db| db.query_row(sql, [], |row| row.get(0))).await.map(|sum: f64| sum as u64)
    }

    /// The id of each of the account's sessions, and the bytes of its rows.
    pub async fn row_bytes(&self, account: &Account) -> Result<Vec<(SessionId, u64)>, Error> {
        let sql = format!(
            "SELECT id, (SELECT total(length(body)) FROM events WHERE session = id)
                      + (SELECT total(length(body)) FROM file_pages WHERE session = id)
                      + (SELECT total(length(body)) FROM memos WHERE session = id)
             FROM sessions WHERE {VISIBLE}"
        );
        let pair = |row: &rusqlite::Row<'_>| Ok((row.get(0)?, row.get::<_, f64>(1)? as u64));
        let creators = creators(account);
        self.scan(move |db| db.prepare(&sql)?.query_map(creators, pair)?.collect()).await
    }

    /// The sessions with finished turns that are not trimmed, the oldest first. Each comes with the
    /// first and the last of those turns.
    pub async fn untrimmed(&self, count: u32) -> Result<Vec<(SessionId, u32, u32)>, Error> {
        let sql = "SELECT id, coalesce(turn, 0) + 1, finished FROM sessions LEFT JOIN trimmed ON session = id
                   WHERE finished > coalesce(turn, 0) ORDER BY updated LIMIT ?";
        self.scan(move |db| db.prepare(sql)?.query_map([count], |row| row.try_into())?.collect())
            .await
    }

    /// Gives stored events other bodies.
    pub async fn replace_rows(&self, session: SessionId, rows: Vec<Row>) -> Result<(), Error> {
        let sql = "UPDATE events SET body = ? WHERE session = ? AND seq = ?";
        self.write_to_make_room(move |db| {
            rows.iter().try_for_each(|row| {
                execute(db, sql, params![row.body, session, row.seq.cast_signed()])
            })
        })
        .await
    }

    pub async fn mark_trimmed(&self, session: SessionId, turn: u32) -> Result<(), Error> {
        let sql = "INSERT OR REPLACE INTO trimmed SELECT id, ? FROM sessions WHERE id = ?";
        self.write_to_make_room(move |db| execute(db, sql, params![turn, session])).await
    }

    /// Records an eviction, unless it is known.
    pub async fn add_eviction(&self, eviction: Eviction) -> Result<(), Error> {
        self.write_to_make_room(move |db| {
            let Eviction { session, turn, time, message, creator } = &eviction;
            let sql = "INSERT OR IGNORE INTO evictions VALUES (NULL, ?, ?, ?, ?, 0, ?)";
            execute(db, sql, params![session, turn, micros(*time), message, creator.as_str()])?;
            let sql =
                "DELETE FROM evictions WHERE number <= (SELECT max(number) FROM evictions) - ?";
            execute(db, sql, [KEPT_EVICTIONS])
        })
        .await
    }

    pub async fn latest_evictions(
        &self,
        account: &Account,
        count: u32,
    ) -> Result<Vec<Eviction>, Error> {
        let filter = format!("WHERE {VISIBLE} ORDER BY number DESC LIMIT ?3");
        let (own, inherited) = creators(account);
        self.read(move |db| evictions(db, &filter, params![own, inherited, count])).await
    }

    /// The eviction of a session of the account's whose id begins so.
    pub async fn eviction_of(
        &self,
        account: &Account,
        prefix: String,
    ) -> Result<Option<Eviction>, Error> {
        let filter = format!(
            "WHERE {VISIBLE} AND session >= ?3 AND session < ?3 || '~' AND turn = 0 LIMIT 1"
        );
        let (own, inherited) = creators(account);
        self.read(move |db| Ok(evictions(db, &filter, params![own, inherited, prefix])?.pop()))
            .await
    }

    /// The account's evictions that no turn has reported yet, the oldest first. This marks them as
    /// reported.
    pub async fn take_untold_evictions(&self, account: &Account) -> Result<Vec<Eviction>, Error> {
        let (untold, creators) = (format!("WHERE NOT told AND {VISIBLE}"), creators(account));
        // Usually there are none, and a turn need not wait for the writer.
        let (any, values) = (format!("SELECT 1 FROM evictions {untold}"), creators.clone());
        if !self.read(move |db| db.prepare_cached(&any)?.exists(values)).await? {
            return Ok(Vec::new());
        }
        self.write(move |db| {
            let found = evictions(db, &format!("{untold} ORDER BY number"), creators.clone())?;
            execute(db, &format!("UPDATE evictions SET told = 1 {untold}"), creators)?;
            Ok(found)
        })
        .await
    }
}

fn evictions(
    db: &Connection,
    filter: &str,
    values: impl Params,
) -> rusqlite::Result<Vec<Eviction>> {
    let eviction = |row: &rusqlite::Row<'_>| {
        let (session, turn, micros, message, creator): (_, _, i64, _, String) = row.try_into()?;
        Ok(Eviction { session, turn, time: from_micros(micros), message, creator: creator.into() })
    };
    let sql = format!("SELECT session, turn, time, message, creator FROM evictions {filter}");
    db.prepare_cached(&sql)?.query_map(values, eviction)?.collect()
}
