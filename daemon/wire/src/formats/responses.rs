//! OpenAI Responses, with nothing stored at the provider.

use serde_json::{Value, json};

use super::{bearer, ensure_id, ensure_text, usage};
use crate::call::{CallForm, NativeCall, ToolSpec};
use crate::chunk::{Chunk, Writer};
use crate::event::{Event, StopReason};
use crate::family::Family;
use crate::held::{HeldContent, HeldReply};
use crate::json::{arguments, as_str, list, string};
use crate::request::{HistoryPart, Message, Reply, Request};
use crate::{Format, Progress, ResultText, Wire};

pub static FORMAT: Format = Format {
    path: "responses",
    headers: &[],
    key_headers: bearer,
    ai_sdk_package: "@ai-sdk/openai",
    probes_features: false,
    // codex does not count a comment as activity.
    keep_alive: "event: keepalive\ndata: {\"type\":\"keepalive\"}\n\n",
    names_events: true,
    write_request,
    user_message: |text| json!({"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}),
    history_key: "input",
    owns: |item| !item["role"].is_string(),
    parts,
    set_call,
    set_result: |item, _, text| item["output"] = json!(text),
    decode,
    as_stream: |response| vec![json!({"type": "response.completed", "response": response})],
    assemble,
    finish_item,
    item_text,
    item_calls,
    read_held,
    write_held,
    error_frame: |error| json!({"type": "response.failed", "sequence_number": 0, "response": {"error": error}}),
};

pub(crate) const ADDED: &str = "response.output_item.added";
pub(crate) const DONE: &str = "response.output_item.done";

fn write_request(request: &Request<'_>) -> Value {
    let (mut input, user_message) = (Vec::new(), FORMAT.user_message);
    for message in request.messages {
        match message {
            Message::Prompt { text, images } => {
                let images = images.iter().map(|image| json!({"type": "input_image", "image_url": image.url(), "detail": "auto"}));
                let content =
                    Value::from_iter(images.chain([json!({"type": "input_text", "text": text})]));
                input.push(json!({"type": "message", "role": "user", "content": content}));
            }
            Message::Note { text } => input.push(user_message(text)),
            Message::Reply(reply) => input.extend(items(reply)),
            Message::Result { id, output, .. } => {
                let is_it = |item: &&Value| item["call_id"] == *id && item.get("output").is_none();
                let kind =
                    input.iter().rfind(is_it).map_or("function_call", |it| as_str(&it["type"]));
                let kind = format!("{kind}_output");
                input.push(json!({"type": kind, "call_id": id, "output": output}));
            }
        }
    }
    // Strict mode, the default here, would make every optional argument a required one.
    let tool = |ToolSpec { name, description, input_schema }: &ToolSpec| json!({"type": "function", "name": name, "description": description, "parameters": input_schema, "strict": false});
    let options = [("effort", request.reasoning_effort), ("summary", request.reasoning_summary)];
    let reasoning: Vec<_> =
        options.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
    let plain = Family::of(request.model) == Family::PlainGpt;
    json!({
        "instructions": request.system,
        "input": input,
        "tools": Value::from_iter(request.tools.iter().map(tool)),
        "tool_choice": request.forbids_tools.then_some("none"),
        "store": false,
        "include": (!plain).then_some(["reasoning.encrypted_content"]),
        "prompt_cache_key": request.conversation,
        "reasoning": (!reasoning.is_empty()).then(|| Value::from_iter(reasoning)),
        "max_output_tokens": request.max_output_tokens,
    })
}

fn items(reply: &Reply) -> Vec<Value> {
    if reply.wire != Wire::Responses {
        let text = Some(reply.text()).filter(|text| !text.is_empty());
        let message =
            text.map(|text| json!({"type": "message", "role": "assistant", "content": text}));
        let item = |call: NativeCall| json!({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.valid_arguments()});
        return message.into_iter().chain(reply.calls().into_iter().map(item)).collect();
    }
    let mut items = reply.items.clone();
    // OpenAI refuses reasoning that nothing follows, as in a reply that was cut.
    while items.pop_if(|item| item["type"] == "reasoning").is_some() {}
    for item in items.iter_mut().filter(|item| item["type"] == "function_call") {
        item["arguments"] = json!(call(item).valid_arguments());
    }
    items
}

/// An item of a kind that we do not know is taken for a call.
pub(crate) fn is_call(item: &Value) -> bool {
    !matches!(as_str(&item["type"]), "message" | "reasoning" | "web_search_call" | "compaction")
}

pub(crate) fn call(item: &Value) -> NativeCall {
    let (name, arguments, form) = match item["type"].as_str() {
        Some("function_call") => (&item["name"], arguments(&item["arguments"]), CallForm::Function),
        Some("custom_tool_call") => (&item["name"], arguments(&item["input"]), CallForm::Freeform),
        _ => (&item["type"], item.to_string(), CallForm::Other),
    };
    let namespace = item["namespace"].as_str().map(str::to_owned);
    NativeCall { id: string(&item["call_id"]), name: string(name), namespace, arguments, form }
}

/// An item with this call in place of its own.
fn with_call(original: &Value, call: &NativeCall) -> Value {
    let (kind, key) = match call.form {
        CallForm::Function => ("function_call", "arguments"),
        CallForm::Freeform => ("custom_tool_call", "input"),
        CallForm::Other => return original.clone(),
    };
    let mut item =
        original.as_object().filter(|_| original["type"] == kind).cloned().unwrap_or_default();
    item.remove("namespace");
    item.extend(call.namespace.iter().map(|namespace| ("namespace".into(), json!(namespace))));
    let fields =
        [("type", kind), ("call_id", &call.id), ("name", &call.name), (key, &call.arguments)];
    item.extend(fields.map(|(key, value)| (key.into(), json!(value))));
    item.into()
}

fn parts(item: &Value, result_text: ResultText) -> Vec<(usize, HistoryPart)> {
    let part = if let Some(output) = item.get("output") {
        HistoryPart::Result { id: string(&item["call_id"]), text: result_text(output) }
    } else if is_call(item) && item["call_id"].is_string() {
        HistoryPart::Call(call(item))
    } else {
        return Vec::new();
    };
    vec![(0, part)]
}

fn set_call(item: &mut Value, _index: usize, new: &NativeCall) {
    let NativeCall { id, form, .. } = call(item);
    if form == new.form {
        *item = with_call(item, &NativeCall { id, ..new.clone() });
    }
}

pub(crate) fn item_text(item: &Value) -> String {
    let parts = list(&item["content"]).filter(|_| item["type"] == "message");
    parts.flat_map(|part| [as_str(&part["text"]), as_str(&part["refusal"])]).collect()
}

/// The calls that need a result. Only functions are offered, so no other call keeps its input.
fn item_calls(item: &Value) -> Vec<NativeCall> {
    let mut call = call(item);
    if let Some(namespace) = call.namespace.take().filter(|namespace| !namespace.is_empty()) {
        call.name = format!("{namespace}.{}", call.name);
    }
    match call.form {
        CallForm::Function => vec![call],
        CallForm::Freeform => vec![NativeCall { arguments: String::new(), ..call }],
        CallForm::Other => Vec::new(),
    }
}

fn decode(frame: &Value, _earlier: &Progress, events: &mut Vec<Event>) {
    let (kind, item, response) = (as_str(&frame["type"]), &frame["item"], &frame["response"]);
    let opening = ["response.created", "response.queued", "response.in_progress", "keepalive"];
    events.extend((!opening.contains(&kind)).then_some(Event::Begun));
    match kind {
        ADDED | DONE if is_call(item) => events.push(Event::ToolCall),
        ADDED if item["type"] == "message" => events.push(Event::NewMessage),
        "response.output_text.delta" | "response.refusal.delta" => {
            events.push(Event::Text(string(&frame["delta"])));
        }
        "response.reasoning_summary_text.delta" | "response.reasoning_text.delta" => {
            events.push(Event::Reasoning(string(&frame["delta"])));
        }
        "response.reasoning_summary_part.added" if frame["summary_index"].as_u64() > Some(0) => {
            events.push(Event::Reasoning("\n\n".into()));
        }
        "response.completed" | "response.incomplete" | "response.failed" => {
            events.extend(list(&response["output"]).any(is_call).then_some(Event::ToolCall));
            events.extend(usage::of_response(response));
            if kind == "response.failed" {
                // The rest of the response repeats the request, which could look like an error.
                return events.push(Event::Error(response["error"].to_string()));
            }
            let is_incomplete = kind == "response.incomplete" || response["status"] == "incomplete";
            let reason = match StopReason::named(as_str(&response["incomplete_details"]["reason"]))
            {
                StopReason::Complete if is_incomplete => StopReason::Length,
                reason => reason,
            };
            events.extend([Event::Stop(reason), Event::Complete, Event::Over]);
        }
        _ => {}
    }
}

fn assemble(frame: &Value, items: &mut Vec<Value>, said: &str) {
    match as_str(&frame["type"]) {
        DONE if frame["item"].is_object() => return items.push(frame["item"].clone()),
        "response.completed" | "response.incomplete" => {}
        _ => return,
    }
    // Some servers close only a part of the items, and others leave this list empty.
    let output = list(&frame["response"]["output"]).filter(|item| item.is_object());
    let output: Vec<_> = output.cloned().collect();
    if output.len() > items.len() {
        *items = output;
    }
    if !said.is_empty() && items.iter().all(|item| item_text(item).is_empty()) {
        let part = json!({"type": "output_text", "text": said, "annotations": []});
        let place = items.iter().take_while(|item| item["type"] == "reasoning").count();
        items.insert(place, json!({"type": "message", "role": "assistant", "content": [part]}));
    }
}

fn finish_item(item: &mut Value, stop: StopReason) {
    if call(item).form != CallForm::Other {
        ensure_id(&mut item["call_id"]);
    }
    if item["type"] == "function_call" {
        ensure_text(&mut item["arguments"], stop);
    }
}

fn read_held(chunks: &[Chunk]) -> HeldContent {
    let (mut calls, mut text) = (Vec::new(), String::new());
    let (mut streamed, mut closing) = (String::new(), String::new());
    for chunk in chunks {
        let item = &chunk.json["item"];
        match as_str(&chunk.json["type"]) {
            DONE if is_call(item) => calls.push(call(item)),
            DONE if item["type"] == "message" => text += &item_text(item),
            ADDED if item["type"] == "message" => streamed += &item_text(item),
            "response.output_text.delta" | "response.refusal.delta" => {
                streamed += &string(&chunk.json["delta"]);
            }
            _ => closing.extend(list(&chunk.json["response"]["output"]).map(item_text)),
        }
    }
    // The format says each text three times, and runtimes differ in which they believe.
    for other in [streamed, closing] {
        if !text.contains(&other) {
            text = format!("{}\n{other}", text).trim_start().into();
        }
    }
    Ok((calls, text))
}

fn write_held(held: &HeldReply, out: &mut Writer) {
    let mut calls = held.calls.iter();
    let mut replacement = held.replacement.as_deref();
    let (mut judged, mut said) = (Vec::new(), None);
    let replaces = held.replacement.is_some();
    for chunk in &held.chunks {
        let (kind, original, index) =
            (as_str(&chunk.json["type"]), &chunk.json["item"], &chunk.json["output_index"]);
        let has = |parts: &[&str]| parts.iter().any(|part| kind.contains(part));
        // Strict clients want a number on each frame, so a new one has that of the one it replaces.
        let put = |mut frame: Value| {
            frame["sequence_number"] = json!(chunk.json["sequence_number"].as_u64().unwrap_or(0));
            out.put(&frame);
        };
        match kind {
            DONE if is_call(original) => {
                if let Some(call) = calls.next() {
                    judged.push(with_call(original, call));
                    write_call(&with_call(original, call), index, put);
                }
            }
            ADDED if is_call(original) => {}
            _ if has(&["function_call_arguments", "custom_tool_call_input"]) => {}
            ADDED | DONE if replaces && original["type"] == "message" => {
                if let Some(text) = replacement.take() {
                    said = Some(write_message(original, index, text, put));
                }
            }
            _ if replaces && has(&["output_text", "refusal", "content_part"]) => {}
            _ if chunk.json["response"]["output"].is_array() => {
                if let Some(text) = replacement.take_if(|_| has(&["completed", "incomplete"])) {
                    said = Some(write_message(&json!({"id": "msg_0"}), &json!(0), text, put));
                }
                let mut json = chunk.json.clone();
                let mut calls = judged.iter().cloned();
                let output = list(&chunk.json["response"]["output"]).filter_map(|item| match () {
                    () if is_call(item) => calls.next(),
                    () if replaces && item["type"] == "message" => said.take(),
                    () => Some(item.clone()),
                });
                json["response"]["output"] = output.collect();
                if replaces && let Some(response) = json["response"].as_object_mut() {
                    response.remove("output_text");
                }
                out.edited(chunk, &json);
            }
            _ => out.keep(chunk),
        }
    }
}

fn write_call(item: &Value, index: &Value, mut put: impl FnMut(Value)) {
    let mut opening = item.clone();
    for key in ["arguments", "input"].into_iter().filter(|key| item[key].is_string()) {
        opening[key] = json!("");
    }
    put(json!({"type": ADDED, "output_index": index, "item": opening}));
    put(json!({"type": DONE, "output_index": index, "item": item}));
}

fn write_message(original: &Value, index: &Value, text: &str, mut put: impl FnMut(Value)) -> Value {
    let mut item =
        json!({"type": "message", "role": "assistant", "status": "completed", "content": []});
    for key in ["id", "phase"].into_iter().filter(|key| !original[key].is_null()) {
        item[key] = original[key].clone();
    }
    put(json!({"type": ADDED, "output_index": index, "item": item}));
    put(json!({
        "type": "response.content_part.added",
        "item_id": item["id"],
        "output_index": index,
        "content_index": 0,
        "part": {"type": "output_text", "text": "", "annotations": []},
    }));
    put(json!({
        "type": "response.output_text.delta",
        "item_id": item["id"],
        "output_index": index,
        "content_index": 0,
        "delta": text,
    }));
    item["content"] = json!([{"type": "output_text", "text": text, "annotations": []}]);
    put(json!({"type": DONE, "output_index": index, "item": item}));
    item
}
