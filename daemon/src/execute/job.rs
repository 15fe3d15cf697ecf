//! Takes an accepted turn from its place in the queue to its `done`.

use std::pin::pin;
use std::sync::Arc;

use cavvy_files::Recording;
use cavvy_proto::v1::{SessionState, StopReason};
use futures_util::FutureExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

use super::leases::{WorkdirLease, WorkdirUse};
use super::restore::FileOperation;
use super::turn_loop::TurnLoop;
use super::worker::{TurnResult, Worker};
use super::{Status, Work, rewind};
use crate::enforce::ParentTurn;
use crate::events::{self, notice};
use crate::history::TurnChanges;
use crate::history::checkpoint::Checkpoint;
use crate::journal::{self, Action};
use crate::plan::restrictions::AgentRole;
use crate::plan::{Plan, Settings};
use crate::request::{Options, Refusal};
use crate::runtime::GitMonitor;
use crate::state::Moment;
use crate::turn::{self, Ending, Tally};

/// What an accepted turn does.
pub enum TurnTask {
    Work(Work),
    Files(FileOperation),
}

impl TurnTask {
    pub fn action(&self) -> Action {
        match self {
            Self::Work(work) if work.compacts() => Action::Compact,
            Self::Work(_) => Action::Run,
            Self::Files(operation) => operation.action,
        }
    }

    fn image_names(&self) -> Vec<String> {
        let Self::Work(Work::Prompt(prompt)) = self else { return Vec::new() };
        prompt.image_names.clone()
    }

    /// The text of the turn's first `user` event.
    pub fn describe(&self) -> String {
        match (self, self.action()) {
            (Self::Work(Work::Prompt(prompt)), _) => prompt.text.clone(),
            (Self::Work(Work::Compact), _) => "compact the conversation".into(),
            (Self::Work(Work::Typed(typed)), _) => typed.text(),
            (Self::Work(Work::Command(argv, _)), _) => {
                let line = shlex::try_join(argv.iter().map(String::as_str)).unwrap_or_default();
                crate::text::head(&line, turn::MAX_TEXT).into()
            }
            (Self::Files(_), Action::Undo { turn, .. }) => format!("undo turn {turn}"),
            (Self::Files(_), Action::Rewind { to, .. }) => {
                format!("go back to the end of turn {to}")
            }
            (Self::Files(_), Action::Rebase) => "merge in the user's changes".into(),
            (Self::Files(_), Action::Apply) => "apply the staged changes".into(),
            (Self::Files(_), Action::Discard | Action::Run | Action::Compact) => {
                "discard the staged changes".into()
            }
        }
    }
}

/// An accepted turn, with all that it needs to run.
pub struct Job {
    pub plan: Plan,
    /// Present if the turn is a sub-agent's.
    pub parent: Option<ParentTurn>,
    pub task: TurnTask,
    pub slot: Slot,
    pub cancel: CancellationToken,
}

/// A turn's permit under one of the daemon's two limits, `max_running` or `max_queued`.
pub enum Slot {
    /// The turn can start at once, and its sandbox is ready.
    Running(RunPermit),
    Waiting(OwnedSemaphorePermit),
}

/// What a running turn holds: one of the `max_running` slots, and a lease on its workdir.
pub struct RunPermit {
    _slot: Option<OwnedSemaphorePermit>,
    lease: WorkdirLease,
}

impl Worker {
    /// Gets a permit and a sandbox for a turn, unless it would have to wait for them.
    pub async fn try_permit(
        &mut self,
        plan: &Plan,
        action: Action,
    ) -> Result<Option<RunPermit>, Refusal> {
        let slot = self.executor.running.clone().try_acquire_owned().ok();
        // A sub-agent shares its parent's slot. Waiting for another could deadlock, since the
        // parent waits for the sub-agent.
        let slot = if plan.role == AgentRole::Sub { Some(None) } else { slot.map(Some) };
        let permit = slot
            .map(|slot| RunPermit { _slot: slot, lease: self.lease(workdir_use(plan, action)) });
        let permit = permit.filter(|permit| permit.lease.may_begin());
        if permit.is_some() && needs_sandbox(plan, action) {
            self.ensure_runtime(plan).await?;
        }
        Ok(permit)
    }

