//! What the model has sent, and therefore accepts when it comes back.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Value, json};

use super::fields::{items, text};
use crate::model::Wire;
use crate::model::vendor::Name;

/// The memory of one model.
#[derive(Default)]
pub(super) struct Issued {
    /// Each use of a signature, or of encrypted reasoning. Scripts repeat theirs.
    seals: HashMap<String, Vec<Seal>>,
    /// The types of the items and blocks in replies, which a script may have made up.
    types: HashSet<String>,
    /// The ids of the Chat calls that came with no reasoning and no signature.
    bare_calls: HashSet<String>,
}

/// What a signature stands for.
pub(super) struct Seal {
    /// With none, it holds in every format.
    wire: Option<Wire>,
    pub text: String,
    /// With none, it holds in every conversation.
    pub prefix: Option<Prefix>,
}

/// What came before a thinking block, without what Anthropic does not compare.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Prefix {
    pub system: u64,
    pub tools: u64,
    pub messages: u64,
    /// The signature of the thinking block before this one.
    pub thinking: Option<String>,
}

impl Issued {
    pub fn note(&mut self, wire: Wire, request: &Value, reply: &Value) {
        let message = &reply["choices"][0]["message"];
        let gemini = &reply["candidates"][0]["content"]["parts"];
        let parts = [&reply["output"], &reply["content"], &message["reasoning_details"], gemini];
        let calls = items(&message["tool_calls"]);
        let mut prefix = (wire == Wire::Messages && Name::of(request).binds_thinking())
            .then(|| Prefix::of(request, items(&request["messages"]).len()));
        for part in parts.into_iter().flat_map(items).chain(calls) {
            self.types.insert(text(&part["type"]).to_owned());
            let Some(sealed) = seal_of(part) else { continue };
            let text = text(&part["thinking"]).to_owned();
            let seal = Seal { wire: Some(wire), text, prefix: prefix.clone() };
            self.seals.entry(sealed.to_owned()).or_default().push(seal);
            if let Some(prefix) = &mut prefix {
                prefix.thinking = Some(sealed.to_owned());
            }
        }
        let has = |field: &str| !message[field].is_null();
        let signed = calls.iter().any(|call| seal_of(call).is_some());
        if !signed && !has("reasoning_content") && !has("reasoning_details") {
            self.bare_calls.extend(calls.iter().map(|call| text(&call["id"]).to_owned()));
        }
    }

    pub fn accept(&mut self, text: &str, sealed: &str) {
        let seal = Seal { wire: None, text: text.to_owned(), prefix: None };
        self.seals.entry(sealed.to_owned()).or_default().push(seal);
    }

    pub fn seals(&self, wire: Wire, sealed: &str) -> Vec<&Seal> {
        let seals = self.seals.get(sealed).into_iter().flatten();
        seals.filter(|seal| seal.wire.is_none_or(|own| own == wire)).collect()
    }

    pub fn has_type(&self, kind: &Value) -> bool {
        kind.as_str().is_some_and(|kind| self.types.contains(kind))
    }

    pub fn is_bare(&self, call: &Value) -> bool {
        self.bare_calls.contains(text(&call["id"]))
    }
}

/// The signature or the encrypted reasoning of a block, an item, a detail or a call.
pub(super) fn seal_of(part: &Value) -> Option<&str> {
    let seal = match text(&part["type"]) {
        "thinking" | "reasoning.text" => &part["signature"],
        "redacted_thinking" | "reasoning.encrypted" => &part["data"],
        "reasoning" | "compaction" => &part["encrypted_content"],
        "" if part["thoughtSignature"].is_string() => &part["thoughtSignature"],
        _ => &part["extra_content"]["google"]["thought_signature"],
    };
    seal.as_str()
}

pub(super) fn is_thinking(block: &Value) -> bool {
    block["type"] == "thinking" || block["type"] == "redacted_thinking"
}

impl Prefix {
    /// Of a Messages request, up to the message at `end`.
    pub fn of(request: &Value, end: usize) -> Self {
        let mut system = blocks(&request["system"]);
        // Claude Code's first block is a header for Anthropic, and no part of the prompt.
        system.retain(|block| !text(&block["text"]).starts_with("x-anthropic-billing-header"));
        let mut tools = blocks(&request["tools"]);
        tools.retain(|tool| tool["defer_loading"] != true);
        tools.sort_by(|a, b| text(&a["name"]).cmp(text(&b["name"])));
        let (mut said, mut thinking) = (Vec::new(), None);
        for message in &items(&request["messages"])[..end] {
            for block in blocks(&message["content"]) {
                if is_thinking(&block) {
                    thinking = seal_of(&block).map(str::to_owned);
                } else {
                    said.push(json!([message["role"], block]));
                }
            }
        }
        Self { system: digest(&system), tools: digest(&tools), messages: digest(&said), thinking }
    }
}

/// Content as a list of blocks without cache marks, whether or not it is given as a string.
fn blocks(content: &Value) -> Vec<Value> {
    if content.is_string() {
        return vec![json!({"type": "text", "text": content})];
    }
    let mut all = items(content).to_vec();
    for block in all.iter_mut().filter_map(Value::as_object_mut) {
        block.retain(|name, value| name != "cache_control" && !value.is_null());
        if let Some(content) = block.get_mut("content").filter(|content| !content.is_object()) {
            *content = blocks(content).into();
        }
    }
    all
}

fn digest(values: &[Value]) -> u64 {
    let mut hasher = DefaultHasher::new();
    values.hash(&mut hasher);
    hasher.finish()
}
