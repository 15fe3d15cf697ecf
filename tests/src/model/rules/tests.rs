//! Each rule refuses a request that differs in one place from one that is accepted.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::http::post_with;
use crate::model::{Item, Model, Reply, Wire};

const VERSION: (&str, &str) = ("anthropic-version", "2023-06-01");

/// A model that has thought and made a call, and the valid request that follows.
struct Talk {
    model: Model,
    path: String,
    next: Value,
}

impl Talk {
    fn new(wire: Wire, name: &str) -> Self {
        let model = Model::start();
        model.script([Reply::of([Item::reasoning("Hm.", "sealed"), Item::call("ls", json!({}))])]);
        model.respond(|_| Reply::text("Fine."));
        let (mut next, schema) = (wire.request(name, "List."), json!({"type": "object"}));
        next["tools"] = match wire {
            Wire::Responses => json!([{"type": "function", "name": "ls", "parameters": schema}]),
            Wire::Chat => {
                json!([{"type": "function", "function": {"name": "ls", "parameters": schema}}])
            }
            Wire::Messages => json!([{"name": "ls", "input_schema": schema}]),
            Wire::Gemini => json!([{"functionDeclarations": [{"name": "ls"}]}]),
        };
        let method = (wire == Wire::Gemini).then(|| format!("/{name}:generateContent"));
        let path = wire.path().to_owned() + &method.unwrap_or_default();
        let mut talk = Self { model, path, next };
        let reply: Value = serde_json::from_str(&talk.send(&talk.next, &[VERSION]).1).unwrap();
        let (output, message) = (&reply["output"], &reply["choices"][0]["message"]);
        let result = json!({"type": "tool_result", "tool_use_id": reply["content"][1]["id"], "content": "a"});
        let more = match wire {
            Wire::Responses => vec![
                output[0].clone(),
                output[1].clone(),
                json!({"type": "function_call_output", "call_id": output[1]["call_id"], "output": "a"}),
            ],
            Wire::Chat => vec![
                message.clone(),
                json!({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "a"}),
            ],
            Wire::Messages => vec![
                json!({"role": "assistant", "content": reply["content"]}),
                json!({"role": "user", "content": [result]}),
            ],
            Wire::Gemini => vec![
                reply["candidates"][0]["content"].clone(),
                json!({"parts": [{"functionResponse": {"name": "ls", "response": {"output": "a"}}}]}),
            ],
        };
        let field = match wire {
            Wire::Responses => "input",
            Wire::Chat | Wire::Messages => "messages",
            Wire::Gemini => "contents",
        };
        talk.next[field].as_array_mut().unwrap().extend(more);
        talk.check(&[("/stream", json!((wire != Wire::Gemini).then_some(false)), "")]);
        talk
    }

    fn send(&self, body: &Value, headers: &[(&str, &str)]) -> (u16, String) {
        let response = post_with(self.model.address(), &self.path, headers, body).unwrap();
        (response.status().as_u16(), response.into_body())
    }

    /// The next request with one value set, appended or, if it is null, removed.
    fn with(&self, pointer: &str, value: &Value) -> Value {
        let (mut body, (parent, last)) = (self.next.clone(), pointer.rsplit_once('/').unwrap());
        match (body.pointer_mut(parent).expect(pointer), last.parse::<usize>()) {
            (Value::Array(list), Ok(index)) if value.is_null() => drop(list.remove(index)),
            (Value::Array(list), Ok(index)) => list.insert(index, value.clone()),
            (Value::Object(fields), _) if value.is_null() => drop(fields.remove(last)),
            (parent, _) => parent[last] = value.clone(),
        }
        body
    }

    /// Each change is refused with these words, or accepted if there are none.
    #[track_caller]
    fn check(&self, cases: &[(&str, Value, &str)]) {
        for (pointer, value, words) in cases {
            let (status, body) = self.send(&self.with(pointer, value), &[VERSION]);
            let holds = (status == 200) == words.is_empty() && body.contains(words);
            assert!(holds, "{pointer}: wanted {words:?}, got {status} {body}");
        }
    }
}

fn png(side: u32, bytes: usize) -> Value {
    let mut file = [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x01", &side.to_be_bytes()[..]].concat();
    file.resize(bytes, 0);
    let data = BASE64_STANDARD.encode(file);
    json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}})
}

