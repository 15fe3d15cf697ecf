//! A policy file means the same as Windows saves it, and one that loads can be evaluated.

#![no_main]

use cavvy_policy::{Call, Context, Decision, FileChange, Origin, Policies, Subject};
use serde_json::json;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let plain = decisions(text);
    if !text.contains(['\r', '\u{feff}']) {
        assert_eq!(decisions(&format!("\u{feff}{}", text.replace('\n', "\r\n"))), plain);
    }
});

fn decisions(text: &str) -> Option<[Decision; 3]> {
    let mut policies = Policies::default();
    policies.load(Origin::Session, "p.toml", text).ok()?;
    let call =
        Call { names: vec!["bash".into()], input: json!({"command": "ls"}), ..Call::default() };
    let change = FileChange { path: "a".into(), kind: "deleted".into() };
    let subjects =
        [Subject::Input("a".into()), Subject::ToolCall(call), Subject::Files(vec![change])];
    Some(subjects.map(|subject| policies.evaluate(&subject, &Context::default())))
}
