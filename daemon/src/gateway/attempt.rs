//! One try of a call: passes the provider's reply to the sandbox, reading it on the way.
//!
//! Text and reasoning pass at once. From its first tool call on, a reply waits until it is complete,
//! so that no call of a reply that fails has run when the reply is asked for again.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use cavvy_wire::repair::Flaw;
use cavvy_wire::sse::{self, MAX_FRAME, Splitter};
use cavvy_wire::translate::{ReplyTranslator, Translation};
use cavvy_wire::{
    Chunk, HeldReply, Progress, StopReason, Wire, error_message, gemini, is_overflow,
};
use hyper::StatusCode;
use hyper::header::CONTENT_TYPE;
use serde_json::Value;
use tokio::sync::oneshot;

use super::downstream::Downstream;
use super::interceptor::{CallEnd, CallEvent, Holds, ModelRequest, Purpose};
use super::meter::Meter;
use super::retry::Retry;
use super::upstream::{self, CUT, Failure};
use super::{TurnContext, response};
use crate::text;

/// The limit on one streamed reply, far above any model's longest.
const MAX_STREAM: usize = 256 << 20;
/// The limit on a streamed reply that is translated or that policies may judge, and on the part of
/// any other that waits.
const MAX_HELD: usize = 64 << 20;
/// How long to wait for the end of a finished reply's body, so that its connection can be reused.
const LINGER: Duration = Duration::from_millis(250);
/// The response headers that the sandbox sees, beside those that its runtime needs. Others
/// describe the user's account.
const PASSED_HEADERS: [&str; 2] = ["request-id", "x-request-id"];

/// The state of one try.
pub(super) struct Attempt<'a> {
    turn: &'a TurnContext,
    call: &'a ModelRequest,
    downstream: &'a mut Downstream,
    holds: Holds,
    /// Whether all of the reply waits until it is complete.
    buffers: bool,
    /// It reads the provider's own frames.
    progress: Progress,
    translator: Option<ReplyTranslator>,
    /// Taken when the end is reported.
    meter: Option<Meter<'a>>,
    /// Where the end goes to be counted against budgets, even if the try is abandoned.
    on_end: Option<oneshot::Sender<CallEnd>>,
    /// Frames that will be passed on as they are.
    pending: BytesMut,
    /// The frames that wait for the review. Once there is one, all that follow join it.
    held: Vec<Chunk>,
    /// Why the reply was not passed on as a summary.
    pub flaw: Option<Flaw>,
}

impl<'a> Attempt<'a> {
    pub(super) fn new(
        turn: &'a TurnContext,
        call: &'a ModelRequest,
        holds: Holds,
        buffers: bool,
        downstream: &'a mut Downstream,
    ) -> Self {
        Self {
            turn,
            call,
            downstream,
            holds,
            buffers,
            progress: Progress::new(call.wire),
            translator: call.translation.as_ref().map(Translation::reply),
            meter: Some(Meter::new(turn.route.price.as_ref(), &call.body)),
            on_end: None,
            pending: BytesMut::new(),
            held: Vec::new(),
            flaw: None,
        }
    }

    pub(super) async fn run(&mut self) -> Result<(), Failure> {
        let route = &self.turn.route;
        let guess = self.meter.as_ref().and_then(Meter::input_cost);
        let begun = self.turn.interceptor.begin_try(guess);
        let begun = tokio::select! {
            biased;
            begun = begun => begun,
            never = self.downstream.keep_alive(self.call.runtime_wire()) => match never {},
        };
        self.on_end = Some(begun.map_err(Failure::permanent)?);
        // The provider may bill a call that it never answers, so budgets keep the guess for that.
        let response = upstream::send(route, self.call).await.inspect_err(|failure| {
            self.on_end.take_if(|_| failure.is_unanswered);
        })?;
        let guess = self.meter.as_mut().map_or(0.0, |meter| meter.accept(response.headers()));
        self.turn.interceptor.report(CallEvent::Accepted { guess }).await;
        let own = &route.conventions.response_headers;
        let passes = |name: &str| PASSED_HEADERS.contains(&name) || own.iter().any(|it| it == name);
        let headers = response.headers().iter().filter(|(name, _)| passes(name.as_str()));
        self.downstream.headers =
            headers.map(|(name, value)| (name.clone(), value.clone())).collect();
        self.read(response).await
    }

    /// How the try ended, unless that has been reported.
    pub(super) fn end(&mut self, failure: Option<String>) -> Option<CallEnd> {
        let is_answer = failure.is_none() && self.call.purpose == Purpose::Conversation;
        let stop = self.progress.stop.filter(|_| is_answer);
        let is_auxiliary = self.call.purpose == Purpose::Auxiliary;
        let end = CallEnd { stop, is_auxiliary, ..self.meter.take()?.end(&self.progress, failure) };
        if let Some(on_end) = self.on_end.take() {
            let _ = on_end.send(end.clone());
        }
        Some(end)
    }

