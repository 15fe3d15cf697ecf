//! A request and its conversation, in terms that are the same for every format.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Wire;
use crate::call::{NativeCall, ToolSpec};

/// A request for a streamed reply.
#[derive(Clone, Copy, Default)]
pub struct Request<'a> {
    pub wire: Wire,
    pub model: &'a str,
    pub max_output_tokens: Option<u64>,
    pub reasoning_effort: Option<&'a str>,
    pub reasoning_summary: Option<&'a str>,
    /// The conversation's id, which keys the provider's cache.
    pub conversation: &'a str,
    pub system: &'a str,
    pub tools: &'a [ToolSpec],
    /// The tools may not be called. They are still listed, so that the provider's cache serves.
    pub forbids_tools: bool,
    pub messages: &'a [Message],
}

impl Request<'_> {
    pub fn body(&self) -> Value {
        let mut body = (self.wire.format().write_request)(self);
        if self.wire != Wire::Gemini {
            (body["model"], body["stream"]) = (json!(self.model), json!(true));
        }
        if self.tools.is_empty() {
            (body["tools"], body["tool_choice"]) = (Value::Null, Value::Null);
        }
        if let Some(fields) = body.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        body
    }
}

/// One message of a conversation. Transcripts store it, so its serde names must not change.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Message {
    Prompt {
        text: String,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        images: Vec<Image>,
    },
    /// The agent's own words to the model, which go as a user's.
    Note {
        text: String,
    },
    Reply(Reply),
    /// It answers the first call of the last reply that has no result yet.
    Result {
        id: String,
        output: String,
        is_error: bool,
    },
}

/// A picture in a prompt. Transcripts store it, so its serde names must not change.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    pub media_type: String,
    /// The file, in Base64.
    pub data: String,
}

impl Image {
    /// The picture as a `data:` URL.
    pub fn url(&self) -> String {
        format!("data:{};base64,{}", self.media_type, self.data)
    }

    /// The picture as a content block of Messages.
    pub fn block(&self) -> Value {
        let source = json!({"type": "base64", "media_type": self.media_type, "data": self.data});
        json!({"type": "image", "source": source})
    }
}

/// One reply of the model, as its provider worded it. A request in the same format repeats it as
/// it came, and one in another has only its text and calls.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    pub wire: Wire,
    /// Output items, content blocks, parts, or the one message of Chat Completions.
    pub items: Vec<Value>,
    /// The size of the context with this reply in it, if the provider told.
    pub tokens: Option<u64>,
}

impl Reply {
    pub fn text(&self) -> String {
        self.items.iter().map(self.wire.format().item_text).collect()
    }

    pub fn calls(&self) -> Vec<NativeCall> {
        self.items.iter().flat_map(self.wire.format().item_calls).collect()
    }

    /// Providers refuse a message with nothing in it.
    pub(crate) fn is_empty(&self) -> bool {
        self.text().trim().is_empty() && self.calls().is_empty()
    }
}

/// A part of the conversation in a request that was parsed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum HistoryPart {
    User(String),
    /// Something other than a call that the model said.
    Reply,
    Call(NativeCall),
    Result {
        id: String,
        text: String,
    },
}
