//! Other ways to a model than each runtime's usual one.

use cavvy_tests::fixture::{KEY, LiteLlm, Runtime, User, World};
use cavvy_tests::model::{Reply, Wire};

use super::history::Story;

cases!(opencode_keeps_its_history_in_the_other_formats:
    responses("local/gpt-5.5", Wire::Responses),
    messages("anthropic/claude-sonnet-4-5", Wire::Messages),
);
fn opencode_keeps_its_history_in_the_other_formats(model: &str, wire: Wire) {
    let mut world = World::new(User::Unprivileged);
    world.install(Runtime::Opencode);
    let url = world.model.url();
    world.configure(&format!("[providers.local]\nbase_url = \"{url}\"\nwire = \"responses\"\n"));
    world.start();
    let (mut story, first) =
        Story::begin(&world, false, |prompt| world.run_model(Runtime::Opencode, model, prompt));
    assert_eq!(first.done()["usage"]["input_tokens"], 200);
    story.go_on(&world, "after a close", |prompt| world.resume(first.session(), prompt));
    assert!(world.model.requests().iter().all(|request| request.wire() == Some(wire)));
}

#[test]
fn every_runtime_works_through_a_litellm_proxy() {
    let mut world = World::new(User::Unprivileged);
    Runtime::ALL.into_iter().for_each(|runtime| world.install(runtime));
    world.start();
    let proxy = LiteLlm::start(&world);
    for runtime in Runtime::ALL.into_iter().chain([Runtime::Builtin]) {
        let model = format!("litellm_proxy/{}", runtime.model_name());
        let file = format!("{}.txt", runtime.name());
        world.model.script([Reply::shell(format!("echo via-$((4 + 4)) | tee {file}"))]);
        world.model.script([Reply::text("It went through."), Reply::text("Again.")]);
        let run = world.run_model(runtime, &model, "The code word is sloe.").args(["--keep"]);
        let first = proxy.serving(run).turn().succeeded();
        assert_eq!(first.done()["text"], "It went through.");
        assert_eq!(first.files(), [format!("created {file}")]);
        let usage = &first.done()["usage"];
        assert_eq!([&usage["input_tokens"], &usage["output_tokens"]], [200, 20]);
        assert!(first.done()["cost"].as_f64().is_some_and(|cost| cost > 0.0));

        proxy.serving(world.resume(first.session(), "Once more.")).turn().succeeded();
        let request = world.model.last_request();
        assert!(request.mentions("sloe") && request.tool_results().concat().contains("via-8"));
        // The daemon had only the proxy's key, so this one proves the way that the call took.
        assert_eq!(request.key(), Some(KEY));
    }
}
