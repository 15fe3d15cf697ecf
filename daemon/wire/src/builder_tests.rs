//! Replies from servers with quirks, and how they go back in a request.

use serde_json::json;

use super::*;
use crate::json::list;
use crate::{Message, Request};

fn read(wire: Wire, frames: &[Value]) -> ((Reply, StopReason), Vec<Event>) {
    let mut events = Vec::new();
    let mut sink = |event| events.push(event);
    let mut builder = ReplyBuilder::new(wire, &mut sink);
    frames.iter().for_each(|frame| builder.read(&frame.to_string()).unwrap());
    (builder.finish().unwrap(), events)
}

fn chat(deltas: Value, finish: &str) -> ((Reply, StopReason), Vec<Event>) {
    let chunks = list(&deltas).map(|delta| json!({"choices": [{"delta": delta}]}));
    let last = json!({"choices": [{"finish_reason": finish}]});
    read(Wire::Chat, &chunks.chain([last]).collect::<Vec<_>>())
}

fn body(wire: Wire, messages: &[Message]) -> Value {
    Request { wire, messages, ..Request::default() }.body()
}

#[test]
fn calls_are_told_apart_however_a_server_marks_them() {
    let part = |index: Option<u8>, id: &str, name: &str, arguments: Value| json!({"index": index, "id": id, "function": {"name": name, "arguments": arguments}});
    let (one, two) = (json!(r#"{"n":1}"#), json!(r#"{"n":1}"#.replace('1', "2")));
    let (open, end1, end2) = (json!(r#"{"n":"#), json!("1}"), json!("2}"));
    let [first, second] = [Some(0), Some(1)];
    let cases = [
        (
            "interleaved",
            vec![
                part(first, "a", "f", open.clone()),
                part(second, "b", "f", open.clone()),
                part(first, "", "", end1.clone()),
                part(second, "", "", end2.clone()),
            ],
        ),
        ("one index", vec![part(first, "a", "f", one.clone()), part(first, "b", "f", two.clone())]),
        (
            "no ids or indexes",
            vec![
                part(None, "", "f", one.clone()),
                part(None, "", "f", open.clone()),
                part(None, "", "", end2.clone()),
            ],
        ),
        (
            "objects",
            vec![part(first, "", "f", json!({"n": 1})), part(first, "", "f", json!({"n": 2}))],
        ),
        (
            "all repeated",
            vec![
                part(first, "a", "f", open.clone()),
                part(first, "a", "f", end1.clone()),
                part(first, "a", "f", json!("")),
                part(second, "b", "f", two.clone()),
            ],
        ),
        (
            "an id for each piece",
            vec![
                part(first, "a", "f", open),
                part(first, "x", "", end1),
                part(second, "b", "f", two.clone()),
            ],
        ),
    ];
    for (case, parts) in cases {
        let apart = parts.iter().map(|part| json!({"tool_calls": [part]})).collect();
        for deltas in [apart, json!([{"tool_calls": parts}])] {
            let calls = chat(deltas, "stop").0.0.calls();
            let found: Vec<_> =
                calls.iter().map(|call| json!([call.name, call.arguments])).collect();
            assert_eq!(found, [json!(["f", one]), json!(["f", two])], "{case}");
            assert!(
                calls[0].id != calls[1].id
                    && (calls[0].id == "a" || calls[0].id.starts_with("call_")),
                "{case}"
            );
        }
    }
}

#[test]
fn a_chat_message_goes_back_with_the_fields_that_we_do_not_know() {
    let signed = json!({"google": {"thought_signature": "c2ln"}});
    let deltas = json!([
        {"role": "assistant", "reasoning_content": "ha", "reasoning": "ha", "channel": "a", "tool_calls": null},
        {"role": "assistant", "reasoning_content": "ha", "channel": "a", "thinking_blocks": [{"type": "thinking", "thinking": "ha"}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "ha"}, {"type": "thinking", "signature": "s"}]},
        {"content": [{"type": "text", "text": "Hi"}], "thinking_blocks": [{"type": "thinking", "thinking": "next"}]},
        {"tool_calls": [{"index": 0, "id": "a", "function": {"name": "f"}, "extra_content": signed}, 7]},
    ]);
    let ((reply, _), events) = chat(deltas, "tool_calls");
    let thought = Event::Reasoning("ha".into());
    assert_eq!(events, [thought.clone(), thought, Event::Text("Hi".into())]);
    let expected = json!({
        "role": "assistant", "content": "Hi", "reasoning_content": "haha", "reasoning": "ha", "channel": "a",
        "thinking_blocks": [{"type": "thinking", "thinking": "haha", "signature": "s"}, {"type": "thinking", "thinking": "next"}],
        "tool_calls": [{"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}, "extra_content": signed}],
    });
    assert_eq!(body(Wire::Chat, &[Message::Reply(reply)])["messages"][1], expected);
}

#[test]
fn responses_are_whole_whichever_events_a_server_leaves_out() {
    let message = json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hi", "annotations": []}]});
    let delta = json!({"type": "response.output_text.delta", "delta": "Hi"});
    let done = json!({"type": "response.output_item.done", "item": message});
    let end = |output: Value| json!({"type": "response.completed", "response": {"output": output}});
    for frames in [
        vec![delta.clone(), json!({"type": "keepalive"}), done.clone(), end(json!([message]))],
        vec![done, end(json!([]))],
        vec![end(json!([message]))],
        vec![delta, end(Value::Null)],
    ] {
        let ((reply, _), events) = read(Wire::Responses, &frames);
        assert_eq!(
            (json!(reply.items), events),
            (json!([message]), vec![Event::Text("Hi".into())])
        );
    }
    assert!(ReplyBuilder::new(Wire::Responses, &mut drop).finish().is_err());
}

#[test]
fn what_a_provider_would_refuse_in_a_history_does_not_go_back() {
    let cut =
        json!([{"tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{\"n"}}]}]);
    let (reply, stop) = chat(cut, "length").0;
    assert!(stop == StopReason::Length && reply.calls()[0].input().is_err());
    let thought =
        Reply { wire: Wire::Responses, items: vec![json!({"type": "reasoning"})], tokens: None };
    let messages = [Message::Reply(thought), Message::Reply(reply)];
    let call = json!({"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}});
    assert_eq!(
        body(Wire::Chat, &messages)["messages"][1],
        json!({"role": "assistant", "content": null, "tool_calls": [call]})
    );
    assert_eq!(
        body(Wire::Responses, &messages)["input"],
        json!([{"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}])
    );
    assert_eq!(
        body(Wire::Messages, &messages)["messages"],
        json!([{"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}])
    );
}

#[test]
fn nothing_is_stored_and_reasoning_is_asked_of_models_that_may_have_it() {
    for (model, asked) in [
        ("gpt-5.5", true),
        ("qwen-chat", true),
        ("gpt-4.1", false),
        ("openai/gpt-5-chat-latest", false),
    ] {
        let body = Request { wire: Wire::Responses, model, ..Request::default() }.body();
        assert_eq!(
            (&body["store"], body["include"][0] == "reasoning.encrypted_content"),
            (&json!(false), asked),
            "{model}"
        );
    }
}

#[test]
fn a_reply_that_was_not_streamed_is_read_alike_in_each_format() {
    let usage = json!({"input_tokens": 5, "output_tokens": 2});
    let bodies = [
        json!({"usage": usage, "incomplete_details": {"reason": "max_output_tokens"}, "output": [
            {"type": "message", "content": [{"text": "Hi"}]},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        ]}),
        json!({"usage": {"prompt_tokens": 5, "completion_tokens": 2}, "choices": [{"finish_reason": "length", "message":
            {"content": "Hi", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]},
        }]}),
        json!({"usage": usage, "stop_reason": "max_tokens", "content": [
            {"type": "text", "text": "Hi"},
            {"type": "tool_use", "id": "a", "name": "f", "input": {}},
        ]}),
        json!({"usageMetadata": {"promptTokenCount": 5, "candidatesTokenCount": 2}, "candidates": [{"finishReason": "MAX_TOKENS", "content":
            {"parts": [{"text": "Hi"}, {"functionCall": {"id": "a", "name": "f"}}]},
        }]}),
    ];
    for (wire, body) in Wire::ALL.into_iter().zip(bodies) {
        let mut events = Vec::new();
        let mut sink = |event| events.push(event);
        let mut builder = ReplyBuilder::new(wire, &mut sink);
        builder.read_whole(&body.to_string()).unwrap();
        let (reply, stop) = builder.finish().unwrap();
        let call = crate::NativeCall::function(&json!("a"), &json!("f"), &json!({}));
        assert_eq!(
            (events, reply.calls(), reply.tokens, stop),
            (vec![Event::Text("Hi".into())], vec![call], Some(7), StopReason::Length)
        );
        let mut progress = Progress::new(wire);
        progress.read_whole(&body);
        assert!(progress.tool_calls && progress.error.is_none(), "{wire:?}");
    }
}
