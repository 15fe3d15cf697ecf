//! Opening, listing and closing sessions, and their modes.

use cavvy_tests::fixture::{Fleet, Runtime, assert_mentions};
use cavvy_tests::model::{Item, Reply};
use rustix::process::Signal;
use serde_json::json;

use super::{Editor, acp, cards, shown, text, world};

#[test]
fn a_session_is_cavvys_own_and_outlives_both_programs() {
    let mut world = world();
    world.model.script([Reply::of([Item::write("a.txt", "a\n")]), Reply::text("Written.")]);
    world.model.respond(|_| Reply::text("Again."));
    let (mut editor, session) = Editor::with_session(&world, &[]);
    let live = editor.turn(&session, "Write it", "end_turn");
    editor.open(&world.workdir());
    editor.finish(0);
    assert_eq!(shown(&world, &session)["state"], "closed");
    assert_mentions(&world.cavvy(["diff", &session]).output().out(), &["+++ b/a.txt"]);
    world.cavvy(["undo", &session]).output().exited(0);
    assert_eq!(world.read("a.txt"), None);

    let (cwd, elsewhere) = (world.workdir(), world.create_folder("../other"));
    let mut editor = Editor::start(acp(&world, Runtime::Builtin));
    let listed = editor.call("session/list", json!({"cwd": cwd}))["result"]["sessions"].take();
    let (title, time) = ("Write it", &listed[0]["updatedAt"]);
    assert_eq!(
        listed,
        json!([{"sessionId": session, "cwd": cwd, "title": title, "updatedAt": time}])
    );
    assert_eq!(
        editor.call("session/list", json!({"cwd": elsewhere}))["result"]["sessions"],
        json!([])
    );
    let mut load = |id: &str, cwd| {
        editor.call("session/load", json!({"sessionId": id, "cwd": cwd, "mcpServers": []}))
    };
    assert_eq!(load("0123456789ab", &cwd)["error"]["code"], -32002);
    assert_mentions(&load(&session, &elsewhere)["error"].to_string(), &["open that folder"]);
    assert_eq!(load(&session, &cwd)["result"]["modes"]["currentModeId"], "full");
    let replayed = editor.updates();
    assert_eq!(text(&replayed, "user_message"), "Write it");
    assert_eq!(replayed[1..=live.len()], live);
    assert_mentions(&text(&replayed[live.len() + 1..], "agent_message"), &["cavvy:", "turn 1"]);

    world.stop(Signal::TERM);
    let prompt = editor.prompt(&session, "Anyone?");
    assert_mentions(&editor.response(prompt)["error"].to_string(), &["start cavvyd"]);
    world.start();
    let said = text(&editor.turn(&session, "More", "end_turn"), "agent_message");
    assert_mentions(&said, &["**cavvy:** The user undid turn 1", "\n\nAgain."]);
    assert!(world.model.last_request().mentions("Written."));
    editor.finish(0);
}

#[test]
fn sessions_run_side_by_side_and_close_one_by_one() {
    let world = world();
    world.model.script([Reply::of([Item::gate("first")]), Reply::shell("touch here")]);
    world.model.respond(|_| Reply::text("ok"));
    let (mut editor, first) = Editor::with_session(&world, &[]);
    let second = editor.open(&world.create_folder("../other"));
    let held = editor.prompt(&first, "wait");
    world.model.wait_at("first");
    editor.turn(&second, "go", "end_turn");
    assert_eq!([world.read("../other/here"), world.read("here")], [Some(String::new()), None]);
    assert!(editor.received.iter().all(|message| message["params"]["sessionId"] != first));

    assert_eq!(editor.call("session/close", json!({"sessionId": first}))["result"], json!({}));
    editor.ended(held, "cancelled");
    assert_eq!(shown(&world, &first)["state"], "closed");
    let late = editor.prompt(&first, "go");
    assert_eq!(editor.response(late)["error"]["code"], -32002);
    editor.turn(&second, "go", "end_turn");
    let unused = editor.open(&world.workdir());
    editor.call("session/close", json!({"sessionId": unused}));
    world.cavvy(["show", &unused]).refused("SESSION_NOT_FOUND");
    editor.finish(0);
}

#[test]
fn a_mode_is_a_permission_level_from_the_next_prompt_on() {
    let world = world();
    let touch = |name| [Reply::shell(format!("touch {name}")), Reply::text("ok")];
    world
        .model
        .script([Reply::of([Item::gate("held"), Item::shell("touch a")]), Reply::text("ok")]);
    world.model.script(touch("b").into_iter().chain(touch("c")));
    let (mut editor, session) = Editor::with_session(&world, &[]);
    let mode = |id| json!({"sessionId": session, "modeId": id});
    let prompt = editor.prompt(&session, "go");
    world.model.wait_at("held");
    assert_eq!(editor.call("session/set_mode", mode("plan"))["error"]["code"], -32602);
    assert_eq!(editor.call("session/set_mode", mode("read-only"))["result"], json!({}));
    world.model.release("held");
    editor.ended(prompt, "end_turn");
    assert_mentions(&text(&editor.updates(), "agent_message"), &["from the next prompt on"]);
    assert_eq!(shown(&world, &session)["permissions"], "read-only");
    editor.turn(&session, "go", "end_turn");
    // The editor still shows `read-only`, so another client's change must not hold.
    world.resume(&session, "go").args(["--permissions", "full"]).turn().succeeded();
    world.model.script(touch("d"));
    editor.turn(&session, "go", "end_turn");
    assert_eq!(["a", "b", "c", "d"].map(|it| world.read(it).is_some()), [true, false, true, false]);
    editor.finish(0);
}

