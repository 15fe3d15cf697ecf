//! A request's body, open for changes. What is not changed keeps its bytes.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use bytes::Bytes;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::Wire;
use crate::json::as_str;

/// The top-level fields of a request as JSON text, and its conversation parsed.
pub(super) struct Body<'a> {
    pub wire: Wire,
    fields: BTreeMap<String, Cow<'a, str>>,
    /// Each with its text, until it changes. One that is null is left out.
    items: Vec<(Value, Option<&'a str>)>,
}

impl<'a> Body<'a> {
    pub fn parse(wire: Wire, bytes: &'a [u8]) -> Option<Self> {
        let mut fields: BTreeMap<String, &RawValue> = serde_json::from_slice(bytes).ok()?;
        let key = wire.format().history_key;
        let list = fields.get(key).and_then(|list| serde_json::from_str(list.get()).ok());
        let list: Vec<&RawValue> = list.unwrap_or_default();
        if !list.is_empty() {
            fields.remove(key);
        }
        let item =
            |raw: &'a RawValue| Some((serde_json::from_str(raw.get()).ok()?, Some(raw.get())));
        let items = list.into_iter().map(item).collect::<Option<_>>()?;
        let fields = fields.into_iter().map(|(name, raw)| (name, raw.get().into())).collect();
        Some(Self { wire, fields, items })
    }

    pub fn get(&self, name: &str) -> Value {
        self.fields.get(name).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    pub fn set(&mut self, name: &str, value: &Value) {
        self.fields.insert(name.into(), value.to_string().into());
    }

    pub fn remove(&mut self, name: &str) {
        self.fields.remove(name);
    }

    /// Claude Code's `context_management` is refused without thinking.
    pub fn remove_thinking(&mut self) {
        self.remove("thinking");
        self.remove("context_management");
    }

    pub fn items(&self) -> impl DoubleEndedIterator<Item = &Value> + ExactSizeIterator {
        self.items.iter().map(|(json, _)| json)
    }

    /// Passes each item with its index to `change`, which says whether it changed it. Returns
    /// whether it changed any.
    pub fn edit(&mut self, mut change: impl FnMut(usize, &mut Value) -> bool) -> bool {
        let mut changed = false;
        for (index, (json, text)) in self.items.iter_mut().enumerate() {
            if change(index, json) {
                (*text, changed) = (None, true);
            }
        }
        changed
    }

    /// Puts an item between each two that `needs` it, and says whether there were any.
    pub fn insert_between(&mut self, needs: impl Fn(&Value, &Value) -> bool, item: &Value) -> bool {
        let mut changed = false;
        for next in std::mem::take(&mut self.items).into_iter().filter(|it| !it.0.is_null()) {
            if self.items.last().is_some_and(|last| needs(&last.0, &next.0)) {
                self.push(item.clone());
                changed = true;
            }
            self.items.push(next);
        }
        changed
    }

    pub fn push(&mut self, item: Value) {
        self.items.push((item, None));
    }

    /// The index of the last item that the model made.
    pub fn last_reply(&self) -> Option<usize> {
        self.items().rposition(is_reply)
    }

    fn item_texts(&self) -> impl Iterator<Item = Cow<'a, str>> {
        let kept = self.items.iter().filter(|(json, _)| !json.is_null());
        kept.map(|(json, text)| text.map_or_else(|| json.to_string().into(), Cow::from))
    }

    /// About how many bytes it has.
    pub fn size(&self) -> usize {
        let fields = self.fields.values().map(|text| text.len());
        fields.chain(self.item_texts().map(|text| text.len())).sum()
    }

    pub fn write(mut self) -> Bytes {
        if !self.items.is_empty() {
            let list = format!("[{}]", self.item_texts().collect::<Vec<_>>().join(","));
            self.fields.insert(self.wire.format().history_key.into(), list.into());
        }
        let mut out = String::from("{");
        for (name, text) in &self.fields {
            let comma = if out.len() > 1 { "," } else { "" };
            out.extend([comma, &Value::from(name.as_str()).to_string(), ":", text]);
        }
        (out + "}").into()
    }
}

/// Whether the model made an item.
pub(super) fn is_reply(item: &Value) -> bool {
    let kind = as_str(&item["type"]);
    matches!(as_str(&item["role"]), "assistant" | "model")
        || kind == "reasoning"
        || kind.ends_with("_call")
}

pub(super) fn is_system(item: &Value) -> bool {
    matches!(as_str(&item["role"]), "system" | "developer")
}

/// What a part of a conversation is remembered by. A collision only repairs one part too many.
pub(super) fn key(part: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    part.hash(&mut hasher);
    hasher.finish()
}
