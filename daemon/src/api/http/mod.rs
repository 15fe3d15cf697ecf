//! Serves a call as gRPC, gRPC-Web or JSON. The last two are translated, and then authorized as the
//! first is.

mod json;
pub(super) mod origin;

use std::convert::Infallible;

use futures_util::FutureExt;
use hyper::header::CONTENT_TYPE;
use hyper::{Request, Response};
use tonic::body::Body;
use tonic::service::Routes;
use tonic_web::GrpcWebLayer;
use tower::{Layer, ServiceExt};

pub(super) use self::json::{read_body, refusal, reply};
use super::authorize::{self, Authenticated};
use crate::request::Refusal;

pub(super) async fn serve(
    routes: Routes,
    caller: Result<Authenticated, Refusal>,
    request: Request<Body>,
) -> Response<Body> {
    let kind = request.headers().get(CONTENT_TYPE).map(|it| it.as_bytes()).unwrap_or_default();
    let (is_grpc, is_web) =
        (kind.starts_with(b"application/grpc"), kind.starts_with(b"application/grpc-web"));
    if is_grpc && !is_web {
        return authorize::serve(routes, caller, request).await;
    }
    let role = caller.as_ref().ok().map(|caller| caller.principal.role);
    let grpc = tower::service_fn(move |request| {
        authorize::serve(routes.clone(), caller.clone(), request).map(Ok::<_, Infallible>)
    });
    if is_web {
        let Ok(response) = GrpcWebLayer::new().layer(grpc).oneshot(request).await;
        return response;
    }
    json::serve(grpc.boxed_clone(), role, request).await.unwrap_or_else(refusal)
}
