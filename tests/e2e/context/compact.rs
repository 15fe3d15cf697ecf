//! `cavvy compact`.

use cavvy_tests::fixture::Runtime;
use cavvy_tests::model::{Item, Reply, Stop};
use serde_json::json;

use super::{is_summary, world};

const POLICY: &str = "[[policy]]\nname = 'keys'\non = ['tool_result']\nmatches = 'SECRET-'\naction = 'deny'\nreason = 'a key'\n";

on_every_runtime!(the_summary_replaces_the_history_and_a_withheld_result_stays_withheld);
fn the_summary_replaces_the_history_and_a_withheld_result_stays_withheld(runtime: Runtime) {
    let world = world(runtime);
    world.write("key", "SECRET-1\n");
    // Runtimes keep the latest steps, so a long one follows those that have to go.
    let steps = [Item::shell("cat key"), Item::shell("echo early-$((1 + 1)) | tee made")];
    world.model.script([
        Reply::of(steps),
        Reply::text("Long. ".repeat(12_000)),
        Reply::text("Yes."),
    ]);
    let policy = world.write("../policy.toml", POLICY);
    let first = world.run(runtime, "Make jam.").option("--policy", policy).turn().succeeded();
    world.resume(first.session(), "Is it done?").turn().succeeded();

    world.model.script([Reply::text("<summary>The jam is made.</summary>")]);
    let turn = world.cavvy(["compact", first.session()]).turn().succeeded();
    let (done, summary) = (turn.done(), world.model.last_request());
    assert_eq!(
        json!([turn.events[0]["action"], turn.notices("compaction").len(), done["usage"]["calls"]]),
        json!(["compact", 1, 1])
    );
    assert!(done["cost"].as_f64() > Some(0.0) && turn.all("text").is_empty(), "{done}");
    assert!(is_summary(&summary) && summary.mentions("early-2"));
    assert!(summary.mentions("[Denied by policy: a key]"));

    // It is no turn to take back.
    world.model.script([Reply::text("Labelled.")]);
    assert_eq!(world.cavvy(["undo", first.session()]).turn().succeeded().events[0]["undoes"], 1);
    world.resume(first.session(), "Label the jars.").turn().succeeded();
    let after = world.model.last_request();
    assert!(after.mentions("The jam is made.") && !after.mentions("early-2"));
    assert!(world.model.requests().iter().all(|request| !request.mentions("SECRET-")));
}

on_every_runtime!(a_summary_that_is_not_whole_is_asked_for_again_and_never_replaces_the_history);
fn a_summary_that_is_not_whole_is_asked_for_again_and_never_replaces_the_history(runtime: Runtime) {
    let world = world(runtime);
    let cut = || Reply::text("<summary>Fragment").stop(Stop::Length);
    let empty = || Reply::of([Item::reasoning("Hm.", "sealed")]);
    // Runtimes keep the latest steps, so a long one follows the one that is looked for.
    let long = Reply::text("Long. ".repeat(12_000));
    world.model.script([Reply::shell("echo early-$((1 + 1))"), long, Reply::text("Yes.")]);
    let first = world.run(runtime, "Make jam.").turn().succeeded();
    world.resume(first.session(), "Is it done?").turn().succeeded();

    let filtered = Reply::text("<summary>Fragment").stop(Stop::Filter);
    let mut flawed = [filtered, cut(), empty()].into_iter().cycle();
    world.model.respond(move |_| flawed.next().unwrap());
    let compact = || world.cavvy(["compact", first.session()]).turn();
    compact().failed_with(&["summary was empty", "3 tries", "conversation is kept"]);
    world.model.script([Reply::text("Still here.")]);
    world.resume(first.session(), "Go on.").turn().succeeded();
    let kept = world.model.last_request();
    assert!(kept.mentions("early-2") && kept.mentions("Go on.") && !kept.mentions("Fragment"));

    let call = Reply::of([Item::text("Fragment"), Item::call("look", json!({}))]);
    world.model.script([cut(), call, Reply::text("<summary>The jam is made.</summary>")]);
    let (turn, asked) = (compact().succeeded(), world.model.last_request());
    assert_eq!(["request_repaired", "compaction"].map(|code| turn.notices(code).len()), [2, 1]);
    assert_eq!(turn.done()["usage"]["calls"], 3);
    assert!(asked.mentions("at most 100 words") && asked.mentions("early-2"));
    assert!(asked.tools().is_empty());
    world.model.script([Reply::text("Labelled.")]);
    world.resume(first.session(), "Label the jars.").turn().succeeded();
    let after = world.model.last_request();
    assert!(after.mentions("The jam is made.") && !after.mentions("Fragment"));
}

#[test]
fn it_keeps_to_the_cost_limit_and_says_when_there_is_nothing_to_do() {
    let world = world(Runtime::Builtin);
    let compact = |session: &str| world.cavvy(["compact", session]);
    let command = world.exec("true").turn().succeeded();
    compact(command.session()).refused("INVALID_REQUEST").mentions(&["no conversation"]);

    world.model.script([Reply::error(401, "no"), Reply::text("Hello.")]);
    let first = world.run(Runtime::Builtin, "Hello.").turn().failed_with(&["401"]);
    let nothing = compact(first.session()).turn().succeeded();
    assert_eq!(nothing.done()["text"], "there is nothing to summarise");

    world.resume(first.session(), "Hi.").option("--max-session-cost", "0.0001").turn().succeeded();
    let stopped = compact(first.session()).turn();
    assert_eq!(
        (&stopped.done()["stop_reason"], world.model.requests().len()),
        (&json!("budget"), 2)
    );
}

#[test]
fn a_chat_compacts_and_goes_on() {
    let world = world(Runtime::Builtin);
    world.model.script(["One.", "A summary.", "Two."].map(Reply::text));
    let chat = world.cavvy(["chat", "--harness", "builtin"]);
    let output = chat.input("/compact\nFirst.\n/compact\nSecond.\n").output().exited(0);
    assert!((output.out() + &output.err()).contains("nothing to summarise"), "{}", output.report());
    let last = world.model.last_request();
    assert!(last.mentions("A summary.") && last.mentions("Second.") && !last.mentions("One."));
}
