//! The one way from a connection to a handler.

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
use crate::auth::tokens::{Grant, Lease, Token};
use crate::request::refusal::Refusal;

/// A viewer only names things, and must not be able to make the daemon buffer megabytes a call.
const MAX_VIEWER_REQUEST: usize = 4 << 10;
/// What gRPC puts before a message.
const PREFIX: usize = 5;

/// What authentication yields.
#[derive(Clone)]
pub struct Pass {
    pub principal: Principal,
    /// Absent if the pass holds for as long as its connection.
    pub lease: Option<Lease>,
}

impl Pass {
    pub fn by_token((token, lease): (Token, Lease)) -> Self {
        let role = match token.grant {
            Grant::View => Role::Viewer,
            Grant::Full => Role::Remote,
            Grant::Admin => Role::Admin,
        };
        Self { principal: Principal { role, identity: Identity::Token(token) }, lease: Some(lease) }
    }
}

/// Serves a request if its caller's role allows it, and for as long as the pass holds.
pub(super) async fn serve(
    routes: Routes,
    pass: Result<Pass, Refusal>,
    request: Request<Body>,
) -> Response<Body> {
    admit(routes, pass, request).await.unwrap_or_else(Status::into_http)
}

async fn admit(
    routes: Routes,
    pass: Result<Pass, Refusal>,
    mut request: Request<Body>,
) -> Result<Response<Body>, Status> {
    let Pass { principal, lease } = pass?;
    let needed = access::needed(request.uri().path());
    principal.require(needed.ok_or_else(|| Status::unimplemented("no such method"))?)?;
    if principal.role == Role::Viewer {
        request = request.map(|body| Body::new(Limited::new(body, PREFIX + MAX_VIEWER_REQUEST)));
    }
    request.extensions_mut().insert(principal.account());
    request.extensions_mut().insert(principal);
    let Some(lease) = lease else {
        let Ok(response) = routes.oneshot(request).await;
        return Ok(response);
    };
    let request = request.map(|body| heard_while(lease.clone(), body));
    let Ok(response) = tokio::select! {
        biased;
        refusal = lease.lapsed() => return Err(refusal.into()),
        response = routes.oneshot(request) => response,
    };
    // A response that is all headers has to stay so, or clients look for trailers.
    Ok(response.map(|body| if body.is_end_stream() { body } else { sent_while(lease, body) }))
}

fn heard_while(lease: Lease, body: Body) -> Body {
    let check = move |frame| lease.check().map_err(Status::from).and(frame);
    Body::new(StreamBody::new(BodyStream::new(body).map(check)))
}

/// Each frame of a response holds whole messages, so the refusal can follow any of them.
fn sent_while(lease: Lease, body: Body) -> Body {
    let lapsed = Box::pin(async move { lease.lapsed().await });
    let frames = stream::unfold(Some((BodyStream::new(body), lapsed)), |state| async {
        let (mut frames, mut lapsed) = state?;
        let frame = tokio::select! {
            biased;
            refusal = &mut lapsed => return Some((trailers(refusal), None)),
            frame = frames.next() => frame?,
        };
        Some((frame, Some((frames, lapsed))))
    });
    Body::new(StreamBody::new(frames))
}

fn trailers(refusal: Refusal) -> Result<Frame<Bytes>, Status> {
    let mut trailers = HeaderMap::new();
    Status::from(refusal).add_header(&mut trailers)?;
    Ok(Frame::trailers(trailers))
}
