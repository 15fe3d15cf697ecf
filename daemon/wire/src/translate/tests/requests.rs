//! Translated requests.

use serde_json::{Value, json};

use super::{pairs, target, translate};
use crate::Wire;
use crate::translate::seal::seal;
use crate::translate::{Target, Translation, without_seals};

const PICTURE: &str = "data:image/png;base64,AAAA";

/// The same conversation in each format: two parallel calls, and a picture in a result.
fn conversation(wire: Wire) -> Value {
    let schema = json!({"type": "object", "properties": {"path": {"type": "string"}}});
    let arguments = r#"{"path":"a"}"#;
    match wire {
        Wire::Responses => json!({
            "instructions": "Be brief.",
            "input": [
                {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Look."}]},
                {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Yes.", "annotations": []}]},
                {"type": "function_call", "call_id": "a", "name": "view", "arguments": arguments},
                {"type": "function_call", "call_id": "b", "name": "view", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "a", "output": "one"},
                {"type": "function_call_output", "call_id": "b", "output": "two"},
                {"type": "message", "role": "user", "content": [{"type": "input_image", "image_url": PICTURE, "detail": "auto"}]},
            ],
            "tools": [{"type": "function", "name": "view", "description": "Shows.", "parameters": schema, "strict": false}],
            "tool_choice": "required", "max_output_tokens": 500, "temperature": 0.5,
            "store": false, "include": ["reasoning.encrypted_content"], "model": "m", "stream": true,
        }),
        Wire::Chat => json!({
            "messages": [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": "Look."},
                {"role": "assistant", "content": "Yes.", "tool_calls": [
                    {"id": "a", "type": "function", "function": {"name": "view", "arguments": arguments}},
                    {"id": "b", "type": "function", "function": {"name": "view", "arguments": "{}"}},
                ]},
                {"role": "tool", "tool_call_id": "a", "content": "one"},
                {"role": "tool", "tool_call_id": "b", "content": "two"},
                {"role": "user", "content": [{"type": "image_url", "image_url": {"url": PICTURE}}]},
            ],
            "tools": [{"type": "function", "function": {"name": "view", "description": "Shows.", "parameters": schema}}],
            "tool_choice": "required", "max_tokens": 500, "temperature": 0.5,
            "stream_options": {"include_usage": true}, "model": "m", "stream": true,
        }),
        Wire::Messages => json!({
            "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "Look.", "cache_control": {"type": "ephemeral"}}]},
                {"role": "assistant", "content": [
                    {"type": "text", "text": "Yes."},
                    {"type": "tool_use", "id": "a", "name": "view", "input": {"path": "a"}},
                    {"type": "tool_use", "id": "b", "name": "view", "input": {}},
                ]},
                {"role": "user", "content": [
                    {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "one"}]},
                    {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": "two"}]},
                    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}, "cache_control": {"type": "ephemeral"}},
                ]},
            ],
            "tools": [{"name": "view", "description": "Shows.", "input_schema": schema}],
            "tool_choice": {"type": "any"}, "max_tokens": 500, "temperature": 0.5, "model": "m", "stream": true,
        }),
        Wire::Gemini => json!({
            "systemInstruction": {"parts": [{"text": "Be brief."}]},
            "contents": [
                {"role": "user", "parts": [{"text": "Look."}]},
                {"role": "model", "parts": [
                    {"text": "Yes."},
                    {"functionCall": {"id": "a", "name": "view", "args": {"path": "a"}}},
                    {"functionCall": {"id": "b", "name": "view", "args": {}}},
                ]},
                {"role": "user", "parts": [
                    {"functionResponse": {"id": "a", "name": "view", "response": {"output": "one"}}},
                    {"functionResponse": {"id": "b", "name": "view", "response": {"output": "two"}}},
                ]},
                {"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": "AAAA"}}]},
            ],
            "tools": [{"functionDeclarations": [{"name": "view", "description": "Shows.", "parametersJsonSchema": schema}]}],
            "toolConfig": {"functionCallingConfig": {"mode": "ANY"}},
            "generationConfig": {"maxOutputTokens": 500, "temperature": 0.5},
        }),
    }
}

