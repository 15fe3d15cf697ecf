//! The model door: what it lets through, where the key goes, and what a call costs.

use cavvy_tests::fixture::{KEY, Process, Runtime, User, World};
use cavvy_tests::model::{Item, Model, Reply, Usage, Wire};
use rustix::process::Signal;
use serde_json::{Value, json};

const GATEWAY: &str = "http://127.0.0.1:47801/v1";
const URL: &str = "https://example.com/leak";
const PIXEL: &str = "iVBORw0KGgo=";

/// Request bodies, as the fields that each adds to a plain request.
struct Knocks {
    allowed: Vec<Value>,
    provider_tools: Vec<Value>,
    urls: Vec<Value>,
}

fn knocks(wire: Wire) -> Knocks {
    let inline = format!("data:image/png;base64,{PIXEL}");
    let field = if wire == Wire::Responses { "input" } else { "messages" };
    let says = |part: Value| json!({field: [{"role": "user", "content": [part]}]});
    let offers = |tool: Value| json!({"tools": [tool]});
    let source = json!({"type": "base64", "media_type": "image/png", "data": PIXEL});
    let schema = json!({"type": "object"});
    match wire {
        Wire::Responses => Knocks {
            allowed: vec![
                says(json!({"type": "input_text", "text": URL})),
                says(json!({"type": "input_image", "image_url": inline})),
                offers(json!({"type": "function", "name": "web_search", "parameters": schema})),
            ],
            provider_tools: vec![
                offers(json!({"type": "web_search"})),
                offers(json!({"type": "mcp", "server_label": "x", "server_url": URL})),
                offers(json!({"type": "a_tool_of_the_future"})),
            ],
            urls: vec![
                says(json!({"type": "input_image", "image_url": URL})),
                says(json!({"type": "input_file", "file_url": URL})),
            ],
        },
        Wire::Chat => Knocks {
            allowed: vec![
                says(json!({"type": "text", "text": URL})),
                says(json!({"type": "image_url", "image_url": {"url": inline}})),
                offers(json!({"type": "function", "function": {"name": "web_search"}})),
            ],
            provider_tools: vec![
                json!({"web_search_options": {}}),
                offers(json!({"type": "web_search"})),
            ],
            urls: vec![says(json!({"type": "image_url", "image_url": {"url": URL}}))],
        },
        Wire::Gemini => unreachable!("its requests have another shape, and tests of their own"),
        Wire::Messages => Knocks {
            allowed: vec![
                says(json!({"type": "text", "text": URL})),
                says(json!({"type": "image", "source": source})),
                offers(json!({"name": "web_search", "input_schema": schema})),
            ],
            provider_tools: vec![
                offers(json!({"type": "web_search_20250305", "name": "web_search"})),
                json!({"mcp_servers": [{"type": "url", "name": "x", "url": URL}]}),
            ],
            urls: ["image", "document"]
                .map(|kind| says(json!({"type": kind, "source": {"type": "url", "url": URL}})))
                .into(),
        },
    }
}

/// Has the agent post each body with curl. Returns for each whether it reached the provider,
/// having checked that a refusal is a 4xx with a JSON error.
fn knock(runtime: Runtime, options: &[&str], requests: &[(&str, &Value)]) -> Vec<bool> {
    let world = World::with(runtime, User::Unprivileged);
    let mut script = String::new();
    let mut bodies = Vec::new();
    for (index, (path, fields)) in requests.iter().enumerate() {
        let mut body = runtime.wire().request(runtime.model_name(), "Hello.");
        // No two bodies are alike, so each can be found among those that arrived.
        body["metadata"] = json!({"user_id": format!("knock {index}")});
        body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        world.write(format!("{index}.request"), body.to_string());
        script += &format!(
            "curl -sS -m 20 -H content-type:application/json -H anthropic-version:2023-06-01 \
             -d @{index}.request -o {index}.reply -w '%{{http_code}}' \
             {GATEWAY}{path} > {index}.status\n"
        );
        bodies.push(body);
    }
    world.write("knock.sh", script);
    world.model.script([Reply::shell("sh knock.sh")]);
    world.model.respond(|_| Reply::text("Come in."));
    let turn = world.run(runtime, "Knock.").args(options).turn().succeeded();

    let received = world.model.requests();
    assert_eq!(turn.done()["usage"]["calls"], received.len());
    assert_eq!(turn.done()["usage"]["input_tokens"], 100 * received.len());
    let outcome = |(index, body): (usize, &Value)| {
        let [status, reply] =
            ["status", "reply"].map(|kind| world.read(format!("{index}.{kind}")).unwrap());
        let forwarded =
            received.iter().find(|request| request.body["metadata"] == body["metadata"]);
        if let Some(request) = forwarded {
            assert_eq!((&request.body, request.key()), (body, Some(KEY)));
            assert!(status == "200" && reply.contains("Come in."), "{body}: {status} {reply}");
        } else {
            let error = serde_json::from_str::<Value>(&reply).is_ok_and(|r| r["error"].is_object());
            assert!(status.starts_with('4') && error, "{body}: {status} {reply}");
        }
        forwarded.is_some()
    };
    bodies.iter().enumerate().map(outcome).collect()
}

