//! The model endpoint: decides whether a request from the sandbox may go to the provider.

use std::sync::Arc;

use cavvy_wire::{Wire, screen};
use hyper::body::Incoming;
use hyper::{Method, Request, StatusCode};
use tokio::sync::oneshot;

use super::interceptor::{Admission, CallEnd, CallEvent, ModelRequest};
use super::repair::{self, MAX_BODY};
use super::response::{Response, as_events, ended, error, whole};
use super::{TurnContext, relay, translation, upstream};

pub(super) async fn answer(turn: Option<Arc<TurnContext>>, request: Request<Incoming>) -> Response {
    let path = request.uri().path().strip_prefix("/v1/");
    let wire = Wire::ALL.into_iter().find(|wire| path == Some(wire.format().path));
    let Some(wire) = wire.filter(|_| request.method() == Method::POST) else {
        let [others @ .., last] = Wire::ALL.map(|wire| wire.format().path);
        let why = format!("cavvy serves only POST to {} and {last}", others.join(", "));
        return error(StatusCode::NOT_FOUND, &why);
    };
    let closed = || error(StatusCode::FORBIDDEN, "cavvy serves the model only while a turn runs");
    let Some(turn) = turn else { return closed() };
    turn.over.run_until_cancelled(admit(&turn, wire, request)).await.unwrap_or_else(closed)
}

async fn admit(turn: &Arc<TurnContext>, wire: Wire, request: Request<Incoming>) -> Response {
    let Ok(permit) = turn.calls.clone().acquire_owned().await else { return ended() };
    let (head, body) = request.into_parts();
    let Some((body, has_emptied_pictures)) = repair::read(body).await else {
        let why = format!("the request is incomplete or larger than {} MiB", MAX_BODY >> 20);
        return refuse(turn, StatusCode::PAYLOAD_TOO_LARGE, why).await;
    };
    if let Err(why) = screen::check(&body, &turn.route.model, &turn.route.provider_tools) {
        return refuse(turn, StatusCode::FORBIDDEN, why).await;
    }
    let conventions = &turn.route.conventions;
    let purpose = conventions.purpose(&head.headers);
    let headers = upstream::passed_headers(&head.headers, conventions);
    let mut request = ModelRequest { wire, purpose, headers, body, translation: None };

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
                    let response = refuse(&turn, StatusCode::FORBIDDEN, why.clone()).await;
                    let failure = Some(format!("cavvy refused a model request: {why}"));
                    let end = CallEnd { failure, ..CallEnd::default() };
                    turn.interceptor.report(CallEvent::Ended(end)).await;
                    let _ = respond.send(response);
                }
            },
            Admission::Answer(text) => {
                let reply = wire.text_reply(&turn.route.model, &text);
                let _ = respond.send(as_events(whole(StatusCode::OK, reply)));
            }
            Admission::Stop => {}
        }
        drop(permit);
    }));
    response.await.unwrap_or_else(|_| ended())
}

async fn refuse(turn: &TurnContext, status: StatusCode, why: String) -> Response {
    let message = format!("cavvy refused a model request: {why}");
    turn.interceptor.report(CallEvent::Refused(message.clone())).await;
    error(status, &message)
}
