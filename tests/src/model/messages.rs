//! Anthropic's Messages format.

use serde_json::{Value, json};

use super::wire::{Answer, Block, Encoded, deltas, merged, named_event};

pub(super) fn encode(answer: &Answer) -> Encoded {
    let tokens = answer.usage;
    // Here `input_tokens` leaves out what the cache served or stored.
    let usage = json!({
        "input_tokens": tokens.input.saturating_sub(tokens.cached + tokens.cache_write),
        "cache_creation_input_tokens": tokens.cache_write,
        "cache_read_input_tokens": tokens.cached,
        "output_tokens": tokens.output,
    });
    let begun = json!({
        "id": answer.id("msg_", 0), "type": "message", "role": "assistant",
        "model": answer.request["model"], "content": [], "stop_reason": null,
        "stop_sequence": null, "usage": merged(&usage, json!({"output_tokens": 1})),
    });
    let (content, blocks): (Vec<_>, Vec<_>) = (answer.blocks.iter().enumerate())
        .map(|(index, block)| content_block(answer, index, block))
        .unzip();
    let stop = answer.stop_reason(["max_tokens", "refusal", "tool_use", "end_turn"]);
    let delta = json!({"stop_reason": stop, "stop_sequence": null});
    Encoded {
        opening: vec![
            named_event(&json!({"type": "message_start", "message": begun})),
            named_event(&json!({"type": "ping"})),
        ],
        blocks,
        // The figures of `message_delta` are totals, which replace those of `message_start`.
        closing: vec![
            named_event(&json!({"type": "message_delta", "delta": delta, "usage": usage})),
            named_event(&json!({"type": "message_stop"})),
        ],
        whole: merged(&begun, json!({"content": content, "stop_reason": stop, "usage": usage})),
    }
}

/// A finished content block, and the events that build it.
fn content_block(answer: &Answer, index: usize, block: &Block) -> (Value, Vec<String>) {
    let tool_use = |name: &str, input: Value| {
        let id = answer.id("toolu_", index);
        (
            json!({"type": "tool_use", "id": id, "name": name, "input": input}),
            json!({"input": {}}),
            streamed("input_json_delta", "partial_json", &answer.input(index, &input)),
        )
    };
    let (whole, at_first, deltas) = match block {
        Block::Text(text) => (
            json!({"type": "text", "text": text}),
            json!({"text": ""}),
            streamed("text_delta", "text", text),
        ),
        Block::Reasoning { text, sealed } => {
            let mut deltas = streamed("thinking_delta", "thinking", text);
            deltas.push(json!({"type": "signature_delta", "signature": sealed}));
            let whole = json!({"type": "thinking", "thinking": text, "signature": sealed});
            (whole, json!({"thinking": "", "signature": ""}), deltas)
        }
        Block::Call { name, input, .. } => tool_use(name, input.clone()),
        Block::CustomCall { name, input } => tool_use(name, json!({"input": input})),
        Block::Native(block) => (block.clone(), json!({}), Vec::new()),
    };
    let start = json!({"type": "content_block_start", "content_block": merged(&whole, at_first)});
    let events = [start]
        .into_iter()
        .chain(deltas.iter().map(|delta| json!({"type": "content_block_delta", "delta": delta})))
        .chain([json!({"type": "content_block_stop"})])
        .map(|event| named_event(&merged(&event, json!({"index": index}))));
    (whole, events.collect())
}

fn streamed(kind: &str, field: &str, text: &str) -> Vec<Value> {
    deltas(text).into_iter().map(|delta| json!({"type": kind, field: delta})).collect()
}