#[test]
fn of_messages() {
    let talk = Talk::new(Wire::Messages, "claude-sonnet-4-5");
    let said = |text: &str| json!({"type": "text", "text": text});
    let marked = json!({"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}});
    let budget = |tokens: u64| json!({"type": "enabled", "budget_tokens": tokens});
    let (first, call) = ("/messages/0/content", &talk.next["messages"][1]["content"][1]);
    talk.check(&[
        ("/max_tokens", json!(null), "max_tokens: Field required"),
        ("/max_tokens", json!("9"), "Input should be a valid integer"),
        ("/store", json!(false), "store: Extra inputs are not permitted"),
        ("/tools/0/name", json!("a.b"), "String should match pattern"),
        ("/tools/0/input_schema/type", json!("string"), "Input should be 'object'"),
        ("/tools/1", talk.next["tools"][0].clone(), "Tool names must be unique"),
        ("/messages/2", json!(null), "without `tool_result` blocks"),
        ("/messages/2/content/0", said("first"), "without `tool_result` blocks"),
        ("/messages/2/content/1", said("last"), ""),
        ("/messages/1", json!(null), "unexpected `tool_use_id`"),
        ("/messages/1/content/2", call.clone(), "ids must be unique"),
        ("/messages/1/content/1/id", json!("a:1"), "String should match pattern"),
        ("/messages/1/content/1", json!(null), "cannot be `thinking`"),
        ("/messages/1/content/0/signature", json!("forged"), "Invalid `signature`"),
        ("/messages/1/content/0/thinking", json!("Altered."), "Invalid `signature`"),
        ("/system", json!("Another prompt."), ""),
        ("/system", json!(vec![&marked; 4]), ""),
        ("/system", json!(vec![&marked; 5]), "Found 5"),
        (first, json!([]), "non-empty content"),
        (first, json!([said("")]), "must be non-empty"),
        (first, json!([{"type": "input_text", "text": "a"}]), "Input tag 'input_text'"),
        ("/thinking", budget(1024), ""),
        ("/thinking", budget(1023), "greater than or equal to 1024"),
        ("/thinking", budget(4096), "must be greater than `thinking.budget_tokens`"),
        ("/thinking", json!({"type": "adaptive"}), "not supported on this model"),
        (first, json!(vec![png(2000, 24); 100]), ""),
        (first, json!(vec![png(1, 24); 101]), "101 images > 100"),
        (first, json!(vec![png(2001, 24); 20]), ""),
        (first, json!(vec![png(2001, 24); 21]), "many-image requests"),
        (first, json!([png(1, 4 << 20)]), "exceeds 5 MB"),
    ]);
    assert!(talk.send(&talk.next, &[]).1.contains("anthropic-version: header is required"));
    let (status, body) = talk.send(&talk.with("/system", &json!("a".repeat(32 << 20))), &[VERSION]);
    assert!(status == 413 && body.contains("request_too_large"), "{status} {body}");
}

#[test]
fn of_bound_thinking() {
    let mut talk = Talk::new(Wire::Messages, "claude-sonnet-5-5");
    let marked = json!([{"type": "text", "text": "List.", "cache_control": {"type": "ephemeral"}}]);
    let binding = json!({"prefix_mismatch_behavior": "drop_block"});
    let drops = json!({"type": "adaptive", "block_binding": binding});
    talk.check(&[
        ("/system", json!("Another prompt."), "The `system` prompt differs"),
        ("/tools/0/description", json!("Lists."), "The `tools` list differs"),
        ("/messages/0/content", json!("Show."), "bound to a different conversation"),
        ("/messages/0/content", marked, ""),
        ("/messages/2/content/0/content", json!("b"), ""),
        ("/messages/3", json!({"role": "assistant", "content": "So"}), "prefill"),
        ("/thinking", drops.clone(), "block_binding: Extra inputs are not permitted"),
    ]);
    talk.next["system"] = json!("Another prompt.");
    talk.check(&[("/messages/1/content/0", json!(null), "")]);
    let beta = ("anthropic-beta", "thinking-binding-controls-2026-08-01");
    assert_eq!(talk.send(&talk.with("/thinking", &drops), &[VERSION, beta]).0, 200);
}

#[test]
fn of_responses() {
    let mut talk = Talk::new(Wire::Responses, "gpt-5.5");
    talk.next["store"] = json!(false);
    talk.check(&[
        ("/max_tokens", json!(99), "Unknown parameter: 'max_tokens'"),
        ("/stream", json!("yes"), "expected a boolean, but got a string"),
        ("/temperature", json!(0), "Unsupported parameter"),
        ("/tools/0/name", json!("a.b"), "does not match pattern"),
        ("/tools/0/parameters/type", json!("array"), "Invalid schema for function 'ls'"),
        ("/tools/0/strict", json!(true), "additionalProperties"),
        ("/input/0/content", json!([{"type": "text", "text": "a"}]), "Invalid value: 'text'"),
        ("/input/3", json!(null), "No tool output found for function call"),
        ("/input/3/call_id", json!("other"), "No tool call found for function call output"),
        ("/input/2/call_id", json!("c".repeat(65)), "string too long"),
        ("/input/2/id", json!("call_1"), "begins with 'fc'"),
        ("/input/2/id", json!(null), ""),
        ("/input/2", talk.next["input"][1].clone(), "Duplicate item"),
        ("/input/2", json!({"role": "user", "content": "a"}), "its required following item"),
        ("/input/1/encrypted_content", json!("forged"), "invalid_encrypted_content"),
        ("/input/1/encrypted_content", json!(null), "Items are not persisted"),
    ]);
}

#[test]
fn of_chat() {
    let talk = Talk::new(Wire::Chat, "gpt-5.5");
    let picture = json!([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}]);
    let call = &talk.next["messages"][1]["tool_calls"][0];
    talk.check(&[
        ("/max_tokens", json!(99), "Use 'max_completion_tokens' instead"),
        ("/max_completion_tokens", json!(99), ""),
        ("/thinking", json!({}), "Unknown parameter: 'thinking'"),
        ("/tools/0/function/name", json!("a".repeat(65)), "string too long"),
        ("/messages/2", json!(null), "did not have response messages"),
        ("/messages/2", json!({"role": "user", "content": "a"}), "did not have response messages"),
        ("/messages/1", json!(null), "must be a response to"),
        ("/messages/1/tool_calls/1", call.clone(), "Duplicate value"),
        ("/messages/1/tool_calls", json!([]), "empty array"),
        ("/messages/0/content", json!(null), "expected a string, got null"),
        ("/messages/0/content", picture.clone(), ""),
        ("/messages/0/content", json!(vec![&picture[0]; 501]), "maximum number of images"),
        ("/messages/2/content", picture, "only allowed for messages with role 'user'"),
    ]);
}

#[test]
fn of_reasoning_in_chat() {
    let signature = "/messages/1/tool_calls/0/extra_content/google/thought_signature";
    Talk::new(Wire::Chat, "gemini-3-pro").check(&[
        (signature, json!(null), "missing a thought_signature"),
        (signature, json!("forged"), "INVALID_ARGUMENT"),
        (signature, json!("skip_thought_signature_validator"), ""),
    ]);
    Talk::new(Wire::Chat, "deepseek-v4-pro").check(&[
        ("/messages/1/reasoning_content", json!(null), "must be passed back"),
        ("/max_tokens", json!(99), ""),
    ]);
    let details = "/messages/1/reasoning_details";
    Talk::new(Wire::Chat, "google/gemini-3-pro").check(&[(details, json!(null), "missing a")]);
    Talk::new(Wire::Chat, "anthropic/claude-sonnet-5.5").check(&[
        (details, json!(null), ""),
        (&format!("{details}/0/signature"), json!("forged"), "Invalid `signature`"),
    ]);
}

#[test]
fn of_gemini() {
    let talk = Talk::new(Wire::Gemini, "gemini-3-pro");
    let (signature, result) = ("/contents/1/parts/1/thoughtSignature", "/contents/2/parts/0");
    let thinking = json!({"thinkingConfig": {"thinkingBudget": 1, "thinkingLevel": "low"}});
    talk.check(&[
        ("/stream", json!(true), "Cannot find field"),
        ("/contents", json!([]), "contents is not specified"),
        ("/contents/0/role", json!("assistant"), "valid role"),
        ("/contents/0/parts", json!([]), "must not be empty"),
        ("/contents/0/parts/0/text", json!(null), "required oneof field"),
        ("/contents/0", json!(null), "immediately after a user turn"),
        ("/contents/1", json!(null), "immediately after a function call turn"),
        (result, talk.next["contents"][2]["parts"][0].clone(), "number of function response parts"),
        (&format!("{result}/functionResponse/name"), json!("other"), "function response parts"),
        ("/contents/3", json!({"role": "user", "parts": [{"text": "More."}]}), ""),
        ("/generationConfig", thinking, "only one of"),
        (signature, json!(null), "missing a thought_signature"),
        (signature, json!("forged"), "Corrupted thought signature"),
        (signature, json!("skip_thought_signature_validator"), ""),
    ]);
    assert_eq!(talk.send(&talk.next, &[("authorization", "Bearer key")]).0, 401);
    talk.model.context_window(100);
    talk.check(&[("/contents/0/parts/0/text", json!("word ".repeat(100)), "input token count")]);
    Talk::new(Wire::Gemini, "gemini-2.5-pro").check(&[(signature, json!(null), "")]);
}

#[test]
fn of_the_context_window() {
    let long = json!("word ".repeat(5000));
    for (wire, prompt, limit, too_long, too_much) in [
        (Wire::Messages, "/system", "/max_tokens", "prompt is too long", "exceed context limit"),
        (Wire::Chat, "/messages/0/content", "/max_tokens", "resulted in", "in the completion"),
        (Wire::Responses, "/instructions", "/max_output_tokens", "exceeds", "exceeds"),
    ] {
        let talk = Talk::new(wire, "m");
        talk.model.context_window(5000);
        let (fits, exceeds) = ((limit, json!(4000), ""), (limit, json!(5000), too_much));
        talk.check(&[(prompt, long.clone(), too_long), fits, exceeds]);
    }
}

#[test]
fn a_refused_request_takes_no_reply() {
    let talk = Talk::new(Wire::Responses, "m");
    talk.model.script([Reply::text("Scripted.")]);
    talk.check(&[("/model", json!(null), "Missing required parameter")]);
    assert!(talk.send(&talk.next, &[]).1.contains("Scripted."));
    let refusals = talk.model.refusals();
    assert_eq!((refusals.len(), refusals[0].param.as_deref()), (1, Some("model")));
}
