//! The audit trail: who did what, and who was refused.
//!
//! Like the log, it belongs to the process, and [`record`] neither waits nor fails. Records wait in
//! a `queue` until a task has put them into the [`Store`]: a daemon's `files`, or a hub's streams.

mod files;
mod queue;

use std::fmt::Display;
use std::pin::Pin;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use cavvy_proto::v1::{AuditRecord, ListAuditRequest};
use futures_util::stream::{self, Peekable};
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

pub use self::files::FileStore;
use self::queue::Queue;
use crate::config::Retention;
use crate::lock::lock;
use crate::request::Refusal;
use crate::request::backend::Items;
use crate::text;

/// The actor of what a daemon or a hub does by itself, and of a caller that has not proved a name.
pub const DAEMON: &str = "cavvyd";
pub const UNKNOWN: &str = "unknown";

/// Where the value of a detail is cut.
const MAX_DETAIL: usize = 256;
/// Records are collected for this long, so that writing them does not compete with their turn.
const WRITE_DELAY: Duration = Duration::from_millis(50);
const RETRY_PAUSE: Duration = Duration::from_secs(10);
const EXPIRY_PAUSE: Duration = Duration::from_secs(3600);
/// How long a listing or a stop waits for the queue to be written.
const FLUSH_LIMIT: Duration = Duration::from_secs(3);

static TRAIL: OnceLock<Trail> = OnceLock::new();

struct Trail {
    store: Box<dyn Store>,
    queue: Mutex<Queue>,
    added: Notify,
    /// Held while the queue is written.
    writing: tokio::sync::Mutex<()>,
}

/// Each kind has its own room, so that a flood of one pushes out none of another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Action,
    /// What clients repeat by themselves, such as reading a session's events. Repeats are counted.
    Read,
    /// Repeats are counted.
    Refusal,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Action, Self::Read, Self::Refusal];

    pub fn name(self) -> &'static str {
        match self {
            Self::Action => "actions",
            Self::Read => "reads",
            Self::Refusal => "refusals",
        }
    }

    pub fn max_bytes(self, retention: &Retention) -> u64 {
        let all = u64::from(retention.audit_max_size_mb.get()) << 20;
        if self == Self::Action { all / 2 } else { all / 4 }
    }
}

/// Keeps records within the limits under `[retention]`.
#[tonic::async_trait]
pub trait Store: Send + Sync + 'static {
    /// After an error it is called with the same records again, and must store each only once.
    async fn append(&self, kind: Kind, records: &[AuditRecord]) -> Result<(), Refusal>;
    /// The oldest first. It may begin before `since`.
    async fn read(&self, kind: Kind, since: SystemTime) -> Result<Items<AuditRecord>, Refusal>;
    /// Applies the limits, even if nothing is appended.
    async fn expire(&self) -> Result<(), Refusal>;
}

/// A record in the making.
#[derive(Debug, Clone)]
#[must_use]
pub struct Entry(AuditRecord);

impl Entry {
    pub fn new(actor: impl Display, action: &str) -> Self {
        let actor = text::head(&actor.to_string(), MAX_DETAIL).into();
        Self(AuditRecord { actor, action: action.into(), ..AuditRecord::default() })
    }

    /// Text that cannot be an id, or the beginning of one, is left out. It may be a prompt.
    pub fn session(mut self, id: &str) -> Self {
        if (4..=16).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            self.0.session = id.into();
        }
        self
    }

    /// Adds a detail, unless it is empty. It must be no prompt, command, variable's value or key.
    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        let value = value.to_string();
        if !value.is_empty() {
            self.0.details.insert(name.into(), text::head(&value, MAX_DETAIL).into());
        }
        self
    }

    pub fn flag(self, name: &str, is_set: bool) -> Self {
        if is_set { self.with(name, true) } else { self }
    }

    pub fn action(mut self, action: &str) -> Self {
        self.0.action = action.into();
        self
    }
}

/// Records from now on.
pub fn start(store: impl Store) {
    let (queue, added, writing) = Default::default();
    let trail = TRAIL.get_or_init(|| Trail { store: Box::new(store), queue, added, writing });
    tokio::spawn(trail.run());
}

pub fn record(kind: Kind, Entry(record): Entry) {
    let Some(trail) = TRAIL.get() else { return };
    if lock(&trail.queue).add(kind, record, Instant::now()) {
        trail.added.notify_one();
    }
}

