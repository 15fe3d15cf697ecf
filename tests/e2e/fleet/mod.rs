//! Hubs and runners, on a real NATS.

mod api;
mod faults;
mod joining;
mod nats;
mod placement;
mod storage;
mod uploads;

use cavvy_tests::block_on;
use cavvy_tests::fixture::{Fleet, Runtime};
use serde_json::Value;

/// A hub with one runner, `a`, that has only the built-in harness.
pub fn small(hub: &str, host: &str) -> Fleet {
    let mut fleet = Fleet::start(hub);
    fleet.add("a", Runtime::Builtin, host);
    fleet
}

fn show(fleet: &Fleet, session: &str) -> Value {
    fleet.cavvy(["show", "--json", session]).output().exited(0).json().remove(0)
}

/// A session's events. They have no gap, and each turn has one `started`, and one `done` last.
#[track_caller]
fn log(fleet: &Fleet, session: &str) -> Vec<Value> {
    let events = fleet.cavvy(["log", "--json", session]).output().exited(0).json();
    let (mut turn, mut starts) = (1, 0);
    for (event, seq) in events.iter().zip(1..) {
        assert_eq!((&event["seq"], &event["turn"]), (&seq.into(), &turn.into()), "{events:#?}");
        starts += usize::from(event["type"] == "started");
        if event["type"] == "done" {
            assert_eq!(std::mem::take(&mut starts), 1, "{events:#?}");
            turn += 1;
        }
    }
    assert_eq!(events.last().unwrap()["type"], "done");
    events
}

fn stop_reasons(fleet: &Fleet, session: &str) -> Vec<String> {
    let reason = |event: Value| event["stop_reason"].as_str().map(String::from);
    log(fleet, session).into_iter().filter_map(reason).collect()
}
