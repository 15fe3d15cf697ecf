//! Holds events back while a question is up, so that nothing comes between it and its answer.

use std::collections::VecDeque;

use cavvy::v1::event::Kind;
use cavvy::v1::{Approval, Event};
use prost::Message;

/// How many bytes of events may wait behind a question. Then they are shown, and it is put again.
const HELD_LIMIT: usize = 4 << 20;
/// What an event counts for at least, which bounds their number.
const LEAST_SIZE: usize = 1 << 10;

/// How far the question at the front has come.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Stage {
    #[default]
    Unshown,
    Shown,
    Answered,
}

#[derive(Default)]
pub struct Gate {
    pub stage: Stage,
    held: VecDeque<Event>,
    size: usize,
    /// The last stored event of a replay, until it has come. Before it, any approval may turn out
    /// to have been resolved.
    replay_end: Option<u64>,
    /// Approvals that waited when the replay began, and that it may have begun after.
    earlier: Vec<Event>,
    is_open: bool,
}

impl Gate {
    /// Says that the events from `from` to `last` are stored ones.
    pub fn replay(&mut self, from: u64, last: u64, waiting: Vec<Event>) {
        if from.max(1) <= last {
            (self.replay_end, self.earlier) = (Some(last), waiting);
        } else {
            self.held.extend(waiting);
        }
    }

    /// Lets everything through from now on.
    pub fn open(&mut self) {
        self.is_open = true;
    }

    pub fn push(&mut self, event: Event) {
        let id = match &event.kind {
            Some(Kind::Approval(approval)) => Some(&approval.id),
            Some(Kind::ApprovalResolved(resolved)) => Some(&resolved.id),
            _ => None,
        };
        self.earlier.retain(|earlier| approval(earlier).map(|approval| &approval.id) != id);
        let is_last = self.replay_end.take_if(|last| event.seq >= *last).is_some();
        self.size += size(&event);
        self.held.push_back(event);
        if is_last {
            self.held.extend(self.earlier.drain(..));
        }
    }

    /// The next event to show. An approval comes out only if it was never put as a question.
    pub fn pop(&mut self) -> Option<Event> {
        loop {
            let Some(question) = approval(self.held.front()?) else {
                return self.held.pop_front().inspect(|event| self.size -= size(event));
            };
            let end = self.held.iter().position(|event| match &event.kind {
                Some(Kind::ApprovalResolved(resolved)) => resolved.id == question.id,
                kind => matches!(kind, Some(Kind::Done(_))),
            });
            let is_over = end.is_some() || self.is_open;
            if !is_over && self.size <= HELD_LIMIT {
                return None;
            }
            // A verdict is shown below its own banner, before any other question.
            if let Some(end) =
                end.filter(|end| !matches!(self.held[*end].kind, Some(Kind::Done(_))))
            {
                let verdict = self.held.remove(end)?;
                self.held.insert(1, verdict);
            }
            let event = self.held.pop_front()?;
            match (std::mem::take(&mut self.stage), is_over) {
                (Stage::Unshown, true) => return Some(event),
                (Stage::Unshown | Stage::Shown, false) => self.held.push_back(event),
                (Stage::Shown, true) | (Stage::Answered, _) => {}
            }
        }
    }

    /// The session and the approval that [`Self::pop`] has stopped at.
    pub fn question(&self) -> Option<(&str, &Approval)> {
        let event = self.held.front().filter(|_| self.replay_end.is_none() && !self.is_open)?;
        Some((&event.session, approval(event)?))
    }

    /// Forgets the question, which the daemon no longer has.
    pub fn dismiss(&mut self) {
        if self.held.pop_front_if(|event| approval(event).is_some()).is_some() {
            self.stage = Stage::Unshown;
        }
    }
}

fn approval(event: &Event) -> Option<&Approval> {
    if let Some(Kind::Approval(approval)) = &event.kind { Some(approval) } else { None }
}

/// Approvals count for nothing, since only other events can be let through to make room.
fn size(event: &Event) -> usize {
    if approval(event).is_some() { 0 } else { event.encoded_len().max(LEAST_SIZE) }
}

#[cfg(test)]
mod tests {
    use cavvy::v1::{ApprovalResolved, Delta};

    use super::*;

    /// `?a` is an approval, `!a` its verdict, and anything else text.
    fn event(word: &str, seq: u64) -> Event {
        let kind = match word.split_at(1) {
            ("?", id) => Kind::Approval(Approval { id: id.into(), ..Default::default() }),
            ("!", id) => {
                Kind::ApprovalResolved(ApprovalResolved { id: id.into(), ..Default::default() })
            }
            _ => Kind::Text(Delta { delta: word.into() }),
        };
        Event { session: word.into(), seq, kind: Some(kind), ..Default::default() }
    }

    /// What comes out after these events, and then the question in brackets.
    fn pass(gate: &mut Gate, first_seq: u64, words: &str) -> String {
        let mut out = Vec::new();
        for (word, seq) in words.split(' ').zip(first_seq..) {
            gate.push(event(word, seq));
            out.extend(std::iter::from_fn(|| gate.pop()).map(|event| event.session));
        }
        out.extend(gate.question().map(|(word, _)| format!("[{word}]")));
        out.join(" ")
    }

    #[test]
    fn questions_come_one_at_a_time_with_their_verdicts() {
        let mut gate = Gate::default();
        assert_eq!(pass(&mut gate, 1, "x ?a y ?b ?c !b"), "x [?a]");
        gate.stage = Stage::Answered;
        assert_eq!(pass(&mut gate, 7, "!a"), "!a y ?b !b [?c]");
        assert_eq!(gate.stage, Stage::Unshown);
    }

    #[test]
    fn a_replay_asks_only_what_still_waits() {
        let mut gate = Gate::default();
        gate.replay(5, 8, vec![event("?early", 0), event("?b", 0)]);
        assert_eq!(pass(&mut gate, 5, "?a"), "");
        assert_eq!(pass(&mut gate, 6, "!a ?b x"), "?a !a [?b]");
        assert_eq!(pass(&mut gate, 9, "!b"), "?b !b x [?early]");
    }

    #[test]
    fn a_flood_passes_and_the_question_is_put_again() {
        let mut gate = Gate::default();
        pass(&mut gate, 1, "?a");
        gate.stage = Stage::Shown;
        let flood = "x".repeat(HELD_LIMIT);
        assert!(pass(&mut gate, 2, &flood) == format!("{flood} [?a]"));
        assert_eq!(gate.stage, Stage::Unshown);
    }

    #[test]
    fn up_to_4_mib_and_4096_events_wait_behind_a_question() {
        let sized = |size: usize| {
            let event = Event { session: "x".repeat(size - 5), ..Default::default() };
            assert_eq!(event.encoded_len(), size);
            vec![event]
        };
        for past in [0, 1] {
            for events in [sized((4 << 20) + past), vec![Event::default(); 4096 + past]] {
                let (mut gate, count) = (Gate::default(), events.len());
                gate.push(event("?a", 1));
                events.into_iter().for_each(|event| gate.push(event));
                assert_eq!(std::iter::from_fn(|| gate.pop()).count(), count * past);
                assert_eq!(gate.question().unwrap().0, "?a");
            }
        }
    }
}
