//! One pass over a workdir, which brings the index up to date and reports each difference.

use std::collections::HashSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use cavvy_beneath as beneath;
use cavvy_beneath::paths::{FileName, as_path, join, push};
use rustix::fs::{FileType, Statx};
use rustix::io::Errno;

use crate::file_index::{Counts, FileIndex, IndexedFolder};
use crate::file_state::{Sides, same_but_for_racy};
use crate::git::CleanFiles;
use crate::hidden::HiddenPaths;
use crate::reader::{FileReader, ReadDepth};
use crate::rules::ScopeRules;
use crate::watcher::{Hint, Hints, Watcher};
use crate::{Error, FileState, Limits, Scope, Shared};

/// Each level holds a descriptor open. Deeper folders are skipped.
pub const MAX_DEPTH: usize = 400;
/// The stack that a thread needs for a pass at that depth.
const STACK_BYTES: usize = 16 << 20;

/// Receives the edits that a scan finds. An error ends the scan, and leaves the index unfit for use.
pub trait ScanListener {
    /// A name changes between file and folder in two edits.
    fn edit(&mut self, path: &[u8], sides: Sides) -> Result<(), Error>;
    fn progress(&mut self, seen: usize) -> Result<(), Error>;
}

/// One pass that compares a workdir with its index.
pub struct Scan<'a> {
    workdir: &'a Path,
    limits: &'a Limits,
    hidden: &'a HiddenPaths,
    listener: &'a mut dyn ScanListener,
    root: Option<BorrowedFd<'a>>,
    pub watcher: Option<&'a mut Watcher>,
    pub reader: FileReader<'a>,
    /// New rules, which take in each folder's files as the pass reaches it.
    pub learning: Option<ScopeRules>,
    pub findings: ScanReport,
    path: Vec<u8>,
    counts: Counts,
    seen: usize,
    last_progress: Instant,
    /// Set in a first scan, until it has been slow enough for the tree to be counted.
    precount: Option<Scope>,
}

/// What a pass learns besides the edits.
#[derive(Default)]
pub struct ScanReport {
    /// Why the watcher can no longer be trusted.
    pub watch_failure: Option<String>,
    /// A folder that has become unreadable.
    pub unreadable: Option<Vec<u8>>,
    pub rules_changed: bool,
    /// See [`crate::watcher::Batch::doubt`].
    pub doubt: bool,
    /// The changed files that have other names.
    linked: HashSet<u64>,
}

/// How a folder is to be visited.
#[derive(Clone)]
struct Visit<'a> {
    hints: Option<&'a Hints>,
    /// Look at every name, and not just the hinted ones.
    deep: bool,
    depth: usize,
    /// The rules that have entered every folder on the way here.
    rules: Vec<&'a ScopeRules>,
    learning: bool,
}

/// The names that a pass adds to one folder of the index, and those that it removes.
struct NameChanges<T> {
    added: Vec<(FileName, T)>,
    removed: Vec<FileName>,
}

