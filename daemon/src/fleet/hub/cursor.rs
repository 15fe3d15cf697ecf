//! A client's place in a session's logs. It only reads, so a slow client holds up no one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use cavvy_link::SessionRef;
use cavvy_link::state::{Batch, SessionRecord};
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{AttachRequest, Event, Phase};
use futures_util::StreamExt;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::Hub;
use super::gossip::Subscription;
use super::log::{TurnLog, subject};
use super::store::decode;
use crate::request::backend::{Items, Until};
use crate::request::{Account, Refusal, not_found};

/// Gossip can be lost, so JetStream is asked this often anyway.
const POLL: Duration = Duration::from_secs(2);
/// The delay before a runner is told that a client replies to requests. The runner waits for longer
/// than this, so a short turn is spared the call.
const SERVE_PAUSE: Duration = Duration::from_millis(500);

/// Reads a session's events in order, from the logs of its turns.
pub struct Cursor {
    hub: Arc<Hub>,
    session: String,
    subscription: Subscription,
    /// The turn that is being read, and the revision of its last batch so far.
    turn: u32,
    revision: u64,
    /// Earlier events are passed over.
    from: u64,
    last_seq: u64,
    until: Until,
    events: VecDeque<Event>,
    /// Whether the log had nothing more when the notifications were last checked.
    is_current: bool,
    _serving: Option<AbortOnDropHandle<()>>,
}

impl Cursor {
    pub fn of_turn(hub: Arc<Hub>, session: String, turn: u32) -> Self {
        Self {
            subscription: hub.notifiers.subscribe(&session),
            hub,
            session,
            turn,
            revision: 0,
            from: 0,
            last_seq: 0,
            until: Until::EndOfTurn(turn),
            events: VecDeque::new(),
            is_current: false,
            _serving: None,
        }
    }

    pub async fn attach(
        hub: Arc<Hub>,
        record: SessionRecord,
        request: &AttachRequest,
    ) -> Result<Self, Refusal> {
        let from = request.from_seq;
        let until = match Until::of(request, &record.id, record.turns, record.finished)? {
            Some(until) => until,
            None => Until::Seq(hub.last_seq(&record).await?),
        };
        let turn = match request.turn {
            0 => turn_with(&hub, &record, from).await?,
            turn => turn,
        };
        // A turn that waits behind another has nothing that is stored now.
        let until = if matches!(until, Until::Seq(_)) && turn > record.finished + 1 {
            Until::Seq(0)
        } else {
            until
        };
        let last_seq = if turn > record.finished { record.last_seq } else { 0 };
        Ok(Self { from, until, last_seq, ..Self::of_turn(hub, record.id, turn) })
    }

    /// Marks its client as one that replies to the session's requests.
    pub fn serving(self) -> Self {
        let task = tokio::spawn(serve(self.hub.clone(), self.session.clone()));
        Self { _serving: Some(AbortOnDropHandle::new(task)), ..self }
    }

    pub fn into_stream(self) -> Items<Event> {
        let next =
            |mut cursor: Self| async { Ok(cursor.next().await?.map(|event| (event, cursor))) };
        futures_util::stream::try_unfold(self, next).boxed()
    }

    async fn next(&mut self) -> Result<Option<Event>, Refusal> {
        loop {
            match self.until {
                Until::Seq(last) if self.last_seq >= last => return Ok(None),
                Until::EndOfTurn(last) if self.turn > last => return Ok(None),
                _ => {}
            }
            let Some(mut event) = self.events.pop_front() else {
                if !self.fill().await? {
                    return Ok(None);
                }
                continue;
            };
            self.last_seq = event.seq;
            if matches!(event.kind, Some(Kind::Done(_))) {
                // The client's next call must find the turn ended, so wait until the record says
                // so.
                while self.progress()?.0 < self.turn {
                    self.subscription.wait(POLL).await;
                }
                (self.turn, self.revision, self.is_current) = (self.turn + 1, 0, false);
            }
            if event.seq < self.from {
                continue;
            }
            if let Some(Kind::Approval(ask)) = &mut event.kind
                && ask.phase() == Phase::Output
            {
                let waiting =
                    self.hub.approvals(&Account::owner(), &self.session).await.unwrap_or_default();
                let mut asks = waiting.into_iter().filter_map(|pending| pending.approval);
                ask.preview = asks.find(|it| it.id == ask.id).unwrap_or_default().preview;
            }
            return Ok(Some(Event { session: self.session.clone(), ..event }));
        }
    }

    /// How many turns have ended, how many were accepted, and whether the session is closed.
    fn progress(&self) -> Result<(u32, u32, bool), Refusal> {
        let view = self.hub.view();
        let session = view.sessions.get(&self.session).ok_or_else(|| not_found(&self.session))?;
        Ok((session.finished, session.finished + session.pending.len() as u32, session.is_closed))
    }

    /// Waits for the next batch, and says whether there is one.
    async fn fill(&mut self) -> Result<bool, Refusal> {
        loop {
            if self.is_current {
                self.subscription.wait(POLL).await;
            }
            let latest = self.subscription.latest().filter(|it| it.turn == self.turn);
            if let Some(next) = latest.filter(|it| it.after == self.revision) {
                (self.revision, self.is_current) = (next.revision, true);
                self.events = next.batch.events.clone().into();
                return Ok(true);
            }
            let (finished, turns, is_closed) = self.progress()?;
            let next =
                self.hub.events.next(&subject(&self.session, self.turn), self.revision).await?;
            self.is_current = next.is_none();
            match next {
                Some(stored) => {
                    (self.revision, self.events) =
                        (stored.revision, decode::<Batch>(&stored)?.events.into());
                    return Ok(true);
                }
                None if self.until == Until::Closed && self.turn > turns => {
                    // A runner closes an idle session by itself, and tells no one.
                    let is_closed = is_closed || self.hub.has_closed(&self.session).await?;
                    if is_closed {
                        return Ok(false);
                    }
                }

                // The session was removed, or the turn was refused after a repeat of its request
                // had been given its number.
                None if self.turn <= finished || self.turn > turns => {
                    return Err(not_found(&self.session));
                }
                None => {}
            }
        }
    }
}

impl Hub {
    pub async fn last_seq(&self, record: &SessionRecord) -> Result<u64, Refusal> {
        if record.pending.is_empty() {
            return Ok(record.last_seq);
        }
        Ok(TurnLog::read(self, &record.id, record.finished + 1, record.last_seq).await?.seq)
    }
}

/// The first turn that may have an event from this number on.
async fn turn_with(hub: &Hub, record: &SessionRecord, seq: u64) -> Result<u32, Refusal> {
    let (mut low, mut high) = match seq {
        0 | 1 => (1, 1),
        _ if seq > record.last_seq => (record.finished + 1, record.finished + 1),
        _ => (1, record.finished),
    };
    while low < high {
        let middle = low.midpoint(high);
        if TurnLog::read(hub, &record.id, middle, 0).await?.seq < seq {
            low = middle + 1
        } else {
            high = middle
        }
    }
    Ok(low)
}

async fn serve(hub: Arc<Hub>, session: String) {
    loop {
        sleep(SERVE_PAUSE).await;
        let place = hub
            .view()
            .sessions
            .get(&session)
            .map(|it| (it.runner.clone(), it.runner_id.clone(), it.local.clone()));
        let Some((runner, id, local)) = place else { return };
        if let Ok(channel) = hub.channel(&runner, &id).await
            && let Ok(mut held) = channel
                .call(channel.api().serve(SessionRef { local, ..SessionRef::default() }))
                .await
        {
            let _ = held.message().await;
        }
    }
}
