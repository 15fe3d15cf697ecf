//! Held replies in Anthropic Messages.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Content, Draft, Held, NativeCall, Stream};
use crate::json::{arguments, string};

const START: &str = "content_block_start";
const DELTA: &str = "content_block_delta";
const STOP: &str = "content_block_stop";

pub(super) fn read(frames: &[Held]) -> Result<Content, String> {
    let mut content = Content::default();
    // For each block that has begun, its place among the calls if it is one.
    let mut blocks = BTreeMap::new();
    let mut whole_inputs = Vec::new();
    for Held { json, .. } in frames {
        let (index, block, delta) =
            (json["index"].as_u64(), &json["content_block"], &json["delta"]);
        match json["type"].as_str().unwrap_or_default() {
            "message_start" if !json["message"]["content"][0].is_null() => {
                return Err("its first frame has content".into());
            }
            START => {
                let call = (block["type"] == "tool_use").then_some(content.calls.len());
                if index.is_none() || blocks.insert(index, call).is_some() {
                    return Err("its blocks are not numbered properly".into());
                }
                if call.is_some() {
                    let (id, name) = (string(&block["id"]), string(&block["name"]));
                    content.calls.push(NativeCall { id, name, ..NativeCall::default() });
                    whole_inputs.push(arguments(&block["input"]));
                } else if block["type"] == "text" {
                    content.text += &string(&block["text"]);
                }
            }
            DELTA => match blocks.get(&index) {
                Some(Some(call)) => {
                    content.calls[*call].arguments += &string(&delta["partial_json"])
                }
                _ => content.text += &string(&delta["text"]),
            },
            _ => {}
        }
    }
    for (call, whole) in content.calls.iter_mut().zip(whole_inputs) {
        if call.arguments.is_empty() {
            call.arguments = whole;
        }
    }
    Ok(content)
}

pub(super) fn write(draft: &Draft, out: &mut Stream) {
    let mut calls = draft.calls.iter();
    let mut replacement = draft.replacement.as_deref();
    // Each block's new number, or nothing if its own frames are left out.
    let mut numbers: BTreeMap<u64, Option<u64>> = BTreeMap::new();
    let mut dropped = 0;
    for frame in &draft.frames {
        let (kind, block) = (frame.json["type"].as_str(), &frame.json["content_block"]);
        let Some(index) = frame.json["index"].as_u64() else {
            if !matches!(kind, Some(DELTA | STOP)) {
                out.keep(frame);
            }
            continue;
        };
        if kind == Some(START) {
            let number = index.saturating_sub(dropped);
            numbers.insert(index, None);
            if block["type"] == "tool_use" {
                let Some(call) = calls.next() else { continue };
                let mut block = block.clone();
                (block["id"], block["name"], block["input"]) =
                    (json!(call.id), json!(call.name), json!({}));
                let input = json!({"type": "input_json_delta", "partial_json": call.arguments});
                write_block(number, &block, &input, out);
            } else if block["type"] != "text" || draft.replacement.is_none() {
                numbers.insert(index, Some(number));
            } else if let Some(text) = replacement.take() {
                write_text(number, text, out);
            } else {
                dropped += 1;
            }
        }
        let is_replaced = draft.replacement.is_some() && !frame.json["delta"]["text"].is_null();
        // A block that began before the hold keeps its number.
        if let Some(number) =
            numbers.get(&index).copied().unwrap_or(Some(index)).filter(|_| !is_replaced)
        {
            let mut json = frame.json.clone();
            json["index"] = json!(number);
            out.edited(frame, &json);
        }
    }
}

fn write_block(index: u64, block: &Value, delta: &Value, out: &mut Stream) {
    out.put(&json!({"type": START, "index": index, "content_block": block}));
    out.put(&json!({"type": DELTA, "index": index, "delta": delta}));
    out.put(&json!({"type": STOP, "index": index}));
}

fn write_text(index: u64, text: &str, out: &mut Stream) {
    let delta = json!({"type": "text_delta", "text": text});
    write_block(index, &json!({"type": "text", "text": ""}), &delta, out);
}

pub(super) fn say(id: &str, model: &str, text: &str, out: &mut Stream) {
    let usage = json!({"input_tokens": 0, "output_tokens": 0});
    let message = json!({
        "id": format!("msg_{id}"),
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "usage": usage,
    });
    out.put(&json!({"type": "message_start", "message": message}));
    write_text(0, text, out);
    out.put(
        &json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage}),
    );
    out.put(&json!({"type": "message_stop"}));
}
