//! Turns wait their place, and run once however often they are asked for.

use cavvy_proto::v1::{
    CloseSessionRequest, CreateSessionRequest, Follow, Reason, SendTurnRequest, SessionState,
    StopReason,
};
use cavvy_tests::block_on;
use cavvy_tests::fixture::{Runtime, User, World};
use cavvy_tests::model::{Item, Reply};
use futures_util::future::try_join_all;
use rustix::process::Signal;
use serde_json::json;

use super::{
    answer, attach, done, hold, journal, listed, logged, read_all, reason, release, session_of,
    show, wait_for_state,
};

on_every_runtime!(an_open_session_takes_its_prompts_in_order_and_each_once);
fn an_open_session_takes_its_prompts_in_order_and_each_once(runtime: Runtime) {
    let mut world = World::with(runtime, User::Unprivileged);
    let mut client = world.grpc();
    let create = CreateSessionRequest {
        options: world.run_request(runtime, "").options,
        caller: Some(world.caller()),
        idempotency_key: "open".to_owned(),
        source: None,
    };
    let session = block_on(client.create_session(create.clone())).unwrap().into_inner().id;
    assert_eq!(block_on(client.create_session(create)).unwrap().into_inner().id, session);
    let follower = attach(&world, &session, 0, Follow::Session);
    let send = |prompt: &str, key: &str| SendTurnRequest {
        session: session.clone(),
        prompt: prompt.to_owned(),
        idempotency_key: key.to_owned(),
        ..Default::default()
    };

    let slow = Reply::of([Item::gate("all sent"), Item::text("One.")]);
    world.model.script([slow, Reply::text("Two."), Reply::text("Three.")]);
    for (prompt, turn) in [("The first.", 1), ("The second.", 2), ("The third.", 3)] {
        let repeats = (0..4).map(|_| {
            let (mut client, request) = (client.clone(), send(prompt, prompt));
            async move { client.send_turn(request).await.map(|sent| sent.into_inner().turn) }
        });
        assert_eq!(block_on(try_join_all(repeats)).unwrap(), [turn; 4]);
        world.model.wait_at("all sent");
    }
    let conflict = send("Something else.", "The first.");
    assert_eq!(reason(client.send_turn(conflict.clone())), Reason::IdempotencyConflict);
    assert_eq!(world.model.requests().len(), 1);
    world.model.release("all sent");

    wait_for_state(&world, &session, "warm");
    let close = CloseSessionRequest { session: session.clone() };
    let closed = block_on(client.close_session(close)).unwrap().into_inner();
    assert_eq!((closed.state(), closed.turns), (SessionState::Closed, 3));
    world.assert_no_process_left();
    let events = read_all(follower);
    let ends = events.iter().filter_map(done).map(|done| (done.stop_reason(), &*done.text));
    assert_eq!(ends.collect::<Vec<_>>(), ["One.", "Two.", "Three."].map(|t| (StopReason::Done, t)));
    let requests = world.model.requests();
    assert!(requests[1].mentions("One.") && !requests[1].mentions("The third."));

    world.stop(Signal::KILL);
    world.start();
    let mut client = world.grpc();
    let repeat = block_on(client.send_turn(send("The second.", "The second."))).unwrap();
    assert_eq!(repeat.into_inner().turn, 2);
    assert_eq!(reason(client.send_turn(conflict)), Reason::IdempotencyConflict);
    assert_eq!(journal(&world, &session), events);
    assert_eq!(world.model.requests().len(), 3);
}

#[test]
fn a_repeated_key_shows_the_same_turn_and_runs_nothing() {
    let mut world = World::started(User::Unprivileged);
    let keyed = |world: &World, script| world.exec(script).option("--idempotency-key", "k");
    let script = "echo ran >> count; echo said";
    let racers = [(); 6].map(|()| keyed(&world, script).live());
    let [first, others @ ..] = racers.map(|live| live.finish().succeeded().events);
    assert!(others.iter().all(|events| *events == first), "{first:?} {others:?}");

    world.stop(Signal::KILL);
    world.start();
    assert_eq!(keyed(&world, script).turn().succeeded().events, first);
    keyed(&world, "echo other >> count").refused("IDEMPOTENCY_CONFLICT");
    assert_eq!(world.read("count").as_deref(), Some("ran\n"));
    assert_eq!(listed(&world), [session_of(&first[0])]);
}

#[test]
fn past_max_running_turns_wait_in_a_bounded_queue() {
    let mut world = World::new(User::Unprivileged);
    world.configure("[host]\nmax_running = 1\n[limits]\nmax_queued = 2\n");
    world.start();
    let (running, _) = hold(&world, "running");
    let queue = |name: &str| {
        let mut live = world.exec(&format!("echo {name} >> order")).live();
        let notice = live.next("notice");
        assert_eq!(notice["code"], "queued");
        (live, session_of(&notice))
    };
    let (mut cancelled, first) = (queue("cancelled"), queue("first"));
    assert_eq!(show(&world, &first.1)["state"], "queued");
    world.exec("echo refused >> order").refused("QUEUE_FULL").mentions(&["max_queued"]);
    assert_eq!(listed(&world).len(), 3);

    assert_eq!(answer(world.cavvy(["cancel", &cancelled.1]))["ended"], json!([1]));
    assert_eq!(cancelled.0.next("done")["stop_reason"], "cancelled");
    let second = queue("second");
    assert_eq!(world.read("order"), None);

    release(&world, "running");
    running.finish().succeeded();
    for (mut live, session) in [first, second] {
        assert_eq!(live.next("done")["exit_code"], 0);
        journal(&world, &session);
    }
    assert_eq!(world.read("order").as_deref(), Some("first\nsecond\n"));
}

#[test]
fn a_turn_behind_another_can_be_withdrawn() {
    let world = World::started(User::Unprivileged);
    let (running, session) = hold(&world, "running");
    for (name, turn) in [("withdrawn", 2), ("kept", 3)] {
        let behind = world.exec(&format!("touch {name}")).option("--session", &session);
        let queued = answer(behind.args(["--detach"]));
        assert_eq!(queued, json!({"type": "queued", "session": session, "turn": turn}));
    }
    let cancelled = answer(world.cavvy(["cancel", &session, "--turn", "2"]));
    assert_eq!([&cancelled["ended"], &cancelled["withdrawn"]], [&json!([]), &json!([2])]);

    release(&world, "running");
    running.finish().succeeded();
    wait_for_state(&world, &session, "closed");
    assert_eq!(logged(&world, &session, 2).done()["stop_reason"], "cancelled");
    assert_eq!(logged(&world, &session, 3).files(), ["created kept"]);
    assert_eq!(world.read("withdrawn"), None);
}
