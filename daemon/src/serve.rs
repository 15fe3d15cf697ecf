//! The daemon's life: start, serve, drain, stop.

use std::path::{PathBuf, absolute};
use std::time::Duration;

use anyhow::Context;
use cavvy_proto::paths;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::config::{Config, Presence};
use crate::rpc;
use crate::session::{Services, Sessions};
use crate::state::State;

/// How long interrupted turns get to list their files. The next start ends any that are left.
const HALT_LIMIT: Duration = Duration::from_secs(20);
/// How long clients get to read their last events.
const FAREWELL_LIMIT: Duration = Duration::from_secs(1);

/// Where the daemon's files are. Those that are absent have their default.
pub struct Paths {
    pub socket: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    pub config: Option<PathBuf>,
}

/// Runs until it is told to stop. An error means that the daemon could not start.
pub async fn serve(given: Paths) -> anyhow::Result<()> {
    let presence = if given.config.is_some() { Presence::Required } else { Presence::Optional };
    let choose = |given: Option<PathBuf>,
                  default: fn() -> Option<PathBuf>,
                  flag: &str|
     -> anyhow::Result<_> {
        Ok(absolute(
            given
                .or_else(default)
                .with_context(|| format!("HOME is not set; set it, or pass {flag}"))?,
        )?)
    };
    let socket = choose(given.socket, paths::default_socket, "--socket")?;
    let state_dir = choose(given.state_dir, paths::default_state_dir, "--state-dir")?;
    let config_file = given.config.or_else(paths::default_config).map(absolute).transpose()?;

    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let config = config_file
        .as_ref()
        .map(|file| Config::load(file, presence))
        .transpose()?
        .unwrap_or_default();
    let state = State::open(&state_dir, 2 * FAREWELL_LIMIT)?;

    // The default folders are hidden whole, so that a file which is saved anew stays hidden, and
    // one that does not exist yet cannot be planted.
    let folder_of = |file: Option<PathBuf>| Some(file?.parent()?.to_owned());
    if let Some(folder) = folder_of(config_file.clone()).filter(|_| presence == Presence::Optional)
    {
        // If this fails, a workdir in which the folder could be created is refused.
        let _ = crate::state::private_folder(&folder);
    }
    let defaults = [
        folder_of(paths::default_config()),
        folder_of(paths::default_socket()),
        paths::default_state_dir(),
    ];
    let mut hidden: Vec<_> =
        defaults.into_iter().flatten().filter(|folder| folder.exists()).collect();
    hidden.extend([state_dir, socket.clone()].into_iter().chain(config_file));
    hidden.extend(config.providers().filter_map(|(_, provider)| provider.key_file()));
    let drain_limit = config.limits.drain.0;
    let services = Services::open(config, state, hidden)?;

    // Clients wait in the backlog while the last daemon's turns are ended.
    let (listener, _claim) = rpc::socket::bind(&socket)?;
    let sessions = Sessions::start(services).await?;
    let stop = CancellationToken::new();
    let mut server =
        tokio::spawn(rpc::serve(listener, sessions.clone(), stop.clone().cancelled_owned()));
    tracing::info!("cavvyd {} is listening at {}", env!("CARGO_PKG_VERSION"), socket.display());

    let halting = &sessions.services().halting;
    tokio::select! {
        failed = &mut server => return failed?,
        () = halting.cancelled() => {}
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {
            tracing::info!("stopping: running turns have {}", humantime::format_duration(drain_limit));
            tokio::select! {
                _ = timeout(drain_limit, sessions.drain()) => {}
                () = halting.cancelled() => {}
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
        }
    }
    if timeout(HALT_LIMIT, sessions.halt()).await.is_err() {
        tracing::warn!("some turns did not end in time; the next start ends them");
    }
    stop.cancel();
    let _ = timeout(FAREWELL_LIMIT, server).await;
    if let Err(error) = sessions.services().journal.sync().await {
        tracing::warn!("{error}");
    }
    tracing::info!("stopped");
    Ok(())
}
