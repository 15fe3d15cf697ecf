//! What operators see of the daemon's work: its metrics, and a log line at each end of a turn.
//!
//! Labels come from fixed sets, and nothing here is taken from a prompt, an answer or a model's
//! name. Nothing runs between events and scrapes.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{Action, StopReason, Usage};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

const SECONDS: [f64; 14] =
    [0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0, 14400.0];
/// The harness of a turn that an earlier daemon began.
const UNKNOWN: &str = "unknown";

type Labels<const N: usize> = [(&'static str, String); N];
type Latency = Family<Labels<1>, Histogram, fn() -> Histogram>;

static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

struct Metrics {
    turns: Family<Labels<2>, Counter>,
    duration: Latency,
    first_output: Latency,
    queue_wait: Histogram,
    tokens: Family<Labels<2>, Counter>,
    calls: Family<Labels<1>, Counter>,
    cost: Family<Labels<1>, Counter<f64, AtomicU64>>,
    rescans: Counter,
    rejections: Family<Labels<1>, Counter>,
    running: Gauge,
    queued: Gauge,
    open: Gauge,
    approvals: Gauge,
    registry: Registry,
}

impl Metrics {
    fn new() -> Self {
        fn add<M: Metric + Clone>(to: &mut Registry, name: &str, help: &str, metric: M) -> M {
            to.register(name, help, metric.clone());
            metric
        }
        fn plain<M: Metric + Clone + Default>(to: &mut Registry, name: &str, help: &str) -> M {
            add(to, name, help, M::default())
        }
        let seconds: fn() -> Histogram = || Histogram::new(SECONDS);
        let latency = || Latency::new_with_constructor(seconds);
        let mut registry = Registry::with_prefix("cavvy");
        let to = &mut registry;
        Self {
            turns: plain(to, "turns", "Turns that have ended"),
            duration: add(to, "turn_duration_seconds", "From a turn's start to its end", latency()),
            first_output: add(to, "turn_first_output_seconds", "Until a turn's output", latency()),
            queue_wait: add(to, "queue_wait_seconds", "How long turns were queued", seconds()),
            tokens: plain(to, "tokens", "Tokens of the turns that have ended"),
            calls: plain(to, "model_calls", "Model calls of the turns that have ended"),
            cost: plain(to, "cost_dollars", "Cost of the ended turns whose price is known"),
            rescans: plain(to, "rescans", "Times that a turn's file tracker fell back on a scan"),
            rejections: plain(to, "remote_rejections", "Remote clients that were turned away"),
            running: plain(to, "turns_running", "Turns that are running"),
            queued: plain(to, "turns_queued", "Turns that wait to run"),
            open: plain(to, "sessions_open", "Sessions that are kept open between turns"),
            approvals: plain(to, "approvals_pending", "Approvals that wait for an answer"),
            registry,
        }
    }
}

/// The gauges that are computed at each scrape.
pub struct Load {
    pub queued: usize,
    pub open: usize,
    pub approvals: usize,
}

/// The metrics in the OpenMetrics text format.
pub fn render(load: Load) -> String {
    METRICS.queued.set(load.queued as i64);
    METRICS.open.set(load.open as i64);
    METRICS.approvals.set(load.approvals as i64);
    encode(&METRICS.registry)
}

pub fn encode(registry: &Registry) -> String {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, registry)
        .expect("a string takes any text");
    text
}

/// Why a remote client was turned away.
#[derive(Clone, Copy)]
pub enum Rejection {
    Handshake,
    Timeout,
    Evicted,
    Credential,
    Full,
}

pub fn rejected(rejection: Rejection) {
    let reason = match rejection {
        Rejection::Handshake => "handshake",
        Rejection::Timeout => "timeout",
        Rejection::Evicted => "evicted",
        Rejection::Credential => "credential",
        Rejection::Full => "full",
    };
    METRICS.rejections.get_or_create(&[("reason", reason.into())]).inc();
}

/// Derives metrics and log lines from the events of a session's current turn.
#[derive(Default)]
pub struct TurnMetrics {
    /// Whether the turn is a sub-agent's, whose usage is in its parent's too.
    pub is_subagent: bool,
    queued: Option<Instant>,
    running: Option<Running>,
    /// The figures of a `done` that may yet fail to be written, and be replaced.
    done: Option<(StopReason, Usage, Option<f64>)>,
}

struct Running {
    harness: String,
    since: Instant,
    has_output: bool,
}

impl Drop for Running {
    fn drop(&mut self) {
        METRICS.running.dec();
    }
}

impl TurnMetrics {
    pub fn observe(&mut self, session: &str, turn: u32, event: &Kind) {
        match event {
            Kind::Started(started) => {
                // A session is only created with a known harness, so the labels are few.
                let harness = match started.action() {
                    Action::Undo
                    | Action::Apply
                    | Action::Discard
                    | Action::Rewind
                    | Action::Rebase => "files",
                    Action::Run | Action::Compact | Action::Unspecified => &started.harness,
                };
                let waited = self.queued.take().map(|since| since.elapsed());
                METRICS.queue_wait.observe(waited.unwrap_or_default().as_secs_f64());
                METRICS.running.inc();
                self.running = Some(Running {
                    harness: harness.into(),
                    since: Instant::now(),
                    has_output: false,
                });
                tracing::info!(session, turn, harness, "turn started");
            }
            Kind::Notice(notice) if notice.code == "queued" => {
                self.queued.get_or_insert_with(Instant::now);
            }
            Kind::Notice(notice) if notice.code == "rescan" => {
                METRICS.rescans.inc();
            }
            Kind::Text(_) | Kind::Reasoning(_) | Kind::ToolCall(_) | Kind::Output(_) => {
                if let Some(running) = self.running.as_mut().filter(|turn| !turn.has_output) {
                    running.has_output = true;
                    running.observe(&METRICS.first_output);
                }
            }
            Kind::Done(done) => {
                self.done = Some((done.stop_reason(), done.usage.unwrap_or_default(), done.cost));
            }
            _ => {}
        }
    }

    /// Counts the turn whose `done` is now in the journal.
    pub fn end(&mut self, session: &str, turn: u32) {
        let Self { is_subagent, running, done: Some((stop, usage, cost)), .. } =
            std::mem::take(self)
        else {
            return;
        };
        let name = running.as_ref().map_or(UNKNOWN, |running| &running.harness).to_owned();
        let harness = || ("harness", name.clone());
        let seconds = running.map(|running| running.observe(&METRICS.duration));
        let stop_reason = cavvy_proto::word(stop.as_str_name(), "STOP_REASON_");
        tracing::info!(session, turn, stop_reason, seconds, "turn ended");
        let labels = [harness(), ("stop_reason", stop_reason)];
        METRICS.turns.get_or_create(&labels).inc();
        if is_subagent || usage.calls == 0 {
            return;
        }
        METRICS.calls.get_or_create(&[harness()]).inc_by(usage.calls.into());
        METRICS.cost.get_or_create(&[harness()]).inc_by(cost.unwrap_or_default());
        for (kind, count) in [
            ("input", usage.input_tokens),
            ("cached_input", usage.cached_input_tokens),
            ("cache_write", usage.cache_write_tokens),
            ("output", usage.output_tokens),
        ] {
            METRICS.tokens.get_or_create(&[harness(), ("kind", kind.into())]).inc_by(count);
        }
    }
}

impl Running {
    /// Records the seconds since the turn started, and returns them to the millisecond.
    fn observe(&self, latency: &Latency) -> f64 {
        let elapsed = self.since.elapsed();
        latency.get_or_create(&[("harness", self.harness.clone())]).observe(elapsed.as_secs_f64());
        elapsed.as_millis() as f64 / 1000.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rescan_counts_as_one() {
        let before = METRICS.rescans.get();
        for code in ["rescan", "scanning", "rescan"] {
            let notice = cavvy_proto::v1::Notice { code: code.into(), message: String::new() };
            TurnMetrics::default().observe("a", 1, &Kind::Notice(notice));
        }
        assert_eq!(METRICS.rescans.get() - before, 2);
    }
}
