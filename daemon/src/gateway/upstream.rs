//! Sends one call to the provider, and says why it failed.

use std::error::Error;
use std::sync::OnceLock;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use cavvy_wire::{Wire, error_message};
use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Client, Url};
use tokio::time::{Instant, timeout};

use super::Route;
use super::conventions::RuntimeConventions;
use super::interceptor::ModelRequest;
use super::retry::Retry;
use crate::text;

pub(super) const CUT: &str = "the provider cut its stream before the reply was complete";
const CONNECT_LIMIT: Duration = Duration::from_secs(10);
const MAX_ERROR_BODY: usize = 64 << 10;
const ERROR_BODY_LIMIT: Duration = Duration::from_secs(5);

/// The request headers that go on to the provider, beside the runtime's own. Others could choose a
/// project, a key or a route there.
const PASSED_HEADERS: [&str; 5] =
    ["accept", "user-agent", "openai-beta", "anthropic-version", "anthropic-beta"];

/// HTTP clients, each made on first use: loading the system's certificates is slow, and a
/// provider on this machine must not be sent through a proxy.
#[derive(Default)]
pub struct HttpClients([OnceLock<Result<Client, String>>; 4]);

impl HttpClients {
    /// May block.
    pub fn for_url(&self, url: &Url) -> Result<Client, String> {
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let local =
            host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
        let plain = url.scheme() == "http";
        let build = || {
            // This fails only if the provider is installed already.
            #[expect(
                deprecated,
                reason = "ring lacks post-quantum key exchange, but is a much lighter build"
            )]
            let _ = rustls::crypto::ring::default_provider().install_default();
            let mut client = Client::builder()
                .redirect(reqwest::redirect::Policy::none())
                .retry(reqwest::retry::never())
                .connect_timeout(CONNECT_LIMIT);
            if local {
                client = client.no_proxy();
            }
            if plain {
                client = client.tls_certs_only([]);
            }
            client.build().map_err(|error| {
                format!("cannot set up TLS: {}; install ca-certificates", root_cause(&error))
            })
        };
        self.0[usize::from(local) * 2 + usize::from(plain)].get_or_init(build).clone()
    }
}

