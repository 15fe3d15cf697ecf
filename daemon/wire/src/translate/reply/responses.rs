//! Reads and writes a reply in the Responses format.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::codec::{Block, Decoder, Encoder, End, Head, Piece, Pieces, Speech, UNKNOWN_CALL};
use crate::call::{CallForm, NativeCall};
use crate::event::{StopReason, TokenUsage};
use crate::formats::responses::{ADDED, DONE, call, is_call, item_text};
use crate::json::{as_str, list};

/// Servers differ in which of the deltas, the items' ends and the closing list they send.
#[derive(Default)]
pub(super) struct Reader {
    /// The ids of the items that have ended, and how many have.
    ended: HashSet<String>,
    count: usize,
    /// Whether deltas have come since the last item of each kind ended.
    streamed_text: bool,
    streamed_reasoning: bool,
}

fn identity(item: &Value) -> Option<&str> {
    item["call_id"].as_str().or(item["id"].as_str()).filter(|id| !id.is_empty())
}

impl Reader {
    fn end_item(&mut self, item: &Value, out: &mut Pieces) -> Result<(), &'static str> {
        self.ended.extend(identity(item).map(str::to_owned));
        self.count += 1;
        match as_str(&item["type"]) {
            "message" => {
                if !std::mem::take(&mut self.streamed_text) {
                    out.say(Speech::Text, &item_text(item));
                }
                out.found.push(Piece::Break);
            }
            "reasoning" => {
                if !std::mem::take(&mut self.streamed_reasoning) {
                    let parts = list(&item["summary"]).chain(list(&item["content"]));
                    let texts: Vec<_> = parts.map(|part| as_str(&part["text"])).collect();
                    out.say(Speech::Reasoning, &texts.join("\n\n"));
                }
                out.found.push(sealed(item).map_or(Piece::Break, Piece::Seal));
            }
            "function_call" => out.call(NativeCall { namespace: None, ..call(item) }),
            _ if is_call(item) => return Err(UNKNOWN_CALL),
            _ => {}
        }
        Ok(())
    }
}

/// The item as a request takes it. Nothing is stored, so an id and a summary alone are refused.
fn sealed(item: &Value) -> Option<Value> {
    let mut fields = item.as_object()?.clone();
    fields.retain(|key, value| key != "status" && !value.is_null());
    let has_content =
        !as_str(&item["encrypted_content"]).is_empty() || !item["content"][0].is_null();
    has_content.then(|| fields.into())
}

