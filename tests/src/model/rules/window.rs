//! Refuses a request whose input, or whose input and output limit, exceed the context window.
//!
//! The wordings are those that LiteLLM's `exception_mapping_utils.py` looks for, and that public
//! bug reports quote.

use super::refusal::{Refusal, Verdict};
use crate::model::vendor::{Name, Vendor};
use crate::model::{Request, Wire};

pub(super) fn check(wire: Wire, request: &Request, window: u64) -> Verdict {
    let limits = ["max_tokens", "max_completion_tokens", "max_output_tokens"];
    let output = limits.iter().find_map(|name| request.body[name].as_u64()).unwrap_or(0);
    let input = request.tokens();
    let total = input.saturating_add(output);
    if total <= window {
        return Ok(());
    }
    let message = match wire {
        Wire::Messages if input > window => {
            format!("prompt is too long: {input} tokens > {window} maximum")
        }
        Wire::Messages => format!(
            "input length and `max_tokens` exceed context limit: {input} + {output} > {window}, \
             decrease input length or `max_tokens` and try again"
        ),
        Wire::Responses => "Your input exceeds the context window of this model. Please adjust \
                            your input and try again."
            .to_owned(),
        // Gemini has a limit of its own for the output.
        _ if wire == Wire::Gemini || Name::of(&request.body).vendor() == Vendor::Gemini => {
            if input <= window {
                return Ok(());
            }
            format!(
                "The input token count ({input}) exceeds the maximum number of tokens allowed \
                 ({window})."
            )
        }
        Wire::Chat if input > window => format!(
            "This model's maximum context length is {window} tokens. However, your messages \
             resulted in {input} tokens. Please reduce the length of the messages."
        ),
        Wire::Chat | Wire::Gemini => format!(
            "This model's maximum context length is {window} tokens. However, you requested \
             {total} tokens ({input} in the messages, {output} in the completion). Please reduce \
             the length of the messages or completion."
        ),
    };
    let param = if wire == Wire::Responses { "input" } else { "messages" };
    Err(Refusal::new(message).param(param).code(Refusal::OVERFLOW))
}
