//! Shows turns to people: the agent's text on standard output, and the rest on standard error.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use cavvy::v1::event::Kind;
use cavvy::v1::{
    Action, Done, Event, FileChange, Output, OutputStream, Started, StopReason, Task, ToolCall,
    ToolResult, UserSource,
};
use serde_json::Value;

use super::{approvals, changes, json, tasks, warn, words};
use crate::terminal::escape::{self, Decoder, Escaper};
use crate::terminal::screen::{Screen, Stream, Style};

/// How many lines of a tool's input, of its result and of a prompt are shown.
const LINES_LIMIT: usize = 6;
/// Where a line of a tool's input or of a prompt is cut. Until then it may wrap.
const INPUT_COLUMNS: usize = 400;
/// Where a line of a result or a diff is cut when standard error is not a terminal.
const PLAIN_COLUMNS: usize = 200;
/// How many of a turn's file changes are shown with their diffs, and how many at all.
const DIFFS_LIMIT: usize = 30;
const CHANGES_LIMIT: usize = 100;
/// How many notices wait for a turn's summary. Further ones are shown at once.
const WITHHELD_LIMIT: usize = 32;
/// How many unanswered tool calls are remembered. The oldest is forgotten first.
const CALLS_LIMIT: usize = 64;
/// How many bytes of the agent's last words are kept, to tell whether a turn's end repeats them.
const SAID_LIMIT: usize = 64 << 10;

/// Which command shows a transcript. Under `Live` the user has just typed the prompt, so it is not
/// repeated.
#[derive(Clone, Copy, PartialEq)]
pub enum TranscriptMode {
    Live,
    Replay,
    /// A conversation, which has greeted already and leaves out the prompts that it has shown.
    Chat,
}

/// What standard output gets of the agent's answer.
#[derive(Clone, Copy, PartialEq)]
pub enum AnswerFormat {
    Text,
    /// Only the JSON that matches the output schema. The agent's text joins the notes.
    Structured,
}

/// Shows the events of turns as text for people.
pub struct Transcript {
    mode: TranscriptMode,
    answer: AnswerFormat,
    turn: TurnSoFar,
    turns_shown: usize,
    /// The folder of a user who has just started the turn at a terminal.
    pub(super) folder: Option<String>,
    tasks: Vec<Task>,
}

#[derive(Default)]
struct TurnSoFar {
    began: Option<SystemTime>,
    is_command: bool,
    action: Action,
    staged: bool,
    /// Whether commands find its session with no id. Staged sessions often share a folder.
    is_here: bool,
    text: TextStream,
    reasoning: TextStream,
    stdout: TextStream,
    stderr: TextStream,
    /// Whether the agent has said something since its last tool call.
    answered: bool,
    /// The end of what it has said.
    said: String,
    calls: VecDeque<Call>,
    /// The call whose line was the last thing shown.
    last_call: Option<String>,
    changes: usize,
    omitted: bool,
    /// What the sandbox has withheld, for the summary.
    withheld: Vec<String>,
}

impl TurnSoFar {
    /// Whether the turn is an undo, an apply or a discard. Only its summary is shown.
    fn is_file_action(&self) -> bool {
        matches!(
            self.action,
            Action::Undo | Action::Apply | Action::Discard | Action::Rewind | Action::Rebase
        )
    }
}

struct Call {
    id: String,
    label: String,
}

/// Text that comes in pieces.
#[derive(Default)]
struct TextStream {
    decoder: Decoder,
    escaper: Escaper,
}

impl TextStream {
    fn push(&mut self, bytes: &[u8]) -> String {
        self.escaper.push(&self.decoder.push(bytes))
    }

    fn finish(&mut self) -> String {
        self.escaper.push(self.decoder.finish()) + self.escaper.finish()
    }
}

impl Transcript {
    pub fn new(mode: TranscriptMode, answer: AnswerFormat) -> Self {
        Self {
            mode,
            answer,
            turn: TurnSoFar::default(),
            turns_shown: 0,
            folder: None,
            tasks: Vec::new(),
        }
    }

