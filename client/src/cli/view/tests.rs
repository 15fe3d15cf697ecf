//! Tests of what the views print.

use std::time::{Duration, SystemTime};

use cavvy::v1::event::Kind;
use cavvy::v1::*;
use prost_types::Timestamp;
use serde_json::{Value, json};

use super::dry_run::DryRun;
use super::patch::{Patch, PatchFormat};
use super::{AnswerFormat, EventView, TranscriptMode, json, tables};
use crate::exit::Failure;
use crate::terminal::screen::Stream::{Err, Out};
use crate::terminal::screen::{OutputSetup, Screen};

const HOSTILE: &str = "x\x1b]0;title\x07\u{9b}2J\r\x7f\u{202e}\u{2066}\0y";

fn json_setup() -> OutputSetup {
    OutputSetup { json: true, ..OutputSetup::default() }
}

fn play(setup: OutputSetup, view: impl Fn(&Screen) -> EventView, kinds: Vec<Kind>) -> Screen {
    let mut screen = Screen::new(setup);
    let mut view = view(&screen);
    for (kind, seq) in kinds.into_iter().zip(1..) {
        let time = Some(Timestamp { seconds: seq as i64, nanos: 0 });
        let event = Event {
            session: "abcd".into(),
            turn: 1,
            seq,
            time,
            kind: Some(kind),
            ..Event::default()
        };
        view.show(&event, &mut screen);
    }
    view.finish(&mut screen);
    screen
}

fn replay(screen: &Screen) -> EventView {
    EventView::transcript(screen, TranscriptMode::Replay, AnswerFormat::Text)
}

