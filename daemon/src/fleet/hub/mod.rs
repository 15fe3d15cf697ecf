//! The hub: the daemon's API in front of a fleet of runners, with all its state in JetStream.
//!
//! A request becomes a pending turn in its session's record (`intake`). The hub that took it runs a
//! `driver` for it, which chooses a runner (`placement`), has the runner begin the turn, and copies
//! the events into the turn's `log` (`relay`), from which clients read them through a `cursor`.
//! Every step can be repeated, so any hub can take over from one that has died (`maintenance`).

mod announcements;
mod audit_store;
mod backend;
mod bundles;
mod channel;
mod chunk_store;
mod chunks_service;
mod control;
mod cursor;
mod drain;
mod driver;
mod enrolment;
mod exec;
#[cfg(test)]
mod fixture;
mod fleet_service;
mod gossip;
mod intake;
mod ledger;
mod links;
mod log;
mod maintenance;
pub mod nats;
mod opening;
mod overview;
mod pipes;
mod placement;
mod private_nats;
mod record;
mod relay;
mod requirements;
mod restrictions;
mod runner_drain;
mod startup;
mod state;
mod store;
mod view;

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard};

use cavvy_proto::v1::Listener;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

pub use self::audit_store::AuditStore;
pub use self::backend::HubBackend;
use self::chunk_store::ChunkStore;
pub use self::enrolment::RunnerAcceptor;
pub use self::startup::JetStream;
use self::store::StreamStore;
use self::view::FleetView;
use crate::activity::Feed;
use crate::auth::tokens::Tokens;
use crate::config::Loaded;
use crate::lock::lock;
use crate::request::{Reason, Refusal};

/// One hub of a fleet: its connections, and what it keeps in memory.
pub struct Hub {
    /// New at every start.
    id: String,
    pub listener: Listener,
    config: Loaded,
    nats: async_nats::Client,
    state: StreamStore,
    events: StreamStore,
    chunks: ChunkStore,
    ledger: ledger::FleetLedger,
    view: Mutex<FleetView>,
    /// Signals that a waiting turn may have a free runner now.
    changed: watch::Sender<()>,
    /// Signals that another hub has changed the stored state.
    stale: Notify,
    notifiers: gossip::Notifiers,
    pub activity: Feed,
    announcements: announcements::Announcements,
    links: links::Links,
    pipes: pipes::Pipes,
    /// The tickets of the turns that have a task here.
    driving: Mutex<HashSet<u64>>,
    tokens: Arc<Tokens>,
    /// The revision of `tokens`.
    tokens_revision: Mutex<u64>,
    counters: overview::Counters,
    pub stop: CancellationToken,
}

impl Hub {
    fn view(&self) -> MutexGuard<'_, FleetView> {
        lock(&self.view)
    }
}

/// Converts a failed call to a runner. Any reason but `UNREACHABLE` means that the runner has
/// certainly refused it.
fn from_runner(runner: &str, status: Status) -> Refusal {
    let said = crate::text::head(status.message(), 2000);
    match cavvy_proto::status::reason(&status) {
        // With the metadata, a client would try again with its own key, which a hub never passes
        // on.
        Some((Reason::MissingKey, metadata)) => {
            let wanted = metadata.get("api_key_env").filter(|name| crate::text::is_word(name));
            let wanted = wanted.map(|name| format!(" (in {name})")).unwrap_or_default();
            let message = format!(
                "the runner {runner} has no API key for the model{wanted}, and a hub passes no key on"
            );
            Refusal::new(Reason::MissingKey, message)
        }
        Some((reason, mut metadata))
            if status.code() != Code::Unavailable || reason == Reason::Draining =>
        {
            metadata.retain(|key, value| key == "variables" && value.len() < 1000);
            Refusal { reason, message: format!("on the runner {runner}: {said}"), metadata }
        }
        None if status.code() == Code::Unimplemented => Refusal::new(
            Reason::CapabilityUnsupported,
            format!("the runner {runner} is too old for that; upgrade it"),
        ),
        _ => runner_unreachable(runner, said),
    }
}

fn runner_unreachable(runner: &str, cause: &str) -> Refusal {
    Refusal::new(
        Reason::Unreachable,
        format!("cannot reach the runner {runner} ({cause}); try again"),
    )
}