impl<'a> Scan<'a> {
    /// Without a `root`, the workdir counts as empty.
    pub fn new(
        shared: &'a Shared,
        workdir: &'a Path,
        hidden: &'a HiddenPaths,
        root: Option<&'a OwnedFd>,
        listener: &'a mut dyn ScanListener,
    ) -> Scan<'a> {
        Scan {
            workdir,
            limits: &shared.limits,
            hidden,
            listener,
            root: root.map(AsFd::as_fd),
            watcher: None,
            reader: FileReader::new(shared, hidden),
            learning: None,
            findings: ScanReport::default(),
            path: Vec::new(),
            counts: Counts::default(),
            seen: 0,
            last_progress: Instant::now(),
            precount: None,
        }
    }

    /// Makes this the scan that builds the index.
    pub fn first(&mut self, scope: Scope) {
        // The count would not keep to the named paths.
        self.precount = self.reader.selection.is_none_or(|it| it.named.is_empty()).then_some(scope);
        if self.reader.reading != ReadDepth::Status {
            self.reader.clean = self.root.and_then(CleanFiles::open);
        }
    }

    /// Enters the folders that any of the rules enter.
    pub fn run(
        &mut self,
        tree: &mut FileIndex,
        rules: &[Arc<ScopeRules>],
        hints: &Hints,
        deep: bool,
    ) -> Result<(), Error> {
        let rules = rules.iter().map(|rules| &**rules).collect();
        let visit =
            Visit { hints: Some(hints), deep, depth: 0, rules, learning: self.learning.is_some() };
        self.counts = tree.counts;
        self.pass(tree, visit.clone())?;
        // A write is reported under one name of a file only.
        let linked = std::mem::take(&mut self.findings.linked);
        if !linked.is_empty() {
            let mut others = Hints::default();
            others.add_all(&tree.find(|entry| linked.contains(&entry.identity)), Hint::Read);
            self.pass(tree, Visit { hints: Some(&others), deep: false, learning: false, ..visit })?;
        }
        tree.counts = self.counts;
        Ok(())
    }

    fn pass(&mut self, tree: &mut FileIndex, visit: Visit) -> Result<(), Error> {
        match self.root {
            Some(root) => {
                self.folder(beneath::open_folder(root, b"."), &mut tree.root, visit, Vec::new())
            }
            None => self.clear(&mut tree.root),
        }
    }

    fn folder(
        &mut self,
        opened: Result<OwnedFd, Errno>,
        node: &mut IndexedFolder,
        mut visit: Visit,
        mut skipped_by: Vec<u64>,
    ) -> Result<(), Error> {
        let failure = match opened.and_then(|folder| {
            Ok((self.names(folder.as_fd(), node, &mut visit, &mut skipped_by)?, folder))
        }) {
            Ok(_) if visit.rules.is_empty() && !visit.learning => {
                self.clear(node).map(|()| None)?
            }
            Ok((names, folder)) => self.entries(folder.as_fd(), names, node, &visit)?,
            Err(errno) if beneath::is_gone(errno) => self.clear(node).map(|()| None)?,
            Err(errno) => Some(errno),
        };
        if let Some(errno) = failure {
            if beneath::is_exhaustion(errno) || (visit.depth == 0 && visit.learning) {
                return Err(Error::io("read", &self.workdir.join(as_path(&self.path)))(errno));
            }
            skipped_by.extend(visit.rules.iter().map(|rules| rules.id));
            if let Some(rules) = self.learning.as_mut().filter(|_| visit.learning) {
                rules.learn_unreadable(&self.path);
                skipped_by.push(rules.id);
            }
            if !node.unreadable && !visit.rules.is_empty() {
                self.findings.unreadable = Some(self.path.clone());
            }
            self.findings.rules_changed |= !visit.learning;
        }
        node.unreadable = failure.is_some();
        node.skipped_by = skipped_by.into();
        Ok(())
    }

    /// Watches a folder, and only then finds the names to look at, so that none can slip in between.
    fn names(
        &mut self,
        folder: BorrowedFd,
        node: &mut IndexedFolder,
        visit: &mut Visit,
        skipped_by: &mut Vec<u64>,
    ) -> Result<Vec<FileName>, Errno> {
        // A folder can be open to listing and still closed to searching.
        beneath::status(folder, b".")?;
        if let (Some(watcher), Some(root)) = (&mut self.watcher, self.root) {
            match watcher.watch(root, folder, &self.path, &mut node.watch) {
                Ok(all_along) => visit.deep |= !all_along,
                Err(reason) => {
                    (self.findings.watch_failure, self.watcher, visit.deep) =
                        (Some(reason), None, true)
                }
            }
        }
        visit.deep |= node.unreadable;
        if !visit.deep {
            return Ok(visit.hints.into_iter().flat_map(Hints::names).collect());
        }
        let listed = beneath::list(folder, self.limits.max_files)?;
        if let Some(rules) = self.learning.as_mut().filter(|_| visit.learning)
            && !rules.learn(folder, &self.path, &listed)
        {
            visit.learning = false;
            skipped_by.push(rules.id);
        }
        if let Some(clean) =
            self.reader.clean.as_mut().filter(|_| beneath::lists(&listed, b".gitattributes"))
        {
            clean.read_attributes(folder, &self.path);
        }
        let known = node.files.names().chain(node.folders.names());
        let mut names: Vec<FileName> =
            known.filter(|name| !beneath::lists(&listed, name)).map(FileName::from).collect();
        names.extend(listed.into_iter().map(|(name, _)| name));
        names.sort();
        names.dedup();
        Ok(names)
    }

    /// Looks at these names of a folder. Returns why some could not be looked at.
    fn entries(
        &mut self,
        folder: BorrowedFd,
        names: Vec<FileName>,
        node: &mut IndexedFolder,
        visit: &Visit,
    ) -> Result<Option<Errno>, Error> {
        if names.len() > self.limits.max_files {
            return Err(self.too_many());
        }
        let mut files = NameChanges { added: Vec::new(), removed: Vec::new() };
        let mut folders = NameChanges { added: Vec::new(), removed: Vec::new() };
        let mut failure = None;
        for name in names {
            self.tick()?;
            let length = push(&mut self.path, &name);
            let hints = visit.hints.and_then(|hints| hints.children.get(&name));
            let status = match beneath::status(folder, &name) {
                Ok(status) => Some(status).filter(|status| {
                    !self.hidden.has_path(&self.path) && !self.hidden.has_file(status)
                }),
                Err(Errno::NOENT) => None,
                Err(errno) => {
                    failure = Some(errno);
                    self.path.truncate(length);
                    continue;
                }
            };
            let of_type = |types: &[FileType]| {
                status.as_ref().filter(|status| types.contains(&beneath::file_type(status)))
            };
            let as_folder = of_type(&[FileType::Directory]);
            if as_folder.is_none()
                && let Some(child) = node.folders.get_mut(&name)
            {
                self.remove_folder(child)?;
                folders.removed.push(name.clone());
            }
            let (slot, hint) =
                (node.files.get_mut(&name), hints.map_or(Hint::Look, |hints| hints.hint));
            let as_file = of_type(&[FileType::RegularFile, FileType::Symlink]);
            let entry = self.file(folder, as_file, slot.as_deref().copied(), hint)?;
            match (slot, entry) {
                (Some(slot), Some(entry)) => *slot = entry,
                (Some(_), None) => files.removed.push(name.clone()),
                (None, Some(entry)) => files.added.push((name.clone(), entry)),
                (None, None) => {}
            }
            if let Some(status) = as_folder {
                let visit = Visit { hints, depth: visit.depth + 1, ..visit.clone() };
                if let Some(child) = node.folders.get_mut(&name) {
                    self.child(folder, &name, status, child, visit)?;
                } else {
                    let mut child = IndexedFolder::default();
                    self.child(folder, &name, status, &mut child, Visit { deep: true, ..visit })?;
                    folders.added.push((name, child));
                }
            }
            self.path.truncate(length);
        }
        node.files.merge(files.added, &files.removed);
        node.folders.merge(folders.added, &folders.removed);
        Ok(failure)
    }

    fn child(
        &mut self,
        parent: BorrowedFd,
        name: &[u8],
        status: &Statx,
        node: &mut IndexedFolder,
        mut visit: Visit,
    ) -> Result<(), Error> {
        let mode = u32::from(status.stx_mode);
        if node.mode != mode {
            let before = (node.mode != 0).then(|| FileState::folder(node.mode));
            self.edit(before, Some(FileState::folder(mode)))?;
            node.mode = mode;
        }
        let mut skipped_by = Vec::new();
        let mut enters = |rules: &ScopeRules| {
            let enters = visit.depth <= MAX_DEPTH && rules.enters(&self.path);
            skipped_by.extend((!enters).then_some(rules.id));
            enters
        };
        visit.rules.retain(|rules| enters(rules));
        visit.learning = visit.learning && self.learning.as_ref().is_some_and(enters);
        if visit.rules.is_empty() && !visit.learning {
            node.skipped_by = skipped_by.into();
            return self.clear(node);
        }
        self.folder(beneath::open_folder(parent, name), node, visit, skipped_by)
    }

    fn file(
        &mut self,
        folder: BorrowedFd,
        status: Option<&Statx>,
        mut old: Option<FileState>,
        hint: Hint,
    ) -> Result<Option<FileState>, Error> {
        let known = old;
        let is_current = |status| old.is_some_and(|old| old.is_current(status));
        let new = match status {
            Some(status) if hint == Hint::Look && is_current(status) => return Ok(old),
            Some(status) => self
                .reader
                .examine(folder, &self.path, status, old.as_mut())
                .map_err(Error::io("read in", self.workdir))?,
            None => None,
        };
        self.findings.doubt |= new.is_none() && hint == Hint::Written;
        if !same_but_for_racy(known, new) {
            if let Some(old) = &mut old {
                self.reader.rescue(self.root, old);
            }
            if self.learning.is_none() {
                self.findings.linked.extend(new.filter(|new| new.linked).map(|new| new.identity));
            }
            self.edit(old, new)?;
        }
        Ok(new)
    }

    /// Drops all that a folder holds from the index.
    fn clear(&mut self, node: &mut IndexedFolder) -> Result<(), Error> {
        if let (Some(watcher), Some(id)) = (&mut self.watcher, node.watch.take()) {
            watcher.forget(id, &self.path);
        }
        for (name, mut entry) in std::mem::take(&mut node.files).into_items() {
            self.tick()?;
            self.reader.rescue(self.root, &mut entry);
            let length = push(&mut self.path, &name);
            self.edit(Some(entry), None)?;
            self.path.truncate(length);
        }
        for (name, mut child) in std::mem::take(&mut node.folders).into_items() {
            let length = push(&mut self.path, &name);
            self.remove_folder(&mut child)?;
            self.path.truncate(length);
        }
        Ok(())
    }

    fn remove_folder(&mut self, node: &mut IndexedFolder) -> Result<(), Error> {
        self.clear(node)?;
        self.edit(Some(FileState::folder(node.mode)), None)
    }

    fn edit(&mut self, before: Option<FileState>, after: Option<FileState>) -> Result<(), Error> {
        self.counts.update(before, after);
        if self.counts.entries > self.limits.max_files {
            return Err(self.too_many());
        }
        self.findings.rules_changed |= self.learning.is_none() && ScopeRules::depend_on(&self.path);
        self.listener.edit(&self.path, (before, after))
    }

    fn tick(&mut self) -> Result<(), Error> {
        self.seen += 1;
        if self.last_progress.elapsed() < self.limits.progress_interval {
            return Ok(());
        }
        self.listener.progress(self.seen)?;
        // Names alone are much faster to count than files are to copy, so a tree past the limit is refused early.
        // Where nearly none is read, the scan itself is not much slower than the count.
        let copies = self.reader.opened > self.seen / 10;
        if let (Some(scope), Some(root)) = (self.precount.take_if(|_| copies), self.root) {
            let mut left = self.limits.max_files;
            self.count(root, b".", b"", &mut ScopeRules::above(self.workdir, scope), &mut left, 0)
                .ok_or_else(|| self.too_many())?;
        }
        self.last_progress = Instant::now();
        Ok(())
    }

    /// Takes the names beneath a folder from `left`, and gives nothing if there are more.
    fn count(
        &self,
        parent: BorrowedFd,
        name: &[u8],
        path: &[u8],
        rules: &mut ScopeRules,
        left: &mut usize,
        depth: usize,
    ) -> Option<()> {
        let Ok(folder) = beneath::open_folder(parent, name) else { return Some(()) };
        let names = beneath::list(&folder, *left).unwrap_or_default();
        if !rules.learn(folder.as_fd(), path, &names) {
            return Some(());
        }
        *left = left.checked_sub(names.len())?;
        for (name, _) in
            names.iter().filter(|(_, kind)| *kind == FileType::Directory && depth < MAX_DEPTH)
        {
            let path = join(path, name);
            if rules.enters(&path) && !self.hidden.has_path(&path) {
                self.count(folder.as_fd(), name, &path, rules, left, depth + 1)?;
            }
        }
        Some(())
    }

    fn too_many(&self) -> Error {
        Error::TooManyFiles { workdir: self.workdir.to_owned(), limit: self.limits.max_files }
    }
}

pub fn thread() -> std::thread::Builder {
    std::thread::Builder::new().name("files".into()).stack_size(STACK_BYTES)
}

/// Opens a workdir for a pass. One that has been removed gives nothing.
pub fn open_workdir(workdir: &Path) -> Result<Option<OwnedFd>, Error> {
    match beneath::open_root(workdir) {
        Err(errno) if beneath::is_gone(errno) => Ok(None),
        opened => opened.map(Some).map_err(Error::io("open", workdir)),
    }
}
