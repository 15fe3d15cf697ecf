//! A runtime or a provider that fails ends the turn with one `done` that carries the cause.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cavvy_tests::fixture::process_table::{Sleeper, peak_memory};
use cavvy_tests::fixture::{KEY, Runtime, Turn, User, World};
use cavvy_tests::model::{HttpError, Item, Reply};

use crate::probes::python;

/// A daemon that kept what these runtimes print would pass this within a second.
const MEMORY_BOUND: u64 = 256 << 20;

/// Only the tests of this limit have it, since a busy machine can keep any runtime silent for seconds.
const SHORT_STALL: &str = "[limits]\nstall = \"6s\"\n";

/// Just enough of `codex app-server` to give an answer. It never ends the turn.
const ANSWER: &str = r#"
import json
def send(**message):
    print(json.dumps(message), flush=True)
turn = {"id": "U", "status": "inProgress"}
for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        send(id=request["id"], result={"thread": {"id": "T"}, "turn": turn})
    if request.get("method") == "turn/start":
        break
ids = {"threadId": "T", "turnId": "U"}
send(method="turn/started", params={"threadId": "T", "turn": turn})
send(method="item/agentMessage/delta", params={**ids, "itemId": "m", "delta": "The answer."})
item = {"type": "agentMessage", "id": "m", "text": "The answer."}
send(method="item/completed", params={**ids, "item": item})
"#;

/// Runs a shell script in place of codex, for faults that the real one cannot be made to show.
fn fake_runtime(script: &str, cause: &[&str]) -> Turn {
    configured_fake_runtime("", script, cause)
}

fn hanging_runtime(script: &str) -> Turn {
    configured_fake_runtime(SHORT_STALL, script, &["did nothing for 6s"])
}

fn configured_fake_runtime(config: &str, script: &str, cause: &[&str]) -> Turn {
    let mut world = World::new(User::Unprivileged);
    let sleeper = Sleeper::unique();
    let body = format!("{} >/dev/null\ntouch began\n{script}", sleeper.detached());
    let program = world.write_script(world.root().join("fake/codex"), &body);
    world.configure(&format!("[harnesses.codex]\ncommand = {program:?}\n{config}"));
    world.start();

    let turn = world.run(Runtime::Codex, "Hello.").turn().failed_with(cause);
    assert!(world.read("began").is_some());
    assert_eq!(sleeper.pid(), None);
    world.assert_no_process_left();
    let peak = peak_memory(world.daemon().pid());
    assert!(peak < MEMORY_BOUND, "the daemon grew to {peak} bytes");
    world.exec("true").turn().succeeded();
    turn
}

#[test]
fn a_runtime_that_crashes_at_its_start() {
    fake_runtime("echo 'the disk is on fire' >&2; exit 42", &["42", "the disk is on fire"]);
}

#[test]
fn a_runtime_that_crashes_in_the_turn_after_a_flood_on_stderr() {
    let flood = "head -c 300000000 /dev/zero | tr '\\0' x >&2";
    let script = format!("{}\n{flood}\necho 'last words' >&2; exit 43", python(ANSWER));
    fake_runtime(&script, &["43", "last words"]);
}

#[test]
fn a_runtime_that_hangs_at_its_start() {
    hanging_runtime("sleep 200");
}

#[test]
fn a_runtime_that_hangs_after_answering() {
    let turn = hanging_runtime(&format!("{}\nsleep 200", python(ANSWER)));
    assert_eq!(turn.joined("text", "delta"), "The answer.");
}

#[test]
fn a_runtime_that_prints_garbage() {
    fake_runtime("timeout 200 yes 'utter nonsense'", &["utter nonsense"]);
}

#[test]
fn a_runtime_that_prints_an_endless_line() {
    fake_runtime("timeout 200 tr '\\0' x < /dev/zero", &["line"]);
}

