//! Repairs the requests of a turn that the provider refuses, and those too large for the gateway.

use bytes::Bytes;
use cavvy_wire::repair::{self, Flaw, Outcome, Repairs, Stage};
use http_body_util::BodyExt;
use hyper::body::Incoming;

use super::TurnContext;
use super::interceptor::{CallEvent, ModelRequest, Purpose};
use super::upstream::Failure;
use crate::lock::lock;

/// Anthropic's own limit on a request, which is the history with its images.
pub(super) const MAX_BODY: usize = 32 << 20;
/// The limit on a request with the pictures that are left out of it.
const MAX_READ: usize = 1 << 30;

/// What a turn remembers of its repairs.
#[derive(Default)]
pub(super) struct TurnRepairs {
    repairs: Repairs,
    /// Whether the latest call asked for a summary.
    summarised: bool,
    /// Whether the user knows that the gateway's limit has cost pictures.
    told_of_size: bool,
    /// Whether Responses takes the place of Chat Completions. It is false once that has failed.
    pub prefers_responses: Option<bool>,
}

/// The repairs of one call.
pub(super) struct Repair<'a> {
    turn: &'a TurnContext,
    stage: Stage,
    request: repair::Attempt,
}

impl<'a> Repair<'a> {
    /// Makes the repairs in a call that earlier ones have needed.
    pub(super) fn begin(turn: &'a TurnContext, call: &mut ModelRequest) -> Self {
        let mut memory = lock(&turn.repairs);
        let is_summary = call.purpose == Purpose::Compaction;
        let stage = match std::mem::replace(&mut memory.summarised, is_summary) {
            _ if is_summary => Stage::Summary,
            true => Stage::AfterSummary,
            false if turn.route.conventions.cannot_compact => Stage::AfterSummary,
            false => Stage::Ordinary,
        };
        drop(memory);
        Self::at(stage, turn, call)
    }

    /// Begins again with a call that has been put into another format.
    pub(super) fn restart(&mut self, call: &mut ModelRequest) {
        *self = Self::at(self.stage, self.turn, call);
    }

    fn at(stage: Stage, turn: &'a TurnContext, call: &mut ModelRequest) -> Self {
        let adapted = turn.route.provider.adapt(call.wire, &call.body);
        let request = repair::Attempt::new(call.wire, adapted, stage);
        call.body = lock(&turn.repairs).repairs.apply(&request);
        Self { turn, stage, request }
    }

    /// Changes the call to ask for its summary again, unless it has had all its tries.
    pub(super) fn after_flaw(&mut self, flaw: Flaw, call: &mut ModelRequest) -> Outcome {
        let outcome = self.request.learn(flaw);
        call.body = lock(&self.turn.repairs).repairs.apply(&self.request);
        outcome
    }

    /// Changes the call if that may cure its failure.
    pub(super) fn after(&mut self, failure: &Failure, call: &mut ModelRequest) -> Outcome {
        let Some(error) = &failure.error else { return Outcome::Other };
        let repairs = &mut lock(&self.turn.repairs).repairs;
        let outcome = repairs.learn(&mut self.request, failure.status.map(Into::into), error);
        if let Outcome::Repaired(_) = outcome {
            call.body = repairs.apply(&self.request);
        }
        outcome
    }
}

/// Reads a request, and says whether pictures were emptied in it. That is done each time that it
/// reaches the limit, and so at the same places in the next request, which begins with the same bytes.
pub(super) async fn read(mut incoming: Incoming) -> Option<(Bytes, bool)> {
    let (mut body, mut total) = (Vec::new(), 0);
    while let Some(frame) = incoming.frame().await {
        let Ok(mut bytes) = frame.ok()?.into_data() else { continue };
        total += bytes.len();
        while !bytes.is_empty() {
            if body.len() == MAX_BODY {
                repair::empty_oldest_pictures(&mut body, MAX_BODY / 2);
                // Each search has to gain much, or a sandbox could cause one for every few bytes.
                if body.len() > MAX_BODY / 8 * 7 || total > MAX_READ {
                    return None;
                }
            }
            body.extend_from_slice(&bytes.split_to(bytes.len().min(MAX_BODY - body.len())));
        }
    }
    Some((body.into(), total > MAX_BODY))
}

/// Puts a text in the place of each emptied picture. This follows the policies, which know a tool's
/// result by its text.
pub(super) async fn replace_emptied(turn: &TurnContext, call: &mut ModelRequest) {
    call.body = repair::without_empty_pictures(call.wire, &call.body);
    if !std::mem::replace(&mut lock(&turn.repairs).told_of_size, true) {
        let notice = format!(
            "the oldest pictures are left out, because the request passed {} MiB",
            MAX_BODY >> 20
        );
        turn.interceptor.report(CallEvent::Repaired { notice, failed: None }).await;
    }
}
