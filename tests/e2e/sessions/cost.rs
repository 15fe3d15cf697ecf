//! What has been spent is shown, also in the middle of a turn and where the provider did not say.

use cavvy_tests::fixture::{Cli, Runtime, User, World, assert_mentions};
use cavvy_tests::model::{Item, Reply, Usage};
use serde_json::{Value, json};

/// A whole call costs a dollar, and a token of output ten cents.
fn priced(runtime: Runtime) -> World {
    let prices = format!("[prices.\"{}\"]\ninput = 0.0\noutput = 100000.0", runtime.model_name());
    World::configured(runtime, User::Unprivileged, &prices)
}

fn cost(object: &Value) -> (f64, bool) {
    let cents = (object["cost"].as_f64().unwrap() * 100.0).round();
    (cents / 100.0, object["cost_estimated"].as_bool().unwrap())
}

fn listed(cli: Cli) -> (f64, bool) {
    cost(&cli.json().output().exited(0).json()[0])
}

#[test]
fn show_and_ls_have_the_cost_of_a_running_turn() {
    let world = priced(Runtime::Builtin);
    world.model.script([Reply::text("One.")]);
    let first = world.run(Runtime::Builtin, "Go.").turn().succeeded();
    let session = first.session();
    world.model.script([
        Reply::shell("true"),
        Reply::shell("false"),
        Reply::of([Item::text("Nearly."), Item::gate("held")]),
    ]);
    let live = world.resume(session, "Go on.").live();
    world.model.wait_at("held");
    for command in [&["show", session][..], &["ls"]] {
        assert_eq!(listed(world.cavvy(command)), (3.0, false));
        let text = world.cavvy(command).output().exited(0).out();
        assert!(text.contains("$3.00") && !text.contains("estimated"), "{text}");
    }
    world.model.release("held");
    assert_eq!(cost(live.finish().succeeded().done()), (3.0, false));
    assert_eq!(listed(world.cavvy(["show", session])), (4.0, false));
}

on_every_runtime!(a_stream_that_breaks_before_its_usage_has_a_marked_estimate);
fn a_stream_that_breaks_before_its_usage_has_a_marked_estimate(runtime: Runtime) {
    let mut world = priced(runtime);
    world.model.script([Reply::of([Item::text("word".repeat(100)), Item::End])]);
    let cut = world.run(runtime, "Go.").turn().ended("runtime_error", 1);
    let session = cut.session();
    assert_eq!(cost(cut.done()), (10.0, true));
    assert_mentions(&world.cavvy(["log", session]).output().err(), &["$10.00 estimated"]);

    world.stop(rustix::process::Signal::TERM);
    world.start();
    world.model.script([Reply::text("Whole.")]);
    let whole = world.resume(session, "Again.").turn().succeeded();
    assert_eq!(cost(whole.done()), (1.0, false));
    assert_eq!(whole.done()["session_cost_estimated"], json!(true));
    for command in [&["show", session][..], &["ls"]] {
        assert_eq!(listed(world.cavvy(command)), (11.0, true));
        assert_mentions(&world.cavvy(command).output().out(), &["$11.00 estimated"]);
    }
}

#[test]
fn a_usage_of_zeros_is_estimated() {
    let world = priced(Runtime::Builtin);
    let zeros = Usage { input: 0, output: 0, ..Usage::default() };
    world.model.script([Reply::text("word".repeat(100)).usage(zeros)]);
    let turn = world.run(Runtime::Builtin, "Go.").turn().succeeded();
    assert_eq!(cost(turn.done()), (10.0, true));
}

#[test]
fn a_cancelled_call_is_estimated_and_a_rejected_one_is_free() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    world.model.script([Reply::of([Item::text("Half"), Item::Stall])]);
    let mut live = world.run(Runtime::Builtin, "Go.").live();
    let session = live.session();
    live.next("text");
    world.cavvy(["cancel", &session]).output().exited(0);
    let cancelled = live.finish().ended("cancelled", 1);
    assert!(cancelled.done()["cost"].as_f64().unwrap() > 0.0 && cost(cancelled.done()).1);

    world.model.script([Reply::error(400, "No.")]);
    let rejected = world.run(Runtime::Builtin, "Go.").turn().ended("runtime_error", 1);
    assert_eq!((&rejected.done()["cost"], cost(rejected.done()).1), (&json!(0.0), false));
}
