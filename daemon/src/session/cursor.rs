//! Reads a session's events from the journal for one client. Streaming, attaching and replaying all
//! use it. Since it only reads, a slow client holds up no one.

use std::sync::Arc;

use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{Event, SessionState};
use prost::Message;

use super::handle::SessionHandle;
use crate::enforce::Responder;
use crate::execute::Status;
use crate::journal::Row;
use crate::request::backend::{Items, Until};
use crate::request::{Refusal, not_found};

/// A client's position in a session's events. It waits for new ones until it reaches its end.
pub struct Cursor {
    _responder: Option<Responder>,
    handle: Arc<SessionHandle>,
    next: u64,
    /// Events of earlier turns are passed over.
    first_turn: u32,
    until: Until,
    rows: Arc<[Row]>,
    /// How many of `rows` have been read.
    passed: usize,
}

impl Cursor {
    pub(super) fn new(
        handle: Arc<SessionHandle>,
        from: u64,
        first_turn: u32,
        until: Until,
    ) -> Self {
        Self {
            _responder: None,
            handle,
            next: from.max(1),
            first_turn,
            until,
            rows: Arc::default(),
            passed: 0,
        }
    }

    /// Marks its client as one that replies to the session's requests.
    pub fn serving(self) -> Self {
        Self { _responder: Some(self.handle.executor.pending.serve(&self.handle.id)), ..self }
    }

    pub fn into_stream(self) -> Items<Event> {
        let next =
            |mut cursor: Self| async { Ok(cursor.next().await?.map(|event| (event, cursor))) };
        Box::pin(futures_util::stream::try_unfold(self, next))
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

    /// Whether the next event is there without a wait for the turn.
    pub fn is_behind(&self) -> bool {
        self.handle.status.borrow().last_seq >= self.next
    }

    /// Waits until the next event is published, and says whether there is one.
    async fn wait(&self) -> Result<bool, Refusal> {
        if matches!(self.until, Until::Seq(last) if self.next > last) {
            return Ok(false);
        }
        let over = |status: &Status| match self.until {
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
        if self.passed == self.rows.len() {
            let recent = self.handle.status.borrow().recent.clone();
            (self.rows, self.passed) = match recent.binary_search_by_key(&self.next, |row| row.seq)
            {
                Ok(at) => (recent, at),
                Err(_) => {
                    (self.handle.executor.journal.rows(session.clone(), self.next).await?.into(), 0)
                }
            };
        }
        // A published event is missing only if the session has been removed since.
        let row = self
            .rows
            .get(self.passed)
            .filter(|row| row.first_seq() <= self.next)
            .ok_or_else(|| not_found(session))?;
        let mut event = Event::decode(&row.body[..]).map_err(|error| {
            Refusal::storage(format!("event {} in the journal is damaged: {error}", self.next))
        })?;
        if let Some(Kind::Approval(approval)) = &mut event.kind
            && approval.preview.is_empty()
        {
            approval.preview =
                self.handle.executor.pending.preview(&approval.id).unwrap_or_default();
        }
        let seq = self.next;
        self.passed += usize::from(row.seq == seq);
        self.next += 1;
        Ok(Event { session: session.to_string(), seq, ..event })
    }
}
