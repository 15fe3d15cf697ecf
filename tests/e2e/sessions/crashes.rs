//! The daemon is killed or told to stop, and nothing that a client saw is lost.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use cavvy_proto::v1::{Event, ExecRequest, ExecStart, StopReason, exec_request};
use cavvy_tests::fixture::{Runtime, User, World, eventually};
use cavvy_tests::model::{Item, Reply, quote};
use cavvy_tests::{DEADLINE, block_on};
use futures_util::stream;
use rustix::process::Signal;
use serde_json::json;
use tonic::{Response, Status, Streaming};

use super::history::Story;
use super::{answer, done, hold, journal, logged, release, show};

const SEED: u64 = 0x5eed_ca77;
/// More than any turn here has.
const MAX_EVENTS: usize = 4096;

/// A linear congruential generator, so that every run picks the same moments.
struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) % bound
    }

    fn wait_up_to(&mut self, micros: u64) {
        std::thread::sleep(Duration::from_micros(self.below(micros)));
    }
}

fn relay(
    call: impl Future<Output = Result<Response<Streaming<Event>>, Status>>,
    seen: SyncSender<Event>,
) {
    let Ok(mut stream) = block_on(call).map(Response::into_inner) else { return };
    while let Ok(Some(event)) = block_on(stream.message()) {
        seen.send(event).expect("the test reads to the end");
    }
}

/// Kills the daemon a little after one of a turn's first `within` events, and again as it
/// recovers. Then the journal has to hold what it held before and all that the client saw.
fn kill_during<F>(world: &mut World, session: &str, dice: &mut Dice, within: u64, turn: F)
where
    F: Future<Output = Result<Response<Streaming<Event>>, Status>> + Send,
{
    let mut seen = journal(world, session);
    std::thread::scope(|scope| {
        let (sender, events) = sync_channel(MAX_EVENTS);
        scope.spawn(|| relay(turn, sender));
        seen.extend((0..dice.below(within)).map_while(|_| events.recv_timeout(DEADLINE).ok()));
        dice.wait_up_to(8000);
        world.stop(Signal::KILL);
        seen.extend(events);
    });
    let starting = world.client(world.command(world.binary("cavvyd"))).spawn();
    dice.wait_up_to(30_000);
    drop(starting);

    world.start();
    let stored = journal(world, session);
    assert_eq!(stored.get(..seen.len()), Some(&seen[..]), "an event was lost or changed");
}

fn count(events: &[Event], reason: StopReason) -> usize {
    events.iter().filter_map(done).filter(|done| done.stop_reason() == reason).count()
}

#[test]
fn a_kill_at_any_moment_of_a_command_loses_no_event_and_no_change() {
    let mut world = World::started(User::Unprivileged);
    let session = world.exec("true").turn().succeeded().session().to_owned();
    let mut dice = Dice(SEED);
    for round in 0..60 {
        let script = format!("for n in 1 2 3 4; do echo $n; : > {round}-$n; sleep 0.005; done");
        let start = ExecStart {
            command: ["sh", "-c", &script].map(String::from).into(),
            session: session.clone(),
            ..Default::default()
        };
        let request = ExecRequest { kind: Some(exec_request::Kind::Start(start)) };
        let mut client = world.grpc();
        let turn = async move { client.exec(stream::iter([request])).await };
        kill_during(&mut world, &session, &mut dice, 10, turn);
    }

    let events = journal(&world, &session);
    let (interrupted, whole) =
        (count(&events, StopReason::Interrupted), count(&events, StopReason::Done));
    assert!(interrupted > 0);
    assert_eq!(show(&world, &session)["turns"], interrupted + whole);
    let changes = events.iter().filter_map(done).flat_map(|done| &done.files);
    let mut reported: Vec<_> = changes.map(|file| file.path.as_str()).collect();
    reported.sort_unstable();
    assert_eq!(reported, world.shell("LC_ALL=C ls").lines().collect::<Vec<_>>());
}

