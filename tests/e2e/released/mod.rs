//! What each pinned release stored and printed still works with this build.
//!
//! These tests go only through the CLI and the workdir, so they hold whatever formats are added.

mod files;
mod fleet;
mod output;
mod sessions;

use cavvy_tests::fixture::{User, assert_mentions};
use cavvy_tests::model::Request;
use cavvy_tests::released::{CODE_WORD, Machine, Release, Session};
use serde_json::Value;

/// Each release's machine with its daemon running, and the session of one workdir.
fn upgraded(name: &str, user: User) -> impl Iterator<Item = (Machine, Session)> {
    Release::all().into_iter().map(move |release| {
        let mut machine = release.machine("daemon", user);
        machine.start();
        let session = machine.record().sessions.remove(name).expect("the release has the session");
        (machine, session)
    })
}

/// Asserts that a session is shown and replayed with every value that it had.
#[track_caller]
fn assert_reads_as_before(session: &Session, json: impl Fn(&str) -> Vec<Value>) {
    for (verb, released) in [("show", &session.shown), ("log", &session.log)] {
        assert_keeps(&json(&format!("{verb} {}", session.id)), released);
    }
    let diff = json(&format!("diff {}", session.id));
    assert_eq!(changes(&diff), changes(&session.diff));
}

/// Asserts that the lines are the released ones, but for fields that have been added.
#[track_caller]
fn assert_keeps(lines: &[Value], released: &[Value]) {
    assert_eq!(lines.len(), released.len(), "{lines:#?}");
    for (line, released) in lines.iter().zip(released) {
        assert!(includes(line, released), "\n     now: {line}\nreleased: {released}");
    }
}

fn includes(value: &Value, part: &Value) -> bool {
    match (value, part) {
        (Value::Object(fields), Value::Object(parts)) => parts
            .iter()
            .all(|(name, part)| fields.get(name).is_some_and(|field| includes(field, part))),
        (Value::Array(items), Value::Array(parts)) => {
            items.len() == parts.len()
                && items.iter().zip(parts).all(|(item, part)| includes(item, part))
        }
        _ => value == part,
    }
}

/// What happened to which file, outside the ignored folder.
fn changes(lines: &[Value]) -> Vec<String> {
    let is_listed =
        |line: &&Value| line["path"].as_str().is_some_and(|it| !it.starts_with("build"));
    let describe = |line: &Value| {
        ["kind", "from", "path", "mode", "size"].map(|field| line[field].to_string()).join(" ")
    };
    lines.iter().filter(is_listed).map(describe).collect()
}

/// Asserts that the model is sent the prompt and the tool's result of the released turn.
#[track_caller]
fn assert_remembers(request: &Request) {
    assert!(request.mentions(CODE_WORD), "the first prompt is not in the history");
    assert_mentions(&request.tool_results().concat(), &["result-42"]);
}
