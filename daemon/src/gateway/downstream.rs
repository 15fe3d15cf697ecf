//! The sandbox's end of one model call. It may hang up at any time, which changes nothing for the
//! call itself.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use cavvy_wire::Wire;
use hyper::header::HeaderMap;
use tokio::sync::{mpsc, oneshot};

use super::response::{self, KEEP_ALIVE, Response};

/// Frames that wait for the sandbox. After that, the provider waits.
const QUEUED_FRAMES: usize = 32;

/// Where a reply goes.
pub(super) struct Downstream {
    state: State,
    /// How long the sandbox may take to read a frame.
    patience: Duration,
    /// The provider's headers that go with the response.
    pub headers: HeaderMap,
}

enum State {
    Waiting(oneshot::Sender<Response>),
    Streaming(mpsc::Sender<Bytes>),
    Closed,
}

impl Downstream {
    pub(super) fn new(respond: oneshot::Sender<Response>, patience: Duration) -> Self {
        Self { state: State::Waiting(respond), patience, headers: HeaderMap::new() }
    }

    /// Whether it has had no part of a response yet.
    pub(super) fn is_waiting(&self) -> bool {
        matches!(self.state, State::Waiting(_))
    }

    /// Whether it is reading a stream.
    pub(super) fn is_streaming(&self) -> bool {
        matches!(&self.state, State::Streaming(frames) if !frames.is_closed())
    }

    /// Gives a whole response, if none has begun.
    pub(super) fn respond(&mut self, mut response: Response) {
        response.headers_mut().extend(std::mem::take(&mut self.headers));
        if let State::Waiting(respond) = std::mem::replace(&mut self.state, State::Closed) {
            let _ = respond.send(response);
        }
    }

    /// Sends frames, and begins the stream if these are the first.
    pub(super) async fn send(&mut self, bytes: Bytes) {
        if self.is_waiting() {
            let (frames, body) = mpsc::channel(QUEUED_FRAMES);
            self.respond(response::as_events(Response::new(response::streamed(body))));
            self.state = State::Streaming(frames);
        }
        if let State::Streaming(frames) = &self.state
            && frames.send_timeout(bytes, self.patience).await.is_err()
        {
            self.close();
        }
    }

    /// Ends the stream properly.
    pub(super) fn close(&mut self) {
        self.state = State::Closed;
    }

    /// Sends frames that say nothing. A runtime that has had no header yet waits without them.
    pub(super) async fn keep_alive(&self, wire: Wire) -> Infallible {
        loop {
            tokio::time::sleep(KEEP_ALIVE).await;
            if let State::Streaming(frames) = &self.state {
                let _ = frames.try_send(wire.format().keep_alive.into());
            }
        }
    }
}
