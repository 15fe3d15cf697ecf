//! One call to the model.

use serde_json::Value;

use crate::gateway;
use crate::protocol::Sink;
use crate::tools::cut;
use crate::wire::{Answer, Purpose, Reader, Request};

/// The most of a provider's error that is passed on.
const MAX_ERROR: usize = 2000;

/// How providers say that the input is too long.
const OVERFLOW: [&str; 10] = [
    "context_length_exceeded",
    "context length",
    "context window",
    "context size",
    "prompt is too long",
    "input is too long",
    "maximum prompt length",
    "input token count",
    "exceeded model token limit",
    "request_too_large",
];

/// Whether an error says that the conversation no longer fits the model.
pub fn is_overflow(error: &str) -> bool {
    let error = error.to_ascii_lowercase();
    OVERFLOW.iter().any(|phrase| error.contains(phrase))
}

#[derive(Debug)]
pub struct Failure {
    pub message: String,
    /// A shorter conversation may cure it.
    pub overflow: bool,
}

impl From<String> for Failure {
    fn from(message: String) -> Self {
        Self { message, overflow: false }
    }
}

impl Failure {
    fn reported(error: &str) -> Self {
        let json: Value = serde_json::from_str(error).unwrap_or_default();
        let places = ["/error/message", "/response/error/message", "/error", "/message"];
        let message = places.iter().find_map(|place| json.pointer(place)?.as_str());
        // A failed response repeats the request, whose words say nothing of the error.
        let overflow = match json.pointer("/response/error") {
            Some(error) => is_overflow(&error.to_string()),
            None => is_overflow(error),
        };
        Self { message: cut::to(message.unwrap_or(error), MAX_ERROR), overflow }
    }
}

/// Streams the reply's words to the sink, and returns once the whole of it has arrived.
pub async fn call(request: &Request<'_>, sink: Sink<'_>) -> Result<Answer, Failure> {
    let wire = request.settings.wire;
    let mut headers = wire.headers().to_vec();
    if request.purpose == Purpose::Compaction {
        headers.push(("x-cavvy-request", "compaction"));
    }
    let gateway = &request.settings.gateway;
    let mut response = gateway::post(gateway, wire.path(), &headers, &request.body()).await?;
    let mut reader = Reader::new(wire, sink);
    let status = response.status;
    if !status.is_success() {
        let mut failure = Failure::reported(&response.text().await?);
        failure.overflow |= status == hyper::StatusCode::PAYLOAD_TOO_LARGE;
        return Err(failure);
    }
    if !response.is_stream {
        reader.whole(&parse(&response.text().await?)?);
        return Ok(reader.finish()?);
    }
    while !reader.is_over()
        && let Some(data) = response.event().await?
        && data != "[DONE]"
    {
        reader.frame(&parse(&data)?);
    }
    Ok(reader.finish()?)
}

fn parse(data: &str) -> Result<Value, Failure> {
    let frame: Value = match serde_json::from_str(data) {
        Ok(frame) => frame,
        // Going on without it could change a call's arguments.
        Err(error) if data.starts_with('{') => {
            return Err(format!("a part of the model's reply is not JSON: {error}").into());
        }
        // Servers keep a stream alive with blanks and with bare words.
        Err(_) => Value::Null,
    };
    let failed = matches!(frame["type"].as_str(), Some("error" | "response.failed"));
    if failed || !frame["error"].is_null() { Err(Failure::reported(data)) } else { Ok(frame) }
}
