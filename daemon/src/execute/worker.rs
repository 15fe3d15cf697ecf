//! The state that passes from each of a session's turns to the next: its event log and its runtime.

use std::path::PathBuf;
use std::sync::Arc;

use cavvy_files::{ChangedFile, Files, Outcome, Recording, UndoOptions, Update};
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{SessionState, StopReason};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::leases::{WorkdirLease, WorkdirUse};
use super::{Executor, Status};
use crate::blocking::blocking;
use crate::events::notice;
use crate::git_guard::GitActivity;
use crate::history::{EventLog, checkpoint};
use crate::journal::{self, Action, Conversation};
use crate::plan::{Plan, Settings};
use crate::request::{Refusal, SessionId, WorkdirPath};
use crate::runtime::{GitMonitor, Protections, Runtime};
use crate::turn::{Ending, Tally};

/// How many events one write holds when many changes wait to be reported.
const UPDATE_BATCH: usize = 1024;

/// A session's event log and runtime. The session's actor owns it between turns, and lends it to
/// each.
pub struct Worker {
    pub executor: Arc<Executor>,
    pub session: SessionId,
    pub workdir: WorkdirPath,
    pub log: EventLog,
    pub runtime: Option<Runtime>,
    pub git: Arc<GitActivity>,
    /// Held while the runtime's processes go on writing between turns.
    pub background: Option<Background>,
    /// What the next turn has to tell of the time before it.
    pub notices: Vec<Kind>,
    pub status: watch::Sender<Status>,
}

/// The recording of what a sandbox writes between two turns.
pub struct Background {
    pub(super) lease: Option<WorkdirLease>,
    /// The turn whose undo takes it back.
    pub(super) turn: u32,
    /// Absent if the workdir is read-only.
    pub(super) recording: Option<(Recording, GitMonitor)>,
    pub(super) undo_options: UndoOptions,
}

impl Worker {
    /// Makes sure that there is a sandbox for this plan, with the runtime started in it.
    pub async fn ensure_runtime(&mut self, plan: &Plan) -> Result<(), Refusal> {
        let launch = &plan.launch;
        let protections =
            Protections::inspect(&self.executor.launcher, &self.session, launch).await?;
        let interface = launch.agent.as_ref().and(self.status.borrow().interface().cloned());
        if let Some(runtime) = &mut self.runtime
            && runtime.interface == interface
            && runtime.is_reusable_for(launch, &protections)
        {
            return Ok(());
        }
        // A staged session restarts for every turn, as its user knows.
        if self.has_interface()
            && interface.is_some()
            && !plan.settings.options().staged.unwrap_or(false)
        {
            let message = "the interface has restarted in a new sandbox, and the old one's processes have \
                           ended, because its options, instructions, secrets or git's settings changed";
            self.notices.push(notice("interface_restarted", message));
        }
        self.stop_runtime().await;
        let known = self.log.conversation.clone();
        let chosen =
            plan.conversation.clone().filter(|id| known.as_ref().is_none_or(|it| it.id != *id));
        let mut resume = chosen.clone().map(|id| Conversation { id, established: false }).or(known);
        if let Some((agent, Conversation { id, established: false })) =
            launch.agent.as_ref().zip(resume.clone())
        {
            // The earlier turns may all have ended before the runtime stored anything.
            let (harness, folder) =
                (agent.harness.clone(), self.executor.state.conversation(&self.session));
            let holds = move |name: &str| harness.driver.holds_conversation(name, &id);
            if !blocking(move || checkpoint::has_file(&folder, holds)).await {
                resume = None;
            }
        }
        let anew = launch.agent.is_some()
            && resume.is_none()
            && chosen.is_none()
            && self.log.finished > 0
            && self.log.last_stop != StopReason::Denied
            && !self.was_rewound().await;
        let resume = resume.map(|conversation| conversation.id);
        let (launcher, session) = (&self.executor.launcher, &self.session);
        let mut runtime = Runtime::start(
            launcher,
            session,
            launch.clone(),
            protections,
            self.git.clone(),
            resume,
            interface,
        )
        .await?;
        let message = "the earlier turns ended before the runtime had stored them, so the agent knows nothing of their prompts";
        runtime.notices.extend(anew.then(|| notice("new_conversation", message)));
        // A turn may have to start its runtime a second time.
        if self.status.borrow().state == SessionState::Running {
            runtime.open_network(plan);
        }
        self.runtime = Some(runtime);
        Ok(())
    }

