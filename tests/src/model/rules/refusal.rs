//! A refusal, and how each service words its body.

use serde_json::{Value, json};

use crate::model::Wire;
use crate::model::vendor::{Name, Vendor};
use crate::model::wire::named_event;

pub(in crate::model) type Verdict = Result<(), Refusal>;

/// Why the model refused a request.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    pub status: u16,
    pub message: String,
    /// The path of the field at fault, which only OpenAI gives apart from the message.
    pub param: Option<String>,
    pub code: Option<&'static str>,
}

impl Refusal {
    pub(super) const OVERFLOW: &str = "context_length_exceeded";

    pub(super) fn new(message: impl Into<String>) -> Self {
        Self { status: 400, message: message.into(), param: None, code: None }
    }

    pub(super) fn status(self, status: u16) -> Self {
        Self { status, ..self }
    }

    pub(super) fn param(self, param: &str) -> Self {
        Self { param: Some(param.to_owned()), ..self }
    }

    pub(super) fn code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    /// The status, content type and body of the response.
    pub(in crate::model) fn response(
        &self,
        wire: Wire,
        request: &Value,
    ) -> (u16, &'static str, String) {
        let Self { status, message, param, code } = self;
        let kind = "invalid_request_error";
        let error = json!({"message": message, "type": kind, "param": param, "code": code});
        // Responses finds an overflow only once it has begun its stream.
        if wire == Wire::Responses && request["stream"] == true && *code == Some(Self::OVERFLOW) {
            let response = |status: &str, error: Value| json!({"id": "resp_refused", "object": "response", "status": status, "error": error, "output": []});
            let failed = response("failed", json!({"code": code, "message": message}));
            let events = [
                json!({"type": "response.created", "sequence_number": 0, "response": response("in_progress", Value::Null)}),
                json!({"type": "error", "sequence_number": 1, "error": error}),
                json!({"type": "response.failed", "sequence_number": 2, "response": failed}),
            ];
            return (200, "text/event-stream", events.iter().map(named_event).collect());
        }
        let body = match (wire, Name::of(request).vendor()) {
            (Wire::Messages, _) => {
                let kind = if *status == 413 { "request_too_large" } else { kind };
                json!({"type": "error", "error": {"type": kind, "message": message}})
            }
            (Wire::Gemini, _) => crate::model::gemini::error(*status, message),
            (Wire::Chat, Vendor::Gemini) => {
                json!([{"error": {"code": status, "message": message, "status": "INVALID_ARGUMENT"}}])
            }
            (Wire::Chat, Vendor::OpenRouter) => {
                json!({"error": {"code": status, "message": message}})
            }
            (Wire::Chat, Vendor::OpenAi | Vendor::DeepSeek) | (Wire::Responses, _) => {
                json!({"error": error})
            }
        };
        (*status, "application/json", body.to_string())
    }
}

/// Refuses with a formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::model::rules::Refusal::new(format!($($message)+)));
        }
    };
}
pub(super) use require;
