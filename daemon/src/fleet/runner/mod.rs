//! A daemon's work for a hub.
//!
//! It gets a certificate (`membership`), keeps a link to one hub (`link`) and serves the hub there
//! (`service`). The hub reaches only the sessions that it has placed (`hub_sessions`), and each of
//! its turns (`turns`) is planned like any remote client's.

mod backoff;
mod heartbeats;
mod hub_sessions;
mod ledger;
mod link;
mod membership;
mod service;
mod streams;
mod turns;

use std::sync::Arc;
use std::time::Duration;

use cavvy_snapshot::DiskStore;
use tokio::sync::watch;

use self::heartbeats::ProbeCache;
use self::hub_sessions::HubSessions;
pub use self::link::run;
pub use self::membership::{JoinFlags, MembershipStore, join};
use crate::session::Sessions;

/// A hub that is silent for this long is pinged, and left if it stays so for as long again.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(5);

/// What a runner's links share.
struct Runner {
    sessions: Sessions,
    membership: MembershipStore,
    hub_sessions: HubSessions,
    terminals: streams::UnclaimedTerminals,
    chunks: Arc<DiskStore>,
    probes: ProbeCache,
    is_linked: watch::Sender<bool>,
}
