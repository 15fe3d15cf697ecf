//! Writes the changes between two trees to a folder that is taken to hold the first, and takes that back.

use std::collections::{BTreeMap, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cavvy_beneath::paths::as_path;
use cavvy_files::{
    ChosenPaths, CopyEdit, FileShape, Force, Globs, MAX_SIDE_BYTES, Restore, Restored,
    SearchingSession, Step,
};
use tempfile::TempDir;

use crate::format::{Node, TreeEntry};
use crate::ledger::{Ledger, LedgerDir, Operation, PathHistory, SessionProgress};
use crate::sides::{self, Sides};
use crate::{Error, MAX_ENTRIES, Name, Store, off_thread, unpack};

/// How many earlier states of a path are recognised: the first, and the latest.
const MAX_EARLIER: usize = 16;

/// Where an apply writes.
pub struct ApplyTarget<'a> {
    pub folder: &'a Path,
    /// It is the session's own folder, and so the one that earlier applies wrote to.
    pub is_own: bool,
    pub kept: &'a LedgerDir,
    pub moment: SessionProgress,
}

/// What an apply or an undo would do. Nothing has been touched until it is run.
pub struct Plan {
    steps: Vec<Step>,
    operation: Operation,
    kept: LedgerDir,
    changes: Changes,
    /// Holds the new contents.
    _scratch: Option<TempDir>,
}

#[derive(Default)]
struct Changes {
    edits: Vec<CopyEdit>,
    /// What the ledger is to know of their paths.
    pasts: Vec<(Vec<u8>, PathHistory)>,
    /// The applied files that the user has changed since, and the session has not.
    edited: Vec<PathBuf>,
    /// The earlier file of each edit that could be merged, by the edit's index.
    bases: Vec<(usize, Node)>,
    /// The paths whose file in the base tree is not the one from which the folder's has come.
    baseless: HashSet<PathBuf>,
}

/// Fetches what changed from `base` to `tree`, and what an earlier apply wrote and the folder has lost again.
pub async fn plan_apply(
    store: &impl Store,
    base: Name,
    tree: Name,
    target: ApplyTarget<'_>,
) -> Result<Plan, Error> {
    plan_apply_of(store, [base, tree], target, &ChosenPaths::default()).await
}

/// As [`plan_apply`], for the chosen paths alone. It stores the tree that the folder is then taken to hold.
pub async fn plan_apply_of(
    store: &impl Store,
    [base, mut tree]: [Name; 2],
    target: ApplyTarget<'_>,
    chosen: &ChosenPaths,
) -> Result<Plan, Error> {
    let folder = target.folder.to_owned();
    let (folder, scratch) = off_thread(move || {
        let folder = folder.canonicalize().map_err(Error::io("open", &folder))?;
        Ok((folder, scratch().map_err(Error::io("make a folder in", &std::env::temp_dir()))?))
    })
    .await?;

    let (ledger, none) = (Ledger::open(target.kept).await?, BTreeMap::new());
    let pasts = if target.is_own { &ledger.state.paths } else { &none };
    let mut sides = if chosen.is_everything() {
        sides::read_changed(store, [base, tree], pasts.keys().map(Vec::as_slice)).await?
    } else {
        sides::read(store, base, tree).await?
    };
    let whole = chosen.with_renames(sides::renames(&sides));
    let created = sides.iter().filter(|(_, sides)| sides.base.is_none() && sides.tree.is_some());
    let unresolved = whole.unresolved(&Vec::from_iter(created.map(|(path, _)| &path[..])));
    if !chosen.is_everything() {
        tree = sides::narrow(store, &mut sides, &whole).await?;
    }
    sides.retain(|path, sides| sides.base != sides.tree || pasts.contains_key(path));
    pasts.keys().for_each(|path| _ = sides.entry(path.clone()).or_default());
    sides.retain(|path, sides| sides.base != sides.tree || whole.contains(path));
    let question = |(path, sides): (&Vec<u8>, &Sides)| {
        let earlier = pasts.get(path).into_iter().flat_map(|past| past.earlier.iter().copied());
        let shapes = [sides.tree.as_ref().map(shape)].into_iter().chain(earlier);
        (as_path(path).to_owned(), shapes.collect())
    };
    let found =
        ledger.files.recognize(folder.clone(), sides.iter().map(question).collect()).await?;
    let new = scratch.path().join("new");
    let (mut changes, mut sources) = Changes::choose(sides.into_iter().zip(found), pasts, &new);
    chosen.check(changes.edits.iter().map(|edit| edit.path.as_os_str().as_bytes()))?;
    for edit in &mut changes.edits {
        edit.conflict = unresolved(edit.path.as_os_str().as_bytes());
    }
    sources.extend(changes.needed_bases(&ledger, &folder, &new).await?);
    unpack::write(store, sources, &new).await?;
    let operation = Operation {
        folder: folder.as_os_str().as_bytes().to_vec(),
        trees: target.is_own.then_some((base, tree)),
        moment: target.moment,
        ..Operation::default()
    };
    Plan::new(&ledger, target.kept, operation, changes, Some(scratch)).await
}

