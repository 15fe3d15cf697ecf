//! Carries one call's reply from the provider to the sandbox, reading it on the way.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use cavvy_wire::sse::{MAX_FRAME, Splitter};
use cavvy_wire::{Chunk, HeldReply, Progress, TokenUsage, error_message, is_overflow};
use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderMap};
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};

use super::TurnContext;
use super::interceptor::{CallEnd, CallEvent, Holds, ModelRequest};
use super::response::{self, ENDED, KEEP_ALIVE, Response};
use super::upstream::{self, CUT, Failure};
use crate::text;

/// The limit on one streamed reply, far above any model's longest.
const MAX_STREAM: usize = 256 << 20;
/// Opening frames beyond this go to the sandbox, which ends the chance of a retry.
const MAX_OPENING: usize = 1 << 20;
/// The limit on a streamed reply that may be held.
const MAX_HELD: usize = 64 << 20;
/// Frames that wait for the sandbox. After that, the provider waits.
const QUEUED_FRAMES: usize = 32;
/// How long to wait for the end of a finished reply's body, so that its connection can be reused.
const LINGER: Duration = Duration::from_millis(250);
/// The response headers that the sandbox sees, beside those that its runtime needs. Others
/// describe the user's account.
const PASSED_HEADERS: [&str; 3] = ["content-type", "request-id", "x-request-id"];

pub(super) async fn run(
    turn: &TurnContext,
    call: &ModelRequest,
    holds: Holds,
    respond: oneshot::Sender<Response>,
) {
    let mut relay = Relay::new(turn, call, holds, respond);
    let (mut retries, mut waited) = (0, Duration::ZERO);
    let retry_policy = turn.route.retry_policy;
    let mut failure = loop {
        let Err(failure) = relay.attempt().await else { return };
        // Once the runtime has part of a reply, it may have acted on it.
        let unseen = matches!(relay.client, Client::Waiting(_));
        let Some(delay) = retry_policy.delay(&failure, retries, waited).filter(|_| unseen) else {
            break failure;
        };
        retries += 1;
        waited += delay;
        let (cause, most, seconds) = (failure.cause, retry_policy.retries, delay.as_secs_f64());
        let notice = format!("{cause}; retry {retries} of {most} in {seconds:.1} s");
        turn.interceptor.report(CallEvent::Retrying(notice)).await;
        tokio::time::sleep(delay).await;
    };
    if retries > 0 {
        failure.cause += &format!(" (after {} tries)", retries + 1);
    }
    relay.report(Some(failure.cause)).await;
    match relay.client {
        Client::Waiting(respond) => {
            let shown = failure.shown.map(|(status, body)| response::whole(status, body));
            let _ = respond.send(shown.unwrap_or_else(response::ended));
        }
        Client::Streaming(frames) => {
            drop(frames.send_timeout(call.wire.final_error(ENDED), retry_policy.silence).await)
        }
        Client::Answered => {}
    }
}

/// The process in the sandbox that made the call. It may hang up at any time, which changes
/// nothing here.
enum Client {
    Waiting(oneshot::Sender<Response>),
    Streaming(mpsc::Sender<Bytes>),
    Answered,
}

struct Relay<'a> {
    turn: &'a TurnContext,
    call: &'a ModelRequest,
    client: Client,
    headers: HeaderMap,
    progress: Progress,
    accepted: bool,
    guess: f64,
    /// The opening frames. While the client has seen nothing, a failure can still be retried.
    opening: BytesMut,
    holds: Holds,
    /// The frames that wait for the review. Once there is one, all that follow join it.
    held: Vec<Chunk>,
    reported: bool,
}

impl<'a> Relay<'a> {
    fn new(
        turn: &'a TurnContext,
        call: &'a ModelRequest,
        holds: Holds,
        respond: oneshot::Sender<Response>,
    ) -> Self {
        // A rough count, for a call whose provider never gives one.
        let tokens = TokenUsage { input: call.body.len() as u64 / 4, ..TokenUsage::default() };
        Self {
            turn,
            call,
            client: Client::Waiting(respond),
            headers: HeaderMap::new(),
            progress: Progress::new(call.wire),
            accepted: false,
            guess: turn.route.price.as_ref().map_or(0.0, |price| price.cost(&tokens)),
            opening: BytesMut::new(),
            holds,
            held: Vec::new(),
            reported: false,
        }
    }

