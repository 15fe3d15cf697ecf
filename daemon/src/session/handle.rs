//! The handle through which the rest of the daemon reaches a session's actor.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use cavvy_proto::v1::{CancelResponse, SessionState};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::request::{Accepted, Request, RequestKind, Sender};
use crate::enforce::ParentTurn;
use crate::execute::{Executor, FileOperation, FileRequest, Preview, Status, TurnTask, Work};
use crate::harness::InterfaceLink;
use crate::history::checkpoint::Checkpoint;
use crate::journal::{Receipt, Record};
use crate::lock::lock;
use crate::plan::restrictions::AgentRole;
use crate::plan::{Plan, Planner, workdir};
use crate::request::{
    Caller, CallerId, GitAccess, OnAsk, Options, Reason, Refusal, SessionId, busy, no_turn,
    not_found,
};
use crate::text;

/// The channel on which the actor answers a [`Command`].
pub type Reply<T> = oneshot::Sender<Result<T, Refusal>>;

/// What a session's actor is asked to do.
pub enum Command {
    Submit(Box<PlannedRequest>, Reply<Accepted>),
    /// Cancels one turn, or all.
    Cancel(Option<u32>, Reply<CancelResponse>),
    /// Closes the session once its turns have ended. The reply is the number of the last.
    Release(Reply<u32>),
    Checkpoint(Reply<Arc<Checkpoint>>),
    /// Adds what background processes have changed so far to their turn, for an undo to see.
    KeepBackgroundChanges(Reply<()>),
    /// Adds turns that did nothing, up to this number.
    Skip(u32, Reply<Record>),
    /// Marks the session as removed, unless a turn is running.
    Remove(Reply<()>),
}

/// A request that has been planned. Without a task it only opens the session.
pub struct PlannedRequest {
    pub plan: Plan,
    pub parent: Option<ParentTurn>,
    pub task: Option<TurnTask>,
    /// Whether the session stays open afterwards. `None` leaves that as it is.
    pub keep_open: Option<bool>,
    pub receipt: Option<Receipt>,
    /// Present if the request is to have the runtime's own interface running.
    pub interface: Option<InterfaceLink>,
}

/// The caller that last opened a session's interface. The turns that are typed there are its own.
#[derive(Clone, Default)]
pub struct Opener {
    pub caller: Caller,
    /// A turn that another client sends meanwhile may change the session's.
    pub on_ask: Option<OnAsk>,
}

/// A shared handle to one session. It plans requests, sends them to the actor, and exposes the
/// status.
pub struct SessionHandle {
    planner: Arc<Planner>,
    pub executor: Arc<Executor>,
    pub id: SessionId,
    pub status: watch::Receiver<Status>,
    inbox: mpsc::Sender<Command>,
    /// The record after the last accepted request, and the keys and variables that each caller last
    /// sent. They are kept per caller because an admin can add a turn too, and neither may get the
    /// other's key.
    latest: Mutex<(Record, HashMap<CallerId, Caller>)>,
    /// Requests are planned one at a time, since each builds on the options of the one before.
    /// Planning can be slow, so it happens here and not in the task, where it would delay a cancel.
    intake: tokio::sync::Mutex<()>,
    pub(super) opener: Mutex<Opener>,
}

impl SessionHandle {
    pub(super) fn new(
        planner: Arc<Planner>,
        executor: Arc<Executor>,
        record: Record,
        status: watch::Receiver<Status>,
        inbox: mpsc::Sender<Command>,
    ) -> Self {
        let (id, latest) = (record.id.clone(), Mutex::new((record, HashMap::new())));
        Self {
            planner,
            executor,
            id,
            status,
            inbox,
            latest,
            intake: Default::default(),
            opener: Mutex::default(),
        }
    }

