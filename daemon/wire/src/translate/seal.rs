//! Carries a provider's reasoning through a runtime of another format. A seal is text that goes
//! where the runtime expects a signature, so the runtime stores it and sends it back.

use bytes::Bytes;
use serde_json::{Value, json};

use crate::{History, Wire};

/// No provider's own signature begins so, as they are all base64.
const PREFIX: &str = "cavvy-seal:";

/// Wraps what this model wants back in this format. `data` is null if it wants nothing.
pub(super) fn seal(wire: Wire, model: &str, data: &Value) -> String {
    format!("{PREFIX}{}", json!([wire, model, data]))
}

/// The JSON in a seal, if the text is one.
pub(super) fn contents(text: &Value) -> Option<&str> {
    text.as_str()?.strip_prefix(PREFIX)
}

/// The data in that JSON, if this model made it in this format. Another would refuse it.
pub(super) fn unseal(sealed: &str, wire: Wire, model: &str) -> Option<Value> {
    let (its_wire, its_model, data): (Wire, String, Value) = serde_json::from_str(sealed).ok()?;
    (its_wire == wire && its_model == model && data.is_object()).then_some(data)
}

fn is_sealed(part: &Value) -> bool {
    let is_seal = |key| part[key].as_str().is_some_and(|text| text.starts_with(PREFIX));
    ["encrypted_content", "signature", "data"].into_iter().any(is_seal)
}

/// Removes the reasoning of translated replies from a request that is not translated, as after a
/// change of model. All else keeps its bytes.
pub fn without_seals(wire: Wire, body: Bytes) -> Bytes {
    let has_seals = str::from_utf8(&body).is_ok_and(|text| text.contains(PREFIX));
    let history = has_seals.then(|| History::parse(wire, body.clone()).ok()).flatten();
    let Some(mut history) = history else { return body };
    history.revise(|item| {
        if is_sealed(item) {
            return Some(Value::Null);
        }
        let has_seal =
            |key: &&str| item[*key].as_array().is_some_and(|it| it.iter().any(is_sealed));
        let key = ["content", "reasoning_details"].into_iter().find(has_seal)?;
        let mut message = item.as_object()?.clone();
        if key == "content" {
            let blocks = message.get_mut(key)?.as_array_mut()?;
            blocks.retain(|block| !is_sealed(block));
            if blocks.is_empty() {
                return Some(Value::Null);
            }
        } else {
            message.retain(|field, _| !field.starts_with("reasoning"));
        }
        Some(message.into())
    });
    history.into_body()
}
