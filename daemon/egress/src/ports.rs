//! The ports of a sandbox's loopback.

use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::host::parse_port;
use crate::pattern::quoted;

/// The proxy's port.
pub const PORT: u16 = 47803;
/// The ports of the model's gateway, of a runtime's own server and of the proxy.
pub(crate) const RESERVED: RangeInclusive<u16> = 47801..=PORT;

/// A port of the host's loopback, and the one of the sandbox's that it is joined to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Forward {
    pub host: u16,
    pub inside: u16,
}

impl FromStr for Forward {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, inside) = text.split_once(':').unwrap_or((text, text));
        let (host, inside) = parse_port(host).zip(parse_port(inside)).ok_or_else(|| {
            format!(
                "cannot forward {}: write PORT, or the host's port and the sandbox's as in 8080:80, \
                 each from 1 to 65535",
                quoted(text)
            )
        })?;
        Ok(Self { host, inside })
    }
}
