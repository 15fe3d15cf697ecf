//! Finds sessions by id, gives each at most one actor, and ends them all when the daemon stops.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::SystemTime;

use cavvy_files::Extent;
use cavvy_proto::v1::SessionState;

use super::actor::Actor;
use super::capacity::Capacity;
use super::cleanup;
use super::data::SessionData;
use super::evictions::{self, Cause};
use super::handle::SessionHandle;
use crate::activity::Feed;
use crate::blocking::blocking;
use crate::budget::Ledger;
use crate::config::Loaded;
use crate::enforce::PendingRequests;
use crate::execute::{Executor, Shutdown, recovery};
use crate::journal::{Journal, Record};
use crate::lock::lock;
use crate::plan::Planner;
use crate::request::{Account, Reason, Refusal, SessionId, ambiguous};
use crate::runtime::Launcher;
use crate::state::State;

/// All sessions of this daemon. Clones share them.
#[derive(Clone)]
pub struct Sessions(Arc<Registry>);

struct Registry {
    data: Arc<SessionData>,
    capacity: Arc<Capacity>,
    planner: Arc<Planner>,
    executor: Arc<Executor>,
    actors: Mutex<HashMap<String, Weak<SessionHandle>>>,
    /// Held from reading a record until its actor is registered, so that the record cannot be
    /// stale.
    loading: tokio::sync::Mutex<()>,
    /// The idempotency keys of the requests that are being accepted.
    keys: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

impl Sessions {
    pub(super) fn new(
        data: SessionData,
        capacity: Capacity,
        planner: Planner,
        executor: Executor,
    ) -> Self {
        let (actors, loading, keys) = Default::default();
        let (data, capacity, planner, executor) =
            (data.into(), capacity.into(), planner.into(), executor.into());
        Self(Arc::new(Registry { data, capacity, planner, executor, actors, loading, keys }))
    }

    pub(super) fn data(&self) -> &Arc<SessionData> {
        &self.0.data
    }

    pub(super) fn capacity(&self) -> &Capacity {
        &self.0.capacity
    }

    pub fn config(&self) -> Arc<Loaded> {
        self.0.data.config.get()
    }

    pub fn state(&self) -> &State {
        &self.0.data.state
    }

    pub fn journal(&self) -> &Journal {
        &self.0.data.journal
    }

    pub(super) fn planner(&self) -> &Arc<Planner> {
        &self.0.planner
    }

    pub fn launcher(&self) -> &Arc<Launcher> {
        &self.0.executor.launcher
    }

    pub fn activity(&self) -> &Arc<Feed> {
        &self.0.data.activity
    }

    pub fn ledger(&self) -> &Ledger {
        &self.0.executor.ledger
    }

    pub fn pending(&self) -> &PendingRequests {
        &self.0.executor.pending
    }

    pub fn shutdown(&self) -> &Shutdown {
        &self.0.executor.shutdown
    }

    /// The handle of the session's actor, if it has one.
    pub(super) fn loaded(&self, id: &str) -> Option<Arc<SessionHandle>> {
        lock(&self.0.actors)
            .get(id)?
            .upgrade()
            .filter(|handle| handle.status.borrow().gone.is_none())
    }

    /// Starts an actor for a session that has none.
    pub(super) fn spawn_actor(&self, record: Record) -> Arc<SessionHandle> {
        let Registry { data, capacity, planner, executor, .. } = &*self.0;
        let handle =
            Actor::spawn(data.clone(), capacity.clone(), planner.clone(), executor.clone(), record);
        let mut actors = lock(&self.0.actors);
        // Dead entries are cleared only when the map would grow, which keeps the cost constant.
        if actors.len() == actors.capacity() {
            actors.retain(|_, handle| handle.strong_count() > 0);
        }
        actors.insert(handle.id.to_string(), Arc::downgrade(&handle));
        handle
    }

    /// Whether the session with this whole id has an actor, and the account sees it.
    pub(super) fn is_live_for(&self, account: &Account, id: &str) -> bool {
        self.loaded(id).is_some_and(|handle| account.sees(&handle.creator()))
    }

    /// The stored record of any caller's session.
    pub async fn record(&self, name: &str) -> Result<Record, Refusal> {
        self.record_for(&Account::owner(), name).await
    }

    pub(super) async fn record_for(
        &self,
        account: &Account,
        name: &str,
    ) -> Result<Record, Refusal> {
        crate::request::check_prefix(name)?;
        let mut found = self.journal().sessions_from(account, name.into()).await?;
        if found.len() > 1 {
            return Err(ambiguous(name));
        }
        match found.pop() {
            Some(record) => Ok(record),
            None => Err(evictions::explain(self.data(), account, name).await),
        }
    }

    /// The handle of any caller's session. Its actor is started if it has none.
    pub async fn handle(&self, name: &str) -> Result<Arc<SessionHandle>, Refusal> {
        if let Some(handle) = self.loaded(name) {
            return Ok(handle);
        }
        // A recovery that was abandoned half-way could race with the next one.
        let (sessions, name) = (self.clone(), name.to_owned());
        run_to_completion(async move { sessions.load_session(&name).await }).await
    }

