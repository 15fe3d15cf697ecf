//! Reads and writes a reply in the Chat Completions format.

use serde_json::{Map, Value, json};

use super::codec::{
    Block, Decoder, Encoder, End, Head, MAX_BLOCKS, Piece, Pieces, Speech, TOO_MANY_BLOCKS,
    UNKNOWN_CALL,
};
use crate::event::{StopReason, TokenUsage};
use crate::formats::chat::{
    CALL_EXTRAS, Gathered, REASONING_KEYS, first_delta, gather_piece, joined, merge, with_call,
};
use crate::json::{as_str, list};

/// Calls may be interleaved, so they are known only at the end.
#[derive(Default)]
pub(super) struct Reader {
    calls: Vec<Gathered>,
    /// The fields of reasoning that no seal has yet, or null.
    unsealed: Value,
    is_thinking: bool,
}

impl Reader {
    fn seal(&mut self, out: &mut Pieces) {
        let mut data = self.unsealed.take();
        // OpenRouter gives the text twice, and wants only the details back.
        if let Some(fields) = data.as_object_mut().filter(|it| it.contains_key("reasoning_details"))
        {
            fields.remove("reasoning");
        }
        if std::mem::take(&mut self.is_thinking) || !data.is_null() {
            out.found.push(Piece::Seal(data));
        }
    }
}

/// The fields with these keys that say anything.
fn pick<'a>(get: impl Fn(&str) -> Option<&'a Value>, keys: &[&str]) -> Map<String, Value> {
    let says = |value: &&Value| !value.is_null() && *value != "" && **value != json!([]);
    keys.iter().filter_map(|key| Some(((*key).into(), get(key).filter(says)?.clone()))).collect()
}

impl Decoder for Reader {
    fn read(&mut self, frame: &Value, out: &mut Pieces) -> Result<(), &'static str> {
        let delta = first_delta(frame);
        let calls = &delta["tool_calls"];
        if !delta["function_call"].is_null() || !(calls.is_array() || calls.is_null()) {
            return Err(UNKNOWN_CALL);
        }
        let reasoning = pick(|key| delta.get(key), &REASONING_KEYS);
        if !reasoning.is_empty() {
            merge(&mut self.unsealed, reasoning);
        }
        // Mistral has its thoughts among the parts of the content.
        let thoughts = ["reasoning_content", "reasoning"].map(|key| as_str(&delta[key]).to_owned());
        let in_parts = list(&delta["content"]).map(|part| joined(&part["thinking"])).collect();
        if let Some(thought) = thoughts.into_iter().chain([in_parts]).find(|it| !it.is_empty()) {
            self.is_thinking = true;
            out.say(Speech::Reasoning, &thought);
        }
        let text = joined(&delta["content"]) + as_str(&delta["refusal"]);
        if !text.is_empty() && self.is_thinking {
            self.seal(out);
        }
        out.say(Speech::Text, &text);
        for piece in list(calls) {
            if !matches!(as_str(&piece["type"]), "" | "function") {
                return Err(UNKNOWN_CALL);
            }
            gather_piece(&mut self.calls, piece);
            if self.calls.len() > MAX_BLOCKS {
                return Err(TOO_MANY_BLOCKS);
            }
        }
        Ok(())
    }

    fn finish(&mut self, out: &mut Pieces) {
        let mut calls = std::mem::take(&mut self.calls);
        for Gathered { call, fields, .. } in &mut calls {
            out.identify(call);
            let extras = pick(|key| fields.get(key), &CALL_EXTRAS);
            if !extras.is_empty() {
                self.unsealed["tool_calls"][&call.id] = extras.into();
            }
        }
        // Runtimes take a reply's last block for its answer, so no seal follows a final text.
        if self.is_thinking || !calls.is_empty() {
            self.seal(out);
        }
        out.found.extend(calls.into_iter().map(|gathered| Piece::Call(gathered.call)));
    }
}

