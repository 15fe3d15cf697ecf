//! Serves a TCP listener's connections: TLS, then a credential, within bounds at every step.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hyper::body::Incoming;
use hyper::header::AUTHORIZATION;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use rustix::net::sockopt;
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::body::Body;
use tonic::service::Routes;

use crate::api::access::{Identity, Principal, Role};
use crate::api::authorize::Authenticated;
use crate::api::console::{self, Console, Site};
use crate::api::{STREAM_WINDOW, audit, http, socket};
use crate::auth::alpn::AlpnHandler;
use crate::auth::certificate::common_name;
use crate::auth::logins;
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
/// How much longer a browser has for its first credential, since it fetches the pages first.
const PAGE_LIMIT: Duration = Duration::from_secs(120);
/// Anyone can cause a rejection, so at most one is logged in this time.
const REJECTION_LOG_INTERVAL: Duration = Duration::from_secs(10);

/// What a listener serves, and to whom.
#[derive(Clone)]
pub struct Front {
    pub routes: Routes,
    pub tokens: Arc<Tokens>,
    pub console: Arc<Console>,
}

/// What a listener's connections share.
pub struct Shared {
    /// Absent on loopback.
    tls: Option<Arc<ServerConfig>>,
    config: Remote,
    front: Front,
    alpn: Option<Arc<dyn AlpnHandler>>,
    permits: Arc<Semaphore>,
    stop: CancellationToken,
    last_logged: Mutex<Option<Instant>>,
}

/// One connection, after its TLS handshake.
struct Connection {
    shared: Arc<Shared>,
    peer: SocketAddr,
    local: SocketAddr,
    /// Found out at the first request that concerns the console.
    site: OnceCell<Result<Site, Refusal>>,
    /// A browser fetches pages on connections that never carry a credential.
    is_browser: AtomicBool,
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

impl Shared {
    /// Serves until `stop`, and then until the calls in progress have ended.
    pub async fn serve(self: Arc<Self>, socket: TcpListener) {
        let shared = self;
        let mut pending = PendingConnections::new(shared.config.max_handshakes.get().into());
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
        drop(socket);
        connections.close();
        connections.wait().await;
    }

