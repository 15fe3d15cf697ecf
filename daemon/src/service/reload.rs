//! Reads the configuration again at each SIGHUP.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::signal::unix::Signal;

use super::manager::Manager;
use crate::blocking::blocking;
use crate::session::Services;

/// How long the file and its policies may take to read.
const READ_LIMIT: Duration = Duration::from_secs(30);

/// `serving` is the status of a daemon that has nothing to report.
pub async fn run(
    mut hangups: Signal,
    services: Arc<Services>,
    manager: Arc<Manager>,
    serving: String,
) {
    while hangups.recv().await.is_some() {
        manager.reloading();
        let remark = match reload(&services).await {
            Ok(pending) if pending.is_empty() => {
                tracing::info!("reloaded the configuration");
                manager.ready(&serving);
                continue;
            }
            Ok(pending) => {
                let keys = pending.join(", ");
                let remark = format!("reloaded the configuration; these need a restart: {keys}");
                tracing::warn!("{remark}");
                remark
            }
            Err(error) => {
                let remark = format!("the old configuration stays: {error:#}");
                tracing::error!("{remark}");
                remark
            }
        };
        manager.ready(&format!("{serving}; {remark}"));
    }
}

/// Returns the keys that need a restart.
async fn reload(services: &Services) -> anyhow::Result<Vec<&'static str>> {
    let old = services.config();
    let read = tokio::time::timeout(READ_LIMIT, blocking(move || old.read_again()));
    let new = Arc::new(read.await.context("the new one takes too long to read")??);
    services.reconfigure(new.clone());
    Ok(new.pending())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{given_up_at, services};

    #[tokio::test(start_paused = true)]
    async fn a_configuration_may_take_30_seconds_to_read() {
        let folder = tempfile::tempdir().unwrap();
        let (services, file) = (services(folder.path()), folder.path().join("config.toml"));
        assert!(reload(&services).await.is_ok());
        // Reading a FIFO waits for its writer.
        std::fs::remove_file(&file).unwrap();
        nix::unistd::mkfifo(&file, nix::sys::stat::Mode::S_IRWXU).unwrap();
        let late = given_up_at(Duration::from_secs(30), reload(&services)).await;
        std::fs::write(&file, "").unwrap();
        assert!(late.unwrap_err().to_string().contains("too long"));
        assert_eq!(services.config().generation, 1);
    }
}
