//! Measures and removes what sessions have stored.

use std::path::Path;
use std::sync::Arc;

use super::data::SessionData;
use super::evictions;
use crate::blocking::blocking;
use crate::journal;
use crate::request::{Refusal, SessionId};
use crate::state::Moment;

/// Frees the saved file contents that no turn refers to any more.
pub async fn collect(data: &SessionData) {
    if let Err(error) = data.files.collect().await {
        tracing::warn!("{error}");
    }
    evictions::record_undos(data).await;
}

/// Removes package caches that no sandbox is using, until `limit` bytes are left.
pub async fn shrink_caches(data: &SessionData, limit: u64) {
    let (leases, caches) = (data.caches.clone(), data.state.all_caches());
    blocking(move || leases.shrink(&caches, limit)).await;
}

/// Refuses a turn if the disk is full even without the package caches.
pub async fn room_for_a_turn(data: &SessionData) -> Result<(), Refusal> {
    if data.state.check_room(Moment::TurnStart).is_ok() {
        return Ok(());
    }
    shrink_caches(data, 0).await;
    data.state.check_room(Moment::TurnStart)
}

/// Records the size of a session that has just closed.
pub async fn measure(data: Arc<SessionData>, session: SessionId) {
    record_size(&data, session).await;
    evictions::record_undos(&data).await;
    data.grown.notify_one();
}

pub async fn record_size(data: &SessionData, session: SessionId) {
    let folders = [data.state.conversation(&session), data.state.earlier_conversations(&session)];
    let file_bytes =
        blocking(move || folders.iter().map(|it| crate::dir_tree::size(it)).sum()).await;
    if let Err(error) = data.journal.measure(session, file_bytes).await {
        tracing::warn!("{error}");
    }
}

/// Marks a session as removed, for [`purge`] to finish. If the disk is too full even for that, its
/// files are removed first.
pub async fn mark_removed(data: &SessionData, session: &SessionId) -> Result<(), Refusal> {
    match data.journal.mark_removed(session.clone()).await {
        Err(journal::Error::Full) => remove_files(data, session).await?,
        outcome => return Ok(outcome?),
    }
    Ok(data.journal.mark_removed(session.clone()).await?)
}

/// Removes the files and rows of a session that is marked as removed, or was never stored.
pub async fn purge(data: &SessionData, session: &SessionId) -> Result<(), Refusal> {
    remove_files(data, session).await?;
    Ok(data.journal.purge(session).await?)
}

async fn remove_files(data: &SessionData, session: &SessionId) -> Result<(), Refusal> {
    for file in [data.state.hub_marker(session), data.state.pushed(session)] {
        let _ = tokio::fs::remove_file(file).await;
    }
    let own = [
        data.state.conversation(session),
        data.state.earlier_conversations(session),
        data.state.caches(session),
    ];
    for folder in own.into_iter().chain(data.config.get().host.upload(session)) {
        let failed = format!("cannot remove {}", folder.display());
        blocking(move || crate::dir_tree::remove(&folder))
            .await
            .map_err(|error| Refusal::storage(format!("{failed}: {error}")))?;
    }
    // Clearing a stage does not look at its workdir.
    data.files.stage(&data.state.stage(session), Path::new("/")).clear().await?;
    Ok(data.files.forget(session).await?)
}