    async fn attempt(&mut self) -> Result<(), Failure> {
        let response = upstream::send(&self.turn.route, self.call).await?;
        if !std::mem::replace(&mut self.accepted, true) {
            self.turn.interceptor.report(CallEvent::Accepted { guess: self.guess }).await;
        }
        self.headers = response.headers().clone();
        self.progress = Progress::new(self.call.wire);
        self.opening.clear();
        self.held.clear();
        if self.header(CONTENT_TYPE.as_str()).starts_with("text/event-stream") {
            self.stream(response).await
        } else {
            self.whole(response).await
        }
    }

    async fn whole(&mut self, mut response: reqwest::Response) -> Result<(), Failure> {
        let mut body = BytesMut::new();
        while let Some(bytes) = upstream::chunk(&mut response, &self.turn.route).await? {
            body.extend_from_slice(&bytes);
            if body.len() > MAX_FRAME {
                return Err(too_large(MAX_FRAME));
            }
        }
        let Ok(json @ Value::Object(_)) = serde_json::from_slice(&body) else {
            let sample =
                text::sample(&self.turn.route.provider.redact(&String::from_utf8_lossy(&body)));
            return Err(Failure::permanent(format!(
                "the provider answered with neither JSON nor an event stream, so check its base URL: {sample}"
            )));
        };
        self.progress.read_whole(&json);
        self.progress.size = body.len();
        if let Some(failure) = self.reported_failure() {
            return Err(failure);
        }
        if self.holds.text || (self.holds.calls && self.progress.tool_calls) {
            return Err(unjudged("it is not a stream"));
        }
        self.hold_tools().await;
        self.report(None).await;
        self.respond(response::whole(StatusCode::OK, body.freeze()), Client::Answered);
        Ok(())
    }

    async fn stream(&mut self, mut response: reqwest::Response) -> Result<(), Failure> {
        let mut splitter = Splitter::default();
        let mut length = 0;
        while let Some(bytes) = upstream::chunk(&mut response, &self.turn.route).await? {
            length += bytes.len();
            let limit = if self.holds == Holds::default() { MAX_STREAM } else { MAX_HELD };
            if length > limit {
                return Err(too_large(limit));
            }
            splitter.push(&bytes);
            while let Some(frame) = splitter.frame().map_err(|_| too_large(MAX_FRAME))? {
                self.forward(Chunk::parse(frame)).await?;
                if self.progress.over {
                    let _ = tokio::time::timeout(LINGER, response.chunk()).await;
                    return Ok(());
                }
            }
        }
        if let Some(chunk) = splitter.rest().map(Chunk::parse).filter(Chunk::is_whole) {
            self.forward(chunk).await?;
        }
        match (self.progress.over, self.progress.complete) {
            (true, _) => Ok(()),
            (false, true) => self.finish(Bytes::new()).await,
            (false, false) => Err(Failure::transient(CUT.into())),
        }
    }

    async fn forward(&mut self, chunk: Chunk) -> Result<(), Failure> {
        self.progress.read(&chunk);
        match self.reported_failure() {
            // The runtime can cure a full context by compacting.
            Some(failure) if self.is_overflow() => {
                let error = self.turn.route.provider.redact(&String::from_utf8_lossy(&chunk.raw));
                self.progress.over = true;
                self.report(Some(failure.cause)).await;
                self.deliver(error.into()).await;
            }
            Some(failure) => return Err(failure),
            None if self.progress.over && !self.progress.complete => {
                return Err(Failure::transient(CUT.into()));
            }
            None => {
                let Holds { calls, text } = self.holds;
                let mut bytes = Bytes::new();
                if text || (calls && self.progress.tool_calls) {
                    self.held.push(chunk);
                } else {
                    self.hold_tools().await;
                    bytes = chunk.raw;
                }
                if self.progress.over {
                    self.finish(bytes).await?;
                } else if !bytes.is_empty() {
                    self.deliver(bytes).await;
                }
            }
        }
        Ok(())
    }

