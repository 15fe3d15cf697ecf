//! Translates calls between protobuf's JSON and gRPC, by the API's descriptors.

use std::convert::Infallible;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use cavvy_proto::{SESSION_HEADER, TURN_HEADER};
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::Frame;
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::{Method, Request, Response, StatusCode};
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, MethodDescriptor};
use serde_json::{Value, json};
use tonic::body::Body;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::{Code, Status};
use tower::util::BoxCloneService;

use crate::api::access::Role;
use crate::blocking::blocking;
use crate::grpc::MAX_MESSAGE;
use crate::request::Refusal;
use crate::text::sample;

/// JSON's escapes and base64 make a message larger.
const MAX_BODY: usize = 2 * MAX_MESSAGE;
const MAX_VIEWER_BODY: usize = 16 << 10;
const MAX_MESSAGES: usize = 4096;
const BODY_TIME_LIMIT: Duration = Duration::from_secs(60);

static DESCRIPTORS: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(cavvy_proto::DESCRIPTORS).expect("the build has compiled them")
});

type GrpcService = BoxCloneService<Request<Body>, Response<Body>, Infallible>;

/// `role` is absent for a caller whom `grpc` will refuse.
pub async fn serve(
    grpc: GrpcService,
    role: Option<Role>,
    request: Request<Body>,
) -> Result<Response<Body>, Status> {
    let (head, body) = request.into_parts();
    // curl drops an answer that comes before it has sent its body, even a refusal.
    let body =
        read_body(body, if role > Some(Role::Viewer) { MAX_BODY } else { MAX_VIEWER_BODY }).await;
    let path = head.uri.path();
    let usage = "a call is a POST of JSON to a path such as /cavvy.v1.Cavvy/ListSessions";
    let method = find_method(path).filter(|_| head.method == Method::POST).ok_or_else(|| {
        Status::unimplemented(format!("there is no {} {}; {usage}", head.method, sample(path)))
    })?;
    let read = method.clone();
    let messages = match role {
        Some(_) => blocking(move || parse(&read, &body?)).await?,
        None => Vec::new(),
    };
    let (mut request, codec) =
        (tonic::Request::new(stream::iter(messages)), DynamicCodec(method.output()));
    *request.extensions_mut() = head.extensions;
    let mut client = tonic::client::Grpc::new(grpc).max_decoding_message_size(usize::MAX);
    let path = path.parse().expect("it is a part of a URI");
    let (metadata, mut answers, _) = client.streaming(request, path, codec).await?.into_parts();
    if !method.is_server_streaming() {
        let answer = answers.message().await?.ok_or_else(|| Status::internal("no answer came"))?;
        return Ok(reply(&answer));
    }
    let lines = answers.map(|answer| {
        let line = answer.map_or_else(|it| line(&json!({ "error": error(&it) })), |it| line(&it));
        Ok::<_, Infallible>(Frame::data(line))
    });
    let mut response = with_type("application/x-ndjson", Body::new(StreamBody::new(lines)));
    let headers = metadata.into_headers();
    for name in [SESSION_HEADER, TURN_HEADER] {
        headers.get(name).and_then(|value| response.headers_mut().insert(name, value.clone()));
    }
    Ok(response)
}

fn find_method(path: &str) -> Option<MethodDescriptor> {
    let (service, name) = path.strip_prefix('/')?.split_once('/')?;
    DESCRIPTORS.get_service_by_name(service)?.methods().find(|method| method.name() == name)
}

pub async fn read_body(body: Body, limit: usize) -> Result<String, Refusal> {
    let read = tokio::time::timeout(BODY_TIME_LIMIT, Limited::new(body, limit).collect()).await;
    let bytes = read.ok().and_then(Result::ok).ok_or_else(|| {
        let (size, time) = (limit >> 10, BODY_TIME_LIMIT.as_secs());
        Refusal::invalid(format!("this request's body may have {size} KiB, and take {time} s"))
    })?;
    cavvy_proto::text::decode(&bytes.to_bytes())
        .map_err(|error| Refusal::invalid(format!("cannot read the request's body: {error}")))
}