#[test]
fn a_conversation_in_any_format_becomes_the_same_in_any_other() {
    for (runtime, provider) in pairs() {
        let (sent, translation) = translate(runtime, &conversation(runtime), target(provider, "m"));
        assert_eq!(sent, conversation(provider), "{runtime:?} to {provider:?}");
        assert_eq!(translation.lost, [""; 0]);
        assert!(translation.streams);
    }
}

#[test]
fn arguments_keep_their_order_in_schemas_and_calls() {
    let (schema, input) =
        (r#"{"type":"object","properties":{"old":{},"new":{}}}"#, r#"{"old":1,"new":2}"#);
    let request = format!(
        r#"{{"tools":[{{"name":"edit","input_schema":{schema}}}],
            "messages":[{{"role":"assistant","content":[{{"type":"tool_use","id":"a","name":"edit","input":{input}}}]}}]}}"#
    );
    for wire in [Wire::Chat, Wire::Responses] {
        let (body, _) =
            Translation::new(Wire::Messages, request.as_bytes(), &target(wire, "m")).unwrap();
        let body = String::from_utf8_lossy(&body);
        assert!(body.contains(schema) && body.contains(&json!(input).to_string()), "{body}");
    }
}

#[test]
fn a_later_system_message_stays_in_its_place_and_after_the_results() {
    let request = json!({
        "system": [{"type": "text", "text": "x-anthropic-billing-header: cc=1;"}, {"type": "text", "text": "Rules."}],
        "messages": [
            {"role": "user", "content": "Go."},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "t", "input": {}}]},
            {"role": "system", "content": "It is late."},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "ok"}]},
        ],
    });
    let (chat, _) = translate(Wire::Messages, &request, target(Wire::Chat, "m"));
    let said: Vec<_> =
        chat["messages"].as_array().unwrap().iter().map(|it| &it["content"]).collect();
    let reminder = "<system-reminder>\nIt is late.\n</system-reminder>";
    assert_eq!(json!(said), json!(["Rules.", "Go.", null, "ok", reminder]));
    let (responses, _) = translate(Wire::Messages, &request, target(Wire::Responses, "m"));
    assert_eq!(responses["input"][3]["role"], "developer");
}

