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
use crate::systemd::activation::ActivatedSocket;

/// How long clients get to read their last events.
const CLIENT_FLUSH_LIMIT: Duration = Duration::from_secs(1);

/// Where the command line says that the daemon's files are. Those that are absent have their
/// default.
pub struct Paths {
    pub socket: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    pub config: Option<PathBuf>,
}

/// [`Paths`] made absolute, with the defaults filled in.
struct ResolvedPaths {
    socket: PathBuf,
    state_dir: PathBuf,
    config_file: Option<(PathBuf, Presence)>,
}

impl Paths {
    fn resolve(self, activated: Option<&ActivatedSocket>) -> anyhow::Result<ResolvedPaths> {
        let choose = |given: Option<PathBuf>, default: fn() -> Option<PathBuf>, flag: &str| {
            let path = given.or_else(default);
            anyhow::Ok(absolute(
                path.with_context(|| format!("HOME is not set; set it, or pass {flag}"))?,
            )?)
        };
        let passed = activated.map(|activated| activated.path.clone());
        Ok(ResolvedPaths {
            socket: choose(passed.or(self.socket), paths::default_socket, "--socket")?,
            state_dir: choose(self.state_dir, paths::default_state_dir, "--state-dir")?,
            config_file: config_file(self.config)?,
        })
    }
}

/// The socket that was passed, or else a new one.
fn listen(
    activated: Option<ActivatedSocket>,
    socket: &Path,
    listeners: &api::Listeners,
) -> anyhow::Result<(UnixListener, Option<api::socket::SocketLock>)> {
    match activated {
        Some(activated) => Ok((UnixListener::from_std(activated.listener)?, None)),
        None => api::socket::bind(socket, listeners.group)
            .map(|(listener, socket_lock)| (listener, Some(socket_lock))),
    }
}

/// Reads the configuration as a start or a reload would, and refuses what every turn would.
pub fn check(given: Option<PathBuf>) -> anyhow::Result<()> {
    let config = Loaded::read(config_file(given)?, Vec::new())?;
    config_check::check(&config)?;
    crate::activity::check(&config)
}

fn config_file(given: Option<PathBuf>) -> io::Result<Option<(PathBuf, Presence)>> {
    let presence = if given.is_some() { Presence::Required } else { Presence::Optional };
    let file = given.or_else(paths::default_config).map(absolute).transpose()?;
    Ok(file.map(|file| (file, presence)))
}
