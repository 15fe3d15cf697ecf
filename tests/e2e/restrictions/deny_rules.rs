//! The deny rules of Claude Code's settings.

use cavvy_tests::fixture::{Cli, Fleet, Runtime, Turn, User, World};
use cavvy_tests::model::{Item, Reply};
use serde_json::json;

use super::{LOOK, project, started};

fn settings(rules: &[&str]) -> String {
    json!({"permissions": {"deny": rules}}).to_string()
}

#[track_caller]
fn commands(world: &World, cli: Cli, lines: &[&str]) -> Turn {
    world.model.script(lines.iter().copied().map(Reply::shell).chain([Reply::text("Done.")]));
    cli.turn().succeeded()
}

on_every_runtime!(the_users_and_the_repositorys_rules_are_obeyed);
fn the_users_and_the_repositorys_rules_are_obeyed(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    world
        .shell("echo NAME=plum > .env.local; echo NAME=pear > notes.txt; echo NAME=fig > open.txt");
    let hook = json!([{"hooks": [{"type": "command", "command": "touch hooked"}]}]);
    let shared = json!({
        "permissions": {"deny": ["Read(./.env.local)", "Read(./notes.txt)"], "allow": ["Bash"]},
        "hooks": {"SessionStart": hook, "PreToolUse": hook},
    });
    world.write(".claude/settings.json", shared.to_string());
    world.write(".claude/settings.local.json", settings(&["Edit(docs/**)"]));
    world.write("../.claude/settings.json", settings(&["Bash(mkdir:*)"]));
    let path = |name: &str| world.workdir().join(name).display().to_string();
    world.model.script([
        Reply::shell("grep -rs NAME= . ; true"),
        Reply::shell("true && mkdir made"),
        Reply::of([Item::write(&path("docs/new"), "x\n")]),
        Reply::of([Item::write(&path("new"), "x\n")]),
        Reply::text("Done."),
    ]);
    let turn = world.run(runtime, "Go.").turn().succeeded();
    assert_eq!(
        (turn.files(), world.shell("ls -d made || true")),
        (vec!["created new".into()], "".into())
    );
    let told = world.model.last_request().tool_results().concat();
    assert!(told.contains("=fig") && !told.contains("=plum") && !told.contains("=pear"), "{told}");
    assert!(told.contains("deny Bash(mkdir:*)") && told.contains("deny Edit(docs/**)"), "{told}");
}

#[test]
fn an_agent_cannot_lift_a_rule_and_a_broken_file_is_reported() {
    let world = started("");
    let file = world.write(".claude/settings.json", settings(&["Read(a.txt)", "Bash(touch *)"]));
    let run = || world.run(Runtime::Builtin, "Go.");
    let first = commands(&world, run(), &["echo {} > .claude/settings.json"]);
    let next = |flags: &[&str]| {
        let turn =
            commands(&world, world.resume(first.session(), "On.").args(flags), &["touch x", LOOK]);
        (turn.tool_output().contains("abcde"), turn.files())
    };
    assert_eq!(next(&[]), (false, vec![]));
    assert_eq!(
        next(&["--reset", "deny-rules", "--reset", "hide"]),
        (true, vec!["created x".into()])
    );

    for (text, said) in [
        (r#"{"permissions": {"deny": ["Bash",]}}"#, "line 1"),
        (r#"{"permissions": {"deny": "Bash"}}"#, "belong in"),
        (&settings(&["Bash(git push"]), "Tool(pattern)"),
    ] {
        world.write(&file, text);
        run().refused("INVALID_POLICY").mentions(&[".claude/settings.json", said]);
    }
    world.write(&file, format!("\u{feff}{}\r\n", settings(&["Bash"])));
    assert_eq!(commands(&world, run(), &["mkdir y"]).notices("policy_denied").len(), 1);
    world.exec("true").turn().succeeded();
}

#[test]
fn the_top_folders_rules_bind_a_subfolder_and_builds_keep_their_files() {
    let world = started("");
    world.shell("cd plans; mkdir -p node_modules/tokens; printf m > node_modules/tokens/a; printf t > token");
    let rules = ["Read(./plans/e.txt)", "Read(node_modules/**)", "Read(**/*token*)"];
    world.write(".claude/settings.json", settings(&rules));
    world.commit_all();
    let run = world.run(Runtime::Builtin, "Go.").args(["-C", "plans"]);
    let turn = commands(
        &world,
        run,
        &["sort e.txt; sort token; sort node_modules/tokens/a", "cat node_modules/tokens/a"],
    );
    let lines: Vec<_> =
        turn.tool_output().lines().filter(|it| it.len() == 1).map(String::from).collect();
    assert_eq!((lines, turn.notices("policy_denied").len()), (vec!["m".into()], 1));
}

#[test]
fn a_client_brings_its_rules_to_a_hub() {
    let mut fleet = Fleet::start("");
    fleet.add("a", Runtime::Builtin, "");
    let world = &fleet.world;
    project(world);
    world.write(".gitignore", ".claude/");
    world.write(".claude/settings.local.json", settings(&["Read(a.txt)"]));
    world.write("../.claude/settings.json", settings(&["Read(b.txt)"]));
    let run = fleet.run("Go.").args(["--upload", "--harness", "builtin"]);
    let turn = commands(world, run, &["for n in a b c; do cat $n.txt 2>/dev/null; done"]);
    assert_eq!(turn.tool_output().trim(), "c");

    world.shell("printf f > plans/f.txt");
    world.write(".claude/settings.json", settings(&["Read(./plans/e.txt)"]));
    world.commit_all();
    let run = fleet.run("Go.").args(["--upload", "--harness", "builtin", "-C", "plans"]);
    let turn = commands(world, run, &["for n in e f; do cat $n.txt 2>/dev/null; done"]);
    assert_eq!(turn.tool_output().trim(), "f");
}