/// Those of the sandbox's headers that go on to the provider.
pub(super) fn passed_headers(headers: &HeaderMap, conventions: &RuntimeConventions) -> HeaderMap {
    let passed = |name: &str| PASSED_HEADERS.contains(&name) || conventions.forwards(name);
    let headers = headers.iter().filter(|(name, _)| passed(name.as_str()));
    let json = (CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.map(|(name, value)| (name.clone(), value.clone())).chain([json]).collect()
}

/// Why one try of a call failed.
#[derive(Debug)]
pub(super) struct Failure {
    pub cause: String,
    pub retry: Retry,
    /// The status of a response that was not a success.
    pub status: Option<StatusCode>,
    /// The provider's own error, without the key.
    pub error: Option<String>,
    /// An error from which the runtime learns what the provider lacks, and so gets to see.
    pub shown: Option<(StatusCode, Bytes)>,
    /// The provider may have got the request, and then was silent or hung up.
    pub is_unanswered: bool,
}

impl Failure {
    pub(super) fn transient(cause: String) -> Self {
        Self { retry: Retry::After(None), ..Self::permanent(cause) }
    }

    pub(super) fn permanent(cause: String) -> Self {
        Self {
            cause,
            retry: Retry::Never,
            status: None,
            error: None,
            shown: None,
            is_unanswered: false,
        }
    }
}

/// Returns the response if its status is a success.
pub(super) async fn send(route: &Route, call: &ModelRequest) -> Result<reqwest::Response, Failure> {
    let Route { provider, client, .. } = route;
    let mut headers = call.headers.clone();
    headers.extend(provider.headers(call.wire));
    let url = provider.url(call.wire, call.streams);
    let request = client.post(url).headers(headers).body(call.body.clone());
    let describe = |error: &(dyn Error + 'static)| {
        format!("cannot reach {}: {}", provider.origin(), root_cause(error))
    };
    let response = wait_for(request.send(), route, describe).await?;
    if response.status().is_success() {
        Ok(response)
    } else {
        let mut failure = rejection(route, call.wire, response).await;
        // A runtime can learn nothing from an error of another format.
        failure.shown.take_if(|_| call.translation.is_some());
        Err(failure)
    }
}

/// The next bytes of a response, or nothing at its end.
pub(super) async fn chunk(
    response: &mut reqwest::Response,
    route: &Route,
) -> Result<Option<Bytes>, Failure> {
    wait_for(response.chunk(), route, |_| CUT.into()).await
}

/// Waits for the provider up to the limit on silence. `describe` words a network error.
async fn wait_for<T>(
    step: impl Future<Output = reqwest::Result<T>>,
    route: &Route,
    describe: impl FnOnce(&(dyn Error + 'static)) -> String,
) -> Result<T, Failure> {
    let (silence, began) = (route.retry_policy.silence, Instant::now());
    let outcome = timeout(silence, step).await;
    let is_unanswered = !matches!(&outcome, Ok(Err(error)) if error.is_connect());
    let cause = match outcome {
        Ok(Ok(outcome)) => return Ok(outcome),
        Ok(Err(error)) => describe(&error.without_url()),
        Err(_) => format!("the provider sent nothing for {}", humantime::format_duration(silence)),
    };
    // rustls's words for a certificate that is not trusted, and for a server that has no TLS.
    let lasts = ["invalid peer certificate", "corrupt message"].iter().any(|it| cause.contains(it));
    let retry = if lasts { Retry::Never } else { Retry::AfterSilence(began.elapsed()) };
    Err(Failure { retry, is_unanswered, ..Failure::permanent(cause) })
}

async fn rejection(route: &Route, wire: Wire, mut response: reqwest::Response) -> Failure {
    let status = response.status();
    let mut body = BytesMut::new();
    // The status says enough if the body does not come.
    let _ = timeout(ERROR_BODY_LIMIT, async {
        while let Ok(Some(bytes)) = response.chunk().await
            && body.len() < MAX_ERROR_BODY
        {
            body.extend_from_slice(&bytes);
        }
    })
    .await;
    let body = route.provider.redact(&String::from_utf8_lossy(&body));
    let message = error_message(&body);
    let reason = status.canonical_reason().map(|it| format!(" {it}")).unwrap_or_default();
    let (code, message) = (status.as_u16(), text::head(message.trim(), 2000));
    let mut cause = format!("the provider answered {code}{reason}: {message}");
    let origin = route.provider.origin();
    match status {
        StatusCode::UNAUTHORIZED => cause += &format!(" (check the key for {origin})"),
        StatusCode::NOT_FOUND => {
            let path = wire.format().path;
            cause += &format!(
                " (check the model's name, and that the base URL at {origin} has /{path})"
            );
        }
        _ => {}
    }
    let retry = Retry::of_response(status, response.headers(), &body);
    let is_useful = wire.format().probes_features && status == StatusCode::BAD_REQUEST;
    let shown = (is_useful && retry == Retry::Never).then(|| (status, body.clone().into()));
    Failure { cause, retry, status: Some(status), error: Some(body), shown, is_unanswered: false }
}

/// The innermost cause, which is the one that says something.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gateway::tests::{call, response, route};
    use crate::testing::TICK;

    /// Whether a refusal's last words are read, which come after so many bytes and this pause.
    async fn hears(before: usize, pause: Duration) -> bool {
        let pieces = [(Duration::ZERO, vec![b' '; before]), (pause, "last words".into())];
        let route = route("http://example.com").await;
        rejection(&route, Wire::Chat, response(400, pieces)).await.cause.contains("last words")
    }

    #[tokio::test(start_paused = true)]
    async fn an_error_is_read_for_64_kib_and_5_seconds() {
        let (size, time) = (64 << 10, Duration::from_secs(5));
        assert!(hears(size - 1, time - TICK).await);
        assert!(!hears(size, time - TICK).await);
        assert!(!hears(size - 1, time + TICK).await);
    }

    #[tokio::test(start_paused = true)]
    async fn each_silence_of_a_provider_has_the_whole_limit() {
        let route = route("http://example.com").await;
        let retry_policy = route.retry_policy;
        let pauses =
            [retry_policy.silence - TICK, retry_policy.silence - TICK, retry_policy.silence + TICK];
        let mut reply = response(200, pauses.map(|pause| (pause, vec![0])));
        for expected in [Ok(true), Ok(true), Err(Retry::AfterSilence(retry_policy.silence))] {
            let piece = chunk(&mut reply, &route).await;
            assert_eq!(piece.map(|it| it.is_some()).map_err(|it| it.retry), expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_may_take_10_seconds_and_its_answer_the_limit_on_silence() {
        // It accepts nothing, so neither a handshake nor a request is answered.
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let mut route = route(&format!("https://{address}")).await;
        for (silence, seconds) in [(11, 10), (9, 9)] {
            route.retry_policy.silence = Duration::from_secs(silence);
            let began = tokio::time::Instant::now();
            let failure = send(&route, &call()).await.unwrap_err();
            assert_eq!(began.elapsed().as_secs(), seconds);
            assert!(matches!(failure.retry, Retry::AfterSilence(it) if it.as_secs() == seconds));
        }
    }
}