    /// Whether the conversation has been taken back since the runtime last worked.
    async fn was_rewound(&self) -> bool {
        let past = self.executor.journal.past_turns(self.session.clone()).await.unwrap_or_default();
        let mut since = past.iter().rev().take_while(|it| !it.action.uses_runtime());
        since.any(|it| matches!(it.action, Action::Rewind { conversation: true, .. }))
    }

    pub async fn stop_runtime(&mut self) {
        if let Some(runtime) = self.runtime.take()
            && let Err(error) = runtime.stop().await
        {
            tracing::error!(session = &*self.session, "{error}");
        }
        self.end_background().await;
    }

    pub fn has_interface(&self) -> bool {
        self.runtime.as_ref().is_some_and(|runtime| runtime.interface.is_some())
    }

    /// Starts to record what the sandbox changes.
    pub fn record(&self, plan: &Plan) -> Recording {
        let (files, workdir, undo_options) =
            (self.files(), self.workdir.as_ref(), self.undo_options(&plan.settings));
        if plan.launch.staged {
            files.stage(&self.executor.state.stage(&self.session), workdir).begin(undo_options)
        } else {
            files.begin(workdir, undo_options)
        }
    }

    pub(super) fn files(&self) -> Files {
        let secrets =
            self.runtime.as_ref().map(|runtime| runtime.protections.hidden.secrets.clone());
        self.executor.files.hiding(secrets.unwrap_or_default())
    }

    pub fn undo_options(&self, settings: &Settings) -> UndoOptions {
        UndoOptions {
            scope: settings.scope,
            exempt: settings.no_undo.clone(),
            held: self.runtime.as_ref().map(|runtime| runtime.held.clone()).unwrap_or_default(),
            has_writers: cavvy_sandbox::has_writers,
        }
    }

    pub(super) fn note_held(&mut self, outcome: &mut Outcome) {
        if let Some(runtime) = &mut self.runtime {
            runtime.held = std::mem::take(&mut outcome.held);
        }
    }

    pub(super) async fn finish_recording(
        &mut self,
        recording: Recording,
    ) -> Result<Outcome, String> {
        self.runtime.iter().for_each(|runtime| runtime.writes.close());
        recording.finish().await.map_err(|error| Ending::untracked(error).text)
    }

    pub(super) async fn advance_bases(
        &self,
        rebased: Vec<ChangedFile>,
    ) -> Result<(), cavvy_files::Error> {
        if rebased.is_empty() {
            return Ok(());
        }
        self.executor.launcher.stage(&self.session, self.workdir.as_ref()).rebased(rebased).await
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

    pub(super) fn lease(&mut self, workdir_use: WorkdirUse) -> WorkdirLease {
        // The session's background lease is released first, so that it does not count as
        // overlapping.
        self.background.iter_mut().for_each(|background| background.lease = None);
        self.executor.leases.acquire(self.workdir.as_ref(), workdir_use)
    }

    /// Adds a file update, and commits only once a batch is full.
    pub async fn push_batched(&mut self, update: Update) -> Result<(), journal::Error> {
        self.log.push_update(update);
        if self.log.pending_events() >= UPDATE_BATCH { self.publish().await } else { Ok(()) }
    }
}

/// Resolves when a running turn has to end.
pub async fn stopped(cancel: &CancellationToken, executor: &Executor) -> Ending {
    tokio::select! {
        biased;
        () = cancel.cancelled() => Ending::cancelled(),
        () = executor.shutdown.halting.cancelled() => Ending::interrupted(),
    }
}

/// How a turn ended, before its file changes are listed.
#[derive(Default)]
pub struct TurnResult {
    pub ending: Ending,
    pub tally: Tally,
    /// Absent if nothing can have changed the workdir.
    pub recording: Option<Recording>,
    /// The files that an undo or an apply could not change.
    pub left: Vec<PathBuf>,
    /// The files whose changes a rebase has brought into the stage.
    pub rebased: Vec<ChangedFile>,
    /// Whether the runtime finished its work cleanly, and so can be kept for another turn.
    pub is_reusable: bool,
}
