//! The gateway's own responses to the sandbox.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use serde_json::json;
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;

/// What a runtime is told when a call cannot go on; the user gets the real cause in `done`.
/// opencode retries any error whose text has a word or a number that looks transient.
pub(super) const ENDED: &str = "cavvy ended this model call, and has told the user why";
/// How often a runtime hears something while it waits for a held reply or a host tool.
pub(super) const KEEP_ALIVE: Duration = Duration::from_secs(15);

pub(super) type Response = hyper::Response<BoxBody<Bytes, Infallible>>;

/// A failure that no runtime retries. All three give up at once on 402, whereas Claude Code
/// repeats a 400 twelve times.
pub(super) fn ended() -> Response {
    error(StatusCode::PAYMENT_REQUIRED, ENDED)
}

/// The failure at which runtimes compact.
pub(super) fn overflow() -> Response {
    let body = json!({"type": "error", "error": cavvy_wire::overflow_error()});
    whole(StatusCode::BAD_REQUEST, body.to_string().into())
}

/// An error in a shape that OpenAI's and Anthropic's clients both read.
pub(super) fn error(status: StatusCode, message: &str) -> Response {
    let body =
        json!({"type": "error", "error": {"type": "invalid_request_error", "message": message}});
    whole(status, body.to_string().into())
}

pub(super) fn whole(status: StatusCode, json: Bytes) -> Response {
    let mut response = Response::new(Full::new(json).boxed());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
    response
}

pub(super) fn as_events(mut response: Response) -> Response {
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
    response
}

pub(super) fn streamed(pieces: mpsc::Receiver<Bytes>) -> BoxBody<Bytes, Infallible> {
    StreamBody::new(ReceiverStream::new(pieces).map(|bytes| Ok(hyper::body::Frame::data(bytes))))
        .boxed()
}
