//! A turn's net file changes, and saving them for undo.

use std::path::PathBuf;

use cavvy_files::{Change, Files, FolderCount, Outcome, RecoveryLogs};

use crate::request::ids::SessionId;

/// The net file changes of one turn, as its `done` event reports them.
#[derive(Default)]
pub struct TurnChanges {
    pub files: Vec<Change>,
    pub folders: Vec<FolderCount>,
    pub skipped: Vec<PathBuf>,
    pub outside: Vec<PathBuf>,
    pub unrestorable: Vec<PathBuf>,
    /// Someone else changed some of the same files.
    pub contested: bool,
    /// Any of the changes may be someone else's.
    pub unattributed: bool,
    /// Whether anything changed, if only a folder.
    pub any: bool,
    pub receipt: RecoveryLogs,
}

impl TurnChanges {
    /// Changes that could not be listed. Undo then says that it lacks them, not that there are none.
    pub fn unknown() -> Self {
        Self { any: true, ..Self::default() }
    }

    /// Saves a recording's outcome for undo. If that fails, every changed path is listed as
    /// unrestorable.
    pub async fn save_for_undo(
        files: &Files,
        session: &SessionId,
        turn: u32,
        mut outcome: Outcome,
    ) -> Self {
        let any = outcome.has_changes();
        let receipt = files.keep(session, turn, &mut outcome).await.unwrap_or_else(|error| {
            tracing::warn!(session = &**session, turn, "cannot keep the changes for undo: {error}");
            let folders = outcome.folders.iter().map(|folder| folder.path.clone());
            outcome.unrestorable =
                folders.chain(outcome.files.iter().map(|it| it.path.clone())).collect();
            RecoveryLogs::default()
        });
        let Outcome {
            files, folders, skipped, outside, unrestorable, contested, unattributed, ..
        } = outcome;
        Self {
            files,
            folders,
            skipped,
            outside,
            unrestorable,
            contested,
            unattributed,
            any,
            receipt,
        }
    }
}
