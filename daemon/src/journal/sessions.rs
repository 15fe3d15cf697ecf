//! The journal's records of sessions, and of the requests that made their turns.

use std::time::{Duration, SystemTime};

use cavvy_proto::v1::{SessionKind, StopReason};
use rusqlite::types::Type;
use rusqlite::{Connection, OptionalExtension, Params, params};
use serde::{Deserialize, Serialize};

use super::{Action, Error, Journal};
use crate::request::{Account, CallerId, Options, SessionFilter, SessionId, WorkdirPath};

/// How many rows one write removes, so that removing a long session holds up no other.
const ROWS_AT_ONCE: u32 = 2000;
/// How many pages one write gives back. Moving them has to fit in the reserve.
const PAGES_AT_ONCE: u32 = 64;
/// [`Account::sees`] as a condition on `creator`, with the first two parameters from [`creators`].
pub(super) const VISIBLE: &str = "(?1 IS NULL OR creator IN (?1, ?2))";

/// A session as the journal stores it: one row of the table `sessions`.
#[derive(Debug, Clone, PartialEq)]
pub struct Record {
    pub id: SessionId,
    /// The caller that it belongs to.
    pub creator: CallerId,
    pub workdir: WorkdirPath,
    /// Where the workdir appears in the sandbox. It is the path at which the conversation began,
    /// which a fork or an import keeps.
    pub first_path: String,
    pub options: Options,
    pub forked_from: Option<SessionId>,
    pub title: String,
    pub conversation: Option<Conversation>,
    pub created: SystemTime,
    pub updated: SystemTime,
    pub turns: u32,
    pub finished: u32,
    pub last_seq: u64,
    pub last_stop: StopReason,
    pub cost: Cost,
    /// The note that is put before the next turn's prompt, such as that changes were undone.
    pub note: String,
}

impl Record {
    pub fn is_staged(&self) -> bool {
        self.options.staged == Some(true)
    }
}

/// The runtime's own id for a session's conversation, by which it is resumed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conversation {
    pub id: String,
    /// Whether it is known to have had a turn. Until then the runtime may never have stored it,
    /// and nothing is lost by beginning another.
    pub established: bool,
}

/// A sum in US dollars, of which a part may be unknown.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Cost {
    pub known: f64,
    pub unknown: bool,
    /// An estimate for the calls whose usage the provider did not report.
    pub guessed: f64,
}

impl Cost {
    pub fn plus(self, other: Self) -> Self {
        Self {
            known: self.known + other.known,
            unknown: self.unknown || other.unknown,
            guessed: self.guessed + other.guessed,
        }
    }

    pub fn charged(self) -> f64 {
        self.known + self.guessed
    }

    pub fn total(self) -> Option<f64> {
        (!self.unknown).then_some(self.charged())
    }

    /// Whether the total includes an estimate. Taking guesses back can leave a rounding error.
    pub fn is_estimate(self) -> bool {
        !self.unknown && self.guessed > 1e-12
    }
}

/// An idempotency key, with a digest of the request that it was sent with.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Receipt {
    pub caller: CallerId,
    pub key: String,
    pub fingerprint: [u8; 32],
}

/// What the journal stores, in one transaction, when a request is accepted.
pub struct Acceptance {
    /// The session as the request leaves it. It is stored if it is new.
    pub record: Record,
    /// What turn number `record.turns` does and its prompt, if the request adds one.
    pub turn: Option<(Action, String)>,
    pub receipt: Option<Receipt>,
}

impl Journal {
    pub async fn accept(
        &self,
        Acceptance { record, turn: added, receipt }: Acceptance,
    ) -> Result<(), Error> {
        self.write(move |db| {
            store(db, &record)?;
            let turn = if added.is_some() { record.turns } else { 0 };
            if let Some((action, prompt)) = added {
                let sql = "INSERT INTO turns (session, turn, action, prompt) VALUES (?, ?, ?, ?)";
                execute(db, sql, params![record.id, turn, json(&action)?, prompt])?;
            }
            if let Some(Receipt { caller, key, fingerprint }) = receipt {
                let sql = "INSERT OR REPLACE INTO requests VALUES (?, ?, ?, ?, ?)";
                execute(db, sql, params![key, fingerprint, record.id, turn, caller.as_str()])?;
            }
            Ok(())
        })
        .await
    }

