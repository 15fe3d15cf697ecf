//! Leaves out reasoning that a provider no longer accepts. It is signed or encrypted for one key,
//! one model, and with newer models for all that came before it.

use std::collections::HashSet;

use serde_json::Value;

use super::body::{Body, is_reply, key};
use super::refusal::Refusal;
use crate::formats::chat::mark_unsigned;
use crate::formats::gemini::history::parts_mut;
use crate::formats::gemini::{CALL, SIGNATURE, UNSIGNED};
use crate::json::{as_str, list};

/// The fields in which a Chat message has signed reasoning.
const SIGNED: [&str; 2] = ["reasoning_details", "thinking_blocks"];
const GOOGLE: [&str; 2] = ["thought_signature", "thought signature"];
const REFUSED: [&str; 9] = [
    "`thinking` block",
    "`redacted_thinking` block",
    "thinking block",
    "thinking.signature",
    "encrypted_content",
    "encrypted content",
    "required following item",
    "required 'reasoning' item",
    "item with id",
];

/// The replies whose reasoning is left out. Those that come later keep theirs.
#[derive(Default)]
pub(super) struct StaleReasoning {
    replies: HashSet<u64>,
    /// Whether the provider wants a signature on every call.
    signs_calls: bool,
    /// The reply that an older Claude will not go on from with thinking, because it has none.
    unthinking: Option<u64>,
}

impl StaleReasoning {
    pub fn is_empty(&self) -> bool {
        self.replies.is_empty() && self.unthinking.is_none()
    }

    pub fn len(&self) -> usize {
        self.replies.len()
    }

    /// `is_repeat` says that this call has had this repair before.
    pub fn learn(&mut self, body: &Body<'_>, refusal: &Refusal, is_repeat: bool) -> Option<String> {
        if refusal.says(&["expected `thinking`", "must start with a thinking block"]) {
            let reply = body.items().rfind(|item| is_reply(item)).map(reply_key)?;
            let is_new = self.unthinking.replace(reply) != Some(reply);
            return is_new.then(|| "thinking is off until the next prompt".into());
        }
        let is_google = refusal.says(&GOOGLE);
        if !is_google && !refusal.says(&REFUSED) {
            return None;
        }
        self.signs_calls |= is_google;
        // What comes before the first bad block is valid, and is in the provider's cache.
        let named = refusal.item().filter(|_| !is_repeat).unwrap_or(0);
        let before = self.replies.len();
        for first in [named, 0] {
            let replies = body.items().skip(first).filter(|item| is_reply(item));
            let changed = replies.filter(|reply| strip(&mut (*reply).clone(), self.signs_calls));
            self.replies.extend(changed.map(reply_key));
            if self.replies.len() > before {
                return Some("the model's earlier reasoning is left out".into());
            }
        }
        None
    }

    pub fn apply(&self, body: &mut Body<'_>) {
        if self.is_empty() {
            return;
        }
        if body.items().any(|item| is_reply(item) && Some(reply_key(item)) == self.unthinking) {
            body.remove_thinking();
        }
        body.edit(|_, item| {
            is_reply(item)
                && self.replies.contains(&reply_key(item))
                && strip(item, self.signs_calls)
        });
    }
}

/// A runtime moves its cache marks from one request to the next, so only signatures and ids count.
fn reply_key(reply: &Value) -> u64 {
    let lists = ["content", "tool_calls", "parts"].into_iter().chain(SIGNED);
    let parts = lists.flat_map(|name| list(&reply[name])).chain([reply]);
    let marks = parts.flat_map(|part| {
        ["id", "signature", "data", "encrypted_content", SIGNATURE].map(|name| as_str(&part[name]))
    });
    key(marks.collect::<String>())
}

/// Takes the signature out of one of Gemini's parts, and says whether that changed it.
fn strip_part(part: &mut Value) -> bool {
    if part[CALL].is_null() {
        return part.as_object_mut().and_then(|fields| fields.remove(SIGNATURE)).is_some();
    }
    std::mem::replace(&mut part[SIGNATURE], UNSIGNED.into()) != UNSIGNED
}

/// Takes the reasoning out of a reply, and says whether that changed it.
fn strip(reply: &mut Value, signs_calls: bool) -> bool {
    if reply["type"] == "reasoning" {
        *reply = Value::Null;
        return true;
    }
    if reply["parts"].is_array() {
        return parts_mut(reply).map(strip_part).filter(|changed| *changed).count() > 0;
    }
    let Some(fields) = reply.as_object_mut() else { return false };
    // OpenAI finds by an item's id that reasoning belongs before it.
    let mut changed = fields.remove("id").is_some();
    for name in SIGNED {
        changed |= fields.remove(name).is_some();
    }
    let calls = fields.get_mut("tool_calls").and_then(Value::as_array_mut).filter(|_| signs_calls);
    for call in calls.into_iter().flatten().filter(|call| call.is_object()) {
        mark_unsigned(call);
        changed = true;
    }
    let has_calls = fields.contains_key("tool_calls");
    if let Some(Value::Array(blocks)) = fields.get_mut("content") {
        let before = blocks.len();
        blocks.retain(|block| !matches!(as_str(&block["type"]), "thinking" | "redacted_thinking"));
        changed |= blocks.len() < before;
        if blocks.is_empty() && !has_calls {
            *reply = Value::Null;
        }
    }
    changed
}