    /// Passes on the end of a complete reply: its last bytes, or all that was held.
    async fn finish(&mut self, mut last: Bytes) -> Result<(), Failure> {
        let held = std::mem::take(&mut self.held);
        let reply =
            (!held.is_empty()).then(|| HeldReply::read(self.call.wire, held, self.holds.text));
        let reply = reply.transpose().map_err(unjudged)?;
        // The turn must know what this call cost before the runtime can make the next.
        self.report(None).await;
        if let Some(mut reply) = reply {
            self.hold_tools().await;
            tokio::select! {
                reviewed = self.turn.interceptor.review(self.call.purpose, &mut reply) => reviewed.map_err(Failure::permanent)?,
                never = self.keep_alive() => match never {},
            }
            last = reply.write();
        }
        self.progress.over = true;
        self.deliver(last).await;
        Ok(())
    }

    /// Sends frames that say nothing. A runtime that has had no header yet waits without them.
    async fn keep_alive(&self) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(KEEP_ALIVE).await;
            if let Client::Streaming(frames) = &self.client {
                let _ = frames.try_send(self.call.wire.format().keep_alive.into());
            }
        }
    }

    async fn deliver(&mut self, mut bytes: Bytes) {
        if matches!(self.client, Client::Waiting(_)) {
            self.opening.extend_from_slice(&bytes);
            let Progress { begun, complete, over, .. } = self.progress;
            if !(begun || complete || over || self.opening.len() > MAX_OPENING) {
                return;
            }
            bytes = self.opening.split().freeze();
            let (frames, body) = mpsc::channel(QUEUED_FRAMES);
            self.respond(Response::new(response::streamed(body)), Client::Streaming(frames));
        }
        let silence = self.turn.route.retry_policy.silence;
        let taken = matches!(&self.client, Client::Streaming(frames) if frames.send_timeout(bytes, silence).await.is_ok());
        if self.progress.over || !taken {
            self.client = Client::Answered;
        }
    }

    fn reported_failure(&self) -> Option<Failure> {
        let error = self.progress.error.as_ref()?;
        let message = self.turn.route.provider.redact(&error_message(error));
        let cause = format!("the provider failed in its reply: {}", text::head(&message, 2000));
        Some(Failure::in_reply(cause, error))
    }

    fn header(&self, name: &str) -> &str {
        self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    fn is_overflow(&self) -> bool {
        self.progress.error.as_deref().is_some_and(is_overflow)
    }

    async fn hold_tools(&self) {
        if self.progress.tool_calls
            && self.turn.tools_may_run.clone().wait_for(|may| *may).await.is_err()
        {
            // The turn is over, and this call is about to be dropped.
            std::future::pending::<()>().await;
        }
    }

    fn respond(&mut self, mut response: Response, next: Client) {
        let own = &self.turn.route.conventions.response_headers;
        for name in self.headers.keys() {
            if PASSED_HEADERS.contains(&name.as_str()) || own.iter().any(|own| name == own.as_str())
            {
                response.headers_mut().insert(name, self.headers[name].clone());
            }
        }
        if let Client::Waiting(respond) = std::mem::replace(&mut self.client, next) {
            let _ = respond.send(response);
        }
    }

    /// The cost of what the usage so far leaves out. Messages reports its input first.
    fn estimate(&self) -> f64 {
        let Progress { tokens, size, .. } = &self.progress;
        let price = self.turn.route.price.as_ref().filter(|_| self.accepted && !self.is_overflow());
        let counted = tokens.map_or(0, |tokens| tokens.output);
        let output = (size.div_ceil(4) as u64).saturating_sub(counted);
        let input = if tokens.is_some() { 0.0 } else { self.guess };
        let output = TokenUsage { output, ..TokenUsage::default() };
        price.map_or(0.0, |price| input + price.cost(&output))
    }

    async fn report(&mut self, failure: Option<String>) {
        if std::mem::replace(&mut self.reported, true) {
            return;
        }
        // Some proxies send zeros for a usage that they do not know.
        self.progress.tokens.take_if(|tokens| *tokens == TokenUsage::default());
        let Progress { tokens, tool_calls, cost, .. } = self.progress;
        // LiteLLM sends this header before a stream's cost is known, as 0.
        let header = self.header("x-litellm-response-cost").parse().ok();
        let reported =
            [cost, header].into_iter().flatten().find(|cost: &f64| cost.is_finite() && *cost > 0.0);
        let cost = reported.or_else(|| Some(self.turn.route.price.as_ref()?.cost(&tokens?)));
        let is_counted = reported.is_some() || (tokens.is_some() && failure.is_none());
        let (accepted, guess) = (self.accepted, if self.accepted { self.guess } else { 0.0 });
        let estimate = if is_counted { 0.0 } else { self.estimate() };
        let end = CallEnd { accepted, guess, tokens, cost, estimate, tool_calls, failure };
        self.turn.interceptor.report(CallEvent::Ended(end)).await;
    }
}

