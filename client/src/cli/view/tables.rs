//! Shows sessions and harnesses to people.

use std::time::SystemTime;

use cavvy::v1::{Harness, Session, SessionState, Upload};
use unicode_width::UnicodeWidthStr;

use super::{json, tasks, words};
use crate::options::{self, Field};
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Stream, Style};

/// The least width of the title column, however narrow the terminal.
const TITLE_COLUMNS: usize = 20;
/// Where a workdir is cut, from its beginning, in a table on a terminal.
const WORKDIR_LIMIT: usize = 24;
/// The column of runners, which is shown only for a hub.
const RUNNER_COLUMN: usize = 6;
/// The column of creators, which is shown only if there are several.
const CREATOR_COLUMN: usize = 7;

pub fn sessions(sessions: &[Session], now: SystemTime, screen: &mut Screen) {
    let heading = [
        "SESSION", "STATE", "HARNESS", "TURNS", "COST", "UPDATED", "RUNNER", "CREATOR", "WORKDIR",
        "TITLE",
    ];
    let mut rows = vec![heading.map(|name| (Style::Dim, name.to_owned()))];
    for session in sessions {
        let options = session.options.clone().unwrap_or_default();
        let mut workdir = if options.repo.is_empty() { options.workdir } else { options.repo };
        let excess = workdir.chars().count().saturating_sub(WORKDIR_LIMIT);
        if screen.setup.out_terminal && excess > 0 {
            workdir = std::iter::once('…').chain(workdir.chars().skip(excess + 1)).collect();
        }
        let updated = words::time(session.updated).map(|time| words::ago(time, now));
        let row = [
            (Style::Bold, session.id.clone()),
            (state_style(session), state(session).unwrap_or_default()),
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
    let mut widths: [usize; 9] = widths(&rows);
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
        let title = screen.paint(Stream::Out, *style, &escape::cut(title, room));
        screen.print((padded(cells, &widths, screen) + &title).trim_end());
    }
}

/// The widths of a table's first columns, each with the gap after it.
pub fn widths<const N: usize>(rows: &[impl AsRef<[(Style, String)]>]) -> [usize; N] {
    std::array::from_fn(|at| {
        rows.iter().map(|row| row.as_ref()[at].1.width() + 2).max().unwrap_or(0)
    })
}

/// A row with each cell padded to its width. A column of width 0 is left out.
pub fn padded(cells: &[(Style, String)], widths: &[usize], screen: &Screen) -> String {
    let pad = |((style, text), width): (&(Style, String), &usize)| {
        screen.paint(Stream::Out, *style, text) + &" ".repeat(width - text.width())
    };
    cells.iter().zip(widths).filter(|(_, width)| **width > 0).map(pad).collect()
}

fn state(session: &Session) -> Option<String> {
    match session.waiting_approvals {
        0 => words::session_state(session.state),
        _ => Some("waiting".into()),
    }
}

fn state_style(session: &Session) -> Style {
    match session.state() {
        _ if session.waiting_approvals > 0 => Style::Yellow,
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
    let mut facts = vec![
        ("name", Some(options.name)),
        ("state", state(session)),
        ("title", Some(session.title.clone())),
        ("harness", Some(options.harness)),
        ("model", Some(options.model)),
        ("workdir", Some(options.workdir)),
        ("repository", Some(options.repo).filter(|repo| !repo.is_empty())),
        ("creator", Some(session.creator.clone())),
        ("runner", Some(session.runner.clone())),
        ("uploaded", session.upload.as_ref().map(unapplied)),
    ];
    for (key, label, field) in options::table(&mut session.options.clone().unwrap_or_default()) {
        facts.push((label, value(field)));
        // Policies set the labels, so those follow the options about policies.
        if key == "on_ask" {
            facts.push(("labels", Some(words::pairs(&session.labels, ", "))));
        }
    }
    facts.extend([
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
    ]);
    card(&session.id, &facts, screen);
    session.tasks.iter().for_each(|task| tasks::line(task, Stream::Out, "    ", screen));
}

fn value(field: Field<'_>) -> Option<String> {
    let names = |names: Vec<&str>| Some(names.join(", "));
    match field {
        Field::Switch(it) => it.map(yes_or_no),
        Field::Choice(it, choices) => words::choice(*it, choices),
        Field::Count(it) => it.map(|count| count.to_string()),
        Field::Amount(it) => it.map(|amount| amount.to_string()),
        Field::Dollars(it) => it.map(words::dollars),
        Field::Bytes(it) => it.map(words::memory),
        Field::Time(it) => Some(humantime::format_duration((*it)?.try_into().ok()?).to_string()),
        Field::Text(it) => it.clone(),
        Field::Schema(it) => it.as_deref().map(json::safe_line),
        Field::Words(it) | Field::Paths(it) => Some(it.join(", ")),
        Field::Pairs(it) => Some(words::pairs(it, ", ")),
        Field::Policies(it) => names(it.iter().map(|file| &*file.name).collect()),
        Field::Tools(it) => names(it.iter().map(|tool| &*tool.name).collect()),
        Field::Agents(it) => names(it.iter().map(|agent| &*agent.name).collect()),
    }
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
