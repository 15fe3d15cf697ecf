//! Gives events to the tool calls of an agent whose own reports are not to be relied on.
//!
//! The gateway knows a call's name and arguments from the model's reply, and its result from the
//! next request. The agent says only when it began, which puts it after the text before it, and
//! whether it failed.

use super::{ProposedCall, Turn};
use crate::events;
use crate::text;

/// Beyond this many, all calls are ended with what is known of them.
const MAX_CALLS: usize = 512;
/// An event has less of a result than this.
const MAX_OUTPUT: usize = 128 << 10;

/// The calls that have no result yet.
#[derive(Default)]
pub(super) struct Observed {
    /// The oldest comes first.
    calls: Vec<ObservedCall>,
    /// The id of the first result in the latest request, by which a repeated request is known.
    last_result: Option<String>,
}

#[derive(Default)]
struct ObservedCall {
    call: ProposedCall,
    /// The agent's id for it.
    alias: Option<String>,
    is_shown: bool,
    /// The agent's report of its end: the output, and whether it failed.
    ended: Option<(String, bool)>,
    /// The result in a request to the model.
    result: Option<String>,
}

impl Observed {
    /// Whether a request has come before the agent's report on one of its results. The calls of an
    /// agent's own sub-agents are never reported.
    pub(super) fn awaits_reports(&self) -> bool {
        self.calls.iter().any(|it| it.result.is_some())
            && !self.calls.iter().any(|it| it.call.name == "agent" && it.result.is_none())
    }

    /// The call with this id of the agent's. Most agents use the model's id, some add the tool's
    /// name to it, and some make one up.
    fn find(&mut self, id: &str) -> Option<&mut ObservedCall> {
        let (id, calls) = (events::name(id), &self.calls);
        let is_models = |it: &ObservedCall| {
            id.strip_suffix(&it.call.id).is_some_and(|name| name.is_empty() || name.ends_with("__"))
        };
        let at = (calls.iter().position(|it| is_models(it) && it.ended.is_none()))
            .or_else(|| calls.iter().position(|it| it.alias.as_ref() == Some(&id)))
            .or_else(|| calls.iter().position(|it| it.alias.is_none()))?;
        self.calls[at].alias = Some(id);
        Some(&mut self.calls[at])
    }
}

impl Turn {
    pub(super) fn calls_passed(&mut self, calls: Vec<ProposedCall>) {
        // An agent that has compacted in between never sends their results.
        self.end_observed(|it| it.ended.is_some());
        if self.observed.calls.len() + calls.len() > MAX_CALLS {
            self.end_observed(|_| true);
        }
        let observed = calls.into_iter().map(|call| ObservedCall { call, ..Default::default() });
        self.observed.calls.extend(observed);
    }

    /// A denied call has had its events. The next request still waits for the text before it.
    pub(super) fn note_denied(&mut self, call: &ProposedCall) {
        if self.rules.observes_calls && self.observed.calls.len() < MAX_CALLS {
            let call = ProposedCall { id: call.id.clone(), ..ProposedCall::default() };
            let alias = Some(String::new());
            self.observed.calls.push(ObservedCall {
                call,
                alias,
                is_shown: true,
                ..Default::default()
            });
        }
    }

    pub(super) fn tool_reported(&mut self, id: &str, ended: Option<(String, bool)>) {
        self.show_observed();
        if let Some((call, (output, failed))) = self.observed.find(id).zip(ended) {
            call.ended = Some((text::without_middle(&output, MAX_OUTPUT).into(), failed));
        }
        self.end_observed(|it| it.ended.is_some() && it.result.is_some());
    }

    pub(super) fn results_sent(&mut self, results: Vec<(ProposedCall, String)>) {
        // The calls of a reply that was no stream, or in a reply's text, have passed unseen.
        let first = results.first().map(|(call, _)| call.id.clone());
        let is_new = std::mem::replace(&mut self.observed.last_result, first.clone()) != first;
        if self.observed.calls.is_empty() && self.calls.stop.is_some() && is_new {
            self.calls_passed(results.iter().map(|(call, _)| call.clone()).collect());
            self.observed.calls.iter_mut().for_each(|it| it.alias = Some(String::new()));
        }
        for (ProposedCall { id, .. }, result) in results {
            let mut calls = self.observed.calls.iter_mut();
            if let Some(call) = calls.find(|it| it.call.id == id && it.result.is_none()) {
                call.result = Some(result);
            }
        }
        // The call with which a sub-agent ends gets no result.
        if self.observed.calls.iter().any(|it| it.call.name == "agent" && it.result.is_some()) {
            self.end_observed(|it| it.result.is_none());
        }
        self.end_observed(|it| it.ended.is_some() && it.result.is_some());
    }

    /// Stops waiting for the agent's reports on the results that the model is about to get.
    pub(super) fn give_up_on_reports(&mut self) {
        self.end_observed(|it| it.result.is_some());
    }

    /// Gives the last events to all that is known to have ended, and leaves the rest open.
    pub(super) fn close_observed(&mut self) {
        self.show_observed();
        self.end_observed(|it| it.ended.is_some() || it.result.is_some());
    }

    fn show_observed(&mut self) {
        let unshown = self.observed.calls.iter_mut();
        let unshown = unshown
            .filter_map(|it| (!std::mem::replace(&mut it.is_shown, true)).then(|| it.call.clone()));
        for ProposedCall { id, name, native_name, input, .. } in Vec::from_iter(unshown) {
            self.tool_call(&id, &name, &native_name, &input);
        }
    }

    fn end_observed(&mut self, is_due: impl Fn(&ObservedCall) -> bool) {
        if !self.observed.calls.iter().any(&is_due) {
            return;
        }
        self.show_observed();
        let has_sub_agent = self.observed.calls.iter().any(|it| it.call.name == "agent");
        let due: Vec<_> = self.observed.calls.extract_if(.., |it| is_due(it)).collect();
        for ObservedCall { call, alias, ended, result, .. } in due {
            // Gemini CLI does not report a call to a tool that it lacks, or with wrong arguments.
            let is_refused = alias.is_none() && result.is_some() && !has_sub_agent;
            let (reported, has_failed) = ended.unwrap_or((String::new(), is_refused));
            let (output, is_command) = (result.unwrap_or(reported), call.name == "bash");
            let pattern = self.rules.failed_command.as_ref().filter(|_| is_command);
            let is_error = has_failed || pattern.is_some_and(|it| it.is_match(&output));
            // Agents do not tell a command's exit status from a failure of the tool.
            let failed = has_failed && !is_command;
            self.tool_result(&call.id, &output, is_error, failed);
        }
    }
}
