//! What the screen lets through in Gemini's format, and in which spelling.

use super::*;
use crate::screen::URL_INPUT;

fn screen(body: &str, provider_tools: &[&str]) -> Result<Bytes, String> {
    let provider_tools = Vec::from_iter(provider_tools.iter().map(|name| name.to_string()));
    check(body.to_owned().into(), "m", "m", &provider_tools)
}

fn says(part: &str) -> String {
    format!(r#"{{"contents": [{{"role": "user", "parts": [{part}]}}]}}"#)
}

#[test]
fn what_gemini_cli_sends_keeps_its_bytes() {
    for body in [
        says(r#"{"text": "see https://example.com"}, {"inlineData": {"mimeType": "image/png", "data": "AAAA"}}"#),
        says(r#"{"functionCall": {"id": "c", "name": "f", "args": {"file_data": "gs://a"}}, "thoughtSignature": "s"}"#),
        says(r#"{"functionResponse": {"id": "c", "name": "f", "response": {"tools": {"googleSearch": {}}}}}"#),
        r#"{"tools": [{"functionDeclarations": [{"name": "googleSearch", "parametersJsonSchema": {"z_z": 1.50}}]}]}"#.into(),
        r#"{"generationConfig": {"topK": 64, "thinkingConfig": {"includeThoughts": true}}, "model": "models/m"}"#.into(),
    ] {
        assert_eq!(screen(&body, &[]), Ok(body.into()));
    }
}

#[test]
fn provider_tools_and_urls_pass_only_when_enabled_however_they_are_spelt() {
    let file = r#"{"file_data": {"file_uri": "https://example.com"}}"#;
    for (body, name) in [
        (r#"{"tools": [{"googleSearch": {}}]}"#.into(), "web_search"),
        (r#"{"tools": {"google_search_retrieval": {}}}"#.into(), "web_search"),
        (r#"{"tools": [{"functionDeclarations": [], "url_context": {}}]}"#.into(), "web_fetch"),
        (r#"{"tools": [{"codeExecution": {}}]}"#.into(), "code_execution"),
        (r#"{"tools": [{"mcpServers": [{}]}]}"#.into(), "mcp"),
        (r#"{"tools": [{"ofTheFuture": {}}]}"#.into(), "of_the_future"),
        (r#"{"cached_content": "cachedContents/1"}"#.into(), "cached_content"),
        (says(r#"{"fileData": {"fileUri": "files/1"}}"#), URL_INPUT),
        (says(r#"{"inlineData": {"data": "https://example.com"}}"#), URL_INPUT),
        (says(&format!(r#"{{"function_response": {{"parts": {file}}}}}"#)), URL_INPUT),
        (format!(r#"{{"system_instruction": {{"parts": {file}}}}}"#), URL_INPUT),
        (format!(r#"{{"contents": {{"parts": {file}}}}}"#), URL_INPUT),
    ] {
        let refusal = screen(&body, &["other"]).unwrap_err();
        assert!(refusal.contains("--provider-tool") && screen(&body, &[name]).is_ok(), "{body}");
    }
}

#[test]
fn other_models_and_ambiguous_bodies_never_pass() {
    for body in [
        r#"{"model": "models/other"}"#.into(),
        r#"{"service_tier": "PRIORITY"}"#.into(),
        r#"{"serviceTier": 3}"#.into(),
        r#"{"generationConfig": {"response_modalities": ["TEXT", "IMAGE"]}}"#.into(),
        r#"{"api_base": "example.com"}"#.into(),
        r#"{"Tools": [{"googleSearch": {}}]}"#.into(),
        r#"{"tools": [[{"googleSearch": {}}]]}"#.into(),
        r#"{"tools": [], "tools": []}"#.into(),
        r#"{"generationConfig": {"routingConfig": {}}}"#.into(),
        r#"{"generationConfig": {"candidate_count": "2"}}"#.into(),
        says(r#"{"functionResponse": {}, "function_response": {}}"#),
        says(r#"{"functionResponse": [{}]}"#),
        says(r#"{"functionResponse": {"id": 1}}"#),
        says(r#"{"functionResponse": {}, "functionCall": {}}"#),
        "[]".into(),
    ] {
        assert!(screen(&body, &["web_search", URL_INPUT]).is_err(), "{body}");
    }
    let passes = |asked, model| check("{}".into(), asked, model, &[]).is_ok();
    assert_eq!([passes("other", "m"), passes("m", "models/m")], [false, true]);
}

#[test]
fn another_spelling_and_missing_ids_are_put_right() {
    let body = json!({"contents": [
        {"role": "model", "parts": [{"function_call": {"name": "a", "args": {"x_y": 1}}}, {"functionCall": {"name": "b", "id": "own"}}]},
        {"parts": [{"function_response": {"name": "b"}}, {"functionResponse": {"name": "a"}}]},
        {"parts": {"inline_data": {"mime_type": "image/png"}}},
    ]});
    let expected = json!({"contents": [
        {"role": "model", "parts": [{"functionCall": {"name": "a", "args": {"x_y": 1}, "id": "call_0_0"}}, {"functionCall": {"name": "b", "id": "own"}}]},
        {"parts": [{"functionResponse": {"name": "b", "id": "own"}}, {"functionResponse": {"name": "a", "id": "call_0_0"}}]},
        {"parts": [{"inlineData": {"mimeType": "image/png"}}]},
    ]});
    assert_eq!(screen(&body.to_string(), &[]), Ok(expected.to_string().into()));
}
