//! Carries a provider's reasoning through a runtime of another format. A seal is text that goes
//! where the runtime expects a signature, so the runtime stores it and sends it back.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use serde_json::{Value, json};

use crate::formats::gemini::history::parts_mut;
use crate::formats::gemini::{CALL, SIGNATURE, UNSIGNED};
use crate::json::{as_str, list};
use crate::{History, Wire};

/// No provider's own signature begins so, as they are all base64.
const PREFIX: &str = "cavvy-seal:";
/// The first nine bytes of that in base64.
const ENCODED_PREFIX: &str = "Y2F2dnktc2Vh";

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

/// Seals as one of Gemini's signatures, which its SDKs decode as base64.
pub(super) fn to_signature(seals: &[String]) -> String {
    BASE64_STANDARD.encode(seals.join("\n"))
}

/// The seals in such a signature. The SDK for Python sends it back in the alphabet for URLs.
pub(super) fn from_signature(signature: &Value) -> Vec<Value> {
    let ours = signature.as_str().filter(|text| text.starts_with(ENCODED_PREFIX));
    let bytes =
        ours.and_then(|it| BASE64_STANDARD.decode(it.replace('-', "+").replace('_', "/")).ok());
    let text = String::from_utf8(bytes.unwrap_or_default()).unwrap_or_default();
    text.lines().filter(|line| line.starts_with(PREFIX)).map(Value::from).collect()
}

/// One of Gemini's contents without its seals, if it has any.
fn without_signatures(content: &Value) -> Option<Value> {
    let is_ours = |part: &Value| as_str(&part[SIGNATURE]).starts_with(ENCODED_PREFIX);
    let mut content = list(&content["parts"]).any(is_ours).then(|| content.clone())?;
    for part in parts_mut(&mut content).filter(|part| is_ours(part)) {
        if part[CALL].is_null() {
            part.as_object_mut()?.remove(SIGNATURE);
        } else {
            part[SIGNATURE] = json!(UNSIGNED);
        }
    }
    Some(content)
}

fn is_sealed(part: &Value) -> bool {
    let is_seal = |key| part[key].as_str().is_some_and(|text| text.starts_with(PREFIX));
    ["encrypted_content", "signature", "data"].into_iter().any(is_seal)
}

/// Removes the reasoning of translated replies from a request that is not translated, as after a
/// change of model. All else keeps its bytes.
pub fn without_seals(wire: Wire, body: Bytes) -> Bytes {
    let prefix = if wire == Wire::Gemini { ENCODED_PREFIX } else { PREFIX };
    let has_seals = str::from_utf8(&body).is_ok_and(|text| text.contains(prefix));
    let history = has_seals.then(|| History::parse(wire, body.clone()).ok()).flatten();
    let Some(mut history) = history else { return body };
    history.revise(|item| {
        if wire == Wire::Gemini {
            return without_signatures(item);
        }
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
