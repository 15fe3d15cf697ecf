//! Lets a sandbox run between turns, under `--background` or for the runtime's own interface, and
//! records what it writes meanwhile.

use std::sync::atomic::Ordering;

use cavvy_files::{Recording, UndoOptions, Update};
use cavvy_sandbox::Access;

use super::leases::WorkdirUse;
use super::recovery::BetweenTurns;
use super::worker::{Background, Worker};
use crate::blocking::blocking;
use crate::events::notice;
use crate::git_guard;
use crate::history::TurnChanges;
use crate::plan::{Plan, Settings};
use crate::request::Refusal;
use crate::runtime::GitMonitor;

impl Worker {
    /// Starts the open interface while no turn runs, unless it is running with this plan already.
    pub async fn start_interface(&mut self, plan: &mut Plan) -> Result<(), Refusal> {
        // A stage is mounted only for a turn, because the folder under it may change.
        if std::mem::take(&mut plan.launch.staged) {
            plan.launch.spec.workdir.access = Access::ReadOnly;
        }
        self.ensure_runtime(plan).await?;
        if let Some(runtime) = self.runtime.as_mut().filter(|_| self.background.is_none()) {
            runtime.egress.begin_turn();
            runtime.egress.end_turn();
            let writes = plan.launch.spec.workdir.access == Access::Writable;
            self.begin_background(&plan.settings, writes, None, self.log.finished.max(1)).await;
        }
        Ok(())
    }

    /// Resumes a sandbox that was paused so that git's folder could be checked, or else stops it.
    pub(super) async fn resume_after_git_check(&mut self) {
        let Some(runtime) = &self.runtime else { return };
        let protections = runtime.protections.clone();
        if !protections.git.can_commit() {
            return;
        }
        let is_safe = blocking(move || git_guard::is_out_of_reach(&protections.git)).await;
        if !is_safe || runtime.sandbox.control().resume().await.is_err() {
            self.stop_runtime().await;
        }
    }

    /// Lets the sandbox go on writing, and counts that for `turn`.
    pub(super) async fn begin_background(
        &mut self,
        settings: &Settings,
        writes: bool,
        workdir_use: Option<WorkdirUse>,
        turn: u32,
    ) {
        self.git.is_between_turns.store(true, Ordering::SeqCst);
        let lease = workdir_use.map(|workdir_use| self.lease(workdir_use));
        let undo_options = self.undo_options(settings);
        let recording =
            if writes { Some(self.open_writes(undo_options.clone(), turn).await) } else { None };
        self.background = Some(Background { lease, turn, recording, undo_options });
    }

    /// Adds what the sandbox has written so far to its turn, and lets it go on writing.
    pub async fn keep_background_changes(&mut self) {
        let Some(mut background) = self.background.take() else { return };
        if let Some(recording) = background.recording.take() {
            self.keep_background(recording, background.turn).await;
            let held =
                self.runtime.as_ref().map(|runtime| runtime.held.clone()).unwrap_or_default();
            let undo_options = UndoOptions { held, ..background.undo_options.clone() };
            background.recording = Some(self.open_writes(undo_options, background.turn).await);
        }
        self.background = Some(background);
    }

    async fn open_writes(
        &mut self,
        undo_options: UndoOptions,
        turn: u32,
    ) -> (Recording, GitMonitor) {
        let protections = self.runtime.as_ref().map(|runtime| runtime.protections.clone());
        let git_monitor = GitMonitor::between_turns(protections, self.git.clone()).await;
        let mut recording = self.files().begin_alone(self.workdir.as_ref(), undo_options);
        let file = self.executor.state.between_turns(&self.session);
        let ready = async {
            let (recorder, bookmark) = recording.ready_to_recover().await?;
            blocking(move || BetweenTurns { turn, bookmark }.save(&file)).await?;
            anyhow::Ok(recorder)
        };
        match (ready.await, &self.runtime) {
            (Ok(recorder), Some(runtime)) => runtime.writes.open(vec![recorder]),
            (Ok(_), None) => {}
            (Err(error), _) => {
                tracing::warn!(session = &*self.session, "writes wait for the next turn: {error}");
            }
        }
        (recording, git_monitor)
    }

    /// Makes further writes wait, and keeps those so far for undo.
    pub(super) async fn end_background(&mut self) {
        if let Some(Background { turn, recording: Some(recording), .. }) = self.background.take() {
            self.keep_background(recording, turn).await;
        }
        self.git.is_between_turns.store(false, Ordering::SeqCst);
    }

    async fn keep_background(
        &mut self,
        (recording, git_monitor): (Recording, GitMonitor),
        turn: u32,
    ) {
        let mut outcome = match self.finish_recording(recording).await {
            Ok(outcome) => outcome,
            Err(error) => return tracing::warn!(session = &*self.session, "{error}"),
        };
        self.note_held(&mut outcome);
        let late = std::mem::take(&mut outcome.late).into_iter();
        let mut notices: Vec<_> = late
            .filter_map(|update| match update {
                Update::Notice(it) => Some((it.code, it.message)),
                Update::Change(_) | Update::Ready(_) => None,
            })
            .collect();
        let changes =
            TurnChanges::save_for_undo(&self.executor.files, &self.session, turn, outcome).await;
        let file = self.executor.state.between_turns(&self.session);
        let _ = blocking(move || std::fs::remove_file(file)).await;
        notices.extend(git_monitor.review(&changes).await);
        for (code, message) in notices {
            // There may be no next turn.
            tracing::warn!(session = &*self.session, "{message}");
            if let (None, Some(link)) = (&self.runtime, &self.status.borrow().last_interface) {
                link.terminal.show(&format!("cavvy: {message}"));
            }
            self.notices.push(notice(code, message));
        }
    }
}
