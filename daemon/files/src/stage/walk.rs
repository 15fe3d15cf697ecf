//! One pass over the upper layer, which brings a stage's index up to date.
//!
//! The lower layer is read only at the names that the upper one has, and beneath a folder at the moment when the
//! upper one first hides it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use cavvy_beneath as beneath;
use cavvy_beneath::paths::{FileName, as_path, join, push, split};
use rustix::fs::Statx;
use rustix::io::Errno;

use super::folder;
use super::index::StagedPath;
use super::layers::{self, LayerPair, is_file, is_folder};
use super::state::StageState;
use crate::class::{Class, Classifier};
use crate::diff::MAX_SIDE_BYTES;
use crate::file_state::{alike, same_but_for_racy};
use crate::new_file::is_draft;
use crate::reader::{FileReader, ReadDepth};
use crate::rules::{GIT, MAX_IGNORE_FILE_BYTES, ScopeRules};
use crate::scan::MAX_DEPTH;
use crate::watcher::{Hint, Hints, Watcher};
use crate::{Content, Error, FileState, Scope};

const SECOND: i64 = 1_000_000_000;

/// One pass that compares the upper layer with a stage's index.
pub struct UpperWalk<'a, 's> {
    state: &'a mut StageState<'s>,
    watch: Option<&'a mut Watch>,
    /// Writers are running, so what is seen may be half of an operation.
    pub live: bool,
    /// The rules are taken from the overlay as it is now.
    pub learning: bool,
    root: Option<OwnedFd>,
    path: Vec<u8>,
    found: WalkReport,
}

/// A watcher on the upper layer, with the watch of each folder.
pub struct Watch {
    pub watcher: Watcher,
    pub ids: HashMap<Vec<u8>, Option<i32>>,
}

/// What one pass over the upper layer has found.
#[derive(Default)]
pub struct WalkReport {
    pub edits: Vec<(Vec<u8>, Option<FileState>, Option<FileState>)>,
    /// The changed files that the kernel had copied up, with their identities.
    pub copies: Vec<(Vec<u8>, u64)>,
    /// The changed files that have other names.
    pub linked: HashSet<u64>,
    /// Large files whose reading was put off.
    pub deferred: Vec<Vec<u8>>,
    /// Why the watcher can no longer be trusted.
    pub watch_failure: Option<String>,
    /// A folder that has become unreadable.
    pub unreadable: Option<Vec<u8>>,
    pub store_full: bool,
}

/// How a folder is to be visited.
#[derive(Clone, Copy)]
struct Visit<'a> {
    /// Its lower side is missing if that was hidden before this pass.
    view: LayerPair<'a>,
    hints: Option<&'a Hints>,
    deep: bool,
    depth: usize,
    /// The overlay shows nothing lower here.
    masked: bool,
}

/// One name in both layers.
struct Pair {
    up: Option<Statx>,
    low: Option<Statx>,
    /// Whether a folder of this name can be entered. One that cannot counts as absent.
    entered: bool,
}

impl<'a, 's> UpperWalk<'a, 's> {
    pub fn new(state: &'a mut StageState<'s>, watch: Option<&'a mut Watch>) -> UpperWalk<'a, 's> {
        let (path, found) = (Vec::new(), WalkReport::default());
        UpperWalk { state, watch, live: false, learning: false, root: None, path, found }
    }

    /// The caller has a lease.
    pub fn run(mut self, hints: &Hints, deep: bool) -> Result<WalkReport, Error> {
        let stage = self.state.stage;
        let path = folder::layers(&stage.dir).upper;
        let upper =
            std::fs::File::open(&path).map(OwnedFd::from).map_err(Error::io("open", &path))?;
        self.root = Some(upper.try_clone().map_err(Error::io("open", &path))?);
        let lower = crate::scan::open_workdir(&stage.workdir)?;
        let view = LayerPair { upper: Some(upper.as_fd()), lower: lower.as_ref().map(AsFd::as_fd) };
        if self.learning {
            self.learn(view);
        }
        if deep {
            self.state.skipped.clear();
            self.state.closed.clear();
        }
        self.folder(Visit { view, hints: Some(hints), deep, depth: 0, masked: false })?;
        self.state.log.as_mut().map_or(Ok(()), |log| log.flush())?;
        Ok(self.found)
    }

