//! The conversation in a request, as calls, results and user messages that can be changed.
//! Whatever is not changed keeps its bytes, and with them the provider's cache.

use std::collections::HashMap;
use std::ops::Range;

use bytes::Bytes;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::draft::{responses_call, responses_item};
use super::wire::is_call;
use super::{NativeCall, Wire};
use crate::json::{arguments, content_text, list, string};

/// How opencode's request for a summary begins. The whole history follows, as text.
const FLATTENED: &str = "Here is the conversation so far:\n\n<conversation>\n";

pub struct History {
    wire: Wire,
    body: Bytes,
    /// Where the list is in the body.
    span: Range<usize>,
    has_tools: bool,
    items: Vec<Item>,
}

struct Item {
    span: Range<usize>,
    json: Value,
    changed: bool,
    /// Messages that go after it.
    added: Vec<Value>,
}

/// An item of the list, and the call or the block in it if it has several.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Place {
    item: usize,
    part: usize,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Entry {
    User(String),
    /// Something other than a call that the model said.
    Reply,
    Call(NativeCall),
    Result {
        id: String,
        text: String,
    },
}

#[derive(Deserialize)]
struct Top<'a> {
    #[serde(borrow)]
    input: Option<&'a RawValue>,
    messages: Option<&'a RawValue>,
    tools: Option<&'a RawValue>,
}

impl<'a> Top<'a> {
    fn list(&self, wire: Wire) -> Option<&'a RawValue> {
        let list = if wire == Wire::Responses { self.input } else { self.messages };
        list.filter(|list| list.get().starts_with('['))
    }
}

fn items_of(list: Option<&RawValue>) -> serde_json::Result<Vec<&RawValue>> {
    serde_json::from_str(list.map_or("[]", RawValue::get))
}

impl History {
    /// The body must have passed the screen, which refuses keys that appear twice.
    pub fn parse(wire: Wire, body: Bytes) -> serde_json::Result<Self> {
        let top: Top<'_> = serde_json::from_slice(&body)?;
        let span_of = |raw: &RawValue| {
            let start = raw.get().as_ptr().addr() - body.as_ptr().addr();
            start..start + raw.get().len()
        };
        let list = top.list(wire);
        let item = |raw: &RawValue| {
            let json = serde_json::from_str(raw.get())?;
            Ok(Item { span: span_of(raw), json, changed: false, added: Vec::new() })
        };
        let items = items_of(list)?.into_iter().map(item).collect::<serde_json::Result<_>>()?;
        let has_tools = top.tools.is_some_and(|tools| tools.get() != "[]");
        let span = list.map_or(0..0, span_of);
        Ok(Self { wire, body, span, has_tools, items })
    }

    pub fn entries(&self) -> Vec<(Place, Entry)> {
        let mut entries = Vec::new();
        for (item, Item { json, .. }) in self.items.iter().enumerate() {
            let parts = entries_of(self.wire, json, content_text).into_iter();
            entries.extend(parts.map(|(part, entry)| (Place { item, part }, entry)));
        }
        entries
    }

    fn edit(&mut self, place: Place) -> &mut Value {
        let item = &mut self.items[place.item];
        item.changed = true;
        &mut item.json
    }

    pub fn set_result(&mut self, place: Place, text: &str) {
        let wire = self.wire;
        let json = self.edit(place);
        match wire {
            _ if !json["role"].is_string() => json["output"] = json!(text),
            Wire::Messages if json["role"] != "tool" => {
                json["content"][place.part]["content"] = json!(text)
            }
            _ => json["content"] = json!(text),
        }
    }

    /// Gives the call at this place another name and other arguments. It keeps its id.
    pub fn set_call(&mut self, place: Place, call: &NativeCall) {
        let input = serde_json::from_str(&call.arguments).ok().filter(Value::is_object);
        let text = if input.is_some() { &call.arguments } else { "{}" };
        let wire = self.wire;
        let json = self.edit(place);
        if !json["role"].is_string() {
            let own = responses_call(json);
            if own.form == call.form {
                *json = responses_item(json, &NativeCall { id: own.id, ..call.clone() });
            }
        } else if wire == Wire::Messages && json["content"].is_array() {
            let block = &mut json["content"][place.part];
            (block["name"], block["input"]) =
                (json!(call.name), input.unwrap_or_else(|| json!({})));
        } else if let Some(made) =
            json.get_mut("tool_calls").and_then(|calls| calls.get_mut(place.part)?.as_object_mut())
        {
            made.insert("function".into(), json!({"name": call.name, "arguments": text}));
        }
    }

