//! Numbers a session's events and writes them to the journal. Nothing else does.

use std::sync::Arc;
use std::time::SystemTime;

use cavvy_files::{RecoveryPoint, Update};
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{Event, StopReason};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::changes::TurnChanges;
use super::done;
use super::memory::Memory;
use crate::activity::{self, Feed, Subject};
use crate::events;
use crate::journal::{self, Append, Conversation, Cost, Finish, Journal, Record, Row};
use crate::metrics::TurnMetrics;
use crate::request::SessionId;
use crate::turn::{Ending, OpenApproval, Tally};

/// The limit on the note that is put before the next turn's prompt.
const MAX_NOTE: usize = 1 << 20;
/// The limit on one turn's events, which only a runtime gone wrong can reach.
const MAX_TURN_BYTES: usize = 256 << 20;
/// The largest commit whose rows stay in memory until the next.
const MAX_RECENT: usize = 32 << 10;

/// A running turn's state, stored as JSON, from which its `done` is built if the daemon dies first.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    pub tally: Tally,
    /// Where the file tracker can pick up the turn's changes after a crash.
    pub bookmark: Option<RecoveryPoint>,
    /// The approvals that are pending.
    #[serde(default)]
    pub asks: Vec<OpenApproval>,
    /// The steering messages that the model has not received.
    #[serde(default)]
    pub unsaid: Vec<String>,
}

/// The writer of one session's events. It buffers them until [`EventLog::flush`].
pub struct EventLog {
    journal: Journal,
    session: SessionId,
    /// The last seq that is in the journal.
    pub last_seq: u64,
    /// The last commit's rows, or none.
    pub recent: Arc<[Row]>,
    pub finished: u32,
    pub last_stop: StopReason,
    pub cost: Cost,
    pub conversation: Option<Conversation>,
    /// The note that is put before the next turn's prompt.
    pub note: String,
    memory: Option<Arc<Memory>>,
    pub metrics: TurnMetrics,
    feed: Option<(Arc<Feed>, Subject)>,
    /// Those of the pending events that go to the feed once they are stored.
    unannounced: Vec<Event>,
    pending: Append,
    /// How many of the pending rows begin the turn.
    opening: usize,
    /// The size of the turn's events so far, those of file changes aside.
    turn_bytes: usize,
}

impl EventLog {
    pub fn new(journal: Journal, record: &Record) -> Self {
        Self {
            journal,
            session: record.id.clone(),
            last_seq: record.last_seq,
            recent: Arc::default(),
            finished: record.finished,
            cost: record.cost,
            conversation: record.conversation.clone(),
            note: record.note.clone(),
            memory: None,
            metrics: TurnMetrics::default(),
            last_stop: record.last_stop,
            feed: None,
            unannounced: Vec::new(),
            pending: Append::default(),
            opening: 0,
            turn_bytes: 0,
        }
    }

    /// Sets where the next turn's start, approvals and end are announced. A sub-agent's go nowhere.
    pub fn announce_to(&mut self, feed: Option<&Arc<Feed>>, record: &Record) {
        let subject = || Subject {
            session: record.id.to_string(),
            creator: record.creator.clone(),
            title: record.title.clone(),
            meta: record.options.meta.clone(),
        };
        self.feed = feed.map(|feed| (feed.clone(), subject()));
    }

    /// The number of the turn that is being written.
    pub fn turn(&self) -> u32 {
        self.finished + 1
    }

    /// The session's memory, which is read on first use.
    pub async fn memory(&mut self) -> Result<Arc<Memory>, journal::Error> {
        if let Some(memory) = &self.memory {
            return Ok(memory.clone());
        }
        let memory = Memory::load(&self.journal, &self.session).await?;
        Ok(self.memory.insert(memory.into()).clone())
    }

    /// Adds the steering messages that the model did not receive to the note for the next turn.
    pub fn defer_steering(&mut self, steering: &[String]) {
        if !steering.is_empty() {
            let message =
                "the turn ended before the model got what was said; its next turn begins with that";
            self.push(events::notice("say_deferred", message));
            self.save_note(&format!("{}{}\n", self.note, steering.join("\n")));
        }
    }

    pub fn begin(&mut self, started: Kind, prompt: &str) {
        self.begin_with_images(started, prompt, Vec::new());
    }

    pub fn begin_with_images(&mut self, started: Kind, prompt: &str, names: Vec<String>) {
        self.pending.starts = true;
        self.push(started);
        self.push(events::prompt(prompt, names));
        self.opening = self.pending.rows.len();
    }

