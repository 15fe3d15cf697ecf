//! What the real runtimes do not exercise: whole replies, faults and gates.

use serde_json::{Value, json};

use super::{Item, Model, Reply, Usage, Wire};
use crate::http::{post, post_with};

const VERSION: [(&str, &str); 1] = [("anthropic-version", "2023-06-01")];

fn streamed(wire: Wire) -> Value {
    let mut request = wire.request("m", "Hello.");
    request["stream"] = json!(true);
    request
}

fn whole(wire: Wire, tool: &Value) -> Value {
    let model = Model::start();
    let usage = Usage { input: 100, cached: 30, cache_write: 20, output: 7, reasoning: 2 };
    model.script([Reply::of([Item::text("hi"), Item::shell("ls")]).usage(usage)]);
    let (path, mut request) = (wire.path(), wire.request("m", "Hello."));
    request["tools"] = json!([tool]);
    let response = post_with(model.address(), path, &VERSION, &request).unwrap();
    assert_eq!((model.last_request().path.as_str(), &model.last_request().body), (path, &request));
    serde_json::from_str(response.body()).unwrap()
}

#[test]
fn a_call_that_does_not_stream_gets_one_object() {
    let arguments = r#"{"command":"ls"}"#;
    let responses = whole(Wire::Responses, &json!({"type": "function", "name": "bash"}));
    assert_eq!(responses["output"][0]["content"][0]["text"], "hi");
    assert_eq!(responses["output"][1]["arguments"], arguments);
    assert_eq!(responses["usage"]["total_tokens"], 107);

    let chat = whole(Wire::Chat, &json!({"type": "function", "function": {"name": "bash"}}));
    assert_eq!(chat["choices"][0]["message"]["content"], "hi");
    assert_eq!(chat["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"], arguments);
    assert_eq!(chat["usage"]["prompt_tokens_details"]["cached_tokens"], 30);

    let messages =
        whole(Wire::Messages, &json!({"name": "bash", "input_schema": {"type": "object"}}));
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
    let call = || post_with(model.address(), "/v1/messages", &VERSION, &streamed(Wire::Messages));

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
    let call = std::thread::spawn(move || post(address, "/responses", &streamed(Wire::Responses)));
    model.wait_at("g");
    assert!(!call.is_finished());
    post(address, "/gates/g", &json!({})).unwrap();
    let body = call.join().unwrap().unwrap().into_body();
    assert!(body.contains("after") && body.contains("response.completed"), "{body}");
}
