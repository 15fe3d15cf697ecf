//! Takes a session's turns from their place in the queue to their `done`, one at a time.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cavvy_files::{Files, Globs, Keeping, Outcome, Recording, Update};
use cavvy_proto::v1::{SessionState, StopReason};
use futures_util::FutureExt;
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio_util::sync::CancellationToken;

use super::changes::Changes;
use super::drive::{Drive, Driven, scope};
use super::events::{self, notice};
use super::folders::{Purpose, Visit};
use super::guards::Guards;
use super::log::Log;
use super::plan::{Launch, Plan};
use super::runtime::Runtime;
use super::turn::{Ending, Tally};
use super::vigil::Vigil;
use super::{Services, Status, Task};
use crate::blocking::blocking;
use crate::journal::{self, Action, Conversation};
use crate::request::options::{Options, Permissions};
use crate::request::refusal::Refusal;
use crate::state::Moment;

/// How many events one write holds when many changes wait to be reported.
const UPDATE_BATCH: usize = 1024;

/// An accepted turn.
pub struct Job {
    pub plan: Plan,
    pub task: Task,
    pub ticket: Ticket,
    pub cancel: CancellationToken,
}

/// A turn counts against one of the daemon's two limits.
pub enum Ticket {
    /// It has all that it needs, its sandbox included.
    Running(Seat),
    Waiting(OwnedSemaphorePermit),
}

/// A running turn's places: among the daemon's turns, and in its folder.
pub struct Seat {
    _slot: Option<OwnedSemaphorePermit>,
    visit: Visit,
}

/// What a turn works with. The session's task has it between turns, and lends it to each.
pub struct Worker {
    pub services: Arc<Services>,
    pub session: String,
    pub workdir: String,
    pub log: Log,
    pub runtime: Option<Runtime>,
    /// Held while the runtime's processes go on writing between turns.
    pub background: Option<Background>,
    pub status: watch::Sender<Status>,
    /// Whether the runtime should outlive the current turn.
    pub stay_warm: Arc<AtomicBool>,
}

/// What a sandbox writes between two turns counts as a part of the earlier one, whose undo takes it back.
pub struct Background {
    visit: Option<Visit>,
    turn: u32,
    /// Absent if the workdir is read-only.
    recording: Option<Recording>,
}

impl Worker {
    /// Makes sure that there is a sandbox for this launch, with the runtime started in it.
    pub async fn warm_up(&mut self, launch: &Launch) -> Result<(), Refusal> {
        let guards = Guards::survey(&self.services, launch).await?;
        if self.runtime.as_mut().is_some_and(|runtime| runtime.fits(launch, &guards)) {
            return Ok(());
        }
        self.cool_down().await;
        let mut resume = self.log.conversation.clone();
        if let Some((agent, Conversation { id, established: false })) =
            launch.agent.as_ref().zip(resume.clone())
        {
            // The earlier turns may all have ended before the runtime stored anything.
            let (holds, folder) =
                (agent.harness.holds_conversation, self.services.state.conversation(&self.session));
            if !blocking(move || super::checkpoint::has_file(&folder, |name| holds(name, &id)))
                .await
            {
                resume = None;
            }
        }
        let anew = launch.agent.is_some()
            && resume.is_none()
            && self.log.finished > 0
            && self.log.last_stop != StopReason::Denied;
        let resume = resume.map(|conversation| conversation.id);
        let mut runtime =
            Runtime::start(&self.services, &self.session, launch.clone(), guards, resume).await?;
        let message = "the earlier turns ended before the runtime had stored them, so the agent knows nothing of their prompts";
        runtime.notices.extend(anew.then(|| notice("new_conversation", message)));
        // A turn may have to start its runtime a second time.
        if self.status.borrow().state == SessionState::Running {
            runtime.egress.begin_turn();
        }
        self.runtime = Some(runtime);
        Ok(())
    }

    pub async fn cool_down(&mut self) {
        if let Some(runtime) = self.runtime.take()
            && let Err(error) = runtime.stop().await
        {
            tracing::error!(session = self.session, "{error}");
        }
        self.end_background().await;
    }

