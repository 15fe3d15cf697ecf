//! What hubs tell each other in passing, and how that wakes whoever waits for a session.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use cavvy_link::Nothing;
use cavvy_link::state::News;
use cavvy_link::state::news::Kind;
use futures_util::{FutureExt, StreamExt};
use prost::Message;
use tokio::sync::watch;
use tokio::time::{interval, timeout};

use super::log::Appended;
use super::{Hub, lock};

const SUBJECT: &str = "cavvy.news";
const BEAT: Duration = Duration::from_millis(500);

type Ringer = watch::Sender<Option<Arc<Appended>>>;

#[derive(Default)]
pub struct Bells(Mutex<HashMap<String, Weak<Ringer>>>);

/// Rings when a session's record changes, or it gets events.
pub struct Bell {
    _ringer: Arc<Ringer>,
    rings: watch::Receiver<Option<Arc<Appended>>>,
}

impl Bells {
    pub fn of(&self, session: &str) -> Bell {
        let mut bells = lock(&self.0);
        // Dead entries are cleared only when the map would grow, which keeps the cost constant.
        if bells.len() == bells.capacity() {
            bells.retain(|_, bell| bell.strong_count() > 0);
        }
        let ringer = bells.get(session).and_then(Weak::upgrade).unwrap_or_default();
        bells.insert(session.into(), Arc::downgrade(&ringer));
        Bell { rings: ringer.subscribe(), _ringer: ringer }
    }

    /// Events that this hub has just stored come with it, which spares their readers a request.
    pub fn ring(&self, session: &str, appended: Option<Arc<Appended>>) {
        let ringer = lock(&self.0).get(session).and_then(Weak::upgrade);
        if let Some(ringer) = ringer {
            ringer.send_modify(|latest| *latest = appended.or(latest.take()));
        }
    }
}

impl Bell {
    /// Returns at the next ring, or one that was not heard yet, or after the limit.
    pub async fn wait(&mut self, limit: Duration) {
        let _ = timeout(limit, self.rings.changed()).await;
    }

    pub fn latest(&mut self) -> Option<Arc<Appended>> {
        self.rings.borrow_and_update().clone()
    }
}

impl Hub {
    /// It never waits: news that does not fit into the connection's queue is dropped.
    pub fn tell(&self, kind: Kind) {
        let news = News { hub: self.id.clone(), kind: Some(kind) }.encode_to_vec();
        let _ = tokio::task::unconstrained(self.nats.publish(SUBJECT, news.into())).now_or_never();
    }

    pub async fn hear_news(self: Arc<Self>) -> anyhow::Result<impl Future<Output = ()>> {
        let mut all = self.nats.subscribe(SUBJECT).await?;
        self.tell(Kind::RollCall(Nothing {}));
        Ok(async move {
            let mut beats = interval(BEAT);
            beats.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            loop {
                tokio::select! {
                    _ = beats.tick() => self.beat(),
                    Some(message) = all.next() => self.hear(News::decode(message.payload).unwrap_or_default()),
                }
            }
        })
    }

    fn beat(&self) {
        self.view().hub_alive(self.id.clone(), self.listener.url.clone());
        self.tell(Kind::Alive(self.listener.url.clone()));
    }

    fn hear(&self, News { hub, kind }: News) {
        match kind.filter(|_| hub != self.id) {
            Some(Kind::Alive(url)) => self.view().hub_alive(hub, url),
            Some(Kind::RollCall(_)) => {
                self.beat();
                let own = self.view().sightings_by(&self.id);
                own.into_iter().for_each(|sighting| self.tell(Kind::Sighting(sighting)));
            }
            Some(Kind::Sighting(sighting)) => {
                let is_new = self.view().sighted(&hub, sighting);
                if is_new {
                    self.changed.send_replace(());
                }
            }
            Some(Kind::Unlinked(runner)) => self.view().unlinked(&hub, &runner),
            Some(Kind::State(_)) => self.stale.notify_one(),
            Some(Kind::Events(session)) => self.bells.ring(&session, None),
            None => {}
        }
    }
}
