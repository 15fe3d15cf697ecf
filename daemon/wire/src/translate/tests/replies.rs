//! Translated replies.

use serde_json::{Value, json};

use super::{chat_delta, chat_end, reply, target, translate};
use crate::translate::Translation;
use crate::{CallForm, Chunk, HeldReply, NativeCall, Progress, StopReason, Wire};

fn translation(runtime: Wire, provider: Wire) -> Translation {
    let tools = json!([
        {"type": "custom", "name": "apply_patch"},
        {"type": "tool_search", "execution": "client"},
        {"type": "namespace", "name": "mcp__host", "tools": [{"type": "function", "name": "find"}]},
    ]);
    let used =
        json!([{"type": "function_call", "call_id": "used", "name": "t", "arguments": "{}"}]);
    translate(runtime, &json!({"tools": tools, "input": used}), target(provider, "m")).1
}

fn chat_call(index: usize, id: &str, name: &str, arguments: &str) -> Value {
    let function = json!({"name": name, "arguments": arguments});
    chat_delta(json!({"tool_calls": [{"index": index, "id": id, "function": function}]}))
}

fn calls(runtime: Wire, chunks: Vec<Chunk>) -> Vec<NativeCall> {
    HeldReply::read(runtime, chunks, false).unwrap().calls
}

