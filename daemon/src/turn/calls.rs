//! Decides which model calls may be sent, and counts their tokens and cost.

use std::time::Instant;

use cavvy_proto::v1::{Phase, StopReason};

use super::clock::RESULT_GRACE;
use super::{CallDecision, Effect, Ending, Tally, Turn, TurnRules};
use crate::events::notice;
use crate::gateway::{CallEnd, CallEvent, Purpose};
use crate::journal::Cost;

/// Claude Code answers a 400 with twelve requests, each with fewer optional features.
pub(super) const MAX_FAILED_CALLS: u32 = 16;
const MAX_REFUSAL_NOTICES: u32 = 10;
const MAX_TRANSLATION_NOTICES: usize = 16;

/// The counters of one turn's model calls.
#[derive(Default)]
pub(super) struct Calls {
    /// Calls that were admitted, less those that the provider rejected.
    iterations: u32,
    pub in_flight: u32,
    /// Accepted calls whose cost is not known yet, or never will be.
    uncosted: u32,
    /// The part of the tally's estimate that is for calls still under way.
    open_guess: f64,
    /// Whether a call completed without reporting its usage. An estimate would miss the model's
    /// hidden reasoning.
    unmetered: bool,
    failed: u32,
    refusals: u32,
    /// The notices so far of what translation left out.
    untranslated: Vec<String>,
    /// Why the latest call failed, and why the latest request was refused.
    pub failure: Option<String>,
    pub refusal: Option<String>,
    /// Why the model stopped in the latest call.
    pub stop: Option<cavvy_wire::StopReason>,
    /// Whether the gateway broke off the latest call, to have it made again.
    pub is_due_again: bool,
    /// How many replies in a row reached the output limit with no tool call.
    pub cuts: u32,
    /// Whether the latest reply called tools. It is tracked here because runtimes do not report
    /// every tool.
    pub tools_asked: bool,
    /// Whether a call has been asked for that is not an auxiliary one.
    has_conversed: bool,
    /// How many of the waiting steering messages are in a call that the provider has not accepted
    /// yet.
    steering_sent: usize,
}

impl Turn {
    pub fn tally(&self) -> Tally {
        let unknown = self.tally.cost.unknown || (self.calls.uncosted > 0 && !self.rules.priced);
        Tally { cost: Cost { unknown, ..self.tally.cost }, ..self.tally }
    }

    /// The cost of the calls that have ended. Unlike the tally's, it never falls.
    pub fn cost_so_far(&self) -> Cost {
        let cost = self.tally().cost;
        Cost { guessed: (cost.guessed - self.calls.open_guess).max(0.0), ..cost }
    }

    pub(super) fn admit_waiting(&mut self, now: Instant) {
        while let Some((purpose, _)) = self.waiting_calls.front() {
            // A sub-agent's calls come while the call that started it is still open.
            let is_aside = matches!(purpose, Purpose::SubAgent | Purpose::Auxiliary);
            if !is_aside && (self.loop_guards.awaits_results() || self.observed.awaits_reports()) {
                if now < *self.clock.admit_at.get_or_insert(now + RESULT_GRACE) {
                    return;
                }
                self.give_up_on_reports();
                self.give_up_on_results();
            }
            if !is_aside {
                self.give_up_on_reports();
            }
            self.clock.admit_at = None;
            let Some((purpose, parent_limit)) = self.waiting_calls.pop_front() else { return };
            let decision = self.admit(purpose, parent_limit, now);
            self.effects.push(Effect::Admit(decision));
        }
    }

