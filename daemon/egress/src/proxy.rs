//! Serves one connection to the proxy: plain requests, or a CONNECT.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Empty, Full};
use hyper::body::{Body, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Version};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::connector::{Connector, Denial};
use crate::dial;
use crate::host::Target;
use crate::preface::header_host;
use crate::tunnel::{self, Stream};
use crate::upstream::ProxyHop;

/// The limit on the head of a request or a response.
const MAX_HEAD: usize = 64 << 10;
/// How long a connection may stay without a whole head.
const HEAD_LIMIT: Duration = Duration::from_secs(120);
/// How long a plain request may take until its response begins.
const RESPONSE_LIMIT: Duration = Duration::from_secs(600);
/// The headers that concern one connection, or the proxy at its end.
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "max-forwards",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "upgrade",
];

type Answer = Response<BoxBody<Bytes, hyper::Error>>;

/// A CONNECT that was granted.
struct Granted {
    target: Target,
    client: OnUpgrade,
    server: Box<dyn Stream>,
}

pub(crate) async fn serve(connector: &Connector, client: impl Stream + 'static) {
    let (grant, mut granted) = mpsc::channel(1);
    let service = hyper::service::service_fn(|request: Request<Incoming>| async {
        let answer = match *request.method() {
            Method::CONNECT => connect(connector, request, &grant).await,
            _ => relay(connector, request).await,
        };
        Ok::<_, Infallible>(answer.unwrap_or_else(explain))
    });
    let served = hyper::server::conn::http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_LIMIT)
        .max_buf_size(MAX_HEAD)
        .max_header_size(MAX_HEAD)
        .preserve_header_case(true)
        .serve_connection(TokioIo::new(client), service)
        .with_upgrades();
    // The tunnel runs here, so that it counts as this connection and ends with it.
    if served.await.is_ok()
        && let Ok(Granted { target, client, server }) = granted.try_recv()
        && let Ok(client) = client.await
    {
        // Either end learns of a failure from its closed connection.
        let _ = tunnel::carry(connector, &target, TokioIo::new(client), server).await;
    }
}

async fn connect(
    connector: &Connector,
    request: Request<Incoming>,
    grant: &mpsc::Sender<Granted>,
) -> Result<Answer, Denial> {
    let target = target(&request, None).ok_or_else(|| malformed("CONNECT needs HOST:PORT"))?;
    let server: Box<dyn Stream> = match connector.open("https", &target).await? {
        (server, None) => Box::new(server),
        (proxy, Some(hop)) => {
            let tunnel = dial::limited(connect_through(proxy, hop, &target)).await;
            Box::new(connector.or_fail(&target, tunnel).await?)
        }
    };
    // No request follows a granted one, so there is room.
    let _ = grant.try_send(Granted { target, client: hyper::upgrade::on(request), server });
    Ok(Response::new(BoxBody::default()))
}

async fn connect_through(
    proxy: TcpStream,
    hop: ProxyHop,
    target: &Target,
) -> io::Result<impl Stream + use<>> {
    let request = Request::connect(target.to_string()).header(header::HOST, target.to_string());
    let request = request.body(Empty::<Bytes>::new()).map_err(io::Error::other)?;
    let (response, _driver) = exchange(proxy, Some(hop), request).await?;
    if !response.status().is_success() {
        return Err(io::Error::other(format!("the daemon's proxy said {}", response.status())));
    }
    Ok(TokioIo::new(hyper::upgrade::on(response).await.map_err(io::Error::other)?))
}

