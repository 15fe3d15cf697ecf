//! Delivers events to the `[[notify]]` entries. Each has a queue and a task of its own, so it gets
//! its events in order and delays no other.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::anyhow;
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{Activity, StopReason};
use cavvy_proto::{json, words};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{command, queue, webhook};
use crate::config::{BodyFormat, Config, Notify, Trigger};
use crate::gateway::HttpClients;
use crate::lock::lock;
use crate::request::meta;
use crate::toolchains::Toolchains;

/// How long a command or one request may take, unless its entry says otherwise.
const TIMEOUT: Duration = Duration::from_secs(15);
/// How long a server that stops goes on delivering.
const FINISH_LIMIT: Duration = Duration::from_secs(3);

type Delivery = (Arc<Activity>, TaskTrackerToken);

pub struct Notifier {
    targets: Mutex<Vec<Target>>,
    means: Arc<Means>,
    /// Has a token for each delivery that has not ended.
    unfinished: TaskTracker,
}

struct Target {
    entry: Arc<Notify>,
    /// What the log calls it.
    name: String,
    queue: queue::Sender<Delivery>,
    /// How many events in a row found the queue full.
    dropped: u64,
}

/// What the tasks of all entries share.
struct Means {
    clients: HttpClients,
    toolchains: Option<Arc<Toolchains>>,
    abandoned: CancellationToken,
}

impl Notifier {
    pub(super) fn new(toolchains: Option<Arc<Toolchains>>) -> Self {
        let (targets, clients, abandoned, unfinished) = Default::default();
        Self { targets, means: Arc::new(Means { clients, toolchains, abandoned }), unfinished }
    }

    /// Puts these entries in force. One that is gone still gets what was queued for it.
    pub fn configure(&self, config: &Config) {
        let mut targets = lock(&self.targets);
        let mut old = std::mem::take(&mut *targets);
        for (place, entry) in config.notify().enumerate() {
            let kept = old.iter().position(|target| *target.entry == *entry);
            targets.push(kept.map_or_else(|| self.start(place, entry), |at| old.swap_remove(at)));
        }
    }

    fn start(&self, place: usize, entry: &Notify) -> Target {
        let (name, entry) = (name(place, entry), Arc::new(entry.clone()));
        let (queue, queued) = queue::new();
        tokio::spawn(serve(self.means.clone(), entry.clone(), name.clone(), queued));
        Target { entry, name, queue, dropped: 0 }
    }

    pub(super) fn send(&self, activity: &Arc<Activity>) {
        let mut targets = lock(&self.targets);
        for target in targets.iter_mut().filter(|target| wants(&target.entry, activity)) {
            let is_queued =
                target.queue.push((activity.clone(), self.unfinished.token()), activity);
            match (is_queued, target.dropped) {
                (true, 0) | (false, 1..) => {}
                (true, count) => tracing::warn!("{} has missed {count} events", target.name),
                (false, 0) => tracing::warn!("{} is too slow, and misses events", target.name),
            }
            target.dropped = if is_queued { 0 } else { target.dropped + 1 };
        }
    }

    /// Gives what is queued a short time to be delivered, and ends the commands that still run.
    pub async fn finish(&self) {
        self.unfinished.close();
        if timeout(FINISH_LIMIT, self.unfinished.wait()).await.is_err() {
            tracing::warn!("{} notifications were not delivered in time", self.unfinished.len());
            self.means.abandoned.cancel();
            self.unfinished.wait().await;
        }
    }
}

async fn serve(
    means: Arc<Means>,
    entry: Arc<Notify>,
    name: String,
    mut queued: queue::Receiver<Delivery>,
) {
    while let Some((activity, _unfinished)) = queued.pop().await {
        let delivered = means.abandoned.run_until_cancelled(means.deliver(&entry, &activity)).await;
        if let (Some(Err(cause)), Some(event)) = (delivered, &activity.event) {
            tracing::warn!(session = event.session, seq = event.seq, "{name} failed: {cause}");
        }
    }
}

impl Means {
    async fn deliver(
        self: &Arc<Self>,
        entry: &Arc<Notify>,
        activity: &Activity,
    ) -> Result<(), String> {
        let (body, limit) =
            (body(entry.format, activity), entry.timeout.map_or(TIMEOUT, |it| it.0));
        let Some(url) = entry.url() else {
            let words = entry.command().unwrap_or_default();
            return command::run(words, self.toolchains.clone(), &body, limit).await;
        };
        let (means, entry, to) = (self.clone(), entry.clone(), url.clone());
        let prepare = move || Ok::<_, String>((means.clients.for_url(&to)?, webhook::key(&entry)?));
        let (client, key) = crate::blocking::blocking(prepare).await?;
        let id =
            activity.event.as_ref().map(|event| format!("msg_{}_{}", event.session, event.seq));
        let message =
            webhook::Message { id: id.unwrap_or_default(), body: body.trim_end().into(), key };
        message.post(&client, &url, limit).await
    }
}

/// For `cavvyd --check`: finds a program or a secret that cannot be used. It may block.
pub fn check(config: &Config) -> anyhow::Result<()> {
    for (place, entry) in config.notify().enumerate() {
        // The daemon may have variables and credentials that this process lacks.
        let is_here = entry.secret_file().is_some()
            || entry.secret_env.as_ref().is_some_and(|name| std::env::var_os(name).is_some());
        let checked = match entry.command() {
            Some(words) => command::check(&words),
            None if is_here => webhook::key(entry).map(drop),
            None => Ok(()),
        };
        checked.map_err(|cause| anyhow!("{}: {cause}", name(place, entry)))?;
    }
    Ok(())
}

/// Names an entry without its URL's path or its command's arguments, which may be secrets.
fn name(place: usize, entry: &Notify) -> String {
    let to = entry.url().map_or_else(|| "a command".into(), |it| it.origin().ascii_serialization());
    format!("[[notify]] {} ({to})", place + 1)
}

fn wants(entry: &Notify, activity: &Activity) -> bool {
    let is_on = match activity.event.as_ref().and_then(|event| event.kind.as_ref()) {
        Some(Kind::Started(_)) => entry.is_on(Trigger::Started),
        Some(Kind::Approval(_)) => entry.is_on(Trigger::Approval),
        Some(Kind::ApprovalResolved(_)) => entry.is_on(Trigger::ApprovalResolved),
        Some(Kind::Done(done)) => {
            let has_failed = match done.stop_reason() {
                StopReason::Done => done.exit_code.is_some_and(|code| code != 0),
                reason => reason != StopReason::Cancelled,
            };
            entry.is_on(Trigger::Done) || (has_failed && entry.is_on(Trigger::Failed))
        }
        _ => false,
    };
    is_on && meta::has_all(&entry.meta, |name| activity.meta.get(name))
}

/// One line of JSON, with its line end.
fn body(format: BodyFormat, activity: &Activity) -> String {
    match format {
        BodyFormat::Event => json::activity(activity).finish(),
        BodyFormat::Text => {
            // Chat services take these three for links and mentions.
            let text = words::summary(activity).replace('&', "&amp;");
            let text = text.replace('<', "&lt;").replace('>', "&gt;");
            json::Object::default().with("text", text).finish()
        }
    }
}