#[test]
fn a_slow_tool_or_model_is_not_a_hang() {
    let world = World::configured(Runtime::Codex, User::Unprivileged, SHORT_STALL);
    let slow = Reply::of([Item::Pause(7000), Item::text("Finally.")]);
    world.model.script([Reply::shell("sleep 7"), slow]);
    assert_eq!(world.run(Runtime::Codex, "Wait.").turn().succeeded().done()["text"], "Finally.");
}

on_every_runtime!(a_failing_provider_ends_the_turn_and_the_session_goes_on);
fn a_failing_provider_ends_the_turn_and_the_session_goes_on(runtime: Runtime) {
    let world = World::configured(runtime, User::Unprivileged, "[limits]\nretries = 2\n");
    world.model.script([Reply::text("All is well.")]);
    let first = world.run(runtime, "Hello.").args(["--keep"]).turn().succeeded();
    // Answers every call of one turn alike, and counts the calls.
    let always = |reply: Reply| {
        let before = world.model.requests().len();
        world.model.respond(move |_| reply.clone());
        let turn = world.resume(first.session(), "Again.").args(["--keep"]).turn();
        (turn, world.model.requests().len() - before)
    };

    let (turn, calls) = always(Reply::error(401, format!("Incorrect API key provided: {KEY}")));
    let turn = turn.failed_with(&["401", "Incorrect API key provided: [key]"]);
    assert_eq!((calls, turn.notices("retry").len()), (1, 0));
    assert_eq!(turn.done()["usage"]["calls"], 0);

    let (turn, calls) = always(Reply::error(429, "Rate limit reached").retry_after(0));
    let turn = turn.failed_with(&["429", "Rate limit reached"]);
    assert_eq!((calls, turn.notices("retry").len()), (3, 2));

    for ending in [Item::Cut, Item::End] {
        let (turn, calls) = always(Reply::of([Item::text("Half an ans"), ending]));
        turn.failed_with(&["stream"]);
        assert_eq!(calls, 3);
    }

    let fail = |status, message: &str| Item::Fail(HttpError { status, message: message.into() });
    let (turn, calls) = always(Reply::of([Item::text("Half an ans"), fail(529, "Overloaded")]));
    turn.failed_with(&["Overloaded", "3 tries"]);
    assert_eq!(calls, 3);

    let (turn, calls) = always(Reply::of([Item::text("Half an ans"), fail(401, "Revoked")]));
    turn.failed_with(&["Revoked"]);
    assert_eq!(calls, 1);

    world.model.script([Reply::of([fail(429, "Please try again in 20ms.")])]);
    let (turn, calls) = always(Reply::text("Later."));
    let turn = turn.succeeded();
    assert_eq!((calls, turn.notices("retry").len()), (2, 1));
    assert_eq!(turn.joined("text", "delta"), "Later.");

    world.model.script([Reply::error(503, "Overloaded").retry_after(0)]);
    let (turn, calls) = always(Reply::text("Back again."));
    let turn = turn.succeeded();
    assert_eq!((calls, turn.notices("retry").len()), (2, 1));
    assert_eq!(turn.joined("text", "delta"), "Back again.");
    assert_eq!(turn.done()["usage"]["calls"], 1);
}

#[test]
fn retry_after_is_honoured_up_to_the_limit_on_waiting() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    let times = Arc::new(Mutex::new(Vec::new()));
    let seen = times.clone();
    let mut replies =
        [Reply::error(429, "Slow down").retry_after(2), Reply::text("ok")].into_iter();
    world.model.respond(move |_| {
        seen.lock().unwrap().push(Instant::now());
        replies
            .next()
            .unwrap_or_else(|| Reply::error(429, "Come back tomorrow").retry_after(86_400))
    });

    let turn = world.run(Runtime::Codex, "Hello.").turn().succeeded();
    assert!(matches!(turn.notices("retry")[..], [notice] if notice.contains("429")));
    let times = times.lock().unwrap().clone();
    assert!(times[1] - times[0] >= Duration::from_secs(2));

    world.run(Runtime::Codex, "Hello.").turn().failed_with(&["429", "Come back tomorrow"]);
    assert_eq!(world.model.requests().len(), 3);
}
