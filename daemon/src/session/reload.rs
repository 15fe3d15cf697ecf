//! Puts a new configuration in force. A turn that was accepted before keeps its plan.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;

use super::Sessions;
use crate::blocking::blocking;
use crate::request::Refusal;

/// How long the file and its policies may take to read.
const READ_LIMIT: Duration = Duration::from_secs(30);

impl Sessions {
    /// Puts an edit of the configuration in force before a request, or refuses that request.
    pub async fn refresh(&self) -> Result<(), Refusal> {
        let config = self.config();
        let refresh = async {
            if !in_time(move || config.is_outdated()).await? {
                return Ok(());
            }
            match &self.reload().await?[..] {
                [] => tracing::info!("reloaded the edited configuration"),
                keys => tracing::warn!(
                    "reloaded the edited configuration; these need a restart: {}",
                    keys.join(", ")
                ),
            }
            Ok(())
        };
        refresh.await.map_err(crate::config::refusal)
    }

    /// Reads the configuration again. Returns the keys that need a restart.
    pub async fn reload(&self) -> anyhow::Result<Vec<&'static str>> {
        let _one_at_a_time = self.config().reloading.clone().lock_owned().await;
        let old = self.config();
        let new = Arc::new(in_time(move || old.read_again()).await??);
        self.data().files.hide(&new.really_hidden);
        self.activity().notifier.configure(&new);
        let old = self.data().config.replace(new.clone());
        self.capacity().resize(&old, &new);
        Ok(new.pending())
    }
}

async fn in_time<T: Send + 'static>(
    read: impl FnOnce() -> T + Send + 'static,
) -> anyhow::Result<T> {
    tokio::time::timeout(READ_LIMIT, blocking(read)).await.context("it takes too long to read")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{given_up_at, sessions};

    #[tokio::test(start_paused = true)]
    async fn a_configuration_may_take_30_seconds_to_read() {
        let folder = tempfile::tempdir().unwrap();
        let (sessions, file) = (sessions(folder.path()), folder.path().join("config.toml"));
        assert!(sessions.reload().await.is_ok());
        // Reading a FIFO waits for its writer.
        std::fs::remove_file(&file).unwrap();
        nix::unistd::mkfifo(&file, nix::sys::stat::Mode::S_IRWXU).unwrap();
        let late = given_up_at(Duration::from_secs(30), sessions.reload()).await;
        std::fs::write(&file, "").unwrap();
        assert!(late.unwrap_err().to_string().contains("too long"));
        assert_eq!(sessions.config().generation, 1);
    }

    #[tokio::test]
    async fn only_an_edit_makes_a_request_load_the_configuration() {
        let folder = tempfile::tempdir().unwrap();
        let sessions = sessions(folder.path());
        for (text, generation) in [("", 0), ("# a", 1), ("# a", 1), ("# b", 2)] {
            std::fs::write(folder.path().join("config.toml"), text).unwrap();
            sessions.refresh().await.unwrap();
            assert_eq!(sessions.config().generation, generation);
        }
    }
}
