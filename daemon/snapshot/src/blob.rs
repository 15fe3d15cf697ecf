//! Streams of bytes under one name.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use fastcdc::v2020::FastCDC;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::io::StreamReader;

use crate::format::{MIN_BLOB_CHUNK_BYTES, RootChunk, blob_chunks, paginate_blob};
use crate::store::Batch;
use crate::{Error, MAX_FILE_BYTES, Name, Store};

/// A change costs the chunk around it. Other sizes would share no chunk with the blobs that are stored.
const USUAL_CHUNK_BYTES: usize = 8 << 10;
const LARGEST_CHUNK_BYTES: usize = 64 << 10;
const READ_BYTES: u64 = 1 << 20;
const READ_AHEAD: usize = 16;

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
    let (mut rest, mut has_ended) = (Bytes::new(), false);
    while !has_ended {
        let mut buffer = rest.to_vec();
        let mut next = (&mut source).take(READ_BYTES);
        let read = next.read_to_end(&mut buffer).await.map_err(Error::Source)? as u64;
        (size, rest, has_ended) = (size + read, buffer.into(), read < READ_BYTES);
        if size > limit {
            return Err(Error::TooLarge(format!("a blob has at most {limit} bytes")));
        }
        // The end of a chunk must not depend on where a read ended.
        while rest.len() > if has_ended { 0 } else { LARGEST_CHUNK_BYTES } {
            let cutter =
                FastCDC::new(&rest, MIN_BLOB_CHUNK_BYTES, USUAL_CHUNK_BYTES, LARGEST_CHUNK_BYTES);
            let (_, length) = cutter.cut(0, rest.len());
            chunks.push(batch.push(rest.split_to(length), store).await?);
        }
    }
    let pages = batch.finish(paginate_blob(&chunks), store).await?;
    RootChunk::Blob { size, pages }.write(store).await
}

/// Reads a blob. The cause of a failure is an [`Error`] inside the `io::Error`.
pub fn read_blob<S: Store>(store: Arc<S>, name: Name) -> impl AsyncRead + Send + Unpin + 'static {
    let wrong_size = || Error::malformed("its chunks do not add up to its size");
    let chunks = async move {
        let (mut left, chunks) = match RootChunk::read(&store, name).await? {
            RootChunk::Blob { size, pages } => (size, blob_chunks(&store, size, pages).await?),
            RootChunk::FixedBlob { size, chunks } => (size, chunks),
            RootChunk::Tree { .. } => {
                return Err(Error::malformed("it is a tree, where a blob was expected"));
            }
        };
        let fetch = move |name| {
            let store = Arc::clone(&store);
            async move { store.get(name).await.map(Some) }
        };
        let count = move |chunk: Result<Option<Bytes>, Error>| match chunk? {
            Some(chunk) => {
                left = left.checked_sub(chunk.len() as u64).ok_or_else(wrong_size)?;
                Ok(chunk)
            }
            None if left == 0 => Ok(Bytes::new()),
            None => Err(wrong_size()),
        };
        let fetched = stream::iter(chunks).map(fetch).buffered(READ_AHEAD);
        Ok(fetched.chain(stream::iter([Ok(None)])).map(count).boxed())
    };
    StreamReader::new(stream::once(chunks).try_flatten().map_err(io::Error::other).boxed())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_blob_may_reach_its_limit_but_not_pass_it() {
        let folder = tempfile::tempdir().unwrap();
        // Like the real limit, this is a whole number of reads.
        let (store, limit) = (crate::DiskStore::open(folder.path()).unwrap(), READ_BYTES);
        let put = |size| put_up_to(limit, &store, tokio::io::repeat(0).take(size));
        put(limit).await.unwrap();
        assert!(matches!(put(limit + 1).await, Err(Error::TooLarge(_))));
    }

    async fn read(store: &Arc<crate::DiskStore>, root: Name) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        read_blob(Arc::clone(store), root).read_to_end(&mut bytes).await.map(|_| bytes)
    }

    #[tokio::test]
    async fn a_blob_of_format_1_is_still_copied_and_read() {
        let folder = tempfile::tempdir().unwrap();
        let [from, to] =
            ["from", "to"].map(|name| crate::DiskStore::open(folder.path().join(name)));
        let (from, to) = (from.unwrap(), Arc::new(to.unwrap()));
        let (first, last) = (vec![1; 512 << 10], vec![2]);
        // The size, 524,289, is a varint.
        let head = b"cavvy\x01\x01\x81\x80\x20\x02";
        let root = [&head[..], &Name::of(&first).0, &Name::of(&last).0].concat();
        from.put([&root, &first, &last].map(|it| it.clone().into()).into()).await.unwrap();
        crate::copy(Name::of(&root), &from, &to).await.unwrap();
        assert!(read(&to, Name::of(&root)).await.unwrap() == [first, last].concat());
        assert_eq!(crate::names(Name::of(&root), &to).await.unwrap().len(), 3);
    }

    #[tokio::test]
    async fn a_blob_has_to_be_as_large_as_its_root_says() {
        let folder = tempfile::tempdir().unwrap();
        let store = Arc::new(crate::DiskStore::open(folder.path()).unwrap());
        store.put(vec![Bytes::from("abc")]).await.unwrap();
        for (size, chunks, is_sound) in [(3, 1, true), (2, 1, false), (4, 1, false), (6, 2, false)]
        {
            let page = paginate_blob(&vec![Name::of(b"abc"); chunks]);
            let root = RootChunk::Blob { size, pages: vec![Name::of(&page[0])] };
            store.put(page).await.unwrap();
            let root = root.write(&store).await.unwrap();
            assert_eq!(read(&store, root).await.is_ok(), is_sound, "{size}, {chunks}");
        }
    }
}
