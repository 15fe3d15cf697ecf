//! Removes old sessions, by age and by their size in all.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::{Services, Sessions};
use crate::blocking::blocking;
use crate::journal;
use crate::refusal::Refusal;

/// A sweep follows a session's close, but not sooner than this after the last one.
const LEAST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
const SESSIONS_PER_SWEEP: u32 = 10_000;

pub async fn run(sessions: Sessions) {
    loop {
        if let Err(refusal) = sweep(&sessions).await {
            tracing::warn!("cannot remove old sessions: {refusal}");
        }
        tokio::time::sleep(LEAST_PAUSE).await;
        let _ = tokio::time::timeout(LONGEST_PAUSE, sessions.services().grown.notified()).await;
    }
}

async fn sweep(sessions: &Sessions) -> Result<(), Refusal> {
    let services = sessions.services();
    // These are open, or were when the last daemon stopped.
    for id in services.journal.unmeasured().await? {
        record_size(services, id).await;
    }
    let retention = &services.config().retention;
    let cutoff =
        SystemTime::now().checked_sub(retention.max_age.0).unwrap_or(SystemTime::UNIX_EPOCH);
    for id in services
        .journal
        .expired(cutoff, u64::from(retention.max_size_mb) << 20, SESSIONS_PER_SWEEP)
        .await?
    {
        if sessions.remove_unused(&id).await? {
            tracing::info!(session = id, "removed by the retention limits");
        }
    }
    services.files.collect().await.map_err(Refusal::storage)
}

/// Records the size of a session that has just closed.
pub async fn measure(services: Arc<Services>, session: String) {
    record_size(&services, session).await;
    services.grown.notify_one();
}

async fn record_size(services: &Services, session: String) {
    let folders = [services.state.conversation(&session), services.state.caches(&session)];
    let sizes =
        move || folders.iter().map(|folder| crate::tree::size(folder)).fold(0, u64::saturating_add);
    let file_bytes = blocking(sizes).await;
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
        blocking(move || crate::tree::remove(&folder))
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
