//! What translation adds to a chunk and to a large request, in each direction.
//!
//! Both sides are a command that calls one provider through the gateway. The baseline speaks the
//! provider's format, and the other side has to be translated.

use std::time::Duration;

use serde_json::{Value, json};

use super::streams::{self, GATEWAY, MAX_RUNS, RUNTIME};
use super::{ANSWER, Benchmark, PROMPT, Row, SETTLE, Target, quantile, rounds};
use crate::fixture::{Cli, User, World};
use crate::model::{Reply, Wire};

const FORMATS: [Wire; 3] = [Wire::Responses, Wire::Chat, Wire::Messages];
const MODEL: &str = "some-model";
/// The large request has this many calls, whose results make it 1 MB.
const CALLS: usize = 250;
const RESULT_LINE: &str = "    let name = format!(\"{first} {last}\"); // a line of code\n";
const RESULT_LINES: usize = 62;

pub(super) fn benchmarks() -> Vec<Benchmark> {
    let pairs = FORMATS.into_iter().flat_map(|client| FORMATS.map(|provider| (client, provider)));
    let benchmark = |(client, provider)| {
        let name = format!("translate/{}-{}", name(client), name(provider));
        Benchmark::new(name, move |runs| measure(client, provider, runs))
    };
    pairs.filter(|(client, provider)| client != provider).map(benchmark).collect()
}

fn name(wire: Wire) -> String {
    format!("{wire:?}").to_lowercase()
}

fn measure(client: Wire, provider: Wire, runs: usize) -> Vec<Row> {
    let mut world = World::new(User::current());
    let (url, wire) = (world.model.url(), name(provider));
    world.configure(&format!("[providers.p]\nbase_url = '{url}'\nwire = '{wire}'\n"));
    world.start();
    let sides = [provider, client];

    let mut stream = 0;
    let [plain, translated] = rounds::<2, _>(runs.min(MAX_RUNS), |side| {
        stream += 1;
        let start = |reply, command: &dyn Fn(&str) -> String| {
            world.model.script([Reply::shell(command(GATEWAY)), reply, Reply::text(ANSWER)]);
            run(&world).json()
        };
        quantile(&streams::delays(&world, stream, sides[side], MODEL, start), 0.99)
    });
    let chunk = Row::of("/p99", &plain, &translated, Target::PlusMilliseconds(1.0));

    for wire in sides {
        world.write(format!("{}.json", name(wire)), large_request(wire).to_string());
    }
    world.model.respond(|_| Reply::text(ANSWER));
    let [plain, translated] = rounds::<2, _>(runs + 1, |side| request_time(&world, sides[side]));
    vec![chunk, Row::of("/1MB", &plain[1..], &translated[1..], Target::PlusMilliseconds(20.0))]
}

fn run(world: &World) -> Cli {
    world.run_model(RUNTIME, &format!("p/{MODEL}"), PROMPT)
}

/// The time from sending the large request to the end of its short reply.
fn request_time(world: &World, wire: Wire) -> Duration {
    let curl = format!(
        "sleep {}; curl -sSf -o /dev/null -w %{{time_total}} -H expect: \
         -H anthropic-version:2023-06-01 --data-binary @{}.json {GATEWAY}{}",
        SETTLE.as_secs_f64(),
        name(wire),
        wire.path()
    );
    world.model.script([Reply::shell(curl)]);
    let output = run(world).turn().succeeded().tool_output();
    Duration::from_secs_f64(output.trim().parse().unwrap_or_else(|_| panic!("curl said {output}")))
}

/// A long conversation of an agent, which is nearly all calls and their results.
fn large_request(wire: Wire) -> Value {
    let (input, output) = (json!({"path": "src/main.rs"}), RESULT_LINE.repeat(RESULT_LINES));
    let (arguments, schema) = (input.to_string(), json!({"type": "object"}));
    let step = |id: String| match wire {
        Wire::Responses => [
            json!({"type": "function_call", "call_id": id, "name": "read", "arguments": arguments}),
            json!({"type": "function_call_output", "call_id": id, "output": output}),
        ],
        Wire::Chat => {
            let function = json!({"name": "read", "arguments": arguments});
            let call = json!({"id": id, "type": "function", "function": function});
            [
                json!({"role": "assistant", "tool_calls": [call]}),
                json!({"role": "tool", "tool_call_id": id, "content": output}),
            ]
        }
        Wire::Gemini => unreachable!("it is not measured"),
        Wire::Messages => {
            let call = json!({"type": "tool_use", "id": id, "name": "read", "input": input});
            let result = json!({"type": "tool_result", "tool_use_id": id, "content": output});
            [
                json!({"role": "assistant", "content": [call]}),
                json!({"role": "user", "content": [result]}),
            ]
        }
    };
    let mut request = wire.request(MODEL, PROMPT);
    request["stream"] = json!(true);
    request["tools"] = json!([match wire {
        Wire::Responses => json!({"type": "function", "name": "read", "parameters": schema}),
        Wire::Chat =>
            json!({"type": "function", "function": {"name": "read", "parameters": schema}}),
        Wire::Messages | Wire::Gemini => json!({"name": "read", "input_schema": schema}),
    }]);
    let history = &mut request[if wire == Wire::Responses { "input" } else { "messages" }];
    let history = history.as_array_mut().expect("a request has a history");
    history.extend((0..CALLS).flat_map(|number| step(format!("call_{number}"))));
    assert!(request.to_string().len() >= 1_000_000);
    request
}