/// Plans to take back the apply or undo with that number. Without one it is the last, and there is no plan if the
/// session has gone on since.
pub async fn plan_undo(
    kept: &LedgerDir,
    number: Option<u32>,
    moment: SessionProgress,
) -> Result<Option<Plan>, Error> {
    if !kept.exists() {
        return number.map_or(Ok(None), |number| Err(Error::NoSuchApply(number)));
    }
    let ledger = Ledger::open(kept).await?;
    let last = ledger.state.operations.last().filter(|last| last.moment == moment);
    // An undo that was cut short is finished.
    let last = last.map(|last| last.undoes.filter(|_| !last.is_finished).unwrap_or(last.number));
    let Some(number) = number.or(last) else { return Ok(None) };
    let target = ledger.operation(number)?;
    let operation = Operation {
        folder: target.folder.clone(),
        undoes: Some(number),
        withdraws: !target.withdraws,
        trees: target.trees.map(|(before, after)| (after, before)),
        moment,
        ..Operation::default()
    };
    Plan::new(&ledger, kept, operation, Changes::default(), None).await.map(Some)
}

impl Plan {
    async fn new(
        ledger: &Ledger,
        kept: &LedgerDir,
        operation: Operation,
        changes: Changes,
        scratch: Option<TempDir>,
    ) -> Result<Plan, Error> {
        let mut plan =
            Plan { steps: Vec::new(), operation, kept: kept.clone(), changes, _scratch: scratch };
        plan.steps = plan.restore(ledger).await?.steps().to_vec();
        plan.withhold_secrets(ledger).await;
        // A ledger that cannot be written is found out by a dry run too.
        ledger.save().await?;
        Ok(plan)
    }

    /// Drops the hunks of the files that hold secrets under any name, or all if the search fails.
    async fn withhold_secrets(&mut self, ledger: &Ledger) {
        if self.steps.iter().all(|step| step.hunks.is_empty()) {
            return;
        }
        let (files, folder) = (ledger.files.clone(), self.folder().to_owned());
        let nobody = SearchingSession { session: "none".into(), since: SystemTime::now() };
        let search = move || Ok(files.find_credentials(&folder, Globs::default(), &nobody)?.0);
        let found = off_thread(search).await;
        for step in &mut self.steps {
            if !found
                .as_ref()
                .is_ok_and(|it| step.path.ancestors().all(|path| !it.contains_key(path)))
            {
                step.hunks.clear();
            }
        }
    }

    /// Whether the base tree has the file from which both sides of a step started.
    pub(crate) fn has_base(&self, step: &Step) -> bool {
        !step.is_repeated() && !self.changes.baseless.contains(&step.path)
    }

