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
            | "model_context_window_exceeded"
            | "pause_turn" => Self::Length,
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

/// The message of an error in any of the shapes that providers use, a page's title, or else all
/// of its text.
pub fn error_message(error: &str) -> String {
    let json: Value = serde_json::from_str(error).unwrap_or_default();
    // Gemini puts its error in a list.
    let json = json.get(0).unwrap_or(&json);
    let places = [&json["error"]["message"], &json["error"], &json["message"], &json["detail"]];
    let message = places.into_iter().find_map(Value::as_str);
    let title = || Some(error.split_once("<title>")?.1.split_once("</title>")?.0);
    let message = message.or_else(title).unwrap_or(error);
    // OpenRouter's own message says only that the model's maker gave this error.
    match json["error"]["metadata"]["raw"].as_str() {
        Some(cause) => format!("{message}: {cause}"),
        None => message.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_is_found_in_each_shape_of_error() {
        for (error, message) in [
            (r#"{"error":{"message":"No."}}"#, "No."),
            (r#"[{"error":{"code":429,"message":"Quota."}}]"#, "Quota."),
            (r#"{"error":{"message":"Failed","metadata":{"raw":"bad id"}}}"#, "Failed: bad id"),
            ("<html><title>503 Busy</title><body>...</body></html>", "503 Busy"),
            ("plain words", "plain words"),
        ] {
            assert_eq!(error_message(error), message);
        }
    }

    #[test]
    fn a_reply_that_was_paused_or_cut_is_not_complete() {
        let reasons = ["pause_turn", "MAX_TOKENS", "content_filter: RECITATION", "end_turn"];
        let expected =
            [StopReason::Length, StopReason::Length, StopReason::Filtered, StopReason::Complete];
        assert_eq!(reasons.map(StopReason::named), expected);
    }
}