    fn folder(&mut self, mut visit: Visit) -> Result<(), Error> {
        visit.deep |= !self.watch_folder(visit.view.upper);
        let mut names: BTreeSet<FileName> =
            visit.hints.into_iter().flat_map(Hints::names).collect();
        if visit.deep {
            names.extend(self.state.index.names(&self.path));
            let limit = self.state.stage.shared.limits.max_files;
            let newly_hidden = visit.view.lower.filter(|_| visit.masked);
            for layer in [visit.view.upper, newly_hidden].into_iter().flatten() {
                let listed = self.present(beneath::list(layer, limit))?.unwrap_or_default();
                if listed.len() > limit {
                    let workdir = self.state.stage.workdir.clone();
                    return Err(Error::TooManyFiles { workdir, limit });
                }
                names.extend(listed.into_iter().map(|(name, _)| name));
            }
        }
        for name in names {
            let length = push(&mut self.path, &name);
            let hints = visit.hints.and_then(|hints| hints.children.get(&name));
            if !self.state.hidden.has_path(&self.path) {
                self.name(&name, Visit { hints, ..visit })?;
            }
            self.path.truncate(length);
        }
        Ok(())
    }

    /// Says whether the folder has been watched all along, so that the hints for it are complete.
    fn watch_folder(&mut self, upper: Option<BorrowedFd>) -> bool {
        let (Some(watch), Some(root)) = (&mut self.watch, &self.root) else { return false };
        let Some(upper) = upper else {
            if let Some(id) = watch.ids.remove(&self.path).flatten() {
                watch.watcher.forget(id, &self.path);
            }
            return false;
        };
        let known = watch.ids.entry(self.path.clone()).or_default();
        watch.watcher.watch(root.as_fd(), upper, &self.path, known).unwrap_or_else(|reason| {
            (self.found.watch_failure, self.watch) = (Some(reason), None);
            false
        })
    }

    /// Looks at one name of the visited folder, and at all beneath it.
    fn name(&mut self, name: &[u8], visit: Visit) -> Result<(), Error> {
        let status = |layer: Option<BorrowedFd>| beneath::status(layer.ok_or(Errno::NOENT)?, name);
        let up = match status(visit.view.upper) {
            // Its folder was closed a moment ago, which the next pass finds.
            Err(Errno::ACCESS) => return Ok(()),
            found => self.present(found)?,
        };
        let covered = visit.masked || up.is_some();
        let known = self.state.index.get(&self.path);
        // A draft that a crash left is no change of the agent's, and must not be applied.
        let is_leftover = is_draft(name) && up.is_some_and(|up| !is_folder(&up));
        if known.is_none() && (!covered || is_leftover) {
            return Ok(());
        }
        let low = self.present(status(visit.view.lower))?;
        if [up, low].iter().flatten().any(|status| self.state.hidden.has_file(status)) {
            return Ok(());
        }
        let open = |layer: Option<BorrowedFd>, status: Option<Statx>| {
            let parent = layer.filter(|_| status.as_ref().is_some_and(is_folder));
            let folder = beneath::open_folder(parent.ok_or(Errno::NOENT)?, name)?;
            // A folder can be open to listing and still closed to searching.
            beneath::status(&folder, b".").map(|_| folder)
        };
        let (upper, lower) = (open(visit.view.upper, up), open(visit.view.lower, low));
        let shut = [&upper, &lower].map(|opened| matches!(opened, Err(Errno::ACCESS)));
        let (upper, lower) = (self.present(upper)?, self.present(lower)?);
        let (upper, lower) = (upper.as_ref().map(AsFd::as_fd), lower.as_ref().map(AsFd::as_fd));
        let was_masking = known.is_some_and(|slot| slot.masks);
        let masks = match (upper, up) {
            _ if visit.masked => true,
            (Some(upper), _) => layers::is_opaque(upper),
            (None, Some(up)) if !is_folder(&up) => true,
            (None, _) => was_masking,
        };
        let view = LayerPair { upper, lower: lower.filter(|_| !(masks && was_masking)) };
        let has_folder = [up, low].iter().flatten().any(is_folder)
            || self.state.index.names(&self.path).next().is_some()
            || known.is_some_and(|slot| slot.now.is_some_and(|now| now.is_folder()));
        let entered = has_folder && visit.depth < MAX_DEPTH && self.enters(view, masks, shut);
        if has_folder && !entered && self.pass_over(up)? {
            return Ok(());
        }
        let Some(slot) = self.entry(name, &Pair { up, low, entered }, visit)? else {
            return Ok(());
        };
        if entered && shut[0] {
            self.watch_folder(None);
            self.state.closed.insert(self.path.clone());
            self.found.unreadable = Some(self.path.clone());
            return Ok(());
        } else if entered {
            let area = self.state.classifier.folder(&self.state.rules, &self.path);
            if upper.is_some()
                && !area.is_ordinary()
                && (area.top(&self.path) == self.path || name == GIT)
            {
                self.state.skipped.insert(self.path.clone());
            }
            let deep = visit.deep || masks != was_masking;
            let (depth, masked) = (visit.depth + 1, masks && covered);
            self.folder(Visit { view, hints: visit.hints, deep, depth, masked })?;
        }
        // The mask is recorded only now, so that a walk that is cut short lists the lower folder again.
        self.state.set(&self.path, (covered || self.live).then_some(StagedPath { masks, ..slot }))
    }

