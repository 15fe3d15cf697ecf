//! A client's place in a session's journal. Streaming, attaching and replaying are all this, and
//! since it only reads, a slow client holds up no one.

use std::collections::VecDeque;
use std::sync::Arc;

use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{Event, SessionState};
use prost::Message;

use super::handle::Handle;
use crate::journal::{Journal, Row};
use crate::refusal::Refusal;

/// Where a cursor ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Until {
    Seq(u64),
    EndOfTurn(u32),
    Closed,
}

pub struct Cursor {
    journal: Journal,
    handle: Arc<Handle>,
    next: u64,
    /// Events of earlier turns are passed over.
    first_turn: u32,
    until: Until,
    rows: VecDeque<Row>,
}

impl Cursor {
    pub(super) fn new(
        journal: Journal,
        handle: Arc<Handle>,
        from: u64,
        first_turn: u32,
        until: Until,
    ) -> Self {
        Self { journal, handle, next: from.max(1), first_turn, until, rows: VecDeque::new() }
    }

    /// The next event, or nothing at the cursor's end.
    pub async fn next(&mut self) -> Result<Option<Event>, Refusal> {
        while self.wait().await? {
            let event = self.read().await?;
            if let Until::EndOfTurn(last) = self.until {
                if event.turn > last {
                    break;
                }
                if event.turn == last && matches!(event.kind, Some(Kind::Done(_))) {
                    self.until = Until::Seq(event.seq);
                }
            }
            if event.turn >= self.first_turn {
                return Ok(Some(event));
            }
        }
        self.until = Until::Seq(0);
        Ok(None)
    }

    /// Waits until the next event is published, and says whether there is one.
    async fn wait(&self) -> Result<bool, Refusal> {
        if matches!(self.until, Until::Seq(last) if self.next > last) {
            return Ok(false);
        }
        let over = |status: &super::Status| match self.until {
            Until::Seq(_) => false,
            Until::EndOfTurn(turn) => status.finished >= turn,
            Until::Closed => status.state == SessionState::Closed,
        };
        if self.handle.status.borrow().last_seq < self.next {
            self.handle.until(|status| status.last_seq >= self.next || over(status)).await;
        }
        let status = self.handle.status.borrow();
        match &status.gone {
            Some(refusal) if status.last_seq < self.next => Err(refusal.clone()),
            _ => Ok(status.last_seq >= self.next),
        }
    }

    async fn read(&mut self) -> Result<Event, Refusal> {
        let session = &self.handle.id;
        if self.rows.is_empty() {
            self.rows = self.journal.rows(session.clone(), self.next).await?.into();
        }
        // A published event is missing only if the session has been removed since.
        let row = self
            .rows
            .front()
            .filter(|row| row.first_seq() <= self.next)
            .ok_or_else(|| super::not_found(session))?;
        let event = Event::decode(&row.body[..]).map_err(|error| {
            Refusal::storage(format!("event {} in the journal is damaged: {error}", self.next))
        })?;
        let seq = self.next;
        self.rows.pop_front_if(|row| row.seq == seq);
        self.next += 1;
        Ok(Event { session: session.clone(), seq, ..event })
    }
}