    /// Some servers give a stream no type, or that of JSON, so its first bytes count too.
    async fn read(&mut self, mut response: reqwest::Response) -> Result<(), Failure> {
        let kind = response.headers().get(CONTENT_TYPE).map(|kind| kind.as_bytes());
        let is_stream = kind.is_some_and(|kind| kind.starts_with(b"text/event-stream"));
        let mut body = BytesMut::new();
        while !(is_stream || sse::begins(&body)) {
            let Some(bytes) = upstream::chunk(&mut response, &self.turn.route).await? else {
                return self.whole(body.freeze()).await;
            };
            body.extend_from_slice(&bytes);
            if body.len() > MAX_FRAME {
                return Err(too_large(MAX_FRAME));
            }
        }
        self.stream(body.freeze(), response).await
    }

    async fn whole(&mut self, mut body: Bytes) -> Result<(), Failure> {
        let mut json = match serde_json::from_slice(&body) {
            Ok(json @ Value::Object(_)) => json,
            Err(error) if error.is_eof() => return Err(Failure::transient(CUT.into())),
            _ => {
                let body = self.turn.route.provider.redact(&String::from_utf8_lossy(&body));
                return Err(Failure::permanent(format!(
                    "the provider answered with neither JSON nor an event stream, so check its base URL: {}",
                    text::sample(&body)
                )));
            }
        };
        self.progress.read_whole(&json);
        self.progress.size = body.len();
        if let Some(failure) = self.reported_failure() {
            return Err(failure);
        }
        self.check_summary(|it| Flaw::of_whole(it.call.wire, &json, it.progress.stop))?;
        if let Some(translator) = &mut self.translator {
            json = translator.whole(&json, &self.progress).map_err(untranslated)?;
            body = json.to_string().into();
            self.progress.tool_calls |= translator.has_calls();
        } else if self.call.wire == Wire::Gemini && gemini::identify_calls(&mut json) {
            body = json.to_string().into();
        }
        if self.is_judged() && self.call.runtime_wire() == Wire::Gemini {
            // In this format a whole reply has the shape of a frame.
            self.held.push(Chunk::of(Wire::Gemini, json));
            let body = sse::Frame(self.release().await?).data().unwrap_or_default();
            self.downstream.respond(response::whole(StatusCode::OK, body.into()));
            return Ok(());
        }
        if self.holds.text || (self.holds.calls && self.progress.tool_calls) {
            return Err(unjudged("it is not a stream"));
        }
        self.hold_tools().await;
        self.report(None).await;
        self.downstream.respond(response::whole(StatusCode::OK, body));
        Ok(())
    }

    async fn stream(
        &mut self,
        first: Bytes,
        mut response: reqwest::Response,
    ) -> Result<(), Failure> {
        let is_kept = self.holds != Holds::default() || self.translator.is_some();
        let limit = if is_kept { MAX_HELD } else { MAX_STREAM };
        let (mut splitter, mut length, mut next) = (Splitter::default(), 0, Ok(Some(first)));
        while let Ok(Some(bytes)) = &next {
            length += bytes.len();
            if length > limit {
                return Err(too_large(limit));
            }
            splitter.push(bytes);
            while let Some(frame) = splitter.frame().map_err(|_| too_large(MAX_FRAME))? {
                self.take(Chunk::parse(frame)).await?;
                if self.progress.over {
                    let _ = tokio::time::timeout(LINGER, response.chunk()).await;
                    return Ok(());
                }
            }
            next = upstream::chunk(&mut response, &self.turn.route).await;
        }
        if let Some(chunk) = splitter.rest().map(Chunk::parse).filter(Chunk::is_whole) {
            self.take(chunk).await?;
        }
        match (self.progress.over, self.progress.complete) {
            (true, _) => Ok(()),
            (false, true) => self.finish().await,
            (false, false) => Err(next.err().unwrap_or_else(|| Failure::transient(CUT.into()))),
        }
    }

    /// Reads one frame of the provider's.
    async fn take(&mut self, chunk: Chunk) -> Result<(), Failure> {
        self.progress.read(&chunk);
        match self.reported_failure() {
            Some(failure) => return Err(failure),
            None if self.progress.over && !self.progress.complete => {
                return Err(Failure::transient(CUT.into()));
            }
            None if self.translator.is_some() => {
                self.queue_translated(|translator, progress| translator.frame(&chunk, progress))?;
            }
            None if self.call.wire == Wire::Gemini => {
                gemini::plain_frame(chunk).map_or(Ok(()), |chunk| self.queue(chunk))?;
            }
            None => self.queue(chunk)?,
        }
        let Progress { begun, tool_calls, complete, over, .. } = self.progress;
        if over {
            return self.finish().await;
        }
        // The opening frames wait too, so that an early failure is retried unseen.
        if (begun || complete) && !(tool_calls || self.buffers || self.pending.is_empty()) {
            self.downstream.send(self.pending.split().freeze()).await;
        }
        Ok(())
    }

