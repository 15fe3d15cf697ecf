//! What earlier attempts at the same apply or undo have written. Merging an edit twice can double or drop lines.

use std::collections::HashMap;
use std::sync::Arc;

use crate::{FileState, Files, Shared};

/// The last write of each path by these attempts, as its states before and after.
pub struct Attempts(HashMap<Vec<u8>, [FileState; 2]>);

impl Files {
    /// A handle whose restores do not merge again what these kept turns have written. They are given by session
    /// and number, the earliest first.
    pub fn after_attempts(&self, turns: Vec<(String, u32)>) -> Files {
        let shared = Shared { attempts: turns.into(), ..Shared::clone(&self.shared) };
        Files { shared: Arc::new(shared), owner: Arc::clone(&self.owner) }
    }
}

impl Attempts {
    pub fn read(shared: &Shared) -> Attempts {
        let store = &shared.store;
        let kept = shared.attempts.iter().map(|(session, turn)| store.kept_turn(session, *turn));
        let writes = kept.flatten().flatten().filter_map(|edit| {
            Some((edit.path, [edit.before?, edit.after?].map(|it| store.resolve(it))))
        });
        Attempts(writes.collect())
    }

    /// The write to a path, unless the `expected` state was taken after it.
    pub fn write(&self, path: &[u8], expected: &FileState) -> Option<[FileState; 2]> {
        let is_later = |[_, after]: &[FileState; 2]| {
            after.ctime >= expected.ctime && !after.same_version(expected)
        };
        self.0.get(path).copied().filter(is_later)
    }
}