/// One object, or several in a row if the client streams. No body is read as `{}`.
fn parse(method: &MethodDescriptor, body: &str) -> Result<Vec<DynamicMessage>, Refusal> {
    let mut input = serde_json::Deserializer::from_str(match body.trim() {
        "" => "{}",
        _ => body,
    });
    let invalid = |error| {
        Refusal::invalid(format!("the body is no {} as JSON: {error}", method.input().full_name()))
    };
    let mut messages = Vec::new();
    loop {
        messages.push(DynamicMessage::deserialize(method.input(), &mut input).map_err(invalid)?);
        match input.end() {
            Ok(()) => return Ok(messages),
            Err(_) if messages.len() == MAX_MESSAGES => {
                return Err(Refusal::invalid(format!("a body may have {MAX_MESSAGES} messages")));
            }
            Err(_) if method.is_client_streaming() => {}
            Err(error) => return Err(invalid(error)),
        }
    }
}

/// A response that is one JSON value.
pub fn reply(value: &impl serde::Serialize) -> Response<Body> {
    with_type("application/json", Body::new(http_body_util::Full::new(line(value))))
}

pub fn refusal(status: impl Into<Status>) -> Response<Body> {
    let status = status.into();
    let mut response = reply(&error(&status));
    *response.status_mut() = describe(status.code()).1;
    response
}

fn with_type(kind: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    let headers =
        [(CONTENT_TYPE, kind), (CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    response.headers_mut().extend(headers.map(|(name, it)| (name, HeaderValue::from_static(it))));
    response
}

fn line(value: &impl serde::Serialize) -> Bytes {
    let failed = |cause| json!({ "error": error(&Status::internal(format!("{cause}"))) });
    let text = serde_json::to_string(value).unwrap_or_else(|cause| failed(cause).to_string());
    (text + "\n").into()
}

fn error(status: &Status) -> Value {
    let mut error = json!({ "code": describe(status.code()).0, "message": status.message() });
    if let Some((reason, metadata)) = cavvy_proto::status::reason(status) {
        error["reason"] = reason.word().into();
        if !metadata.is_empty() {
            error["metadata"] = json!(metadata);
        }
    }
    error
}

fn describe(code: Code) -> (&'static str, StatusCode) {
    match code {
        Code::InvalidArgument => ("invalid_argument", StatusCode::BAD_REQUEST),
        Code::FailedPrecondition => ("failed_precondition", StatusCode::BAD_REQUEST),
        Code::OutOfRange => ("out_of_range", StatusCode::BAD_REQUEST),
        Code::Unauthenticated => ("unauthenticated", StatusCode::UNAUTHORIZED),
        Code::PermissionDenied => ("permission_denied", StatusCode::FORBIDDEN),
        Code::NotFound => ("not_found", StatusCode::NOT_FOUND),
        Code::Unimplemented => ("unimplemented", StatusCode::NOT_FOUND),
        Code::AlreadyExists => ("already_exists", StatusCode::CONFLICT),
        Code::ResourceExhausted => ("resource_exhausted", StatusCode::TOO_MANY_REQUESTS),
        Code::Unavailable => ("unavailable", StatusCode::SERVICE_UNAVAILABLE),
        _ => ("internal", StatusCode::INTERNAL_SERVER_ERROR),
    }
}

/// Encodes any message, and decodes those of one type.
#[derive(Clone)]
struct DynamicCodec(MessageDescriptor);

impl Codec for DynamicCodec {
    type Encode = DynamicMessage;
    type Decode = DynamicMessage;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        self.clone()
    }

    fn decoder(&mut self) -> Self {
        self.clone()
    }
}

impl Encoder for DynamicCodec {
    type Item = DynamicMessage;
    type Error = Status;

    fn encode(&mut self, message: DynamicMessage, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        message.encode(out).map_err(|error| Status::internal(error.to_string()))
    }
}

impl Decoder for DynamicCodec {
    type Item = DynamicMessage;
    type Error = Status;

    fn decode(&mut self, bytes: &mut DecodeBuf<'_>) -> Result<Option<DynamicMessage>, Status> {
        let message = DynamicMessage::decode(self.0.clone(), bytes);
        message.map(Some).map_err(|error| Status::internal(error.to_string()))
    }
}
