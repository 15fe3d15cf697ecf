//! What is read of a held reply, and what is passed on.

use serde_json::{Value, json};

use super::*;
use crate::Progress;
use crate::formats::gemini::reply::frame_of;
use crate::sse::Splitter;

fn split(bytes: &[u8]) -> Vec<Chunk> {
    let mut splitter = Splitter::default();
    splitter.push(bytes);
    std::iter::from_fn(|| splitter.frame().unwrap()).map(Chunk::parse).collect()
}

fn read(wire: Wire, frames: &[Value]) -> Result<HeldReply, &'static str> {
    let stream: String = frames.iter().map(|json| format!("data: {json}\n\n")).collect();
    HeldReply::read(wire, split(stream.as_bytes()), true)
}

/// In each format: the text `raw words` in two parts, and calls to `a` and `b`.
fn replies() -> [(Wire, Vec<Value>); 4] {
    let message = |text| json!({"type": "message", "id": "m", "content": [{"type": "output_text", "text": text}]});
    let call = |name: &str| json!({"type": "function_call", "call_id": name, "name": name, "arguments": format!("{{\"{name}\":1}}"), "extra": 7});
    let done = |item: Value| json!({"type": "response.output_item.done", "item": item});
    let responses = vec![
        json!({"type": "response.output_text.delta", "delta": "raw "}),
        done(message("raw ")),
        done(message("words")),
        json!({"type": "response.function_call_arguments.delta", "delta": "smuggled"}),
        done(call("a")),
        done(call("b")),
        json!({"type": "response.completed", "response": {"output": [message("raw words"), call("a"), call("b"), call("smuggled")]}}),
    ];
    let delta = |delta: Value| json!({"choices": [{"delta": delta}]});
    let chat = vec![
        delta(json!({"content": "raw "})),
        delta(
            json!({"content": "words", "tool_calls": [{"index": 0, "id": "a", "extra": 7, "function": {"name": "a", "arguments": "{\"a\""}}]}),
        ),
        delta(json!({"tool_calls": [{"index": 0, "function": {"arguments": ":1}"}}]})),
        json!({"choices": [{"finish_reason": "tool_calls", "delta": {"tool_calls": [{"index": 0, "id": "b", "function": {"name": "b", "arguments": {"b": 1}}}]}}]}),
    ];
    let start = |index: u8, block: Value| json!({"type": "content_block_start", "index": index, "content_block": block});
    let more = |index: u8, delta: Value| json!({"type": "content_block_delta", "index": index, "delta": delta});
    let messages = vec![
        start(0, json!({"type": "text", "text": "raw "})),
        start(1, json!({"type": "text", "text": ""})),
        more(1, json!({"text": "words"})),
        start(
            2,
            json!({"type": "tool_use", "id": "a", "name": "a", "extra": 7, "input": {"smuggled": 1}}),
        ),
        more(2, json!({"partial_json": "{\"a\":1}"})),
        start(3, json!({"type": "tool_use", "id": "b", "name": "b", "input": {"b": 1}})),
    ];
    let gemini = vec![
        json!({"candidates": [{"content": {"parts": [{"text": "raw "}]}, "groundingMetadata": {"text": "raw"}}]}),
        frame_of(vec![
            json!({"text": "words"}),
            json!({"extra": 7, "functionCall": {"id": "a", "name": "a", "args": {"a": 1}, "partialArgs": "smuggled"}}),
        ]),
        frame_of(vec![
            json!({"functionCall": {"id": "b", "name": " b\u{feff}", "args": {"b": 1}}}),
        ]),
    ];
    [
        (Wire::Responses, responses),
        (Wire::Chat, chat),
        (Wire::Messages, messages),
        (Wire::Gemini, gemini),
    ]
}

fn brief(held: &HeldReply) -> Vec<[&str; 3]> {
    held.calls.iter().map(|call| [&*call.id, &call.name, &call.arguments]).collect()
}

#[test]
fn only_what_was_judged_is_passed_on() {
    for (wire, frames) in replies() {
        let held = read(wire, &frames).unwrap();
        let calls = [["a", "a", r#"{"a":1}"#], ["b", "b", r#"{"b":1}"#]];
        assert_eq!((held.text.as_deref(), brief(&held)), (Some("raw words"), calls.to_vec()));
        let passed = held.write();
        let text = String::from_utf8_lossy(&passed);
        assert!(text.contains(r#""extra":7"#) && !text.contains("smuggled"), "{text}");
        let again = HeldReply::read(wire, split(&passed), true).unwrap();
        assert_eq!((again.text.as_deref(), brief(&again)), (Some("raw words"), calls.to_vec()));
    }
}

#[test]
fn a_swapped_call_and_replaced_text_leave_no_trace() {
    for (wire, frames) in replies() {
        let mut held = read(wire, &frames).unwrap();
        held.calls[1].swap("nothing");
        held.replacement = Some("marker".into());
        let passed = held.write();
        let text = String::from_utf8_lossy(&passed);
        assert!(["raw", "words", r#"\"b\""#].iter().all(|word| !text.contains(word)), "{text}");
        assert!(!text.contains(r#""index":3"#), "{text}");
        let again = HeldReply::read(wire, split(&passed), true).unwrap();
        let calls = vec![["a", "a", r#"{"a":1}"#], ["b", "nothing", "{}"]];
        assert_eq!((again.text.as_deref(), brief(&again)), (Some("marker"), calls));
    }
}

#[test]
fn a_reply_that_cannot_be_read_is_not_passed_on() {
    let start =
        json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text"}});
    for (wire, frames) in [
        (Wire::Chat, vec![json!({"choices": [{"delta": {"function_call": {"name": "a"}}}]})]),
        (Wire::Chat, vec![json!({"choices": [{"message": {"tool_calls": [{}]}}]})]),
        (Wire::Messages, vec![start.clone(), start]),
        (Wire::Gemini, vec![frame_of(vec![json!({"function_call": {"name": "a"}})])]),
        (Wire::Gemini, vec![json!({"candidates": [{}, {}]})]),
        (Wire::Gemini, vec![json!({"candidates": {"0": {}}})]),
        (Wire::Messages, vec![json!({"type": "message_start", "message": {"content": [{}]}})]),
    ] {
        assert!(read(wire, &frames).is_err(), "{frames:?}");
    }
    assert!(HeldReply::read(Wire::Responses, split(b"data: {'a':1}\n\n"), false).is_err());
}

#[test]
fn the_gateways_own_reply_is_complete_in_each_format() {
    for (wire, _) in replies() {
        let frames = split(&wire.text_reply("m", "the end"));
        let mut progress = Progress::new(wire);
        frames.iter().for_each(|chunk| progress.read(chunk));
        // Gemini's stream has no last frame.
        assert!(
            progress.complete && progress.over == (wire != Wire::Gemini) && !progress.tool_calls
        );
        assert_eq!(HeldReply::read(wire, frames, true).unwrap().text.as_deref(), Some("the end"));
    }
}
