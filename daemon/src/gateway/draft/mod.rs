//! The held part of a streamed reply: what it says, and how it is passed on once judged.
//!
//! A tool call is never passed on in the frames that it came in. It is written anew from what was
//! judged, so that no difference between our parser and a runtime's can carry another.

mod chat;
mod messages;
mod responses;
#[cfg(test)]
mod tests;

use bytes::Bytes;
use cavvy_agent::sse::Frame;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::wire::{DONE, Wire};

/// A tool call as the model made it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NativeCall {
    pub id: String,
    pub name: String,
    pub namespace: Option<String>,
    /// JSON text, unless the form says otherwise.
    pub arguments: String,
    pub form: Form,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Form {
    #[default]
    Function,
    /// Its input is any text.
    Freeform,
    /// An item of another kind. The name is its type, and the arguments are all of it.
    Other,
}

impl NativeCall {
    /// Makes it a call to a tool of this name, with no arguments.
    pub fn swap(&mut self, name: &str) {
        let form = if self.form == Form::Freeform { Form::Freeform } else { Form::Function };
        let id = std::mem::take(&mut self.id);
        *self = Self { id, name: name.into(), namespace: None, arguments: "{}".into(), form };
    }
}

pub struct Draft {
    wire: Wire,
    frames: Vec<Held>,
    pub calls: Vec<NativeCall>,
    /// What the user would read, if that is held.
    pub text: Option<String>,
    /// If set, it takes the place of all the text.
    pub replacement: Option<String>,
}

/// A frame, and its data. That is null for one that has no JSON, such as a comment.
struct Held {
    bytes: Bytes,
    json: Value,
}

/// What a format finds in the frames.
#[derive(Default)]
struct Content {
    calls: Vec<NativeCall>,
    text: String,
}

impl Draft {
    pub(super) fn read(wire: Wire, frames: Vec<Frame>, with_text: bool) -> Result<Self, String> {
        let hold = |frame: Frame| {
            let json = match frame.data() {
                Some(data) if data.trim_ascii() != DONE && !data.trim_ascii().is_empty() => {
                    serde_json::from_slice(&data).map_err(|_| "it has a frame that is not JSON")?
                }
                _ => Value::Null,
            };
            Ok::<_, String>(Held { bytes: frame.0, json })
        };
        let frames: Vec<_> = frames.into_iter().map(hold).collect::<Result<_, _>>()?;
        let Content { mut calls, text } = match wire {
            Wire::Responses => responses::read(&frames),
            Wire::Chat => chat::read(&frames)?,
            Wire::Messages => messages::read(&frames)?,
        };
        for call in calls.iter_mut().filter(|call| call.id.is_empty()) {
            call.id = format!("call_{:016x}", fastrand::u64(..));
        }
        let text = Some(text).filter(|text| with_text && !text.trim().is_empty());
        Ok(Self { wire, frames, calls, text, replacement: None })
    }

    pub(super) fn write(self) -> Bytes {
        let mut out = Stream { wire: self.wire, bytes: Vec::new() };
        match self.wire {
            Wire::Responses => responses::write(&self, &mut out),
            Wire::Chat => chat::write(&self, &mut out),
            Wire::Messages => messages::write(&self, &mut out),
        }
        out.bytes.into()
    }
}

/// A whole reply that says only this.
pub(super) fn saying(wire: Wire, model: &str, text: &str) -> Bytes {
    let mut out = Stream { wire, bytes: Vec::new() };
    let id = format!("{:032x}", fastrand::u128(..));
    match wire {
        Wire::Responses => responses::say(&id, model, text, &mut out),
        Wire::Chat => chat::say(&id, model, text, &mut out),
        Wire::Messages => messages::say(&id, model, text, &mut out),
    }
    out.bytes.into()
}

/// A frame that says nothing, and keeps each runtime waiting. codex does not count comments.
pub(super) fn keep_alive(wire: Wire) -> Bytes {
    Bytes::from_static(match wire {
        Wire::Responses => b"event: keepalive\ndata: {\"type\":\"keepalive\"}\n\n",
        Wire::Chat => b": keep-alive\n\n",
        Wire::Messages => b"event: ping\ndata: {\"type\":\"ping\"}\n\n",
    })
}

struct Stream {
    wire: Wire,
    bytes: Vec<u8>,
}

impl Stream {
    fn keep(&mut self, frame: &Held) {
        self.bytes.extend_from_slice(&frame.bytes);
    }

    fn put(&mut self, json: &Value) {
        let is_name = |kind: &&str| kind.bytes().all(|byte| byte.is_ascii_graphic());
        if let Some(kind) =
            json["type"].as_str().filter(|_| self.wire != Wire::Chat).filter(is_name)
        {
            self.bytes.extend(format!("event: {kind}\n").bytes());
        }
        self.bytes.extend(format!("data: {json}\n\n").bytes());
    }

    /// Writes a frame that may have been changed, in its own bytes if it was not.
    fn edited(&mut self, frame: &Held, json: &Value) {
        if *json == frame.json { self.keep(frame) } else { self.put(json) }
    }
}

pub(super) use self::responses::{call as responses_call, item as responses_item};
