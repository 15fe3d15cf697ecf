//! The `[hub]` and `[runner]` tables. `docs/reference/configuration.md` describes them.

use std::collections::BTreeMap;
use std::num::{NonZeroU8, NonZeroU16};
use std::path::PathBuf;

use serde::Deserialize;

use crate::request::{Refusal, Span};

const MAX_NAME: usize = 64;
const MAX_LABELS: usize = 32;

/// The `[hub]` table: a hub's address, its NATS servers and its limits.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Hub {
    /// Where runners and clients reach it, if not at the address that it listens on.
    pub url: Option<HubUrl>,
    pub nats: Vec<String>,
    pub nats_user: Option<String>,
    pub nats_password_file: Option<PathBuf>,
    pub nats_ca: Option<PathBuf>,
    pub nats_cert: Option<PathBuf>,
    pub nats_key: Option<PathBuf>,
    /// The program for a private server.
    pub nats_server: Option<PathBuf>,
    /// The default is 3 in a cluster, and otherwise 1.
    pub replicas: Option<NonZeroU8>,
    pub lost_after: Span,
    pub certificate_lifetime: Span,
    pub max_links: NonZeroU16,
}

impl Default for Hub {
    fn default() -> Self {
        Self {
            url: None,
            nats: Vec::new(),
            nats_user: None,
            nats_password_file: None,
            nats_ca: None,
            nats_cert: None,
            nats_key: None,
            nats_server: None,
            replicas: None,
            lost_after: Span::seconds(60),
            certificate_lifetime: Span::seconds(7 * 86_400),
            max_links: const { NonZeroU16::new(4096).unwrap() },
        }
    }
}

/// The `[runner]` table: how this daemon joins a hub's fleet.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Runner {
    /// The name to join under.
    pub name: Option<String>,
    pub labels: Labels,
    /// The hubs to dial, in place of those that the fleet names.
    pub hubs: Vec<HubUrl>,
    pub uploads: Option<PathBuf>,
}

/// A runner's checked labels, by which a request can choose it.
#[derive(Debug, Default, Deserialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub struct Labels(pub BTreeMap<String, String>);

impl TryFrom<BTreeMap<String, String>> for Labels {
    type Error = String;

    fn try_from(labels: BTreeMap<String, String>) -> Result<Self, String> {
        let is_plain = |text: &String| {
            (1..=MAX_NAME).contains(&text.len()) && !text.contains(char::is_control)
        };
        let fits =
            |(key, value): (&String, _)| is_plain(key) && !key.contains('=') && is_plain(value);
        if labels.len() <= MAX_LABELS && labels.iter().all(fits) {
            return Ok(Self(labels));
        }
        Err(format!(
            "a runner may have {MAX_LABELS} labels, whose names and values have 1 to {MAX_NAME} \
             bytes, with no `=` in a name"
        ))
    }
}

/// A hub's checked URL, of the form `https://HOST:PORT`.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct HubUrl(pub String);

impl TryFrom<String> for HubUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bare = |url: reqwest::Url| {
            let origin = url.origin().ascii_serialization();
            (url.scheme() == "https" && url.as_str() == format!("{origin}/")).then_some(origin)
        };
        let origin = text.parse().ok().and_then(bare).filter(|origin| origin.len() < 300);
        origin.map(Self).ok_or("a hub's URL is https://HOST:PORT, and no more")
    }
}

pub fn is_runner_name(name: &str) -> bool {
    name.len() <= MAX_NAME && crate::text::is_word(name)
}

pub fn check_runner_name(name: &str) -> Result<(), Refusal> {
    let message = "a runner's name has up to 64 letters, digits, `-` and `_`";
    is_runner_name(name).then_some(()).ok_or_else(|| Refusal::invalid(message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_runner_has_a_name_of_64_bytes_and_32_labels_of_as_many() {
        let takes = |count: usize, name: usize, value: usize| {
            let label = |number| (format!("{number:0name$}"), "v".repeat(value));
            Labels::try_from(BTreeMap::from_iter((0..count).map(label))).is_ok()
        };
        assert!(takes(32, 64, 64));
        assert_eq!([takes(33, 64, 64), takes(32, 65, 64), takes(32, 64, 65)], [false; 3]);
        let is_name = |size| check_runner_name(&"a".repeat(size)).is_ok();
        assert_eq!([64, 65].map(is_name), [true, false]);
    }
}
