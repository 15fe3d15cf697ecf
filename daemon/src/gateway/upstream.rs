//! Sends one call to the provider, and says whether a failure is worth another try.

use std::error::Error;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use bytes::{Bytes, BytesMut};
use cavvy_wire::{Wire, error_message, is_overflow};
use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue, RETRY_AFTER};
use reqwest::{Client, Url};
use tokio::time::timeout;

use super::Route;
use super::conventions::RuntimeConventions;
use super::interceptor::ModelRequest;
use crate::text;

pub(super) const CUT: &str = "the provider cut its stream before the reply was complete";
const CONNECT_LIMIT: Duration = Duration::from_secs(10);
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_ERROR_BODY: usize = 64 << 10;
const ERROR_BODY_LIMIT: Duration = Duration::from_secs(5);

/// The request headers that go on to the provider, beside the runtime's own. Others could choose a
/// project, a key or a route there.
const PASSED_HEADERS: [&str; 5] =
    ["accept", "user-agent", "openai-beta", "anthropic-version", "anthropic-beta"];

/// How long and how often the gateway tries.
#[derive(Debug, Clone, Copy)]
pub struct RetryPolicy {
    pub retries: u32,
    /// The most that one call waits between its tries, in all.
    pub retry_wait: Duration,
    /// How long the provider may send nothing.
    pub silence: Duration,
}

impl RetryPolicy {
    /// How long to wait before retry number `done + 1`, or nothing to give up.
    pub(super) fn delay(&self, failure: &Failure, done: u32, waited: Duration) -> Option<Duration> {
        let Retry::After(asked) = failure.retry else { return None };
        let backoff =
            || FIRST_BACKOFF.mul_f64(f64::from(1 << done.min(6)) * (0.9 + fastrand::f64() / 5.0));
        let delay = asked.unwrap_or_else(backoff);
        (done < self.retries && waited.saturating_add(delay) <= self.retry_wait).then_some(delay)
    }
}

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

/// Whether a failed call may be tried again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Retry {
    Never,
    /// With the wait that the provider asked for, if it did.
    After(Option<Duration>),
}

/// Why one try of a call failed.
#[derive(Debug)]
pub(super) struct Failure {
    pub cause: String,
    pub retry: Retry,
    /// An error that the runtime can act on, such as a full context, and so gets to see.
    pub shown: Option<(StatusCode, Bytes)>,
}

impl Failure {
    pub(super) fn transient(cause: String) -> Self {
        Self { cause, retry: Retry::After(None), shown: None }
    }

    /// An error that came in place of the reply, after a status of success.
    pub(super) fn in_reply(cause: String, frame: &str) -> Self {
        let frame = frame.to_ascii_lowercase();
        let words =
            ["rate_limit", "rate limit", "overloaded", "server_error", "api_error", "slow_down"];
        let transient =
            words.iter().any(|word| frame.contains(word)) && !frame.contains("insufficient_quota");
        // OpenAI has no header here, and writes "Please try again in 1.2s."
        let wait =
            frame.split_once("try again in ").and_then(|(_, it)| it.split([' ', '"']).next());
        let asked =
            wait.and_then(|wait| humantime::parse_duration(wait.trim_end_matches('.')).ok());
        let retry = if transient { Retry::After(asked) } else { Retry::Never };
        Self { cause, retry, shown: None }
    }

    pub(super) fn permanent(cause: String) -> Self {
        Self { cause, retry: Retry::Never, shown: None }
    }
}

/// Returns the response if its status is a success.
pub(super) async fn send(route: &Route, call: &ModelRequest) -> Result<reqwest::Response, Failure> {
    let Route { provider, client, .. } = route;
    let mut headers = call.headers.clone();
    headers.extend(provider.headers(call.wire));
    let request = client.post(provider.url(call.wire)).headers(headers).body(call.body.clone());
    let what = format!("cannot reach {}", provider.origin());
    let response = wait_for(request.send(), route, &what).await?;
    if response.status().is_success() {
        Ok(response)
    } else {
        Err(rejection(route, call.wire, response).await)
    }
}

/// The next bytes of a response, or nothing at its end.
pub(super) async fn chunk(
    response: &mut reqwest::Response,
    route: &Route,
) -> Result<Option<Bytes>, Failure> {
    wait_for(response.chunk(), route, CUT).await
}

