//! Once a limit is reached, no further model call leaves.

use cavvy_tests::fixture::{Cli, Runtime, User, World, events};
use cavvy_tests::model::{Item, Reply, Usage};
use serde_json::json;

use super::{listed, session_of};

const SUB_TASK: &str = "Count the spoons.";

/// A world whose model never stops calling tools, at a dollar a call.
fn endless(runtime: Runtime) -> World {
    let prices = format!("[prices.\"{}\"]\ninput = 9000.0\noutput = 10000.0", runtime.model_name());
    let world = World::configured(runtime, User::Unprivileged, &prices);
    let mut serial = 0..;
    world.model.respond(move |_| Reply::shell(format!("echo {}", serial.next().unwrap())));
    world
}

/// Runs a turn that has to end for this reason after this many calls, and returns its session.
#[track_caller]
fn check(world: &World, cli: Cli, stop_reason: &str, calls: usize) -> String {
    let before = world.model.requests().len();
    let turn = cli.turn().ended(stop_reason, 1);
    world.assert_no_process_left();
    assert_eq!(world.model.requests().len() - before, calls);
    assert_eq!(turn.done()["usage"]["calls"], calls);
    turn.assert_cost("cost", calls as f64);
    turn.assert_cost("session_cost", (before + calls) as f64);
    session_of(turn.done())
}

on_every_runtime!(calls_and_cost_are_limited_by_turn_and_by_session);
fn calls_and_cost_are_limited_by_turn_and_by_session(runtime: Runtime) {
    let world = endless(runtime);
    let run = world.run(runtime, "Never stop.").args(["--max-iterations", "2"]);
    let session = check(&world, run, "max_iterations", 2);
    let resume = |options: &[&str]| world.resume(&session, "Go on.").args(options);
    check(&world, resume(&["--reset", "max-iterations", "--max-cost", "2.5"]), "budget", 3);
    check(&world, resume(&["--max-session-cost", "7"]), "budget", 2);
    check(&world, resume(&[]), "budget", 0);

    // An answer on the last call that is allowed is an ordinary end.
    world.model.script([Reply::text("Enough.")]);
    resume(&["--max-session-cost", "8", "--max-iterations", "1"]).turn().succeeded();
    assert!(world.model.last_request().mentions("Never stop."));

    let unpriced = runtime.model().replace(runtime.model_name(), "homemade-1");
    for limit in ["--max-cost", "--max-session-cost"] {
        let run = world.run_model(runtime, &unpriced, "Hello.").args([limit, "1"]);
        run.refused("UNKNOWN_PRICE").mentions(&["homemade-1", "[prices."]);
    }
    resume(&["--model", &unpriced]).refused("UNKNOWN_PRICE");
    assert_eq!((listed(&world), world.model.requests().len()), (vec![session], 8));
}

// Codex is given no sub-agents.
cases!(a_limit_binds_a_sub_agent:
    opencode(Runtime::Opencode, "task", "general"),
    claude(Runtime::Claude, "Agent", "general-purpose"),
);
fn a_limit_binds_a_sub_agent(runtime: Runtime, tool: &str, kind: &str) {
    let world = endless(runtime);
    let task = json!({"description": "Count", "prompt": SUB_TASK, "subagent_type": kind});
    world.model.script([Reply::of([Item::call(tool, task)])]);
    let run = world.run(runtime, "Hand it to another.").args(["--max-iterations", "3"]);
    check(&world, run, "max_iterations", 3);
    let last = world.model.last_request();
    assert!(last.mentions(SUB_TASK) && !last.mentions("Hand it to another."));
}

#[test]
fn cache_reads_and_writes_have_their_own_prices() {
    let world = World::with(Runtime::Claude, User::Unprivileged);
    let usage =
        Usage { input: 60_000, cached: 30_000, cache_write: 20_000, output: 1000, reasoning: 0 };
    world.model.script([Reply::text("Hello.").usage(usage)]);
    let (_, done) = events(world.grpc().run(world.run_request(Runtime::Claude, "Hello.")));
    let used = done.usage.unwrap();
    assert_eq!(
        [used.input_tokens, used.cached_input_tokens, used.cache_write_tokens, used.output_tokens],
        [60_000, 30_000, 20_000, 1000]
    );
    // A million tokens cost $3 fresh, $0.30 read, $3.75 written and $15 as output.
    let expected = 0.03 + 0.009 + 0.075 + 0.015;
    assert!((done.cost.unwrap() - expected).abs() < 1e-9, "{:?}", done.cost);
}
