//! Looking at what an agent has staged: `cavvy cat`, and commands in its session.

use cavvy_tests::fixture::{Runtime, User, assert_mentions};
use cavvy_tests::model::{Item, Reply};
use serde_json::Value;

use super::{printed, repository};

#[test]
fn a_command_runs_on_an_agents_stage_and_the_agent_gains_nothing_by_it() {
    let world = repository(User::Unprivileged);
    world.write(".claude/settings.json", r#"{"permissions": {"deny": ["Read(./denied)"]}}"#);
    world.write("denied", "the secret\n");
    let write =
        Reply::of([Item::call("write", serde_json::json!({"path": "top", "content": "staged\n"}))]);
    world.model.script([write, Reply::text("Done."), Reply::text("Still here.")]);
    let run = world.run(Runtime::Builtin, "Change top.");
    let first = run
        .args(["--staged", "--permissions", "edit", "--until", "true", "--keep"])
        .turn()
        .succeeded();
    let show =
        || world.cavvy(["show", "--json", first.session()]).output().exited(0).json().remove(0);
    let settings = |shown: Value| {
        ["harness", "model", "permissions", "until", "variables", "env"].map(|it| shown[it].clone())
    };
    let before = settings(show());

    let script = "cat top denied 2>/dev/null; echo $GIVEN | tee made; exit 3";
    let turn =
        world.exec(script).args(["--session", first.session(), "--env", "GIVEN=once"]).turn();
    assert_eq!((turn.output.code, printed(&turn)), (3, "staged\nonce\n".into()));
    assert_eq!((world.read("top").unwrap(), world.read("made")), ("one\n".into(), None));
    assert_eq!((settings(show()), &show()["state"]), (before, &"idle".into()));
    assert_mentions(
        &world.cavvy(["diff", first.session()]).output().exited(0).out(),
        &["+staged", "+once"],
    );

    world.resume(first.session(), "Go on.").turn().succeeded();
    assert!(world.model.requests().last().unwrap().mentions("Change top."));
}

#[test]
fn cat_prints_the_sessions_version_and_nothing_that_is_hidden_from_it() {
    let world = repository(User::Unprivileged);
    world.shell("echo API_KEY=sk-live-0123456789abcdefghij >.env; echo plan >plans; ln plans alias; echo out >../outside; echo kept >kept");
    let script = "printf 'a\\0\\377\\033[2J' >top; rm -r src; mkdir src; ln -s .. up; ln -s .env env; mkfifo pipe";
    let turn = world.exec(script).args(["--staged", "--hide", "plans"]).turn().succeeded();
    let cat = |path| world.cavvy(["cat", turn.session(), path]);
    assert_eq!(cat("./top").output().exited(0).stdout, b"a\0\xff\x1b[2J");
    assert_eq!(cat("kept").output().exited(0).out(), "kept\n");
    let on_terminal =
        world.cavvy_on_terminal(["cat", turn.session(), "top"]).output().exited(0).out();
    assert!(on_terminal.contains("[2J") && !on_terminal.contains("\x1b[2J"), "{on_terminal:?}");
    for (path, why) in [
        ("src/a", "no such file"),
        (".env", "hidden"),
        ("plans", "hidden"),
        ("alias", "hidden"),
        (".git/config", "git's own"),
        ("env", "symbolic link"),
        ("up/outside", "symbolic link"),
        ("../outside", "outside the session's workdir"),
        ("pipe", "not a regular file"),
        ("src", "not a regular file"),
    ] {
        let output = cat(path).output().exited(2);
        assert_eq!(output.out(), "");
        assert_mentions(&output.err(), &[why]);
    }
}
