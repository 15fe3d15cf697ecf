//! Turns and undos as the daemon runs them: each is recorded and kept.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use cavvy_files::{Error, Force, Limits, Restore, RestoreRoot, Restored, Scope};

use crate::fixture::{Fixture, Snapshot, finish, names, snapshot};

/// The files, and the modes of the folders.
pub type Tree = (Snapshot, BTreeMap<PathBuf, u32>);

/// Files of more than 1,000 bytes are large: they are kept whole, and never read for a diff.
pub fn small_store() -> Limits {
    Limits { file_bytes: 1000, ..Limits::default() }
}

/// Asks to stop after this many polls.
pub fn after(polls: usize) -> impl Fn() -> bool + Send + 'static {
    let seen = AtomicUsize::new(0);
    move || seen.fetch_add(1, Ordering::Relaxed) >= polls
}

/// `!` marks a conflict, and `?` an unrestorable step.
pub fn steps(plan: &Restore) -> Vec<String> {
    let line = |step: &cavvy_files::Step| {
        let marks = [(step.conflict.is_some(), "!"), (step.unrestorable, "?")];
        let marks: String = marks.iter().filter(|mark| mark.0).map(|mark| mark.1).collect();
        format!("{:?}{marks} {}", step.kind, step.path.display())
    };
    plan.steps().iter().map(line).collect()
}

pub fn left(restored: &Restored) -> Vec<&str> {
    names(&restored.left)
}

impl Fixture {
    pub async fn plan(&self, turn: u32) -> Restore {
        self.files
            .plan_undo("s", &[turn], RestoreRoot::Path(self.work.clone()), None)
            .await
            .unwrap()
    }

    /// Takes a turn back, and keeps that as the next one.
    pub async fn undo(&self, turn: u32, force: Force) -> Result<Restored, Error> {
        self.run(self.plan(turn).await, turn + 1, force, || false).await
    }

    /// Runs a plan, and keeps that as this turn.
    pub async fn run(
        &self,
        plan: Restore,
        turn: u32,
        force: Force,
        stop: impl Fn() -> bool + Send + 'static,
    ) -> Result<Restored, Error> {
        let mut recording = self.files.begin_restore(&self.work, Scope::Default);
        let result = plan.run(force, recording.ready().await.unwrap(), stop).await;
        self.keep(turn, finish(recording).await).await;
        result
    }

    /// Undoes turn 1, which must give the first tree, and then that undo.
    pub async fn undo_and_redo(&self, first: Tree) {
        for (turn, tree) in [(1, first), (2, self.tree())] {
            assert_eq!(self.undo(turn, Force::No).await.unwrap(), Restored::default());
            assert_eq!(self.tree(), tree, "undoing turn {turn}");
        }
    }

    pub fn tree(&self) -> Tree {
        let (mut modes, mut folders) = (BTreeMap::new(), vec![self.work.clone()]);
        while let Some(folder) = folders.pop() {
            modes.insert(folder.clone(), folder.metadata().unwrap().mode());
            let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
            folders.extend(entries.filter(|e| e.file_type().unwrap().is_dir()).map(|e| e.path()));
        }
        (snapshot(&self.work), modes)
    }
}