    /// Whether a folder here is entered. The first time, its own rules are taken in.
    fn enters(
        &mut self,
        view: LayerPair,
        masks: bool,
        [upper_shut, lower_shut]: [bool; 2],
    ) -> bool {
        if self.state.rules.is_unreadable(&self.path) {
            return false;
        }
        if !self.learning && !self.state.learnt.insert(self.path.clone()) {
            return true;
        }
        if lower_shut || (self.learning && upper_shut) {
            self.state.rules.learn_unreadable(&self.path);
            return false;
        }
        let lower = view.lower.filter(|_| !(self.learning && masks));
        if self.state.classifier.folder(&self.state.rules, &self.path).class != Class::Generated
            || lower.is_some_and(|lower| beneath::status(lower, GIT).is_ok())
        {
            self.learn(LayerPair { upper: view.upper.filter(|_| self.learning), lower });
        }
        true
    }

    fn learn(&mut self, view: LayerPair) {
        self.state.rules.learn_with(
            &self.path,
            |name| view.holder(name).is_some(),
            |path| view.read(path, MAX_IGNORE_FILE_BYTES).unwrap_or_default(),
        );
    }

    /// Deals with a folder that is closed or too deep, and says whether that is all there is to the name.
    ///
    /// What earlier turns reported in it stays as they reported it, for as long as the folder is there.
    fn pass_over(&mut self, up: Option<Statx>) -> Result<bool, Error> {
        let slot = self.state.index.get(&self.path);
        let tracked = slot.filter(|slot| slot.now.is_some_and(|now| now.is_folder()));
        if up.as_ref().is_some_and(is_folder) {
            self.state.closed.insert(self.path.clone());
            return Ok(tracked.is_some());
        }
        if tracked.is_none() && slot.is_none_or(|slot| slot.base.is_none()) && up.is_some() {
            self.state.skipped.insert(self.path.clone());
        }
        let Some(slot) = tracked else { return Ok(false) };
        let mut folders = vec![self.path.clone()];
        while let Some(folder) = folders.pop() {
            for name in self.state.index.names(&folder).collect::<Vec<_>>() {
                let path = join(&folder, &name);
                let deleted = self.state.index.get(&path).filter(|slot| slot.now.is_none());
                self.state.set(&path, deleted)?;
                folders.push(path);
            }
        }
        let base = slot.base.filter(|base| !base.is_folder());
        self.state.set(&self.path, Some(StagedPath { base, now: None, ..slot }))?;
        Ok(false)
    }

    /// Brings the name's own slot up to date, and makes it if this is the first touch.
    fn entry(
        &mut self,
        name: &[u8],
        pair: &Pair,
        visit: Visit,
    ) -> Result<Option<StagedPath>, Error> {
        // A folder that earlier rules skipped has a blank slot, and is only now to get its base.
        let is_lower_folder = pair.entered && pair.low.as_ref().is_some_and(is_folder);
        let known = self.state.index.get(&self.path);
        let known = known.filter(|slot| !(is_lower_folder && *slot == StagedPath::default()));
        if known.is_none() && pair.up.is_none() && pair.low.is_none() {
            return Ok(None);
        }
        let old = known.and_then(|slot| slot.now);
        let hint = visit.hints.map_or(Hint::Look, |hints| hints.hint);
        let store = &self.state.stage.shared.store;
        let is_current = |old: &FileState| {
            hint == Hint::Look
                && (!old.is_secret() || self.state.hidden.secrets.has_file(&self.path))
                && pair.up.is_some_and(|up| old.is_current(&up))
                && (self.live || !matches!(old.content, Content::Hashed(_)) || store.has(old))
        };
        let now = match old.filter(is_current) {
            Some(old) => Some(old),
            None => self.look(visit.view.upper, pair.up, pair.entered, self.live)?,
        };
        let mut slot = match known {
            Some(slot) => slot,
            None => self.first_touch(visit.view.lower, pair, now)?,
        };
        if !same_but_for_racy(slot.now, now) {
            self.found.edits.push((self.path.clone(), slot.now, now));
            if let (Some(now), Some(upper)) = (now.filter(|now| !now.is_folder()), visit.view.upper)
            {
                self.found.linked.extend(now.linked.then_some(now.identity));
                if now.content != Content::Unknown && layers::is_copy(upper, name) {
                    self.found.copies.push((self.path.clone(), now.identity));
                }
            }
        }
        if !alike(slot.now, now) {
            // What an earlier turn listed is applied, even if its folder has been marked as generated since.
            let was_listed = !slot.withheld && !alike(slot.base, slot.now);
            slot.withheld = match self.state.area(&self.path, [slot.base, now]).class {
                // A file of that name makes git use any folder as the repository.
                Class::Ordinary => name == GIT && self.state.rules.scope() != Scope::All,
                Class::Ignored => false,
                Class::Generated => !was_listed,
                Class::Repository => true,
            };
        }
        slot.now = now;
        self.state.set(&self.path, Some(slot))?;
        Ok(Some(slot))
    }

