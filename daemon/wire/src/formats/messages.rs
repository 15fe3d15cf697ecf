//! Anthropic Messages. Anthropic serves Chat Completions too, but without its prompt cache.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{bearer, ensure_id, usage};
use crate::call::{NativeCall, ToolSpec};
use crate::chunk::{Chunk, Writer};
use crate::event::{Event, StopReason};
use crate::held::{HeldContent, HeldReply};
use crate::json::{arguments, as_str, list, string};
use crate::request::{HistoryPart, Message, Reply, Request};
use crate::{ANTHROPIC_HOST, Format, Header, Progress, ResultText, Wire};

pub static FORMAT: Format = Format {
    path: "messages",
    headers: &[("anthropic-version", "2023-06-01")],
    key_headers,
    ai_sdk_package: "@ai-sdk/anthropic",
    probes_features: true,
    keep_alive: "event: ping\ndata: {\"type\":\"ping\"}\n\n",
    names_events: true,
    write_request,
    user_message: |text| json!({"role": "user", "content": text}),
    history_key: "messages",
    owns: |item| {
        matches!(as_str(&item["role"]), "user" | "assistant") && item["content"].is_array()
    },
    parts,
    set_call,
    set_result: |message, index, text| message["content"][index]["content"] = json!(text),
    decode,
    as_stream,
    assemble,
    finish_item,
    item_text,
    item_calls,
    read_held,
    write_held,
    error_frame: |error| json!({"type": "error", "error": error}),
};

pub(crate) const START: &str = "content_block_start";
pub(crate) const DELTA: &str = "content_block_delta";
pub(crate) const STOP: &str = "content_block_stop";
/// This format needs a limit on the reply.
pub(crate) const MAX_TOKENS: u64 = 32_000;
/// Anthropic's least budget for thinking.
pub(crate) const LEAST_BUDGET: u64 = 1024;
/// Where a block keeps its place in the stream, and the pieces of its input, until it is whole.
const PLACE: &str = "cavvy_index";
const PIECES: &str = "cavvy_partial_json";

/// Anthropic takes a bearer token for a subscription login. Its imitators differ, so they get both.
fn key_headers(key: &str, host: Option<&str>) -> Vec<Header> {
    let bearer = bearer(key, host).into_iter().filter(|_| host != Some(ANTHROPIC_HOST));
    bearer.chain([("x-api-key", key.into())]).collect()
}

fn write_request(request: &Request<'_>) -> Value {
    let mut messages: Vec<(&str, Vec<Value>)> = Vec::new();
    let mut add = |role, block| match messages.last_mut() {
        Some((last, earlier)) if *last == role => earlier.push(block),
        _ => messages.push((role, vec![block])),
    };
    for message in request.messages {
        match message {
            Message::Prompt { text, images } => {
                images.iter().for_each(|image| add("user", image.block()));
                add("user", text_block(text));
            }
            Message::Note { text } => add("user", text_block(text)),
            Message::Reply(reply) if reply.is_empty() => {}
            Message::Reply(reply) => blocks(reply).for_each(|block| add("assistant", block)),
            Message::Result { id, output, is_error } => add(
                "user",
                json!({"type": "tool_result", "tool_use_id": id, "content": output, "is_error": is_error}),
            ),
        }
    }
    let (system, messages) = with_cache_marks(Some(request.system), messages);
    let tool = |ToolSpec { name, description, input_schema }: &ToolSpec| json!({"name": name, "description": description, "input_schema": input_schema});
    let effort = request.reasoning_effort.filter(|effort| *effort != "none");
    json!({
        "system": system,
        "messages": messages,
        "tools": Value::from_iter(request.tools.iter().map(tool)),
        "tool_choice": request.forbids_tools.then(|| json!({"type": "none"})),
        "max_tokens": request.max_output_tokens.unwrap_or(MAX_TOKENS),
        "thinking": effort.map(|_| json!({"type": "adaptive"})),
        "output_config": effort.map(|effort| json!({"effort": effort})),
    })
}