    /// Puts a frame for the runtime in line.
    fn queue(&mut self, chunk: Chunk) -> Result<(), Failure> {
        if self.is_judged() {
            self.held.push(chunk);
        } else {
            self.pending.extend_from_slice(&chunk.raw);
        }
        if self.pending.len() > MAX_HELD { Err(too_large(MAX_HELD)) } else { Ok(()) }
    }

    /// Puts the frames that the translator gives in line, if there is one.
    fn queue_translated(
        &mut self,
        step: impl FnOnce(&mut ReplyTranslator, &Progress) -> Result<Vec<Chunk>, &'static str>,
    ) -> Result<(), Failure> {
        let Some(translator) = &mut self.translator else { return Ok(()) };
        let chunks = step(translator, &self.progress).map_err(untranslated)?;
        self.progress.tool_calls |= translator.has_calls();
        chunks.into_iter().try_for_each(|chunk| self.queue(chunk))
    }

    fn is_judged(&self) -> bool {
        self.holds.text
            || ((self.holds.calls || self.holds.shown_calls) && self.progress.tool_calls)
    }

    /// Passes on all that has waited of a complete reply.
    async fn finish(&mut self) -> Result<(), Failure> {
        self.queue_translated(ReplyTranslator::finish)?;
        let wire = self.call.runtime_wire();
        self.check_summary(|it| {
            Flaw::of_stream(wire, chunks_of(&it.pending).iter().chain(&it.held), it.progress.stop)
        })?;
        let rest = self.release().await?;
        self.deliver_last(&rest).await;
        Ok(())
    }

    /// Reports the end of a complete reply, and gives its held frames once they may pass.
    async fn release(&mut self) -> Result<Bytes, Failure> {
        let (wire, is_judged) = (self.call.runtime_wire(), self.is_judged());
        let is_cut = self.progress.stop != Some(StopReason::Complete);
        if is_cut && self.progress.tool_calls && !is_judged {
            self.held = chunks_of(&self.pending.split());
        }
        let held = std::mem::take(&mut self.held);
        let reply = (!held.is_empty()).then(|| HeldReply::read(wire, held, self.holds.text));
        let mut reply = reply.transpose().map_err(unjudged)?;
        if let Some(reply) = reply.as_mut().filter(|_| is_cut) {
            reply.is_cut = true;
            reply.drop_cut_call();
            self.progress.tool_calls = !reply.calls.is_empty();
        }
        // The turn must know what this call cost before the runtime can make the next.
        self.report(None).await;
        self.hold_tools().await;
        if let Some(reply) = reply.as_mut().filter(|_| is_judged) {
            tokio::select! {
                reviewed = self.turn.interceptor.review(self.call.purpose, reply) => reviewed.map_err(Failure::permanent)?,
                never = self.downstream.keep_alive(wire) => match never {},
            }
        }
        Ok(reply.map(HeldReply::write).unwrap_or_default())
    }

    /// Fails a reply that is to replace the conversation and is not a whole summary.
    fn check_summary(&mut self, judge: impl FnOnce(&Self) -> Option<Flaw>) -> Result<(), Failure> {
        if self.call.purpose == Purpose::Compaction {
            self.flaw = judge(self);
        }
        self.flaw.map_or(Ok(()), |flaw| Err(Failure::permanent(flaw.cause().into())))
    }

    async fn deliver_last(&mut self, bytes: &[u8]) {
        self.progress.over = true;
        self.pending.extend_from_slice(bytes);
        self.downstream.send(self.pending.split().freeze()).await;
        self.downstream.close();
    }

    fn reported_failure(&self) -> Option<Failure> {
        let error = self.progress.error.as_ref()?;
        let message = self.turn.route.provider.redact(&error_message(error));
        let cause = format!("the provider failed in its reply: {}", text::head(&message, 2000));
        let retry = if is_overflow(error) { Retry::Never } else { Retry::of_reply(error) };
        let error = Some(self.turn.route.provider.redact(error));
        Some(Failure { retry, error, ..Failure::permanent(cause) })
    }

    async fn hold_tools(&self) {
        if self.progress.tool_calls
            && self.turn.tools_may_run.clone().wait_for(|may| *may).await.is_err()
        {
            // The turn is over, and this call is about to be dropped.
            std::future::pending::<()>().await;
        }
    }

    async fn report(&mut self, failure: Option<String>) {
        if let Some(end) = self.end(failure) {
            self.turn.interceptor.report(CallEvent::Ended(end)).await;
        }
    }
}

