//! Shows tool calls, their approvals and the files that they change, as an editor's tool calls.
//!
//! One such entry is a card here. Its id is the number of the event that began it.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use cavvy::v1::{
    Approval, ApprovalResolved, Done, Event, FileChange, Phase, StopReason, ToolCall, ToolResult,
    Verdict,
};
use serde_json::{Value, json};

use super::diffs::{self, Shown};
use super::{Folder, markdown, notice};
use crate::terminal::escape;
use crate::view::{approvals, transcript, words};

/// How many unfinished cards are remembered. The oldest is forgotten first.
const OPEN_LIMIT: usize = 1024;
/// How many of a turn's file changes are shown, and how many bytes of diffs. The rest is counted.
const CHANGES_LIMIT: usize = 200;
const DIFFS_LIMIT: usize = 4 << 20;
/// How long after a change a runtime may report the edit that made it.
const REPORT_DELAY: Duration = Duration::from_millis(500);
const TITLE_COLUMNS: usize = 200;
/// How the daemon's reason begins when it asks about an edit again.
const ASKED_AGAIN: &str = "The file changed after you were asked";

/// The cards of one turn.
pub struct Cards {
    folder: Folder,
    open: VecDeque<Card>,
    changes: usize,
    diff_bytes: usize,
    left_out: usize,
}

struct Card {
    seq: u64,
    state: State,
    /// What tells its call from others, since an approval comes before the call has an id.
    subject: Option<Subject>,
}

enum State {
    Asking {
        approval: String,
    },
    Approved {
        has_diff: bool,
    },
    /// The card has failed. The runtime may still report its call, which then has this id.
    Refused {
        call: Option<String>,
    },
    Running {
        call: String,
        has_diff: bool,
    },
    /// An edit has ended, and its change is yet to be reported.
    Edited,
    /// A file has changed, maybe by an edit that is yet to be reported.
    Changed {
        at: Option<SystemTime>,
    },
}

