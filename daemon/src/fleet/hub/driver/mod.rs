//! The task that takes one pending turn to its `done`.
//!
//! All its state can be rebuilt: after any fault it reads the record and the log again, and so can
//! another hub. A turn is marked as sent before its runner hears of it, and goes elsewhere only if
//! that runner has refused it for certain. The runner begins each turn number once.

mod placing;
mod running;

use std::sync::Arc;
use std::time::Duration;

use cavvy_link::state::{Binding, Pending, SessionRecord};
use cavvy_proto::v1::StopReason;
use tokio::sync::oneshot;
use tokio::time::sleep;

pub use self::placing::Reservation;
use super::gossip::Subscription;
use super::log::TurnLog;
use super::record::{self, RunnerRef};
use super::state::StoredSession;
use super::{Hub, lock, relay};
use crate::request::{Reason, Refusal};

/// A runner becomes lost by a timeout, which sends no notification, so a driver also looks this
/// often.
const POLL: Duration = Duration::from_millis(250);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// The client that submitted a turn. Only the hub that took the request has this.
#[derive(Default)]
pub struct Submitter {
    /// The values of the caller's variables.
    pub variables: Vec<(String, String)>,
    pub user_config: Option<std::sync::Arc<cavvy_proto::v1::UserConfig>>,
    /// Present until the caller has been told whether the turn is accepted.
    pub acceptance: Option<oneshot::Sender<Result<(), Refusal>>>,
    pub begun: Option<oneshot::Sender<Binding>>,
}

/// Keeps a second task from being started for the turn on this hub.
pub struct DriverLock {
    hub: Arc<Hub>,
    pub ticket: u64,
}

impl DriverLock {
    pub fn acquire(hub: &Arc<Hub>, ticket: u64) -> Option<Self> {
        let is_new = lock(&hub.driving).insert(ticket);
        is_new.then(|| Self { hub: hub.clone(), ticket })
    }
}

impl Drop for DriverLock {
    fn drop(&mut self) {
        lock(&self.hub.driving).remove(&self.ticket);
    }
}

/// Places one pending turn, has it begun, and relays its events until it has ended.
pub struct Driver {
    driver_lock: DriverLock,
    session: StoredSession,
    submitter: Submitter,
    subscription: Subscription,
    /// Absent until it has been read.
    log: Option<TurnLog>,
    start: Start,
    failed_saves: u32,
    /// Whether the runners were probed since the last one refused the turn.
    has_probed: bool,
    /// The most informative of the refusals so far.
    refusal: Option<Refusal>,
}

/// What a driver knows of its own attempts to have a runner begin the turn.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Start {
    NotBegun,
    /// A Begin was not answered, and may have arrived.
    InDoubt,
    Begun,
}

impl Driver {
    pub fn new(
        driver_lock: DriverLock,
        session: StoredSession,
        submitter: Submitter,
        log: Option<TurnLog>,
    ) -> Self {
        let subscription = driver_lock.hub.notifiers.subscribe(&session.record.id);
        Self {
            driver_lock,
            session,
            submitter,
            subscription,
            log,
            start: Start::NotBegun,
            failed_saves: 0,
            has_probed: false,
            refusal: None,
        }
    }

    pub async fn run(mut self) {
        while let Some(pending) = self.own().cloned() {
            let Err(fault) = self.step(&pending).await else { continue };
            tracing::debug!(session = self.session.record.id, turn = pending.turn, "{fault}");
            // The turn is stored and will be tried again, so it counts as accepted.
            self.answer(Ok(()));
            self.log = None;
            loop {
                sleep(RETRY_PAUSE).await;
                if self.driver_lock.hub.refresh(&mut self.session).await.is_ok() {
                    break;
                }
            }
        }
        self.answer(Ok(()));
    }

    fn own(&self) -> Option<&Pending> {
        let is_own = |turn: &&Pending| {
            turn.ticket == self.driver_lock.ticket && turn.driver == self.driver_lock.hub.id
        };
        self.session.record.pending.iter().find(is_own)
    }

