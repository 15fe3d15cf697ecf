//! Puts a new configuration in force. A turn that was accepted before keeps its plan.

use std::sync::{Arc, PoisonError};

use tokio::sync::Semaphore;

use super::Services;
use crate::config::{Config, Loaded};

impl Services {
    /// The configuration now. Work that reads it more than once holds on to one.
    pub fn config(&self) -> Arc<Loaded> {
        self.config.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// One task calls this, so that no two reloads overlap.
    pub fn reconfigure(&self, new: Arc<Loaded>) {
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
