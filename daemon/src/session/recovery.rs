//! Ends the turns that a crash left without a `done`.

use super::Services;
use super::changes::Changes;
use super::events;
use super::log::{Log, Progress};
use super::worker::interrupted;
use crate::journal::{self, Record};

/// The session must have no task.
pub async fn recover(services: &Services, record: &Record) -> Result<(), journal::Error> {
    let mut log = Log::new(services.journal.clone(), record);
    for turn in services.journal.unfinished(record.id.clone()).await? {
        tracing::info!(session = record.id, turn = turn.turn, "ending a turn that was interrupted");
        if let Some(prompt) = turn.prompt {
            log.begin(events::started(&record.workdir, &record.options, turn.action, &[]), &prompt);
        }
        let progress: Progress =
            turn.progress.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default();
        let mut ending = interrupted();
        let mut changes = Changes::default();
        if let Some(bookmark) = &progress.bookmark {
            match services.files.recover(bookmark).await {
                Ok(outcome) => {
                    changes = Changes::keep(services, &record.id, turn.turn, outcome).await
                }
                Err(error) => {
                    ending.text += &format!("; also, cannot list the changed files: {error}")
                }
            }
        }
        log.finish(ending, progress.tally, Changes { overlapped: progress.overlapped, ..changes })
            .await?;
    }
    Ok(())
}
