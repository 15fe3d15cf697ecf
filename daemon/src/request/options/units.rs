//! Amounts as people write them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A length of time, written as `30s`, `5m` or `1h 30m`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Span(pub Duration);

impl Span {
    /// Longer spans are refused, so that adding one to a clock cannot overflow.
    pub const MAX: Duration = Duration::from_secs(100 * 365 * 86_400);

    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl TryFrom<String> for Span {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match humantime::parse_duration(&text) {
            Ok(duration) if duration <= Self::MAX => Ok(Self(duration)),
            Ok(_) => Err(format!("{text:?} is longer than a hundred years")),
            Err(_) => {
                Err(format!("{text:?} is not a length of time such as \"30s\", \"5m\" or \"2h\""))
            }
        }
    }
}

impl From<Span> for String {
    fn from(span: Span) -> Self {
        humantime::format_duration(span.0).to_string()
    }
}

/// A number of bytes, written as a number or as `512M` or `2GiB`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Serialize, Deserialize)]
#[serde(try_from = "Written")]
pub struct Size(pub u64);

#[derive(Deserialize)]
#[serde(untagged, expecting = "a size such as \"512M\" or \"2G\"")]
enum Written {
    Number(u64),
    Text(String),
}

impl TryFrom<Written> for Size {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        match written {
            Written::Number(bytes) => Ok(Self(bytes)),
            Written::Text(text) => cavvy_proto::parse_size(&text).map(Self),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_has_up_to_a_hundred_years() {
        let is_taken = |text: &str| Span::try_from(text.to_owned()).is_ok();
        assert_eq!(["36500d", "36500d 1s"].map(is_taken), [true, false]);
    }
}
