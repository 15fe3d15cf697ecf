//! Where sessions keep their data on disk.

use std::path::Path;
use std::sync::Arc;

use cavvy_files::{Files, Stage};
use tokio::sync::Notify;

use crate::activity::Feed;
use crate::config::CurrentConfig;
use crate::journal::{Journal, Record};
use crate::plan::ProtectionOptions;
use crate::request::Refusal;
use crate::state::State;
use crate::toolchains::CacheLeases;

/// Everything that sessions store: events, conversations, kept files, stages and package caches.
pub struct SessionData {
    pub config: CurrentConfig,
    pub state: Arc<State>,
    pub journal: Journal,
    pub files: Files,
    pub caches: CacheLeases,
    /// Where starts, approvals and ends are announced once they are stored.
    pub activity: Arc<Feed>,
    /// Notified when a session closes, so that retention looks at the total size again.
    pub grown: Notify,
}

impl SessionData {
    /// A session's stage, with its hidden files left out.
    pub fn stage(&self, record: &Record) -> Result<Stage, Refusal> {
        let files = ProtectionOptions::of(&record.options).files(&self.files)?;
        Ok(files.stage(&self.state.stage(&record.id), Path::new(&record.workdir)))
    }
}
