//! `cavvy.v1.Chunks`, as a hub serves it: each caller uploads into a namespace of its own, so none
//! can learn whether another has a given content.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll};

use cavvy_proto::v1::chunks_server::SERVICE_NAME;
use cavvy_snapshot::{Bytes, Error, Name, Store};
use futures_util::future::BoxFuture;
use hyper::{Request, Response};
use tonic::body::Body;
use tonic::server::NamedService;

use super::Hub;
use super::chunk_store::ChunkStore;
use crate::request::Account;

/// The gRPC service, which gives each call a store for its caller.
#[derive(Clone)]
pub struct Service(pub Arc<Hub>);

impl NamedService for Service {
    const NAME: &'static str = SERVICE_NAME;
}

impl tower::Service<Request<Body>> for Service {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (hub, account) = (self.0.clone(), crate::grpc::account(request.extensions()));
        let store = CallerStore {
            own: hub.chunks.in_namespace(account.id.as_str()),
            readable: LazyLock::new(Box::new(move || readable(&hub, &account))),
            last_found: AtomicUsize::new(0),
        };
        cavvy_snapshot::serve(Arc::new(store)).call(request)
    }
}

/// The chunks of one call.
struct CallerStore {
    own: ChunkStore,
    /// Where `get` looks. Only that method needs it, and it takes a walk through all sessions.
    readable: LazyLock<Vec<ChunkStore>, Box<dyn FnOnce() -> Vec<ChunkStore> + Send>>,
    /// The index of the one that had the last chunk, which is likely to have the next.
    last_found: AtomicUsize,
}

/// The caller's own namespace, and then those of the uploaded sessions that it sees.
fn readable(hub: &Hub, account: &Account) -> Vec<ChunkStore> {
    let view = hub.view();
    let seen =
        view.sessions.values().filter(|it| !it.roots.is_empty() && account.sees(&it.creator));
    let mut others: BTreeSet<_> = seen.map(|session| session.chunk_namespace.as_str()).collect();
    let own = account.id.as_str();
    others.remove(own);
    [own].into_iter().chain(others).map(|namespace| hub.chunks.in_namespace(namespace)).collect()
}

impl Store for CallerStore {
    async fn missing(&self, names: &[Name]) -> Result<Vec<Name>, Error> {
        self.own.missing(names).await
    }

    async fn put(&self, chunks: Vec<Bytes>) -> Result<(), Error> {
        self.own.put(chunks).await
    }

    async fn get(&self, name: Name) -> Result<Bytes, Error> {
        let (first, count) = (self.last_found.load(Ordering::Relaxed), self.readable.len());
        for at in (first..count).chain(0..first) {
            match self.readable[at].get(name).await {
                Err(Error::NotFound(_)) => {}
                found => {
                    self.last_found.store(at, Ordering::Relaxed);
                    return found;
                }
            }
        }
        Err(Error::NotFound(name))
    }
}
