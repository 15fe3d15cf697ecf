//! What the frames of a reply say, in terms that are the same for every format.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// One thing that a frame of a reply says. A frame may have several.
#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    /// The reply has gone beyond the opening frames, which say only that it is coming.
    Begun,
    /// The text that follows is a new message.
    NewMessage,
    Text(String),
    Reasoning(String),
    /// The frame has a tool call, a piece of one, or something that a runtime might take for one.
    ToolCall,
    /// The usage so far, with the cost in dollars that some proxies put beside it.
    Usage(TokenUsage, Option<f64>),
    Stop(StopReason),
    /// The model has finished its reply.
    Complete,
    /// No more frames follow.
    Over,
    /// The provider's error, as JSON text.
    Error(String),
}

/// Why the model stopped. Whether it called tools is told by the reply, as servers differ here.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StopReason {
    Complete,
    Length,
    Filtered,
}

impl StopReason {
    pub(crate) fn named(reason: &str) -> Self {
        // Gemini may add a detail after a colon.
        match reason.split(':').next().unwrap_or_default().to_ascii_lowercase().as_str() {
            "length"
            | "model_length"
            | "max_tokens"
            | "max_output_tokens"
            | "model_context_window_exceeded" => Self::Length,
            "content_filter" | "refusal" | "safety" | "recitation" | "prohibited_content"
            | "sensitive" => Self::Filtered,
            _ => Self::Complete,
        }
    }
}

/// The tokens that one or more model calls used. It is stored, so its field names must not change.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TokenUsage {
    /// All input, including what the cache read and wrote.
    pub input: u64,
    pub cached_input: u64,
    /// All that the cache wrote, including what it keeps for an hour.
    pub cache_write: u64,
    pub cache_write_1h: u64,
    pub output: u64,
    /// The web searches that the provider ran. Like the next, it serves only to price one call.
    #[serde(skip)]
    pub searches: u64,
    /// The percentage that the call's region or service tier adds to the price of its tokens.
    #[serde(skip)]
    pub surcharge: u16,
}

impl TokenUsage {
    pub fn fresh_input(&self) -> u64 {
        self.input.saturating_sub(self.cached_input).saturating_sub(self.cache_write)
    }

    pub fn add(&mut self, other: &Self) {
        self.input = self.input.saturating_add(other.input);
        self.cached_input = self.cached_input.saturating_add(other.cached_input);
        self.cache_write = self.cache_write.saturating_add(other.cache_write);
        self.cache_write_1h = self.cache_write_1h.saturating_add(other.cache_write_1h);
        self.output = self.output.saturating_add(other.output);
    }
}

/// The message of an error in any of the shapes that providers use, or else all of its text.
pub fn error_message(error: &str) -> String {
    let json: Value = serde_json::from_str(error).unwrap_or_default();
    let places = [&json["error"]["message"], &json["error"], &json["message"], &json["detail"]];
    places.into_iter().find_map(Value::as_str).unwrap_or(error).to_owned()
}
