//! Tells a summary that is not whole, and changes the request so that the next one may be. Every
//! runtime would put it in the place of the conversation, or fail on it each time.

use serde_json::{Value, json};

use super::body::Body;
use super::output::FIELDS;
use crate::formats::messages::LEAST_BUDGET;
use crate::json::as_str;
use crate::{Chunk, ReplyBuilder, StopReason, Wire};

/// How often one call may ask for a summary.
pub const SUMMARY_TRIES: u32 = 3;
const FEWEST_WORDS: usize = 100;
/// The length that is asked for if no summary has shown how much fits.
const USUAL_WORDS: usize = 1000;

/// Why a reply is no summary.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flaw {
    /// It reached the output limit after this many words.
    Cut(usize),
    Filtered,
    Empty,
    ToolCall,
}

impl Flaw {
    /// Judges a complete reply by its frames.
    pub fn of_stream<'a>(
        wire: Wire,
        chunks: impl Iterator<Item = &'a Chunk>,
        stop: Option<StopReason>,
    ) -> Option<Self> {
        Self::of(wire, chunks.map(|chunk| &chunk.json), stop)
    }

    fn of<'a>(
        wire: Wire,
        frames: impl IntoIterator<Item = &'a Value>,
        stop: Option<StopReason>,
    ) -> Option<Self> {
        let mut sink = drop;
        let mut builder = ReplyBuilder::new(wire, &mut sink);
        frames.into_iter().for_each(|json| builder.add(json));
        let (text, has_calls) = builder.content();
        match stop {
            Some(StopReason::Filtered) => Some(Self::Filtered),
            _ if has_calls => Some(Self::ToolCall),
            Some(StopReason::Length) => Some(Self::Cut(text.split_whitespace().count())),
            _ => text.trim().is_empty().then_some(Self::Empty),
        }
    }

    /// Judges a reply that was not streamed.
    pub fn of_whole(wire: Wire, reply: &Value, stop: Option<StopReason>) -> Option<Self> {
        Self::of(wire, &(wire.format().as_stream)(reply), stop)
    }

    pub fn cause(self) -> &'static str {
        match self {
            Self::Cut(_) => "the summary reached the model's output limit",
            Self::Filtered => "the provider's filter stopped the summary",
            Self::Empty => "the model's summary was empty",
            Self::ToolCall => "the model called a tool in place of a summary",
        }
    }
}

/// What the flawed summaries of one call have changed in its request.
#[derive(Default)]
pub(super) struct SummaryRetries {
    count: u32,
    words: Option<usize>,
    /// How often reasoning has used up the output limit, which is doubled each time.
    doublings: u32,
    pub drops_tools: bool,
}

impl SummaryRetries {
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Nothing, if there have been enough tries.
    pub fn learn(&mut self, flaw: Flaw) -> Option<String> {
        self.count = Some(self.count + 1).filter(|count| *count < SUMMARY_TRIES)?;
        match flaw {
            Flaw::Cut(0) => self.doublings += 1,
            Flaw::Cut(words) => self.words = Some((words >> self.count).max(FEWEST_WORDS)),
            Flaw::ToolCall => self.drops_tools = true,
            Flaw::Filtered | Flaw::Empty => {}
        }
        let words = self.words.unwrap_or(USUAL_WORDS);
        Some(format!("the summary is asked for again, in at most {words} words"))
    }

    pub fn apply(&self, body: &mut Body<'_>) {
        if self.is_empty() {
            return;
        }
        let words = self.words.unwrap_or(USUAL_WORDS);
        let order = format!(
            "Write the summary as your reply now, with little thought before it, and call no tool. \
             Be brief: your whole reply must have at most {words} words."
        );
        add_order(body, &order);
        if self.doublings > 0 {
            reason_less(body);
            for name in FIELDS {
                if let Some(limit) = body.get(name).as_u64() {
                    body.set(name, &json!(limit.saturating_mul(1 << self.doublings)));
                }
            }
        }
    }
}

/// It joins the user's last message, because some servers refuse two of those in a row.
fn add_order(body: &mut Body<'_>, order: &str) {
    let Some(last) = body.items().rposition(|item| item["role"] == "user") else { return };
    let (key, part) = match body.wire {
        Wire::Responses => ("content", json!({"type": "input_text", "text": order})),
        Wire::Chat | Wire::Messages => ("content", json!({"type": "text", "text": order})),
        Wire::Gemini => ("parts", json!({"text": order})),
    };
    body.edit(|index, item| {
        match item.get_mut(key).filter(|_| index == last) {
            Some(Value::String(text)) => text.extend(["\n\n", order]),
            Some(Value::Array(parts)) => parts.push(part.clone()),
            _ => return false,
        }
        true
    });
}

/// Only fields that the request has are changed, because many servers refuse them.
fn reason_less(body: &mut Body<'_>) {
    let is_high = |effort: &Value| matches!(as_str(effort), "medium" | "high" | "xhigh" | "max");
    if is_high(&body.get("reasoning_effort")) {
        body.set("reasoning_effort", &json!("low"));
    }
    for name in ["reasoning", "output_config", "thinking"] {
        let mut field = body.get(name);
        if is_high(&field["effort"]) {
            field["effort"] = json!("low");
        } else if field["budget_tokens"].is_u64() {
            field["budget_tokens"] = json!(LEAST_BUDGET);
        } else {
            continue;
        }
        body.set(name, &field);
    }
}