on_every_runtime!(a_kill_at_any_moment_of_an_agent_loses_no_event_and_no_history);
fn a_kill_at_any_moment_of_an_agent_loses_no_event_and_no_history(runtime: Runtime) {
    let mut world = World::with(runtime, User::Unprivileged);
    let (story, first) = Story::begin(&world, false, |prompt| world.run(runtime, prompt));
    let session = first.session();
    let mut acts = false;
    world.model.respond(move |_| {
        acts = !acts;
        let action = acts.then(|| Item::shell("date +%N >> dates"));
        Reply::of(
            [Item::text("Working on it. ".repeat(4)), Item::Pause(5)].into_iter().chain(action),
        )
    });
    let mut dice = Dice(SEED + runtime as u64);
    // opencode takes seconds to start.
    for _ in 0..if runtime == Runtime::Opencode { 4 } else { 12 } {
        let (mut client, request) = (world.grpc(), world.resume_request(session, "Work."));
        let turn = async move { client.resume(request).await };
        kill_during(&mut world, session, &mut dice, 14, turn);
    }

    let events = journal(&world, session);
    assert!(count(&events, StopReason::Interrupted) > 0);
    assert_eq!(count(&events, StopReason::RuntimeError), 0, "{events:?}");
    story.clone().go_on(&world, "after the kills", |prompt| world.resume(session, prompt));
}

on_every_runtime!(an_interrupted_turn_keeps_its_files_its_usage_and_its_history);
fn an_interrupted_turn_keeps_its_files_its_usage_and_its_history(runtime: Runtime) {
    let prices = format!("[prices.\"{}\"]\ninput = 10.0\noutput = 100.0\n", runtime.model_name());
    let mut world = World::configured(runtime, User::Unprivileged, &prices);
    world.write("old.txt", "old\n");
    let edit = Item::shell("echo new >> old.txt; echo made-$((2 + 3)) | tee made.txt");
    let edit = Reply::of([Item::gate("queued"), edit]);
    world.model.script([edit, Reply::of([Item::text("Nearly there."), Item::Stall])]);
    let mut live = world.run(runtime, "The code word is quince.").live();
    let session = live.session();
    answer(world.resume(&session, "This one waits.").args(["--detach"]));
    world.model.release("queued");
    live.next("text");
    if runtime == Runtime::Claude {
        // Within a turn it stores its transcript a moment late. Of a result that it has not
        // stored, it tells the model that the outcome is unknown.
        let search = format!(
            "grep -rl made-5 {} || true",
            quote(world.state().join("conversations").to_str().unwrap())
        );
        eventually("the result is stored", || !world.shell(&search).is_empty());
    }
    world.stop(Signal::KILL);
    drop(live);

    world.start();
    let turn = logged(&world, &session, 1).ended("interrupted", 0);
    assert_eq!(turn.files(), ["created made.txt", "modified old.txt"]);
    assert!(turn.done()["files"][1]["diff"].as_str().unwrap().ends_with(" old\n+new\n"));
    let usage = &turn.done()["usage"];
    assert_eq!([&usage["input_tokens"], &usage["output_tokens"]], [100, 10]);
    // The call that was under way is estimated.
    let cost = turn.done()["cost"].as_f64().unwrap();
    assert!(cost > 0.002 && turn.done()["cost_estimated"] == true, "{}", turn.done());
    let waiting = logged(&world, &session, 2).ended("interrupted", 0);
    assert_eq!(waiting.joined("user", "text"), "This one waits.");

    world.model.script([Reply::text("Yes.")]);
    let next = world.resume(&session, "Are you back?").turn().succeeded();
    assert_eq!((&next.done()["turn"], next.files()), (&json!(3), vec![]));
    next.assert_cost("session_cost", cost + 0.002);
    let request = world.model.last_request();
    assert!(request.mentions("quince"), "the interrupted prompt is not in the history");
    assert!(request.tool_results().concat().contains("made-5"), "{:?}", request.tool_results());
}

#[test]
fn sigterm_lets_turns_finish_and_takes_no_more() {
    let mut world = World::new(User::Unprivileged);
    world.configure("[limits]\ndrain = \"80s\"\n");
    world.start();
    world.exec("true").args(["--keep"]).turn().succeeded();
    let (live, session) = hold(&world, "draining");
    answer(world.exec("touch behind").option("--session", &session).args(["--detach"]));
    world.daemon().signal(Signal::TERM);
    eventually("the daemon drains", || world.exec("true").output().code != 0);
    world.exec("true").refused("SHUTTING_DOWN");

    release(&world, "draining");
    live.finish().succeeded();
    world.wait_for_exit().exited(0);
    world.start();
    logged(&world, &session, 2).ended("interrupted", 0);
    assert_eq!(world.read("behind"), None);
}

#[test]
fn sigterm_interrupts_a_turn_at_the_deadline() {
    let mut world = World::new(User::Unprivileged);
    world.configure("[limits]\ndrain = \"300ms\"\n");
    world.start();
    let (live, session) = hold(&world, "endless");
    world.stop(Signal::TERM).exited(0);
    let turn = live.finish().ended("interrupted", 125);
    assert_eq!(turn.files(), ["created endless"]);
    world.start();
    assert_eq!(logged(&world, &session, 1).events, turn.events);
}
