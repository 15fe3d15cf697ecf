//! Reads the loosely typed JSON of providers and runtimes, in which anything may be absent.

use serde_json::Value;

pub(crate) fn as_str(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn string(value: &Value) -> String {
    as_str(value).to_owned()
}

pub fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Arguments as JSON text, from a provider that sends them as text or as they are.
pub(crate) fn arguments(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

/// Content that is text or a list of parts. A part with no text, such as an image, is named.
pub fn content_text(content: &Value) -> String {
    let Some(parts) = content.as_array() else { return arguments(content) };
    let text = |part: &Value| {
        part["text"].as_str().map_or_else(|| format!("[{}]", string(&part["type"])), str::to_owned)
    };
    parts.iter().map(text).collect::<Vec<_>>().join("\n")
}

/// The beginning of a string from outside, quoted for an error message.
pub fn sample(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(200)];
    format!("{shown:?}{}", if shown.len() < text.len() { "…" } else { "" })
}