    /// For an undo in the session's own folder, the tree that it is taken to hold afterwards, if that is `base` now.
    /// After later applies or rebases, only the paths of the undone operation go back.
    pub async fn base_after(&self, store: &impl Store, base: Name) -> Result<Option<Name>, Error> {
        let Some((from, to)) = self.trees() else { return Ok(None) };
        if from == base {
            return Ok(Some(to));
        }
        let pasts = Ledger::open(&self.kept).await?.state.paths;
        let mut all = sides::read(store, base, base).await?;
        // What a folder holds comes first.
        for (path, moved) in sides::read(store, from, to).await?.into_iter().rev() {
            let now = all.get(&path).and_then(|it| it.tree.as_ref());
            let age = |node: Option<&Node>| {
                pasts.get(&path)?.earlier.iter().position(|it| *it == node.map(shape))
            };
            let is_further_back =
                age(now).zip(age(moved.tree.as_ref())).is_some_and(|(a, b)| a < b);
            let follows =
                now == moved.base.as_ref() || (self.operation.withdraws && !is_further_back);
            let inside = [&path[..], b"/"].concat()..[&path[..], b"0"].concat();
            if moved.base != moved.tree
                && follows
                && all.range(inside).all(|(_, it)| it.tree.is_none())
            {
                all.entry(path).or_default().tree = moved.tree;
            }
        }
        sides::narrow(store, &mut all, &ChosenPaths::default()).await.map(Some)
    }

    /// The files and links that are not yet as wanted, sorted by path.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    pub fn folder(&self) -> &Path {
        as_path(&self.operation.folder)
    }

    /// For the session's own folder, the trees that it is taken to hold before and after.
    pub fn trees(&self) -> Option<(Name, Name)> {
        self.operation.trees
    }

    /// The files that were applied earlier, and that stay as the user has made them since.
    pub fn edited(&self) -> &[PathBuf] {
        &self.changes.edited
    }

    /// Takes the steps, and keeps what they replace. Without force, a conflict is an error and nothing is touched.
    /// If it is interrupted, a new plan finishes it.
    ///
    /// At its end the files are on disk. It gives the number for [`plan_undo`], unless nothing changed.
    pub async fn run(
        mut self,
        force: Force,
        stop: impl Fn() -> bool + Send + 'static,
    ) -> Result<(Restored, Option<u32>), Error> {
        let mut ledger = Ledger::open(&self.kept).await?;
        let restore = self.restore(&ledger).await?;
        restore.check(force)?;
        let is_own = self.operation.trees.is_some();
        let paths = &mut ledger.state.paths;
        if is_own {
            if paths.len() + self.changes.pasts.len() > 2 * MAX_ENTRIES {
                paths.clear();
            }
            paths.extend(std::mem::take(&mut self.changes.pasts));
            for step in restore.steps().iter().filter(|step| !step.unrestorable) {
                if let Some(past) = paths.get_mut(step.path.as_os_str().as_bytes()) {
                    past.is_undone |= self.operation.withdraws;
                }
            }
        }
        let steps = restore.steps().to_vec();
        let (restored, number) = ledger.run(self.operation.clone(), restore, force, stop).await?;
        if is_own && !self.operation.withdraws && !restored.stopped {
            let left: HashSet<_> = restored.left.iter().collect();
            for step in steps.iter().filter(|step| !left.contains(&step.path)) {
                if let Some(past) = ledger.state.paths.get_mut(step.path.as_os_str().as_bytes()) {
                    (past.is_undone, past.is_foreign) = (false, false);
                }
            }
            ledger.save().await?;
        }
        ledger.tidy().await;
        Ok((restored, number))
    }

    /// A plan holds no lock, so its run compares anew.
    async fn restore(&self, ledger: &Ledger) -> Result<Restore, Error> {
        match self.operation.undoes {
            Some(number) => ledger.plan_undo(number).await,
            None => {
                let (edits, umask) =
                    (self.changes.edits.clone(), off_thread(|| Ok(umask())).await?);
                let own = &self.operation;
                let base = |it: &Operation| it.trees.map(|(base, _)| base);
                let files = ledger.after_attempts(|it| {
                    (it.undoes, &it.folder) == (None, &own.folder)
                        && (base(it) == base(own) || it.moment == own.moment)
                });
                Ok(files.plan_edits(self.folder().into(), edits, umask).await?)
            }
        }
    }
}

