//! Puts a new configuration in force. A turn that was accepted before keeps its plan.

use std::sync::{Arc, PoisonError};
use std::time::Duration;

use anyhow::Context;
use tokio::sync::Semaphore;

use super::Services;
use crate::blocking::blocking;
use crate::config::{Config, Loaded};
use crate::request::refusal::Refusal;

/// How long the file and its policies may take to read.
const READ_LIMIT: Duration = Duration::from_secs(30);

impl Services {
    /// The configuration now. Work that reads it more than once holds on to one.
    pub fn config(&self) -> Arc<Loaded> {
        self.config.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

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
        self.reconfigure(new.clone());
        Ok(new.pending())
    }

    fn reconfigure(&self, new: Arc<Loaded>) {
        self.files.hide(&new.really_hidden);
        let mut config = self.config.write().unwrap_or_else(PoisonError::into_inner);
        let old = std::mem::replace(&mut *config, new.clone());
        drop(config);
        let sizes = sizes(&old).into_iter().zip(sizes(&new));
        for (places, (from, to)) in [&self.running, &self.queued, &self.open].into_iter().zip(sizes)
        {
            resize(places, from, to);
        }
        self.warm.resize(new.limits.max_warm.into());
    }
}

async fn in_time<T: Send + 'static>(
    read: impl FnOnce() -> T + Send + 'static,
) -> anyhow::Result<T> {
    tokio::time::timeout(READ_LIMIT, blocking(read)).await.context("it takes too long to read")
}

/// How many turns may run, how many may wait, and how many sessions may be open.
pub(super) fn sizes(config: &Config) -> [u32; 3] {
    let running = config.host.max_running.get().try_into().unwrap_or(u32::MAX);
    [running, config.limits.max_queued.into(), config.limits.max_open.into()]
}

fn resize(places: &Arc<Semaphore>, from: u32, to: u32) {
    places.add_permits(to.saturating_sub(from) as usize);
    let excess = from.saturating_sub(to);
    let in_use = excess - places.forget_permits(excess as usize) as u32;
    if in_use > 0 {
        // The queue is fair, so these go as their holders leave, before any later request's turn.
        let leaving = places.clone().acquire_many_owned(in_use);
        tokio::spawn(async move { leaving.await.map(|places| places.forget()) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{given_up_at, services};

    #[tokio::test(start_paused = true)]
    async fn a_configuration_may_take_30_seconds_to_read() {
        let folder = tempfile::tempdir().unwrap();
        let (services, file) = (services(folder.path()), folder.path().join("config.toml"));
        assert!(services.reload().await.is_ok());
        // Reading a FIFO waits for its writer.
        std::fs::remove_file(&file).unwrap();
        nix::unistd::mkfifo(&file, nix::sys::stat::Mode::S_IRWXU).unwrap();
        let late = given_up_at(Duration::from_secs(30), services.reload()).await;
        std::fs::write(&file, "").unwrap();
        assert!(late.unwrap_err().to_string().contains("too long"));
        assert_eq!(services.config().generation, 1);
    }

    #[tokio::test]
    async fn only_an_edit_makes_a_request_load_the_configuration() {
        let folder = tempfile::tempdir().unwrap();
        let services = services(folder.path());
        for (text, generation) in [("", 0), ("# a", 1), ("# a", 1), ("# b", 2)] {
            std::fs::write(folder.path().join("config.toml"), text).unwrap();
            services.refresh().await.unwrap();
            assert_eq!(services.config().generation, generation);
        }
    }

    #[tokio::test]
    async fn a_limit_that_is_lowered_in_use_and_raised_again_ends_at_its_last_value() {
        let places = Arc::new(Semaphore::new(4));
        let mut held = places.try_acquire_many(3).unwrap();
        resize(&places, 4, 1);
        tokio::task::yield_now().await;
        drop(held.split(1));
        assert!(places.try_acquire().is_err());
        resize(&places, 1, 2);
        assert!(places.try_acquire().is_err());
        drop(held);
        tokio::task::yield_now().await;
        assert_eq!(places.available_permits(), 2);
    }
}
