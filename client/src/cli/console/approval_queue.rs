//! Holds events back while an approval is being asked, so that no output comes between the question
//! and its answer.

use std::collections::VecDeque;

use cavvy::v1::event::Kind;
use cavvy::v1::{Approval, Event};
use prost::Message;

/// How many bytes of events may wait behind a question. Then they are shown, and it is asked again.
const HELD_LIMIT: usize = 4 << 20;
/// The least size that an event counts as, which bounds the number of waiting events.
const LEAST_SIZE: usize = 1 << 10;

/// Whether the approval at the front of the queue has been shown and answered.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum PromptState {
    #[default]
    Unshown,
    Shown,
    Answered,
}

/// The events that wait to be shown. It stops at each approval until that is resolved.
#[derive(Default)]
pub struct ApprovalQueue {
    pub state: PromptState,
    held: VecDeque<Event>,
    size: usize,
    /// The last stored event of a replay, until it has come. Before it, any approval may turn out
    /// to have been resolved.
    replay_end: Option<u64>,
    /// Pending approvals whose events may lie before the start of the replay.
    earlier: Vec<Event>,
    passes_all: bool,
}

impl ApprovalQueue {
    /// Says that the events from `from` to `last` are stored ones.
    pub fn replay(&mut self, from: u64, last: u64, waiting: Vec<Event>) {
        if from.max(1) <= last {
            (self.replay_end, self.earlier) = (Some(last), waiting);
        } else {
            self.held.extend(waiting);
        }
    }

    /// Lets everything through from now on.
    pub fn pass_all(&mut self) {
        self.passes_all = true;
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
            let is_over = end.is_some() || self.passes_all;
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
            match (std::mem::take(&mut self.state), is_over) {
                (PromptState::Unshown, true) => return Some(event),
                (PromptState::Unshown | PromptState::Shown, false) => self.held.push_back(event),
                (PromptState::Shown, true) | (PromptState::Answered, _) => {}
            }
        }
    }

    /// The session and the approval that [`Self::pop`] has stopped at.
    pub fn question(&self) -> Option<(&str, &Approval)> {
        let event = self.held.front().filter(|_| self.replay_end.is_none() && !self.passes_all)?;
        Some((&event.session, approval(event)?))
    }

    /// Forgets the question, which the daemon no longer has.
    pub fn dismiss(&mut self) {
        if self.held.pop_front_if(|event| approval(event).is_some()).is_some() {
            self.state = PromptState::Unshown;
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
    fn pass(queue: &mut ApprovalQueue, first_seq: u64, words: &str) -> String {
        let mut out = Vec::new();
        for (word, seq) in words.split(' ').zip(first_seq..) {
            queue.push(event(word, seq));
            out.extend(std::iter::from_fn(|| queue.pop()).map(|event| event.session));
        }
        out.extend(queue.question().map(|(word, _)| format!("[{word}]")));
        out.join(" ")
    }

    #[test]
    fn questions_come_one_at_a_time_with_their_verdicts() {
        let mut queue = ApprovalQueue::default();
        assert_eq!(pass(&mut queue, 1, "x ?a y ?b ?c !b"), "x [?a]");
        queue.state = PromptState::Answered;
        assert_eq!(pass(&mut queue, 7, "!a"), "!a y ?b !b [?c]");
        assert_eq!(queue.state, PromptState::Unshown);
    }

    #[test]
    fn a_replay_asks_only_what_still_waits() {
        let mut queue = ApprovalQueue::default();
        queue.replay(5, 8, vec![event("?early", 0), event("?b", 0)]);
        assert_eq!(pass(&mut queue, 5, "?a"), "");
        assert_eq!(pass(&mut queue, 6, "!a ?b x"), "?a !a [?b]");
        assert_eq!(pass(&mut queue, 9, "!b"), "?b !b x [?early]");
    }

    #[test]
    fn a_flood_passes_and_the_question_is_put_again() {
        let mut queue = ApprovalQueue::default();
        pass(&mut queue, 1, "?a");
        queue.state = PromptState::Shown;
        let flood = "x".repeat(HELD_LIMIT);
        assert!(pass(&mut queue, 2, &flood) == format!("{flood} [?a]"));
        assert_eq!(queue.state, PromptState::Unshown);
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
                let (mut queue, count) = (ApprovalQueue::default(), events.len());
                queue.push(event("?a", 1));
                events.into_iter().for_each(|event| queue.push(event));
                assert_eq!(std::iter::from_fn(|| queue.pop()).count(), count * past);
                assert_eq!(queue.question().unwrap().0, "?a");
            }
        }
    }
}
