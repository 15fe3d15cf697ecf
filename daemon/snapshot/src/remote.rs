//! A store at the other end of the service `Chunks`.

use std::collections::HashSet;
use std::time::Duration;

use bytes::Bytes;
use cavvy_proto::v1::chunks_client::ChunksClient;
use cavvy_proto::v1::{Chunk, ChunkBatch, ChunkNames};
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tonic::client::GrpcService;
use tonic::codegen::{Body, StdError};
use tonic::{Status, Streaming};

use crate::store::MAX_NAMES;
use crate::{Error, Name, Store, verified};

/// The longest wait for an answer, or for the next chunk.
const CALL_LIMIT: Duration = Duration::from_secs(300);
const MAX_PUT_BYTES: usize = 3 << 20;

/// A [`Store`] that is reached over gRPC. Clones share the connection.
#[derive(Clone)]
pub struct RemoteStore(std::sync::Arc<dyn Calls>);

/// A `ChunksClient` on any transport. It hides the transport's type, whose bounds would otherwise follow every
/// future that holds a store.
pub trait Calls: Send + Sync {
    fn missing(&self, names: ChunkNames) -> BoxFuture<'static, Result<ChunkNames, Status>>;
    fn put(&self, batch: ChunkBatch) -> BoxFuture<'static, Result<(), Status>>;
    fn get(&self, names: ChunkNames) -> BoxFuture<'static, Result<Streaming<Chunk>, Status>>;
}

impl<T> Calls for ChunksClient<T>
where
    T: GrpcService<tonic::body::Body> + Clone + Send + Sync + 'static,
    T::Future: Send,
    T::Error: Into<StdError>,
    T::ResponseBody: Body<Data = Bytes> + Send + 'static,
    <T::ResponseBody as Body>::Error: Into<StdError> + Send,
{
    fn missing(&self, names: ChunkNames) -> BoxFuture<'static, Result<ChunkNames, Status>> {
        let mut client = self.clone();
        Box::pin(async move { Ok(Self::missing(&mut client, names).await?.into_inner()) })
    }

    fn put(&self, batch: ChunkBatch) -> BoxFuture<'static, Result<(), Status>> {
        let mut client = self.clone();
        Box::pin(async move { Self::put(&mut client, batch).await.map(drop) })
    }

    fn get(&self, names: ChunkNames) -> BoxFuture<'static, Result<Streaming<Chunk>, Status>> {
        let mut client = self.clone();
        Box::pin(async move { Ok(Self::get(&mut client, names).await?.into_inner()) })
    }
}

impl RemoteStore {
    pub fn new(client: impl Calls + 'static) -> RemoteStore {
        RemoteStore(std::sync::Arc::new(client))
    }

    async fn fetch(
        &self,
        names: Vec<Name>,
    ) -> Result<BoxStream<'static, Result<Bytes, Error>>, Error> {
        let chunks = within_limit(self.0.get(encode(&names))).await?;
        let next = |(mut chunks, mut names): (Streaming<Chunk>, std::vec::IntoIter<Name>)| async {
            let Some(name) = names.next() else { return Ok(None) };
            let chunk = within_limit(chunks.message()).await?.ok_or(Error::NotFound(name))?;
            Ok(Some((verified(name, chunk.data.into())?, (chunks, names))))
        };
        Ok(stream::try_unfold((chunks, names.into_iter()), next).boxed())
    }
}

impl Store for RemoteStore {
    async fn missing(&self, names: &[Name]) -> Result<Vec<Name>, Error> {
        let mut missing = Vec::new();
        for names in names.chunks(MAX_NAMES) {
            let answer = within_limit(self.0.missing(encode(names))).await?;
            // An answer cannot ask for a chunk that was not offered.
            let answer: HashSet<_> = answer.names.into_iter().collect();
            missing.extend(names.iter().filter(|name| answer.contains(&name.0[..])));
        }
        Ok(missing)
    }

    async fn put(&self, chunks: Vec<Bytes>) -> Result<(), Error> {
        let mut waiting = chunks.into_iter().peekable();
        while waiting.peek().is_some() {
            let (mut chunks, mut bytes) = (Vec::new(), 0);
            while bytes < MAX_PUT_BYTES
                && chunks.len() < MAX_NAMES
                && let Some(chunk) = waiting.next()
            {
                bytes += chunk.len();
                chunks.push(chunk.into());
            }
            within_limit(self.0.put(ChunkBatch { chunks })).await?;
        }
        Ok(())
    }

    async fn get(&self, name: Name) -> Result<Bytes, Error> {
        self.fetch(vec![name]).await?.try_next().await?.ok_or(Error::NotFound(name))
    }

    fn get_all(&self, names: Vec<Name>) -> BoxStream<'_, Result<Bytes, Error>> {
        let calls: Vec<_> = names.chunks(MAX_NAMES).map(<[Name]>::to_vec).collect();
        stream::iter(calls).then(|names| self.fetch(names)).try_flatten().boxed()
    }
}

async fn within_limit<T>(call: impl Future<Output = Result<T, Status>>) -> Result<T, Error> {
    let late = |_| Error::Unreachable(format!("no answer in {} seconds", CALL_LIMIT.as_secs()));
    Ok(tokio::time::timeout(CALL_LIMIT, call).await.map_err(late)??)
}

pub(crate) fn encode(names: &[Name]) -> ChunkNames {
    ChunkNames { names: names.iter().map(|name| name.0.to_vec()).collect() }
}
