//! Places a session on a runner without a turn, for `CreateSession` and `ImportSession`.
//!
//! Nothing runs, so nothing can run twice, and the record is written after the runner has agreed.

use std::sync::Arc;
use std::time::Duration;

use cavvy_link::state::{Pending, SessionRecord};
use cavvy_link::{ImportPiece, Order, Origin};
use cavvy_proto::v1::{self, ImportStart};
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use super::channel::Channel;
use super::log::TurnLog;
use super::record::{self, RunnerRef};
use super::requirements::Requirements;
use super::state::StoredSession;
use super::{Hub, relay};
use crate::request::backend::Input;
use crate::request::submission::Submission;
use crate::request::{CallerId, Reason, Refusal, busy};
use crate::session::request::MAX_TITLE;

const DRAIN_POLL: Duration = Duration::from_millis(100);

impl Hub {
    pub async fn open_session(
        self: &Arc<Self>,
        submission: Submission,
    ) -> Result<v1::Session, Refusal> {
        let mut request = self.prepare(submission).await?;
        let mut session = std::mem::take(&mut request.session);
        if request.earlier_turn(&session.record)?.is_some() {
            return self.describe(&session.record).await;
        }
        let mut draft = session.record.clone();
        let is_first = request.apply(self, &mut draft)?;
        let is_fixed = Requirements::of(&draft)
            .fixed_binding(&self.view())
            .is_some_and(|bound| bound.established);
        if !is_fixed && !draft.pending.is_empty() {
            return Err(busy());
        }
        let pending =
            Pending { order: Some(request.order.clone()), is_first, ..Pending::default() };
        let open = async |channel: Channel, runner: RunnerRef| {
            let mut placed = draft.clone();
            record::bind(&mut placed, &runner);
            let theirs = self
                .assign(
                    &channel,
                    record::assignment(
                        &placed,
                        &pending,
                        &request.variables,
                        request.user_config.as_deref(),
                    ),
                )
                .await?;
            Ok((placed, theirs))
        };
        let candidates = self.wait_for_candidates(&Requirements::of(&draft)).await?;
        let (placed, theirs) = self.try_each(candidates, open).await?;
        let (before, was_idle) =
            (session.record.binding.clone(), session.record.pending.is_empty());
        let store = |record: &mut SessionRecord| {
            if request.earlier_turn(record)?.is_some()
                || (is_first && record.binding == placed.binding)
            {
                return Ok(());
            }
            request.apply(self, record)?;
            if !is_fixed
                && !is_first
                && (record.binding != before || record.pending.is_empty() != was_idle)
            {
                return Err(busy());
            }
            if !is_fixed {
                (record.binding, record.placements) = (placed.binding.clone(), placed.placements);
            }
            record::confirm(record, &request.order, Some(theirs.clone()));
            request.add_receipt(record, 0);
            Ok(())
        };
        self.change(&mut session, store).await?;
        Ok(record::describe(&session.record, Some(theirs)))
    }

    /// Tries the runners that fit, the least loaded first, until one does not refuse.
    pub async fn try_runners<T, F: Future<Output = Result<T, Refusal>>>(
        self: &Arc<Self>,
        requirements: &Requirements,
        attempt: impl Fn(Channel, RunnerRef) -> F,
    ) -> Result<T, Refusal> {
        let candidates = requirements.candidates(&self.view())?;
        self.try_each(candidates, attempt).await
    }

    /// The runners that may get a session. With no turn there is nothing to queue, so while all
    /// that fit are draining the call itself waits, for up to `lost_after`.
    async fn wait_for_candidates(
        &self,
        requirements: &Requirements,
    ) -> Result<Vec<RunnerRef>, Refusal> {
        let deadline = Instant::now() + self.config.hub.lost_after.0;
        loop {
            let candidates = requirements.undrained_candidates(&self.view())?;
            if !candidates.is_empty() {
                return Ok(candidates);
            } else if Instant::now() > deadline {
                let message = "the runners that fit are draining; try again once `cavvy runners` \
                               lists one as online";
                return Err(Refusal::new(Reason::Draining, message));
            }
            sleep(DRAIN_POLL).await;
        }
    }

    async fn try_each<T, F: Future<Output = Result<T, Refusal>>>(
        self: &Arc<Self>,
        candidates: Vec<RunnerRef>,
        attempt: impl Fn(Channel, RunnerRef) -> F,
    ) -> Result<T, Refusal> {
        let (is_only, mut refusal) = (candidates.len() == 1, None);
        for runner in candidates {
            let channel = if is_only {
                self.wait_for_channel(&runner).await
            } else {
                self.channel(&runner.name, &runner.id).await
            };
            match async { attempt(channel?, runner).await }.await {
                Ok(done) => return Ok(done),
                Err(next) => refusal = Some(super::placement::more_informative(refusal, next)),
            }
        }
        Err(refusal.expect("there is at least one candidate"))
    }

    pub async fn import(
        self: &Arc<Self>,
        creator: CallerId,
        ImportStart { workdir, runner }: ImportStart,
        file: Input,
    ) -> Result<v1::Session, Refusal> {
        let path = cavvy_link::Path { path: workdir.clone() };
        let find = async |channel: Channel, runner| {
            channel
                .call(channel.api().resolve(path.clone()))
                .await
                .map(|_| (channel.clone(), runner))
        };
        let requirements = Requirements { runner, ..Requirements::default() };
        let candidates = self.wait_for_candidates(&requirements).await?;
        let (channel, runner) = self.try_each(candidates, find).await?;
        let origin =
            Some(Origin { workdir, creator: creator.as_str().into(), ..Origin::default() });
        let mut new = SessionRecord { id: crate::random::id(), origin, ..Default::default() };
        record::bind(&mut new, &runner);
        let assignment = Some(record::assignment(&new, &Pending::default(), &[], None));
        // A file that is cut short fails on the runner.
        let data = file.scan((), |(), next| {
            std::future::ready(next.ok().map(|data| ImportPiece { assignment: None, data }))
        });
        let pieces =
            stream::iter([ImportPiece { assignment, data: Vec::new() }]).chain(data).boxed();
        let theirs = channel.clone().import(pieces).await?;

        let title = crate::text::head(&theirs.title, MAX_TITLE).into();
        new.description = Some(v1::Session {
            title,
            created: record::now(),
            updated: record::now(),
            ..Default::default()
        });
        record::confirm(&mut new, &Order::default(), Some(theirs.clone()));
        let mut session = StoredSession::blank(&new.id);
        let copy = async {
            for turn in 1..=theirs.turns {
                let mut log = TurnLog::empty(&new.id, turn, new.last_seq);
                relay::relay(self, &channel, &new, &mut log, &mut 0).await?;
                record::finish(&mut new, turn, &log.last.batch);
            }
            new.turns = new.finished;
            self.edit(&mut session, |record| record.clone_from(&new)).await
        };
        if let Err(refusal) = copy.await {
            if refusal.reason != Reason::Unreachable {
                self.purge_events(&new.id).await?;
            }
            return Err(refusal);
        }
        Ok(record::describe(&new, Some(theirs)))
    }
}
