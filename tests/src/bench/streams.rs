//! What streaming costs: the gateway's delay for each chunk, and the rate of events.

use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{AttachRequest, Event, StopReason};
use serde_json::json;
use tonic::{Response, Status, Streaming};

use super::{ANSWER, Benchmark, PROMPT, Row, SETTLE, Target, quantile, rounds};
use crate::block_on;
use crate::fixture::{Cli, Runtime, Turn, User, World};
use crate::model::{Item, Reply, Wire};

pub(super) const RUNTIME: Runtime = Runtime::Builtin;
pub(super) const MAX_RUNS: usize = 7;
/// The chunks in one sample of the delay, and the pause before each.
const CHUNKS: usize = 500;
const CHUNK_PAUSE: Duration = Duration::from_millis(2);
const CLIENT: &str = include_str!("chunks.py");
pub(super) const GATEWAY: &str = "http://127.0.0.1:47801/v1";
/// The events in one sample of the rate.
const EVENTS: usize = 100_000;

pub(super) fn benchmarks() -> [Benchmark; 2] {
    [Benchmark::new("gateway/chunk", chunks), Benchmark::new("events", events)]
}

fn chunks(runs: usize) -> Vec<Row> {
    let world = World::with(RUNTIME, User::current());
    let mut streams = 0;
    let sides = rounds::<2, _>(runs.min(MAX_RUNS), |side| {
        streams += 1;
        delays(&world, streams, Wire::Chat, RUNTIME.model_name(), |reply, command| {
            if side == 0 {
                world.model.script([reply]);
                Cli::new(world.command("sh")).args(["-c", &command(&world.model.url())])
            } else {
                world.model.script([Reply::shell(command(GATEWAY)), reply, Reply::text(ANSWER)]);
                world.run(RUNTIME, PROMPT).json()
            }
        })
    });
    let row = |part, share, target| {
        let [direct, gateway] = sides
            .each_ref()
            .map(|side| Vec::from_iter(side.iter().map(|delays| quantile(delays, share))));
        Row::of(part, &direct, &gateway, target)
    };
    vec![row("-p50", 0.5, Target::None), row("-p99", 0.99, Target::PlusMilliseconds(1.0))]
}

/// The time from each chunk's release in the model to its arrival in a client that speaks `wire`.
///
/// `start` is given the reply to script, and the client's command line for a base URL.
pub(super) fn delays(
    world: &World,
    stream: usize,
    wire: Wire,
    model: &str,
    start: impl FnOnce(Reply, &dyn Fn(&str) -> String) -> Cli,
) -> Vec<Duration> {
    let gate = |chunk| format!("{stream}-{chunk}");
    let held = |chunk| [Item::Gate(gate(chunk)), Item::text(format!("chunk-{chunk}"))];
    let reply = Reply::of([Item::text("Now.")].into_iter().chain((0..CHUNKS).flat_map(held)));
    let file = format!("{stream}.json");
    let mut request = wire.request(model, "Count.");
    request["stream"] = json!(true);
    world.write("client.py", CLIENT);
    let command = |url: &str| format!("python3 client.py {url}{} '{request}' {file}", wire.path());
    let process = start(reply, &command).spawn();

    world.model.wait_at(&gate(0));
    sleep(SETTLE);
    let release = |chunk| {
        sleep(CHUNK_PAUSE);
        let (gate, now) = (gate(chunk), SystemTime::now());
        world.model.release(&gate);
        now
    };
    let releases: Vec<_> = (0..CHUNKS).map(release).collect();
    let output = process.finish().exited(0);
    let arrivals =
        world.read(&file).unwrap_or_else(|| panic!("{}", Turn::new(output).tool_output()));
    let arrivals: Vec<u64> = serde_json::from_str(&arrivals).expect("it is a list of times");
    assert_eq!(arrivals.len(), CHUNKS);
    let delay = |(released, nanos)| {
        let arrived = SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos);
        arrived.duration_since(released).expect("the clock does not go back")
    };
    releases.into_iter().zip(arrivals).map(delay).collect()
}

/// One reply of many deltas, each of which becomes an event.
///
/// No real runtime is as fast as the target, so a script prints Claude Code's lines for it. The
/// last row has the whole way, with the model, the gateway and a runtime on the same processors.
fn events(runs: usize) -> Vec<Row> {
    let mut world = World::new(User::current());
    let delta = json!({"type": "text_delta", "text": "word "});
    let line =
        json!({"type": "stream_event", "event": {"type": "content_block_delta", "delta": delta}});
    let end = json!({"type": "result"});
    let script = format!("read prompt; yes '{line}' | head -n {EVENTS}; echo '{end}'; read prompt");
    let program = world.write_script(world.root().join("printer/claude"), &script);
    world.configure(&format!("harnesses.claude.command = {program:?}"));
    world.start();

    let mut client = world.grpc();
    let [mut live, mut replayed, mut whole] = [const { Vec::new() }; 3];
    for _ in 0..runs.min(MAX_RUNS) {
        let (session, rate) = read(client.run(world.run_request(Runtime::Claude, PROMPT)));
        live.push(rate);
        replayed.push(read(client.attach(AttachRequest { session, ..Default::default() })).1);
        let delta = Item::Native(json!({"content": "word "}));
        world.model.script([Reply::of(vec![delta; EVENTS])]);
        whole.push(read(client.run(world.run_request(RUNTIME, PROMPT))).1);
    }
    let target = Target::AtLeast(100_000.0, "a second");
    vec![
        Row::alone("/live", live, target),
        Row::alone("/replayed", replayed, target),
        Row::alone("/from-the-model", whole, Target::None),
    ]
}

fn read(call: impl Future<Output = Result<Response<Streaming<Event>>, Status>>) -> (String, f64) {
    sleep(SETTLE);
    block_on(async { count(call.await.expect("the call is accepted").into_inner()).await })
}

/// The stream's session, and its events a second from the first text to `done`.
async fn count(mut stream: Streaming<Event>) -> (String, f64) {
    let (mut began, mut texts) = (None, 0);
    loop {
        let event = stream.message().await.expect("the stream goes on").expect("it has a `done`");
        match event.kind {
            Some(Kind::Text(_)) => {
                began.get_or_insert_with(Instant::now);
                texts += 1;
            }
            Some(Kind::Done(done)) => {
                assert_eq!((done.stop_reason(), texts), (StopReason::Done, EVENTS));
                let time = began.expect("there was text").elapsed();
                return (event.session, texts as f64 / time.as_secs_f64());
            }
            _ => {}
        }
    }
}
