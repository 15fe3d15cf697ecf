//! Gives changes their diffs, within an allowance, and puts an outcome together.

use std::time::Duration;

use tokio::time::Instant;

use crate::ledger::{Delta, Ledger};
use crate::store::Store;
use crate::tree::as_path;
use crate::{Change, Diff, Omitted, Outcome, Secrets, Shared, diff};

/// The allowance for all the diffs of one outcome.
const MAX_BYTES: usize = 32 << 20;
const MAX_TIME: Duration = Duration::from_secs(20);

/// The net result of a recording, without diffs.
pub struct Summary {
    pub ledger: Ledger,
    pub skipped: Vec<Vec<u8>>,
}

pub struct Renderer<'a> {
    store: &'a Store,
    secrets: &'a Secrets,
    bytes_left: usize,
    deadline: Instant,
}

impl Renderer<'_> {
    pub fn new(shared: &Shared) -> Renderer<'_> {
        Renderer {
            store: &shared.store,
            secrets: &shared.hidden.secrets,
            bytes_left: MAX_BYTES,
            deadline: Instant::now() + MAX_TIME,
        }
    }

    pub fn outcome(&mut self, summary: Summary) -> Outcome {
        Outcome {
            late: Vec::new(),
            folders: summary.ledger.folders(),
            files: summary
                .ledger
                .into_sorted()
                .into_iter()
                .map(|delta| self.change(&delta))
                .collect(),
            skipped: summary.skipped.iter().map(|path| as_path(path).into()).collect(),
        }
    }

    pub fn change(&mut self, delta: &Delta) -> Change {
        let (before, after, latest) = (delta.before.as_ref(), delta.after.as_ref(), delta.latest());
        let (before, after) = (before.map(|side| side.entry), after.map(|side| side.entry));
        let is_secret = self.is_secret(delta);
        let restorable = !is_secret
            && before.is_none_or(|before| {
                self.store.has(&before) || after.is_some_and(|after| after.same_content(&before))
            });
        let (mode, size) = (latest.entry.mode, latest.entry.size);
        let patch = if is_secret { Err(Omitted::Hidden) } else { self.patch(delta) };
        let diff = patch.map_or_else(Diff::Omitted, Diff::Text);
        Change {
            path: as_path(&latest.path).into(),
            kind: delta.kind(),
            mode,
            size,
            diff,
            before,
            after,
            restorable,
        }
    }

    /// Counts a diff that was made earlier against the allowance.
    pub fn charge(&mut self, change: &Change) {
        if let Diff::Text(text) = &change.diff {
            self.bytes_left = self.bytes_left.saturating_sub(text.len());
        }
    }

    /// A file may have been read before it was declared a secret.
    fn is_secret(&self, delta: &Delta) -> bool {
        let mut sides = delta.before.iter().chain(&delta.after);
        sides.any(|side| side.entry.is_secret() || self.secrets.has_file(&side.path))
    }

    fn is_spent(&self) -> bool {
        self.bytes_left == 0 || Instant::now() > self.deadline
    }

    fn patch(&mut self, delta: &Delta) -> Result<String, Omitted> {
        if self.is_spent() {
            return Err(Omitted::Limit);
        }
        let mut text = diff::patch(self.store, delta.before.as_ref(), delta.after.as_ref())?;
        let left = self.bytes_left.checked_sub(text.len());
        self.bytes_left = left.unwrap_or(0);
        text.shrink_to_fit();
        left.map(|_| text).ok_or(Omitted::Limit)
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
        let renderer = Renderer::new(&files.shared);
        for (millis, is_spent) in [(20_000, false), (1, true)] {
            tokio::time::advance(Duration::from_millis(millis)).await;
            assert_eq!(renderer.is_spent(), is_spent);
        }
    }
}
