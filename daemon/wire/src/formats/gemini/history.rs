//! The conversation in a Gemini request.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{CALL, RESULT, SIGNATURE, UNSIGNED, call_in, function_call};
use crate::call::ToolSpec;
use crate::family::Family;
use crate::json::{arguments, as_str, list, string};
use crate::request::{HistoryPart, Image, Message, Reply, Request};
use crate::{ResultText, Wire};

/// The tokens that an effort allows Gemini 2.5, which thinks to a budget.
pub(crate) const BUDGETS: [(&str, u64); 3] = [("low", 1024), ("medium", 8192), ("high", 24_576)];

pub(super) fn write_request(request: &Request<'_>) -> Value {
    let family = Family::of(request.model);
    let (mut contents, mut calls) = (Vec::new(), Vec::new().into_iter());
    for message in request.messages {
        match message {
            Message::Prompt { text, images } => {
                let image = |it: &Image| inline_data(&it.media_type, &it.data);
                let parts = images.iter().map(image).chain([json!({"text": text})]);
                parts.for_each(|part| add_part(&mut contents, "user", part));
            }
            Message::Note { text } => add_part(&mut contents, "user", json!({"text": text})),
            Message::Reply(reply) if reply.is_empty() => {}
            Message::Reply(reply) => {
                calls = reply.calls().into_iter();
                reply_parts(reply).into_iter().for_each(|it| add_part(&mut contents, "model", it));
            }
            Message::Result { id, output, is_error } => {
                let name = calls.next().unwrap_or_default().name;
                add_part(&mut contents, "user", result_part(id, &name, output, *is_error));
            }
        }
    }
    sign_calls(&mut contents, family);
    let tool = |ToolSpec { name, description, input_schema }: &ToolSpec| json!({"name": name, "description": description, "parametersJsonSchema": input_schema});
    let mut config = json!({});
    request.max_output_tokens.into_iter().for_each(|it| config["maxOutputTokens"] = json!(it));
    let effort = request.reasoning_effort.and_then(|effort| family.effort(effort));
    thinking(family, effort, true).into_iter().for_each(|it| config["thinkingConfig"] = it);
    let forbids = request.forbids_tools && !request.tools.is_empty();
    json!({
        "systemInstruction": {"parts": [{"text": request.system}]},
        "contents": contents,
        "tools": [{"functionDeclarations": Value::from_iter(request.tools.iter().map(tool))}],
        "toolConfig": forbids.then(|| json!({"functionCallingConfig": {"mode": "NONE"}})),
        "generationConfig": config,
    })
}

fn reply_parts(reply: &Reply) -> Vec<Value> {
    if reply.wire == Wire::Gemini {
        return reply.items.clone();
    }
    let text = Some(reply.text()).filter(|text| !text.is_empty()).map(|text| json!({"text": text}));
    let calls = reply.calls().into_iter().map(|call| json!({CALL: function_call(&call)}));
    text.into_iter().chain(calls).collect()
}

/// Adds a part to the conversation. The results of a reply's calls need a content of their own.
pub(crate) fn add_part(contents: &mut Vec<Value>, role: &str, part: Value) {
    let goes_on = |last: &&mut Value| {
        last["role"] == role && last["parts"][0][RESULT].is_null() == part[RESULT].is_null()
    };
    match contents.last_mut().filter(goes_on).and_then(|last| last["parts"].as_array_mut()) {
        Some(parts) => parts.push(part),
        None => contents.push(json!({"role": role, "parts": [part]})),
    }
}

pub(crate) fn inline_data(media_type: &str, data: &str) -> Value {
    json!({"inlineData": {"mimeType": media_type, "data": data}})
}

pub(crate) fn result_part(id: &str, name: &str, text: &str, is_error: bool) -> Value {
    let key = if is_error { "error" } else { "output" };
    json!({RESULT: {"id": id, "name": name, "response": {key: text}}})
}

/// From version 3 on, Gemini refuses a reply whose first call has no signature.
pub(crate) fn sign_calls(contents: &mut [Value], family: Family) {
    for content in contents.iter_mut().filter(|_| matches!(family, Family::Gemini((3.., _)))) {
        let first = parts_mut(content).find(|part| !part[CALL].is_null());
        if let Some(part) = first.filter(|part| part[SIGNATURE].is_null()) {
            part[SIGNATURE] = json!(UNSIGNED);
        }
    }
}

