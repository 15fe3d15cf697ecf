//! Nothing before or after a command hides it from a policy.

#![no_main]

use std::sync::LazyLock;

use cavvy_policy::{Action, Call, Context, Origin, Policies, Subject};
use serde_json::json;

const POLICY: &str =
    "[[policy]]\nname = 'p'\non = ['tool_call:bash']\nruns = ['git', 'push']\naction = 'deny'";

static POLICIES: LazyLock<Policies> = LazyLock::new(|| {
    let mut policies = Policies::default();
    policies.load(Origin::Host, "p.toml", POLICY).unwrap();
    policies
});

libfuzzer_sys::fuzz_target!(init: assert!(is_allowed("git status")), |other: &str| {
    assert!(!is_allowed(&format!("git push\n{other}")));
    // A here-document or a backslash does make text of the next line.
    if !other.contains("<<") && !other.ends_with('\\') {
        assert!(!is_allowed(&format!("{other}\ngit push")));
    }
});

fn is_allowed(line: &str) -> bool {
    let call =
        Call { names: vec!["bash".into()], input: json!({"command": line}), ..Call::default() };
    POLICIES.evaluate(&Subject::ToolCall(call), &Context::default()).action == Action::Allow
}
