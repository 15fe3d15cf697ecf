//! What a kept sandbox does between turns, and for how long it is kept.

use std::time::Duration;

use cavvy_tests::fixture::process_table::{self, Sleeper};
use cavvy_tests::fixture::{User, World, eventually};

use super::{answer, held, release, show, wait_for_state};

/// Starts a kept session that leaves a process behind.
fn keep(world: &World) -> (String, Sleeper) {
    let sleeper = Sleeper::unique();
    // A process that is paused before it has become the `sleep` could not be found.
    let script =
        format!("{}; until grep -qsx sleep /proc/[0-9]*/comm; do :; done", sleeper.detached());
    let turn = world.exec(&script).args(["--keep"]).turn().succeeded();
    (turn.session().to_owned(), sleeper)
}

#[test]
fn processes_are_paused_between_turns_unless_the_session_asks() {
    let world = World::started(User::Unprivileged);
    let leave = |name: &str| {
        let script = format!("{}; touch {name}.done", held(name));
        world.exec(&format!("setsid sh -c '{script}' >/dev/null 2>&1 &")).args(["--keep"])
    };
    let paused = leave("paused").turn().succeeded();
    let background = leave("background").args(["--background"]).turn().succeeded();

    release(&world, "paused");
    release(&world, "background");
    eventually("the background process goes on", || world.read("background.done").is_some());
    std::thread::sleep(Duration::from_millis(300));
    assert_eq!(world.read("paused.done"), None);

    let next = world.exec("until [ -e paused.done ]; do sleep 0.02; done");
    let files = next.option("--session", paused.session()).turn().succeeded().files();
    assert!(files.contains(&"created paused.done".to_owned()), "{files:?}");
    assert_eq!(answer(world.cavvy(["close", background.session()]))["state"], "closed");
    world.assert_no_process_left();
}

#[test]
fn the_longest_idle_sandbox_makes_room_and_its_session_goes_on() {
    let mut world = World::new(User::Unprivileged);
    world.configure("[limits]\nmax_warm = 2\n");
    world.start();
    let again = |session: &str| {
        world.exec("true").option("--session", session).args(["--keep"]).turn().succeeded()
    };
    let (first, second) = (keep(&world), keep(&world));
    again(&first.0);
    let third = keep(&world);

    wait_for_state(&world, &second.0, "idle");
    assert_eq!(second.1.pid(), None);
    for (session, _) in [&first, &third] {
        assert_eq!(show(&world, session)["state"], "warm");
    }
    let pid = first.1.pid().expect("a warm sandbox keeps its processes");
    assert!(process_table::is_paused(pid));

    assert_eq!(again(&second.0).done()["turn"], 2);
    wait_for_state(&world, &first.0, "idle");
    first.1.wait_until_gone();
}

#[test]
fn open_sessions_are_limited_and_close_by_themselves() {
    let mut world = World::new(User::Unprivileged);
    world.configure("[limits]\nmax_open = 1\nclose_after = \"200ms\"\n");
    world.start();
    let mut open = world.exec(&held("open")).args(["--keep"]).live();
    let session = open.session();
    world.exec("true").args(["--keep"]).refused("QUEUE_FULL").mentions(&["max_open"]);

    release(&world, "open");
    open.finish().succeeded();
    wait_for_state(&world, &session, "closed");
    world.assert_no_process_left();
    keep(&world);
}
