//! A hub's background work: it takes over the turns of hubs that are gone, and removes what is old.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cavvy_link::state::{JoinRecord, SessionRecord};
use tokio::time::{Instant, sleep};

use super::driver::{Driver, DriverLock, Submitter};
use super::store::decode;
use super::view::time;
use super::{Hub, lock};
use crate::audit;
use crate::request::{Reason, Refusal};

const TAKE_OVER_PAUSE: Duration = Duration::from_millis(500);
const SWEEP_PAUSE: Duration = Duration::from_secs(3600);
/// How long chunks that nothing needs, spent join tokens and the marks of removed sessions stay.
const GRACE: Duration = Duration::from_secs(24 * 3600);

impl Hub {
    pub async fn take_over(self: Arc<Self>, on_tick: fn()) {
        loop {
            sleep(TAKE_OVER_PAUSE.mul_f64(0.5 + fastrand::f64())).await;
            on_tick();
            for (session, ticket) in self.orphans() {
                if let Some(driver_lock) = DriverLock::acquire(&self, ticket) {
                    tokio::spawn(self.clone().adopt(session, driver_lock));
                }
            }
        }
    }

    /// The turns that are next in their session, and that have no driver.
    fn orphans(&self) -> Vec<(String, u64)> {
        let (view, driving) = (self.view(), lock(&self.driving));
        let orphan = |id: &String| {
            let next = view.sessions.get(id)?.pending.first()?;
            let is_left = next.driver == self.id || view.is_hub_gone(&next.driver);
            (is_left && !driving.contains(&next.ticket)).then(|| (id.clone(), next.ticket))
        };
        view.active.iter().filter_map(orphan).collect()
    }

    async fn adopt(self: Arc<Self>, id: String, driver_lock: DriverLock) -> Result<(), Refusal> {
        let mut session = self.session(&id).await?;
        let take = |record: &mut SessionRecord| {
            let is_left = |driver: &str| driver == self.id || self.view().is_hub_gone(driver);
            let next = record.pending.first_mut().filter(|next| next.ticket == driver_lock.ticket);
            if let Some(next) = next.filter(|next| is_left(&next.driver)) {
                (next.driver, next.pinned) = (self.id.clone(), next.pinned || next.sent);
            }
        };
        self.edit(&mut session, take).await?;
        if session
            .record
            .pending
            .first()
            .is_some_and(|next| next.ticket == driver_lock.ticket && next.driver == self.id)
        {
            tracing::info!(session = id, "taking over a turn");
        }
        Driver::new(driver_lock, session, Submitter::default(), None).run().await;
        Ok(())
    }

    pub async fn sweep(self: Arc<Self>) {
        loop {
            sleep(
                SWEEP_PAUSE
                    .min(self.config.retention.max_age.0)
                    .mul_f64(0.5 + fastrand::f64())
                    .max(TAKE_OVER_PAUSE),
            )
            .await;
            if let Err(refusal) = self.sweep_once().await {
                tracing::warn!("cannot remove what is old: {refusal}");
            }
        }
    }

    async fn sweep_once(self: &Arc<Self>) -> Result<(), Refusal> {
        let cutoff = SystemTime::now()
            .checked_sub(self.config.retention.max_age.0)
            .unwrap_or(SystemTime::UNIX_EPOCH);
        let old: Vec<_> =
            self.view().by_use.range(..(cutoff, String::new())).map(|(_, id)| id.clone()).collect();
        for id in old {
            // Each removal may take a while, in which another session may have been used.
            if self.view().sessions.get(&id).is_none_or(|session| session.updated >= cutoff) {
                continue;
            }
            match async { self.remove(self.session(&id).await?, false).await }.await {
                Ok(_) => {
                    tracing::info!(session = id, "removed by the retention limits");
                    audit::removed_by_retention(&id, "max_age");
                }
                Err(refusal)
                    if refusal.reason == Reason::Unreachable && !self.view().is_healthy() =>
                {
                    return Err(refusal);
                }
                Err(_) => {}
            }
        }
        let is_old = |(_, (_, seen)): &(&String, &(u64, Instant))| seen.elapsed() > GRACE;
        let removed: Vec<_> = self
            .view()
            .removed
            .iter()
            .filter(is_old)
            .map(|(id, mark)| (id.clone(), mark.0))
            .collect();
        for (id, revision) in removed {
            self.state.purge(&format!("session.{id}"), revision).await?;
            self.view().removed.remove(&id);
        }
        let mut at = 0;
        while let Some(stored) = self.state.next("join.*", at).await? {
            at = stored.revision;
            if time(decode::<JoinRecord>(&stored)?.expires) + GRACE < SystemTime::now() {
                self.state.purge(&stored.subject, at).await?;
            }
        }
        self.sweep_chunks().await
    }

    pub async fn sweep_chunks(&self) -> Result<(), Refusal> {
        let live = {
            let view = self.view();
            // A view that lags lacks only sessions whose chunks are young.
            let roots = view.sessions.values().flat_map(|session| {
                session.roots.iter().map(|root| (session.chunk_namespace.clone(), *root))
            });
            view.is_healthy().then(|| roots.collect())
        };
        match live {
            Some(live) => self.chunks.sweep(live, GRACE).await.map(drop).map_err(Refusal::storage),
            None => Ok(()),
        }
    }
}
