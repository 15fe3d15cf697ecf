//! What a stage knows of each path that it has touched. It does no I/O.

use std::collections::{BTreeMap, HashMap};

use cavvy_beneath::paths::{FileName, join, split};
use serde::{Deserialize, Serialize};

use crate::file_state::alike;
use crate::{Content, Extent, FileState};

/// Every path that a stage has touched, by folder and name.
#[derive(Clone, Default)]
pub struct StageIndex {
    folders: BTreeMap<Vec<u8>, BTreeMap<FileName, StagedPath>>,
    count: usize,
}

/// What a stage knows of one path that the upper layer changes or hides.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct StagedPath {
    /// The lower entry when the stage first touched the path.
    pub base: Option<FileState>,
    /// Where the stage's own copy of the base's contents starts.
    pub kept_at: Option<u64>,
    /// The lower entry changed after the turn began, so the agent may have started from another one.
    pub doubted: bool,
    /// What the overlay showed at the last look.
    pub now: Option<FileState>,
    /// The upper layer hides all that is beneath this path in the lower one, and each name that was there has a
    /// slot. A name that appears there later was made outside the stage.
    pub masks: bool,
    /// It changed in a generated folder or in `.git`, so it is applied only on request.
    pub withheld: bool,
    /// The identity of the upper file that the kernel copied from the base.
    pub copy_identity: Option<u64>,
}

/// Maps each file that the overlay copied up to its original, so that a file that was moved and edited counts
/// as a rename.
pub struct InodeMap(HashMap<u64, u64>);

impl StageIndex {
    pub fn get(&self, path: &[u8]) -> Option<StagedPath> {
        let (folder, name) = split(path);
        self.folders.get(folder)?.get(name).copied()
    }

    pub fn set(&mut self, path: &[u8], slot: Option<StagedPath>) {
        let (folder, name) = split(path);
        let names = self.folders.entry(folder.to_vec()).or_default();
        let before = match slot {
            Some(slot) => names.insert(name.into(), slot),
            None => names.remove(name),
        };
        if names.is_empty() {
            self.folders.remove(folder);
        }
        self.count = self.count + usize::from(slot.is_some()) - usize::from(before.is_some());
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn names(&self, folder: &[u8]) -> impl Iterator<Item = FileName> {
        self.folders.get(folder).into_iter().flat_map(|names| names.keys().cloned())
    }

    /// Every slot. A folder comes before what it holds.
    pub fn iter(&self) -> impl Iterator<Item = (Vec<u8>, &StagedPath)> {
        self.folders
            .iter()
            .flat_map(|(folder, names)| names.iter().map(|(name, slot)| (join(folder, name), slot)))
    }

    /// The slots that an apply would act on.
    pub fn pending(&self, extent: Extent) -> impl Iterator<Item = (Vec<u8>, &StagedPath)> {
        self.iter().filter(move |(_, slot)| {
            (extent == Extent::All || !slot.withheld) && !alike(slot.base, slot.now)
        })
    }

    pub fn inodes(&self) -> InodeMap {
        let slots = self.folders.values().flat_map(BTreeMap::values);
        InodeMap(
            slots.filter_map(|slot| Some((slot.copy_identity?, slot.base?.identity))).collect(),
        )
    }
}

impl InodeMap {
    pub fn knows(&self, identity: u64) -> bool {
        self.0.contains_key(&identity)
    }

    pub fn add(&mut self, copy_identity: u64, original: u64) {
        self.0.insert(copy_identity, original);
    }

    /// A file without a plain hash keeps its own identity, by which the store may have it.
    pub fn trace(&self, entry: Option<FileState>) -> Option<FileState> {
        let original = |entry: &FileState| {
            self.0.get(&entry.identity).filter(|_| matches!(entry.content, Content::Hashed(_)))
        };
        entry.map(|entry| FileState {
            identity: original(&entry).copied().unwrap_or(entry.identity),
            ..entry
        })
    }
}
