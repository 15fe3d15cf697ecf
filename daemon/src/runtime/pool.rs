//! Keeps the number of idle, warm runtimes within its limit.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::lock::lock;

/// The slots for idle runtimes. When it is full, the one that has been idle longest loses its slot.
pub struct WarmPool {
    limit: AtomicUsize,
    /// The longest idle first.
    slots: Mutex<VecDeque<CancellationToken>>,
}

/// One idle runtime's slot in the [`WarmPool`]. Dropping it frees the slot.
pub struct WarmSlot(DropGuard);

impl WarmPool {
    pub fn new(limit: usize) -> Self {
        Self { limit: limit.into(), slots: Mutex::default() }
    }

    pub fn resize(&self, limit: usize) {
        self.limit.store(limit, Ordering::Relaxed);
        self.admit(None);
    }

    /// Takes a slot, from the runtime that has been idle longest if none is free.
    pub fn join(&self) -> WarmSlot {
        let slot = CancellationToken::new();
        self.admit(Some(slot.clone()));
        WarmSlot(slot.drop_guard())
    }

    fn admit(&self, slot: Option<CancellationToken>) {
        let mut slots = lock(&self.slots);
        slots.retain(|slot| !slot.is_cancelled());
        slots.extend(slot);
        let excess = slots.len().saturating_sub(self.limit.load(Ordering::Relaxed));
        slots.drain(..excess).for_each(|oldest| oldest.cancel());
    }
}

impl WarmSlot {
    /// Resolves when another runtime has taken the slot, or at the given time.
    pub async fn lost_by(&self, latest: Instant) {
        let _ = tokio::time::timeout_at(latest, self.0.token().cancelled()).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::given_up_at;

    #[tokio::test(start_paused = true)]
    async fn a_slot_is_kept_until_its_deadline() {
        let (slot, idle) = (WarmPool::new(1).join(), std::time::Duration::from_secs(600));
        given_up_at(idle, slot.lost_by(Instant::now() + idle)).await;
    }
}
