//! Translates a request. Each format has one file that reads it into a `Prompt` and writes it from
//! one.

mod chat;
mod gemini;
mod messages;
mod prompt;
mod raw;
mod responses;

use bytes::Bytes;
use serde_json::json;

use self::prompt::Prompt;
use super::Target;
use super::names::Names;
use crate::{Wire, screen};

/// A request in the provider's format.
pub(super) struct Translated {
    pub body: Bytes,
    pub lost: Vec<String>,
    pub names: Names,
    pub streams: bool,
}

pub(super) fn translate(
    runtime: Wire,
    body: &[u8],
    target: &Target<'_>,
) -> Result<Translated, String> {
    let raw_keys: &[&str] = match runtime {
        Wire::Responses | Wire::Chat => &["parameters"],
        Wire::Messages => &["input", "input_schema"],
        Wire::Gemini => &["args", "parametersJsonSchema"],
    };
    let mut json =
        raw::parse(body, raw_keys).map_err(|error| format!("it is not JSON: {error}"))?;
    gemini::convert_output_schema(&mut json);
    let mut prompt = Prompt::new(&json, *target);
    match runtime {
        Wire::Responses => responses::read(&json, &mut prompt),
        Wire::Chat => chat::read(&json, &mut prompt),
        Wire::Messages => messages::read(&json, &mut prompt),
        Wire::Gemini => gemini::read(&json, &mut prompt),
    }
    prompt.settle();
    let (mut fields, tools) = match target.wire {
        Wire::Responses => responses::write(&mut prompt),
        Wire::Chat => chat::write(&mut prompt),
        Wire::Messages => messages::write(&mut prompt),
        Wire::Gemini => gemini::write(&mut prompt),
    };
    let unwanted = |name: &str| tools.is_empty() && name.contains("tool");
    if let Some(fields) = fields.as_object_mut() {
        fields.retain(|name, value| !value.is_null() && !unwanted(name));
    }
    // What was opaque in one format, such as a seal, may be structure in the other. The tools need
    // no screen, as they are all functions.
    if target.wire == Wire::Gemini {
        screen::gemini::check_parsed(&mut fields, target.model, target.provider_tools)?;
    } else {
        (fields["model"], fields["stream"]) = (json!(target.model), json!(prompt.streams));
        screen::check_parsed(&fields, target.model, target.provider_tools)?;
    }
    let mut text = Vec::with_capacity(body.len() + body.len() / 4);
    serde_json::to_writer(&mut text, &fields).expect("a value can be written to memory");
    // The tools are text already, which keeps the order of their arguments.
    if !tools.is_empty() {
        text.pop();
        text.extend(format!(r#","tools":[{}]}}"#, tools.join(",")).bytes());
    }
    Ok(Translated {
        body: text.into(),
        lost: prompt.lost,
        names: prompt.names,
        streams: prompt.streams,
    })
}
