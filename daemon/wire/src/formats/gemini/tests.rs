//! What is particular to Gemini's format. The tests that all formats share cover it too.

use serde_json::{Value, json};

use super::reply::frame_of;
use super::{Method, plain_frame};
use crate::repair::{Attempt, Outcome, Repairs, Stage};
use crate::sse::Frame;
use crate::{Chunk, History, HistoryPart, NativeCall, Progress, StopReason, TokenUsage, Wire};

fn read(frames: &[Value]) -> Progress {
    let mut progress = Progress::new(Wire::Gemini);
    frames.iter().for_each(|frame| drop(progress.decode(frame)));
    progress
}

#[test]
fn a_path_names_a_model_and_a_method() {
    for (path, query, expected) in [
        ("/v1beta/models/m:generateContent", Some("key=k"), Some(("m", Method::Generate))),
        (
            "/v1/models/a/b:8b:streamGenerateContent",
            Some("key=k&alt=sse"),
            Some(("a/b:8b", Method::Stream)),
        ),
        ("/v1beta/models/m:countTokens", None, Some(("m", Method::CountTokens))),
        ("/v1beta/models/m:streamGenerateContent", None, None),
        ("/v1beta/models/m:embedContent", None, None),
        ("/v1beta/tunedModels/m:generateContent", None, None),
    ] {
        assert_eq!(Method::parse(path, query), expected, "{path}");
    }
}

#[test]
fn thoughts_tools_and_searches_are_counted() {
    let searched = json!({"candidates": [{"groundingMetadata": {"webSearchQueries": ["a", "b"]}}]});
    let usage = json!({"usageMetadata": {
        "promptTokenCount": 100, "cachedContentTokenCount": 40, "toolUsePromptTokenCount": 20,
        "candidatesTokenCount": 7, "thoughtsTokenCount": 30, "totalTokenCount": 157,
    }});
    let all =
        TokenUsage { input: 120, cached_input: 40, output: 37, searches: 2, ..Default::default() };
    assert_eq!(read(&[searched, usage, json!({"usageMetadata": {}})]).tokens, Some(all));
    for (model, searches) in [("gemini-3-pro", 2), ("gemini-2.5-pro", 1)] {
        let grounding = json!({"groundingMetadata": {"webSearchQueries": ["a", "", "b", "a"]}});
        let frame = json!({"candidates": [grounding], "modelVersion": model});
        assert_eq!(read(&[frame]).tokens.unwrap().searches, searches);
    }
    assert_eq!(read(&[json!({})]), Progress::new(Wire::Gemini));
}

#[test]
fn only_the_reason_stop_is_a_whole_reply() {
    let end = |reason: &str| json!({"candidates": [{"finishReason": reason}]});
    for (frame, stop) in [
        (end("STOP"), Some(StopReason::Complete)),
        (end("MAX_TOKENS"), Some(StopReason::Length)),
        (end("SPII"), Some(StopReason::Filtered)),
        (json!({"promptFeedback": {"blockReason": "OTHER"}}), Some(StopReason::Filtered)),
        (end("MALFORMED_FUNCTION_CALL"), None),
    ] {
        let Progress { stop: found, complete, error, .. } = read(&[frame]);
        assert_eq!((found, complete, error.is_none()), (stop, stop.is_some(), stop.is_some()));
    }
}

