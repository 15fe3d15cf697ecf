//! Shows sessions and harnesses to people.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use cavvy::v1::{Harness, Session, SessionState, Upload};
use unicode_width::UnicodeWidthStr;

use super::{json, tasks, words};
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Stream, Style};

/// The least that a title gets of a narrow terminal.
const TITLE_COLUMNS: usize = 20;
/// Where a workdir is cut, from its beginning, in a table on a terminal.
const WORKDIR_LIMIT: usize = 24;
/// It is shown only for a hub.
const RUNNER_COLUMN: usize = 6;
/// It is shown only for sessions of several callers.
const CREATOR_COLUMN: usize = 7;

pub fn sessions(sessions: &[Session], now: SystemTime, screen: &mut Screen) {
    let heading = [
        "SESSION", "STATE", "HARNESS", "TURNS", "COST", "UPDATED", "RUNNER", "CREATOR", "WORKDIR",
        "TITLE",
    ];
    let mut rows = vec![heading.map(|name| (Style::Dim, name.to_owned()))];
    for session in sessions {
        let options = session.options.clone().unwrap_or_default();
        let mut workdir = options.workdir;
        let excess = workdir.chars().count().saturating_sub(WORKDIR_LIMIT);
        if screen.setup.out_terminal && excess > 0 {
            workdir = std::iter::once('…').chain(workdir.chars().skip(excess + 1)).collect();
        }
        let updated = words::time(session.updated).map(|time| words::ago(time, now));
        let row = [
            (Style::Bold, session.id.clone()),
            (state_style(session), words::session_state(session.state).unwrap_or_default()),
            (Style::Plain, options.harness),
            (Style::Plain, session.turns.to_string()),
            (Style::Plain, words::session_cost(session, "?")),
            (Style::Plain, updated.unwrap_or_default()),
            (Style::Plain, session.runner.clone()),
            (Style::Plain, session.creator.clone()),
            (Style::Plain, workdir),
            (Style::Plain, session.title.clone()),
        ];
        rows.push(row.map(|(style, text)| (style, escape::name(&text))));
    }
    let mut widths: [usize; 9] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].1.width() + 2).max().unwrap_or(0));
    if sessions.iter().all(|session| session.runner.is_empty()) {
        widths[RUNNER_COLUMN] = 0;
    }
    let mut creators = sessions.iter().map(|session| &session.creator).filter(|it| !it.is_empty());
    if creators.next().is_none_or(|first| creators.all(|other| other == first)) {
        widths[CREATOR_COLUMN] = 0;
    }
    let room = screen.setup.out_columns.map_or(usize::MAX, |columns| {
        columns.saturating_sub(widths.iter().sum()).max(TITLE_COLUMNS)
    });
    for [cells @ .., (style, title)] in &rows {
        let mut line = String::new();
        for ((style, text), width) in cells.iter().zip(widths).filter(|(_, width)| *width > 0) {
            line += &screen.paint(Stream::Out, *style, text);
            line += &" ".repeat(width - text.width());
        }
        line += &screen.paint(Stream::Out, *style, &escape::cut(title, room));
        screen.print(line.trim_end());
    }
}

fn state_style(session: &Session) -> Style {
    match session.state() {
        SessionState::Running => Style::Green,
        SessionState::Queued => Style::Yellow,
        SessionState::Warm | SessionState::Idle => Style::Cyan,
        SessionState::Closed | SessionState::Unspecified => Style::Dim,
    }
}

