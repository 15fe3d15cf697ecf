//! The screen judges a request by what it means, and a change to its history changes only that.

#![no_main]

use cavvy_wire::{CallForm, History, HistoryPart, Wire, screen, strict_json};
use serde_json::Value;

const CLIENT_TOOLS: [&str; 6] =
    ["function", "custom", "namespace", "local_shell", "apply_patch", "tool_search"];

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    check_gemini(body);
    let passes = screen::check(body, "m", &[]).is_ok();
    let Ok(json) = strict_json::parse(body) else { return assert!(!passes) };
    assert_eq!(screen::check(json.to_string().as_bytes(), "m", &[]).is_ok(), passes);
    if !passes {
        return;
    }
    assert_eq!(screen::check(body, "m", &["web_search".into(), "url_input".into()]), Ok(()));
    assert_eq!(json["model"], "m");
    for tool in json["tools"].as_array().into_iter().flatten() {
        assert!(tool["type"].as_str().is_none_or(|kind| CLIENT_TOOLS.contains(&kind)));
    }
    for wire in [Wire::Responses, Wire::Chat, Wire::Messages] {
        check_history(wire, body, &json);
    }
});

fn check_gemini(body: &[u8]) {
    let check = |body: &[u8]| screen::gemini::check(body.to_vec().into(), "m", "m", &[]);
    let Ok(body) = check(body) else { return };
    assert_eq!(check(&body).as_ref(), Ok(&body), "it has one spelling");
    let json = strict_json::parse(&body).expect("it is plain JSON");
    for tool in json["tools"].as_array().into_iter().flatten().filter_map(Value::as_object) {
        assert!(tool.iter().all(|(kind, value)| kind == "functionDeclarations" || value.is_null()));
    }
    check_history(Wire::Gemini, &body, &json);
}

fn check_history(wire: Wire, body: &[u8], json: &Value) {
    let parse = |body: &[u8]| History::parse(wire, body.to_vec().into()).expect("it was screened");
    assert_eq!(parse(body).into_body(), body);

    let (mut history, mut expected) = (parse(body), Vec::new());
    for (index, mut part) in history.parts() {
        match &mut part {
            HistoryPart::Result { text, .. } => {
                *text = "withheld".into();
                history.set_result(index, text);
            }
            HistoryPart::Call(call) if call.form != CallForm::Other => {
                call.swap("nothing");
                history.set_call(index, call);
            }
            HistoryPart::Call(_) | HistoryPart::User(_) | HistoryPart::Reply => {}
        }
        expected.push(part);
    }
    let changed = history.into_body();
    let parts = parse(&changed).parts().into_iter().map(|(_, part)| part);
    let is_kept = |part: &HistoryPart| !matches!(part, HistoryPart::Call(call) if call.id.is_empty());
    expected.retain(is_kept);
    assert_eq!(parts.filter(is_kept).collect::<Vec<_>>(), expected, "{wire:?}");

    let list = match wire {
        Wire::Responses => "input",
        Wire::Chat | Wire::Messages => "messages",
        Wire::Gemini => "contents",
    };
    let mut changed = strict_json::parse(&changed).expect("it is still plain JSON");
    if let Some(original) = json.get(list) {
        changed[list] = original.clone();
    }
    assert_eq!(changed, *json);
}
