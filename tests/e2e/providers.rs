//! The usual providers: their variables, their dialects, and the choice of a harness and a model.

use cavvy_proto::USUAL_PROVIDERS;
use cavvy_tests::fixture::{Cli, Fleet, KEY, Runtime, User, World};
use cavvy_tests::model::{Item, Reply, Usage, Wire};
use serde_json::{Value, json};

/// Without the variables of any provider but these.
fn with_only(providers: &[&str], cli: Cli) -> Cli {
    let others = USUAL_PROVIDERS.iter().filter(|usual| !providers.contains(&usual.name));
    others.fold(cli, |cli, it| cli.without_env(it.key_variable).without_env(it.url_variable))
}

fn answering(runtime: Runtime) -> World {
    let world = World::with(runtime, User::Unprivileged);
    world.model.respond(|_| Reply::text("Hello."));
    world
}

#[test]
fn each_provider_works_from_every_spelling_of_its_variables() {
    let world = answering(Runtime::Builtin);
    for (model, path) in [
        ("openrouter/anthropic/claude-sonnet-5.5", "/api/v1/chat/completions"),
        ("gemini/gemini-pro-latest", "/v1beta/openai/chat/completions"),
        ("azure/gpt-5.5", "/openai/v1/responses"),
        ("deepseek/deepseek-v4-pro", "/v1/chat/completions"),
        ("xai/grok-4.7", "/v1/chat/completions"),
        ("groq/openai/gpt-oss-120b", "/openai/v1/chat/completions"),
        ("mistral/mistral-medium-latest", "/v1/chat/completions"),
        ("anthropic/claude-opus-5-6", "/v1/messages"),
        ("openai/gpt-6.3-astra", "/chat/completions"),
    ] {
        let (provider, name) = model.split_once('/').unwrap();
        let usual = cavvy_proto::UsualProvider::named(provider).unwrap();
        let (keys, urls): (Vec<_>, Vec<_>) =
            (usual.key_variables().collect(), usual.url_variables().collect());
        let run = || with_only(&[], world.run_model(Runtime::Builtin, model, "Hello."));
        for at in 0..keys.len().max(urls.len()) {
            let run = run().env(keys[at % keys.len()], KEY).option("--max-cost", "1");
            run.env(urls[at % urls.len()], world.model.origin()).turn().succeeded();
            let request = world.model.last_request();
            assert_eq!((&*request.path, request.key()), (path, Some(KEY)), "{model}");
            assert_eq!(request.body["model"], name);
            let is_azures_key = provider == "azure" && keys[at].ends_with("API_KEY");
            assert_eq!(request.header("api-key"), is_azures_key.then_some(KEY));
        }
        let keyless = run().env(usual.url_variable, world.model.origin());
        keyless.refused("MISSING_KEY").mentions(&[usual.key_variable]);
    }
}

#[test]
fn a_local_ollama_needs_no_key_and_costs_nothing() {
    let world = answering(Runtime::Builtin);
    let run = with_only(&[], world.run_model(Runtime::Builtin, "ollama/qwen3:8b", "Hello."));
    let run = run.env("OLLAMA_HOST", world.model.address().to_string());
    run.option("--max-cost", "1").turn().succeeded().assert_cost("cost", 0.0);
    let request = world.model.last_request();
    assert_eq!((&*request.path, request.key()), ("/v1/chat/completions", None));
}

