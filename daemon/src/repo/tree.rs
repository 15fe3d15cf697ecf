//! Edits a commit's tree. Only the folders on the way to a changed path are read or written.

use std::collections::{BTreeMap, BTreeSet};

use cavvy_beneath::paths::{ancestors, components, join, split};

use super::git::{Git, cut, is_id, unexpected};
use crate::request::Refusal;

const TYPE_BITS: u32 = 0o170_000;
const FOLDER: u32 = 0o040_000;
const REGULAR: u32 = 0o100_000;
const LINK: u32 = 0o120_000;
const SUBMODULE: u32 = 0o160_000;

/// What a tree has under one name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    pub mode: u32,
    pub id: String,
}

/// What each changed path gets. `None` removes it.
pub type Edits = BTreeMap<Vec<u8>, Option<Entry>>;

/// Some folders of a tree by their paths, each with its entries by their names.
#[derive(Default)]
pub struct Tree(BTreeMap<Vec<u8>, BTreeMap<Vec<u8>, Entry>>);

impl Entry {
    pub fn is_regular(&self) -> bool {
        self.mode & TYPE_BITS == REGULAR
    }

    /// Whether it is a regular file or a link.
    pub fn is_file(&self) -> bool {
        self.is_regular() || self.mode == LINK
    }

    fn is_folder(&self) -> bool {
        self.mode == FOLDER
    }

    /// As `git ls-tree -z` prints it.
    pub fn line(&self, name: &[u8]) -> Vec<u8> {
        let kind = match self.mode {
            FOLDER => "tree",
            SUBMODULE => "commit",
            _ => "blob",
        };
        [format!("{:06o} {kind} {}\t", self.mode, self.id).as_bytes(), name, b"\0"].concat()
    }
}

impl Tree {
    /// Reads the folders of a commit that lead to these paths.
    pub async fn read(git: &Git, commit: &str, paths: Vec<&[u8]>) -> Result<Self, Refusal> {
        let root = format!("{commit}^{{tree}}");
        let wanted: BTreeSet<_> = paths.into_iter().flat_map(ancestors).collect();
        let (mut tree, mut level) = (Self::default(), vec![(Vec::new(), root)]);
        while !level.is_empty() {
            let ids: Vec<_> = level.iter().map(|(_, id)| id.as_str()).collect();
            let objects = git.objects(&ids).await?;
            for ((folder, _), object) in std::mem::take(&mut level).into_iter().zip(objects) {
                let entries =
                    parse(&object, commit.len() / 2).ok_or_else(|| unexpected("cat-file"))?;
                let inner = entries.iter().filter(|(_, entry)| entry.is_folder());
                let inner = inner.map(|(name, entry)| (join(&folder, name), entry.id.clone()));
                level.extend(inner.filter(|(path, _)| wanted.contains(&path[..])));
                tree.0.insert(folder, entries);
            }
        }
        Ok(tree)
    }

    pub fn file(&self, path: &[u8]) -> Option<&Entry> {
        self.get(path).filter(|entry| entry.is_file())
    }

    pub fn is_in_submodule(&self, path: &[u8]) -> bool {
        ancestors(path).chain([path]).any(|it| self.get(it).is_some_and(|it| it.mode == SUBMODULE))
    }

    /// Writes the edited tree. Returns its id, and the paths at which a file has replaced a folder that
    /// still had something in it, or a folder a file.
    pub async fn write(
        mut self,
        git: &Git,
        edits: &Edits,
    ) -> Result<(String, Vec<Vec<u8>>), Refusal> {
        // By depth and folder: each name with whether it is a folder's, and what it gets.
        let mut levels = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        let edit =
            |levels: &mut BTreeMap<_, BTreeMap<Vec<u8>, Vec<_>>>, path: &[u8], is_folder, entry| {
                let (folder, name) = split(path);
                let level = levels.entry(components(folder).count()).or_default();
                level.entry(folder.into()).or_default().push((name.to_vec(), is_folder, entry));
            };
        levels.entry(0).or_default().entry(Vec::new()).or_default();
        edits.iter().for_each(|(path, entry)| edit(&mut levels, path, false, entry.clone()));
        let (mut root, mut clashes) = (String::new(), Vec::new());
        while let Some((_, level)) = levels.pop_last() {
            let (mut written, mut input) = (Vec::new(), Vec::new());
            for (folder, mut edits) in level {
                let mut entries = self.0.remove(&folder).unwrap_or_default();
                edits.sort_by_key(|(_, _, entry): &(_, _, Option<Entry>)| entry.is_some());
                for (name, is_folder, entry) in edits {
                    let is_other = entries.get(&name).is_some_and(|it| it.is_folder() != is_folder);
                    clashes.extend((is_other && entry.is_some()).then(|| join(&folder, &name)));
                    match entry {
                        Some(entry) => drop(entries.insert(name, entry)),
                        None if is_other => {}
                        None => drop(entries.remove(&name)),
                    }
                }
                if entries.is_empty() && !folder.is_empty() {
                    edit(&mut levels, &folder, true, None);
                    continue;
                }
                input.extend(entries.iter().flat_map(|(name, entry)| entry.line(name)).chain([0]));
                written.push(folder);
            }
            // A partial clone lacks some of the blobs that stay.
            let ids = git.text(&["mktree", "-z", "--batch", "--missing"], input).await?;
            let mut ids = ids.lines().filter(|id| is_id(id));
            for folder in written {
                let id = ids.next().ok_or_else(|| unexpected("mktree"))?.into();
                if folder.is_empty() {
                    root = id;
                } else {
                    edit(&mut levels, &folder, true, Some(Entry { mode: FOLDER, id }));
                }
            }
        }
        Ok((root, clashes))
    }

    fn get(&self, path: &[u8]) -> Option<&Entry> {
        let (folder, name) = split(path);
        self.0.get(folder)?.get(name)
    }
}

fn parse(mut object: &[u8], id_bytes: usize) -> Option<BTreeMap<Vec<u8>, Entry>> {
    let mut entries = BTreeMap::new();
    while !object.is_empty() {
        let (head, rest) = cut(object, 0)?;
        let ((mode, name), (id, rest)) = (cut(head, b' ')?, rest.split_at_checked(id_bytes)?);
        let mode = u32::from_str_radix(std::str::from_utf8(mode).ok()?, 8).ok()?;
        let id = id.iter().map(|byte| format!("{byte:02x}")).collect();
        entries.insert(name.into(), Entry { mode, id });
        object = rest;
    }
    Some(entries)
}
