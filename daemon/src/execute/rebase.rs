//! Merges the user's changes into a staged or uploaded session's files, and tells the agent of the
//! conflicts.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::Arc;

use cavvy_files::{ChangedFile, Files, Rebased, Restore, RestoreRoot};
use cavvy_proto::v1;
use cavvy_snapshot::MAX_REBASE_BYTES;

use super::worker::Worker;
use crate::request::Refusal;
use crate::text::sample;

/// How many files the note for the agent names.
const NAMED_FILES: usize = 200;
const LEFT: &str = "hidden, too large or no plain files";

/// What a rebase is about to do.
pub(super) struct Rebase {
    files: Arc<[ChangedFile]>,
    results: Vec<Rebased>,
    /// The files that stay conflicts.
    pub left: Vec<PathBuf>,
}

/// Checks the files that a client has sent.
pub fn changed_files(files: Vec<v1::ChangedFile>) -> Result<Arc<[ChangedFile]>, Refusal> {
    let parts = files.iter().flat_map(|it| it.base.iter().chain(&it.current).chain([&it.path]));
    if parts.map(Vec::len).sum::<usize>() > MAX_REBASE_BYTES {
        return Err(Refusal::invalid("the files of a rebase may have 3 MiB in all"));
    }
    let checked = |v1::ChangedFile { path, base, current, executable }| {
        if !cavvy_snapshot::is_allowed(&path) {
            let path = sample(&String::from_utf8_lossy(&path));
            return Err(Refusal::invalid(format!("{path} is not a path that an upload can have")));
        }
        let mode = if executable { 0o755 } else { 0o644 };
        Ok(ChangedFile { path: OsString::from_vec(path).into(), base, current, mode })
    };
    files.into_iter().map(checked).collect()
}

impl Rebase {
    /// Plans the writes to the session's files in `root`. A staged session has a sandbox by now, and
    /// an uploaded one has been `sent` the user's files.
    pub async fn plan(
        worker: &Worker,
        files: &Files,
        root: RestoreRoot,
        sent: Option<Arc<[ChangedFile]>>,
    ) -> Result<(Restore, Self), Refusal> {
        let (mut changed, mut left) = (sent.clone().unwrap_or_default(), Vec::new());
        if let Some(runtime) = worker.runtime.as_ref().filter(|_| sent.is_none()) {
            let workdir: &std::path::Path = worker.workdir.as_ref();
            let stage = files.stage(&worker.executor.state.stage(&worker.session), workdir);
            let (all, unread) = stage.changed_files().await?;
            let is_secret = |file: &ChangedFile| {
                runtime
                    .protections
                    .secrets()
                    .any(|secret| workdir.join(&file.path).starts_with(secret))
            };
            let (secrets, others): (Vec<_>, Vec<_>) = all.into_iter().partition(is_secret);
            left = unread.into_iter().chain(secrets.into_iter().map(|it| it.path)).collect();
            changed = others.into();
        }
        let (restore, results) = files.plan_rebase(root, changed.clone()).await?;
        let untaken = changed.iter().zip(&results).filter(|(_, result)| **result == Rebased::Left);
        left.extend(untaken.map(|(file, _)| file.path.clone()));
        // The client takes all that it has sent as merged.
        if let Some(first) = left.first().filter(|_| sent.is_some()) {
            return Err(Refusal::invalid(format!(
                "nothing was touched, because some of the session's files are {LEFT}, such as {first:?}"
            )));
        }
        Ok((restore, Self { files: changed, results, left }))
    }

    /// What the agent's next turn is told, if anything.
    pub fn note(&self) -> Option<String> {
        let line = |(file, result): (&ChangedFile, &Rebased)| {
            let what = match result {
                Rebased::Left => return None,
                Rebased::Merged => "merged without a conflict".into(),
                Rebased::Marked => "has conflicts. The user's lines follow `<<<<<<< workdir`, and yours end at `>>>>>>> session`. Keep what both sides meant, and remove the markers".into(),
                Rebased::DeletedByUser => "the user deleted it. Your version is still there; delete it unless it is needed".into(),
                Rebased::DeletedBySession => "you deleted or moved it, and the user changed it. The user's version is there now".into(),
                Rebased::Beside(other) => format!("it is not text. The user's version is in {other:?}; put the right one in place, and delete the other"),
            };
            Some((*result == Rebased::Merged, format!("\n  {:?}: {what}.", file.path)))
        };
        let mut lines: Vec<_> = self.files.iter().zip(&self.results).filter_map(line).collect();
        lines.sort_by_key(|(is_clean, _)| *is_clean);
        let named: String = lines.iter().take(NAMED_FILES).map(|(_, line)| &line[..]).collect();
        let more = if lines.len() > NAMED_FILES {
            "\n  There are more; search for the markers."
        } else {
            ""
        };
        (!lines.is_empty()).then(|| {
            format!("The user changed files that you changed too, and those changes are now merged into yours:{named}{more}\n")
        })
    }

    /// The text of the turn's `done`.
    pub fn summary(&self) -> String {
        let taken = self.results.iter().filter(|it| **it != Rebased::Left).count();
        let conflicts = taken - self.results.iter().filter(|it| **it == Rebased::Merged).count();
        let files = if taken == 1 { "file was" } else { "files were" };
        let done = format!(
            "{taken} {files} merged into the session's, {conflicts} with conflicts to resolve"
        );
        match &self.left[..] {
            [] => done,
            [first, ..] => format!(
                "{done}; {} stay conflicts, as they are {LEFT}, such as {first:?}",
                self.left.len()
            ),
        }
    }

    /// The paths whose bases become the user's versions.
    pub fn paths(&self) -> Vec<PathBuf> {
        let taken = self.files.iter().zip(&self.results).filter(|(_, it)| **it != Rebased::Left);
        taken.map(|(file, _)| file.path.clone()).collect()
    }

    /// The files that now have the user's changes. The `unwritten` paths changed while it ran.
    pub fn merged(&self, unwritten: &[PathBuf]) -> Vec<ChangedFile> {
        let is_merged = |(file, result): &(&ChangedFile, &Rebased)| match result {
            Rebased::Left => false,
            Rebased::Beside(other) => !unwritten.contains(other),
            Rebased::Merged
            | Rebased::Marked
            | Rebased::DeletedByUser
            | Rebased::DeletedBySession => !unwritten.contains(&file.path),
        };
        self.files
            .iter()
            .zip(&self.results)
            .filter(is_merged)
            .map(|(file, _)| file.clone())
            .collect()
    }
}