    /// The fingerprint, session and turn of the account's request that had this key.
    pub async fn receipt(
        &self,
        account: &Account,
        key: String,
    ) -> Result<Option<([u8; 32], SessionId, u32)>, Error> {
        let sql = format!(
            "SELECT fingerprint, session, turn FROM requests JOIN sessions ON id = session
             WHERE {VISIBLE} AND key = ?3 AND caller IN (?4, ?2) ORDER BY caller DESC"
        );
        let ((own, inherited), caller) = (creators(account), account.id.clone());
        self.read(move |db| {
            let values = params![own, inherited, key, caller.as_str()];
            db.prepare_cached(&sql)?.query_row(values, |row| row.try_into()).optional()
        })
        .await
    }

    /// The session with this whole id, whoever it belongs to.
    pub async fn session(&self, id: SessionId) -> Result<Option<Record>, Error> {
        self.read(move |db| Ok(records(db, "WHERE id = ?", [id])?.pop())).await
    }

    /// Up to two of the account's sessions whose id begins so.
    pub async fn sessions_from(
        &self,
        account: &Account,
        prefix: String,
    ) -> Result<Vec<Record>, Error> {
        let filter = format!("WHERE {VISIBLE} AND id >= ?3 AND id < ?3 || '~' LIMIT 2");
        let (own, inherited) = creators(account);
        self.read(move |db| records(db, &filter, params![own, inherited, prefix])).await
    }

    /// The account's session that has this conversation in this workdir. Forks keep the
    /// conversation's id, so there may be several, of which this is the one that was used last.
    pub async fn session_with(
        &self,
        account: &Account,
        conversation: String,
        workdir: String,
    ) -> Result<Option<Record>, Error> {
        let filter = format!(
            "WHERE {VISIBLE} AND conversation = ?3 AND workdir = ?4 ORDER BY updated DESC LIMIT 1"
        );
        let (own, inherited) = creators(account);
        self.read(move |db| {
            Ok(records(db, &filter, params![own, inherited, conversation, workdir])?.pop())
        })
        .await
    }

    /// The most recently used sessions that match and come after a given one.
    pub async fn sessions(
        &self,
        filter: SessionFilter,
        after: Option<(SystemTime, String)>,
        count: u32,
    ) -> Result<Vec<Record>, Error> {
        let (updated, id) =
            after.map_or((i64::MAX, String::new()), |(updated, id)| (micros(updated), id));
        let sql = format!(
            "{} AND {VISIBLE} AND (updated, id) < (?3, ?4)
             AND (?6 IS NULL OR options ->> 'harness' = ?6)
             AND (?8 = '{{}}' OR NOT EXISTS (SELECT key, value FROM json_each(?8)
                  EXCEPT SELECT key, value FROM json_each(sessions.options, '$.meta')))
             AND (?9 = 'null' OR id IN (SELECT value FROM json_each(?9)))
             ORDER BY updated DESC, id DESC LIMIT ?7",
            of_workdir_and_kinds(&filter)
        );
        let may_scan = filter.workdir.is_some()
            || filter.harness.is_some()
            || !filter.meta.is_empty()
            || filter.waiting.is_some();
        let query = move |db: &Connection| {
            let SessionFilter { account, workdir, harness, .. } = &filter;
            let (own, inherited) = creators(account);
            let (meta, waiting) = (json(&filter.meta)?, json(&filter.waiting)?);
            let values =
                params![own, inherited, updated, id, workdir, harness, count, meta, waiting];
            records(db, &sql, values)
        };
        if may_scan { self.scan(query).await } else { self.read(query).await }
    }

    /// The sessions that were last used before `cutoff`, or that make the total exceed
    /// `max_bytes`, oldest first.
    pub async fn expired(
        &self,
        cutoff: SystemTime,
        max_bytes: u64,
        count: u32,
    ) -> Result<Vec<SessionId>, Error> {
        self.scan(move |db| {
            let total: f64 =
                db.query_row("SELECT total(bytes) FROM sessions", [], |row| row.get(0))?;
            let mut excess = total - max_bytes as f64;
            let mut oldest =
                db.prepare("SELECT id, updated, bytes FROM sessions ORDER BY updated LIMIT ?")?;
            let mut expired = Vec::new();
            for row in oldest.query_map([count], |row| <(SessionId, i64, f64)>::try_from(row))? {
                let (id, updated, bytes) = row?;
                if updated >= micros(cutoff) && excess <= 0.0 {
                    break;
                }
                excess -= bytes;
                expired.push(id);
            }
            Ok(expired)
        })
        .await
    }

