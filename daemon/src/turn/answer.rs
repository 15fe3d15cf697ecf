//! Decides what follows a final answer. In this order, each of these may send the agent back to
//! work: a reply that was lost or cut, a full context window, waiting steering messages, the goal,
//! the output schema, the `until` check and the caller.

use cavvy_proto::v1::{StopReason, UserSource};

use super::answer_text::AnswerText;
use super::{Effect, Ending, Schema, Turn, goal};
use crate::events::{notice, user};

/// How often in a row the model is asked to go on with a reply that reached its output limit.
const MAX_CONTINUATIONS: u32 = 3;
/// How much of the end of a cut reply is quoted to an agent that may have dropped it.
const QUOTED_TAIL: usize = 8 << 10;
const AGAIN: &str = "The connection failed, and the reply that you were writing was lost. None of \
    its tool calls ran. Write that reply again from its beginning, and carry on.";
const GO_ON: &str = "Your reply reached the limit on its length. Go on from exactly where it \
    stopped, and repeat nothing. If you were writing a tool call, it did not run: do it in smaller steps.";

/// A prompt to which the model has not completed a reply.
#[derive(Clone)]
pub(super) enum Unanswered {
    /// The turn's own.
    First,
    Later(String),
}

impl Turn {
    pub(super) fn finish(&mut self, outcome: Result<(), String>) {
        self.is_working = false;
        self.close_observed();
        let finish = self.rules.goal.as_mut().and_then(|goal| goal.finish.take());
        let goes_on = finish.is_none() && self.limit.is_none();
        if std::mem::take(&mut self.calls.is_due_again) && goes_on {
            self.reported.answer.discard_message();
            // Gemini CLI forgets a prompt whose first reply has failed.
            return match self.unanswered.clone().filter(|_| self.rules.observes_calls) {
                None => self.send_back(AGAIN.into(), UserSource::Nudge),
                Some(Unanswered::Later(text)) => self.prompt(text),
                Some(Unanswered::First) => {
                    self.is_working = true;
                    self.effects.push(Effect::RepeatPrompt);
                }
            };
        }
        match self.calls.stop.take().filter(|_| goes_on) {
            Some(cavvy_wire::StopReason::Length) => return self.continue_reply(),
            Some(cavvy_wire::StopReason::Filtered) => {
                return self.end(Ending::error("the provider's filter stopped the reply"));
            }
            Some(cavvy_wire::StopReason::Complete) | None => {}
        }
        if goes_on && self.finish_compaction(&outcome) {
            return;
        }
        // The gateway knows the real cause. The runtime was told only that the call had ended.
        let failed = outcome.err().map(|error| {
            self.calls.refusal.take().unwrap_or(format!("{} failed: {error}", self.rules.runtime))
        });
        let failed = self
            .calls
            .failure
            .take()
            .or(failed)
            .or_else(|| self.silent_failure())
            .filter(|_| finish.is_none());
        if let Some(ending) = self.limit.clone().or(failed.map(Ending::error)) {
            return self.end(ending);
        }
        let AnswerText { text: answer, is_truncated, .. } =
            std::mem::take(&mut self.reported.answer);
        let is_cut = is_truncated && finish.is_none();
        if self.deliver_steering() {
            return;
        }
        let ending = match (finish, &mut self.rules.goal) {
            (Some(finish), _) => Some(finish),
            (None, Some(goal)) => goal.judge_prose(answer),
            (None, None) => Some(Ending::new(StopReason::Done, answer)),
        };
        match ending {
            None => self.send_back(goal::NUDGE.into(), UserSource::Nudge),
            Some(ending) if ending.reason == StopReason::Done => self.validate(ending, is_cut),
            Some(ending) => self.end(ending),
        }
    }

    fn continue_reply(&mut self) {
        if self.calls.cuts > MAX_CONTINUATIONS {
            return self.end(Ending::error(format!(
                "the reply reached the model's output limit {} times in a row; ask for less, or raise \
                 the limit with --option max_output_tokens=N if the harness has that option",
                self.calls.cuts
            )));
        }
        self.reported.answer.keep();
        // pi leaves a cut reply out of its history.
        let written = &self.reported.answer.text;
        let tail =
            &written[written.ceil_char_boundary(written.len().saturating_sub(QUOTED_TAIL))..];
        let nudge = match self.rules.observes_calls && !tail.is_empty() {
            true => format!("{GO_ON} It ended with:\n\n{tail}"),
            false => GO_ON.into(),
        };
        self.send_back(nudge, UserSource::Nudge);
    }

    fn validate(&mut self, ending: Ending, is_cut: bool) {
        let answer = ending.report_json.as_ref().unwrap_or(&ending.text);
        // A truncated answer is rejected, because the part that is left could match by itself.
        let check = |schema: &Schema| {
            if is_cut { Err("it is longer than 1 MiB".into()) } else { schema.check(answer) }
        };
        match self.rules.schema.as_ref().map(check).transpose() {
            Ok(output_json) => {
                self.pending_ending = Some(Ending { output_json, ..ending });
                if self.rules.until { self.effects.push(Effect::Check) } else { self.consult() }
            }
            Err(problem) if self.corrected < self.rules.corrections => {
                self.corrected += 1;
                let correction = match self.rules.goal {
                    Some(_) => goal::correction(&problem),
                    None => Schema::correction(&problem),
                };
                self.send_back(correction, UserSource::Nudge);
            }
            Err(problem) => self.end(Ending::error(format!(
                "the answer does not match the output schema after {} corrections: {problem}\n\nThe answer was:\n{answer}",
                self.corrected
            ))),
        }
    }

    pub(super) fn checked(&mut self, failure: Option<String>) {
        match failure {
            Some(text) => self.send_back(text, UserSource::Continuation),
            None => {
                self.emit(notice("check_passed", "the check passed"));
                self.consult();
            }
        }
    }

    fn consult(&mut self) {
        match self.pending_ending.as_ref().filter(|_| self.rules.continuation) {
            Some(ending) => self.effects.push(Effect::Consult(ending.text.clone())),
            None => self.continued(None),
        }
    }

    pub(super) fn continued(&mut self, text: Option<String>) {
        if let Some(text) = text {
            self.streak = Default::default();
            self.send_back(text, UserSource::Continuation);
        } else if let Some(ending) = self.pending_ending.take()
            && !self.deliver_steering()
        {
            self.end(ending);
        }
    }

    /// Sends the waiting steering messages as a prompt, and returns whether it did.
    fn deliver_steering(&mut self) -> bool {
        let steering =
            if self.reached_limit().is_none() { self.take_steering() } else { Vec::new() };
        let goes_on = !steering.is_empty();
        if goes_on {
            self.effects.push(Effect::SaveProgress);
            self.prompt(steering.join("\n\n"));
        }
        goes_on
    }

    pub(super) fn send_back(&mut self, text: String, source: UserSource) {
        let limit = self.limit.clone().or_else(|| self.reached_limit());
        if limit.is_none() || source == UserSource::Continuation {
            self.emit(user(&text, source));
        }
        match limit {
            Some(limit) => self.end(limit),
            None => self.prompt(text),
        }
    }

    fn prompt(&mut self, text: String) {
        (self.is_working, self.pending_ending) = (true, None);
        self.unanswered = Some(Unanswered::Later(text.clone()));
        self.effects.push(Effect::Prompt(text));
    }
}
