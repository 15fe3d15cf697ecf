//! Starts a hub and serves its API. When it stops, its turns go on at their runners.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use super::{CLIENT_FLUSH_LIMIT, Paths, ResolvedPaths, listen};
use crate::api::remote::RemoteListener;
use crate::api::{self, Listeners, Services};
use crate::audit;
use crate::config::{Loaded, Remote};
use crate::fleet::hub::{AuditStore, Hub, HubBackend, JetStream, RunnerAcceptor, nats};
use crate::state::State;
use crate::systemd::activation::ActivatedSocket;
use crate::systemd::manager::ServiceManager;

const LEAST_LOST_AFTER: Duration = Duration::from_secs(1);

/// The options of `cavvyd hub`, which take precedence over the configuration.
pub struct HubFlags {
    pub listen: Option<SocketAddr>,
    pub nats: Vec<String>,
}

/// Runs until it is told to stop. An error means that the hub could not start.
pub async fn serve_hub(
    given: Paths,
    activated: Option<ActivatedSocket>,
    flags: HubFlags,
) -> anyhow::Result<()> {
    let ResolvedPaths { socket, state_dir, config_file } = given.resolve(activated.as_ref())?;
    let config = Loaded::read(config_file, Vec::new())?;
    let own = &config.hub;
    ensure!(
        own.lost_after.0.min(own.certificate_lifetime.0) >= LEAST_LOST_AFTER,
        "`lost_after` and `certificate_lifetime` under [hub] must be 1s or more"
    );
    let remote = config.remote().cloned().or(flags.listen.map(Remote::at));
    let remote =
        remote.context("a hub needs an address for its runners; pass --listen HOST:PORT")?;
    let remote = Remote { listen: flags.listen.unwrap_or(remote.listen), ..remote };
    let state = State::open(&state_dir, 2 * CLIENT_FLUSH_LIMIT)?;
    let mut own = own.clone();
    if !flags.nats.is_empty() {
        own.nats = flags.nats;
    }
    let (client, _private) = nats::connect(&own, state.root()).await?;

    let (hub, acceptor, listeners) = open(config, remote, client).await?;
    audit::start(AuditStore::new(hub.clone()));
    let (mut terminate, mut interrupt, mut hangups) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
        signal(SignalKind::hangup())?,
    );
    // A restart would not bring NATS back, so the watchdog hears only that the hub's tasks run.
    let mut tasks = hub.spawn_tasks(ServiceManager::feed_watchdog).await?;

    let host = nix::unistd::gethostname().unwrap_or_default();
    let name = format!("{}:{}", host.display(), state.root().display());
    let services = services(&hub, acceptor, &listeners, name).await;
    let (listener, _socket_lock) = listen(activated, &socket, &listeners)?;
    let mut server = tokio::spawn(api::serve(listener, listeners, services, hub.stop.clone()));
    tracing::info!(
        "cavvyd {} is a hub, listening at {}",
        env!("CARGO_PKG_VERSION"),
        socket.display()
    );
    ServiceManager::default().ready(&format!("A hub at {}", hub.listener.url));
    loop {
        tokio::select! {
            failed = &mut server => return failed?,
            Some(ended) = tasks.join_next() => anyhow::bail!("a part of the hub has stopped: {ended:?}"),
            _ = hangups.recv() => hub.reload().await,
            () = hub.stop.cancelled() => break,
            _ = interrupt.recv() => break,
            _ = terminate.recv() => break,
        }
    }
    hub.activity.close();
    hub.stop.cancel();
    let _ = timeout(CLIENT_FLUSH_LIMIT, server).await;
    hub.activity.notifier.finish().await;
    audit::finish().await;
    tracing::info!("stopped");
    Ok(())
}

pub(crate) async fn open(
    config: Loaded,
    mut remote: Remote,
    client: async_nats::Client,
) -> anyhow::Result<(Arc<Hub>, RunnerAcceptor, Listeners)> {
    let jetstream = JetStream::open(&config.hub, client).await?;
    let url = config.hub.url.as_ref().map(|url| url.0.clone());
    let host = url.as_deref().and_then(|url| url.parse::<hyper::Uri>().ok());
    remote.names.extend(
        host.as_ref().and_then(|url| url.host()).map(|host| host.trim_matches(['[', ']']).into()),
    );
    let listener = RemoteListener::open(&remote, || jetstream.authority())?;
    let listeners = Listeners::new(&config, Arc::default(), Some(listener))?;
    let (mut description, authority) = (listeners.description(), jetstream.authority()?);
    description.url = url.unwrap_or(description.url);
    let hub = Hub::new(config, jetstream, description, listeners.tokens.clone());
    let acceptor = RunnerAcceptor::new(hub.clone(), authority, remote.handshake.0)?;
    Ok((hub, acceptor, listeners))
}

/// `name` tells this hub from the others, also after a restart.
pub(crate) async fn services(
    hub: &Arc<Hub>,
    acceptor: RunnerAcceptor,
    listeners: &Listeners,
    name: String,
) -> Services {
    let (backend, acceptor, measured) = (HubBackend(hub.clone()), Arc::new(acceptor), hub.clone());
    let console = listeners.console(backend.clone(), name, hub.listener.url.clone()).await;
    let routes = api::routes(backend.clone(), backend, hub.listener.clone(), console.clone());
    Services {
        console,
        routes: hub.add_services(routes, acceptor.clone()),
        metrics: Arc::new(move || measured.metrics()),
        draining: hub.stop.clone(),
        alpn: Some(acceptor),
    }
}
