//! `undo --to` and `cavvy rewind`.

use cavvy_tests::fixture::{Runtime, User, World};
use cavvy_tests::model::Reply;
use rustix::process::Signal;
use serde_json::json;

use super::{again, stage, undo};

#[test]
fn an_undo_to_a_turn_takes_back_all_later_ones_and_leaves_a_persons_edits() {
    let world = World::started(User::Unprivileged);
    world.shell("seq 9 > f");
    let first = world.exec("sed -i s/1/one/ f; echo a > a").turn().succeeded();
    let session = first.session();
    again(&world, session, "sed -i s/3/three/ f; mv a b");
    world.shell("sed -i s/5/mine/ f");
    again(&world, session, "sed -i s/7/seven/ f; mkdir c; echo c > c/c");
    let (files, to) = (
        || world.shell("(ls; cat f) | xargs"),
        |turn| world.cavvy(["undo", session, "--to", turn]),
    );

    let planned = to("1").args(["--dry-run"]).output().exited(0).out();
    assert_eq!(planned, "create a\ndelete b\ndelete c/c\nmodify f\n");
    let started = &to("1").turn().succeeded().events[0];
    assert_eq!(json!([started["action"], started["to"]]), json!(["undo", 1]));
    assert_eq!(files(), "a f one 2 3 4 mine 6 7 8 9\n");
    to("0").turn().succeeded();
    assert_eq!(files(), "f 1 2 3 4 mine 6 7 8 9\n");
    to("3").turn().succeeded();
    assert_eq!(files(), "b c f one 2 three 4 mine 6 seven 8 9\n");

    to("9").refused("SESSION_NOT_FOUND").mentions(&["no turn 9"]);
    world.shell("sed -i s/seven/also-mine/ f");
    to("1").refused("CONFLICT").mentions(&["also-mine"]);
}

#[test]
fn a_staged_session_goes_back_in_its_stage() {
    let world = World::started(User::Unprivileged);
    let first = stage(&world, "echo 1 > f");
    let session = first.session();
    let to = |turn| world.cavvy(["rewind", session, "--to", turn]);
    again(&world, session, "echo 2 > f; touch g");
    to("1").turn().succeeded();
    assert_eq!(world.shell("ls"), "");
    assert_eq!(world.cavvy(["apply", session]).turn().succeeded().files(), ["created f"]);
    to("2").turn().succeeded();
    assert_eq!(world.shell("grep -r ''"), "f:1\n");
    assert_eq!(again(&world, session, "ls; cat f").joined("output", "data"), "f\ng\n2\n");
    world.cavvy(["discard", session]).turn().succeeded();
    to("6").refused("CHANGES_UNAVAILABLE").mentions(&["turn 7 discarded"]);
}

#[test]
fn a_rewind_loses_nothing_of_the_later_turns() {
    let mut world = World::with(Runtime::Builtin, User::Unprivileged);
    let writes = |world: &World, text| {
        world.model.script([Reply::shell(format!("echo {text} > f")), Reply::text("Ok.")])
    };
    writes(&world, "1");
    let first = world.run(Runtime::Builtin, "First prompt.").args(["--keep"]).turn().succeeded();
    let session = first.session();
    writes(&world, "2");
    world.resume(session, "Second prompt.").args(["--keep"]).turn().succeeded();
    // The file, and which prompts the model gets.
    let state = |world: &World| {
        world.model.script([Reply::text("Ok.")]);
        let turn = world.resume(session, "Third prompt.").turn().succeeded();
        assert_eq!(turn.notices("new_conversation"), [""; 0]);
        let body = world.model.requests().pop().unwrap().body.to_string();
        assert!(!body.contains("undid"), "{body}");
        (
            world.read("f"),
            ["First", "Second", "Third"].map(|it| body.matches(&format!("{it} prompt")).count()),
        )
    };
    let rewind =
        |world: &World, turn| world.cavvy(["rewind", session, "--to", turn]).turn().succeeded();

    assert_eq!(rewind(&world, "1").events[0]["action"], "rewind");
    assert_eq!(state(&world), (Some("1\n".into()), [1, 0, 1]));
    rewind(&world, "0");
    assert_eq!(state(&world), (None, [0, 0, 1]));
    world.stop(Signal::KILL);
    world.start();
    rewind(&world, "2");
    assert_eq!(state(&world), (Some("2\n".into()), [1, 1, 1]));
    rewind(&world, "0");
    undo(&world, &first);
    assert_eq!(state(&world), (Some("2\n".into()), [1, 1, 2]));

    let bytes = "cd ~/.local/state/cavvy; find *conversations -type f -exec cat {} + | wc -c";
    let storage = world.cavvy(["storage"]).json().output().exited(0).json();
    let counted = storage[0]["conversations"].as_u64();
    assert_eq!(counted, world.shell(bytes).trim().parse().ok(), "{storage:?}");
    world.shell("rm ~/.local/state/cavvy/earlier-conversations/*/1.json");
    world
        .cavvy(["rewind", session, "--to", "1"])
        .refused("CHANGES_UNAVAILABLE")
        .mentions(&["undo --to 1"]);
    world.cavvy(["rm", session]).output().exited(0);
    assert_eq!(world.shell(bytes), "0\n");
}

#[test]
fn a_staged_rewind_to_files_that_are_gone_is_refused() {
    let world = World::started(User::Unprivileged);
    let run = |arguments: &[&str]| world.cavvy(arguments).turn().succeeded();
    let is_refused = |session, to, path| {
        let rewind = world.cavvy(["rewind", session, "--to", to]);
        rewind.refused("CHANGES_UNAVAILABLE").mentions(&[path]);
    };
    let partly = stage(&world, "echo 1 | tee a b");
    world.cavvy(["apply", partly.session()]).operands(["--", "a"]).turn().succeeded();
    run(&["discard", partly.session()]);
    is_refused(partly.session(), "2", "\"b\"");

    let policy = "[[policy]]\nname = 'p'\non = ['files']\npaths = ['no']\naction = 'deny'";
    let policy = world.write("../policy.toml", policy);
    let denied = world.exec("echo 1 > c").args(["--staged"]).option("--policy", policy);
    let denied = denied.turn().succeeded();
    again(&world, denied.session(), "touch no");
    assert_eq!(world.cavvy(["apply", denied.session()]).turn().done()["stop_reason"], "denied");
    is_refused(denied.session(), "1", "\"c\"");

    let undone = stage(&world, "echo 1 > d");
    run(&["apply", undone.session()]);
    undo(&world, &undone);
    again(&world, undone.session(), "echo 1 > e");
    run(&["apply", undone.session()]);
    is_refused(undone.session(), "1", "\"d\"");
    again(&world, undone.session(), "echo 2 > e");
    run(&["discard", undone.session()]);
    run(&["rewind", undone.session(), "--to", "5"]);
}
