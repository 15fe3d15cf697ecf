//! Carries one call's reply from the provider to the sandbox, reading it on the way.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use cavvy_agent::sse::{Frame, MAX_FRAME, Splitter};
use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderMap};
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};

use super::door::{self, KEEP_ALIVE, Response};
use super::upstream::{self, Call, Failure};
use super::wire::{self, Reading, Wire};
use super::{CallEnd, Draft, Fact, Holds, Pass, Purpose, Tokens, draft};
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
/// The response headers that the sandbox sees. Others describe the user's account.
const PASSED_HEADERS: [&str; 4] =
    ["content-type", "request-id", "x-request-id", "x-codex-turn-state"];

pub(super) async fn run(
    pass: &Pass,
    call: &Call,
    holds: Holds,
    respond: oneshot::Sender<Response>,
) {
    let mut relay = Relay::new(pass, call, holds, respond);
    let (mut retries, mut waited) = (0, Duration::ZERO);
    let patience = pass.route.patience;
    let mut failure = loop {
        let Err(failure) = relay.attempt(call).await else { return };
        // Once the runtime has part of a reply, it may have acted on it.
        let unseen = matches!(relay.client, Client::Waiting(_));
        let Some(delay) = patience.delay(&failure, retries, waited).filter(|_| unseen) else {
            break failure;
        };
        retries += 1;
        waited += delay;
        let (cause, seconds) = (failure.cause, delay.as_secs_f64());
        pass.keeper
            .tell(Fact::Retrying(format!(
                "{cause}; retry {retries} of {} in {seconds:.1} s",
                patience.retries
            )))
            .await;
        tokio::time::sleep(delay).await;
    };
    if retries > 0 {
        failure.cause += &format!(" (after {} tries)", retries + 1);
    }
    relay.report(Some(failure.cause)).await;
    match relay.client {
        Client::Waiting(respond) => {
            let _ = respond.send(
                failure.shown.map_or_else(door::ended, |(status, body)| door::whole(status, body)),
            );
        }
        Client::Streaming(frames) => {
            drop(frames.send_timeout(call.wire.final_error().into(), patience.silence).await)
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
    pass: &'a Pass,
    wire: Wire,
    purpose: Purpose,
    client: Client,
    headers: HeaderMap,
    reading: Reading,
    accepted: bool,
    guess: f64,
    /// The size of what the model has said, for an estimate of its output.
    said: usize,
    /// The opening frames. While the client has seen nothing, a failure can still be retried.
    opening: BytesMut,
    holds: Holds,
    /// The frames that wait for the review. Once there is one, all that follow join it.
    held: Vec<Frame>,
    reported: bool,
}

impl<'a> Relay<'a> {
    fn new(pass: &'a Pass, call: &Call, holds: Holds, respond: oneshot::Sender<Response>) -> Self {
        Self {
            pass,
            wire: call.wire,
            purpose: call.purpose,
            client: Client::Waiting(respond),
            headers: HeaderMap::new(),
            reading: Reading::default(),
            accepted: false,
            guess: pass.route.price.as_ref().map_or(0.0, |price| price.cost(&call.guess_tokens())),
            said: 0,
            opening: BytesMut::new(),
            holds,
            held: Vec::new(),
            reported: false,
        }
    }

    async fn attempt(&mut self, call: &Call) -> Result<(), Failure> {
        let response = upstream::send(&self.pass.route, call).await?;
        if !std::mem::replace(&mut self.accepted, true) {
            self.pass.keeper.tell(Fact::Accepted { guess: self.guess }).await;
        }
        self.headers = response.headers().clone();
        (self.reading, self.said) = (Reading::default(), 0);
        self.opening.clear();
        self.held.clear();
        let kind =
            self.headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
        if kind.starts_with("text/event-stream") {
            self.stream(response).await
        } else {
            self.whole(response).await
        }
    }

    async fn whole(&mut self, mut response: reqwest::Response) -> Result<(), Failure> {
        let mut body = BytesMut::new();
        while let Some(bytes) = upstream::chunk(&mut response, &self.pass.route.patience).await? {
            body.extend_from_slice(&bytes);
            if body.len() > MAX_FRAME {
                return Err(too_large(MAX_FRAME));
            }
        }
        let Ok(json @ Value::Object(_)) = serde_json::from_slice(&body) else {
            let sample =
                text::sample(&self.pass.route.provider.redact(&String::from_utf8_lossy(&body)));
            return Err(Failure::lasting(format!(
                "the provider answered with neither JSON nor an event stream, so check its base URL: {sample}"
            )));
        };
        self.wire.read_whole(&json, &mut self.reading);
        self.said = body.len();
        if let Some(failure) = self.reported_failure() {
            return Err(failure);
        }
        if self.holds.text || (self.holds.calls && self.reading.tool_calls) {
            return Err(unjudged("it is not a stream"));
        }
        self.hold_tools().await;
        self.report(None).await;
        self.respond(door::whole(StatusCode::OK, body.freeze()), Client::Answered);
        Ok(())
    }

    async fn stream(&mut self, mut response: reqwest::Response) -> Result<(), Failure> {
        let mut splitter = Splitter::default();
        let mut length = 0;
        while let Some(bytes) = upstream::chunk(&mut response, &self.pass.route.patience).await? {
            length += bytes.len();
            let limit = if self.holds == Holds::default() { MAX_STREAM } else { MAX_HELD };
            if length > limit {
                return Err(too_large(limit));
            }
            splitter.push(&bytes);
            while let Some(frame) = splitter.frame().map_err(|_| too_large(MAX_FRAME))? {
                self.pass_on(frame).await?;
                if self.reading.over {
                    let _ = tokio::time::timeout(LINGER, response.chunk()).await;
                    return Ok(());
                }
            }
        }
        let whole = |frame: &Frame| frame.data().is_some_and(|data| wire::is_whole(&data));
        if let Some(frame) = splitter.rest().filter(whole) {
            self.pass_on(frame).await?;
        }
        match (self.reading.over, self.reading.complete) {
            (true, _) => {}
            (false, true) => self.finish(Bytes::new()).await?,
            (false, false) => return Err(cut()),
        }
        Ok(())
    }

    async fn pass_on(&mut self, mut frame: Frame) -> Result<(), Failure> {
        if let Some(data) = frame.data() {
            self.said += self.wire.read_frame(&data, &mut self.reading);
        }
        match self.reported_failure() {
            // The runtime can cure a full context by compacting.
            Some(failure)
                if self
                    .reading
                    .error
                    .as_ref()
                    .is_some_and(|error| wire::is_overflow(&error.to_string())) =>
            {
                frame.0 =
                    self.pass.route.provider.redact(&String::from_utf8_lossy(&frame.0)).into();
                self.reading.over = true;
                self.report(Some(failure.cause)).await;
                self.deliver(frame.0).await;
            }
            Some(failure) => return Err(failure),
            None if self.reading.over && !self.reading.complete => return Err(cut()),
            None => {
                let Holds { calls, text } = self.holds;
                let mut bytes = Bytes::new();
                if text || (calls && self.reading.tool_calls) {
                    self.held.push(frame);
                } else {
                    self.hold_tools().await;
                    bytes = frame.0;
                }
                if self.reading.over {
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
        let draft = (!held.is_empty()).then(|| Draft::read(self.wire, held, self.holds.text));
        let draft = draft.transpose().map_err(|why| unjudged(&why))?;
        // The turn must know what this call cost before the runtime can make the next.
        self.report(None).await;
        if let Some(mut draft) = draft {
            self.hold_tools().await;
            tokio::select! {
                reviewed = self.pass.keeper.review(self.purpose, &mut draft) => reviewed.map_err(Failure::lasting)?,
                never = self.keep_alive() => match never {},
            }
            last = draft.write();
        }
        self.reading.over = true;
        self.deliver(last).await;
        Ok(())
    }

    /// A runtime that has had no header yet waits without this.
    async fn keep_alive(&self) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(KEEP_ALIVE).await;
            if let Client::Streaming(frames) = &self.client {
                let _ = frames.try_send(draft::keep_alive(self.wire));
            }
        }
    }

    async fn deliver(&mut self, mut bytes: Bytes) {
        if matches!(self.client, Client::Waiting(_)) {
            self.opening.extend_from_slice(&bytes);
            if !(self.reading.begun
                || self.reading.complete
                || self.reading.over
                || self.opening.len() > MAX_OPENING)
            {
                return;
            }
            bytes = self.opening.split().freeze();
            let (frames, body) = mpsc::channel(QUEUED_FRAMES);
            self.respond(Response::new(door::streamed(body)), Client::Streaming(frames));
        }
        let patience = self.pass.route.patience.silence;
        let taken = matches!(&self.client, Client::Streaming(frames) if frames.send_timeout(bytes, patience).await.is_ok());
        if self.reading.over || !taken {
            self.client = Client::Answered;
        }
    }

    fn reported_failure(&self) -> Option<Failure> {
        let error = self.reading.error.as_ref()?;
        let message = self
            .pass
            .route
            .provider
            .redact(&wire::error_message(error).unwrap_or_else(|| error.to_string()));
        let cause = format!("the provider failed in its reply: {}", text::head(&message, 2000));
        Some(Failure::in_reply(cause, &error.to_string()))
    }

    async fn hold_tools(&self) {
        if self.reading.tool_calls
            && self.pass.tools_may_run.clone().wait_for(|may| *may).await.is_err()
        {
            // The turn is over, and this call is about to be dropped.
            std::future::pending::<()>().await;
        }
    }

    fn respond(&mut self, mut response: Response, next: Client) {
        for name in PASSED_HEADERS {
            if let Some(value) = self.headers.get(name) {
                response.headers_mut().insert(name, value.clone());
            }
        }
        if let Client::Waiting(respond) = std::mem::replace(&mut self.client, next) {
            let _ = respond.send(response);
        }
    }

    /// The cost of what the usage so far leaves out. Messages reports its input first.
    fn estimate(&self) -> f64 {
        let Reading { tokens, error, .. } = &self.reading;
        let is_too_long = error.as_ref().is_some_and(|error| wire::is_overflow(&error.to_string()));
        let price = self.pass.route.price.as_ref().filter(|_| self.accepted && !is_too_long);
        let counted = tokens.map_or(0, |tokens| tokens.output);
        let output = (self.said.div_ceil(4) as u64).saturating_sub(counted);
        let input = if tokens.is_some() { 0.0 } else { self.guess };
        price.map_or(0.0, |price| input + price.cost(&Tokens { output, ..Tokens::default() }))
    }

    async fn report(&mut self, failure: Option<String>) {
        if std::mem::replace(&mut self.reported, true) {
            return;
        }
        // Some proxies send zeros for a usage that they do not know.
        self.reading.tokens.take_if(|tokens| *tokens == Tokens::default());
        let Reading { tokens, tool_calls, cost, .. } = self.reading;
        // LiteLLM sends this header before a stream's cost is known, as 0.
        let header = self
            .headers
            .get("x-litellm-response-cost")
            .and_then(|cost| cost.to_str().ok()?.parse().ok());
        let reported =
            [cost, header].into_iter().flatten().find(|cost: &f64| cost.is_finite() && *cost > 0.0);
        let cost = reported.or_else(|| Some(self.pass.route.price.as_ref()?.cost(&tokens?)));
        let is_counted = reported.is_some() || (tokens.is_some() && failure.is_none());
        self.pass
            .keeper
            .tell(Fact::Ended(CallEnd {
                accepted: self.accepted,
                guess: if self.accepted { self.guess } else { 0.0 },
                tokens,
                cost,
                estimate: if is_counted { 0.0 } else { self.estimate() },
                tool_calls,
                failure,
            }))
            .await;
    }
}

fn cut() -> Failure {
    Failure::transient("the provider cut its stream before the reply was complete".into())
}

fn too_large(limit: usize) -> Failure {
    Failure::lasting(format!("the provider's reply passed the limit of {} MiB", limit >> 20))
}

fn unjudged(why: &str) -> Failure {
    Failure::lasting(format!("the provider's reply cannot be judged, so it was dropped: {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    use crate::gateway::tests::{call, pass, response};

    /// Why a reply of these pieces fails.
    async fn failure(holds: Holds, is_stream: bool, pieces: [Vec<u8>; 2]) -> Option<String> {
        let (pass, (respond, _response)) = (pass("http://example.com").await, oneshot::channel());
        let mut relay = Relay::new(&pass, &call(), holds, respond);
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
            let (pass, (respond, _response)) =
                (pass("http://example.com").await, oneshot::channel());
            let mut relay = Relay::new(&pass, &call(), Holds::default(), respond);
            relay.deliver(vec![b':'; size].into()).await;
            assert_eq!(matches!(relay.client, Client::Waiting(_)), is_waiting);
        }
    }
}
