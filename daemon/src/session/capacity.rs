//! The daemon's limits on how many turns, sessions, warm runtimes and watches there are at once.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::config::Config;
use crate::runtime::WarmPool;

pub const MAX_WATCHES: usize = 256;

/// A permit for each running turn, queued turn, open session and watch, and the warm runtimes' slots.
pub struct Capacity {
    pub running: Arc<Semaphore>,
    pub queued: Arc<Semaphore>,
    pub open: Arc<Semaphore>,
    pub watches: Arc<Semaphore>,
    pub warm: WarmPool,
}

impl Capacity {
    pub fn new(config: &Config) -> Self {
        let permits = |count: usize| Arc::new(Semaphore::new(count.min(Semaphore::MAX_PERMITS)));
        let [running, queued, open] = sizes(config).map(|size| permits(size as usize));
        let (watches, warm) = (permits(MAX_WATCHES), WarmPool::new(config.limits.max_warm.into()));
        Self { running, queued, open, watches, warm }
    }

    /// Follows a change of the configuration.
    pub fn resize(&self, old: &Config, new: &Config) {
        let sizes = sizes(old).into_iter().zip(sizes(new));
        for (permits, (from, to)) in
            [&self.running, &self.queued, &self.open].into_iter().zip(sizes)
        {
            resize(permits, from, to);
        }
        self.warm.resize(new.limits.max_warm.into());
    }
}

/// How many turns may run, how many may wait, and how many sessions may be open.
fn sizes(config: &Config) -> [u32; 3] {
    let running = config.host.max_running.get().try_into().unwrap_or(u32::MAX);
    [running, config.limits.max_queued.into(), config.limits.max_open.into()]
}

fn resize(permits: &Arc<Semaphore>, from: u32, to: u32) {
    permits.add_permits(to.saturating_sub(from) as usize);
    let excess = from.saturating_sub(to);
    let in_use = excess - permits.forget_permits(excess as usize) as u32;
    if in_use > 0 {
        // The queue is fair, so these go as their holders leave, before any later request's turn.
        let leaving = permits.clone().acquire_many_owned(in_use);
        tokio::spawn(async move { leaving.await.map(|permits| permits.forget()) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_limit_that_is_lowered_in_use_and_raised_again_ends_at_its_last_value() {
        let permits = Arc::new(Semaphore::new(4));
        let mut held = permits.try_acquire_many(3).unwrap();
        resize(&permits, 4, 1);
        tokio::task::yield_now().await;
        drop(held.split(1));
        assert!(permits.try_acquire().is_err());
        resize(&permits, 1, 2);
        assert!(permits.try_acquire().is_err());
        drop(held);
        tokio::task::yield_now().await;
        assert_eq!(permits.available_permits(), 2);
    }
}