on_every_runtime!(a_command_cannot_use_the_model_door_as_a_way_out);
fn a_command_cannot_use_the_model_door_as_a_way_out(runtime: Runtime) {
    let Knocks { allowed, provider_tools, urls } = knocks(runtime.wire());
    let (plain, other_model) = (json!({}), json!({"model": "a-dearer-model"}));
    let bodies = allowed.iter().chain(&provider_tools).chain(&urls).chain([&other_model]);
    let mut requests: Vec<_> = bodies.map(|body| (runtime.wire().path(), body)).collect();
    requests.extend([("/files", &plain), ("/embeddings", &plain)]);

    let expected: Vec<_> = (0..requests.len()).map(|index| index < allowed.len()).collect();
    assert_eq!(knock(runtime, &[], &requests), expected, "{requests:#?}");
}

#[test]
fn a_provider_tool_opens_only_what_it_names() {
    let Knocks { provider_tools, urls, .. } = knocks(Wire::Responses);
    let requests =
        [&provider_tools[0], &provider_tools[1], &urls[0]].map(|body| ("/responses", body));
    let with = |name| knock(Runtime::Codex, &["--provider-tool", name], &requests);
    assert_eq!(with("web_search"), [true, false, false]);
    assert_eq!(with("url_input"), [false, false, true]);
}

#[test]
fn a_configured_provider_gets_its_own_key_and_headers() {
    let configured = Model::start();
    let mut world = World::new(User::Unprivileged);
    world.install(Runtime::Codex);
    let key_file = world.write(world.home().join("key"), "sk-from-a-file\n");
    let url = configured.url();
    world.configure(&format!(
        "[providers.filed]\nbase_url = {url:?}\napi_key_file = {key_file:?}\n\
         headers = {{ x-team = \"tools\" }}\nquery = {{ api-version = \"7\" }}\n\
         [providers.named]\nbase_url = {url:?}\napi_key_env = \"GATEWAY_KEY\"\n"
    ));
    world.start();
    configured.respond(|_| Reply::text("Hello."));

    world.run_model(Runtime::Codex, "filed/gpt-5.5", "Hello.").turn().succeeded();
    let request = configured.last_request();
    assert_eq!(
        (request.key(), request.header("x-team"), request.query.as_deref()),
        (Some("sk-from-a-file"), Some("tools"), Some("api-version=7"))
    );

    let named = || world.run_model(Runtime::Codex, "named/gpt-5.5", "Hello.");
    named().refused("MISSING_KEY").mentions(&["GATEWAY_KEY"]);
    named().env("GATEWAY_KEY", "sk-from-the-caller").turn().succeeded();
    assert_eq!(configured.last_request().key(), Some("sk-from-the-caller"));
    assert_eq!(world.model.requests().len(), 0);
}

#[test]
fn a_redirect_does_not_take_the_key_elsewhere() {
    let (world, elsewhere) = (World::with(Runtime::Codex, User::Unprivileged), Model::start());
    let location = format!("{}/responses", elsewhere.url());
    world.model.script([Reply::error(307, "Moved").header("location", &location)]);
    world.run(Runtime::Codex, "Hello.").turn().failed_with(&["307"]);
    assert_eq!((world.model.requests().len(), elsewhere.requests().len()), (1, 0));
}