    pub fn show(&mut self, event: &Event, screen: &mut Screen) {
        let Some(kind) = &event.kind else { return };
        let last_call = self.turn.last_call.take();
        match kind {
            Kind::Started(started) => self.started(event, started, screen),
            Kind::User(_) | Kind::FileChange(_) if self.turn.is_file_action() => {}
            Kind::User(user) => {
                let (margin, style) = match user.source() {
                    UserSource::Prompt if self.mode == TranscriptMode::Live => return,
                    UserSource::Prompt | UserSource::Unspecified => ("> ", Style::Bold),
                    UserSource::Say => ("» ", Style::Bold),
                    UserSource::Continuation | UserSource::Nudge => ("↻ ", Style::Yellow),
                };
                self.end_text(screen);
                if self.mode == TranscriptMode::Chat && user.source() == UserSource::Prompt {
                    screen.note(&[]);
                }
                self.turn.answered = false;
                excerpt(&user.text, margin, style, INPUT_COLUMNS, screen);
                for name in &user.images {
                    screen.note(&[(Style::Dim, &format!("  with {}", escape::name(name)))]);
                }
            }
            Kind::Text(text) => self.say(&text.delta, screen),
            Kind::Reasoning(text) => {
                let text = self.turn.reasoning.push(text.delta.as_bytes());
                screen.write(Stream::Err, Style::Dim, &text);
            }
            Kind::ToolCall(call) => self.tool_call(call, screen),
            Kind::ToolResult(result) => self.tool_result(result, last_call.as_deref(), screen),
            Kind::Output(output) => self.output(output, screen),
            Kind::FileChange(change) => self.file_change(change, screen),
            Kind::Notice(notice) if notice.code == "check_passed" => {
                self.end_text(screen);
                screen.note(&[(Style::Green, &format!("✓ {}", escape::name(&notice.message)))]);
            }
            Kind::Notice(notice)
                if notice.code == "withheld" && self.turn.withheld.len() < WITHHELD_LIMIT =>
            {
                self.turn.withheld.push(notice.message.clone());
            }
            Kind::Notice(notice) => warn(&notice.message, screen),
            Kind::Network(attempt) if !attempt.allowed => warn(&attempt.reason, screen),
            Kind::Network(attempt) => {
                let place = escape::name(&format!("{}:{}", attempt.host, attempt.port));
                screen.note(&[(Style::Dim, &format!("↗ {place}"))]);
            }
            Kind::Approval(approval) => {
                self.end_text(screen);
                approvals::banner(&event.session, approval, Stream::Err, screen);
                if self.mode != TranscriptMode::Chat {
                    approvals::commands(approval, Stream::Err, screen);
                }
            }
            Kind::ApprovalResolved(resolved) => approvals::resolved(resolved, screen),
            Kind::Tasks(list) => {
                tasks::update(&self.tasks, &list.tasks, screen);
                self.tasks.clone_from(&list.tasks);
            }
            // The call and the next user message say all that a person needs.
            Kind::ToolRequest(_) | Kind::ContinuationRequest(_) => self.turn.last_call = last_call,
            Kind::Done(done) => self.done(event, done, screen),
        }
    }

    pub fn activity(&self) -> String {
        match (self.turn.calls.back(), self.turn.began) {
            (Some(call), _) => call.label.clone(),
            (None, Some(_)) => "working".into(),
            (None, None) => "waiting".into(),
        }
    }

    /// Ends the message or the output that is being streamed.
    pub fn end_text(&mut self, screen: &mut Screen) {
        screen.write(self.text_stream(), Style::Plain, &self.turn.text.finish());
        screen.write(Stream::Err, Style::Dim, &self.turn.reasoning.finish());
        screen.write(Stream::Out, Style::Plain, &self.turn.stdout.finish());
        screen.write(Stream::Err, Style::Plain, &self.turn.stderr.finish());
        screen.end_line(Stream::Out);
        screen.end_line(Stream::Err);
    }

    fn text_stream(&self) -> Stream {
        match self.answer {
            AnswerFormat::Text => Stream::Out,
            AnswerFormat::Structured => Stream::Err,
        }
    }

