//! One pass over a tree, or over its names that have changed, level by level. Threads share a wide level.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use cavvy_beneath as beneath;
use cavvy_beneath::paths::{FileName, as_path, join, split};
use rustix::fs::{FileType, Statx};
use rustix::io::Errno;

use super::{Mark, Query, SMALL_TREE, Search, SearchResults, matches};
use crate::credentials::{SecretFormat, is_in_private_folder, is_private_folder};
use crate::git::Tracked;
use crate::hidden::HiddenPaths;
use crate::rules::{GIT, has_generated_name, is_marker};
use crate::watcher::Hints;
use crate::{Error, Globs, lock};

/// A level gets a thread for each so many folders.
const FOLDERS_PER_THREAD: usize = 16;
/// More would only wait for the lock.
const MAX_THREADS: usize = 4;
/// How many files one walk reads only because they could be keys, those nearest the top first.
const MAX_POSSIBLE: usize = 1000;
/// Folders of published code, beside the generated ones. Their keys are test data, and the agent must be able to
/// remove them.
const DEPENDENCIES: [&str; 7] =
    ["site-packages", "dist-packages", "bower_components", "Pods", ".terraform", ".rustup", ".nvm"];
/// One of these tells a `vendor` of Composer, Go or Bundler from a project's own.
const VENDORED: [&str; 3] = ["autoload.php", "modules.txt", "bundle"];
/// The folders in those where users keep settings of their own.
const SETTINGS: [&str; 6] = ["bin", "etc", "conda", "activate.d", "conda-meta", "huggingface"];
/// The folders of version control systems, whose settings may hold logins.
const HISTORIES: [&str; 10] =
    [".git", ".hg", ".jj", ".sl", ".svn", ".bzr", ".pijul", "_darcs", ".repo", ".dvc"];
/// What is left out if the folder is `/`. No sandbox has the host's, and they change while they are listed.
const KERNEL: [&str; 2] = ["proc", "sys"];
/// What a search for credentials leaves out too.
const SYSTEM: [&str; 4] = ["dev", "usr", "run", "tmp"];

/// A folder with a longer path is not searched, since the names in it could not be mounted on.
const MAX_FOLDER_BYTES: usize = 3000;

/// A folder that is still to be looked at.
struct Visit<'a> {
    path: Vec<u8>,
    /// The names that have changed in it. Without these, all are looked at.
    hints: Option<&'a Hints>,
    in_dependencies: bool,
}

/// The tree that a pass goes over.
#[derive(Clone, Copy)]
pub struct Walk<'a> {
    pub folder: &'a Path,
    pub root: BorrowedFd<'a>,
    /// As seen from the folder.
    pub hidden: &'a HiddenPaths,
    /// The most names to look at.
    pub limit: usize,
}

/// Is given a path, its type and a way to its status, and says whether to enter it.
type Visitor<'a> = dyn FnMut(&Path, FileType, &dyn Fn() -> Option<Statx>) -> bool + Send + 'a;

struct Pass<'a> {
    walk: Walk<'a>,
    query: &'a Query,
    /// If present, it is given each name, and nothing is matched.
    visitor: Option<Mutex<&'a mut Visitor<'a>>>,
    known: Mutex<&'a mut SearchResults>,
    /// Absent if git's index is not needed, or has been read.
    tracked: Mutex<Option<&'a mut Tracked>>,
    /// How many names may still be listed, and how many files read on a guess.
    names: AtomicUsize,
    possible: AtomicUsize,
    is_cut: AtomicBool,
}

impl Search {
    /// Brings the marks up to date. Says whether it came to the end within `limit` names.
    pub(super) fn walk(&mut self, hints: Option<&Hints>, limit: usize) -> Result<bool, Error> {
        let Search { folder, query, known, tracked, hidden, .. } = self;
        let is_long = hints.is_none() && limit > SMALL_TREE;
        let root = beneath::open_root(folder).map_err(Error::io("open", folder))?;
        let mut pass = Pass::new(Walk { folder, root: root.as_fd(), hidden, limit }, query, known);
        pass.tracked =
            Mutex::new((is_long && matches!(query, Query::Credentials(_))).then_some(tracked));
        let processors = is_long.then(std::thread::available_parallelism).and_then(Result::ok);
        pass.run(b"", hints, processors.map_or(1, usize::from).min(MAX_THREADS))
    }
}

impl Walk<'_> {
    /// Shows each name beneath `start` to `visit`, which says whether to enter it.
    pub fn each(
        &self,
        start: &Path,
        mut visit: impl FnMut(&Path, FileType, &dyn Fn() -> Option<Statx>) -> bool + Send,
    ) -> Result<(), Error> {
        let (query, mut known) = (Query::Matches(Globs::default()), SearchResults::default());
        let mut pass = Pass::new(*self, &query, &mut known);
        pass.visitor = Some(Mutex::new(&mut visit));
        let is_whole = pass.run(start.as_os_str().as_encoded_bytes(), None, 1)?;
        is_whole
            .then_some(())
            .ok_or_else(|| Error::TooManyFiles { workdir: self.folder.into(), limit: self.limit })
    }
}

