//! OpenAI's Responses format.

use serde_json::{Value, json};

use super::wire::{Answer, Block, Encoded, deltas, merged, named_event, unix_time};

pub(super) fn encode(answer: &Answer) -> Encoded {
    let usage = answer.usage;
    let begun = json!({
        "id": answer.id("resp_", 0), "object": "response", "created_at": unix_time(),
        "status": "in_progress", "error": null, "incomplete_details": null, "instructions": null,
        "model": answer.request["model"], "output": [], "parallel_tool_calls": true,
        "previous_response_id": null, "store": false, "temperature": 1.0, "top_p": 1.0,
        "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [],
        "truncation": "disabled", "usage": null, "metadata": {},
    });
    let (items, events): (Vec<_>, Vec<_>) =
        answer.blocks.iter().enumerate().map(|(index, block)| item(answer, index, block)).unzip();
    let reason = answer.stop_reason(["max_output_tokens", "content_filter", "", ""]);
    let details = answer.stop.map(|_| json!({"reason": reason}));
    let status = if details.is_some() { "incomplete" } else { "completed" };
    let ended = json!({"status": status, "incomplete_details": details, "output": items, "usage": {
        "input_tokens": usage.input,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.output,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.input + usage.output,
    }});
    let whole = merged(&begun, ended);

    let mut sequence = 0..;
    let mut numbered = |events: Vec<Value>| -> Vec<String> {
        let events = events.iter();
        events
            .map(|e| named_event(&merged(e, json!({"sequence_number": sequence.next()}))))
            .collect()
    };
    Encoded {
        opening: numbered(vec![
            json!({"type": "response.created", "response": begun}),
            json!({"type": "response.in_progress", "response": begun}),
        ]),
        blocks: events.into_iter().map(&mut numbered).collect(),
        closing: numbered(vec![json!({"type": format!("response.{status}"), "response": whole})]),
        whole,
    }
}

/// A finished output item, and the events that build it.
fn item(answer: &Answer, index: usize, block: &Block) -> (Value, Vec<Value>) {
    let call = |kind: &str, prefix: &str, name: &str| {
        let (id, call_id) = (answer.id(prefix, index), answer.id("call_", index));
        json!({"id": id, "type": kind, "status": "completed", "call_id": call_id, "name": name})
    };
    let (item, at_first, events) = match block {
        Block::Text(text) => {
            let part = json!({"type": "output_text", "text": text, "annotations": []});
            let item = json!({
                "id": answer.id("msg_", index), "type": "message", "status": "completed",
                "role": "assistant", "content": [part],
            });
            let events = part_events("content_part", "output_text", "content_index", &part, text);
            (item, json!({"status": "in_progress", "content": []}), events)
        }
        Block::Reasoning { text, sealed } => {
            let part = json!({"type": "summary_text", "text": text});
            let item = json!({
                "id": answer.id("rs_", index), "type": "reasoning", "summary": [part],
                "encrypted_content": sealed,
            });
            let (part_kind, text_kind) = ("reasoning_summary_part", "reasoning_summary_text");
            let events = part_events(part_kind, text_kind, "summary_index", &part, text);
            (item, json!({"summary": []}), events)
        }
        Block::Call { name, namespace, input } => {
            let arguments = answer.input(index, input);
            let mut item = call("function_call", "fc_", name);
            item["arguments"] = json!(arguments);
            if let Some(namespace) = namespace {
                item["namespace"] = json!(namespace);
            }
            let events = streamed("function_call_arguments", "arguments", &arguments);
            (item, json!({"status": "in_progress", "arguments": ""}), events)
        }
        Block::CustomCall { name, input } => (
            merged(
                &call("custom_tool_call", "ctc_", name),
                json!({"input": answer.input(index, input)}),
            ),
            json!({"status": "in_progress", "input": ""}),
            streamed("custom_tool_call_input", "input", &answer.input(index, input)),
        ),
        Block::Native(item) => (item.clone(), json!({}), Vec::new()),
    };
    let place = json!({"item_id": item["id"], "output_index": index});
    let edge =
        |kind: &str, item: &Value| json!({"type": kind, "output_index": index, "item": item});
    let mut all = vec![edge("response.output_item.added", &merged(&item, at_first))];
    all.extend(events.into_iter().map(|event| merged(&place, event)));
    all.push(edge("response.output_item.done", &item));
    (item, all)
}

fn part_events(kind: &str, text_kind: &str, index: &str, part: &Value, text: &str) -> Vec<Value> {
    let empty = merged(part, json!({"text": ""}));
    let mut events = vec![json!({"type": format!("response.{kind}.added"), "part": empty})];
    let more = if text_kind == "output_text" { json!({"logprobs": []}) } else { json!({}) };
    events.extend(streamed(text_kind, "text", text).iter().map(|e| merged(e, more.clone())));
    events.push(json!({"type": format!("response.{kind}.done"), "part": part}));
    events.iter().map(|event| merged(event, json!({index: 0}))).collect()
}

fn streamed(kind: &str, field: &str, text: &str) -> Vec<Value> {
    deltas(text)
        .into_iter()
        .map(|delta| json!({"type": format!("response.{kind}.delta"), "delta": delta}))
        .chain([json!({"type": format!("response.{kind}.done"), field: text})])
        .collect()
}
