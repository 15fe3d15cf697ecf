//! Gives changes their diffs, within an allowance, and puts an outcome together.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use cavvy_beneath::paths::as_path;
use tokio::time::Instant;

use crate::class::Class;
use crate::contents::Contents;
use crate::credentials::DiffFilter;
use crate::file_state::{alike, file};
use crate::net_edits::{Delta, Side, replayable};
use crate::store::log::Log;
use crate::store::turns::TurnEdit;
use crate::{Change, Diff, FileState, FolderCount, Omitted, Outcome, Secrets, Shared, diff};

/// The allowance for all the diffs of one outcome.
const MAX_BYTES: usize = 32 << 20;
const MAX_TIME: Duration = Duration::from_secs(20);

/// The net result of a recording, without diffs.
#[derive(Default)]
pub struct Summary {
    pub edits: Vec<TurnEdit>,
    pub counts: Vec<FolderCount>,
    pub skipped: Vec<Vec<u8>>,
    pub outside: Vec<Vec<u8>>,
    pub held: Vec<Vec<u8>>,
    /// What an undo needs and the store lacks is still in the folder under a stage.
    pub is_staged: bool,
    pub log: Option<Log>,
}

/// Makes the diffs of changes, until its allowance of bytes or time is spent.
pub struct Renderer<'a> {
    contents: Contents<'a>,
    secrets: &'a Secrets,
    credentials: DiffFilter,
    bytes_left: usize,
    deadline: Instant,
}

impl<'a> Renderer<'a> {
    /// Contents that the store lacks are looked for in `folders`.
    pub fn new(shared: &'a Shared, folders: &[PathBuf]) -> Renderer<'a> {
        Renderer {
            contents: Contents::new(&shared.store, folders),
            secrets: &shared.hidden.secrets,
            credentials: DiffFilter::new(folders),
            bytes_left: MAX_BYTES,
            deadline: Instant::now() + MAX_TIME,
        }
    }

    pub fn outcome(&mut self, summary: Summary) -> Outcome {
        let listed = || summary.edits.iter().filter(|edit| edit.class == Class::Ordinary);
        let mut deltas = replayable(listed().map(|it| (it.path.clone(), (it.before, it.after))));
        // Of these, only the owner or the extended attributes changed.
        for edit in listed().filter(|edit| alike(edit.before, edit.after)) {
            let side = |entry| file(entry).map(|entry| Side { path: edit.path.clone(), entry });
            let (before, after) = (side(edit.before), side(edit.after));
            deltas.extend(after.is_some().then_some(Delta { before, after }));
        }
        deltas.sort_unstable_by(|a, b| a.latest().path.cmp(&b.latest().path));
        let paths = |paths: &[Vec<u8>]| paths.iter().map(|path| as_path(path).into()).collect();
        let mut files: Vec<_> = deltas.into_iter().map(|delta| self.change(&delta)).collect();
        files.shrink_to_fit();
        Outcome {
            late: Vec::new(),
            files,
            folders: summary.counts,
            skipped: paths(&summary.skipped),
            outside: paths(&summary.outside),
            unrestorable: self.unrestorable(&summary.edits, summary.is_staged),
            held: paths(&summary.held),
            contested: summary.edits.iter().any(|edit| edit.contested),
            unattributed: false,
            edits: summary.edits,
            logs: summary.log.into_iter().collect(),
        }
    }

    pub fn change(&mut self, delta: &Delta) -> Change {
        let patch =
            if delta.is_secret(self.secrets) { Err(Omitted::Hidden) } else { self.patch(delta) };
        change(delta, patch.map_or_else(Diff::Omitted, Diff::Text))
    }

    fn unrestorable(&self, edits: &[TurnEdit], is_staged: bool) -> Vec<PathBuf> {
        let moved: HashSet<_> =
            edits.iter().filter_map(|edit| edit.after?.content.stamp()).collect();
        let is_lost = |edit: &&TurnEdit| {
            let is_at_hand = |before: FileState| {
                before.is_folder()
                    || is_staged
                    || self.contents.store.has(&before)
                    || before.content.stamp().is_some_and(|stamp| moved.contains(&stamp))
                    || edit.after.is_some_and(|after| {
                        before.has_grown_into(&after) || before.same_content(&after)
                    })
            };
            let is_secret = [edit.before, edit.after].iter().flatten().any(FileState::is_secret);
            edit.undone
                && (is_secret
                    || self.secrets.has_file(&edit.path)
                    || !edit.before.is_none_or(is_at_hand))
        };
        edits.iter().filter(is_lost).map(|edit| as_path(&edit.path).into()).collect()
    }

    /// Counts a diff that was made earlier against the allowance.
    pub fn charge(&mut self, change: &Change) {
        if let Diff::Text(text) = &change.diff {
            self.bytes_left = self.bytes_left.saturating_sub(text.len());
        }
    }

    fn is_spent(&self) -> bool {
        self.bytes_left == 0 || Instant::now() > self.deadline
    }

    fn patch(&mut self, delta: &Delta) -> Result<String, Omitted> {
        if self.is_spent() {
            return Err(Omitted::Limit);
        } else if self.credentials.withholds(&self.contents, delta) {
            return Err(Omitted::Hidden);
        }
        let mut text = diff::patch(&self.contents, delta.before.as_ref(), delta.after.as_ref())?;
        let left = self.bytes_left.checked_sub(text.len());
        self.bytes_left = left.unwrap_or(0);
        text.shrink_to_fit();
        left.map(|_| text).ok_or(Omitted::Limit)
    }
}

pub fn change(delta: &Delta, diff: Diff) -> Change {
    let latest = delta.latest();
    let [before, after] =
        [&delta.before, &delta.after].map(|side| side.as_ref().map(|it| it.entry.into()));
    Change {
        path: as_path(&latest.path).into(),
        kind: delta.kind(),
        mode: latest.entry.mode,
        size: latest.entry.size,
        diff,
        before,
        after,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Files, Limits};

    #[tokio::test(start_paused = true)]
    async fn the_diffs_of_an_outcome_may_take_20_seconds() {
        let store = tempfile::tempdir().unwrap();
        let files = Files::open(store.path(), Vec::new(), Limits::default()).unwrap();
        let renderer = Renderer::new(&files.shared, &[]);
        for (millis, is_spent) in [(20_000, false), (1, true)] {
            tokio::time::advance(Duration::from_millis(millis)).await;
            assert_eq!(renderer.is_spent(), is_spent);
        }
    }
}
