//! How a turn ends, and what becomes of bad input and of an editor that leaves.

use std::os::unix::process::CommandExt;

use cavvy_tests::fixture::{Cli, Fleet, Runtime, World, assert_mentions, eventually};
use cavvy_tests::model::{Item, Reply};
use rustix::process::{Pid, Signal, getpgid, kill_process_group};
use serde_json::{Value, json};

use super::{Editor, acp, cards, shown, text, world};

#[test]
fn a_cancel_ends_the_prompts_before_it_and_no_later_one() {
    let world = world();
    world.model.respond(|request| match request.mentions("at last") {
        true => Reply::text("ok"),
        false => Reply::shell("sleep 100"),
    });
    let (mut editor, session) = Editor::with_session(&world, &[]);
    let running = editor.prompt(&session, "go");
    editor.next(|message| message["params"]["update"]["status"] == "in_progress");
    let queued = editor.prompt(&session, "go");
    editor.cancel(&session);
    editor.ended(running, "cancelled");
    editor.ended(queued, "cancelled");
    assert_eq!(cards(&editor.updates())[0]["status"], "failed");
    editor.turn(&session, "at last", "end_turn");
    editor.finish(0);
}

fn an_editor_that_leaves_cancels_its_turn(signal: Option<Signal>, code: i32) {
    let world = world();
    world.model.script([Reply::of([Item::gate("held")])]);
    let (mut editor, session) = Editor::with_session(&world, &[]);
    let prompt = editor.prompt(&session, "go");
    world.model.wait_at("held");
    if let Some(signal) = signal {
        editor.process.signal(signal);
        editor.ended(prompt, "cancelled");
    }
    editor.finish(code);
    let after = shown(&world, &session);
    assert_eq!([&after["last_stop_reason"], &after["state"]], ["cancelled", "closed"]);
}
cases!(an_editor_that_leaves_cancels_its_turn: by_closing(None, 0), by_signal(Some(Signal::TERM), 1));

