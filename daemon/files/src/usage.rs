//! What the store holds, and what it gives up when room runs out.

use std::collections::HashMap;
use std::sync::Arc;

use crate::{Error, Files, lock, off_thread};

/// Bytes in the store.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub total: u64,
    /// What each session's kept turns name. Contents that two sessions share count for both.
    pub sessions: HashMap<String, u64>,
}

impl Files {
    pub async fn usage(&self) -> Result<Usage, Error> {
        let shared = self.shared();
        off_thread(move || shared.store.usage()).await
    }

    /// Collects, and also drops every record that no session needs.
    pub async fn prune(&self) -> Result<(), Error> {
        let shared = self.shared();
        off_thread(move || shared.store.remove_unused_logs().and_then(|()| shared.store.collect()))
            .await
    }

    /// The sessions and turns that have lost their undo since the last call.
    pub fn take_evicted(&self) -> Vec<(String, u32)> {
        lock(&self.shared.store.evicted).drain().collect()
    }

    /// Names what the store calls when its disk is short, before it drops any undo. It may block.
    pub fn on_shortage(&self, free: impl Fn() + Send + Sync + 'static) {
        *lock(&self.shared.store.room.on_shortage) = Some(Arc::new(free));
    }
}
