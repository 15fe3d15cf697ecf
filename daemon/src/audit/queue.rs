//! The records that wait to be written, and the counts of repeated ones. It does no I/O.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use cavvy_proto::v1::AuditRecord;
use tokio::time::Instant;

use super::{DAEMON, Entry, Kind};

/// How many records of one kind wait while the store fails. Further ones are only counted.
const MAX_UNWRITTEN: usize = 4096;
/// The first of equal reads or refusals is recorded at once, and their repeats after this time.
const WINDOW: Duration = Duration::from_secs(600);
/// How many different reads, and refusals, an actor gets in a window. Further ones lose their
/// session and details, and so count as repeats.
const MAX_DIFFERENT: usize = 64;
/// How many actions of an actor in a window get the actions' room. Further ones get that of the
/// reads, so that one caller cannot quickly push out what others have done.
const MAX_ACTIONS: usize = 600;

#[derive(Default)]
pub struct Queue {
    unwritten: [Vec<AuditRecord>; 3],
    lost: [u64; 3],
    window_ends: Option<Instant>,
    /// How many actions each actor has had in the window.
    actions: HashMap<String, usize>,
    /// By kind and actor, what the window has seen, and how many of its repeats are not recorded.
    seen: HashMap<(Kind, String), Vec<(AuditRecord, u64)>>,
}

impl Queue {
    /// Says whether there is something new to write.
    pub fn add(&mut self, mut kind: Kind, mut record: AuditRecord, now: Instant) -> bool {
        self.end_window_if_due(now);
        self.window_ends.get_or_insert(now + WINDOW);
        if kind == Kind::Action {
            let count = self.actions.entry(record.actor.clone()).or_default();
            *count += 1;
            if *count > MAX_ACTIONS {
                kind = Kind::Read;
            }
        } else {
            let seen = self.seen.entry((kind, record.actor.clone())).or_default();
            if seen.len() >= MAX_DIFFERENT && seen.iter().all(|(known, _)| *known != record) {
                record.session.clear();
                record.details.retain(|name, _| name == "reason");
            }
            if let Some((_, repeats)) = seen.iter_mut().find(|(known, _)| *known == record) {
                *repeats += 1;
                return false;
            }
            seen.push((record.clone(), 0));
        }
        self.push(kind, record);
        true
    }

    fn push(&mut self, kind: Kind, record: AuditRecord) {
        let unwritten = &mut self.unwritten[kind as usize];
        if unwritten.len() < MAX_UNWRITTEN {
            unwritten.push(AuditRecord { time: Some(SystemTime::now().into()), ..record });
        } else {
            self.lost[kind as usize] += 1;
        }
    }

    pub fn counts_are_due(&self) -> Option<Instant> {
        self.window_ends
    }

    pub fn end_window_if_due(&mut self, now: Instant) {
        if self.window_ends.take_if(|end| *end <= now).is_some() {
            self.add_counts();
            (self.seen, self.actions) = Default::default();
        }
    }

    /// Adds a record for the repeats of each read and refusal so far.
    pub fn add_counts(&mut self) {
        let mut counted = Vec::new();
        for ((kind, _), seen) in &mut self.seen {
            for (record, repeats) in seen.iter_mut().filter(|(_, repeats)| *repeats > 0) {
                let Entry(record) = Entry(record.clone()).with("count", std::mem::take(repeats));
                counted.push((*kind, record));
            }
        }
        counted.into_iter().for_each(|(kind, record)| self.push(kind, record));
    }

    pub fn unwritten(&self, kind: Kind) -> Vec<AuditRecord> {
        self.unwritten[kind as usize].clone()
    }

    /// Takes the oldest records off the queue, and says whether it has others.
    pub fn written(&mut self, kind: Kind, count: usize) -> bool {
        let unwritten = &mut self.unwritten[kind as usize];
        *unwritten = unwritten.split_off(count);
        let lost = std::mem::take(&mut self.lost[kind as usize]);
        if lost > 0 {
            let gap = Entry::new(DAEMON, "gap").with("kind", kind.name()).with("count", lost);
            self.push(kind, gap.0);
        }
        !self.unwritten[kind as usize].is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(queue: &Queue, kind: Kind) -> Vec<u64> {
        let count = |it: &AuditRecord| it.details.get("count").map_or(1, |n| n.parse().unwrap());
        queue.unwritten(kind).iter().map(count).collect()
    }

    #[test]
    fn a_flood_from_many_addresses_makes_66_records_in_10_minutes_and_hides_no_other_actor() {
        let (mut queue, began) = (Queue::default(), Instant::now());
        let refused = |actor, peer| Entry::new(actor, "refused").with("peer", peer).0;
        for peer in 0..10_000 {
            queue.add(Kind::Refusal, refused("unknown", peer), began);
        }
        assert!(queue.add(Kind::Refusal, refused("token:a", 1), began));
        assert_eq!(queue.unwritten(Kind::Refusal).pop().unwrap().details["peer"], "1");
        queue.end_window_if_due(began + Duration::from_secs(599));
        assert_eq!(counts(&queue, Kind::Refusal), [1; 66]);
        queue.end_window_if_due(began + Duration::from_secs(600));
        assert_eq!(counts(&queue, Kind::Refusal)[66..], [10_000 - 65]);
        assert_eq!(queue.counts_are_due(), None);
    }

    #[test]
    fn an_actors_601st_action_in_10_minutes_takes_no_room_from_other_actions() {
        let (mut queue, began) = (Queue::default(), Instant::now());
        for (actor, count, seconds) in [("a", 700, 0), ("b", 1, 0), ("a", 1, 600)] {
            for _ in 0..count {
                queue.add(
                    Kind::Action,
                    Entry::new(actor, "cancel").0,
                    began + Duration::from_secs(seconds),
                );
            }
        }
        assert_eq!(Kind::ALL.map(|kind| queue.unwritten(kind).len()), [602, 100, 0]);
    }

    #[test]
    fn records_beyond_4096_that_wait_leave_a_gap_with_their_number() {
        let mut queue = Queue::default();
        for actor in 0..4099 {
            queue.add(Kind::Action, Entry::new(actor, "remove").0, Instant::now());
        }
        assert!(queue.written(Kind::Action, 4096));
        assert_eq!(queue.unwritten(Kind::Action)[0].action, "gap");
        assert_eq!(counts(&queue, Kind::Action), [3]);
    }
}
