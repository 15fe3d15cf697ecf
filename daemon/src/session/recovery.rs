//! Ends the turns that a crash left without a `done`.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{ChangeKind, Event};
use prost::Message;

use super::Services;
use super::changes::Changes;
use super::events;
use super::guards::Precautions;
use super::log::{Log, Progress};
use super::worker::{interrupted, untracked};
use crate::journal::{self, Action, Record};
use crate::refusal::Refusal;

/// A change this soon after a turn's last event is one that the crash kept from being reported.
const UNREPORTED: Duration = Duration::from_secs(1);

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
        let shared = turn.action == Action::Run && !turn.action.is_staged(&record.options);
        changes.overlapped = progress.overlapped
            || (shared && !all_its_own(services, record, turn.turn, &changes).await?);
        log.finish(ending, progress.tally, changes).await?;
    }
    Ok(())
}

/// Whether the turn accounts for every change. Any other may have been made by a person since the
/// crash, and an undo must not take that back unasked.
async fn all_its_own(
    services: &Services,
    record: &Record,
    turn: u32,
    changes: &Changes,
) -> Result<bool, journal::Error> {
    let (mut gone, mut alive_at) = (HashSet::new(), SystemTime::UNIX_EPOCH);
    let mut next = services.journal.first_seq(record.id.clone(), turn).await?.unwrap_or(u64::MAX);
    while next <= record.last_seq {
        let rows = services.journal.rows(record.id.clone(), next).await?;
        next = rows.last().map_or(u64::MAX, |row| row.seq + 1);
        for event in rows.iter().filter_map(|row| Event::decode(&row.body[..]).ok()) {
            alive_at = event.time.and_then(|time| time.try_into().ok()).unwrap_or(alive_at);
            if let Some(Kind::FileChange(change)) = event.kind {
                let deleted = change.kind() == ChangeKind::Deleted;
                gone.extend(change.from.or(deleted.then_some(change.path)));
            }
        }
    }
    Ok(changes.files.iter().all(|change| match change.after {
        Some(now) => {
            SystemTime::UNIX_EPOCH + Duration::from_nanos(now.ctime.unsigned_abs())
                <= alive_at + UNREPORTED
        }
        None => gone.contains(&*change.path.to_string_lossy()),
    }))
}
