//! A turn outlasts a provider's passing faults, and is `done` only with a whole answer.

mod cut_replies;
mod table;

use cavvy_tests::fixture::{Runtime, User, World};
use cavvy_tests::model::{HttpError, Item, Reply, Usage};

const HALF: &str = "The answer is hal";
const WHOLE: &str = "The answer is whole.";
const POLICY: &str =
    "[[policy]]\nname = 'push'\non = ['tool_call:bash']\nruns = ['git', 'push']\naction = 'ask'\n";

fn overloaded() -> Item {
    Item::Fail(HttpError { status: 529, message: "Overloaded".into() })
}

/// A dollar for each token of output.
fn priced(runtime: Runtime) -> World {
    let config = format!("[prices.{:?}]\ninput = 0\noutput = 1e6\n", runtime.model_name());
    World::configured(runtime, User::Unprivileged, &config)
}

on_every_runtime!(a_silent_stream_is_tried_again);
fn a_silent_stream_is_tried_again(runtime: Runtime) {
    let config = "[limits]\nprovider_silence = \"2s\"\n";
    let world = World::configured(runtime, User::Unprivileged, config);
    world.model.script([Reply::of([Item::text(HALF), Item::Stall]), Reply::text(WHOLE)]);
    let turn = world.run(runtime, "Go.").turn().succeeded();
    assert_eq!(turn.done()["text"], WHOLE);
    assert!(matches!(turn.notices("retry")[..], [notice] if notice.contains("nothing for 2s")));
    // A model that is asked for the rest would give only that.
    let again = world.model.last_request();
    assert!(again.mentions("again from its beginning") && !again.mentions("Resume directly"));
}

#[test]
fn the_text_of_a_failed_reply_is_no_answer_even_if_no_other_follows() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    let failed = Reply::of([Item::text(HALF), Item::End]);
    world.model.script([failed, Reply::shell("true"), Reply::of([])]);
    assert_eq!(world.run(Runtime::Builtin, "Go.").turn().succeeded().done()["text"], "");
}

on_every_runtime!(no_call_of_a_failed_reply_runs_with_or_without_a_policy);
fn no_call_of_a_failed_reply_runs_with_or_without_a_policy(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let policy = world.write(world.home().join("policy.toml"), POLICY);
    for (file, flags) in [("plain", vec![]), ("judged", vec!["--policy".as_ref(), &*policy])] {
        let call = || [Item::text("Adding."), Item::shell(format!("echo ran >> {file}"))];
        let failed = |end| Reply::of(call().into_iter().chain([Item::Pause(300), end]));
        let replies = [failed(Item::Cut), failed(overloaded()), Reply::of(call())];
        world.model.script(replies.into_iter().chain([Reply::text(WHOLE)]));
        let turn = world.run(runtime, "Go.").args(flags).turn().succeeded();
        assert_eq!(world.read(file).as_deref(), Some("ran\n"));
        assert_eq!((turn.all("tool_call").len(), turn.notices("retry").len()), (1, 2));
        assert_eq!(world.model.last_request().tool_results().len(), 1);
    }
}

on_every_runtime!(every_try_is_paid_for_and_is_no_iteration);
fn every_try_is_paid_for_and_is_no_iteration(runtime: Runtime) {
    let world = priced(runtime);
    // 400 bytes are taken for 100 tokens.
    let failed = Reply::of([Item::text("word".repeat(100)), Item::End]);
    let whole = Reply::text(WHOLE).usage(Usage { output: 7, ..Usage::default() });
    world.model.script([failed.clone(), failed.clone(), whole]);
    let turn = world.run(runtime, "Go.").args(["--max-iterations", "1"]).turn().succeeded();
    turn.assert_cost("cost", 207.0);
    assert_eq!(turn.done()["usage"]["calls"], 3);

    world.model.respond(move |_| failed.clone());
    let turn = world.run(runtime, "Go.").args(["--max-cost", "150"]).turn().ended("budget", 1);
    turn.assert_cost("cost", 200.0);
}

#[test]
fn a_turn_can_be_cancelled_while_it_waits_to_retry() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    world.model.script([Reply::error(429, "Slow down").retry_after(500)]);
    let mut live = world.run(Runtime::Builtin, "Go.").live();
    let session = live.session();
    while live.next("notice")["code"] != "retry" {}
    world.cavvy(["cancel", &session]).output().exited(0);
    let turn = live.finish().ended("cancelled", 1);
    assert!(turn.notices("retry")[0].ends_with("retry 1 in 500.0 s"));
}

#[test]
fn a_key_from_a_command_is_fetched_again_after_a_401() {
    let mut world = World::new(User::Unprivileged);
    let count = world.home().join("count");
    let command = format!("echo >> {count:?}; echo token-number-$(wc -l < {count:?})");
    let url = world.model.url();
    world.configure(&format!("[providers.p]\nbase_url = {url:?}\napi_key_command = '{command}'\n"));
    world.start();
    let expired = || Reply::error(401, "token-number-1 has expired");
    let run = || world.run_model(Runtime::Builtin, "p/m", "Go.").turn();

    world.model.script([Reply::shell("true"), expired(), Reply::shell("true"), Reply::text(WHOLE)]);
    let turn = run().succeeded();
    assert!(matches!(turn.notices("retry")[..], [notice] if notice.contains("[key] has expired")));
    let requests = world.model.requests();
    let keys: Vec<_> = requests.iter().filter_map(|it| it.key()?.rsplit('-').next()).collect();
    assert_eq!(keys, ["1", "1", "2", "2"]);

    world.model.respond(move |_| expired());
    run().failed_with(&["401"]);
    assert_eq!(world.model.requests().len(), 6);
}
