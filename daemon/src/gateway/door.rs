//! Decides whether a request from the sandbox may go to the provider.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request, StatusCode};
use serde_json::json;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;

use super::upstream::Call;
use super::wire::{ENDED, Wire};
use super::{Admission, Fact, Outgoing, Pass, Purpose, draft, relay, screen};

/// Anthropic's own limit on a request, which is the history with its images.
const MAX_BODY: usize = 32 << 20;

/// How often a runtime hears something while it waits for a held reply or a host tool.
pub(super) const KEEP_ALIVE: Duration = Duration::from_secs(15);

pub(super) type Response = hyper::Response<BoxBody<Bytes, Infallible>>;

pub(super) async fn answer(pass: Option<Arc<Pass>>, request: Request<Incoming>) -> Response {
    let Some(wire) = Wire::at(request.uri().path()).filter(|_| request.method() == Method::POST)
    else {
        return error(
            StatusCode::NOT_FOUND,
            "cavvy serves only POST to responses, chat/completions and messages",
        );
    };
    let closed = || error(StatusCode::FORBIDDEN, "cavvy serves the model only while a turn runs");
    let Some(pass) = pass else { return closed() };
    pass.over.run_until_cancelled(admit(&pass, wire, request)).await.unwrap_or_else(closed)
}

async fn admit(pass: &Arc<Pass>, wire: Wire, request: Request<Incoming>) -> Response {
    let Ok(place) = pass.calls.clone().acquire_owned().await else { return ended() };
    let (head, body) = request.into_parts();
    let body = match Limited::new(body, MAX_BODY).collect().await {
        Ok(body) => body.to_bytes(),
        Err(_) => {
            let why = format!("the request is incomplete or larger than {} MiB", MAX_BODY >> 20);
            return refuse(pass, StatusCode::PAYLOAD_TOO_LARGE, why).await;
        }
    };
    if let Err(why) = screen::check(&body, &pass.route.model, &pass.route.provider_tools) {
        return refuse(pass, StatusCode::FORBIDDEN, why).await;
    }
    let mut request = Outgoing { wire, purpose: Purpose::of(&head.headers), body };

    // From here on the call outlives its client, so that hanging up early cannot avoid the count.
    let (respond, response) = oneshot::channel();
    let pass = pass.clone();
    tokio::spawn(pass.over.clone().run_until_cancelled_owned(async move {
        match pass.keeper.admit(&mut request).await {
            Admission::Go(holds) => {
                relay::run(&pass, &Call::new(&head, request), holds, respond).await;
            }
            Admission::Answer(text) => {
                let mut response =
                    whole(StatusCode::OK, draft::saying(wire, &pass.route.model, &text));
                let stream = HeaderValue::from_static("text/event-stream");
                response.headers_mut().insert(CONTENT_TYPE, stream);
                let _ = respond.send(response);
            }
            Admission::Stop => {}
        }
        drop(place);
    }));
    response.await.unwrap_or_else(|_| ended())
}

async fn refuse(pass: &Pass, status: StatusCode, why: String) -> Response {
    let message = format!("cavvy refused a model request: {why}");
    pass.keeper.tell(Fact::Refused(message.clone())).await;
    error(status, &message)
}

/// A failure that no runtime retries. All three give up at once on 402, whereas Claude Code
/// repeats a 400 twelve times.
pub(super) fn ended() -> Response {
    error(StatusCode::PAYMENT_REQUIRED, ENDED)
}

/// An error in a shape that OpenAI's and Anthropic's clients both read.
fn error(status: StatusCode, message: &str) -> Response {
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

pub(super) fn streamed(pieces: mpsc::Receiver<Bytes>) -> BoxBody<Bytes, Infallible> {
    StreamBody::new(ReceiverStream::new(pieces).map(|bytes| Ok(hyper::body::Frame::data(bytes))))
        .boxed()
}
