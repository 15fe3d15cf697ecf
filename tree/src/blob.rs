//! Streams of bytes under one name.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::io::StreamReader;

use crate::format::{Root, check_length};
use crate::store::Batch;
use crate::{Error, MAX_CHUNK_BYTES, MAX_FILE_BYTES, Name, Store};

const READ_AHEAD: usize = 4;

/// Stores all that `source` gives, up to [`MAX_FILE_BYTES`].
pub async fn put_blob(
    store: &impl Store,
    source: impl AsyncRead + Unpin + Send,
) -> Result<Name, Error> {
    put_up_to(MAX_FILE_BYTES, store, source).await
}

async fn put_up_to(
    limit: u64,
    store: &impl Store,
    mut source: impl AsyncRead + Unpin + Send,
) -> Result<Name, Error> {
    let (mut size, mut chunks, mut batch) = (0, Vec::new(), Batch::default());
    while size == (chunks.len() * MAX_CHUNK_BYTES) as u64 {
        let mut chunk = Vec::new();
        let mut next = (&mut source).take(MAX_CHUNK_BYTES as u64);
        size += next.read_to_end(&mut chunk).await.map_err(Error::Source)? as u64;
        if size > limit {
            return Err(Error::TooLarge(format!("a blob has at most {limit} bytes")));
        }
        if chunk.is_empty() {
            break;
        }
        let name = Name::of(&chunk);
        chunks.push(name);
        if let Some(full) = batch.add(name, chunk.into()) {
            full.offer(store).await?;
        }
    }
    batch.offer(store).await?;
    Root::Blob { size, chunks }.write(store).await
}

/// Reads a blob. The cause of a failure is an [`Error`] inside the `io::Error`.
pub fn read_blob<S: Store>(store: Arc<S>, name: Name) -> impl AsyncRead + Send + Unpin + 'static {
    let chunks = async move {
        let Root::Blob { size, chunks } = Root::read(&store, name).await? else {
            return Err(Error::malformed("it is a tree, where a blob was expected"));
        };
        let fetch = move |(index, name)| {
            let store = Arc::clone(&store);
            async move {
                let chunk: Bytes = store.get(name).await?;
                check_length(&chunk, size, index).map(|()| chunk)
            }
        };
        Ok(stream::iter(chunks).enumerate().map(fetch).buffered(READ_AHEAD).boxed())
    };
    StreamReader::new(stream::once(chunks).try_flatten().map_err(io::Error::other).boxed())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_blob_may_reach_its_limit_but_not_pass_it() {
        let folder = tempfile::tempdir().unwrap();
        // Like the real limit, this is a whole number of chunks.
        let (store, limit) = (crate::Disk::open(folder.path()).unwrap(), MAX_CHUNK_BYTES as u64);
        let put = |size| put_up_to(limit, &store, tokio::io::repeat(0).take(size));
        put(limit).await.unwrap();
        assert!(matches!(put(limit + 1).await, Err(Error::TooLarge(_))));
    }
}