impl Decoder for Reader {
    fn read(&mut self, frame: &Value, out: &mut Pieces) -> Result<(), &'static str> {
        let delta = as_str(&frame["delta"]);
        match as_str(&frame["type"]) {
            "response.output_text.delta" | "response.refusal.delta" => {
                self.streamed_text |= !delta.is_empty();
                out.say(Speech::Text, delta);
            }
            "response.reasoning_summary_text.delta" | "response.reasoning_text.delta" => {
                self.streamed_reasoning |= !delta.is_empty();
                out.say(Speech::Reasoning, delta);
            }
            "response.reasoning_summary_part.added" if self.streamed_reasoning => {
                out.say(Speech::Reasoning, "\n\n");
            }
            DONE => self.end_item(&frame["item"], out)?,
            "response.completed" | "response.incomplete" => {
                let output: Vec<_> = list(&frame["response"]["output"]).collect();
                // Some servers give the items other ids here, so the count decides how many are new.
                let new = output.len().saturating_sub(self.count);
                let is_unseen =
                    |item: &&Value| identity(item).is_none_or(|id| !self.ended.contains(id));
                let unseen: Vec<_> = output.into_iter().filter(is_unseen).collect();
                for item in &unseen[unseen.len().saturating_sub(new)..] {
                    self.end_item(item, out)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn finish(&mut self, _out: &mut Pieces) {}
}

/// A seal goes in the encrypted content of a reasoning item.
pub(super) struct Writer {
    head: Head,
    /// The finished items. Their number is the index of the next.
    output: Vec<Value>,
    sequence: u64,
}

/// The words in which the events of a text and of a thought differ.
struct Words {
    id_prefix: &'static str,
    index_key: &'static str,
    part_event: &'static str,
    text_event: &'static str,
}

fn words(speech: Speech) -> Words {
    let (id_prefix, index_key, part_event, text_event) = match speech {
        Speech::Text => ("msg", "content_index", "content_part", "output_text"),
        Speech::Reasoning => {
            ("rs", "summary_index", "reasoning_summary_part", "reasoning_summary_text")
        }
    };
    Words { id_prefix, index_key, part_event, text_event }
}

fn part(speech: Speech, text: &str) -> Value {
    match speech {
        Speech::Text => json!({"type": "output_text", "text": text, "annotations": []}),
        Speech::Reasoning => json!({"type": "summary_text", "text": text}),
    }
}

impl Writer {
    pub fn new(head: Head) -> Self {
        Self { head, output: Vec::new(), sequence: 0 }
    }

    fn item_id(&self, prefix: &str) -> String {
        format!("{prefix}_{}{:04x}", self.head.id, self.output.len())
    }

    fn response(&self, status: &str) -> Value {
        json!({
            "id": format!("resp_{}", self.head.id),
            "object": "response",
            "created_at": self.head.created,
            "model": self.head.model,
            "status": status,
            "error": null,
            "incomplete_details": null,
            "output": [],
            "parallel_tool_calls": true,
            "tool_choice": "auto",
            "tools": [],
        })
    }

    fn put(&mut self, kind: &str, mut frame: Value, out: &mut Vec<Value>) {
        (frame["type"], frame["sequence_number"]) = (json!(kind), json!(self.sequence));
        self.sequence += 1;
        out.push(frame);
    }

    fn put_item(&mut self, kind: &str, item: &Value, out: &mut Vec<Value>) {
        self.put(kind, json!({"output_index": self.output.len(), "item": item}), out);
    }

    /// Writes an event about the one part of the open item.
    fn put_part(&mut self, speech: Speech, event: &str, mut frame: Value, out: &mut Vec<Value>) {
        let Words { id_prefix, index_key, .. } = words(speech);
        frame["item_id"] = json!(self.item_id(id_prefix));
        (frame["output_index"], frame[index_key]) = (json!(self.output.len()), json!(0));
        if event.starts_with("output_text") {
            frame["logprobs"] = json!([]);
        }
        self.put(&format!("response.{event}"), frame, out);
    }

    /// The item of a text or a thought. A thought has its part only once it has text.
    fn speech_item(&self, speech: Speech, text: Option<&str>) -> Value {
        let id = self.item_id(words(speech).id_prefix);
        let parts = Value::from_iter(text.map(|text| part(speech, text)));
        let status = if text.is_some() { "completed" } else { "in_progress" };
        match speech {
            Speech::Text => {
                json!({"id": id, "type": "message", "role": "assistant", "status": status, "content": parts})
            }
            Speech::Reasoning => json!({"id": id, "type": "reasoning", "summary": parts}),
        }
    }

    fn close_speech(&mut self, speech: Speech, text: &str, out: &mut Vec<Value>) -> Value {
        let Words { part_event, text_event, .. } = words(speech);
        self.put_part(speech, &format!("{text_event}.done"), json!({"text": text}), out);
        self.put_part(
            speech,
            &format!("{part_event}.done"),
            json!({"part": part(speech, text)}),
            out,
        );
        self.speech_item(speech, Some(text).filter(|text| !text.is_empty()))
    }

    fn close_call(&mut self, call: &NativeCall, out: &mut Vec<Value>) -> Value {
        let (kind, prefix, key) = match call.form {
            CallForm::Function => ("function_call", "fc", "arguments"),
            CallForm::Freeform => ("custom_tool_call", "ctc", "input"),
            CallForm::Other => ("tool_search_call", "tsc", "arguments"),
        };
        let id = self.item_id(prefix);
        let mut item = json!({"id": id, "type": kind, "call_id": call.id, "status": "in_progress"});
        if call.form == CallForm::Other {
            (item["execution"], item[key]) = (json!("client"), call.input().unwrap_or(json!({})));
            self.put_item(ADDED, &item, out);
        } else {
            (item["name"], item[key]) = (json!(call.name), json!(""));
            if let Some(namespace) = &call.namespace {
                item["namespace"] = json!(namespace);
            }
            self.put_item(ADDED, &item, out);
            for (event, field) in [("delta", "delta"), ("done", key)] {
                let index = self.output.len();
                let frame = json!({"item_id": id, "output_index": index, field: call.arguments});
                self.put(&format!("response.{kind}_{key}.{event}"), frame, out);
            }
            item[key] = json!(call.arguments);
        }
        item["status"] = json!("completed");
        item
    }
}

impl Encoder for Writer {
    fn start(&mut self, _tokens: TokenUsage, out: &mut Vec<Value>) {
        for kind in ["response.created", "response.in_progress"] {
            self.put(kind, json!({"response": self.response("in_progress")}), out);
        }
    }

    fn open(&mut self, speech: Speech, out: &mut Vec<Value>) {
        self.put_item(ADDED, &self.speech_item(speech, None), out);
        let event = format!("{}.added", words(speech).part_event);
        self.put_part(speech, &event, json!({"part": part(speech, "")}), out);
    }

    fn delta(&mut self, speech: Speech, text: &str, out: &mut Vec<Value>) {
        let event = format!("{}.delta", words(speech).text_event);
        self.put_part(speech, &event, json!({"delta": text}), out);
    }

    fn close(&mut self, block: Block, out: &mut Vec<Value>) {
        let item = match block {
            Block::Text(text) => self.close_speech(Speech::Text, &text, out),
            Block::Reasoning { text, seal } => {
                let mut item = self.close_speech(Speech::Reasoning, &text, out);
                item["encrypted_content"] = seal.into();
                item
            }
            Block::Call(call) => self.close_call(&call, out),
        };
        self.put_item(DONE, &item, out);
        self.output.push(item);
    }

    fn finish(&mut self, end: &End, out: &mut Vec<Value>) -> Value {
        let reason = match end.stop {
            StopReason::Complete => None,
            StopReason::Length => Some("max_output_tokens"),
            StopReason::Filtered => Some("content_filter"),
        };
        let status = if reason.is_some() { "incomplete" } else { "completed" };
        let mut response = self.response(status);
        response["incomplete_details"] = json!(reason.map(|reason| json!({"reason": reason})));
        response["output"] = std::mem::take(&mut self.output).into();
        let TokenUsage { input, cached_input, cache_write, output, .. } = end.tokens;
        response["usage"] = json!({
            "input_tokens": input,
            "input_tokens_details": {"cached_tokens": cached_input, "cache_write_tokens": cache_write},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": input.saturating_add(output),
        });
        self.put(&format!("response.{status}"), json!({"response": response}), out);
        response
    }
}