    fn started(&mut self, event: &Event, started: &Started, screen: &mut Screen) {
        self.turn.began = words::time(event.time);
        self.turn.is_command = started.harness == "command";
        (self.turn.action, self.turn.staged) = (started.action(), started.staged);
        self.turn.is_here = !started.staged && self.folder.as_ref() == Some(&started.workdir);
        let isolation = words::weaker_isolation(started).unwrap_or_default();
        if self.mode == TranscriptMode::Chat && !self.turn.is_file_action() {
            if !isolation.is_empty() {
                screen.note(&[(Style::Dim, isolation)]);
            }
            return;
        }
        if self.turns_shown > 0 && self.mode != TranscriptMode::Chat {
            screen.note(&[]);
        }
        let permissions = words::permissions(started.permissions).unwrap_or_default();
        let turn = format!("turn {}", event.turn);
        let staged = if started.staged { "staged" } else { "" };
        let title = match started.action() {
            Action::Rewind => format!("rewind to turn {}", started.to()),
            Action::Rebase => "rebase".into(),
            Action::Undo if started.to.is_some() => format!("undo to turn {}", started.to()),
            Action::Undo => format!("undo of turn {}", started.undoes),
            Action::Compact => "compact".into(),
            Action::Apply => "apply".into(),
            Action::Discard => "discard".into(),
            Action::Run | Action::Unspecified if started.name.is_empty() => {
                escape::name(&started.harness)
            }
            Action::Run | Action::Unspecified => {
                escape::name(&format!("{} ({})", started.name, started.harness))
            }
        };
        let facts = if self.turn.is_file_action() {
            vec![&started.workdir, staged, &turn]
        } else {
            vec![&started.model, &started.workdir, &permissions, staged, isolation, &turn]
        };
        let facts = facts.iter().filter(|fact| !fact.is_empty());
        let facts: String = facts.map(|fact| format!(" · {}", escape::name(fact))).collect();
        screen.note(&[(Style::Cyan, "● "), (Style::Bold, &title), (Style::Dim, &facts)]);
    }

    fn say(&mut self, text: &str, screen: &mut Screen) {
        if !self.turn.answered && !text.is_empty() {
            screen.end_line(Stream::Err);
            self.turn.answered = true;
        }
        let said = &mut self.turn.said;
        said.push_str(text);
        if said.len() > 2 * SAID_LIMIT {
            said.drain(..said.floor_char_boundary(said.len() - SAID_LIMIT));
        }
        screen.write(self.text_stream(), Style::Plain, &self.turn.text.push(text.as_bytes()));
    }

    fn tool_call(&mut self, call: &ToolCall, screen: &mut Screen) {
        self.end_text(screen);
        let name = escape::line(&call.name, INPUT_COLUMNS);
        let input = summary(call);
        let (first, rest) = input.trim().split_once('\n').unwrap_or((input.trim(), ""));
        let first = format!(" {}", escape::line(first, INPUT_COLUMNS));
        screen.note(&[(Style::Cyan, "▸ "), (Style::Bold, &name), (Style::Plain, first.trim_end())]);
        excerpt(rest, "    ", Style::Plain, INPUT_COLUMNS, screen);
        if self.turn.calls.len() == CALLS_LIMIT {
            self.turn.calls.pop_front();
        }
        let label = escape::cut(&(name + first.trim_end()), 60);
        self.turn.calls.push_back(Call { id: call.id.clone(), label });
        self.turn.last_call = Some(call.id.clone());
        self.turn.answered = false;
    }

    fn tool_result(&mut self, result: &ToolResult, last_call: Option<&str>, screen: &mut Screen) {
        let position = self.turn.calls.iter().position(|call| call.id == result.id);
        let call = position.and_then(|position| self.turn.calls.remove(position));
        if result.output.trim().is_empty() && !result.is_error {
            return;
        }
        if let Some(call) = call.filter(|call| Some(call.id.as_str()) != last_call) {
            screen.note(&[(Style::Dim, &format!("◂ {}", call.label))]);
        }
        // A command's failure is at the end of its output.
        let lines = result.output.trim_end().lines();
        let earlier = lines.clone().count().saturating_sub(LINES_LIMIT);
        changes::more(earlier, "earlier line", "  │ ", screen);
        for line in lines.skip(earlier) {
            screen.note(&[(Style::Dim, &format!("  │ {}", escape::line(line, columns(screen))))]);
        }
        if result.is_error {
            screen.note(&[(Style::Red, "  ✗ failed")]);
        }
    }

