//! The listener's limits at their defaults. The connections are in memory, so a sleep on the paused
//! clock returns when nothing more can happen.

use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::stream;
use h2::SendStream;
use h2::client::{ResponseFuture, SendRequest};
use http_body_util::StreamBody;
use hyper::body::Frame;
use hyper::{Request, Response, StatusCode};
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tonic::Status;
use tonic::server::NamedService;

use super::*;
use crate::api::tls;
use crate::auth::authority::CertificateAuthority;
use crate::auth::tokens::TokenAccess;

const MOMENT: Duration = Duration::from_millis(10);
const SECOND: Duration = Duration::from_secs(1);
const PEER: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 0);

/// Begins an answer to each call and never ends it, and reads no input.
#[derive(Clone)]
struct NeverReads;

impl NamedService for NeverReads {
    const NAME: &'static str = "cavvy.v1.Chunks";
}

impl tower::Service<Request<Body>> for NeverReads {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = std::future::Ready<Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let frames = stream::pending::<Result<Frame<Bytes>, Status>>().inspect(move |_| {
            let _lives_with_the_stream = &request;
        });
        std::future::ready(Ok(Response::new(Body::new(StreamBody::new(frames)))))
    }
}

struct Server {
    shared: Arc<Shared>,
    pending: PendingConnections,
    secret: String,
}

struct Client {
    calls: SendRequest<Bytes>,
    authorization: String,
    /// After this the client keeps its connection, but neither reads nor writes.
    frozen: CancellationToken,
    served: JoinHandle<()>,
}

impl Server {
    fn new() -> Self {
        let config = Remote::at(PEER);
        let authority = || Ok(CertificateAuthority::new(rcgen::KeyPair::generate()?, None)?);
        let tls = tls::configure(&config, vec!["localhost".into()], authority).unwrap().0;
        let tokens = Tokens::default();
        let secret = tokens.create("ci".into(), TokenAccess::Full, None, None).unwrap().1;
        let pending = PendingConnections::new(config.max_handshakes.get().into());
        let (routes, stop) = (Routes::new(NeverReads), CancellationToken::new());
        let tokens = Arc::new(tokens);
        let front =
            Front { routes, console: Console::new(tokens.clone(), Default::default()), tokens };
        let shared = Shared::new(Some(tls.into()), config, front, None, stop).into();
        Self { shared, pending, secret }
    }

    /// A client whose TLS handshake has ended at once.
    async fn connect(&mut self) -> Client {
        let ((near, far), shared) = (tokio::io::duplex(64 << 10), self.shared.clone());
        let slot = self.pending.enter(PEER.ip()).await;
        let certificate = Err(unauthenticated("it has no certificate"));
        let client = Connection::new(shared.clone(), PEER, PEER, certificate, slot);
        let deadline = Instant::now() + shared.config.handshake.0;
        let served = tokio::spawn(async move { shared.serve_calls(far, client, deadline).await });
        let (calls, mut connection) = h2::client::handshake(near).await.unwrap();
        let frozen = CancellationToken::new();
        let freezing = frozen.clone();
        tokio::spawn(async move {
            freezing.run_until_cancelled(&mut connection).await;
            std::future::pending::<()>().await;
        });
        sleep(Duration::from_millis(1)).await;
        Client { calls, authorization: format!("Bearer {}", self.secret), frozen, served }
    }
}

impl Client {
    async fn begin(&self, padding: usize) -> (ResponseFuture, SendStream<Bytes>) {
        let request = Request::post("https://example.com/cavvy.v1.Chunks/Put")
            .header(AUTHORIZATION, &self.authorization)
            .header("content-type", "application/grpc")
            .header("padding", "0".repeat(padding));
        let mut calls = self.calls.clone().ready().await.unwrap();
        calls.send_request(request.body(()).unwrap(), false).unwrap()
    }

    /// The reason for which a call is refused, if it is.
    async fn refusal(&self) -> Option<String> {
        let (response, _input) = self.begin(0).await;
        let response = response.await.unwrap();
        Some(response.headers().get("cavvy-reason")?.to_str().unwrap().into())
    }

    async fn assert_closes_after(&self, limit: Duration) {
        sleep(limit - MOMENT).await;
        assert!(!self.served.is_finished(), "it is closed early");
        sleep(2 * MOMENT).await;
        assert!(self.served.is_finished(), "it is still open");
    }
}

