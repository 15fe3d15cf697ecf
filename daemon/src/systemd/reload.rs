//! Reads the configuration again at each SIGHUP, and tells the service manager how it went.

use std::sync::Arc;

use tokio::signal::unix::Signal;

use super::manager::ServiceManager;
use crate::session::Sessions;

/// `serving` is the status of a daemon that has nothing to report.
pub async fn run(
    mut hangups: Signal,
    sessions: Sessions,
    manager: Arc<ServiceManager>,
    serving: String,
) {
    while hangups.recv().await.is_some() {
        manager.reloading();
        let note = match sessions.reload().await {
            Ok(pending) if pending.is_empty() => {
                tracing::info!("reloaded the configuration");
                manager.ready(&serving);
                continue;
            }
            Ok(pending) => {
                let keys = pending.join(", ");
                let note = format!("reloaded the configuration; these need a restart: {keys}");
                tracing::warn!("{note}");
                note
            }
            Err(error) => {
                let note =
                    format!("the old configuration stays, and new turns are refused: {error:#}");
                tracing::error!("{note}");
                note
            }
        };
        manager.ready(&format!("{serving}; {note}"));
    }
}
