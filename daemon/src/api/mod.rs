//! The public API: its listeners, who may call what, and the handlers in front of a backend.
//!
//! A connection is authenticated by its listener (`socket`, `remote`). Each of its requests is then
//! translated to gRPC (`http`), authorized (`authorize`, by the rules in `access`) and handled (`service`).

mod access;
mod attempts;
mod audit;
mod authorize;
pub mod console;
mod convert;
mod http;
mod metrics_port;
mod policies;
pub mod remote;
mod service;
pub mod socket;
mod tls;
mod tokens;

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use cavvy_proto::v1;
use cavvy_proto::v1::cavvy_server::{CavvyServer, SERVICE_NAME};
use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use nix::unistd::Gid;
use tokio::net::{TcpListener, UnixListener};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::body::Body;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic_health::ServingStatus;

use self::console::Console;
use self::service::Service;
use crate::auth::alpn::AlpnHandler;
use crate::auth::authority::CertificateAuthority;
use crate::auth::tokens::{TokenStore, Tokens};
use crate::config::Config;
use crate::grpc::MAX_MESSAGE;
use crate::request::backend::Backend;

/// How many calls a local connection may have at once. Further ones wait.
const MAX_STREAMS: u32 = 1024;
/// What a client may send ahead on one call, and on one connection. The second is larger so that
/// input which a command does not read cannot keep a `Cancel` from getting through.
const STREAM_WINDOW: u32 = 512 << 10;
const CONNECTION_WINDOW: u32 = 64 << 20;

/// How the API can be reached beside the owner's use of the Unix socket: a group that may use the
/// socket, a TLS port with its tokens, and a port for metrics.
pub struct Listeners {
    /// The group whose members may use the socket.
    pub group: Option<Gid>,
    pub tokens: Arc<Tokens>,
    remote: Option<remote::RemoteListener>,
    metrics: Option<TcpListener>,
}

/// What the listeners serve.
pub struct Services {
    /// `cavvy.v1.Cavvy`, and any other services.
    pub routes: Routes,
    pub metrics: metrics_port::RenderMetrics,
    /// Makes the health service say that it does not serve.
    pub draining: CancellationToken,
    pub alpn: Option<Arc<dyn AlpnHandler>>,
    pub console: Arc<Console>,
}

impl Listeners {
    /// Binds a daemon's ports. The state folder must be locked already. It may block.
    pub fn open(config: &Config, state: &Path) -> anyhow::Result<Self> {
        let authority = || CertificateAuthority::open(&state.join("tls"));
        let remote = config.remote().map(|remote| remote::RemoteListener::open(remote, authority));
        Self::new(config, Tokens::open(state.join("tokens.json"))?.into(), remote.transpose()?)
    }

    /// It may block.
    pub fn new(
        config: &Config,
        tokens: Arc<Tokens>,
        remote: Option<remote::RemoteListener>,
    ) -> anyhow::Result<Self> {
        let metrics = config.metrics.as_ref().map(|metrics| socket::bind_tcp(metrics.listen));
        Ok(Self {
            group: config.socket_group.as_deref().map(socket::group).transpose()?,
            tokens,
            remote,
            metrics: metrics.transpose().context("[metrics] cannot be served")?,
        })
    }

    /// The console of these listeners. `server` tells apart those that share a store.
    pub async fn console(
        &self,
        store: impl TokenStore,
        server: String,
        url: String,
    ) -> Arc<Console> {
        let on_remote = self.remote.as_ref().and_then(|remote| remote.config.console);
        let has_group = self.group.is_some();
        let console = Console::new(store, console::Settings { server, url, on_remote, has_group });
        console.reopen().await;
        console
    }

    /// What clients are told of the remote listener. It is empty if there is none.
    pub fn description(&self) -> v1::Listener {
        self.remote.as_ref().map(|remote| remote.description.clone()).unwrap_or_default()
    }
}

/// `cavvy.v1.Cavvy` in front of a backend.
pub fn routes(
    backend: impl Backend,
    tokens: impl TokenStore,
    listener: v1::Listener,
    console: Arc<Console>,
) -> Routes {
    let service = CavvyServer::new(Service { backend, tokens, listener, console });
    Routes::new(service.max_decoding_message_size(MAX_MESSAGE))
}

/// Serves until `stop` is cancelled and the calls in progress have ended.
pub async fn serve(
    listener: UnixListener,
    Listeners { group, tokens, remote, metrics }: Listeners,
    services: Services,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let scrape = |listener| tokio::spawn(metrics_port::serve(listener, services.metrics));
    let _metrics = metrics.map(scrape).map(AbortOnDropHandle::new);
    let routes = with_standard_services(services.routes, services.draining).await?;
    let front = remote::Front { routes: routes.clone(), tokens, console: services.console };
    let remote = remote.map(|remote| remote.serve(front.clone(), services.alpn, stop.clone()));
    let loopback = remote::serve_loopback(front, stop.clone());
    let authorized = tower::service_fn(move |request: hyper::Request<Body>| {
        let caller = http::origin::refuse_any(&request).and(socket::peer_of(request.extensions()));
        http::serve(routes.clone(), caller, request).map(Ok::<_, Infallible>)
    });
    let local = Server::builder()
        .accept_http1(true)
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .serve_with_incoming_shutdown(
            authorized,
            socket::connections(listener, group),
            stop.cancelled_owned(),
        );
    tokio::try_join!(local, OptionFuture::from(remote).map(Ok), loopback.map(Ok))?;
    Ok(())
}

async fn with_standard_services(
    routes: Routes,
    draining: CancellationToken,
) -> anyhow::Result<Routes> {
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_service_status(SERVICE_NAME, ServingStatus::Serving).await;
    tokio::spawn(async move {
        draining.cancelled().await;
        health.set_service_status(SERVICE_NAME, ServingStatus::NotServing).await;
        health.set_service_status("", ServingStatus::NotServing).await;
    });
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(cavvy_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Ok(routes
        .add_service(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .prepare())
}