#[test]
fn further_variables_reach_their_provider_and_nothing_else() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    let run = |model: &str| {
        (world.run_model(Runtime::Builtin, model, "Look."))
            .env("ANTHROPIC_AUTH_TOKEN", "canary-token")
            .env("ANTHROPIC_CUSTOM_HEADERS", "X-Team: canary-team\r\n\nx-route:canary:route")
            .env("OPENAI_ORG_ID", "canary-organization")
            .env("OPENAI_PROJECT_ID", "canary-project")
    };
    let sent = |cli: Cli| {
        world.model.script([Reply::shell("env; cat ~/.agent/settings.json"), Reply::text("Seen.")]);
        let seen = cli.turn().succeeded().tool_output();
        assert!(seen.contains("PATH=") && !seen.contains("canary"), "{seen}");
        let headers = world.model.last_request().headers.into_iter();
        let ours = headers.filter(|(_, value)| value.contains("canary") || value.contains(KEY));
        ours.map(|(name, value)| format!("{name}: {value}")).collect::<Vec<_>>()
    };
    let claude = || run(Runtime::Claude.model());
    let (token, key) = ("authorization: Bearer canary-token", format!("x-api-key: {KEY}"));
    let custom = ["x-route: canary:route", "x-team: canary-team"];
    assert_eq!(sent(claude()), [token, &key, custom[0], custom[1]]);
    assert_eq!(sent(claude().without_env("ANTHROPIC_API_KEY")), [token, custom[0], custom[1]]);
    let expected = [
        &format!("authorization: Bearer {KEY}"),
        "openai-organization: canary-organization",
        "openai-project: canary-project",
    ];
    assert_eq!(sent(run("openai/gpt-5.5")), expected);

    world.model.script([Reply::error(403, "canary-token of canary-team is refused")]);
    claude().turn().failed_with(&["[key] of [key] is refused"]);
    for lines in ["canary-without-a-name", "Host: canary.example"] {
        let output = claude().env("ANTHROPIC_CUSTOM_HEADERS", lines).output().exited(2);
        let said = output.err();
        assert!(said.contains("ANTHROPIC_CUSTOM_HEADERS") && !said.contains("canary"), "{said}");
    }
    let state = world.state();
    assert_eq!(world.shell(&format!("grep -rls canary '{}' || true", state.display())), "");
}

#[test]
fn the_daemons_variables_and_a_callers_are_never_mixed() {
    let mut world = World::new(User::Unprivileged);
    world.write("credentials/keys_OPENAI_PROJECT_ID", "the-daemons-project");
    let mut daemon = world.command(world.binary("cavvyd"));
    daemon.env("CREDENTIALS_DIRECTORY", world.workdir().join("credentials"));
    daemon.env("CODEX_API_KEY", "the-daemons-key").env("OPENAI_API_BASE", world.model.url());
    world.start_as(daemon);
    world.model.respond(|_| Reply::text("Hello."));
    for (brought, expected) in [
        (&[][..], [Some("the-daemons-key"), Some("the-daemons-project"), None]),
        (&["openai"], [Some(KEY), None, Some("the-callers")]),
    ] {
        let run = world.run(Runtime::Builtin, "Hello.").env("OPENAI_ORGANIZATION", "the-callers");
        with_only(brought, run).turn().succeeded();
        let sent = world.model.last_request();
        let found = [sent.key(), sent.header("openai-project"), sent.header("openai-organization")];
        assert_eq!(found, expected);
    }
}

#[test]
fn a_runner_chooses_by_its_own_keys() {
    let mut fleet = Fleet::start("");
    let mut runner = fleet.candidate(Runtime::Builtin, "");
    let config = runner.world.read(runner.world.config()).unwrap();
    let lines: Vec<_> = config.lines().filter(|line| !line.starts_with("model")).collect();
    runner.world.configure(&lines.join("\n"));
    let mut daemon = runner.world.command(runner.world.binary("cavvyd"));
    daemon.args(["--join", &fleet.join_token(), "--name", "a"]);
    daemon.env("XAI_API_KEY", "the-runners-key").env("XAI_API_BASE", fleet.world.model.url());
    runner.world.start_as(daemon);
    fleet.runners.push(runner);
    fleet.await_state("a", "online");

    fleet.world.model.script([Reply::text("Hello.")]);
    fleet.at(0, fleet.operator(["run"]).operands(["Hello."])).turn().succeeded();
    let request = fleet.world.model.last_request();
    assert_eq!(request.body["model"], "grok-4.7");
    assert_eq!(request.key(), Some("the-runners-key"));
}

