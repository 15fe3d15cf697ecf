//! The official Python SDKs read what the gateway sends, in each format and from each format.
//!
//! They run as the agent's command, so their calls take the way of a runtime's.

use cavvy_tests::fixture::{Runtime, User, World, official_sdks};
use cavvy_tests::model::{HttpError, Item, Reply, Stop, Usage, Wire};
use serde_json::{Value, json};

const CLIENT: &str = include_str!("client.py");
/// In the order in which the client uses them.
const SDKS: [Wire; 4] = [Wire::Responses, Wire::Chat, Wire::Messages, Wire::Gemini];
const THOUGHT: &str = "Two cities need two calls.\n\nThen I can compare them.";
const TEXT: &str = "I will look at \"Zürich\" and 東京 🌦,\nboth at once.";
const NOTE: &str = "Not JSON: {\"quotes\" and a \\ backslash,\non two lines.";
const TOO_LONG: &str = "prompt is too long: 9 tokens > 8 maximum";
const USAGE: Usage = Usage { input: 900, cached: 600, cache_write: 0, output: 70, reasoning: 20 };

/// A reply with reasoning, text and parallel calls, and the calls that the SDK has to find in it.
fn calls(sdk: Wire, provider: Wire, label: &str) -> (Reply, Value) {
    let inputs = ["Zürich", "東京, which is a long way off"].map(|city| json!({"city": city}));
    let mut items = vec![Item::reasoning(THOUGHT, label), Item::text(TEXT)];
    items.extend(inputs.iter().map(|input| Item::call("weather", input.clone())));
    let mut found = Vec::from_iter(inputs.iter().map(|input| json!(["weather", input])));
    // The helpers of the other SDKs know no freeform calls.
    if sdk == Wire::Responses {
        items.push(match provider {
            Wire::Responses => Item::Native(
                json!({"type": "custom_tool_call", "call_id": label.to_lowercase(), "name": "note", "input": NOTE}),
            ),
            Wire::Chat | Wire::Messages | Wire::Gemini => Item::call("note", json!({"input": NOTE})),
        });
        found.push(json!(["note", NOTE]));
    }
    (Reply::of(items), found.into())
}

/// Scripts one SDK's conversation, and returns what it has to read before the two errors.
fn script(world: &World, sdk: Wire, provider: Wire, thought: &str) -> Vec<Value> {
    let read = |thought: &str, text: &str, calls: Value, is_cut: bool| json!({"thought": thought, "text": text, "calls": calls, "is_cut": is_cut, "usage": [900, 600, 70]});
    let mut expected = Vec::new();
    for round in ["streamed", "whole"] {
        // Google's SDK decodes a signature, so this one is base64 by its length.
        let label = format!("{:_<20}", format!("{sdk:?}-{round}"));
        let (reply, found) = calls(sdk, provider, &label);
        world.model.script([reply, Reply::text("Rain.")].map(|reply| reply.usage(USAGE)));
        expected.extend([read(thought, TEXT, found, false), read("", "Rain.", json!([]), false)]);
    }
    let failure = match provider {
        Wire::Responses => Item::Frame(json!({"type": "error", "error": {"message": TOO_LONG}})),
        Wire::Chat | Wire::Messages | Wire::Gemini => {
            Item::Fail(HttpError { status: 400, message: TOO_LONG.into() })
        }
    };
    world.model.script([
        Reply::text("It is a long").stop(Stop::Length).usage(USAGE),
        Reply::error(400, TOO_LONG),
        Reply::of([Item::text("Well,"), failure]),
    ]);
    expected.push(read("", "It is a long", json!([]), true));
    expected
}

cases!(each_sdk_reads_every_reply_and_its_history_is_accepted:
    openai(Wire::Responses, "gpt-5.5", THOUGHT),
    anthropic(Wire::Messages, "claude-sonnet-5-5", THOUGHT),
    deepseek(Wire::Chat, "deepseek-v4-pro", THOUGHT),
    openrouter(Wire::Chat, "anthropic/claude-sonnet-5.5", THOUGHT),
    gemini(Wire::Chat, "gemini-3-pro", ""),
    google(Wire::Gemini, "gemini-3-pro", THOUGHT),
);
fn each_sdk_reads_every_reply_and_its_history_is_accepted(
    provider: Wire,
    model: &str,
    thought: &str,
) {
    let mut world = World::new(User::Unprivileged);
    let (url, wire) = (world.model.url(), format!("{provider:?}").to_lowercase());
    world.configure(&format!("[providers.p]\nbase_url = '{url}'\nwire = '{wire}'\n"));
    world.start();
    world.write("client.py", CLIENT);
    let sdks = official_sdks();
    let python = sdks.join("bin/python");
    let command =
        format!("{} client.py http://127.0.0.1:47801 {model} read.json", python.display());
    world.model.script([Reply::shell(command)]);
    let expected = SDKS.map(|sdk| script(&world, sdk, provider, thought));
    world.model.script([Reply::text("Done.")]);
    let run = world.run_model(Runtime::Builtin, &format!("p/{model}"), "Run the client.");
    let turn = run.option("--mount", &sdks).turn();

    let read = world.read("read.json").unwrap_or_else(|| panic!("{}", turn.tool_output()));
    let read: Vec<Vec<Value>> = serde_json::from_str(&read).unwrap();
    for (index, sdk) in SDKS.into_iter().enumerate() {
        let (replies, errors) = read[index].split_at(expected[index].len());
        assert_eq!(replies, expected[index], "{sdk:?}");
        let words = if sdk == Wire::Gemini { "input token count" } else { "too long" };
        let is_overflow =
            |error: &Value| error["error"].as_str().is_some_and(|it| it.contains(words));
        assert!(errors.len() == 2 && errors.iter().all(is_overflow), "{sdk:?}: {errors:?}");

        // Signatures and results come back, and the model's rules have found them in order.
        let requests = world.model.requests();
        let last = &requests[(index + 1) * read[index].len()];
        let results = &["result 1", "result 2", "result 3"][..2 + usize::from(index == 0)];
        assert_eq!(last.tool_results(), [results, results].concat(), "{sdk:?}");
        for round in ["streamed", "whole"].into_iter().filter(|_| !model.starts_with("deepseek")) {
            assert!(last.mentions(&format!("{sdk:?}-{round}")), "{sdk:?}: {}", last.body);
        }
    }
    assert!(world.model.requests().iter().all(|request| request.wire() == Some(provider)));
    assert_eq!(world.model.refusals(), []);
    turn.succeeded();
}
