//! Anthropic Messages. Anthropic serves Chat Completions too, but without its prompt cache.

use serde_json::{Value, json};

use super::{Call, Reader, Request, Stop, Tool, append, ensure_id, list, string, total};
use crate::protocol::Wire;
use crate::transcript::{Entry, Reply};

/// This format needs a limit on the reply.
const MAX_TOKENS: u64 = 32_000;
const INPUT_COUNTS: [&str; 3] =
    ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"];
/// Where a block keeps its place in the stream, and the pieces of its input, until it is whole.
const PLACE: &str = "cavvy_index";
const PIECES: &str = "cavvy_partial_json";

pub(super) fn body(request: &Request<'_>) -> Value {
    let mut messages: Vec<(&str, Vec<Value>)> = Vec::new();
    for entry in request.entries {
        let (role, blocks) = match entry {
            Entry::Prompt { text } | Entry::Note { text } => {
                ("user", vec![json!({"type": "text", "text": text})])
            }
            Entry::Reply(reply) if reply.is_empty() => continue,
            Entry::Reply(reply) => ("assistant", blocks(reply)),
            Entry::Result { id, output, is_error } => (
                "user",
                vec![
                    json!({"type": "tool_result", "tool_use_id": id, "content": output, "is_error": is_error}),
                ],
            ),
        };
        match messages.last_mut() {
            Some((last, earlier)) if *last == role => earlier.extend(blocks),
            _ => messages.push((role, blocks)),
        }
    }
    // The earlier of these two is where the last request wrote to the cache.
    let cached = json!({"type": "ephemeral"});
    let asked = messages.iter_mut().rev().filter(|(role, _)| *role == "user").take(2);
    for block in asked.filter_map(|(_, blocks)| blocks.last_mut()) {
        block["cache_control"] = cached.clone();
    }
    let tool = |Tool { name, description, schema }: &Tool| json!({"name": name, "description": description, "input_schema": schema});
    let effort = request.settings.reasoning_effort.as_ref().filter(|effort| *effort != "none");
    json!({
        "system": [{"type": "text", "text": request.system, "cache_control": cached}],
        "messages": Value::from_iter(messages.iter().map(|(role, blocks)| json!({"role": role, "content": blocks}))),
        "tools": Value::from_iter(request.tools.iter().map(tool)),
        "tool_choice": request.forbids_tools().then(|| json!({"type": "none"})),
        "max_tokens": request.settings.max_output_tokens.unwrap_or(MAX_TOKENS),
        "thinking": effort.map(|_| json!({"type": "adaptive"})),
        "output_config": effort.map(|effort| json!({"effort": effort})),
    })
}

fn blocks(reply: &Reply) -> Vec<Value> {
    let mut blocks = match reply.wire {
        Wire::Messages => reply.items.clone(),
        Wire::Chat | Wire::Responses => {
            let calls = reply.calls().into_iter().map(|call| {
                json!({"type": "tool_use", "id": call.id, "name": call.name, "input": call.input().ok()})
            });
            [json!({"type": "text", "text": reply.text()})].into_iter().chain(calls).collect()
        }
    };
    blocks.retain(|block| block["type"] != "text" || !text(block).trim().is_empty());
    for block in
        blocks.iter_mut().filter(|block| block["type"] == "tool_use" && !block["input"].is_object())
    {
        block["input"] = json!({});
    }
    blocks
}

pub(super) fn text(block: &Value) -> &str {
    if block["type"] == "text" { string(&block["text"]) } else { "" }
}

pub(super) fn call(block: &Value) -> Option<Call> {
    let input = &block["input"];
    (block["type"] == "tool_use").then(|| Call {
        id: string(&block["id"]).into(),
        name: string(&block["name"]).into(),
        arguments: input.as_str().map_or_else(|| input.to_string(), str::to_owned),
    })
}

pub(super) fn read_frame(reader: &mut Reader<'_>, frame: &Value) {
    let delta = &frame["delta"];
    match string(&frame["type"]) {
        "message_start" => reader.tokens = total(&frame["message"]["usage"], &INPUT_COUNTS),
        "content_block_start" if frame["content_block"].is_object() => {
            let mut block = frame["content_block"].clone();
            reader.say(text(&block));
            block[PLACE] = frame["index"].clone();
            reader.items.push(block);
        }
        "content_block_delta" => {
            reader.say(string(&delta["text"]));
            reader.think(string(&delta["thinking"]));
            let Some(block) = reader.items.iter_mut().rfind(|block| block[PLACE] == frame["index"])
            else {
                return;
            };
            for (from, to) in [
                ("text", "text"),
                ("thinking", "thinking"),
                ("signature", "signature"),
                ("partial_json", PIECES),
            ] {
                if let Some(more) = delta[from].as_str() {
                    append(&mut block[to], more);
                }
            }
        }
        "message_delta" => {
            let usage = &frame["usage"];
            // A proxy may know the input only now.
            let input = total(usage, &INPUT_COUNTS).max(reader.tokens);
            reader.tokens = input
                .map(|input| input.saturating_add(usage["output_tokens"].as_u64().unwrap_or(0)));
            reader.stop = delta["stop_reason"].as_str().map(Stop::named).or(reader.stop);
        }
        "message_stop" => (reader.stop, reader.over) = (reader.stop.or(Some(Stop::Complete)), true),
        _ => {}
    }
}

pub(super) fn read_whole(reader: &mut Reader<'_>, message: &Value) {
    reader.items = list(&message["content"]).filter(|block| block.is_object()).cloned().collect();
    reader.tokens = total(&message["usage"], &[&INPUT_COUNTS[..], &["output_tokens"]].concat());
    reader.stop = Some(Stop::named(string(&message["stop_reason"])));
}

pub(super) fn tidy(block: &mut Value, _stop: Stop) {
    let Some(fields) = block.as_object_mut() else { return };
    fields.remove(PLACE);
    if let Some(pieces) = fields.remove(PIECES).filter(|pieces| pieces != "") {
        let input = serde_json::from_str(string(&pieces)).ok().filter(Value::is_object);
        block["input"] = input.unwrap_or(pieces);
    }
    if block["type"] == "tool_use" {
        ensure_id(&mut block["id"]);
    }
}
