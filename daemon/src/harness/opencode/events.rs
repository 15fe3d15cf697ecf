//! Turns opencode's events, which restate the parts of messages as they grow, into reports.

use std::collections::HashMap;

use cavvy_wire::json::string;
use serde_json::Value;

use crate::harness::{DENIED_TOOL_PREFIX, Report, with_path};

/// The most messages and parts that are remembered. Only the latest are ever restated.
const MAX_REMEMBERED: usize = 16_384;
const MAX_ID: usize = 128;

/// Turns the events of one opencode session into reports.
pub struct EventTranslator {
    session: String,
    mcp_servers: Vec<String>,
    phase: Phase,
    error: Option<String>,
    known: HashMap<String, PartState>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Idle,
    Prompted,
    Busy,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum PartState {
    /// A message of the agent's own. The user's is echoed too, and so is a compaction's summary.
    Reply,
    /// A part, and how many bytes of it have been reported.
    Text(usize),
    Reasoning(usize),
    RunningTool,
    EndedTool,
}

impl EventTranslator {
    pub fn new(session: String, mcp_servers: Vec<String>) -> Self {
        Self { session, mcp_servers, phase: Phase::Idle, error: None, known: HashMap::new() }
    }

    pub fn begin_turn(&mut self) {
        self.phase = Phase::Prompted;
        self.error = None;
        self.known.clear();
    }

    /// Goes on with a turn that has finished, in case the session starts to work again.
    pub fn expect_more(&mut self) {
        self.phase = Phase::Prompted;
    }

    pub fn is_busy(&self) -> bool {
        self.phase == Phase::Busy
    }

    pub fn translate(&mut self, event: &Value) -> Vec<Report> {
        let facts = &event["properties"];
        let kind = event["type"].as_str().unwrap_or_default();
        // Sub-agents share the stream. Their tool calls are shown, and their words are not.
        if kind == "message.part.updated" && facts["part"]["type"] == "tool" {
            return self.tool(&facts["part"]);
        }
        if facts["sessionID"] != *self.session || self.phase == Phase::Idle {
            return Vec::new();
        }
        let report = match kind {
            "message.updated" => self.message(&facts["info"]),
            "message.part.updated" => self.part(&facts["part"]),
            "message.part.delta" if facts["field"] == "text" => {
                self.grow(&facts["partID"], |_| string(&facts["delta"]))
            }
            "session.compacted" => {
                self.error = None;
                Some(Report::Compacted)
            }
            "session.error" => {
                let error = &facts["error"];
                let message = error["data"]["message"].as_str().map(str::to_owned);
                self.error = Some(message.unwrap_or_else(|| string(&error["name"])));
                // A prompt that fails before it starts is never followed by an idle.
                (self.phase == Phase::Prompted).then(|| self.finish())
            }
            "session.status" if facts["status"]["type"] == "idle" => {
                (self.phase == Phase::Busy).then(|| self.finish())
            }
            "session.status" => {
                self.phase = Phase::Busy;
                None
            }
            _ => None,
        };
        report.into_iter().collect()
    }

    fn finish(&mut self) -> Report {
        self.phase = Phase::Idle;
        Report::Finished(self.error.take().map_or(Ok(()), Err))
    }

    fn state_of(&self, id: &Value) -> Option<PartState> {
        self.known.get(id.as_str()?).copied()
    }

    fn remember(&mut self, id: &Value, known: PartState) {
        if self.known.len() >= MAX_REMEMBERED {
            self.known.retain(|_, known| *known == PartState::RunningTool);
        }
        if let Some(id) =
            id.as_str().filter(|id| id.len() <= MAX_ID && self.known.len() < MAX_REMEMBERED)
        {
            self.known.insert(id.into(), known);
        }
    }

    fn message(&mut self, info: &Value) -> Option<Report> {
        let is_new_reply = info["role"] == "assistant"
            && info["summary"] != true
            && self.state_of(&info["id"]).is_none();
        is_new_reply.then(|| {
            self.remember(&info["id"], PartState::Reply);
            Report::NewMessage
        })
    }