    /// Changes the record while the turn is still this task's.
    async fn change(&mut self, change: impl Fn(&mut SessionRecord, usize)) -> Result<(), Refusal> {
        let (hub, ticket) = (&self.driver_lock.hub, self.driver_lock.ticket);
        let guarded = |record: &mut SessionRecord| {
            let own = record
                .pending
                .iter()
                .position(|turn| turn.ticket == ticket && turn.driver == hub.id);
            own.into_iter().for_each(|at| change(record, at));
        };
        hub.edit(&mut self.session, guarded).await
    }

    fn answer(&mut self, acceptance: Result<(), Refusal>) {
        // The caller may have left.
        let _ = self.submitter.acceptance.take().map(|caller| caller.send(acceptance));
    }

    async fn step(&mut self, pending: &Pending) -> Result<(), Refusal> {
        let record = &self.session.record;
        if record.finished + 1 < pending.turn {
            return self.wait_for_earlier_turns(pending).await;
        }
        let log = match self.log.take() {
            Some(log) => log,
            None => {
                let hub = &self.driver_lock.hub;
                let log = TurnLog::read(hub, &record.id, pending.turn, record.last_seq).await?;
                hub.announce_if_unheard(&record.id, &log.last.batch);
                log
            }
        };
        let log = self.log.insert(log).clone();
        if log.is_done() {
            self.change(|record, _| record::finish(record, log.turn, &log.last.batch)).await?;
            self.driver_lock.hub.counters.end(&self.session.record.id, &log);
            return Ok(());
        }
        match (&record.binding, pending.sent) {
            (Some(binding), true) => self.run_on_runner(pending, binding.clone(), log).await,
            _ if pending.cancelled => {
                self.end(StopReason::Cancelled, "the turn was cancelled".into()).await
            }
            _ if !pending.failure.is_empty() => {
                self.end(StopReason::RuntimeError, pending.failure.clone()).await
            }
            _ => self.place(pending, log).await,
        }
    }

    async fn wait_for_earlier_turns(&mut self, pending: &Pending) -> Result<(), Refusal> {
        let record = &self.session.record;
        let is_work = !record::is_on_files(pending);
        if let Some(binding) = record
            .binding
            .as_ref()
            .filter(|it| it.established && is_work && self.submitter.acceptance.is_some())
            && let Some(refusal) = self.check(pending, &RunnerRef::of(binding)).await
        {
            return self.fail(refusal).await;
        }
        self.answer(Ok(()));
        self.until_record_changes().await;
        self.driver_lock.hub.refresh(&mut self.session).await
    }

    /// Returns once the view has a newer record.
    async fn until_record_changes(&mut self) {
        loop {
            {
                let view = self.driver_lock.hub.view();
                let known = view.sessions.get(&self.session.record.id);
                if known.is_none_or(|known| known.revision > self.session.revision) {
                    return;
                }
            }
            self.subscription.wait(POLL).await;
        }
    }

    /// Takes back a turn that no runner has begun, or if that is too late, has it end with the cause.
    async fn fail(&mut self, refusal: Refusal) -> Result<(), Refusal> {
        let can_refuse = self.submitter.acceptance.is_some();
        self.change(|record, at| match record.pending.len() - at {
            1 if can_refuse && record.pending[at].is_first => *record = SessionRecord::default(),
            1 if can_refuse => {
                record.turns -= 1;
                record.pending.pop();
                if record.binding.as_ref().is_some_and(|binding| binding.established) {
                    record.wanted_runner.clear();
                }
                record.receipts.retain(|receipt| receipt.turn <= record.turns);
            }
            _ => {
                let turn = &mut record.pending[at];
                (turn.sent, turn.failure) = (false, refusal.message.clone());
                turn.was_lost = refusal.reason == Reason::NoRunner;
            }
        })
        .await?;
        let is_gone =
            self.session.record.pending.iter().all(|turn| turn.ticket != self.driver_lock.ticket);
        self.answer(if is_gone { Err(refusal) } else { Ok(()) });
        Ok(())
    }

    async fn end(&mut self, reason: StopReason, text: String) -> Result<(), Refusal> {
        self.answer(Ok(()));
        let Some((pending, mut log)) = self.own().cloned().zip(self.log.take()) else {
            return Ok(());
        };
        let reason = if pending.was_lost { StopReason::Interrupted } else { reason };
        log.append(
            &self.driver_lock.hub,
            relay::final_batch(&self.session.record, &pending, &log, reason, text),
        )
        .await?;
        self.log = Some(log);
        Ok(())
    }
}
