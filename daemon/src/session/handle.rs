//! How the rest of the daemon reaches a session's task.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use cavvy_proto::v1::SessionState;
use tokio::sync::{mpsc, oneshot, watch};

use super::Caller;
use super::actor::{Actor, Command, Submission, busy};
use super::checkpoint::Checkpoint;
use super::plan::Plan;
use super::restore::Preview;
use super::restrictions::Agent;
use super::{
    Accepted, Cancelled, Errand, Operation, Request, Services, Source, Status, Task, Wish, Work,
};
use crate::journal::Record;
use crate::lock::lock;
use crate::request::account::CallerId;
use crate::request::refusal::Refusal;

/// Commands that wait for the task. None of them takes long, and turns run beside them.
const INBOX: usize = 16;

pub struct Handle {
    pub id: String,
    pub status: watch::Receiver<Status>,
    inbox: mpsc::Sender<Command>,
    /// The record after the last accepted request, and what each caller last brought. An admin can
    /// add a turn too, and must not get the creator's key, nor leave its own to the creator.
    latest: Mutex<(Record, HashMap<CallerId, Caller>)>,
    /// Requests are planned one at a time, since each builds on the options of the one before.
    /// Planning can be slow, so it happens here and not in the task, where it would delay a cancel.
    intake: tokio::sync::Mutex<()>,
}

impl Handle {
    pub fn spawn(services: Arc<Services>, record: Record) -> Arc<Self> {
        let (inbox, commands) = mpsc::channel(INBOX);
        let (publisher, status) = watch::channel(Status {
            running_cost: Default::default(),
            state: SessionState::Closed,
            turns: record.turns,
            finished: record.finished,
            last_seq: record.last_seq,
            recent: Arc::default(),
            gone: None,
        });
        let latest = Mutex::new((record.clone(), HashMap::new()));
        let handle = Arc::new(Self {
            id: record.id.clone(),
            status,
            inbox,
            latest,
            intake: tokio::sync::Mutex::new(()),
        });
        tokio::spawn(
            Actor::new(services, record, publisher, Arc::downgrade(&handle)).run(commands),
        );
        handle
    }

