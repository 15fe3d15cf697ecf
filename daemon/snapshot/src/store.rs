//! Where chunks are kept.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};

use crate::{Error, Name};

pub const MAX_CHUNK_BYTES: usize = 512 << 10;

/// The most names in one question.
pub(crate) const MAX_NAMES: usize = 4096;
const READ_AHEAD: usize = 16;

/// A set of chunks of up to [`MAX_CHUNK_BYTES`].
pub trait Store: Send + Sync + 'static {
    /// Those of the names that are not stored. The others count as used just now.
    fn missing(&self, names: &[Name]) -> impl Future<Output = Result<Vec<Name>, Error>> + Send;

    fn put(&self, chunks: Vec<Bytes>) -> impl Future<Output = Result<(), Error>> + Send;

    /// A chunk, which has been checked against its name.
    fn get(&self, name: Name) -> impl Future<Output = Result<Bytes, Error>> + Send;

    /// The same for many, in their order.
    fn get_all(&self, names: Vec<Name>) -> BoxStream<'_, Result<Bytes, Error>> {
        stream::iter(names).map(|name| self.get(name)).buffered(READ_AHEAD).boxed()
    }
}

impl<S: Store> Store for Arc<S> {
    fn missing(&self, names: &[Name]) -> impl Future<Output = Result<Vec<Name>, Error>> + Send {
        S::missing(self, names)
    }

    fn put(&self, chunks: Vec<Bytes>) -> impl Future<Output = Result<(), Error>> + Send {
        S::put(self, chunks)
    }

    fn get(&self, name: Name) -> impl Future<Output = Result<Bytes, Error>> + Send {
        S::get(self, name)
    }

    fn get_all(&self, names: Vec<Name>) -> BoxStream<'_, Result<Bytes, Error>> {
        S::get_all(self, names)
    }
}

/// For a store's `get`: the chunk, if it is the one with that name.
pub fn verified(name: Name, chunk: Bytes) -> Result<Bytes, Error> {
    let is_right = chunk.len() <= MAX_CHUNK_BYTES && Name::of(&chunk) == name;
    if is_right { Ok(chunk) } else { Err(Error::Damaged(name)) }
}

/// For a store's `put`: each chunk with its name, if none is too large.
pub fn name_all(chunks: Vec<Bytes>) -> Result<Vec<(Name, Bytes)>, Error> {
    if chunks.iter().any(|chunk| chunk.len() > MAX_CHUNK_BYTES) {
        return Err(Error::TooLarge(format!("a chunk has at most {MAX_CHUNK_BYTES} bytes")));
    }
    Ok(chunks.into_iter().map(|chunk| (Name::of(&chunk), chunk)).collect())
}

/// Chunks that travel together, in well under gRPC's usual 4 MiB.
#[derive(Default)]
pub(crate) struct Batch {
    pub chunks: Vec<(Name, Bytes)>,
    pub bytes: u64,
}

impl Batch {
    /// Adds a chunk, and gives the batch up if that fills it.
    pub fn add(&mut self, name: Name, chunk: Bytes) -> Option<Batch> {
        self.bytes += chunk.len() as u64;
        self.chunks.push((name, chunk));
        (self.bytes >= 2 << 20 || self.chunks.len() >= 1024).then(|| std::mem::take(self))
    }

    /// Adds a chunk and returns its name. If that fills the batch, the batch is offered to the store.
    pub async fn push(&mut self, chunk: Bytes, store: &impl Store) -> Result<Name, Error> {
        let name = Name::of(&chunk);
        if let Some(full) = self.add(name, chunk) {
            full.offer(store).await?;
        }
        Ok(name)
    }

    /// Offers all that it holds and then these pages, and returns the names of the pages.
    pub async fn finish(
        mut self,
        pages: Vec<Bytes>,
        store: &impl Store,
    ) -> Result<Vec<Name>, Error> {
        let mut names = Vec::new();
        for page in pages {
            names.push(self.push(page, store).await?);
        }
        self.offer(store).await.map(|_| names)
    }

    pub fn into_chunks(self) -> Vec<Bytes> {
        self.chunks.into_iter().map(|(_, chunk)| chunk).collect()
    }

    /// Sends what the store lacks, and returns the size of that.
    pub async fn offer(mut self, store: &impl Store) -> Result<u64, Error> {
        let names: Vec<_> = self.chunks.iter().map(|(name, _)| *name).collect();
        let mut missing: HashSet<_> = store.missing(&names).await?.into_iter().collect();
        self.chunks.retain(|(name, _)| missing.remove(name));
        let sent = self.chunks.iter().map(|(_, chunk)| chunk.len() as u64).sum();
        if !self.chunks.is_empty() {
            store.put(self.into_chunks()).await?;
        }
        Ok(sent)
    }
}
