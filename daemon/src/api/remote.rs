//! The TCP listener: TLS, then a token or a client certificate, within bounds at every step.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use cavvy_proto::v1;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hyper::HeaderMap;
use hyper::body::Incoming;
use hyper::header::AUTHORIZATION;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::body::Body;
use tonic::service::Routes;

use super::access::{Identity, Principal, Role};
use super::guard::{self, Pass};
use super::{STREAM_WINDOW, socket, tls};
use crate::auth::alpn::Annex;
use crate::auth::authority::Authority;
use crate::auth::certificate::common_name;
use crate::auth::pending::{Lobby, Place};
use crate::auth::tokens::{Tokens, unauthenticated};
use crate::config::Remote;
use crate::lock::lock;
use crate::metrics::{self, Rejection};
use crate::request::refusal::{Reason, Refusal};

const CONNECTION_WINDOW: u32 = 8 << 20;
const MAX_HEADERS: u32 = 16 << 10;
/// A client that is silent for this long is pinged, and dropped if it stays so for as long again.
const SILENCE_LIMIT: Duration = Duration::from_secs(60);
/// How long a connection that is being closed gets to read why.
const FAREWELL_LIMIT: Duration = Duration::from_secs(1);
/// Anyone can be rejected, so the log has at most one line about that in this time.
const COMPLAINT_PAUSE: Duration = Duration::from_secs(10);

pub struct Listener {
    socket: TcpListener,
    tls: Arc<ServerConfig>,
    config: Remote,
    pub description: v1::Listener,
}

/// What the listener's connections share.
struct Shared {
    tls: Arc<ServerConfig>,
    config: Remote,
    routes: Routes,
    annex: Option<Arc<dyn Annex>>,
    tokens: Arc<Tokens>,
    seats: Arc<Semaphore>,
    stop: CancellationToken,
    complained: Mutex<Option<Instant>>,
}

/// One connection, after its TLS handshake.
struct Link {
    shared: Arc<Shared>,
    peer: SocketAddr,
    /// What a call with no token comes to.
    certificate: Result<Pass, Refusal>,
    standing: watch::Sender<Standing>,
}

enum Standing {
    Stranger {
        _place: Place,
    },
    /// gRPC libraries share a connection between clients, so it may carry several tokens.
    Admitted {
        _seat: OwnedSemaphorePermit,
        passes: Vec<Pass>,
    },
}

impl Listener {
    /// It may block.
    pub fn open(
        config: &Remote,
        authority: impl FnOnce() -> anyhow::Result<Authority>,
    ) -> anyhow::Result<Self> {
        let names = names(config);
        let host = names[0].clone();
        let (tls, ca_pem) = tls::configure(config, names, authority)?;
        let socket = socket::bind_tcp(config.listen).context("[remote] cannot be served")?;
        let port = socket.local_addr()?.port();
        let url = match host.parse() {
            Ok(address) => format!("https://{}", SocketAddr::new(address, port)),
            Err(_) => format!("https://{host}:{port}"),
        };
        let (tls, description) = (Arc::new(tls), v1::Listener { url, ca_pem });
        Ok(Self { socket, tls, config: config.clone(), description })
    }

    /// Serves until `stop`, and then until the clients have what they asked for.
    pub async fn serve(
        self,
        routes: Routes,
        annex: Option<Arc<dyn Annex>>,
        tokens: Arc<Tokens>,
        stop: CancellationToken,
    ) {
        let Self { socket, tls, config, description } = self;
        tracing::info!("serving remote clients at {}", description.url);
        let mut lobby = Lobby::new(config.max_handshakes.get().into());
        let shared = Arc::new(Shared::new(tls, config, routes, annex, tokens, stop));
        let connections = TaskTracker::new();
        let accept = async {
            loop {
                let (stream, peer) = socket::patiently(|| socket.accept()).await;
                let place = lobby.enter(peer.ip()).await;
                let (shared, evicted) = (shared.clone(), place.evicted.clone());
                connections.spawn(async move {
                    let work = shared.clone().converse(stream, peer, place);
                    if evicted.run_until_cancelled(work).await.is_none() {
                        shared.rejected(peer, Rejection::Evicted, "too many handshakes at once");
                    }
                });
            }
        };
        shared.stop.run_until_cancelled(accept).await;
        connections.close();
        connections.wait().await;
    }
}

