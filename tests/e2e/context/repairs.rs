//! Requests that the provider refuses for their reasoning, their pictures, their output limit
//! or a rule of its own.

use cavvy_tests::fixture::{Runtime, World, assert_mentions};
use cavvy_tests::model::{Item, Model, Reply, Request};
use serde_json::{Value, json};

use super::world;

fn thinking(name: &str, then: Item) -> Reply {
    Reply::of([Item::reasoning("Hm.", &format!("sealed-{name}")), then])
}

#[test]
fn thinking_that_is_bound_to_other_instructions_is_left_out() {
    let world = world(Runtime::Builtin);
    world.model.script([thinking("old", Item::text("One."))]);
    let first = world.run_model(Runtime::Builtin, "anthropic/claude-sonnet-5-5", "Go.").turn();
    world.write("AGENTS.md", "Be brief.");
    world.model.script([thinking("new", Item::shell("true")), Reply::text("Two.")]);
    let second = world.resume(first.session(), "Go on.").turn().succeeded();
    assert_mentions(&second.notices("request_repaired").concat(), &["different conversation"]);
    let last = world.model.last_request();
    assert!(last.mentions("One.") && last.mentions("sealed-new") && !last.mentions("sealed-old"));
    assert_eq!(world.model.refusals().len(), 1);
}

cases!(reasoning_of_another_account_is_left_out_and_newer_reasoning_is_kept:
    codex(Runtime::Codex, Runtime::Codex.model()),
    opencode(Runtime::Opencode, Runtime::Claude.model()),
    claude(Runtime::Claude, Runtime::Claude.model()),
    builtin(Runtime::Builtin, Runtime::Claude.model()),
    codex_translated(Runtime::Codex, Runtime::Claude.model()),
);
fn reasoning_of_another_account_is_left_out_and_newer_reasoning_is_kept(
    runtime: Runtime,
    model: &str,
) {
    let world = world(runtime);
    world.model.script([thinking("old", Item::shell("true")), Reply::text("One.")]);
    let first = world.run_model(runtime, model, "Go.").turn().succeeded();

    let other = Model::start();
    other.take_over("", "unrelated");
    other.script([thinking("new", Item::shell("echo")), Reply::text("Two.")]);
    let second = (world.resume(first.session(), "Go on."))
        .env("OPENAI_BASE_URL", other.url())
        .env("ANTHROPIC_BASE_URL", other.origin())
        .turn()
        .succeeded();
    assert_eq!((second.notices("request_repaired").len(), other.refusals().len()), (1, 1));
    let last = other.last_request();
    assert!(last.mentions("sealed-new") && !last.mentions("sealed-old"));
}

/// Writes `0.png` and so on, each of noise, and returns the calls that look at them.
fn pictures(world: &World, runtime: Runtime, count: usize, side: usize) -> Vec<Item> {
    let script = format!(
        "import os, struct, zlib
def chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack('>I', len(data)) + kind + data + struct.pack('>I', zlib.crc32(kind + data))
for n in range({count}):
    rows = b''.join(bytes(1) + os.urandom({side} * 3) for _ in range({side}))
    head = chunk(b'IHDR', struct.pack('>IIBBBBB', {side}, {side}, 8, 2, 0, 0, 0))
    rest = chunk(b'IDAT', zlib.compress(rows, 0)) + chunk(b'IEND', b'')
    open(f'{{n}}.png', 'wb').write(b'\\x89PNG\\r\\n\\x1a\\n' + head + rest)"
    );
    world.shell(&format!("python3 -I {}", world.write("../draw.py", script).display()));
    let look = |number| match (runtime, world.workdir().join(format!("{number}.png"))) {
        (Runtime::Codex, path) => Item::call("view_image", json!({"path": path})),
        (_, path) => Item::call("Read", json!({"file_path": path})),
    };
    (0..count).map(look).collect()
}

/// For each tool result, whether it still has its picture.
fn shown(request: &Request) -> Vec<bool> {
    request.tool_results().iter().map(|text| !text.contains("left out")).collect()
}

#[test]
fn a_history_of_more_than_32_mib_loses_its_oldest_pictures_and_can_be_resumed() {
    let world = world(Runtime::Codex);
    world.model.script([Reply::of(pictures(&world, Runtime::Codex, 25, 600))]);
    world.model.respond(|_| Reply::text("Noise."));
    let first = world.run(Runtime::Codex, "Look.").turn().succeeded();
    assert_mentions(&first.notices("request_repaired").concat(), &["32 MiB"]);
    let before = shown(&world.model.last_request());
    assert!(before.is_sorted() && !before[0] && before[14], "{before:?}");
    world.resume(first.session(), "Again.").turn().succeeded();
    assert_eq!((shown(&world.model.last_request()), world.model.refusals().len()), (before, 0));
}

