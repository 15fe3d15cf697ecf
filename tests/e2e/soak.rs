//! A short soak. `make soak` runs the long one.

use std::time::Duration;

use cavvy_tests::soak::{Plan, run};

#[test]
fn load_with_faults_loses_no_turn_and_leaks_nothing() {
    let idle = Duration::from_secs(1);
    run(Plan { seed: 1, turns: 250, commands: 24, agents: 1, idle, flood: 32 << 20 }).unwrap();
}
