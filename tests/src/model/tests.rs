//! What the real runtimes do not exercise: whole replies, faults and gates.

use serde_json::{Value, json};

use super::{Item, Model, Reply, Usage};
use crate::http::post;

fn whole(path: &str) -> Value {
    let model = Model::start();
    let usage = Usage { input: 100, cached: 30, cache_write: 20, output: 7, reasoning: 2 };
    model.script([Reply::of([Item::text("hi"), Item::shell("ls")]).usage(usage)]);
    let request = json!({"model": "m", "tools": [{"name": "bash"}]});
    let response = post(model.address(), path, &request).unwrap();
    assert_eq!((model.last_request().path.as_str(), &model.last_request().body), (path, &request));
    serde_json::from_str(response.body()).unwrap()
}

#[test]
fn a_call_that_does_not_stream_gets_one_object() {
    let arguments = r#"{"command":"ls"}"#;
    let responses = whole("/v1/responses");
    assert_eq!(responses["output"][0]["content"][0]["text"], "hi");
    assert_eq!(responses["output"][1]["arguments"], arguments);
    assert_eq!(responses["usage"]["total_tokens"], 107);

    let chat = whole("/v1/chat/completions");
    assert_eq!(chat["choices"][0]["message"]["content"], "hi");
    assert_eq!(chat["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"], arguments);
    assert_eq!(chat["usage"]["prompt_tokens_details"]["cached_tokens"], 30);

    let messages = whole("/v1/messages");
    assert_eq!(messages["content"][1]["input"], json!({"command": "ls"}));
    let usage = json!({
        "input_tokens": 50, "cache_creation_input_tokens": 20, "cache_read_input_tokens": 30,
        "output_tokens": 7,
    });
    assert_eq!(messages["usage"], usage);
}

#[test]
fn faults_come_as_a_script_file_names_them() {
    let model = Model::start();
    let script = json!([
        {"error": {"status": 429, "message": "slow down"}, "headers": {"retry-after": "3"}},
        {"items": [{"text": "hi"}, "cut"]},
        {"items": [{"text": "hi"}, "end"]},
    ]);
    model.script(serde_json::from_value::<Vec<Reply>>(script).unwrap());
    let call = || post(model.address(), "/v1/messages", &json!({"stream": true}));

    let limited = call().unwrap();
    assert_eq!(limited.status(), 429);
    assert_eq!(limited.headers()["retry-after"], "3");
    assert!(limited.body().contains("slow down"));
    assert!(call().is_err());
    let ended = call().unwrap().into_body();
    assert!(ended.contains("content_block_stop") && !ended.contains("message_stop"), "{ended}");
    assert_eq!(call().unwrap().status(), 402);
}

#[test]
fn a_gate_holds_the_stream_until_it_is_released() {
    let model = Model::start();
    model.script([Reply::of([Item::text("before"), Item::gate("g"), Item::text("after")])]);
    let address = model.address();
    let call = std::thread::spawn(move || post(address, "/responses", &json!({"stream": true})));
    model.wait_at("g");
    assert!(!call.is_finished());
    post(address, "/gates/g", &json!({})).unwrap();
    let body = call.join().unwrap().unwrap().into_body();
    assert!(body.contains("after") && body.contains("response.completed"), "{body}");
}