cases!(pictures_are_left_out_as_far_as_the_provider_demands: codex(Runtime::Codex), claude(Runtime::Claude));
fn pictures_are_left_out_as_far_as_the_provider_demands(runtime: Runtime) {
    let world = world(runtime);
    let looks = pictures(&world, runtime, 6, 64);
    world.model.script([
        Reply::of(looks[..4].to_vec()),
        Reply::error(400, "Exceeded maximum number of images (3) allowed in the request."),
        Reply::of([looks[4].clone()]),
        Reply::text("Noise."),
    ]);
    let first = world.run(runtime, "Look.").turn().succeeded();
    assert_mentions(&first.notices("request_repaired").concat(), &["oldest 2 of 4"]);
    assert_eq!(shown(&world.model.last_request()), [false, false, true, true, true]);

    let blind = Reply::error(404, "No endpoints found that support image input");
    world.model.script([blind, Reply::of([looks[5].clone()]), Reply::text("Nothing.")]);
    world.resume(first.session(), "Look again.").turn().succeeded();
    assert_eq!(shown(&world.model.last_request()), [false; 6]);
}

// codex sets no limit.
cases!(an_output_limit_is_lowered_for_the_rest_of_the_turn:
    opencode(Runtime::Opencode), claude(Runtime::Claude), builtin(Runtime::Builtin));
fn an_output_limit_is_lowered_for_the_rest_of_the_turn(runtime: Runtime) {
    let world = world(runtime);
    let refusal = "max_tokens: 32000 > 8192, which is the maximum allowed number of output tokens";
    world.model.script([Reply::error(400, refusal), Reply::shell("true"), Reply::text("Done.")]);
    let turn = world.run_model(runtime, Runtime::Claude.model(), "Go.").turn().succeeded();
    assert_mentions(&turn.notices("request_repaired").concat(), &["to 8192 tokens"]);
    let limits = world.model.requests().into_iter().map(|it| it.body["max_tokens"].as_u64());
    assert_eq!(Vec::from_iter(limits.skip(1)), [Some(8192); 2]);
}

/// Has the model refuse each request with a message for which `breaks` holds.
fn refuse_messages(world: &World, error: &'static str, breaks: fn(&Value) -> bool) {
    world.model.respond(move |request| {
        let is_refused = request.body["messages"].as_array().unwrap().iter().any(breaks);
        if is_refused { Reply::error(400, error) } else { Reply::text("Taken.") }
    });
}

#[test]
fn a_reply_with_only_reasoning_does_not_end_a_session() {
    let world = world(Runtime::Opencode);
    world.model.script([Reply::of([Item::reasoning("Hm.", "sealed")])]);
    refuse_messages(&world, "Invalid assistant message: content or tool_calls must be set", |it| {
        it["tool_calls"].is_null() && (it["content"].is_null() || it["content"] == "")
    });
    let first = world.run(Runtime::Opencode, "Go.").turn();
    let second = world.resume(first.session(), "Go on.").turn().succeeded();
    assert_mentions(&second.notices("request_repaired").concat(), &["empty messages"]);
    assert_eq!(second.done()["text"], "Taken.");
}

cases!(a_session_goes_on_with_mistral_and_deepseek:
    builtin(Runtime::Builtin), opencode(Runtime::Opencode));
fn a_session_goes_on_with_mistral_and_deepseek(runtime: Runtime) {
    let world = world(runtime);
    world.model.script([Reply::shell("echo early-$((1 + 1))"), Reply::text("One.")]);
    let first = world.run_model(runtime, Runtime::Claude.model(), "Go.").turn().succeeded();
    let go_on = |model: &str| {
        let turn = world.resume(first.session(), "Go on.").option("--model", model).turn();
        assert_eq!(turn.succeeded().done()["text"], "Taken.");
        assert!(world.model.last_request().mentions("early-2"));
    };
    refuse_messages(&world, "Tool call id must be a-z, A-Z, 0-9, with a length of 9.", |it| {
        it["tool_call_id"].as_str().is_some_and(|id| id.len() != 9)
    });
    go_on("openai/mistral-large-latest");
    let error = "The `reasoning_content` in the thinking mode must be passed back to the API.";
    refuse_messages(&world, error, |it| {
        it["tool_calls"].is_array() && it["reasoning_content"].is_null()
    });
    go_on("openai/deepseek-v4-pro");
}

cases!(tools_with_reasoning_go_as_responses_or_else_without_reasoning:
    builtin(Runtime::Builtin), opencode(Runtime::Opencode), claude(Runtime::Claude));
fn tools_with_reasoning_go_as_responses_or_else_without_reasoning(runtime: Runtime) {
    const ERROR: &str = "Function tools with reasoning_effort are not supported for gpt-5.5 in \
        /v1/chat/completions. Please use /v1/responses instead.";
    let world = world(runtime);
    for (serves_responses, expected) in [(true, "crr"), (false, "crccc")] {
        let mut replies = [thinking("new", Item::shell("true")), Reply::text("Done.")].into_iter();
        world.model.respond(move |request| match request.path.ends_with("/responses") {
            true if !serves_responses => Reply::error(404, "Not Found"),
            false if request.body["reasoning_effort"] != "none" => Reply::error(400, ERROR),
            _ => replies.next().unwrap(),
        });
        let before = world.model.requests().len();
        let turn = world.run_model(runtime, "openai/gpt-5.5", "Go.").turn().succeeded();
        assert_mentions(&turn.notices("request_repaired").concat(), &["wire = \"responses\""]);
        let letter = |it: &Request| if it.path.ends_with("/responses") { 'r' } else { 'c' };
        let formats: String = world.model.requests()[before..].iter().map(letter).collect();
        assert_eq!((&formats[..], &turn.done()["text"]), (expected, &json!("Done.")));
    }
}
