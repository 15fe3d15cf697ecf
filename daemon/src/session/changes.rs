//! Keeps a turn's file changes for undo.

use std::path::PathBuf;

use cavvy_files::{Change, Outcome};

use super::Services;

/// What a turn did to its files.
#[derive(Debug, Default)]
pub struct Changes {
    pub files: Vec<Change>,
    pub skipped: Vec<PathBuf>,
    pub unrestorable: Vec<PathBuf>,
    pub overlapped: bool,
    /// Whether anything changed, if only a folder.
    pub any: bool,
}

impl Changes {
    /// Changes that could not be listed. Undo then says that it lacks them, not that there are none.
    pub fn unknown() -> Self {
        Self { any: true, ..Self::default() }
    }

    /// Keeps an outcome for undo. If that fails, all its files are named as beyond it.
    pub async fn keep(services: &Services, session: &str, turn: u32, outcome: Outcome) -> Self {
        let any = !(outcome.files.is_empty() && outcome.folders.is_empty());
        let kept = if any { services.files.keep(session, turn, &outcome).await } else { Ok(()) };
        if let Err(error) = &kept {
            tracing::warn!(session, turn, "cannot keep the changes for undo: {error}");
        }
        let lost = outcome.files.iter().filter(|change| kept.is_err() || !change.restorable);
        let unrestorable = lost.map(|change| change.path.clone()).collect();
        Self {
            files: outcome.files,
            skipped: outcome.skipped,
            unrestorable,
            overlapped: false,
            any,
        }
    }
}
