//! Finds a runner for a turn that is next in its session, or waits for one.

use std::time::Duration;

use cavvy_link::state::{Pending, SessionRecord};
use futures_util::{StreamExt, stream};
use tokio::time::{sleep, timeout};

use super::{Driver, POLL};
use crate::events::notice;
use crate::fleet::hub::log::{Log, event};
use crate::fleet::hub::placement::more_telling;
use crate::fleet::hub::record::Candidate;
use crate::fleet::hub::requirements::Wish;
use crate::fleet::hub::view::time;
use crate::fleet::hub::{Hub, record};
use crate::request::refusal::{Reason, Refusal};

/// Changes are gathered for this long before the turns that wait look at them.
const GATHER: Duration = Duration::from_millis(10);
/// How many runners are asked at once whether they would take a turn.
const CHECKS_AT_ONCE: usize = 4;

/// A place on a runner, which counts as load until the record says so.
pub struct Seat<'a> {
    hub: &'a Hub,
    pub runner: Candidate,
}

impl<'a> Seat<'a> {
    pub fn find(hub: &'a Hub, record: &SessionRecord) -> Result<Option<Self>, Refusal> {
        let since = time(record.pending.first().and_then(|next| next.accepted));
        let mut view = hub.view();
        let chosen = Wish::of(record).choose(&view, since, &record.id)?;
        Ok(chosen.inspect(|runner| view.add_load(&runner.id, 1)).map(|runner| Self { hub, runner }))
    }

    pub fn take(&self, record: &mut SessionRecord) {
        let earlier = record.binding.clone().filter(|bound| bound.runner_id != self.runner.id);
        record::bind(record, &self.runner);
        if let Some(next) = record.pending.first_mut() {
            (next.sent, next.earlier) = (true, earlier);
        }
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.hub.view().add_load(&self.runner.id, -1);
        self.hub.changed.send_replace(());
    }
}

impl Driver {
    /// Why a runner would refuse the turn, if it says so.
    pub(super) async fn check(&self, pending: &Pending, runner: &Candidate) -> Option<Refusal> {
        let mut record = self.session.record.clone();
        record::bind(&mut record, runner);
        let assignment = record::enquiry(&record, pending, &self.client.variables);
        let line = self.claim.hub.line(&runner.name, &runner.id).await.ok()?;
        line.ask(line.api().check(assignment))
            .await
            .err()
            .filter(|it| it.reason != Reason::Unreachable)
    }

    pub(super) async fn place(&mut self, pending: &Pending, mut log: Log) -> Result<(), Refusal> {
        let hub = self.claim.hub.clone();
        let mut changes = hub.changed.subscribe();
        // A turn that no runner would take is refused and not queued. Asking is also cheaper than
        // sending it to one after the other.
        let is_unsure = self.client.verdict.is_some() && !self.is_vetted;
        let seat = match Seat::find(&hub, &self.session.record) {
            Ok(seat) => seat,
            Err(refusal) => {
                let refusal = self.refusal.take().unwrap_or(refusal);
                return self.fail(refusal).await;
            }
        };
        if is_unsure && (seat.is_none() || self.refusal.is_some()) {
            drop(seat);
            return self.survey(pending).await;
        }
        if let Some(seat) = seat {
            let seen = self.session.record.binding.clone();
            return self
                .change(|record, at| {
                    if record.binding == seen && !record.pending[at].cancelled {
                        seat.take(record)
                    }
                })
                .await;
        }
        self.answer(Ok(()));
        if log.is_empty() {
            let mut batch = log.next_batch();
            batch
                .events
                .push(event(notice("queued", "waiting, because no runner that fits is free")));
            log.append(&hub, batch).await?;
            self.log = Some(log);
        }
        tokio::select! {
            () = self.record_changes() => return hub.refresh(&mut self.session).await,
            _ = timeout(POLL, changes.changed()) => sleep(GATHER).await,
        }
        Ok(())
    }

    /// Asks the runners that might fit until one does, and notes those that do not.
    async fn survey(&mut self, pending: &Pending) -> Result<(), Refusal> {
        let wish = Wish::of(&self.session.record);
        let candidates = wish.candidates(&self.claim.hub.view()).unwrap_or_default();
        let mut refusals = Vec::new();
        {
            let this = &*self;
            let ask =
                |runner: Candidate| async move { (this.check(pending, &runner).await, runner) };
            let mut answers = stream::iter(candidates).map(ask).buffered(CHECKS_AT_ONCE);
            while let Some((Some(refusal), runner)) = answers.next().await {
                refusals.push((runner.id, refusal));
            }
        }
        self.is_vetted = true;
        if let Some((id, refusal)) = refusals.first()
            && wish.bound.is_some_and(|bound| bound.runner_id == *id)
        {
            return self.fail(refusal.clone()).await;
        }
        let (unfit, refusals): (Vec<_>, Vec<_>) = refusals.into_iter().unzip();
        refusals.into_iter().for_each(|refusal| self.note(refusal));
        self.change(|record, at| record.pending[at].unfit.extend(unfit.iter().cloned())).await
    }

    pub(super) fn note(&mut self, refusal: Refusal) {
        self.refusal = Some(more_telling(self.refusal.take(), refusal));
    }
}