    pub fn push(&mut self, kind: Kind) {
        self.metrics.observe(&self.session, self.turn(), &kind);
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
        if activity::is_announced(&event) {
            self.unannounced.push(Event { seq, ..event });
        }
    }

    /// Fails once the turn's events have passed their limit.
    pub fn check_size(&self) -> Result<(), String> {
        if self.turn_bytes > MAX_TURN_BYTES {
            return Err(format!(
                "the runtime said more than {} MiB in one turn",
                MAX_TURN_BYTES >> 20
            ));
        }
        Ok(())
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

    /// Replaces the note for the next turn.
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
        let is_small = append.rows.iter().map(|row| row.body.len()).sum::<usize>() <= MAX_RECENT;
        // The journal merges rows of omitted output, and every reader has to get the same.
        let is_as_stored = append.rows.iter().all(|row| row.omitted == 0);
        let recent =
            if is_small && is_as_stored { append.rows.as_slice().into() } else { Arc::default() };
        let written = self.journal.append(self.session.clone(), self.turn(), append).await;
        match written {
            Ok(()) if count == 0 => {}
            Ok(()) => {
                (self.last_seq, self.recent, self.opening) = (self.last_seq + count, recent, 0)
            }
            Err(_) => self.pending = kept,
        }
        if written.is_err() {
            self.unannounced.retain(|event| event.seq <= self.last_seq + self.opening as u64);
            return written;
        }
        for event in std::mem::take(&mut self.unannounced) {
            if let Some((feed, subject)) = &self.feed {
                feed.announce(&subject.creator, subject.activity(event));
            }
        }
        written
    }

    /// Commits the turn's `done`. If the journal cannot take it, a smaller one says so.
    pub async fn finish(
        &mut self,
        ending: Ending,
        tally: Tally,
        mut changes: TurnChanges,
    ) -> Result<(), journal::Error> {
        let mut brief = TurnChanges { any: changes.any, ..TurnChanges::default() };
        brief.outcome.unattributed = changes.outcome.unattributed;
        // Crash recovery needs these logs until `done` is committed.
        let _recovery_logs = std::mem::take(&mut changes.recovery_logs);
        let Err(error) = self.write_done(ending.clone(), tally, changes).await else {
            return Ok(());
        };
        let cause = match ending.reason {
            StopReason::Interrupted => StopReason::Interrupted,
            _ => StopReason::RuntimeError,
        };
        self.journal.make_room().await;
        let text = format!("{error}. The turn's changes to files are not listed");
        self.write_done(Ending::new(cause, text), tally, brief).await
    }

    async fn write_done(
        &mut self,
        ending: Ending,
        tally: Tally,
        changes: TurnChanges,
    ) -> Result<(), journal::Error> {
        let session_cost = self.cost.plus(tally.cost);
        self.pending.finish = Some(Finish {
            stop: ending.reason,
            session_cost,
            changed: changes.any,
            overlapped: changes.outcome.unattributed,
        });
        self.last_stop = ending.reason;
        let (done, pages) = done::build(self.turn(), ending, tally, session_cost, changes.outcome);
        self.pending.pages = pages;
        self.push(Kind::Done(done));
        self.flush().await?;
        self.metrics.end(&self.session, self.turn());
        self.finished += 1;
        self.cost = session_cost;
        self.turn_bytes = 0;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log(folder: &std::path::Path) -> EventLog {
        let journal = Journal::open(&folder.join("journal")).unwrap();
        EventLog::new(journal, &crate::testing::record("s", SystemTime::now()))
    }

    #[tokio::test]
    async fn a_turn_may_have_256_mib_of_events_beside_its_file_changes() {
        let folder = tempfile::tempdir().unwrap();
        let mut log = log(folder.path());
        log.push(events::notice("a", "b"));
        let first = log.turn_bytes;
        assert_eq!(first, log.pending.rows[0].body.len());
        log.turn_bytes += (256 << 20) - first;
        log.push(Kind::FileChange(Default::default()));
        assert_eq!(log.check_size(), Ok(()));
        log.turn_bytes += 1;
        assert!(log.check_size().unwrap_err().contains("256 MiB"));
    }

    #[tokio::test]
    async fn a_note_for_the_next_turn_may_have_1_mib() {
        let folder = tempfile::tempdir().unwrap();
        let mut log = log(folder.path());
        for past in [0, 1] {
            log.save_note(&"x".repeat((1 << 20) + past));
            assert!(log.note.len() <= 1 << 20);
            assert_eq!(log.note.contains('…'), past == 1);
        }
    }
}