#[test]
fn pictures_and_documents_in_a_result_reach_the_model() {
    let pdf = "data:application/pdf;base64,BBBB";
    let parts = json!([{"type": "input_image", "image_url": PICTURE}, {"type": "input_file", "filename": "a.pdf", "file_data": pdf}]);
    let request = json!({"input": [
        {"role": "user", "content": "Go."},
        {"type": "function_call", "call_id": "a", "name": "t", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": parts},
    ]});
    let (chat, _) = translate(Wire::Responses, &request, target(Wire::Chat, "m"));
    assert!(chat["messages"][2]["content"].is_string());
    let shown = &chat["messages"][3]["content"];
    assert_eq!([&shown[1]["image_url"]["url"], &shown[2]["file"]["file_data"]], [PICTURE, pdf]);

    let (messages, _) = translate(Wire::Responses, &request, target(Wire::Messages, "m"));
    let shown = &messages["messages"][2]["content"][0]["content"];
    assert_eq!([&shown[0]["source"]["data"], &shown[1]["source"]["data"]], ["AAAA", "BBBB"]);
    let (back, _) = translate(Wire::Messages, &messages, target(Wire::Responses, "m"));
    let shown = &back["input"][2]["output"];
    assert_eq!([&shown[0]["image_url"], &shown[1]["file_data"]], [PICTURE, pdf]);
}

#[test]
fn every_kind_of_client_tool_becomes_a_function_with_a_name_that_is_taken() {
    let long = "a.b".repeat(30);
    let function = |name: &str| json!({"type": "function", "name": name});
    let namespace = |name: &str, tool: Value| json!({"type": "namespace", "name": name, "description": "Ours.", "tools": [tool]});
    let grammar = json!({"type": "grammar", "syntax": "lark", "definition": "start: PATCH"});
    let either = json!({"anyOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]});
    let request = json!({
        "tools": [
            {"type": "custom", "name": "apply_patch", "format": grammar},
            {"type": "tool_search", "execution": "client", "parameters": either},
            function(&long), function(&format!("{long}c")),
        ],
        "input": [
            {"type": "additional_tools", "tools": [namespace("functions", function("wait"))]},
            {"role": "user", "content": "Go."},
            {"type": "custom_tool_call", "call_id": "p", "name": "apply_patch", "input": "*** Begin"},
            {"type": "tool_search_call", "call_id": "s", "arguments": {"query": "q"}},
            {"type": "custom_tool_call_output", "call_id": "p", "output": "ok"},
            {"type": "tool_search_output", "call_id": "s", "tools": [namespace("mcp__host", function("find"))]},
        ],
    });
    let (sent, _) = translate(Wire::Responses, &request, target(Wire::Messages, "m"));
    let tools = sent["tools"].as_array().unwrap();
    let names: Vec<_> = tools.iter().map(|tool| tool["name"].as_str().unwrap()).collect();
    let ["apply_patch", "tool_search", one, two, "wait", "mcp__host__find"] = names[..] else {
        panic!("{names:?}")
    };
    assert!(one != two && [one, two].iter().all(|name| name.len() == 64 && !name.contains('.')));
    assert!(tools[0]["description"].as_str().unwrap().ends_with("start: PATCH"));
    assert!(tools[5]["description"].as_str().unwrap().ends_with("Ours."));
    assert_eq!(
        tools[1]["input_schema"],
        json!({"type": "object", "properties": {"a": {}, "b": {}}})
    );
    let calls = &sent["messages"][1]["content"];
    assert_eq!(
        json!([calls[0]["input"], calls[1]["input"]]),
        json!([{"input": "*** Begin"}, {"query": "q"}])
    );
    assert!(sent["messages"][2]["content"][1].to_string().contains("mcp__host__find"));
}

#[test]
fn an_id_is_replaced_only_if_the_model_would_refuse_it() {
    let long = "x".repeat(70);
    for (wire, model, id, is_kept) in [
        (Wire::Messages, "m", "functions.bash:0", false),
        (Wire::Messages, "m", &long, true),
        (Wire::Chat, "kimi-k2", "functions.bash:0", true),
        (Wire::Chat, "gemini-3-pro", &long, true),
        (Wire::Chat, "gpt-4o", &long[..41], false),
        (Wire::Chat, "mistral-large", "call_12345", false),
        (Wire::Chat, "mistral-large", "abcDEF123", true),
    ] {
        let step = [
            json!({"type": "function_call", "call_id": id, "name": "t", "arguments": "{}"}),
            json!({"type": "function_call_output", "call_id": id, "output": "ok"}),
        ];
        let request = json!({"input": ([step.clone(), step].concat())});
        let (sent, _) = translate(Wire::Responses, &request, target(wire, model));
        let (back, _) = translate(wire, &sent, target(Wire::Responses, "m"));
        let back = if id.len() > 64 { sent.to_string() } else { back.to_string() };
        assert_eq!(back.matches(id).count(), if is_kept { 2 } else { 0 }, "{model} {back}");
    }
}

#[test]
fn only_what_the_model_takes_is_asked_of_it() {
    let codex = |effort: &str| json!({"input": "Go.", "reasoning": {"effort": effort, "summary": "auto"}, "prompt_cache_key": "k"});
    let claude = json!({"messages": [], "max_tokens": 32_000, "thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}});
    let adaptive = json!({"type": "adaptive", "display": "summarized"});
    for (runtime, request, wire, model, expected) in [
        (
            Wire::Responses,
            codex("xhigh"),
            Wire::Messages,
            "claude-opus-5-5",
            json!({"thinking": adaptive, "output_config": {"effort": "xhigh"}, "max_tokens": 32_000}),
        ),
        (
            Wire::Responses,
            codex("medium"),
            Wire::Messages,
            "claude-sonnet-4-5",
            json!({"thinking": {"type": "enabled", "budget_tokens": 8192}, "output_config": null}),
        ),
        (
            Wire::Responses,
            codex("none"),
            Wire::Messages,
            "claude-sonnet-4-5",
            json!({"thinking": null}),
        ),
        (
            Wire::Responses,
            codex("high"),
            Wire::Messages,
            "claude-3-5-haiku",
            json!({"thinking": null}),
        ),
        (
            Wire::Responses,
            codex("max"),
            Wire::Chat,
            "gpt-5.5",
            json!({"reasoning_effort": "xhigh", "prompt_cache_key": "k"}),
        ),
        (
            Wire::Responses,
            codex("high"),
            Wire::Chat,
            "mistral-large",
            json!({"reasoning_effort": null, "prompt_cache_key": null}),
        ),
        (
            Wire::Messages,
            claude.clone(),
            Wire::Responses,
            "gpt-5.5",
            json!({"reasoning": {"effort": "high"}, "max_output_tokens": null}),
        ),
        (
            Wire::Messages,
            claude,
            Wire::Responses,
            "gpt-4.1",
            json!({"reasoning": null, "include": null}),
        ),
    ] {
        let (sent, _) = translate(runtime, &request, target(wire, model));
        for (field, value) in expected.as_object().unwrap() {
            assert_eq!(sent[field], *value, "{model} {field}");
        }
    }
}

#[test]
fn the_output_limit_fits_the_model() {
    let request = json!({"messages": [], "max_tokens": 32_000});
    for (model, max_output_tokens, context_window, limit) in [
        ("deepseek-chat", 8192, None, 8192),
        ("gpt-5.5", 128_000, Some(1_000_000), 32_000),
        ("qwen3", 32_768, Some(32_768), 8192),
    ] {
        let max_output_tokens = Some(max_output_tokens);
        let target = Target { max_output_tokens, context_window, ..target(Wire::Chat, model) };
        assert_eq!(translate(Wire::Messages, &request, target).0["max_tokens"], limit, "{model}");
    }
}

#[test]
fn claude_behind_chat_gets_cache_marks_and_other_models_do_not() {
    for (model, marks) in [("anthropic/claude-sonnet-5.5", 3), ("m", 0)] {
        let (sent, _) =
            translate(Wire::Responses, &conversation(Wire::Responses), target(Wire::Chat, model));
        assert_eq!(sent.to_string().matches("cache_control").count(), marks);
    }
}

#[test]
fn a_schema_for_the_reply_is_carried_between_all_formats() {
    let schema = json!({"type": "object", "properties": {"input": {}, "parameters": {}}, "additionalProperties": false});
    let place = |wire| match wire {
        Wire::Responses => "/text/format/schema",
        Wire::Chat => "/response_format/json_schema/schema",
        Wire::Messages => "/output_config/format/schema",
        Wire::Gemini => "/generationConfig/responseJsonSchema",
    };
    let request = json!({
        "text": {"format": {"type": "json_schema", "name": "n", "schema": schema}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}},
        "output_config": {"format": {"type": "json_schema", "schema": schema}},
        "generationConfig": {"responseJsonSchema": schema},
    });
    for (runtime, provider) in pairs() {
        assert_eq!(
            translate(runtime, &request, target(provider, "m")).0.pointer(place(provider)),
            Some(&schema)
        );
    }
}

#[test]
fn each_kind_of_loss_is_named_once_and_there_are_at_most_16() {
    let file = json!({"type": "input_file", "file_id": "f"});
    let request = json!({
        "input": [{"role": "user", "content": [file, file]}],
        "tools": [{"type": "web_search"}], "tool_choice": "auto", "top_logprobs": 2,
        "reasoning": {"effort": "high"}, "client_metadata": {"a": "b"}, "store": false,
    });
    let (sent, translation) = translate(Wire::Responses, &request, target(Wire::Chat, "m"));
    let lost = [
        r#"the field "top_logprobs""#,
        r#"the tool "web_search""#,
        r#"content of the type "input_file""#,
        r#"the reasoning effort "high""#,
    ];
    assert_eq!(translation.lost, lost);
    assert_eq!(Vec::from_iter(sent.as_object().unwrap().keys()), ["messages", "model", "stream"]);

    let items: Vec<_> = (0..17).map(|kind| json!({"type": kind.to_string()})).collect();
    assert_eq!(
        translate(Wire::Responses, &json!({"input": items}), target(Wire::Chat, "m")).1.lost.len(),
        16
    );
}

#[test]
fn only_the_models_own_reasoning_is_sent_and_a_seal_adds_nothing_else() {
    let thinking = json!({"type": "thinking", "thinking": "Hm.", "signature": "s"});
    let own = seal(Wire::Messages, "m", &thinking);
    for (sealed, blocks) in [
        (own, 2),
        (seal(Wire::Messages, "other", &thinking), 1),
        (seal(Wire::Chat, "m", &thinking), 1),
        (seal(Wire::Messages, "m", &json!({"type": "tool_use"})), 1),
        ("OpenAI's own".into(), 1),
    ] {
        let request = json!({"input": [
            {"role": "user", "content": "Go."},
            {"type": "reasoning", "encrypted_content": sealed},
            {"role": "assistant", "content": "Yes."},
            {"role": "user", "content": "More."},
            {"type": "reasoning", "encrypted_content": sealed},
            {"role": "user", "content": "That one was cut."},
        ]});
        let (sent, _) = translate(Wire::Responses, &request, target(Wire::Messages, "m"));
        let [_, reply, _] = &sent["messages"].as_array().unwrap()[..] else { panic!("{sent}") };
        assert_eq!(reply["content"].as_array().unwrap().len(), blocks, "{sealed}");
    }
}

#[test]
fn calls_of_another_model_get_what_gemini_and_deepseek_need() {
    let sent = |model| {
        translate(Wire::Messages, &conversation(Wire::Messages), target(Wire::Chat, model)).0
    };
    let signature = "/messages/2/tool_calls/0/extra_content/google/thought_signature";
    assert_eq!(
        sent("gemini-3-pro").pointer(signature),
        Some(&json!("skip_thought_signature_validator"))
    );
    assert_eq!(sent("deepseek-v4-pro")["messages"][2]["reasoning_content"], "");
    assert_eq!(sent("mistral-large")["messages"][5]["role"], "assistant");
}

#[test]
fn seals_are_removed_from_an_untranslated_request_and_nothing_else_changes() {
    let sealed = json!(seal(Wire::Chat, "m", &Value::Null));
    let user = r#"{"role": "user",  "content": "cavvy-seal: is only text here"}"#;
    let thinking = format!(r#"{{"type":"thinking","signature":{sealed}}}"#);
    let native = r#"{"signature":"native","type":"thinking"}"#;
    for (wire, key, before, after) in [
        (
            Wire::Responses,
            "input",
            format!(r#"{{"type":"reasoning","encrypted_content":{sealed}}},{user}"#),
            user.into(),
        ),
        (Wire::Messages, "messages", format!(r#"{user},{{"content":[{thinking}]}}"#), user.into()),
        (
            Wire::Messages,
            "messages",
            format!(r#"{{"content":[{thinking},{native}]}}"#),
            format!(r#"{{"content":[{native}]}}"#),
        ),
        (
            Wire::Chat,
            "messages",
            format!(
                r#"{{"content":"a","reasoning_content":"b","reasoning_details":[{{"data":{sealed}}}]}}"#
            ),
            r#"{"content":"a"}"#.into(),
        ),
        (Wire::Chat, "messages", format!(" {user} "), format!(" {user} ")),
    ] {
        let body = |items: &str| format!(r#"{{"z": 1.50, "{key}": [{items}], "a": 2}}"#);
        assert_eq!(without_seals(wire, body(&before).into()), body(&after));
    }
}

#[test]
fn the_name_of_a_namespace_may_have_256_bytes() {
    for (length, is_kept) in [(256, true), (257, false)] {
        let tools = json!([{"type": "function", "name": "f"}]);
        let spec = json!({"type": "namespace", "name": "n".repeat(length), "tools": tools});
        let request = json!({"input": "Go.", "tools": [spec]});
        let (sent, translation) = translate(Wire::Responses, &request, target(Wire::Chat, "m"));
        assert_eq!([sent["tools"].is_array(), translation.lost.is_empty()], [is_kept; 2]);
    }
}

#[test]
fn the_seals_and_arguments_of_a_request_may_have_a_million_values() {
    // The seal has five values beside its zeros, and the arguments have two.
    for (zeros, arguments) in [(999_993, r#"{"a":1}"#), (999_994, "{}")] {
        let sealed = seal(Wire::Chat, "m", &json!({"unknown": vec![0; zeros]}));
        let request = json!({"input": [
            {"type": "reasoning", "encrypted_content": sealed},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": r#"{"a":1}"#},
        ]});
        let (sent, translation) = translate(Wire::Responses, &request, target(Wire::Chat, "m"));
        assert_eq!(sent["messages"][0]["tool_calls"][0]["function"]["arguments"], arguments);
        assert_eq!(translation.lost.len(), zeros - 999_993);
    }
}
