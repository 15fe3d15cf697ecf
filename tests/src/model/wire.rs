//! What the wire formats have in common.

use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use super::{HttpError, Stop, Usage, chat, gemini, messages, responses};

/// The most characters in one delta. It is small, so that even a short text comes in pieces.
const DELTA_CHARS: usize = 16;
/// A long text gets longer deltas instead of more than this many.
const MAX_DELTAS: usize = 64;

/// A provider's protocol.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wire {
    Responses,
    Chat,
    Messages,
    Gemini,
}

/// Something that the model says, once the tool for it has been chosen.
pub(super) enum Block {
    Text(String),
    Reasoning {
        text: String,
        sealed: String,
    },
    Call {
        name: String,
        namespace: Option<String>,
        input: Value,
    },
    /// A call to a tool whose input is free text. Only Responses offers such tools.
    CustomCall {
        name: &'static str,
        input: String,
    },
    Native(Value),
}

/// A reply that is ready to be encoded.
pub(super) struct Answer<'a> {
    /// The request's number, which makes ids unique.
    pub number: usize,
    pub request: &'a Value,
    pub blocks: &'a [Block],
    pub usage: Usage,
    pub stop: Option<Stop>,
}

/// A reply as server-sent events, and as the one object of a call that does not stream.
pub(super) struct Encoded {
    pub opening: Vec<String>,
    /// The events of each block.
    pub blocks: Vec<Vec<String>>,
    pub closing: Vec<String>,
    pub whole: Value,
}

impl Wire {
    /// The path below the base URL. For Gemini, the model and the method follow it.
    pub fn path(self) -> &'static str {
        match self {
            Self::Responses => "/responses",
            Self::Chat => "/chat/completions",
            Self::Messages => "/messages",
            Self::Gemini => "/models",
        }
    }

    /// The smallest valid request. One for Messages also needs the header `anthropic-version`.
    pub fn request(self, model: &str, prompt: &str) -> Value {
        let messages = json!([{"role": "user", "content": prompt}]);
        match self {
            Self::Responses => json!({"model": model, "input": messages}),
            Self::Chat => json!({"model": model, "messages": messages}),
            Self::Messages => json!({"model": model, "messages": messages, "max_tokens": 4096}),
            Self::Gemini => json!({"contents": [{"role": "user", "parts": [{"text": prompt}]}]}),
        }
    }

    pub(super) fn of_path(path: &str) -> Option<Self> {
        if let Some((_, method)) = path.split_once("/models/").and_then(|it| it.1.rsplit_once(':'))
        {
            return matches!(method, "generateContent" | "streamGenerateContent")
                .then_some(Self::Gemini);
        }
        let all = [Self::Responses, Self::Chat, Self::Messages];
        all.into_iter().find(|wire| path.ends_with(wire.path()))
    }

    pub(super) fn encode(self, answer: &Answer) -> Encoded {
        match self {
            Self::Responses => responses::encode(answer),
            Self::Chat => chat::encode(answer),
            Self::Messages => messages::encode(answer),
            Self::Gemini => gemini::encode(answer),
        }
    }

    /// An error as an event of a stream.
    pub(super) fn failure(self, error: &HttpError) -> String {
        let body = self.error(error);
        match self {
            Self::Responses => named_event(&json!({"type": "response.failed", "response": body})),
            Self::Chat | Self::Gemini => format!("data: {body}\n\n"),
            Self::Messages => named_event(&body),
        }
    }

    pub(super) fn error(self, error: &HttpError) -> Value {
        let (kind, code) = match error.status {
            401 => ("authentication_error", Some("invalid_api_key")),
            403 => ("permission_error", None),
            404 => ("not_found_error", None),
            429 => ("rate_limit_error", Some("rate_limit_exceeded")),
            529 => ("overloaded_error", None),
            500.. => ("api_error", None),
            _ => ("invalid_request_error", None),
        };
        let message = &error.message;
        match self {
            Self::Gemini => gemini::error(error.status, message),
            Self::Messages => json!({"type": "error", "error": {"type": kind, "message": message}}),
            Self::Responses | Self::Chat => {
                json!({"error": {"message": message, "type": kind, "param": null, "code": code}})
            }
        }
    }
}

impl Answer<'_> {
    /// The id of the reply, or of a part of it.
    pub fn id(&self, prefix: &str, index: usize) -> String {
        format!("{prefix}{:06}{index:03}", self.number)
    }

    /// The input of the call in this block, which is cut short if the output limit came in it.
    pub fn input(&self, index: usize, input: &impl ToString) -> String {
        let input = input.to_string();
        let is_cut = self.stop == Some(Stop::Length) && index + 1 == self.blocks.len();
        if is_cut { input[..input.floor_char_boundary(input.len() / 2)].into() } else { input }
    }

    /// The stop reason, given the format's words for the limit, the filter, a call and the end.
    pub fn stop_reason(&self, [length, filter, call, end]: [&'static str; 4]) -> &'static str {
        match self.stop {
            Some(Stop::Length) => length,
            Some(Stop::Filter) => filter,
            None if self.calls_a_tool() => call,
            None => end,
        }
    }

    fn calls_a_tool(&self) -> bool {
        self.blocks.iter().any(|b| matches!(b, Block::Call { .. } | Block::CustomCall { .. }))
    }
}

/// Splits text into deltas.
pub(super) fn deltas(text: &str) -> Vec<String> {
    let chars: Vec<char> = text.chars().collect();
    let size = chars.len().div_ceil(MAX_DELTAS).max(DELTA_CHARS);
    chars.chunks(size).map(String::from_iter).collect()
}

/// A server-sent event that is named after the `type` of its data.
pub(super) fn named_event(data: &Value) -> String {
    format!("event: {}\ndata: {data}\n\n", data["type"].as_str().expect("events have a type"))
}

/// An object with the fields of both, where those of `more` win.
pub(super) fn merged(object: &Value, more: Value) -> Value {
    let mut object = object.clone();
    if let (Some(fields), Value::Object(more)) = (object.as_object_mut(), more) {
        fields.extend(more);
    }
    object
}

pub(super) fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
