//! Lets a sandbox run between turns, under `--background` or for the runtime's own interface, and
//! records what it writes meanwhile.

use std::sync::atomic::Ordering;

use cavvy_files::{Recording, UndoOptions, Update};
use cavvy_sandbox::Access;

use super::leases::{WorkdirLease, WorkdirUse};
use super::worker::Worker;
use crate::blocking::blocking;
use crate::events::notice;
use crate::git_guard;
use crate::history::TurnChanges;
use crate::plan::{Plan, Settings};
use crate::request::Refusal;

/// The recording of what a sandbox writes between two turns.
pub struct Background {
    lease: Option<WorkdirLease>,
    /// The turn whose undo takes it back, which is the one before unless that is changed.
    pub(super) turn: u32,
    /// Absent if the workdir is read-only.
    recording: Option<Recording>,
    undo_options: UndoOptions,
}

impl Background {
    pub(super) fn release_lease(&mut self) {
        self.lease = None;
    }
}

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
            if writes { Some(self.open_writes(undo_options.clone()).await) } else { None };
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
            background.recording = Some(self.open_writes(undo_options).await);
        }
        self.background = Some(background);
    }

    async fn open_writes(&mut self, undo_options: UndoOptions) -> Recording {
        let mut recording = self.files().begin_alone(self.workdir.as_ref(), undo_options);
        if let Some(runtime) = &self.runtime {
            match recording.ready().await {
                Ok(recorder) => runtime.writes.open(vec![recorder]),
                Err(error) => {
                    tracing::warn!(
                        session = &*self.session,
                        "writes wait for the next turn: {error}"
                    )
                }
            }
        }
        recording
    }

    /// Makes further writes wait. Returns whether it has kept changes for the running turn.
    pub(super) async fn end_background(&mut self) -> bool {
        let mut is_changed = false;
        if let Some(Background { turn, recording: Some(recording), .. }) = self.background.take() {
            is_changed = self.keep_background(recording, turn).await && turn == self.log.turn();
        }
        self.git.is_between_turns.store(false, Ordering::SeqCst);
        is_changed
    }

    async fn keep_background(&mut self, recording: Recording, turn: u32) -> bool {
        let mut outcome = match self.finish_recording(recording).await {
            Ok(outcome) => outcome,
            Err(error) => {
                tracing::warn!(session = &*self.session, "{error}");
                return false;
            }
        };
        self.note_held(&mut outcome);
        for update in std::mem::take(&mut outcome.late) {
            if let (Update::Notice(it), Some(runtime)) = (update, &mut self.runtime) {
                runtime.notices.push(notice(it.code, it.message));
            }
        }
        TurnChanges::save_for_undo(&self.executor.files, &self.session, turn, outcome).await.any
    }
}
