//! The gateway's own responses to the sandbox.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use cavvy_wire::{Wire, gemini};
use futures_util::FutureExt;
use futures_util::future::{Either, ready};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::timeout;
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
pub(super) fn ended(wire: Wire) -> Response {
    error(wire, StatusCode::PAYMENT_REQUIRED, ENDED)
}

/// The failure at which runtimes compact.
pub(super) fn overflow(wire: Wire) -> Response {
    if wire == Wire::Gemini {
        return error(wire, StatusCode::BAD_REQUEST, gemini::OVERFLOW);
    }
    let body = json!({"type": "error", "error": cavvy_wire::overflow_error()});
    whole(StatusCode::BAD_REQUEST, body.to_string().into())
}

/// An error in Gemini's shape, or in one that OpenAI's and Anthropic's clients both read.
pub(super) fn error(wire: Wire, status: StatusCode, message: &str) -> Response {
    let body = match wire {
        Wire::Gemini => gemini::error(status.as_u16(), message),
        Wire::Responses | Wire::Chat | Wire::Messages => {
            json!({"type": "error", "error": {"type": "invalid_request_error", "message": message}})
        }
    };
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

/// Fills each silence of an answer in Gemini's format, even before its headers. Gemini CLI waits a
/// minute for those, which an approval or the retries of a call may outlast. A refusal that comes
/// after the first filler has no status, and is a body on which a client fails.
pub(super) async fn kept_alive(
    streams: bool,
    answer: impl Future<Output = Response> + Send + 'static,
) -> Response {
    let (wire, mut answer) = (Wire::Gemini, Box::pin(answer));
    let filler = if streams { wire.format().keep_alive } else { "\n" };
    let (head, answer) = match timeout(KEEP_ALIVE, &mut answer).await {
        Ok(response) if !response.status().is_success() => return response,
        Ok(response) => {
            let (head, body) = response.into_parts();
            (hyper::Response::from_parts(head, ()), Either::Left(ready(body)))
        }
        Err(_) => {
            let body = answer.map(move |response| match response.status().is_success() {
                true => response.into_body(),
                false => Full::new(wire.final_error(ENDED)).boxed(),
            });
            let head = whole(StatusCode::OK, Bytes::new());
            (if streams { as_events(head) } else { head }.map(drop), Either::Right(body))
        }
    };
    let mut frames = answer.map(BodyExt::into_data_stream).flatten_stream();
    let (sender, body) = mpsc::channel(1);
    tokio::spawn(async move {
        loop {
            let bytes = match timeout(KEEP_ALIVE, frames.next()).await {
                Ok(Some(Ok(bytes))) => bytes,
                Ok(None) => return,
                Err(_) => filler.into(),
            };
            if sender.send(bytes).await.is_err() {
                return;
            }
        }
    });
    head.map(|()| streamed(body))
}

pub(super) fn streamed(pieces: mpsc::Receiver<Bytes>) -> BoxBody<Bytes, Infallible> {
    StreamBody::new(ReceiverStream::new(pieces).map(|bytes| Ok(hyper::body::Frame::data(bytes))))
        .boxed()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The status and the body that a client gets of a response that comes after these seconds.
    async fn received(streams: bool, seconds: u64, response: Response) -> (u16, Bytes) {
        let late = tokio::time::sleep(Duration::from_secs(seconds)).map(|()| response);
        let response = kept_alive(streams, late).await;
        (response.status().as_u16(), response.into_body().collect().await.unwrap().to_bytes())
    }

    #[tokio::test(start_paused = true)]
    async fn a_late_answer_is_preceded_by_fillers_and_a_late_refusal_is_still_an_error() {
        let reply = || whole(StatusCode::OK, "reply".into());
        assert_eq!(received(true, 14, reply()).await, (200, "reply".into()));
        assert_eq!(
            received(true, 50, reply()).await,
            (200, "data: {}\n\ndata: {}\n\nreply".into())
        );
        assert_eq!(received(false, 50, reply()).await, (200, "\n\nreply".into()));
        assert_eq!(received(true, 14, ended(Wire::Gemini)).await.0, 402);
        let error = Wire::Gemini.final_error(ENDED);
        assert_eq!(received(true, 16, ended(Wire::Gemini)).await, (200, error));
    }
}
