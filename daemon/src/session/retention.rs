//! Removes sessions that are too old, and keeps the others within their size: package caches go
//! first, then the live diffs of finished turns, and last the oldest sessions.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cavvy_proto::v1::Event;
use cavvy_proto::v1::event::Kind;
use prost::Message;

use super::evictions::{self, Cause};
use super::{Services, Sessions};
use crate::blocking::blocking;
use crate::journal::{self, Journal, Row};
use crate::request::refusal::Refusal;
use crate::state::Moment;

/// A sweep follows a session's close, but not sooner than this after the last one.
const LEAST_PAUSE: Duration = Duration::from_secs(60);
/// How many such pauses a collection waits for a very large turn, to whose memory it would add.
const MAX_DELAYS: u32 = 5;
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
const SESSIONS_PER_SWEEP: u32 = 10_000;

pub async fn run(sessions: Sessions) {
    let services = sessions.services();
    loop {
        if let Err(refusal) = sweep(&sessions).await {
            tracing::warn!("cannot remove old sessions: {refusal}");
        }
        for _ in 0..MAX_DELAYS {
            let files = services.files.clone();
            if blocking(move || files.has_large_recording()).await {
                tokio::time::sleep(LEAST_PAUSE).await;
            }
        }
        collect(services).await;
        tokio::time::sleep(LEAST_PAUSE).await;
        tokio::select! {
            () = services.grown.notified() => {}
            () = services.toolchains.leases.ended() => {}
            () = tokio::time::sleep(LONGEST_PAUSE) => {}
        }
    }
}

async fn sweep(sessions: &Sessions) -> Result<(), Refusal> {
    let services = sessions.services();
    let (journal, retention) = (&services.journal, &services.config().retention);
    // These are open, or were when the last daemon stopped.
    for id in journal.unmeasured().await? {
        record_size(services, id).await;
    }
    let cutoff =
        SystemTime::now().checked_sub(retention.max_age.0).unwrap_or(SystemTime::UNIX_EPOCH);
    evict(sessions, cutoff, u64::MAX, Cause::Age).await?;

    // Caches get the room that sessions leave, so even one that is in use costs no session.
    let (limit, used) = (u64::from(retention.max_size_mb) << 20, journal.measured_bytes().await?);
    shrink_caches(services, limit.saturating_sub(used)).await;
    if used > limit {
        drop_live_diffs(services, used - limit).await?;
        evict(sessions, SystemTime::UNIX_EPOCH, limit, Cause::Size).await?;
    }
    Ok(())
}

async fn evict(
    sessions: &Sessions,
    cutoff: SystemTime,
    max_bytes: u64,
    cause: Cause,
) -> Result<(), Refusal> {
    let began = SystemTime::now();
    for id in sessions.services().journal.expired(cutoff, max_bytes, SESSIONS_PER_SWEEP).await? {
        if let Err(refusal) = sessions.evict(&id, began, cause).await {
            tracing::warn!(session = id, "cannot remove an old session: {refusal}");
        }
    }
    Ok(())
}

/// Frees the contents that no turn names any more.
pub async fn collect(services: &Services) {
    if let Err(error) = services.files.collect().await {
        tracing::warn!("{error}");
    }
    evictions::record_undos(services).await;
}

/// Removes package caches that no sandbox is using, until `limit` bytes are left.
pub async fn shrink_caches(services: &Services, limit: u64) {
    let (leases, caches) = (services.toolchains.leases.clone(), services.state.all_caches());
    blocking(move || leases.shrink(&caches, limit)).await;
}

/// Refuses a turn if the disk is full even without the package caches.
pub async fn room_for_a_turn(services: &Services) -> Result<(), Refusal> {
    if services.state.check_room(Moment::TurnStart).is_ok() {
        return Ok(());
    }
    shrink_caches(services, 0).await;
    services.state.check_room(Moment::TurnStart)
}

