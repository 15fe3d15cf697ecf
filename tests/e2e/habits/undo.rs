//! Which turn an undo takes back when it names none.

use cavvy_tests::fixture::{User, World, eventually};
use rustix::process::Signal;

/// Runs each script as a turn of one session, and gives its id.
fn session(world: &World, options: &[&str], scripts: &[&str]) -> String {
    let first = world.exec(scripts[0]).args(options).turn().succeeded();
    for script in &scripts[1..] {
        world.exec(script).args(options).option("--session", first.session()).turn().succeeded();
    }
    first.session().into()
}

/// The turn that an undo took back.
#[track_caller]
fn undo(world: &World, session: &str, options: &[&str]) -> u64 {
    let turn = world.cavvy(["undo", session]).args(options).turn().succeeded();
    turn.events[0]["undoes"].as_u64().unwrap()
}

#[test]
fn it_skips_what_changed_nothing_and_a_second_redoes() {
    let world = World::started(User::Unprivileged);
    let generated = "mkdir node_modules; touch node_modules/x";
    let session = session(&world, &[], &["echo 1 > f", "true", "echo 3 > f", generated, "cat f"]);
    assert_eq!(world.cavvy(["undo", &session, "--dry-run"]).output().exited(0).out(), "modify f\n");
    assert_eq!((undo(&world, &session, &[]), world.read("f")), (3, Some("1\n".into())));
    world.exec("true").option("--session", &session).turn().succeeded();
    assert_eq!((undo(&world, &session, &[]), world.read("f")), (6, Some("3\n".into())));
}

#[test]
fn what_a_background_process_wrote_counts_as_its_turns() {
    let world = World::started(User::Unprivileged);
    let late = "(until [ -e go ]; do sleep 0.01; done; echo 2 > late) > /dev/null 2>&1 &";
    let session = session(&world, &["--keep", "--background"], &["touch early", late]);
    world.write("go", "");
    eventually("it has written", || world.read("late").is_some_and(|text| !text.is_empty()));
    assert_eq!((undo(&world, &session, &[]), world.shell("ls")), (2, "early\ngo\n".into()));
}

#[test]
fn what_a_background_process_wrote_can_be_undone_after_a_crash() {
    let mut world = World::started(User::Unprivileged);
    world.write("mine", "only copy\n");
    let late = "(until [ -e go ]; do sleep 0.01; done; rm mine; touch done) > /dev/null 2>&1 &";
    let session = session(&world, &["--keep", "--background"], &[late]);
    world.write("go", "");
    eventually("it has written", || world.read("done").is_some());
    world.stop(Signal::KILL);
    world.start();
    undo(&world, &session, &["--force"]);
    assert_eq!([world.read("mine"), world.read("done")], [Some("only copy\n".into()), None]);
}

#[test]
fn hooks_that_a_background_process_wrote_are_named_in_the_next_turn() {
    let world = World::started(User::Unprivileged);
    let late =
        "(until [ -e go ]; do sleep 0.01; done; git init -q inner; touch done) > /dev/null 2>&1 &";
    let session = session(&world, &["--keep", "--background"], &[late]);
    world.write("go", "");
    eventually("it has written", || world.read("done").is_some());
    let next = world.exec("true").option("--session", &session).turn().succeeded();
    assert!(next.notices("git_unprotected").concat().contains("inner"), "{:?}", next.events);
}

#[test]
fn it_does_not_reach_past_a_discard() {
    let world = World::started(User::Unprivileged);
    let session = session(&world, &["--staged"], &["touch a"]);
    world.cavvy(["discard", &session]).turn().succeeded();
    world.exec("true").option("--session", &session).turn().succeeded();
    world.cavvy(["undo", &session]).refused("CHANGES_UNAVAILABLE").mentions(&["discard"]);
}

#[test]
fn an_imported_turn_is_refused_for_what_it_is() {
    let world = World::started(User::Unprivileged);
    let original = session(&world, &[], &["touch a"]);
    world.cavvy(["export", &original, "../file"]).output().exited(0);
    let copy = world.cavvy(["import", "../file"]).output().exited(0).out();
    let copy = copy.trim_end();
    world.exec("touch b").option("--session", copy).turn().succeeded();
    assert_eq!(undo(&world, copy, &[]), 2);
    world
        .cavvy(["undo", copy, "--turn", "1"])
        .refused("CHANGES_UNAVAILABLE")
        .mentions(&["turn 1", "imported"]);
}
