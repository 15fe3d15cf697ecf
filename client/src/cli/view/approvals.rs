//! Shows approvals, and what policies say, to people.

use std::collections::BTreeMap;
use std::time::SystemTime;

use cavvy::v1::{Approval, ApprovalResolved, CheckPolicyResponse, Verdict};

use super::{changes, words};
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Stream, Style};

/// How many blank lines in a row are shown. More are counted, so that they push nothing away.
const BLANK_LIMIT: usize = 3;
/// A preview of this many rows or more ends with a note of its length.
const TALL: usize = 12;

/// A row of an approval: its margin, and then its text in a style.
pub type Row = (String, Style, String);

/// Shows an approval in a frame. Nothing is cut, and every row has a margin that the text cannot
/// imitate.
pub fn banner(session: &str, approval: &Approval, stream: Stream, screen: &mut Screen) {
    let columns = match stream {
        Stream::Out => screen.setup.out_columns,
        Stream::Err => screen.setup.err_columns,
    };
    let place = escape::name(&format!(" · {} · session {session}", approval.id));
    screen.line(
        stream,
        &[(Style::Yellow, "┌ "), (Style::Bold, "approval required"), (Style::Dim, &place)],
    );
    let rows = rows(approval, columns);
    for (margin, style, row) in &rows {
        screen.line(stream, &[(Style::Yellow, "│ "), (Style::Dim, margin), (*style, row)]);
    }
    let height = match rows
        .iter()
        .skip_while(|row| !row.2.is_empty() || row.0 != title(approval))
        .skip(1)
        .count()
    {
        ..TALL => String::new(),
        rows => format!(
            " the {} takes {}; read it from the top, or with `cavvy approvals | less`",
            title(approval),
            words::count(rows, "row")
        ),
    };
    screen.line(stream, &[(Style::Yellow, "└"), (Style::Yellow, &height)]);
}

fn title(approval: &Approval) -> &'static str {
    if approval.diff.is_empty() { "preview" } else { "diff" }
}

/// The facts of an approval and then what it holds, for a frame that takes two of the columns.
pub fn rows(approval: &Approval, columns: Option<usize>) -> Vec<Row> {
    let room = |margin| columns.map_or(usize::MAX, |all| all.saturating_sub(margin).max(10));
    let mut all = Vec::new();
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
            all.push((format!("{label:9}"), Style::Plain, row));
        }
    }
    let held = match approval.diff.as_str() {
        "" => preview(&approval.preview, room(5)),
        text => diff(text, room(5)),
    };
    all.extend((!held.is_empty()).then(|| (title(approval).into(), Style::Dim, String::new())));
    all.extend(held.into_iter().map(|(margin, style, row)| (margin.into(), style, row)));
    all
}

/// The rows of a diff, each with its margin. That of a file's name differs from any line's.
fn diff(text: &str, columns: usize) -> Vec<(&'static str, Style, String)> {
    let (mut rows, mut from) = (Vec::new(), "");
    for (line, in_hunks) in changes::lines(text) {
        let (margin, style, shown) = if in_hunks {
            let cells: Vec<_> = line.split('\t').map(escape::exact).collect();
            ("  ", changes::style(line), cells.join("→   "))
        } else if let Some(name) = line.strip_prefix("--- ") {
            from = name.strip_prefix("a/").unwrap_or(name);
            continue;
        } else if line.starts_with("diff --git ") {
            continue;
        } else {
            let name = line.strip_prefix("+++ ").unwrap_or(line);
            let what = match (from, name.strip_prefix("b/").unwrap_or(name)) {
                ("/dev/null", to) => format!("create {to}"),
                (from, "/dev/null") => format!("delete {from}"),
                (from, to) if from == to => format!("change {to}"),
                (from, to) => format!("move {from} → {to}"),
            };
            ("▸ ", Style::Bold, escape::exact(&what))
        };
        let margins = [margin].into_iter().chain(std::iter::repeat("↪ "));
        rows.extend(
            margins.zip(escape::wrap(&shown, columns)).map(|(margin, row)| (margin, style, row)),
        );
    }
    rows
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

/// The answers that can be typed at a prompt.
pub fn choices(approval: &Approval) -> &'static str {
    if approval.always.is_empty() {
        "[y]es or [N]o (`n REASON` tells the model)"
    } else {
        "[y]es, [a]lways or [N]o (`n REASON` tells the model)"
    }
}

/// What follows the `n` or `no` of an answer.
pub fn reason_in(answer: &str) -> Option<&str> {
    let (word, reason) = answer.trim().split_once([' ', ',', ':'])?;
    ["n", "no"].contains(&word.to_ascii_lowercase().as_str()).then_some(reason.trim())
}

/// How a question is answered from another terminal.
pub fn commands(approval: &Approval, stream: Stream, screen: &mut Screen) {
    let id = escape::name(&approval.id);
    let always = if approval.always.is_empty() { "" } else { " [--always]" };
    for line in [format!("  cavvy approve {id}{always}"), format!("  cavvy deny {id} [REASON]")] {
        screen.line(stream, &[(Style::Dim, &line)]);
    }
}

pub fn resolved(resolved: &ApprovalResolved, screen: &mut Screen) {
    let (style, outcome, facts) = resolution(resolved);
    screen.note(&[(style, outcome), (Style::Dim, &facts)]);
}

/// How an approval ended, and the details that follow that on its line.
pub fn resolution(resolved: &ApprovalResolved) -> (Style, &'static str, String) {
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
    let facts = [
        words::phase(resolved.phase).unwrap_or_default(),
        resolved.policy.clone(),
        by,
        resolved.reason.clone(),
    ];
    let facts = facts.iter().filter(|fact| !fact.is_empty());
    (style, outcome, facts.map(|fact| format!(" · {}", escape::name(fact))).collect())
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