/// The names for a generated certificate. The first is the one that clients are told.
fn names(config: &Remote) -> Vec<String> {
    let address = Some(config.listen.ip()).filter(|address| !address.is_unspecified());
    let host = nix::unistd::gethostname().ok().and_then(|name| name.into_string().ok());
    let host = host.filter(|name| rustls::pki_types::ServerName::try_from(name.as_str()).is_ok());
    let own = address.as_ref().map(IpAddr::to_string).into_iter().chain(host);
    let loopback = ["localhost", "127.0.0.1", "::1"].map(String::from);
    config.names.iter().cloned().chain(own).chain(loopback).collect()
}

impl Shared {
    fn new(
        tls: Arc<ServerConfig>,
        config: Remote,
        routes: Routes,
        annex: Option<Arc<dyn Annex>>,
        tokens: Arc<Tokens>,
        stop: CancellationToken,
    ) -> Self {
        let seats = Arc::new(Semaphore::new(config.max_connections.get().into()));
        Self { tls, config, routes, annex, tokens, seats, stop, complained: Mutex::default() }
    }

    async fn converse(self: Arc<Self>, stream: TcpStream, peer: SocketAddr, place: Place) {
        let deadline = Instant::now() + self.config.handshake.0;
        // Without it, small events would wait for each other.
        let _ = stream.set_nodelay(true);
        let stream = match timeout_at(deadline, self.handshake(stream)).await {
            Ok(Ok((stream, None))) => stream,
            Ok(Ok((stream, Some(annex)))) => {
                self.stop.run_until_cancelled(annex.converse(stream, place)).await;
                return;
            }
            Ok(Err(error)) => return self.rejected(peer, Rejection::Handshake, error),
            Err(_) => return self.rejected(peer, Rejection::Timeout, "no handshake in time"),
        };
        let certificate = self.by_certificate(stream.get_ref().1);
        let standing = watch::Sender::new(Standing::Stranger { _place: place });
        let link = Link { shared: self.clone(), peer, certificate, standing };
        self.serve_calls(stream, link, deadline).await;
    }

    /// The first call has to be authenticated by the deadline.
    async fn serve_calls(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + 'static,
        link: Link,
        deadline: Instant,
    ) {
        let service = hyper::service::service_fn(|request: hyper::Request<Incoming>| {
            let pass = link.authenticate(request.headers());
            let response = guard::serve(self.routes.clone(), pass, request.map(Body::new));
            async { Ok::<_, Infallible>(response.await) }
        });
        let mut connection = pin!(
            http2::Builder::new(TokioExecutor::new())
                .timer(TokioTimer::new())
                .max_concurrent_streams(u32::from(self.config.max_streams.get()))
                .max_header_list_size(MAX_HEADERS)
                .initial_stream_window_size(STREAM_WINDOW)
                .initial_connection_window_size(CONNECTION_WINDOW)
                .keep_alive_interval(SILENCE_LIMIT)
                .keep_alive_timeout(SILENCE_LIMIT)
                .serve_connection(TokioIo::new(stream), service)
        );
        tokio::select! {
            _ = &mut connection => return,
            () = self.stop.cancelled() => {}
            () = link.unwelcome(deadline) => {}
        }
        connection.as_mut().graceful_shutdown();
        let _ = timeout(FAREWELL_LIMIT, connection).await;
    }

    async fn handshake(
        &self,
        stream: TcpStream,
    ) -> std::io::Result<(TlsStream<TcpStream>, Option<Arc<dyn Annex>>)> {
        let start = LazyConfigAcceptor::new(Default::default(), stream).await?;
        let protocol = start.client_hello().alpn().and_then(|mut offered| offered.next());
        let other = self.annex.as_ref().zip(protocol).and_then(|(annex, name)| annex.tls(name));
        let annex = self.annex.clone().filter(|_| other.is_some());
        Ok((start.into_stream(other.unwrap_or_else(|| self.tls.clone())).await?, annex))
    }

