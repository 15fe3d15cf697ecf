//! Starts and stops a daemon or a hub, and holds what the two share.

pub mod daemon;
pub mod hub;

use std::io;
use std::path::{Path, PathBuf, absolute};
use std::time::Duration;

use anyhow::Context;
use cavvy_proto::paths;
use tokio::net::UnixListener;

use crate::api;
use crate::config::{Loaded, Presence};
use crate::plan::config_check;
use crate::systemd::activation::Activated;

/// How long clients get to read their last events.
const FAREWELL_LIMIT: Duration = Duration::from_secs(1);

/// Where the daemon's files are. Those that are absent have their default.
pub struct Paths {
    pub socket: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    pub config: Option<PathBuf>,
}

struct Places {
    socket: PathBuf,
    state_dir: PathBuf,
    config_file: Option<(PathBuf, Presence)>,
}

impl Paths {
    fn resolve(self, activated: Option<&Activated>) -> anyhow::Result<Places> {
        let choose = |given: Option<PathBuf>, default: fn() -> Option<PathBuf>, flag: &str| {
            let path = given.or_else(default);
            anyhow::Ok(absolute(
                path.with_context(|| format!("HOME is not set; set it, or pass {flag}"))?,
            )?)
        };
        let passed = activated.map(|activated| activated.path.clone());
        Ok(Places {
            socket: choose(passed.or(self.socket), paths::default_socket, "--socket")?,
            state_dir: choose(self.state_dir, paths::default_state_dir, "--state-dir")?,
            config_file: config_file(self.config)?,
        })
    }
}

/// The socket that was passed, or else a new one.
fn listen(
    activated: Option<Activated>,
    socket: &Path,
    entrances: &api::Entrances,
) -> anyhow::Result<(UnixListener, Option<api::socket::Claim>)> {
    match activated {
        Some(activated) => Ok((UnixListener::from_std(activated.listener)?, None)),
        None => api::socket::bind(socket, entrances.group())
            .map(|(listener, claim)| (listener, Some(claim))),
    }
}

/// Reads the configuration as a start or a reload would, and refuses what every turn would.
pub fn check(given: Option<PathBuf>) -> anyhow::Result<()> {
    config_check::check(&Loaded::read(config_file(given)?, Vec::new())?)
}

fn config_file(given: Option<PathBuf>) -> io::Result<Option<(PathBuf, Presence)>> {
    let presence = if given.is_some() { Presence::Required } else { Presence::Optional };
    let file = given.or_else(paths::default_config).map(absolute).transpose()?;
    Ok(file.map(|file| (file, presence)))
}
