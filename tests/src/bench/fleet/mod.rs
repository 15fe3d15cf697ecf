//! What a hub adds to a turn, and what it carries.

mod simulated;

use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use cavvy::v1::event::Kind;
use cavvy::v1::{RunnerState, SessionOptions};
use cavvy::{Client, TurnOptions};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};

use super::memory::{bytes, cpu_time};
use super::{Benchmark, Row, Target, quantile, rounds};
use crate::block_on;
use crate::fixture::{Fleet, Runtime, eventually, process_table};

const RUNNERS: usize = 500;
/// Each runner sends one event at a time, this often, which is more than the target in all.
const PACE: Duration = Duration::from_millis(40);
const EVENTS: u32 = 250;
const IDLE: Duration = Duration::from_secs(20);

pub(super) fn benchmarks() -> [Benchmark; 3] {
    [
        Benchmark::new("fleet/first-event", |runs| first_event(Fleet::start(""), runs)),
        Benchmark::new("fleet/first-event-replicated", |runs| {
            first_event(Fleet::with(2, 3, ""), runs)
        }),
        Benchmark::new("fleet/500-runners", |_| crowd()),
    ]
}

/// From the request for a new session's turn to its `started`, at the runner's own socket and
/// through the hub.
fn first_event(mut fleet: Fleet, runs: usize) -> Vec<Row> {
    fleet.add("a", Runtime::Builtin, "");
    fleet.world.model.respond(|_| crate::model::Reply::text(super::ANSWER));
    let runner = &fleet.runners[0].world;
    let mut own = runner.grpc();
    let hub = fleet.client();
    let request = || cavvy::v1::RunRequest {
        prompt: super::PROMPT.into(),
        options: Some(runner.options()),
        ..Default::default()
    };
    let [direct, through] = rounds(runs + 1, |side| {
        block_on(async {
            let start = Instant::now();
            let call =
                if side == 0 { own.run(request()).await } else { hub.api().run(request()).await };
            let mut events = call.expect("the turn is accepted").into_inner();
            let first = events.message().await.expect("it goes on").and_then(|event| event.kind);
            let time = start.elapsed();
            assert!(matches!(first, Some(Kind::Started(_))));
            events.count().await;
            time
        })
    });
    vec![Row::of("", &direct[1..], &through[1..], Target::PlusMilliseconds(10.0))]
}

/// Runners that speak the real protocol and run nothing, each with one turn and its client.
fn crowd() -> Vec<Row> {
    let fleet = Fleet::start("");
    let (hub, client) = (fleet.hubs[0].daemon().pid(), fleet.client());
    let nats = process_table::descendant(hub, "nats-server").expect("the hub has one").pid();
    let before = bytes(hub, "Rss");
    let mut operator = cavvy::v1::fleet_client::FleetClient::new(fleet.hubs[0].channel());
    let _runners: Vec<_> = (0..RUNNERS)
        .map(|number| {
            let token =
                block_on(operator.create_join_token(cavvy::v1::CreateJoinTokenRequest::default()));
            block_on(simulated::join(
                &token.expect("the hub is up").get_ref().token,
                number,
                PACE,
                EVENTS,
            ))
        })
        .collect();
    eventually("all are online", || {
        let all = block_on(client.runners()).expect("the hub is up");
        all.iter().filter(|runner| runner.state() == RunnerState::Online).count() == RUNNERS
    });
    let spent = |work: &mut dyn FnMut()| {
        let before = [hub, nats].map(cpu_time);
        work();
        [0, 1].map(|at| (cpu_time([hub, nats][at]) - before[at]).as_secs_f64())
    };
    let idle = spent(&mut || sleep(IDLE));
    let linked = bytes(hub, "Rss");

    let (mut arrivals, clients) = (Vec::new(), [(); 4].map(|()| fleet.client()));
    let busy = spent(&mut || {
        let turns =
            (0..RUNNERS).map(|number| crate::EXECUTOR.spawn(follow(clients[number % 4].clone())));
        arrivals =
            block_on(join_all(turns)).into_iter().flat_map(|turn| turn.expect("it ends")).collect();
    });
    assert_eq!(arrivals.len(), RUNNERS * EVENTS as usize);
    let (times, delays): (Vec<Instant>, Vec<Duration>) = arrivals.into_iter().unzip();
    let span = *times.iter().max().expect("some came") - *times.iter().min().expect("some came");
    let (events, runners) = (times.len() as f64, RUNNERS as f64);
    let stored = fleet.hubs[0].shell("du -sb ../.local/state/cavvy/nats/store | cut -f1");
    let note = |part, amount: f64| Row::alone(part, [amount], Target::None);
    vec![
        Row::alone("/events", [events / span.as_secs_f64()], Target::AtLeast(10_000.0, "a second")),
        note("/delay-median-ms", quantile(&delays, 0.5).as_secs_f64() * 1e3),
        note("/delay-p99-ms", quantile(&delays, 0.99).as_secs_f64() * 1e3),
        note("/hub-kb-a-link", (linked - before) / runners / 1e3),
        note("/hub-kb-a-turn", (bytes(hub, "Rss") - linked) / runners / 1e3),
        note("/nats-mb", bytes(nats, "Rss") / 1e6),
        note("/idle-%-of-a-core", (idle[0] + idle[1]) / IDLE.as_secs_f64() * 100.0),
        note("/hub-us-an-event", busy[0] / events * 1e6),
        note("/nats-us-an-event", busy[1] / events * 1e6),
        note("/bytes-an-event", stored.trim().parse::<f64>().expect("du prints a number") / events),
    ]
}

/// When each piece of text came, and how long after the runner had sent it.
async fn follow(client: Client) -> Vec<(Instant, Duration)> {
    let options =
        TurnOptions::new(SessionOptions { workdir: "/work".into(), ..Default::default() });
    let turn = client.run(super::PROMPT, options).await.expect("the turn is accepted");
    let arrival = |event: Result<cavvy::v1::Event, _>| {
        let event = event.expect("the stream goes on");
        let sent = event.time.and_then(|time| SystemTime::try_from(time).ok());
        let delay = sent.and_then(|sent| sent.elapsed().ok()).unwrap_or_default();
        stream::iter(matches!(event.kind, Some(Kind::Text(_))).then(|| (Instant::now(), delay)))
    };
    turn.flat_map(arrival).collect().await
}
