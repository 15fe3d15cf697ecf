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
use super::authorize::{self, Authenticated};
use super::{STREAM_WINDOW, audit, socket, tls};
use crate::auth::alpn::AlpnHandler;
use crate::auth::authority::CertificateAuthority;
use crate::auth::certificate::common_name;
use crate::auth::pending::{PendingConnections, PendingSlot};
use crate::auth::tokens::{Tokens, unauthenticated};
use crate::config::Remote;
use crate::lock::lock;
use crate::metrics::{self, Rejection};
use crate::request::{Reason, Refusal};

const CONNECTION_WINDOW: u32 = 8 << 20;
const MAX_HEADERS: u32 = 16 << 10;
/// A client that is silent for this long is pinged, and dropped if it stays so for as long again.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(60);
/// How long a connection that is being closed gets to read why.
const CLOSE_LIMIT: Duration = Duration::from_secs(1);
/// Anyone can cause a rejection, so at most one is logged in this time.
const REJECTION_LOG_INTERVAL: Duration = Duration::from_secs(10);

/// The bound TLS port for remote clients.
pub struct RemoteListener {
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
    alpn: Option<Arc<dyn AlpnHandler>>,
    tokens: Arc<Tokens>,
    permits: Arc<Semaphore>,
    stop: CancellationToken,
    last_logged: Mutex<Option<Instant>>,
}

/// One connection, after its TLS handshake.
struct Connection {
    shared: Arc<Shared>,
    peer: SocketAddr,
    /// The outcome of authentication for a call that has no token.
    certificate: Result<Authenticated, Refusal>,
    state: watch::Sender<AuthState>,
}

/// Whether a connection has shown a valid credential yet.
enum AuthState {
    Pending {
        _slot: PendingSlot,
    },
    /// gRPC libraries share a connection between clients, so it may carry several tokens.
    Admitted {
        _permit: OwnedSemaphorePermit,
        callers: Vec<Authenticated>,
    },
}

