//! The held part of a streamed reply: what it says, and how it is passed on once judged.
//!
//! A tool call is never passed on in the frames that it came in. It is written anew from what was
//! judged, so that no difference between our parser and a runtime's can carry another.

use bytes::Bytes;
use serde_json::Value;

use crate::Wire;
use crate::call::{CallForm, NativeCall};
use crate::chunk::{Chunk, DataKind, Writer};

/// The calls and the text in held frames, or why they cannot be told.
pub(crate) type HeldContent = Result<(Vec<NativeCall>, String), &'static str>;

/// The frames of a reply that the runtime has not seen yet, with the calls and the text in them.
pub struct HeldReply {
    wire: Wire,
    pub(crate) chunks: Vec<Chunk>,
    pub calls: Vec<NativeCall>,
    /// What the user would read, if that is held.
    pub text: Option<String>,
    /// If set, it takes the place of all the text.
    pub replacement: Option<String>,
    /// Whether the reply ended early, so that the next may continue its text.
    pub is_cut: bool,
}

impl HeldReply {
    pub fn read(wire: Wire, chunks: Vec<Chunk>, with_text: bool) -> Result<Self, &'static str> {
        if chunks.iter().any(|chunk| chunk.kind == DataKind::Invalid) {
            return Err("it has a frame that is not JSON");
        }
        let (mut calls, text) = (wire.format().read_held)(&chunks)?;
        for call in calls.iter_mut().filter(|call| call.id.is_empty()) {
            call.id = format!("call_{:016x}", fastrand::u64(..));
        }
        let text = Some(text).filter(|text| with_text && !text.trim().is_empty());
        Ok(Self { wire, chunks, calls, text, replacement: None, is_cut: false })
    }

    /// In a reply that was cut, leaves out the last call unless its arguments are surely whole.
    pub fn drop_cut_call(&mut self) {
        self.calls.pop_if(|call| {
            let has_fields = |input: Value| input.as_object().is_some_and(|it| !it.is_empty());
            call.form != CallForm::Function || !call.input().is_ok_and(has_fields)
        });
    }

    pub fn write(self) -> Bytes {
        Writer::collect(self.wire, |out| (self.wire.format().write_held)(&self, out))
    }
}

#[cfg(test)]
#[path = "held_tests.rs"]
mod tests;
