//! Which turn an undo takes back when it names none.

use cavvy_tests::fixture::{User, World, eventually};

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
fn repeated_undos_walk_back_over_what_changed_nothing() {
    let world = World::started(User::Unprivileged);
    let generated = "mkdir node_modules; touch node_modules/x";
    let session = session(&world, &[], &["echo 1 > f", "true", "echo 3 > f", generated, "cat f"]);
    assert_eq!(world.cavvy(["undo", &session, "--dry-run"]).output().exited(0).out(), "modify f\n");
    assert_eq!((undo(&world, &session, &[]), world.read("f")), (3, Some("1\n".into())));
    assert_eq!((undo(&world, &session, &[]), world.read("f")), (1, None));
    world.cavvy(["undo", &session]).refused("CHANGES_UNAVAILABLE").mentions(&["--turn 7"]);

    // What is redone can be undone again, the latest first.
    undo(&world, &session, &["--turn", "7"]);
    undo(&world, &session, &["--turn", "6"]);
    assert_eq!(world.read("f").unwrap(), "3\n");
    assert_eq!([(); 2].map(|()| undo(&world, &session, &[])), [3, 1]);
    assert_eq!(world.read("f"), None);
}

#[test]
fn a_turn_that_was_undone_by_its_number_is_skipped() {
    let world = World::started(User::Unprivileged);
    let session = session(&world, &[], &["touch a", "touch b", "touch c"]);
    undo(&world, &session, &["--turn", "2"]);
    assert_eq!([(); 2].map(|()| undo(&world, &session, &[])), [3, 1]);
    assert_eq!(world.shell("ls"), "");
}

#[test]
fn what_a_background_process_wrote_counts_as_its_turns() {
    let world = World::started(User::Unprivileged);
    let late = "(until [ -e go ]; do sleep 0.01; done; echo 2 > late) > /dev/null 2>&1 &";
    let session = session(&world, &["--keep", "--background"], &["touch early", late]);
    world.write("go", "");
    eventually("it has written", || world.read("late").is_some_and(|text| !text.is_empty()));
    assert_eq!((undo(&world, &session, &[]), world.shell("ls")), (2, "early\ngo\n".into()));
    assert_eq!((undo(&world, &session, &[]), world.shell("ls")), (1, "go\n".into()));
}

#[test]
fn in_a_staged_session_it_walks_back_through_the_stage_and_then_the_applies() {
    let world = World::started(User::Unprivileged);
    let session = session(&world, &["--staged"], &["touch a"]);
    let next = |script| world.exec(script).option("--session", &session).turn().succeeded();
    for script in ["touch b", "touch c"] {
        world.cavvy(["apply", &session]).turn().succeeded();
        next(script);
    }
    assert_eq!([(); 3].map(|()| undo(&world, &session, &[])), [5, 4, 2]);
    assert_eq!(next("ls").joined("output", "data"), "");
    next("touch d");
    world.cavvy(["discard", &session]).turn().succeeded();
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
    world.cavvy(["undo", copy]).refused("CHANGES_UNAVAILABLE").mentions(&["turn 1", "imported"]);
}