impl RemoteListener {
    /// It may block.
    pub fn open(
        config: &Remote,
        authority: impl FnOnce() -> anyhow::Result<CertificateAuthority>,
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

    /// Serves until `stop`, and then until the calls in progress have ended.
    pub async fn serve(
        self,
        routes: Routes,
        alpn: Option<Arc<dyn AlpnHandler>>,
        tokens: Arc<Tokens>,
        stop: CancellationToken,
    ) {
        let Self { socket, tls, config, description } = self;
        tracing::info!("serving remote clients at {}", description.url);
        let mut pending = PendingConnections::new(config.max_handshakes.get().into());
        let shared = Arc::new(Shared::new(tls, config, routes, alpn, tokens, stop));
        let connections = TaskTracker::new();
        let accept = async {
            loop {
                let (stream, peer) = socket::accept_with_retry(|| socket.accept()).await;
                let slot = pending.enter(peer.ip()).await;
                let (shared, evicted) = (shared.clone(), slot.evicted.clone());
                connections.spawn(async move {
                    let work = shared.clone().serve_connection(stream, peer, slot);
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
        alpn: Option<Arc<dyn AlpnHandler>>,
        tokens: Arc<Tokens>,
        stop: CancellationToken,
    ) -> Self {
        let permits = Arc::new(Semaphore::new(config.max_connections.get().into()));
        Self { tls, config, routes, alpn, tokens, permits, stop, last_logged: Mutex::default() }
    }

    async fn serve_connection(
        self: Arc<Self>,
        stream: TcpStream,
        peer: SocketAddr,
        slot: PendingSlot,
    ) {
        let deadline = Instant::now() + self.config.handshake.0;
        // Nagle's algorithm would delay small events.
        let _ = stream.set_nodelay(true);
        let stream = match timeout_at(deadline, self.handshake(stream)).await {
            Ok(Ok((stream, None))) => stream,
            Ok(Ok((stream, Some(alpn)))) => {
                self.stop.run_until_cancelled(alpn.serve_connection(stream, slot)).await;
                return;
            }
            Ok(Err(error)) => {
                audit::failed_handshake(&error, peer);
                return self.rejected(peer, Rejection::Handshake, error);
            }
            Err(_) => return self.rejected(peer, Rejection::Timeout, "no handshake in time"),
        };
        let certificate = self.by_certificate(stream.get_ref().1);
        let state = watch::Sender::new(AuthState::Pending { _slot: slot });
        let client = Connection { shared: self.clone(), peer, certificate, state };
        self.serve_calls(stream, client, deadline).await;
    }

    /// The first call has to be authenticated by the deadline.
    async fn serve_calls(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + 'static,
        client: Connection,
        deadline: Instant,
    ) {
        let service = hyper::service::service_fn(|mut request: hyper::Request<Incoming>| {
            request.extensions_mut().insert(audit::Peer(client.peer));
            let caller = client.authenticate(request.headers());
            let response = authorize::serve(self.routes.clone(), caller, request.map(Body::new));
            async { Ok::<_, Infallible>(response.await) }
        });
        let mut connection = pin!(
            http2::Builder::new(TokioExecutor::new())
                .timer(TokioTimer::new())
                .max_concurrent_streams(u32::from(self.config.max_streams.get()))
                .max_header_list_size(MAX_HEADERS)
                .initial_stream_window_size(STREAM_WINDOW)
                .initial_connection_window_size(CONNECTION_WINDOW)
                .keep_alive_interval(KEEPALIVE_INTERVAL)
                .keep_alive_timeout(KEEPALIVE_INTERVAL)
                .serve_connection(TokioIo::new(stream), service)
        );
        tokio::select! {
            _ = &mut connection => return,
            () = self.stop.cancelled() => {}
            () = client.should_close(deadline) => {}
        }
        connection.as_mut().graceful_shutdown();
        let _ = timeout(CLOSE_LIMIT, connection).await;
    }

    async fn handshake(
        &self,
        stream: TcpStream,
    ) -> std::io::Result<(TlsStream<TcpStream>, Option<Arc<dyn AlpnHandler>>)> {
        let start = LazyConfigAcceptor::new(Default::default(), stream).await?;
        let protocol = start.client_hello().alpn().and_then(|mut offered| offered.next());
        let other = self.alpn.as_ref().zip(protocol).and_then(|(alpn, name)| alpn.tls(name));
        let alpn = self.alpn.clone().filter(|_| other.is_some());
        Ok((start.into_stream(other.unwrap_or_else(|| self.tls.clone())).await?, alpn))
    }

    fn by_certificate(&self, tls: &rustls::ServerConnection) -> Result<Authenticated, Refusal> {
        let refused = |message: &str| Refusal::new(Reason::Unauthenticated, message);
        let certificate = tls.peer_certificates().and_then(<[_]>::first);
        let certificate = certificate.ok_or_else(|| unauthenticated("the call has no token"))?;
        let name = common_name(certificate)
            .ok_or_else(|| refused("a client certificate needs one common name, of plain text"))?;
        if self.config.client_names.as_ref().is_some_and(|names| !names.contains(&name)) {
            return Err(refused("the certificate's name is not in `client_names` on the server"));
        }
        let principal = Principal { role: Role::Remote, identity: Identity::Certificate(name) };
        Ok(Authenticated { principal, lease: None })
    }

    fn rejected(&self, peer: SocketAddr, rejection: Rejection, cause: impl std::fmt::Display) {
        metrics::rejected(rejection);
        let mut last_logged = lock(&self.last_logged);
        if last_logged.is_none_or(|time| time.elapsed() >= REJECTION_LOG_INTERVAL) {
            *last_logged = Some(Instant::now());
            drop(last_logged);
            tracing::warn!(%peer, "rejected a remote client: {cause}");
        }
    }
}

impl Connection {
    /// A token takes precedence over a client certificate.
    fn authenticate(&self, headers: &HeaderMap) -> Result<Authenticated, Refusal> {
        let caller = match headers.get(AUTHORIZATION).map(|value| value.as_bytes()) {
            None => self.certificate.clone(),
            Some(value) => match value.split_at_checked("Bearer ".len()) {
                Some((scheme, secret)) if scheme.eq_ignore_ascii_case(b"Bearer ") => {
                    let token = self.shared.tokens.authenticate(secret.trim_ascii());
                    token.map(Authenticated::by_token)
                }
                _ => Err(unauthenticated("`authorization` must be `Bearer TOKEN`")),
            },
        };
        let rejected = |rejection, refusal: &_| self.shared.rejected(self.peer, rejection, refusal);
        let caller = caller.inspect_err(|refusal| rejected(Rejection::Credential, refusal))?;
        self.admit(&caller).inspect_err(|refusal| rejected(Rejection::Full, refusal))?;
        Ok(caller)
    }

    /// Records a caller of the connection. Its first takes one of the `max_connections` permits.
    fn admit(&self, caller: &Authenticated) -> Result<(), Refusal> {
        let mut has_permit = true;
        let is_new = self.state.send_if_modified(|state| {
            match state {
                AuthState::Admitted { callers, .. } => {
                    if callers.iter().any(|known| known.principal == caller.principal) {
                        return false;
                    }
                    callers.push(caller.clone());
                }
                AuthState::Pending { .. } => {
                    match self.shared.permits.clone().try_acquire_owned() {
                        Ok(_permit) => {
                            *state = AuthState::Admitted { _permit, callers: vec![caller.clone()] }
                        }
                        Err(_) => has_permit = false,
                    }
                }
            }
            has_permit
        });
        if is_new {
            let client = caller.principal.identity.to_string();
            tracing::info!(peer = %self.peer, client, "admitted a remote client");
        }
        has_permit.then_some(()).ok_or_else(|| {
            let message = "the server has all the connections that it may; try again later, or \
                           raise `max_connections` under [remote]";
            Refusal::new(Reason::QueueFull, message)
        })
    }

    /// Resolves if no call is authenticated by the deadline, or once a token that was used expires
    /// or is revoked. A stream whose client does not read cannot be ended in any other way.
    async fn should_close(&self, deadline: Instant) {
        let mut state = self.state.subscribe();
        loop {
            let callers = match &*state.borrow_and_update() {
                AuthState::Pending { .. } => Vec::new(),
                AuthState::Admitted { callers, .. } => callers.clone(),
            };
            let leases = callers.iter().filter_map(|caller| caller.lease.as_ref());
            let mut ends: FuturesUnordered<_> = leases.map(|lease| lease.ended()).collect();
            tokio::select! {
                biased;
                _ = state.changed() => {}
                Some(_) = ends.next() => return,
                () = sleep_until(deadline), if callers.is_empty() => {
                    return self.shared.rejected(self.peer, Rejection::Timeout, "no credential in time");
                }
            }
        }
    }
}

#[cfg(test)]
mod tests;
