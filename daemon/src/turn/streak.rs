//! Ends a turn whose agent makes the same call again and again, and gets the same result.

use super::{Ending, Turn};
use crate::gateway::Purpose;

/// The result of one tool call, reduced to what loop detection compares.
#[derive(Debug, Clone)]
pub enum ToolOutcome {
    /// It slept or polled, which an agent may do any number of times.
    Waited,
    /// The digest covers the tool, its arguments and its result.
    Ran { tool: String, digest: blake3::Hash },
}

/// The identical calls at the end of a conversation.
#[derive(Default)]
pub(super) struct Streak {
    /// The conversation's length in the latest request. A retry has the same.
    position: usize,
    last: Option<blake3::Hash>,
    count: u32,
}

impl Turn {
    pub(super) fn count_streak(
        &mut self,
        purpose: Purpose,
        position: usize,
        outcomes: Vec<ToolOutcome>,
    ) {
        let Some(limit) = self.rules.loop_guards.identical else { return };
        let streak = if purpose == Purpose::SubAgent {
            &mut self.sub_agent_streak
        } else {
            &mut self.streak
        };
        if std::mem::replace(&mut streak.position, position) == position {
            return;
        }
        for outcome in outcomes {
            let ToolOutcome::Ran { tool, digest } = outcome else {
                streak.last = None;
                continue;
            };
            let is_same = streak.last.replace(digest) == Some(digest);
            streak.count = if is_same { streak.count + 1 } else { 1 };
            if is_same && streak.count >= limit {
                let (tool, count) = (crate::text::head(&tool, 200), streak.count);
                return self.halt(Ending::blocked(format!(
                    "stuck repeating {tool}: {count} identical calls in a row had the same result"
                )));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use cavvy_proto::v1::StopReason;

    use super::super::tests::{CALL_REQUESTED, Case};
    use super::super::{CallDecision, Effect, Input, LoopGuardRules, TurnRules};
    use super::*;
    use crate::request::Options;

    /// Each letter is a request with one result: `z` a wait, and a capital a sub-agent's. `=` is a
    /// retry of an `a`, and `!` a message from the owner.
    fn is_blocked(options: Options, letters: &str) -> bool {
        let mut case = Case::new(TurnRules {
            loop_guards: LoopGuardRules::of(&options),
            ..TurnRules::default()
        });
        let mut position = 0;
        for letter in letters.chars() {
            position += usize::from(letter != '=');
            let ran = |byte| ToolOutcome::Ran { tool: "t".into(), digest: blake3::hash(&[byte]) };
            let outcomes = vec![match letter {
                '!' => {
                    case.turn.say("go on").unwrap();
                    continue;
                }
                'z' => ToolOutcome::Waited,
                '=' => ran(b'a'),
                _ => ran(letter as u8),
            }];
            let purpose =
                if letter.is_uppercase() { Purpose::SubAgent } else { Purpose::Conversation };
            case.feed(Input::Outcomes { purpose, position, outcomes });
        }
        let stops =
            matches!(case.feed(CALL_REQUESTED).pop(), Some(Effect::Admit(CallDecision::Answer(_))));
        stops && case.fail().reason == StopReason::Blocked
    }

    #[test]
    fn only_an_unbroken_streak_counts() {
        let three = || Options { max_repeats: Some(3), ..Options::default() };
        for letters in ["aaa", "baaa", "AAA", "aBaCa"] {
            assert!(is_blocked(three(), letters), "{letters}");
        }
        for letters in ["aa", "aabaa", "aazaa", "zzzz", "aa==", "aa!aa"] {
            assert!(!is_blocked(three(), letters), "{letters}");
        }
    }

    #[test]
    fn the_repeat_guards_own_count_does_not_shorten_the_streak() {
        let guarded =
            Options { repeat_guard: Some(true), max_repeats: Some(2), ..Options::default() };
        for options in [Options::default(), guarded] {
            let blocked = [29, 30].map(|count| is_blocked(options.clone(), &"a".repeat(count)));
            assert_eq!(blocked, [false, true]);
        }
    }
}
