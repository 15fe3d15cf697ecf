//! The screen judges a request by what it means, and a change to its history changes only that.

#![no_main]

use cavvyd::fuzzing::{Entry, History, Wire, parse_strictly, screen};
use serde_json::Value;

const CLIENT_TOOLS: [&str; 6] =
    ["function", "custom", "namespace", "local_shell", "apply_patch", "tool_search"];

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let passes = screen(body, "m", &[]).is_ok();
    let Ok(json) = parse_strictly(body) else { return assert!(!passes) };
    assert_eq!(screen(json.to_string().as_bytes(), "m", &[]).is_ok(), passes);
    if !passes {
        return;
    }
    assert_eq!(screen(body, "m", &["web_search".into(), "url_input".into()]), Ok(()));
    assert_eq!(json["model"], "m");
    for tool in json["tools"].as_array().into_iter().flatten() {
        assert!(tool["type"].as_str().is_none_or(|kind| CLIENT_TOOLS.contains(&kind)));
    }
    for wire in [Wire::Responses, Wire::Chat, Wire::Messages] {
        check_history(wire, body, &json);
    }
});

fn check_history(wire: Wire, body: &[u8], json: &Value) {
    let parse = |body: &[u8]| History::parse(wire, body.to_vec().into()).expect("it was screened");
    assert_eq!(parse(body).into_body(), body);

    let (mut history, mut expected) = (parse(body), Vec::new());
    for (place, mut entry) in history.entries() {
        match &mut entry {
            Entry::Result { text, .. } => {
                *text = "withheld".into();
                history.set_result(place, text);
            }
            Entry::Call(call) if call.form != cavvyd::fuzzing::Form::Other => {
                call.swap("nothing");
                history.set_call(place, call);
            }
            Entry::Call(_) | Entry::User(_) | Entry::Reply => {}
        }
        expected.push(entry);
    }
    let changed = history.into_body();
    let entries = parse(&changed).entries().into_iter().map(|(_, entry)| entry);
    let is_kept = |entry: &Entry| !matches!(entry, Entry::Call(call) if call.id.is_empty());
    expected.retain(is_kept);
    assert_eq!(entries.filter(is_kept).collect::<Vec<_>>(), expected, "{wire:?}");

    let list = if wire == Wire::Responses { "input" } else { "messages" };
    let mut changed = parse_strictly(&changed).expect("it is still plain JSON");
    if let Some(original) = json.get(list) {
        changed[list] = original.clone();
    }
    assert_eq!(changed, *json);
}
