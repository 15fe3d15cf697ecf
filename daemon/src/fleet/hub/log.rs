//! A turn's events in JetStream. The hub numbers them, and clients see none before it is stored.

use std::sync::Arc;

use cavvy_link::state::Batch;
use cavvy_link::state::gossip::Kind as Gossip;
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{ApprovalResolved, Event, Verdict};
use prost::Message;

use super::Hub;
use super::store::decode;
use crate::request::{Reason, Refusal};

/// Further asks that are open at once get no `approval_resolved` if their runner is lost.
const MAX_OPEN: usize = 256;

/// A batch that has just been stored.
pub struct Appended {
    pub turn: u32,
    /// The revision of the turn's batch before it, or 0.
    pub after: u64,
    pub revision: u64,
    pub batch: Batch,
}

/// The last batch in a turn's log, after which the next is appended.
#[derive(Clone)]
pub struct TurnLog {
    session: String,
    pub turn: u32,
    pub last: Arc<Appended>,
    /// The sequence number of the session's last event.
    pub seq: u64,
}

pub fn subject(session: &str, turn: u32) -> String {
    format!("{session}.{turn}")
}

impl TurnLog {
    /// The log of a turn that has no event. `seq` is the last of the turn before.
    pub fn empty(session: &str, turn: u32, seq: u64) -> Self {
        let last = Arc::new(Appended { turn, after: 0, revision: 0, batch: Batch::default() });
        Self { session: session.into(), turn, last, seq }
    }

    pub async fn read(hub: &Hub, session: &str, turn: u32, seq: u64) -> Result<Self, Refusal> {
        let stored = hub.events.last(&subject(session, turn)).await?;
        let (revision, batch): (_, Batch) = (stored.revision, decode(&stored)?);
        let seq = batch.events.last().map_or(seq, |event| event.seq);
        let last = Arc::new(Appended { turn, after: 0, revision, batch });
        Ok(Self { session: session.into(), turn, last, seq })
    }

    pub fn is_empty(&self) -> bool {
        self.last.revision == 0
    }

    pub fn is_done(&self) -> bool {
        self.last.batch.events.last().is_some_and(|event| matches!(event.kind, Some(Kind::Done(_))))
    }

    /// An empty batch that carries on the last one's state.
    pub fn next_batch(&self) -> Batch {
        let Batch { runner_seq, started, open, bytes, .. } = &self.last.batch;
        Batch {
            runner_seq: *runner_seq,
            started: *started,
            open: open.clone(),
            bytes: *bytes,
            ..Batch::default()
        }
    }

    /// After an error the log has to be read again.
    pub async fn append(&mut self, hub: &Hub, mut batch: Batch) -> Result<(), Refusal> {
        let mut events = std::mem::take(&mut batch.events);
        for (event, seq) in events.iter_mut().zip(self.seq + 1..) {
            (event.turn, event.seq) = (self.turn, seq);
            event.session.clear();
            track_event(&mut batch, event);
        }
        batch.events = events;
        let (subject, bytes) = (subject(&self.session, self.turn), batch.encode_to_vec());
        let revision = hub.events.append(&subject, self.last.revision, bytes.into()).await?;
        let revision =
            revision.ok_or_else(|| Refusal::new(Reason::Unreachable, "another hub wrote first"))?;
        self.seq += batch.events.len() as u64;
        hub.counters.events.inc_by(batch.events.len() as u64);
        self.last =
            Arc::new(Appended { turn: self.turn, after: self.last.revision, revision, batch });
        hub.notifiers.notify(&self.session, Some(self.last.clone()));
        hub.broadcast(Gossip::Events(self.session.clone()));
        hub.announce_batch(&self.session, &self.last.batch);
        Ok(())
    }
}

fn track_event(batch: &mut Batch, event: &Event) {
    match &event.kind {
        Some(Kind::Started(_)) => batch.started = true,
        Some(Kind::Approval(ask)) if batch.open.len() < MAX_OPEN => {
            batch.open.push(ApprovalResolved {
                id: ask.id.clone(),
                verdict: Verdict::Expired.into(),
                by: "turn-ended".into(),
                phase: ask.phase,
                policy: crate::text::head(&ask.policy, 1 << 10).into(),
                reason: String::new(),
            })
        }
        Some(Kind::ApprovalResolved(end)) => batch.open.retain(|ask| ask.id != end.id),
        _ => {}
    }
}

pub fn event(kind: Kind) -> Event {
    Event { time: super::record::now(), kind: Some(kind), ..Event::default() }
}

#[cfg(test)]
mod tests {
    use cavvy_proto::v1::Approval;

    use super::*;

    #[test]
    fn a_log_keeps_track_of_256_open_asks() {
        let mut batch = Batch::default();
        for id in (1..=257).map(|number| number.to_string()) {
            track_event(&mut batch, &event(Kind::Approval(Approval { id, ..Approval::default() })));
        }
        assert_eq!((batch.open.len(), &batch.open[255].id[..]), (256, "256"));
    }
}