fn objects(screen: &Screen) -> Vec<Value> {
    screen.text(&[Out]).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn text(delta: &str) -> Kind {
    Kind::Text(Delta { delta: delta.into() })
}

fn output(stream: OutputStream, data: &[u8]) -> Kind {
    Kind::Output(Output { stream: stream.into(), data: data.into(), ..Output::default() })
}

fn done() -> Done {
    Done { stop_reason: StopReason::Done.into(), ..Default::default() }
}

/// A whole turn in which every string that the daemon controls is `word`.
fn turn(word: &str, stop_reason: StopReason) -> Vec<Kind> {
    let owned = || word.to_owned();
    let change = FileChange {
        path: owned(),
        kind: ChangeKind::Created.into(),
        mode: 0o100644,
        size: 3,
        diff: Some(format!("diff --git a/f b/f\n--- /dev/null\n+++ b/f\n@@ -0,0 +1 @@\n+{word}\n")),
        ..Default::default()
    };
    let usage = Usage {
        input_tokens: 1200,
        cached_input_tokens: 200,
        output_tokens: 30,
        calls: 2,
        cache_write_tokens: 0,
    };
    vec![
        Kind::Started(Started {
            harness: owned(),
            model: owned(),
            workdir: owned(),
            permissions: Permissions::ReadOnly.into(),
            isolation: vec!["namespaces".into(), owned()],
            action: Action::Run.into(),
            ..Default::default()
        }),
        Kind::User(User { text: owned(), source: UserSource::Prompt.into(), images: vec![] }),
        Kind::Reasoning(Delta { delta: owned() }),
        Kind::ToolCall(ToolCall {
            id: owned(),
            name: "bash".into(),
            native_name: owned(),
            input_json: format!("{:#}", json!({ "command": word })),
        }),
        Kind::ToolResult(ToolResult {
            id: owned(),
            output: owned(),
            is_error: true,
            truncated: false,
        }),
        Kind::FileChange(change.clone()),
        Kind::Notice(Notice { code: owned(), message: owned() }),
        text(word),
        Kind::Done(Done {
            stop_reason: stop_reason.into(),
            text: owned(),
            files: vec![change],
            usage: Some(usage),
            ..Default::default()
        }),
    ]
}

/// The events of approvals and goals, in which every string that the daemon controls is `word`.
fn unattended(word: &str) -> Vec<Kind> {
    let owned = || word.to_owned();
    let tasks =
        |done| [done, false].map(|done| Task { title: owned(), done, note: owned() }).to_vec();
    let phase = Phase::ToolCall.into();
    let (id, policy, agent) = (owned, owned, owned);
    vec![
        Kind::Approval(Approval {
            id: id(),
            phase,
            policy: policy(),
            reason: owned(),
            preview: owned(),
            input_json: owned(),
            diff: format!("--- /dev/null\n+++ b/f\n@@ -0,0 +1 @@\n+{word}\n"),
            tool: owned(),
            always: owned(),
            expires: None,
            agent: agent(),
        }),
        Kind::ApprovalResolved(ApprovalResolved {
            id: id(),
            verdict: Verdict::ApprovedAlways.into(),
            by: owned(),
            reason: owned(),
            phase,
            policy: policy(),
        }),
        Kind::ToolRequest(ToolRequest {
            id: id(),
            name: owned(),
            input_json: "{}".into(),
            agent: agent(),
        }),
        Kind::ContinuationRequest(ContinuationRequest { id: id(), text: owned() }),
        Kind::User(User { text: owned(), source: UserSource::Continuation.into(), images: vec![] }),
        Kind::User(User { text: owned(), source: UserSource::Say.into(), images: vec![] }),
        Kind::Network(Network { host: owned(), port: 443, allowed: true, reason: String::new() }),
        Kind::Tasks(Tasks { tasks: tasks(false) }),
        Kind::Tasks(Tasks { tasks: tasks(true) }),
        text("Bye."),
        Kind::Done(Done {
            text: format!("DONE: {word}"),
            report_json: Some(json!([word]).to_string()),
            tasks: tasks(true),
            iterations: 3,
            peak_memory: Some(5 << 20),
            cpu_seconds: Some(1.5),
            ..done()
        }),
    ]
}

#[test]
fn approvals_and_goals_are_shown_to_people_and_to_programs() {
    let screen = play(OutputSetup::default(), replay, unattended("w"));
    assert_eq!(screen.text(&[Out]), "Bye.\nDONE: w\n");
    let notes = "\
┌ approval required · w · session abcd
│ phase    tool_call:w
│ agent    w
│ policy   w
│ reason   w
│ always   w
│ diff
│ ▸ create f
│   @@ -0,0 +1 @@
│   +w
└
  cavvy approve w [--always]
  cavvy deny w [REASON]
✓ approved always · tool_call · w · by w · w
↻ w
» w
↗ w:443
≡ 0/2 tasks
  [ ] w · w
  [ ] w · w
≡ 1/2 tasks
  [x] w · w

✓ done · no files changed · 0 tokens in, 0 out · cost unknown · 1/2 tasks · 5 MiB at most · 1.5s of CPU
  [ ] w · w
  report [\"w\"]
  cavvy resume abcd \"…\"
";
    assert_eq!(screen.text(&[Err]), notes);

    let mut lines = objects(&play(json_setup(), replay, unattended("w")));
    for line in &mut lines {
        let is_head = |key: &str| ["session", "turn", "seq", "time"].contains(&key);
        line.as_object_mut().unwrap().retain(|key, _| !is_head(key));
    }
    let expected = json!([
        {"type": "approval", "id": "w", "phase": "tool_call", "policy": "w", "reason": "w",
            "preview": "w", "diff": "--- /dev/null\n+++ b/f\n@@ -0,0 +1 @@\n+w\n", "tool": "w", "always": "w", "expires": null, "agent": "w"},
        {"type": "approval_resolved", "id": "w", "verdict": "approved_always", "by": "w", "reason": "w",
            "phase": "tool_call", "policy": "w"},
        {"type": "tool_request", "id": "w", "name": "w", "input": {}, "agent": "w"},
        {"type": "continuation_request", "id": "w", "text": "w"},
    ]);
    assert_eq!(json!(lines[..4]), expected);
    assert_eq!(lines[8]["tasks"][0], json!({"title": "w", "done": true, "note": "w"}));
    let done = ["report", "tasks", "iterations"].map(|key| &lines[10][key]);
    assert_eq!(json!(done), json!([["w"], lines[8]["tasks"], 3]));
}

fn session(word: &str) -> Session {
    Session {
        id: "abcd".into(),
        state: SessionState::Warm.into(),
        title: word.into(),
        options: Some(SessionOptions {
            workdir: word.into(),
            harness: "codex".into(),
            timeout: Some(prost_types::Duration { seconds: 1, nanos: 500_000_000 }),
            output_schema: Some(json!({ "title": word }).to_string()),
            ..Default::default()
        }),
        updated: Some(Timestamp::default()),
        turns: 2,
        last_seq: 9,
        handle: Some(Handle { session: "abcd".into(), ..Default::default() }),
        ..Default::default()
    }
}

#[test]
fn the_answer_goes_to_stdout_and_the_rest_to_stderr() {
    let screen = play(OutputSetup::default(), replay, turn("hi", StopReason::Done));
    assert_eq!(screen.text(&[Out]), "hi\n");
    let notes = "\
● hi · hi · hi · read-only · turn 1
> hi
hi
▸ bash hi
  │ hi
  ✗ failed
created hi +1
  │ @@ -0,0 +1 @@
  │ +hi
! hi

✓ done · 1 file changed · 1,200 tokens in (200 cached), 30 out · cost unknown · 8.0s
  created hi +1
  cavvy resume abcd \"…\"
";
    assert_eq!(screen.text(&[Err]), notes);
}

#[test]
fn nothing_from_the_daemon_can_drive_the_terminal() {
    for setup in [OutputSetup::default(), json_setup()] {
        let mut kinds = turn(HOSTILE, StopReason::RuntimeError);
        kinds.extend(HOSTILE.bytes().map(|byte| output(OutputStream::Stdout, &[byte])));
        kinds.push(output(OutputStream::Stderr, HOSTILE.as_bytes()));
        kinds.push(Kind::ToolCall(ToolCall {
            name: HOSTILE.into(),
            input_json: HOSTILE.into(),
            ..Default::default()
        }));
        kinds.push(Kind::Done(Done { output_json: Some(json!(HOSTILE).to_string()), ..done() }));
        kinds.extend(unattended(HOSTILE));
        kinds.push(Kind::Done(Done { unrestorable: vec![HOSTILE.into()], ..done() }));
        let mut screen = play(OutputSetup { out_terminal: true, ..setup }, replay, kinds);
        let (path, text) = (HOSTILE.to_owned(), Some(HOSTILE.to_owned()));
        let planned =
            PlannedChange { path: path.clone(), conflict: path.clone(), ..Default::default() };
        DryRun::new(false).show(&planned, &mut screen);
        for (diff, diff_omitted) in [(text.clone(), None), (None, text)] {
            let change =
                FileChange { path: path.clone(), diff, diff_omitted, ..Default::default() };
            Patch::new(PatchFormat::Whole).show(&change, &mut screen);
            Patch::new(PatchFormat::Stat).show(&change, &mut screen);
        }
        super::failure(&Failure::invalid(HOSTILE), &mut screen);
        json::session(&session(HOSTILE)).show(&mut screen);
        tables::session(&session(HOSTILE), SystemTime::UNIX_EPOCH, &mut screen);
        tables::sessions(&[session(HOSTILE)], SystemTime::UNIX_EPOCH, &mut screen);
        tables::harness(&Harness { name: HOSTILE.into(), ..Default::default() }, &mut screen);
        let shown = screen.text(&[Out, Err]);
        let banned = ['\x1b', '\x07', '\u{9b}', '\r', '\x7f', '\u{202e}', '\u{2066}', '\0'];
        assert!(!shown.contains(banned), "{shown:?}");
        assert!(shown.contains("x\\x1b]0;title\\x07\\u{9b}2J\\r\\x7f\\u{202e}\\u{2066}\\x00y"));
    }
}

#[test]
fn events_are_flat_objects_that_keep_their_text() {
    let word = HOSTILE;
    let mut lines = objects(&play(json_setup(), replay, turn(word, StopReason::MaxIterations)));
    for (line, seq) in lines.iter_mut().zip(1..) {
        let line = line.as_object_mut().unwrap();
        let head = ["session", "turn", "seq", "time"].map(|key| line.remove(key).unwrap());
        let time = format!("1970-01-01T00:00:0{seq}.000000Z");
        assert_eq!(json!(head), json!(["abcd", 1, seq, time]));
    }
    let diff = format!("diff --git a/f b/f\n--- /dev/null\n+++ b/f\n@@ -0,0 +1 @@\n+{word}\n");
    let file = json!({"path": word, "kind": "created", "from": null, "mode": 0o100644, "size": 3,
        "diff": diff, "diff_omitted": null});
    let mut change = file.clone();
    change["type"] = "file_change".into();
    let expected = json!([
        {"type": "started", "harness": word, "model": word, "workdir": word,
            "permissions": "read-only", "isolation": ["namespaces", word], "staged": false,
            "name": null, "action": "run", "undoes": null, "to": null},
        {"type": "user", "text": word, "source": "prompt"},
        {"type": "reasoning", "delta": word},
        {"type": "tool_call", "id": word, "name": "bash", "native_name": word,
            "input": {"command": word}},
        {"type": "tool_result", "id": word, "output": word, "is_error": true, "truncated": false},
        change,
        {"type": "notice", "code": word, "message": word},
        {"type": "text", "delta": word},
        {"type": "done", "stop_reason": "max_iterations", "text": word, "output": null,
            "files": [file], "cost": null, "session_cost": null, "exit_code": null, "skipped": [],
            "cost_estimated": false, "session_cost_estimated": false,
            "unrestorable": [], "outside": [], "folders": [], "overlapped": false, "peak_memory": null, "cpu_seconds": null,
            "report": null, "tasks": [], "iterations": 0,
            "usage": {"input_tokens": 1200, "cached_input_tokens": 200, "cache_write_tokens": 0,
                "output_tokens": 30, "calls": 2}},
    ]);
    assert_eq!(json!(lines), expected);
}

#[test]
fn a_name_that_is_not_utf8_keeps_its_bytes() {
    let change = FileChange {
        path: "a\u{fffd}".into(),
        path_bytes: Some(vec![97, 255]),
        ..Default::default()
    };
    let kinds = vec![Kind::FileChange(change)];
    assert_eq!(
        objects(&play(json_setup(), replay, kinds.clone()))[0]["path_bytes"],
        json!([97, 255])
    );
    assert_eq!(play(OutputSetup::default(), replay, kinds).text(&[Err]), "changed a\\xff\n");
}

#[test]
fn json_output_keeps_a_character_that_two_chunks_split() {
    let kinds = vec![
        output(OutputStream::Stdout, b"a\xe2\x82"),
        output(OutputStream::Stderr, b"\xff!"),
        output(OutputStream::Stdout, b"\xacb\xc3"),
        Kind::Done(done()),
    ];
    let lines = objects(&play(json_setup(), EventView::command, kinds));
    let data: Vec<_> = lines.iter().map(|line| json!([line["seq"], line["data"]])).collect();
    assert_eq!(json!(data), json!([[1, "a"], [2, "\u{fffd}!"], [3, "€b\u{fffd}"], [4, null]]));
}

#[test]
fn a_structured_answer_is_alone_on_stdout_with_its_order_and_digits() {
    let answer = "{\n\"z\": 123456789012345678901234567890,\n\"a\": 1\n}";
    let done = Done { text: answer.into(), output_json: Some(answer.into()), ..done() };
    let kinds = vec![text("Let me see. "), text(answer), Kind::Done(done)];
    let view = |screen: &Screen| {
        EventView::transcript(screen, TranscriptMode::Live, AnswerFormat::Structured)
    };
    let screen = play(OutputSetup::default(), view, kinds);
    assert_eq!(screen.text(&[Out]), "{\"z\": 123456789012345678901234567890,\"a\": 1}\n");
    assert!(screen.text(&[Err]).starts_with("Let me see. "));
}

#[test]
fn an_answer_that_was_not_streamed_is_printed_and_a_cause_is_not() {
    let out = |stop_reason: StopReason| {
        let done = Done { stop_reason: stop_reason.into(), text: "words".into(), ..done() };
        play(OutputSetup::default(), replay, vec![Kind::Done(done)]).text(&[Out])
    };
    assert_eq!([out(StopReason::Done), out(StopReason::Timeout)], ["words\n", ""]);
}

#[test]
fn long_parts_of_a_transcript_are_cut_with_a_count() {
    fn change(lines: usize) -> FileChange {
        let diff = Some(format!("@@§\n{}", "+§\n".repeat(lines - 1)));
        FileChange { diff, ..Default::default() }
    }
    fn tasks(count: usize) -> Vec<Task> {
        vec![Task { title: "§".into(), ..Default::default() }; count]
    }
    fn named() -> FileChange {
        FileChange { path: "§".into(), ..Default::default() }
    }
    type Make = fn(usize) -> Vec<Kind>;
    let limits: [(usize, &str, Make); 7] = [
        (24, "… 1 more line", |lines| vec![Kind::FileChange(change(lines))]),
        (6, "… 1 earlier line", |lines| {
            vec![Kind::ToolResult(ToolResult {
                output: "§\n".repeat(lines), ..Default::default()
            })]
        }),
        (30, "", |count| vec![Kind::FileChange(change(1)); count]),
        (100, "… further changes", |count| vec![Kind::FileChange(named()); count]),
        (20, "… 1 more file", |count| {
            vec![Kind::Done(Done { files: vec![named(); count], ..done() })]
        }),
        (40, "… 1 more task", |count| vec![Kind::Tasks(Tasks { tasks: tasks(count) })]),
        (40, "… 1 more task", |count| vec![Kind::Done(Done { tasks: tasks(count), ..done() })]),
    ];
    for (limit, remark, make) in limits {
        let [at, past] = [limit, limit + 1]
            .map(|size| play(OutputSetup::default(), replay, make(size)).text(&[Err]));
        assert!(at.matches('§').count() == limit && !at.contains("… "), "{at}");
        assert!(past.matches('§').count() == limit && past.contains(remark), "{past}");
    }
}

#[test]
fn a_goals_report_is_cut_at_4000_columns() {
    let is_cut = |size| {
        let done = Done { report_json: Some("1".repeat(size)), ..done() };
        play(OutputSetup::default(), replay, vec![Kind::Done(done)]).text(&[Err]).contains("1…")
    };
    assert_eq!([4000, 4001].map(is_cut), [false, true]);
}

#[test]
fn exec_passes_bytes_through_and_lists_files_only_on_a_terminal() {
    let file =
        FileChange { path: "a\nb".into(), kind: ChangeKind::Deleted.into(), ..Default::default() };
    let kinds = vec![
        Kind::Notice(Notice { code: "rescan".into(), message: "scanning".into() }),
        output(OutputStream::Stdout, HOSTILE.as_bytes()),
        Kind::Done(Done { files: vec![file], exit_code: Some(0), ..done() }),
    ];
    for (err_terminal, notes) in [(false, ""), (true, "cavvy: 1 file changed\n  deleted a\\nb\n")] {
        let screen = play(
            OutputSetup { err_terminal, ..OutputSetup::default() },
            EventView::command,
            kinds.clone(),
        );
        assert_eq!((&*screen.text(&[Out]), &*screen.text(&[Err])), (HOSTILE, notes));
    }
}

#[test]
fn an_undo_is_shown_by_its_summary_alone() {
    let started = Started {
        harness: "codex".into(),
        model: "p/m".into(),
        workdir: "/w".into(),
        action: Action::Undo.into(),
        undoes: 7,
        ..Default::default()
    };
    let mut kinds = turn("a", StopReason::Done);
    kinds.retain(|kind| matches!(kind, Kind::User(_) | Kind::FileChange(_) | Kind::Done(_)));
    if let Some(Kind::Done(done)) = kinds.last_mut() {
        done.unrestorable = vec!["a".into(), "large".into()];
    }
    kinds.insert(0, Kind::Started(started));
    let shown = "\
● undo of turn 7 · /w · turn 1
✓ done · 1 file changed · 3.0s
  created a +1
! could not restore 1 file:
  large
! undo will not be able to restore 1 file:
  a
";
    assert_eq!(play(OutputSetup::default(), replay, kinds).text(&[Out, Err]), shown);
}

#[test]
fn a_staged_turn_says_how_to_go_on() {
    let mut kinds = turn("a", StopReason::Done);
    kinds[0] = Kind::Started(Started { staged: true, ..Default::default() });
    for view in [replay, EventView::command] {
        let notes = play(OutputSetup::default(), view, kinds.clone()).text(&[Err]);
        assert!(notes.contains("1 file changed in the stage"), "{notes}");
        let commands = "  cavvy diff abcd\n  cavvy apply abcd\n  cavvy discard abcd\n";
        assert!(notes.contains(commands), "{notes}");
    }
}

#[test]
fn a_patch_is_unchanged_in_a_pipe_and_painted_on_a_terminal() {
    let diff = "--- a/f\n@@ -1 +1 @@\n-a\r\n+\tb\n";
    let show = |setup, form| {
        let (mut screen, mut patch) = (Screen::new(setup), Patch::new(form));
        let text = FileChange { path: "f".into(), diff: Some(diff.into()), ..Default::default() };
        let omitted = Some("binary".into());
        let binary = FileChange { path: "g".into(), diff_omitted: omitted, ..Default::default() };
        [text, binary].iter().for_each(|change| patch.show(change, &mut screen));
        patch.finish(&mut screen);
        [screen.text(&[Out]), screen.text(&[Err])]
    };
    let note = "! no diff for g: binary\n";
    assert_eq!(show(OutputSetup::default(), PatchFormat::Whole), [diff, note]);
    let terminal = OutputSetup { out_terminal: true, out_colour: true, ..OutputSetup::default() };
    let painted = "\x1b[1m--- a/f\x1b[0m\n\x1b[36m@@ -1 +1 @@\x1b[0m\n\
                   \x1b[31m-a\\r\x1b[0m\n\x1b[32m+\tb\x1b[0m\n";
    assert_eq!(show(terminal, PatchFormat::Whole), [painted, note]);
    let stat = "changed f +1 -1\nchanged g (binary, 0 B)\n2 files changed · +1 -1\n";
    assert_eq!(show(OutputSetup::default(), PatchFormat::Stat), [stat, ""]);
}

#[test]
fn a_session_is_one_flat_object() {
    let expected = json!({
        "type": "session", "session": "abcd", "state": "warm", "title": "t", "workdir": "t",
        "harness": "codex", "model": "", "permissions": null, "timeout": 1.5, "instructions": null,
        "disable_tools": [], "provider_tools": [], "max_iterations": null, "max_cost": null,
        "max_session_cost": null, "output_schema": {"title": "t"}, "background": null,
        "staged": null, "track_all": null, "no_undo": [], "name": null, "mounts": [], "env": [], "hide": [], "show": [],
        "git": null, "allow_hosts": [], "secrets": [], "forward_in": [], "forward_out": [], "memory": null,
        "pids": null, "cpus": null, "policies": [], "on_ask": null, "tools": [], "agents": [],
        "until": null, "goal_mode": null, "repeat_guard": null, "failure_guard": null,
        "start_iterations": null, "iterations_per_task": null, "max_prose": null,
        "max_repeats": null, "max_failures": null, "labels": {}, "goal": null, "tasks": [],
        "parent": null, "runner": null, "upload": null, "user_config": null, "has_interface": false,
        "meta": {}, "waiting_approvals": 0,
        "native_options": {}, "created": null, "updated": "1970-01-01T00:00:00.000000Z",
        "turns": 2, "last_seq": 9, "last_stop_reason": null, "cost": null, "forked_from": null,
        "cost_estimated": false, "creator": null,
        "handle": {"version": 1, "harness": "", "session": "abcd", "native_session_id": "",
            "workdir": "", "model": ""},
    });
    let line = json::session(&session("t")).finish();
    assert_eq!(serde_json::from_str::<Value>(&line).unwrap(), expected);
}

#[test]
fn the_table_lines_up_wide_characters_and_keeps_each_session_on_a_line() {
    let mut screen = Screen::default();
    let now = SystemTime::UNIX_EPOCH + Duration::from_secs(7200);
    tables::sessions(&[session("/日本語です"), session("/a\nb")], now, &mut screen);
    let table = "\
SESSION  STATE  HARNESS  TURNS  COST  UPDATED  WORKDIR      TITLE
abcd     warm   codex    2      ?     2h ago   /日本語です  /日本語です
abcd     warm   codex    2      ?     2h ago   /a\\nb        /a\\nb
";
    assert_eq!(screen.text(&[Out]), table);
}
