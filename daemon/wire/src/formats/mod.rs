//! The wire formats, one to a file, and what they share.

pub mod chat;
pub mod messages;
pub mod responses;

use serde_json::Value;

use crate::Header;
use crate::event::{Event, StopReason, TokenUsage};
use crate::json::as_str;

fn bearer(key: &str, _host: Option<&str>) -> Vec<Header> {
    vec![("authorization", format!("Bearer {key}"))]
}

/// Reads OpenAI's usage, whose two formats differ only in what they call input and output.
fn openai_usage(usage: &Value, [input, output]: [&str; 2]) -> Option<Event> {
    let input_tokens = usage[format!("{input}_tokens")].as_u64()?;
    let details = &usage[format!("{input}_tokens_details")];
    let count = |value: &Value| value.as_u64().unwrap_or(0);
    let tokens = TokenUsage {
        input: input_tokens,
        cached_input: count(&details["cached_tokens"]),
        cache_write: count(&details["cache_write_tokens"])
            .max(count(&usage["cache_creation_input_tokens"])),
        cache_write_1h: 0,
        output: count(&usage[format!("{output}_tokens")]),
    };
    Some(Event::Usage(tokens, usage["cost"].as_f64()))
}

/// Gives a call an id if the server did not.
fn ensure_id(id: &mut Value) {
    if as_str(id).is_empty() {
        *id = format!("call_{:024x}", fastrand::u128(..1 << 96)).into();
    }
}

/// Makes arguments the text of an object. A call may have none, unless it was cut before them.
fn ensure_text(arguments: &mut Value, stop: StopReason) {
    match &*arguments {
        Value::Null | Value::String(_) if as_str(arguments).trim().is_empty() => {
            *arguments = if stop == StopReason::Length { "" } else { "{}" }.into();
        }
        Value::String(_) => {}
        other => *arguments = other.to_string().into(),
    }
}
