//! What is particular to translating from and to Gemini's format.

use serde_json::{Value, json};

use super::{reply, target, translate};
use crate::Wire;
use crate::formats::gemini::reply::frame_parts;

#[test]
fn a_request_of_gemini_cli_keeps_its_meaning() {
    let picture = json!({"inlineData": {"mimeType": "image/png", "data": "AAAA"}});
    let response = json!({"args": [1], "error": "no"});
    let request = json!({
        "systemInstruction": {"parts": [{"text": "Rules."}]},
        "contents": [
            {"role": "user", "parts": [{"text": "Go."}, {"inlineData": {"mimeType": "audio/wav", "data": "AAAA"}}]},
            {"role": "model", "parts": [{"text": "Hm.", "thought": true}, {"functionCall": {"id": "c", "name": "f", "args": {"args": 1}}, "thoughtSignature": "Google's"}]},
            {"role": "user", "parts": [{"functionResponse": {"id": "c", "name": "f", "response": response, "parts": [picture]}}]},
        ],
        "tools": [{"googleSearch": {}}, {"functionDeclarations": [
            {"name": "f", "parameters": {"type": "OBJECT", "properties": {"nullable": {"type": "STRING", "nullable": true}}}},
        ]}],
        "toolConfig": {"functionCallingConfig": {"mode": "NONE"}},
        "generationConfig": {
            "temperature": 1, "topP": 0.95, "topK": 64, "seed": 7, "maxOutputTokens": 500,
            "thinkingConfig": {"includeThoughts": true, "thinkingBudget": 8192},
            "responseJsonSchema": {"type": "OBJECT", "properties": {"args": {"type": "NUMBER"}}},
        },
    });
    let (sent, translation) =
        translate(Wire::Gemini, &request, target(Wire::Messages, "claude-opus-5"));
    let text = |text: &str| json!({"type": "text", "text": text});
    let cached = |mut block: Value| {
        block["cache_control"] = json!({"type": "ephemeral"});
        block
    };
    let image = json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}});
    let result = json!({"type": "tool_result", "tool_use_id": "c", "is_error": true, "content": [text("args: [1]\nerror: no"), image]});
    let schema = json!({"type": "object", "properties": {"args": {"type": "number"}}, "additionalProperties": false});
    let expected = json!({
        "model": "claude-opus-5", "stream": true, "max_tokens": 500,
        "system": [cached(text("Rules.\n\nThe tool \"googleSearch\" is not available. Say so if you need it."))],
        "messages": [
            {"role": "user", "content": [text("Go."), cached(text("[An attachment was left out here.]"))]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"args": 1}}]},
            {"role": "user", "content": [cached(result)]},
        ],
        "tools": [{"name": "f", "description": "", "input_schema": {"type": "object", "properties": {"nullable": {"type": ["string", "null"]}}}}],
        "tool_choice": {"type": "none"},
        "thinking": {"type": "adaptive", "display": "summarized"},
        "output_config": {"effort": "medium", "format": {"type": "json_schema", "schema": schema}},
    });
    assert_eq!(sent, expected);
    let lost =
        [r#"content of the type "audio/wav""#, r#"the tool "googleSearch""#, r#"the field "seed""#];
    assert_eq!(translation.lost, lost);
}

#[test]
fn another_models_history_is_put_as_gemini_wants_it() {
    let image = json!({"type": "input_image", "image_url": "data:image/png;base64,AAAA"});
    let request = json!({
        "instructions": "Rules.", "reasoning": {"effort": "xhigh"}, "top_p": 0.5, "tool_choice": "required",
        "text": {"format": {"type": "json_schema", "schema": {"type": "object"}}},
        "tools": [{"type": "function", "name": "f"}],
        "input": [
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "ok"}, image]},
            {"role": "user", "content": "More."},
        ],
    });
    let (sent, translation) =
        translate(Wire::Responses, &request, target(Wire::Gemini, "gemini-3-pro"));
    let picture = json!({"inlineData": {"mimeType": "image/png", "data": "AAAA"}});
    let expected = json!({
        "systemInstruction": {"parts": [{"text": "Rules."}]},
        "contents": [
            {"role": "user", "parts": [{"text": "Continue."}]},
            {"role": "model", "parts": [{"functionCall": {"id": "c", "name": "f", "args": {}}, "thoughtSignature": "skip_thought_signature_validator"}]},
            {"role": "user", "parts": [{"functionResponse": {"id": "c", "name": "f", "response": {"output": "ok"}}}]},
            {"role": "user", "parts": [{"text": "The attachments of the result of the call c:"}, picture, {"text": "More."}]},
        ],
        "tools": [{"functionDeclarations": [{"name": "f", "description": "", "parametersJsonSchema": {"type": "object", "properties": {}}}]}],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY"}},
        "generationConfig": {
            "topP": 0.5, "thinkingConfig": {"includeThoughts": false, "thinkingLevel": "high"},
            "responseMimeType": "application/json", "responseJsonSchema": {"type": "object"},
        },
    });
    assert_eq!((sent, translation.streams), (expected, false));
}

#[test]
fn seals_go_only_on_parts_that_gemini_cli_sends_back() {
    let thought = |it: &str| json!({"type": "thinking", "thinking": it, "signature": it});
    let blocks = [
        thought("a"),
        json!({"type": "text", "text": "One."}),
        thought("b"),
        thought("c"),
        json!({"type": "text", "text": "Two."}),
        json!({"type": "tool_use", "id": "c", "name": "f", "input": {}}),
    ];
    let frames =
        blocks.iter().map(|block| json!({"type": "content_block_start", "content_block": block}));
    let (_, translation) = translate(Wire::Gemini, &json!({}), target(Wire::Messages, "m"));
    let chunks = reply(&translation, &Vec::from_iter(frames)).unwrap();
    let parts = chunks.iter().flat_map(|chunk| frame_parts(&chunk.json));
    let kept =
        Vec::from_iter(parts.filter(|part| part["thought"] != true && part["text"] != "Two."));
    let request = json!({"contents": [{"role": "model", "parts": kept}]});
    let (sent, _) = translate(Wire::Gemini, &request, target(Wire::Messages, "m"));
    // Without tools, thinking that led to a call would be left out.
    assert_eq!(sent["messages"][1]["content"], json!([blocks[1], blocks[5]]));
    let mut request = request;
    request["tools"] = json!([{"functionDeclarations": [{"name": "f"}]}]);
    let (sent, _) = translate(Wire::Gemini, &request, target(Wire::Messages, "m"));
    assert_eq!(sent["messages"][1]["content"], json!([0, 1, 2, 3, 5].map(|at| &blocks[at])));
}