    pub fn new(
        tls: Option<Arc<ServerConfig>>,
        config: Remote,
        front: Front,
        alpn: Option<Arc<dyn AlpnHandler>>,
        stop: CancellationToken,
    ) -> Self {
        let permits = Arc::new(Semaphore::new(config.max_connections.get().into()));
        Self { tls, config, front, alpn, permits, stop, last_logged: Mutex::default() }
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
        // HTTP/1 has no pings.
        let _ = sockopt::set_socket_keepalive(&stream, true)
            .and(sockopt::set_tcp_keepidle(&stream, KEEPALIVE_INTERVAL))
            .and(sockopt::set_tcp_keepintvl(&stream, KEEPALIVE_INTERVAL / 8));
        let Ok(local) = stream.local_addr() else { return };
        let Some(tls) = self.tls.clone() else {
            let certificate = Err(logins::signed_out("this browser is not signed in"));
            let client = Connection::new(self.clone(), peer, local, certificate, slot);
            return self.serve_calls(stream, client, deadline).await;
        };
        let stream = match timeout_at(deadline, self.handshake(stream, tls)).await {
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
        let client = Connection::new(self.clone(), peer, local, certificate, slot);
        self.serve_calls(stream, client, deadline).await;
    }

    /// The first call has to be authenticated by the deadline.
    async fn serve_calls(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        client: Connection,
        deadline: Instant,
    ) {
        let client = Arc::new(client);
        let service = hyper::service::service_fn(|request: Request<Incoming>| {
            let client = client.clone();
            async move { Ok::<_, Infallible>(client.respond(request.map(Body::new)).await) }
        });
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder
            .http1()
            .timer(TokioTimer::new())
            .header_read_timeout(KEEPALIVE_INTERVAL)
            .max_buf_size(MAX_HEADERS as usize);
        builder
            .http2()
            .timer(TokioTimer::new())
            .max_concurrent_streams(u32::from(self.config.max_streams.get()))
            .max_header_list_size(MAX_HEADERS)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .keep_alive_interval(KEEPALIVE_INTERVAL)
            .keep_alive_timeout(KEEPALIVE_INTERVAL);
        let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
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
        tls: Arc<ServerConfig>,
    ) -> std::io::Result<(TlsStream<TcpStream>, Option<Arc<dyn AlpnHandler>>)> {
        let start = LazyConfigAcceptor::new(Default::default(), stream).await?;
        let protocol = start.client_hello().alpn().and_then(|mut offered| offered.next());
        let other = self.alpn.as_ref().zip(protocol).and_then(|(alpn, name)| alpn.tls(name));
        let alpn = self.alpn.clone().filter(|_| other.is_some());
        Ok((start.into_stream(other.unwrap_or(tls)).await?, alpn))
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
        let principal = Principal::new(Role::Remote, Identity::Certificate(name));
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
    fn new(
        shared: Arc<Shared>,
        peer: SocketAddr,
        local: SocketAddr,
        certificate: Result<Authenticated, Refusal>,
        slot: PendingSlot,
    ) -> Self {
        let state = watch::Sender::new(AuthState::Pending { _slot: slot });
        let is_browser = shared.tls.is_none().into();
        Self { shared, peer, local, site: OnceCell::new(), is_browser, certificate, state }
    }

    async fn respond(&self, mut request: Request<Body>) -> Response<Body> {
        request.extensions_mut().insert(audit::Peer(self.peer));
        let Front { routes, console, .. } = &self.shared.front;
        let refuse = |call, refusal: Refusal| {
            self.shared.rejected(self.peer, Rejection::Credential, &refusal);
            audit::refused(call, refusal.reason, self.peer);
            http::refusal(refusal)
        };
        if let Err(refusal) = http::origin::check(&request, self.shared.tls.is_some()) {
            return refuse("origin", refusal);
        } else if !Console::serves(&request) {
            let caller = self.authenticate(request.headers()).await;
            return http::serve(routes.clone(), caller, request).await;
        }
        self.is_browser.store(true, Ordering::Relaxed);
        let page = async { console.serve(request, self.site().await?, self.peer).await };
        page.await.unwrap_or_else(|refusal| refuse("login", refusal))
    }

    async fn site(&self) -> Result<Site, Refusal> {
        let (peer, local, has_tls) = (self.peer, self.local, self.shared.tls.is_some());
        let find = || async move {
            let uid = console::peer::user(peer, local).await?;
            Ok(if has_tls { Site::Remote } else { Site::Loopback { uid: uid.unwrap_or(u32::MAX) } })
        };
        self.site.get_or_init(find).await.clone()
    }

    async fn by_secret(&self, secret: &[u8]) -> Result<Authenticated, Refusal> {
        let Front { tokens, console, .. } = &self.shared.front;
        if self.shared.tls.is_some() && !secret.starts_with(logins::PREFIX.as_bytes()) {
            return tokens.authenticate(secret).map(Authenticated::by_token);
        }
        console.authenticate(secret, self.site().await?)
    }

    /// A token takes precedence over a client certificate.
    async fn authenticate(&self, headers: &HeaderMap) -> Result<Authenticated, Refusal> {
        let caller = match headers.get(AUTHORIZATION).map(|value| value.as_bytes()) {
            None => self.certificate.clone(),
            Some(value) => match value.split_at_checked("Bearer ".len()) {
                Some((scheme, secret)) if scheme.eq_ignore_ascii_case(b"Bearer ") => {
                    self.by_secret(secret.trim_ascii()).await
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
    async fn should_close(&self, mut deadline: Instant) {
        let for_pages = deadline + PAGE_LIMIT;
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
                    if !self.is_browser.load(Ordering::Relaxed) {
                        return self.shared.rejected(self.peer, Rejection::Timeout, "no credential in time");
                    } else if deadline == for_pages {
                        return;
                    }
                    deadline = for_pages;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests;
