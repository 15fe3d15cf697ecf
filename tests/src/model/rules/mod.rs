//! Refuses the requests that the real services refuse, with their status, shape and wording.
//!
//! Nothing here uses cavvy's own knowledge of the formats. What a real runtime sends to its own
//! provider is valid, so a rule that refuses it is wrong.

mod chat;
mod fields;
mod gemini;
mod issued;
mod messages;
mod openai;
mod pictures;
mod refusal;
mod responses;
#[cfg(test)]
mod tests;
mod thinking;
mod window;

use serde_json::Value;

use super::{Request, Wire};
use issued::Issued;
pub use refusal::Refusal;
use refusal::Verdict;

/// Anthropic's limit, from its page "Claude API errors". It is the lowest of the services'.
const MAX_REQUEST_BYTES: usize = 32 << 20;

/// What the rules need to know beyond the request.
#[derive(Default)]
pub(super) struct Rules {
    pub context_window: Option<u64>,
    issued: Issued,
}

impl Rules {
    pub fn check(&self, wire: Wire, request: &Request) -> Verdict {
        if request.size > MAX_REQUEST_BYTES {
            let message = "Request exceeds the maximum allowed number of bytes.";
            return Err(Refusal::new(message).status(413).code("request_too_large"));
        }
        if !request.body.is_object() {
            return Err(Refusal::new(match wire {
                Wire::Messages => "The request body is not valid JSON",
                Wire::Gemini => "Invalid JSON payload received.",
                Wire::Responses | Wire::Chat => "We could not parse the JSON body of your request.",
            }));
        }
        match wire {
            Wire::Responses => responses::check(&request.body, &self.issued)?,
            Wire::Chat => chat::check(&request.body, &self.issued)?,
            Wire::Gemini => gemini::check(request, &self.issued)?,
            Wire::Messages => {
                messages::check(request, &self.issued)?;
                thinking::check(request, &self.issued)?;
            }
        }
        pictures::check(wire, &request.body)?;
        self.context_window.map_or(Ok(()), |tokens| window::check(wire, request, tokens))
    }

    /// Notes what may come back of a reply, given as the object of a call that does not stream.
    pub fn note_reply(&mut self, wire: Wire, request: &Request, reply: &Value) {
        self.issued.note(wire, &request.body, reply);
    }

    pub fn accept_reasoning(&mut self, text: &str, sealed: &str) {
        self.issued.accept(text, sealed);
    }
}