    /// Adds a user message after the item at this place.
    pub fn add_user(&mut self, after: Place, text: &str) {
        self.items[after.item].added.push(match self.wire {
            Wire::Responses => {
                json!({"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]})
            }
            Wire::Chat | Wire::Messages => json!({"role": "user", "content": text}),
        });
    }

    /// The message that holds a whole history as text, in a request for a summary.
    pub fn flattened(&mut self) -> Option<&mut String> {
        let item = self.items.last_mut().filter(|_| !self.has_tools)?;
        let text = match item.json.get_mut("content")? {
            Value::Array(parts) => parts.first_mut()?.get_mut("text")?,
            text => text,
        };
        let Value::String(text) = text else { return None };
        item.changed |= text.starts_with(FLATTENED);
        text.starts_with(FLATTENED).then_some(text)
    }

    pub fn into_body(self) -> Bytes {
        if self.items.iter().all(|item| !item.changed && item.added.is_empty()) {
            return self.body;
        }
        let mut body = Vec::with_capacity(self.body.len());
        body.extend_from_slice(&self.body[..self.span.start]);
        for (index, item) in self.items.iter().enumerate() {
            body.push(if index == 0 { b'[' } else { b',' });
            if item.changed {
                body.extend(item.json.to_string().bytes());
            } else {
                body.extend_from_slice(&self.body[item.span.clone()]);
            }
            item.added.iter().for_each(|message| body.extend(format!(",{message}").bytes()));
        }
        body.push(b']');
        body.extend_from_slice(&self.body[self.span.end..]);
        body.into()
    }
}

/// The entries of one item of the list, each with the index of its call or block.
fn entries_of(wire: Wire, json: &Value, result_text: fn(&Value) -> String) -> Vec<(usize, Entry)> {
    let mut entries = Vec::new();
    let mut add = |part, entry| entries.push((part, entry));
    let result =
        |id: &Value, text: &Value| Entry::Result { id: string(id), text: result_text(text) };
    let call = |id: &Value, name: &Value, input: &Value| {
        let (id, name, arguments) = (string(id), string(name), arguments(input));
        Entry::Call(NativeCall { id, name, arguments, ..NativeCall::default() })
    };
    match (json["role"].as_str(), wire) {
        (Some("user" | "assistant"), Wire::Messages) if json["content"].is_array() => {
            for (part, block) in list(&json["content"]).enumerate() {
                add(
                    part,
                    match block["type"].as_str() {
                        Some("tool_use") => call(&block["id"], &block["name"], &block["input"]),
                        Some("tool_result") => result(&block["tool_use_id"], &block["content"]),
                        _ if json["role"] == "user" => Entry::User(string(&block["text"])),
                        _ => Entry::Reply,
                    },
                );
            }
        }
        (Some("user"), _) => add(0, Entry::User(content_text(&json["content"]))),
        (Some("assistant"), _) => {
            add(0, Entry::Reply);
            for (part, made) in list(&json["tool_calls"]).enumerate() {
                let function = &made["function"];
                add(part, call(&made["id"], &function["name"], &function["arguments"]));
            }
        }
        (Some("tool"), _) => add(0, result(&json["tool_call_id"], &json["content"])),
        (None, _) if json.get("output").is_some() => {
            add(0, result(&json["call_id"], &json["output"]));
        }
        (None, _) if is_call(json) && json["call_id"].is_string() => {
            add(0, Entry::Call(responses_call(json)));
        }
        _ => {}
    }
    entries
}

/// The calls of the last reply in a request, with their results.
#[derive(Debug, Default, PartialEq)]
pub struct LastStep {
    /// How many items the whole conversation has.
    pub length: usize,
    pub results: Vec<(NativeCall, String)>,
}

impl LastStep {
    /// Parses only the end of the conversation. A result's text includes its images.
    pub fn parse(wire: Wire, body: &[u8]) -> serde_json::Result<Self> {
        let items = items_of(serde_json::from_slice::<Top<'_>>(body)?.list(wire))?;
        let (mut calls, mut results, mut in_reply) = (Vec::new(), HashMap::new(), false);
        'items: for item in items.iter().rev() {
            let json = serde_json::from_str(item.get())?;
            for (_, entry) in entries_of(wire, &json, with_images).into_iter().rev() {
                match entry {
                    Entry::Result { .. } | Entry::User(_) if in_reply => break 'items,
                    Entry::Result { id, text } => drop(results.insert(id, text)),
                    Entry::User(_) => {}
                    Entry::Reply => in_reply = true,
                    Entry::Call(call) => {
                        in_reply = true;
                        calls.push(call);
                    }
                }
            }
        }
        let answered = |call: NativeCall| results.remove(&call.id).map(|text| (call, text));
        Ok(Self {
            length: items.len(),
            results: calls.into_iter().rev().filter_map(answered).collect(),
        })
    }
}

fn with_images(content: &Value) -> String {
    let images = list(content).filter(|part| !part["text"].is_string());
    images.map(Value::to_string).collect::<String>() + &content_text(content)
}

#[cfg(test)]
mod tests {
    use super::*;

    const BODIES: [(Wire, &str); 3] = [
        (
            Wire::Responses,
            r#"{"z": 1.50, "input": [{"role":"user", "content":"hi"}, {"type":"function_call","call_id":"c","name":"x","arguments":"{}"},
                {"type":"function_call_output","call_id":"c","output":[{"type":"input_text","text":"raw"}]}], "a": 2}"#,
        ),
        (
            Wire::Chat,
            r#"{"z": 1.50, "messages": [{"role":"user", "content":"hi"}, {"role":"assistant","tool_calls":[{"id":"c","function":{"name":"x","arguments":"{}"}}]},
                {"role":"tool","tool_call_id":"c","content":"raw"}], "a": 2}"#,
        ),
        (
            Wire::Messages,
            r#"{"z": 1.50, "messages": [{"role":"user", "content":"hi"}, {"role":"assistant","content":[{"type":"tool_use","id":"c","name":"x","input":{}}]},
                {"role":"user","content":[{"type":"tool_result","tool_use_id":"c","content":"raw"}]}, {"role":"system","content":"s"}], "a": 2}"#,
        ),
    ];

    fn entries(history: &History) -> Vec<(Place, Entry)> {
        history.entries().into_iter().filter(|(_, entry)| *entry != Entry::Reply).collect()
    }

    #[test]
    fn the_last_step_is_read_alike_in_each_format() {
        for (wire, body) in BODIES {
            let step = LastStep::parse(wire, body.as_bytes()).unwrap();
            let [(call, result)] = &step.results[..] else { panic!("{wire:?}") };
            assert_eq!((&*call.name, &*call.arguments, &**result), ("x", "{}", "raw"));
            let answered =
                body.replace(r#"], "a""#, r#", {"role":"assistant","content":"So."}], "a""#);
            assert_eq!(LastStep::parse(wire, answered.as_bytes()).unwrap().results, []);
        }
    }

    #[test]
    fn each_format_is_changed_alike_and_keeps_its_other_bytes() {
        for (wire, body) in BODIES {
            assert_eq!(History::parse(wire, body.into()).unwrap().into_body(), body);
            let mut history = History::parse(wire, body.into()).unwrap();
            let [_, (made, _), (result, before)] = &entries(&history)[..] else {
                panic!("{wire:?}")
            };
            assert_eq!(*before, Entry::Result { id: "c".into(), text: "raw".into() });
            let (name, arguments) = ("y".into(), r#"{"n":1}"#.into());
            let call = NativeCall { id: "other".into(), name, arguments, ..NativeCall::default() };
            history.set_call(*made, &call);
            history.set_result(*result, "marker");
            history.add_user(*result, "more");
            let body = history.into_body();
            let text = String::from_utf8_lossy(&body);
            assert!(
                text.starts_with(r#"{"z": 1.50, "#) && text.ends_with(r#"], "a": 2}"#),
                "{text}"
            );
            assert!(text.contains(r#"{"role":"user", "content":"hi"}"#), "{text}");
            let after = entries(&History::parse(wire, body).unwrap());
            assert_eq!(
                after.into_iter().map(|(_, entry)| entry).collect::<Vec<_>>(),
                [
                    Entry::User("hi".into()),
                    Entry::Call(NativeCall { id: "c".into(), ..call }),
                    Entry::Result { id: "c".into(), text: "marker".into() },
                    Entry::User("more".into()),
                ]
            );
        }
    }
}
