//! The starts, approvals and ends of all sessions, for the clients that follow them and for the
//! `[[notify]]` entries. Announcing one never waits: each receiver has a bounded queue of its own.

mod command;
mod notifier;
mod queue;
mod webhook;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{Activity, Event};
use futures_util::{StreamExt, stream};
use tokio::sync::oneshot;

use self::notifier::Notifier;
pub use self::notifier::check;
use crate::config::Config;
use crate::lock::lock;
use crate::request::backend::Items;
use crate::request::meta::{self, Meta};
use crate::request::{Account, CallerId, Reason, Refusal};
use crate::toolchains::Toolchains;

/// How long a reader's `done` waits for its session to show that the turn has ended.
const SETTLE_LIMIT: Duration = Duration::from_secs(1);

/// Hands each announced event to the readers that may see it, and to the notifier.
pub struct Feed {
    /// Absent once the server stops.
    readers: Mutex<Option<Vec<Reader>>>,
    pub notifier: Notifier,
}

struct Reader {
    account: Account,
    meta: Meta,
    queue: queue::Sender<Arc<Activity>>,
    /// Takes the cause for which the stream ends, which it reports after what is queued.
    end: oneshot::Sender<Refusal>,
}

/// The session that an event is about.
pub struct Subject {
    pub session: String,
    pub creator: CallerId,
    pub title: String,
    pub meta: Meta,
}

impl Subject {
    pub fn activity(&self, mut event: Event) -> Activity {
        if let Some(Kind::Done(done)) = &mut event.kind {
            (done.files, done.next_files_page) = Default::default();
        }
        Activity {
            event: Some(Event { session: self.session.clone(), ..event }),
            creator: self.creator.to_string(),
            title: self.title.clone(),
            meta: self.meta.clone().into_iter().collect(),
        }
    }
}

pub fn is_announced(event: &Event) -> bool {
    matches!(
        event.kind,
        Some(Kind::Started(_) | Kind::Approval(_) | Kind::ApprovalResolved(_) | Kind::Done(_))
    )
}

impl Feed {
    /// `toolchains` knows where agents could write. A hub runs none, and has none.
    pub fn new(config: &Config, toolchains: Option<Arc<Toolchains>>) -> Self {
        let notifier = Notifier::new(toolchains);
        notifier.configure(config);
        Self { readers: Mutex::new(Some(Vec::new())), notifier }
    }

    /// Takes an event that this server has stored.
    pub fn announce(&self, creator: &CallerId, activity: Activity) {
        let activity = Arc::new(activity);
        self.notifier.send(&activity);
        self.show(creator, &activity);
    }

    /// Gives an event to the readers alone, because another hub has sent its notifications.
    pub fn show(&self, creator: &CallerId, activity: &Arc<Activity>) {
        let is_over = |reader: &mut Reader| {
            let is_wanted = reader.account.sees(creator)
                && meta::has_all(&reader.meta, |name| activity.meta.get(name));
            is_wanted && !reader.queue.push(activity.clone(), activity)
        };
        for reader in lock(&self.readers).iter_mut().flat_map(|all| all.extract_if(.., is_over)) {
            let message = "the events were read too slowly, so the later ones are missing; follow \
                           them again, and see `cavvy ls` for what was missed";
            let _ = reader.end.send(Refusal::new(Reason::QueueFull, message));
        }
    }

    /// A stream that ends only with a refusal. `settled` resolves once a session shows that a turn
    /// has ended, so that a reader who asks about it after its `done` does not find it running.
    pub fn follow<Settled: Future<Output = ()> + Send + 'static>(
        &self,
        account: Account,
        meta: Meta,
        settled: impl Fn(String, u32) -> Settled + Send + 'static,
    ) -> Result<Items<Activity>, Refusal> {
        let ((queue, queued), (end, ended)) = (queue::new(), oneshot::channel());
        {
            let mut readers = lock(&self.readers);
            let readers = readers.as_mut().ok_or_else(Refusal::shutting_down)?;
            readers.retain(|reader| !reader.end.is_closed());
            readers.push(Reader { account, meta, queue, end });
        }
        let events = stream::unfold(queued, |mut queued| async {
            queued.pop().await.map(|activity| (activity, queued))
        });
        let events = events.then(move |activity: Arc<Activity>| {
            let done = activity.event.as_ref().filter(|it| matches!(it.kind, Some(Kind::Done(_))));
            let settled = done.map(|event| settled(event.session.clone(), event.turn));
            async move {
                if let Some(settled) = settled {
                    let _ = tokio::time::timeout(SETTLE_LIMIT, settled).await;
                }
                Ok(Arc::unwrap_or_clone(activity))
            }
        });
        let end = async { Err(ended.await.unwrap_or_else(|_| Refusal::shutting_down())) };
        Ok(events.chain(stream::once(end)).boxed())
    }

    /// Ends every stream with this cause, because it would have a gap.
    pub fn interrupt(&self, cause: &Refusal) {
        for reader in lock(&self.readers).iter_mut().flat_map(std::mem::take) {
            let _ = reader.end.send(cause.clone());
        }
    }

    /// Ends every stream after what it has queued, and refuses new ones.
    pub fn close(&self) {
        lock(&self.readers).take();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of the events a reader gets who reads only afterwards, and why its stream ends.
    async fn read_late(creator: &str, count: usize, size: usize) -> (usize, Reason) {
        let feed = Feed::new(&Config::default(), None);
        let account = Account { id: "own".into(), ..Account::default() };
        let stream = feed.follow(account, Meta::new(), |_, _| async {}).unwrap();
        let activity = Activity { title: "t".repeat(size), ..Activity::default() };
        (0..count).for_each(|_| feed.announce(&creator.into(), activity.clone()));
        feed.close();
        let mut items: Vec<_> = stream.collect().await;
        let end = items.pop().unwrap().unwrap_err().reason;
        (items.len(), end)
    }

    #[tokio::test]
    async fn a_reader_may_be_4096_events_or_16_mib_behind_and_others_events_do_not_count() {
        assert_eq!(read_late("own", 4096, 1).await, (4096, Reason::ShuttingDown));
        assert_eq!(read_late("own", 4097, 1).await, (4096, Reason::QueueFull));
        assert_eq!(read_late("own", 16, (1 << 20) - 4).await, (16, Reason::ShuttingDown));
        assert_eq!(read_late("own", 16, (1 << 20) - 3).await, (15, Reason::QueueFull));
        assert_eq!(read_late("other", 4097, 1).await, (0, Reason::ShuttingDown));
    }
}
