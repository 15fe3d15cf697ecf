//! OpenAI Chat Completions.

use serde_json::Value;

use super::{Reading, read_openai_usage};

/// Reads a chunk or a whole reply, which differ in having a `delta` or a `message`.
pub(super) fn reply(reply: &Value, reading: &mut Reading) {
    for choice in reply["choices"].as_array().into_iter().flatten() {
        for part in [&choice["delta"], &choice["message"]] {
            let says =
                |(key, value): (&String, &Value)| key != "role" && !value.is_null() && value != "";
            reading.begun |= part.as_object().is_some_and(|fields| fields.iter().any(says));
            reading.tool_calls |= !(part["tool_calls"].is_null()
                || part["tool_calls"].as_array().is_some_and(Vec::is_empty))
                || !part["function_call"].is_null();
        }
        reading.complete |=
            choice["finish_reason"].as_str().is_some_and(|reason| !reason.is_empty());
    }
    read_openai_usage(&reply["usage"], ["prompt", "completion"], reading);
}