#[test]
fn interleaved_calls_become_the_runtimes_own_kinds() {
    let frames = [
        chat_call(0, "a", "apply_patch", r#"{"input":"*** Be"#),
        chat_call(1, "b", "mcp__host__find", ""),
        chat_call(0, "", "", r#"gin\n"}"#),
        chat_call(2, "c", "tool_search", r#"{"query":"q"}"#),
        chat_call(3, "d", "apply_patch", r#"{"patch":"misnamed"}"#),
        chat_call(4, "e", "unknown", "{oops"),
        chat_end("tool_calls"),
    ];
    let chunks = reply(&translation(Wire::Responses, Wire::Chat), &frames).unwrap();
    let mut calls = calls(Wire::Responses, chunks);
    let search: Value = serde_json::from_str(&calls.remove(2).arguments).unwrap();
    assert_eq!(
        json!([search["type"], search["execution"], search["arguments"]]),
        json!(["tool_search_call", "client", {"query": "q"}])
    );
    let seen = calls
        .iter()
        .map(|it| (&*it.id, it.namespace.as_deref(), &*it.name, &*it.arguments, it.form));
    assert_eq!(
        Vec::from_iter(seen),
        [
            ("a", None, "apply_patch", "*** Begin\n", CallForm::Freeform),
            ("b", Some("mcp__host"), "find", "{}", CallForm::Function),
            ("d", None, "apply_patch", "misnamed", CallForm::Freeform),
            ("e", None, "unknown", "{oops", CallForm::Function),
        ]
    );
}

#[test]
fn a_call_gets_a_new_id_if_it_has_none_or_one_that_is_taken() {
    let ids = ["", "used", "new", "new"].into_iter().enumerate();
    let frames = Vec::from_iter(ids.map(|(index, id)| chat_call(index, id, "t", "{}")));
    let chunks = reply(&translation(Wire::Responses, Wire::Chat), &frames).unwrap();
    let lengths = calls(Wire::Responses, chunks).into_iter().map(|call| call.id.len());
    assert_eq!(Vec::from_iter(lengths), [29, 29, 3, 29]);
}

#[test]
fn an_id_that_messages_forbids_is_escaped_there_and_comes_back() {
    let frames = [chat_call(0, "functions.bash:0", "t", "{}")];
    let chunks = reply(&translation(Wire::Messages, Wire::Chat), &frames).unwrap();
    let id = calls(Wire::Messages, chunks).remove(0).id;
    assert!(!id.contains(['.', ':']));
    let block = json!({"type": "tool_use", "id": id, "name": "t", "input": {}});
    let request = json!({"messages": [{"role": "assistant", "content": [block]}]});
    let (sent, _) = translate(Wire::Messages, &request, target(Wire::Chat, "m"));
    assert_eq!(sent["messages"][0]["tool_calls"][0]["id"], "functions.bash:0");
}

#[test]
fn a_stop_reason_reaches_each_runtime() {
    for (reason, stop) in [("length", StopReason::Length), ("content_filter", StopReason::Filtered)]
    {
        for runtime in [Wire::Responses, Wire::Messages] {
            let mut progress = Progress::new(runtime);
            let chunks = reply(&translation(runtime, Wire::Chat), &[chat_end(reason)]).unwrap();
            chunks.iter().for_each(|chunk| progress.read(chunk));
            assert_eq!((progress.stop, progress.over), (Some(stop), true));
        }
    }
}

#[test]
fn what_cannot_be_understood_is_not_passed_on() {
    let start =
        |block: Value| json!({"type": "content_block_start", "index": 0, "content_block": block});
    for (provider, frame) in [
        (Wire::Chat, json!("{'choices':[]}")),
        (Wire::Chat, chat_delta(json!({"function_call": {"name": "t"}}))),
        (Wire::Chat, chat_delta(json!({"tool_calls": {"id": "a"}}))),
        (Wire::Chat, chat_delta(json!({"tool_calls": [{"type": "custom"}]}))),
        (
            Wire::Responses,
            json!({"type": "response.output_item.done", "item": {"type": "shell_call"}}),
        ),
        (
            Wire::Responses,
            json!({"type": "response.completed", "response": {"output": [{"type": "new"}]}}),
        ),
        (Wire::Messages, start(json!({"type": "server_tool_use"}))),
        (
            Wire::Messages,
            json!({"type": "content_block_delta", "index": 0, "delta": {"partial_json": "{"}}),
        ),
        (
            Wire::Messages,
            json!({"type": "message_start", "message": {"content": [{"type": "tool_use"}]}}),
        ),
    ] {
        let runtime = if provider == Wire::Chat { Wire::Messages } else { Wire::Chat };
        assert!(
            reply(&translation(runtime, provider), std::slice::from_ref(&frame)).is_err(),
            "{frame}"
        );
    }
}

#[test]
fn a_reply_may_have_4096_parts_and_256_open_blocks() {
    let alternating = |count: usize| {
        let key = |index: usize| ["content", "reasoning"][index % 2];
        let frames = Vec::from_iter((0..count).map(|index| chat_delta(json!({key(index): "a"}))));
        reply(&translation(Wire::Messages, Wire::Chat), &frames).is_ok()
    };
    assert_eq!([4096, 4097].map(alternating), [true, false]);
    let open = |count: usize| {
        let start =
            |index| json!({"type": "content_block_start", "index": index, "content_block": {}});
        reply(&translation(Wire::Chat, Wire::Messages), &Vec::from_iter((0..count).map(start)))
            .is_ok()
    };
    assert_eq!([256, 257].map(open), [true, false]);
}

#[test]
fn items_that_only_the_closing_list_has_are_passed_on_once() {
    let message = |id: &str| json!({"type": "message", "id": id, "content": [{"type": "output_text", "text": "Hi."}]});
    let call = json!({"type": "function_call", "call_id": "a", "name": "t", "arguments": "{}"});
    let frames = [
        json!({"type": "response.output_item.done", "item": message("one")}),
        json!({"type": "response.completed", "response": {"output": [message("renamed"), call]}}),
    ];
    let chunks = reply(&translation(Wire::Messages, Wire::Responses), &frames).unwrap();
    let held = HeldReply::read(Wire::Messages, chunks, true).unwrap();
    assert_eq!((held.text.as_deref(), held.calls.len()), (Some("Hi."), 1));
}

#[test]
fn the_reasoning_of_each_chat_service_comes_back_as_it_was_given() {
    let signature = json!({"google": {"thought_signature": "sig"}});
    let detail = |fields: Value| {
        chat_delta(json!({"reasoning": fields["text"], "reasoning_details": [fields]}))
    };
    let call = json!({"id": "a", "type": "function", "function": {"name": "t", "arguments": "{}"}});
    let mut signed = call.clone();
    signed["extra_content"] = signature;
    let encrypted = json!({"type": "reasoning.encrypted", "data": "e", "index": 1});
    for (frames, call, expected) in [
        (
            ["H", "m."].map(|it| chat_delta(json!({"reasoning_content": it}))).into(),
            &call,
            json!({"reasoning_content": "Hm."}),
        ),
        (Vec::new(), &signed, json!({})),
        (
            vec![
                detail(json!({"type": "reasoning.text", "text": "H", "index": 0})),
                detail(
                    json!({"type": "reasoning.text", "text": "m.", "signature": "s", "index": 0}),
                ),
                chat_delta(json!({"content": " "})),
                detail(encrypted.clone()),
            ],
            &call,
            json!({"reasoning_details": [{"type": "reasoning.text", "text": "Hm.", "signature": "s", "index": 0}, encrypted]}),
        ),
    ] {
        let frames =
            [frames, vec![chat_delta(json!({"tool_calls": [call]})), chat_end("stop")]].concat();
        let chunks = reply(&translation(Wire::Responses, Wire::Chat), &frames).unwrap();
        let history = json!({"input": chunks.last().unwrap().json["response"]["output"]});
        let (sent, _) = translate(Wire::Responses, &history, target(Wire::Chat, "m"));
        let mut expected = expected;
        (expected["role"], expected["content"], expected["tool_calls"]) =
            (json!("assistant"), Value::Null, json!([call]));
        assert_eq!(sent["messages"], json!([expected]));
    }
}
