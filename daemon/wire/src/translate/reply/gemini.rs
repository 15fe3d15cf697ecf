//! Reads and writes a reply in Gemini's format.

use serde_json::{Value, json};

use super::codec::{Block, Decoder, Encoder, End, Head, Piece, Pieces, Speech, UNKNOWN_CALL};
use crate::event::{StopReason, TokenUsage};
use crate::formats::gemini::reply::{frame_of, frame_parts, is_irregular};
use crate::formats::gemini::{CALL, SIGNATURE, call_in, function_call};
use crate::json::as_str;
use crate::translate::seal::to_signature;

/// A call comes whole. Only its signature is kept: Gemini demands no other, and that of a text comes
/// last, where runtimes would take its seal for the answer.
pub(super) struct Reader;

impl Decoder for Reader {
    fn read(&mut self, frame: &Value, out: &mut Pieces) -> Result<(), &'static str> {
        if is_irregular(frame) {
            return Err(UNKNOWN_CALL);
        }
        for part in frame_parts(frame) {
            let speech = if part["thought"] == true { Speech::Reasoning } else { Speech::Text };
            out.say(speech, as_str(&part["text"]));
            if let Some(call) = call_in(part) {
                let seal = part.get(SIGNATURE).map(|it| Piece::Seal(json!({SIGNATURE: it})));
                out.found.extend(seal);
                out.call(call);
            }
        }
        Ok(())
    }

    fn finish(&mut self, _out: &mut Pieces) {}
}

/// Gemini CLI sends no thoughts back, and joins adjacent texts under the first one's signature. So
/// seals go in the signature of the next call, or of the next text that follows no other.
pub(super) struct Writer {
    head: Head,
    /// The finished parts.
    parts: Vec<Value>,
    /// The seals that no part has yet.
    seals: Vec<String>,
    /// That of the open text.
    signature: Option<String>,
    is_after_text: bool,
}

impl Writer {
    pub fn new(head: Head) -> Self {
        Self { head, parts: Vec::new(), seals: Vec::new(), signature: None, is_after_text: false }
    }

    fn frame(&self, parts: Vec<Value>) -> Value {
        let mut frame = frame_of(parts);
        (frame["modelVersion"], frame["responseId"]) =
            (json!(self.head.model), json!(self.head.id));
        frame
    }

    fn take_signature(&mut self) -> Option<String> {
        (!self.seals.is_empty()).then(|| to_signature(&std::mem::take(&mut self.seals)))
    }
}

fn signed(mut part: Value, signature: Option<String>) -> Value {
    signature.into_iter().for_each(|signature| part[SIGNATURE] = signature.into());
    part
}

impl Encoder for Writer {
    fn start(&mut self, _tokens: TokenUsage, _out: &mut Vec<Value>) {}

    fn open(&mut self, _speech: Speech, _out: &mut Vec<Value>) {}

    fn delta(&mut self, speech: Speech, text: &str, out: &mut Vec<Value>) {
        let part = match speech {
            Speech::Reasoning => json!({"text": text, "thought": true}),
            Speech::Text if std::mem::replace(&mut self.is_after_text, true) => {
                json!({"text": text})
            }
            Speech::Text => {
                self.signature = self.take_signature();
                signed(json!({"text": text}), self.signature.clone())
            }
        };
        out.push(self.frame(vec![part]));
    }

    fn close(&mut self, block: Block, out: &mut Vec<Value>) {
        match block {
            Block::Text(text) => {
                self.parts.push(signed(json!({"text": text}), self.signature.take()))
            }
            Block::Reasoning { text, seal } => {
                self.seals.push(seal);
                self.parts
                    .extend((!text.is_empty()).then(|| json!({"text": text, "thought": true})));
            }
            Block::Call(call) => {
                let part = signed(json!({CALL: function_call(&call)}), self.take_signature());
                out.push(self.frame(vec![part.clone()]));
                self.parts.push(part);
                self.is_after_text = false;
            }
        }
    }

    fn finish(&mut self, end: &End, out: &mut Vec<Value>) -> Value {
        let reason = match end.stop {
            StopReason::Complete => "STOP",
            StopReason::Length => "MAX_TOKENS",
            StopReason::Filtered => "SAFETY",
        };
        let TokenUsage { input, cached_input, output, .. } = end.tokens;
        let mut last = self.frame(vec![json!({"text": ""})]);
        last["candidates"][0]["finishReason"] = json!(reason);
        last["usageMetadata"] = json!({
            "promptTokenCount": input,
            "cachedContentTokenCount": cached_input,
            "candidatesTokenCount": output,
            "totalTokenCount": input.saturating_add(output),
        });
        out.push(last.clone());
        last["candidates"][0]["content"]["parts"] = std::mem::take(&mut self.parts).into();
        last
    }
}
