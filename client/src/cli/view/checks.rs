//! The findings of `cavvy doctor`.

use cavvy::v1::{Check, Health};

use super::json::{Object, present};
use super::words;
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Stream, Style};

/// The width of the longest verdict, and the gap after it.
const VERDICT: usize = 9;

pub fn show(checks: &[Check], screen: &mut Screen) {
    if screen.setup.json {
        return checks.iter().for_each(|check| object(check).show(screen));
    }
    let names: Vec<_> = checks.iter().map(|check| escape::name(&check.name)).collect();
    let width = names.iter().map(|name| name.chars().count() + 2).max().unwrap_or(0);
    let indent = " ".repeat(VERDICT + width);
    for (check, name) in checks.iter().zip(names) {
        let (word, style) = verdict(check.health());
        let detail = escape::text(&check.detail).replace('\n', &format!("\n{indent}"));
        let (word, rest) = (format!("{word:VERDICT$}"), format!("{name:width$}{detail}"));
        screen.line(Stream::Out, &[(style, &word), (Style::Plain, &rest)]);
        if !check.remedy.is_empty() {
            let remedy = format!("→ {}", escape::name(&check.remedy));
            screen.line(Stream::Out, &[(Style::Plain, &indent), (Style::Cyan, &remedy)]);
        }
    }
    let count = |health| checks.iter().filter(|check| check.health() == health).count();
    screen.print("");
    screen.print(&match (count(Health::Failed), count(Health::Warning)) {
        (0, 0) => "Turns can run.".into(),
        (0, warnings) => format!("Turns can run, with {}.", words::count(warnings, "warning")),
        (failures, _) => format!("Turns cannot run: {} failed.", words::count(failures, "check")),
    });
}

fn object(check: &Check) -> Object {
    Object::of_type("check")
        .with("name", &check.name)
        .with("health", verdict(check.health()).0)
        .with("detail", &check.detail)
        .with("remedy", present(&check.remedy))
}

fn verdict(health: Health) -> (&'static str, Style) {
    match health {
        Health::Ok => ("ok", Style::Green),
        Health::Warning => ("warning", Style::Yellow),
        Health::Failed => ("failed", Style::Red),
        Health::Unspecified => ("unknown", Style::Plain),
    }
}
