//! OpenAI Responses.

use serde_json::Value;

use super::{Reading, read_openai_usage};

pub(super) fn frame(frame: &Value, reading: &mut Reading) {
    let kind = frame["type"].as_str().unwrap_or_default();
    reading.begun |= !matches!(
        kind,
        "response.created" | "response.queued" | "response.in_progress" | "keepalive"
    );
    match kind {
        "response.output_item.added" | "response.output_item.done" => item(&frame["item"], reading),
        "response.completed" | "response.incomplete" => {
            reply(&frame["response"], reading);
            reading.complete = true;
            reading.over = true;
        }
        "response.failed" => {
            reply(&frame["response"], reading);
            reading.error = Some(frame["response"]["error"].clone());
        }
        _ => {}
    }
}

pub(super) fn reply(response: &Value, reading: &mut Reading) {
    for output in response["output"].as_array().into_iter().flatten() {
        item(output, reading);
    }
    read_openai_usage(&response["usage"], ["input", "output"], reading);
}

fn item(item: &Value, reading: &mut Reading) {
    reading.tool_calls |= is_call(item);
}

/// An item of a kind that we do not know is taken for a call.
pub fn is_call(item: &Value) -> bool {
    !matches!(
        item["type"].as_str(),
        Some("message" | "reasoning" | "web_search_call" | "compaction")
    )
}