/// The field `thinkingConfig`, for a model that is known to take it.
pub(crate) fn thinking(family: Family, effort: Option<&str>, shows: bool) -> Option<Value> {
    let mut config = json!({"includeThoughts": shows});
    match (family, BUDGETS.into_iter().find(|(name, _)| Some(*name) == effort)) {
        (Family::Gemini((3.., _)), Some((name, _))) => config["thinkingLevel"] = json!(name),
        (Family::Gemini((2, 5..)), Some((_, budget))) => config["thinkingBudget"] = json!(budget),
        (Family::Gemini((3.., _) | (2, 5..)), None) if shows => {}
        _ => return None,
    }
    Some(config)
}

pub(crate) fn parts_mut(content: &mut Value) -> impl Iterator<Item = &mut Value> {
    let parts = content.get_mut("parts").and_then(Value::as_array_mut);
    parts.into_iter().flatten().filter(|part| part.is_object())
}

pub(crate) fn is_media(part: &Value) -> bool {
    !(part["inlineData"].is_null() && part["fileData"].is_null())
}

/// All that a result says. The usual one has only the key `output` or `error`.
pub(crate) fn response_text(response: &Value) -> String {
    let Some(fields) = response.as_object() else { return arguments(response) };
    let line = |(key, value): (&String, &Value)| match key.as_str() {
        "output" | "error" if fields.len() == 1 => arguments(value),
        _ => format!("{key}: {}", arguments(value)),
    };
    fields.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// The places of the media outside a result that may be its own. For an older model, its pictures
/// follow it. Gemini CLI puts the audio and video of all results after the last.
fn media_after(content: &Value, index: usize) -> Vec<usize> {
    let later = || list(&content["parts"]).enumerate().skip(index + 1);
    let own = later().take_while(|(_, part)| is_media(part)).count();
    let is_shared = |part: &Value| {
        part["inlineData"]["mimeType"].as_str().is_some_and(|kind| !kind.starts_with("image/"))
    };
    let media = later().filter(|(at, part)| *at <= index + own || is_shared(part));
    media.map(|(at, _)| at).collect()
}

pub(super) fn parts(content: &Value, result_text: ResultText) -> Vec<(usize, HistoryPart)> {
    let part = |(index, part): (usize, &Value)| {
        let result = &part[RESULT];
        let found = if let Some(call) = call_in(part) {
            HistoryPart::Call(call)
        } else if !result.is_null() {
            let following = media_after(content, index).into_iter().map(|at| &content["parts"][at]);
            let media = list(&result["parts"]).chain(following);
            let media = media.map(|part| json!({"type": "image", "source": part}));
            let text = json!({"text": response_text(&result["response"])});
            let text = result_text(&[text].into_iter().chain(media).collect());
            HistoryPart::Result { id: string(&result["id"]), text }
        } else if is_media(part) {
            return None;
        } else if content["role"] == "model" {
            HistoryPart::Reply
        } else {
            HistoryPart::User(string(&part["text"]))
        };
        Some((index, found))
    };
    list(&content["parts"]).enumerate().filter_map(part).collect()
}

/// The result's media become null, so that the other parts keep their places until [`settle`].
pub(super) fn set_result(content: &mut Value, index: usize, text: &str) {
    let media = media_after(content, index);
    let Some(parts) = content["parts"].as_array_mut() else { return };
    let result = &parts[index][RESULT];
    parts[index] = result_part(as_str(&result["id"]), as_str(&result["name"]), text, false);
    media.into_iter().for_each(|at| parts[at] = Value::Null);
}

/// Completes the changes to a conversation, given each content and whether it was changed. A result
/// repeats the name of its call, which may be another now.
pub(crate) fn settle<'a>(contents: impl Iterator<Item = (&'a mut Value, bool)>) {
    let mut names = HashMap::new();
    for (content, is_changed) in contents {
        if let Some(Value::Array(parts)) = content.get_mut("parts").filter(|_| is_changed) {
            parts.retain(|part| !part.is_null());
        }
        for part in parts_mut(content) {
            if part[CALL].is_object() {
                names.insert(string(&part[CALL]["id"]), part[CALL]["name"].clone());
            } else if is_changed
                && part[RESULT].is_object()
                && let Some(name) = names.get(as_str(&part[RESULT]["id"]))
            {
                part[RESULT]["name"] = name.clone();
            }
        }
    }
}
