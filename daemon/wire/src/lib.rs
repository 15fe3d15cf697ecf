//! The wire formats of model providers, with no I/O. A format is one module in `formats`, which
//! fills in a [`Format`], and one variant of [`Wire`]. The other modules work through that table.
//!
//! The gateway reads strictly, because policies judge what it reads: [`screen`] and [`History`]
//! for requests, [`Progress`] and [`HeldReply`] for replies. The built-in agent writes a
//! [`Request`], and reads the same [`Event`]s leniently with a [`ReplyBuilder`]. Where a runtime
//! and a provider have different formats, [`translate`] stands between them.

mod builder;
mod call;
mod chunk;
mod dialect;
mod event;
mod family;
mod formats;
mod held;
mod history;
pub mod json;
mod overflow;
mod progress;
pub mod repair;
mod request;
pub mod screen;
pub mod sse;
pub mod strict_json;
pub mod translate;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::builder::ReplyBuilder;
pub use self::call::{CallForm, NativeCall, ToolSpec};
pub use self::chunk::Chunk;
use self::chunk::Writer;
pub use self::dialect::ChatDialect;
pub use self::event::{Event, StopReason, TokenUsage, error_message};
pub use self::formats::gemini;
use self::held::HeldContent;
pub use self::held::HeldReply;
pub use self::history::{History, LastStep, PartIndex};
pub use self::overflow::{exceeds_rate_limit, is_overflow, overflow_error};
pub use self::progress::Progress;
pub use self::request::{HistoryPart, Image, Message, Reply, Request};

const ANTHROPIC_HOST: &str = "api.anthropic.com";

/// The name of a wire format, as the configuration and transcripts spell it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Wire {
    Responses,
    #[default]
    Chat,
    Messages,
    Gemini,
}

impl Wire {
    pub const ALL: [Self; 4] = [Self::Responses, Self::Chat, Self::Messages, Self::Gemini];

    pub fn format(self) -> &'static Format {
        match self {
            Self::Responses => &formats::responses::FORMAT,
            Self::Chat => &formats::chat::FORMAT,
            Self::Messages => &formats::messages::FORMAT,
            Self::Gemini => &formats::gemini::FORMAT,
        }
    }

    /// The path and the query of a request for a stream, below a base URL.
    pub fn stream_path(self, model: &str) -> String {
        let path = self.format().path;
        match self {
            Self::Gemini => format!("{path}/{}?alt=sse", gemini::Method::Stream.segment(model)),
            Self::Responses | Self::Chat | Self::Messages => path.into(),
        }
    }

    /// A whole streamed reply that has only this text.
    pub fn text_reply(self, model: &str, text: &str) -> Bytes {
        translate::ReplyTranslator::text_reply(self, model, text)
    }

    /// A frame that makes a runtime compact.
    pub fn overflow_frame(self) -> Bytes {
        if self == Self::Gemini {
            return self.final_error(gemini::OVERFLOW);
        }
        Writer::collect(self, |out| {
            // OpenAI sends both. Its SDKs raise an error on the first, and codex reads the second.
            if self == Self::Responses {
                out.put(&json!({"type": "error", "sequence_number": 0, "error": overflow_error()}));
            }
            out.put(&(self.format().error_frame)(overflow_error()));
        })
    }

    /// A frame that makes a runtime give up a stream without retrying.
    pub fn final_error(self, message: &str) -> Bytes {
        let error =
            json!({"type": "invalid_request_error", "code": "invalid_prompt", "message": message});
        let error = (self.format().error_frame)(error);
        Writer::collect(self, |out| {
            out.put(&error);
            // Gemini CLI ignores an error in a frame, and fails on a bare one, as Google sends it.
            if self == Self::Gemini {
                out.bytes.extend(format!("{error}\n").bytes());
            }
        })
    }
}

/// All that differs between wire formats.
pub struct Format {
    /// The path below a provider's base URL. For Gemini, the model and the method follow it.
    pub path: &'static str,
    /// The headers that every request needs.
    pub headers: &'static [(&'static str, &'static str)],
    /// The headers that carry an API key to a host.
    pub key_headers: fn(key: &str, host: Option<&str>) -> Vec<Header>,
    /// The package of Vercel's AI SDK with which to call a provider that has it.
    pub ai_sdk_package: &'static str,
    /// Whether its clients read a 400 to learn which optional features a server lacks.
    pub probes_features: bool,
    /// A frame that says nothing, and keeps a client waiting.
    pub keep_alive: &'static str,
    /// Whether a frame repeats its `type` in an `event:` line.
    names_events: bool,

    /// The body of a request. Fields that are null are left out afterwards.
    write_request: fn(&Request<'_>) -> Value,
    user_message: fn(&str) -> Value,
    /// The key of the conversation in a request.
    history_key: &'static str,
    /// Whether an item of a conversation has this format's shape.
    owns: fn(&Value) -> bool,
    /// The parts of such an item, each with the index of its call or block.
    parts: fn(&Value, ResultText) -> Vec<(usize, HistoryPart)>,
    set_call: fn(&mut Value, usize, &NativeCall),
    set_result: fn(&mut Value, usize, &str),

    /// The events in the data of one frame, given the reply so far.
    decode: fn(&Value, &Progress, &mut Vec<Event>),
    /// The frames in which a reply that was not streamed would have come.
    as_stream: fn(&Value) -> Vec<Value>,
    /// Adds a frame to the items of a [`Reply`], given the text that has been streamed.
    assemble: fn(&Value, &mut Vec<Value>, &str),
    /// Repairs an assembled item, so that a provider will take it back.
    finish_item: fn(&mut Value, StopReason),
    item_text: fn(&Value) -> String,
    item_calls: fn(&Value) -> Vec<NativeCall>,

    /// All that any runtime might run or show of these frames.
    read_held: fn(&[Chunk]) -> HeldContent,
    write_held: fn(&HeldReply, &mut Writer),
    /// The data of a frame that reports an error object.
    error_frame: fn(Value) -> Value,
}

/// The name and the value of an HTTP header.
pub type Header = (&'static str, String);
/// Turns the content of a tool's result into text.
type ResultText = fn(&Value) -> String;
