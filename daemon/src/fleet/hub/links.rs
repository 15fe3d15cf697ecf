//! The links that runners have opened to this hub. It reads their heartbeats, and stops their turns
//! that are out of date.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cavvy_link::state::PresenceReport;
use cavvy_link::state::gossip::Kind;
use cavvy_link::transport::{self, Route};
use cavvy_link::{Heartbeat, Hello, Nothing, SessionRef, tls};
use cavvy_proto::v1::{CancelRequest, RunnerReport};
use prost::Message;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::server::TlsStream;
use tokio_util::sync::CancellationToken;

use super::channel::Channel;
use super::{Hub, lock, runner_unreachable};
use crate::auth::pending::PendingSlot;
use crate::request::{Reason, Refusal};

/// A runner sends this many heartbeats in the time after which it counts as lost.
const HEARTBEATS_UNTIL_LOST: u32 = 6;
/// A link is dropped after this many are missing.
const MISSED_HEARTBEATS: u32 = 4;
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
const MAX_REPORT: usize = 16 << 10;
/// A link whose reports cannot be stored for this long is dropped, so that its runner tries a
/// healthy hub.
const OUTAGE_LIMIT: Duration = Duration::from_secs(20);

/// The open links of this hub, by the id of their runner.
pub struct Links {
    open: Mutex<HashMap<String, Link>>,
    /// Limits the links. A permit is taken before the runner is told that it is accepted.
    permits: Semaphore,
}

struct Link {
    name: String,
    route: Route,
    close: CancellationToken,
}

impl Links {
    pub fn new(permits: usize) -> Self {
        Self { open: Mutex::default(), permits: Semaphore::new(permits) }
    }

    pub fn route(&self, runner_id: &str) -> Option<Route> {
        lock(&self.open).get(runner_id).map(|link| link.route.clone())
    }

    pub fn count(&self) -> usize {
        lock(&self.open).len()
    }

    pub fn close_unless(&self, name: &str, stays: impl Fn(&str) -> bool) {
        lock(&self.open).retain(|id, link| {
            let keep = link.name != name || stays(id);
            if !keep {
                link.close.cancel();
            }
            keep
        });
    }
}

impl Hub {
    /// Holds the link of a runner whose certificate has been verified, until it ends.
    pub async fn serve_link(
        self: &Arc<Self>,
        mut stream: TlsStream<TcpStream>,
        slot: PendingSlot,
        name: String,
        id: String,
    ) {
        if self.runner(&name).await.is_err() {
            return;
        }
        let is_member = self.view().member(&name, &id).is_some();
        let Ok(_permit) = self.links.permits.try_acquire() else { return };
        let greeting = if is_member { tls::ACCEPTED } else { !tls::ACCEPTED };
        if stream.write_u8(greeting).await.and(stream.flush().await).is_err() || !is_member {
            return;
        }
        drop(slot);
        let interval = (self.config.hub.lost_after.0 / HEARTBEATS_UNTIL_LOST).min(LONGEST_INTERVAL);
        let Ok((route, connection)) =
            transport::call(stream, interval * MISSED_HEARTBEATS / 2).await
        else {
            return;
        };
        let (channel, close) =
            (Channel { name: name.clone(), route: route.clone() }, CancellationToken::new());
        let link = Link { name: name.clone(), route, close: close.clone() };
        if let Some(earlier) = lock(&self.links.open).insert(id.clone(), link) {
            earlier.close.cancel();
        }
        tracing::info!(runner = name, "a runner has connected");
        let cause = tokio::select! {
            () = connection => "the connection ended".into(),
            () = close.cancelled() => "it was revoked, or has dialled again".into(),
            Err(refusal) = self.read_heartbeats(&channel, &id, interval) => refusal.message,
            never = self.keep_ledger(&channel, &id) => match never {},
            never = self.follow_runner_drain(&channel, &id) => match never {},
        };
        tracing::info!(runner = name, "a runner's link has ended: {cause}");
        let is_replaced = {
            let mut links = lock(&self.links.open);
            if !close.is_cancelled() {
                links.remove(&id);
            }
            links.contains_key(&id)
        };
        if !is_replaced {
            self.view().unlinked(&self.id, &id);
            self.broadcast(Kind::Unlinked(id));
        }
    }

