//! Translates a request. Each format has one file that reads it into a `Prompt` and writes it from
//! one.

mod chat;
mod messages;
mod prompt;
mod raw;
mod responses;

use bytes::Bytes;
use serde_json::{Value, json};

use self::prompt::Prompt;
use self::raw::RawFields;
use super::Target;
use super::names::Names;
use crate::Wire;

/// A request in the provider's format.
pub(super) struct Translated {
    pub body: Bytes,
    pub lost: Vec<String>,
    pub names: Names,
}

pub(super) fn translate(
    runtime: Wire,
    body: &[u8],
    target: &Target<'_>,
) -> serde_json::Result<Translated> {
    let (json, raw): (Value, _) = (serde_json::from_slice(body)?, RawFields::parse(body)?);
    let mut prompt = Prompt::new(&json, *target);
    match runtime {
        Wire::Responses => responses::read(&json, &raw, &mut prompt),
        Wire::Chat => chat::read(&json, &raw, &mut prompt),
        Wire::Messages => messages::read(&json, &raw, &mut prompt),
    }
    prompt.settle();
    let (mut fields, tools) = match target.wire {
        Wire::Responses => responses::write(&mut prompt),
        Wire::Chat => chat::write(&mut prompt),
        Wire::Messages => messages::write(&mut prompt),
    };
    fields["model"] = json!(target.model);
    fields["stream"] = json!(prompt.streams);
    let unwanted = |name: &str| tools.is_empty() && name.contains("tool");
    if let Some(fields) = fields.as_object_mut() {
        fields.retain(|name, value| !value.is_null() && !unwanted(name));
    }
    let mut text = Vec::with_capacity(body.len() + body.len() / 8);
    serde_json::to_writer(&mut text, &fields)?;
    // The tools are text already, which keeps the order of their arguments.
    if !tools.is_empty() {
        text.pop();
        text.extend(format!(r#","tools":[{}]}}"#, tools.join(",")).bytes());
    }
    Ok(Translated { body: text.into(), lost: prompt.lost, names: prompt.names })
}
