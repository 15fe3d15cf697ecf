//! What a stage knows of each path that it has touched. It does no I/O.

use std::collections::{BTreeMap, HashMap};

use cavvy_beneath::paths::{Name, join, split};
use serde::{Deserialize, Serialize};

use crate::entry::alike;
use crate::{Content, Entry, Extent};

/// The touched paths, by folder and name.
#[derive(Clone, Default)]
pub struct Index {
    folders: BTreeMap<Vec<u8>, BTreeMap<Name, Slot>>,
    count: usize,
}

/// A path for which the upper layer decides what the overlay shows.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Slot {
    /// The lower entry when the stage first touched the path.
    pub base: Option<Entry>,
    /// Where the stage's own copy of the base's contents starts.
    pub kept_at: Option<u64>,
    /// The lower entry changed after the turn began, so the agent may have started from another one.
    pub doubted: bool,
    /// What the overlay showed at the last look.
    pub now: Option<Entry>,
    /// Nothing lower shows beneath this path, and all that did has a slot. What comes there later is a person's.
    pub masks: bool,
    /// It changed in a generated folder or in `.git`, so it is applied only on request.
    pub withheld: bool,
    /// The identity of the upper file that the kernel copied from the base.
    pub heir: Option<u64>,
}

/// Gives copied files the identity of their originals, by which a file that was moved and edited is a rename.
pub struct Heirs(HashMap<u64, u64>);

impl Index {
    pub fn get(&self, path: &[u8]) -> Option<Slot> {
        let (folder, name) = split(path);
        self.folders.get(folder)?.get(name).copied()
    }

    pub fn set(&mut self, path: &[u8], slot: Option<Slot>) {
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

    pub fn names(&self, folder: &[u8]) -> impl Iterator<Item = Name> {
        self.folders.get(folder).into_iter().flat_map(|names| names.keys().cloned())
    }

    /// Every slot. A folder comes before what it holds.
    pub fn iter(&self) -> impl Iterator<Item = (Vec<u8>, &Slot)> {
        self.folders
            .iter()
            .flat_map(|(folder, names)| names.iter().map(|(name, slot)| (join(folder, name), slot)))
    }

    /// The slots that an apply would act on.
    pub fn pending(&self, extent: Extent) -> impl Iterator<Item = (Vec<u8>, &Slot)> {
        self.iter().filter(move |(_, slot)| {
            (extent == Extent::All || !slot.withheld) && !alike(slot.base, slot.now)
        })
    }

    pub fn heirs(&self) -> Heirs {
        let slots = self.folders.values().flat_map(BTreeMap::values);
        Heirs(slots.filter_map(|slot| Some((slot.heir?, slot.base?.identity))).collect())
    }
}

impl Heirs {
    pub fn knows(&self, identity: u64) -> bool {
        self.0.contains_key(&identity)
    }

    pub fn add(&mut self, heir: u64, original: u64) {
        self.0.insert(heir, original);
    }

    /// A file without a plain hash keeps its own identity, by which the store may have it.
    pub fn trace(&self, entry: Option<Entry>) -> Option<Entry> {
        let original = |entry: &Entry| {
            self.0.get(&entry.identity).filter(|_| matches!(entry.content, Content::Hashed(_)))
        };
        entry.map(|entry| Entry {
            identity: original(&entry).copied().unwrap_or(entry.identity),
            ..entry
        })
    }
}