/// Takes the diffs out of the oldest sessions' `file_change` events, until `wanted` bytes are free.
async fn drop_live_diffs(services: &Services, wanted: u64) -> Result<(), Refusal> {
    let (journal, mut freed) = (&services.journal, 0);
    for (session, first, last) in journal.untrimmed(SESSIONS_PER_SWEEP).await? {
        let bytes = trim(journal, &session, first, last).await?;
        if bytes > 0 {
            tracing::info!(session, bytes, "dropped the live diffs of its turns to make room");
            record_size(services, session.clone()).await;
        }
        journal.mark_trimmed(session, last).await?;
        freed += bytes;
        if freed >= wanted {
            break;
        }
    }
    Ok(journal.shrink().await?)
}

/// Drops the live diffs of these turns, and says how many bytes that frees.
async fn trim(journal: &Journal, session: &str, first: u32, last: u32) -> Result<u64, Refusal> {
    let (mut next, mut freed) = (journal.first_seq(session.into(), first).await?.or(Some(1)), 0);
    while let Some(from) = next {
        let (rows, mut trimmed) = (journal.rows(session.into(), from).await?, Vec::new());
        next = rows.last().map(|row| row.seq + 1);
        for row in rows {
            let Ok(mut event) = Event::decode(&row.body[..]) else { continue };
            if event.turn > last {
                next = None;
            } else if let Some(Kind::FileChange(change)) = &mut event.kind
                && change.diff.take().is_some()
            {
                change.diff_omitted = Some("evicted".into());
                let body = event.encode_to_vec();
                freed += row.body.len().saturating_sub(body.len()) as u64;
                trimmed.push(Row { body, ..row });
            }
        }
        if !trimmed.is_empty() {
            journal.replace_rows(session.into(), trimmed).await?;
        }
    }
    Ok(freed)
}

/// Records the size of a session that has just closed.
pub async fn measure(services: Arc<Services>, session: String) {
    record_size(&services, session).await;
    evictions::record_undos(&services).await;
    services.grown.notify_one();
}

async fn record_size(services: &Services, session: String) {
    let conversation = services.state.conversation(&session);
    let file_bytes = blocking(move || crate::dir_tree::size(&conversation)).await;
    if let Err(error) = services.journal.measure(session, file_bytes).await {
        tracing::warn!("{error}");
    }
}

/// Makes a session cease to exist. On a disk too full even for that, its files go first.
pub async fn doom(services: &Services, session: &str) -> Result<(), Refusal> {
    match services.journal.doom(session.into()).await {
        Err(journal::Error::Full) => remove_files(services, session).await?,
        outcome => return Ok(outcome?),
    }
    Ok(services.journal.doom(session.into()).await?)
}

/// Removes what is left of a session that was doomed, or never stored.
pub async fn purge(services: &Services, session: &str) -> Result<(), Refusal> {
    remove_files(services, session).await?;
    Ok(services.journal.purge(session).await?)
}

async fn remove_files(services: &Services, session: &str) -> Result<(), Refusal> {
    let _ = tokio::fs::remove_file(services.state.holdings().join(session)).await;
    let own = [services.state.conversation(session), services.state.caches(session)];
    for folder in own.into_iter().chain(services.config().host.upload(session)) {
        let failed = format!("cannot remove {}", folder.display());
        blocking(move || crate::dir_tree::remove(&folder))
            .await
            .map_err(|error| Refusal::storage(format!("{failed}: {error}")))?;
    }
    // Clearing a stage does not look at its workdir.
    services.stage(session, Path::new("/")).clear().await?;
    Ok(services.files.forget(session).await?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::journal::{Acceptance, Journal};

    #[tokio::test]
    async fn a_session_expires_only_past_the_age_or_the_size() {
        let folder = tempfile::tempdir().unwrap();
        let journal = Journal::open(&folder.path().join("journal")).unwrap();
        let used = SystemTime::UNIX_EPOCH + Duration::from_secs(1);
        let record = crate::testing::record("s", used);
        journal.accept(Acceptance { record, turn: None, receipt: None }).await.unwrap();
        journal.measure("s".into(), 1000).await.unwrap();
        for (older, size, count) in [(0, 1000, 0), (1, 1000, 1), (0, 999, 1)] {
            let expired = journal.expired(used + Duration::from_micros(older), size, 10).await;
            assert_eq!(expired.unwrap().len(), count, "{older}, {size}");
        }
    }
}
