//! A stage in memory: its index, and the rules by which the upper layer is read.

use std::collections::{BTreeSet, HashSet};

use super::Stage;
use super::folder::{self, Lock};
use super::index::{StageIndex, StagedPath};
use super::log::{self, SavedStage, StageLog, StageRecord};
use crate::class::{Area, Class, Classifier, Counter};
use crate::hidden::HiddenPaths;
use crate::net_edits::{Delta, NetEdits};
use crate::outcome::Summary;
use crate::rules::ScopeRules;
use crate::{Content, Error, Extent, FileState};

/// A stage as it is loaded from its log.
pub struct StageState<'a> {
    pub stage: &'a Stage,
    pub hidden: HiddenPaths,
    pub index: StageIndex,
    /// Without it, what is found stays in memory. It comes before the lock, so as to be flushed under it.
    pub log: Option<StageLog>,
    pub lock: Option<Lock>,
    pub rules: ScopeRules,
    /// The paths whose rules are known. Any other folder was untouched when the turn began, so the lower layer has
    /// its rules.
    pub learnt: HashSet<Vec<u8>>,
    /// A lower entry that changed after this time is not surely the one that the agent saw.
    pub since: i64,
    /// When the latest turn began, and the index then.
    pub turn: Option<(i64, StageIndex)>,
    pub classifier: Classifier,
    /// The touched folders whose files are not listed.
    pub skipped: BTreeSet<Vec<u8>>,
    /// Those of them that cannot be entered.
    pub closed: BTreeSet<Vec<u8>>,
    pub created: i64,
    pub ended: bool,
}

impl<'a> StageState<'a> {
    /// Gives nothing if the stage does not exist. Without the lock, it is only read.
    pub fn load(stage: &'a Stage, lock: Option<Lock>) -> Result<Option<StageState<'a>>, Error> {
        let hidden = stage.shared.hidden.within(&stage.workdir)?;
        let Some(created) = folder::created_at(&stage.dir)? else { return Ok(None) };
        let saved = SavedStage::read(&stage.dir)?;
        let mut state = StageState {
            stage,
            hidden,
            log: lock.as_ref().map(|_| StageLog::open(&stage.dir, &saved)).transpose()?,
            lock,
            index: saved.index,
            rules: ScopeRules::new(Default::default()),
            learnt: HashSet::new(),
            since: created,
            turn: None,
            classifier: Classifier::new(&stage.workdir),
            skipped: BTreeSet::new(),
            closed: BTreeSet::new(),
            created,
            ended: true,
        };
        if let Some(turn) = saved.turn {
            (state.rules, state.learnt) = (ScopeRules::new(turn.sources), turn.learnt);
            (state.since, state.ended) = (turn.began, turn.ended);
            state.turn = Some((turn.began, turn.start));
        }
        let store = &stage.shared.store;
        state.rules.guarded =
            store.guarded(&stage.workdir).map_err(Error::io("read", store.dir()))?;
        Ok(Some(state))
    }

    pub fn begin(&mut self, began: i64) -> Result<(), Error> {
        (self.since, self.learnt) = (began, self.index.iter().map(|(path, _)| path).collect());
        let record = StageRecord::Began(began, Box::new(self.rules.sources.clone()));
        self.log.as_mut().map_or(Ok(()), |log| log.renew(&self.index, &record))
    }

    pub fn end(&mut self) -> Result<(), Error> {
        let Some(log) = &mut self.log else { return Ok(()) };
        log.write(&StageRecord::Ended(Box::new(self.rules.sources.clone())))?;
        log.flush()
    }

    pub fn set(&mut self, path: &[u8], slot: Option<StagedPath>) -> Result<(), Error> {
        if self.index.get(path) == slot {
            return Ok(());
        }
        self.index.set(path, slot);
        let limit = self.stage.shared.limits.max_files;
        if self.index.count() > limit {
            return Err(Error::TooManyFiles { workdir: self.stage.workdir.clone(), limit });
        }
        self.log.as_mut().map_or(Ok(()), |log| log.write(&StageRecord::Set(path, slot)))
    }

    pub fn area(&mut self, path: &[u8], sides: [Option<FileState>; 2]) -> Area {
        self.classifier.change(&self.rules, path, sides)
    }

    /// The pending changes to files, sorted by path.
    pub fn deltas(&mut self, extent: Extent) -> Vec<Delta> {
        let (mut net_edits, inodes) = (NetEdits::default(), self.index.inodes());
        for (path, slot) in self.index.pending(extent) {
            let area = self.classifier.change(&self.rules, &path, [slot.base, slot.now]);
            if extent.has(area.class) {
                self.revive(slot);
                net_edits.add(&path, slot.base, inodes.trace(slot.now));
            }
        }
        net_edits.into_sorted()
    }

    /// The result of a turn with these net changes.
    pub fn summary(&mut self, net: NetEdits) -> Summary {
        let (mut edits, mut counter) = (net.into_edits(), Counter::default());
        for edit in &mut edits {
            let area = self.area(&edit.path, [edit.before, edit.after]);
            counter.add(&edit.path, area, [edit.before, edit.after]);
            (edit.class, edit.undone) =
                (area.class, matches!(area.class, Class::Ordinary | Class::Ignored));
        }
        let skipped = self.skipped.union(&self.closed).cloned().collect();
        Summary {
            edits,
            counts: counter.into_counts(),
            skipped,
            is_staged: true,
            ..Summary::default()
        }
    }

    /// Puts a base's contents back in the store, if a collection has taken them. The caller has a lease.
    pub fn revive(&self, slot: &StagedPath) {
        let store = &self.stage.shared.store;
        if let (Some(base), Some(offset)) = (slot.base, slot.kept_at)
            && let Content::Hashed(hash) = base.content
            && !store.has(&base)
            && let Ok(bytes) = log::kept(&self.stage.dir, &base, offset)
            && blake3::hash(&bytes) == hash
        {
            store.put(&hash, &bytes);
        }
    }
}
