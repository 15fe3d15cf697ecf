//! Numbers a session's events and writes them to the journal. Nothing else does.

use std::time::SystemTime;

use cavvy_files::{Bookmark, Update};
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{Event, StopReason, UserSource};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::changes::Changes;
use super::events;
use super::turn::{Ending, Tally};
use crate::journal::{self, Append, Conversation, Cost, Finish, Journal, Record, Row};

/// The limit on what the agent's next turn is told.
const MAX_NOTE: usize = 16 << 10;

/// What a turn's `done` needs if the daemon dies first.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    pub tally: Tally,
    pub bookmark: Option<Bookmark>,
    pub overlapped: bool,
}

pub struct Log {
    journal: Journal,
    session: String,
    /// The last seq that is in the journal.
    pub last_seq: u64,
    pub finished: u32,
    pub cost: Cost,
    pub conversation: Option<Conversation>,
    /// What the agent's next turn is told.
    pub note: String,
    pending: Append,
    /// How many of the pending rows begin the turn.
    opening: usize,
    /// The size of the turn's events so far, those of file changes aside.
    pub turn_bytes: usize,
}

impl Log {
    pub fn new(journal: Journal, record: &Record) -> Self {
        Self {
            journal,
            session: record.id.clone(),
            last_seq: record.last_seq,
            finished: record.finished,
            cost: record.cost,
            conversation: record.conversation.clone(),
            note: record.note.clone(),
            pending: Append::default(),
            opening: 0,
            turn_bytes: 0,
        }
    }

    /// The number of the turn that is being written.
    pub fn turn(&self) -> u32 {
        self.finished + 1
    }

    pub fn begin(&mut self, started: Kind, prompt: &str) {
        self.pending.starts = true;
        self.push(started);
        self.push(events::user(prompt, UserSource::Prompt));
        self.opening = self.pending.rows.len();
    }

    pub fn push(&mut self, kind: Kind) {
        let omitted = matches!(&kind, Kind::Output(output) if output.omitted);
        let counted = !omitted && !matches!(kind, Kind::FileChange(_));
        let event = Event {
            turn: self.turn(),
            time: Some(SystemTime::now().into()),
            kind: Some(kind),
            ..Event::default()
        };
        let body = event.encode_to_vec();
        self.turn_bytes += if counted { body.len() } else { 0 };
        let seq = self.last_seq + self.pending.rows.len() as u64 + 1;
        self.pending.rows.push(Row { seq, omitted: omitted.into(), body });
    }

    /// Adds a file tracker's change or notice.
    pub fn push_update(&mut self, update: Update) {
        match update {
            Update::Change(change) => self.push(Kind::FileChange(events::file_change(change))),
            Update::Notice(notice) => self.push(events::notice(notice.code, notice.message)),
            Update::Ready(_) => {}
        }
    }

    pub fn pending_events(&self) -> usize {
        self.pending.rows.len()
    }

    pub fn save_progress(&mut self, progress: &Progress) {
        self.pending.progress = serde_json::to_string(progress).ok();
    }

    pub fn save_conversation(&mut self, conversation: Option<Conversation>) {
        if self.conversation != conversation {
            self.pending.conversation = Some(conversation.clone());
            self.conversation = conversation;
        }
    }

    /// Replaces what the agent's next turn is told.
    pub fn save_note(&mut self, note: &str) {
        let note = crate::text::without_middle(note, MAX_NOTE);
        if self.note != note {
            self.note = note.into();
            self.pending.note = Some(self.note.clone());
        }
    }

    fn is_flushed(&self) -> bool {
        self.pending.rows.is_empty()
            && self.pending.progress.is_none()
            && self.pending.conversation.is_none()
            && self.pending.note.is_none()
    }

    /// Commits what is pending. If that fails the events are dropped, which no client has seen,
    /// except those that begin the turn.
    pub async fn flush(&mut self) -> Result<(), journal::Error> {
        if self.is_flushed() {
            return Ok(());
        }
        let append = std::mem::take(&mut self.pending);
        let count = append.rows.len() as u64;
        let kept = Append {
            rows: append.rows[..self.opening].to_vec(),
            starts: append.starts,
            conversation: append.conversation.clone(),
            note: append.note.clone(),
            ..Append::default()
        };
        let written = self.journal.append(self.session.clone(), self.turn(), append).await;
        match written {
            Ok(()) => (self.last_seq, self.opening) = (self.last_seq + count, 0),
            Err(_) => self.pending = kept,
        }
        written
    }

    /// Commits the turn's `done`. If the journal cannot take it, a smaller one says so.
    pub async fn finish(
        &mut self,
        ending: Ending,
        tally: Tally,
        changes: Changes,
    ) -> Result<(), journal::Error> {
        let brief =
            Changes { any: changes.any, overlapped: changes.overlapped, ..Changes::default() };
        let Err(error) = self.write_done(ending.clone(), tally, changes).await else {
            return Ok(());
        };
        let cause = if ending.reason == StopReason::Interrupted {
            ending.reason
        } else {
            StopReason::RuntimeError
        };
        self.journal.make_room().await;
        let text = format!("{error}. The turn's changes to files are not listed");
        self.write_done(Ending::new(cause, text), tally, brief).await
    }

    async fn write_done(
        &mut self,
        ending: Ending,
        tally: Tally,
        changes: Changes,
    ) -> Result<(), journal::Error> {
        let session_cost = self.cost.plus(tally.cost);
        self.pending.finish = Some(Finish {
            stop: ending.reason,
            session_cost,
            changed: changes.any,
            overlapped: changes.overlapped,
        });
        let (done, pages) = events::done(self.turn(), ending, tally, session_cost, changes);
        self.pending.pages = pages;
        self.push(Kind::Done(done));
        self.flush().await?;
        self.finished += 1;
        self.cost = session_cost;
        self.turn_bytes = 0;
        Ok(())
    }
}
