//! Carries one call to the provider, and tries again while its failure may pass or can be repaired.
//!
//! A runtime that has seen a part of a failed reply cannot be given another in the same stream. The
//! stream is ended with an error, and the turn prompts the runtime to have the reply written again.
//! That call inherits the retries so far, and its reply is buffered until it is whole. This
//! therefore happens once for a call, however often the provider fails.

use cavvy_wire::repair::{Outcome, SUMMARY_TRIES};
use cavvy_wire::{Wire, exceeds_rate_limit, is_overflow};
use hyper::StatusCode;
use tokio::sync::oneshot;

use super::attempt::Attempt;
use super::downstream::Downstream;
use super::interceptor::{CallEnd, CallEvent, Holds, ModelRequest, Purpose};
use super::repair::Repair;
use super::response::{self, ENDED, Response};
use super::retry::Retry;
use super::upstream::Failure;
use super::{TurnContext, translation};
use crate::lock::lock;

const TOO_LARGE: &str = "the prompt and the agent's instructions do not fit the model's context \
    window even by themselves; put long material in a file that the agent can read in parts, or \
    choose a model with a larger window";
const OVER_RATE_LIMIT: &str = "the prompt and the agent's instructions exceed the account's whole \
    rate limit even by themselves, so waiting cannot help; have the limit raised, shorten the \
    prompt, or use --harness builtin, which needs the fewest tokens";
const NO_SUMMARY: &str = "so the conversation is kept as it was; try again, or with another model";

/// `call` is `admitted` in the provider's format.
pub(super) async fn run(
    turn: &TurnContext,
    admitted: &ModelRequest,
    call: &mut ModelRequest,
    holds: Holds,
    respond: oneshot::Sender<Response>,
) {
    let policy = turn.route.retry_policy;
    let mut downstream = Downstream::new(respond, policy.silence);
    let is_conversation = call.purpose == Purpose::Conversation;
    let inherited = lock(&turn.inherited_retries).take_if(|_| is_conversation);
    // No one watches a summary or a sub-agent's reply grow, and several of those may run at once.
    let buffers = inherited.is_some() || !is_conversation;
    let mut retries = inherited.unwrap_or_default();
    let (mut repair, mut is_full) = (Repair::begin(turn, call), false);
    let (key, mut has_new_key) = (turn.route.provider.key(), false);
    let (failure, end) = loop {
        let sent_key = key.current();
        let mut attempt = Attempt::new(turn, call, holds, buffers, &mut downstream);
        let Err(mut failure) = attempt.run().await else { return };
        let Some(end) = attempt.end(Some(failure.cause.clone())) else { break (failure, None) };
        let flaw = attempt.flaw;
        drop(attempt);
        // A command may give another key every time, so a new one gets a single try.
        has_new_key = failure.status == Some(StatusCode::UNAUTHORIZED)
            && !has_new_key
            && key.refresh(sent_key).await;
        if has_new_key {
            let notice = format!("{}; retry with a new key", failure.cause);
            turn.interceptor.report(CallEvent::Retrying { notice, failed: end }).await;
            continue;
        }
        let outcome = match &failure.error {
            _ if let Some(flaw) = flaw => repair.after_flaw(flaw, call),
            _ if downstream.is_waiting() => mend(turn, admitted, call, &mut repair, &failure).await,
            Some(error) if is_overflow(error) => Outcome::Overflow,
            _ => Outcome::Other,
        };
        match outcome {
            Outcome::Repaired(change) => {
                let notice = format!("{change}, because {}", failure.cause);
                turn.interceptor.report(CallEvent::Repaired { notice, failed: Some(end) }).await;
                continue;
            }
            Outcome::Overflow => (is_full, failure.retry) = (true, Retry::Never),
            Outcome::TooLarge => failure = too_large(&failure),
            Outcome::Other if flaw.is_some() => {
                failure.cause += &format!(" at the last of {SUMMARY_TRIES} tries, {NO_SUMMARY}");
            }
            Outcome::Other => {}
        }
        let is_wanted = downstream.is_waiting() || downstream.is_streaming();
        let Some(delay) = is_wanted.then(|| retries.next(&policy, failure.retry)).flatten() else {
            break (failure, Some(end));
        };
        let most = policy.retries.map(|most| format!(" of {most}")).unwrap_or_default();
        let (cause, count, seconds) = (failure.cause, retries.count, delay.as_secs_f64());
        let notice = format!("{cause}; retry {count}{most} in {seconds:.1} s");
        turn.interceptor.report(CallEvent::Retrying { notice, failed: end }).await;
        tokio::time::sleep(delay).await;
        if !downstream.is_waiting() {
            *lock(&turn.inherited_retries) = Some(retries);
            let end = CallEnd { failure: Some(cause), is_due_again: true, ..CallEnd::default() };
            turn.interceptor.report(CallEvent::Ended(end)).await;
            return downstream.send(call.runtime_wire().final_error(ENDED)).await;
        }
    };
    if let Some(end) = end {
        let failure = Some(last_cause(&failure, retries.count));
        turn.interceptor
            .report(CallEvent::Ended(CallEnd { failure, is_overflow: is_full, ..end }))
            .await;
    }
    give_up(&mut downstream, call.runtime_wire(), failure, is_full).await;
}

/// Changes a call that was refused: to another format if that helps, or else by a repair.
async fn mend(
    turn: &TurnContext,
    admitted: &ModelRequest,
    call: &mut ModelRequest,
    repair: &mut Repair<'_>,
    failure: &Failure,
) -> Outcome {
    let Some(change) = translation::change_format(turn, admitted, call, failure).await else {
        return repair.after(failure, call);
    };
    repair.restart(call);
    Outcome::Repaired(change.into())
}

/// Ends the runtime's request, so that it compacts if the window is full, and otherwise stops.
async fn give_up(downstream: &mut Downstream, wire: Wire, failure: Failure, is_full: bool) {
    if is_full && downstream.is_waiting() {
        downstream.respond(response::overflow(wire));
    } else if is_full {
        downstream.send(wire.overflow_frame()).await;
    } else if downstream.is_waiting() {
        let shown = failure.shown.map(|(status, body)| response::whole(status, body));
        downstream.respond(shown.unwrap_or_else(|| response::ended(wire)));
    } else {
        downstream.send(wire.final_error(ENDED)).await;
    }
}

fn too_large(failure: &Failure) -> Failure {
    let is_rate = failure.error.as_deref().is_some_and(exceeds_rate_limit);
    let why = if is_rate { OVER_RATE_LIMIT } else { TOO_LARGE };
    Failure::permanent(format!("{why} ({})", failure.cause))
}

fn last_cause(failure: &Failure, retries: u32) -> String {
    let mut cause = failure.cause.clone();
    if let Retry::After(Some(asked)) = failure.retry
        && asked.as_secs() > 0
    {
        cause += &format!(" (it asks for a wait of {} s)", asked.as_secs());
    }
    if retries > 0 {
        cause += &format!(" (after {} tries)", retries + 1);
    }
    cause
}
