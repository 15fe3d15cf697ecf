//! Two trees side by side, and the tree that has only some of the changes between them.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};

use cavvy_beneath::paths::{ancestors, as_path};
use cavvy_files::ChosenPaths;
use futures_util::TryStreamExt;

use crate::format::{Node, PageReader, RootChunk, TreeEntry, paginate, read_tree};
use crate::store::Batch;
use crate::{Error, Name, Store};

/// About how many pages can be read in one go in the time that the search for one path takes.
const PAGES_PER_SEARCH: usize = 8;

/// One path in the two trees.
#[derive(Default)]
pub struct Sides {
    pub base: Option<Node>,
    pub tree: Option<Node>,
}

/// The paths of two trees.
pub type AllSides = BTreeMap<Vec<u8>, Sides>;

pub async fn read(store: &impl Store, base: Name, tree: Name) -> Result<AllSides, Error> {
    let mut sides = AllSides::new();
    for TreeEntry { path, node } in read_tree(store, base).await? {
        sides.entry(path).or_default().base = Some(node);
    }
    for TreeEntry { path, node } in read_tree(store, tree).await? {
        sides.entry(path).or_default().tree = Some(node);
    }
    Ok(sides)
}

/// As [`read`], but of the pages that both trees share it reads only those that may have one of the paths `also`.
pub async fn read_changed(
    store: &impl Store,
    [base, tree]: [Name; 2],
    also: impl ExactSizeIterator<Item = &[u8]>,
) -> Result<AllSides, Error> {
    let pages = [
        RootChunk::read(store, base).await?.pages()?,
        RootChunk::read(store, tree).await?.pages()?,
    ];
    let in_base: HashSet<_> = pages[0].iter().collect();
    let shared: Vec<_> = pages[1].iter().copied().filter(|page| in_base.contains(page)).collect();
    if also.len() * PAGES_PER_SEARCH >= shared.len() {
        return read(store, base, tree).await;
    }
    let (mut skipped, mut starts) =
        (HashSet::<_>::from_iter(shared.iter().copied()), HashMap::new());
    for path in also {
        skipped.remove(&page_of(store, &shared, &mut starts, path).await?);
    }
    let mut all = AllSides::new();
    for (pages, is_base) in pages.iter().zip([true, false]) {
        let wanted = (0..pages.len()).filter(|&at| !skipped.contains(&pages[at]));
        let wanted: Vec<_> = wanted.collect();
        let mut fetched = store.get_all(wanted.iter().map(|&at| pages[at]).collect());
        let mut reader = PageReader::default();
        for at in wanted {
            let page = fetched.try_next().await?.ok_or(Error::NotFound(pages[at]))?;
            let follows = at == 0 || !skipped.contains(&pages[at - 1]);
            let entries = if follows { reader.page(&page) } else { reader.later_page(&page) };
            for TreeEntry { path, node } in entries? {
                let sides = all.entry(path).or_default();
                *if is_base { &mut sides.base } else { &mut sides.tree } = Some(node);
            }
        }
    }
    Ok(all)
}

/// The only one of these pages that can have a path. `starts` has the first path of those that have been read.
async fn page_of(
    store: &impl Store,
    mut pages: &[Name],
    starts: &mut HashMap<Name, Vec<u8>>,
    path: &[u8],
) -> Result<Name, Error> {
    while pages.len() > 1 {
        let (left, right) = pages.split_at(pages.len() / 2);
        if let Entry::Vacant(start) = starts.entry(right[0]) {
            let entries = PageReader::default().later_page(&store.get(right[0]).await?)?;
            start.insert(entries.into_iter().next().map(|first| first.path).unwrap_or_default());
        }
        pages = if as_path(path) < as_path(&starts[&right[0]]) { left } else { right };
    }
    Ok(pages[0])
}

/// Each deleted file whose contents appear under a new name, with that name.
pub fn renames(all: &AllSides) -> Vec<[&[u8]; 2]> {
    let mut gone = HashMap::<_, Vec<_>>::new();
    for (path, sides) in all.iter().rev().filter(|(_, sides)| sides.tree.is_none()) {
        if let Some(node @ (Node::File { size: 1.., .. } | Node::Link { .. })) = &sides.base {
            gone.entry(node).or_default().push(&path[..]);
        }
    }
    let new = all.iter().filter(|(_, sides)| sides.base.is_none());
    new.filter_map(|(path, sides)| Some([gone.get_mut(sides.tree.as_ref()?)?.pop()?, &path[..]]))
        .collect()
}

/// Takes the changes that are not chosen out of the second tree, and stores what is left of it.
pub async fn narrow(
    store: &impl Store,
    all: &mut AllSides,
    chosen: &ChosenPaths,
) -> Result<Name, Error> {
    for (_, sides) in all.iter_mut().filter(|(path, _)| !chosen.contains(path)) {
        sides.tree.clone_from(&sides.base);
    }
    let new = all.iter().filter(|(_, sides)| sides.tree.is_some() && sides.tree != sides.base);
    let needed: Vec<_> = new.flat_map(|(path, _)| ancestors(path)).map(<[u8]>::to_vec).collect();
    for folder in needed {
        all.entry(folder).or_default().tree = Some(Node::Folder);
    }
    let entry = |(path, sides): (&Vec<u8>, &Sides)| {
        sides.tree.clone().map(|node| TreeEntry { path: path.clone(), node })
    };
    let (mut batch, mut pages) = (Batch::default(), Vec::new());
    for page in paginate(all.iter().filter_map(entry).collect())? {
        let name = Name::of(&page);
        pages.push(name);
        if let Some(full) = batch.add(name, page) {
            full.offer(store).await?;
        }
    }
    batch.offer(store).await?;
    RootChunk::Tree { pages }.write(store).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DiskStore;

    #[tokio::test]
    async fn only_the_pages_that_differ_or_are_asked_for_are_read() {
        let folder = tempfile::tempdir().unwrap();
        let store = DiskStore::open(folder.path()).unwrap();
        let link = |target: &str| Some(Node::Link { target: target.repeat(100).into() });
        let path = |number: u32| format!("d/{number:05}").into_bytes();
        let mut trees = Vec::new();
        for changed in [7_000, 15_000] {
            let side = |it| {
                (path(it), Sides { base: None, tree: link(if it == changed { "b" } else { "a" }) })
            };
            let mut all: AllSides = (0..20_000).map(side).collect();
            trees.push(narrow(&store, &mut all, &ChosenPaths::default()).await.unwrap());
        }
        let asked = [0, 11_111, 19_999].map(path);
        let found = read_changed(&store, [trees[0], trees[1]], asked.iter().map(Vec::as_slice))
            .await
            .unwrap();
        let changed =
            found.iter().filter(|(_, sides)| sides.base != sides.tree).map(|it| it.0.clone());
        assert_eq!(Vec::from_iter(changed), [7_000, 15_000].map(path));
        assert!(asked.iter().all(|path| found[path].tree == link("a")));
        assert!(found.len() < 5_000, "{}", found.len());
    }
}
