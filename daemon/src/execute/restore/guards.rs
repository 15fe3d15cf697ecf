//! Keeps a restore from repeating a merge, from going back to files that are gone, and from showing
//! secrets.

use cavvy_files::{Files, Step};
use cavvy_proto::v1::StopReason;
use cavvy_sandbox::Sandbox;

use super::{FileOperation, files_for, root};
use crate::blocking::blocking;
use crate::execute::{Executor, undo_target};
use crate::journal::{Action, PastTurn};
use crate::plan::Plan;
use crate::request::{Reason, Refusal};

impl FileOperation {
    /// A tracker that knows the earlier attempts at this operation, and the session's past turns.
    pub(super) async fn files(
        &self,
        executor: &Executor,
        plan: &Plan,
    ) -> Result<(Files, Vec<PastTurn>), Refusal> {
        let files = files_for(self.action, executor, &self.session, plan).await?;
        let past = executor.journal.past_turns(self.session.clone()).await?;
        let target = self.targets.last().map_or(0, |it| it.turn);
        let attempts = undo_target::attempts(&past, self.action, target, plan.launch.staged);
        let attempts = attempts.into_iter().map(|turn| (self.session.to_string(), turn));
        Ok((files.after_attempts(attempts.collect()), past))
    }

    /// Refuses steps that would make the next apply take the user's own changes back.
    pub(super) async fn check_rebases(
        &self,
        files: &Files,
        past: &[PastTurn],
        steps: &[Step],
    ) -> Result<(), Refusal> {
        let Some(first) = self.targets.first() else { return Ok(()) };
        let is_crossed = |it: &&PastTurn| {
            it.action == Action::Rebase
                && it.turn > first.turn
                && (it.changed || it.stop == StopReason::Done)
        };
        for PastTurn { turn, .. } in past.iter().filter(is_crossed) {
            if let Some(path) = files.first_against_rebase(&self.session, *turn, steps).await? {
                let message = format!(
                    "nothing was touched, because turn {turn} merged your own changes into {path:?}, \
                     and the next apply would take those back too; go back no further than turn \
                     {turn}, or leave the file out with `cavvy apply -- PATH…`"
                );
                return Err(Refusal::new(Reason::ChangesUnavailable, message));
            }
        }
        Ok(())
    }

    /// Refuses a rewind in a stage that has lost some of the files of that time.
    pub(super) async fn check_lost(
        &self,
        files: &Files,
        past: &[PastTurn],
        plan: &Plan,
        sandbox: Option<&Sandbox>,
    ) -> Result<(), Refusal> {
        let (Action::Rewind { to, .. }, true) = (self.action, plan.launch.staged) else {
            return Ok(());
        };
        let Some((turn, earlier)) = undo_target::dropped_since(past, to) else { return Ok(()) };
        let later = self.targets.iter().map(|it| it.turn).collect();
        let root = root(plan, sandbox).await?;
        let Some(path) = files.first_lost(&self.session, [earlier, later], root).await? else {
            return Ok(());
        };
        let message = format!(
            "{path:?} cannot be had back as turn {to} left it, because turn {turn} discarded staged \
             changes or undid their apply; choose turn {turn} or a later one"
        );
        Err(Refusal::new(Reason::ChangesUnavailable, message))
    }
}

/// Drops the hunks of the files that are hidden as secrets under any name, or all if the search fails.
pub(super) async fn withhold_secrets(steps: &mut [Step], executor: &Executor, plan: &Plan) {
    if steps.iter().all(|step| step.hunks.is_empty()) {
        return;
    }
    let (search, workdir) = (plan.launch.credentials.clone(), &plan.launch.spec.workdir.source);
    let (files, config, folder) = (executor.files.clone(), executor.config.get(), workdir.clone());
    let found = blocking(move || search.run(&files, &config, &folder)).await;
    for step in steps.iter_mut().filter(|step| !step.hunks.is_empty()) {
        let whole = workdir.join(&step.path);
        if !found.as_ref().is_ok_and(|it| it.paths().all(|secret| !whole.starts_with(secret))) {
            step.hunks.clear();
        }
    }
}
