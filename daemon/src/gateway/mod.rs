//! The HTTP proxy between a sandbox and its model and host tools. It adds the API key, counts
//! usage, and holds back what the turn's `Interceptor` has to judge.
//!
//! Each sandbox has its own listener, so a connection needs no token to say whose it is. Any
//! process in the sandbox can connect, so nothing in a request is trusted.

mod attempt;
mod conventions;
mod downstream;
mod endpoint;
mod http_servers;
mod interceptor;
mod key;
mod meter;
mod ollama;
mod price;
mod price_table;
mod provider;
mod provider_variables;
mod relay;
mod repair;
mod response;
mod retry;
mod service;
#[cfg(test)]
mod tests;
mod tools;
mod translation;
mod upstream;

use std::convert::Infallible;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use cavvy_wire::ToolSpec;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;

pub use self::conventions::RuntimeConventions;
pub use self::http_servers::{HttpServer, HttpServers};
pub use self::interceptor::{
    Admission, CallEnd, CallEvent, Holds, HostToolCall, Interceptor, ModelRequest, Purpose,
};
pub use self::ollama::ollama_window;
pub use self::price::{EXTENDED_CONTEXT, Price};
pub use self::price_table::{is_listed, resolve_alias};
pub use self::provider::{Provider, ProviderConfig};
pub use self::provider_variables::ProviderVariables;
use self::repair::TurnRepairs;
use self::retry::Retries;
pub use self::retry::RetryPolicy;
pub use self::service::SERVICES;
pub use self::upstream::{HttpClients, root_cause};

/// The gateway's port on a sandbox's loopback. It is one that a project's own server is unlikely
/// to want.
pub const PORT: u16 = 47801;
/// Further connections wait in the listener's backlog.
const MAX_CONNECTIONS: usize = 64;
/// Further calls of a turn wait, before their bodies are read.
const MAX_CALLS: usize = 8;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// The provider and the model that a turn's calls go to, and the rules for those calls.
#[derive(Debug, Clone)]
pub struct Route {
    pub provider: Provider,
    /// The model's name at the provider.
    pub model: String,
    pub price: Option<Price>,
    pub provider_tools: Vec<String>,
    pub conventions: Arc<RuntimeConventions>,
    pub retry_policy: RetryPolicy,
    /// Whether each call waits for the one before, so that a cost limit is passed by one at most.
    pub one_at_a_time: bool,
    pub client: reqwest::Client,
}

/// What the gateway knows of the running turn.
struct TurnContext {
    route: Route,
    interceptor: Arc<dyn Interceptor>,
    tools_may_run: watch::Receiver<bool>,
    calls: Arc<Semaphore>,
    /// The retries of a call that the runtime is about to make again.
    inherited_retries: Mutex<Option<Retries>>,
    repairs: Mutex<TurnRepairs>,
    over: CancellationToken,
}

/// Serves one sandbox until it is dropped.
pub struct Gateway {
    turn: watch::Sender<Weak<TurnContext>>,
    _server: AbortOnDropHandle<()>,
}

/// Keeps the gateway open for a turn. Dropping it refuses new calls and abandons those in flight.
pub struct TurnGuard {
    _turn: Arc<TurnContext>,
    _over: DropGuard,
}

impl Gateway {
    /// A runtime lists the host tools when it starts, which may be before a turn does.
    pub fn serve(listener: TcpListener, host_tools: Arc<[ToolSpec]>, servers: HttpServers) -> Self {
        let (turn, current) = watch::channel(Weak::new());
        let server = tokio::spawn(accept(listener, host_tools, servers.into(), current));
        Self { turn, _server: AbortOnDropHandle::new(server) }
    }

    /// Starts to serve a turn. Replies are held at their first tool call until
    /// `tools_may_run` is true.
    pub fn open(
        &self,
        route: Route,
        interceptor: Arc<dyn Interceptor>,
        tools_may_run: watch::Receiver<bool>,
    ) -> TurnGuard {
        let over = CancellationToken::new();
        let calls = Arc::new(Semaphore::new(if route.one_at_a_time { 1 } else { MAX_CALLS }));
        let turn = Arc::new(TurnContext {
            route,
            interceptor,
            tools_may_run,
            calls,
            inherited_retries: Mutex::default(),
            repairs: Mutex::default(),
            over: over.clone(),
        });
        self.turn.send_replace(Arc::downgrade(&turn));
        TurnGuard { _turn: turn, _over: over.drop_guard() }
    }
}

async fn accept(
    listener: TcpListener,
    host_tools: Arc<[ToolSpec]>,
    servers: Arc<HttpServers>,
    turn: watch::Receiver<Weak<TurnContext>>,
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
        let (turn, host_tools, servers) = (turn.clone(), host_tools.clone(), servers.clone());
        let service = service_fn(move |request: hyper::Request<_>| {
            let (turn, host_tools) = (turn.borrow().upgrade(), host_tools.clone());
            let server = servers.at(request.uri().path());
            async move {
                Ok::<_, Infallible>(match request.uri().path() {
                    path if path == tools::PATH || server.is_some() => {
                        tools::answer(&host_tools, server, turn, request).await
                    }
                    _ => endpoint::answer(turn, request).await,
                })
            }
        });
        // There is no idle timeout: a paused runtime would not see its connection close, and
        // its next call would fail. The sandbox's end closes them all.
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}
