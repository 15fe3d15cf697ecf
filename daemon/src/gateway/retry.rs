//! Says which failures of a provider may pass, and how long to wait for that.

use std::time::{Duration, SystemTime};

use cavvy_wire::is_overflow;
use hyper::StatusCode;
use hyper::header::{HeaderMap, RETRY_AFTER};
use serde_json::Value;

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// After this many retries, a provider that asks for less than the backoff gets the backoff.
/// Otherwise `Retry-After: 0` would make a loop with no end.
const MAX_QUICK_RETRIES: u32 = 20;

/// The account has to pay or wait for days, although the status may be 429.
const OUT_OF_CREDIT: [&str; 4] =
    ["insufficient_quota", "billing_", "usage_limit_reached", "spend_limit"];
/// Parts of an error's type or code that say that it will pass, and that it will not.
const PASSING: [&str; 4] = ["rate_limit", "overloaded", "server_error", "slow_down"];
const LASTING: [&str; 7] =
    ["invalid", "authentication", "permission", "not_found", "policy", "filter", "too_large"];
/// What comes before a wait in the text of an error: OpenAI's, Gemini's and Azure's words.
const WAIT_PREFIXES: [&str; 3] = ["try again in ", "\"retrydelay\":", "retry after "];

/// How long and how often the gateway tries.
#[derive(Debug, Clone, Copy)]
pub struct RetryPolicy {
    pub retries: Option<u32>,
    /// The most that one call waits after its first failure, in all.
    pub retry_wait: Duration,
    /// How long the provider may send nothing.
    pub silence: Duration,
}

/// The retries of one call so far.
#[derive(Debug, Default)]
pub(super) struct Retries {
    pub count: u32,
    /// The time between tries, and the time for which later tries heard nothing.
    waited: Duration,
}

impl Retries {
    /// Counts one more, and gives the wait before it. With nothing, the call gives up.
    pub(super) fn next(&mut self, policy: &RetryPolicy, retry: Retry) -> Option<Duration> {
        let (asked, silent) = match retry {
            Retry::Never => return None,
            Retry::After(asked) => (asked, Duration::ZERO),
            Retry::AfterSilence(silent) => (None, silent),
        };
        if self.count > 0 {
            self.waited += silent;
        }
        let left = policy.retry_wait.saturating_sub(self.waited);
        let backoff = (FIRST_BACKOFF * (1 << self.count.min(6))).min(MAX_BACKOFF);
        let backoff = backoff.mul_f64(0.9 + fastrand::f64() / 5.0).min(left);
        let delay = match asked {
            Some(asked) if self.count < MAX_QUICK_RETRIES => asked,
            asked => backoff.max(asked.unwrap_or_default()),
        };
        if left.is_zero() || delay > left || policy.retries.is_some_and(|most| self.count >= most) {
            return None;
        }
        self.count += 1;
        self.waited += delay;
        Some(delay)
    }
}

/// Whether a failed call may be tried again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Retry {
    Never,
    /// With the wait that the provider asked for, if it did.
    After(Option<Duration>),
    /// The connection failed, after it had carried nothing for this long.
    AfterSilence(Duration),
}

impl Retry {
    /// For a response whose status is not a success.
    pub(super) fn of_response(status: StatusCode, headers: &HeaderMap, body: &str) -> Self {
        let passes = match headers.get("x-should-retry").map(|value| value.as_bytes()) {
            Some(b"true") => true,
            Some(b"false") => false,
            // Some servers report a full context as their own fault.
            _ if status.is_server_error() && is_overflow(body) => false,
            _ => status_passes(status.as_u16().into()),
        };
        Self::unless_out_of_credit(passes, retry_after(headers, SystemTime::now()), body)
    }

    /// For an error that came after a status of success. The request was found valid then, so an
    /// error of an unknown kind is taken to pass.
    pub(super) fn of_reply(error: &str) -> Self {
        let json: Value = serde_json::from_str(error).unwrap_or_default();
        let fields = [&json["error"], &json].into_iter().flat_map(|error| {
            ["code", "status", "status_code", "type"].into_iter().map(move |key| &error[key])
        });
        let fields: Vec<_> = fields.collect();
        let status = (fields.iter())
            .filter_map(|field| field.as_u64().or_else(|| field.as_str()?.parse().ok()))
            .find(|status| (400..600).contains(status));
        let kind: String = fields.iter().filter_map(|field| field.as_str()).collect();
        let kind = kind.to_ascii_lowercase();
        let says = |words: &[&str]| words.iter().any(|word| kind.contains(word));
        // Groq blames the request if the model writes a bad call, which another try may not.
        let passes = says(&["tool_use_failed"])
            || status.map_or(says(&PASSING) || !says(&LASTING), status_passes);
        Self::unless_out_of_credit(passes, None, error)
    }

    fn unless_out_of_credit(passes: bool, asked: Option<Duration>, error: &str) -> Self {
        let error = error.to_ascii_lowercase();
        if passes && !OUT_OF_CREDIT.iter().any(|word| error.contains(word)) {
            Self::After(asked.or_else(|| wait_in(&error)))
        } else {
            Self::Never
        }
    }
}

/// 498 is Groq's for a lack of capacity, and 499 Gemini's for a call that it dropped.
fn status_passes(status: u64) -> bool {
    matches!(status, 408 | 409 | 429 | 498..=500 | 502..=504 | 506..=599)
}

fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
    text("retry-after-ms").and_then(|text| seconds(text, 0.001)).or_else(|| {
        let text = text(RETRY_AFTER.as_str())?;
        seconds(text, 1.0).or_else(|| {
            Some(httpdate::parse_http_date(text).ok()?.duration_since(now).unwrap_or_default())
        })
    })
}

/// The wait that an error in lower case names, such as `1m2.5s` or `7 seconds`.
fn wait_in(error: &str) -> Option<Duration> {
    WAIT_PREFIXES.iter().find_map(|prefix| {
        let words = error.split_once(prefix)?.1.split([' ', '"', ',']);
        let mut words = words.map(|word| word.trim_end_matches('.')).filter(|it| !it.is_empty());
        let first = words.next()?;
        let with_unit = format!("{first}{}", words.next().unwrap_or_default());
        [first, &with_unit].into_iter().find_map(|wait| humantime::parse_duration(wait).ok())
    })
}

fn seconds(text: &str, unit: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(text.parse::<f64>().ok()? * unit).ok()
}

#[cfg(test)]
#[path = "retry_tests.rs"]
mod tests;
