//! Anthropic Messages.

use serde_json::Value;

use super::Reading;

pub(super) fn frame(frame: &Value, reading: &mut Reading) {
    let kind = frame["type"].as_str().unwrap_or_default();
    reading.begun |= !matches!(kind, "message_start" | "ping");
    match kind {
        "message_start" => reply(&frame["message"], reading),
        "content_block_start" => block(&frame["content_block"], reading),
        "message_delta" => usage(&frame["usage"], reading),
        "message_stop" => {
            reading.complete = true;
            reading.over = true;
        }
        _ => {}
    }
}

pub(super) fn reply(message: &Value, reading: &mut Reading) {
    for content in message["content"].as_array().into_iter().flatten() {
        block(content, reading);
    }
    usage(&message["usage"], reading);
}

fn block(block: &Value, reading: &mut Reading) {
    reading.tool_calls |= block["type"] == "tool_use";
}

/// Here `input_tokens` leaves out what the cache read and wrote. A later frame's figures are
/// totals so far, and replace those that it has.
fn usage(usage: &Value, reading: &mut Reading) {
    if !usage.is_object() {
        return;
    }
    let tokens = reading.tokens.get_or_insert_default();
    let latest =
        |value: &Value, earlier: u64| value.as_u64().filter(|count| *count > 0).unwrap_or(earlier);
    let fresh = latest(&usage["input_tokens"], tokens.fresh_input());
    tokens.cached_input = latest(&usage["cache_read_input_tokens"], tokens.cached_input);
    tokens.cache_write = latest(&usage["cache_creation_input_tokens"], tokens.cache_write);
    tokens.cache_write_1h =
        latest(&usage["cache_creation"]["ephemeral_1h_input_tokens"], tokens.cache_write_1h);
    tokens.output = latest(&usage["output_tokens"], tokens.output);
    tokens.input = fresh.saturating_add(tokens.cached_input).saturating_add(tokens.cache_write);
    reading.cost = usage["cost"].as_f64().or(reading.cost);
}
