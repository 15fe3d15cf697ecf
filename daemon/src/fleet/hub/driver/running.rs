//! Begins a turn on the runner that it was sent to, and follows it to its end.

use std::time::Duration;

use cavvy_link::state::{Binding, Pending, SessionRecord};
use cavvy_proto::v1::{self, CancelRequest, StopReason};
use tokio::time::{sleep, timeout};

use super::{Driver, POLL, RETRY_PAUSE, Start};
use crate::fleet::hub::channel::Channel;
use crate::fleet::hub::log::TurnLog;
use crate::fleet::hub::requirements::Requirements;
use crate::fleet::hub::{Hub, bundles, record, relay};
use crate::request::{Reason, Refusal};

/// How long a runner may take to end a turn that was cancelled.
const ENDING_LIMIT: Duration = Duration::from_secs(300);

impl Driver {
    pub(super) async fn run_on_runner(
        &mut self,
        pending: &Pending,
        binding: Binding,
        mut log: TurnLog,
    ) -> Result<(), Refusal> {
        let hub = self.driver_lock.hub.clone();
        if hub.view().is_lost(&binding.runner, &binding.runner_id) {
            let text = format!(
                "the runner {} was lost or revoked during the turn, so its changes to files are not listed",
                binding.runner
            );
            return self.end(StopReason::Interrupted, text).await;
        }
        let has_left =
            hub.view().member(&binding.runner, &binding.runner_id).is_some_and(|it| it.has_left);
        // It was sent by a hub that had not yet heard of the drain.
        if has_left && self.start == Start::NotBegun && !pending.pinned {
            return self.requeue().await;
        }
        let channel = hub.channel(&binding.runner, &binding.runner_id).await?;
        let (session, ticket) = (self.session.record.id.clone(), self.driver_lock.ticket);
        let mut described = None;
        if !(self.start == Start::Begun || pending.cancelled || log.last.batch.runner_seq > 0) {
            let assignment = record::assignment(
                &self.session.record,
                pending,
                &self.submitter.variables,
                self.submitter.user_config.as_deref(),
            );
            let begun = tokio::select! {
                begun = hub.assign(&channel, assignment) => begun,
                fault = hub.until_reassigned(&session, ticket, &binding) => Err(fault),
            };
            match begun {
                Ok(description) => described = Some(description),
                Err(refusal) if refusal.reason == Reason::Unreachable => {
                    self.start = Start::InDoubt;
                    return Err(refusal);
                }
                Err(refusal) if refusal.reason == Reason::Draining => return self.requeue().await,
                Err(refusal) => return self.refused(pending, refusal).await,
            }
            self.start = Start::Begun;
            let _ = self.submitter.begun.take().map(|caller| caller.send(binding.clone()));
        }
        self.answer(Ok(()));
        let (record, mut failed_saves) = (self.session.record.clone(), self.failed_saves);
        let relayed = async {
            // The relay need not wait for the confirmation, since the turn's end confirms the order
            // too.
            let confirm = self.confirm(described);
            tokio::join!(
                relay::relay(&hub, &channel, &record, &mut log, &mut failed_saves),
                confirm
            )
            .0
        };
        let relayed = tokio::select! {
            relayed = relayed => relayed,
            fault = hub.until_reassigned(&session, ticket, &binding) => Err(fault),
            fault = hub.forward_cancel(&session, ticket, &channel, &binding, pending.turn) => Err(fault),
        };
        (self.log, self.failed_saves) = (Some(log), failed_saves);
        match relayed {
            Err(refusal) if refusal.reason == Reason::Unreachable => Err(refusal),
            Err(_) if pending.cancelled => {
                self.end(StopReason::Cancelled, "the turn was cancelled".into()).await
            }
            Err(refusal) => self.end(StopReason::Interrupted, refusal.message).await,
            Ok(()) => Ok(()),
        }
    }

    async fn confirm(&mut self, described: Option<v1::Session>) {
        if described.is_some() {
            let confirm = |record: &mut SessionRecord, at: usize| {
                let order = record.pending[at].order.clone().unwrap_or_default();
                record::confirm(record, &order, described.clone());
            };
            let _ = self.change(confirm).await;
        }
    }

    /// Puts a turn that a draining runner has not begun back into the queue.
    async fn requeue(&mut self) -> Result<(), Refusal> {
        let is_in_doubt = self.start == Start::InDoubt;
        self.change(|record, at| {
            let is_fork = record.origin.as_ref().is_some_and(|origin| !origin.fork_of.is_empty());
            let is_established = record.binding.as_ref().is_some_and(|it| it.established);
            let turn = &mut record.pending[at];
            let was_sent = std::mem::take(&mut turn.sent);
            turn.pinned |= is_in_doubt;
            if was_sent && !(turn.pinned || is_fork || is_established) {
                record.binding = turn.earlier.take();
                record.placements -= 1;
            }
        })
        .await?;
        // The view may not have the drain yet.
        sleep(RETRY_PAUSE).await;
        Ok(())
    }