    async fn wait_for_permit(
        &mut self,
        plan: &Plan,
        action: Action,
        cancel: &CancellationToken,
    ) -> Result<RunPermit, Ending> {
        let executor = self.executor.clone();
        // A turn must not hold a slot while it waits for its folder, nor seem to be writing there
        // while it waits for a slot.
        let workdir_use = workdir_use(plan, action);
        let early = matches!(workdir_use, WorkdirUse::Stage | WorkdirUse::Restore)
            .then(|| self.lease(workdir_use));
        if let Some(lease) = &early {
            let why = "staged turns and an undo or an apply take turns in a folder";
            self.wait(lease.wait(), why, cancel).await?;
        }
        let most = executor.config.get().host.max_running;
        let why = format!("the daemon runs at most {most} turns at once");
        let slot = self.wait(executor.running.clone().acquire_owned(), &why, cancel).await?;
        let permit = RunPermit {
            _slot: Some(slot.map_err(Ending::error)?),
            lease: early.unwrap_or_else(|| self.lease(workdir_use)),
        };
        if needs_sandbox(plan, action) {
            self.ensure_runtime(plan).await.map_err(Ending::error)?;
        }
        Ok(permit)
    }

    /// Waits for something that a turn needs, and says why if that takes any time.
    async fn wait<T>(
        &mut self,
        needed: impl Future<Output = T>,
        why: &str,
        cancel: &CancellationToken,
    ) -> Result<T, Ending> {
        let stopping = self.executor.shutdown.stopping.clone();
        let mut outcome = pin!(tokio::task::unconstrained(async {
            tokio::select! {
                biased;
                () = cancel.cancelled() => Err(Ending::cancelled()),
                () = stopping.cancelled() => Err(Ending::interrupted()),
                needed = needed => Ok(needed),
            }
        }));
        if let Some(outcome) = outcome.as_mut().now_or_never() {
            return outcome;
        }
        self.status.send_modify(|status| status.state = SessionState::Queued);
        self.log.push(notice("queued", format!("waiting, because {why}")));
        self.publish().await.map_err(Ending::error)?;
        outcome.await
    }

    /// Runs a turn, and keeps the conversation that it starts from for a rewind.
    pub async fn run_after(
        &mut self,
        checkpoint: Option<Arc<Checkpoint>>,
        job: Job,
    ) -> Result<(), journal::Error> {
        let is_rewind = matches!(job.task.action(), Action::Rewind { .. });
        let saving = rewind::save(self, checkpoint, is_rewind).await;
        if is_rewind {
            saving.await;
            return self.run(job).await;
        }
        tokio::join!(self.run(job), saving).0
    }

    /// Runs a turn and journals its `done`, which the caller publishes. After an error the turn
    /// has no `done`.
    async fn run(
        &mut self,
        Job { mut plan, parent, task, slot, cancel }: Job,
    ) -> Result<(), journal::Error> {
        let action = task.action();
        self.log.metrics.is_subagent = plan.role == AgentRole::Sub;
        let permit = match slot {
            Slot::Running(permit) => Ok(permit),
            Slot::Waiting(_queued) => self.wait_for_permit(&plan, action, &cancel).await,
        };
        let isolation: &[_] = if permit.is_ok() && action.uses_runtime() {
            self.executor.config.get().host.isolation.layers()
        } else {
            &[]
        };
        self.log.begin_with_images(
            events::started(&self.workdir, plan.settings.options(), action, isolation),
            &task.describe(),
            task.image_names(),
        );
        let runtime = self.runtime.as_ref().filter(|_| action.uses_runtime());
        let (guarded, git) = (runtime.map(|it| it.protections.clone()), self.git.clone());
        let ready =
            async { Ok((permit?, GitMonitor::begin(guarded, git, plan.launch.staged).await?)) };
        let (permit, mut git_monitor) = match ready.await {
            Ok(ready) => ready,
            Err(ending) => {
                return self.log.finish(ending, Tally::default(), TurnChanges::default()).await;
            }
        };
        self.status.send_modify(|status| status.state = SessionState::Running);

        self.end_background().await;
        self.notices.drain(..).for_each(|notice| self.log.push(notice));
        let (staged, settings) = (plan.launch.staged, plan.settings.clone());
        // An interface that waits for its user is in no one's way, so it takes no lease.
        let between_turns = settings.background.then(|| workdir_use(&plan, Action::Run));
        if let Some(runtime) = self.runtime.as_mut().filter(|_| action.uses_runtime()) {
            runtime.meter.begin().await;
        }
        let mut result = match task {
            TurnTask::Work(work) => {
                if let Some(runtime) = &mut self.runtime {
                    runtime.open_network(&plan);
                }
                let overlap = permit.lease.overlapped.clone();
                TurnLoop::run(self, plan, parent, work, &cancel, overlap).await
            }
            TurnTask::Files(operation) => {
                operation.run(self, &mut plan, &cancel, &permit.lease).await
            }
        };
        if let Some(runtime) = self.runtime.as_mut().filter(|_| action.uses_runtime()) {
            // A sandbox that hit a limit must not stay warm, with its processes and perhaps an unread alert.
            result.is_reusable &= runtime.meter.end(&mut result.ending, &mut result.tally).await;
            if let Some(notice) = runtime.check_home().await {
                self.log.push(notice);
            }
        }
        // An overlay is mounted anew for each turn, because the folder under it may have changed.
        if staged || (action.uses_runtime() && !self.pause_runtime(&result, &settings).await) {
            self.stop_runtime().await;
        }
        let TurnResult { mut ending, tally, recording, left, rebased, .. } = result;
        git_monitor.end(&mut self.log, &mut ending).await;
        let changes = match recording {
            Some(recording) => self.net_changes(recording, action).await,
            None => Ok(TurnChanges::default()),
        };
        // The recording has held the stage's lock until now.
        if let Err(error) = self.advance_bases(rebased).await {
            ending = Ending::error(error);
        }
        let room =
            self.executor.state.check_room(Moment::TurnEnd).map_err(|refusal| refusal.message);
        if let Some(problem) = room.as_ref().err().or(changes.as_ref().err()) {
            match ending.reason {
                StopReason::Done => ending = Ending::error(problem),
                _ if ending.text == *problem => {}
                _ => ending.text += &format!("; also, {problem}"),
            }
        }
        let mut changes = changes.unwrap_or_else(|_| TurnChanges::unknown());
        for (code, message) in git_monitor.review(&changes).await {
            self.log.push(notice(code, message));
        }
        changes.outcome.unrestorable.splice(..0, left);
        if self.has_interface() && action.uses_runtime() {
            self.resume_after_git_check().await;
        }
        if self.runtime.is_some() && (settings.background || self.has_interface()) {
            drop(permit);
            let (writes, turn) = (settings.is_writable, self.log.turn());
            self.begin_background(&settings, writes, between_turns, turn).await;
        }
        self.log.finish(ending, tally, changes).await
    }

