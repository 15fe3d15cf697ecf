//! The model endpoint: decides whether a request from the sandbox may go to the provider.

use std::sync::Arc;

use cavvy_wire::gemini::{self, Method};
use cavvy_wire::repair::estimate_tokens;
use cavvy_wire::{Wire, screen};
use hyper::body::Incoming;
use hyper::{Request, StatusCode, Uri};
use serde_json::json;
use tokio::sync::oneshot;

use super::interceptor::{Admission, CallEnd, CallEvent, ModelRequest};
use super::repair::{self, MAX_BODY};
use super::response::{Response, as_events, ended, error, kept_alive, whole};
use super::{Route, TurnContext, relay, translation, upstream};

const NOT_SERVED: &str = "cavvy serves only POST to /v1/responses, /v1/chat/completions and \
    /v1/messages, and to Gemini's generateContent, streamGenerateContent?alt=sse and countTokens";

/// What a request's path asks for.
struct Asked {
    wire: Wire,
    /// The model and the method, which only Gemini's format has there.
    gemini: Option<(String, Method)>,
}

impl Asked {
    fn parse(uri: &Uri) -> Option<Self> {
        if let Some((model, method)) = Method::parse(uri.path(), uri.query()) {
            return Some(Self { wire: Wire::Gemini, gemini: Some((model.into(), method)) });
        }
        let path = uri.path().strip_prefix("/v1/")?;
        let mut wires = Wire::ALL.into_iter().filter(|wire| *wire != Wire::Gemini);
        Some(Self { wire: wires.find(|wire| path == wire.format().path)?, gemini: None })
    }

    fn is(&self, method: Method) -> bool {
        self.gemini.as_ref().is_some_and(|(_, asked)| *asked == method)
    }
}

pub(super) async fn answer(turn: Option<Arc<TurnContext>>, request: Request<Incoming>) -> Response {
    let asked = Asked::parse(request.uri()).filter(|_| request.method() == hyper::Method::POST);
    let Some(asked) = asked else {
        let wire =
            if request.uri().path().starts_with("/v1beta/") { Wire::Gemini } else { Wire::Chat };
        return error(wire, StatusCode::NOT_FOUND, NOT_SERVED);
    };
    let (wire, streams) = (asked.wire, asked.is(Method::Stream));
    let closed =
        move || error(wire, StatusCode::FORBIDDEN, "cavvy serves the model only while a turn runs");
    let Some(turn) = turn else { return closed() };
    let answer = async move {
        turn.over.run_until_cancelled(admit(&turn, asked, request)).await.unwrap_or_else(closed)
    };
    if wire == Wire::Gemini { kept_alive(streams, answer).await } else { answer.await }
}

async fn admit(turn: &Arc<TurnContext>, asked: Asked, request: Request<Incoming>) -> Response {
    let (wire, streams) = (asked.wire, !asked.is(Method::Generate));
    let Ok(permit) = turn.calls.clone().acquire_owned().await else { return ended(wire) };
    let (head, body) = request.into_parts();
    let Some((body, has_emptied_pictures)) = repair::read(body).await else {
        let why = format!("the request is incomplete or larger than {} MiB", MAX_BODY >> 20);
        return refuse(turn, wire, StatusCode::PAYLOAD_TOO_LARGE, why).await;
    };
    // An estimate serves for every provider, and nothing leaves that policies have not seen.
    if asked.is(Method::CountTokens) {
        let count = json!({"totalTokens": estimate_tokens(&body)});
        return whole(StatusCode::OK, count.to_string().into());
    }
    let Route { model, provider_tools, conventions, .. } = &turn.route;
    let screened = match &asked.gemini {
        Some((asked, _)) => screen::gemini::check(body, asked, model, provider_tools),
        None => screen::check(&body, model, provider_tools).map(|()| body),
    };
    let body = match screened {
        Ok(body) => body,
        Err(why) => return refuse(turn, wire, StatusCode::FORBIDDEN, why).await,
    };
    let purpose = conventions.purpose(&head.headers);
    let headers = upstream::passed_headers(&head.headers, conventions);
    let mut request = ModelRequest { wire, streams, purpose, headers, body, translation: None };

    // From here on the call outlives its client, so that hanging up early cannot avoid the count.
    let (respond, response) = oneshot::channel();
    let turn = turn.clone();
    tokio::spawn(turn.over.clone().run_until_cancelled_owned(async move {
        let admission = turn.interceptor.admit(&mut request).await;
        if has_emptied_pictures {
            repair::replace_emptied(&turn, &mut request).await;
        }
        let admitted = request.copy();
        match admission {
            Admission::Send(holds) => match translation::prepare(&turn, &mut request).await {
                Ok(()) => relay::run(&turn, &admitted, &mut request, holds, respond).await,
                Err(why) => {
                    let response = refuse(&turn, wire, StatusCode::FORBIDDEN, why.clone()).await;
                    let failure = Some(format!("cavvy refused a model request: {why}"));
                    let end = CallEnd { failure, ..CallEnd::default() };
                    turn.interceptor.report(CallEvent::Ended(end)).await;
                    let _ = respond.send(response);
                }
            },
            Admission::Answer(text) if !streams => {
                let reply = gemini::text_reply(&text).to_string();
                let _ = respond.send(whole(StatusCode::OK, reply.into()));
            }
            Admission::Answer(text) => {
                let reply = wire.text_reply(&turn.route.model, &text);
                let _ = respond.send(as_events(whole(StatusCode::OK, reply)));
            }
            Admission::Stop => {}
        }
        drop(permit);
    }));
    response.await.unwrap_or_else(|_| ended(wire))
}

async fn refuse(turn: &TurnContext, wire: Wire, status: StatusCode, why: String) -> Response {
    let message = format!("cavvy refused a model request: {why}");
    turn.interceptor.report(CallEvent::Refused(message.clone())).await;
    error(wire, status, &message)
}
