//! OpenAI Chat Completions, as the many servers that imitate it speak it.

use serde_json::{Map, Value, json};

use super::{bearer, ensure_id, ensure_text, usage};
use crate::call::{NativeCall, ToolSpec};
use crate::chunk::{Chunk, Writer};
use crate::event::{Event, StopReason};
use crate::family::Family;
use crate::held::{HeldContent, HeldReply};
use crate::json::{arguments, as_str, content_text, list, sample, string};
use crate::request::{HistoryPart, Message, Reply, Request};
use crate::{Format, Progress, ResultText, Wire};

pub static FORMAT: Format = Format {
    path: "chat/completions",
    headers: &[],
    key_headers: bearer,
    ai_sdk_package: "@ai-sdk/openai-compatible",
    probes_features: false,
    keep_alive: ": keep-alive\n\n",
    names_events: false,
    write_request,
    user_message: |text| json!({"role": "user", "content": text}),
    history_key: "messages",
    owns: |item| item["role"].is_string(),
    parts,
    set_call,
    set_result: |message, _, text| message["content"] = json!(text),
    decode,
    as_stream: |reply| vec![reply.clone()],
    assemble,
    finish_item,
    item_text: |message| TEXT_KEYS.map(|key| as_str(&message[key])).concat(),
    item_calls,
    read_held,
    write_held,
    error_frame: |error| json!({"error": error}),
};

const TEXT_KEYS: [&str; 2] = ["content", "refusal"];
/// Parts of the reasons with which servers end a reply that they failed to finish.
const FAILED: [&str; 4] = ["error", "abort", "insufficient_system_resource", "malformed"];
/// The fields of a message, and those of a call, in which servers give reasoning that they want back.
pub(crate) const REASONING_KEYS: [&str; 5] =
    ["reasoning_content", "reasoning", "reasoning_details", "thinking_blocks", "extra_content"];
/// The reply that goes between a tool's message and a user's, which Mistral refuses side by side.
pub(crate) const AFTER_RESULTS: &str = "I have the results.";
pub(crate) const CALL_EXTRAS: [&str; 2] = ["extra_content", "provider_specific_fields"];
/// The fields that come in pieces. Servers repeat others, such as `role`, in every chunk.
const STREAMED: [&str; 8] = [
    "content",
    "refusal",
    "reasoning",
    "reasoning_content",
    "arguments",
    "text",
    "thinking",
    "summary",
];

fn write_request(request: &Request<'_>) -> Value {
    let message = |message: &Message| match message {
        Message::Prompt { text, images } if !images.is_empty() => {
            let images = images
                .iter()
                .map(|image| json!({"type": "image_url", "image_url": {"url": image.url()}}));
            let content = Value::from_iter(images.chain([json!({"type": "text", "text": text})]));
            Some(json!({"role": "user", "content": content}))
        }
        Message::Prompt { text, .. } | Message::Note { text } => Some((FORMAT.user_message)(text)),
        Message::Reply(reply) => (!reply.is_empty()).then(|| assistant(reply)),
        Message::Result { id, output, .. } => {
            Some(json!({"role": "tool", "tool_call_id": id, "content": output}))
        }
    };
    let system = json!({"role": "system", "content": request.system});
    let tool = |ToolSpec { name, description, input_schema }: &ToolSpec| json!({"type": "function", "function": {"name": name, "description": description, "parameters": input_schema}});
    let mut messages =
        Vec::from_iter([system].into_iter().chain(request.messages.iter().filter_map(message)));
    if matches!(Family::of(request.model), Family::Claude(_)) {
        mark_for_cache(&mut messages);
    }
    json!({
        "messages": messages,
        "tools": Value::from_iter(request.tools.iter().map(tool)),
        "tool_choice": request.forbids_tools.then_some("none"),
        "stream_options": {"include_usage": true},
        "reasoning_effort": request.reasoning_effort,
        "max_completion_tokens": request.max_output_tokens,
    })
}

/// Gives a call that another model made what Gemini takes in place of its own signature.
pub(crate) fn mark_unsigned(call: &mut Value) {
    call["extra_content"] = json!({"google": {"thought_signature": super::gemini::UNSIGNED}});
}

