//! What holds for any reply and any request, in all twelve directions.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::{assert_passes, chat_delta, chat_end, pairs, reply, target, translate};
use crate::formats::gemini::reply::frame_of;
use crate::translate::{Translation, without_seals};
use crate::{
    HeldReply, Message, Progress, Reply, ReplyBuilder, Request, StopReason, ToolSpec, Wire,
};

/// A reply that thinks, speaks and calls tools.
#[derive(Debug)]
struct Said {
    thought: String,
    text: String,
    inputs: Vec<Value>,
    /// The characters in a delta.
    size: usize,
}

fn said() -> impl Strategy<Value = Said> {
    let text = || "[a-z][a-z\"\\\\\n é😀{}]{0,12}";
    (text(), text(), prop::collection::vec(text(), 0..4), 1..9usize).prop_map(
        |(thought, text, inputs, size)| Said {
            thought,
            text,
            inputs: inputs.iter().map(|it| json!({"a": it})).collect(),
            size,
        },
    )
}

impl Said {
    fn pieces(&self, text: &str) -> Vec<String> {
        Vec::from_iter(text.chars()).chunks(self.size).map(String::from_iter).collect()
    }

    /// The reply's items, as its provider wants them back.
    fn items(&self, wire: Wire) -> Vec<Value> {
        let Self { thought, text, .. } = self;
        let calls = self.inputs.iter().enumerate().map(|(at, input)| (format!("c{at}"), input));
        match wire {
            Wire::Responses => [
                json!({"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": thought}], "encrypted_content": "e"}),
                json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text, "annotations": []}]}),
            ].into_iter().chain(calls.map(|(id, input)| json!({"type": "function_call", "call_id": id, "name": "t", "arguments": input.to_string()}))).collect(),
            Wire::Messages => [json!({"type": "thinking", "thinking": thought, "signature": "s"}), json!({"type": "text", "text": text})]
                .into_iter().chain(calls.map(|(id, input)| json!({"type": "tool_use", "id": id, "name": "t", "input": input}))).collect(),
            Wire::Gemini => {
                let mut parts = vec![json!({"text": thought, "thought": true}), json!({"text": text})];
                parts.extend(calls.map(|(id, input)| json!({"functionCall": {"id": id, "name": "t", "args": input}})));
                parts.get_mut(2).into_iter().for_each(|first| first["thoughtSignature"] = json!("s"));
                parts
            }
            Wire::Chat => {
                let mut message = json!({"role": "assistant", "reasoning_content": thought, "content": text});
                if !self.inputs.is_empty() {
                    message["tool_calls"] = calls.map(|(id, input)| json!({"id": id, "type": "function", "function": {"name": "t", "arguments": input.to_string()}})).collect();
                }
                vec![message]
            }
        }
    }

    fn whole(&self, wire: Wire) -> Value {
        let items = self.items(wire);
        match wire {
            Wire::Responses => {
                json!({"output": items, "usage": {"input_tokens": 100, "output_tokens": 7, "input_tokens_details": {"cached_tokens": 40}}})
            }
            Wire::Messages => {
                json!({"content": items, "stop_reason": "end_turn", "usage": {"input_tokens": 60, "output_tokens": 7, "cache_read_input_tokens": 40}})
            }
            Wire::Gemini => {
                let usage = json!({"promptTokenCount": 100, "cachedContentTokenCount": 40, "candidatesTokenCount": 4, "thoughtsTokenCount": 3});
                json!({"candidates": [{"content": {"parts": items}, "finishReason": "STOP"}], "usageMetadata": usage})
            }
            Wire::Chat => {
                json!({"choices": [{"message": items[0], "finish_reason": "stop"}], "usage": chat_end("stop")["usage"]})
            }
        }
    }

    fn frames(&self, wire: Wire) -> Vec<Value> {
        let (mut frames, whole) = (Vec::new(), self.whole(wire));
        let texts = [self.thought.clone(), self.text.clone()]
            .into_iter()
            .chain(self.inputs.iter().map(Value::to_string));
        for (index, text) in texts.enumerate() {
            let (kind, pieces) = (index.min(2), self.pieces(&text).into_iter());
            let mut item = self.items(wire).get(index).cloned().unwrap_or_default();
            match wire {
                Wire::Responses => {
                    let event = ["reasoning_summary_text", "output_text", "function_call_arguments"][kind];
                    frames.extend(pieces.map(|it| json!({"type": format!("response.{event}.delta"), "delta": it})));
                    frames.push(json!({"type": "response.output_item.done", "item": item}));
                }
                Wire::Messages => {
                    item[["thinking", "text", "input"][kind]] = if kind == 2 { json!({}) } else { json!("") };
                    frames.push(json!({"type": "content_block_start", "index": index, "content_block": item}));
                    let key = ["thinking", "text", "partial_json"][kind];
                    frames.extend(pieces.map(|it| json!({"type": "content_block_delta", "index": index, "delta": {key: it}})));
                    frames.push(json!({"type": "content_block_stop", "index": index}));
                }
                Wire::Gemini if kind == 2 => frames.push(frame_of(vec![item])),
                Wire::Gemini => frames.extend(pieces.map(|it| frame_of(vec![json!({"text": it, "thought": kind == 0})]))),
                Wire::Chat => frames.extend(pieces.map(|it| chat_delta(match kind {
                    0 => json!({"reasoning_content": it}),
                    1 => json!({"content": it}),
                    _ => json!({"tool_calls": [{"index": index, "id": format!("c{}", index - 2), "function": {"name": "t", "arguments": it}}]}),
                }))),
            }
        }
        frames.push(match wire {
            Wire::Responses => json!({"type": "response.completed", "response": whole}),
            Wire::Messages => json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": whole["usage"]}),
            Wire::Chat => chat_end("stop"),
            Wire::Gemini => json!({"candidates": [{"finishReason": "STOP"}], "usageMetadata": whole["usageMetadata"]}),
        });
        frames
    }
}

