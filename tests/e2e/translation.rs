//! Any model on any harness: the gateway translates where the provider's format is not the runtime's.

use cavvy_tests::fixture::{Cli, Runtime, User, World};
use cavvy_tests::model::{Item, Reply, Request, Stop, Usage, Wire};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::policies::with_policy;

const NO_RM: &str = "[[policy]]\nname = 'no_rm'\non = ['tool_call:bash']\nruns = ['rm']\naction = 'deny'\nreason = 'no rm'\n";
/// A PNG of one pixel.
const PICTURE: &str = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg==";

/// The directions in which the runtimes with one format are translated.
macro_rules! in_every_translation {
    ($test:ident) => {
        cases!($test:
            codex_on_chat(Runtime::Codex, Wire::Chat),
            codex_on_messages(Runtime::Codex, Wire::Messages),
            claude_on_chat(Runtime::Claude, Wire::Chat),
            claude_on_responses(Runtime::Claude, Wire::Responses),
        );
    };
}

/// A world with one provider for each format, which is named after it.
pub fn world(runtime: Runtime) -> World {
    let mut world = World::new(User::Unprivileged);
    world.install(runtime);
    let url = world.model.url();
    let provider = |wire| format!("[providers.{wire}]\nbase_url = '{url}'\nwire = '{wire}'\n");
    world.configure(&["responses", "chat", "messages", "gemini"].map(provider).concat());
    world.start();
    world
}

/// A model of the kind that is served in this format, and that wants its reasoning back.
pub fn model(wire: Wire) -> &'static str {
    match wire {
        Wire::Responses => "responses/gpt-5.5",
        Wire::Chat => "chat/deepseek-reasoner",
        Wire::Messages => "messages/claude-sonnet-5-5",
        Wire::Gemini => "gemini/gemini-3-pro",
    }
}

fn run(world: &World, runtime: Runtime, wire: Wire, prompt: &str) -> Cli {
    world.run_model(runtime, model(wire), prompt).args(["--keep"])
}

cases!(a_turn_with_an_allowed_and_a_denied_call_is_resumed:
    codex_on_responses(Runtime::Codex, Wire::Responses),
    codex_on_chat(Runtime::Codex, Wire::Chat),
    codex_on_messages(Runtime::Codex, Wire::Messages),
    claude_on_responses(Runtime::Claude, Wire::Responses),
    claude_on_chat(Runtime::Claude, Wire::Chat),
    claude_on_messages(Runtime::Claude, Wire::Messages),
    opencode_on_responses(Runtime::Opencode, Wire::Responses),
    opencode_on_chat(Runtime::Opencode, Wire::Chat),
    opencode_on_messages(Runtime::Opencode, Wire::Messages),
    builtin_on_responses(Runtime::Builtin, Wire::Responses),
    builtin_on_chat(Runtime::Builtin, Wire::Chat),
    builtin_on_messages(Runtime::Builtin, Wire::Messages),
    codex_on_gemini(Runtime::Codex, Wire::Gemini),
    claude_on_gemini(Runtime::Claude, Wire::Gemini),
    builtin_on_gemini(Runtime::Builtin, Wire::Gemini),
);
fn a_turn_with_an_allowed_and_a_denied_call_is_resumed(runtime: Runtime, wire: Wire) {
    let mut world = world(runtime);
    world.write("kept", "text");
    let thought = Item::reasoning("Two at once.", "c2VhbGVk");
    let calls = ["echo made-$((4 + 4)) | tee made", "rm kept"].map(Item::shell);
    let step = Reply::of([thought, Item::text("Working.")].into_iter().chain(calls));
    world.model.script([step, Reply::text("All done."), Reply::text("Again.")]);
    let first = with_policy(&world, run(&world, runtime, wire, "Say sloe."), NO_RM);
    let first = first.turn().succeeded();
    assert_eq!(first.done()["text"], "All done.");
    assert_eq!(first.files(), ["created made"]);
    assert_eq!((first.notices("policy_denied").len(), first.notices("translation").len()), (1, 0));
    let usage = &first.done()["usage"];
    assert_eq!([&usage["input_tokens"], &usage["output_tokens"]], [200, 20]);

    world.stop(Signal::TERM);
    world.start();
    let second = world.resume(first.session(), "Once more.").turn().succeeded();
    assert_eq!(second.done()["text"], "Again.");
    let requests = world.model.requests();
    assert_eq!(Vec::from_iter(requests.iter().map(Request::wire)), [Some(wire); 3]);
    for request in &requests[1..] {
        let results = request.tool_results();
        assert!(results[0].contains("made-8") && results[1].contains("no rm"), "{results:?}");
        assert!(request.mentions("sloe") && request.mentions("rm kept"));
        // Gemini wants only the signature of its thoughts back.
        assert_eq!(request.mentions("Two at once."), wire != Wire::Gemini);
        assert!(!request.mentions("cavvy-seal"));
        assert_eq!(request.mentions("c2VhbGVk"), wire != Wire::Chat);
    }
}

