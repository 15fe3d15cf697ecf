//! Cleans up the writable part of a git folder after a turn, so that nothing in it makes the user's
//! git run a program or write outside the checkout.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use cavvy_files::GitIndex;
use rustix::fs::{self, AtFlags, OFlags};
use tokio::time::Instant;

use super::protected::ProtectedPaths;
use super::quarantine::{TamperReport, in_parent, set_aside, with_access};
use super::repository::Repository;
use super::view::{GitView, IndexFile};
use super::writable_since::changed;
use super::{folded, read, syntax};

/// The most names that a turn may leave directly in a git folder.
const MAX_ENTRIES: usize = 1_000_000;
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

/// The files in which unfinished commands keep their steps and options. The main checkout's are
/// within reach of a linked worktree.
pub fn state_files(Repository { folder, common, .. }: &Repository) -> BTreeSet<PathBuf> {
    let names = STEPS.into_iter().chain(OPTIONS.map(|(name, _)| name));
    names.flat_map(|name| [folder.join(name), common.join(name)]).collect()
}

/// The cleanup of a git folder after a turn. It records what was there before the turn, which is
/// the user's and stays.
pub struct GitCleanup {
    repository: Repository,
    object_format: String,
    indexes: Indexes,
    texts: HashMap<PathBuf, String>,
    /// The state files with a second name, under which they could be written.
    linked: BTreeSet<PathBuf>,
}

/// The index and its shared parts, each with the time of its last change.
type Indexes = BTreeSet<(PathBuf, u64)>;

impl GitCleanup {
    pub fn begin(
        repository: &Repository,
        index: &IndexFile,
        protected: &ProtectedPaths,
    ) -> io::Result<Self> {
        let (indexes, mut texts, mut linked) =
            (indexes(repository, protected, MAX_ENTRIES)?, HashMap::new(), BTreeSet::new());
        for path in state_files(repository) {
            let Some(found) = status(&path, protected) else { continue };
            linked.extend((found.nlink() > 1 || found.is_symlink()).then(|| path.clone()));
            texts.extend(read(&path).ok().map(|text| (path, text)));
        }
        let (repository, object_format) = (repository.clone(), index.object_format.clone());
        Ok(Self { repository, object_format, indexes, texts, linked })
    }

    /// Renames or rewrites what is new since `begin` and could make git run a program. Of the state
    /// files, that is only those that a sandbox has `written`.
    pub fn run(
        &self,
        protected: &ProtectedPaths,
        written: &BTreeSet<PathBuf>,
        report: &mut TamperReport,
    ) -> io::Result<()> {
        let (now, mut budget) =
            (indexes(&self.repository, protected, MAX_ENTRIES)?, IndexBudget::begin());
        for (path, _) in now.difference(&self.indexes) {
            let index = budget.read(path, &self.object_format);
            if !index.is_some_and(|index| index.paths().all(stays_in_checkout)) {
                set_aside(protected, path, report)?;
            }
        }
        for path in written.union(&self.linked).filter(|path| status(path, protected).is_some()) {
            match OPTIONS.iter().find(|(name, _)| path.ends_with(name)) {
                None => self.comment_out_exec(path, protected, report)?,
                Some((_, is_harmless)) => {
                    let is_safe =
                        |text: String| is_harmless(&text) || self.texts.get(path) == Some(&text);
                    if !read(path).is_ok_and(is_safe) {
                        set_aside(protected, path, report)?;
                    }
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
        let Ok(text) = read(path) else { return set_aside(protected, path, report) };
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

/// Whether a sandbox that goes on running can no longer change the files that the cleanup has
/// checked. It could through a descriptor, a mapping or a second name, none of which a guard sees.
pub fn is_out_of_reach(view: &GitView) -> bool {
    let Some((repository, _)) = &view.commit_target else { return true };
    let Ok(indexes) = indexes(repository, &view.protected, MAX_ENTRIES) else { return false };
    let is_closed = |path: &PathBuf| {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        match fs::open(path, flags, fs::Mode::empty()) {
            Ok(file) => {
                fs::fstat(&file).is_ok_and(|found| found.st_nlink == 1)
                    && cavvy_sandbox::has_writers(file.as_fd()) == Some(false)
            }
            Err(errno) => errno == rustix::io::Errno::NOENT,
        }
    };
    indexes.iter().map(|(path, _)| path).chain(&state_files(repository)).all(is_closed)
}

/// A file's status, even if the sandbox has closed a folder above it.
fn status(path: &Path, protected: &ProtectedPaths) -> Option<std::fs::Metadata> {
    with_access(protected, path.parent()?, || path.symlink_metadata()).ok()
}

fn indexes(
    Repository { folder, common, .. }: &Repository,
    protected: &ProtectedPaths,
    most: usize,
) -> io::Result<Indexes> {
    let mut indexes = Indexes::new();
    for here in BTreeSet::from([folder, common]) {
        // The dot makes the listing need the right to search as well.
        let entries = match with_access(protected, here, || here.join(".").read_dir()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            entries => entries?,
        };
        for (seen, entry) in entries.enumerate() {
            if seen >= most {
                return Err(io::Error::other(format!("it holds more than {most} names")));
            }
            let path = here.join(entry?.file_name());
            let found = is_index(&path).then(|| path.symlink_metadata().ok()).flatten();
            indexes.extend(found.filter(|it| !it.is_dir()).map(|it| (path, changed(&it))));
        }
    }
    Ok(indexes)
}

pub fn is_index(path: &Path) -> bool {
    let name = folded(path.file_name().unwrap_or_default().as_ref());
    let hash = name.to_str().and_then(|name| name.strip_prefix("sharedindex."));
    name.ends_with("index") || hash.is_some_and(|hash| hash.chars().all(|c| c.is_ascii_hexdigit()))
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
    fn a_git_folder_may_hold_as_many_names_as_its_limit() {
        let top = tempfile::tempdir().unwrap();
        for name in [".git/a", ".git/b", ".git/c"] {
            std::fs::create_dir_all(top.path().join(name)).unwrap();
        }
        let repository = Repository::at(top.path()).unwrap();
        let fits = |most| indexes(&repository, &ProtectedPaths::default(), most).is_ok();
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
                cleanup
                    .run(&protected, &[file.clone()].into(), &mut TamperReport::default())
                    .unwrap();
                file.exists()
            };
            assert_eq!([1 << 20, (1 << 20) + 1].map(stays), [true, false], "{name}");
        }
    }
}
