//! Finds a runner for a turn that is next in its session, or waits for one.

use std::time::Duration;

use cavvy_link::state::{Pending, SessionRecord};
use futures_util::{StreamExt, stream};
use tokio::time::{sleep, timeout};

use super::{Driver, POLL};
use crate::events::notice;
use crate::fleet::hub::Hub;
use crate::fleet::hub::log::{TurnLog, event};
use crate::fleet::hub::placement::more_informative;
use crate::fleet::hub::record::{self, RunnerRef};
use crate::fleet::hub::requirements::Requirements;
use crate::fleet::hub::view::time;
use crate::request::{Reason, Refusal};

/// Changes are collected for this long before the turns that wait look at them.
const DEBOUNCE: Duration = Duration::from_millis(10);
/// How many runners are asked at once whether they would take a turn.
const CHECKS_AT_ONCE: usize = 4;

/// Room for one turn on a runner. It counts as the runner's load until the stored record does.
pub struct Reservation<'a> {
    hub: &'a Hub,
    pub runner: RunnerRef,
}

impl<'a> Reservation<'a> {
    pub fn try_new(hub: &'a Hub, record: &SessionRecord) -> Result<Option<Self>, Refusal> {
        let since = time(record.pending.first().and_then(|next| next.accepted));
        let mut view = hub.view();
        let chosen = Requirements::of(record).choose(&view, since, &record.id)?;
        Ok(chosen.inspect(|runner| view.add_load(&runner.id, 1)).map(|runner| Self { hub, runner }))
    }

    pub fn apply(&self, record: &mut SessionRecord) {
        let earlier = record.binding.clone().filter(|bound| bound.runner_id != self.runner.id);
        record::bind(record, &self.runner);
        if let Some(next) = record.pending.first_mut() {
            (next.sent, next.earlier) = (true, earlier);
        }
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.hub.view().add_load(&self.runner.id, -1);
        self.hub.changed.send_replace(());
    }
}

impl Driver {
    /// Why a runner would refuse the turn, if it says so.
    pub(super) async fn check(&self, pending: &Pending, runner: &RunnerRef) -> Option<Refusal> {
        let mut record = self.session.record.clone();
        record::bind(&mut record, runner);
        let assignment = record::dry_run_assignment(&record, pending, &self.submitter.variables);
        let channel = self.driver_lock.hub.channel(&runner.name, &runner.id).await.ok()?;
        channel
            .call(channel.api().check(assignment))
            .await
            .err()
            .filter(|it| it.reason != Reason::Unreachable)
    }

    pub(super) async fn place(
        &mut self,
        pending: &Pending,
        mut log: TurnLog,
    ) -> Result<(), Refusal> {
        let hub = self.driver_lock.hub.clone();
        let mut changes = hub.changed.subscribe();
        // A turn that no runner would take is refused and not queued. Asking is also cheaper than
        // sending it to one after the other.
        let needs_probe = self.submitter.acceptance.is_some() && !self.has_probed;
        let reservation = match Reservation::try_new(&hub, &self.session.record) {
            Ok(reservation) => reservation,
            Err(refusal) => {
                let refusal = self.refusal.take().unwrap_or(refusal);
                return self.fail(refusal).await;
            }
        };
        if needs_probe && (reservation.is_none() || self.refusal.is_some()) {
            drop(reservation);
            return self.probe_runners(pending).await;
        }
        if let Some(reservation) = reservation {
            let seen = self.session.record.binding.clone();
            return self
                .change(|record, at| {
                    if record.binding == seen && !record.pending[at].cancelled {
                        reservation.apply(record)
                    }
                })
                .await;
        }
        self.answer(Ok(()));
        if log.is_empty() {
            let mut batch = log.next_batch();
            let message = if Requirements::of(&self.session.record).waits_for_a_drain(&hub.view()) {
                "waiting, because the runners that fit are draining or restarting"
            } else {
                "waiting, because no runner that fits is free"
            };
            batch.events.push(event(notice("queued", message)));
            log.append(&hub, batch).await?;
            self.log = Some(log);
        }
        tokio::select! {
            () = self.until_record_changes() => return hub.refresh(&mut self.session).await,
            _ = timeout(POLL, changes.changed()) => sleep(DEBOUNCE).await,
        }
        Ok(())
    }

    /// Asks the runners that might fit until one does, and notes those that do not.
    async fn probe_runners(&mut self, pending: &Pending) -> Result<(), Refusal> {
        let requirements = Requirements::of(&self.session.record);
        let candidates = requirements.candidates(&self.driver_lock.hub.view()).unwrap_or_default();
        let mut refusals = Vec::new();
        {
            let this = &*self;
            let ask =
                |runner: RunnerRef| async move { (this.check(pending, &runner).await, runner) };
            let mut answers = stream::iter(candidates).map(ask).buffered(CHECKS_AT_ONCE);
            while let Some((Some(refusal), runner)) = answers.next().await {
                refusals.push((runner.id, refusal));
            }
        }
        self.has_probed = true;
        if let Some((id, refusal)) = refusals.first()
            && requirements.bound.is_some_and(|bound| bound.runner_id == *id)
        {
            return self.fail(refusal.clone()).await;
        }
        let (refused_by, refusals): (Vec<_>, Vec<_>) = refusals.into_iter().unzip();
        refusals.into_iter().for_each(|refusal| self.note_refusal(refusal));
        self.change(|record, at| record.pending[at].refused_by.extend(refused_by.iter().cloned()))
            .await
    }

    pub(super) fn note_refusal(&mut self, refusal: Refusal) {
        self.refusal = Some(more_informative(self.refusal.take(), refusal));
    }
}