/// A seal goes where OpenRouter puts encrypted reasoning, which many clients send back.
pub(super) struct Writer {
    head: Head,
    text: String,
    reasoning: String,
    seals: Vec<Value>,
    calls: Vec<Value>,
    /// Whether the open block has said nothing yet. One that has only a seal never does.
    is_new: bool,
}

impl Writer {
    pub fn new(head: Head) -> Self {
        let (text, reasoning, seals, calls) = Default::default();
        Self { head, text, reasoning, seals, calls, is_new: false }
    }

    fn envelope(&self, object: &str, choices: Value) -> Value {
        let Head { id, model, created } = &self.head;
        let mut json = json!({"id": format!("chatcmpl-{id}"), "object": object, "created": created, "model": model});
        json["choices"] = choices;
        json
    }

    fn chunk(&self, delta: &Value, finish_reason: Option<&str>) -> Value {
        let choice = json!([{"index": 0, "delta": delta, "finish_reason": finish_reason}]);
        self.envelope("chat.completion.chunk", choice)
    }
}

impl Encoder for Writer {
    fn start(&mut self, _tokens: TokenUsage, out: &mut Vec<Value>) {
        out.push(self.chunk(&json!({"role": "assistant"}), None));
    }

    fn open(&mut self, _speech: Speech, _out: &mut Vec<Value>) {
        self.is_new = true;
    }

    /// This format has one text and one thought, so a blank line parts several.
    fn delta(&mut self, speech: Speech, text: &str, out: &mut Vec<Value>) {
        let earlier = if speech == Speech::Text { &self.text } else { &self.reasoning };
        if std::mem::take(&mut self.is_new) && !earlier.is_empty() && !earlier.ends_with("\n\n") {
            self.delta(speech, "\n\n", out);
        }
        let (key, all) = match speech {
            Speech::Text => ("content", &mut self.text),
            Speech::Reasoning => ("reasoning_content", &mut self.reasoning),
        };
        *all += text;
        out.push(self.chunk(&json!({key: text}), None));
    }

    fn close(&mut self, block: Block, out: &mut Vec<Value>) {
        let (key, all, mut entry) = match block {
            Block::Text(_) => return,
            Block::Reasoning { seal, .. } => (
                "reasoning_details",
                &mut self.seals,
                json!({"type": "reasoning.encrypted", "data": seal}),
            ),
            Block::Call(call) => {
                ("tool_calls", &mut self.calls, with_call(Map::new(), &call, &call.arguments))
            }
        };
        all.push(entry.clone());
        entry["index"] = json!(all.len() - 1);
        out.push(self.chunk(&json!({key: [entry]}), None));
    }

    fn finish(&mut self, end: &End, out: &mut Vec<Value>) -> Value {
        let reason = match end.stop {
            StopReason::Complete if end.has_calls => "tool_calls",
            StopReason::Complete => "stop",
            StopReason::Length => "length",
            StopReason::Filtered => "content_filter",
        };
        let TokenUsage { input, cached_input, cache_write, output, .. } = end.tokens;
        let usage = json!({
            "prompt_tokens": input,
            "completion_tokens": output,
            "total_tokens": input.saturating_add(output),
            "prompt_tokens_details": {"cached_tokens": cached_input, "cache_write_tokens": cache_write},
        });
        // With the last choice, the usage also reaches clients that expect one in every chunk.
        let mut last = self.chunk(&json!({}), Some(reason));
        last["usage"] = usage.clone();
        out.push(last);

        let all = json!({
            "reasoning_content": self.reasoning,
            "reasoning_details": self.seals,
            "tool_calls": self.calls,
        });
        let keys = ["reasoning_content", "reasoning_details", "tool_calls"];
        let mut message = Value::from(pick(|key| all.get(key), &keys));
        message["role"] = json!("assistant");
        message["content"] = json!(Some(&self.text).filter(|text| !text.is_empty()));
        let choice = json!([{"index": 0, "message": message, "finish_reason": reason}]);
        let mut whole = self.envelope("chat.completion", choice);
        whole["usage"] = usage;
        whole
    }
}