/// Claude caches only up to a mark, which OpenRouter and LiteLLM pass on. These are on the system
/// text, where the last request ended, and where this one ends.
pub(crate) fn mark_for_cache(messages: &mut [Value]) {
    let reply = messages.iter().rposition(|message| message["role"] == "assistant");
    for end in [1, reply.unwrap_or(0), messages.len()] {
        let Some(message) = end.checked_sub(1).and_then(|at| messages.get_mut(at)) else {
            continue;
        };
        let content = &mut message["content"];
        if !as_str(content).is_empty() {
            *content = json!([{"type": "text", "text": content.take()}]);
        }
        if let Some(part) = content.as_array_mut().and_then(|parts| parts.last_mut()) {
            part["cache_control"] = json!({"type": "ephemeral"});
        }
    }
}

fn assistant(reply: &Reply) -> Value {
    let own = reply.items.first().filter(|item| reply.wire == Wire::Chat && item.is_object());
    let text = || Some(reply.text()).filter(|text| !text.is_empty());
    let mut message =
        own.cloned().unwrap_or_else(|| json!({"role": "assistant", "content": text()}));
    let call = |(index, call): (usize, &NativeCall)| {
        let fields = message["tool_calls"][index].as_object().cloned().unwrap_or_default();
        with_call(fields, call, call.valid_arguments())
    };
    let calls: Vec<_> = reply.calls().iter().enumerate().map(call).collect();
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}

/// An element of `tool_calls`, with the other fields that the provider gave it.
pub(crate) fn with_call(fields: Map<String, Value>, call: &NativeCall, arguments: &str) -> Value {
    let mut json = Value::from(fields);
    (json["id"], json["type"]) = (json!(call.id), json!("function"));
    json["function"] = json!({"name": call.name, "arguments": arguments});
    json
}

fn parts(message: &Value, result_text: ResultText) -> Vec<(usize, HistoryPart)> {
    let (id, content) = (string(&message["tool_call_id"]), &message["content"]);
    match as_str(&message["role"]) {
        "user" => vec![(0, HistoryPart::User(content_text(content)))],
        "assistant" => {
            let calls = item_calls(message).into_iter().map(HistoryPart::Call).enumerate();
            [(0, HistoryPart::Reply)].into_iter().chain(calls).collect()
        }
        "tool" => vec![(0, HistoryPart::Result { id, text: result_text(content) })],
        _ => Vec::new(),
    }
}

fn set_call(message: &mut Value, index: usize, call: &NativeCall) {
    let made = message.get_mut("tool_calls").and_then(|calls| calls.get_mut(index));
    if let Some(made) = made.filter(|made| made.is_object()) {
        made["function"] = json!({"name": call.name, "arguments": call.valid_arguments()});
    }
}

fn item_calls(message: &Value) -> Vec<NativeCall> {
    let call = |call: &Value| {
        NativeCall::function(&call["id"], &call["function"]["name"], &call["function"]["arguments"])
    };
    list(&message["tool_calls"]).map(call).collect()
}

/// A chunk has a `delta` where a whole reply has a `message`.
pub(crate) fn first_delta(chunk: &Value) -> &Value {
    let choice = &chunk["choices"][0];
    &choice[if choice["delta"].is_object() { "delta" } else { "message" }]
}

/// Some servers send a list of parts in place of text.
pub(crate) fn joined(content: &Value) -> String {
    list(content).map(|part| &part["text"]).chain([content]).map(as_str).collect()
}

fn stop_reason(choice: &Value) -> Option<StopReason> {
    choice["finish_reason"].as_str().filter(|reason| !reason.is_empty()).map(StopReason::named)
}

fn decode(chunk: &Value, earlier: &Progress, events: &mut Vec<Event>) {
    for choice in list(&chunk["choices"]) {
        for part in [&choice["delta"], &choice["message"]] {
            let says =
                |(key, value): (&String, &Value)| key != "role" && !value.is_null() && value != "";
            events.extend(part.as_object().into_iter().flatten().any(says).then_some(Event::Begun));
            let calls = &part["tool_calls"];
            let has_none = calls.is_null() || calls.as_array().is_some_and(Vec::is_empty);
            if !(has_none && part["function_call"].is_null()) {
                events.push(Event::ToolCall);
            }
        }
        events.extend(stop_reason(choice).map(|_| Event::Complete));
        let reason = as_str(&choice["finish_reason"]).to_ascii_lowercase();
        if FAILED.iter().any(|word| reason.contains(word)) {
            let message = format!("it stopped with the reason {}", sample(&reason));
            events.push(Event::Error(json!({"message": message}).to_string()));
        }
    }
    events.extend(stop_reason(&chunk["choices"][0]).map(Event::Stop));
    let delta = first_delta(chunk);
    // Some servers send the same thought under both names.
    let thoughts = ["reasoning_content", "reasoning"].map(|key| string(&delta[key]));
    events.extend(thoughts.into_iter().find(|thought| !thought.is_empty()).map(Event::Reasoning));
    events.extend([joined(&delta["content"]), string(&delta["refusal"])].map(Event::Text));
    events.extend(usage::of_chat(chunk, earlier));
}