    fn admit(
        &mut self,
        purpose: Purpose,
        parent_limit: Option<Ending>,
        now: Instant,
    ) -> CallDecision {
        if purpose != Purpose::Auxiliary {
            (self.calls.tools_asked, self.reported.tool_reported) = (false, false);
            self.calls.has_conversed = true;
        }
        // The protocol of such a runtime does not mark where a message begins.
        if self.rules.observes_calls && purpose == Purpose::Conversation {
            self.reported.answer.begin_message();
        }
        let finish = self.rules.goal.as_ref().and_then(|goal| goal.finish.clone());
        if finish.is_none() {
            self.limit = self.limit.take().or(parent_limit).or_else(|| self.reached_limit());
        }
        if let Some(Ending { reason, text, .. }) = self.limit.clone().or(finish) {
            let has_final_reply =
                matches!(reason, StopReason::Done | StopReason::Blocked | StopReason::Denied);
            // A compaction gets no such answer, because the runtime would replace the whole
            // conversation with it.
            return if has_final_reply
                && matches!(purpose, Purpose::Conversation | Purpose::SubAgent)
            {
                CallDecision::Answer(text)
            } else {
                CallDecision::Stop
            };
        }
        self.calls.iterations += 1;
        self.calls.in_flight += 1;
        self.calls.refusal = None;
        // The agent can work while a network approval is pending, so the clock runs again.
        if self.open_approvals.iter().all(|ask| ask.phase == Phase::Network as i32) {
            self.clock.resume(now);
        }
        if purpose != Purpose::Conversation {
            return CallDecision::Go(Vec::new());
        }
        let sent = std::mem::replace(&mut self.calls.steering_sent, self.steering.len());
        CallDecision::Go(self.steering[sent..].into())
    }

    /// Why an agent that hides its failures has ended without the model's answer, if it has.
    pub(super) fn silent_failure(&mut self) -> Option<String> {
        let how = match () {
            () if !self.rules.observes_calls => return None,
            () if self.tally.calls == 0 => "without calling the model",
            () if self.calls.tools_asked => "before the model had the results of its tools",
            () => return None,
        };
        let said = crate::text::without_middle(self.reported.answer.text.trim(), 2000);
        let said = if said.is_empty() { String::new() } else { format!(", and said: {said}") };
        self.calls
            .refusal
            .take()
            .or(Some(format!("{} ended the turn {how}{said}", self.rules.runtime)))
    }

    /// Takes the steering messages that no model call has carried.
    pub(super) fn take_steering(&mut self) -> Vec<String> {
        self.steering.split_off(self.calls.steering_sent)
    }

    pub(super) fn reached_limit(&self) -> Option<Ending> {
        let used_up = |limit: &u32| self.calls.iterations >= *limit;
        let iterations = match &self.rules.goal {
            Some(goal) => used_up(&goal.budget()).then(|| Ending::blocked("budget spent")),
            None => self.rules.max_iterations.filter(used_up).map(|limit| {
                let text = format!("the turn reached its limit of {limit} model calls");
                Ending::new(StopReason::MaxIterations, text)
            }),
        };
        iterations.or_else(|| self.reached_cost())
    }

    /// The limit that this turn has reached, if it also stops the model calls of its sub-agents.
    pub fn subagent_limit(&self) -> Option<Ending> {
        self.limit.clone().or_else(|| self.reached_cost())
    }

    pub fn set_other_attempts_cost(&mut self, cost: f64) {
        self.rules.other_attempts = Some(cost);
    }

    fn reached_cost(&self) -> Option<Ending> {
        let TurnRules { max_cost, max_session_cost, spent, .. } = self.rules;
        let (cost, unknown) = (self.tally.cost.charged(), self.calls.unmetered);
        // Sums of prices are not exact, and a limit that is met to the cent is met.
        let reached = |cost: f64| move |limit: &f64| cost >= limit * (1.0 - 1e-9);
        let shared = self.rules.other_attempts.and_then(|others| {
            let limit =
                max_cost.into_iter().chain(max_session_cost).find(reached(others + cost))?;
            Some((others + cost, limit))
        });
        let text = if let Some((cost, limit)) = shared {
            format!("the attempts have cost ${cost:.4} together, and their limit is ${limit}")
        } else if let Some(limit) = max_cost.filter(reached(cost)) {
            format!("the turn has cost ${cost:.4}, and its limit is ${limit}")
        } else if let Some(limit) = max_session_cost.filter(reached(spent + cost)) {
            format!("the session has cost ${:.4}, and its limit is ${limit}", spent + cost)
        } else if unknown && (max_cost.is_some() || max_session_cost.is_some()) {
            "the provider did not say what a call used, so the cost limit cannot be kept".into()
        } else {
            return None;
        };
        Some(Ending::new(StopReason::Budget, text))
    }

