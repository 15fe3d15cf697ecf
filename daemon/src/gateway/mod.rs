//! A sandbox's way to its model and its host tools. It adds the key, counts what is used, and
//! holds whatever the turn's `Keeper` has to judge.
//!
//! Each sandbox has its own listener, so a connection needs no token to say whose it is. Any
//! process in the sandbox can connect, so nothing in a request is trusted.

mod door;
mod draft;
#[cfg(fuzzing)]
pub mod fuzzing;
mod history;
mod keeper;
mod price;
mod provider;
mod relay;
mod screen;
mod strict_json;
#[cfg(test)]
mod tests;
mod tools;
mod upstream;
mod wire;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;

pub use self::draft::{Draft, Form, NativeCall};
pub use self::history::{Entry, History, LastStep, Place};
pub use self::keeper::{Admission, CallEnd, Fact, Holds, Keeper, Outgoing, Purpose, ToolUse};
pub use self::price::{Price, Tokens};
pub use self::provider::{Access, Provider, ProviderConfig, Secret};
pub use self::screen::URL_INPUT;
pub use self::strict_json::parse as parse_strictly;
pub use self::tools::Offer;
pub use self::upstream::{Clients, Patience};
pub use self::wire::Wire;

/// The gateway's port on a sandbox's loopback. It is one that a project's own server is unlikely
/// to want.
pub const PORT: u16 = 47801;
/// Further connections wait in the listener's backlog.
const MAX_CONNECTIONS: usize = 64;
/// Further calls of a turn wait, before their bodies are read.
const MAX_CALLS: usize = 8;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// What one turn may ask of the gateway.
#[derive(Debug, Clone)]
pub struct Route {
    pub provider: Provider,
    /// The model's name at the provider.
    pub model: String,
    pub price: Option<Price>,
    pub provider_tools: Vec<String>,
    pub patience: Patience,
    /// Whether each call waits for the one before, so that a cost limit is passed by one at most.
    pub one_at_a_time: bool,
    pub client: reqwest::Client,
}

struct Pass {
    route: Route,
    keeper: Arc<dyn Keeper>,
    tools_may_run: watch::Receiver<bool>,
    calls: Arc<Semaphore>,
    over: CancellationToken,
}

/// Serves one sandbox until it is dropped.
pub struct Gateway {
    pass: watch::Sender<std::sync::Weak<Pass>>,
    _server: AbortOnDropHandle<()>,
}

/// Keeps the gateway open. Dropping it closes the door and abandons the calls in flight.
pub struct Opening {
    _pass: Arc<Pass>,
    _over: DropGuard,
}

impl Gateway {
    /// A runtime lists the offers when it starts, which may be before a turn does.
    pub fn serve(listener: TcpListener, offers: Arc<[Offer]>) -> Self {
        let (pass, current) = watch::channel(std::sync::Weak::new());
        Self {
            pass,
            _server: AbortOnDropHandle::new(tokio::spawn(accept(listener, offers, current))),
        }
    }

    /// Opens the door for a turn. Replies are held at their first tool call until
    /// `tools_may_run` is true.
    pub fn open(
        &self,
        route: Route,
        keeper: Arc<dyn Keeper>,
        tools_may_run: watch::Receiver<bool>,
    ) -> Opening {
        let over = CancellationToken::new();
        let calls = Arc::new(Semaphore::new(if route.one_at_a_time { 1 } else { MAX_CALLS }));
        let pass = Arc::new(Pass { route, keeper, tools_may_run, calls, over: over.clone() });
        self.pass.send_replace(Arc::downgrade(&pass));
        Opening { _pass: pass, _over: over.drop_guard() }
    }
}

async fn accept(
    listener: TcpListener,
    offers: Arc<[Offer]>,
    pass: watch::Receiver<std::sync::Weak<Pass>>,
) {
    let mut connections = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => accepted,
        };
        let Ok((stream, _)) = accepted else {
            tokio::time::sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let (pass, offers) = (pass.clone(), offers.clone());
        let service = service_fn(move |request: hyper::Request<_>| {
            let (pass, offers) = (pass.borrow().upgrade(), offers.clone());
            async move {
                Ok::<_, Infallible>(match request.uri().path() {
                    tools::PATH => tools::answer(&offers, pass, request).await,
                    _ => door::answer(pass, request).await,
                })
            }
        });
        // There is no idle timeout: a paused runtime would not see its connection close, and
        // its next call would fail. The sandbox's end closes them all.
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}
