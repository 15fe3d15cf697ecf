//! The `[remote]` and `[metrics]` tables. `docs/reference/configuration.md` describes them.

use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::path::PathBuf;

use serde::Deserialize;

use crate::request::Span;

/// The `[remote]` table: the TLS listener for clients on other machines.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Remote {
    pub listen: SocketAddr,
    /// The host names and addresses by which clients know this machine.
    #[serde(default)]
    pub names: Vec<String>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub client_ca: Option<PathBuf>,
    /// The common names of the client certificates that are admitted. Absent admits all.
    pub client_names: Option<Vec<String>>,
    /// Whether the console is served. Absent means while someone has a login for it.
    pub console: Option<bool>,
    #[serde(default = "usual_limit")]
    pub max_connections: NonZeroU16,
    #[serde(default = "usual_limit")]
    pub max_handshakes: NonZeroU16,
    #[serde(default = "usual_limit")]
    pub max_streams: NonZeroU16,
    #[serde(default = "usual_handshake")]
    pub handshake: Span,
}

fn usual_limit() -> NonZeroU16 {
    const { NonZeroU16::new(256).unwrap() }
}

fn usual_handshake() -> Span {
    Span::seconds(10)
}

impl Remote {
    pub fn at(listen: SocketAddr) -> Self {
        Self {
            listen,
            names: Vec::new(),
            cert: None,
            key: None,
            client_ca: None,
            client_names: None,
            console: None,
            max_connections: usual_limit(),
            max_handshakes: usual_limit(),
            max_streams: usual_limit(),
            handshake: usual_handshake(),
        }
    }

    pub(super) fn check(&self) -> Result<(), String> {
        if self.cert.is_some() != self.key.is_some() {
            return Err("give both `cert` and `key`, or neither to have them generated".into());
        }
        if self.client_names.is_some() && self.client_ca.is_none() {
            return Err("`client_names` needs a `client_ca`".into());
        }
        if let Some(file) = self.files().find(|file| !file.is_absolute()) {
            return Err(format!("{} must be an absolute path, or begin with ~/", file.display()));
        }
        let is_wrong =
            |name: &&String| rustls::pki_types::ServerName::try_from(name.as_str()).is_err();
        match self.names.iter().find(is_wrong) {
            Some(name) => Err(format!("{name:?} in `names` is not a host name or an address")),
            None => Ok(()),
        }
    }

    /// The files that no sandbox may read or replace.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        [&self.cert, &self.key, &self.client_ca]
            .into_iter()
            .flatten()
            .map(|at| crate::home::expand(at))
    }
}

/// The `[metrics]` table: the listener that serves Prometheus metrics.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Metrics {
    pub listen: SocketAddr,
}
