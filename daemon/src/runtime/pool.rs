//! Keeps the number of idle, warm runtimes within its limit.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::lock::lock;

pub struct WarmPool {
    limit: AtomicUsize,
    /// The longest idle first.
    places: Mutex<VecDeque<CancellationToken>>,
}

/// An idle runtime's right to stay. Dropping it frees the place.
pub struct WarmSlot(DropGuard);

impl WarmPool {
    pub fn new(limit: usize) -> Self {
        Self { limit: limit.into(), places: Mutex::default() }
    }

    pub fn resize(&self, limit: usize) {
        self.limit.store(limit, Ordering::Relaxed);
        self.admit(None);
    }

    /// Takes a place, from the runtime that has been idle longest if none is free.
    pub fn join(&self) -> WarmSlot {
        let place = CancellationToken::new();
        self.admit(Some(place.clone()));
        WarmSlot(place.drop_guard())
    }

    fn admit(&self, place: Option<CancellationToken>) {
        let mut places = lock(&self.places);
        places.retain(|place| !place.is_cancelled());
        places.extend(place);
        let excess = places.len().saturating_sub(self.limit.load(Ordering::Relaxed));
        places.drain(..excess).for_each(|oldest| oldest.cancel());
    }
}

impl WarmSlot {
    /// Resolves when another runtime has taken the place, or at the given time.
    pub async fn lost_by(&self, latest: Instant) {
        let _ = tokio::time::timeout_at(latest, self.0.token().cancelled()).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::given_up_at;

    #[tokio::test(start_paused = true)]
    async fn a_place_is_kept_until_its_time() {
        let (place, idle) = (WarmPool::new(1).join(), std::time::Duration::from_secs(600));
        given_up_at(idle, place.lost_by(Instant::now() + idle)).await;
    }
}
