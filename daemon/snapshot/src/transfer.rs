//! Goes through the chunks that a root reaches, a page at a time.

use std::collections::HashSet;

use futures_util::TryStreamExt;

use crate::format::{PageReader, RootChunk, TreeEntry, blob_chunks, too_large};
use crate::store::Batch;
use crate::{Error, MAX_TREE_BYTES, Name, Store};

/// Copies what `to` lacks of a tree or blob. The root goes last.
///
/// Nothing is read from `from` that `to` has.
pub async fn copy(root: Name, from: &impl Store, to: &impl Store) -> Result<(), Error> {
    let is_new = !to.missing(&[root]).await?.is_empty();
    let chunk = if is_new { from.get(root).await? } else { to.get(root).await? };
    let mut room = MAX_TREE_BYTES;
    match RootChunk::decode(&chunk)? {
        RootChunk::FixedBlob { chunks, .. } => transfer(chunks, from, to, &mut room).await?,
        RootChunk::Blob { size, pages } => {
            transfer(pages.clone(), from, to, &mut room).await?;
            transfer(blob_chunks(to, size, pages).await?, from, to, &mut room).await?;
        }
        RootChunk::Tree { pages } => {
            let lacking: HashSet<_> = to.missing(&pages).await?.into_iter().collect();
            let mut reader = PageReader::default();
            for name in pages {
                let is_new = lacking.contains(&name);
                let page = if is_new { from.get(name).await? } else { to.get(name).await? };
                transfer(contents(&reader.page(&page)?), from, to, &mut room).await?;
                if is_new {
                    to.put(vec![page]).await?;
                }
            }
        }
    }
    if is_new { to.put(vec![chunk]).await } else { Ok(()) }
}

/// Makes sure that `root` is a well-formed tree whose chunks are all stored, which counts as their use.
pub async fn check(root: Name, store: &impl Store) -> Result<(), Error> {
    require(store, &[root]).await?;
    let pages = RootChunk::read(store, root).await?.pages()?;
    require(store, &pages).await?;
    let mut reader = PageReader::default();
    for name in pages {
        require(store, &contents(&reader.page(&store.get(name).await?)?)).await?;
    }
    Ok(())
}

/// Every chunk of a tree or blob, with the root.
pub async fn names(root: Name, store: &impl Store) -> Result<HashSet<Name>, Error> {
    let mut names = HashSet::from([root]);
    match RootChunk::read(store, root).await? {
        RootChunk::FixedBlob { chunks, .. } => names.extend(chunks),
        RootChunk::Blob { size, pages } => {
            names.extend(&pages);
            names.extend(blob_chunks(store, size, pages).await?);
        }
        RootChunk::Tree { pages } => {
            names.extend(&pages);
            let (mut reader, mut pages) = (PageReader::default(), store.get_all(pages));
            while let Some(page) = pages.try_next().await? {
                names.extend(contents(&reader.page(&page)?));
            }
        }
    }
    Ok(names)
}

async fn require(store: &impl Store, names: &[Name]) -> Result<(), Error> {
    store.missing(names).await?.first().map_or(Ok(()), |&name| Err(Error::NotFound(name)))
}

async fn transfer(
    mut names: Vec<Name>,
    from: &impl Store,
    to: &impl Store,
    room: &mut u64,
) -> Result<(), Error> {
    names.sort_unstable();
    names.dedup();
    let missing = to.missing(&names).await?;
    let (mut chunks, mut batch) = (from.get_all(missing.clone()), Batch::default());
    for name in missing {
        let chunk = chunks.try_next().await?.ok_or(Error::NotFound(name))?;
        *room = room.checked_sub(chunk.len() as u64).ok_or_else(too_large)?;
        if let Some(full) = batch.add(name, chunk) {
            to.put(full.into_chunks()).await?;
        }
    }
    to.put(batch.into_chunks()).await
}

fn contents(entries: &[TreeEntry]) -> Vec<Name> {
    entries.iter().flat_map(TreeEntry::chunks).copied().collect()
}
