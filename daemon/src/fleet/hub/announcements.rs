//! Brings the starts, approvals and ends of the fleet's turns to every hub's readers.
//!
//! The hub that stores an event announces it: to its own readers, to its `[[notify]]` entries, and by
//! gossip to the other hubs, which only show it. So each event is notified once. Gossip can be lost,
//! so each message has its hub's count of announcements, and a gap ends the readers' streams.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use cavvy_link::state::gossip::Kind;
use cavvy_link::state::{Announcement, Batch};
use cavvy_proto::v1::Event;

use super::view::time;
use super::{Hub, lock};
use crate::activity::{Subject, is_announced};
use crate::request::{Reason, Refusal};

/// Past this many hubs, of which nearly all have stopped, their counts are forgotten.
const MAX_HUBS: usize = 1024;

/// What a hub remembers of its own announcements and of the others'.
pub struct Announcements {
    started: SystemTime,
    /// How many this hub has broadcast.
    pub sent: Mutex<u64>,
    /// The same for each other hub, as of its last message.
    received: Mutex<HashMap<String, u64>>,
    /// For each session that has a turn, and for some that have had one.
    sessions: Mutex<HashMap<String, Heard>>,
}

#[derive(Default)]
struct Heard {
    /// The last event that any hub is known to have announced.
    seq: u64,
    /// How many approvals wait. Only the hub that drives the turn knows.
    waiting: usize,
}

impl Default for Announcements {
    fn default() -> Self {
        let (sent, received, sessions) = Default::default();
        Self { started: SystemTime::now(), sent, received, sessions }
    }
}

impl Hub {
    /// Announces a batch that this hub has just stored.
    pub fn announce_batch(&self, session: &str, batch: &Batch) {
        for event in batch.events.iter().filter(|event| is_announced(event)) {
            self.note(session, |heard| heard.waiting = batch.open.len());
            self.announce_event(session, event);
        }
    }

    /// Takes the last batch of a log that was read again. Whoever stored it may have died before it
    /// could announce it, or may never have learnt that it was stored.
    pub fn announce_if_unheard(&self, session: &str, batch: &Batch) {
        let known = self.note(session, |heard| {
            heard.waiting = batch.open.len();
            heard.seq
        });
        // What is older than this hub was announced without its hearing of it.
        let is_unheard =
            |event: &&Event| event.seq > known && time(event.time) > self.announcements.started;
        for event in batch.events.iter().filter(|event| is_announced(event)).filter(is_unheard) {
            self.announce_event(session, event);
        }
    }

    fn announce_event(&self, session: &str, event: &Event) {
        let subject = self.view().sessions.get(session).map(|known| Subject {
            session: session.into(),
            creator: known.creator.clone(),
            title: known.title.clone(),
            meta: known.meta.clone(),
        });
        let Some(subject) = subject else { return };
        self.note(session, |heard| heard.seq = event.seq);
        let (activity, creator) =
            (subject.activity(event.clone()), subject.creator.as_str().into());
        self.broadcast(Kind::Activity(Announcement { activity: Some(activity.clone()), creator }));
        self.activity.announce(&subject.creator, activity);
    }

    /// Takes another hub's announcement.
    pub fn hear(&self, Announcement { activity, creator }: Announcement) {
        let activity = Arc::new(activity.unwrap_or_default());
        if let Some(event) = &activity.event {
            self.note(&event.session, |heard| heard.seq = event.seq);
            self.activity.show(&creator.into(), &activity);
        }
    }

    /// Compares the count in another hub's message with what has arrived from it.
    pub fn check_for_loss(&self, hub: &str, announced: u64, is_announcement: bool) {
        let mut received = lock(&self.announcements.received);
        if received.len() > MAX_HUBS {
            received.clear();
        }
        let before = received.insert(hub.into(), announced).unwrap_or(0);
        if announced > before + u64::from(is_announcement) {
            let message = "this hub has missed events of another; follow them again, and see \
                           `cavvy ls` for what was missed";
            self.activity.interrupt(&Refusal::new(Reason::Unreachable, message));
        }
    }

    fn note<T>(&self, session: &str, change: impl FnOnce(&mut Heard) -> T) -> T {
        let mut sessions = lock(&self.announcements.sessions);
        // Idle sessions are cleared only when the map would grow, which keeps the cost constant.
        if sessions.len() == sessions.capacity() {
            let view = self.view();
            sessions.retain(|id, _| view.active.contains(id));
        }
        change(sessions.entry(session.into()).or_default())
    }

    /// How many approvals wait in the turns that this hub drives.
    pub fn waiting_approvals(&self) -> usize {
        let (sessions, view) = (lock(&self.announcements.sessions), self.view());
        let is_own = |id: &&String| {
            view.sessions[*id].pending.first().is_some_and(|it| it.driver == self.id)
        };
        view.active.iter().filter(is_own).filter_map(|id| Some(sessions.get(id)?.waiting)).sum()
    }

    /// Resolves once the view has the end of this turn.
    pub async fn until_finished(self: Arc<Self>, session: String, turn: u32) {
        let mut subscription = self.notifiers.subscribe(&session);
        let is_running = || self.view().sessions.get(&session).is_some_and(|it| it.finished < turn);
        while is_running() {
            subscription.wait(Duration::MAX).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use cavvy_link::state::{Pending, SessionRecord};
    use cavvy_proto::v1::event::Kind;
    use futures_util::StreamExt;

    use super::*;
    use crate::fleet::hub::fixture::TestHub;
    use crate::fleet::hub::log::event;
    use crate::fleet::hub::view::SessionDigest;
    use crate::request::Account;

    #[tokio::test]
    async fn what_a_dead_hub_left_unsaid_is_announced_once_and_a_lost_message_ends_the_stream() {
        let hub = TestHub::start("").await.cut_off().await;
        let record =
            SessionRecord { pending: vec![Pending::default()], ..SessionRecord::default() };
        hub.view().set_session("s", 1, Some(SessionDigest::of(&record, 1)));
        let stream = hub.activity.follow(Account::owner(), [].into(), |_, _| async {}).unwrap();
        let ask = |seq| Event { seq, ..event(Kind::Approval(Default::default())) };
        let older = Event { time: Some(SystemTime::UNIX_EPOCH.into()), ..ask(1) };
        let batch = Batch { events: vec![older, ask(2)], ..Batch::default() };
        hub.check_for_loss("other", 1, true);
        hub.check_for_loss("other", 1, false);
        hub.announce_if_unheard("s", &batch);
        hub.announce_if_unheard("s", &batch);
        hub.check_for_loss("other", 2, false);
        let seen = stream.map(|item| item.map(|it| it.event.unwrap().seq).map_err(|it| it.reason));
        assert_eq!(seen.collect::<Vec<_>>().await, [Ok(2), Err(Reason::Unreachable)]);
    }
}
