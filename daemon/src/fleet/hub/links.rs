//! The links that runners have dialled to this hub: their heartbeats, and what they must stop doing.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cavvy_link::state::Sighting;
use cavvy_link::state::news::Kind;
use cavvy_link::transport::{self, Route};
use cavvy_link::{Heartbeat, Hello, Holding, Nothing, tls};
use cavvy_proto::v1::{CancelRequest, RunnerReport};
use prost::Message;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::server::TlsStream;
use tokio_util::sync::CancellationToken;

use super::line::Line;
use super::{Hub, lock, out_of_reach};
use crate::auth::pending::Place;
use crate::request::refusal::{Reason, Refusal};

/// A runner sends this many heartbeats in the time after which it counts as lost.
const BEATS: u32 = 6;
/// A link is dropped after this many are missing.
const MISSED_BEATS: u32 = 4;
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
const MAX_REPORT: usize = 16 << 10;
/// A link whose reports cannot be stored for this long is dropped, so that it finds a sound hub.
const OUTAGE_LIMIT: Duration = Duration::from_secs(20);

pub struct Links {
    open: Mutex<HashMap<String, Link>>,
    /// A link has a seat from before its runner is welcomed.
    seats: Semaphore,
}

struct Link {
    name: String,
    route: Route,
    cut: CancellationToken,
}

impl Links {
    pub fn new(seats: usize) -> Self {
        Self { open: Mutex::default(), seats: Semaphore::new(seats) }
    }

    pub fn route(&self, runner_id: &str) -> Option<Route> {
        lock(&self.open).get(runner_id).map(|link| link.route.clone())
    }

    pub fn count(&self) -> usize {
        lock(&self.open).len()
    }

    pub fn cut_unless(&self, name: &str, stays: impl Fn(&str) -> bool) {
        lock(&self.open).retain(|id, link| {
            let keep = link.name != name || stays(id);
            if !keep {
                link.cut.cancel();
            }
            keep
        });
    }
}

impl Hub {
    /// Holds the link of a runner whose certificate has been verified, until it ends.
    pub async fn keep_link(
        self: &Arc<Self>,
        mut stream: TlsStream<TcpStream>,
        place: Place,
        name: String,
        id: String,
    ) {
        if self.runner(&name).await.is_err() {
            return;
        }
        let is_member = self.view().member(&name, &id).is_some();
        let Ok(_seat) = self.links.seats.try_acquire() else { return };
        let greeting = if is_member { tls::WELCOME } else { !tls::WELCOME };
        if stream.write_u8(greeting).await.and(stream.flush().await).is_err() || !is_member {
            return;
        }
        drop(place);
        let interval = (self.config.hub.lost_after.0 / BEATS).min(LONGEST_INTERVAL);
        let Ok((route, connection)) = transport::call(stream, interval * MISSED_BEATS / 2).await
        else {
            return;
        };
        let (line, cut) =
            (Line { name: name.clone(), route: route.clone() }, CancellationToken::new());
        let link = Link { name: name.clone(), route, cut: cut.clone() };
        if let Some(earlier) = lock(&self.links.open).insert(id.clone(), link) {
            earlier.cut.cancel();
        }
        tracing::info!(runner = name, "a runner has connected");
        let cause = tokio::select! {
            () = connection => "the connection ended".into(),
            () = cut.cancelled() => "it was revoked, or has dialled again".into(),
            Err(refusal) = self.listen(&line, &id, interval) => refusal.message,
        };
        tracing::info!(runner = name, "a runner's link has ended: {cause}");
        let is_replaced = {
            let mut links = lock(&self.links.open);
            if !cut.is_cancelled() {
                links.remove(&id);
            }
            links.contains_key(&id)
        };
        if !is_replaced {
            self.view().unlinked(&self.id, &id);
            self.tell(Kind::Unlinked(id));
        }
    }

