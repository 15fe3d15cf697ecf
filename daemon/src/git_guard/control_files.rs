//! Detects changes to git's hooks and configuration by comparing them before and after a turn. It
//! is for Landlock isolation, which has no mounts to make them read-only.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use walkdir::WalkDir;
use walkdir::os::unix::MetadataExt;

use super::protected::{CONTROL_FILES, DATA_FOLDERS};
use super::{GitView, exists, list_some};

/// With more files than this, the turn is flagged whatever it did.
const MAX_FILES: usize = 50_000;
const MAX_NAMED: usize = 20;
/// The steps of a rebase can run commands, and the others name further stores of objects.
const CONTROL_FILES_IN_DATA: [&str; 3] =
    ["rebase-merge/git-rebase-todo", "objects/info/alternates", "objects/info/http-alternates"];
/// git rewrites these as it works, in the folder of a worktree or a submodule too.
const ROUTINE: [&str; 6] =
    ["HEAD", "ORIG_HEAD", "FETCH_HEAD", "COMMIT_EDITMSG", "index", "packed-refs"];

/// Each file's inode and change time (ctime), which no program can set.
type Stamps = BTreeMap<PathBuf, (u64, i64, i64)>;

/// The state of git's hooks and configuration when a turn began.
pub struct ControlFileSnapshot {
    roots: Vec<PathBuf>,
    before: Stamps,
    most: usize,
}

impl ControlFileSnapshot {
    pub fn of(view: &GitView) -> Self {
        let protected = &view.protected;
        let is_writable =
            |path: &&PathBuf| protected.writable.iter().any(|it| path.starts_with(it));
        let roots = protected.named.iter().chain(&protected.frozen).filter(is_writable);
        Self::up_to(MAX_FILES, roots.cloned().collect())
    }

    fn up_to(most: usize, roots: Vec<PathBuf>) -> Self {
        Self { before: stamps(&roots, most + 1), roots, most }
    }

    /// A warning for the user, if anything differs by now.
    pub fn review(self) -> Option<String> {
        let after = stamps(&self.roots, self.most + 1);
        let all = self.before.keys().chain(after.keys());
        let changed: BTreeSet<_> =
            all.filter(|path| self.before.get(*path) != after.get(*path)).collect();
        let (what, changed) = if after.len() > self.most {
            ("are too many files to tell whether they changed", self.roots.iter().collect())
        } else {
            ("changed", changed)
        };
        let named = list_some(changed.iter().map(|path| format!("{path:?}")), MAX_NAMED);
        (!named.is_empty()).then(|| {
            format!(
                "git's hooks or configuration {what} during the turn, and they run outside the \
                 sandbox; before you run git, inspect {named}"
            )
        })
    }
}

fn stamps(roots: &[PathBuf], most: usize) -> Stamps {
    let mut stamps = Stamps::new();
    let (mut starts, mut seen) = (roots.to_vec(), BTreeSet::new());
    while let Some(start) = starts.pop() {
        if !seen.insert(start.clone()) {
            continue;
        }
        let walk = WalkDir::new(&start).follow_root_links(false).into_iter();
        let walk = walk.filter_entry(|entry| entry.depth() == 0 || !is_data(entry.path(), &start));
        for entry in walk.flatten() {
            // The walk stops early only with a full map, which is how `review` detects that.
            if stamps.len() >= most {
                return stamps;
            }
            let Ok(found) = entry.metadata() else {
                stamps.insert(entry.into_path(), (0, 0, 0));
                continue;
            };
            if found.is_dir() {
                let inside = CONTROL_FILES_IN_DATA.map(|it| entry.path().join(it));
                starts.extend(inside.into_iter().filter(|it| exists(it)));
            }
            // A folder's time changes whenever git works in it, so only its files' times count.
            let time = if found.is_dir() { (0, 0) } else { (found.ctime(), found.ctime_nsec()) };
            stamps.insert(entry.into_path(), (found.ino(), time.0, time.1));
        }
    }
    stamps
}

/// Whether this is a part of a git folder that git does not obey.
fn is_data(path: &Path, start: &Path) -> bool {
    let Some(folder) = path.parent().filter(|it| it.join("HEAD").is_file()) else { return false };
    if folder == start && start.join("objects").is_dir() {
        return !super::has_name(path, &CONTROL_FILES);
    }
    super::has_name(path, &DATA_FOLDERS) || super::has_name(path, &ROUTINE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_more_files_than_the_limit_an_idle_turn_is_flagged() {
        let hooks = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(hooks.path().join("a/b")).unwrap();
        let is_flagged =
            |most| ControlFileSnapshot::up_to(most, vec![hooks.path().into()]).review().is_some();
        assert_eq!([3, 2].map(is_flagged), [false, true]);
    }

    #[test]
    fn a_root_inside_another_does_not_hide_that_there_are_too_many() {
        let hooks = tempfile::tempdir().unwrap();
        for name in ["a/x/y", "b/x/y"] {
            std::fs::create_dir_all(hooks.path().join(name)).unwrap();
        }
        // The listing has one of the two first.
        for inner in ["a", "b"] {
            let roots = vec![hooks.path().to_owned(), hooks.path().join(inner)];
            let is_flagged =
                |most| ControlFileSnapshot::up_to(most, roots.clone()).review().is_some();
            assert_eq!([7, 6].map(is_flagged), [false, true], "{inner}");
        }
    }
}