/// The fields `system` and `messages`, marked for the cache.
pub(crate) fn with_cache_marks(
    system: Option<&str>,
    mut messages: Vec<(&str, Vec<Value>)>,
) -> (Value, Value) {
    // The earlier of these two is where the last request wrote to the cache.
    let cached = json!({"type": "ephemeral"});
    let asked = messages.iter_mut().rev().filter(|(role, _)| *role == "user").take(2);
    for block in asked.filter_map(|(_, blocks)| blocks.last_mut()) {
        block["cache_control"] = cached.clone();
    }
    let system =
        system.map(|text| json!([{"type": "text", "text": text, "cache_control": cached}]));
    let message = |(role, blocks): (&str, Vec<Value>)| {
        Value::from_iter([("role", Value::from(role)), ("content", blocks.into())])
    };
    (system.into(), messages.into_iter().map(message).collect())
}

pub(crate) fn text_block(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn blocks(reply: &Reply) -> impl Iterator<Item = Value> {
    let call = |call: NativeCall| json!({"type": "tool_use", "id": call.id, "name": call.name, "input": call.input().ok()});
    let mut blocks = if reply.wire == Wire::Messages {
        reply.items.clone()
    } else {
        [text_block(&reply.text())].into_iter().chain(reply.calls().into_iter().map(call)).collect()
    };
    for block in &mut blocks {
        if block["type"] == "tool_use" && !block["input"].is_object() {
            block["input"] = json!({});
        }
    }
    blocks
        .into_iter()
        .filter(|block| block["type"] != "text" || !item_text(block).trim().is_empty())
}

fn parts(message: &Value, result_text: ResultText) -> Vec<(usize, HistoryPart)> {
    let part = |block: &Value| match as_str(&block["type"]) {
        "tool_use" => {
            HistoryPart::Call(NativeCall::function(&block["id"], &block["name"], &block["input"]))
        }
        "tool_result" => HistoryPart::Result {
            id: string(&block["tool_use_id"]),
            text: result_text(&block["content"]),
        },
        _ if message["role"] == "user" => HistoryPart::User(string(&block["text"])),
        _ => HistoryPart::Reply,
    };
    list(&message["content"]).map(part).enumerate().collect()
}

fn set_call(message: &mut Value, index: usize, call: &NativeCall) {
    let block = &mut message["content"][index];
    (block["name"], block["input"]) = (json!(call.name), call.input().unwrap_or(json!({})));
}

fn item_text(block: &Value) -> String {
    if block["type"] == "text" { string(&block["text"]) } else { String::new() }
}

fn item_calls(block: &Value) -> Vec<NativeCall> {
    let input = if block["input"].is_null() { &json!("null") } else { &block["input"] };
    let call = || NativeCall::function(&block["id"], &block["name"], input);
    Vec::from_iter((block["type"] == "tool_use").then(call))
}

fn decode(frame: &Value, earlier: &Progress, events: &mut Vec<Event>) {
    let (kind, block, delta) = (as_str(&frame["type"]), &frame["content_block"], &frame["delta"]);
    let call = |block: &Value| (block["type"] == "tool_use").then_some(Event::ToolCall);
    events.extend((!matches!(kind, "message_start" | "ping")).then_some(Event::Begun));
    match kind {
        "message_start" => {
            let message = &frame["message"];
            events.extend(list(&message["content"]).filter_map(call));
            events.extend(usage::of_message(message, earlier));
        }
        START => events.push(call(block).unwrap_or_else(|| Event::Text(item_text(block)))),
        DELTA => {
            events.push(Event::Text(string(&delta["text"])));
            events.push(Event::Reasoning(string(&delta["thinking"])));
        }
        "message_delta" => {
            events.extend(delta["stop_reason"].as_str().map(StopReason::named).map(Event::Stop));
            events.extend(usage::of_message(frame, earlier));
        }
        "message_stop" => {
            events.extend([Event::Stop(StopReason::Complete), Event::Complete, Event::Over])
        }
        _ => {}
    }
}

fn as_stream(message: &Value) -> Vec<Value> {
    let delta = json!({"stop_reason": as_str(&message["stop_reason"])});
    let end = json!({"type": "message_delta", "delta": delta, "usage": message["usage"]});
    let blocks =
        list(&message["content"]).map(|block| json!({"type": START, "content_block": block}));
    blocks.chain([end]).collect()
}

fn assemble(frame: &Value, blocks: &mut Vec<Value>, _said: &str) {
    if frame["type"] == START && frame["content_block"].is_object() {
        let mut block = frame["content_block"].clone();
        block[PLACE] = frame["index"].clone();
        blocks.push(block);
    } else if frame["type"] == DELTA
        && let Some(block) = blocks.iter_mut().rfind(|block| block[PLACE] == frame["index"])
    {
        for key in ["text", "thinking", "signature", "partial_json"] {
            let Some(more) = frame["delta"][key].as_str() else { continue };
            match &mut block[if key == "partial_json" { PIECES } else { key }] {
                Value::String(text) => *text += more,
                other => *other = more.into(),
            }
        }
    }
}

fn finish_item(block: &mut Value, _stop: StopReason) {
    let Some(fields) = block.as_object_mut() else { return };
    fields.remove(PLACE);
    if let Some(pieces) = fields.remove(PIECES).filter(|pieces| pieces != "") {
        let input = serde_json::from_str(as_str(&pieces)).ok().filter(Value::is_object);
        block["input"] = input.unwrap_or(pieces);
    }
    if block["type"] == "tool_use" {
        ensure_id(&mut block["id"]);
    }
}

fn read_held(chunks: &[Chunk]) -> HeldContent {
    let (mut calls, mut text) = (Vec::new(), String::new());
    // For each block that has begun, its place among the calls if it is one.
    let mut blocks = BTreeMap::new();
    let mut whole_inputs = Vec::new();
    for Chunk { json, .. } in chunks {
        let (index, block, delta) =
            (json["index"].as_u64(), &json["content_block"], &json["delta"]);
        match as_str(&json["type"]) {
            "message_start" if !json["message"]["content"][0].is_null() => {
                return Err("its first frame has content");
            }
            START => {
                let call = (block["type"] == "tool_use").then_some(calls.len());
                if index.is_none() || blocks.insert(index, call).is_some() {
                    return Err("its blocks are not numbered properly");
                }
                if call.is_some() {
                    calls.push(NativeCall::function(&block["id"], &block["name"], &Value::Null));
                    whole_inputs.push(arguments(&block["input"]));
                }
                text += &item_text(block);
            }
            DELTA => match blocks.get(&index) {
                Some(Some(call)) => calls[*call].arguments += &string(&delta["partial_json"]),
                _ => text += &string(&delta["text"]),
            },
            _ => {}
        }
    }
    for (call, whole) in
        calls.iter_mut().zip(whole_inputs).filter(|(call, _)| call.arguments.is_empty())
    {
        call.arguments = whole;
    }
    Ok((calls, text))
}

fn write_held(held: &HeldReply, out: &mut Writer) {
    let mut calls = held.calls.iter();
    let mut replacement = held.replacement.as_deref();
    // Each block's new number, or nothing if its own frames are left out.
    let mut numbers: BTreeMap<u64, Option<u64>> = BTreeMap::new();
    let mut dropped = 0;
    for chunk in &held.chunks {
        let (kind, block) = (chunk.json["type"].as_str(), &chunk.json["content_block"]);
        let Some(index) = chunk.json["index"].as_u64() else {
            if !matches!(kind, Some(DELTA | STOP)) {
                out.keep(chunk);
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
            } else if block["type"] != "text" || held.replacement.is_none() {
                numbers.insert(index, Some(number));
            } else if let Some(text) = replacement.take() {
                write_text(number, text, out);
            } else {
                dropped += 1;
            }
        }
        let is_replaced = held.replacement.is_some() && !chunk.json["delta"]["text"].is_null();
        // A block that began before the hold keeps its number.
        if let Some(number) =
            numbers.get(&index).copied().unwrap_or(Some(index)).filter(|_| !is_replaced)
        {
            let mut json = chunk.json.clone();
            json["index"] = json!(number);
            out.edited(chunk, &json);
        }
    }
}

fn write_block(index: u64, block: &Value, delta: &Value, out: &mut Writer) {
    out.put(&json!({"type": START, "index": index, "content_block": block}));
    out.put(&json!({"type": DELTA, "index": index, "delta": delta}));
    out.put(&json!({"type": STOP, "index": index}));
}

fn write_text(index: u64, text: &str, out: &mut Writer) {
    let delta = json!({"type": "text_delta", "text": text});
    write_block(index, &text_block(""), &delta, out);
}
