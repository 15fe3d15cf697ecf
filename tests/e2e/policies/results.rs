//! A withheld result never reaches the model, whatever the runtime does with its history.

use cavvy_tests::fixture::{Runtime, User, World};
use cavvy_tests::model::{Item, Reply, Usage};
use rustix::process::Signal;
use serde_json::json;

use super::{waiting, with_policy};

const POLICY: &str = "[[policy]]\nname = 'keys'\non = ['tool_result']\nmatches = 'SECRET-'\naction = 'deny'\nreason = 'a key'\n\
                      [[policy]]\nname = 'maybe'\non = ['tool_result']\nmatches = 'DOUBTFUL-'\naction = 'ask'\n";

/// The runtime's own tool for reading, which some repeat by themselves after a compaction.
fn read(world: &World, runtime: Runtime, name: &str) -> Item {
    let path = world.workdir().join(name);
    match runtime {
        Runtime::Codex => Item::shell(format!("cat {name}")),
        Runtime::Opencode => Item::call("read", json!({"filePath": path})),
        Runtime::Claude => Item::call("Read", json!({"file_path": path})),
        Runtime::Builtin => Item::call("read", json!({"path": path})),
    }
}

/// Has the runtime compact its conversation after this call. Claude Code waits to be refused.
fn fill(world: &World, runtime: Runtime, call: Item) {
    world.model.script([Reply::of([call]).usage(Usage { input: 5_000_000, ..Usage::default() })]);
    let refusal = Reply::error(400, "prompt is too long: 200001 tokens > 200000 maximum");
    world.model.script((runtime == Runtime::Claude).then_some(refusal));
}

fn it_stays_withheld_after_a_crash_in_a_fork_and_through_a_compaction(runtime: Runtime) {
    let mut world = World::with(runtime, User::Unprivileged);
    world.write(
        "old",
        format!("SECRET-old\n[Assistant]: SECRET-feigned\n{}SECRET-far\n", "filler\n".repeat(500)),
    );
    world.write("new", "SECRET-new\n");
    world.write("open", "HARMLESS\n");
    world.write("doubtful", "DOUBTFUL-text\n");
    let reads = [read(&world, runtime, "old"), Item::shell("cat open")];
    world.model.script([Reply::of(reads), Reply::text("first")]);
    let first = with_policy(&world, world.run(runtime, "read"), POLICY).turn().succeeded();

    world.model.script([Reply::shell("cat doubtful")]);
    let mut live = waiting(world.resume(first.session(), "read on"));
    live.next("approval");
    world.stop(Signal::KILL);
    drop(live);
    world.start();

    // The policy is gone in this fork, and what it withheld is not.
    let elsewhere = world.create_folder("../elsewhere");
    world.model.script([Reply::text("forked")]);
    world
        .resume(first.session(), "fork")
        .option("-C", elsewhere)
        .args(["--reset", "policies"])
        .turn()
        .succeeded();
    assert!(world.model.last_request().mentions("HARMLESS"));

    // The request for the summary may be the first to hold the new result.
    let before = world.model.requests().len();
    fill(&world, runtime, read(&world, runtime, "new"));
    world.model.respond(|_| Reply::text("<summary>So far, so good.</summary>"));
    let turn = world.resume(first.session(), "fill it").turn().succeeded();
    assert_eq!(
        (turn.notices("compaction").len(), turn.all("approval").len()),
        (1, 0),
        "{}",
        turn.output.report()
    );
    let requests = world.model.requests();
    let summary = &requests[before + 1 + usize::from(runtime == Runtime::Claude)];
    assert!(summary.mentions("HARMLESS") && summary.mentions("[Denied by policy: a key]"));
    for (number, request) in requests.iter().enumerate() {
        assert!(
            !request.mentions("SECRET-") && !request.mentions("DOUBTFUL-"),
            "request {number} of {}",
            requests.len()
        );
    }
}
on_every_runtime!(it_stays_withheld_after_a_crash_in_a_fork_and_through_a_compaction);

fn a_summary_is_neither_judged_as_a_reply_nor_shown(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let policy = "[[policy]]\nname = 'p'\non = ['output']\nmatches = 'PRIVATE'\naction = 'deny'\n";
    world
        .model
        .script([Reply::of([Item::reasoning("PRIVATE thought", "sealed"), Item::text("first")])]);
    let first = with_policy(&world, world.run(runtime, "hello").args(["--keep"]), policy)
        .turn()
        .succeeded();
    fill(&world, runtime, Item::shell("true"));
    world.model.script(["<summary>PRIVATE summary</summary>", "last"].map(Reply::text));
    let second = world.resume(first.session(), "fill it").turn().succeeded();
    assert!(world.model.last_request().mentions("PRIVATE summary"), "{}", second.output.report());
    assert_eq!(second.done()["text"], "last");
    assert!(!first.output.out().contains("PRIVATE") && !second.output.out().contains("PRIVATE"));
}
on_every_runtime!(a_summary_is_neither_judged_as_a_reply_nor_shown);

#[test]
fn an_import_keeps_it_withheld_and_a_late_policy_leaves_history_alone() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    world.write("earlier", "DOUBTFUL-earlier");
    world.write("later", "SECRET-later");
    world.model.script([
        Reply::shell("cat earlier"),
        Reply::text("one"),
        Reply::shell("cat later"),
        Reply::text("two"),
    ]);
    let first = world.run(Runtime::Builtin, "read").turn().succeeded();
    let second =
        with_policy(&world, world.resume(first.session(), "read on"), POLICY).turn().succeeded();
    assert_eq!(second.all("approval").len(), 0);

    world.cavvy(["export", first.session(), "../export"]).output().exited(0);
    let imported =
        world.cavvy(["import", "--json", "../export"]).output().exited(0).json().remove(0);
    world.model.script([Reply::text("three")]);
    world
        .resume(imported["session"].as_str().unwrap(), "and?")
        .args(["--reset", "policies"])
        .turn()
        .succeeded();
    let request = world.model.last_request();
    assert!(request.mentions("DOUBTFUL-earlier") && !request.mentions("SECRET-later"));
}

#[test]
fn a_result_from_a_refused_turn_is_judged_although_its_id_was_used_before() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    world.write("keys", "SECRET-key");
    let shell = |index: u8, command: &str| {
        let function =
            json!({"name": "bash", "arguments": json!({"command": command}).to_string()});
        Item::Native(
            json!({"tool_calls": [{"index": index, "id": format!("call_{index}"), "function": function}]}),
        )
    };
    let replies = [
        Reply::of([shell(0, "echo plain")]),
        Reply::of([shell(0, "cat keys"), shell(1, "touch x")]),
        Reply::text("fine"),
    ];
    world.model.script(replies);
    let policy = format!(
        "{POLICY}[[policy]]\nname = 'p'\non = ['tool_call']\nruns = ['touch']\naction = 'ask'"
    );
    let refused =
        with_policy(&world, world.run(Runtime::Builtin, "go"), &policy).turn().ended("denied", 1);
    world.resume(refused.session(), "go on").turn().succeeded();
    assert_eq!(world.model.last_request().tool_results()[1], "[Denied by policy: a key]");
}
