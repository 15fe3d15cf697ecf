//! The frames of a streamed reply with their data parsed, and the writing of frames.

use bytes::Bytes;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::Wire;
use crate::sse::Frame;

/// The data of the last frame of a Chat Completions stream.
pub(crate) const DONE: &str = "[DONE]";

/// A frame of a reply with its data parsed. It keeps its bytes, to be passed on unchanged.
pub struct Chunk {
    pub raw: Bytes,
    pub(crate) kind: DataKind,
    /// Null, unless the data is JSON.
    pub(crate) json: Value,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DataKind {
    /// It has no `data:` line, as a comment has none.
    Absent,
    Blank,
    Done,
    Json,
    Invalid,
}

impl Chunk {
    pub fn parse(frame: Frame) -> Self {
        let (kind, json) = match frame.data() {
            None => (DataKind::Absent, Value::Null),
            Some(data) if data.trim_ascii().is_empty() => (DataKind::Blank, Value::Null),
            Some(data) if data.trim_ascii() == DONE.as_bytes() => (DataKind::Done, Value::Null),
            Some(data) => serde_json::from_slice(&data)
                .map_or((DataKind::Invalid, Value::Null), |json| (DataKind::Json, json)),
        };
        Self { raw: frame.0, kind, json }
    }

    /// A frame of this format with this data.
    pub fn of(wire: Wire, json: Value) -> Self {
        Self { raw: Writer::collect(wire, |out| out.put(&json)), kind: DataKind::Json, json }
    }

    /// The last frame of a Chat Completions stream.
    pub(crate) fn done() -> Self {
        Self::parse(Frame(format!("data: {DONE}\n\n").into()))
    }

    /// Whether it has data that was not cut short.
    pub fn is_whole(&self) -> bool {
        let is_json = |data: Vec<u8>| serde_json::from_slice::<IgnoredAny>(&data).is_ok();
        self.kind == DataKind::Done || Frame(self.raw.clone()).data().is_some_and(is_json)
    }
}

/// Encodes the frames of a stream.
pub(crate) struct Writer {
    names_events: bool,
    pub bytes: Vec<u8>,
}

impl Writer {
    pub fn collect(wire: Wire, write: impl FnOnce(&mut Self)) -> Bytes {
        let mut out = Self { names_events: wire.format().names_events, bytes: Vec::new() };
        write(&mut out);
        out.bytes.into()
    }

    pub fn keep(&mut self, chunk: &Chunk) {
        self.bytes.extend_from_slice(&chunk.raw);
    }

    pub fn put(&mut self, json: &Value) {
        let is_name = |kind: &&str| kind.bytes().all(|byte| byte.is_ascii_graphic());
        if let Some(kind) = json["type"].as_str().filter(|_| self.names_events).filter(is_name) {
            self.bytes.extend(format!("event: {kind}\n").bytes());
        }
        let mut frame = format!("data: {json}\n\n");
        // Gemini CLI finds a frame with a pattern for which these end a line.
        for (separator, escaped) in [("\u{2028}", "\\u2028"), ("\u{2029}", "\\u2029")] {
            if frame.contains(separator) {
                frame = frame.replace(separator, escaped);
            }
        }
        self.bytes.extend(frame.bytes());
    }

    /// Writes a frame that may have been changed, in its own bytes if it was not.
    pub fn edited(&mut self, chunk: &Chunk, json: &Value) {
        if *json == chunk.json { self.keep(chunk) } else { self.put(json) }
    }
}