impl Changes {
    /// Each path comes with what the folder has there, if that is the tree's or an earlier state. It also gives the
    /// contents that have to be put in `new`.
    fn choose(
        paths: impl Iterator<Item = ((Vec<u8>, Sides), Option<Option<FileShape>>)>,
        pasts: &BTreeMap<Vec<u8>, PathHistory>,
        new: &Path,
    ) -> (Changes, Vec<TreeEntry>) {
        let (mut changes, mut sources) = (Changes::default(), Vec::new());
        let mut edited = HashSet::<PathBuf>::new();
        for ((bytes, sides), found) in paths {
            let [base, after] = [&sides.base, &sides.tree].map(|node| node.as_ref().map(shape));
            let (path, is_there) = (as_path(&bytes).to_owned(), found == Some(after));
            let mut past = pasts.get(&bytes).cloned().unwrap_or_else(|| PathHistory {
                is_foreign: is_there && base.is_none() && after != Some(FileShape::Folder),
                ..PathHistory::default()
            });
            let undone = past.earlier.last().filter(|it| past.is_undone && **it != after);
            let before = match (found, undone) {
                _ if base == after && path.ancestors().any(|it| edited.contains(it)) => continue,
                (Some(earlier), _) if !is_there => earlier,
                _ if base != after => base.filter(|_| !past.is_foreign),
                (None, Some(earlier)) => *earlier,
                (None, None) => {
                    edited.insert(path.clone());
                    changes.edited.push(path);
                    continue;
                }
                (Some(_), _) => continue,
            };
            // An apply was undone, and the base could not follow.
            let is_ahead = past.is_undone && !past.earlier.contains(&base);
            if before != base || is_ahead {
                changes.baseless.insert(path.clone());
            }
            if base != after {
                past.note(base.filter(|_| !past.is_foreign));
            }
            past.is_undone &= !is_there;
            let name = sources.len().to_string();
            let node = sides.tree.filter(|node| *node != Node::Folder);
            let source = node.is_some().then(|| new.join(&name));
            sources.extend(node.map(|node| TreeEntry { path: name.into(), node }));
            let is_small = |node: &Node| matches!(node, Node::File { size: ..=MAX_SIDE_BYTES, .. });
            let mergeable = sides
                .base
                .filter(|it| is_small(it) && !changes.baseless.contains(&path) && source.is_some());
            changes.bases.extend(mergeable.map(|node| (changes.edits.len(), node)));
            changes.edits.push(CopyEdit {
                path,
                before,
                after,
                source,
                base_source: None,
                conflict: None,
            });
            changes.pasts.push((bytes, past));
        }
        (changes, sources)
    }

    /// The earlier contents of the files that the user has changed too, which have to be put in `new` for a merge.
    async fn needed_bases(
        &mut self,
        ledger: &Ledger,
        folder: &Path,
        new: &Path,
    ) -> Result<Vec<TreeEntry>, Error> {
        let bases = std::mem::take(&mut self.bases);
        let edits = bases.iter().map(|(index, _)| &self.edits[*index]);
        let questions = edits.map(|edit| (edit.path.clone(), vec![edit.before, edit.after]));
        let found = ledger.files.recognize(folder.into(), questions.collect()).await?;
        let changed = bases.into_iter().zip(found).filter(|(_, found)| found.is_none());
        let entries = changed.map(|((index, node), _)| {
            let name = format!("base-{index}");
            self.edits[index].base_source = Some(new.join(&name));
            TreeEntry { path: name.into(), node }
        });
        Ok(entries.collect())
    }
}

impl PathHistory {
    fn note(&mut self, shape: Option<FileShape>) {
        if !self.earlier.contains(&shape) {
            self.earlier.push(shape);
        }
        if self.earlier.len() > MAX_EARLIER {
            self.earlier.remove(1);
        }
    }
}

fn shape(node: &Node) -> FileShape {
    match node {
        Node::Folder => FileShape::Folder,
        Node::Link { target } => FileShape::Link { hash: Name::of(target).0 },
        Node::File { executable, size, chunks, whole } => {
            let hash =
                whole.or(chunks.first().copied()).expect("the reader checked that it has a hash");
            FileShape::File { executable: *executable, size: *size, hash: hash.0 }
        }
    }
}

fn scratch() -> std::io::Result<TempDir> {
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let parent = std::env::temp_dir().canonicalize()?;
    tempfile::Builder::new().prefix("cavvy-apply-").permissions(private).tempdir_in(parent)
}

/// The process's umask. `umask(2)` can read it only by changing it, which would affect every thread.
fn umask() -> u32 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let digits = status.lines().find_map(|line| line.strip_prefix("Umask:"));
    digits.and_then(|digits| u32::from_str_radix(digits.trim(), 8).ok()).unwrap_or(0o077)
}
