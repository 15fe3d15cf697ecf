//! The journal's events, and the state of the turns that they belong to.

use std::time::SystemTime;

use cavvy_proto::v1::StopReason;
use rusqlite::{Connection, OptionalExtension, params};

use super::sessions::{execute, json, micros};
use super::{Action, Conversation, Cost, Error, Journal};
use crate::request::SessionId;

/// One read ends at whichever of these comes first.
const ROWS_PER_READ: u32 = 1024;
const BYTES_PER_READ: usize = 512 << 10;

/// A stored event. Exports hold rows in this encoding.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Row {
    #[prost(uint64, tag = "1")]
    pub seq: u64,
    /// If not 0, the row stands for this many events of omitted output, ending at `seq`.
    #[prost(uint64, tag = "2")]
    pub omitted: u64,
    /// An encoded `Event` without its session and seq.
    #[prost(bytes = "vec", tag = "3")]
    pub body: Vec<u8>,
}

impl Row {
    pub fn first_seq(&self) -> u64 {
        self.seq.saturating_sub(self.omitted.saturating_sub(1))
    }
}

/// A page of a turn's net changes. Exports hold pages in this encoding.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Page {
    #[prost(uint32, tag = "1")]
    pub turn: u32,
    /// From 1. Page 0 is in the turn's `done`.
    #[prost(uint32, tag = "2")]
    pub number: u32,
    /// An encoded `ListFilesResponse`.
    #[prost(bytes = "vec", tag = "3")]
    pub body: Vec<u8>,
}

/// What one turn adds to the journal at once.
#[derive(Debug, Default)]
pub struct Append {
    pub rows: Vec<Row>,
    pub pages: Vec<Page>,
    /// The rows hold the turn's `started`.
    pub starts: bool,
    pub progress: Option<String>,
    /// The session's conversation, if that changes.
    pub conversation: Option<Option<Conversation>>,
    /// What the turn does, for one that was never accepted here because it is imported.
    pub action: Action,
    /// The note for the next turn, if that changes.
    pub note: Option<String>,
    /// The rows end with the turn's `done`.
    pub finish: Option<Finish>,
}

/// What the journal records about a turn and its session when the turn ends.
#[derive(Debug, Clone, Copy)]
pub struct Finish {
    pub stop: StopReason,
    pub session_cost: Cost,
    pub changed: bool,
    pub overlapped: bool,
}

impl Journal {
    pub async fn append(&self, session: SessionId, turn: u32, append: Append) -> Result<(), Error> {
        self.write(move |db| {
            let Append { rows, pages, starts, progress, conversation, action, note, finish } = append;
            execute(
                db,
                "INSERT INTO turns (session, turn, first_seq, progress, action) VALUES (?1, ?2, ?3, ?4, ?6)
                 ON CONFLICT DO UPDATE SET first_seq = coalesce(first_seq, ?3),
                     progress = coalesce(?4, progress), prompt = iif(?5, NULL, prompt)",
                params![
                    session,
                    turn,
                    rows.first().map(|row| row.first_seq().cast_signed()),
                    progress, starts, json(&action)?],
            )?;
            for row in &rows {
                insert(db, &session, row)?;
            }
            for page in &pages {
                insert_page(db, &session, page)?;
            }
            if let Some(last) = rows.last() {
                let sql = "UPDATE sessions SET last_seq = ? WHERE id = ?";
                execute(db, sql, params![last.seq.cast_signed(), session])?;
            }
            if let Some(conversation) = conversation {
                let (id, established) = conversation.map(|it| (it.id, it.established)).unzip();
                let sql = "UPDATE sessions SET conversation = ?, established = ? WHERE id = ?";
                execute(db, sql, params![id, established == Some(true), session])?;
            }
            if let Some(note) = note {
                execute(db, "UPDATE sessions SET note = ? WHERE id = ?", params![note, session])?;
            }
            finish.map_or(Ok(()), |finish| end_turn(db, &session, turn, finish))
        })
        .await
    }

    pub async fn add_page(&self, session: SessionId, page: Page) -> Result<(), Error> {
        self.write(move |db| insert_page(db, &session, &page)).await
    }

    /// Some of the rows that hold the events from `from` on, which is at least one if any exists.
    pub async fn rows(&self, session: SessionId, from: u64) -> Result<Vec<Row>, Error> {
        self.read(move |db| {
            let sql = "SELECT seq, omitted, body FROM events WHERE session = ? AND seq >= ? ORDER BY seq LIMIT ?";
            let mut statement = db.prepare_cached(sql)?;
            let mut found = statement.query(params![session, from.cast_signed(), ROWS_PER_READ])?;
            let (mut rows, mut bytes) = (Vec::new(), 0);
            while bytes < BYTES_PER_READ
                && let Some(row) = found.next()?
            {
                let (seq, omitted, body): (i64, i64, Vec<u8>) = row.try_into()?;
                bytes += body.len();
                rows.push(Row { seq: seq.cast_unsigned(), omitted: omitted.cast_unsigned(), body });
            }
            Ok(rows)
        })
        .await
    }

    /// The session's first page at or after this turn and number.
    pub async fn page_from(
        &self,
        session: SessionId,
        turn: u32,
        number: u32,
    ) -> Result<Option<Page>, Error> {
        let sql =
            "SELECT turn, page, body FROM file_pages WHERE session = ? AND (turn, page) >= (?, ?)
                   ORDER BY turn, page LIMIT 1";
        let page = |row: &rusqlite::Row<'_>| {
            Ok(Page { turn: row.get(0)?, number: row.get(1)?, body: row.get(2)? })
        };
        self.read(move |db| {
            db.prepare_cached(sql)?.query_row(params![session, turn, number], page).optional()
        })
        .await
    }
}

fn insert(db: &Connection, session: &SessionId, row: &Row) -> rusqlite::Result<()> {
    let (seq, omitted) = (row.seq.cast_signed(), row.omitted.cast_signed());
    let extend = "UPDATE events SET seq = ?2, omitted = omitted + ?3 WHERE session = ?1 AND seq = ?2 - ?3 AND omitted";
    if omitted > 0 && db.prepare_cached(extend)?.execute(params![session, seq, omitted])? > 0 {
        return Ok(());
    }
    execute(db, "INSERT INTO events VALUES (?, ?, ?, ?)", params![session, seq, omitted, row.body])
}

fn insert_page(db: &Connection, session: &SessionId, page: &Page) -> rusqlite::Result<()> {
    let sql = "INSERT OR REPLACE INTO file_pages VALUES (?, ?, ?, ?)";
    execute(db, sql, params![session, page.turn, page.number, page.body])
}

fn end_turn(db: &Connection, id: &SessionId, turn: u32, finish: Finish) -> rusqlite::Result<()> {
    let Finish { stop, session_cost: cost, changed, overlapped } = finish;
    let (stop, now) = (stop as i32, micros(SystemTime::now()));
    let sql = "UPDATE turns SET stop = ?, changed = ?, overlapped = ?, progress = NULL
               WHERE session = ? AND turn = ?";
    execute(db, sql, params![stop, changed, overlapped, id, turn])?;
    let sql = "UPDATE sessions SET finished = ?, last_stop = ?, cost = ?, cost_guessed = ?,
               cost_unknown = ?, updated = ? WHERE id = ?";
    execute(db, sql, params![turn, stop, cost.known, cost.guessed, cost.unknown, now, id])
}
