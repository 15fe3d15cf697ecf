//! A turn's net file changes, and saving them for undo.

use cavvy_files::{Files, Outcome, RecoveryLogs};

use crate::request::SessionId;

/// The net file changes of one turn, as its `done` event reports them.
#[derive(Default)]
pub struct TurnChanges {
    pub outcome: Outcome,
    /// Whether anything changed, if only a folder.
    pub any: bool,
    pub recovery_logs: RecoveryLogs,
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
        let recovery_logs = files.keep(session, turn, &mut outcome).await.unwrap_or_else(|error| {
            tracing::warn!(session = &**session, turn, "cannot keep the changes for undo: {error}");
            let folders = outcome.folders.iter().map(|folder| folder.path.clone());
            outcome.unrestorable =
                folders.chain(outcome.files.iter().map(|it| it.path.clone())).collect();
            RecoveryLogs::default()
        });
        Self { outcome, any, recovery_logs }
    }
}