async fn relay(connector: &Connector, mut request: Request<Incoming>) -> Result<Answer, Denial> {
    let target = target(&request, Some(80))
        .filter(|_| request.uri().scheme_str() == Some("http"))
        .ok_or_else(|| malformed("this is a proxy: send a whole http:// URL, or CONNECT"))?;
    // The echo would show the credentials that are added for an upstream proxy.
    if request.method().as_str().eq_ignore_ascii_case("TRACE") {
        return Err(malformed("TRACE is not passed on"));
    }
    let names = request.headers().get_all(header::HOST).iter();
    let names: Option<Vec<_>> = names.map(|value| header_host(value.as_bytes())).collect();
    for name in names.ok_or_else(|| malformed("the Host header is not a host"))? {
        connector.check_name(&target, name).await?;
    }
    let (server, hop) = connector.open("http", &target).await?;

    let authority = if target.port == 80 { target.host.to_string() } else { target.to_string() };
    let origin = if hop.is_some() { format!("http://{authority}") } else { String::new() };
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    *request.uri_mut() = format!("{origin}{}{query}", request.uri().path())
        .parse()
        .map_err(|_| malformed("the URL is not valid"))?;
    *request.version_mut() = Version::HTTP_11;
    strip(request.headers_mut());
    let host = HeaderValue::try_from(authority).expect("a host is ASCII");
    request.headers_mut().insert(header::HOST, host);

    let has_credentials = hop.as_ref().is_some_and(|hop| hop.credentials.is_some());
    let exchanged = timeout(RESPONSE_LIMIT, exchange(server, hop, request)).await;
    let exchanged = exchanged.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
    let (mut response, driver) = connector.or_fail(&target, exchanged).await?;
    *response.version_mut() = Version::HTTP_11;
    strip(response.headers_mut());
    // A proxy's error page may quote the request, with the credentials that were added to it.
    if has_credentials && response.status() >= StatusCode::BAD_REQUEST {
        response.headers_mut().remove(header::CONTENT_LENGTH);
        response.headers_mut().remove(header::CONTENT_ENCODING);
        return Ok(response.map(|_| BoxBody::default()));
    }
    Ok(response.map(|body| {
        body.map_err(move |error| {
            let _lives_with_the_body = &driver;
            error
        })
        .boxed()
    }))
}

/// Sends one request. The response's body arrives for as long as the task lives.
async fn exchange<B>(
    server: TcpStream,
    hop: Option<ProxyHop>,
    mut request: Request<B>,
) -> io::Result<(Response<Incoming>, AbortOnDropHandle<hyper::Result<()>>)>
where
    B: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Send + 'static,
{
    let proxied = hop.is_some();
    if let Some(credentials) = hop.and_then(|hop| hop.credentials) {
        request.headers_mut().insert(header::PROXY_AUTHORIZATION, credentials);
    }
    let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
        .max_buf_size(MAX_HEAD)
        .max_header_size(MAX_HEAD)
        .preserve_header_case(true)
        .handshake(TokioIo::new(server))
        .await
        .map_err(io::Error::other)?;
    let driver = AbortOnDropHandle::new(tokio::spawn(connection.with_upgrades()));
    let response = sender.send_request(request).await.map_err(io::Error::other)?;
    if proxied && response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
        return Err(io::Error::other(
            "the daemon's proxy wants other credentials; put USER:PASSWORD@ into its URL",
        ));
    }
    Ok((response, driver))
}

fn target(request: &Request<Incoming>, default_port: Option<u16>) -> Option<Target> {
    let authority = request.uri().authority()?.as_str();
    // curl and others have put a URL's user and password into a header by now.
    Target::parse(authority.rsplit('@').next()?, default_port)
}

fn strip(headers: &mut HeaderMap) {
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed: Vec<HeaderName> = listed
        .flat_map(|list| list.split(','))
        .filter_map(|name| name.trim().parse().ok())
        .collect();
    for name in listed.into_iter().chain(HOP_BY_HOP.map(HeaderName::from_static)) {
        headers.remove(name);
    }
}

fn malformed(reason: &str) -> Denial {
    Denial { status: StatusCode::BAD_REQUEST, reason: reason.into() }
}

/// The reason is in the status line too, which is all that most clients show of a failed CONNECT.
fn explain(Denial { status, reason }: Denial) -> Answer {
    let text = format!("cavvy: {reason}");
    let body = Full::new(Bytes::from(format!("{text}\n")));
    let mut response = Response::new(body.map_err(|never| match never {}).boxed());
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    if let Ok(phrase) = ReasonPhrase::try_from(text) {
        response.extensions_mut().insert(phrase);
    }
    response
}
