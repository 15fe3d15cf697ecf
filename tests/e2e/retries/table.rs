//! The same faults for each runtime alone and under cavvy. With `--nocapture` it prints the table.

use std::time::{Duration, Instant};

use cavvy_tests::direct::{self, Setting};
use cavvy_tests::fixture::{Runtime, User, World};
use cavvy_tests::model::{Item, Reply, Stop, Wire};
use serde_json::json;

use super::{HALF, WHOLE, overloaded};

/// What a provider does before it gives the whole answer.
#[derive(Clone)]
struct Fault {
    name: &'static str,
    replies: Vec<Reply>,
    /// For how long after the first request the last of those replies is repeated.
    lasts: Duration,
    /// Whether cavvy has to retry it, even if the runtime alone gives up.
    passes: bool,
}

fn passing(name: &'static str, replies: impl IntoIterator<Item = Reply>) -> Fault {
    Fault { name, replies: Vec::from_iter(replies), lasts: Duration::ZERO, passes: true }
}

fn other(name: &'static str, reply: Reply) -> Fault {
    Fault { passes: false, ..passing(name, [reply]) }
}

fn quick_faults(wire: Wire) -> Vec<Fault> {
    let (thought, half) = (|| Item::reasoning("Hm.", "sealed"), || Item::text(HALF));
    let busy = |status| Reply::error(status, "Busy").retry_after(0);
    let wait = json!([{"error": {"code": 429, "details": [{"retryDelay": "1s"}]}}]);
    let first_frame = Item::Frame(json!({"error": {"code": 502, "message": "No route"}}));
    let mut faults = vec![
        passing("five statuses", [429, 500, 503, 529, 408].map(busy)),
        passing("a wait in the body", [Reply::raw_error(429, wait)]),
        passing("a numeric code in the first frame", [Reply::of([first_frame])]),
        passing("a cut before any content", [Reply::of([Item::Cut])]),
        passing("overload while it thinks", [Reply::of([thought(), overloaded()])]),
        passing("three cuts in the text", vec![Reply::of([thought(), half(), Item::Cut]); 3]),
        passing("an end without a stop reason", [Reply::of([half(), Item::End])]),
        passing("a cut after a call", [Reply::of([Item::shell("true"), Item::Cut])]),
        other("a stream with no type", Reply::text(WHOLE).header("content-type", "")),
        other("the output limit", Reply::of([thought()]).stop(Stop::Length)),
        other("one 400", Reply::error(400, "Not now")),
    ];
    if wire == Wire::Chat {
        let end = json!({"choices": [{"index": 0, "delta": {}, "finish_reason": "error"}]});
        faults
            .push(passing("an error as the stop reason", [Reply::of([half(), Item::Frame(end)])]));
    }
    faults
}

fn arm(world: &World, fault: &Fault) {
    let Fault { replies, lasts, .. } = fault.clone();
    let (last, mut replies, mut began) = (replies.last().cloned(), replies.into_iter(), None);
    world.model.respond(move |_| {
        let goes_on = began.get_or_insert_with(Instant::now).elapsed() < lasts;
        replies.next().or(last.clone().filter(|_| goes_on)).unwrap_or(Reply::text(WHOLE))
    });
}

/// Whether the runtime alone gets the whole answer after each fault.
fn alone(runtime: Runtime, faults: &[Fault]) -> Vec<bool> {
    let world = World::new(User::current());
    let (program, home, workdir) = (&runtime.program(), &world.home(), &world.workdir());
    let mut driver = None;
    let survives = |fault| {
        let setting = Setting { program, home, workdir, model: &world.model };
        let running = driver.get_or_insert_with(|| direct::start(runtime, &setting));
        arm(&world, fault);
        let survived = running.try_turn("Go.").is_ok_and(|text| text.ends_with(WHOLE));
        // A failure may leave a history that the model refuses, which would hide the next result.
        driver.take_if(|_| !survived);
        survived
    };
    faults.iter().map(survives).collect()
}

fn under_cavvy(runtime: Runtime, faults: &[Fault]) -> Vec<bool> {
    let world = World::with(runtime, User::Unprivileged);
    world.model.script([Reply::text("Ready.")]);
    let first = world.run(runtime, "Hello.").args(["--keep"]).turn().succeeded();
    let answered = || world.model.requests().len() - world.model.refusals().len();
    let survives = |fault: &Fault| {
        let before = answered();
        arm(&world, fault);
        let turn = world.resume(first.session(), "Go.").args(["--keep"]).turn();
        let survived = turn.done()["stop_reason"] == "done" && turn.done()["text"] == WHOLE;
        if fault.passes {
            let retries = answered() - before - 1;
            let found = (survived, turn.notices("retry").len());
            assert_eq!(found, (true, retries), "{}\n{}", fault.name, turn.output.report());
        }
        survived
    };
    faults.iter().map(survives).collect()
}

fn compare(runtime: Runtime, faults: &[Fault]) {
    let (alone, under) = std::thread::scope(|threads| {
        let alone = threads.spawn(|| alone(runtime, faults));
        let under = under_cavvy(runtime, faults);
        (alone.join().unwrap(), under)
    });
    for ((fault, alone), under) in faults.iter().zip(alone).zip(under) {
        println!("{:9} {:36} alone: {alone:5}  under cavvy: {under}", runtime.name(), fault.name);
        assert!(under || !alone, "{}", fault.name);
    }
}

#[test]
fn the_built_in_agent_survives_every_fault_that_passes() {
    under_cavvy(Runtime::Builtin, &quick_faults(Wire::Chat));
}

on_every_installed_runtime!(cavvy_survives_what_the_runtime_survives);
fn cavvy_survives_what_the_runtime_survives(runtime: Runtime) {
    compare(runtime, &quick_faults(runtime.wire()));
}

#[test]
#[ignore = "it waits for over a minute"]
fn cavvy_survives_the_outages_that_the_runtimes_survive() {
    let outage = |name, status, seconds| Fault {
        lasts: Duration::from_secs(seconds),
        ..passing(name, [Reply::error(status, "Busy")])
    };
    let faults = [
        outage("503 for 20 s", 503, 20),
        outage("529 for 50 s", 529, 50),
        passing("a wait of 61 s", [Reply::error(429, "Slow down").retry_after(61)]),
    ];
    std::thread::scope(|threads| {
        for runtime in Runtime::ALL {
            for fault in faults.chunks(1) {
                threads.spawn(move || compare(runtime, fault));
            }
        }
    });
}
