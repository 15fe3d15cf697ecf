//! The conversation in a request, as calls, results and user messages that can be changed.
//! Whatever is not changed keeps its bytes, and with them the provider's cache.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

use bytes::Bytes;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::call::NativeCall;
use crate::json::{content_text, list};
use crate::request::HistoryPart;
use crate::{Format, Wire, gemini};

/// The body of a request, with its conversation parsed.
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

/// Where a part is: an item of the conversation, and the call or the block in it if it has several.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PartIndex {
    item: usize,
    part: usize,
}

/// The top-level fields of a request, unparsed.
type Fields<'a> = HashMap<String, &'a RawValue>;

fn conversation<'a>(fields: &Fields<'a>, wire: Wire) -> Option<&'a RawValue> {
    fields.get(wire.format().history_key).copied().filter(|list| list.get().starts_with('['))
}

fn has_tools(fields: &Fields<'_>) -> bool {
    fields.get("tools").is_some_and(|tools| !matches!(tools.get(), "[]" | "null"))
}

/// The format whose shape an item has. Proxies accept OpenAI's shapes in any format.
fn format_of(item: &Value, wire: Wire) -> &'static Format {
    let mut formats = [wire, Wire::Responses].into_iter().map(Wire::format);
    formats.find(|format| (format.owns)(item)).unwrap_or(Wire::Chat.format())
}

fn items_of(list: Option<&RawValue>) -> serde_json::Result<Vec<&RawValue>> {
    serde_json::from_str(list.map_or("[]", RawValue::get))
}

impl History {
    /// The body must have passed the screen, which refuses keys that appear twice.
    pub fn parse(wire: Wire, body: Bytes) -> serde_json::Result<Self> {
        let fields: Fields<'_> = serde_json::from_slice(&body)?;
        let span_of = |raw: &RawValue| {
            let start = raw.get().as_ptr().addr() - body.as_ptr().addr();
            start..start + raw.get().len()
        };
        let list = conversation(&fields, wire);
        let item = |raw: &RawValue| {
            let json = serde_json::from_str(raw.get())?;
            Ok(Item { span: span_of(raw), json, changed: false, added: Vec::new() })
        };
        let items = items_of(list)?.into_iter().map(item).collect::<serde_json::Result<_>>()?;
        let has_tools = has_tools(&fields);
        let span = list.map_or(0..0, span_of);
        Ok(Self { wire, body, span, has_tools, items })
    }

    pub fn parts(&self) -> Vec<(PartIndex, HistoryPart)> {
        let mut parts = Vec::new();
        for (item, Item { json, .. }) in self.items.iter().enumerate() {
            let own = (format_of(json, self.wire).parts)(json, content_text).into_iter();
            parts.extend(own.map(|(part, found)| (PartIndex { item, part }, found)));
        }
        parts
    }

    fn edit(&mut self, index: PartIndex) -> (&'static Format, &mut Value) {
        let item = &mut self.items[index.item];
        item.changed = true;
        (format_of(&item.json, self.wire), &mut item.json)
    }

    pub fn set_result(&mut self, index: PartIndex, text: &str) {
        let (format, item) = self.edit(index);
        (format.set_result)(item, index.part, text);
    }

    /// Gives a call another name and other arguments. It keeps its id.
    pub fn set_call(&mut self, index: PartIndex, call: &NativeCall) {
        let (format, item) = self.edit(index);
        (format.set_call)(item, index.part, call);
    }

    /// Adds a user message after the item that has this part.
    pub fn add_user(&mut self, after: PartIndex, text: &str) {
        self.items[after.item].added.push((self.wire.format().user_message)(text));
    }

    /// The text of the last message, if it begins with `prefix` and the request has no tools.
    pub fn last_text(&mut self, prefix: &str) -> Option<&mut String> {
        let item = self.items.last_mut().filter(|_| !self.has_tools)?;
        let text = match item.json.get_mut("content")? {
            Value::Array(parts) => parts.first_mut()?.get_mut("text")?,
            text => text,
        };
        let Value::String(text) = text else { return None };
        item.changed |= text.starts_with(prefix);
        text.starts_with(prefix).then_some(text)
    }