pub fn session(session: &Session, now: SystemTime, screen: &mut Screen) {
    let options = session.options.clone().unwrap_or_default();
    let time = |timestamp| {
        let time = words::time(timestamp)?;
        Some(format!("{} ({})", humantime::format_rfc3339_seconds(time), words::ago(time, now)))
    };
    let timeout = options.timeout.and_then(|timeout| Duration::try_from(timeout).ok());
    let native = BTreeMap::from_iter(options.native_options);
    let native: Vec<_> = native.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let labels = BTreeMap::from_iter(&session.labels);
    let labels: Vec<_> = labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let names = |names: Vec<String>| Some(names.join(", "));
    let number = |number: Option<u32>| number.map(|number| number.to_string());
    let numbers = options.supervision.unwrap_or_default();
    let facts = [
        ("name", Some(options.name)),
        ("state", words::session_state(session.state)),
        ("title", Some(session.title.clone())),
        ("harness", Some(options.harness)),
        ("model", Some(options.model)),
        ("workdir", Some(options.workdir)),
        ("creator", Some(session.creator.clone())),
        ("runner", Some(session.runner.clone())),
        ("uploaded", session.upload.as_ref().map(unapplied)),
        ("permissions", words::permissions(options.permissions)),
        ("staged", options.staged.map(yes_or_no)),
        ("track all", options.track_all.map(yes_or_no)),
        ("timeout", timeout.map(|timeout| humantime::format_duration(timeout).to_string())),
        ("instructions", options.instructions),
        ("disabled tools", Some(options.disable_tools.join(", "))),
        ("provider tools", Some(options.provider_tools.join(", "))),
        ("max iterations", number(options.max_iterations)),
        ("max cost", options.max_cost.map(words::dollars)),
        ("max session cost", options.max_session_cost.map(words::dollars)),
        ("output schema", options.output_schema.as_deref().map(json::harmless)),
        ("background", options.background.map(yes_or_no)),
        ("options", Some(native.join(", "))),
        ("mounts", names(options.mounts)),
        ("variables", names(options.env)),
        ("hidden", names(options.hide)),
        ("shown", names(options.show)),
        ("no undo", names(options.no_undo)),
        ("git", words::git(options.git)),
        ("allowed hosts", names(options.allow_hosts)),
        ("forward in", names(options.forward_in)),
        ("forward out", names(options.forward_out)),
        ("memory", options.memory.map(words::memory)),
        ("pids", number(options.pids)),
        ("cpus", options.cpus.map(|cpus| cpus.to_string())),
        ("policies", names(options.policies.into_iter().map(|file| file.name).collect())),
        ("on ask", words::on_ask(options.on_ask)),
        ("labels", names(labels)),
        ("tools", names(options.tools.into_iter().map(|tool| tool.name).collect())),
        ("sub-agents", names(options.agents.into_iter().map(|agent| agent.name).collect())),
        ("until", options.until),
        ("goal mode", options.goal.map(yes_or_no)),
        ("repeat guard", options.repeat_guard.map(yes_or_no)),
        ("failure guard", options.failure_guard.map(yes_or_no)),
        ("start iterations", number(numbers.start_iterations)),
        ("more per task", number(numbers.iterations_per_task)),
        ("max prose", number(numbers.max_prose)),
        ("max repeats", number(numbers.max_repeats)),
        ("max failures", number(numbers.max_failures)),
        ("parent", Some(session.parent.clone())),
        ("forked from", Some(session.forked_from.clone())),
        ("created", time(session.created)),
        ("updated", time(session.updated)),
        ("turns", Some(session.turns.to_string())),
        ("events", Some(session.last_seq.to_string())),
        ("last stop reason", words::stop_reason(session.last_stop_reason)),
        ("cost", Some(words::session_cost(session, "unknown"))),
        ("goal", Some(session.goal.clone())),
        ("tasks", (!session.tasks.is_empty()).then(|| tasks::progress(&session.tasks))),
    ];
    card(&session.id, &facts, screen);
    session.tasks.iter().for_each(|task| tasks::line(task, Stream::Out, "    ", screen));
}

pub fn harness(harness: &Harness, screen: &mut Screen) {
    let can = harness.capabilities.clone().unwrap_or_default();
    let program = if harness.program.is_empty() && !harness.tested_version.is_empty() {
        format!("not installed; run `cavvy install {}`", harness.name)
    } else {
        harness.program.clone()
    };
    let facts = [
        ("program", Some(program)),
        ("tested version", Some(harness.tested_version.clone())),
        ("default model", Some(harness.default_model.clone())),
        ("uses a model", Some(yes_or_no(can.model))),
        ("resumes", Some(yes_or_no(can.resume))),
        ("read-only", Some(yes_or_no(can.read_only))),
        ("--disable-tool", Some(can.disable_tools.join(", "))),
        ("--provider-tool", Some(can.provider_tools.join(", "))),
        ("--option", Some(harness.native_options.join(", "))),
    ];
    card(&harness.name, &facts, screen);
}

fn unapplied(upload: &Upload) -> String {
    if upload.base == upload.tree { "yes" } else { "yes, with changes to apply" }.into()
}

fn yes_or_no(yes: bool) -> String {
    if yes { "yes" } else { "no" }.into()
}

/// A name, and below it those of its facts that have a value.
fn card(name: &str, facts: &[(&str, Option<String>)], screen: &mut Screen) {
    screen.print(&screen.paint(Stream::Out, Style::Bold, &escape::name(name)));
    let width = facts.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    for (label, value) in facts {
        if let Some(value) = value.as_deref().filter(|value| !value.is_empty()) {
            let label = screen.paint(Stream::Out, Style::Dim, &format!("{label:width$}"));
            screen.print(&format!("  {label}  {}", escape::name(value)));
        }
    }
}
