//! The sessions whose workdir the daemon has cloned for them.

use cavvy_proto::v1::SessionState;
use cavvy_sandbox::Isolation;

use super::Sessions;
use crate::blocking::blocking;
use crate::journal::{Action, PastTurn, Record};
use crate::plan::workdir;
use crate::request::{Caller, Options, Refusal, RepoUrl, SessionId, WorkdirPath};

impl Sessions {
    /// The record of a new session whose workdir is an empty folder of its own.
    pub(super) async fn record_for_clone(
        &self,
        id: SessionId,
        repo: String,
        named: Options,
        caller: Caller,
    ) -> Result<Record, Refusal> {
        let config = self.config();
        let folder = config.host.upload(&id).unwrap_or_default();
        let failed = |why: String| {
            Refusal::storage(format!(
                "cannot create {folder:?}: {why}; name another folder as `uploads` under [runner]"
            ))
        };
        let workdir = WorkdirPath::from_canonical(folder.clone());
        let workdir = workdir.ok_or_else(|| failed("its path is not UTF-8".into()))?;
        let mut record = Record { id, ..self.new_record(workdir, named, caller).await? };
        if config.host.isolation == Isolation::Namespaces {
            record.first_path = format!("/workspace/{}", repo.parse::<RepoUrl>()?.name());
        }
        record.options.repo = Some(repo);
        // If the daemon dies before the session is stored, its next start removes the folder.
        self.journal().mark_removed(record.id.clone()).await?;
        let path = folder.clone();
        let created = blocking(move || crate::state::empty_folder(&path)).await;
        created.map(|()| record).map_err(|error| failed(error.to_string()))
    }

    pub(super) fn is_clone(&self, record: &Record) -> bool {
        workdir::origin(&self.config(), record).is_some()
    }

    /// Whether its clone has changes that were neither pushed nor sent as a bundle.
    pub(super) async fn has_unpushed_changes(&self, record: &Record) -> Result<bool, Refusal> {
        if self.is_clone(record) {
            self.keep_background_changes(record).await?;
        }
        let has_changes =
            |it: &PastTurn| it.changed || self.data().files.has_turn(&record.id, it.turn);
        Ok(self.unpushed_turns(record).await?.iter().any(has_changes))
    }

    pub(super) async fn has_unpushed_undo(&self, record: &Record) -> Result<bool, Refusal> {
        let is_undo =
            |it: &PastTurn| matches!(it.action, Action::Undo { .. } | Action::Rewind { .. });
        Ok(self.unpushed_turns(record).await?.iter().any(is_undo))
    }

    /// A clone's turns since the last push or bundle that had all its work.
    async fn unpushed_turns(&self, record: &Record) -> Result<Vec<PastTurn>, Refusal> {
        if !self.is_clone(record) {
            return Ok(Vec::new());
        }
        let pushed = tokio::fs::read_to_string(self.state().pushed(&record.id)).await;
        let pushed: u32 = pushed.unwrap_or_default().parse().unwrap_or(0);
        let past = self.journal().past_turns(record.id.clone()).await?;
        Ok(past.into_iter().filter(|it| it.turn > pushed).collect())
    }

    /// Adds what a session's processes have written since its last turn to that turn, and says whether they
    /// may write more.
    pub(super) async fn keep_background_changes(&self, record: &Record) -> Result<bool, Refusal> {
        let Some(handle) = self.loaded(&record.id) else { return Ok(false) };
        handle.keep_background_changes().await?;
        let status = handle.status.borrow();
        let is_warm = status.state == SessionState::Warm;
        Ok(status.interface().is_some() || (is_warm && record.options.background == Some(true)))
    }

    /// Notes that the changes of the record's turns have another copy now.
    pub(super) async fn mark_pushed(&self, record: &Record) {
        let (file, turns) = (self.state().pushed(&record.id), record.turns.to_string());
        let save = move || {
            file.parent().map(crate::state::private_folder).transpose()?;
            crate::state::save(&file, turns.as_bytes())
        };
        if let Err(error) = blocking(save).await {
            tracing::warn!(session = &*record.id, "cannot record its push: {error}");
        }
    }
}
