//! The wire formats. Each maps its frames onto the same few facts, and changes none of them.

mod chat;
mod messages;
mod responses;

pub(super) use cavvy_agent::is_overflow;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

pub(super) use self::responses::is_call;
use super::Tokens;

/// What a runtime is told when a call cannot go on; the user gets the real cause in `done`.
/// opencode retries any error whose text has a word or a number that looks transient.
pub(super) const ENDED: &str = "cavvy ended this model call, and has told the user why";

/// The data of the last frame of a Chat Completions stream.
pub(super) const DONE: &[u8] = b"[DONE]";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Wire {
    /// OpenAI Responses.
    Responses,
    /// OpenAI Chat Completions.
    Chat,
    /// Anthropic Messages.
    Messages,
}

/// What a reply has said so far.
#[derive(Debug, Default, Clone, PartialEq)]
pub(super) struct Reading {
    pub tokens: Option<Tokens>,
    /// The cost in dollars, which some proxies put beside the usage.
    pub cost: Option<f64>,
    /// It has gone beyond the opening frames, which say only that a reply is coming.
    pub begun: bool,
    pub tool_calls: bool,
    /// The model has finished its reply.
    pub complete: bool,
    /// No more frames follow.
    pub over: bool,
    /// The provider's error object.
    pub error: Option<Value>,
}

impl Wire {
    /// The path below a provider's base URL.
    pub(super) fn path(self) -> &'static str {
        match self {
            Self::Responses => "responses",
            Self::Chat => "chat/completions",
            Self::Messages => "messages",
        }
    }

    pub(super) fn at(path: &str) -> Option<Self> {
        [Self::Responses, Self::Chat, Self::Messages]
            .into_iter()
            .find(|wire| path.strip_prefix("/v1/") == Some(wire.path()))
    }

    /// Returns how many bytes of text, reasoning and arguments the frame adds to the reply.
    pub(super) fn read_frame(self, data: &[u8], reading: &mut Reading) -> usize {
        if data.trim_ascii() == DONE {
            reading.over = true;
            return 0;
        }
        let Ok(frame) = serde_json::from_slice::<Value>(data) else {
            // A more lenient parser might find a call in it.
            (reading.begun, reading.tool_calls) = (true, true);
            return 0;
        };
        match self {
            Self::Responses => responses::frame(&frame, reading),
            Self::Chat => chat::reply(&frame, reading),
            Self::Messages => messages::frame(&frame, reading),
        }
        read_error(&frame, reading);
        text_length(&frame["delta"]) + text_length(&frame["choices"][0]["delta"])
    }

    /// Reads a reply that was not streamed.
    pub(super) fn read_whole(self, reply: &Value, reading: &mut Reading) {
        match self {
            Self::Responses => responses::reply(reply, reading),
            Self::Chat => chat::reply(reply, reading),
            Self::Messages => messages::reply(reply, reading),
        }
        read_error(reply, reading);
    }

    /// A frame that makes a runtime give up a stream for good.
    pub(super) fn final_error(self) -> String {
        let error =
            json!({"type": "invalid_request_error", "code": "invalid_prompt", "message": ENDED});
        match self {
            Self::Responses => {
                let frame = json!({"type": "response.failed", "sequence_number": 0, "response": {"error": error}});
                format!("event: response.failed\ndata: {frame}\n\n")
            }
            Self::Chat => format!("data: {}\n\n", json!({"error": error})),
            Self::Messages => {
                format!("event: error\ndata: {}\n\n", json!({"type": "error", "error": error}))
            }
        }
    }
}

fn text_length(delta: &Value) -> usize {
    match delta {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(text_length).sum(),
        Value::Object(fields) => {
            let said = fields.iter().filter(|(name, _)| !matches!(&name[..], "type" | "role"));
            said.map(|(_, value)| text_length(value)).sum()
        }
        _ => 0,
    }
}

fn read_error(frame: &Value, reading: &mut Reading) {
    if !frame["error"].is_null() || frame["type"] == "error" {
        reading.error = Some(frame.clone());
    }
}

/// The message of an error in any of the shapes that providers use.
pub(super) fn error_message(json: &Value) -> Option<String> {
    [&json["error"]["message"], &json["error"], &json["message"], &json["detail"]]
        .into_iter()
        .find_map(Value::as_str)
        .map(str::to_owned)
}

/// Whether a frame's data was not cut short.
pub(super) fn is_whole(data: &[u8]) -> bool {
    data.trim_ascii() == DONE || serde_json::from_slice::<IgnoredAny>(data).is_ok()
}

/// Reads OpenAI's usage, whose two formats differ only in what they call input and output.
fn read_openai_usage(usage: &Value, [input, output]: [&str; 2], reading: &mut Reading) {
    let Some(input_tokens) = usage[format!("{input}_tokens")].as_u64() else { return };
    let details = &usage[format!("{input}_tokens_details")];
    let count = |value: &Value| value.as_u64().unwrap_or(0);
    reading.tokens = Some(Tokens {
        input: input_tokens,
        cached_input: count(&details["cached_tokens"]),
        cache_write: count(&details["cache_write_tokens"])
            .max(count(&usage["cache_creation_input_tokens"])),
        cache_write_1h: 0,
        output: count(&usage[format!("{output}_tokens")]),
    });
    reading.cost = usage["cost"].as_f64();
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(wire: Wire, frames: &[&str], expected: Reading) {
        let mut reading = Reading::default();
        for frame in frames {
            wire.read_frame(frame.as_bytes(), &mut reading);
        }
        assert_eq!(reading, expected);
    }

    fn finished(tokens: Tokens) -> Reading {
        Reading {
            tokens: Some(tokens),
            begun: true,
            tool_calls: true,
            complete: true,
            over: true,
            ..Reading::default()
        }
    }

    #[test]
    fn each_format_gives_the_same_facts() {
        let tokens = Tokens { input: 100, cached_input: 40, output: 7, ..Tokens::default() };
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
            r#"{"type":"message_delta","usage":{"output_tokens":7}}"#,
            r#"{"type":"message_stop"}"#,
        ];
        check(
            Wire::Messages,
            &messages,
            finished(Tokens { cache_write: 10, cache_write_1h: 4, ..tokens }),
        );
    }

    #[test]
    fn text_is_not_a_tool_call_and_a_last_frame_is_not_a_complete_reply() {
        let frames = [
            r#"{"choices":[{"delta":{"content":"a","tool_calls":[]},"finish_reason":null}]}"#,
            "[DONE]",
        ];
        check(Wire::Chat, &frames, Reading { begun: true, over: true, ..Reading::default() });
    }

    #[test]
    fn each_format_reads_its_own_final_error() {
        for wire in [Wire::Responses, Wire::Chat, Wire::Messages] {
            let mut reading = Reading::default();
            wire.read_frame(
                &cavvy_agent::sse::Frame(wire.final_error().into()).data().unwrap(),
                &mut reading,
            );
            assert_eq!(error_message(&reading.error.unwrap()).as_deref(), Some(ENDED));
        }
    }
}
