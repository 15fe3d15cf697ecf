//! Puts an admitted request into the provider's format, if the runtime's is another.

use cavvy_wire::translate::{Target, Translation, without_seals};
use hyper::header::{HeaderName, HeaderValue, USER_AGENT};

use super::TurnContext;
use super::interceptor::{CallEvent, ModelRequest};

/// After this, the request is what the provider gets. An error says why it may not leave.
pub(super) async fn prepare(turn: &TurnContext, request: &mut ModelRequest) -> Result<(), String> {
    let route = &turn.route;
    let wire = route.provider.wire_for(request.wire);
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
    (request.wire, request.body, request.translation) = (wire, body, Some(translation));
    Ok(())
}
