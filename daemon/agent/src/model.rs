//! One call to the model.

use cavvy_wire::{Reply, ReplyBuilder, Request, StopReason, error_message, is_overflow};

use crate::gateway;
use crate::protocol::{Event, Sink};
use crate::tools::cut;

/// The most of a provider's error that is passed on.
const MAX_ERROR: usize = 2000;

/// Why a call gave no reply.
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
        Self { message: cut::to(&error_message(error), MAX_ERROR), overflow: is_overflow(error) }
    }
}

/// Streams the reply's words to the sink, and returns once the whole of it has arrived.
pub async fn call(
    gateway: &str,
    request: &Request<'_>,
    sink: Sink<'_>,
) -> Result<(Reply, StopReason), Failure> {
    let format = request.wire.format();
    let mut headers = format.headers.to_vec();
    // Only a request for a summary forbids tools.
    headers.extend(request.forbids_tools.then_some(("x-cavvy-request", "compaction")));
    let path = format!("/v1/{}", request.wire.stream_path(request.model));
    let mut response = gateway::post(gateway, &path, &headers, &request.body()).await?;
    let status = response.status;
    if !status.is_success() {
        let mut failure = Failure::reported(&response.text().await?);
        failure.overflow |= status == hyper::StatusCode::PAYLOAD_TOO_LARGE;
        return Err(failure);
    }
    let mut show = |event| match event {
        cavvy_wire::Event::Text(delta) => sink(Event::Text { delta }),
        cavvy_wire::Event::Reasoning(delta) => sink(Event::Reasoning { delta }),
        cavvy_wire::Event::NewMessage => sink(Event::NewMessage),
        _ => {}
    };
    let mut builder = ReplyBuilder::new(request.wire, &mut show);
    if response.is_stream {
        while !(builder.progress.over || builder.progress.error.is_some())
            && let Some(data) = response.event().await?
        {
            builder.read(&data)?;
        }
    } else {
        builder.read_whole(&response.text().await?)?;
    }
    match &builder.progress.error {
        Some(error) => Err(Failure::reported(error)),
        None => Ok(builder.finish()?),
    }
}
