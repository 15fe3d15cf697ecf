//! One entry of a list of allowed hosts.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use serde::Deserialize;

use crate::address::is_public;
use crate::host::{Host, LOOPBACK, Target, parse_port, split_port};

/// What a pattern without a port allows.
const WEB_PORTS: [u16; 2] = [80, 443];

/// The hosts and ports that one `--allow-host` allows, such as `*.example.com:443`.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct HostPattern {
    hosts: Hosts,
    ports: Ports,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Hosts {
    /// `*`: any name, and any public address.
    Public,
    /// `*.NAME`: the names below one, at any depth. This holds the dot and the name.
    Below(String),
    Exactly(Host),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Ports {
    Web,
    One(u16),
    Any,
}

impl HostPattern {
    pub fn matches(&self, target: &Target) -> bool {
        self.hosts.has(&target.host)
            && self.ports().is_none_or(|ports| ports.contains(&target.port))
    }

    /// Whether these patterns together match all that this one does.
    pub(crate) fn is_within(&self, others: &[Self]) -> bool {
        let mut wider = others.iter().filter(|other| other.hosts.covers(&self.hosts));
        match self.ports() {
            None => wider.any(|other| other.ports == Ports::Any),
            Some(ports) => ports.iter().all(|port| {
                wider.clone().any(|other| other.ports().is_none_or(|ports| ports.contains(port)))
            }),
        }
    }

    /// `None` stands for every port.
    pub(crate) fn ports(&self) -> Option<&[u16]> {
        match &self.ports {
            Ports::Web => Some(&WEB_PORTS),
            Ports::One(port) => Some(std::slice::from_ref(port)),
            Ports::Any => None,
        }
    }

    /// The host, unless the pattern has several.
    pub(crate) fn host(&self) -> Option<&Host> {
        match &self.hosts {
            Hosts::Exactly(host) => Some(host),
            Hosts::Public | Hosts::Below(_) => None,
        }
    }

    /// The shortest pattern that matches a target.
    pub(crate) fn shortest_for(target: &Target) -> Self {
        let is_web = WEB_PORTS.contains(&target.port);
        let ports = if is_web { Ports::Web } else { Ports::One(target.port) };
        Self { hosts: Hosts::Exactly(target.host.clone()), ports }
    }
}

impl From<Target> for HostPattern {
    fn from(Target { host, port }: Target) -> Self {
        Self { hosts: Hosts::Exactly(host), ports: Ports::One(port) }
    }
}

impl Hosts {
    fn has(&self, host: &Host) -> bool {
        match (self, host) {
            (Self::Public, Host::Name(_)) => !host.is_this_machine(),
            (Self::Public, Host::Address(address)) => is_public(*address),
            (Self::Below(suffix), Host::Name(name)) => name.ends_with(suffix),
            (Self::Below(_), Host::Address(_)) => false,
            (Self::Exactly(own), Host::Address(address)) if own.is_localhost() => {
                LOOPBACK.contains(address)
            }
            (Self::Exactly(own), _) => own == host,
        }
    }

    fn covers(&self, other: &Self) -> bool {
        match other {
            Self::Exactly(host) => self.has(host),
            Self::Below(suffix) => match self {
                Self::Public => self.has(&Host::Name(suffix.clone())),
                Self::Below(own) => suffix.ends_with(own),
                Self::Exactly(_) => false,
            },
            Self::Public => *self == Self::Public,
        }
    }

    fn parse(text: &str) -> Result<Self, String> {
        if text == "*" {
            return Ok(Self::Public);
        }
        let below = text.strip_prefix("*.");
        match (Host::parse(below.unwrap_or(text)), below) {
            (Some(Host::Name(name)), Some(_)) => Ok(Self::Below(format!(".{name}"))),
            (Some(Host::Address(address)), None)
                if !text.starts_with('[') && text.parse::<IpAddr>().is_err() =>
            {
                Err(format!("programs disagree on such numbers; if you mean {address}, write that"))
            }
            (Some(host), None) => Ok(Self::Exactly(host)),
            _ if text.contains('*') => {
                Err("`*` stands alone, or before a name as in *.example.com".into())
            }
            _ if text.starts_with('.') => Err("write *.NAME for the names below one".into()),
            _ => Err("write a name or an address, such as example.com or [::1]:8080".into()),
        }
    }
}

impl FromStr for HostPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = |why: &str| format!("{} is not a host to allow: {why}", quoted(text));
        if text != "ask" && text.trim().eq_ignore_ascii_case("ask") {
            return Err(wrong("to be asked about other hosts, write just `ask`"));
        }
        let text = text.trim();
        if text.contains([',', ';', ' ', '{']) {
            return Err(wrong("give each host by itself"));
        }
        // A long dash is valid in an international name, but is far more often a pasted `-`.
        if text.contains(|c| ('\u{2010}'..='\u{201f}').contains(&c) || "\u{2212}'\"".contains(c)) {
            return Err(wrong("write it with plain dashes, and without quotes"));
        }
        if text.contains('/') {
            return Err(wrong("write HOST or HOST:PORT, with no scheme, path or network mask"));
        }
        if let Ok(address) = text.parse::<Ipv6Addr>() {
            return Err(wrong(&format!("write an IPv6 address in brackets, as [{address}]")));
        }
        let (hosts, port) = split_port(text);
        let ports = match port {
            None => Ports::Web,
            Some("*") => Ports::Any,
            Some(port) => Ports::One(
                parse_port(port).ok_or_else(|| wrong("a port is from 1 to 65535, or `*`"))?,
            ),
        };
        Ok(Self { hosts: Hosts::parse(hosts).map_err(|why| wrong(&why))?, ports })
    }
}

impl TryFrom<String> for HostPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Public => formatter.write_str("*")?,
            Hosts::Below(suffix) => write!(formatter, "*{suffix}")?,
            Hosts::Exactly(host) => host.fmt(formatter)?,
        }
        match self.ports {
            Ports::Web => Ok(()),
            Ports::One(port) => write!(formatter, ":{port}"),
            Ports::Any => formatter.write_str(":*"),
        }
    }
}

/// The start of someone's text, safe to put into a message.
pub(crate) fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(80).collect::<String>())
}