/// Waits for the provider up to the limit on silence. `what` begins the text of a network error.
async fn wait_for<T>(
    step: impl Future<Output = reqwest::Result<T>>,
    route: &Route,
    what: &str,
) -> Result<T, Failure> {
    let silence = route.retry_policy.silence;
    let Ok(outcome) = timeout(silence, step).await else {
        let silence = humantime::format_duration(silence);
        return Err(Failure::permanent(format!("the provider sent nothing for {silence}")));
    };
    outcome.map_err(|it| Failure::transient(format!("{what}: {}", root_cause(&it.without_url()))))
}

async fn rejection(route: &Route, wire: Wire, mut response: reqwest::Response) -> Failure {
    let status = response.status();
    let asked = retry_after(response.headers(), SystemTime::now());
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
    let mut cause = format!("the provider answered {status}: {}", text::head(message.trim(), 2000));
    if let Some(asked) = asked.filter(|asked| *asked > route.retry_policy.retry_wait) {
        cause += &format!(" (it asks for a wait of {} s)", asked.as_secs());
    }
    let transient = matches!(status.as_u16(), 408 | 429 | 500 | 502..=504 | 520..=529)
        && !body.contains("insufficient_quota");
    let useful =
        is_overflow(&body) || (wire.format().probes_features && status == StatusCode::BAD_REQUEST);
    Failure {
        cause,
        retry: if transient { Retry::After(asked) } else { Retry::Never },
        shown: (useful && !transient && status.is_client_error()).then(|| (status, body.into())),
    }
}

fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
    let seconds =
        |text: &str, unit: f64| Duration::try_from_secs_f64(text.parse::<f64>().ok()? * unit).ok();
    text("retry-after-ms").and_then(|text| seconds(text, 0.001)).or_else(|| {
        let text = text(RETRY_AFTER.as_str())?;
        seconds(text, 1.0).or_else(|| {
            Some(httpdate::parse_http_date(text).ok()?.duration_since(now).unwrap_or_default())
        })
    })
}

/// The innermost cause, which is the one that says something.
fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gateway::tests::{call, response, route};
    use crate::testing::TICK;

    #[test]
    fn retry_after_is_read_in_each_of_its_forms() {
        let now = httpdate::parse_http_date("Tue, 01 Dec 2026 10:00:00 GMT").unwrap();
        for (name, value, millis) in [
            ("retry-after", "3", Some(3000)),
            ("retry-after", "Tue, 01 Dec 2026 10:00:07 GMT", Some(7000)),
            ("retry-after", "Tue, 01 Dec 2026 09:00:00 GMT", Some(0)),
            ("retry-after-ms", "250", Some(250)),
            ("retry-after", "-1", None),
            ("retry-after", "soon", None),
        ] {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            assert_eq!(retry_after(&headers, now), millis.map(Duration::from_millis), "{value}");
        }
    }

    #[test]
    fn an_error_in_a_reply_is_retried_if_it_says_that_it_will_pass() {
        for (frame, retry) in [
            (
                r#"{"code":"rate_limit_exceeded","message":"Please try again in 1.5s."}"#,
                Retry::After(Some(Duration::from_millis(1500))),
            ),
            (r#"{"type":"overloaded_error"}"#, Retry::After(None)),
            (r#"{"code":"invalid_prompt"}"#, Retry::Never),
        ] {
            assert_eq!(Failure::in_reply(String::new(), frame).retry, retry, "{frame}");
        }
    }

    #[test]
    fn retries_end_at_their_count_and_at_their_total_wait() {
        let seconds = Duration::from_secs;
        let retry_policy = RetryPolicy { retries: 2, retry_wait: seconds(10), silence: seconds(1) };
        let busy =
            Failure { cause: String::new(), retry: Retry::After(Some(seconds(4))), shown: None };
        assert_eq!(retry_policy.delay(&busy, 1, seconds(6)), Some(seconds(4)));
        assert_eq!(retry_policy.delay(&busy, 1, seconds(7)), None);
        assert_eq!(retry_policy.delay(&busy, 2, seconds(0)), None);
        assert_eq!(retry_policy.delay(&Failure::permanent(String::new()), 0, seconds(0)), None);
    }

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
        for expected in [Ok(true), Ok(true), Err(Retry::Never)] {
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
        for (silence, seconds, retry) in [(11, 10, Retry::After(None)), (9, 9, Retry::Never)] {
            route.retry_policy.silence = Duration::from_secs(silence);
            let began = tokio::time::Instant::now();
            let failure = send(&route, &call()).await.unwrap_err();
            assert_eq!((began.elapsed().as_secs(), failure.retry), (seconds, retry));
        }
    }
}
