//! Keeps the number of idle, warm runtimes within its limit.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};

use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

pub struct WarmPool {
    limit: usize,
    /// The longest idle first.
    places: Mutex<VecDeque<CancellationToken>>,
}

/// An idle runtime's right to stay. Dropping it frees the place.
pub struct WarmPlace(DropGuard);

impl WarmPool {
    pub fn new(limit: usize) -> Self {
        Self { limit, places: Mutex::default() }
    }

    /// Takes a place, from the runtime that has been idle longest if none is free.
    pub fn join(&self) -> WarmPlace {
        let place = CancellationToken::new();
        let mut places = self.places.lock().unwrap_or_else(PoisonError::into_inner);
        places.retain(|place| !place.is_cancelled());
        places.push_back(place.clone());
        let excess = places.len().saturating_sub(self.limit);
        places.drain(..excess).for_each(|oldest| oldest.cancel());
        WarmPlace(place.drop_guard())
    }
}

impl WarmPlace {
    /// Resolves when another runtime has taken the place, or at the given time.
    pub async fn lost_by(&self, latest: Instant) {
        let _ = tokio::time::timeout_at(latest, self.0.token().cancelled()).await;
    }
}