    fn by_certificate(&self, tls: &rustls::ServerConnection) -> Result<Pass, Refusal> {
        let refused = |message: &str| Refusal::new(Reason::Unauthenticated, message);
        let certificate = tls.peer_certificates().and_then(<[_]>::first);
        let certificate = certificate.ok_or_else(|| unauthenticated("the call has no token"))?;
        let name = common_name(certificate)
            .ok_or_else(|| refused("a client certificate needs one common name, of plain text"))?;
        if self.config.client_names.as_ref().is_some_and(|names| !names.contains(&name)) {
            return Err(refused("the certificate's name is not in `client_names` on the server"));
        }
        let principal = Principal { role: Role::Remote, identity: Identity::Certificate(name) };
        Ok(Pass { principal, lease: None })
    }

    fn rejected(&self, peer: SocketAddr, rejection: Rejection, cause: impl std::fmt::Display) {
        metrics::rejected(rejection);
        let mut complained = lock(&self.complained);
        if complained.is_none_or(|time| time.elapsed() >= COMPLAINT_PAUSE) {
            *complained = Some(Instant::now());
            drop(complained);
            tracing::warn!(%peer, "rejected a remote client: {cause}");
        }
    }
}

impl Link {
    /// A token that is sent decides, also beside a certificate.
    fn authenticate(&self, headers: &HeaderMap) -> Result<Pass, Refusal> {
        let pass = match headers.get(AUTHORIZATION).map(|value| value.as_bytes()) {
            None => self.certificate.clone(),
            Some(value) => match value.split_at_checked("Bearer ".len()) {
                Some((scheme, secret)) if scheme.eq_ignore_ascii_case(b"Bearer ") => {
                    self.shared.tokens.authenticate(secret.trim_ascii()).map(Pass::by_token)
                }
                _ => Err(unauthenticated("`authorization` must be `Bearer TOKEN`")),
            },
        };
        let rejected = |rejection, refusal: &_| self.shared.rejected(self.peer, rejection, refusal);
        let pass = pass.inspect_err(|refusal| rejected(Rejection::Credential, refusal))?;
        self.seat(&pass).inspect_err(|refusal| rejected(Rejection::Full, refusal))?;
        Ok(pass)
    }

    fn seat(&self, pass: &Pass) -> Result<(), Refusal> {
        let mut seated = true;
        let is_new = self.standing.send_if_modified(|standing| {
            match standing {
                Standing::Admitted { passes, .. } => {
                    if passes.iter().any(|known| known.principal == pass.principal) {
                        return false;
                    }
                    passes.push(pass.clone());
                }
                Standing::Stranger { .. } => match self.shared.seats.clone().try_acquire_owned() {
                    Ok(_seat) => {
                        *standing = Standing::Admitted { _seat, passes: vec![pass.clone()] }
                    }
                    Err(_) => seated = false,
                },
            }
            seated
        });
        if is_new {
            let client = pass.principal.identity.to_string();
            tracing::info!(peer = %self.peer, client, "admitted a remote client");
        }
        seated.then_some(()).ok_or_else(|| {
            let message = "the server has all the connections that it may; try again later, or \
                           raise `max_connections` under [remote]";
            Refusal::new(Reason::QueueFull, message)
        })
    }

    /// Resolves if no call is authenticated by the deadline, or once a token that was used lapses.
    /// A stream whose client does not read cannot be ended in any other way.
    async fn unwelcome(&self, deadline: Instant) {
        let mut standing = self.standing.subscribe();
        loop {
            let passes = match &*standing.borrow_and_update() {
                Standing::Stranger { .. } => Vec::new(),
                Standing::Admitted { passes, .. } => passes.clone(),
            };
            let leases = passes.iter().filter_map(|pass| pass.lease.as_ref());
            let mut lapses: FuturesUnordered<_> = leases.map(|lease| lease.lapsed()).collect();
            tokio::select! {
                biased;
                _ = standing.changed() => {}
                Some(_) = lapses.next() => return,
                () = sleep_until(deadline), if passes.is_empty() => {
                    return self.shared.rejected(self.peer, Rejection::Timeout, "no credential in time");
                }
            }
        }
    }
}

#[cfg(test)]
mod tests;
