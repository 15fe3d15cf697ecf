//! OpenAI Chat Completions, as the many servers that imitate it speak it.

use serde_json::{Map, Value, json};

use super::{
    Call, Reader, Request, Stop, Tool, append, ensure_id, ensure_text, list, string, total,
};
use crate::protocol::Wire;
use crate::transcript::{Entry, Reply};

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

pub(super) fn body(request: &Request<'_>) -> Value {
    let message = |entry: &Entry| match entry {
        Entry::Prompt { text } | Entry::Note { text } => {
            Some(json!({"role": "user", "content": text}))
        }
        Entry::Reply(reply) => (!reply.is_empty()).then(|| assistant(reply)),
        Entry::Result { id, output, .. } => {
            Some(json!({"role": "tool", "tool_call_id": id, "content": output}))
        }
    };
    let system = json!({"role": "system", "content": request.system});
    let tool = |Tool { name, description, schema }: &Tool| json!({"type": "function", "function": {"name": name, "description": description, "parameters": schema}});
    json!({
        "messages": Value::from_iter([system].into_iter().chain(request.entries.iter().filter_map(message))),
        "tools": Value::from_iter(request.tools.iter().map(tool)),
        "tool_choice": request.forbids_tools().then_some("none"),
        "stream_options": {"include_usage": true},
        "reasoning_effort": request.settings.reasoning_effort,
        "max_completion_tokens": request.settings.max_output_tokens,
    })
}

fn assistant(reply: &Reply) -> Value {
    let mut message = match (reply.wire, reply.items.first()) {
        (Wire::Chat, Some(message @ Value::Object(_))) => message.clone(),
        _ => {
            json!({"role": "assistant", "content": Some(reply.text()).filter(|text| !text.is_empty())})
        }
    };
    let calls = reply.calls().into_iter().enumerate().map(|(place, call)| {
        let function = json!({"name": call.name, "arguments": call.valid_arguments()});
        let mut fields = message["tool_calls"][place].as_object().cloned().unwrap_or_default();
        fields.extend([
            ("id".into(), json!(call.id)),
            ("type".into(), json!("function")),
            ("function".into(), function),
        ]);
        Value::Object(fields)
    });
    let calls: Vec<_> = calls.collect();
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}

pub(super) fn text(message: &Value) -> String {
    [string(&message["content"]), string(&message["refusal"])].concat()
}

pub(super) fn calls(message: &Value) -> impl Iterator<Item = Call> {
    list(&message["tool_calls"]).map(|call| Call {
        id: string(&call["id"]).into(),
        name: string(&call["function"]["name"]).into(),
        arguments: string(&call["function"]["arguments"]).into(),
    })
}

/// Reads a chunk or a whole reply.
pub(super) fn read(reader: &mut Reader<'_>, chunk: &Value) {
    reader.tokens =
        total(&chunk["usage"], &["prompt_tokens", "completion_tokens"]).or(reader.tokens);
    let choice = &chunk["choices"][0];
    if let Some(reason) = choice["finish_reason"].as_str().filter(|reason| !reason.is_empty()) {
        reader.stop =
            reader.stop.filter(|stop| *stop != Stop::Complete).or(Some(Stop::named(reason)));
    }
    let Some(mut delta) = choice["delta"].as_object().or(choice["message"].as_object()).cloned()
    else {
        return;
    };
    // Some servers send the same thought under both names.
    let thoughts =
        ["reasoning_content", "reasoning"].map(|field| delta.get(field).map_or("", string));
    reader.think(thoughts.into_iter().find(|thought| !thought.is_empty()).unwrap_or_default());
    if let Some(parts) = delta.get_mut("content").filter(|content| content.is_array()) {
        *parts = list(parts).map(|part| string(&part["text"])).collect::<String>().into();
    }
    for field in ["content", "refusal"] {
        reader.say(delta.get(field).map_or("", string));
    }

    if reader.items.is_empty() {
        reader.items.push(json!({"role": "assistant", "content": null}));
    }
    let message = &mut reader.items[0];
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
    let mut calls = match message["tool_calls"].take() {
        Value::Array(calls) => calls,
        _ => Vec::new(),
    };
    let (id, name) = (string(&fragment["id"]), string(&fragment["function"]["name"]));
    let latest = calls.iter().rposition(|call| match &fragment["index"] {
        Value::Null => id.is_empty() || call["id"] == id,
        index => call["index"] == *index,
    });
    // Servers that give every call the index 0, or none, begin each with its name.
    let begins_another = |call: &Value| {
        let arguments = &call["function"]["arguments"];
        let whole =
            || arguments.is_object() || serde_json::from_str::<Value>(string(arguments)).is_ok();
        let brings_arguments =
            fragment["function"]["arguments"].as_str().is_none_or(|text| !text.is_empty())
                && !fragment["function"]["arguments"].is_null();
        let other_id = !id.is_empty() && !string(&call["id"]).is_empty() && call["id"] != id;
        !name.is_empty() && (other_id || ((brings_arguments || call["id"] != id) && whole()))
    };
    let place = latest.filter(|place| !begins_another(&calls[*place])).unwrap_or_else(|| {
        calls.push(json!({"type": "function", "function": {}}));
        calls.len() - 1
    });
    if !string(&calls[place]["id"]).is_empty() {
        fields.remove("id");
    }
    fields.remove("type");
    merge(&mut calls[place], fields);
    message["tool_calls"] = calls.into();
}

/// Adds a delta to an object, whether or not its fields are known.
fn merge(object: &mut Value, delta: Map<String, Value>) {
    for (field, more) in delta.into_iter().filter(|(_, more)| !more.is_null()) {
        let streamed = STREAMED.contains(&field.as_str());
        match (&mut object[field], more) {
            (value @ Value::String(_), Value::String(more)) => {
                if streamed || *value != more {
                    append(value, &more);
                }
            }
            (value @ Value::Object(_), Value::Object(more)) => merge(value, more),
            (Value::Array(parts), Value::Array(more)) => {
                more.into_iter().for_each(|part| add_part(parts, part))
            }
            (value, more) => {
                if more != "" || value.is_null() {
                    *value = more;
                }
            }
        }
    }
}

/// OpenRouter and LiteLLM stream a block of reasoning as many small ones. Only the whole is signed.
fn add_part(parts: &mut Vec<Value>, part: Value) {
    let is_text =
        |part: &Value| ["text", "thinking", "summary"].iter().any(|field| part[field].is_string());
    let goes_on = |last: &&mut Value| {
        is_text(last)
            && string(&last["signature"]).is_empty()
            && last["type"] == part["type"]
            && last["index"] == part["index"]
    };
    match (parts.last_mut().filter(goes_on), part) {
        (Some(last), Value::Object(more)) => merge(last, more),
        (_, part) => parts.push(part),
    }
}

pub(super) fn tidy(message: &mut Value, stop: Stop) {
    for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(fields) = call.as_object_mut() {
            fields.remove("index");
        }
        ensure_id(&mut call["id"]);
        ensure_text(&mut call["function"]["arguments"], stop);
    }
}
