//! Applies policies and loop guards to a model's reply before the runtime sees it.

use cavvy_policy::{Call, Phase, Subject};
use cavvy_wire::{HeldReply, NativeCall};
use serde_json::json;

use super::{Denial, Enforcer, Signal, TURN_ENDED};
use crate::gateway::Purpose;
use crate::harness::{DENIED_TOOL_PREFIX, MappedCall};
use crate::history::memory::Memo;
use crate::lock::lock;
use crate::plan::host_tools::ToolKind;
use crate::turn::{GoalTool, Input, MAX_TEXT, ProposedCall};

/// A reply with more calls than this ends the turn.
pub(super) const MAX_CALLS: usize = 256;
/// The model is not shown larger arguments of a call that did not run.
const MAX_KEPT_ARGUMENTS: usize = 256 << 10;

impl Enforcer {
    pub(super) async fn review_reply(
        &self,
        purpose: Purpose,
        held: &mut HeldReply,
    ) -> Result<(), String> {
        self.disable_text_calls(held).await;
        self.judge_text(purpose, held).await;
        if held.calls.is_empty() || !(self.context.policy.holds_calls || self.observes_calls()) {
            return Ok(());
        }
        if held.calls.len() > MAX_CALLS {
            return Err(format!("the model made more than {MAX_CALLS} tool calls in one reply"));
        }
        for call in &mut held.calls {
            self.judge_goal_summary(call).await;
            if self.has_policy_on(Phase::ToolCall) {
                self.context.policy.tool_mapper.make_absolute(call);
            }
        }
        let mapped: Vec<_> = held.calls.iter().map(|call| self.map_call(call)).collect();
        let pairs = held.calls.iter().zip(&mapped);
        let proposals: Vec<_> = pairs.map(|(native, call)| self.proposal(native, call)).collect();
        let guarded =
            self.context.settings.loop_guards.hold_calls() || self.context.settings.goal.is_some();
        let repeats = if guarded {
            self.query(|reply| Signal::Propose(proposals.clone(), purpose, reply))
                .await
                .ok_or(TURN_ENDED)?
        } else {
            vec![None; proposals.len()]
        };

        let noted = self.note_writes(&mapped).await;
        noted.ok_or("the sandbox's files cannot be opened to judge an edit")?;
        let (mut swaps, mut allowed, mut edits) = (Vec::new(), Vec::new(), Vec::new());
        let mut passed = Vec::new();
        let calls = held.calls.iter_mut().zip(mapped).zip(proposals).zip(repeats);
        for (((native, MappedCall { call, is_host }), proposal), repeat) in calls {
            let edit = call.written().is_some_and(|it| !it.is_empty()).then(|| call.clone());
            let instead = match repeat {
                Some(told) => Some(told),
                None => self.judge_call(call, &edits, &proposal).await,
            };
            passed.extend((instead.is_none() && self.observes_calls()).then(|| proposal.clone()));
            match instead {
                Some(result) => swaps.push(swap(native, result)),
                None if is_host || self.context.policy.is_over_http(&proposal.name) => {
                    allowed.push(proposal)
                }
                None => edits.extend(edit),
            }
        }
        self.memory().record(swaps).await.map_err(|error| error.to_string())?;
        lock(&self.allowed_calls).append(&mut allowed);
        if !passed.is_empty() {
            self.input(Input::Passed(passed)).await;
        }
        Ok(())
    }

    /// The parts of a cut reply are joined in the answer, so each is judged with those before it.
    async fn judge_text(&self, purpose: Purpose, held: &mut HeldReply) {
        let is_answer = purpose == Purpose::Conversation;
        let mut text =
            if is_answer { std::mem::take(&mut *lock(&self.cut_text)) } else { String::new() };
        if let Some(part) = held.text.take() {
            let verdict = self.judge(Subject::Output(format!("{text}{part}"))).await;
            held.replacement =
                verdict.err().as_ref().map(Denial::marker).or(held.replacement.take());
            text += held.replacement.as_deref().unwrap_or(&part);
        }
        if is_answer && held.is_cut && held.calls.is_empty() {
            *lock(&self.cut_text) = crate::text::without_middle(&text, MAX_TEXT).into();
        }
    }

    /// The summary given to a goal's `finish` becomes the turn's answer, so policies on output
    /// apply to it.
    async fn judge_goal_summary(&self, native: &mut NativeCall) {
        if !self.has_policy_on(Phase::Output) {
            return;
        }
        let Call { names, input, .. } = self.map_call(native).call;
        let tool = names.first().and_then(|name| self.context.policy.host_tools.find(name));
        if tool.is_some_and(|tool| matches!(tool.kind, ToolKind::Goal(GoalTool::Finish))) {
            let report =
                input.get("report").map(|report| format!("\n{report}")).unwrap_or_default();
            let message = format!("{}{report}", input["summary"].as_str().unwrap_or_default());
            if let Err(denial) = self.judge(Subject::Output(message)).await {
                native.arguments =
                    json!({"status": input["status"], "summary": denial.marker()}).to_string();
            }
        }
    }

    pub(super) fn map_call(&self, call: &NativeCall) -> MappedCall {
        self.context.policy.tool_mapper.map_call(call)
    }

    pub(super) fn proposal(
        &self,
        native: &NativeCall,
        MappedCall { call, is_host }: &MappedCall,
    ) -> ProposedCall {
        let name = call.names.first().cloned().unwrap_or_default();
        let tool = self.context.policy.host_tools.find(&name).filter(|_| *is_host);
        ProposedCall {
            id: native.id.clone(),
            native_name: native.name.clone(),
            input: call.input.clone(),
            repeatable: tool.map_or(call.inert || call.typed, |tool| tool.repeatable),
            reported: *is_host || !(call.inert || call.typed),
            name,
        }
    }

    /// Applies the policies to a tool call. Returns what the model is told instead, if it may not
    /// run.
    async fn judge_call(
        &self,
        call: Call,
        earlier: &[Call],
        proposal: &ProposedCall,
    ) -> Option<String> {
        let denial = self.judge_after(Subject::ToolCall(call), earlier).await.err()?;
        self.input(Input::Denied { call: proposal.clone(), marker: denial.marker() }).await;
        if denial.refused && !denial.is_explained {
            // When a person denies an approval, a sub-agent's parent turns end too.
            for enforcer in self.ancestry() {
                enforcer.input(Input::Halt(denial.ending())).await;
            }
        }
        Some(denial.marker())
    }
}

/// Replaces a denied call with one to a tool that does not exist, and returns the memo that
/// restores it in later requests. The tool's name identifies it, because a name survives in every
/// runtime's history and a call's id does not.
pub(super) fn swap(native: &mut NativeCall, result: String) -> Memo {
    let (mut call, stand_in) =
        (native.clone(), format!("{DENIED_TOOL_PREFIX}{}", crate::random::id()));
    if call.arguments.len() > MAX_KEPT_ARGUMENTS {
        call.arguments = "{}".into();
    }
    native.swap(&stand_in);
    Memo::Swap { stand_in, call, result }
}