    /// Records a session's size: its rows here, and `file_bytes` elsewhere.
    pub async fn measure(&self, session: SessionId, file_bytes: u64) -> Result<(), Error> {
        let sql = "SELECT (SELECT total(length(body)) FROM events WHERE session = ?1)
                        + (SELECT total(length(body)) FROM file_pages WHERE session = ?1)
                        + (SELECT total(length(body)) FROM memos WHERE session = ?1)";
        let id = session.clone();
        let rows: f64 =
            self.read(move |db| db.prepare_cached(sql)?.query_row([id], |row| row.get(0))).await?;
        let bytes = (rows + file_bytes as f64) as i64;
        let sql = "UPDATE sessions SET bytes = ?, measured = (finished = turns) WHERE id = ?";
        self.write(move |db| execute(db, sql, params![bytes, session])).await
    }

    /// The sessions that have grown since they were measured.
    pub async fn unmeasured(&self) -> Result<Vec<SessionId>, Error> {
        let sql = "SELECT id FROM sessions WHERE NOT measured";
        self.scan(|db| db.prepare(sql)?.query_map([], |row| row.get(0))?.collect()).await
    }

    /// Hides a session from all queries, and lists it in the table `doomed`. [`Self::purge`]
    /// removes the rest, at the next start if not before. Accepting a request for it takes this
    /// back.
    pub async fn mark_removed(&self, session: SessionId) -> Result<(), Error> {
        self.write_to_make_room(move |db| {
            execute(db, "DELETE FROM sessions WHERE id = ?", [&session])?;
            execute(db, "DELETE FROM requests WHERE session = ?", [&session])?;
            execute(db, "DELETE FROM turns WHERE session = ?", [&session])?;
            execute(db, "INSERT OR IGNORE INTO doomed VALUES (?)", [&session])
        })
        .await
    }

    pub async fn marked_removed(&self) -> Result<Vec<SessionId>, Error> {
        let sql = "SELECT session FROM doomed";
        self.read(|db| db.prepare(sql)?.query_map([], |row| row.get(0))?.collect()).await
    }

    pub async fn purge(&self, session: &SessionId) -> Result<(), Error> {
        for table in ["events", "file_pages", "memos", "turns", "trimmed", "doomed"] {
            loop {
                let session = session.to_owned();
                let sql = format!(
                    "DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE session = ? LIMIT ?)"
                );
                let remove =
                    move |db: &Connection| db.execute(&sql, params![session, ROWS_AT_ONCE]);
                if self.write_to_make_room(remove).await? < ROWS_AT_ONCE as usize {
                    break;
                }
            }
        }
        self.shrink().await
    }

    /// Gives the journal's free pages back to the disk.
    pub async fn shrink(&self) -> Result<(), Error> {
        let vacuum = |db: &Connection| {
            // It frees one page for each step.
            db.prepare(&format!("PRAGMA incremental_vacuum({PAGES_AT_ONCE})"))?
                .query_map([], |_| Ok(()))?
                .try_fold(0, |freed, step| step.map(|()| freed + 1))
        };
        let mut large = false;
        while self.write_to_make_room(vacuum).await? == PAGES_AT_ONCE {
            large = true;
        }
        // The file gets shorter only at a checkpoint.
        if large { self.sync().await } else { Ok(()) }
    }
}

/// The parameters of [`VISIBLE`]: the account's id unless it sees all, and the unknown caller's if it
/// inherits.
pub(super) fn creators(account: &Account) -> (Option<String>, Option<&'static str>) {
    ((!account.sees_all).then(|| account.id.as_str().into()), account.inherits.then_some(""))
}

