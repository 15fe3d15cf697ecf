//! The kinds of folder, which decide how a change is reported and whether it is kept.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use cavvy_beneath::paths::{as_path, prefixes, split};
use serde::{Deserialize, Serialize};

use crate::git::repository::index_of;
use crate::rules::{GIT, ScopeRules};
use crate::{FileState, GitIndex, Scope};

/// The kind of folder that a path lies in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Class {
    /// Each file is reported, kept and applied.
    #[default]
    Ordinary,
    /// A folder that git ignores, or a nested `.git`. It is only counted, but is kept and applied.
    Ignored,
    /// Dependencies and caches, which are only counted.
    Generated,
    /// The workdir's own `.git`. It is counted and kept, but an undo leaves commits and branches alone.
    Repository,
}

/// A path's [`Class`], and the folder under which its changes are counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Area {
    pub class: Class,
    /// The length of that folder's path. It is 0 for an ordinary path.
    top: u32,
}

/// Classifies paths by a set of rules and by what git tracks.
#[derive(Default)]
pub struct Classifier {
    workdir: PathBuf,
    /// The folder that was last asked about, and the answer.
    last: (Vec<u8>, Area),
    /// By the top folder of each repository. They are read when first needed.
    indexes: HashMap<Vec<u8>, Option<GitIndex>>,
}

/// The files that changed in an ignored or generated folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FolderCount {
    pub path: PathBuf,
    pub created: u64,
    pub modified: u64,
    pub deleted: u64,
}

/// Sums up the changes to files that are not ordinary.
#[derive(Default)]
pub struct Counter(BTreeMap<Vec<u8>, [u64; 3]>);

impl Area {
    pub fn is_ordinary(self) -> bool {
        self.class == Class::Ordinary
    }

    pub fn top(self, path: &[u8]) -> &[u8] {
        &path[..self.top as usize]
    }

    /// The area of a folder in this one.
    fn enter(self, rules: &ScopeRules, path: &[u8]) -> Area {
        let class = match self.class {
            _ if rules.scope() == Scope::All => return self,
            // Such as the checkout that `pip install -e` makes in a virtual environment.
            Class::Generated if rules.is_repository(path) => Class::Ignored,
            Class::Generated | Class::Repository => return self,
            _ if path == GIT => Class::Repository,
            _ if split(path).1 == GIT => Class::Ignored,
            _ if rules.is_generated(path) && rules.is_guarded(path) => Class::Ignored,
            _ if rules.is_generated(path) => Class::Generated,
            Class::Ordinary if rules.ignores_folder(path) => Class::Ignored,
            Class::Ordinary | Class::Ignored => return self,
        };
        Area { class, top: if self.is_ordinary() { path.len() as u32 } else { self.top } }
    }
}

impl Classifier {
    pub fn new(workdir: &Path) -> Classifier {
        Classifier { workdir: workdir.to_owned(), ..Classifier::default() }
    }

    /// The rules must have learnt every folder above the path, and must not change for those.
    pub fn folder(&mut self, rules: &ScopeRules, path: &[u8]) -> Area {
        if path.is_empty() { Area::default() } else { self.above(rules, path).enter(rules, path) }
    }

    /// A file that git tracks is ordinary wherever it is.
    pub fn file(&mut self, rules: &ScopeRules, path: &[u8]) -> Area {
        let area = self.above(rules, path);
        // Reading the index before the agent replaces it keeps a file tracked for the whole turn.
        let needs_index = match area.class {
            Class::Ordinary => false,
            Class::Repository => path == b".git/index",
            Class::Ignored | Class::Generated => true,
        };
        if needs_index && self.is_tracked(rules, path, area.top(path)) {
            Area::default()
        } else {
            area
        }
    }

    /// The area of a change. A name that is a file on either side counts as a file.
    pub fn change(
        &mut self,
        rules: &ScopeRules,
        path: &[u8],
        sides: [Option<FileState>; 2],
    ) -> Area {
        if is_of_folder(sides) { self.folder(rules, path) } else { self.file(rules, path) }
    }

    fn above(&mut self, rules: &ScopeRules, path: &[u8]) -> Area {
        let folder = split(path).0;
        if self.last.0 != folder {
            let area = prefixes(folder).fold(Area::default(), |area, it| area.enter(rules, it));
            self.last = (folder.to_vec(), area);
        }
        self.last.1
    }

    /// Whether the nearest repository above `top`, which is the path or a folder above it, tracks the file.
    pub fn is_tracked(&mut self, rules: &ScopeRules, path: &[u8], top: &[u8]) -> bool {
        let Some((top, inside)) = rules.repository_of(&self.workdir, top, path) else {
            return false;
        };
        let key = top.as_os_str().as_encoded_bytes().to_vec();
        let index = self.indexes.entry(key).or_insert_with(|| index_of(&top));
        index.as_ref().is_some_and(|index| index.has(&inside))
    }
}

pub fn is_of_folder(sides: [Option<FileState>; 2]) -> bool {
    sides.iter().flatten().all(FileState::is_folder)
}

impl Counter {
    pub fn add(&mut self, path: &[u8], area: Area, sides: [Option<FileState>; 2]) {
        let column = match sides.map(|side| side.is_some_and(|entry| !entry.is_folder())) {
            _ if area.is_ordinary() => return,
            [false, true] => 0,
            [true, true] => 1,
            [true, false] => 2,
            [false, false] => return,
        };
        self.0.entry(area.top(path).to_vec()).or_default()[column] += 1;
    }

    pub fn into_counts(self) -> Vec<FolderCount> {
        let count = |(path, [created, modified, deleted]): (Vec<u8>, [u64; 3])| FolderCount {
            path: as_path(&path).into(),
            created,
            modified,
            deleted,
        };
        self.0.into_iter().map(count).collect()
    }
}