    fn latest(&self) -> MutexGuard<'_, (Record, HashMap<CallerId, Caller>)> {
        lock(&self.latest)
    }

    /// The session's settings. What turns change is in the journal, and not current here.
    pub fn settings(&self) -> Record {
        self.latest().0.clone()
    }

    pub fn creator(&self) -> CallerId {
        self.latest().0.creator.clone()
    }

    pub(super) fn accepted(&self, record: Record, caller: Caller) {
        let mut latest = self.latest();
        latest.0 = record;
        latest.1.insert(caller.account.id.clone(), caller);
    }

    /// Forgets the keys.
    pub(super) fn closed(&self) {
        self.latest().1.clear();
    }

    pub async fn submit(
        &self,
        services: &Arc<Services>,
        request: Request,
    ) -> Result<Accepted, Refusal> {
        let Request { source, changes, caller, errand, keep, receipt, abandoned, is_trial, .. } =
            request;
        let _one_at_a_time = self.intake.lock().await;
        let record = self.settings();
        // Another caller may have taken an inherited session since this one found it.
        if !caller.account.sees(&record.creator) {
            return Err(super::not_found(&self.id));
        }
        let earlier = self.latest().1.get(&caller.account.id).cloned();
        let caller = caller.or(earlier.unwrap_or_default());
        let runs_commands = record.options.harness.as_deref() == Some(crate::harness::COMMAND);
        let task = match (errand, runs_commands) {
            (Errand::Work(Work::Prompt(_)), true) => {
                return Err(Refusal::invalid(
                    "the harness `command` takes no prompt; use `cavvy exec`",
                ));
            }
            (Errand::Work(Work::Command(..)), false) => {
                return Err(super::runs_no_commands());
            }
            (Errand::Open, _) => None,
            (Errand::Work(work), _) => Some(Task::Work(work)),
            (Errand::Files(_), _) if is_trial => return Ok(Accepted::default()),
            (Errand::Files(wish), _) => return self.submit_wish(services, wish, caller).await,
        };
        let whose = if matches!(source, Source::Child(_)) { Agent::Sub } else { Agent::Main };
        let mut plan = Plan::make(services, &record, changes, caller, whose).await?;
        if is_trial {
            return Ok(Accepted::default());
        }
        if let Source::Child(lineage) = source {
            plan.oversight.lineage = Some(lineage);
        }
        // Planning can take long. Without a key, a caller that has left could never find the turn.
        if abandoned.is_cancelled() && receipt.is_none() {
            return Err(Refusal::invalid("the caller left before the request was accepted"));
        }
        self.hand_in(Submission { plan, task, keep: Some(keep), receipt }).await
    }

    async fn submit_wish(
        &self,
        services: &Arc<Services>,
        wish: Wish,
        caller: Caller,
    ) -> Result<Accepted, Refusal> {
        let (operation, plan, preview) = self.plan_wish(services, wish, caller).await?;
        // The turn checks again when it runs. This only makes most conflicts refusals.
        operation.check(&preview.unwrap_or_default().steps)?;
        self.hand_in(Submission {
            plan,
            task: Some(Task::Files(operation)),
            keep: None,
            receipt: None,
        })
        .await
    }

    pub async fn preview(&self, services: &Arc<Services>, wish: Wish) -> Result<Preview, Refusal> {
        services.refresh().await?;
        let _one_at_a_time = self.intake.lock().await;
        self.plan_wish(services, wish, Caller::default()).await?.2.ok_or_else(busy)
    }

    /// The steps are known only if no turn comes first. The caller holds `intake`.
    async fn plan_wish(
        &self,
        services: &Arc<Services>,
        wish: Wish,
        caller: Caller,
    ) -> Result<(Operation, Plan, Option<Preview>), Refusal> {
        let record = self.settings();
        let idle = self.status.borrow().finished == record.turns;
        if !idle && matches!(wish, Wish::Undo { .. }) {
            return Err(busy());
        }
        let operation = Operation::resolve(services, &record, wish).await?;
        let mut plan = Plan::for_files(services, &record, operation.action, caller).await?;
        if let Wish::Apply { on_ask: on_ask @ Some(_), .. } = wish {
            plan.options.on_ask = on_ask;
        }
        let preview =
            if idle { Some(operation.preview(services, &record, &plan).await?) } else { None };
        Ok((operation, plan, preview))
    }

    async fn hand_in(&self, submission: Submission) -> Result<Accepted, Refusal> {
        self.ask(|reply| Command::Submit(Box::new(submission), reply)).await
    }

    /// Returns once the turns that were running have ended.
    pub async fn cancel(&self, turn: Option<u32>) -> Result<Cancelled, Refusal> {
        if let Some(turn) = turn.filter(|turn| *turn > self.latest().0.turns) {
            return Err(super::queries::no_turn(self, turn, "no turn"));
        }
        let cancelled = self.ask(|reply| Command::Cancel(turn, reply)).await?;
        let last = cancelled.ended.last().copied().unwrap_or(0);
        self.until(|status| status.finished >= last).await;
        Ok(cancelled)
    }

    /// Lets the session close. If it has no turn to finish first, it is closed on return.
    pub async fn release(&self) -> Result<(), Refusal> {
        let last = self.ask(Command::Release).await?;
        self.until(|status| {
            status.state == SessionState::Closed
                || status.finished < status.turns
                || status.turns > last
        })
        .await;
        Ok(())
    }

    pub async fn skip_to(&self, turn: u32) -> Result<(), Refusal> {
        let _one_at_a_time = self.intake.lock().await;
        let record = self.ask(|reply| Command::Skip(turn, reply)).await?;
        self.latest().0 = record;
        Ok(())
    }

    pub async fn checkpoint(&self) -> Result<Arc<Checkpoint>, Refusal> {
        self.ask(Command::Checkpoint).await
    }

    pub async fn doom(&self) -> Result<(), Refusal> {
        self.ask(Command::Doom).await
    }

    /// Waits until the status passes the test, or never will.
    pub async fn until(&self, test: impl Fn(&Status) -> bool) {
        let _ = self.status.clone().wait_for(|status| test(status) || status.gone.is_some()).await;
    }

    async fn ask<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<Result<T, Refusal>>) -> Command,
    ) -> Result<T, Refusal> {
        let (reply, answer) = oneshot::channel();
        self.inbox.send(command(reply)).await.map_err(|_| Refusal::shutting_down())?;
        answer.await.map_err(|_| Refusal::shutting_down())?
    }
}