    /// Journals an empty, interrupted turn for one that a hub ended without running it here.
    pub async fn skip(&mut self, options: &Options) -> Result<(), journal::Error> {
        self.log.begin(events::started(&self.workdir, options, Action::Run, &[]), "");
        let ending = Ending::new(StopReason::Interrupted, "the turn did not run on this runner");
        self.log.finish(ending, Tally::default(), TurnChanges::default()).await
    }

    /// Keeps the sandbox for a later turn, paused unless it is to run on, so that it writes nothing
    /// after `done`. If this returns false, the sandbox has to be stopped.
    async fn pause_runtime(&mut self, result: &TurnResult, settings: &Settings) -> bool {
        let background = settings.background || self.has_interface();
        let has_more = |status: &Status| status.is_open || status.turns > self.log.turn();
        let wanted = result.is_reusable && has_more(&self.status.borrow());
        let Some(runtime) = self.runtime.as_mut().filter(|_| wanted) else { return false };
        let pauses = !background || runtime.protections.git.can_commit();
        if pauses && runtime.sandbox.control().pause().await.is_err() {
            return false;
        }
        if background {
            runtime.egress.end_turn();
        } else {
            runtime.is_paused = true;
            runtime.egress.shut().await;
        }
        runtime.write_back_git_logs().await;
        true
    }

    async fn net_changes(
        &mut self,
        recording: Recording,
        action: Action,
    ) -> Result<TurnChanges, String> {
        let mut outcome = self.finish_recording(recording).await?;
        if action.uses_runtime() {
            self.note_held(&mut outcome);
        }
        let late = std::mem::take(&mut outcome.late);
        // The changes are saved for undo first, since the journal may have no room for the events.
        let (files, turn) = (&self.executor.files, self.log.turn());
        let changes = TurnChanges::save_for_undo(files, &self.session, turn, outcome).await;
        for update in late {
            self.push_batched(update).await.map_err(|error| error.to_string())?;
        }
        Ok(changes)
    }
}

fn workdir_use(plan: &Plan, action: Action) -> WorkdirUse {
    match action {
        // The parent's lease covers what a sub-agent writes.
        _ if plan.role == AgentRole::Sub => WorkdirUse::Read,
        _ if action.is_staged(plan.launch.staged) => WorkdirUse::Stage,
        Action::Run | Action::Compact if plan.settings.is_writable => WorkdirUse::Write,
        Action::Run | Action::Compact | Action::Discard => WorkdirUse::Read,
        Action::Undo { .. } | Action::Apply | Action::Rewind { .. } | Action::Rebase => {
            WorkdirUse::Restore
        }
    }
}

/// An undo in a stage writes through the overlay, which only a sandbox can mount.
fn needs_sandbox(plan: &Plan, action: Action) -> bool {
    action.uses_runtime() || action.is_staged(plan.launch.staged)
}
