//! Puts an admitted request into the provider's format, if the runtime's is another.

use cavvy_wire::Wire;
use cavvy_wire::repair::wants_responses;
use cavvy_wire::translate::{Target, Translation, without_seals};
use hyper::header::{HeaderName, HeaderValue, USER_AGENT};

use super::TurnContext;
use super::interceptor::{CallEvent, ModelRequest};
use super::upstream::Failure;
use crate::lock::lock;

/// After this, the request is what the provider gets. An error says why it may not leave.
pub(super) async fn prepare(turn: &TurnContext, request: &mut ModelRequest) -> Result<(), String> {
    let route = &turn.route;
    let wire = match route.provider.wire_for(request.wire) {
        Wire::Chat if lock(&turn.repairs).prefers_responses == Some(true) => Wire::Responses,
        wire => wire,
    };
    if wire == request.wire {
        request.body = without_seals(wire, std::mem::take(&mut request.body));
        return Ok(());
    }
    let price = route.price.as_ref();
    let target = Target {
        wire,
        model: &route.model,
        max_output_tokens: price.and_then(|price| price.max_output),
        context_window: price.and_then(|price| price.context_window),
        provider_tools: &route.provider_tools,
        streams: request.streams,
    };
    let (body, translation) = Translation::new(request.wire, &request.body, &target)?;
    for loss in &translation.lost {
        let path = wire.format().path;
        let message = format!("{loss} was left out in translation to the provider's /{path}");
        turn.interceptor.report(CallEvent::Untranslated(message)).await;
    }
    let agent = request.headers.remove(USER_AGENT).map(|agent| (USER_AGENT, agent));
    let own = wire.format().headers.iter().chain(&[("content-type", "application/json")]);
    let own =
        own.map(|(name, value)| (HeaderName::from_static(name), HeaderValue::from_static(value)));
    request.headers = own.chain(agent).collect();
    request.streams = translation.streams;
    (request.wire, request.body, request.translation) = (wire, body, Some(translation));
    Ok(())
}

/// Moves the turn from Chat Completions to Responses if the provider asks for that, and back for
/// good if it does not serve it. Then `call` is made anew from `admitted`, and this says so.
pub(super) async fn change_format(
    turn: &TurnContext,
    admitted: &ModelRequest,
    call: &mut ModelRequest,
    failure: &Failure,
) -> Option<&'static str> {
    let (provider, status) = (&turn.route.provider, failure.status.map(u16::from));
    let is_moved = call.wire != provider.wire_for(admitted.wire);
    let moves = call.wire == Wire::Chat
        && provider.wire_for(Wire::Responses) == Wire::Responses
        && lock(&turn.repairs).prefers_responses != Some(false)
        && wants_responses(status, failure.error.as_ref()?);
    if !(moves || (is_moved && matches!(status, Some(403..=405 | 501)))) {
        return None;
    }
    lock(&turn.repairs).prefers_responses = Some(moves);
    let mut anew = admitted.copy();
    if prepare(turn, &mut anew).await.is_err() {
        lock(&turn.repairs).prefers_responses = Some(false);
        return None;
    }
    *call = anew;
    Some(if moves {
        "the rest of the turn goes as Responses (to begin with that, set wire = \"responses\" for the provider)"
    } else {
        "the turn goes back to Chat Completions"
    })
}
