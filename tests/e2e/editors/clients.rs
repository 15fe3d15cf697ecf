//! Real clients go through an approval, a refusal and a resume.

use cavvy_tests::fixture::{Runtime, World, acp_python, acpx, assert_mentions, eventually, node};
use cavvy_tests::model::Reply;
use serde_json::json;

use super::world;

fn agent(world: &World) -> String {
    let (cavvy, model) = (world.binary("cavvy"), Runtime::Builtin.model());
    format!("{} acp --harness builtin --model {model} --permissions ask", cavvy.display())
}

fn scripted() -> World {
    let world = world();
    world.model.script([
        Reply::shell("touch allowed"),
        Reply::text("It is there."),
        Reply::shell("touch refused"),
    ]);
    world.model.respond(|_| Reply::text("Noted."));
    world
}

#[track_caller]
fn assert_one_conversation(world: &World) {
    assert_eq!([world.read("allowed"), world.read("refused")], [Some(String::new()), None]);
    assert!(world.model.last_request().mentions("It is there."));
    let sessions = world.cavvy(["ls"]).json().output().json();
    assert_eq!(Vec::from_iter(sessions.iter().map(|session| &session["turns"])), [3]);
}

#[test]
fn the_official_python_sdk_drives_it() {
    let world = scripted();
    let python = world.client(world.command(acp_python())).args(["-c", include_str!("client.py")]);
    let seen = python.args(agent(&world).split(' ')).output().exited(0);
    let expected = json!([
        ["asked", "touch allowed"],
        ["ended", "end_turn"],
        ["asked", "touch refused"],
        ["ended", "end_turn"],
        ["replayed", "after new_session"],
        ["replayed", "after resume_session"],
        ["ended", "end_turn"],
    ]);
    assert_eq!((json!(seen.json()), seen.err()), (expected, String::new()));
    assert_one_conversation(&world);
}

#[test]
fn acpx_drives_it() {
    let world = scripted();
    let run = |arguments: &[&str], code| {
        let cli = world.client(world.command(node().join("node"))).args([acpx()]);
        let cli = cli.option("--agent", agent(&world)).args(["--format", "json", "--ttl", "0.1"]);
        let output = cli.args(arguments).output().exited(code).out();
        // acpx keeps the agent for a moment, and the next prompt is to need a new one.
        eventually("the agent has left", || {
            world.cavvy(["ls"]).json().output().json()[0]["state"] == "closed"
        });
        output
    };
    run(&["sessions", "new"], 0);
    assert_mentions(&run(&["--approve-all", "one"], 0), &["allow_once", "It is there."]);
    assert_mentions(&run(&["--deny-all", "two"], 5), &["session/resume", "refused"]);
    assert_mentions(&run(&["--deny-all", "three"], 0), &["session/resume", "Noted."]);
    assert_one_conversation(&world);
}
