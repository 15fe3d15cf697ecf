//! What a hub says of the fleet as a whole: its sessions, its health and its metrics.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, SystemTime};

use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{self, Health, RunnerState, SessionState};
use cavvy_proto::word;
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::log::TurnLog;
use super::state::StoredSession;
use super::{Hub, record};
use crate::request::{Account, Refusal, SessionFilter};
use crate::session::queries::{page_after, page_size, page_start};

const READS_AT_ONCE: usize = 32;

/// This hub's Prometheus counters.
#[derive(Default)]
pub struct Counters {
    pub events: Counter,
    cost: Counter<f64, AtomicU64>,
    turns: Family<[(&'static str, String); 1], Counter>,
}

impl Counters {
    pub fn end(&self, session: &str, log: &TurnLog) {
        if let Some(Kind::Done(done)) =
            log.last.batch.events.last().and_then(|event| event.kind.as_ref())
        {
            let stop_reason = word(done.stop_reason().as_str_name(), "STOP_REASON_");
            tracing::info!(session, turn = log.turn, stop_reason, "a turn has ended");
            self.turns.get_or_create(&[("stop_reason", stop_reason)]).inc();
            self.cost
                .inc_by(done.cost.filter(|it| it.is_finite() && *it > 0.0).unwrap_or_default());
        }
    }
}

impl Hub {
    pub fn runners(&self) -> Vec<v1::Runner> {
        let view = self.view();
        view.members().map(|(name, record)| view.describe(name, record)).collect()
    }

    pub async fn list(
        self: &Arc<Self>,
        account: &Account,
        request: v1::ListSessionsRequest,
    ) -> Result<v1::ListSessionsResponse, Refusal> {
        let far = SystemTime::now() + Duration::from_secs(1 << 32);
        let (before, size) = (
            page_start(&request.page)?.unwrap_or((far, String::new())),
            page_size(request.page_size) as usize,
        );
        let mut filter = SessionFilter::new(account, request.filter)?;
        if let Some(waiting) = &mut filter.waiting {
            waiting.extend(self.approvals(account, "").await?.into_iter().map(|it| it.session));
        }
        let mut page: Vec<_> = {
            let view = self.view();
            let latest = view.by_use.range(..before).rev();
            let seen = latest.filter(|(_, id)| view.sessions[id].matches(id, &filter));
            seen.take(size + 1).cloned().collect()
        };
        let is_last = page.len() <= size;
        page.truncate(size);
        let next_page =
            page.last().filter(|_| !is_last).map(|(updated, id)| page_after(*updated, id));
        let read = |(_, id): (SystemTime, String)| self.read(format!("session.{id}"));
        let sessions: Vec<StoredSession> =
            stream::iter(page).map(read).buffered(READS_AT_ONCE).try_collect().await?;
        let is_seen =
            |it: &StoredSession| it.exists() && account.sees(&record::creator(&it.record));
        // Only its runner knows what a running turn has cost.
        let live_description = |session: StoredSession| async move {
            let is_running = record::is_running(&session.record);
            let live = if is_running { self.live_description(&session.record).await } else { None };
            (session, live.map(|live| (live.cost, live.cost_estimated, live.waiting_approvals)))
        };
        let sessions = join_all(sessions.into_iter().filter(is_seen).map(live_description)).await;
        let view = self.view();
        let describe = |(session, live): (StoredSession, Option<_>)| {
            let mut listed = record::describe(&session.record, None);
            if let Some(live) = live {
                (listed.cost, listed.cost_estimated, listed.waiting_approvals) = live;
            }
            (listed.labels, listed.tasks, listed.goal) = Default::default();
            let is_lost =
                session.record.binding.is_some_and(|it| view.is_lost(&it.runner, &it.runner_id));
            if is_lost && session.record.pending.is_empty() {
                listed.set_state(SessionState::Closed);
            }
            listed
        };
        let sessions = sessions.into_iter().map(describe).collect();
        Ok(v1::ListSessionsResponse { sessions, next_page: next_page.unwrap_or_default() })
    }

    pub fn doctor(&self) -> Vec<v1::Check> {
        let check = |name: &str, fault: Option<(Health, &str)>, detail: String| {
            let (health, remedy) = fault.unwrap_or((Health::Ok, ""));
            v1::Check { name: name.into(), health: health.into(), detail, remedy: remedy.into() }
        };
        let (is_healthy, hubs) = {
            let view = self.view();
            (view.is_healthy(), view.hubs().len())
        };
        let (version, nats, runners) =
            (env!("CARGO_PKG_VERSION"), self.nats.server_info(), self.runners());
        let online = runners.iter().filter(|runner| runner.state() == RunnerState::Online).count();
        let down = (!is_healthy).then_some((Health::Failed, "start most of the NATS servers"));
        let none = (online == 0)
            .then_some((Health::Failed, "`cavvy token join` prints a token to add one"));
        let mut checks = vec![
            check("hub", None, format!("cavvyd {version} at {}, one of {hubs}", self.listener.url)),
            check("jetstream", down, format!("NATS {}", nats.version)),
            check("runners", none, format!("{online} of {} online", runners.len())),
        ];
        for runner in runners {
            let (name, state) = (format!("runner.{}", runner.name), runner.state());
            let fault = match state {
                RunnerState::Lost => {
                    Some(("it is lost", "start it, or remove it with `cavvy runners revoke`"))
                }
                _ if runner.report.is_none_or(|report| report.isolation.is_empty()) => {
                    Some(("it can build no sandbox", "run `cavvy doctor` on its machine"))
                }
                _ => None,
            };
            checks.extend(fault.map(|(detail, remedy)| {
                check(&name, Some((Health::Warning, remedy)), detail.into())
            }));
        }
        checks
    }

    pub fn metrics(&self) -> String {
        let (mut registry, runners) =
            (Registry::with_prefix("cavvy_hub"), Family::<_, Gauge>::default());
        for state in [RunnerState::Online, RunnerState::Draining, RunnerState::Lost] {
            let count = self.runners().iter().filter(|runner| runner.state() == state).count();
            runners
                .get_or_create(&[("state", word(state.as_str_name(), "RUNNER_STATE_"))])
                .set(count as i64);
        }
        registry.register("runners", "The fleet's runners", runners);
        registry.register(
            "turns",
            "Turns that this hub has seen to their end",
            self.counters.turns.clone(),
        );
        registry.register(
            "cost_dollars",
            "Cost of those turns whose price is known",
            self.counters.cost.clone(),
        );
        registry.register(
            "events",
            "Events that this hub has stored",
            self.counters.events.clone(),
        );
        let approvals = self.waiting_approvals();
        let (links, view) = (self.links.count(), self.view());
        for (name, help, value) in [
            ("links", "Runners that are connected to this hub", links),
            (
                "running_turns",
                "The fleet's turns that a runner has",
                view.active.len() - view.waiting.len(),
            ),
            ("queued_turns", "The fleet's turns that wait", view.queued),
            (
                "approvals_pending",
                "Approvals that wait in the turns that this hub drives",
                approvals,
            ),
            ("jetstream_up", "Whether JetStream answers", view.is_healthy().into()),
        ] {
            let gauge: Gauge = Gauge::default();
            gauge.set(value as i64);
            registry.register(name, help, gauge);
        }
        crate::metrics::encode(&registry)
    }
}