fn assemble(chunk: &Value, items: &mut Vec<Value>, _said: &str) {
    let Some(mut delta) = first_delta(chunk).as_object().cloned() else { return };
    if let Some(parts) = delta.get_mut("content").filter(|content| content.is_array()) {
        *parts = joined(parts).into();
    }
    if items.is_empty() {
        items.push(json!({"role": "assistant", "content": null}));
    }
    let message = &mut items[0];
    for fragment in list(&delta.remove("tool_calls").unwrap_or_default()) {
        add_to_call(message, fragment);
    }
    delta.retain(|field, value| {
        !matches!(field.as_str(), "role" | "function_call" | "index") && *value != ""
    });
    merge(message, delta);
}

fn add_to_call(message: &mut Value, fragment: &Value) {
    let Some(mut fields) = fragment.as_object().cloned() else { return };
    fields.retain(|field, value| field != "function" || value.is_object());
    if !message["tool_calls"].is_array() {
        message["tool_calls"] = json!([]);
    }
    let Value::Array(calls) = &mut message["tool_calls"] else { return };
    let (id, name) = (as_str(&fragment["id"]), as_str(&fragment["function"]["name"]));
    let latest = calls.iter().rposition(|call| match &fragment["index"] {
        Value::Null => id.is_empty() || call["id"] == id,
        index => call["index"] == *index,
    });
    // Servers that give every call the index 0, or none, begin each with its name.
    let begins_another = |call: &Value| {
        let arguments = &call["function"]["arguments"];
        let whole =
            || arguments.is_object() || serde_json::from_str::<Value>(as_str(arguments)).is_ok();
        let brought = &fragment["function"]["arguments"];
        let brings_arguments = !brought.is_null() && brought != "";
        let other_id = !id.is_empty() && !as_str(&call["id"]).is_empty() && call["id"] != id;
        !name.is_empty() && (other_id || ((brings_arguments || call["id"] != id) && whole()))
    };
    let place = latest.filter(|place| !begins_another(&calls[*place])).unwrap_or_else(|| {
        calls.push(json!({"type": "function", "function": {}}));
        calls.len() - 1
    });
    if !as_str(&calls[place]["id"]).is_empty() {
        fields.remove("id");
    }
    fields.remove("type");
    merge(&mut calls[place], fields);
}

/// Adds a delta to an object, whether or not its fields are known.
pub(crate) fn merge(object: &mut Value, delta: Map<String, Value>) {
    for (field, more) in delta.into_iter().filter(|(_, more)| !more.is_null()) {
        let streamed = STREAMED.contains(&field.as_str());
        match (&mut object[field], more) {
            (Value::String(text), Value::String(more)) if streamed || *text != more => {
                *text += &more
            }
            (value @ Value::Object(_), Value::Object(more)) => merge(value, more),
            (Value::Array(parts), Value::Array(more)) => {
                more.into_iter().for_each(|part| add_part(parts, part))
            }
            (value, more) if more != "" || value.is_null() => *value = more,
            _ => {}
        }
    }
}

/// OpenRouter and LiteLLM stream a block of reasoning as many small ones. Only the whole is signed.
fn add_part(parts: &mut Vec<Value>, part: Value) {
    let is_text =
        |part: &Value| ["text", "thinking", "summary"].iter().any(|field| part[field].is_string());
    let goes_on = |last: &&mut Value| {
        is_text(last)
            && as_str(&last["signature"]).is_empty()
            && last["type"] == part["type"]
            && last["index"] == part["index"]
    };
    match (parts.last_mut().filter(goes_on), part) {
        (Some(last), Value::Object(more)) => merge(last, more),
        (_, part) => parts.push(part),
    }
}

fn finish_item(message: &mut Value, stop: StopReason) {
    for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(fields) = call.as_object_mut() {
            fields.remove("index");
        }
        ensure_id(&mut call["id"]);
        ensure_text(&mut call["function"]["arguments"], stop);
    }
}

/// A call, and the fields beside it that a provider wants back, such as a signature.
pub(crate) struct Gathered {
    index: Value,
    pub call: NativeCall,
    pub fields: Map<String, Value>,
}

