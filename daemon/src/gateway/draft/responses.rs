//! Held replies in OpenAI Responses.

use serde_json::{Value, json};

use super::{Content, Draft, Form, Held, NativeCall, Stream};
use crate::gateway::wire::is_call;
use crate::json::{arguments, list, string};

const ADDED: &str = "response.output_item.added";
const DONE: &str = "response.output_item.done";

fn kind(frame: &Held) -> &str {
    frame.json["type"].as_str().unwrap_or_default()
}

pub fn call(item: &Value) -> NativeCall {
    let (name, arguments, form) = match item["type"].as_str() {
        Some("function_call") => (&item["name"], arguments(&item["arguments"]), Form::Function),
        Some("custom_tool_call") => (&item["name"], arguments(&item["input"]), Form::Freeform),
        _ => (&item["type"], item.to_string(), Form::Other),
    };
    let namespace = item["namespace"].as_str().map(str::to_owned);
    NativeCall { id: string(&item["call_id"]), name: string(name), namespace, arguments, form }
}

/// An item with this call in place of its own.
pub fn item(original: &Value, call: &NativeCall) -> Value {
    let (kind, key) = match call.form {
        Form::Function => ("function_call", "arguments"),
        Form::Freeform => ("custom_tool_call", "input"),
        Form::Other => return original.clone(),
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

fn message_text(item: &Value) -> String {
    list(&item["content"])
        .flat_map(|part| [string(&part["text"]), string(&part["refusal"])])
        .collect()
}

pub(super) fn read(frames: &[Held]) -> Content {
    let mut content = Content::default();
    let (mut streamed, mut closing) = (String::new(), String::new());
    for frame in frames {
        let item = &frame.json["item"];
        match kind(frame) {
            DONE if is_call(item) => content.calls.push(call(item)),
            DONE if item["type"] == "message" => content.text += &message_text(item),
            ADDED if item["type"] == "message" => streamed += &message_text(item),
            "response.output_text.delta" | "response.refusal.delta" => {
                streamed += &string(&frame.json["delta"]);
            }
            _ => {
                let output = list(&frame.json["response"]["output"]);
                closing.extend(output.filter(|item| item["type"] == "message").map(message_text));
            }
        }
    }
    // The format says each text three times, and runtimes differ in which they believe.
    for other in [streamed, closing] {
        if !content.text.contains(&other) {
            content.text = format!("{}\n{other}", content.text).trim_start().into();
        }
    }
    content
}

pub(super) fn write(draft: &Draft, out: &mut Stream) {
    let mut calls = draft.calls.iter();
    let mut replacement = draft.replacement.as_deref();
    let (mut judged, mut said) = (Vec::new(), None);
    let replaces = draft.replacement.is_some();
    for frame in &draft.frames {
        let (kind, original, index) =
            (kind(frame), &frame.json["item"], &frame.json["output_index"]);
        let has = |parts: &[&str]| parts.iter().any(|part| kind.contains(part));
        match kind {
            DONE if is_call(original) => {
                if let Some(call) = calls.next() {
                    judged.push(item(original, call));
                    write_call(&item(original, call), index, out);
                }
            }
            ADDED if is_call(original) => {}
            _ if has(&["function_call_arguments", "custom_tool_call_input"]) => {}
            ADDED | DONE if replaces && original["type"] == "message" => {
                if let Some(text) = replacement.take() {
                    said = Some(write_message(original, index, text, out));
                }
            }
            _ if replaces && has(&["output_text", "refusal", "content_part"]) => {}
            _ if frame.json["response"]["output"].is_array() => {
                if let Some(text) = replacement.take_if(|_| has(&["completed", "incomplete"])) {
                    said = Some(write_message(&json!({"id": "msg_0"}), &json!(0), text, out));
                }
                let mut json = frame.json.clone();
                let mut calls = judged.iter().cloned();
                let output = list(&frame.json["response"]["output"]).filter_map(|item| match () {
                    () if is_call(item) => calls.next(),
                    () if replaces && item["type"] == "message" => said.take(),
                    () => Some(item.clone()),
                });
                json["response"]["output"] = output.collect();
                if replaces && let Some(response) = json["response"].as_object_mut() {
                    response.remove("output_text");
                }
                out.edited(frame, &json);
            }
            _ => out.keep(frame),
        }
    }
}

fn write_call(item: &Value, index: &Value, out: &mut Stream) {
    let mut opening = item.clone();
    for key in ["arguments", "input"].into_iter().filter(|key| item[key].is_string()) {
        opening[key] = json!("");
    }
    out.put(&json!({"type": ADDED, "output_index": index, "item": opening}));
    out.put(&json!({"type": DONE, "output_index": index, "item": item}));
}

fn write_message(original: &Value, index: &Value, text: &str, out: &mut Stream) -> Value {
    let mut item =
        json!({"type": "message", "role": "assistant", "status": "completed", "content": []});
    for key in ["id", "phase"].into_iter().filter(|key| !original[key].is_null()) {
        item[key] = original[key].clone();
    }
    out.put(&json!({"type": ADDED, "output_index": index, "item": item}));
    out.put(&json!({
        "type": "response.output_text.delta",
        "item_id": item["id"],
        "output_index": index,
        "content_index": 0,
        "delta": text,
    }));
    item["content"] = json!([{"type": "output_text", "text": text, "annotations": []}]);
    out.put(&json!({"type": DONE, "output_index": index, "item": item}));
    item
}

pub(super) fn say(id: &str, model: &str, text: &str, out: &mut Stream) {
    let mut response = json!({"id": format!("resp_{id}"), "created_at": 0, "model": model});
    out.put(&json!({"type": "response.created", "response": response}));
    let item = write_message(&json!({"id": format!("msg_{id}")}), &json!(0), text, out);
    response["status"] = json!("completed");
    response["output"] = json!([item]);
    response["usage"] = json!({"input_tokens": 0, "output_tokens": 0, "total_tokens": 0});
    out.put(&json!({"type": "response.completed", "response": response}));
}
