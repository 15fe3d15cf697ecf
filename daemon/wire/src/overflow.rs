//! Recognises a full context window in any provider's words, and says it in words that every
//! runtime knows.

use serde_json::{Value, json};

/// How providers say that the input is too long, in lower case.
const OVERFLOW: [&str; 34] = [
    "context_length_exceeded",
    "context_window_exceeded",
    "contextwindowexceeded",
    "context length",
    "context window",
    "context size",
    "context limit",
    "prompt is too long",
    "prompt too long",
    "prompt: length",
    "prompt token count",
    "prompt exceeds max length",
    "range of input length",
    "input is too long",
    "input too long",
    "maximum prompt length",
    "maximum input length",
    "maximum allowed input length",
    "maximum model length",
    "input token count",
    "input tokens exceed",
    "input text length should not exceed",
    "exceeded model token limit",
    "token limit exceeded",
    "too many tokens",
    "too many input tokens",
    "more than max tokens allowed",
    "maximum number of tokens allowed",
    "`inputs` tokens + `max_new_tokens`",
    "reduce the length of the messages",
    "while limit is",
    "request_too_large",
    "request entity too large",
    "request payload size exceeds",
];

/// A limit on tokens in a span of time is worded much like the window, and waiting cures it.
const RATE_LIMIT: [&str; 8] = [
    "rate limit",
    "rate_limit",
    "ratelimit",
    "per min",
    "per day",
    "throttl",
    "please wait",
    "quota",
];

/// Whether an error says that the conversation no longer fits the model, or the account's limit.
pub fn is_overflow(error: &str) -> bool {
    let error = error.to_ascii_lowercase();
    exceeds_rate_limit(&error)
        || (OVERFLOW.iter().any(|phrase| error.contains(phrase)) && !is_rate_limit(&error))
}

/// Whether an error says that one request has more tokens than a whole rate limit, so that waiting
/// cannot help.
pub fn exceeds_rate_limit(error: &str) -> bool {
    limit_and_requested(&error.to_ascii_lowercase()).is_some()
}

/// The figures of such an error in lower case: `(tpm): limit 30000, requested 45000`.
pub(crate) fn limit_and_requested(error: &str) -> Option<(u64, u64)> {
    let figures = error.split_once("tokens per ")?.1;
    let after = |word: &str| {
        let rest = figures.split_once(word)?.1.trim_start_matches([' ', '~']);
        rest.split(|it: char| !it.is_ascii_digit()).next()?.parse::<u64>().ok()
    };
    Some((after(": limit")?, after(", requested")?)).filter(|(limit, asked)| asked > limit)
}

/// The error has to be in lower case.
pub(crate) fn is_rate_limit(error: &str) -> bool {
    RATE_LIMIT.iter().any(|phrase| error.contains(phrase))
}

/// The error object at which runtimes compact. Claude Code reads the message, and the others the
/// code. It has no figures, because opencode takes some numbers for a status that will pass.
pub fn overflow_error() -> Value {
    json!({
        "type": "invalid_request_error",
        "code": "context_length_exceeded",
        "message": "prompt is too long: it exceeds the context window",
    })
}