    async fn refused(&mut self, pending: &Pending, refusal: Refusal) -> Result<(), Refusal> {
        let record = &self.session.record;
        let is_fork = record.origin.as_ref().is_some_and(|origin| !origin.fork_of.is_empty());
        let is_established = record.binding.as_ref().is_some_and(|binding| binding.established);
        // A runner's retention may have removed a session that the hub still has whole.
        let is_forgotten =
            refusal.reason == Reason::SessionNotFound && Requirements::of(record).can_move;
        if self.start == Start::InDoubt
            || pending.pinned
            || is_fork
            || (is_established && !is_forgotten)
        {
            return self.fail(refusal).await;
        }
        self.has_probed = false;
        if !is_established {
            self.note_refusal(refusal);
        }
        self.change(|record, at| {
            if let Some(binding) = record.binding.take() {
                let turn = &mut record.pending[at];
                (turn.sent, record.binding) = (false, turn.earlier.take());
                if !is_established {
                    turn.refused_by.push(binding.runner_id);
                    record.placements -= 1;
                }
            }
        })
        .await
    }
}

impl Hub {
    /// Has a runner take an assignment, with the files that it needs for that.
    pub async fn assign(
        &self,
        channel: &Channel,
        assignment: cavvy_link::Assignment,
    ) -> Result<v1::Session, Refusal> {
        self.check_keeps_budgets(channel, &assignment)?;
        if let Some(origin) = &assignment.origin
            && let Some(bundle) = &origin.bundle
        {
            let chunks = self.chunks.in_namespace(&origin.chunk_namespace);
            bundles::copy(channel, bundle, &chunks, &channel.chunks()).await?;
        }
        channel.call(channel.api().begin(assignment)).await
    }

    /// Resolves when the runner is lost, or the turn is another hub's.
    async fn until_reassigned(&self, session: &str, ticket: u64, binding: &Binding) -> Refusal {
        loop {
            sleep(POLL).await;
            let view = self.view();
            let next = view.sessions.get(session).and_then(|session| session.pending.first());
            let is_own = next.is_some_and(|next| next.ticket == ticket && next.driver == self.id);
            if !is_own || view.is_lost(&binding.runner, &binding.runner_id) {
                return Refusal::new(
                    Reason::Unreachable,
                    "the turn's runner or its hub has changed",
                );
            }
        }
    }

    /// A cancel is kept in the record, so that it also reaches a runner that is away just then.
    /// This resolves only if that fails.
    async fn forward_cancel(
        &self,
        session: &str,
        ticket: u64,
        channel: &Channel,
        binding: &Binding,
        turn: u32,
    ) -> Refusal {
        let mut subscription = self.notifiers.subscribe(session);
        let is_cancelled = || {
            let view = self.view();
            let mut turns =
                view.sessions.get(session).into_iter().flat_map(|session| &session.pending);
            turns.any(|turn| turn.ticket == ticket && turn.cancelled)
        };
        while !is_cancelled() {
            subscription.wait(Duration::MAX).await;
        }
        let request = CancelRequest { session: binding.local.clone(), turn };
        let cancel = async {
            match channel.call(channel.api().cancel(request)).await {
                Err(refusal) if refusal.reason == Reason::Unreachable => refusal,
                _ => std::future::pending().await,
            }
        };
        let message =
            format!("the runner {} did not end the turn when it was cancelled", channel.name);
        timeout(ENDING_LIMIT, cancel).await.unwrap_or_else(|_| Refusal::storage(message))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;
    use crate::fleet::hub::fixture::{TestHub, silent};
    use crate::fleet::hub::view::SessionDigest;

    #[tokio::test]
    async fn a_runner_has_5_minutes_from_a_cancel_to_end_the_turn() {
        let hub = TestHub::start("").await.cut_off().await;
        let (channel, binding) = (silent(), Binding::default());
        let mut forwarding = std::pin::pin!(hub.forward_cancel("s", 7, &channel, &binding, 1));
        assert!(timeout(Duration::from_secs(301), &mut forwarding).await.is_err());

        let pending = vec![Pending { ticket: 7, cancelled: true, ..Pending::default() }];
        let record = SessionRecord { pending, ..SessionRecord::default() };
        hub.view().set_session("s", 1, Some(SessionDigest::of(&record, 1)));
        hub.notifiers.notify("s", None);
        let began = Instant::now();
        // Unlike UNREACHABLE, this ends the turn.
        assert_eq!(forwarding.await.reason, Reason::StorageFailed);
        assert_eq!(began.elapsed().as_secs(), 300);
    }
}
