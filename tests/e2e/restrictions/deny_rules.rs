//! The deny rules of Claude Code's settings.

use cavvy_tests::fixture::{Cli, Fleet, Runtime, Turn, User, World, assert_mentions};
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
    world.shell(
        "echo API_KEY=plum > .env.local; echo NAME=pear > notes.txt; echo NAME=fig > open.txt",
    );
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
        Reply::shell("grep -rs -e NAME= -e KEY= . ; true"),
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
fn a_line_that_may_run_more_than_it_shows_never_ends_the_turn() {
    let world = started("");
    world.write(".claude/settings.json", settings(&["Bash(mkdir:*)", "Edit(a.txt)"]));
    let lines = [
        "c=mkdir; $c made",
        "c=rm; $c a.txt",
        "c=touch; $c one",
        "eval \"$(echo touch two)\"",
        "${NOTHING:-rm} b.txt",
    ];
    let turn = commands(&world, world.run(Runtime::Builtin, "Go."), &lines);
    assert_eq!(turn.files(), ["deleted b.txt", "created one", "created two"]);
    assert_eq!(turn.notices("policy_denied").len(), 2);
}

#[test]
fn read_rules_leave_programs_their_env_files_and_git_its_own() {
    let world = started("");
    let rules = ["Read(./.env)", "Read(./.env.*)", "Read(plans/**)", "Read(notes)"];
    world.write(".claude/settings.json", settings(&rules));
    world.write(".env.example", "API_KEY=example\n");
    world.write("app", "");
    world.commit_all();
    world.shell(
        "git config --global user.name A; git config --global user.email a@example.com
        echo .env.test > .git/info/exclude; echo PORT=8080 > .env.test
        printf 'PORT=3000\\nAPI_KEY=plum-0123456789\\n' > .env; echo pear | tee notes plans/new",
    );
    let run = || world.run(Runtime::Builtin, "Go.").args(["--git", "write", "--show", ".env"]);
    world
        .write("app", "for f in .env .env.example .env.test notes plans/*; do sort $f; done; true");
    let check = |turn: &Turn| {
        let seen = turn.tool_output();
        assert_mentions(
            &seen,
            &["PORT=3000", "KEY=hidden-by", "KEY=example", "PORT=8080", "\ne\n"],
        );
        assert!(!seen.contains("plum") && !seen.contains("pear"), "{seen}");
    };
    let lines = ["sh app", "cat .env.example", "git add -A && git commit -qm All"];
    let turn = commands(&world, run(), &lines);
    check(&turn);
    let count = |code| turn.notices(code).len();
    assert_eq!((count("policy_denied"), count("hidden_in_git")), (1, 0));
    assert_eq!(world.shell("git show --name-status --format=%s"), "All\n\nM\tapp\n");

    // An entry in the index uncovers only a file whose contents git has.
    let plant = "for f in notes plans/new; do
        git update-index --add --cacheinfo 100644,$(git rev-parse HEAD:a.txt),$f; done";
    commands(&world, run(), &[plant]);
    assert_mentions(&world.shell("git ls-files"), &["notes", "plans/new"]);
    check(&commands(&world, run(), &["sh app"]));
    world.shell("git add notes");
    assert_mentions(&commands(&world, run(), &["sh app"]).tool_output(), &["pear"]);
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
    assert_eq!(next(&["--reset", "hide"]), (false, vec![]));
    assert_eq!(next(&["--reset", "deny-rules"]), (true, vec!["created x".into()]));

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
    world.write(".gitignore", "plans/");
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
fn a_rule_against_all_that_is_above_leaves_the_workdir_alone() {
    let world = started("");
    world.write(".claude/settings.json", settings(&["Read(../**)", "Edit(../*)"]));
    world.commit_all();
    for (folder, file, text) in [(".", "a.txt", "a"), ("plans", "e.txt", "e")] {
        let run = world.run(Runtime::Builtin, "Go.").args(["-C", folder]);
        let turn = commands(&world, run, &[&format!("cat {file} > copy"), "cat ../other"]);
        assert_eq!(world.read(format!("{folder}/copy")).as_deref(), Some(text));
        assert_eq!(turn.notices("policy_denied").len(), 1);
    }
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

#[test]
fn a_rule_against_dotfiles_leaves_git_working() {
    for rule in ["Read(**/.*)", "Read(./.*)"] {
        let world = World::with(Runtime::Builtin, User::Unprivileged);
        world.write(".claude/settings.json", settings(&[rule, "Read(/tmp/**)"]));
        world.write("notes", "open\n");
        world.commit_all();
        world.write(".diary", "tell-tale\n");
        let lines = ["git ls-files", "grep -rs tell- ."];
        let turn = commands(&world, world.run(Runtime::Builtin, "Look."), &lines);
        assert_mentions(&turn.tool_output(), &["notes\n"]);
        assert!(!turn.tool_output().contains("tell-tale"), "{rule}");
        assert_eq!(turn.notices("hidden_nothing"), [""; 0]);
    }
}
