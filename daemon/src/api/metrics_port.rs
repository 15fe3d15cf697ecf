//! Serves the metrics over plain HTTP.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::socket;
use crate::auth::pending::PendingConnections;

const MAX_CONNECTIONS: usize = 16;
/// How long a connection may last. It serves one request.
const TIME_LIMIT: Duration = Duration::from_secs(10);
const MAX_REQUEST: usize = 16 << 10;
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Gives the current metrics as OpenMetrics text.
pub type RenderMetrics = Arc<dyn Fn() -> String + Send + Sync>;

pub(super) async fn serve(listener: TcpListener, render: RenderMetrics) {
    if let Ok(address) = listener.local_addr() {
        tracing::info!("serving metrics at http://{address}/metrics");
    }
    let mut server = Connections::new(render);
    loop {
        let (stream, peer) = socket::accept_with_retry(|| listener.accept()).await;
        server.admit(stream, peer).await;
    }
}

/// The open connections. Dropping this closes them.
struct Connections {
    pending: PendingConnections,
    connections: JoinSet<()>,
    render: RenderMetrics,
}

impl Connections {
    fn new(render: RenderMetrics) -> Self {
        Self {
            pending: PendingConnections::new(MAX_CONNECTIONS),
            connections: JoinSet::new(),
            render,
        }
    }

    async fn admit(
        &mut self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        peer: SocketAddr,
    ) {
        let (slot, render) = (self.pending.enter(peer.ip()).await, self.render.clone());
        while self.connections.try_join_next().is_some() {}
        self.connections.spawn(async move {
            let service = hyper::service::service_fn(|request| {
                std::future::ready(Ok::<_, Infallible>(answer(&request, &render)))
            });
            let connection = http1::Builder::new()
                .keep_alive(false)
                .max_header_size(MAX_REQUEST)
                .serve_connection(TokioIo::new(stream), service);
            slot.evicted.run_until_cancelled(tokio::time::timeout(TIME_LIMIT, connection)).await;
            drop(slot);
        });
    }
}

fn answer<T>(request: &Request<T>, render: &RenderMetrics) -> Response<String> {
    if (request.method(), request.uri().path()) != (&Method::GET, "/metrics") {
        let mut response = Response::new("only GET /metrics is served here\n".into());
        *response.status_mut() = StatusCode::NOT_FOUND;
        return response;
    }
    let mut response = Response::new(render());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(OPEN_METRICS));
    response
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
    use tokio::time::sleep;

    use super::*;

    const OK: &str = "HTTP/1.1 200";

    fn server() -> Connections {
        Connections::new(Arc::new(String::new))
    }

    async fn connect(server: &mut Connections) -> DuplexStream {
        let (near, far) = tokio::io::duplex(1 << 20);
        server.admit(far, ([127, 0, 0, 1], 0).into()).await;
        near
    }

    /// How the answer to a request of this size begins. It is empty if the connection is closed.
    async fn scrape(mut stream: DuplexStream, size: usize) -> String {
        let request = format!("{:x<1$}\r\n\r\n", "GET /metrics HTTP/1.1\r\npadding: ", size - 4);
        let mut answer = String::new();
        if stream.write_all(request.as_bytes()).await.is_ok() {
            stream.read_to_string(&mut answer).await.unwrap();
        }
        answer.chars().take(OK.len()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_may_have_16_kib_and_take_10_seconds() {
        let mut server = server();
        assert_eq!(scrape(connect(&mut server).await, 16 << 10).await, OK);
        assert_eq!(scrape(connect(&mut server).await, (16 << 10) + 1).await, "HTTP/1.1 431");
        for (pause, expected) in [(9_999, OK), (10_001, "")] {
            let stream = connect(&mut server).await;
            sleep(Duration::from_millis(pause)).await;
            assert_eq!(scrape(stream, 100).await, expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_17th_connection_closes_the_first() {
        for (others, expected) in [(15, OK), (16, "")] {
            let (mut server, mut open) = (server(), Vec::new());
            for _ in 0..=others {
                open.push(connect(&mut server).await);
            }
            assert_eq!(scrape(open.remove(0), 100).await, expected);
            assert_eq!(scrape(open.remove(0), 100).await, OK);
        }
    }
}