    fn output(&mut self, output: &Output, screen: &mut Screen) {
        if output.omitted {
            if !std::mem::replace(&mut self.turn.omitted, true) {
                warn("output is left out here; its end follows when the command ends", screen);
            }
        } else if output.stream() == OutputStream::Stderr {
            screen.write(Stream::Err, Style::Plain, &self.turn.stderr.push(&output.data));
        } else {
            screen.write(Stream::Out, Style::Plain, &self.turn.stdout.push(&output.data));
        }
    }

    fn file_change(&mut self, change: &FileChange, screen: &mut Screen) {
        self.turn.changes += 1;
        if self.turn.changes <= CHANGES_LIMIT {
            changes::headline(change, Stream::Err, "", screen);
        } else if self.turn.changes == CHANGES_LIMIT + 1 {
            screen.note(&[(Style::Dim, "… further changes are counted at the end")]);
        }
        if self.turn.changes <= DIFFS_LIMIT {
            changes::diff(change, columns(screen), screen);
        }
    }

    fn done(&mut self, event: &Event, done: &Done, screen: &mut Screen) {
        let succeeded = done.stop_reason() == StopReason::Done;
        let is_repeat = self.turn.said.trim_end().ends_with(done.text.trim_end());
        // A goal's summary comes from its `finish`, whatever the agent has said after that.
        let is_unsaid = !self.turn.answered || (done.text.starts_with("DONE: ") && !is_repeat);
        if succeeded && is_unsaid && !self.turn.is_file_action() {
            self.end_text(screen);
            self.say(&done.text, screen);
        }
        self.end_text(screen);
        if let Some(output) = done.output_json.as_deref().filter(|output| json::is_json(output)) {
            let parse = |text| serde_json::from_str::<Value>(text).ok();
            if self.answer == AnswerFormat::Structured || parse(output) != parse(&done.text) {
                screen.print(&json::safe_line(output));
            }
        }

        let is_command = self.turn.is_command || done.exit_code.is_some();
        let reason = words::stop_reason(done.stop_reason).unwrap_or_default();
        let (style, mark) = match done.stop_reason() {
            StopReason::Done if done.exit_code.unwrap_or(0) == 0 => (Style::Green, '✓'),
            StopReason::Done | StopReason::Cancelled => (Style::Yellow, '■'),
            _ => (Style::Red, '✗'),
        };
        let facts = self.facts(event, done, is_command).join(" · ");
        let is_chat = self.mode == TranscriptMode::Chat;
        if !self.turn.is_file_action() && !is_chat {
            screen.note(&[]);
        }
        let plain = if is_chat { Style::Dim } else { Style::Plain };
        screen.note(&[(style, &format!("{mark} {reason}")), (plain, &format!(" · {facts}"))]);
        // If the two outputs go to different places, standard error needs the cause even if the
        // reply on standard output has it.
        if !(succeeded || is_repeat && screen.setup.shared) {
            for line in escape::text(done.text.trim()).lines() {
                screen.note(&[(Style::Plain, "  "), (style, line)]);
            }
        }
        tasks::ending(done, screen);
        changes::list(&done.files, screen);
        changes::caveats(done, self.turn.action, screen);
        self.turn.withheld.iter().for_each(|message| warn(message, screen));
        if !is_chat {
            self.next_commands(event, done, is_command, screen);
        }
        self.turn = TurnSoFar::default();
        self.turns_shown += 1;
    }

    /// What the user may want to type after a turn.
    fn next_commands(&self, event: &Event, done: &Done, is_command: bool, screen: &mut Screen) {
        let session = escape::name(&event.session);
        let is_here = self.turn.is_here && !is_command;
        if self.turn.is_file_action() {
            if self.turn.action == Action::Undo && self.folder.is_some() && !done.files.is_empty() {
                let id = if is_here { String::new() } else { format!(" {session}") };
                let redo =
                    format!("  cavvy undo{id} --turn {}   # takes this undo back", event.turn);
                screen.note(&[(Style::Dim, &redo)]);
            } else if self.turn.action == Action::Rewind && done.stop_reason() == StopReason::Done {
                let before = event.turn.saturating_sub(1);
                let back =
                    format!("  cavvy rewind {session} --to {before}   # takes this rewind back");
                screen.note(&[(Style::Dim, &back)]);
            }
            return;
        }
        if self.turn.staged {
            changes::stage_commands(&event.session, screen);
        } else if is_here && !done.files.is_empty() {
            screen.note(&[(Style::Dim, "  cavvy diff")]);
            screen.note(&[(Style::Dim, "  cavvy undo")]);
        }
        let again = if is_command {
            format!("  cavvy exec --session {session} -- …")
        } else if is_here {
            format!("  cavvy run -c \"…\"   # session {session}")
        } else {
            format!("  cavvy resume {session} \"…\"")
        };
        screen.note(&[(Style::Dim, &again)]);
    }

