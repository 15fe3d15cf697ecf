//! The rules as pure functions, and the proxy against servers on the loopback.

mod greetings;
mod limits;
mod proxy;
mod rules;

use cavvy_egress::{Ceiling, Rules};

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

fn allowing(hosts: &str) -> Rules {
    Rules::new(&words(hosts), &[], &[], Ceiling::default()).unwrap()
}
