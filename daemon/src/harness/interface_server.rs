//! An HTTP server on the sandbox's loopback, whose requests an interface's driver answers, holds or
//! passes on. Any process in the sandbox can reach it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cavvy_sandbox::Control;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Body as _, Incoming};
use hyper::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue, TRANSFER_ENCODING};
use hyper::http::request::Parts;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::lines;

/// A connection carries one request, so this also bounds those that are held. Further ones wait.
const MAX_CONNECTIONS: usize = 64;
/// The limit on a request's body, and on all that are held. A request waits for its room.
const MAX_BODY: u32 = 64 << 20;
const MAX_BODIES: usize = 128 << 20;
const MAX_ID: usize = 128;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

pub(super) type Body = UnsyncBoxBody<Bytes, hyper::Error>;

/// The listening server. Dropping it closes every connection.
pub(super) struct Server {
    pub requests: mpsc::Receiver<Exchange>,
    _task: AbortOnDropHandle<()>,
}

impl Server {
    pub(super) fn start(listener: TcpListener) -> Self {
        let (sender, requests) = mpsc::channel(1);
        Self { requests, _task: AbortOnDropHandle::new(tokio::spawn(accept(listener, sender))) }
    }
}

/// A whole request, whose client waits for the answer.
pub(super) struct Exchange {
    head: Parts,
    pub body: Bytes,
    reply: oneshot::Sender<BoxFuture<'static, Response<Body>>>,
    room: OwnedSemaphorePermit,
}

impl Exchange {
    /// The path without its query, if this is a POST.
    pub(super) fn posted_to(&self) -> &str {
        if self.head.method == Method::POST { self.head.uri.path() } else { "" }
    }

    pub(super) fn header(&self, name: &str) -> &str {
        self.head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    /// The body if it is a JSON object, and otherwise null.
    pub(super) fn json(&self) -> Value {
        lines::parse(&String::from_utf8_lossy(&self.body)).unwrap_or_default()
    }

    /// Whether the client has left.
    pub(super) fn is_abandoned(&self) -> bool {
        self.reply.is_closed()
    }

    pub(super) fn answer(self, json: &Value) {
        self.answer_with(StatusCode::OK, json.to_string());
    }

    pub(super) fn answer_with(self, status: StatusCode, body: String) {
        let _ = self.reply.send(std::future::ready(response(status, body)).boxed());
    }

    /// Passes the request on to another port of the sandbox.
    pub(super) fn forward(self, sandbox: &Control, port: u16) {
        self.forward_through(sandbox, port, BodyExt::boxed_unsync);
    }

    /// The same, with `watch` between the answer's body and the client.
    pub(super) fn forward_through(
        self,
        sandbox: &Control,
        port: u16,
        watch: impl FnOnce(Incoming) -> Body + Send + 'static,
    ) {
        let (Self { head, body, reply, room }, sandbox) = (self, sandbox.clone());
        let forwarding = async move {
            let _room = room;
            let socket = TokioIo::new(sandbox.connect(port).await.ok()?);
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(socket).await.ok()?;
            // It ends when the response is dropped, or with the sandbox.
            tokio::spawn(connection);
            let request = Request::from_parts(head, Full::new(body));
            let mut response = sender.send_request(request).await.ok()?;
            for name in [CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING] {
                response.headers_mut().remove(name);
            }
            Some(response.map(watch))
        };
        let failed = || response(StatusCode::BAD_GATEWAY, String::new());
        let _ = reply.send(forwarding.map(move |answer| answer.unwrap_or_else(failed)).boxed());
    }
}

/// Whether a conversation's id is safe as a part of a path or an argument.
pub(super) fn is_id(id: &str) -> bool {
    (1..=MAX_ID).contains(&id.len())
        && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        && !id.starts_with('-')
}

async fn accept(listener: TcpListener, requests: mpsc::Sender<Exchange>) {
    let (mut connections, room) = (JoinSet::new(), Arc::new(Semaphore::new(MAX_BODIES)));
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
        let (requests, room) = (requests.clone(), room.clone());
        let service = service_fn(move |request| {
            hand_over(request, room.clone(), requests.clone()).map(|answer| {
                Ok::<_, Infallible>(answer.unwrap_or_else(|status| response(status, String::new())))
            })
        });
        let mut server = hyper::server::conn::http1::Builder::new();
        connections.spawn(server.keep_alive(false).serve_connection(TokioIo::new(stream), service));
    }
}

async fn hand_over(
    request: Request<Incoming>,
    room: Arc<Semaphore>,
    requests: mpsc::Sender<Exchange>,
) -> Result<Response<Body>, StatusCode> {
    const TOO_LARGE: StatusCode = StatusCode::PAYLOAD_TOO_LARGE;
    const UNANSWERED: StatusCode = StatusCode::SERVICE_UNAVAILABLE;
    let (head, body) = request.into_parts();
    let size = body.size_hint().exact().unwrap_or(MAX_BODY.into());
    let size = u32::try_from(size).ok().filter(|size| *size <= MAX_BODY).ok_or(TOO_LARGE)?;
    let mut room = room.acquire_many_owned(size).await.map_err(|_| UNANSWERED)?;
    let body = Limited::new(body, size as usize).collect().await.map_err(|_| TOO_LARGE)?.to_bytes();
    drop(room.split(size as usize - body.len()));
    let (reply, answer) = oneshot::channel();
    requests.send(Exchange { head, body, reply, room }).await.map_err(|_| UNANSWERED)?;
    Ok(answer.await.map_err(|_| UNANSWERED)?.await)
}

fn response(status: StatusCode, body: String) -> Response<Body> {
    let body = Full::new(Bytes::from(body)).map_err(|never| match never {});
    let mut response = Response::new(body.boxed_unsync());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpStream;

    use super::*;

    async fn server() -> (Server, u16) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        (Server::start(listener), port)
    }

    async fn post(port: u16, size: usize) -> TcpStream {
        let mut client = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        let head = format!("POST / HTTP/1.1\r\nContent-Length: {size}\r\n\r\n");
        client.write_all(head.as_bytes()).await.unwrap();
        client
    }

    async fn is_quiet(server: &mut Server) -> bool {
        tokio::time::timeout(Duration::from_millis(200), server.requests.recv()).await.is_err()
    }

    #[tokio::test]
    async fn a_body_may_have_64_mib_and_two_such_fill_the_room() {
        let (mut server, port) = server().await;
        let mut answer = String::new();
        post(port, (64 << 20) + 1).await.read_to_string(&mut answer).await.unwrap();
        assert!(answer.starts_with("HTTP/1.1 413"), "{answer}");
        let mut held = Vec::new();
        for size in [64 << 20, 64 << 20, 1] {
            let mut client = post(port, size).await;
            client.write_all(&vec![b' '; size]).await.unwrap();
            if size == 1 {
                assert!(is_quiet(&mut server).await);
                held.pop();
            }
            let exchange = server.requests.recv().await.unwrap();
            assert_eq!(exchange.body.len(), size);
            held.push((client, exchange));
        }
    }

    #[tokio::test]
    async fn the_65th_request_waits_for_one_to_be_answered() {
        let (mut server, port) = server().await;
        let mut held = Vec::new();
        for _ in 0..64 {
            held.push((post(port, 0).await, server.requests.recv().await.unwrap()));
        }
        let _next = post(port, 0).await;
        assert!(is_quiet(&mut server).await);
        held.pop().unwrap().1.answer(&Value::Null);
        assert!(server.requests.recv().await.is_some());
    }
}