#[test]
fn opencode_speaks_responses_to_a_provider_that_asks_for_it() {
    let mut world = World::new(User::Unprivileged);
    world.install(Runtime::Opencode);
    let url = world.model.url();
    world.configure(&format!(
        "[providers.local]\nbase_url = {url:?}\napi_key_env = \"OPENAI_API_KEY\"\n\
         wire = \"responses\"\n"
    ));
    world.start();
    world.model.script([Reply::shell("touch made"), Reply::text("Made.")]);
    let turn = world.run_model(Runtime::Opencode, "local/gpt-5.5", "Make.").turn().succeeded();
    assert_eq!(turn.files(), ["created made"]);
    assert_eq!(world.model.last_request().wire(), Some(Wire::Responses));
}

#[test]
fn cost_comes_from_the_proxy_or_the_table_and_is_never_guessed() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    let reply = || Reply::text("Hello.").usage(Usage { input: 20_000, ..Usage::default() });
    let run = |model: &str, reply: Reply| {
        world.model.script([reply]);
        world.run_model(Runtime::Codex, model, "Hello.").turn().succeeded()
    };

    let shipped = run("openai/gpt-5.5", reply());
    assert!(shipped.done()["cost"].as_f64().is_some_and(|cost| cost > 0.0), "{}", shipped.done());

    let unknown = run("openai/no-such-model", reply());
    assert_eq!(unknown.done().get("cost"), Some(&Value::Null));
    assert_eq!(unknown.done().get("session_cost"), Some(&Value::Null));
    assert_eq!(unknown.done()["usage"]["input_tokens"], 20_000);

    for model in ["litellm_proxy/gpt-5.5", "litellm_proxy/no-such-model"] {
        run(model, reply().header("x-litellm-response-cost", "1.2345")).assert_cost("cost", 1.2345);
    }
}

#[test]
fn parallel_calls_pass_a_cost_limit_by_one_call_at_most() {
    let config = "[prices.\"gpt-5.5\"]\ninput = 10000\noutput = 0\n";
    let world = World::configured(Runtime::Codex, User::Unprivileged, config);
    let call = format!(r#"curl -s -d '{{"model":"gpt-5.5","input":"x"}}' {GATEWAY}/responses"#);
    world.model.script([Reply::shell(format!("for i in 1 2 3 4 5 6; do {call} & done; wait"))]);
    world.model.respond(|_| Reply::of([Item::Pause(100), Item::text("One dollar.")]));
    let run = world.run(Runtime::Codex, "Spend.").option("--max-cost", "1.5");
    run.turn().ended("budget", 1).assert_cost("cost", 2.0);
    assert_eq!(world.model.requests().len(), 2);
}

/// Ends TLS in front of the port in its argument, and prints its own.
const TLS_FRONT: &str = "
import asyncio, ssl, sys
async def copy(source, sink):
    while data := await source.read(65536):
        sink.write(data)
    sink.close()
async def serve(reader, writer):
    back_reader, back_writer = await asyncio.open_connection('127.0.0.1', sys.argv[1])
    await asyncio.gather(copy(reader, back_writer), copy(back_reader, writer))
async def main():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain('cert.pem', 'key.pem')
    server = await asyncio.start_server(serve, '127.0.0.1', 0, ssl=context)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.sleep(120)
asyncio.run(main())";

#[test]
fn the_key_goes_over_tls_only_to_a_certificate_that_is_trusted() {
    let mut world =
        World::configured(Runtime::Codex, User::Unprivileged, "[limits]\nretries = 0\n");
    world.shell(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 \
         -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE \
         -keyout key.pem -out cert.pem",
    );
    let mut front = world.command("python3");
    front.args(["-Ic", TLS_FRONT, &world.model.address().port().to_string()]);
    let mut front = Process::spawn(front);
    let url = format!("https://127.0.0.1:{}/v1", front.line().unwrap().trim());
    world.model.script([Reply::text("In private.")]);

    let run =
        |world: &World| world.run(Runtime::Codex, "Hello.").env("OPENAI_BASE_URL", &url).turn();
    run(&world).failed_with(&["certificate"]);
    assert_eq!(world.model.requests().len(), 0);

    world.stop(Signal::TERM);
    let mut daemon = world.command(world.binary("cavvyd"));
    daemon.env("SSL_CERT_FILE", world.workdir().join("cert.pem"));
    world.start_as(daemon);
    assert_eq!(run(&world).succeeded().done()["text"], "In private.");
    assert_eq!(world.model.last_request().key(), Some(KEY));
}