    /// Starts to record what the sandbox changes.
    pub fn record(&self, staged: bool, options: &Options) -> Recording {
        let (files, workdir, keeping) =
            (self.files(), self.workdir.as_ref(), self.keeping(options));
        if staged {
            files.stage(&self.services.state.stage(&self.session), workdir).begin(keeping)
        } else {
            files.begin(workdir, keeping)
        }
    }

    fn files(&self) -> Files {
        let secrets = self.runtime.as_ref().map(|runtime| runtime.guards.hidden.secrets.clone());
        self.services.files.hiding(secrets.unwrap_or_default())
    }

    pub fn keeping(&self, options: &Options) -> Keeping {
        Keeping {
            scope: scope(options),
            // The patterns were checked when the settings were merged.
            exempt: Globs::new(&options.no_undo).unwrap_or_default(),
            held: self.runtime.as_ref().map(|runtime| runtime.held.clone()).unwrap_or_default(),
            has_writers: cavvy_sandbox::has_writers,
        }
    }

    /// Lets the sandbox go on writing after its turn.
    async fn begin_background(&mut self, options: &Options, purpose: Purpose) {
        let (visit, turn) = (Some(self.visit(purpose)), self.log.turn());
        let mut recording = (options.permissions != Some(Permissions::ReadOnly))
            .then(|| self.files().begin_alone(self.workdir.as_ref(), self.keeping(options)));
        if let Some((recording, runtime)) = recording.as_mut().zip(self.runtime.as_ref()) {
            match recording.ready().await {
                Ok(keeper) => runtime.writes.open(vec![keeper]),
                Err(error) => {
                    tracing::warn!(session = self.session, "writes wait for the next turn: {error}")
                }
            }
        }
        self.background = Some(Background { visit, turn, recording });
    }

    async fn end_background(&mut self) {
        let Some(Background { turn, recording: Some(recording), .. }) = self.background.take()
        else {
            return;
        };
        match self.finish(recording).await {
            Ok(mut outcome) => {
                self.note_held(&mut outcome);
                let notices =
                    std::mem::take(&mut outcome.late).into_iter().filter_map(
                        |update| match update {
                            Update::Notice(it) => Some(notice(it.code, it.message)),
                            Update::Change(_) | Update::Ready(_) => None,
                        },
                    );
                self.runtime
                    .iter_mut()
                    .zip([notices])
                    .for_each(|(runtime, new)| runtime.notices.extend(new));
                Changes::keep(&self.services, &self.session, turn, outcome).await;
            }
            Err(error) => tracing::warn!(session = self.session, "{error}"),
        }
    }

    fn note_held(&mut self, outcome: &mut Outcome) {
        self.runtime
            .iter_mut()
            .for_each(|runtime| runtime.held = std::mem::take(&mut outcome.held));
    }

    async fn finish(&mut self, recording: Recording) -> Result<Outcome, String> {
        self.runtime.iter().for_each(|runtime| runtime.writes.close());
        recording.finish().await.map_err(|error| untracked(error).text)
    }

    /// Commits the pending events and lets clients see them.
    pub async fn publish(&mut self) -> Result<(), journal::Error> {
        self.log.flush().await?;
        let last_seq = self.log.last_seq;
        self.status.send_if_modified(|status| {
            status.recent = self.log.recent.clone();
            std::mem::replace(&mut status.last_seq, last_seq) != last_seq
        });
        Ok(())
    }

    /// Lets queries see what the running turn has cost. No client is woken for it.
    pub fn show_cost(&self, turn: journal::Cost) {
        self.status.send_if_modified(|status| {
            status.running_cost = (self.log.turn(), self.log.cost.plus(turn));
            false
        });
    }

    /// A seat and a sandbox for a turn, unless it would have to wait for them.
    pub async fn try_seat(&mut self, plan: &Plan, action: Action) -> Result<Option<Seat>, Refusal> {
        let slot = self.services.running.clone().try_acquire_owned().ok();
        // A sub-agent works in its parent's place, which would otherwise wait for it for ever.
        let slot = if plan.oversight.lineage.is_some() { Some(None) } else { slot.map(Some) };
        let seat = slot.map(|slot| Seat { _slot: slot, visit: self.visit(purpose(plan, action)) });
        let seat = seat.filter(|seat| seat.visit.may_begin());
        if seat.is_some() && needs_sandbox(plan, action) {
            self.warm_up(&plan.launch).await?;
        }
        Ok(seat)
    }

