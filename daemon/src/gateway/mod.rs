//! A sandbox's only way out: a proxy to one model that adds the key and counts what is used.
//!
//! Each sandbox has its own listener, so a connection needs no token to say whose it is. Any
//! process in the sandbox can connect, so nothing in a request is trusted.

mod door;
mod price;
mod provider;
mod relay;
mod screen;
mod strict_json;
mod upstream;
mod wire;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;

pub use self::price::{Price, Tokens};
pub use self::provider::{Access, Provider, ProviderConfig, Secret};
pub use self::screen::URL_INPUT;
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

/// What the gateway tells a turn.
#[derive(Debug)]
pub enum Fact {
    /// A call is ready to leave, and does so only if the answer is `true`.
    Asking(oneshot::Sender<bool>),
    /// The provider has accepted a call, whose input alone may cost about this much.
    Accepted {
        guess: f64,
    },
    Retrying(String),
    /// A call that was allowed to leave is over.
    Ended(CallEnd),
    /// A request was turned down without reaching the provider.
    Refused(String),
}

#[derive(Debug, Default, Clone, PartialEq)]
pub struct CallEnd {
    pub accepted: bool,
    /// What `Accepted` guessed.
    pub guess: f64,
    /// Absent if the provider did not say.
    pub tokens: Option<Tokens>,
    /// Absent if the tokens or their price are unknown.
    pub cost: Option<f64>,
    /// Whether the reply asked for tools, which may now run for any length of time.
    pub tool_calls: bool,
    pub failure: Option<String>,
}

struct Pass {
    route: Route,
    facts: mpsc::Sender<Fact>,
    tools_may_run: watch::Receiver<bool>,
    calls: Arc<Semaphore>,
    over: CancellationToken,
}

impl Pass {
    async fn tell(&self, fact: Fact) {
        // A turn that has ended no longer listens, and its calls are about to be dropped.
        let _ = self.facts.send(fact).await;
    }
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
    pub fn serve(listener: TcpListener) -> Self {
        let (pass, current) = watch::channel(std::sync::Weak::new());
        Self { pass, _server: AbortOnDropHandle::new(tokio::spawn(accept(listener, current))) }
    }

    /// Opens the door for a turn. Replies are held at their first tool call until
    /// `tools_may_run` is true.
    pub fn open(
        &self,
        route: Route,
        facts: mpsc::Sender<Fact>,
        tools_may_run: watch::Receiver<bool>,
    ) -> Opening {
        let over = CancellationToken::new();
        let calls = Arc::new(Semaphore::new(if route.one_at_a_time { 1 } else { MAX_CALLS }));
        let pass = Arc::new(Pass { route, facts, tools_may_run, calls, over: over.clone() });
        self.pass.send_replace(Arc::downgrade(&pass));
        Opening { _pass: pass, _over: over.drop_guard() }
    }
}

async fn accept(listener: TcpListener, pass: watch::Receiver<std::sync::Weak<Pass>>) {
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
        let pass = pass.clone();
        let service = service_fn(move |request| {
            let pass = pass.borrow().upgrade();
            async move { Ok::<_, Infallible>(door::answer(pass, request).await) }
        });
        // There is no idle timeout: a paused runtime would not see its connection close, and
        // its next call would fail. The sandbox's end closes them all.
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}
