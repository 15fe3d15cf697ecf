//! Serves a script over HTTP.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::Response;
use hyper::body::{Frame, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::wire::{Answer, Block};
use super::{HttpError, Item, Reply, Request, State, Wire, insert, tools};

const MAX_REQUEST_BYTES: usize = 64 << 20;
/// hyper discards what it has not yet written when a body fails, so a cut waits for the write.
const FLUSH_BEFORE_CUT: Duration = Duration::from_millis(50);

type Body = UnsyncBoxBody<Bytes, io::Error>;

enum Step {
    Send(String),
    Gate(String),
    Pause(Duration),
    Stall,
    Cut,
}

pub(super) async fn serve(listener: TcpListener, state: Arc<State>) {
    let mut connections = JoinSet::new();
    loop {
        let (stream, _) = listener.accept().await.expect("the scripted model accepts");
        // Otherwise a delta may wait 40 ms for an acknowledgement, and benchmarks measure that.
        stream.set_nodelay(true).expect("a TCP socket has this option");
        let state = state.clone();
        let service = service_fn(move |request| handle(state.clone(), request));
        let http = hyper::server::conn::http1::Builder::new();
        connections.spawn(http.serve_connection(TokioIo::new(stream), service));
        while connections.try_join_next().is_some() {}
    }
}

async fn handle(state: Arc<State>, request: hyper::Request<Incoming>) -> Result<Response<Body>> {
    if let Some(gate) = request.uri().path().strip_prefix("/gates/") {
        insert(&state.released, gate);
        return json_response(200, &json!({"released": gate}));
    }
    let request = read(request).await?;
    let number = state.record(&request);
    let Some(wire) = request.wire().filter(|_| request.method == "POST") else {
        let message = format!("{} {} is not served", request.method, request.path);
        return refusal(Wire::Chat, &HttpError { status: 404, message });
    };
    if let Some(refusal) = state.refusal_of(wire, &request) {
        let (status, kind, body) = refusal.response(wire, &request.body);
        let body = Full::from(body).map_err(|never| match never {}).boxed_unsync();
        return Ok(Response::builder().status(status).header("content-type", kind).body(body)?);
    }
    let reply = state.reply_to(&request);
    let mut response = match (&reply.error, steps(&state, wire, number, &request, &reply)) {
        (Some(error), _) => match &reply.error_body {
            Some(body) => json_response(error.status, body)?,
            None => refusal(wire, error)?,
        },
        (None, Err(message)) => refusal(wire, &HttpError { status: 402, message })?,
        (None, Ok(steps)) => {
            let kind = if streams(&request) { "text/event-stream" } else { "application/json" };
            let frames = stream::iter(steps).filter_map(move |step| perform(state.clone(), step));
            Response::builder()
                .header("content-type", kind)
                .header("x-request-id", format!("req_{number}"))
                .body(StreamBody::new(frames).boxed_unsync())?
        }
    };
    response.headers_mut().extend(reply.headers.iter().map(|(name, value)| {
        let name: hyper::header::HeaderName = name.parse().expect("the script names a header");
        (name, value.parse().expect("the script's header has a valid value"))
    }));
    for (name, _) in reply.headers.iter().filter(|(_, value)| value.is_empty()) {
        response.headers_mut().remove(name);
    }
    Ok(response)
}

async fn read(request: hyper::Request<Incoming>) -> Result<Request> {
    let (head, body) = request.into_parts();
    let body = Limited::new(body, MAX_REQUEST_BYTES).collect().await;
    let bytes = body.map_err(anyhow::Error::from_boxed)?.to_bytes();
    let mut headers = BTreeMap::new();
    for name in head.headers.keys() {
        let values = head.headers.get_all(name).iter();
        let values: Vec<_> = values.map(|v| String::from_utf8_lossy(v.as_bytes())).collect();
        headers.insert(name.to_string(), values.join(", "));
    }
    Ok(Request {
        method: head.method.to_string(),
        path: head.uri.path().to_owned(),
        query: head.uri.query().map(str::to_owned),
        headers,
        size: bytes.len(),
        body: serde_json::from_slice(&bytes)
            .unwrap_or_else(|_| String::from_utf8_lossy(&bytes).into()),
    })
}

fn streams(request: &Request) -> bool {
    let has_events = request.query.as_deref().is_some_and(|query| query.contains("alt=sse"));
    request.body["stream"] == true
        || (request.path.ends_with(":streamGenerateContent") && has_events)
}

fn steps(
    state: &State,
    wire: Wire,
    number: usize,
    request: &Request,
    reply: &Reply,
) -> Result<Vec<Step>, String> {
    let mut blocks = Vec::new();
    // Each step that is not speech, with the number of blocks before it.
    let mut interruptions = Vec::new();
    let mut complete = true;
    for item in reply.items.iter().cloned() {
        let mut interrupt = |step| interruptions.push((blocks.len(), step));
        match item {
            Item::Text(text) => blocks.push(Block::Text(text)),
            Item::Reasoning { text, sealed } => blocks.push(Block::Reasoning { text, sealed }),
            Item::Shell(command) => blocks.push(tools::shell(request, &command)?),
            Item::Write { path, content } => blocks.push(tools::write(request, &path, &content)?),
            Item::Call { name, namespace, input } => {
                blocks.push(Block::Call { name, namespace, input });
            }
            Item::Native(value) => blocks.push(Block::Native(value)),
            Item::Gate(name) => interrupt(Step::Gate(name)),
            Item::Pause(ms) => interrupt(Step::Pause(Duration::from_millis(ms))),
            Item::Stall => interrupt(Step::Stall),
            Item::Cut => interrupt(Step::Cut),
            Item::Fail(error) => {
                interrupt(Step::Send(wire.failure(&error)));
                complete = false;
                break;
            }
            Item::Frame(data) => {
                interrupt(Step::Send(format!("data: {data}\n\n")));
                complete = false;
                break;
            }
            Item::End => {
                complete = false;
                break;
            }
        }
    }
    let answer = Answer {
        number,
        request: &request.body,
        blocks: &blocks,
        usage: reply.usage,
        stop: reply.stop,
    };
    let mut encoded = wire.encode(&answer);
    state.rules.lock().unwrap().note_reply(wire, request, &encoded.whole);
    if !streams(request) {
        encoded.opening.clear();
        encoded.blocks.clear();
        encoded.closing = vec![encoded.whole.to_string()];
    }

    let mut steps: Vec<_> = encoded.opening.into_iter().map(Step::Send).collect();
    let mut interruptions = interruptions.into_iter().peekable();
    for (index, events) in encoded.blocks.into_iter().enumerate() {
        while let Some((_, step)) = interruptions.next_if(|(before, _)| *before == index) {
            steps.push(step);
        }
        steps.extend(events.into_iter().map(Step::Send));
    }
    steps.extend(interruptions.map(|(_, step)| step));
    if complete {
        steps.extend(encoded.closing.into_iter().map(Step::Send));
    }
    Ok(steps)
}

async fn perform(state: Arc<State>, step: Step) -> Option<io::Result<Frame<Bytes>>> {
    match step {
        Step::Send(text) => return Some(Ok(Frame::data(text.into()))),
        Step::Gate(name) => state.pass(&name).await,
        Step::Pause(duration) => tokio::time::sleep(duration).await,
        Step::Stall => std::future::pending().await,
        Step::Cut => {
            tokio::time::sleep(FLUSH_BEFORE_CUT).await;
            return Some(Err(io::ErrorKind::ConnectionAborted.into()));
        }
    }
    None
}

fn refusal(wire: Wire, error: &HttpError) -> Result<Response<Body>> {
    json_response(error.status, &wire.error(error))
}

fn json_response(status: u16, body: &Value) -> Result<Response<Body>> {
    let body = Full::from(body.to_string()).map_err(|never| match never {}).boxed_unsync();
    Ok(Response::builder().status(status).header("content-type", "application/json").body(body)?)
}
