//! A daemon's work for a hub.
//!
//! It gets a certificate (`membership`), keeps a link to one hub (`link`) and serves the hub there
//! (`service`). The hub reaches only the sessions that it has placed (`holdings`), and each of its
//! turns (`turns`) is planned like any remote client's.

mod backoff;
mod heartbeats;
mod holdings;
mod link;
mod membership;
mod service;
mod streams;
mod turns;

use std::sync::Arc;
use std::time::Duration;

use cavvy_snapshot::DiskStore;
use tokio::sync::watch;

use self::heartbeats::Probe;
use self::holdings::Holdings;
pub use self::link::run;
pub use self::membership::{Join, Member, join};
use crate::session::Sessions;

/// A hub that is silent for this long is pinged, and left if it stays so for as long again.
const SILENCE_LIMIT: Duration = Duration::from_secs(5);

/// What a runner's links share.
struct Runner {
    sessions: Sessions,
    member: Member,
    holdings: Holdings,
    terminals: streams::Terminals,
    chunks: Arc<DiskStore>,
    probe: Probe,
    is_linked: watch::Sender<bool>,
}
