//! Reads what a provider's refusal says about the request. Only a few have codes for these
//! faults, so it goes by their words.

use crate::event::error_message;
use crate::overflow::{is_overflow, is_rate_limit, limit_and_requested};

/// A provider's refusal of a request.
pub(super) struct Refusal {
    /// Absent for an error inside a reply.
    status: Option<u16>,
    /// The whole error in lower case. A proxy may put the real one anywhere in it.
    text: String,
    /// Its message alone, which has no figures but those about the request.
    message: String,
}

impl Refusal {
    /// Nothing, if the request is not at fault. Local servers answer some bad requests with 500,
    /// and OpenRouter a picture for a model without sight with 404.
    pub fn read(status: Option<u16>, error: &str) -> Option<Self> {
        let text = error.to_ascii_lowercase();
        let is_about_request = matches!(status, None | Some(400 | 404 | 413 | 415 | 422 | 500));
        let message = error_message(&text);
        let is_at_fault =
            (is_about_request && !is_rate_limit(&text)) || limit_and_requested(&text).is_some();
        is_at_fault.then_some(Self { status, text, message })
    }

    /// The rate limit that this one request exceeds, and the tokens that it was taken for.
    pub fn limit_and_requested(&self) -> Option<(u64, u64)> {
        limit_and_requested(&self.text)
    }

    /// Whether it is OpenAI's refusal of tools with reasoning in Chat Completions.
    pub fn wants_responses(&self) -> bool {
        self.says(&["tools with reasoning_effort are not supported"])
    }

    pub fn says(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.text.contains(phrase))
    }

    /// Whether it is the bytes that are too many, and not the tokens.
    pub fn is_too_large(&self) -> bool {
        (self.status == Some(413) && self.limit_and_requested().is_none())
            || self.says(&["request_too_large", "entity too large", "payload size", "total image"])
    }

    pub fn is_overflow(&self) -> bool {
        self.is_too_large() || is_overflow(&self.text)
    }

    /// The index of the item that it names, as in `messages.3.content.0`.
    pub fn item(&self) -> Option<usize> {
        ["messages.", "messages[", "input["].into_iter().find_map(|start| {
            let rest = self.text.split_once(start)?.1;
            rest.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()
        })
    }

    pub fn numbers(&self) -> impl Iterator<Item = u64> {
        numbers(&self.message)
    }

    /// The first number after the first of these phrases that the message has.
    pub fn number_after(&self, phrases: &[&str]) -> Option<u64> {
        phrases.iter().find_map(|phrase| numbers(self.message.split_once(phrase)?.1).next())
    }
}

/// The numbers that stand as words, and so are no part of a model's name or an id.
fn numbers(text: &str) -> impl Iterator<Item = u64> {
    let words =
        text.split(|it: char| !(it.is_ascii_alphanumeric() || matches!(it, '-' | '_' | ',')));
    words.filter_map(|word| word.replace(',', "").parse().ok())
}
