//! The gRPC server. A handler converts its request, makes one call and converts the result.

pub mod access;
mod authority;
pub mod convert;
mod exec;
pub mod files;
mod guard;
pub mod lobby;
pub mod owner;
pub mod policies;
pub mod remote;
pub mod runtimes;
mod scrape;
pub mod service;
pub mod socket;
pub mod supervision;
pub mod tls;
pub mod tokens;

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use cavvy_proto::v1::cavvy_server::CavvyServer;
use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use nix::unistd::Gid;
use tokio::net::{TcpListener, UnixListener};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;
use tonic::body::Body;
use tonic::service::Routes;
use tonic::transport::Server;

use self::service::Service;
use self::tokens::Tokens;
use crate::config::Config;
use crate::request::refusal::Refusal;
use crate::session::Sessions;

/// A local client's further calls on one connection wait.
const MAX_STREAMS: u32 = 1024;
pub const MAX_MESSAGE: usize = 4 << 20;
/// What a client may send ahead on one call, and on one connection. The second is larger so that
/// input which a command does not read cannot keep a `Cancel` from getting through.
const STREAM_WINDOW: u32 = 512 << 10;
const CONNECTION_WINDOW: u32 = 64 << 20;

/// The ways in that the configuration adds to the owner's own.
pub struct Entrances {
    group: Option<Gid>,
    pub tokens: Arc<Tokens>,
    remote: Option<remote::Listener>,
    metrics: Option<TcpListener>,
}

/// What the entrances lead to.
pub struct Offer {
    /// `cavvy.v1.Cavvy`, and any other services.
    pub routes: Routes,
    pub metrics: scrape::Render,
    /// Makes the health service say that it does not serve.
    pub draining: CancellationToken,
    pub annex: Option<Arc<dyn remote::Annex>>,
}

impl Entrances {
    /// Binds a daemon's ports. The state folder must be locked already. It may block.
    pub fn open(config: &Config, state: &Path) -> anyhow::Result<Self> {
        let authority = || tls::Authority::kept_in(&state.join("tls"));
        let remote = config.remote().map(|remote| remote::Listener::open(remote, authority));
        Self::new(config, Tokens::open(state.join("tokens.json"))?.into(), remote.transpose()?)
    }

    /// It may block.
    pub fn new(
        config: &Config,
        tokens: Arc<Tokens>,
        remote: Option<remote::Listener>,
    ) -> anyhow::Result<Self> {
        let metrics = config.metrics.as_ref().map(|metrics| socket::bind_tcp(metrics.listen));
        Ok(Self {
            group: config.socket_group.as_deref().map(socket::group).transpose()?,
            tokens,
            remote,
            metrics: metrics.transpose().context("[metrics] cannot be served")?,
        })
    }

    /// The group whose members may use the socket.
    pub fn group(&self) -> Option<Gid> {
        self.group
    }

    /// What a daemon serves at them.
    pub fn offer(&self, sessions: Sessions) -> Offer {
        let (measured, draining) = (sessions.clone(), sessions.shutdown().draining.clone());
        let listener = self.remote.as_ref().map(|remote| remote.description.clone());
        let service = Service {
            sessions,
            tokens: self.tokens.clone(),
            listener: listener.unwrap_or_default(),
        };
        Offer {
            routes: Routes::new(CavvyServer::new(service).max_decoding_message_size(MAX_MESSAGE)),
            draining,
            metrics: Arc::new(move || crate::metrics::render(measured.load())),
            annex: None,
        }
    }
}

/// Serves until `stop` is cancelled and the clients have what they asked for.
pub async fn serve(
    listener: UnixListener,
    Entrances { group, tokens, remote, metrics }: Entrances,
    offer: Offer,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let scrape = |listener| tokio::spawn(scrape::serve(listener, offer.metrics));
    let _metrics = metrics.map(scrape).map(AbortOnDropHandle::new);
    let routes = with_standard_services(offer.routes, offer.draining).await?;
    let remote =
        remote.map(|remote| remote.serve(routes.clone(), offer.annex, tokens, stop.clone()));
    let guarded = tower::service_fn(move |request: hyper::Request<Body>| {
        let pass = socket::pass(request.extensions());
        guard::serve(routes.clone(), pass, request).map(Ok::<_, Infallible>)
    });
    let local = Server::builder()
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .serve_with_incoming_shutdown(
            guarded,
            socket::connections(listener, group),
            stop.cancelled_owned(),
        );
    tokio::try_join!(local, OptionFuture::from(remote).map(Ok))?;
    Ok(())
}

async fn with_standard_services(
    routes: Routes,
    draining: CancellationToken,
) -> anyhow::Result<Routes> {
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<CavvyServer<Service>>().await;
    tokio::spawn(async move {
        draining.cancelled().await;
        health.set_not_serving::<CavvyServer<Service>>().await;
        health.set_service_status("", tonic_health::ServingStatus::NotServing).await;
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

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        // A status travels in headers, which clients limit to 8 KiB, and it is there twice.
        let message = crate::text::without_middle(&refusal.message, 1500).into_owned();
        cavvy_proto::status::refusal(refusal.reason, message, refusal.metadata)
    }
}
