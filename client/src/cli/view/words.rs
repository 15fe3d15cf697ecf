//! The words for enums, amounts and times.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, SystemTime};

pub use cavvy_proto::words::*;
use prost_types::Timestamp;

use crate::options::Choices;

pub fn choice(value: i32, choices: Choices) -> Option<String> {
    let found = choices.iter().find(|(_, number)| *number == value);
    (value != 0).then(|| found.map_or("unknown", |found| found.0).into())
}

/// A map as `NAME=VALUE` pairs, sorted by name.
pub fn pairs(map: &HashMap<String, String>, separator: &str) -> String {
    let pairs = BTreeMap::from_iter(map).into_iter().map(|(name, value)| format!("{name}={value}"));
    Vec::from_iter(pairs).join(separator)
}

/// A time in RFC 3339, to the second.
pub fn date(timestamp: Option<Timestamp>) -> Option<String> {
    Some(humantime::format_rfc3339_seconds(time(timestamp)?).to_string())
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{} {noun}{}", digits(number as u64), if number == 1 { "" } else { "s" })
}

/// A number with its thousands set apart.
pub fn digits(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", digits(number / 1000), number % 1000),
    }
}

/// A cost, with a mark if it includes an estimate.
pub fn cost(amount: f64, is_estimate: bool) -> String {
    if is_estimate { format!("{} estimated", dollars(amount)) } else { dollars(amount) }
}

pub fn session_cost(session: &cavvy::v1::Session, unknown: &str) -> String {
    session.cost.map_or_else(|| unknown.into(), |amount| cost(amount, session.cost_estimated))
}

pub fn dollars(amount: f64) -> String {
    match amount {
        0.0 | 1.0.. => format!("${amount:.2}"),
        0.0..0.0001 => "<$0.0001".into(),
        _ => format!("${amount:.4}"),
    }
}

pub fn bytes(size: u64) -> String {
    match size {
        ..1000 => format!("{size} B"),
        1000..1_000_000 => format!("{:.1} kB", size as f64 / 1e3),
        1_000_000..1_000_000_000 => format!("{:.1} MB", size as f64 / 1e6),
        _ => format!("{:.1} GB", size as f64 / 1e9),
    }
}

/// An amount of memory, in the units that `--memory` takes.
pub fn memory(size: u64) -> String {
    match size >> 20 {
        0 => format!("{} KiB", size >> 10),
        mebibytes @ 1..1024 => format!("{mebibytes} MiB"),
        mebibytes => format!("{:.1} GiB", mebibytes as f64 / 1024.0),
    }
}

pub fn duration(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        1..60 => format!("{:.1}s", duration.as_secs_f64()),
        seconds @ 60..3600 => format!("{}m {}s", seconds / 60, seconds % 60),
        seconds => format!("{}h {}m", seconds / 3600, seconds / 60 % 60),
    }
}

pub fn ago(then: SystemTime, now: SystemTime) -> String {
    match now.duration_since(then).unwrap_or_default().as_secs() {
        seconds @ ..60 => format!("{seconds}s ago"),
        seconds @ 60..3600 => format!("{}m ago", seconds / 60),
        seconds @ 3600..86_400 => format!("{}h ago", seconds / 3600),
        seconds => format!("{}d ago", seconds / 86_400),
    }
}

/// Says so if a turn's sandbox lacks namespaces.
pub fn weaker_isolation(started: &cavvy_proto::v1::Started) -> Option<&'static str> {
    let layers = &started.isolation;
    let is_weaker = !layers.is_empty() && layers.iter().all(|layer| layer != "namespaces");
    is_weaker.then_some("weaker isolation: landlock")
}
