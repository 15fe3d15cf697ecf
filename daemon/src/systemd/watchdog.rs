//! Feeds systemd's watchdog, for as long as the daemon could run a turn.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::manager::ServiceManager;
use crate::journal::{self, Journal};
use crate::request::SessionId;
use crate::session::Sessions;

/// The watchdog is fed this often within its limit, so that one slow answer of the journal does not
/// end the daemon.
const PINGS_PER_LIMIT: u32 = 4;
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);

/// Returns at once if no watchdog is set.
pub async fn run(sessions: Sessions, manager: Arc<ServiceManager>) {
    let Some(limit) = sd_notify::watchdog_enabled().filter(|limit| !limit.is_zero()) else {
        return;
    };
    let pause = (limit / PINGS_PER_LIMIT).max(SHORTEST_PAUSE);
    let stalled = |why: &str| {
        tracing::warn!("{why}");
        manager.stalled(why);
    };
    loop {
        let mut probe = pin!(probe(sessions.journal()));
        let outcome = match timeout(pause, &mut probe).await {
            Ok(outcome) => outcome,
            Err(_) => {
                stalled("the journal of sessions does not answer");
                probe.await
            }
        };
        match outcome {
            // A restart would not free any space, and `cavvy rm` needs the daemon.
            Ok(()) | Err(journal::Error::Full) => manager.alive(),
            Err(error) => stalled(&error.to_string()),
        }
        sleep(pause).await;
    }
}

/// Passes through all that every turn needs: an async thread, a blocking one, the journal's reader
/// and its writer. No session has this id, so nothing changes.
async fn probe(journal: &Journal) -> Result<(), journal::Error> {
    journal.measure(SessionId::random(), 0).await
}