    fn part(&mut self, part: &Value) -> Option<Report> {
        self.state_of(&part["messageID"])?;
        if self.state_of(&part["id"]).is_none() {
            match part["type"].as_str()? {
                "text" => self.remember(&part["id"], PartState::Text(0)),
                "reasoning" => self.remember(&part["id"], PartState::Reasoning(0)),
                // If a compaction follows, it goes on from this reply by itself.
                "step-finish" if part["reason"] == "length" => return Some(Report::Cut),
                _ => {}
            }
        }
        self.grow(&part["id"], |seen| {
            part["text"].as_str().and_then(|text| text.get(seen..)).unwrap_or_default().into()
        })
    }

    fn grow(&mut self, id: &Value, more: impl Fn(usize) -> String) -> Option<Report> {
        let known = self.known.get_mut(id.as_str()?)?;
        let (seen, report): (_, fn(String) -> Report) = match known {
            PartState::Text(seen) => (seen, Report::Text),
            PartState::Reasoning(seen) => (seen, Report::Reasoning),
            PartState::Reply | PartState::RunningTool | PartState::EndedTool => return None,
        };
        let more = more(*seen);
        *seen += more.len();
        (!more.is_empty()).then(|| report(more))
    }

    fn tool(&mut self, part: &Value) -> Vec<Report> {
        let (state, id) = (&part["state"], string(&part["callID"]));
        let status = state["status"].as_str().unwrap_or_default();
        let known = self.state_of(&part["id"]);
        // A pending call has no arguments yet.
        if status == "pending" || known == Some(PartState::EndedTool) || self.phase == Phase::Idle {
            return Vec::new();
        }
        let mut reports = Vec::new();
        if known.is_none() {
            // It renames a call to a tool that it lacks. The turn must still recognise a stand-in.
            let called = state["input"]["tool"].as_str().filter(|_| part["tool"] == "invalid");
            let stand_in = called.filter(|name| name.starts_with(DENIED_TOOL_PREFIX));
            let native_name = stand_in.map_or_else(|| string(&part["tool"]), str::to_owned);
            let input = with_path(&state["input"], "filePath");
            let name = self.tool_name(&native_name);
            reports.push(Report::tool_call(&part["callID"], &name, &native_name, input));
        }
        if status != "running" {
            let failed = status == "error";
            let output = string(&state[if failed { "error" } else { "output" }]);
            let exit = state["metadata"]["exit"].as_i64().unwrap_or(0);
            let failed = failed || part["tool"] == "invalid";
            reports.push(Report::ToolResult { id, output, is_error: failed || exit != 0, failed });
        }
        self.remember(
            &part["id"],
            if status == "running" { PartState::RunningTool } else { PartState::EndedTool },
        );
        reports
    }

    fn tool_name(&self, native: &str) -> String {
        let of_server = |server: &String| {
            Some(format!("mcp__{server}__{}", native.strip_prefix(&format!("{server}_"))?))
        };
        match native {
            "apply_patch" => "edit".into(),
            "task" => "agent".into(),
            "webfetch" | "websearch" => "web".into(),
            _ => self.mcp_servers.iter().find_map(of_server).unwrap_or_else(|| native.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn is_new(events: &mut EventTranslator, id: &str) -> bool {
        let facts = json!({"sessionID": "s", "info": {"role": "assistant", "id": id}});
        !events.translate(&json!({"type": "message.updated", "properties": facts})).is_empty()
    }

    #[test]
    fn a_turn_remembers_16_384_ids_of_128_bytes() {
        let mut events = EventTranslator::new("s".into(), Vec::new());
        events.begin_turn();
        for (size, is_forgotten) in [(128, false), (129, true)] {
            assert!(is_new(&mut events, &"x".repeat(size)));
            assert_eq!(is_new(&mut events, &"x".repeat(size)), is_forgotten);
        }
        events.begin_turn();
        assert!((1..=16_384).all(|number| is_new(&mut events, &number.to_string())));
        assert!(!is_new(&mut events, "1"));
        assert!(is_new(&mut events, "16385"));
        assert!(is_new(&mut events, "1"));
    }
}