/// A tool's kind, and its file or else its title.
#[derive(PartialEq)]
struct Subject(&'static str, String);

impl Cards {
    pub fn new(folder: Folder) -> Self {
        Self { folder, open: VecDeque::new(), changes: 0, diff_bytes: 0, left_out: 0 }
    }

    fn remember(&mut self, card: Card) {
        if self.open.len() == OPEN_LIMIT {
            self.open.pop_front();
        }
        self.open.push_back(card);
    }

    fn take(&mut self, is_wanted: impl Fn(&Card) -> bool) -> Option<Card> {
        self.open.remove(self.open.iter().position(is_wanted)?)
    }

    pub fn approval(&mut self, seq: u64, approval: &Approval) -> Value {
        // A sub-agent's calls are in its own session.
        let is_own_call = approval.phase() == Phase::ToolCall && approval.agent.is_empty();
        let subject = is_own_call.then(|| describe(seq, &call_of(approval), &self.folder).1);
        let earlier = self.open.iter().rposition(|card| {
            approval.reason.starts_with(ASKED_AGAIN)
                && card.subject == subject
                && matches!(card.state, State::Approved { .. })
        });
        let (seq, kind) = match earlier.and_then(|place| self.open.remove(place)) {
            Some(card) => (card.seq, "tool_call_update"),
            None => (seq, "tool_call"),
        };
        self.remember(Card {
            seq,
            state: State::Asking { approval: approval.id.clone() },
            subject,
        });
        with(self.question(approval), json!({"sessionUpdate": kind}))
    }

    /// The card of the latest approval.
    pub fn question(&self, approval: &Approval) -> Value {
        question(self.open.back().map_or(0, |card| card.seq), approval, &self.folder)
    }

    pub fn resolved(&mut self, resolved: &ApprovalResolved) -> Option<Value> {
        let card = self.take(
            |it| matches!(&it.state, State::Asking { approval } if *approval == resolved.id),
        )?;
        let seq = card.seq;
        Some(match resolved.verdict() {
            Verdict::Approved | Verdict::ApprovedAlways if card.subject.is_some() => {
                self.remember(Card { state: State::Approved { has_diff: false }, ..card });
                update(seq, "in_progress")
            }
            Verdict::Approved | Verdict::ApprovedAlways => update(seq, "completed"),
            Verdict::Refused | Verdict::Expired | Verdict::AutoApproved | Verdict::Unspecified => {
                self.remember(Card { state: State::Refused { call: None }, ..card });
                let (_, outcome, facts) = approvals::resolution(resolved);
                let content = [markdown::block(&format!("{outcome}{facts}"))];
                with(update(seq, "failed"), json!({"content": content}))
            }
        })
    }

    /// A call goes on in the card of its approval or of its change, if those came first.
    pub fn call(&mut self, event: &Event, call: &ToolCall) -> Option<Value> {
        let (fields, subject) = describe(event.seq, call, &self.folder);
        let (subject, now) = (Some(subject), words::time(event.time));
        self.open.retain(|card| match card.state {
            State::Edited => !matches!(subject, Some(Subject("execute", _))),
            State::Changed { at } => at.map(|at| at + REPORT_DELAY) > now,
            _ => true,
        });
        let earlier = self.take(|card| {
            card.subject == subject
                && matches!(
                    card.state,
                    State::Approved { .. } | State::Changed { .. } | State::Refused { call: None }
                )
        });
        let seq = earlier.as_ref().map_or(event.seq, |card| card.seq);
        let running = |has_diff| State::Running { call: call.id.clone(), has_diff };
        let begun = update(seq, "in_progress");
        let (state, shown) = match earlier.map(|card| card.state) {
            Some(State::Refused { .. }) => (State::Refused { call: Some(call.id.clone()) }, None),
            // The approval's title says more than the call's.
            Some(State::Approved { has_diff }) => (running(has_diff), Some(begun)),
            Some(_) => (running(true), Some(with(fields, begun))),
            None => {
                let new = with(begun, json!({"sessionUpdate": "tool_call"}));
                (running(false), Some(with(fields, new)))
            }
        };
        self.remember(Card { seq, state, subject });
        shown
    }

    pub fn result(&mut self, result: &ToolResult) -> Option<Value> {
        let card = self.take(|it| match &it.state {
            State::Running { call, .. } | State::Refused { call: Some(call) } => *call == result.id,
            _ => false,
        })?;
        if matches!(card.state, State::Refused { .. }) && result.is_error {
            return None;
        }
        let mut update = update(card.seq, if result.is_error { "failed" } else { "completed" });
        update["rawOutput"] = result.output.as_str().into();
        if matches!(card.state, State::Running { has_diff: true, .. }) && !result.is_error {
            return Some(update);
        }
        if matches!(card.subject, Some(Subject("edit", _))) && !result.is_error {
            self.remember(Card { state: State::Edited, ..card });
        }
        let output = Some(escape::text(&result.output)).filter(|text| !text.trim().is_empty());
        Some(with(
            update,
            json!({"content": Vec::from_iter(output.as_deref().map(markdown::block))}),
        ))
    }

    /// A change goes into the card of the edit that names its file. Any other gets a card of its
    /// own, since events do not say which command made it.
    pub fn change(&mut self, event: &Event, change: &FileChange) -> Option<Value> {
        self.changes += 1;
        self.diff_bytes += change.diff().len();
        if self.changes > CHANGES_LIMIT || self.diff_bytes > DIFFS_LIMIT {
            self.left_out += 1;
            return None;
        }
        let Shown { content, locations } = Shown::of_change(change, &self.folder);
        let shown = json!({"content": content, "locations": locations});
        let subject = Some(Subject("edit", self.folder.locate(&change.path)));
        if let Some(card) =
            self.take(|it| it.subject == subject && matches!(it.state, State::Edited))
        {
            return Some(with(update(card.seq, "completed"), shown));
        }
        for card in self.open.iter_mut().filter(|card| card.subject == subject) {
            if let State::Approved { has_diff } | State::Running { has_diff, .. } = &mut card.state
                && !std::mem::replace(has_diff, true)
            {
                return Some(with(update(card.seq, "in_progress"), shown));
            }
        }
        let state = State::Changed { at: words::time(event.time) };
        self.remember(Card { seq: event.seq, state, subject });
        let title = escape::cut(&diffs::headline(change), TITLE_COLUMNS);
        let fields = json!({"sessionUpdate": "tool_call", "title": title, "kind": "edit"});
        Some(with(with(update(event.seq, "completed"), fields), shown))
    }

    /// Ends the cards that are still open, such as that of a call which the runtime never reported.
    pub fn finish(&mut self, session: &str, done: &Done) -> Vec<Value> {
        let Self { open, left_out, .. } = std::mem::replace(self, Self::new(self.folder.clone()));
        let status = if done.stop_reason() == StopReason::Done { "completed" } else { "failed" };
        let rest = (left_out > 0).then(|| {
            let count = words::count(left_out, "more change");
            notice(&format!("{count} to files; `cavvy diff {session}` shows all"))
        });
        let open = open.iter().filter(|card| {
            !matches!(card.state, State::Edited | State::Changed { .. } | State::Refused { .. })
        });
        open.map(|card| update(card.seq, status)).chain(rest).collect()
    }
}

/// The card of an approval. Its content is never cut, and has all that is asked about.
fn question(seq: u64, approval: &Approval, folder: &Folder) -> Value {
    let exact = |text: &str| {
        markdown::block(&Vec::from_iter(text.split_terminator('\n').map(escape::exact)).join("\n"))
    };
    let mut card = if approval.phase() == Phase::ToolCall {
        describe(seq, &call_of(approval), folder).0
    } else {
        let phase = words::phase(approval.phase).unwrap_or_default().replace('_', " ");
        let title = escape::line(&format!("{phase}: {}", approval.preview), TITLE_COLUMNS);
        let kind = if approval.phase() == Phase::Network { "fetch" } else { "other" };
        json!({"toolCallId": seq.to_string(), "title": title, "kind": kind})
    };
    if let Some((title, kind)) = diffs::summary(&approval.diff, &approval.tool) {
        card = with(card, json!({"title": escape::line(&title, TITLE_COLUMNS), "kind": kind}));
    }
    let facts = [
        ("agent", &approval.agent),
        ("policy", &approval.policy),
        ("reason", &approval.reason),
        ("always", &approval.always),
    ];
    let facts = facts.iter().flat_map(|(label, text)| text.lines().map(move |line| (label, line)));
    let facts: String = facts.map(|(label, line)| format!("{label}: {line}\n")).collect();
    let mut content = vec![exact(&facts)];
    match Shown::of_approval(&approval.diff, folder) {
        _ if approval.diff.is_empty() => content.push(exact(&approval.preview)),
        None => content.push(exact(&approval.diff)),
        Some(shown) => {
            content.extend(shown.content);
            card["locations"] = shown.locations.into();
        }
    }
    with(card, json!({"status": "pending", "content": content}))
}

fn call_of(approval: &Approval) -> ToolCall {
    let (name, input_json) = (approval.tool.clone(), approval.input_json.clone());
    ToolCall { name, input_json, ..ToolCall::default() }
}

/// The fields that say what a call is, and its subject.
fn describe(seq: u64, call: &ToolCall, folder: &Folder) -> (Value, Subject) {
    let kind = match call.name.as_str() {
        "bash" => "execute",
        "read" => "read",
        "write" | "edit" => "edit",
        "glob" | "grep" => "search",
        "web" => "fetch",
        "save_task_list" | "update_task" | "finish" => "think",
        name if super::TODO_TOOLS.contains(&name) => "think",
        _ => "other",
    };
    let input: Value = serde_json::from_str(&call.input_json).unwrap_or_default();
    // opencode's patch names its files only in its text, as in `*** Add File: a.txt`.
    let patched = || input["patchText"].as_str()?.split_once(" File: ")?.1.lines().next();
    let path = input["path"].as_str().or_else(patched).filter(|_| kind != "other");
    let path = path.map(|path| folder.locate(path));
    let file = path.clone().filter(|_| kind != "search");
    let title = match &file {
        _ if kind == "execute" => transcript::summary(call),
        _ if kind == "think" => call.name.clone(),
        Some(file) => {
            let inside = std::path::Path::new(file).strip_prefix(&folder.shown);
            format!("{} {}", call.name, inside.unwrap_or(file.as_ref()).display())
        }
        None => format!("{} {}", call.name, transcript::summary(call)),
    };
    let title = escape::line(title.trim(), TITLE_COLUMNS);
    let fields = json!({
        "toolCallId": seq.to_string(),
        "title": title,
        "kind": kind,
        "locations": Vec::from_iter(path.map(|path| json!({"path": path}))),
        "rawInput": input,
    });
    (fields, Subject(kind, file.unwrap_or(title)))
}

fn update(seq: u64, status: &str) -> Value {
    json!({"sessionUpdate": "tool_call_update", "toolCallId": seq.to_string(), "status": status})
}

/// One object with the fields of another put in.
fn with(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The card that each step of an edit of one file goes to. A step takes 300 ms.
    fn ids(steps: &str) -> String {
        let folder = Folder { workdir: "/w".into(), shown: "/w".into(), is_copy: false };
        let mut cards = Cards::new(folder);
        let (id, input_json) = (String::from("c"), String::from(r#"{"path":"/w/f"}"#));
        let call = |name: &str| ToolCall {
            id: id.clone(),
            name: name.into(),
            input_json: input_json.clone(),
            ..ToolCall::default()
        };
        let updates = steps.split(' ').zip(1..).filter_map(|(step, seq)| {
            let time = SystemTime::UNIX_EPOCH + Duration::from_millis(300 * seq);
            let event = Event { seq, time: Some(time.into()), ..Event::default() };
            match step {
                "change" => {
                    cards.change(&event, &FileChange { path: "f".into(), ..Default::default() })
                }
                "result" => cards.result(&ToolResult { id: id.clone(), ..Default::default() }),
                "pause" => None,
                tool => cards.call(&event, &call(tool)),
            }
        });
        updates.map(|update| update["toolCallId"].as_str().unwrap().to_owned()).collect()
    }

    #[test]
    fn an_edit_and_its_change_share_a_card_in_any_order() {
        for (steps, expected) in [
            ("edit change result", "111"),
            ("edit result change", "111"),
            ("change edit result", "111"),
            ("edit result change change", "1114"),
            ("edit result bash change", "1134"),
            ("change pause edit result change", "1333"),
        ] {
            assert_eq!(ids(steps), expected, "{steps}");
        }
    }
}