impl<'a> Pass<'a> {
    fn new(walk: Walk<'a>, query: &'a Query, known: &'a mut SearchResults) -> Self {
        let (visitor, tracked, is_cut) = Default::default();
        let (known, names, possible) = (known.into(), walk.limit.into(), MAX_POSSIBLE.into());
        Pass { walk, query, visitor, known, tracked, names, possible, is_cut }
    }

    fn run(self, start: &[u8], hints: Option<&Hints>, most_threads: usize) -> Result<bool, Error> {
        let mut level = vec![Visit { path: start.into(), hints, in_dependencies: false }];
        while !level.is_empty() && !self.is_cut.load(Relaxed) {
            let threads = (level.len() / FOLDERS_PER_THREAD).min(most_threads);
            level = self.level(level, threads)?;
        }
        Ok(!self.is_cut.into_inner())
    }

    /// Gives the next level.
    fn level<'h>(&self, level: Vec<Visit<'h>>, threads: usize) -> Result<Vec<Visit<'h>>, Error> {
        let waiting = Mutex::new(level.into_iter());
        let work = || {
            let mut next = Vec::new();
            let pop = || lock(&waiting).next().filter(|_| !self.is_cut.load(Relaxed));
            while let Some(visit) = pop() {
                self.visit(visit, &mut next)?;
            }
            Ok::<_, Error>(next)
        };
        std::thread::scope(|scope| {
            // If a thread cannot be started, the others do its share.
            let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, work).ok();
            let others: Vec<_> = (1..threads).filter_map(spawn).collect();
            if !others.is_empty() {
                self.read_index();
            }
            let mut next = work()?;
            for other in others {
                next.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
            }
            Ok(next)
        })
    }

    /// Reads git's index for the first match, which is then not left for after the pass.
    fn read_index(&self) {
        let first = lock(&self.known)
            .marked(Mark::Match)
            .next()
            .map(|path| self.walk.folder.join(as_path(path)));
        if let Some(path) = first
            && let Some(tracked) = lock(&self.tracked).take()
        {
            tracked.blob(&path);
        }
    }

    /// Marks a folder's names, and adds its folders to `next`.
    fn visit<'h>(&self, mut visit: Visit<'h>, next: &mut Vec<Visit<'h>>) -> Result<(), Error> {
        let whole = self.walk.folder.join(as_path(&visit.path));
        let (folder, names) = match self.enter(&mut visit) {
            Ok(entered) => entered,
            Err(errno) => {
                let mut known = lock(&self.known);
                known.forget_beneath(&visit.path);
                if matches!(errno, Errno::ACCESS | Errno::NAMETOOLONG) && !visit.path.is_empty() {
                    known.marks.insert(visit.path, Mark::Closed);
                } else if !beneath::is_gone(errno) {
                    return Err(Error::io("look for files to hide in", &whole)(errno));
                }
                return Ok(());
            }
        };
        if !take(&self.names, names.len()) {
            self.is_cut.store(true, Relaxed);
            return Ok(());
        }
        let is_private = visit.path.is_empty() && is_in_private_folder(&whole);
        for (name, mut kind) in names {
            let status = || beneath::status(&folder, &name).ok();
            if kind == FileType::Unknown {
                kind = status().map_or(kind, |it| beneath::file_type(&it));
            }
            let is_folder = kind == FileType::Directory;
            let path = || join(&visit.path, &name);
            if let Some(visitor) = &self.visitor {
                let path = path();
                let is_wanted = !self.walk.hidden.has_path(&path)
                    && lock(visitor)(as_path(&path), kind, &status);
                if is_wanted && is_folder && self.enters(&visit, &name, &path) {
                    next.push(Visit { path, hints: None, ..visit });
                }
                continue;
            }
            let is_match = match self.query {
                Query::Matches(globs) => matches(globs, self.walk.folder, as_path(&path()), kind),
                Query::Credentials(_) => {
                    is_private
                        || may_be_secret((folder.as_fd(), &whole), &name, kind, &self.possible)
                }
            };
            if !is_match && !is_folder && visit.hints.is_none() {
                continue;
            }
            let path = path();
            let is_own = self.walk.hidden.has_path(&path);
            let is_entered = is_folder && !is_match && !is_own && self.enters(&visit, &name, &path);
            let mut known = lock(&self.known);
            known.marks.remove(&path);
            if is_folder
                && matches!(self.query, Query::Credentials(_))
                && is_among(&name, &HISTORIES)
            {
                known.marks.insert(path.clone(), Mark::History);
            }
            if is_entered {
                let hints = visit.hints.and_then(|hints| hints.children.get(&name));
                next.push(Visit { path, hints, in_dependencies: visit.in_dependencies });
            } else {
                known.forget_beneath(&path);
                let is_marked = is_match && !is_own && kind != FileType::Unknown;
                known.marks.extend(is_marked.then_some((path, Mark::Match)));
            }
        }
        Ok(())
    }

    /// Watches a folder, and then gives the names to look at.
    fn enter(&self, visit: &mut Visit) -> Result<(OwnedFd, Vec<(FileName, FileType)>), Errno> {
        let root = self.walk.root;
        let folder = open(root, &visit.path)?;
        let mut known = lock(&self.known);
        let watched = known.watched.get(&visit.path).copied();
        let is_same_kind = |hints: &&Hints| !hints.children.keys().any(|name| is_marker(name));
        if let Some(((id, in_dependencies), hints)) = watched.zip(visit.hints.filter(is_same_kind))
            && let Some(watcher) = &mut known.watcher
            && watcher.watch(root, folder.as_fd(), &visit.path, &mut Some(id)) == Ok(true)
        {
            visit.in_dependencies = in_dependencies;
            let names = hints.children.keys().map(|name| (name.clone(), FileType::Unknown));
            return Ok((folder, names.collect()));
        }
        visit.hints = None;
        known.forget_beneath(&visit.path);
        let mut id = None;
        // A tree that cannot be watched whole is walked each time.
        known.watcher.take_if(|it| it.watch(root, folder.as_fd(), &visit.path, &mut id).is_err());
        drop(known);
        let names = beneath::list(&folder, self.names.load(Relaxed))?;
        let name = split(&visit.path).1;
        visit.in_dependencies |= !visit.path.is_empty()
            && (has_generated_name(name)
                || is_among(name, &DEPENDENCIES)
                || (name == b"vendor" && names.iter().any(|it| is_among(&it.0, &VENDORED)))
                || names.iter().any(|(name, _)| is_marker(name)));
        let watched = id.map(|id| (visit.path.clone(), (id, visit.in_dependencies)));
        lock(&self.known).watched.extend(watched);
        Ok((folder, names))
    }

    fn enters(&self, parent: &Visit, name: &[u8], path: &[u8]) -> bool {
        let is_whole_root = self.walk.folder.parent().is_none();
        name != GIT
            && !(is_whole_root && is_among(path, &KERNEL))
            && match self.query {
                Query::Matches(_) => true,
                Query::Credentials(show) => {
                    let is_installed = parent.in_dependencies && !is_among(name, &SETTINGS);
                    let is_system = is_whole_root && is_among(path, &SYSTEM);
                    !(is_installed || is_system || show.names(as_path(path), true))
                }
            }
    }
}

