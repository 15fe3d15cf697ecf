//! Starts a daemon, serves its API, and drains its turns when it stops.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cavvy_proto::paths;
use cavvy_sandbox::Delegation;
use futures_util::future::{OptionFuture, join as join_both};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{CLIENT_FLUSH_LIMIT, Paths, ResolvedPaths, listen};
use crate::api;
use crate::audit;
use crate::config::{Loaded, Presence};
use crate::fleet::runner::{self, JoinFlags};
use crate::session::Sessions;
use crate::state::State;
use crate::systemd::activation::ActivatedSocket;
use crate::systemd::manager::ServiceManager;
use crate::systemd::{reload, watchdog};
use crate::systemd_credentials;

/// How long interrupted turns get to list their files. The next start ends any that are left.
const HALT_LIMIT: Duration = Duration::from_secs(20);
/// How long a runner's hub gets to store the last events and uploaded sessions.
const HANDOVER_LIMIT: Duration = Duration::from_secs(20);
/// The system unit's configuration and keys.
const SYSTEM_CONFIG_DIR: &str = "/etc/cavvy";

/// Runs until it is told to stop. An error means that the daemon could not start.
/// `delegated` says that its cgroup is its own.
pub async fn serve(
    given: Paths,
    activated: Option<ActivatedSocket>,
    delegated: bool,
    join: JoinFlags,
) -> anyhow::Result<()> {
    let ResolvedPaths { socket, state_dir, config_file } = given.resolve(activated.as_ref())?;

    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let hangups = signal(SignalKind::hangup())?;
    // The folder has to exist before the configuration resolves its symlinks. A failure is reported
    // when the state is opened.
    let _ = crate::state::private_folder(&state_dir);
    let mut config = Loaded::read(config_file.clone(), hidden(&socket, &state_dir, config_file))?;
    let cgroup = match config.resources.cgroup {
        Delegation::Auto if delegated => Delegation::Own,
        chosen => chosen,
    };
    let state = State::open(&state_dir, 2 * CLIENT_FLUSH_LIMIT)?;
    let membership = tokio::select! {
        membership = runner::join(join, &config, &state) => membership?,
        _ = terminate.recv() => return Ok(()),
        _ = interrupt.recv() => return Ok(()),
    };
    config.admit_uploads(uploads(&config, &state, membership.is_some())?);
    let listeners = api::Listeners::open(&config, &state_dir)?;
    let (tokens, description) = (listeners.tokens.clone(), listeners.description());
    let console = listeners.console(tokens.clone(), String::new(), description.url.clone()).await;
    let sessions = Sessions::open(config, state, cgroup)?;
    sessions.ledger().follow(listeners.tokens.clone());
    let configured = sessions.clone();
    audit::start(audit::FileStore::new(sessions.state().audit(), move || configured.config()));

    // Clients wait in the backlog while the last daemon's turns are ended.
    let (listener, _socket_lock) = listen(activated, &socket, &listeners)?;
    sessions.start().await?;
    let stop = CancellationToken::new();
    let measured = sessions.clone();
    let services = api::Services {
        routes: api::routes(sessions.clone(), tokens, description, console.clone()),
        console,
        metrics: Arc::new(move || crate::metrics::render(measured.load())),
        draining: sessions.shutdown().stopping.clone(),
        alpn: None,
    };
    let mut server = tokio::spawn(api::serve(listener, listeners, services, stop.clone()));
    let link = membership
        .map(|membership| tokio::spawn(runner::run(membership, sessions.clone(), stop.clone())));
    tracing::info!("cavvyd {} is listening at {}", env!("CARGO_PKG_VERSION"), socket.display());
    let manager = Arc::new(ServiceManager::default());
    let serving = format!("Listening at {}", socket.display());
    manager.ready(&serving);
    tokio::spawn(watchdog::run(sessions.clone(), manager.clone()));
    let reloads = tokio::spawn(reload::run(hangups, sessions.clone(), manager.clone(), serving));

    let halting = &sessions.shutdown().halting;
    let drains = tokio::select! {
        failed = &mut server => return failed?,
        () = halting.cancelled() => false,
        _ = interrupt.recv() => false,
        _ = terminate.recv() => true,
    };
    reloads.abort();
    let drain_limit = sessions.config().limits.drain.0;
    manager.stopping(drain_limit.saturating_add(2 * HALT_LIMIT + HANDOVER_LIMIT));
    if drains {
        tracing::info!("stopping: running turns have {}", humantime::format_duration(drain_limit));
        tokio::select! {
            _ = timeout(drain_limit, sessions.stop()) => {}
            () = halting.cancelled() => {}
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
    wait_for_turns(sessions.halt()).await;
    tokio::select! {
        _ = timeout(HANDOVER_LIMIT, sessions.shutdown().drain.leave()) => {}
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    sessions.activity().close();
    stop.cancel();
    let clients = timeout(CLIENT_FLUSH_LIMIT, join_both(server, OptionFuture::from(link)));
    let _ = join_both(clients, sessions.activity().notifier.finish()).await;
    audit::finish().await;
    if let Err(error) = sessions.journal().sync().await {
        tracing::warn!("{error}");
    }
    tracing::info!("stopped");
    Ok(())
}

/// The canonical folder for uploads and clones. It is not in the state folder, which no sandbox can see
/// into. A daemon that is no runner creates the default one only for its first clone.
fn uploads(config: &Loaded, state: &State, is_runner: bool) -> anyhow::Result<std::path::PathBuf> {
    let mut beside_state = state.root().as_os_str().to_owned();
    beside_state.push("-uploads");
    let configured = config.runner.uploads.as_deref().map(crate::home::expand);
    let is_needed = is_runner || configured.is_some();
    let folder = configured.unwrap_or(beside_state.into());
    if !is_needed && !folder.exists() {
        return Ok(folder);
    }
    crate::state::private_folder(&folder).and_then(|()| folder.canonicalize()).map_err(|error| {
        let folder = folder.display();
        anyhow::anyhow!(
            "cannot create {folder}; name another folder as `uploads` under [runner]: {error}"
        )
    })
}

async fn wait_for_turns(ended: impl Future) {
    if timeout(HALT_LIMIT, ended).await.is_err() {
        tracing::warn!("some turns did not end in time; the next start ends them");
    }
}

/// The daemon's own files, which sandboxes must not see. The configuration adds those that it
/// names.
fn hidden(socket: &Path, state_dir: &Path, config: Option<(PathBuf, Presence)>) -> Vec<PathBuf> {
    // The default folders are hidden whole, so that a file which is saved anew stays hidden, and
    // one that does not exist yet cannot be planted.
    let folder_of = |file: Option<PathBuf>| Some(file?.parent()?.to_owned());
    if let Some((file, Presence::Optional)) = &config {
        // If this fails, a workdir in which the folder could be created is refused.
        let _ = file.parent().map(crate::state::private_folder);
    }
    let usual = [
        folder_of(paths::default_config()),
        folder_of(paths::default_socket()),
        paths::default_state_dir(),
        folder_of(Some(paths::SYSTEM_SOCKET.into())),
        Some(SYSTEM_CONFIG_DIR.into()),
        systemd_credentials::folder(),
    ];
    let usual = usual.into_iter().flatten().filter(|folder| folder.exists());
    usual.chain([state_dir.into(), socket.into()]).chain(config.map(|(file, _)| file)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn interrupted_turns_have_20_seconds_to_end() {
        let wait = wait_for_turns(std::future::pending::<()>());
        crate::testing::given_up_at(Duration::from_secs(20), wait).await;
    }
}
