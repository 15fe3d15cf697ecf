//! What a runner reports of itself.

use std::sync::Arc;
use std::time::Duration;

use cavvy_link::{DrainState, Heartbeat, Hello};
use cavvy_proto::v1::RunnerReport;
use futures_util::{Stream, stream};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::Runner;
use crate::session::Sessions;

/// A runtime that is installed or removed shows after this time, or after a reload.
const PROBE_LIFETIME: Duration = Duration::from_secs(600);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);

/// Caches which sandboxes and runtimes work here, with the time of the probe and the generation of
/// its configuration.
#[derive(Default)]
pub struct ProbeCache(Arc<Mutex<Option<(RunnerReport, Instant, u64)>>>);

impl ProbeCache {
    /// Only the first call waits for a probe. A stale result is returned, and renewed in the
    /// background.
    pub async fn current(&self, sessions: &Sessions) -> RunnerReport {
        let generation = sessions.config().generation;
        let mut known = self.0.lock().await;
        let Some((report, time, of)) = &mut *known else {
            return known.insert((probe(sessions).await, Instant::now(), generation)).0.clone();
        };
        if time.elapsed() > PROBE_LIFETIME || *of != generation {
            (*time, *of) = (Instant::now(), generation);
            let (known, sessions) = (self.0.clone(), sessions.clone());
            tokio::spawn(async move {
                let report = probe(&sessions).await;
                *known.lock().await = Some((report, Instant::now(), generation));
            });
        }
        report.clone()
    }
}

async fn probe(sessions: &Sessions) -> RunnerReport {
    let (isolation, harnesses) = crate::doctor::capabilities(sessions.launcher()).await;
    RunnerReport { isolation, harnesses: harnesses.into_iter().collect(), ..Default::default() }
}

impl Runner {
    pub(super) fn heartbeats(self: Arc<Self>, hello: Hello) -> impl Stream<Item = Heartbeat> {
        let interval = hello.interval.and_then(|span| Duration::try_from(span).ok());
        let interval = interval.unwrap_or_default().clamp(SHORTEST_INTERVAL, PROBE_LIFETIME);
        stream::unfold((self, Duration::ZERO), move |(runner, pause)| async move {
            sleep(pause).await;
            Some((runner.heartbeat().await, (runner, interval)))
        })
    }

    pub(super) fn drain_states(&self) -> impl Stream<Item = DrainState> + use<> {
        let drain = &self.sessions.shutdown().drain;
        let start = (drain.follow_as_hub(), drain.subscribe(), None);
        stream::unfold(start, |(follower, mut status, last)| async move {
            let state = status.wait_for(|now| Some(now.state()) != last).await.ok()?.state();
            Some((state, (follower, status, Some(state))))
        })
    }

    async fn heartbeat(&self) -> Heartbeat {
        let sessions = &self.sessions;
        let (probed, config) = (self.probes.current(sessions).await, sessions.config());
        let count = |number: usize| number.try_into().unwrap_or(u32::MAX);
        let report = RunnerReport {
            labels: config.runner.labels.0.clone().into_iter().collect(),
            capacity: count(config.host.max_running.get()),
            running: count(sessions.running()),
            version: env!("CARGO_PKG_VERSION").into(),
            keeps_budgets: true,
            ..probed
        };
        Heartbeat { report: Some(report), running: self.hub_sessions.running(&self.sessions) }
    }
}