    async fn load_session(&self, name: &str) -> Result<Arc<SessionHandle>, Refusal> {
        let id = self.record(name).await?.id;
        let _loading = self.0.loading.lock().await;
        if let Some(handle) = self.loaded(&id) {
            return Ok(handle);
        }
        let mut record = self.record(&id).await?;
        if record.finished < record.turns {
            recovery::recover(self.journal(), &self.data().files, self.activity(), &record).await?;
            record = self.record(&id).await?;
        }
        Ok(self.spawn_actor(record))
    }

    /// The lock that requests with this idempotency key share.
    pub fn key_lock(&self, key: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut keys = lock(&self.0.keys);
        keys.retain(|_, lock| lock.strong_count() > 0);
        let shared = keys.get(key).and_then(Weak::upgrade).unwrap_or_default();
        keys.insert(key.into(), Arc::downgrade(&shared));
        shared
    }

    /// Whether the session has this turn, and has not ended it.
    pub fn is_unfinished(&self, id: &str, turn: u32) -> bool {
        self.loaded(id).is_some_and(|handle| handle.status.borrow().finished < turn)
    }

    /// Returns the removed session's id. Without `force`, one that has turns or staged changes stays.
    pub async fn remove(&self, name: &str, force: bool) -> Result<String, Refusal> {
        let (sessions, record) = (self.clone(), self.record(name).await?);
        if !force
            && !self.is_clone(&record)
            && self.has_staged_changes(&record, Extent::All).await?
        {
            let message = "the session has staged changes, of which there is no other copy; apply or discard them, or use --force";
            return Err(Refusal::new(Reason::Conflict, message));
        }
        if !force && self.has_unpushed_changes(&record).await? {
            let message = "the session's clone has changes or commits with no other copy; use `cavvy commit` with --push or --bundle, or use --force. A commit leaves out secrets and other branches, and a bundle the files in Git LFS";
            return Err(Refusal::new(Reason::Conflict, message));
        }
        run_to_completion(async move {
            let id = record.id;
            // A session with no actor is not loaded, because that may need room on a full disk.
            while !sessions.mark_removed_if_unused(&id).await? {
                let Some(handle) = sessions.loaded(&id) else { continue };
                if force {
                    handle.cancel(None).await?;
                }
                handle.mark_removed().await?;
                break;
            }
            cleanup::purge(sessions.data(), &id).await?;
            if record.turns > 0 {
                cleanup::collect(sessions.data()).await;
            }
            Ok(id.into())
        })
        .await
    }

    /// Removes a session, unless it is open, is being read, was used after `since` or may have
    /// changes that were never applied.
    pub(super) async fn evict(
        &self,
        id: &SessionId,
        since: SystemTime,
        cause: Cause,
    ) -> Result<(), Refusal> {
        let data = self.data();
        // While this is held, no turn can stage a change between the check and the removal.
        let loading = self.0.loading.lock().await;
        let Some(record) = data.journal.session(id.clone()).await? else {
            return Ok(());
        };
        let has_only_copy = if self.is_clone(&record) {
            self.loaded(id).is_some() || self.has_unpushed_changes(&record).await?
        } else {
            // Only the hub knows whether an upload's changes were applied, so it removes those.
            let upload = data.config.get().host.upload(id);
            blocking(move || upload.is_some_and(|folder| folder.exists())).await
                || self.has_staged_changes(&record, Extent::Ordinary).await?
        };
        if self.loaded(id).is_some()
            || record.updated > since
            || record.finished < record.turns
            || has_only_copy
        {
            return Ok(());
        }
        let eviction = evictions::of_session(data, &record, cause).await;
        cleanup::mark_removed(data, id).await?;
        evictions::record(data, eviction).await;
        crate::audit::removed_by_retention(id, cause.key());
        drop(loading);
        cleanup::purge(data, id).await
    }

    async fn has_staged_changes(&self, record: &Record, extent: Extent) -> Result<bool, Refusal> {
        Ok(record.is_staged() && !self.data().stage(record)?.is_empty(extent).await?)
    }

    async fn mark_removed_if_unused(&self, id: &SessionId) -> Result<bool, Refusal> {
        let _loading = self.0.loading.lock().await;
        if self.loaded(id).is_some() {
            return Ok(false);
        }
        cleanup::mark_removed(self.data(), id).await.map(|()| true)
    }

    /// Interrupts every turn, and returns once every session has closed.
    pub async fn halt(&self) {
        self.shutdown().drain.begin_for_good();
        self.shutdown().stopping.cancel();
        self.shutdown().halting.cancel();
        self.stop().await;
    }

    /// Lets only the running turns finish, and returns once every session has closed.
    pub async fn stop(&self) {
        self.shutdown().drain.begin_for_good();
        self.shutdown().stopping.cancel();
        let handles: Vec<_> = lock(&self.0.actors).values().filter_map(Weak::upgrade).collect();
        for handle in handles {
            // The reply comes after any request that the actor is in the middle of accepting.
            let _ = handle.release().await;
            handle.until(|status| status.state == SessionState::Closed).await;
        }
    }
}

/// Runs work to its end even if the client that asked for it leaves.
pub async fn run_to_completion<T: Send + 'static>(
    work: impl Future<Output = Result<T, Refusal>> + Send + 'static,
) -> Result<T, Refusal> {
    tokio::spawn(work)
        .await
        .map_err(|error| Refusal::storage(format!("the request's task failed: {error}")))?
}
