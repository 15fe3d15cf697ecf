//! Sums up edits, and describes the result as creations, changes, deletions and renames. It does no I/O.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::sync::Arc;

use cavvy_beneath::paths::{as_path, split};

use crate::file_state::{Sides, alike, file};
use crate::rules::ScopeRules;
use crate::store::turns::TurnEdit;
use crate::{ChangeKind, Content, FileState, Secrets};

/// The net effect of a series of edits: the first and the last state of each edited path.
#[derive(Default)]
pub struct NetEdits(BTreeMap<Vec<u8>, Box<Sides>>);

/// A change to a file, before its diff is made. It has at least one side.
pub struct Delta {
    pub before: Option<Side>,
    pub after: Option<Side>,
}

/// A file's path and state, before or after a change.
pub struct Side {
    pub path: Vec<u8>,
    pub entry: FileState,
}

/// Selects the edits in the folders that one recording covers.
pub struct ScopeFilter {
    pub rules: Arc<ScopeRules>,
    /// The folder that was last asked about, and the answer.
    last: (Vec<u8>, bool),
}

impl NetEdits {
    pub fn add(&mut self, path: &[u8], before: Option<FileState>, after: Option<FileState>) {
        let sides = self.0.entry(path.to_vec()).or_insert_with(|| (before, None).into());
        sides.1 = after;
        if **sides == (None, None) {
            self.0.remove(path);
        }
    }

    pub fn append(&mut self, later: &NetEdits) {
        later.0.iter().for_each(|(path, sides)| self.add(path, sides.0, sides.1));
    }

    pub fn retain(&mut self, keep: impl Fn(&[u8], &Sides) -> bool) {
        self.0.retain(|path, sides| keep(path, sides));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether any edit is more than a new time or inode.
    pub fn has_changes(&self) -> bool {
        self.0.values().any(|sides| !alike(sides.0, sides.1))
    }

    pub fn paths(&self) -> impl Iterator<Item = &[u8]> {
        self.0.keys().map(Vec::as_slice)
    }

    /// One edit for each path that differs.
    pub fn into_edits(self) -> Vec<TurnEdit> {
        let changed = self.0.into_iter().filter(|(_, sides)| !alike(sides.0, sides.1));
        changed.map(|(path, sides)| TurnEdit::new(path, sides.0, sides.1)).collect()
    }

    /// The changes to files, in the order of their paths.
    pub fn into_sorted(self) -> Vec<Delta> {
        let mut deltas = self.into_replayable();
        deltas.sort_by(|a, b| a.latest().path.cmp(&b.latest().path));
        deltas
    }

    pub fn into_replayable(self) -> Vec<Delta> {
        replayable(self.0.into_iter().map(|(path, sides)| (path, *sides)))
    }
}

/// The changes to files, from one edit for each path. Those that free a path come first, since a folder may need it.
pub fn replayable(edits: impl Iterator<Item = (Vec<u8>, Sides)>) -> Vec<Delta> {
    let (mut gone, mut new, mut modified, mut renamed) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (path, (before, after)) in edits {
        let side = |entry| file(entry).map(|entry| Side { path: path.clone(), entry });
        match (side(before), side(after)) {
            _ if alike(before, after) => {}
            (before @ Some(_), after @ Some(_)) => modified.push(Delta { before, after }),
            (Some(before), None) => gone.push(Some(before)),
            (None, Some(after)) => new.push(Some(after)),
            (None, None) => {}
        }
    }
    pair(&mut gone, &mut new, &mut renamed, |entry| Some(entry.identity));
    pair(&mut gone, &mut new, &mut renamed, |entry| {
        Some(entry.content).filter(|content| {
            entry.size > 0 && !matches!(content, Content::Unknown | Content::Hidden)
        })
    });
    let deleted = gone.into_iter().flatten().map(|side| Delta { before: Some(side), after: None });
    let created = new.into_iter().flatten().map(|side| Delta { before: None, after: Some(side) });
    deleted.chain(renamed).chain(modified).chain(created).collect()
}

/// Makes a rename of each deletion and creation that have the same type and key.
fn pair<K: Hash + Eq>(
    gone: &mut [Option<Side>],
    new: &mut [Option<Side>],
    renamed: &mut Vec<Delta>,
    key: impl Fn(&FileState) -> Option<K>,
) {
    if new.is_empty() {
        return;
    }
    let key = |side: &Option<Side>| {
        side.as_ref()
            .and_then(|side| Some((side.entry.file_type().as_raw_mode(), key(&side.entry)?)))
    };
    let mut sources: HashMap<_, Vec<_>> = HashMap::new();
    for side in gone.iter_mut().rev() {
        if let Some(key) = key(side) {
            sources.entry(key).or_default().push(side);
        }
    }
    for side in new {
        if let Some(source) = key(side).and_then(|key| sources.get_mut(&key)?.pop()) {
            renamed.push(Delta { before: source.take(), after: side.take() });
        }
    }
}

impl Delta {
    pub fn kind(&self) -> ChangeKind {
        match (&self.before, &self.after) {
            (None, _) => ChangeKind::Created,
            (_, None) => ChangeKind::Deleted,
            (Some(before), Some(after)) if before.path == after.path => ChangeKind::Modified,
            (Some(before), Some(_)) => ChangeKind::Renamed { from: as_path(&before.path).into() },
        }
    }

    pub fn sides(&self) -> impl Iterator<Item = &Side> {
        self.before.iter().chain(&self.after)
    }

    /// Whether either side is a secret. A file may have been read before it was declared one.
    pub fn is_secret(&self, secrets: &Secrets) -> bool {
        self.sides().any(|side| side.entry.is_secret() || secrets.has_file(&side.path))
    }

    /// The side after the change, or for a deletion the one before.
    pub fn latest(&self) -> &Side {
        self.after.as_ref().or(self.before.as_ref()).expect("a delta has a side")
    }
}

impl ScopeFilter {
    pub fn new(rules: Arc<ScopeRules>) -> ScopeFilter {
        ScopeFilter { rules, last: (Vec::new(), true) }
    }

    pub fn admits(&mut self, path: &[u8], entry: Option<FileState>) -> bool {
        let folder =
            if entry.is_some_and(|entry| entry.is_folder()) { path } else { split(path).0 };
        if self.last.0 != folder {
            self.last = (folder.to_vec(), self.rules.covers(folder));
        }
        self.last.1
    }
}