    async fn read_heartbeats(
        self: &Arc<Self>,
        channel: &Channel,
        id: &str,
        interval: Duration,
    ) -> Result<(), Refusal> {
        let hubs = self.view().hubs().into_values().map(String::from).collect();
        let hello = Hello { interval: interval.try_into().ok(), hubs };
        let mut heartbeats = channel.call(channel.api().heartbeats(hello)).await?;
        // Heartbeats must not wait for JetStream or for a cancel. One of each is under way at most.
        let (mut storing, mut fencing) = (JoinSet::new(), JoinSet::new());
        fencing.spawn(self.clone().fence_sessions(channel.clone(), id.into()));
        let mut healthy_at = Instant::now();
        loop {
            let heartbeat =
                timeout(interval * MISSED_HEARTBEATS - interval / 2, heartbeats.message()).await;
            let heartbeat = heartbeat.ok().and_then(|next| next.ok().flatten());
            let Heartbeat { report, running } = heartbeat
                .ok_or_else(|| runner_unreachable(&channel.name, "its heartbeats stopped"))?;
            let report =
                report.filter(|report| report.encoded_len() <= MAX_REPORT).unwrap_or_default();
            let foreign = report.running.saturating_sub(running.len() as u32);
            let (report, presence) = (
                RunnerReport { running: 0, ..report },
                PresenceReport { runner_id: id.into(), foreign },
            );
            let (is_new, is_known) = {
                let mut view = self.view();
                if view.is_healthy() {
                    healthy_at = Instant::now();
                }
                let record =
                    view.member(&channel.name, id).filter(|_| healthy_at.elapsed() < OUTAGE_LIMIT);
                let record = record.ok_or_else(|| {
                    runner_unreachable(&channel.name, "it is revoked, or JetStream is down")
                })?;
                let is_known = record.report.as_ref() == Some(&report);
                // A runner is shown as online only with its report.
                (record.report.is_some() && view.runner_seen(&self.id, presence.clone()), is_known)
            };
            while storing.try_join_next().or(fencing.try_join_next()).is_some() {}
            if is_known {
                self.broadcast(Kind::Presence(presence));
            } else if storing.is_empty() {
                storing.spawn(self.clone().store_report(channel.name.clone(), report, presence));
            }
            if is_new {
                self.changed.send_replace(());
            }
            if !running.is_empty() && fencing.is_empty() {
                fencing.spawn(self.clone().fence_all(channel.clone(), id.into(), running));
            }
            // A runner that sends more often than it was asked to only waits.
            sleep(interval / 2).await;
        }
    }

    async fn store_report(
        self: Arc<Self>,
        name: String,
        report: RunnerReport,
        presence: PresenceReport,
    ) -> Result<(), Refusal> {
        let mut entry = self.runner(&name).await?;
        self.edit(&mut entry, |record| {
            if record.id == presence.runner_id {
                record.report = Some(report.clone());
            }
        })
        .await?;
        self.view().runner_seen(&self.id, presence.clone());
        self.broadcast(Kind::Presence(presence));
        self.changed.send_replace(());
        Ok(())
    }

    async fn fence_sessions(self: Arc<Self>, channel: Channel, id: String) -> Result<(), Refusal> {
        let mut sessions = channel.call(channel.api().holdings(Nothing {})).await?;
        while let Some(session_ref) =
            sessions.message().await.map_err(|status| channel.refusal(status))?
        {
            self.fence(&channel, &id, session_ref).await?;
        }
        Ok(())
    }

    async fn fence_all(
        self: Arc<Self>,
        channel: Channel,
        id: String,
        running: Vec<SessionRef>,
    ) -> Result<(), Refusal> {
        for session_ref in running {
            // One that fails must not keep the others running.
            let _ = self.fence(&channel, &id, session_ref).await;
        }
        Ok(())
    }

    /// Stops what a runner still does for a turn that has ended, or a session that has moved on.
    async fn fence(
        &self,
        channel: &Channel,
        id: &str,
        session_ref: SessionRef,
    ) -> Result<(), Refusal> {
        let is_current = || {
            let view = self.view();
            let own = view
                .sessions
                .get(&session_ref.session)
                .filter(|it| it.runner_id == id && it.local == session_ref.local);
            own.map(|session| session_ref.turn == 0 || session_ref.turn > session.finished)
        };
        if is_current() == Some(true) {
            return Ok(());
        }
        // Reading it brings the view up to date.
        match self.session(&session_ref.session).await {
            Err(refusal) if refusal.reason == Reason::Unreachable => return Err(refusal),
            _ => {}
        }
        match is_current() {
            Some(true) => Ok(()),
            Some(false) => {
                let request = CancelRequest { session: session_ref.local, turn: session_ref.turn };
                channel.call(channel.api().cancel(request)).await.map(drop)
            }
            None => channel.call(channel.api().release(session_ref)).await.map(drop),
        }
    }
}

#[cfg(test)]
mod tests;
