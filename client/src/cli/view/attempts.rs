//! Shows attempts: a line as each starts and ends, and then a table of all.

use std::time::Duration;

use cavvy::v1::{Attempt, StopReason};

use super::json::{self, Object};
use super::tables::{padded, widths};
use super::words;
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Style};

/// How much of the cause of an attempt's failure is shown, in columns.
const CAUSE_COLUMNS: usize = 200;

pub fn has_succeeded(attempt: &Attempt) -> bool {
    attempt.stop_reason() == StopReason::Done
}

pub fn started(attempt: &Attempt, screen: &mut Screen) {
    if screen.setup.json {
        return head("attempt_started", attempt).show(screen);
    }
    let Attempt { number, session, model, .. } = attempt;
    screen.note(&[(
        Style::Dim,
        &escape::name(&format!("attempt {number} · {model} · session {session}")),
    )]);
}

pub fn ended(attempt: &Attempt, screen: &mut Screen) {
    if screen.setup.json {
        return;
    }
    let number = attempt.number;
    if has_succeeded(attempt) {
        screen.note(&[(Style::Green, &format!("✓ attempt {number} is done"))]);
    } else {
        let cause = escape::line(attempt.text.lines().next().unwrap_or_default(), CAUSE_COLUMNS);
        screen.note(&[(Style::Yellow, &format!("✗ attempt {number}: {cause}"))]);
    }
}

pub fn table(attempts: &[Attempt], are_clones: bool, screen: &mut Screen) {
    if screen.setup.json {
        return attempts.iter().for_each(|attempt| object(attempt).show(screen));
    }
    let heading = ["#", "SESSION", "MODEL", "ENDED", "CHECK", "FILES", "LINES", "COST", "TIME"];
    let heading = heading.map(|name| (Style::Dim, name.to_owned()));
    let rows: Vec<_> = [heading].into_iter().chain(attempts.iter().map(row)).collect();
    let widths: [usize; 9] = widths(&rows);
    for row in &rows {
        screen.print(padded(row, &widths, screen).trim_end());
    }
    hints(attempts, are_clones, screen);
}

fn row(attempt: &Attempt) -> [(Style, String); 9] {
    let Attempt { lines_added, lines_removed, lines_incomplete, cost_estimated, .. } = *attempt;
    let check = match attempt.check_passed {
        Some(true) => (Style::Green, "passed".into()),
        Some(false) => (Style::Red, "failed".into()),
        None => (Style::Dim, "-".into()),
    };
    let more = if lines_incomplete { " or more" } else { "" };
    let time = attempt.duration.and_then(|time| Duration::try_from(time).ok());
    let row = [
        (Style::Plain, attempt.number.to_string()),
        (Style::Bold, attempt.session.clone()),
        (Style::Plain, attempt.model.clone()),
        (Style::Plain, words::stop_reason(attempt.stop_reason).unwrap_or_default()),
        check,
        (Style::Plain, words::digits(attempt.files)),
        (Style::Plain, format!("+{lines_added} -{lines_removed}{more}")),
        (
            Style::Plain,
            attempt.cost.map_or_else(|| "?".into(), |it| words::cost(it, cost_estimated)),
        ),
        (Style::Plain, time.map_or_else(|| "-".into(), words::duration)),
    ];
    row.map(|(style, text)| (style, escape::name(&text)))
}

/// What to do next, with the first attempt that succeeded and has changes as the example.
fn hints(attempts: &[Attempt], are_clones: bool, screen: &mut Screen) {
    let chosen = attempts.iter().filter(|it| has_succeeded(it)).min_by_key(|it| it.files == 0);
    let id = chosen.map_or_else(|| "SESSION".into(), |it| escape::name(&it.session));
    let mut hints = vec![format!("cavvy diff {id}")];
    if chosen.is_none_or(|it| it.files == 0) {
        hints.extend([format!("cavvy log {id}"), format!("cavvy resume {id} PROMPT")]);
    } else if are_clones {
        hints.push(format!("cavvy commit {id} --branch NAME --push"));
    } else {
        hints.extend([format!("cavvy apply {id}"), format!("cavvy commit {id} --branch NAME")]);
    }
    let others = attempts.iter().filter(|it| Some(*it) != chosen);
    let others: Vec<_> = others.map(|it| escape::name(&it.session)).collect();
    if !others.is_empty() {
        let which = if chosen.is_some() { "the others" } else { "these" };
        hints.push(format!("cavvy rm -f {}   # {which} are kept until then", others.join(" ")));
    }
    hints.iter().for_each(|hint| screen.note(&[(Style::Dim, &format!("  {hint}"))]));
}

fn head(kind: &str, attempt: &Attempt) -> Object {
    Object::of_type(kind)
        .with("number", attempt.number)
        .with("session", &attempt.session)
        .with("model", &attempt.model)
}

fn object(attempt: &Attempt) -> Object {
    head("attempt", attempt)
        .with("stop_reason", words::stop_reason(attempt.stop_reason))
        .with("text", &attempt.text)
        .with("check_passed", attempt.check_passed)
        .with("files", attempt.files)
        .with("lines_added", attempt.lines_added)
        .with("lines_removed", attempt.lines_removed)
        .with("lines_incomplete", attempt.lines_incomplete)
        .with("cost", attempt.cost)
        .with("cost_estimated", attempt.cost_estimated)
        .with("seconds", json::seconds(attempt.duration))
}