#[test]
fn a_load_tightens_a_session_and_never_loosens_it() {
    let world = world();
    world.model.respond(|_| Reply::text("ok"));
    let load = |session: &str, options: &str| {
        let mut editor = Editor::start(acp(&world, Runtime::Builtin).args(options.split(' ')));
        let loaded =
            editor.call("session/load", json!({"sessionId": session, "cwd": world.workdir()}));
        editor.turn(session, "go", "end_turn");
        let after = shown(&world, session);
        assert_eq!(loaded["result"]["modes"]["currentModeId"], after["permissions"]);
        after
    };
    let options = ["--permissions", "ask", "--hide", "first", "--max-iterations", "7"];
    let (mut editor, session) = Editor::with_session(&world, &options);
    editor.turn(&session, "go", "end_turn");
    drop(editor);
    let looser = "--permissions edit --reset hide --max-iterations 9 --allow-host a.invalid";
    let after = load(&session, &format!("{looser} --hide second"));
    assert_eq!((&after["permissions"], &after["max_iterations"]), (&json!("ask"), &json!(7)));
    assert_mentions(&after["hide"].to_string(), &["first", "second"]);
    assert!(!after.to_string().contains("a.invalid"), "{after}");
    assert_eq!(load(&session, "--permissions read-only")["permissions"], "read-only");
}

#[test]
fn a_stricter_mode_from_elsewhere_holds_and_is_shown() {
    let world = world();
    world.model.respond(|_| Reply::text("ok"));
    let (mut editor, session) = Editor::with_session(&world, &[]);
    for mode in ["read-only", "ask"] {
        world.resume(&session, "go").args(["--permissions", mode]).turn().succeeded();
        let update = json!({"sessionUpdate": "current_mode_update", "currentModeId": mode});
        assert_eq!(editor.turn(&session, "go", "end_turn")[0], update);
        assert_eq!(shown(&world, &session)["permissions"], mode);
        editor.call("session/set_mode", json!({"sessionId": session, "modeId": "edit"}));
    }
    assert!(editor.turn(&session, "go", "end_turn").iter().all(|it| it["currentModeId"].is_null()));
    editor.finish(0);
}

#[test]
fn the_editors_mcp_servers_are_named_as_left_out() {
    let world = world();
    world.model.respond(|_| Reply::text("ok"));
    let mut editor = Editor::start(acp(&world, Runtime::Builtin));
    let servers = json!([{"name": "tracker", "command": "/bin/true", "args": [], "env": []}]);
    let opened = editor.call("session/new", json!({"cwd": world.workdir(), "mcpServers": servers}));
    let session = opened["result"]["sessionId"].as_str().unwrap();
    let mut said = || text(&editor.turn(session, "go", "end_turn"), "agent_message");
    assert_mentions(&said(), &["without the editor's MCP servers (tracker)", "`mcp_servers`"]);
    assert_eq!(said(), "ok");
    editor.finish(0);
}

#[test]
fn a_hub_gets_a_copy_of_the_editors_folder() {
    let mut fleet = Fleet::start("");
    fleet.add("a", Runtime::Builtin, "");
    let (world, folder) = (&fleet.world, fleet.world.create_folder("../other"));
    world.write("../other/a.txt", "a\n");
    world.model.script([Reply::shell("cp a.txt b.txt"), Reply::text("ok")]);
    let mut editor = Editor::start(fleet.cavvy(["acp", "--upload"]));
    let session = editor.open(&folder);
    let updates = editor.turn(&session, "go", "end_turn");
    assert_eq!(
        cards(&updates)[1]["content"],
        json!([super::diff(&folder.join("b.txt"), None, "a\n")])
    );
    assert_mentions(&text(&updates, "agent_message"), &[&format!("`cavvy apply {session}`")]);
    let resumed = editor.call("session/resume", json!({"sessionId": session, "cwd": folder}));
    assert!(resumed["error"].is_null(), "{resumed}");
    editor.finish(0);
    fleet.cavvy(["apply", &session]).output().exited(0);
    assert_eq!(world.read("../other/b.txt").unwrap(), "a\n");
}

#[test]
fn the_command_line_can_choose_the_workdir_and_refuse_every_approval() {
    let world = world();
    let other = world.create_folder(world.home().join("other"));
    world.model.script([Reply::of([Item::write("a", "a\n")]), Reply::shell("touch b")]);
    let options = ["-C", "../other", "--permissions", "edit", "--on-ask", "deny"];
    let (mut editor, session) = Editor::with_session(&world, &options);
    let shown = cards(&editor.turn(&session, "go", "end_turn"));
    assert_eq!(shown[0]["locations"][0]["path"], json!(other.join("a")));
    assert_eq!(["a", "b"].map(|name| other.join(name).exists()), [true, false]);
    assert!(!editor.finish(0).out().contains("session/request_permission"));
}
