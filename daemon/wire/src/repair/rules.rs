//! Makes a request follow the rules that only some servers have. A history breaks them if another
//! model wrote it, or if a reply had only reasoning.

use serde_json::{Value, json};

use super::body::{Body, is_system};
use super::refusal::Refusal;
use crate::Wire;
use crate::family::Family;
use crate::formats::chat::{AFTER_RESULTS, REASONING_KEYS};
use crate::json::{as_str, list};
use crate::translate::{digest, takes_id};

const NOTHING: &str = "(empty)";
const EMPTY: [&str; 7] = [
    "content or tool_calls",
    "'content' or 'tool_calls'",
    "empty",
    "is blank",
    "non-whitespace text",
    "expected a string, got null",
    "cannot be `thinking`",
];
const IDS: [&str; 5] = ["tool call id", "tool_use.id", "tool_use_id", "].id'", "].call_id'"];
const BAD_ID: [&str; 3] = ["length of 9", "match pattern", "too long"];
const REASONING: [&str; 4] =
    ["reasoning_content", "reasoning_details", "'reasoning'", "\"reasoning\""];
const UNKNOWN: [&str; 4] = ["unsupported", "not permitted", "unknown field", "unrecognized"];

/// One thing that a server demands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Rule {
    NoEmptyMessages,
    ShortIds,
    ReplyAfterResults,
    ReasoningField,
    NoReasoningFields,
    NoEffortWithTools,
}

impl Rule {
    /// In the order in which they are applied.
    pub const ALL: [Self; 6] = [
        Self::NoEmptyMessages,
        Self::ShortIds,
        Self::ReplyAfterResults,
        Self::ReasoningField,
        Self::NoReasoningFields,
        Self::NoEffortWithTools,
    ];

    /// The words can be loose, because a rule is taken up only if the request breaks it.
    pub fn is_named_in(self, refusal: &Refusal) -> bool {
        match self {
            Self::NoEmptyMessages => refusal.says(&EMPTY),
            Self::ShortIds => refusal.says(&IDS) && refusal.says(&BAD_ID),
            Self::ReplyAfterResults => refusal.says(&["role 'user' after role 'tool'"]),
            Self::ReasoningField => {
                refusal.says(&["reasoning_content"]) && refusal.says(&["passed back", "missing"])
            }
            Self::NoReasoningFields => refusal.says(&REASONING) && refusal.says(&UNKNOWN),
            Self::NoEffortWithTools => refusal.wants_responses(),
        }
    }

    pub fn change(self) -> &'static str {
        match self {
            Self::NoEmptyMessages => "empty messages are filled in",
            Self::ShortIds => "the ids of earlier tool calls are replaced",
            Self::ReplyAfterResults => "a reply is put between tool results and the next prompt",
            Self::ReasoningField => "earlier replies get an empty reasoning_content",
            Self::NoReasoningFields => "the model's earlier reasoning is left out",
            Self::NoEffortWithTools => {
                "reasoning is turned off (to keep it, set wire = \"responses\" for a provider that \
                 serves that format)"
            }
        }
    }

    /// Says whether that changed the request.
    pub fn apply(self, body: &mut Body<'_>) -> bool {
        match (self, body.wire) {
            (Self::ShortIds, _) => body.edit(|_, item| shorten_ids(item)),
            (Self::NoEmptyMessages, Wire::Chat | Wire::Messages) => {
                let count = body.items().len();
                body.edit(|index, message| fill(message, index + 1 == count))
            }
            (_, Wire::Responses | Wire::Messages | Wire::Gemini) => false,
            (Self::ReplyAfterResults, _) => body.insert_between(
                |before, after| before["role"] == "tool" && after["role"] == "user",
                &json!({"role": "assistant", "content": AFTER_RESULTS}),
            ),
            (Self::ReasoningField, _) => body.edit(|_, message| {
                let lacks =
                    message["role"] == "assistant" && !message["reasoning_content"].is_string();
                lacks.then(|| message["reasoning_content"] = json!("")).is_some()
            }),
            (Self::NoReasoningFields, _) => body.edit(|_, message| {
                let Some(fields) = message.as_object_mut() else { return false };
                REASONING_KEYS.iter().filter_map(|key| fields.remove(*key)).count() > 0
            }),
            (Self::NoEffortWithTools, _) => {
                let breaks = body.get("tools").is_array() && body.get("reasoning_effort") != "none";
                breaks.then(|| body.set("reasoning_effort", &json!("none"))).is_some()
            }
        }
    }
}

/// Gives calls and results ids that every model takes. Mistral's rule is the narrowest.
fn shorten_ids(part: &mut Value) -> bool {
    let shorten = |id: Option<&mut Value>| match id {
        Some(Value::String(id)) if !takes_id(Wire::Chat, Family::Mistral, id) => {
            *id = digest(id);
            true
        }
        _ => false,
    };
    let is_call = part["type"] == "tool_use" || part["function"].is_object();
    let mut changed = is_call && shorten(part.get_mut("id"));
    for name in ["tool_call_id", "tool_use_id", "call_id"] {
        changed |= shorten(part.get_mut(name));
    }
    for name in ["tool_calls", "content"] {
        for inner in part.get_mut(name).and_then(Value::as_array_mut).into_iter().flatten() {
            changed |= shorten_ids(inner);
        }
    }
    changed
}

/// An empty message gets a text and stays, because some servers want the roles to alternate. As the
/// last, a reply would be one to go on with, so it is left out.
fn fill(message: &mut Value, is_last: bool) -> bool {
    if !message.is_object() || is_system(message) {
        return false;
    }
    let changed = drop_blank_texts(message);
    let content = &message["content"];
    let says_something = match list(content).last() {
        Some(block) => !matches!(as_str(&block["type"]), "thinking" | "redacted_thinking"),
        None => !as_str(content).trim().is_empty(),
    };
    if list(&message["tool_calls"]).next().is_some() {
        if changed && *content == json!([]) {
            message["content"] = Value::Null;
        }
        return changed;
    }
    if says_something {
        return changed;
    }
    match &mut message["content"] {
        Value::Array(blocks) => blocks.push(json!({"type": "text", "text": NOTHING})),
        content => *content = json!(NOTHING),
    }
    message.as_object_mut().and_then(|fields| fields.remove("tool_calls"));
    if is_last && message["role"] == "assistant" {
        *message = Value::Null;
    }
    true
}

fn drop_blank_texts(part: &mut Value) -> bool {
    let Some(Value::Array(blocks)) = part.get_mut("content") else { return false };
    let before = blocks.len();
    blocks.retain(|block| block["type"] != "text" || !as_str(&block["text"]).trim().is_empty());
    let mut changed = blocks.len() < before;
    blocks.iter_mut().for_each(|block| changed |= drop_blank_texts(block));
    changed
}
