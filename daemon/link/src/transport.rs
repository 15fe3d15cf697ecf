//! gRPC over a connection that exists already, in either direction.

use std::convert::Infallible;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::http::uri::{Authority, Scheme};
use hyper::{Request, Response, Uri};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::Status;
use tonic::body::Body;
use tower::util::BoxCloneSyncService;
use tower::{Service, ServiceExt};

/// Further calls on a connection wait.
const MAX_STREAMS: u32 = 8000;
const STREAM_WINDOW: u32 = 256 << 10;
/// Every stream can fill its own window, so one whose reader has stalled holds up no other.
const CONNECTION_WINDOW: u32 = MAX_STREAMS * STREAM_WINDOW;

/// The transport for a generated gRPC client.
pub type Route = BoxCloneSyncService<Request<Body>, Response<Body>, Status>;

/// The route works while the future is polled. That ends with the connection, as when the other
/// side has been silent for `silence`, and has not answered a ping for as long again.
pub async fn call(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    silence: Duration,
) -> Result<(Route, impl Future<Output = ()> + Send + 'static), Status> {
    let broken = |error: hyper::Error| Status::unavailable(error.to_string());
    let (sender, connection) = hyper::client::conn::http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .keep_alive_interval(silence)
        .keep_alive_timeout(silence)
        .keep_alive_while_idle(true)
        .handshake(TokioIo::new(io))
        .await
        .map_err(broken)?;
    let route = tower::service_fn(move |mut request: Request<Body>| {
        let mut parts = request.uri().clone().into_parts();
        parts.scheme = Some(Scheme::HTTP);
        parts.authority = Some(Authority::from_static("link"));
        *request.uri_mut() = Uri::from_parts(parts).unwrap_or_default();
        let response = sender.clone().send_request(request);
        async move { Ok(response.await.map_err(broken)?.map(Body::new)) }
    });
    Ok((Route::new(route), async { drop(connection.await) }))
}

/// Who is at the other end of a connection that is served. That sets its limits.
#[derive(Debug, Clone, Copy)]
pub enum Peer {
    /// A peer that is not authenticated, and gets one call with a small window. The caller limits
    /// the time.
    Unauthenticated,
    /// A hub, with `silence` as in [`call`].
    Hub { silence: Duration },
}

/// Serves until the connection ends.
pub async fn serve<S>(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    service: S,
    peer: Peer,
) -> hyper::Result<()>
where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible>,
    S: Clone + Send + 'static,
    S::Future: Send,
{
    let service = hyper::service::service_fn(move |request: Request<Incoming>| {
        service.clone().oneshot(request.map(Body::new))
    });
    let mut builder = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    match peer {
        Peer::Unauthenticated => {
            builder.max_concurrent_streams(1).initial_stream_window_size(16 << 10)
        }
        Peer::Hub { silence } => builder
            .timer(TokioTimer::new())
            .max_concurrent_streams(MAX_STREAMS)
            // A hub drops many calls at once when its clients leave.
            .max_pending_accept_reset_streams(MAX_STREAMS as usize)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .keep_alive_interval(silence)
            .keep_alive_timeout(silence),
    };
    builder.serve_connection(TokioIo::new(io), service).await
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use tokio::sync::Semaphore;
    use tokio::time::{Instant, sleep};

    use super::*;

    const SILENCE: Duration = Duration::from_secs(5);

    /// In memory, a sleep on the paused clock returns when nothing more can happen.
    #[tokio::test(start_paused = true)]
    async fn a_link_has_8000_calls_at_once() {
        let (begun, answers) = (Arc::new(AtomicUsize::new(0)), Arc::new(Semaphore::new(0)));
        let shared = (begun.clone(), answers.clone());
        let service = tower::service_fn(move |_| {
            let (begun, answers) = shared.clone();
            async move {
                begun.fetch_add(1, Ordering::Relaxed);
                answers.acquire().await.unwrap().forget();
                Ok(Response::new(Body::empty()))
            }
        });
        let (near, far) = tokio::io::duplex(1 << 20);
        tokio::spawn(serve(far, service, Peer::Hub { silence: SILENCE }));
        let (route, connection) = call(near, SILENCE).await.unwrap();
        tokio::spawn(connection);
        for _ in 0..8001 {
            tokio::spawn(route.clone().oneshot(Request::new(Body::empty())));
        }
        for expected in [8000, 8001] {
            sleep(Duration::from_secs(1)).await;
            assert_eq!(begun.load(Ordering::Relaxed), expected);
            answers.add_permits(1);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_hub_that_answers_no_ping_is_left_after_twice_the_silence() {
        use tokio::io::AsyncWriteExt;

        let (mut hub, runner) = tokio::io::duplex(1 << 10);
        hub.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").await.unwrap();
        let service = tower::service_fn(|_| async { Ok(Response::new(Body::empty())) });
        let began = Instant::now();
        let _ = serve(runner, service, Peer::Hub { silence: SILENCE }).await;
        assert_eq!(began.elapsed(), 2 * SILENCE);
    }
}
