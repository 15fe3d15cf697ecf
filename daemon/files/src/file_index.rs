//! The index: a workdir as it was last seen.

use cavvy_beneath::paths::{FileName, components, join, push, split};

use crate::FileState;

/// The in-memory index of a workdir.
#[derive(Default)]
pub struct FileIndex {
    pub root: IndexedFolder,
    pub counts: Counts,
}

/// The totals of an index.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    /// Files, links and folders.
    pub entries: usize,
    /// Files with more than one name.
    pub linked: usize,
}

/// One folder of an index, with all that is beneath it.
#[derive(Default)]
pub struct IndexedFolder {
    pub mode: u32,
    pub watch: Option<i32>,
    /// What it holds is as last seen, and may be out of date.
    pub unreadable: bool,
    /// The ids of the rules that reach this folder and do not get into it.
    pub skipped_by: Box<[u64]>,
    pub files: SortedNames<FileState>,
    pub folders: SortedNames<IndexedFolder>,
}

/// Names in order. A vector costs far less memory than a map, and [`SortedNames::merge`] keeps a burst cheap.
#[derive(Default)]
pub struct SortedNames<T>(Vec<(FileName, T)>);

impl FileIndex {
    /// Sets or removes one entry, while a log is replayed. A folder comes before what it holds.
    pub fn replay(&mut self, path: &[u8], entry: Option<FileState>) -> Option<()> {
        let (parent, name) = split(path);
        let folder = components(parent)
            .try_fold(&mut self.root, |folder, name| folder.folders.get_mut(name))?;
        let before = match entry {
            Some(entry) if !entry.is_folder() => folder.files.insert(name, entry),
            Some(FileState { mode, .. }) => match folder.folders.get_mut(name) {
                Some(known) => Some(FileState::folder(std::mem::replace(&mut known.mode, mode))),
                None => folder
                    .folders
                    .insert(name, IndexedFolder { mode, ..IndexedFolder::default() })
                    .and(None),
            },
            None => folder
                .files
                .remove(name)
                .or_else(|| Some(FileState::folder(folder.folders.remove(name)?.mode))),
        };
        self.counts.update(before, entry);
        Some(())
    }

    /// Visits every folder, parents first, with its path.
    pub fn walk(&self, mut visit: impl FnMut(&[u8], &IndexedFolder)) {
        fn descend(
            folder: &IndexedFolder,
            path: &mut Vec<u8>,
            visit: &mut impl FnMut(&[u8], &IndexedFolder),
        ) {
            visit(path, folder);
            for (name, child) in folder.folders.iter() {
                let length = push(path, name);
                descend(child, path, visit);
                path.truncate(length);
            }
        }
        descend(&self.root, &mut Vec::new(), &mut visit);
    }

    /// The paths of the files that `wanted` picks.
    pub fn find(&self, wanted: impl Fn(&FileState) -> bool) -> Vec<Vec<u8>> {
        let mut found = Vec::new();
        self.walk(|path, folder| {
            let files = folder.files.iter().filter(|(_, entry)| wanted(entry));
            found.extend(files.map(|(name, _)| join(path, name)));
        });
        found
    }

    /// The folders that the rules with this id do not get into, in order.
    pub fn skipped(&self, rules: u64) -> Vec<Vec<u8>> {
        let mut found = Vec::new();
        self.walk(|path, folder| {
            if folder.skipped_by.contains(&rules) {
                found.push(if path.is_empty() { b".".to_vec() } else { path.to_vec() });
            }
        });
        found.sort();
        found
    }
}

impl Counts {
    pub fn update(&mut self, before: Option<FileState>, after: Option<FileState>) {
        let linked =
            |entry: Option<FileState>| usize::from(entry.is_some_and(|entry| entry.linked));
        self.entries = self.entries + usize::from(after.is_some()) - usize::from(before.is_some());
        self.linked = self.linked + linked(after) - linked(before);
    }
}

impl<T> SortedNames<T> {
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &T)> {
        self.0.iter().map(|(name, item)| (&**name, item))
    }

    pub fn names(&self) -> impl Iterator<Item = &[u8]> {
        self.iter().map(|(name, _)| name)
    }

    pub fn into_items(self) -> Vec<(FileName, T)> {
        self.0
    }

    pub fn get_mut(&mut self, name: &[u8]) -> Option<&mut T> {
        self.position(name).ok().map(|at| &mut self.0[at].1)
    }

    /// Adds and removes many names in one pass. Both lists are in order.
    pub fn merge(&mut self, mut added: Vec<(FileName, T)>, removed: &[FileName]) {
        if !removed.is_empty() {
            self.0.retain(|(name, _)| removed.binary_search(name).is_err());
        }
        self.0.reserve_exact(added.len());
        if let [(name, _)] = &added[..] {
            let (Ok(at) | Err(at)) = self.position(name);
            self.0.insert(at, added.remove(0));
        } else if !added.is_empty() {
            self.0.append(&mut added);
            self.0.sort_by(|a, b| a.0.cmp(&b.0));
        }
        self.0.shrink_to_fit();
    }

    fn insert(&mut self, name: &[u8], item: T) -> Option<T> {
        match self.position(name) {
            Ok(at) => Some(std::mem::replace(&mut self.0[at].1, item)),
            Err(at) => {
                self.0.insert(at, (name.into(), item));
                None
            }
        }
    }

    fn remove(&mut self, name: &[u8]) -> Option<T> {
        self.position(name).ok().map(|at| self.0.remove(at).1)
    }

    fn position(&self, name: &[u8]) -> Result<usize, usize> {
        self.0.binary_search_by(|(known, _)| (**known).cmp(name))
    }
}