/// The next request of the built-in agent, after this reply.
fn next_request(wire: Wire, reply: Reply) -> Value {
    let results = reply.calls().into_iter().map(|call| Message::Result {
        id: call.id,
        output: "ok".into(),
        is_error: false,
    });
    let prompt = || Message::Prompt { text: "Go.".into(), images: Vec::new() };
    let messages = Vec::from_iter(
        [prompt(), Message::Reply(reply.clone())].into_iter().chain(results).chain([prompt()]),
    );
    let tools = [ToolSpec {
        name: "t".into(),
        description: String::new(),
        input_schema: json!({"type": "object"}),
    }];
    Request {
        wire,
        model: "m",
        system: "Rules.",
        tools: &tools,
        messages: &messages,
        ..Request::default()
    }
    .body()
}

/// JSON with the keys and the words that the readers look for, in any arrangement.
fn noise() -> impl Strategy<Value = Value> {
    let words = "type role content input messages system tools function name id call_id tool_calls output text \
        source data index delta choices item response content_block thinking signature arguments parameters \
        input_schema assistant user tool message reasoning namespace custom function_call tool_use tool_result \
        image content_block_start content_block_delta content_block_stop response.output_item.done \
        response.completed reasoning_details extra_content tool_choice tool_search_output function_call_output \
        parts model functionCall functionResponse functionDeclarations args thought thoughtSignature inlineData";
    let word = prop::sample::select(Vec::from_iter(words.split_whitespace()));
    let leaf = prop_oneof![
        word.clone().prop_map(Value::from),
        (0..2).prop_map(Value::from),
        Just(Value::Null)
    ];
    leaf.prop_recursive(5, 200, 12, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((word.clone(), inner), 0..24).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 64, ..Default::default() })]

    #[test]
    fn a_reply_reaches_the_runtime_whole_and_returns_to_the_provider_as_it_was(said in said(), streams: bool) {
        for (runtime, provider) in pairs() {
            let (_, translation) = translate(runtime, &json!({}), target(provider, "m"));
            let mut sink = |_| {};
            let mut builder = ReplyBuilder::new(runtime, &mut sink);
            if streams {
                let chunks = reply(&translation, &said.frames(provider)).unwrap();
                for data in chunks.iter().map(|chunk| crate::sse::Frame(chunk.raw.clone()).data().unwrap()) {
                    builder.read(str::from_utf8(&data).unwrap()).unwrap();
                }
                // Gemini's stream has no last frame.
                prop_assert!(builder.progress.complete && builder.progress.over == (runtime != Wire::Gemini));
                let held = HeldReply::read(runtime, chunks, true).unwrap();
                prop_assert_eq!((held.text.as_ref(), held.calls.len()), (Some(&said.text), said.inputs.len()));
            } else {
                let (whole, mut progress) = (said.whole(provider), Progress::new(provider));
                progress.read_whole(&whole);
                builder.read_whole(&translation.reply().whole(&whole, &progress).unwrap().to_string()).unwrap();
            }
            let tokens = builder.progress.tokens.unwrap();
            prop_assert_eq!([tokens.input, tokens.cached_input, tokens.output], [100, 40, 7]);
            let (reply, stop) = builder.finish().unwrap();
            let inputs = Vec::from_iter(reply.calls().iter().map(|call| call.input().unwrap()));
            prop_assert_eq!((&reply.text(), &inputs, stop), (&said.text, &said.inputs, StopReason::Complete));

            let request = next_request(runtime, reply);
            let (sent, _) = translate(runtime, &request, target(provider, "m"));
            // Gemini does not want the text of its thoughts back.
            let items = said.items(provider).split_off(usize::from(provider == Wire::Gemini));
            let returned = match provider {
                Wire::Responses => &sent["input"].as_array().unwrap()[1..=items.len()],
                Wire::Chat => &sent["messages"].as_array().unwrap()[2..3],
                Wire::Messages => sent["messages"][1]["content"].as_array().unwrap(),
                Wire::Gemini => sent["contents"][1]["parts"].as_array().unwrap(),
            };
            prop_assert_eq!(returned, &items[..], "{:?} to {:?}", runtime, provider);
            let native = without_seals(runtime, request.to_string().into());
            prop_assert!(["cavvy-seal", "Y2F2dnktc2Vh"].iter().all(|seal| !String::from_utf8_lossy(&native).contains(seal)));
        }
    }

    #[test]
    fn any_request_gives_the_same_json_each_time_and_any_reply_can_be_judged(
        items in prop::collection::vec(noise(), 0..6),
        frames in prop::collection::vec(noise(), 0..6),
    ) {
        let request = json!({"input": items, "messages": items, "tools": items, "system": items, "contents": [{"role": "model", "parts": items}, {"parts": items}]}).to_string();
        for (runtime, provider) in pairs() {
            let translate = || Translation::new(runtime, request.as_bytes(), &target(provider, "claude-sonnet-4-5"));
            let Ok((body, translation)) = translate() else { continue };
            prop_assert_eq!(&body, &translate().unwrap().0);
            assert_passes(provider, &body, "claude-sonnet-4-5");
            let frames = Vec::from_iter(frames.iter().filter(|it| it.is_object()).flat_map(|it| [it.clone(), chat_delta(it.clone()), frame_of(vec![it.clone()])]));
            if let Ok(chunks) = reply(&translation, &frames) {
                prop_assert!(HeldReply::read(runtime, chunks, true).is_ok());
            }
        }
    }
}
