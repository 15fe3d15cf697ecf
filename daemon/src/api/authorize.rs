//! Checks each request against its caller's role. No request reaches a handler in any other way.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyStream, Limited, StreamBody};
use hyper::body::{Body as _, Frame};
use hyper::{HeaderMap, Request, Response};
use tonic::Status;
use tonic::body::Body;
use tonic::service::Routes;
use tower::ServiceExt;

use super::access::{self, Identity, Principal, Role};
use super::audit::Call;
use crate::auth::tokens::{Token, TokenAccess, TokenLease};
use crate::grpc::PREFIX;
use crate::request::Refusal;

/// A viewer's requests hold only ids, and must not make the daemon buffer megabytes for each call.
const MAX_VIEWER_REQUEST: usize = 4 << 10;

/// A caller whose credential has been accepted, and how long that credential stays valid.
#[derive(Clone)]
pub struct Authenticated {
    pub principal: Principal,
    /// Absent unless the credential is a token or a login. Others are valid for as long as their connection
    /// lasts.
    pub lease: Option<TokenLease>,
}

impl Authenticated {
    pub fn by_token((token, lease): (Token, TokenLease)) -> Self {
        let role = match token.grant {
            TokenAccess::View => Role::Viewer,
            TokenAccess::Full => Role::Remote,
            TokenAccess::Admin => Role::Admin,
        };
        Self { principal: Principal::new(role, Identity::Token(token)), lease: Some(lease) }
    }
}

/// Serves a request if its caller's role allows it, and for as long as the credential stays valid.
pub(super) async fn serve(
    routes: Routes,
    caller: Result<Authenticated, Refusal>,
    mut request: Request<Body>,
) -> Response<Body> {
    let call = Call::begin(caller.as_ref().map(|it| it.principal.account()), &mut request);
    call.answered(authorize(routes, caller, request).await.unwrap_or_else(Status::into_http))
}

async fn authorize(
    routes: Routes,
    caller: Result<Authenticated, Refusal>,
    mut request: Request<Body>,
) -> Result<Response<Body>, Status> {
    let Authenticated { principal, lease } = caller?;
    let needed = access::required_role(request.uri().path());
    principal.require(needed.ok_or_else(|| Status::unimplemented("no such method"))?)?;
    principal.check_browser(request.uri().path())?;
    if principal.role == Role::Viewer {
        request = request.map(|body| Body::new(Limited::new(body, PREFIX + MAX_VIEWER_REQUEST)));
    }
    request.extensions_mut().insert(principal.account());
    request.extensions_mut().insert(principal);
    // A browser that signs itself out gets its answer.
    let Some(lease) = lease.filter(|_| request.uri().path() != "/cavvy.v1.Cavvy/EndLogins") else {
        let Ok(response) = routes.oneshot(request).await;
        return Ok(response);
    };
    let request = request.map(|body| request_while_valid(lease.clone(), body));
    let Ok(response) = tokio::select! {
        biased;
        refusal = lease.ended() => return Err(refusal.into()),
        response = routes.oneshot(request) => response,
    };
    // A response with no body must not be given one, or clients would look for trailers.
    Ok(response
        .map(|body| if body.is_end_stream() { body } else { response_while_valid(lease, body) }))
}

fn request_while_valid(lease: TokenLease, body: Body) -> Body {
    let check = move |frame| lease.check().map_err(Status::from).and(frame);
    Body::new(StreamBody::new(BodyStream::new(body).map(check)))
}

/// Each frame of a response holds whole messages, so the refusal can follow any of them.
fn response_while_valid(lease: TokenLease, body: Body) -> Body {
    let ended = Box::pin(async move { lease.ended().await });
    let frames = stream::unfold(Some((BodyStream::new(body), ended)), |state| async {
        let (mut frames, mut ended) = state?;
        let frame = tokio::select! {
            biased;
            refusal = &mut ended => return Some((trailers(refusal), None)),
            frame = frames.next() => frame?,
        };
        Some((frame, Some((frames, ended))))
    });
    Body::new(StreamBody::new(frames))
}

fn trailers(refusal: Refusal) -> Result<Frame<Bytes>, Status> {
    let mut trailers = HeaderMap::new();
    Status::from(refusal).add_header(&mut trailers)?;
    Ok(Frame::trailers(trailers))
}