/// The index to use, and the conditions on the kind and on the workdir, which is parameter 5.
fn of_workdir_and_kinds(filter: &SessionFilter) -> String {
    const IS_COMMAND: &str = "iif(json_valid(options), options ->> 'harness' IS 'command', 0)";
    // A sub-agent's first memo names its parent.
    const PARENT: &str =
        "(SELECT body ->> 'parent' FROM memos WHERE session = sessions.id ORDER BY number LIMIT 1)";
    let [command, agent, sub_agent] =
        [SessionKind::Command, SessionKind::Agent, SessionKind::SubAgent]
            .map(|kind| filter.has_kind(kind));
    let with_model = match (agent, sub_agent) {
        (true, true) => "TRUE".into(),
        (true, false) => format!("{PARENT} IS NULL"),
        (false, _) => format!("{PARENT} IS NOT NULL"),
    };
    let (index, kinds) = match (command, agent || sub_agent) {
        (true, true) => ("sessions_by_use", format!("({with_model} OR {IS_COMMAND})")),
        (true, false) => ("sessions_by_kind", format!("{IS_COMMAND} = 1")),
        (false, _) => ("sessions_by_kind", format!("{IS_COMMAND} = 0 AND {with_model}")),
    };
    match filter.workdir {
        Some(_) => format!("INDEXED BY sessions_by_workdir WHERE workdir = ?5 AND {kinds}"),
        None => format!("INDEXED BY {index} WHERE {kinds}"),
    }
}

/// Inserts a session, or updates the fields that a request can change. The running turn writes the
/// others.
fn store(db: &Connection, record: &Record) -> rusqlite::Result<()> {
    let options = json(&record.options)?;
    let conversation = record.conversation.as_ref();
    execute(
        db,
        "INSERT INTO sessions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0, 0, ?)
         ON CONFLICT DO UPDATE SET options = excluded.options, title = excluded.title,
                                   creator = excluded.creator,
                                   updated = excluded.updated, turns = excluded.turns, measured = 0",
        params![
            record.id,
            record.workdir,
            record.first_path,
            options,
            record.forked_from,
            record.title,
            conversation.map(|conversation| &conversation.id),
            conversation.is_some_and(|conversation| conversation.established),
            micros(record.created),
            micros(record.updated),
            record.turns,
            record.finished,
            record.last_seq.cast_signed(),
            record.last_stop as i32,
            record.cost.known,
            record.cost.guessed,
            record.cost.unknown,
            record.note,
            record.creator.as_str(),
        ],
    )?;
    execute(db, "DELETE FROM doomed WHERE session = ?", [&record.id])
}

fn records(
    db: &Connection,
    filter: &str,
    parameters: impl Params,
) -> rusqlite::Result<Vec<Record>> {
    let record = |row: &rusqlite::Row<'_>| {
        let established = row.get("established")?;
        Ok(Record {
            id: row.get("id")?,
            creator: row.get::<_, String>("creator")?.into(),
            workdir: row.get("workdir")?,
            first_path: row.get("first_path")?,
            options: serde_json::from_str(&row.get::<_, String>("options")?).map_err(|error| {
                rusqlite::Error::FromSqlConversionFailure(3, Type::Text, error.into())
            })?,
            forked_from: row.get("forked_from")?,
            title: row.get("title")?,
            conversation: row
                .get::<_, Option<String>>("conversation")?
                .map(|id| Conversation { id, established }),
            created: from_micros(row.get("created")?),
            updated: from_micros(row.get("updated")?),
            note: row.get("note")?,
            turns: row.get("turns")?,
            finished: row.get("finished")?,
            last_seq: row.get::<_, i64>("last_seq")?.cast_unsigned(),
            last_stop: row.get::<_, i32>("last_stop")?.try_into().unwrap_or_default(),
            cost: Cost {
                known: row.get("cost")?,
                unknown: row.get("cost_unknown")?,
                guessed: row.get("cost_guessed")?,
            },
        })
    };
    db.prepare_cached(&format!("SELECT * FROM sessions {filter}"))?
        .query_map(parameters, record)?
        .collect()
}

pub(super) fn execute(db: &Connection, sql: &str, parameters: impl Params) -> rusqlite::Result<()> {
    db.prepare_cached(sql)?.execute(parameters).map(drop)
}

pub(super) fn micros(time: SystemTime) -> i64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    since.as_micros().try_into().unwrap_or(i64::MAX)
}

pub(super) fn from_micros(micros: i64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(micros.unsigned_abs())
}

pub(super) fn json(value: &impl Serialize) -> rusqlite::Result<String> {
    serde_json::to_string(value)
        .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
}
