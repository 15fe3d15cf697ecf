//! The shipped agent files, and errors that only the daemon can find in one.

use cavvy_tests::fixture::{Cli, World, assert_mentions};
use cavvy_tests::model::{Item, Reply};
use serde_json::{Value, json};

use super::screen::Screen;
use super::{BUILTIN, world};
use crate::repository;

const EXAMPLES: [&str; 4] = ["fixer.toml", "pair.toml", "reviewer.toml", "policies/careful.toml"];

/// A repository, and beside it the examples, where the world's user can read them.
fn with_examples() -> World {
    let world = world();
    let shipped = repository().join("docs/examples/agents");
    assert_eq!(shipped.read_dir().unwrap().count(), EXAMPLES.len(), "an example has no test");
    for name in EXAMPLES {
        world.write(
            world.home().join("agents").join(name),
            std::fs::read(shipped.join(name)).unwrap(),
        );
    }
    world.write("Makefile", "test:\n\tgrep -q right answer\n");
    world.write("answer", "wrong\n");
    world.commit_all();
    world
}

fn run(world: &World, file: &str) -> Cli {
    world.cavvy(["run", "--agent", file]).args(BUILTIN).operands(["Begin."])
}

fn call(name: &str, input: Value) -> Reply {
    Reply::of([Item::call(name, input)])
}

#[test]
fn the_reviewer_reads_changes_and_flags_override_its_file() {
    let world = with_examples();
    world.write("answer", "changed\n");
    world.model.script([
        call("changes", json!({})),
        Reply::shell("touch made"),
        Reply::text("Ok."),
    ]);
    let turn = run(&world, "../agents/reviewer.toml").args(["--timeout", "2m", "--hide", "*.key"]);
    let turn = turn.turn().succeeded();
    assert_mentions(&turn.tool_output(), &["+changed", "Read-only file system"]);
    assert!(world.model.last_request().mentions("Begin with the `changes` tool"));
    let shown = world.cavvy(["show", turn.session()]).json().output().json().remove(0);
    let found = json!([turn.events[0]["name"], shown["timeout"], shown["hide"]]);
    assert_eq!(found, json!(["reviewer", 120.0, ["*.key"]]));
}

#[test]
fn the_fixer_works_until_its_check_passes_and_asks_its_reviewer() {
    let world = with_examples();
    let finish = || call("finish", json!({"status": "done", "summary": "mended"}));
    world.model.script([
        finish(),
        Reply::shell("echo right > answer"),
        call("delegate", json!({"agent": "reviewer", "task": "Review."})),
        call("changes", json!({})),
        Reply::text("No faults."),
        finish(),
    ]);
    let turn = run(&world, "../agents/fixer.toml").turn().succeeded();
    assert_eq!(turn.done()["text"], "DONE: mended");
    let requests = world.model.requests();
    assert!(requests[4].mentions("+right") && requests[5].mentions("No faults."));
    assert_eq!(world.read("answer").unwrap(), "right\n");
}

#[test]
fn the_pair_takes_notes_under_both_its_policies() {
    let world = with_examples();
    world.model.script([call("note", json!({"decision": "it's $HOME"})), Reply::shell("git push")]);
    let chat = world.cavvy_on_terminal(["chat", "--agent", "../agents/pair.toml"]).args(BUILTIN);
    let mut chat = Screen::of(chat);
    chat.ready(0);
    chat.line("-----BEGIN RSA PRIVATE KEY-----");
    chat.ready(1);
    chat.line("Decide.");
    chat.answer(1, "y");
    chat.answer(2, "n");
    chat.ready(2);
    let shown = ["pair (builtin)", "Private keys stay on this machine.", "ask_before_push"];
    assert_mentions(&chat.quit(), &shown);
    assert_eq!(world.read("decisions.jsonl").unwrap(), "{\"decision\":\"it's $HOME\"}\n");
}

#[test]
fn a_wrong_inline_policy_is_refused_with_its_line_in_the_agent_file() {
    let world = world();
    let policy = "name = 'p'\non = ['input']\n\nacton = 'ask'\n";
    for (before, line) in
        [("# An agent.\n[[policy]]", 6), ("[[agent]]\nname = 'a'\n[[agent.policy]]", 7)]
    {
        world.write("a.toml", format!("\u{feff}{before}\n{policy}").replace('\n', "\r\n"));
        let refusal = run(&world, "a.toml").refused("INVALID_POLICY");
        refusal.mentions(&[&format!("a.toml:{line}:"), "did you mean \"action\""]);
    }
}
