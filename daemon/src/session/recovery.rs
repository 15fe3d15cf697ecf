//! Ends the turns that a crash left without a `done`.

use super::Services;
use super::changes::Changes;
use super::events;
use super::guards::Precautions;
use super::log::{Log, Progress};
use super::worker::{interrupted, untracked};
use crate::journal::{self, Record};
use crate::request::refusal::Refusal;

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
        progress.asks.iter().for_each(|ask| log.push(ask.clone().expired()));
        log.keep_unsaid(&progress.unsaid);
        let mut ending = interrupted();
        let mut changes = Changes::default();
        if let Some(bookmark) = &progress.bookmark {
            let recover = async {
                Ok::<_, Refusal>(
                    Precautions::of(&record.options).files(services)?.recover(bookmark).await?,
                )
            };
            match recover.await {
                Ok(outcome) => {
                    changes = Changes::keep(services, &record.id, turn.turn, outcome).await
                }
                Err(error) => {
                    ending.text += &format!("; also, {}", untracked(error).text);
                    changes = Changes::unknown();
                }
            }
        }
        log.finish(ending, progress.tally, changes).await?;
    }
    Ok(())
}
