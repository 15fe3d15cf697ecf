//! OpenAI's Chat Completions format.

use serde_json::{Value, json};

use super::vendor::{Name, Vendor};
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
    let (model, mut blocks) = (Name::of(answer.request), Vec::new());
    for (index, block) in answer.blocks.iter().enumerate() {
        // opencode cuts an id for Mistral to its first nine characters, which have to tell it apart.
        let id = if model.is_mistral() {
            answer.id("", index) + "_call"
        } else {
            answer.id("call_", index)
        };
        let mut deltas = match block {
            Block::Text(text) => append(&mut message, "content", text),
            Block::Reasoning { text, sealed } => reasoning(&mut message, model, text, sealed),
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
        if matches!(block, Block::Call { .. }) && model.vendor() == Vendor::Gemini {
            sign_first_call(&mut message, &mut deltas[0], answer);
        }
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

/// Adds reasoning to the message as the model's service does, and returns the deltas.
fn reasoning(message: &mut Value, model: Name, text: &str, sealed: &str) -> Vec<Value> {
    match model.vendor() {
        Vendor::OpenAi | Vendor::DeepSeek => return append(message, "reasoning_content", text),
        // It keeps the text to itself, and puts the signature on its first call.
        Vendor::Gemini => return Vec::new(),
        Vendor::OpenRouter => {}
    }
    let mut details = message["reasoning_details"].as_array().cloned().unwrap_or_default();
    let format = if model.claude().is_some() { "anthropic-claude-v1" } else { "unknown" };
    let plain = json!({"type": "reasoning.text", "format": format, "index": details.len()});
    let mut deltas = append(message, "reasoning", text);
    for delta in &mut deltas {
        delta["reasoning_details"] = json!([merged(&plain, json!({"text": delta["reasoning"]}))]);
    }
    let seal = if model.claude().is_some() {
        details.push(merged(&plain, json!({"text": text, "signature": sealed})));
        merged(&plain, json!({"signature": sealed}))
    } else {
        details.push(merged(&plain, json!({"text": text})));
        let fields = json!({"type": "reasoning.encrypted", "data": sealed, "index": details.len()});
        details.push(merged(&plain, fields));
        details[details.len() - 1].clone()
    };
    deltas.push(json!({"reasoning_details": [seal]}));
    message["reasoning_details"] = json!(details);
    deltas
}

/// Gemini signs the first call of a reply, whether or not the script has it reason.
fn sign_first_call(message: &mut Value, delta: &mut Value, answer: &Answer) {
    if delta["tool_calls"][0]["index"] != 0 {
        return;
    }
    let scripted = answer.blocks.iter().find_map(|block| match block {
        Block::Reasoning { sealed, .. } => Some(sealed.clone()),
        _ => None,
    });
    let signature = scripted.unwrap_or_else(|| answer.id("signature", 0));
    for holder in [message, delta] {
        holder["tool_calls"][0]["extra_content"] =
            json!({"google": {"thought_signature": signature}});
    }
}
