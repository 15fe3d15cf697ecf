//! Reads and writes a reply in the Messages format.

use serde_json::{Value, json};

use super::codec::{Block, Decoder, Encoder, End, Head, Piece, Pieces, Speech, UNKNOWN_CALL};
use crate::call::NativeCall;
use crate::event::{StopReason, TokenUsage};
use crate::formats::messages::{DELTA, START, STOP, text_block};
use crate::json::{as_str, string};
use crate::translate::names::escape_id;

/// Some servers begin a block before they end the last, so several may be open.
#[derive(Default)]
pub(super) struct Reader {
    open: Vec<OpenBlock>,
}

struct OpenBlock {
    index: Value,
    block: Value,
    /// The pieces of a call's input.
    input: String,
}

/// Far more than any server has open at once.
const MAX_OPEN: usize = 256;

impl OpenBlock {
    fn close(self, out: &mut Pieces) {
        let block = self.block;
        match as_str(&block["type"]) {
            "tool_use" => {
                let mut call = NativeCall::function(&block["id"], &block["name"], &block["input"]);
                if !self.input.is_empty() {
                    call.arguments = self.input;
                }
                out.call(call);
            }
            // A thought that was cut has no signature, and Anthropic would refuse it.
            "thinking" if as_str(&block["signature"]).is_empty() => out.found.push(Piece::Break),
            "thinking" | "redacted_thinking" => out.found.push(Piece::Seal(block)),
            _ => out.found.push(Piece::Break),
        }
    }
}

impl Decoder for Reader {
    fn read(&mut self, frame: &Value, out: &mut Pieces) -> Result<(), &'static str> {
        let (index, block, delta) = (&frame["index"], &frame["content_block"], &frame["delta"]);
        let place = self.open.iter().rposition(|open| open.index == *index);
        match (as_str(&frame["type"]), place) {
            ("message_start", _) if !frame["message"]["content"][0].is_null() => {
                return Err("its first frame has content");
            }
            (START, _) => {
                let kind = as_str(&block["type"]);
                if kind.ends_with("_tool_use") {
                    return Err(UNKNOWN_CALL);
                }
                if let Some(place) = place {
                    self.open.remove(place).close(out);
                }
                if !block.is_object() || self.open.len() == MAX_OPEN {
                    return Err("its blocks are not begun and ended properly");
                }
                out.say(Speech::Reasoning, as_str(&block["thinking"]));
                out.say(Speech::Text, as_str(&block["text"]));
                let (index, block) = (index.clone(), block.clone());
                self.open.push(OpenBlock { index, block, input: String::new() });
            }
            (DELTA, Some(place)) => {
                let open = &mut self.open[place];
                out.say(Speech::Reasoning, as_str(&delta["thinking"]));
                out.say(Speech::Text, as_str(&delta["text"]));
                open.input += as_str(&delta["partial_json"]);
                for key in
                    ["thinking", "signature"].into_iter().filter(|key| delta[key].is_string())
                {
                    match &mut open.block[key] {
                        Value::String(text) => *text += as_str(&delta[key]),
                        other => *other = string(&delta[key]).into(),
                    }
                }
            }
            (DELTA, None) => return Err("its blocks are not begun and ended properly"),
            (STOP, Some(place)) => self.open.remove(place).close(out),
            _ => {}
        }
        Ok(())
    }

    fn finish(&mut self, out: &mut Pieces) {
        self.open.drain(..).for_each(|open| open.close(out));
    }
}

/// A seal goes in the signature of a thinking block.
pub(super) struct Writer {
    head: Head,
    /// The finished blocks. Their number is the index of the next.
    content: Vec<Value>,
}

impl Writer {
    pub fn new(head: Head) -> Self {
        Self { head, content: Vec::new() }
    }

    fn message(&self, tokens: TokenUsage) -> Value {
        json!({
            "id": format!("msg_{}", self.head.id),
            "type": "message",
            "role": "assistant",
            "model": self.head.model,
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
            "usage": {
                "input_tokens": tokens.fresh_input(),
                "cache_read_input_tokens": tokens.cached_input,
                "cache_creation_input_tokens": tokens.cache_write,
                "output_tokens": tokens.output,
            },
        })
    }

    fn frame(&self, kind: &str, key: &str, value: &Value) -> Value {
        json!({"type": kind, "index": self.content.len(), key: value})
    }
}

impl Encoder for Writer {
    fn start(&mut self, tokens: TokenUsage, out: &mut Vec<Value>) {
        out.push(json!({"type": "message_start", "message": self.message(tokens)}));
    }

    fn open(&mut self, speech: Speech, out: &mut Vec<Value>) {
        let block = match speech {
            Speech::Text => text_block(""),
            Speech::Reasoning => json!({"type": "thinking", "thinking": "", "signature": ""}),
        };
        out.push(self.frame(START, "content_block", &block));
    }

    fn delta(&mut self, speech: Speech, text: &str, out: &mut Vec<Value>) {
        let delta = match speech {
            Speech::Text => json!({"type": "text_delta", "text": text}),
            Speech::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
        };
        out.push(self.frame(DELTA, "delta", &delta));
    }

    fn close(&mut self, block: Block, out: &mut Vec<Value>) {
        let whole = match block {
            Block::Text(text) => text_block(&text),
            Block::Reasoning { text, seal } => {
                let delta = json!({"type": "signature_delta", "signature": seal});
                out.push(self.frame(DELTA, "delta", &delta));
                json!({"type": "thinking", "thinking": text, "signature": seal})
            }
            Block::Call(call) => {
                let id = escape_id(&call.id);
                let mut block =
                    json!({"type": "tool_use", "id": id, "name": call.name, "input": {}});
                out.push(self.frame(START, "content_block", &block));
                let delta = json!({"type": "input_json_delta", "partial_json": call.arguments});
                out.push(self.frame(DELTA, "delta", &delta));
                block["input"] = call.input().unwrap_or(json!({}));
                block
            }
        };
        out.push(json!({"type": STOP, "index": self.content.len()}));
        self.content.push(whole);
    }

    fn finish(&mut self, end: &End, out: &mut Vec<Value>) -> Value {
        let reason = match end.stop {
            StopReason::Complete if end.has_calls => "tool_use",
            StopReason::Complete => "end_turn",
            StopReason::Length => "max_tokens",
            StopReason::Filtered => "refusal",
        };
        let mut message = self.message(end.tokens);
        let delta = json!({"stop_reason": reason, "stop_sequence": null});
        out.push(json!({"type": "message_delta", "delta": delta, "usage": message["usage"]}));
        out.push(json!({"type": "message_stop"}));
        message["stop_reason"] = json!(reason);
        message["content"] = std::mem::take(&mut self.content).into();
        message
    }
}
