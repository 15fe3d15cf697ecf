//! Held replies in OpenAI Chat Completions.

use serde_json::{Value, json};

use super::{Content, Draft, Held, NativeCall, Stream};
use crate::json::{arguments, list, string};

const TEXT_KEYS: [&str; 2] = ["content", "refusal"];

/// A call, and the fields beside it that a provider wants back, such as a signature.
struct Gathered {
    index: Value,
    call: NativeCall,
    fields: serde_json::Map<String, Value>,
}

fn choices(frames: &[Held]) -> impl Iterator<Item = &Value> {
    frames.iter().flat_map(|frame| list(&frame.json["choices"]))
}

/// Some providers leave the index out, and some give every call the same one.
fn gather(frames: &[Held]) -> Vec<Gathered> {
    let mut calls: Vec<Gathered> = Vec::new();
    for piece in choices(frames).flat_map(|choice| list(&choice["delta"]["tool_calls"])) {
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
    calls
}

pub(super) fn read(frames: &[Held]) -> Result<Content, String> {
    let mut text = String::new();
    for choice in choices(frames) {
        let (delta, message) = (&choice["delta"], &choice["message"]);
        let is_list = delta["tool_calls"].is_array() || delta["tool_calls"].is_null();
        let elsewhere =
            [&delta["function_call"], &message["function_call"], &message["tool_calls"][0]];
        if !is_list || elsewhere.iter().any(|call| !call.is_null()) {
            return Err("it has a tool call in a form that is not known".into());
        }
        text.extend(
            TEXT_KEYS.iter().flat_map(|key| [arguments(&delta[key]), arguments(&message[key])]),
        );
    }
    Ok(Content { calls: gather(frames).into_iter().map(|gathered| gathered.call).collect(), text })
}

pub(super) fn write(draft: &Draft, out: &mut Stream) {
    let whole = |(index, (gathered, call)): (usize, (Gathered, &NativeCall))| {
        let mut json = Value::from(gathered.fields);
        json["index"] = json!(index);
        json["type"] = json!("function");
        json["id"] = json!(call.id);
        json["function"] = json!({"name": call.name, "arguments": call.arguments});
        json
    };
    let calls = gather(&draft.frames).into_iter().zip(&draft.calls).enumerate().map(whole);
    let calls: Vec<_> = calls.collect();
    let mut judged = serde_json::Map::new();
    judged.extend(draft.replacement.iter().map(|text| ("content".into(), json!(text))));
    judged.extend((!calls.is_empty()).then(|| ("tool_calls".into(), calls.into())));

    for frame in &draft.frames {
        let mut json = frame.json.clone();
        let mut finish = None;
        for choice in json.get_mut("choices").and_then(Value::as_array_mut).into_iter().flatten() {
            let Some(choice) = choice.as_object_mut() else { continue };
            if let Some(Value::Object(delta)) = choice.get_mut("delta") {
                delta.remove("tool_calls");
                delta.retain(|key, _| draft.replacement.is_none() || !TEXT_KEYS.contains(&&**key));
            }
            if draft.replacement.is_some() {
                choice.retain(|key, _| key != "message" && key != "logprobs");
            }
            let reason = choice.get_mut("finish_reason").filter(|_| !judged.is_empty());
            finish = finish.or(reason.filter(|reason| !string(reason).is_empty()).map(Value::take));
        }
        out.edited(frame, &json);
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

pub(super) fn say(id: &str, model: &str, text: &str, out: &mut Stream) {
    let choices = [
        json!({"index": 0, "delta": {"role": "assistant", "content": text}}),
        json!({"index": 0, "delta": {}, "finish_reason": "stop"}),
    ];
    for choice in choices {
        out.put(&json!({"id": id, "object": "chat.completion.chunk", "model": model, "choices": [choice]}));
    }
    out.bytes.extend(b"data: [DONE]\n\n");
}