/// Takes so many from a count, if it has them.
fn take(count: &AtomicUsize, wanted: usize) -> bool {
    count.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(wanted)).is_ok()
}

/// A file whose name says little is read now, so that it need not be before every turn.
fn may_be_secret(
    (folder, whole): (BorrowedFd, &Path),
    name: &[u8],
    kind: FileType,
    possible: &AtomicUsize,
) -> bool {
    if matches!(kind, FileType::Directory | FileType::Symlink) && is_private_folder(whole, name) {
        return true;
    }
    let is_file = kind == FileType::RegularFile;
    match SecretFormat::of(whole, name).filter(|_| is_file || kind == FileType::Symlink) {
        Some(form) if form.is_named() => true,
        Some(SecretFormat::Possible) if !take(possible, 1) => false,
        Some(form) if is_file => beneath::open_file(folder, name).is_ok_and(|(file, status)| {
            let size = status.stx_size;
            form.cover(size, || beneath::read_up_to(file, size).ok()).is_some()
        }),
        Some(_) | None => false,
    }
}

/// Whether a version control system keeps its files under this name.
pub fn is_history(name: &OsStr) -> bool {
    is_among(name.as_encoded_bytes(), &HISTORIES)
}

fn is_among(name: &[u8], names: &[&str]) -> bool {
    names.iter().any(|known| known.as_bytes() == name)
}

/// A folder that shuts its owner out counts as closed even for root, whose sandbox has no such privilege.
fn open(root: BorrowedFd, path: &[u8]) -> Result<OwnedFd, Errno> {
    if path.len() > MAX_FOLDER_BYTES {
        return Err(Errno::NAMETOOLONG);
    }
    let folder = beneath::open_folder(root, path)?;
    let is_open = beneath::status(&folder, b".")?.stx_mode & 0o500 == 0o500;
    if is_open { Ok(folder) } else { Err(Errno::ACCESS) }
}
