//! OpenAI's Chat Completions format.

use serde_json::{Value, json};

use super::wire::{Answer, Block, Encoded, deltas, merged, unix_time};

pub(super) fn encode(answer: &Answer) -> Encoded {
    let head = json!({
        "id": answer.id("chatcmpl-", 0), "object": "chat.completion.chunk",
        "created": unix_time(), "model": answer.request["model"],
    });
    let event = |fields: Value| format!("data: {}\n\n", merged(&head, fields));
    let chunk = |delta: Value, finish: Option<&str>| {
        event(json!({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}))
    };

    let mut message = json!({"role": "assistant", "content": null});
    let mut blocks = Vec::new();
    for (index, block) in answer.blocks.iter().enumerate() {
        let id = answer.id("call_", index);
        let deltas = match block {
            Block::Text(text) => append(&mut message, "content", text),
            Block::Reasoning { text, .. } => append(&mut message, "reasoning_content", text),
            Block::Call { name, input, .. } => {
                call(&mut message, &id, name, &answer.input(index, input))
            }
            Block::CustomCall { name, input } => {
                call(&mut message, &id, name, &answer.input(index, input))
            }
            Block::Native(fields) => {
                message = merged(&message, fields.clone());
                vec![fields.clone()]
            }
        };
        blocks.push(deltas.into_iter().map(|delta| chunk(delta, None)).collect());
    }

    let usage = json!({
        "prompt_tokens": answer.usage.input,
        "completion_tokens": answer.usage.output,
        "total_tokens": answer.usage.input + answer.usage.output,
        "prompt_tokens_details": {"cached_tokens": answer.usage.cached},
        "completion_tokens_details": {"reasoning_tokens": answer.usage.reasoning},
    });
    let finish = answer.stop_reason(["length", "content_filter", "tool_calls", "stop"]);
    let mut closing = vec![chunk(json!({}), Some(finish))];
    // Like the real API, a stream reports usage only to a caller who asks for it.
    if answer.request["stream_options"]["include_usage"] == true {
        closing.push(event(json!({"choices": [], "usage": usage})));
    }
    closing.push("data: [DONE]\n\n".to_owned());
    let choice = json!({"index": 0, "message": message, "finish_reason": finish});
    let whole = json!({"object": "chat.completion", "choices": [choice], "usage": usage});
    Encoded {
        opening: vec![chunk(json!({"role": "assistant", "content": ""}), None)],
        blocks,
        closing,
        whole: merged(&head, whole),
    }
}

/// Adds text to a field of the message, and returns the deltas that do the same.
fn append(message: &mut Value, field: &str, text: &str) -> Vec<Value> {
    message[field] = json!(format!("{}{text}", message[field].as_str().unwrap_or_default()));
    deltas(text).into_iter().map(|delta| json!({field: delta})).collect()
}

/// Adds a tool call to the message, and returns the deltas that do the same.
fn call(message: &mut Value, id: &str, name: &str, arguments: &str) -> Vec<Value> {
    let call = |arguments: &str| {
        let function = json!({"name": name, "arguments": arguments});
        json!({"id": id, "type": "function", "function": function})
    };
    let mut calls = message["tool_calls"].as_array().cloned().unwrap_or_default();
    let place = json!({"index": calls.len()});
    calls.push(call(arguments));
    message["tool_calls"] = json!(calls);
    let pieces = deltas(arguments).into_iter().map(|d| json!({"function": {"arguments": d}}));
    let all = [call("")].into_iter().chain(pieces);
    all.map(|fields| json!({"tool_calls": [merged(&place, fields)]})).collect()
}