fn choices(chunks: &[Chunk]) -> impl Iterator<Item = &Value> {
    chunks.iter().flat_map(|chunk| list(&chunk.json["choices"]))
}

/// The calls in held frames. Some providers give no index, and some give every call the same.
/// Unlike `add_to_call`, it never parses arguments, which a hostile stream could make slow.
fn gather(chunks: &[Chunk]) -> Vec<Gathered> {
    let mut calls: Vec<Gathered> = Vec::new();
    for piece in choices(chunks).flat_map(|choice| list(&choice["delta"]["tool_calls"])) {
        gather_piece(&mut calls, piece);
    }
    calls
}

pub(crate) fn gather_piece(calls: &mut Vec<Gathered>, piece: &Value) {
    let (id, index, function) = (string(&piece["id"]), &piece["index"], &piece["function"]);
    let name = string(&function["name"]);
    let goes_on = |known: &Gathered| {
        (id.is_empty() || known.call.id.is_empty() || known.call.id == id)
            && !(index.is_null() && id.is_empty() && !name.is_empty())
    };
    let latest = calls.iter().rposition(|known| index.is_null() || known.index == *index);
    let at = latest.filter(|at| goes_on(&calls[*at])).unwrap_or_else(|| {
        let (call, fields) = Default::default();
        calls.push(Gathered { index: index.clone(), call, fields });
        calls.len() - 1
    });
    let Gathered { call, fields, .. } = &mut calls[at];
    for (field, value) in [(&mut call.id, id), (&mut call.name, name)] {
        if field.is_empty() {
            *field = value;
        }
    }
    call.arguments += &arguments(&function["arguments"]);
    fields.extend(piece.as_object().cloned().unwrap_or_default());
}

fn read_held(chunks: &[Chunk]) -> HeldContent {
    let mut text = String::new();
    for choice in choices(chunks) {
        let (delta, message) = (&choice["delta"], &choice["message"]);
        let is_list = delta["tool_calls"].is_array() || delta["tool_calls"].is_null();
        let elsewhere =
            [&delta["function_call"], &message["function_call"], &message["tool_calls"][0]];
        if !is_list || elsewhere.iter().any(|call| !call.is_null()) {
            return Err("it has a tool call in a form that is not known");
        }
        text.extend(
            TEXT_KEYS.iter().flat_map(|key| [arguments(&delta[key]), arguments(&message[key])]),
        );
    }
    Ok((gather(chunks).into_iter().map(|gathered| gathered.call).collect(), text))
}

fn write_held(held: &HeldReply, out: &mut Writer) {
    let mut calls = Vec::new();
    for (Gathered { mut fields, .. }, call) in gather(&held.chunks).into_iter().zip(&held.calls) {
        fields.insert("index".into(), json!(calls.len()));
        calls.push(with_call(fields, call, &call.arguments));
    }
    let mut judged = Map::new();
    judged.extend(held.replacement.iter().map(|text| ("content".into(), json!(text))));
    judged.extend((!calls.is_empty()).then(|| ("tool_calls".into(), calls.into())));

    for chunk in &held.chunks {
        let mut json = chunk.json.clone();
        let mut finish = None;
        for choice in json.get_mut("choices").and_then(Value::as_array_mut).into_iter().flatten() {
            let Some(choice) = choice.as_object_mut() else { continue };
            if let Some(Value::Object(delta)) = choice.get_mut("delta") {
                delta.remove("tool_calls");
                delta.retain(|key, _| held.replacement.is_none() || !TEXT_KEYS.contains(&&**key));
            }
            if held.replacement.is_some() {
                choice.retain(|key, _| key != "message" && key != "logprobs");
            }
            let reason = choice.get_mut("finish_reason").filter(|_| !judged.is_empty());
            finish = finish.or(reason.filter(|reason| !string(reason).is_empty()).map(Value::take));
        }
        out.edited(chunk, &json);
        if let Some(reason) = finish {
            let head = |choice: Value| {
                let fields = ["id", "object", "created", "model"].into_iter();
                let known = fields.filter_map(|key| Some((key, json.get(key)?.clone())));
                known.chain([("choices", json!([choice]))]).collect()
            };
            out.put(&head(json!({"index": 0, "delta": std::mem::take(&mut judged)})));
            out.put(&head(json!({"index": 0, "delta": {}, "finish_reason": reason})));
        }
    }
}
