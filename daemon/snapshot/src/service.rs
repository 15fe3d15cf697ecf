//! The service `Chunks`, over any store.

use std::sync::Arc;

use cavvy_proto::v1::chunks_server::{Chunks, ChunksServer};
use cavvy_proto::v1::{Chunk, ChunkBatch, ChunkNames, PutChunksResponse};
use futures_util::stream::{self, BoxStream, StreamExt};
use tonic::{Request, Response, Status};

use crate::remote::encode;
use crate::store::MAX_NAMES;
use crate::{Error, Name, Store};

const MAX_REQUEST_BYTES: usize = 4 << 20;
const READ_AHEAD: usize = 16;

/// The gRPC service `Chunks` over a [`Store`], as [`serve`] builds it.
pub struct Service<S>(Arc<S>);

/// Serves a store to callers whom someone else has authenticated.
pub fn serve<S: Store>(store: Arc<S>) -> ChunksServer<Service<S>> {
    ChunksServer::new(Service(store)).max_decoding_message_size(MAX_REQUEST_BYTES)
}

#[tonic::async_trait]
impl<S: Store> Chunks for Service<S> {
    type GetStream = BoxStream<'static, Result<Chunk, Status>>;

    async fn missing(&self, request: Request<ChunkNames>) -> Result<Response<ChunkNames>, Status> {
        Ok(Response::new(encode(&self.0.missing(&decode(request.get_ref())?).await?)))
    }

    async fn put(
        &self,
        request: Request<ChunkBatch>,
    ) -> Result<Response<PutChunksResponse>, Status> {
        let chunks = request.into_inner().chunks;
        check_count(chunks.len())?;
        self.0.put(chunks.into_iter().map(Into::into).collect()).await?;
        Ok(Response::new(PutChunksResponse {}))
    }

    async fn get(&self, request: Request<ChunkNames>) -> Result<Response<Self::GetStream>, Status> {
        let store = Arc::clone(&self.0);
        let fetch = move |name| {
            let store = Arc::clone(&store);
            async move { Ok(Chunk { data: store.get(name).await?.into() }) }
        };
        let names = stream::iter(decode(request.get_ref())?);
        Ok(Response::new(names.map(fetch).buffered(READ_AHEAD).boxed()))
    }
}

fn decode(names: &ChunkNames) -> Result<Vec<Name>, Error> {
    check_count(names.names.len())?;
    names.names.iter().map(|name| Ok(Name::try_from(&name[..])?)).collect()
}

fn check_count(count: usize) -> Result<(), Error> {
    if count <= MAX_NAMES {
        return Ok(());
    }
    Err(Error::TooLarge(format!("one call takes at most {MAX_NAMES} chunks; make several")))
}
