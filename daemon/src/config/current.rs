//! The configuration that is in force now.

use std::sync::{Arc, PoisonError, RwLock};

use super::loaded::Loaded;

/// The daemon's configuration, which a reload replaces. Clones share it.
#[derive(Clone)]
pub struct CurrentConfig(Arc<RwLock<Arc<Loaded>>>);

impl CurrentConfig {
    pub fn new(config: Loaded) -> Self {
        Self(Arc::new(RwLock::new(Arc::new(config))))
    }

    /// Work that reads the configuration more than once holds on to one result.
    pub fn get(&self) -> Arc<Loaded> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Returns the one that was in force.
    pub fn replace(&self, new: Arc<Loaded>) -> Arc<Loaded> {
        std::mem::replace(&mut self.0.write().unwrap_or_else(PoisonError::into_inner), new)
    }
}
