//! Replies that the output limit or the provider's filter ends early.

use cavvy_tests::fixture::{Runtime, User, World};
use cavvy_tests::model::{Item, Reply, Stop, Usage};

use super::{HALF, POLICY, WHOLE};

fn cut(text: &str) -> Reply {
    Reply::text(text).stop(Stop::Length)
}

on_every_runtime!(a_cut_reply_is_continued_and_joined);
fn a_cut_reply_is_continued_and_joined(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let aside = Reply::of([Item::text("Looking."), Item::shell("true")]);
    let thought = Reply::of([Item::reasoning("Hm.", "sealed")]).stop(Stop::Length);
    let broken = Reply::of([Item::text("thr"), Item::Cut]);
    let replies = [aside, thought, cut("One, "), cut("two, "), broken, Reply::text("three.")];
    world.model.script(replies);
    let turn = world.run(runtime, "Count.").turn().succeeded();
    assert_eq!(turn.done()["text"], "One, two, three.");
    let last = world.model.last_request();
    assert!(last.mentions("One,") && last.mentions("two,"), "{}", last.body);
}

on_every_runtime!(a_reply_that_never_gets_whole_fails_the_turn);
fn a_reply_that_never_gets_whole_fails_the_turn(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    world.model.respond(|_| cut(HALF));
    let first = world.run(runtime, "Go.").turn().failed_with(&["output limit 4 times in a row"]);
    assert_eq!(world.model.requests().len(), 4);

    world.model.respond(|_| Reply::text(HALF).stop(Stop::Filter));
    world.resume(first.session(), "Again.").turn().failed_with(&["filter"]);

    world.model.respond(|_| Reply::text(WHOLE));
    assert_eq!(world.resume(first.session(), "Again.").turn().succeeded().done()["text"], WHOLE);
}

on_every_runtime!(a_cut_call_is_neither_run_nor_asked_about);
fn a_cut_call_is_neither_run_nor_asked_about(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let policy = world.write(world.home().join("policy.toml"), POLICY);
    for (file, flags) in [("plain", vec![]), ("judged", vec!["--policy".as_ref(), &*policy])] {
        let long = || Item::write("half", &"line\n".repeat(100));
        let add = Item::shell(format!("echo ran >> {file}"));
        let replies = [vec![Item::text("Writing."), long()], vec![add, long()]];
        world.model.script(replies.map(|items| Reply::of(items).stop(Stop::Length)));
        world.model.script([Reply::text(WHOLE)]);
        let turn = world.run(runtime, "Go.").args(flags).turn().succeeded();
        assert_eq!(turn.done()["text"], WHOLE);
        assert_eq!((world.read(file).as_deref(), world.read("half")), (Some("ran\n"), None));
        assert_eq!((turn.all("tool_call").len(), turn.all("approval").len()), (1, 0));
    }
}

#[test]
fn a_cut_reply_is_joined_across_the_compaction_that_opencode_makes_after_it() {
    let world = World::with(Runtime::Opencode, User::Unprivileged);
    let full = cut("One, ").usage(Usage { input: 32_000, ..Usage::default() });
    world.model.script([full, Reply::text("Counting."), Reply::text("two.")]);
    let run = world.run(Runtime::Opencode, "Count.").option("--option", "context_window=32768");
    let turn = run.turn().succeeded();
    assert_eq!((turn.notices("compaction").len(), &turn.done()["text"]), (1, &"One, two.".into()));
}

#[test]
fn an_output_policy_sees_a_match_that_spans_the_cut() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    let policy = "[[policy]]\nname = 'p'\non = ['output']\nmatches = 'PRIVATE'\naction = 'deny'\n";
    let policy = world.write(world.home().join("policy.toml"), policy);
    world.model.script([cut("It is PRI"), Reply::text("VATE.")]);
    let turn = world.run(Runtime::Builtin, "Go.").args(["--policy".as_ref(), &*policy]).turn();
    let text = turn.done()["text"].as_str().unwrap();
    assert!(text.starts_with("It is PRI") && !text.contains("VATE"), "{text}");
}