    /// Replaces each item for which `revised` gives another, and leaves it out if that is null.
    pub(crate) fn revise(&mut self, revised: impl Fn(&Value) -> Option<Value>) {
        for item in &mut self.items {
            if let Some(json) = revised(&item.json) {
                (item.json, item.changed) = (json, true);
            }
        }
    }

    pub fn into_body(mut self) -> Bytes {
        if self.items.iter().all(|item| !item.changed && item.added.is_empty()) {
            return self.body;
        }
        if self.wire == Wire::Gemini {
            gemini::history::settle(self.items.iter_mut().map(|it| (&mut it.json, it.changed)));
        }
        let mut body = Vec::with_capacity(self.body.len());
        body.extend_from_slice(&self.body[..self.span.start]);
        body.push(b'[');
        let kept = self.items.iter().filter(|item| !(item.changed && item.json.is_null()));
        for (index, item) in kept.enumerate() {
            body.extend((index > 0).then_some(b','));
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

/// The calls of the last reply in a request, with their results.
#[derive(Debug, Default, PartialEq)]
pub struct LastStep {
    /// How many items the whole conversation has.
    pub length: usize,
    pub has_tools: bool,
    pub results: Vec<(NativeCall, String)>,
}

impl LastStep {
    /// Parses only the end of the conversation. A result's text has a digest of each of its images.
    pub fn parse(wire: Wire, body: &[u8]) -> serde_json::Result<Self> {
        let fields = serde_json::from_slice(body)?;
        let items = items_of(conversation(&fields, wire))?;
        let (mut calls, mut results, mut in_reply) = (Vec::new(), HashMap::new(), false);
        'items: for item in items.iter().rev() {
            let json = serde_json::from_str(item.get())?;
            for (_, part) in (format_of(&json, wire).parts)(&json, with_images).into_iter().rev() {
                match part {
                    HistoryPart::Result { .. } | HistoryPart::User(_) if in_reply => break 'items,
                    HistoryPart::Result { id, text } => drop(results.insert(id, text)),
                    HistoryPart::User(_) => {}
                    HistoryPart::Reply => in_reply = true,
                    HistoryPart::Call(call) => {
                        in_reply = true;
                        calls.push(call);
                    }
                }
            }
        }
        let answered = |call: NativeCall| results.remove(&call.id).map(|text| (call, text));
        Ok(Self {
            length: items.len(),
            has_tools: has_tools(&fields),
            results: calls.into_iter().rev().filter_map(answered).collect(),
        })
    }
}

fn with_images(content: &Value) -> String {
    let images = list(content).filter(|part| !part["text"].is_string());
    let named = images.map(|image| {
        let digest = BuildHasherDefault::<DefaultHasher>::default().hash_one(image.to_string());
        format!("[attachment {digest:016x}]\n")
    });
    named.collect::<String>() + &content_text(content)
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

    fn parts(history: &History) -> Vec<(PartIndex, HistoryPart)> {
        history.parts().into_iter().filter(|(_, part)| *part != HistoryPart::Reply).collect()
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
            let [_, (made, _), (result, before)] = &parts(&history)[..] else { panic!("{wire:?}") };
            assert_eq!(*before, HistoryPart::Result { id: "c".into(), text: "raw".into() });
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
            let after = parts(&History::parse(wire, body).unwrap());
            assert_eq!(
                after.into_iter().map(|(_, part)| part).collect::<Vec<_>>(),
                [
                    HistoryPart::User("hi".into()),
                    HistoryPart::Call(NativeCall { id: "c".into(), ..call }),
                    HistoryPart::Result { id: "c".into(), text: "marker".into() },
                    HistoryPart::User("more".into()),
                ]
            );
        }
    }
}
