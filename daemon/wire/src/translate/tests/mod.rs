//! What the tests of translation share.

mod gemini;
mod properties;
mod replies;
mod requests;

use bytes::Bytes;
use serde_json::{Value, json};

use super::{Target, Translation};
use crate::sse::Frame;
use crate::{Chunk, Progress, Wire, screen};

fn target(wire: Wire, model: &str) -> Target<'_> {
    Target {
        wire,
        model,
        max_output_tokens: None,
        context_window: None,
        provider_tools: &[],
        streams: true,
    }
}

fn assert_passes(wire: Wire, body: &Bytes, model: &str) {
    let screened = match wire {
        Wire::Gemini => screen::gemini::check(body.clone(), model, model, &[]),
        _ => screen::check(body, model, &[]).map(|()| body.clone()),
    };
    assert_eq!(screened.as_ref(), Ok(body));
}

/// The translated request, which has to pass the screen.
fn translate(runtime: Wire, request: &Value, target: Target<'_>) -> (Value, Translation) {
    let (body, translation) =
        Translation::new(runtime, request.to_string().as_bytes(), &target).unwrap();
    assert_passes(target.wire, &body, target.model);
    (serde_json::from_slice(&body).unwrap(), translation)
}

/// The runtime's frames for a complete reply that has the data of these frames.
fn reply(translation: &Translation, frames: &[Value]) -> Result<Vec<Chunk>, &'static str> {
    let (mut translator, mut progress) = (translation.reply(), Progress::new(translation.provider));
    let mut chunks = Vec::new();
    for frame in frames {
        let data = frame.as_str().map_or_else(|| frame.to_string(), str::to_owned);
        let chunk = Chunk::parse(Frame(format!("data: {data}\n\n").into()));
        progress.read(&chunk);
        chunks.extend(translator.frame(&chunk, &progress)?);
    }
    chunks.extend(translator.finish(&progress)?);
    Ok(chunks)
}

fn chat_delta(delta: Value) -> Value {
    json!({"choices": [{"index": 0, "delta": delta}]})
}

fn chat_end(reason: &str) -> Value {
    let usage = json!({"prompt_tokens": 100, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 40}});
    json!({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}], "usage": usage})
}

fn pairs() -> impl Iterator<Item = (Wire, Wire)> {
    let all =
        Wire::ALL.into_iter().flat_map(|runtime| Wire::ALL.map(|provider| (runtime, provider)));
    all.filter(|(runtime, provider)| runtime != provider)
}