    fn latest(&self) -> MutexGuard<'_, (Record, HashMap<CallerId, Caller>)> {
        lock(&self.latest)
    }

    /// The record as of the last accepted request. The fields that turns change are current only in
    /// the journal.
    pub fn record(&self) -> Record {
        self.latest().0.clone()
    }

    pub fn creator(&self) -> CallerId {
        self.latest().0.creator.clone()
    }

    pub(super) fn accepted(&self, record: Record, plan: &Plan) {
        let (mut caller, options) = (plan.caller.clone(), plan.settings.options());
        // A secret's value serves only the turn that brought it.
        caller.env.retain(|name, _| options.secret_names().all(|secret| secret != name));
        let mut latest = self.latest();
        latest.0 = record;
        latest.1.insert(caller.account.id.clone(), caller);
    }

    /// Forgets the callers' keys and variables when the session closes.
    pub(super) fn closed(&self) {
        self.latest().1.clear();
    }

    pub async fn submit(&self, request: Request) -> Result<Accepted, Refusal> {
        let Request { changes, caller, kind, keep, receipt, abandoned, sender, .. } = request;
        let is_dry_run = sender.is_dry_run();
        // The actor decides, but planning may clone a repository before that.
        if matches!((&kind, &sender), (RequestKind::Work(_), Sender::Client | Sender::Hub(_))) {
            self.executor.shutdown.drain.check()?;
        }
        let _one_at_a_time = self.intake.lock().await;
        let record = self.record();
        // Another caller may have taken an inherited session since this one found it.
        if !caller.account.sees(&record.creator) {
            return Err(not_found(&self.id));
        }
        let earlier = self.latest().1.get(&caller.account.id).cloned();
        let caller = caller.or(earlier.unwrap_or_default());
        let runs_commands = record.options.harness.as_deref() == Some(crate::harness::COMMAND);
        let mut interface = None;
        let task = match (kind, runs_commands) {
            (RequestKind::Interface(new), _) => {
                let open = self.status.borrow().interface().cloned();
                interface =
                    Some(open.or(new).ok_or_else(|| Refusal::invalid("the session is closed"))?);
                None
            }
            (RequestKind::Work(Work::Prompt(_)), true) => {
                return Err(Refusal::invalid(
                    "the harness `command` takes no prompt; use `cavvy exec`",
                ));
            }
            (RequestKind::Work(Work::Compact), true) => {
                return Err(Refusal::invalid(
                    "this session runs commands, so it has no conversation to compact",
                ));
            }
            (RequestKind::Work(Work::Command(..)), false)
                if self.status.borrow().interface().is_some() =>
            {
                let message =
                    "the session's interface is open; run the command there, or leave it first";
                return Err(Refusal::new(Reason::SessionBusy, message));
            }
            (RequestKind::Open, _) => None,
            (RequestKind::Work(work), _) => Some(TurnTask::Work(work)),
            (RequestKind::Files(_), _) if is_dry_run => return Ok(Accepted::default()),
            (RequestKind::Files(file_request), _) => {
                return self.submit_file_request(file_request, caller).await;
            }
        };
        let parent = if let Sender::Parent(parent) = sender { Some(parent) } else { None };
        let role = if parent.is_some() { AgentRole::Sub } else { AgentRole::Main };
        if record.turns == 0 || task.is_some() {
            self.check_git_access(&record, &changes.options)?;
        }
        let is_beside_agent =
            !runs_commands && matches!(task, Some(TurnTask::Work(Work::Command(..))));
        let make = async || match is_beside_agent {
            true => {
                Plan::for_command(&self.planner, &record, changes.clone(), caller.clone()).await
            }
            false => {
                Plan::make(&self.planner, &record, changes.clone(), caller.clone(), role).await
            }
        };
        let mut plan = make().await?;
        if let (Some(TurnTask::Work(work)), Some(route)) = (&task, &plan.route)
            && !work.is_command()
        {
            self.executor
                .ledger
                .admit(&caller, &plan.settings.model, route.price.is_some())
                .await?;
        }
        // With a key, a caller that has left can still find the turn.
        let left = if receipt.is_some() { CancellationToken::new() } else { abandoned };
        if self.clone_if_new(&record, &plan, is_dry_run, &left).await? {
            plan = make().await?;
        }
        if let Some(TurnTask::Work(Work::Compact)) = task {
            plan.check_compaction()?;
        }
        if is_dry_run {
            return Ok(Accepted::default());
        }
        if let Some(TurnTask::Work(Work::Typed(typed))) = &task {
            plan.conversation = Some(typed.conversation.clone()).filter(|id| text::is_word(id));
        }
        // Any turn may have to start an open interface again, in its own caller's sandbox.
        if interface.is_some() || self.status.borrow().interface().is_some() {
            plan.check_interface()?;
        }
        plan.learn_window().await;
        // Planning can take long.
        if left.is_cancelled() {
            return Err(caller_left());
        }
        let is_aside =
            matches!(task, Some(TurnTask::Work(Work::Compact))) || (is_beside_agent && !keep);
        let keep_open = (!is_aside).then_some(keep);
        self.enqueue(PlannedRequest { plan, parent, task, keep_open, receipt, interface }).await
    }

    /// An upload has no repository, unless its agent has made one.
    fn check_git_access(&self, record: &Record, asked: &Options) -> Result<(), Refusal> {
        let message = "an upload has no .git, so it cannot have --git write; leave that out and use \
                       `cavvy commit` afterwards, or use --repo";
        let lacks_git = asked.git == Some(GitAccess::Write)
            && record.options.repo.is_none()
            && workdir::is_copy(&self.planner.config.get(), record)
            && !Path::new(&record.workdir).join(".git").exists();
        Refusal::check([(lacks_git, message)])
    }

    /// Fills the workdir of a new session that has `repo`, and says whether it did.
    async fn clone_if_new(
        &self,
        record: &Record,
        plan: &Plan,
        is_dry_run: bool,
        left: &CancellationToken,
    ) -> Result<bool, Refusal> {
        let is_new = || record.turns == 0 && !Path::new(&record.workdir).join(".git").exists();
        let Some(repo) = workdir::origin(&plan.config, record).filter(|_| is_new()) else {
            return Ok(false);
        };
        let record = Record { options: plan.settings.options().clone(), ..record.clone() };
        let plan =
            Plan::for_git(&self.planner, &record, plan.caller.clone(), Some(repo.clone())).await?;
        if is_dry_run {
            return Ok(false);
        }
        let stop = async {
            tokio::select! {
                () = left.cancelled() => caller_left(),
                () = self.executor.shutdown.stopping.cancelled() => Refusal::shutting_down(),
            }
        };
        crate::repo::clone(&self.executor.launcher, &self.id, &plan, &repo, stop)
            .await
            .map(|()| true)
    }

    async fn submit_file_request(
        &self,
        file_request: FileRequest,
        caller: Caller,
    ) -> Result<Accepted, Refusal> {
        let (operation, plan, preview) = self.plan_file_request(file_request, caller).await?;
        // The turn checks again when it runs. Checking here turns most conflicts into refusals, and
        // not failed turns.
        if !operation.undoes_only_background() {
            operation.check(&preview.unwrap_or_default().steps)?;
        }
        self.enqueue(PlannedRequest {
            plan,
            parent: None,
            task: Some(TurnTask::Files(operation)),
            keep_open: None,
            receipt: None,
            interface: None,
        })
        .await
    }

    pub async fn preview(&self, file_request: FileRequest) -> Result<Preview, Refusal> {
        let _one_at_a_time = self.intake.lock().await;
        self.plan_file_request(file_request, Caller::default()).await?.2.ok_or_else(busy)
    }

    /// The steps are known only if no turn comes first. The caller holds `intake`.
    async fn plan_file_request(
        &self,
        file_request: FileRequest,
        caller: Caller,
    ) -> Result<(FileOperation, Plan, Option<Preview>), Refusal> {
        let record = self.record();
        let idle = self.status.borrow().finished == record.turns;
        if !matches!(file_request, FileRequest::Apply { .. } | FileRequest::Discard) {
            if !idle {
                return Err(busy());
            }
            self.keep_background_changes().await?;
        }
        let on_ask =
            if let FileRequest::Apply { on_ask, .. } = file_request { on_ask } else { None };
        let operation = FileOperation::resolve(&self.executor, &record, file_request).await?;
        let plan =
            Plan::for_files(&self.planner, &record, operation.action, on_ask, caller).await?;
        let preview = if idle {
            Some(operation.preview(&self.executor, &record, &plan).await?)
        } else {
            None
        };
        Ok((operation, plan, preview))
    }

    async fn enqueue(&self, request: PlannedRequest) -> Result<Accepted, Refusal> {
        self.ask(|reply| Command::Submit(Box::new(request), reply)).await
    }

    /// Returns once the turns that were running have ended.
    pub async fn cancel(&self, turn: Option<u32>) -> Result<CancelResponse, Refusal> {
        if let Some(turn) = turn.filter(|turn| *turn > self.latest().0.turns) {
            return Err(no_turn(&self.id, "no turn", turn));
        }
        let cancelled = self.ask(|reply| Command::Cancel(turn, reply)).await?;
        let last = cancelled.ended.last().copied().unwrap_or(0);
        self.until(|status| status.finished >= last).await;
        Ok(cancelled)
    }

    /// Cancels all turns, and lets the session close.
    pub async fn close(&self) -> Result<(), Refusal> {
        self.cancel(None).await?;
        self.release().await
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

    /// Ends the session's turns, and records as interrupted those up to `turn` that it never had.
    /// A hub may have ended some by itself, and the numbers have to agree.
    pub async fn skip_to(&self, turn: u32) -> Result<(), Refusal> {
        if self.status.borrow().finished >= turn {
            return Ok(());
        }
        self.cancel(None).await?;
        let _one_at_a_time = self.intake.lock().await;
        let record = self.ask(|reply| Command::Skip(turn, reply)).await?;
        self.latest().0 = record;
        Ok(())
    }

    pub async fn checkpoint(&self) -> Result<Arc<Checkpoint>, Refusal> {
        self.ask(Command::Checkpoint).await
    }

    pub async fn keep_background_changes(&self) -> Result<(), Refusal> {
        self.ask(Command::KeepBackgroundChanges).await
    }

    pub async fn mark_removed(&self) -> Result<(), Refusal> {
        self.ask(Command::Remove).await
    }

    /// Waits until the status passes the test, or never will.
    pub async fn until(&self, test: impl Fn(&Status) -> bool) {
        let _ = self.status.clone().wait_for(|status| test(status) || status.gone.is_some()).await;
    }

    async fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Result<T, Refusal> {
        let (reply, answer) = oneshot::channel();
        self.inbox.send(command(reply)).await.map_err(|_| Refusal::shutting_down())?;
        answer.await.map_err(|_| Refusal::shutting_down())?
    }
}

fn caller_left() -> Refusal {
    Refusal::invalid("the caller left before the request was accepted")
}