    async fn listen(
        self: &Arc<Self>,
        line: &Line,
        id: &str,
        interval: Duration,
    ) -> Result<(), Refusal> {
        let hubs = self.view().hubs().into_values().map(String::from).collect();
        let hello = Hello { interval: interval.try_into().ok(), hubs };
        let mut heartbeats = line.ask(line.api().heartbeats(hello)).await?;
        // Heartbeats must not wait for JetStream or for a cancel. One of each is under way at most.
        let (mut storing, mut fencing) = (JoinSet::new(), JoinSet::new());
        fencing.spawn(self.clone().review_holdings(line.clone(), id.into()));
        let mut sound_at = Instant::now();
        loop {
            let heartbeat =
                timeout(interval * MISSED_BEATS - interval / 2, heartbeats.message()).await;
            let heartbeat = heartbeat.ok().and_then(|next| next.ok().flatten());
            let Heartbeat { report, running } =
                heartbeat.ok_or_else(|| out_of_reach(&line.name, "its heartbeats stopped"))?;
            let report =
                report.filter(|report| report.encoded_len() <= MAX_REPORT).unwrap_or_default();
            let foreign = report.running.saturating_sub(running.len() as u32);
            let (report, sighting) =
                (RunnerReport { running: 0, ..report }, Sighting { runner_id: id.into(), foreign });
            let (is_new, is_known) = {
                let mut view = self.view();
                if view.is_healthy() {
                    sound_at = Instant::now();
                }
                let record =
                    view.member(&line.name, id).filter(|_| sound_at.elapsed() < OUTAGE_LIMIT);
                let record = record.ok_or_else(|| {
                    out_of_reach(&line.name, "it is revoked, or JetStream is down")
                })?;
                let is_known = record.report.as_ref() == Some(&report);
                // A runner is shown as online only with its report.
                (record.report.is_some() && view.sighted(&self.id, sighting.clone()), is_known)
            };
            while storing.try_join_next().or(fencing.try_join_next()).is_some() {}
            if is_known {
                self.tell(Kind::Sighting(sighting));
            } else if storing.is_empty() {
                storing.spawn(self.clone().store_report(line.name.clone(), report, sighting));
            }
            if is_new {
                self.changed.send_replace(());
            }
            if !running.is_empty() && fencing.is_empty() {
                fencing.spawn(self.clone().fence_all(line.clone(), id.into(), running));
            }
            // A runner that sends more often than it was asked to only waits.
            sleep(interval / 2).await;
        }
    }

    async fn store_report(
        self: Arc<Self>,
        name: String,
        report: RunnerReport,
        sighting: Sighting,
    ) -> Result<(), Refusal> {
        let mut entry = self.runner(&name).await?;
        self.change(&mut entry, |record| {
            if record.id == sighting.runner_id {
                record.report = Some(report.clone());
            }
            Ok(())
        })
        .await?;
        self.view().sighted(&self.id, sighting.clone());
        self.tell(Kind::Sighting(sighting));
        self.changed.send_replace(());
        Ok(())
    }

    async fn review_holdings(self: Arc<Self>, line: Line, id: String) -> Result<(), Refusal> {
        let mut holdings = line.ask(line.api().holdings(Nothing {})).await?;
        while let Some(holding) = holdings.message().await.map_err(|status| line.refusal(status))? {
            self.fence(&line, &id, holding).await?;
        }
        Ok(())
    }

    async fn fence_all(
        self: Arc<Self>,
        line: Line,
        id: String,
        running: Vec<Holding>,
    ) -> Result<(), Refusal> {
        for holding in running {
            // One that fails must not keep the others running.
            let _ = self.fence(&line, &id, holding).await;
        }
        Ok(())
    }

    /// Stops what a runner still does for a turn that has ended, or a session that has moved on.
    async fn fence(&self, line: &Line, id: &str, holding: Holding) -> Result<(), Refusal> {
        let standing = || {
            let view = self.view();
            let own = view
                .sessions
                .get(&holding.session)
                .filter(|it| it.runner_id == id && it.local == holding.local);
            own.map(|session| holding.turn == 0 || holding.turn > session.finished)
        };
        if standing() == Some(true) {
            return Ok(());
        }
        // Reading it brings the view up to date.
        match self.session(&holding.session).await {
            Err(refusal) if refusal.reason == Reason::Unreachable => return Err(refusal),
            _ => {}
        }
        match standing() {
            Some(true) => Ok(()),
            Some(false) => {
                let request = CancelRequest { session: holding.local, turn: holding.turn };
                line.ask(line.api().cancel(request)).await.map(drop)
            }
            None => line.ask(line.api().release(holding)).await.map(drop),
        }
    }
}

#[cfg(test)]
mod tests;
