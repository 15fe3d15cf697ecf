//! A hub's life: start, serve, stop. Its turns go on without it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use super::{FAREWELL_LIMIT, Paths, Places, listen};
use crate::api::remote::Listener;
use crate::api::{self, Entrances, Offer};
use crate::config::{Loaded, Remote};
use crate::fleet::hub::{Gate, Hub, HubBackend, JetStream, nats};
use crate::state::State;
use crate::systemd::activation::Activated;
use crate::systemd::manager::Manager;

const LEAST_LOST_AFTER: Duration = Duration::from_secs(1);

pub struct HubFlags {
    pub listen: Option<SocketAddr>,
    pub nats: Vec<String>,
}

/// Runs until it is told to stop. An error means that the hub could not start.
pub async fn serve_hub(
    given: Paths,
    activated: Option<Activated>,
    flags: HubFlags,
) -> anyhow::Result<()> {
    let Places { socket, state_dir, config_file } = given.resolve(activated.as_ref())?;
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
    let state = State::open(&state_dir, 2 * FAREWELL_LIMIT)?;
    let mut own = own.clone();
    if !flags.nats.is_empty() {
        own.nats = flags.nats;
    }
    let (client, _private) = nats::connect(&own, state.root()).await?;

    let (hub, gate, entrances) = open(config, remote, client).await?;
    let (mut terminate, mut interrupt, mut hangups) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
        signal(SignalKind::hangup())?,
    );
    // A restart would not bring NATS back, so the watchdog hears only that the hub's tasks run.
    let mut tasks = hub.spawn_tasks(Manager::pet).await?;

    let (listener, _claim) = listen(activated, &socket, &entrances)?;
    let mut server =
        tokio::spawn(api::serve(listener, entrances, offer(&hub, gate), hub.stop.clone()));
    tracing::info!(
        "cavvyd {} is a hub, listening at {}",
        env!("CARGO_PKG_VERSION"),
        socket.display()
    );
    Manager::default().ready(&format!("A hub at {}", hub.listener.url));
    loop {
        tokio::select! {
            failed = &mut server => return failed?,
            Some(ended) = tasks.join_next() => anyhow::bail!("a part of the hub has stopped: {ended:?}"),
            _ = hangups.recv() => tracing::warn!("a hub reads its patterns and policies at each request, and the rest only at its start"),
            () = hub.stop.cancelled() => break,
            _ = interrupt.recv() => break,
            _ = terminate.recv() => break,
        }
    }
    hub.stop.cancel();
    let _ = timeout(FAREWELL_LIMIT, server).await;
    tracing::info!("stopped");
    Ok(())
}

pub(crate) async fn open(
    config: Loaded,
    mut remote: Remote,
    client: async_nats::Client,
) -> anyhow::Result<(Arc<Hub>, Gate, Entrances)> {
    let jetstream = JetStream::open(&config.hub, client).await?;
    let url = config.hub.url.as_ref().map(|url| url.0.clone());
    let host = url.as_deref().and_then(|url| url.parse::<hyper::Uri>().ok());
    remote.names.extend(
        host.as_ref().and_then(|url| url.host()).map(|host| host.trim_matches(['[', ']']).into()),
    );
    let listener = Listener::open(&remote, || jetstream.authority())?;
    let entrances = Entrances::new(&config, Arc::default(), Some(listener))?;
    let (mut description, authority) = (entrances.description(), jetstream.authority()?);
    description.url = url.unwrap_or(description.url);
    let hub = Hub::new(config, jetstream, description, entrances.tokens.clone());
    let gate = Gate::new(hub.clone(), authority, remote.handshake.0)?;
    Ok((hub, gate, entrances))
}

pub(crate) fn offer(hub: &Arc<Hub>, gate: Gate) -> Offer {
    let (backend, gate, measured) = (HubBackend(hub.clone()), Arc::new(gate), hub.clone());
    let routes = api::routes(backend.clone(), backend, hub.listener.clone());
    Offer {
        routes: hub.add_services(routes, gate.clone()),
        metrics: Arc::new(move || measured.metrics()),
        draining: hub.stop.clone(),
        annex: Some(gate),
    }
}
