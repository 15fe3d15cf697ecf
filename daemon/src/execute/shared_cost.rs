//! Adds up the cost of the attempts at one prompt, so that one limit can bind them all.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::lock::lock;
use crate::request::CallerId;

/// How long a group's total outlives its last turn, for the attempts that are still queued.
const KEEP: Duration = Duration::from_secs(24 * 3600);
/// With this many groups, the one that has been idle for longest is forgotten sooner.
const MAX_GROUPS: usize = 10_000;

/// The total of each caller's groups.
#[derive(Default)]
pub struct SharedCosts(Mutex<HashMap<Group, Arc<Mutex<Total>>>>);

type Group = (CallerId, String);

struct Total {
    dollars: f64,
    changed: Instant,
}

/// One turn's part of its group's total. It still counts after this is dropped.
pub struct CostShare {
    total: Arc<Mutex<Total>>,
    own: f64,
}

impl SharedCosts {
    pub fn join(&self, caller: &CallerId, group: &str) -> CostShare {
        let mut groups = lock(&self.0);
        let new = || Arc::new(Mutex::new(Total { dollars: 0.0, changed: Instant::now() }));
        let total = groups.entry((caller.clone(), group.into())).or_insert_with(new).clone();
        let idle = |it: &Arc<Mutex<Total>>| (Arc::strong_count(it) == 1).then(|| lock(it).changed);
        let oldest = (groups.len() > MAX_GROUPS).then(|| groups.values().filter_map(idle).min());
        groups.retain(|_, it| {
            idle(it).is_none_or(|since| since.elapsed() < KEEP && Some(since) != oldest.flatten())
        });
        CostShare { total, own: 0.0 }
    }
}

impl CostShare {
    /// Notes what this turn has cost so far.
    pub fn set(&mut self, dollars: f64) {
        let mut total = lock(&self.total);
        total.dollars += dollars - std::mem::replace(&mut self.own, dollars);
        total.changed = Instant::now();
    }

    pub fn of_others(&self) -> f64 {
        (lock(&self.total).dollars - self.own).max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_total_is_of_one_callers_group_and_outlives_its_turns() {
        let costs = SharedCosts::default();
        let mut first = costs.join(&"a".into(), "g");
        first.set(1.0);
        first.set(3.0);
        drop(first);
        let others = |(caller, group): (&str, _)| costs.join(&caller.into(), group).of_others();
        assert_eq!([("b", "g"), ("a", "h"), ("a", "g")].map(others).to_vec(), [0.0, 0.0, 3.0]);
    }
}
