//! Ends the turns that a crash left without a `done`, and keeps what was written between turns.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cavvy_files::{Files, RecoveryPoint};
use serde::{Deserialize, Serialize};

use crate::activity::Feed;
use crate::blocking::blocking;
use crate::events;
use crate::git_guard::GitTurn;
use crate::history::{EventLog, Progress, TurnChanges};
use crate::journal::{self, Journal, Record};
use crate::plan::ProtectionOptions;
use crate::request::Refusal;
use crate::turn::Ending;

/// Where the recording of a sandbox that runs between turns begins. It is stored as JSON.
#[derive(Serialize, Deserialize)]
pub struct BetweenTurns {
    /// The turn that the changes count for.
    pub turn: u32,
    pub bookmark: RecoveryPoint,
}

impl BetweenTurns {
    /// It may block.
    pub(super) fn save(&self, file: &Path) -> io::Result<()> {
        crate::state::private_folder(file.parent().unwrap_or(file))?;
        std::fs::write(file, serde_json::to_vec(self)?)
    }

    /// Keeps the changes that a file of these stands for.
    pub async fn recover(file: PathBuf, files: &Files, record: &Record) -> anyhow::Result<()> {
        let Self { turn, bookmark } = serde_json::from_slice(&tokio::fs::read(file).await?)?;
        let tracker = ProtectionOptions::of(&record.options).files(files)?;
        let outcome = tracker.recover(&bookmark).await?;
        TurnChanges::save_for_undo(files, &record.id, turn, outcome).await;
        Ok(())
    }
}

/// Journals a `done` for each unfinished turn. The session must have no actor.
pub async fn recover(
    journal: &Journal,
    files: &Files,
    activity: &Arc<Feed>,
    record: &Record,
) -> Result<(), journal::Error> {
    let mut log = EventLog::new(journal.clone(), record);
    let is_subagent = log.memory().await.is_ok_and(|memory| !memory.state().parent.is_empty());
    log.announce_to((!is_subagent).then_some(activity), record);
    for turn in journal.unfinished(record.id.clone()).await? {
        tracing::info!(
            session = &*record.id,
            turn = turn.turn,
            "ending a turn that was interrupted"
        );
        if let Some(prompt) = turn.prompt {
            log.begin(events::started(&record.workdir, &record.options, turn.action, &[]), &prompt);
        }
        let progress: Progress =
            turn.progress.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default();
        progress.asks.iter().for_each(|ask| log.push(ask.clone().expired()));
        log.defer_steering(&progress.unsaid);
        let workdir = PathBuf::from(&*record.workdir);
        for (code, message) in blocking(move || GitTurn::recover(&workdir)).await {
            log.push(events::notice(code, message));
        }
        let mut ending = Ending::interrupted();
        let mut changes = TurnChanges::default();
        if let Some(bookmark) = &progress.bookmark {
            let recover = async {
                let tracker = ProtectionOptions::of(&record.options).files(files)?;
                Ok::<_, Refusal>(tracker.recover(bookmark).await?)
            };
            match recover.await {
                Ok(outcome) => {
                    changes =
                        TurnChanges::save_for_undo(files, &record.id, turn.turn, outcome).await
                }
                Err(error) => {
                    ending.text += &format!("; also, {}", Ending::untracked(error).text);
                    changes = TurnChanges::unknown();
                }
            }
        }
        log.finish(ending, progress.tally, changes).await?;
    }
    Ok(())
}
