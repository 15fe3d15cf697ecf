//! However a turn ends, its processes end with it.

use cavvy_proto::v1::{AttachRequest, GetSessionRequest, StopReason};
use cavvy_tests::block_on;
use cavvy_tests::fixture::process_table::Sleeper;
use cavvy_tests::fixture::{Cli, Live, Runtime, User, World, events};
use cavvy_tests::model::{Item, Reply};
use rustix::process::Signal;

/// Starts a turn whose agent leaves a `setsid sleep` behind and then waits for the model.
fn leave_a_sleeper(world: &World, cli: Cli, gate: &str) -> (Live, Sleeper) {
    let sleeper = Sleeper::unique();
    let wait = Reply::of([Item::gate(gate), Item::text("It is running.")]);
    world.model.script([Reply::shell(sleeper.detached()), wait]);
    let live = cli.live();
    world.model.wait_at(gate);
    sleeper.wait_until_running();
    (live, sleeper)
}

on_every_runtime_as_both_users!(a_detached_process_ends_with_cancel_a_crash_or_the_turn);
fn a_detached_process_ends_with_cancel_a_crash_or_the_turn(runtime: Runtime, user: User) {
    let mut world = World::with(runtime, user);

    let (mut live, sleeper) = leave_a_sleeper(&world, world.run(runtime, "The first."), "cancel");
    let session = live.session();
    world.cavvy(["cancel", &session]).output().exited(0);
    assert_eq!(sleeper.pid(), None, "cancel returns once the processes are gone");
    live.finish().ended("cancelled", 1);
    world.assert_no_process_left();

    let (live, sleeper) = leave_a_sleeper(&world, world.resume(&session, "The second."), "crash");
    world.stop(Signal::KILL);
    sleeper.wait_until_gone();
    assert_ne!(live.process.finish().code, 0);
    world.start();
    let replay = AttachRequest { session: session.clone(), turn: 2, ..Default::default() };
    assert_eq!(events(world.grpc().attach(replay)).1.stop_reason(), StopReason::Interrupted);

    let (live, sleeper) = leave_a_sleeper(&world, world.resume(&session, "The third."), "end");
    world.model.release("end");
    assert_eq!(live.finish().succeeded().done()["turn"], 3);
    sleeper.wait_until_gone();
    world.assert_no_process_left();
    assert!(world.model.last_request().mentions("The first."));
}

on_every_runtime!(a_timeout_ends_the_turn_and_its_command);
fn a_timeout_ends_the_turn_and_its_command(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    // The first turn warms the runtime and its shell tool, so that the limit is not spent on them.
    world.model.script([Reply::shell("true"), Reply::text("Ready.")]);
    let first =
        world.run(runtime, "Hello.").args(["--keep", "--timeout", "80s"]).turn().succeeded();

    let (detached, running) = (Sleeper::unique(), Sleeper::unique());
    let command = format!("{}; touch began; {}", detached.detached(), running.command());
    world.model.script([Reply::shell(command)]);
    let turn = world.resume(first.session(), "Wait.").option("--timeout", "8s").turn();
    assert_eq!(turn.ended("timeout", 1).files(), ["created began"]);
    assert_eq!((detached.pid(), running.pid()), (None, None));
    world.assert_no_process_left();
}

#[test]
fn a_timeout_ends_a_wait_for_a_silent_provider() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    // The first turn warms the runtime, so that its call leaves within the limit.
    world.model.script([Reply::text("Ready."), Reply::of([Item::Stall])]);
    let first = world.run(Runtime::Codex, "Hello.").args(["--keep"]).turn().succeeded();
    world.resume(first.session(), "Wait.").option("--timeout", "4s").turn().ended("timeout", 1);
    assert_eq!(world.model.requests().len(), 2);
    world.assert_no_process_left();
}

#[test]
fn a_signal_to_the_cli_cancels_the_turn() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    for (signal, gate) in [(Signal::INT, "int"), (Signal::TERM, "term")] {
        let (live, sleeper) = leave_a_sleeper(&world, world.run(Runtime::Codex, "Wait."), gate);
        live.process.signal(signal);
        let turn = live.finish();
        assert_eq!(turn.done()["stop_reason"], "cancelled");
        assert!(if signal == Signal::INT { turn.output.code == 130 } else { turn.output.code > 0 });
        assert_eq!(sleeper.pid(), None);
    }
}

#[test]
fn ctrl_c_on_a_terminal_cancels_the_turn() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    let sleeper = Sleeper::unique();
    world.model.script([Reply::shell(sleeper.command())]);
    let run = ["run", "--harness", "codex", "--model", Runtime::Codex.model(), "Wait."];
    let mut cli = world.cavvy_on_terminal(run).spawn();
    sleeper.wait_until_running();
    cli.send("\x03");
    cli.finish().exited(130);
    assert_eq!(sleeper.pid(), None);

    let listed = world.cavvy(["ls"]).json().output().exited(0).json();
    let request = GetSessionRequest { session: listed[0]["session"].as_str().unwrap().to_owned() };
    let session = block_on(world.grpc().get_session(request)).unwrap().into_inner();
    assert_eq!(session.last_stop_reason(), StopReason::Cancelled);
}

#[test]
fn shutdown_interrupts_the_turn_and_stops_the_daemon() {
    let mut world = World::with(Runtime::Codex, User::Unprivileged);
    let (live, sleeper) = leave_a_sleeper(&world, world.run(Runtime::Codex, "Wait."), "stop");
    world.cavvy(["shutdown"]).output().exited(0);
    live.finish().ended("interrupted", 1);
    world.wait_for_exit().exited(0);
    assert_eq!(sleeper.pid(), None);
}
