//! Requests in Gemini's format, which the agent's command makes as Gemini CLI would.

use cavvy_tests::fixture::{KEY, Runtime, Turn, World};
use cavvy_tests::model::{Item, Reply, Usage, Wire};
use serde_json::{Value, json};

use crate::policies::with_policy;
use crate::translation;

const STREAM: &str = "streamGenerateContent?alt=sse&key=the-sandboxs";
const POLICIES: &str = "\
    [[policy]]\nname = 'a'\non = ['tool_call:bash']\nruns = ['rm']\naction = 'deny'\nreason = 'no rm'\n\
    [[policy]]\nname = 'b'\non = ['tool_result', 'output']\nmatches = 'plum'\naction = 'deny'\nreason = 'no fruit'\n";
/// Sends back the parts of the reply in `0.reply` with a result for each call, spelt as Google also
/// takes it.
const ANSWER: &str = r#"
import json
frames = [json.loads(line[6:]) for line in open("0.reply") if line.strip()]
parts = [part for frame in frames for part in frame["candidates"][0]["content"]["parts"]]
parts = [part for part in parts if not part.get("thought") and part.get("text") != ""]
calls = [part["functionCall"] for part in parts if "functionCall" in part]
results = [{"function_response": {"id": call["id"], "name": call["name"], "response": {"output": "plum"}}} for call in calls]
request = json.load(open("0.request"))
request["contents"] += [{"role": "model", "parts": parts}, {"role": "user", "parts": results}]
json.dump(request, open("1.request", "w"))
"#;

/// The command that posts `N.request`, and leaves `N.reply` and `N.status`.
fn post(number: usize, model: &str, method: &str) -> String {
    format!(
        "curl -sS -m 20 -H x-goog-api-key:the-sandboxs --data-binary @{number}.request -o {number}.reply \
         -w '%{{http_code}}' 'http://127.0.0.1:47801/v1beta/models/{model}:{method}' > {number}.status\n"
    )
}

fn outcome(world: &World, number: usize) -> [String; 2] {
    ["status", "reply"].map(|kind| world.read(format!("{number}.{kind}")).unwrap())
}

fn run(world: &World, model: &str, script: &str, replies: Vec<Reply>) -> Turn {
    world.write("calls.sh", script);
    world
        .model
        .script([vec![Reply::shell("sh calls.sh")], replies, vec![Reply::text("Done.")]].concat());
    let turn = with_policy(world, world.run_model(Runtime::Builtin, model, "Go."), POLICIES).turn();
    assert_eq!(world.model.refusals(), []);
    turn
}

cases!(policies_hold_for_calls_results_and_text:
    on_gemini(Wire::Gemini),
    on_chat(Wire::Chat),
    on_responses(Wire::Responses),
    on_messages(Wire::Messages),
);
fn policies_hold_for_calls_results_and_text(wire: Wire) {
    let (world, model) = (translation::world(Runtime::Builtin), translation::model(wire));
    let name = model.split_once('/').unwrap().1;
    let mut request = Wire::Gemini.request(name, "Say sloe.");
    request["tools"] = json!([{"functionDeclarations": [{"name": "bash"}]}]);
    world.write("0.request", request.to_string());
    world.write("answer.py", ANSWER);
    let script = post(0, name, STREAM) + "python3 answer.py\n" + &post(1, name, "generateContent");
    let calls =
        [Item::reasoning("Two at once.", "c2VhbGVk"), Item::shell("ls"), Item::shell("rm kept")];
    let turn =
        run(&world, model, &script, vec![Reply::of(calls), Reply::text("A plum.")]).succeeded();

    let [_, first] = outcome(&world, 0);
    assert!(first.contains(r#""command":"ls""#) && !first.contains("rm kept"), "{first}");
    let requests = world.model.requests();
    assert!(requests.iter().all(|request| request.wire() == Some(wire)));
    let results = requests[2].tool_results();
    assert!(results[0].contains("no fruit") && results[1].contains("no rm"), "{results:?}");
    assert!(requests[2].mentions("rm kept") && !requests[2].mentions("cavvy_denied"));
    assert!(!requests[2].mentions("plum"));
    assert!(requests[2].mentions(if wire == Wire::Chat { "Two at once." } else { "c2VhbGVk" }));
    let second: Value = serde_json::from_str(&outcome(&world, 1)[1]).unwrap();
    let parts = &second["candidates"][0]["content"]["parts"];
    assert_eq!(parts[0]["text"], "[Denied by policy: no fruit]", "{second}");
    assert_eq!(turn.done()["usage"]["input_tokens"], 400);
}

#[test]
fn googles_own_api_gets_only_what_is_allowed_and_its_usage_is_priced() {
    let world = World::configured(
        Runtime::Builtin,
        cavvy_tests::fixture::User::Unprivileged,
        "[prices.gemini-3-pro]\ninput = 1000\ncached_input = 100\noutput = 10000\n",
    );
    let plain = r#"{"contents": [ {"role": "user", "parts": [{"text": "Hello."}]} ]}"#;
    let knocks = [
        ("gemini-3-pro", STREAM, plain, "200"),
        ("gemini-3-pro", "countTokens", plain, "200"),
        ("gemini-3-flash", "generateContent", plain, "403"),
        ("gemini-3-pro", STREAM, r#"{"tools": {"google_search": {}}}"#, "403"),
        ("gemini-3-pro", "embedContent", plain, "404"),
    ];
    let mut script = String::new();
    for (number, (model, method, body, _)) in knocks.iter().enumerate() {
        world.write(format!("{number}.request"), body);
        script += &post(number, model, method);
    }
    let wait = json!([{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "0.2s"}]);
    let busy = json!({"error": {"code": 429, "message": "Quota exceeded.", "details": wait}});
    let usage = Usage { input: 900, cached: 600, cache_write: 0, output: 70, reasoning: 20 };
    let replies = vec![Reply::raw_error(429, busy), Reply::text("Come in.").usage(usage)];
    let turn = run(&world, "gemini/gemini-3-pro", &script, replies).succeeded();

    for (number, (.., expected)) in knocks.iter().enumerate() {
        let [status, reply] = outcome(&world, number);
        assert_eq!(status, *expected, "{reply}");
        assert_eq!(reply.contains(&format!(r#"{{"error":{{"code":{status},"#)), status != "200");
    }
    assert_eq!(outcome(&world, 1)[1], r#"{"totalTokens":16}"#);
    let requests = world.model.requests();
    let (own, native) =
        ("/v1beta/openai/chat/completions", "/v1beta/models/gemini-3-pro:streamGenerateContent");
    assert_eq!(Vec::from_iter(requests.iter().map(|it| &it.path)), [own, native, native, own]);
    let sent = &requests[2];
    assert_eq!((sent.query.as_deref(), sent.size), (Some("alt=sse"), plain.len()));
    assert_eq!(sent.header("x-goog-api-key"), Some(KEY));
    let events = json!(turn.all("notice")).to_string();
    assert!(events.contains("Quota exceeded.") && events.contains("in 0.2 s"), "{events}");
    // The agent's own two calls cost 0.2 each.
    let cost = turn.done()["cost"].as_f64().unwrap();
    assert!((cost - (0.4 + 0.3 + 0.06 + 0.7)).abs() < 1e-9, "{cost}");
}