#[tokio::test(start_paused = true)]
async fn the_257th_pending_connection_evicts_the_first() {
    let (mut pending, mut slots) = (Server::new().pending, Vec::new());
    for _ in 0..256 {
        slots.push(pending.enter(PEER.ip()).await);
    }
    let evicted = || Vec::from_iter((0..256).filter(|at| slots[*at].evicted.is_cancelled()));
    assert_eq!(evicted(), [0; 0]);
    assert!(timeout(SECOND, pending.enter(PEER.ip())).await.is_err());
    assert_eq!(evicted(), [0]);
}

#[tokio::test(start_paused = true)]
async fn a_tls_handshake_may_take_10_seconds() {
    let (mut server, listener) = (Server::new(), TcpListener::bind(PEER).await.unwrap());
    let _silent = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let (stream, peer) = listener.accept().await.unwrap();
    let (slot, began) = (server.pending.enter(peer.ip()).await, Instant::now());
    server.shared.serve_connection(stream, peer, slot).await;
    assert_eq!(began.elapsed(), 10 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn the_first_call_has_to_come_within_10_seconds() {
    let mut server = Server::new();
    let (prompt, late) = (server.connect().await, server.connect().await);
    sleep(10 * SECOND - MOMENT).await;
    assert_eq!(prompt.refusal().await, None);
    late.assert_closes_after(MOMENT).await;
    assert!(!prompt.served.is_finished());
}

#[tokio::test(start_paused = true)]
async fn there_may_be_256_connections() {
    let (mut server, mut clients) = (Server::new(), Vec::new());
    for _ in 0..256 {
        let client = server.connect().await;
        assert_eq!(client.refusal().await, None);
        clients.push(client);
    }
    let further = server.connect().await;
    assert_eq!(further.refusal().await.as_deref(), Some("QUEUE_FULL"));
    clients.pop();
    sleep(MOMENT).await;
    assert_eq!(further.refusal().await, None);
}

#[tokio::test(start_paused = true)]
async fn a_connection_has_256_calls_at_once() {
    let (client, mut open) = (Server::new().connect().await, Vec::new());
    for _ in 0..256 {
        let (response, input) = client.begin(0).await;
        open.push((response.await.unwrap(), input));
    }
    let (mut further, _input) = client.begin(0).await;
    assert!(timeout(SECOND, &mut further).await.is_err());
    open.pop();
    assert_eq!(further.await.unwrap().status(), StatusCode::OK);
}

#[tokio::test(start_paused = true)]
async fn headers_may_have_16_kib() {
    let client = Server::new().connect().await;
    // HTTP/2 counts 32 bytes more for each of these seven.
    let others = ":methodPOST:schemehttps:authorityexample.com:path/cavvy.v1.Chunks/Put".len()
        + "authorizationcontent-typeapplication/grpcpadding".len()
        + client.authorization.len()
        + 7 * 32;
    for (size, status) in [((16 << 10) - 1, 200), ((16 << 10) + 1, 431)] {
        let (response, _input) = client.begin(size - others).await;
        assert_eq!(response.await.unwrap().status(), status);
    }
}

#[tokio::test(start_paused = true)]
async fn unread_input_stops_at_512_kib_for_a_call_and_8_mib_for_a_connection() {
    let (client, mut open, mut taken) = (Server::new().connect().await, Vec::new(), Vec::new());
    for _ in 0..17 {
        let (response, mut input) = client.begin(0).await;
        input.reserve_capacity(1 << 20);
        let mut sent = 0;
        loop {
            sleep(MOMENT).await;
            let room @ 1.. = input.capacity() else { break };
            input.send_data(vec![0; room].into(), false).unwrap();
            sent += room;
        }
        taken.push(sent);
        open.push((response, input));
    }
    assert_eq!(taken, [vec![512 << 10; 16], vec![0]].concat());
}

#[tokio::test(start_paused = true)]
async fn a_client_that_answers_no_ping_is_dropped_after_two_minutes() {
    let mut server = Server::new();
    let (awake, frozen) = (server.connect().await, server.connect().await);
    assert_eq!([awake.refusal().await, frozen.refusal().await], [None, None]);
    frozen.frozen.cancel();
    frozen.assert_closes_after(120 * SECOND).await;
    assert!(!awake.served.is_finished());
}

#[tokio::test(start_paused = true)]
async fn a_connection_outlasts_its_token_by_a_second() {
    let mut server = Server::new();
    let client = server.connect().await;
    assert_eq!(client.refusal().await, None);
    client.frozen.cancel();
    server.shared.front.tokens.revoke("ci").unwrap();
    client.assert_closes_after(SECOND).await;
}
