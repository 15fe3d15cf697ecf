//! A turn does not depend on its clients, and each of them gets every event.

use cavvy_proto::v1::Follow;
use cavvy_tests::block_on;
use cavvy_tests::fixture::{Runtime, User, World, assert_mentions};
use cavvy_tests::model::{Item, Reply};
use rustix::process::Signal;
use serde_json::json;

use super::{
    answer, attach, hold, journal, listed, logged, read_all, release, session_of, show,
    wait_for_state,
};

on_every_runtime!(a_turn_outlives_its_client_and_others_attach_anywhere);
fn a_turn_outlives_its_client_and_others_attach_anywhere(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let before = [Item::text("So far, so good. ".repeat(8)), Item::gate("attached")];
    let first = Reply::of(before.into_iter().chain([Item::write("late.txt", "late\n")]));
    world.model.script([first, Reply::text("All done.")]);
    let started = answer(world.run(runtime, "Take your time.").args(["--detach"]));
    assert_eq!(started["type"], "started");
    let session = session_of(&started);

    let mut leaver = world.cavvy(["attach", &session]).live();
    leaver.next("text");
    leaver.process.signal(Signal::INT);
    leaver.process.finish().exited(130);
    drop(attach(&world, &session, 0, Follow::Unspecified));
    let stored = show(&world, &session)["last_seq"].as_u64().unwrap();
    // The last of these is an event that does not exist yet.
    let streams = [0, 1, 2, stored, stored + 2]
        .map(|from| (from, attach(&world, &session, from, Follow::Unspecified)));
    let mut cli = world.cavvy(["attach", &session, "--from", "2"]).live();
    cli.next("user");
    world.model.release("attached");

    let shown = cli.process.finish().exited(0).json();
    let turn = logged(&world, &session, 1).succeeded();
    assert_eq!((&turn.events[0], &turn.events[1..]), (&started, &shown[..]));
    assert_eq!(turn.files(), ["created late.txt"]);
    let all = journal(&world, &session);
    for (from, stream) in streams {
        assert_eq!(read_all(stream), all[from.max(1) as usize - 1..], "from {from}");
    }
    for from in 1..=all.len() + 1 {
        let replay = attach(&world, &session, from as u64, Follow::Unspecified);
        assert_eq!(read_all(replay), all[from - 1..]);
    }
    assert_mentions(&world.cavvy(["log", &session]).output().exited(0).out(), &["All done."]);
    world.assert_no_process_left();
}

#[test]
fn a_client_that_stops_reading_holds_nobody_up_and_misses_nothing() {
    // Together the turns say more than the stream's window and the socket's buffers hold.
    const TURNS: usize = 8;
    let world = World::started(User::Unprivileged);
    let first = world.exec("true").args(["--keep"]).turn().succeeded();
    let session = first.session();
    let mut stalled = attach(&world, session, 0, Follow::Session);
    let read_early = block_on(stalled.message()).unwrap();

    for _ in 0..TURNS {
        let loud = world.exec("yes | head -c 1000000").option("--session", session);
        assert_eq!(loud.args(["--keep"]).output().exited(0).stdout.len(), 1_000_000);
    }
    answer(world.cavvy(["close", session]));
    let late: Vec<_> = read_early.into_iter().chain(read_all(stalled)).collect();
    assert!(late == journal(&world, session), "the late reader got {} events", late.len());
}

#[test]
fn a_command_goes_on_when_its_client_is_killed() {
    let world = World::started(User::Unprivileged);
    let (live, session) = hold(&world, "orphan");
    live.process.signal(Signal::KILL);
    live.process.finish();
    assert_eq!(answer(world.cavvy(["detach", &session]))["session"], session);
    assert_eq!(show(&world, &session)["state"], "running");

    release(&world, "orphan");
    wait_for_state(&world, &session, "closed");
    assert_eq!(logged(&world, &session, 1).succeeded().done()["exit_code"], 0);
}

#[test]
fn a_session_is_shown_closed_and_removed() {
    let mut world = World::started(User::Unprivileged);
    let (live, session) = hold(&world, "first");
    world.cavvy(["rm", &session]).refused("SESSION_BUSY");
    answer(world.cavvy(["close", &session[..6]]));
    let cancelled = live.finish().ended("cancelled", 125);
    let shown = show(&world, &session);
    assert_eq!(
        json!(["state", "turns", "last_seq", "last_stop_reason", "workdir"].map(|f| &shown[f])),
        json!(["closed", 1, cancelled.events.len(), "cancelled", world.workdir()])
    );
    let second = world.exec("echo again").option("--session", &session).turn().succeeded();
    let log = world.cavvy(["log", &session]).json().output().exited(0).json();
    assert_eq!(log, [cancelled.events, second.events].concat());
    world.cavvy(["log", &session, "--turn", "3"]).refused("SESSION_NOT_FOUND");

    let (live, busy) = hold(&world, "second");
    answer(world.cavvy(["rm", "--force", &busy]));
    assert_eq!(live.process.finish().code, 125);
    assert_eq!(listed(&world), [&*session]);
    assert_eq!(
        answer(world.cavvy(["rm", &session])),
        json!({"type": "removed", "session": session})
    );
    world.assert_no_process_left();
    world.stop(Signal::KILL);
    world.start();
    assert_eq!(listed(&world), [""; 0]);
    assert!(world.read("first").is_some() && world.read("second").is_some());
}