    /// A slot that holds the lower entry as its base, and as what the overlay has shown so far.
    fn first_touch(
        &mut self,
        lower: Option<BorrowedFd>,
        pair: &Pair,
        now: Option<FileState>,
    ) -> Result<StagedPath, Error> {
        let base = self.look(lower, pair.low, pair.entered, false)?;
        let mut slot = StagedPath { base, now: base, ..StagedPath::default() };
        let (Some(base), Some(lower)) = (base, lower) else { return Ok(slot) };
        // The status is taken again, to catch a write while the file was being read.
        let after = beneath::status(lower, split(&self.path).1).ok();
        let changed = after.is_none_or(|status| {
            let time = FileState::new(&status).ctime;
            // A file system without fractions of a second rounds down, by up to two.
            time + if time % SECOND == 0 { 2 * SECOND } else { 0 } > self.state.since
        });
        // A folder's time moves with every name in it, and those answer for themselves.
        let other_mode = now.is_some_and(|now| now.is_folder() && now.mode != base.mode);
        slot.doubted = changed && (!base.is_folder() || other_mode);
        if let Some(log) = &mut self.state.log
            && base.size <= MAX_SIDE_BYTES
            && let Some(bytes) = self.state.stage.shared.store.contents(&base)
        {
            slot.kept_at = Some(log.keep(&bytes)?);
        }
        Ok(slot)
    }

    fn look(
        &mut self,
        layer: Option<BorrowedFd>,
        status: Option<Statx>,
        entered: bool,
        live: bool,
    ) -> Result<Option<FileState>, Error> {
        let (Some(layer), Some(status)) = (layer, status) else { return Ok(None) };
        if !is_file(&status) {
            let is_tracked = is_folder(&status) && entered;
            return Ok(is_tracked.then(|| FileState::folder(status.stx_mode.into())));
        }
        let is_listed = self.state.classifier.file(&self.state.rules, &self.path).is_ordinary();
        let mut reader = FileReader::new(&self.state.stage.shared, &self.state.hidden);
        (reader.live, reader.reading) =
            (live, if is_listed { ReadDepth::Stored } else { ReadDepth::Status });
        let entry = reader.examine(layer, &self.path, &status, None);
        self.found.store_full |= reader.store_full;
        self.found.deferred.append(&mut reader.deferred);
        Ok(self.present(entry)?.flatten())
    }

    /// Gives nothing for a name that is gone or closed. Any other failure ends the pass.
    fn present<T>(&self, result: Result<T, Errno>) -> Result<Option<T>, Error> {
        match result {
            Err(errno) if beneath::is_gone(errno) || errno == Errno::ACCESS => Ok(None),
            Err(errno) => {
                let path = self.state.stage.workdir.join(as_path(&self.path));
                Err(Error::io("read the staged", &path)(errno))
            }
            Ok(found) => Ok(Some(found)),
        }
    }
}

impl StageState<'_> {
    /// Takes in what the latest turn did and no recording saw.
    pub fn catch_up(&mut self) -> Result<(), Error> {
        let learning = self.turn.is_none();
        if learning {
            self.renew_rules(Scope::Default);
        }
        let mut walk = UpperWalk::new(self, None);
        walk.learning = learning;
        walk.run(&Hints::default(), true).map(drop)
    }

    /// Drops the last turn's rules, ready for a walk that learns those of the next.
    pub fn reset(&mut self, scope: Scope) -> Result<(), Error> {
        if !self.ended {
            self.catch_up()?;
        }
        self.renew_rules(scope);
        self.classifier = Classifier::new(&self.stage.workdir);
        // What only the new rules enter may have been touched by any turn.
        self.since = self.created;
        Ok(())
    }

    fn renew_rules(&mut self, scope: Scope) {
        let guarded = std::mem::take(&mut self.rules.guarded);
        self.rules = ScopeRules::above(&self.stage.workdir, scope);
        self.rules.guarded = guarded;
    }
}