#[test]
fn an_editor_that_closes_the_output_cancels_its_turn() {
    let world = world();
    world.model.script([Reply::of((0..1000).flat_map(|_| [Item::text("a"), Item::Pause(50)]))]);
    let pipeline = ["-c", r#""$0" acp --harness builtin | sed -u 3q"#];
    let cli = world.client(world.command("sh")).args(pipeline).args([world.binary("cavvy")]);
    let mut editor = Editor::start(cli);
    let session = editor.open(&world.workdir());
    editor.prompt(&session, "go");
    eventually("it has exited", || editor.process.has_exited());
    assert_mentions(&editor.finish(0).err(), &["cannot write to the editor"]);
    assert_eq!(shown(&world, &session)["last_stop_reason"], "cancelled");
}

/// Kills the agent's process group while its turn waits for an approval.
fn kill_at_a_question(world: &World, cavvy: impl Fn(&[&str]) -> Cli, agent: Cli) {
    world.model.script([Reply::shell("touch late")]);
    let mut editor = Editor::start(agent.args(["--permissions", "ask"]));
    let session = editor.open(&world.workdir());
    editor.prompt(&session, "go");
    editor.question();
    let pid = Pid::from_raw(editor.process.pid().cast_signed()).unwrap();
    if getpgid(Some(pid)) == Ok(pid) {
        kill_process_group(pid, Signal::KILL).unwrap();
    }
    drop(editor);
    let shown = || cavvy(&["show", &session]).json().output().json().remove(0);
    eventually("it is cancelled", || shown()["last_stop_reason"] == "cancelled");
    assert_eq!(cavvy(&["approvals"]).json().output().exited(0).out(), "");
}

#[test]
fn an_agent_that_is_killed_with_its_group_cancels_its_turn() {
    let world = world();
    let mut command = world.command(world.binary("cavvy"));
    command.process_group(0);
    let agent = world.client(command).args(["acp", "--harness", "builtin"]);
    kill_at_a_question(&world, |line| world.cavvy(line), agent);
}

#[test]
fn an_agent_that_is_killed_cancels_its_turn_through_a_hub() {
    let mut fleet = Fleet::start("");
    fleet.add("a", Runtime::Builtin, "");
    let (url, ..) = fleet.access();
    let agent = fleet.cavvy(["--server", &url, "acp", "--upload"]).without_env("CAVVY_SERVER");
    kill_at_a_question(&fleet.world, |line| fleet.cavvy(line), agent);
}

#[test]
fn another_clients_turn_is_told_of_and_left_alone() {
    let mut world = world();
    world.model.script([Reply::shell("touch a")]);
    let run =
        world.cavvy(["run", "--harness", "builtin", "--permissions", "ask", "--detach", "go"]);
    let session = run.output().exited(0).out().trim().to_owned();
    let waiting = || world.cavvy(["approvals"]).json().output().json();
    eventually("it asks", || !waiting().is_empty());
    let answer = format!("`cavvy approve {}`", waiting()[0]["id"].as_str().unwrap());
    let mut editor = Editor::start(acp(&world, Runtime::Builtin));
    editor.call("session/resume", json!({"sessionId": session, "cwd": world.workdir()}));
    let advice = format!("`cavvy cancel {session}`");
    assert_mentions(
        &text(&editor.updates(), "agent_message"),
        &["still running", &advice, &answer],
    );
    let queued = editor.prompt(&session, "go");
    eventually("it is queued", || shown(&world, &session)["turns"] == 2);
    editor.cancel(&session);
    editor.ended(queued, "cancelled");
    assert_eq!(shown(&world, &session)["state"], "running");

    let mut killed = Editor::start(acp(&world, Runtime::Builtin));
    killed.call("session/resume", json!({"sessionId": session, "cwd": world.workdir()}));
    killed.prompt(&session, "go");
    eventually("it is queued", || shown(&world, &session)["turns"] == 3);
    drop(killed);

    let queued = editor.prompt(&session, "go");
    eventually("it is queued", || shown(&world, &session)["turns"] == 4);
    assert_eq!(shown(&world, &session)["state"], "running");
    world.stop(Signal::TERM);
    assert_eq!(editor.response(queued)["error"]["data"]["reason"], "INTERRUPTED");
    editor.finish(0);
}

#[test]
fn a_limit_is_a_stop_reason_and_a_failure_is_an_error() {
    let world = world();
    world.model.script([Reply::shell("true"), Reply::error(401, "That key is wrong.")]);
    let (mut editor, session) = Editor::with_session(&world, &["--max-iterations", "1"]);
    let updates = editor.turn(&session, "go", "max_turn_requests");
    assert_mentions(&text(&updates, "agent_message"), &["**cavvy:** max iterations"]);
    let prompt = editor.prompt(&session, "go");
    let error = editor.response(prompt)["error"].to_string();
    assert_mentions(&error, &["-32603", "RUNTIME_ERROR", "That key is wrong.", "cavvy doctor"]);
    editor.finish(0);

    let mut editor = Editor::start(acp(&world, Runtime::Builtin).without_env("OPENAI_API_KEY"));
    let refused = editor.call("session/new", json!({"cwd": world.workdir(), "mcpServers": []}));
    assert_mentions(&refused["error"].to_string(), &["MISSING_KEY", "OPENAI_API_KEY"]);
    editor.finish(0);
}

#[test]
fn a_bad_line_gets_an_error_and_the_next_is_served() {
    let world = world();
    let mut editor = Editor::start(acp(&world, Runtime::Builtin).json());
    let request = |method: &str, params: &str| {
        format!(r#"{{"jsonrpc":"2.0","id":"r","method":"{method}","params":{params}}}"#)
    };
    let padded = |length: usize| {
        let line = request("nothing", "{}");
        format!("{line}{}", " ".repeat(length - line.len()))
    };
    for (line, id, code) in [
        ("{\"jsonrpc\"".into(), Value::Null, -32700),
        ("[".repeat(1000), Value::Null, -32700),
        ("[]".into(), Value::Null, -32600),
        (r#"{"id":"r","method":"initialize"}"#.into(), json!("r"), -32600),
        (request("session/new", "[3]"), json!("r"), -32602),
        (request("session/new", r#"{"cwd":"."}"#), json!("r"), -32602),
        (padded(32 << 20), json!("r"), -32601),
        (padded((32 << 20) + 1), json!("r"), -32600),
        (padded(65 << 20), json!("r"), -32600),
        (format!("\n{}", request("nothing", "{}")), json!("r"), -32601),
    ] {
        editor.send(json!({"method": "unknown/notification"}));
        editor.send(json!({"id": 99, "result": {}}));
        editor.process.send(line + "\n");
        let answer = editor.next(|_| true);
        assert_eq!((&answer["id"], &answer["error"]["code"]), (&id, &json!(code)));
    }
    editor.finish(0);
    let refused = world.cavvy(["acp", "--json", "--policy", "-"]).output().exited(2);
    assert_eq!(refused.out(), "");
}

#[test]
fn the_65th_request_at_once_is_refused() {
    let world = world();
    let (mut editor, session) = Editor::with_session(&world, &[]);
    world.daemon().signal(Signal::STOP);
    let ids = Vec::from_iter((0..65).map(|_| editor.request("session/list", json!({}))));
    assert_mentions(&editor.response(ids[64])["error"].to_string(), &["64 requests"]);
    world.daemon().signal(Signal::CONT);
    assert_eq!(editor.response(ids[63])["result"]["sessions"], json!([]));
    editor.finish(0);
    assert_eq!(shown(&world, &session)["state"], "closed");
}
