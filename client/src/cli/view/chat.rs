//! The chat's own output: its greeting, status line, help and closing line.

use std::time::Duration;

use cavvy::v1::{Session, Task, Usage};

use super::json::Object;
use super::{changes, tasks, words};
use crate::terminal::screen::{FRAMES, Screen, Style};
use crate::terminal::{FRAME, escape};

/// How many lines of a message are shown once it has been sent.
const ECHO_LIMIT: usize = 12;

const KEYS: [HelpLine; 7] = [
    ("Enter", "sends the message; during a turn the agent gets it at its next step"),
    ("Alt-Enter", "begins a new line, as does \\ before Enter"),
    ("Up, Down", "go through earlier messages; Ctrl-R finds one that has what you typed"),
    ("Tab", "completes a command"),
    ("Ctrl-C", "cancels the turn, or clears the line"),
    ("Ctrl-D", "leaves"),
    ("Ctrl-A E W U K Y", "move, cut and paste as in a shell"),
];

/// The line below the editor: a word in its style, and remarks.
pub type StatusLine = (Style, String, String);

/// The name of a slash command or a key, and what it does.
pub type HelpLine = (&'static str, &'static str);

/// What the chat's status line says that it is doing.
pub enum ChatState {
    Ready,
    Running(Duration),
    Cancelling,
    Leaving,
}

/// `passed` is the number of earlier turns that are not shown again.
pub fn greeting(session: &Session, passed: u32, is_typed: bool, screen: &mut Screen) {
    let options = session.options.clone().unwrap_or_default();
    let id = escape::name(&session.id);
    screen.note(&[
        (Style::Cyan, "● "),
        (Style::Bold, "cavvy chat"),
        (Style::Dim, &format!(" · session {id}")),
    ]);
    let agent = match options.name.as_str() {
        "" => options.harness.clone(),
        name => format!("{name} ({})", options.harness),
    };
    let staged = if options.staged() { ", staged" } else { "" };
    let permissions = words::permissions(options.permissions).unwrap_or_else(|| "full".into());
    for (label, value) in [
        ("agent", agent),
        ("model", options.model),
        ("workdir", options.workdir),
        ("permissions", permissions + staged),
    ] {
        screen
            .note(&[(Style::Dim, &format!("  {label:13}")), (Style::Plain, &escape::name(&value))]);
    }
    if is_typed {
        screen.note(&[(Style::Dim, "  /help lists the commands and the keys.")]);
    }
    if passed > 0 {
        let turns = words::count(passed as usize, "earlier turn");
        screen.note(&[(Style::Dim, &format!("… {turns}: cavvy log {id}"))]);
    }
}

pub fn status(
    state: ChatState,
    session: &Session,
    list: &[Task],
    waiting: usize,
    activity: Option<String>,
) -> StatusLine {
    let mut facts = vec![words::session_cost(session, "cost unknown")];
    facts.extend((!list.is_empty()).then(|| tasks::progress(list)));
    facts.extend((waiting > 0).then(|| format!("{} to send", words::count(waiting, "message"))));
    let (style, word) = match state {
        ChatState::Ready => (Style::Green, "ready".into()),
        ChatState::Cancelling => (Style::Yellow, "cancelling".into()),
        ChatState::Leaving => (Style::Yellow, "leaving".into()),
        ChatState::Running(time) => {
            facts.push(format!("{}s", time.as_secs()));
            facts.extend(activity);
            let frame = (time.as_millis() / FRAME.as_millis()) as usize % FRAMES.len();
            (Style::Cyan, format!("{} running", FRAMES[frame]))
        }
    };
    (style, word, facts.iter().map(|fact| format!(" · {fact}")).collect())
}

/// A message that has left the editor.
pub fn echo(text: &str, screen: &mut Screen) {
    screen.note(&[]);
    let mut lines = text.lines();
    for (at, line) in lines.by_ref().take(ECHO_LIMIT).enumerate() {
        let margin = if at == 0 { "> " } else { "  " };
        screen.note(&[(Style::Cyan, margin), (Style::Bold, &escape::line(line, 2000))]);
    }
    changes::more(lines.count(), "more line", "  ", screen);
}

/// A message that the daemon has not confirmed, whole, so that it can be copied.
pub fn unsent(text: &str, screen: &mut Screen) {
    screen.note(&[(Style::Yellow, "! not sent: "), (Style::Plain, &escape::text(text))]);
}

pub fn cost(session: &Session, usage: &Usage, screen: &mut Screen) {
    let [input, output] = [usage.input_tokens, usage.output_tokens].map(words::digits);
    let cost = words::session_cost(session, "an unknown amount");
    let calls = words::count(usage.calls as usize, "model call");
    let sentence = format!(
        "The session has cost {cost}. In this chat's finished turns: {calls}, {input} tokens in, {output} out."
    );
    let object = Object::of_type("cost")
        .with("session", &session.id)
        .with("cost", session.cost)
        .with("cost_estimated", session.cost_estimated);
    super::outcome(object, &sentence, screen);
}

pub fn help(commands: &[HelpLine], is_editing: bool, screen: &mut Screen) {
    for (name, what) in commands.iter().chain(KEYS.iter().filter(|_| is_editing)) {
        screen.note(&[(Style::Bold, &format!("  {name:18}")), (Style::Plain, what)]);
    }
}

pub fn farewell(session: &Session, goes_on: bool, is_here: bool, screen: &mut Screen) {
    let state = if goes_on { "The turn goes on. " } else { "" };
    let short = if is_here { "cavvy chat -c, or " } else { "" };
    let again = format!("{state}To come back: {short}cavvy chat {}", escape::name(&session.id));
    screen.note(&[(Style::Dim, &again)]);
}