#[test]
fn the_harness_and_the_model_fit_the_keys_that_are_there() {
    let world = answering(Runtime::Codex);
    let chosen = |cli: Cli| {
        let turn = cli.operands(["Hello."]).turn().succeeded();
        let shown = world.cavvy(["show", "--json", turn.session()]).output().exited(0).out();
        let shown: Value = serde_json::from_str(&shown).unwrap();
        ["harness", "model"].map(|key| shown[key].as_str().unwrap().to_owned()).join(" ")
    };
    let run = |keys: &[&str]| with_only(keys, world.cavvy(["run"]));
    assert_eq!(chosen(run(&["anthropic"])), "builtin anthropic/claude-sonnet-5-5");
    assert_eq!(chosen(run(&["xai", "ollama"])), "builtin xai/grok-4.7");
    run(&[]).operands(["Hello."]).refused("MISSING_KEY").mentions(&["OPENAI_API_KEY"]);
    let half = run(&[]).env("AZURE_API_KEY", KEY).operands(["Hello."]);
    half.refused("UNKNOWN_PROVIDER").mentions(&["AZURE_OPENAI_ENDPOINT"]);

    world.install(Runtime::Claude);
    world.install(Runtime::Opencode);
    let both = || run(&["openai", "anthropic"]).env("ANTHROPIC_MODEL", "claude-haiku-4-5");
    assert_eq!(chosen(both()), "codex openai/gpt-5.5");
    assert_eq!(chosen(both().without_env("OPENAI_API_KEY")), "claude anthropic/claude-haiku-4-5");
    let named = both().option("--model", "anthropic/claude-sonnet-4-5");
    assert_eq!(chosen(named), "claude anthropic/claude-sonnet-4-5");
    assert_eq!(chosen(run(&["deepseek"])), "opencode deepseek/deepseek-v4-pro");
    let translated = run(&["anthropic"]).option("--harness", "codex");
    assert_eq!(chosen(translated), "codex anthropic/claude-sonnet-5-5");
    assert_eq!(world.model.last_request().wire(), Some(Wire::Messages));
}

cases!(an_alias_goes_out_as_the_model_that_it_stands_for:
    claude(Runtime::Claude),
    builtin(Runtime::Builtin),
);
fn an_alias_goes_out_as_the_model_that_it_stands_for(runtime: Runtime) {
    let world = answering(runtime);
    let run = world.run_model(runtime, "anthropic/opus[1m]", "Hello.");
    run.option("--max-cost", "1").turn().succeeded();
    let model = world.model.last_request().body["model"].as_str().unwrap().to_owned();
    assert!(model.starts_with("claude-opus-") && !model.contains('['), "{model}");
}

#[test]
fn a_variable_says_what_an_alias_stands_for() {
    let world = answering(Runtime::Builtin);
    let default = world.cavvy(["run", "--harness", "builtin"]).operands(["Hello."]);
    let named = world.run_model(Runtime::Builtin, "anthropic/opus", "Hello.");
    for (run, model) in [(with_only(&["anthropic"], default), "middle"), (named, "large")] {
        let run = run.env("ANTHROPIC_DEFAULT_OPUS_MODEL", "large");
        run.env("ANTHROPIC_DEFAULT_SONNET_MODEL", "middle").turn().succeeded();
        assert_eq!(world.model.last_request().body["model"], model);
    }
}

#[test]
fn claude_code_gets_its_long_context_and_its_sub_agents_get_the_sessions_model() {
    let world = World::with(Runtime::Claude, User::Unprivileged);
    let task = json!({
        "description": "Look", "prompt": "Look.", "subagent_type": "general-purpose",
        "model": "fable",
    });
    world.model.script([Reply::of([Item::call("Agent", task)])]);
    world.model.script([Reply::text("The sub-agent looked."), Reply::text("Done.")]);
    let run = world.run_model(Runtime::Claude, "anthropic/claude-sonnet-4-5[1m]", "Delegate.");
    let turn = run.turn().succeeded();
    assert!(turn.tool_output().contains("The sub-agent looked."), "{}", turn.tool_output());
    let request = world.model.last_request();
    assert_eq!(request.body["model"], "claude-sonnet-4-5");
    assert!(request.header("anthropic-beta").is_some_and(|betas| betas.contains("context-1m")));
}

