//! Cleans up the writable part of a git folder after a turn, so that nothing in it makes the user's
//! git run a program or write outside the checkout.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use cavvy_files::GitIndex;
use rustix::fs::{self, AtFlags};
use tokio::time::Instant;

use super::protected::ProtectedPaths;
use super::quarantine::{TamperReport, in_parent, set_aside, with_access};
use super::repository::Repository;
use super::view::IndexFile;
use super::writable_since::changed;
use super::{exists, read, syntax};

/// The most files and folders that a git folder may hold.
const MAX_ENTRIES: usize = 5_000_000;
/// For all the indexes that a turn has left, and the paths that they expand to.
const MAX_INDEX_BYTES: usize = 512 << 20;
const MAX_INDEX_TIME: Duration = Duration::from_secs(30);
/// The lists of steps of an unfinished rebase, cherry-pick or revert.
const STEPS: [&str; 2] = ["rebase-merge/git-rebase-todo", "sequencer/todo"];
/// git runs any other strategy as a program.
const STRATEGIES: [&str; 6] = ["ort", "recursive", "resolve", "octopus", "ours", "subtree"];

type IsHarmless = fn(&str) -> bool;

/// The options and notes of unfinished commands.
const OPTIONS: [(&str, IsHarmless); 4] = [
    ("rebase-merge/strategy", |text| STRATEGIES.contains(&text.trim_end_matches('\n'))),
    ("sequencer/opts", |text| {
        syntax::parse(text).is_ok_and(|all| {
            all.iter().all(|it| it.key != "strategy" || STRATEGIES.contains(&it.text()))
        })
    }),
    // These can have a patch written outside the checkout.
    ("rebase-apply/apply-opt", |text| text.trim().is_empty()),
    // The next commit copies the files that this names, wherever they are, to `rr-cache`.
    ("MERGE_RR", str::is_empty),
];

/// The bytes and the time that are left for reading git indexes.
pub struct IndexBudget {
    bytes: usize,
    began: Instant,
}

impl IndexBudget {
    pub fn begin() -> Self {
        Self { bytes: MAX_INDEX_BYTES, began: Instant::now() }
    }

    pub fn read(&mut self, file: &Path, object_format: &str) -> Option<GitIndex> {
        let has_time = self.began.elapsed() < MAX_INDEX_TIME;
        has_time.then(|| GitIndex::read_within(file, object_format, &mut self.bytes))?
    }
}

/// The cleanup of a git folder after a turn. It records what was there before the turn, which is
/// the user's and stays.
pub struct GitCleanup {
    repository: Repository,
    object_format: String,
    before: Inventory,
    texts: HashMap<PathBuf, String>,
}

/// The files of a git folder that are compared before and after a turn.
#[derive(Default)]
struct Inventory {
    /// Symbolic links with their targets, and FIFOs.
    links_and_fifos: HashSet<(PathBuf, Option<PathBuf>)>,
    /// The index and its shared parts, each with the time of its last change.
    indexes: BTreeSet<(PathBuf, u64)>,
}

impl GitCleanup {
    pub fn begin(
        repository: &Repository,
        index: &IndexFile,
        protected: &ProtectedPaths,
    ) -> io::Result<Self> {
        let names = STEPS.into_iter().chain(OPTIONS.map(|(name, _)| name));
        let paths =
            names.flat_map(|name| [repository.folder.join(name), repository.common.join(name)]);
        Ok(Self {
            repository: repository.clone(),
            object_format: index.object_format.clone(),
            before: Inventory::take(repository, protected, MAX_ENTRIES)?,
            texts: paths.filter_map(|path| read(&path).ok().map(|text| (path, text))).collect(),
        })
    }

    pub fn is_git_folder(&self, path: &Path) -> bool {
        path == self.repository.folder || path == self.repository.common
    }

    /// Removes, renames or rewrites what is new since `begin` and could make git run a program.
    pub fn run(&self, protected: &ProtectedPaths, report: &mut TamperReport) -> io::Result<()> {
        let now = Inventory::take(&self.repository, protected, MAX_ENTRIES)?;
        // git writes through a link, to a file that could be a hook or a shell's profile.
        for (path, _) in now.links_and_fifos.difference(&self.before.links_and_fifos) {
            in_parent(protected, path, |folder, name| {
                Ok(fs::unlinkat(folder, name, AtFlags::empty())?)
            })?;
            report.add_notice(format!(
                "{path:?} was removed, because it had become a link or a FIFO during the turn"
            ));
        }
        let mut budget = IndexBudget::begin();
        for (path, _) in now.indexes.difference(&self.before.indexes) {
            let index = budget.read(path, &self.object_format);
            if !index.is_some_and(|index| index.paths().all(stays_in_checkout)) {
                set_aside(protected, path, report)?;
            }
        }
        // The main checkout's unfinished commands are within reach of a linked worktree.
        let Repository { folder, common, .. } = &self.repository;
        for folder in HashSet::from([folder, common]) {
            for name in STEPS {
                self.comment_out_exec(&folder.join(name), protected, report)?;
            }
            for (name, is_harmless) in OPTIONS {
                let path = folder.join(name);
                let is_safe =
                    |text: String| is_harmless(&text) || self.texts.get(&path) == Some(&text);
                if exists(&path) && !read(&path).is_ok_and(is_safe) {
                    set_aside(protected, &path, report)?;
                }
            }
        }
        Ok(())
    }