/// A turn that ends drops its tries. The provider bills what it has written so far, and may bill the
/// input of one that it has not answered yet, for which the guess therefore stands.
impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        if let (Some(meter), Some(on_end)) = (self.meter.take(), self.on_end.take()) {
            let end = meter.end(&self.progress, Some(CUT.into()));
            if end.accepted {
                let _ = on_end.send(end);
            }
        }
    }
}

fn chunks_of(frames: &[u8]) -> Vec<Chunk> {
    let mut splitter = Splitter::default();
    splitter.push(frames);
    std::iter::from_fn(|| splitter.frame().ok()?).map(Chunk::parse).collect()
}

fn too_large(limit: usize) -> Failure {
    Failure::permanent(format!("the provider's reply passed the limit of {} MiB", limit >> 20))
}

fn untranslated(why: &str) -> Failure {
    Failure::permanent(format!(
        "the provider's reply cannot be translated, so it was dropped: {why}"
    ))
}

fn unjudged(why: &str) -> Failure {
    Failure::permanent(format!("the provider's reply cannot be judged, so it was dropped: {why}"))
}

#[cfg(test)]
mod tests {
    use cavvy_wire::translate::Target;

    use super::*;
    use crate::gateway::tests::{call, response, turn};

    /// Why a reply of these pieces fails.
    async fn failure<const N: usize>(holds: Holds, pieces: [Vec<u8>; N]) -> Option<String> {
        let (turn, (respond, _)) = (turn("http://example.com").await, oneshot::channel());
        let (call, mut downstream) = (call(), Downstream::new(respond, Duration::ZERO));
        let reply = response(200, pieces.map(|piece| (Duration::ZERO, piece)));
        let outcome = Attempt::new(&turn, &call, holds, false, &mut downstream).read(reply).await;
        outcome.err().map(|failure| failure.cause)
    }

    #[tokio::test]
    async fn a_stream_may_have_256_mib_and_64_if_it_may_be_judged() {
        let first = b"data: {\"choices\":[{\"finish_reason\":\"stop\"}]}\n\n";
        for (calls, mib) in [(false, 256), (true, 64)] {
            for past in [0, 1] {
                // What follows the last event counts, and is not parsed.
                let mut rest = vec![0; (mib << 20) - first.len() + past];
                rest[..14].copy_from_slice(b"data: [DONE]\n\n");
                let failure = failure(Holds { calls, ..Holds::default() }, [first.into(), rest]);
                let expected = format!("the provider's reply passed the limit of {mib} MiB");
                assert_eq!(failure.await, (past == 1).then_some(expected));
            }
        }
    }

    #[tokio::test]
    async fn a_translated_stream_may_have_64_mib() {
        let (turn, mut call) = (turn("http://example.com").await, call());
        let (wire, model) = (call.wire, "m");
        let target = Target {
            wire,
            model,
            max_output_tokens: None,
            context_window: None,
            provider_tools: &[],
            streams: true,
        };
        call.translation = Some(Translation::new(Wire::Messages, b"{}", &target).unwrap().1);
        let whole = b"data: {\"choices\":[{\"finish_reason\":\"stop\"}]}\n\ndata: [DONE]\n\n";
        for past in [0, 1] {
            let mut body = whole.to_vec();
            body.resize((64 << 20) + past, 0);
            let mut downstream = Downstream::new(oneshot::channel().0, Duration::ZERO);
            let mut attempt = Attempt::new(&turn, &call, Holds::default(), false, &mut downstream);
            let outcome = attempt.stream(body.into(), response(200, [])).await;
            assert_eq!(outcome.is_ok(), past == 0);
        }
    }

    #[tokio::test]
    async fn a_whole_reply_may_have_16_mib() {
        for past in [0, 1] {
            let rest = "x".repeat((16 << 20) - 8 + past) + "\"}";
            let failure = failure(Holds::default(), [b"{\"a\":\"".into(), rest.into()]);
            let expected = "the provider's reply passed the limit of 16 MiB";
            assert_eq!(failure.await.as_deref(), (past == 1).then_some(expected));
        }
    }

    #[tokio::test]
    async fn up_to_64_mib_of_a_reply_may_wait() {
        let (turn, (respond, _)) = (turn("http://example.com").await, oneshot::channel());
        let (call, mut downstream) = (call(), Downstream::new(respond, Duration::ZERO));
        let mut attempt = Attempt::new(&turn, &call, Holds::default(), true, &mut downstream);
        attempt.pending.resize((64 << 20) - 3, b'\n');
        let comment = || Chunk::parse(sse::Frame(":\n\n".into()));
        assert!(attempt.take(comment()).await.is_ok());
        assert!(attempt.take(comment()).await.is_err());
    }
}
