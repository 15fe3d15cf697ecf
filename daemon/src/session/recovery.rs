//! Ends the turns that a crash left without a `done`.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, SystemTime};

use cavvy_files::Entry;
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{ChangeKind, Event};
use prost::Message;

use super::Services;
use super::changes::Changes;
use super::events;
use super::log::{Log, Progress};
use super::worker::{interrupted, untracked};
use crate::journal::{self, Action, Record};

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
                    ending.text += &format!("; also, {}", untracked(error).text);
                    changes = Changes::unknown();
                }
            }
        }
        let shared = turn.action == Action::Run && !turn.action.is_staged(&record.options);
        changes.overlapped = progress.overlapped
            || (shared && !all_reported(services, record, turn.turn, &changes).await?);
        log.finish(ending, progress.tally, changes).await?;
    }
    Ok(())
}

/// Whether the turn's live events account for every change. Any other may have been made by a
/// person since the crash, and an undo must not take that back unasked.
async fn all_reported(
    services: &Services,
    record: &Record,
    turn: u32,
    changes: &Changes,
) -> Result<bool, journal::Error> {
    let mut reported = HashMap::new();
    let mut next = services.journal.first_seq(record.id.clone(), turn).await?.unwrap_or(u64::MAX);
    while next <= record.last_seq {
        let rows = services.journal.rows(record.id.clone(), next).await?;
        next = rows.last().map_or(u64::MAX, |row| row.seq + 1);
        for event in rows.iter().filter_map(|row| Event::decode(&row.body[..]).ok()) {
            let Some(Kind::FileChange(change)) = event.kind else { continue };
            let time = event.time.and_then(|time| SystemTime::try_from(time).ok());
            let now = time
                .filter(|_| change.kind() != ChangeKind::Deleted)
                .map(|time| (change.mode, change.size, time));
            reported.extend(change.from.map(|from| (from, None)));
            reported.insert(change.path, now);
        }
    }
    let as_reported =
        |path: &Path, now: Option<&Entry>| match (reported.get(&*path.to_string_lossy()), now) {
            (Some(None), None) => true,
            (Some(Some((mode, size, time))), Some(now)) => {
                let written = SystemTime::UNIX_EPOCH
                    + Duration::from_nanos(now.mtime.try_into().unwrap_or(0));
                (*mode, *size) == (now.mode, now.size) && written <= *time
            }
            _ => false,
        };
    Ok(changes.files.iter().all(|change| as_reported(&change.path, change.after.as_ref())))
}
