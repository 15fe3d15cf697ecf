//! Runs git's protection around one turn, and warns before `done` of what it could not prevent.

use std::sync::Arc;
use std::time::SystemTime;

use cavvy_files::Outcome;
use cavvy_proto::v1::StopReason;

use super::protections::Protections;
use crate::blocking::blocking;
use crate::events::notice;
use crate::git_guard::{self, ControlFileSnapshot, GitActivity, GitTurn};
use crate::history::{EventLog, TurnChanges};
use crate::turn::Ending;

const MAX_NAMED: usize = 20;

/// One turn's checks on git's hooks and configuration.
pub struct GitMonitor {
    protections: Option<Arc<Protections>>,
    activity: Arc<GitActivity>,
    staged: bool,
    began: SystemTime,
    exposed: Option<ControlFileSnapshot>,
    turn: Option<GitTurn>,
}

impl GitMonitor {
    /// Without a sandbox there is nothing to check. Nothing may be running in it yet.
    pub async fn begin(
        protections: Option<Arc<Protections>>,
        activity: Arc<GitActivity>,
        staged: bool,
    ) -> Result<Self, Ending> {
        let mut turn = None;
        if let Some(protections) = protections.clone().filter(|it| it.git.can_commit()) {
            let activity = activity.clone();
            turn = blocking(move || GitTurn::begin(&protections.git, &activity))
                .await
                .map_err(|error| Ending::error(format!("cannot take stock of .git: {error}")))?;
        }
        Ok(Self { staged, turn, ..Self::between_turns(protections, activity).await })
    }

    /// For a sandbox that runs while git's folder is read-only, and so needs only the review.
    pub async fn between_turns(
        protections: Option<Arc<Protections>>,
        activity: Arc<GitActivity>,
    ) -> Self {
        let (began, mut exposed) = (SystemTime::now(), None);
        if let Some(protections) = protections.clone().filter(|protections| protections.exposed) {
            exposed = Some(blocking(move || ControlFileSnapshot::of(&protections.git)).await);
        }
        Self { protections, activity, staged: false, began, exposed, turn: None }
    }

    /// Cleans up the git folder, once the sandbox is dead or paused.
    pub async fn end(&mut self, log: &mut EventLog, ending: &mut Ending) {
        if let Some((turn, protections)) = self.turn.take().zip(self.protections.clone()) {
            let activity = self.activity.clone();
            let (notices, failure) = blocking(move || turn.end(&protections.git, &activity)).await;
            notices.into_iter().for_each(|(code, message)| log.push(notice(code, message)));
            match (failure, ending.reason) {
                (Some(failure), StopReason::Done | StopReason::Cancelled) => {
                    *ending = Ending::error(failure)
                }
                (Some(failure), _) => ending.text += &format!("; also, {failure}"),
                (None, _) => {}
            }
        }
        if let Some(message) = self.activity.end_turn() {
            log.push(notice("git_refused", message));
        }
    }

    /// Gives the notices of repositories that were not protected.
    pub async fn review(self, changes: &TurnChanges) -> Vec<(&'static str, String)> {
        let mut notices = Vec::new();
        let Self { protections: Some(protections), staged, began, exposed, .. } = self else {
            return notices;
        };
        if let Some(exposed) = exposed
            && let Some(message) = blocking(move || exposed.review()).await
        {
            notices.push(("git_unprotected", message));
        }
        let Outcome { files, folders, skipped, .. } = &changes.outcome;
        if !changes.any && skipped.is_empty() && !protections.git.can_commit() {
            return notices;
        }
        let files: Vec<_> = files.iter().map(|change| change.path.clone()).collect();
        // Between turns nothing scans the workdir, so only the counts tell of a nested `.git`.
        let skipped: Vec<_> = folders.iter().map(|it| &it.path).chain(skipped).cloned().collect();
        let changed = blocking(move || {
            let Protections { git, workdir, .. } = &*protections;
            git_guard::unprotected_changes(git, workdir, [&files, &skipped], began, staged)
        })
        .await;
        if !changed.is_empty() {
            let paths = changed.iter().map(|path| format!("{path:?}"));
            let message = format!(
                "the turn may have written a repository's hooks or configuration, which run outside the sandbox; \
                 before you use it, inspect {}",
                git_guard::list_some(paths, MAX_NAMED)
            );
            notices.push(("git_unprotected", message));
        }
        notices
    }
}
