//! The rules as pure functions, and the proxy against servers on the loopback.

mod limits;
mod prefaces;
mod proxy;
mod rules;

use cavvy_egress::{Ceiling, NetworkRules};

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

fn allowing(hosts: &str) -> NetworkRules {
    NetworkRules::new(&words(hosts), &[], &[], Ceiling::default()).unwrap()
}
