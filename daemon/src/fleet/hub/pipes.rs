//! Calls to a runner whose link is at another hub.
//!
//! Hubs share only NATS, so each opens one connection to each other as numbered messages, and
//! speaks HTTP/2 on it. That brings flow control, and a lost message breaks the connection.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cavvy_link::state::Segment;
use cavvy_link::transport::{self, Peer, Route};
use futures_util::StreamExt;
use hyper::Request;
use hyper::header::HeaderValue;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::mpsc;
use tonic::Status;
use tonic::body::Body;
use tower::ServiceExt;

use super::{Hub, lock};

const RUNNER_HEADER: &str = "cavvy-runner";
const SEGMENT: usize = 64 << 10;
/// Segments that wait for HTTP/2 to read them. One more breaks the connection.
const BACKLOG: usize = 4096;
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(2);

/// This hub's connections to other hubs.
#[derive(Default)]
pub struct Pipes {
    inboxes: Mutex<HashMap<u64, mpsc::Sender<Segment>>>,
    routes: tokio::sync::Mutex<HashMap<String, Route>>,
}

impl Hub {
    /// A route to a runner through another hub.
    pub async fn route_through(
        self: &Arc<Self>,
        hub: &str,
        runner_id: &str,
    ) -> Result<Route, Status> {
        let mut routes = self.pipes.routes.lock().await;
        if !routes.contains_key(hub) {
            let pipe = self.open_pipe(hub.into(), fastrand::u64(..), true);
            let (route, connection) = transport::call(pipe, KEEPALIVE_INTERVAL).await?;
            routes.insert(hub.into(), route);
            let (own, hub) = (self.clone(), hub.to_owned());
            tokio::spawn(async move {
                connection.await;
                own.pipes.routes.lock().await.remove(&hub);
            });
        }
        let runner =
            HeaderValue::from_str(runner_id).map_err(|_| Status::internal("a wrong id"))?;
        Ok(Route::new(routes[hub].clone().map_request(move |mut request: Request<Body>| {
            request.headers_mut().insert(RUNNER_HEADER, runner.clone());
            request
        })))
    }

    pub async fn serve_pipes(self: Arc<Self>) -> anyhow::Result<impl Future<Output = ()>> {
        let mut messages = self.nats.subscribe(format!("cavvy.pipe.{}", self.id)).await?;
        Ok(async move {
            while let Some(message) = messages.next().await {
                let Ok(segment) = Segment::decode(message.payload) else { continue };
                if segment.outbound && segment.number == 0 {
                    self.accept_pipe(&segment);
                }
                let (pipe, mut inboxes) = (segment.pipe, lock(&self.pipes.inboxes));
                if inboxes.get(&pipe).is_some_and(|inbox| inbox.try_send(segment).is_err()) {
                    inboxes.remove(&pipe);
                }
            }
        })
    }

    fn accept_pipe(self: &Arc<Self>, first: &Segment) {
        let (pipe, hub) = (self.open_pipe(first.from.clone(), first.pipe, false), self.clone());
        let forward = tower::service_fn(move |request: Request<Body>| {
            let runner = request.headers().get(RUNNER_HEADER).and_then(|id| id.to_str().ok());
            let route = runner.and_then(|id| hub.links.route(id));
            async move {
                let response = async {
                    route
                        .ok_or_else(|| Status::unavailable("it has no link"))?
                        .oneshot(request)
                        .await
                };
                Ok::<_, Infallible>(response.await.unwrap_or_else(Status::into_http))
            }
        });
        tokio::spawn(transport::serve(pipe, forward, Peer::Hub { silence: KEEPALIVE_INTERVAL }));
    }

    fn open_pipe(self: &Arc<Self>, peer: String, pipe: u64, outbound: bool) -> DuplexStream {
        let ((near, far), (inbox, mut segments)) =
            (tokio::io::duplex(SEGMENT), mpsc::channel(BACKLOG));
        lock(&self.pipes.inboxes).insert(pipe, inbox);
        let (hub, (mut reader, mut writer)) = (self.clone(), tokio::io::split(far));
        tokio::spawn(async move {
            let send = |number, data| {
                let segment = Segment { from: hub.id.clone(), pipe, number, data, outbound };
                hub.nats.publish(format!("cavvy.pipe.{peer}"), segment.encode_to_vec().into())
            };
            let sending = async {
                let mut buffer = vec![0; SEGMENT];
                for number in 0.. {
                    let Ok(count @ 1..) = reader.read(&mut buffer).await else { return };
                    if send(number, buffer[..count].to_vec()).await.is_err() {
                        return;
                    }
                }
            };
            let receiving = async {
                for number in 0.. {
                    let next = segments.recv().await.filter(|next: &Segment| next.number == number);
                    let Some(Segment { data, .. }) = next else { return };
                    if writer.write_all(&data).await.is_err() {
                        return;
                    }
                }
            };
            tokio::select! {
                () = sending => {}
                () = receiving => {}
            }
            lock(&hub.pipes.inboxes).remove(&pipe);
            drop((reader, writer));
            let _ = send(u64::MAX, Vec::new()).await;
        });
        near
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep};

    use super::*;
    use crate::fleet::hub::fixture::{SECOND, TestHub};

    async fn send(hub: &Hub, pipe: u64, number: u64, data: Vec<u8>) {
        let segment = Segment { from: "other".into(), pipe, number, data, outbound: false };
        let subject = format!("cavvy.pipe.{}", hub.id);
        hub.nats.publish(subject, segment.encode_to_vec().into()).await.unwrap();
    }

    /// Returns once all that was sent before has been handed to its pipe.
    async fn catch_up(hub: &Arc<Hub>) {
        let id = fastrand::u64(..);
        let mut marker = hub.open_pipe("other".into(), id, true);
        send(hub, id, 0, vec![0]).await;
        marker.read_u8().await.unwrap();
    }

    #[tokio::test]
    async fn a_pipe_breaks_with_over_4096_unread_pieces() {
        let TestHub { hub, nats, .. } = TestHub::start("").await;
        tokio::spawn(hub.clone().serve_pipes().await.unwrap());
        for (unread, goes_on) in [(4096, true), (4097, false)] {
            let mut pipe = hub.open_pipe("other".into(), unread, true);
            // The first fills the stream's own buffer, and the second waits for room in that.
            for number in 0..2 {
                send(&hub, unread, number, vec![0; SEGMENT]).await;
            }
            catch_up(&hub).await;
            for number in 0..unread {
                send(&hub, unread, 2 + number, vec![0]).await;
            }
            catch_up(&hub).await;
            pipe.read_exact(&mut vec![0; 2 * SEGMENT + 4096]).await.unwrap();
            send(&hub, unread, 2 + unread, vec![0]).await;
            assert_eq!(pipe.read_u8().await.is_ok(), goes_on);
        }
        nats.stop().await;
    }

    #[tokio::test]
    async fn a_pipe_breaks_after_2_seconds_of_silence_and_2_without_a_pong() {
        let TestHub { hub, nats, .. } = TestHub::start("").await;
        tokio::time::pause();
        let (began, route) = (Instant::now(), hub.route_through("other", "a").await.unwrap());
        let status = route.oneshot(Request::new(Body::empty())).await.unwrap_err();
        assert_eq!(
            (status.code(), began.elapsed().as_millis() / 10),
            (tonic::Code::Unavailable, 400)
        );
        sleep(SECOND).await;
        assert!(hub.pipes.routes.lock().await.is_empty() && lock(&hub.pipes.inboxes).is_empty());
        nats.stop().await;
    }
}
