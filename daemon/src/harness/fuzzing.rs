//! The readers of the runtimes' streams, for `crate::fuzzing`.

use serde_json::Value;

use super::{Report, acp, builtin, claude, codex, lines, opencode};

pub fn message(line: &str) -> Option<Value> {
    lines::parse(line).ok()
}

/// What codex's, opencode's, the ACP, Claude Code's and the built-in harness make of a turn's
/// messages.
pub fn reports(conversation: &str, messages: &[Value]) -> [Vec<Report>; 5] {
    let mut thread = codex::Thread::new(conversation.into());
    let mut events = opencode::EventTranslator::new(conversation.into(), vec!["host".into()]);
    events.begin_turn();
    let all = || messages.iter();
    [
        all().flat_map(|message| thread.translate(message)).collect(),
        all().flat_map(|message| events.translate(message)).collect(),
        all().flat_map(|it| acp::client::translate(conversation, &it["params"])).collect(),
        all().map_while(|message| claude::translate(message).ok()).flatten().collect(),
        all().map_while(|message| builtin::translate(message.clone()).ok()).collect(),
    ]
}
