//! Shows approvals, and what policies say, to people.

use std::collections::BTreeMap;
use std::time::SystemTime;

use cavvy::v1::{Approval, ApprovalResolved, CheckPolicyResponse, Verdict};

use super::words;
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Stream, Style};

/// How many blank lines in a row are shown. More are counted, so that they push nothing away.
const BLANK_LIMIT: usize = 3;
/// A preview of this many rows or more ends with a note of its length.
const TALL: usize = 12;

/// Shows an approval in a frame. Nothing is cut, and every row has a margin that the text cannot
/// imitate.
pub fn banner(session: &str, approval: &Approval, stream: Stream, screen: &mut Screen) {
    let columns = match stream {
        Stream::Out => screen.setup.out_columns,
        Stream::Err => screen.setup.err_columns,
    };
    let room = |margin| columns.map_or(usize::MAX, |all| all.saturating_sub(margin).max(10));
    let place = escape::name(&format!(" · {} · session {session}", approval.id));
    screen.line(
        stream,
        &[(Style::Yellow, "┌ "), (Style::Bold, "approval required"), (Style::Dim, &place)],
    );
    let mut phase = words::phase(approval.phase).unwrap_or_default();
    if !approval.tool.is_empty() {
        phase = format!("{phase}:{}", approval.tool);
    }
    let left = words::time(approval.expires)
        .and_then(|expires| expires.duration_since(SystemTime::now()).ok())
        .map(|left| format!("in {}", words::duration(left)));
    for (label, value) in [
        ("phase", &phase),
        ("agent", &approval.agent),
        ("policy", &approval.policy),
        ("reason", &approval.reason),
        ("always", &approval.always),
        ("expires", &left.unwrap_or_default()),
    ] {
        let rows = value.lines().flat_map(|line| escape::wrap(&escape::exact(line), room(12)));
        for (row, label) in rows.zip([label].into_iter().chain(std::iter::repeat(""))) {
            let label = format!("{label:9}");
            screen
                .line(stream, &[(Style::Yellow, "│ "), (Style::Dim, &label), (Style::Plain, &row)]);
        }
    }
    let rows = preview(&approval.preview, room(5));
    if !rows.is_empty() {
        screen.line(stream, &[(Style::Yellow, "│ "), (Style::Dim, "preview")]);
    }
    for (margin, style, row) in &rows {
        screen.line(stream, &[(Style::Yellow, "│ "), (Style::Dim, margin), (*style, row)]);
    }
    let height = match rows.len() {
        ..TALL => String::new(),
        rows => format!(
            " the preview takes {}; read it from the top, or with `cavvy approvals | less`",
            words::count(rows, "row")
        ),
    };
    screen.line(stream, &[(Style::Yellow, "└"), (Style::Yellow, &height)]);
}

/// The rows of a preview, each with its margin.
fn preview(text: &str, columns: usize) -> Vec<(&'static str, Style, String)> {
    let lines: Vec<_> = text.split_terminator('\n').collect();
    let is_blank = |line: &str| line.bytes().all(|byte| matches!(byte, b' ' | b'\t'));
    let mut rows = Vec::new();
    for run in lines.chunk_by(|one, next| one == next || (is_blank(one) && is_blank(next))) {
        if run.len() > BLANK_LIMIT && is_blank(run[0]) {
            rows.push(("… ", Style::Dim, words::count(run.len(), "blank line")));
            continue;
        }
        let (shown, repeats) = run.split_at(if run.len() > BLANK_LIMIT { 1 } else { run.len() });
        for line in shown {
            let wrapped = escape::wrap(&escape::exact(line), columns).into_iter().enumerate();
            rows.extend(
                wrapped.map(|(at, row)| (if at == 0 { "  " } else { "↪ " }, Style::Bold, row)),
            );
        }
        if !repeats.is_empty() {
            rows.push((
                "… ",
                Style::Dim,
                format!("that line {}", words::count(repeats.len(), "more time")),
            ));
        }
    }
    rows
}

/// How a question is answered from another terminal.
pub fn commands(approval: &Approval, stream: Stream, screen: &mut Screen) {
    let id = escape::name(&approval.id);
    let always = if approval.always.is_empty() { "" } else { " [--always]" };
    for line in [format!("  cavvy approve {id}{always}"), format!("  cavvy deny {id}")] {
        screen.line(stream, &[(Style::Dim, &line)]);
    }
}

pub fn resolved(resolved: &ApprovalResolved, screen: &mut Screen) {
    let (style, outcome) = match resolved.verdict() {
        Verdict::Approved => (Style::Green, "✓ approved"),
        Verdict::ApprovedAlways => (Style::Green, "✓ approved always"),
        Verdict::AutoApproved => (Style::Green, "✓ auto-approved"),
        Verdict::Refused | Verdict::Unspecified => (Style::Red, "✗ refused"),
        Verdict::Expired => (Style::Red, "✗ expired"),
    };
    let by = match resolved.by.as_str() {
        "" | "always" => String::new(),
        "on-ask" => "nobody was there to ask; `--on-ask wait` waits for an answer".into(),
        "timeout" => "no answer came in time".into(),
        "turn-ended" => "the turn ended first".into(),
        who => format!("by {who}"),
    };
    let facts = [words::phase(resolved.phase).unwrap_or_default(), resolved.policy.clone(), by];
    let facts = facts.iter().filter(|fact| !fact.is_empty());
    let facts: String = facts.map(|fact| format!(" · {}", escape::name(fact))).collect();
    screen.note(&[(style, outcome), (Style::Dim, &facts)]);
}

pub fn policy_check(answer: &CheckPolicyResponse, screen: &mut Screen) {
    let style = match answer.action.as_str() {
        "" => {
            let names = escape::name(&answer.policies.join(", "));
            return screen.print(&match answer.policies.len() {
                0 => "Valid, but there is no [[policy]] table.".into(),
                1 => format!("1 valid policy: {names}"),
                count => format!("{count} valid policies: {names}"),
            });
        }
        "allow" => Style::Green,
        "ask" => Style::Yellow,
        _ => Style::Red,
    };
    screen.line(Stream::Out, &[(style, &escape::name(&answer.action))]);
    let labels = BTreeMap::from_iter(&answer.set_labels);
    let labels = labels.iter().map(|(name, value)| ("sets", format!("{name}={value}")));
    let policies = answer.policy.lines().map(|line| ("policy", line.to_owned()));
    let reasons = answer.reason.lines().map(|line| ("reason", line.to_owned()));
    for (label, value) in policies.chain(reasons).chain(labels) {
        let label = format!("  {label:8}");
        screen.line(Stream::Out, &[(Style::Dim, &label), (Style::Plain, &escape::name(&value))]);
    }
}
