//! Posts a notification, signed as the Standard Webhooks specification has it.

use std::io::Read;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use bytes::Bytes;
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use reqwest::{Client, StatusCode, Url};
use ring::hmac;

use crate::config::Notify;
use crate::gateway::root_cause;

/// The pauses before the second and later tries.
const PAUSES: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(5), Duration::from_secs(25)];
/// The longest pause that a receiver can ask for.
const MAX_PAUSE: Duration = Duration::from_secs(60);
const MAX_SECRET: u64 = 16 << 10;
const SECRET_REMEDY: &str = "make one with: echo whsec_$(openssl rand -base64 32)";

/// What is sent, the same at each try.
pub struct Message {
    pub id: String,
    pub body: String,
    pub key: Option<hmac::Key>,
}

/// Why a try failed. With a pause, which may be zero, another is worth it.
struct Failure {
    cause: String,
    retry_after: Option<Duration>,
}

impl Message {
    /// No error has the URL, or anything that the receiver wrote.
    pub async fn post(&self, client: &Client, url: &Url, limit: Duration) -> Result<(), String> {
        let mut pauses = PAUSES.into_iter();
        loop {
            let Err(failure) = self.try_once(client, url, limit).await else { return Ok(()) };
            let (asked, usual) = failure.retry_after.zip(pauses.next()).ok_or(failure.cause)?;
            tokio::time::sleep(asked.clamp(usual, MAX_PAUSE)).await;
        }
    }

    async fn try_once(&self, client: &Client, url: &Url, limit: Duration) -> Result<(), Failure> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let mut request = client
            .post(url.clone())
            .timeout(limit)
            .header(CONTENT_TYPE, "application/json")
            .header(USER_AGENT, concat!("cavvyd/", env!("CARGO_PKG_VERSION")))
            .header("webhook-id", &self.id)
            .header("webhook-timestamp", now);
        if let Some(signature) = self.signature(now) {
            request = request.header("webhook-signature", signature);
        }
        let sent = request.body(Bytes::copy_from_slice(self.body.as_bytes())).send().await;
        let response = sent.map_err(|error| Failure {
            cause: root_cause(&error.without_url()),
            retry_after: Some(Duration::ZERO),
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(());
        }
        let is_transient = status.is_server_error()
            || matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS);
        let asked =
            response.headers().get(RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse().ok());
        let remedy = if status.is_redirection() { "; give the URL that it leads to" } else { "" };
        Err(Failure {
            cause: format!("it answered {status}{remedy}"),
            retry_after: is_transient.then(|| Duration::from_secs(asked.unwrap_or(0))),
        })
    }

    fn signature(&self, timestamp: u64) -> Option<String> {
        let signed = format!("{}.{timestamp}.{}", self.id, self.body);
        Some(format!("v1,{}", STANDARD.encode(hmac::sign(self.key.as_ref()?, signed.as_bytes()))))
    }
}

/// The entry's signing key, if it names one. It is read for each event, so it can be replaced at any
/// time. It may block.
pub fn key(entry: &Notify) -> Result<Option<hmac::Key>, String> {
    let secret = if let Some(path) = entry.secret_file() {
        let read = || {
            let mut bytes = Vec::new();
            std::fs::File::open(&path)?.take(MAX_SECRET).read_to_end(&mut bytes)?;
            Ok::<_, std::io::Error>(cavvy_proto::text::decode(&bytes)?.to_string())
        };
        read().map_err(|error| {
            format!("cannot read the secret_file {}: {error}; {SECRET_REMEDY}", path.display())
        })?
    } else if let Some(name) = &entry.secret_env {
        std::env::var(name)
            .map_err(|_| format!("the daemon has no variable {name}; set it, or use secret_file"))?
    } else if let Some(name) = &entry.secret_credential {
        crate::systemd_credentials::read(name)
            .ok_or_else(|| format!("the daemon has no credential {name}; add it to the unit"))?
    } else {
        return Ok(None);
    };
    parse_key(secret.trim()).map(Some)
}

/// The specification's form is `whsec_` and base64. Any other text is the key as it stands.
fn parse_key(secret: &str) -> Result<hmac::Key, String> {
    let bytes = match secret.strip_prefix("whsec_") {
        Some(encoded) => STANDARD_NO_PAD.decode(encoded.trim_end_matches('=')).unwrap_or_default(),
        None => secret.into(),
    };
    if bytes.is_empty() {
        return Err(format!("the secret is empty, or not base64 after `whsec_`; {SECRET_REMEDY}"));
    }
    Ok(hmac::Key::new(hmac::HMAC_SHA256, &bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_signature_is_that_of_the_standard_s_reference_libraries() {
        let message = Message {
            id: "msg_p5jXN8AQM9LWM0D4loKWxJek".into(),
            body: r#"{"test": 2432232314}"#.into(),
            key: parse_key(concat!("whsec_", "MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw")).ok(),
        };
        let expected = "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=";
        assert_eq!(message.signature(1_614_265_330).as_deref(), Some(expected));
    }
}
