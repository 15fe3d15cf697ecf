//! The wire formats, one to a module, and what they share.

pub mod chat;
pub mod gemini;
pub mod messages;
pub mod responses;
mod usage;

use serde_json::Value;

use crate::Header;
use crate::event::StopReason;
use crate::json::as_str;

fn bearer(key: &str, _host: Option<&str>) -> Vec<Header> {
    vec![("authorization", format!("Bearer {key}"))]
}

pub(crate) fn new_call_id() -> String {
    format!("call_{:024x}", fastrand::u128(..1 << 96))
}

/// Gives a call an id if the server did not.
fn ensure_id(id: &mut Value) {
    if as_str(id).is_empty() {
        *id = new_call_id().into();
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