/// `limit` is the key under `[retention]` that was exceeded.
pub fn removed_by_retention(session: &str, limit: &str) {
    record(Kind::Action, Entry::new(DAEMON, "remove").session(session).with("retention", limit));
}

/// Writes what waits, before the process exits. What cannot be written goes to the log.
pub async fn finish() {
    let Some(trail) = TRAIL.get() else { return };
    trail.flush().await;
    let unwritten = lock(&trail.queue).unwritten(Kind::Action);
    for AuditRecord { time, actor, action, session, details } in unwritten {
        let time = time.unwrap_or_default();
        tracing::warn!(%time, actor, action, session, ?details, "not in the audit trail");
    }
}

/// The records that a request asks for, the oldest first.
pub async fn list(request: ListAuditRequest) -> Result<Items<AuditRecord>, Refusal> {
    let trail = TRAIL.get().ok_or_else(|| Refusal::storage("there is no audit trail"))?;
    let since = request.since.map_or(Ok(SystemTime::UNIX_EPOCH), SystemTime::try_from);
    let since = since.map_err(|_| Refusal::invalid("`since` is not a valid time"))?;
    trail.flush().await;
    let mut sources = Vec::new();
    for kind in Kind::ALL {
        // A record that is written between these two steps is in both.
        let unwritten = lock(&trail.queue).unwritten(kind);
        let (stored, waiting) = (trail.store.read(kind, since).await?, unwritten.clone());
        let stored = stored.try_filter(move |it| std::future::ready(!waiting.contains(it)));
        sources.push(stored.chain(stream::iter(unwritten).map(Ok)).boxed().peekable());
    }
    let is_wanted = move |record: &AuditRecord| {
        let (own, asked) = (&record.session, &request.session);
        // A refused caller may have given only the beginning of an id.
        let has_session = own.starts_with(asked) || (!own.is_empty() && asked.starts_with(own));
        let has_actor = request.actor.is_empty()
            || record.actor == request.actor
            || record.actor.split_once(':').is_some_and(|(_, name)| name == request.actor);
        std::future::ready(time(record) >= since && has_session && has_actor)
    };
    Ok(stream::unfold(sources, earliest).try_filter(is_wanted).boxed())
}

type Sources = Vec<Peekable<Items<AuditRecord>>>;

async fn earliest(mut sources: Sources) -> Option<(Result<AuditRecord, Refusal>, Sources)> {
    let mut heads = Vec::new();
    for (index, source) in sources.iter_mut().enumerate() {
        if let Some(next) = Pin::new(source).peek().await {
            heads.push((next.as_ref().ok().map(time), index));
        }
    }
    let (_, index) = heads.into_iter().min()?;
    Some((sources[index].next().await?, sources))
}

fn time(record: &AuditRecord) -> SystemTime {
    record.time.and_then(|time| time.try_into().ok()).unwrap_or(SystemTime::UNIX_EPOCH)
}

impl Trail {
    async fn run(&self) {
        let (mut expire_at, mut was_failing) = (Instant::now(), false);
        loop {
            let counted_at = lock(&self.queue).counts_are_due();
            let wake_at = counted_at.map_or(expire_at, |due| due.min(expire_at));
            if !was_failing {
                let _ = tokio::time::timeout_at(wake_at, self.added.notified()).await;
            }
            sleep(if was_failing { RETRY_PAUSE } else { WRITE_DELAY }).await;
            lock(&self.queue).end_window_if_due(Instant::now());
            let written = self.write().await;
            if let Some(refusal) = written.as_ref().err().filter(|_| !was_failing) {
                tracing::warn!("audit records wait in memory: {refusal}");
            }
            was_failing = written.is_err();
            if expire_at <= Instant::now() {
                expire_at = Instant::now() + EXPIRY_PAUSE;
                if let Err(refusal) = self.store.expire().await {
                    tracing::warn!("cannot remove old audit records: {refusal}");
                }
            }
        }
    }

    async fn flush(&'static self) {
        lock(&self.queue).add_counts();
        // A write that was given up half-way could store its records twice.
        let _ = timeout(FLUSH_LIMIT, tokio::spawn(self.write())).await;
        self.added.notify_one();
    }

    async fn write(&self) -> Result<(), Refusal> {
        let _one_at_a_time = self.writing.lock().await;
        for kind in Kind::ALL {
            let records = lock(&self.queue).unwritten(kind);
            if !records.is_empty() {
                self.store.append(kind, &records).await?;
                if lock(&self.queue).written(kind, records.len()) {
                    self.added.notify_one();
                }
            }
        }
        Ok(())
    }
}