    fn visit(&mut self, purpose: Purpose) -> Visit {
        // A session does not overlap itself.
        self.background.iter_mut().for_each(|background| background.visit = None);
        self.services.folders.enter(self.workdir.as_ref(), purpose)
    }

    async fn wait_for_seat(
        &mut self,
        plan: &Plan,
        action: Action,
        cancel: &CancellationToken,
    ) -> Result<Seat, Ending> {
        let services = self.services.clone();
        // A turn must not hold a slot while it waits for its folder, nor seem to be writing there
        // while it waits for a slot.
        let purpose = purpose(plan, action);
        let early =
            matches!(purpose, Purpose::Stage | Purpose::Restore).then(|| self.visit(purpose));
        if let Some(visit) = &early {
            self.wait(
                visit.wait(),
                "staged turns and an undo or an apply take turns in a folder",
                cancel,
            )
            .await?;
        }
        let why =
            format!("the daemon runs at most {} turns at once", services.config().host.max_running);
        let slot = self.wait(services.running.clone().acquire_owned(), &why, cancel).await?;
        let seat = Seat {
            _slot: Some(slot.map_err(Ending::error)?),
            visit: early.unwrap_or_else(|| self.visit(purpose)),
        };
        if needs_sandbox(plan, action) {
            self.warm_up(&plan.launch).await.map_err(Ending::error)?;
        }
        Ok(seat)
    }