    /// Makes a comment of each new `exec`, so that the rebase can still be finished.
    fn comment_out_exec(
        &self,
        path: &Path,
        protected: &ProtectedPaths,
        report: &mut TamperReport,
    ) -> io::Result<()> {
        let text = match read(path) {
            Ok(text) => text,
            Err(_) if exists(path) => return set_aside(protected, path, report),
            Err(_) => return Ok(()),
        };
        let known: HashSet<_> = self.texts.get(path).iter().flat_map(|text| text.lines()).collect();
        let disarm = |line: &str| {
            let runs = ["x", "exec"].iter().any(|word| line.trim_start().starts_with(word));
            let is_new = !known.contains(line.trim_end_matches('\n'));
            format!("{}{line}", if runs && is_new { "# " } else { "" })
        };
        let safe: String = text.split_inclusive('\n').map(disarm).collect();
        if safe == text {
            return Ok(());
        }
        in_parent(protected, path, |folder, name| {
            fs::unlinkat(folder, name, AtFlags::empty())?;
            cavvy_beneath::create_file(folder, name.as_encoded_bytes(), 0o644)?
                .write_all(safe.as_bytes())
        })?;
        report.add_notice(format!(
            "the turn left `exec` steps in {path:?}, which were made comments"
        ));
        Ok(())
    }
}

impl Inventory {
    fn take(
        Repository { folder, common, top }: &Repository,
        protected: &ProtectedPaths,
        most: usize,
    ) -> io::Result<Self> {
        let (mut inventory, mut seen) = (Self::default(), 0);
        let mut waiting = Vec::from_iter(HashSet::from([folder.clone(), common.clone()]));
        while let Some(here) = waiting.pop() {
            // The dot makes the listing need the right to search as well.
            let entries = match with_access(protected, &here, || here.join(".").read_dir()) {
                // The user's git removes folders, and cannot reach one whose path is too long.
                Err(error)
                    if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidFilename) =>
                {
                    continue;
                }
                entries => entries?,
            };
            for entry in entries {
                let entry = entry?;
                let (path, kind) = (entry.path(), entry.file_type()?);
                seen += 1;
                if seen > most {
                    return Err(io::Error::other(format!("it holds more than {most} files")));
                } else if kind.is_dir() {
                    waiting.extend(
                        (path != *top && !protected.frozen.contains(&path)).then_some(path),
                    );
                } else if kind.is_symlink() || kind.is_fifo() {
                    let target = path.read_link().ok();
                    inventory.links_and_fifos.insert((path, target));
                } else if (here == *folder || here == *common) && is_index(&path) {
                    let index = entry.metadata().ok().map(|found| (path, changed(&found)));
                    inventory.indexes.extend(index);
                }
            }
        }
        Ok(inventory)
    }
}

pub fn is_index(path: &Path) -> bool {
    let hash = path.file_name().and_then(|name| name.to_str()?.strip_prefix("sharedindex."));
    path.ends_with("index") || hash.is_some_and(|hash| hash.chars().all(|c| c.is_ascii_hexdigit()))
}

/// git checks a path when it enters the index, and not when it is written out from there.
fn stays_in_checkout(path: &Path) -> bool {
    path.components()
        .all(|part| matches!(part, Component::Normal(name) if !name.eq_ignore_ascii_case(".git")))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An index of 77 bytes, which lists a path of one.
    fn index(folder: &Path) -> PathBuf {
        let file = folder.canonicalize().unwrap().join("index");
        let bytes = [&b"DIRC\0\0\0\x04\0\0\0\x01"[..], &[0; 63], b"a\0"].concat();
        std::fs::write(&file, bytes).unwrap();
        file
    }

    #[test]
    fn indexes_and_their_paths_may_have_512_mib() {
        let folder = tempfile::tempdir().unwrap();
        let is_read = |total: usize| {
            let mut budget = IndexBudget::begin();
            budget.bytes -= total - 78;
            budget.read(&index(folder.path()), "").is_some()
        };
        assert_eq!([512 << 20, (512 << 20) + 1].map(is_read), [true, false]);
    }

    #[tokio::test(start_paused = true)]
    async fn indexes_may_take_30_seconds() {
        let (folder, mut budget) = (tempfile::tempdir().unwrap(), IndexBudget::begin());
        for (millis, is_read) in [(29_999, true), (1, false)] {
            tokio::time::advance(Duration::from_millis(millis)).await;
            assert_eq!(budget.read(&index(folder.path()), "").is_some(), is_read);
        }
    }

    #[test]
    fn a_git_folder_may_hold_as_many_files_as_its_limit() {
        let top = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(top.path().join(".git/a/b/c")).unwrap();
        let repository = Repository::at(top.path()).unwrap();
        let fits = |most| Inventory::take(&repository, &ProtectedPaths::default(), most).is_ok();
        assert_eq!([3, 2].map(fits), [true, false]);
    }

    #[test]
    fn a_list_of_steps_and_an_option_may_have_1_mib() {
        for name in [STEPS[1], "sequencer/opts"] {
            let folder = tempfile::tempdir().unwrap();
            let top = folder.path().canonicalize().unwrap();
            std::fs::create_dir_all(top.join(".git/sequencer")).unwrap();
            let (repository, file) = (Repository::at(&top).unwrap(), top.join(".git").join(name));
            let index = IndexFile { file: PathBuf::new(), object_format: String::new(), top };
            let protected = ProtectedPaths::default();
            let cleanup = GitCleanup::begin(&repository, &index, &protected).unwrap();
            let stays = |size| {
                std::fs::write(&file, "#".repeat(size)).unwrap();
                cleanup.run(&protected, &mut TamperReport::default()).unwrap();
                file.exists()
            };
            assert_eq!([1 << 20, (1 << 20) + 1].map(stays), [true, false], "{name}");
        }
    }
}
