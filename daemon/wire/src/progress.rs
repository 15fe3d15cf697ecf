//! Follows a reply frame by frame, in constant memory.

use serde_json::Value;

use crate::Wire;
use crate::chunk::{Chunk, DataKind};
use crate::event::{Event, StopReason, TokenUsage};

/// The sum of a reply's [`Event`]s so far, apart from its text.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct Progress {
    pub(crate) wire: Wire,
    pub tokens: Option<TokenUsage>,
    pub cost: Option<f64>,
    /// The bytes of text, reasoning and arguments, for an estimate of the output.
    pub size: usize,
    pub begun: bool,
    pub tool_calls: bool,
    pub stop: Option<StopReason>,
    pub complete: bool,
    pub over: bool,
    pub error: Option<String>,
}

impl Progress {
    pub fn new(wire: Wire) -> Self {
        Self { wire, ..Self::default() }
    }

    /// Data that is not JSON counts as a tool call: a more lenient parser might find one in it.
    pub fn read(&mut self, chunk: &Chunk) {
        match chunk.kind {
            DataKind::Absent => {}
            DataKind::Done => self.over = true,
            DataKind::Blank | DataKind::Invalid => (self.begun, self.tool_calls) = (true, true),
            DataKind::Json => drop(self.decode(&chunk.json)),
        }
    }

    /// Reads a reply that was not streamed.
    pub fn read_whole(&mut self, reply: &Value) {
        for frame in (self.wire.format().as_stream)(reply) {
            self.decode(&frame);
        }
        self.error = is_error(reply).then(|| reply.to_string());
    }

    /// Takes in the events of a frame's data, and returns them.
    pub(crate) fn decode(&mut self, json: &Value) -> Vec<Event> {
        let mut events = Vec::new();
        (self.wire.format().decode)(json, self, &mut events);
        events.extend(is_error(json).then(|| Event::Error(json.to_string())));
        self.size += text_length(&json["delta"]) + text_length(&json["choices"][0]["delta"]);
        self.size += text_length(&json["candidates"][0]["content"]);
        for event in &events {
            match event {
                Event::Begun => self.begun = true,
                Event::NewMessage | Event::Text(_) | Event::Reasoning(_) => {}
                Event::ToolCall => self.tool_calls = true,
                Event::Usage(tokens, cost) => (self.tokens, self.cost) = (Some(*tokens), *cost),
                // A later reason does not hide that the reply was cut or filtered.
                Event::Stop(_) if self.stop.is_some_and(|it| it != StopReason::Complete) => {}
                Event::Stop(reason) => self.stop = Some(*reason),
                Event::Complete => self.complete = true,
                Event::Over => self.over = true,
                Event::Error(error) => self.error = Some(error.clone()),
            }
        }
        events
    }
}

pub(crate) fn is_error(json: &Value) -> bool {
    !json["error"].is_null() || json["type"] == "error"
}

fn text_length(delta: &Value) -> usize {
    match delta {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(text_length).sum(),
        Value::Object(fields) => {
            let is_said = |name: &str| !matches!(name, "type" | "role" | "thoughtSignature");
            fields
                .iter()
                .filter(|(name, _)| is_said(name))
                .map(|(_, value)| text_length(value))
                .sum()
        }
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error_message;
    use crate::sse::Frame;

    fn check(wire: Wire, frames: &[&str], expected: Progress) {
        let mut progress = Progress::new(wire);
        for frame in frames {
            progress.read(&Chunk::parse(Frame(format!("data: {frame}\n\n").into())));
        }
        assert_eq!(progress, Progress { wire, size: progress.size, ..expected });
    }

    fn finished(tokens: TokenUsage) -> Progress {
        Progress {
            tokens: Some(tokens),
            begun: true,
            tool_calls: true,
            stop: Some(StopReason::Complete),
            complete: true,
            over: true,
            ..Progress::default()
        }
    }

    #[test]
    fn each_format_gives_the_same_facts() {
        let tokens =
            TokenUsage { input: 100, cached_input: 40, output: 7, ..TokenUsage::default() };
        let responses = [
            r#"{"type":"response.output_item.done","item":{"type":"custom_tool_call"}}"#,
            r#"{"type":"response.completed","response":{"error":null,"usage":{"input_tokens":100,"output_tokens":7,"input_tokens_details":{"cached_tokens":40}}}}"#,
        ];
        check(Wire::Responses, &responses, finished(tokens));
        let chat = [
            r#"{"choices":[{"delta":{"tool_calls":[{"index":0}]}}],"usage":null}"#,
            r#"{"choices":[{"delta":{},"finish_reason":"tool_calls"}]}"#,
            r#"{"choices":[],"usage":{"prompt_tokens":100,"completion_tokens":7,"prompt_tokens_details":{"cached_tokens":40}}}"#,
            "[DONE]",
        ];
        check(Wire::Chat, &chat, finished(tokens));
        let messages = [
            r#"{"type":"message_start","message":{"usage":{"input_tokens":50,"cache_read_input_tokens":40,"cache_creation_input_tokens":10,"cache_creation":{"ephemeral_1h_input_tokens":4},"output_tokens":1}}}"#,
            r#"{"type":"content_block_start","content_block":{"type":"tool_use"}}"#,
            r#"{"type":"message_delta","delta":{"stop_reason":"tool_use"},"usage":{"output_tokens":7}}"#,
            r#"{"type":"message_stop"}"#,
        ];
        check(
            Wire::Messages,
            &messages,
            finished(TokenUsage { cache_write: 10, cache_write_1h: 4, ..tokens }),
        );
    }

    #[test]
    fn text_is_not_a_tool_call_and_a_last_frame_is_not_a_complete_reply() {
        let frames = [
            r#"{"choices":[{"delta":{"content":"a","tool_calls":[]},"finish_reason":null}]}"#,
            "[DONE]",
        ];
        check(Wire::Chat, &frames, Progress { begun: true, over: true, ..Progress::default() });
    }

    #[test]
    fn data_that_is_not_json_and_an_unknown_item_count_as_tool_calls() {
        let called = Progress { begun: true, tool_calls: true, ..Progress::default() };
        for wire in Wire::ALL {
            check(wire, &["{'a':1}"], called.clone());
            check(wire, &[""], called.clone());
        }
        let unknown = r#"{"type":"response.output_item.added","item":{"type":"new"}}"#;
        check(Wire::Responses, &[unknown], called);
    }

    #[test]
    fn each_format_reads_its_own_final_error() {
        for wire in Wire::ALL {
            let mut progress = Progress::new(wire);
            progress.read(&Chunk::parse(Frame(wire.final_error("ended"))));
            assert_eq!(error_message(&progress.error.unwrap()), "ended");
        }
    }
}