    /// Waits for something that a turn needs, and says why if that takes any time.
    async fn wait<T>(
        &mut self,
        needed: impl Future<Output = T>,
        why: &str,
        cancel: &CancellationToken,
    ) -> Result<T, Ending> {
        let draining = self.services.draining.clone();
        let mut outcome = pin!(tokio::task::unconstrained(async {
            tokio::select! {
                biased;
                () = cancel.cancelled() => Err(cancelled()),
                () = draining.cancelled() => Err(interrupted()),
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

    /// Runs a turn and journals its `done`, which the caller publishes. After an error the turn
    /// has no `done`.
    pub async fn run(
        &mut self,
        Job { mut plan, task, ticket, cancel }: Job,
    ) -> Result<(), journal::Error> {
        let action = task.action();
        self.log.meter.is_child = plan.oversight.lineage.is_some();
        let seat = match ticket {
            Ticket::Running(seat) => Ok(seat),
            Ticket::Waiting(_place) => self.wait_for_seat(&plan, action, &cancel).await,
        };
        let isolation: &[_] = if seat.is_ok() && action == Action::Run {
            self.services.config().host.isolation.layers()
        } else {
            &[]
        };
        self.log.begin(
            events::started(&self.workdir, &plan.options, action, isolation),
            &task.describe(),
        );
        let runtime = self.runtime.as_ref().filter(|_| action == Action::Run);
        let guarded =
            runtime.map(|runtime| (runtime.guards.clone(), runtime.sandbox.control().clone()));
        let ready =
            async { Ok((seat?, Vigil::begin(guarded, plan.launch.staged, &cancel).await?)) };
        let (seat, mut vigil) = match ready.await {
            Ok(ready) => ready,
            Err(ending) => {
                return self.log.finish(ending, Tally::default(), Changes::default()).await;
            }
        };
        self.status.send_modify(|status| status.state = SessionState::Running);

        self.end_background().await;
        let (staged, options) = (plan.launch.staged, plan.options.clone());
        let background = options.background == Some(true);
        let between_turns = purpose(&plan, Action::Run);
        if let Some(runtime) = self.runtime.as_mut().filter(|_| action == Action::Run) {
            runtime.meter.begin().await;
        }
        let mut driven = match task {
            Task::Work(work) => {
                if let Some(runtime) = &mut self.runtime {
                    runtime.egress.begin_turn();
                }
                Drive::run(self, plan, work, &vigil.cancel, seat.visit.overlapped.clone()).await
            }
            Task::Files(operation) => operation.run(self, &mut plan, &cancel, &seat.visit).await,
        };
        if let Some(runtime) = self.runtime.as_mut().filter(|_| action == Action::Run) {
            runtime.meter.end(&mut driven).await;
        }
        // An overlay is mounted anew for each turn, because the folder under it may have changed.
        if staged || (action == Action::Run && !self.park(&driven, background).await) {
            self.cool_down().await;
        }
        let Driven { mut ending, tally, recording, left, .. } = driven;
        vigil.end(&mut self.log, &mut ending).await;
        let changes = match recording {
            Some(recording) => self.net_changes(recording, action).await,
            None => Ok(Changes::default()),
        };
        let room =
            self.services.state.check_room(Moment::TurnEnd).map_err(|refusal| refusal.message);
        if let Some(problem) = room.as_ref().err().or(changes.as_ref().err()) {
            match ending.reason {
                StopReason::Done => ending = Ending::error(problem),
                _ if ending.text == *problem => {}
                _ => ending.text += &format!("; also, {problem}"),
            }
        }
        let mut changes = changes.unwrap_or_else(|_| Changes::unknown());
        vigil.review(&mut self.log, &changes).await;
        changes.unrestorable.splice(..0, left);
        if background && self.runtime.is_some() {
            drop(seat);
            self.begin_background(&options, between_turns).await;
        }
        self.log.finish(ending, tally, changes).await
    }

    /// Journals a turn that was ended elsewhere.
    pub async fn skip(&mut self, options: &Options) -> Result<(), journal::Error> {
        self.log.begin(events::started(&self.workdir, options, Action::Run, &[]), "");
        let ending = Ending::new(StopReason::Interrupted, "the turn did not run on this runner");
        self.log.finish(ending, Tally::default(), Changes::default()).await
    }

    /// Readies the sandbox for a later turn, so that it writes nothing after `done` unless the
    /// session asked for that. If this returns false, it has to be stopped.
    async fn park(&mut self, driven: &Driven, background: bool) -> bool {
        let wanted = driven.settled && self.stay_warm.load(Ordering::Relaxed);
        let Some(runtime) = self.runtime.as_mut().filter(|_| wanted) else { return false };
        if !background && runtime.sandbox.control().pause().await.is_err() {
            return false;
        }
        if background {
            runtime.egress.end_turn();
        } else {
            runtime.egress.shut().await;
        }
        runtime.write_back_git_logs().await;
        true
    }

    async fn net_changes(
        &mut self,
        recording: Recording,
        action: Action,
    ) -> Result<Changes, String> {
        let mut outcome = self.finish(recording).await?;
        if action == Action::Run {
            self.note_held(&mut outcome);
        }
        let late = std::mem::take(&mut outcome.late);
        // The undo comes first, since the journal may have no room for the events.
        let changes = Changes::keep(&self.services, &self.session, self.log.turn(), outcome).await;
        for update in late {
            self.push_batched(update).await.map_err(|error| error.to_string())?;
        }
        Ok(changes)
    }

    /// Journals one of very many updates.
    pub async fn push_batched(&mut self, update: Update) -> Result<(), journal::Error> {
        self.log.push_update(update);
        if self.log.pending_events() >= UPDATE_BATCH { self.publish().await } else { Ok(()) }
    }
}

fn purpose(plan: &Plan, action: Action) -> Purpose {
    match action {
        // Its parent's visit covers what it writes.
        _ if plan.oversight.lineage.is_some() => Purpose::Read,
        _ if action.is_staged(&plan.options) => Purpose::Stage,
        Action::Run if plan.options.permissions != Some(Permissions::ReadOnly) => Purpose::Write,
        Action::Run | Action::Discard => Purpose::Read,
        Action::Undo { .. } | Action::Apply => Purpose::Restore,
    }
}

/// An undo in a stage writes through the overlay, which only a sandbox can mount.
fn needs_sandbox(plan: &Plan, action: Action) -> bool {
    action == Action::Run || action.is_staged(&plan.options)
}

/// Resolves when a running turn has to end.
pub async fn stopped(cancel: &CancellationToken, services: &Services) -> Ending {
    tokio::select! {
        biased;
        () = cancel.cancelled() => cancelled(),
        () = services.halting.cancelled() => interrupted(),
    }
}

pub fn cancelled() -> Ending {
    Ending::new(StopReason::Cancelled, "the turn was cancelled")
}

pub fn interrupted() -> Ending {
    Ending::new(StopReason::Interrupted, "the daemon stopped during the turn")
}

pub fn untracked(error: impl std::fmt::Display) -> Ending {
    Ending::error(format!("cannot track the workdir's files: {error}"))
}