    fn facts(&self, event: &Event, done: &Done, is_command: bool) -> Vec<String> {
        let mut facts = Vec::from_iter(done.exit_code.map(|code| format!("exit code {code}")));
        let place = if self.turn.staged { " in the stage" } else { "" };
        // A turn that failed may have been unable to list its changes.
        let is_known = changes::total(done) > 0 || done.stop_reason() != StopReason::RuntimeError;
        facts.extend(is_known.then(|| changes::count(changes::total(done)) + place));
        if !is_command && !self.turn.is_file_action() {
            let usage = done.usage.unwrap_or_default();
            let cached = match usage.cached_input_tokens {
                0 => String::new(),
                tokens => format!(" ({} cached)", words::digits(tokens)),
            };
            let [input, output] = [usage.input_tokens, usage.output_tokens].map(words::digits);
            facts.push(format!("{input} tokens in{cached}, {output} out"));
            facts.push(match (done.cost, done.session_cost) {
                (Some(cost), Some(total)) if total > cost => {
                    let total = words::cost(total, done.session_cost_estimated);
                    format!("{} (session {total})", words::cost(cost, done.cost_estimated))
                }
                (Some(cost), _) => words::cost(cost, done.cost_estimated),
                (None, _) => "cost unknown".into(),
            });
        }
        facts.extend((!done.tasks.is_empty()).then(|| tasks::progress(&done.tasks)));
        if self.mode != TranscriptMode::Chat {
            facts.extend(done.peak_memory.map(|peak| format!("{} at most", words::memory(peak))));
            let cpu = done.cpu_seconds.and_then(|time| Duration::try_from_secs_f64(time).ok());
            facts.extend(cpu.map(|time| format!("{} of CPU", words::duration(time))));
        }
        let span = self.turn.began.zip(words::time(event.time));
        let took = span.and_then(|(began, ended)| ended.duration_since(began).ok());
        facts.extend(took.map(words::duration));
        facts
    }
}

/// The part of a tool's input that says what the call does.
pub(super) fn summary(call: &ToolCall) -> String {
    let Ok(Value::Object(input)) = serde_json::from_str(&call.input_json) else {
        return call.input_json.clone();
    };
    let keys: &[&str] = match call.name.as_str() {
        "bash" => &["command"],
        "read" | "write" | "edit" => &["path"],
        "glob" | "grep" => &["pattern", "path"],
        "web" => &["query", "url"],
        "agent" => &["description"],
        "delegate" => &["agent", "task"],
        "finish" => &["status"],
        "save_task_list" | "update_task" => return String::new(),
        _ => &[],
    };
    let known: Vec<_> = keys.iter().filter_map(|&key| input.get(key)?.as_str()).collect();
    match call.name.as_str() {
        _ if input.is_empty() => String::new(),
        _ if known.is_empty() => json::safe_line(&call.input_json),
        "bash" => known.join(" "),
        _ => escape::name(&known.join(" ")),
    }
}

fn excerpt(text: &str, indent: &str, style: Style, columns: usize, screen: &mut Screen) {
    let mut lines = text.trim_end().lines();
    for line in lines.by_ref().take(LINES_LIMIT) {
        screen.note(&[(Style::Dim, indent), (style, &escape::line(line, columns))]);
    }
    changes::more(lines.count(), "more line", indent, screen);
}

/// The room for a line beside its indent.
fn columns(screen: &Screen) -> usize {
    screen.setup.err_columns.map_or(PLAIN_COLUMNS, |columns| columns.saturating_sub(4).max(20))
}
