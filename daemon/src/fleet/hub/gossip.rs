//! Best-effort messages between hubs, and the notifications that wake the tasks which wait for a
//! session.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use cavvy_link::Nothing;
use cavvy_link::state::Gossip;
use cavvy_link::state::gossip::Kind;
use futures_util::{FutureExt, StreamExt};
use prost::Message;
use tokio::sync::watch;
use tokio::time::{interval, timeout};

use super::log::Appended;
use super::{Hub, lock};

const SUBJECT: &str = "cavvy.news";
const ANNOUNCE_INTERVAL: Duration = Duration::from_millis(500);

type Notifier = watch::Sender<Option<Arc<Appended>>>;

/// A notifier for each session that a task on this hub waits for.
#[derive(Default)]
pub struct Notifiers(Mutex<HashMap<String, Weak<Notifier>>>);

/// Wakes its holder when a session's record changes, or the session gets events.
pub struct Subscription {
    _notifier: Arc<Notifier>,
    receiver: watch::Receiver<Option<Arc<Appended>>>,
}

impl Notifiers {
    pub fn subscribe(&self, session: &str) -> Subscription {
        let mut notifiers = lock(&self.0);
        // Dead entries are cleared only when the map would grow, which keeps the cost constant.
        if notifiers.len() == notifiers.capacity() {
            notifiers.retain(|_, subscription| subscription.strong_count() > 0);
        }
        let notifier = notifiers.get(session).and_then(Weak::upgrade).unwrap_or_default();
        notifiers.insert(session.into(), Arc::downgrade(&notifier));
        Subscription { receiver: notifier.subscribe(), _notifier: notifier }
    }

    /// Events that this hub has just stored come with it, which spares their readers a request.
    pub fn notify(&self, session: &str, appended: Option<Arc<Appended>>) {
        let notifier = lock(&self.0).get(session).and_then(Weak::upgrade);
        if let Some(notifier) = notifier {
            notifier.send_modify(|latest| *latest = appended.or(latest.take()));
        }
    }
}

impl Subscription {
    /// Returns once there is a notification that it has not seen, or after the limit.
    pub async fn wait(&mut self, limit: Duration) {
        let _ = timeout(limit, self.receiver.changed()).await;
    }

    pub fn latest(&mut self) -> Option<Arc<Appended>> {
        self.receiver.borrow_and_update().clone()
    }
}

impl Hub {
    /// It never waits: a message that does not fit into the connection's queue is dropped.
    pub fn broadcast(&self, kind: Kind) {
        // The lock is held until the message is queued, so that the counts arrive in order.
        let mut announced = lock(&self.announcements.sent);
        *announced += u64::from(matches!(kind, Kind::Activity(_)));
        let message = Gossip { hub: self.id.clone(), kind: Some(kind), announced: *announced }
            .encode_to_vec();
        let _ =
            tokio::task::unconstrained(self.nats.publish(SUBJECT, message.into())).now_or_never();
    }

    pub async fn subscribe_to_gossip(self: Arc<Self>) -> anyhow::Result<impl Future<Output = ()>> {
        let mut all = self.nats.subscribe(SUBJECT).await?;
        self.broadcast(Kind::RollCall(Nothing {}));
        Ok(async move {
            let mut ticks = interval(ANNOUNCE_INTERVAL);
            ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            loop {
                tokio::select! {
                    _ = ticks.tick() => self.announce(),
                    Some(message) = all.next() => self.handle_gossip(Gossip::decode(message.payload).unwrap_or_default()),
                }
            }
        })
    }

    fn announce(&self) {
        self.view().hub_alive(self.id.clone(), self.listener.url.clone());
        self.broadcast(Kind::Alive(self.listener.url.clone()));
    }

    fn handle_gossip(&self, Gossip { hub, kind, announced }: Gossip) {
        if hub == self.id {
            return;
        }
        self.check_for_loss(&hub, announced, matches!(kind, Some(Kind::Activity(_))));
        match kind {
            Some(Kind::Activity(announcement)) => self.hear(announcement),
            Some(Kind::Alive(url)) => self.view().hub_alive(hub, url),
            Some(Kind::RollCall(_)) => {
                self.announce();
                let own = self.view().reports_by(&self.id);
                own.into_iter().for_each(|presence| self.broadcast(Kind::Presence(presence)));
            }
            Some(Kind::Presence(presence)) => {
                let is_new = self.view().runner_seen(&hub, presence);
                if is_new {
                    self.changed.send_replace(());
                }
            }
            Some(Kind::Unlinked(runner)) => self.view().unlinked(&hub, &runner),
            Some(Kind::State(_)) => self.stale.notify_one(),
            Some(Kind::Events(session)) => self.notifiers.notify(&session, None),
            None => {}
        }
    }
}