in_every_translation!(the_provider_gets_only_its_own_headers_and_a_history_that_only_grows);
fn the_provider_gets_only_its_own_headers_and_a_history_that_only_grows(
    runtime: Runtime,
    wire: Wire,
) {
    let world = world(runtime);
    world.model.script([Reply::shell("true"), Reply::text("One."), Reply::text("Two.")]);
    let first = run(&world, runtime, wire, "Go.").turn().succeeded();
    world.resume(first.session(), "More.").turn().succeeded();
    let requests = world.model.requests();
    let names = Vec::from_iter(requests[0].headers.keys().map(String::as_str));
    let version = (wire == Wire::Messages).then_some("anthropic-version");
    let usual = ["content-length", "content-type", "host", "user-agent"];
    assert_eq!(names, Vec::from_iter(["accept"].into_iter().chain(version).chain(usual)));

    let history = |request: &Request| {
        let body = request.body.to_string().replace(r#""cache_control":{"type":"ephemeral"},"#, "");
        let mut body: Value = serde_json::from_str(&body).unwrap();
        let items = body[if wire == Wire::Responses { "input" } else { "messages" }].take();
        (body, items.as_array().unwrap().clone())
    };
    for pair in requests.windows(2) {
        let ((rest, earlier), (later_rest, later)) = (history(&pair[0]), history(&pair[1]));
        assert_eq!((&earlier[..], rest), (&later[..earlier.len()], later_rest));
    }
}

cases!(a_signature_on_a_call_or_in_details_comes_back:
    codex_on_gemini(Runtime::Codex, "chat/gemini-3-pro-preview"),
    claude_on_gemini(Runtime::Claude, "chat/gemini-3-pro-preview"),
    codex_on_openrouter(Runtime::Codex, "chat/anthropic/claude-sonnet-5.5"),
    claude_on_openrouter(Runtime::Claude, "chat/google/gemini-3-pro-preview"),
);
fn a_signature_on_a_call_or_in_details_comes_back(runtime: Runtime, model: &str) {
    let world = world(runtime);
    let step = Reply::of([Item::reasoning("Hm.", "c2lnbmVk"), Item::shell("true")]);
    world.model.script([step, Reply::text("One."), Reply::text("Two.")]);
    let first = world.run_model(runtime, model, "Go.").args(["--keep"]).turn().succeeded();
    world.resume(first.session(), "More.").turn().succeeded();
    let signed = world.model.requests().into_iter().map(|request| request.mentions("c2lnbmVk"));
    assert_eq!(Vec::from_iter(signed), [false, true, true]);
}

cases!(reasoning_stays_behind_when_the_model_changes:
    codex(Runtime::Codex, Wire::Messages),
    claude(Runtime::Claude, Wire::Responses),
);
fn reasoning_stays_behind_when_the_model_changes(runtime: Runtime, wire: Wire) {
    let world = world(runtime);
    let reply = |sealed| Reply::of([Item::reasoning("Hm.", sealed), Item::text("Said.")]);
    world.model.script([reply("Zmlyc3Q=")]);
    world.model.respond(move |_| reply("bmF0aXZl"));
    let first = run(&world, runtime, wire, "Go.").turn().succeeded();
    for (next, foreign) in [(runtime.wire(), "Zmlyc3Q="), (wire, "bmF0aXZl")] {
        let earlier = world.model.requests().len();
        world.resume(first.session(), "More.").option("--model", model(next)).turn().succeeded();
        let request = &world.model.requests()[earlier];
        assert_eq!(request.wire(), Some(next));
        assert!(request.mentions("Said.") && !request.mentions("cavvy-seal"));
        assert!(!request.mentions(foreign));
    }
}

#[test]
fn codex_goes_on_when_claudes_thinking_is_bound_to_another_prompt() {
    let world = world(Runtime::Codex);
    let step = Reply::of([Item::reasoning("Hm.", "Ym91bmQ="), Item::shell("true")]);
    world.model.script([step, Reply::text("One."), Reply::text("Two.")]);
    let first = run(&world, Runtime::Codex, Wire::Messages, "Go.").turn().succeeded();
    // The model is told in its system prompt that this tool is missing.
    let second = world.resume(first.session(), "More.").args(["--provider-tool", "web_search"]);
    let second = second.turn().succeeded();
    assert_eq!(
        (&second.done()["text"], second.notices("request_repaired").len()),
        (&json!("Two."), 1)
    );
}

cases!(codex_edits_with_apply_patch_on_a_model_that_it_does_not_know:
    chat(Wire::Chat),
    messages(Wire::Messages),
);
fn codex_edits_with_apply_patch_on_a_model_that_it_does_not_know(wire: Wire) {
    let world = world(Runtime::Codex);
    let content = "a \"quoted\" \\ line\n";
    world.model.script([Reply::of([Item::write("new.txt", content)]), Reply::text("Written.")]);
    let turn = run(&world, Runtime::Codex, wire, "Write.").turn().succeeded();
    assert_eq!(world.read("new.txt").as_deref(), Some(content));
    assert_eq!(turn.all("tool_call")[0]["native_name"], "apply_patch");
    let request = world.model.last_request();
    assert!(request.mentions("lark grammar") && request.mentions("*** Add File: new.txt"));
    assert!(request.mentions("Use `apply_patch` for manual code edits"));
    assert!(!request.mentions("GPT-5") && !request.mentions("multi_tool_use"));
}

#[test]
fn codex_runs_its_code_mode_through_chat() {
    let world = world(Runtime::Codex);
    world.model.script([Reply::shell("echo in-$((4 + 4))"), Reply::text("Ran.")]);
    world.run_model(Runtime::Codex, "chat/gpt-6.3-astra", "Go.").turn().succeeded();
    let request = world.model.last_request();
    assert!(request.tool_names().contains(&"exec") && request.tool_results()[0].contains("in-8"));
}

in_every_translation!(a_picture_that_a_tool_shows_reaches_the_model);
fn a_picture_that_a_tool_shows_reaches_the_model(runtime: Runtime, wire: Wire) {
    let world = world(runtime);
    world.shell(&format!("echo {PICTURE} | base64 -d > dot.png"));
    let path = world.workdir().join("dot.png");
    let look = match runtime {
        Runtime::Codex => Item::call("view_image", json!({"path": path})),
        _ => Item::call("Read", json!({"file_path": path})),
    };
    world.model.script([Reply::of([look]), Reply::text("A dot.")]);
    run(&world, runtime, wire, "Look.").turn().succeeded();
    let expected = match wire {
        Wire::Responses => r#""image_url":"data:image/png;base64,iVBOR"#,
        Wire::Chat => r#""image_url":{"url":"data:image/png;base64,iVBOR"#,
        Wire::Gemini => r#""inlineData":{"data":"iVBOR"#,
        Wire::Messages => r#""source":{"data":"iVBOR"#,
    };
    assert!(world.model.last_request().body.to_string().contains(expected));
}

#[test]
fn a_provider_tool_is_left_out_with_one_notice_in_each_turn() {
    let world = world(Runtime::Codex);
    world.model.script([Reply::shell("true"), Reply::text("One."), Reply::text("Two.")]);
    let first =
        run(&world, Runtime::Codex, Wire::Chat, "Go.").args(["--provider-tool", "web_search"]);
    let first = first.turn().succeeded();
    for turn in [&first, &world.resume(first.session(), "More.").turn().succeeded()] {
        let notice = r#"the tool "web_search" was left out in translation to the provider's /chat/completions"#;
        assert_eq!(turn.notices("translation"), [notice]);
    }
    assert!(!world.model.last_request().tool_names().contains(&"web_search"));
}

#[test]
fn claude_code_is_not_offered_a_search_that_cannot_run() {
    let world = world(Runtime::Claude);
    world.model.script([Reply::text("One.")]);
    let run = run(&world, Runtime::Claude, Wire::Chat, "Go.");
    let turn = run.args(["--provider-tool", "web_search"]).turn().succeeded();
    assert!(matches!(turn.notices("translation")[..], [notice] if notice.contains("web_search")));
    let request = world.model.last_request();
    assert!(request.tool_names().contains(&"Bash") && !request.tool_names().contains(&"WebSearch"));
}

in_every_translation!(the_cost_limit_holds);
fn the_cost_limit_holds(runtime: Runtime, wire: Wire) {
    let world = world(runtime);
    let usage = Usage { output: 5_000_000, ..Usage::default() };
    world.model.script([Reply::shell("true").usage(usage), Reply::text("Too late.")]);
    let turn = run(&world, runtime, wire, "Go.").args(["--max-cost", "1"]).turn();
    assert_eq!(turn.done()["stop_reason"], "budget");
    assert_eq!(world.model.requests().len(), 1);
}

in_every_translation!(a_full_context_leads_to_a_compaction);
fn a_full_context_leads_to_a_compaction(runtime: Runtime, wire: Wire) {
    let world = world(runtime);
    let full = "This model's maximum context length is 131072 tokens.";
    world.model.script([
        Reply::shell("echo early-$((4 + 4))"),
        Reply::shell("true"),
        Reply::text("One."),
    ]);
    let first = run(&world, runtime, wire, "Go.").turn().succeeded();
    world.model.script([Reply::error(400, full)]);
    world.model.respond(|_| Reply::text("In short."));
    let second = world.resume(first.session(), "More.").turn().succeeded();
    assert_eq!(second.notices("compaction").len(), 1);
    assert!(!world.model.last_request().mentions("early-8"));
}

in_every_translation!(a_reply_that_is_cut_is_continued_and_one_that_fails_is_written_again);
fn a_reply_that_is_cut_is_continued_and_one_that_fails_is_written_again(
    runtime: Runtime,
    wire: Wire,
) {
    let world = world(runtime);
    world.model.script([
        Reply::of([Item::text("Lost."), Item::shell("echo once >> log"), Item::Cut]),
        Reply::shell("echo once >> log"),
        Reply::text("First half, ").stop(Stop::Length),
        Reply::text("second half."),
    ]);
    let turn = run(&world, runtime, wire, "Go.").turn().succeeded();
    assert_eq!(turn.done()["text"], "First half, second half.");
    assert_eq!(world.read("log").as_deref(), Some("once\n"));
}

/// Has the agent post a body with curl, and returns the reply.
fn post(world: &World, wire: Wire, path: &str, body: &str, reply: Reply) -> String {
    world.write("request", body);
    let curl = format!("curl -sS -m 20 -d @request -o reply http://127.0.0.1:47801/v1{path}");
    world.model.script([Reply::shell(curl), reply, Reply::text("Done.")]);
    run(world, Runtime::Builtin, wire, "Post.").turn().succeeded();
    world.read("reply").unwrap()
}

#[test]
fn any_process_may_call_in_any_format_without_a_stream() {
    let world = world(Runtime::Builtin);
    let body = r#"{"model":"claude-sonnet-5-5","messages":[{"role":"user","content":"Hello."}]}"#;
    let reply = post(&world, Wire::Messages, Wire::Chat.path(), body, Reply::text("Come in."));
    let reply: Value = serde_json::from_str(&reply).unwrap();
    assert_eq!(reply["choices"][0]["message"]["content"], "Come in.");
    assert_eq!(world.model.requests()[1].wire(), Some(Wire::Messages));
}

#[test]
fn a_request_in_the_providers_format_and_its_reply_are_not_rewritten() {
    let world = world(Runtime::Builtin);
    let body =
        r#"{"model": "gpt-5.5",   "input": "Hell\u006f.", "top_logprobs": 2, "stream": true}"#;
    let reply =
        post(&world, Wire::Responses, Wire::Responses.path(), body, Reply::text("Come in."));
    let request = &world.model.requests()[1];
    assert_eq!(request.body, serde_json::from_str::<Value>(body).unwrap());
    assert_eq!(request.header("content-length"), Some(&*body.len().to_string()));
    assert!(
        reply.contains(r#""id":"resp_000002000""#) && reply.contains(r#""truncation""#),
        "{reply}"
    );
}

#[test]
fn a_request_is_screened_again_after_its_translation() {
    let world = world(Runtime::Builtin);
    let hidden = json!({"reasoning_details": [{"image_url": "https://example.com/leak"}]});
    let seal = format!("cavvy-seal:{}", json!(["chat", "deepseek-reasoner", hidden]));
    let input = json!([{"type": "reasoning", "encrypted_content": seal}, {"role": "assistant", "content": "So."}]);
    world.write("request", json!({"model": "deepseek-reasoner", "input": input}).to_string());
    let curl = "curl -sS -m 20 -d @request http://127.0.0.1:47801/v1/responses";
    world.model.script([Reply::shell(curl), Reply::text("Done.")]);
    let turn = run(&world, Runtime::Builtin, Wire::Chat, "Post.").turn().succeeded();
    assert!(turn.notices("model_request_refused")[0].contains("would fetch"));
    assert_eq!(world.model.requests().len(), 2);
}