#[test]
fn codex_searches_the_web_on_its_newer_models_and_the_search_is_paid_for() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    let action = json!({"type": "search", "query": "sloe"});
    let search =
        json!({"type": "web_search_call", "id": "ws_1", "status": "completed", "action": action});
    let usage = Usage { input: 1000, output: 0, ..Usage::default() };
    world.model.script([Reply::of([Item::Native(search), Item::text("Found.")]).usage(usage)]);
    let run = world.run_model(Runtime::Codex, "openai/gpt-6.3-astra", "Search.");
    let turn = run.option("--provider-tool", "web_search").turn().succeeded();
    assert!(world.model.last_request().tool_names().contains(&"web_search"));
    turn.assert_cost("cost", 0.008 + 0.01);
}

cases!(opencode_gives_a_provider_back_the_reasoning_that_it_wants:
    gemini("gemini/gemini-pro-latest", "/tool_calls/0/extra_content/google/thought_signature"),
    openrouter("openrouter/google/gemini-4-hydrogen", "/reasoning_details/0/data"),
    groq("groq/openai/gpt-oss-120b", "/reasoning"),
);
fn opencode_gives_a_provider_back_the_reasoning_that_it_wants(model: &str, place: &str) {
    let world = World::with(Runtime::Opencode, User::Unprivileged);
    // The conversation begins under the name that opencode has for any other provider.
    world.model.script([Reply::text("Noted.")]);
    let first = world.run(Runtime::Opencode, "The code word is sloe.").turn().succeeded();

    let function = json!({"name": "bash", "arguments": r#"{"command":"true","description":"x"}"#});
    let mut delta =
        json!({"tool_calls": [{"index": 0, "id": "c1", "type": "function", "function": function}]});
    match model.split_once('/').unwrap().0 {
        "gemini" => {
            delta["tool_calls"][0]["extra_content"] =
                json!({"google": {"thought_signature": "sealed"}});
        }
        "openrouter" => {
            let detail = json!({"type": "reasoning.encrypted", "data": "sealed", "id": "c1"});
            delta["reasoning_details"] = json!([detail]);
        }
        _ => delta["reasoning"] = json!("sealed"),
    }
    world.model.script([Reply::of([Item::Native(delta)]), Reply::text("Ran.")]);
    let turn = world.resume(first.session(), "Run.").option("--model", model).turn().succeeded();
    assert_eq!(turn.done()["usage"]["input_tokens"], 200);
    let request = world.model.last_request();
    let messages = request.body["messages"].as_array().unwrap();
    let call = messages.iter().find(|message| message["tool_calls"].is_array()).unwrap();
    assert_eq!(call.pointer(place), Some(&json!("sealed")), "{call}");
    assert!(request.mentions("sloe"));
}

cases!(the_output_limit_has_the_name_that_the_server_knows:
    opencode(Runtime::Opencode),
    builtin(Runtime::Builtin),
);
fn the_output_limit_has_the_name_that_the_server_knows(runtime: Runtime) {
    let world = answering(runtime);
    for (model, expected) in [
        ("openai/gpt-5.5", json!([null, 900])),
        ("mistral/mistral-medium-latest", json!([900, null])),
    ] {
        let run = world.run_model(runtime, model, "Hello.");
        run.option("--option", "max_output_tokens=900").turn().succeeded();
        let body = world.model.last_request().body;
        assert_eq!(json!([body["max_tokens"], body["max_completion_tokens"]]), expected);
    }
}

#[test]
fn a_stream_that_does_not_ask_for_its_usage_is_counted_or_estimated() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    let body = r#"{"model":"gpt-5.5","stream":true,"messages":[{"role":"user","content":"x"}]}"#;
    let call = format!("curl -s -d '{body}' http://127.0.0.1:47801/v1/chat/completions");
    let usage = Usage { output: 5000, reasoning: 4990, ..Usage::default() };
    let spend = |model: &str, flags: &[&str]| {
        let dear = Reply::text("Dear.").usage(usage);
        world.model.script([Reply::shell(&call), dear, Reply::text("Ok.")]);
        world.run_model(Runtime::Builtin, model, "Spend.").args(flags).turn()
    };
    assert_eq!(spend("groq/gpt-5.5", &[]).succeeded().done()["usage"]["output_tokens"], 5020);
    // Other servers get the request as it was written.
    assert_eq!(spend("openai/gpt-5.5", &[]).succeeded().done()["cost_estimated"], true);
    spend("openai/gpt-5.5", &["--max-cost", "5"]).ended("budget", 1);
}
