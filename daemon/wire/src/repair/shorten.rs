//! Shortens a conversation that no compaction can: the request for the summary itself, and one
//! that has a text which is too long for the window.

use std::collections::HashMap;

use serde_json::Value;

use super::body::{Body, is_system, key};
use crate::json::as_str;

const GAP: &str = "\n[A part is left out here, because it did not fit the context window.]\n";
/// The end of a request for a summary says how to write it, and is kept.
const INSTRUCTIONS: usize = 8 << 10;
/// No text is cut to less than this.
const SHORTEST: usize = 500;
/// The longest label of a text. It comes from the request, and each text of a message has a copy.
const MAX_LABEL: usize = 32;
/// The fields that hold what was said, in the order in which it is read.
const SAID: [&str; 14] = [
    "text",
    "content",
    "output",
    "error",
    "parts",
    "functionResponse",
    "response",
    "tool_calls",
    "function",
    "functionCall",
    "name",
    "arguments",
    "input",
    "args",
];
/// How many of those come before the fields of a call, which are never cut.
const CUTTABLE: usize = 7;

/// A text of about `size` bytes. Its end is more recent than its beginning, and gets more of them.
fn without_middle(text: &str, size: usize) -> String {
    if text.len() <= size {
        return text.into();
    }
    let head = &text[..text.floor_char_boundary(size / 4)];
    format!("{head}{GAP}{}", &text[text.ceil_char_boundary(text.len() - size / 4 * 3)..])
}

/// Makes a request for a summary one message without tools, in which the conversation has at most
/// about `size` bytes. Unlike a list of calls and results, a text is valid wherever it is cut.
/// Returns the bytes that the conversation has now.
pub(super) fn flatten(body: &mut Body<'_>, size: usize) -> usize {
    let first = body.items().position(|item| !is_system(item)).unwrap_or(usize::MAX);
    let mut pieces = Vec::new();
    body.edit(|index, item| {
        if index < first {
            return false;
        }
        let item = item.take();
        if !is_system(&item) {
            collect(&item, "", &mut pieces);
        }
        true
    });
    let (_, last) = pieces.pop().unwrap_or_default();
    let (rest, instructions) =
        last.split_at(last.floor_char_boundary(last.len().saturating_sub(INSTRUCTIONS)));
    let whole = pieces.iter().map(|(_, text)| text.len()).sum::<usize>() + rest.len();
    // One long result must not take the room of everything else.
    let each = if whole > size { (size / 8).max(SHORTEST) } else { usize::MAX };
    let line =
        |(label, text): &(String, String)| format!("[{label}] {}\n\n", without_middle(text, each));
    let conversation = pieces.iter().map(line).collect::<String>() + rest;
    let text = without_middle(&conversation, size) + instructions;
    body.push((body.wire.format().user_message)(&text));
    for name in ["tools", "tool_choice", "parallel_tool_calls", "toolConfig"] {
        body.remove(name);
    }
    conversation.len().min(size)
}

/// Gathers the texts in a part of a conversation, each with who or what it came from.
fn collect(part: &Value, label: &str, pieces: &mut Vec<(String, String)>) {
    let kind = as_str(&part["type"]);
    let is_tool = ["call", "tool", "function"].iter().any(|word| kind.contains(word));
    let label = part["role"].as_str().unwrap_or(if is_tool { kind } else { label });
    let label = &label[..label.floor_char_boundary(MAX_LABEL)];
    match part {
        Value::String(text) if !text.is_empty() => pieces.push((label.into(), text.clone())),
        Value::Array(parts) => parts.iter().for_each(|part| collect(part, label, pieces)),
        Value::Object(_) if kind != "reasoning" => {
            for name in SAID {
                match &part[name] {
                    input @ Value::Object(_) if matches!(name, "input" | "args") => {
                        pieces.push((label.into(), input.to_string()));
                    }
                    inner => collect(inner, label, pieces),
                }
            }
        }
        _ => {}
    }
}

/// The long texts that are cut, each with its new size.
#[derive(Default)]
pub(super) struct CutTexts(HashMap<u64, usize>);

impl CutTexts {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Cuts the longest texts to a third, if that makes a difference. The latest prompt stays whole.
    pub fn learn(&mut self, body: &mut Body<'_>, sent: usize) -> Option<String> {
        let mut texts = Vec::new();
        edit_texts(body, |text| {
            let key = key(&*text);
            texts.push((key, self.0.get(&key).copied().unwrap_or(text.len())));
            false
        });
        let size = (texts.iter().map(|(_, size)| size).max()? / 3).max(SHORTEST);
        texts.retain(|(_, now)| *now > size);
        let saved: usize = texts.iter().map(|(_, now)| now - size).sum();
        (saved > sent / 16).then(|| {
            self.0.extend(texts.iter().map(|(key, _)| (*key, size)));
            format!("the longest earlier messages and results are cut to {size} bytes")
        })
    }

    pub fn apply(&self, body: &mut Body<'_>) {
        if !self.is_empty() {
            edit_texts(body, |text| {
                let size = self.0.get(&key(&*text));
                size.map(|size| *text = without_middle(text, *size)).is_some()
            });
        }
    }
}

/// Passes `change` each text but those of the system and the latest prompt.
fn edit_texts(body: &mut Body<'_>, mut change: impl FnMut(&mut String) -> bool) {
    let prompt_in = |item: &Value| match item.get("parts").unwrap_or(&item["content"]) {
        _ if item["role"] != "user" => None,
        Value::Array(parts) => {
            parts.iter().rev().find_map(|it| it["text"].as_str().map(str::as_ptr))
        }
        text => text.as_str().map(str::as_ptr),
    };
    // An earlier prompt may have the same words, so it is known by its address.
    let prompt = body.items().rev().find_map(prompt_in);
    let mut change = |text: &mut String| Some(text.as_ptr()) != prompt && change(text);
    body.edit(|_, item| !is_system(item) && edit_in(item, &mut change));
}

fn edit_in(part: &mut Value, change: &mut dyn FnMut(&mut String) -> bool) -> bool {
    let mut changed = false;
    match part {
        Value::String(text) => changed = change(text),
        Value::Array(parts) => parts.iter_mut().for_each(|part| changed |= edit_in(part, change)),
        _ => {
            for name in &SAID[..CUTTABLE] {
                changed |= part.get_mut(name).is_some_and(|inner| edit_in(inner, change));
            }
        }
    }
    changed
}
