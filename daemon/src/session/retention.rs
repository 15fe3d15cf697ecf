//! Removes sessions that are too old, and keeps the others within their size: package caches go
//! first, then the live diffs of finished turns, and last the oldest sessions.

use std::time::{Duration, SystemTime};

use cavvy_proto::v1::Event;
use cavvy_proto::v1::event::Kind;
use prost::Message;

use super::data::SessionData;
use super::evictions::Cause;
use super::{Sessions, cleanup};
use crate::blocking::blocking;
use crate::journal::{Journal, Row};
use crate::request::{Refusal, SessionId};

/// A sweep follows a session's close, but not sooner than this after the last one.
const LEAST_PAUSE: Duration = Duration::from_secs(60);
/// For how many such pauses garbage collection is put off while a very large turn runs, since both
/// need much memory.
const MAX_DELAYS: u32 = 5;
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
const SESSIONS_PER_SWEEP: u32 = 10_000;

pub async fn run(sessions: Sessions) {
    let data = sessions.data();
    loop {
        if let Err(refusal) = sweep(&sessions).await {
            tracing::warn!("cannot remove old sessions: {refusal}");
        }
        for _ in 0..MAX_DELAYS {
            let files = data.files.clone();
            if blocking(move || files.has_large_recording()).await {
                tokio::time::sleep(LEAST_PAUSE).await;
            }
        }
        cleanup::collect(data).await;
        tokio::time::sleep(LEAST_PAUSE).await;
        tokio::select! {
            () = data.grown.notified() => {}
            () = data.caches.ended() => {}
            () = tokio::time::sleep(LONGEST_PAUSE) => {}
        }
    }
}

async fn sweep(sessions: &Sessions) -> Result<(), Refusal> {
    let data = sessions.data();
    let (journal, retention) = (&data.journal, &data.config.get().retention);
    // These are open, or were when the last daemon stopped.
    for id in journal.unmeasured().await? {
        cleanup::record_size(data, id).await;
    }
    let cutoff =
        SystemTime::now().checked_sub(retention.max_age.0).unwrap_or(SystemTime::UNIX_EPOCH);
    evict(sessions, cutoff, u64::MAX, Cause::Age).await?;

    // Caches get the room that sessions leave, so even one that is in use costs no session.
    let (limit, used) = (u64::from(retention.max_size_mb) << 20, journal.measured_bytes().await?);
    cleanup::shrink_caches(data, limit.saturating_sub(used)).await;
    if used > limit {
        drop_live_diffs(data, used - limit).await?;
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
    for id in sessions.data().journal.expired(cutoff, max_bytes, SESSIONS_PER_SWEEP).await? {
        if let Err(refusal) = sessions.evict(&id, began, cause).await {
            tracing::warn!(session = &*id, "cannot remove an old session: {refusal}");
        }
    }
    Ok(())
}

/// Takes the diffs out of the oldest sessions' `file_change` events, until `wanted` bytes are free.
async fn drop_live_diffs(data: &SessionData, wanted: u64) -> Result<(), Refusal> {
    let (journal, mut freed) = (&data.journal, 0);
    for (session, first, last) in journal.untrimmed(SESSIONS_PER_SWEEP).await? {
        let bytes = trim(journal, &session, first, last).await?;
        if bytes > 0 {
            tracing::info!(
                session = &*session,
                bytes,
                "dropped the live diffs of its turns to make room"
            );
            cleanup::record_size(data, session.clone()).await;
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
async fn trim(
    journal: &Journal,
    session: &SessionId,
    first: u32,
    last: u32,
) -> Result<u64, Refusal> {
    let (mut next, mut freed) = (journal.first_seq(session.clone(), first).await?.or(Some(1)), 0);
    while let Some(from) = next {
        let (rows, mut trimmed) = (journal.rows(session.clone(), from).await?, Vec::new());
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
            journal.replace_rows(session.clone(), trimmed).await?;
        }
    }
    Ok(freed)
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