#[test]
fn a_frame_reaches_the_runtime_as_one_line_and_its_call_with_an_id() {
    let passed = |raw: &str| {
        let chunk = plain_frame(Chunk::parse(Frame(raw.to_owned().into())));
        chunk.map(|chunk| String::from_utf8(chunk.raw.into()).unwrap())
    };
    let google = "data: {\"z\": 1.50}\r\n\r\n";
    assert_eq!(passed(google).as_deref(), Some(google));
    for raw in ["event: a\ndata: {}\n\n", "\ndata: {}\r\n\r", "data:{\ndata:}\n\n"] {
        assert_eq!(passed(raw).as_deref(), Some("data: {}\n\n"), "{raw:?}");
    }
    for raw in [": ping\n\n", "data: [DONE]\n\n", "{\"candidates\": []}\n\n"] {
        assert_eq!(passed(raw), None, "{raw:?}");
    }
    let call = frame_of(vec![json!({"functionCall": {"name": "f", "args": {}}})]);
    let frame = passed(&format!("data: {call}\n\n")).unwrap();
    assert!(frame.contains(r#""id":"call_"#), "{frame}");
    assert_eq!(passed("data: \"\u{2028}\"\n\n").as_deref(), Some("data: \"\\u2028\"\n\n"));
}

#[test]
fn a_replaced_result_loses_its_pictures_and_takes_the_name_of_its_call() {
    let call = |id: &str, name: &str| json!({"functionCall": {"id": id, "name": name, "args": {}}, "thoughtSignature": "s"});
    let result = |id: &str, name: &str, response: Value| json!({"functionResponse": {"id": id, "name": name, "response": response}});
    let picture = json!({"inlineData": {"data": "AAAA"}});
    let body = |name: &str, mut results: Vec<Value>| {
        results.extend([result("b", "read", json!({"output": "kept"})), picture.clone()]);
        json!({"contents": [{"role": "model", "parts": [call("a", name), call("b", "read")]}, {"parts": results}]})
    };
    let mut first = result("a", "stand_in", json!({"error": "a\nb", "more": [1]}));
    first["functionResponse"]["parts"] = json!([picture]);
    let before = body("stand_in", vec![first, picture.clone()]);
    let mut history = History::parse(Wire::Gemini, before.to_string().into()).unwrap();
    let parts = history.parts();
    let text = "error: a\nb\nmore: [1]\n[image]\n[image]".into();
    assert_eq!(parts[2].1, HistoryPart::Result { id: "a".into(), text });
    history.set_call(parts[0].0, &NativeCall { name: "rm".into(), ..NativeCall::default() });
    history.set_result(parts[2].0, "denied");
    let after = body("rm", vec![result("a", "rm", json!({"output": "denied"}))]);
    assert_eq!(history.into_body(), after.to_string());
}

#[test]
fn audio_after_the_last_result_is_withheld_with_any_of_them() {
    let result = |id: &str, text: &str| json!({"functionResponse": {"id": id, "name": "read", "response": {"output": text}}});
    let audio = json!({"inlineData": {"mimeType": "audio/wav", "data": "AAAA"}});
    let before = json!({"contents": [{"parts": [result("a", "x"), result("b", "y"), audio]}]});
    let mut history = History::parse(Wire::Gemini, before.to_string().into()).unwrap();
    history.set_result(history.parts()[0].0, "denied");
    let after = json!({"contents": [{"parts": [result("a", "denied"), result("b", "y")]}]});
    assert_eq!(history.into_body(), after.to_string());
}

#[test]
fn a_refused_request_is_repaired() {
    let picture = json!({"inlineData": {"mimeType": "image/png", "data": "PICTURE"}});
    let response = json!({"output": "long ".repeat(1000) + "MIDDLE" + &" long".repeat(1000)});
    let body = json!({"tools": [{}], "contents": [
        {"role": "user", "parts": [{"text": "Go."}]},
        {"role": "model", "parts": [{"functionCall": {"name": "f"}, "thoughtSignature": "STALE"}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": response, "parts": [picture]}}]},
    ]});
    for (stage, error, gone) in [
        (Stage::Ordinary, "Corrupted thought signature.", "STALE"),
        (Stage::Ordinary, "Unable to process input image.", "PICTURE"),
        (Stage::AfterSummary, super::OVERFLOW, "MIDDLE"),
        (Stage::Summary, super::OVERFLOW, "functionCall"),
    ] {
        let mut attempt = Attempt::new(Wire::Gemini, body.to_string().into(), stage);
        let mut repairs = Repairs::default();
        let outcome = repairs.learn(&mut attempt, Some(400), error);
        assert!(matches!(outcome, Outcome::Repaired(_)), "{error}: {outcome:?}");
        let sent = crate::screen::gemini::check(repairs.apply(&attempt), "m", "m", &[]).unwrap();
        let sent = String::from_utf8_lossy(&sent);
        assert!(!sent.contains(gone) && sent.contains("Go.") && sent.contains("long"), "{sent}");
    }
}
