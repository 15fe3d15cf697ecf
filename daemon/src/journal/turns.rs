//! What the journal knows of each turn beside its events.

use cavvy_proto::v1::StopReason;
use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{OptionalExtension, params};
use serde::{Deserialize, Serialize};

use super::{Error, Journal};
use crate::request::SessionId;

/// What a turn does.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    #[default]
    Run,
    /// `staged` says whether the turn that it takes back changed the stage.
    Undo {
        turn: u32,
        staged: bool,
    },
    Apply,
    Discard,
    Compact,
    /// Takes the files back to the end of the turn `to`, and the conversation too if it says so.
    Rewind {
        to: u32,
        conversation: bool,
    },
    Rebase,
}

impl Action {
    /// Whether the session's agent or command does the work, and not the daemon.
    pub fn uses_runtime(self) -> bool {
        matches!(self, Self::Run | Self::Compact)
    }

    /// Whether it works on the session's overlay, and not on the workdir itself.
    pub fn is_staged(self, session_is_staged: bool) -> bool {
        match self {
            Self::Run | Self::Compact | Self::Rewind { .. } | Self::Rebase => session_is_staged,
            Self::Undo { staged, .. } => staged,
            Self::Apply | Self::Discard => false,
        }
    }
}

impl FromSql for Action {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map_err(FromSqlError::other)
    }
}

/// A turn that was accepted and has no `done`.
#[derive(Debug)]
pub struct Unfinished {
    pub turn: u32,
    pub action: Action,
    /// Present if it has not started.
    pub prompt: Option<String>,
    pub progress: Option<String>,
}

/// A turn that has ended.
#[derive(Debug, Clone, Copy)]
pub struct PastTurn {
    pub turn: u32,
    pub action: Action,
    pub stop: StopReason,
    pub changed: bool,
    pub overlapped: bool,
}

impl PastTurn {
    /// Whether it may have stopped half-way through its changes.
    pub fn was_cut_short(&self) -> bool {
        self.stop != StopReason::Done && (self.changed || self.stop == StopReason::Interrupted)
    }
}

impl Journal {
    /// The seq of a turn's first event, if it has one.
    pub async fn first_seq(&self, session: SessionId, turn: u32) -> Result<Option<u64>, Error> {
        self.read(move |db| {
            let mut statement =
                db.prepare_cached("SELECT first_seq FROM turns WHERE session = ? AND turn = ?")?;
            let seq: Option<Option<i64>> =
                statement.query_row(params![session, turn], |row| row.get(0)).optional()?;
            Ok(seq.flatten().map(i64::cast_unsigned))
        })
        .await
    }

    pub async fn sessions_with_unfinished_turns(&self) -> Result<Vec<SessionId>, Error> {
        let sql = "SELECT DISTINCT session FROM turns WHERE stop IS NULL AND session NOT IN doomed";
        self.read(|db| db.prepare(sql)?.query_map([], |row| row.get(0))?.collect()).await
    }

    pub async fn unfinished(&self, session: SessionId) -> Result<Vec<Unfinished>, Error> {
        let sql = "SELECT turn, action, prompt, progress FROM turns WHERE session = ? AND stop IS NULL ORDER BY turn";
        let turn = |row: &rusqlite::Row<'_>| {
            let (turn, action, prompt, progress) = row.try_into()?;
            Ok(Unfinished { turn, action, prompt, progress })
        };
        self.read(move |db| db.prepare(sql)?.query_map([session], turn)?.collect()).await
    }

    pub async fn past_turns(&self, session: SessionId) -> Result<Vec<PastTurn>, Error> {
        let sql = "SELECT turn, action, stop, changed, overlapped FROM turns WHERE session = ? AND stop IS NOT NULL ORDER BY turn";
        let turn = |row: &rusqlite::Row<'_>| {
            let (turn, action, stop, changed, overlapped): (_, _, i32, _, _) = row.try_into()?;
            let stop = stop.try_into().unwrap_or_default();
            Ok(PastTurn { turn, action, stop, changed, overlapped })
        };
        self.read(move |db| db.prepare(sql)?.query_map([session], turn)?.collect()).await
    }
}