fn too_large(limit: usize) -> Failure {
    Failure::permanent(format!("the provider's reply passed the limit of {} MiB", limit >> 20))
}

fn unjudged(why: &str) -> Failure {
    Failure::permanent(format!("the provider's reply cannot be judged, so it was dropped: {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    use crate::gateway::tests::{call, response, turn};

    /// Why a reply of these pieces fails.
    async fn failure(holds: Holds, is_stream: bool, pieces: [Vec<u8>; 2]) -> Option<String> {
        let (turn, (respond, _response)) = (turn("http://example.com").await, oneshot::channel());
        let call = call();
        let mut relay = Relay::new(&turn, &call, holds, respond);
        let reply = response(200, pieces.map(|piece| (Duration::ZERO, piece)));
        let outcome = if is_stream { relay.stream(reply).await } else { relay.whole(reply).await };
        outcome.err().map(|failure| failure.cause)
    }

    #[tokio::test]
    async fn a_stream_may_have_256_mib_and_64_if_it_may_be_held() {
        let first = b"data: {\"choices\":[{\"finish_reason\":\"stop\"}]}\n\n";
        for (calls, mib) in [(false, 256), (true, 64)] {
            for past in [0, 1] {
                // What follows the last event counts, and is not parsed.
                let mut rest = vec![0; (mib << 20) - first.len() + past];
                rest[..14].copy_from_slice(b"data: [DONE]\n\n");
                let failure = failure(Holds { calls, text: false }, true, [first.into(), rest]);
                let expected = format!("the provider's reply passed the limit of {mib} MiB");
                assert_eq!(failure.await, (past == 1).then_some(expected));
            }
        }
    }

    #[tokio::test]
    async fn a_whole_reply_may_have_16_mib() {
        for past in [0, 1] {
            let rest = "x".repeat((16 << 20) - 8 + past) + "\"}";
            let failure = failure(Holds::default(), false, [b"{\"a\":\"".into(), rest.into()]);
            let expected = "the provider's reply passed the limit of 16 MiB";
            assert_eq!(failure.await.as_deref(), (past == 1).then_some(expected));
        }
    }

    #[tokio::test]
    async fn a_call_can_be_retried_after_up_to_1_mib_without_content() {
        for (size, is_waiting) in [(1 << 20, true), ((1 << 20) + 1, false)] {
            let (turn, (respond, _response)) =
                (turn("http://example.com").await, oneshot::channel());
            let call = call();
            let mut relay = Relay::new(&turn, &call, Holds::default(), respond);
            relay.deliver(vec![b':'; size].into()).await;
            assert_eq!(matches!(relay.client, Client::Waiting(_)), is_waiting);
        }
    }
}