    pub(super) fn count(&mut self, event: &CallEvent) {
        let cost = &mut self.tally.cost;
        match event {
            CallEvent::Accepted { guess } => {
                self.tally.calls += 1;
                cost.guessed += guess;
                self.calls.open_guess += guess;
                self.calls.uncosted += 1;
            }
            CallEvent::Ended(end)
            | CallEvent::Retrying { failed: end, .. }
            | CallEvent::Repaired { failed: Some(end), .. } => {
                self.tally.tokens.add(&end.tokens.unwrap_or_default());
                let unmetered = end.cost.is_none() && end.failure.is_none();
                self.calls.unmetered |= unmetered;
                cost.unknown |= unmetered && end.estimate == 0.0;
                cost.guessed = (cost.guessed - end.guess).max(0.0) + end.estimate;
                self.calls.open_guess = (self.calls.open_guess - end.guess).max(0.0);
                if let Some(known) = end.cost {
                    cost.known += known;
                    self.calls.uncosted = self.calls.uncosted.saturating_sub(1);
                }
            }
            CallEvent::Refused(_)
            | CallEvent::Untranslated(_)
            | CallEvent::Repaired { failed: None, .. } => return,
        }
        self.effects.push(Effect::SaveProgress);
        // A retry does not ask to be admitted, and each may cost as much as a call.
        if let CallEvent::Retrying { .. } | CallEvent::Repaired { .. } = event
            && let Some(limit) = self.reached_cost()
        {
            self.end(limit);
        }
    }

    pub(super) fn own_call(&mut self, event: CallEvent) {
        if let CallEvent::Retrying { notice: message, failed } = &event {
            self.tally.iterations = self.tally.iterations.saturating_sub(failed.accepted.into());
            self.emit(notice("retry", message));
        }
        self.count(&event);
        match event {
            CallEvent::Accepted { .. } => {
                self.tally.iterations += 1;
                self.steering.drain(..std::mem::take(&mut self.calls.steering_sent));
            }
            CallEvent::Retrying { .. } => {}
            CallEvent::Repaired { notice: message, failed } => {
                let was_accepted = failed.is_some_and(|failed| failed.accepted);
                self.tally.iterations = self.tally.iterations.saturating_sub(was_accepted.into());
                self.emit(notice("request_repaired", message));
            }
            CallEvent::Ended(end) => self.call_ended(end),
            CallEvent::Untranslated(message) => {
                let told = &mut self.calls.untranslated;
                if told.len() < MAX_TRANSLATION_NOTICES && !told.contains(&message) {
                    told.push(message.clone());
                    self.emit(notice("translation", message));
                }
            }
            CallEvent::Refused(message) => {
                self.calls.refusals = self.calls.refusals.saturating_add(1);
                if self.calls.refusals <= MAX_REFUSAL_NOTICES {
                    self.emit(notice("model_request_refused", &message));
                }
                self.calls.refusal = Some(message);
            }
        }
    }

    fn call_ended(&mut self, end: CallEnd) {
        let calls = &mut self.calls;
        calls.in_flight = calls.in_flight.saturating_sub(1);
        if end.is_auxiliary && calls.has_conversed {
            // The agent does without a title, and reports a failed summary as its own failure.
            return self.finish_if_waiting();
        }
        calls.tools_asked = end.tool_calls && end.failure.is_none();
        self.compactions.call_ended(&end);
        if !end.accepted {
            calls.iterations = calls.iterations.saturating_sub(1);
        }
        calls.failed = if end.failure.is_some() { calls.failed + 1 } else { 0 };
        if let Some(stop) = end.stop {
            self.unanswered = None;
            let is_cut = stop == cavvy_wire::StopReason::Length && !end.tool_calls;
            calls.cuts = if is_cut { calls.cuts.saturating_add(1) } else { 0 };
        }
        // A summary or a sub-agent's reply does not change how the conversation's latest ended.
        if end.stop.is_some() || end.failure.is_some() {
            (calls.stop, calls.is_due_again) = (end.stop, end.is_due_again);
        }
        calls.failure = end.failure;
        if let Some(failure) = calls.failure.clone().filter(|_| calls.failed >= MAX_FAILED_CALLS) {
            self.end(Ending::error(failure));
        } else {
            self.finish_if_waiting();
        }
    }

    fn finish_if_waiting(&mut self) {
        if let Some((outcome, _)) = self.clock.finishing.take_if(|_| self.calls.in_flight == 0) {
            self.finish(outcome);
        }
    }
}
