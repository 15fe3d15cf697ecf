//! A hub's life: start, serve, stop. Its turns go on without it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use async_nats::jetstream::context::ContextBuilder;
use cavvy_chunks::JetStore;
use cavvy_link::state::Meta;
use cavvy_proto::v1::cavvy_server::CavvyServer;
use cavvy_proto::v1::fleet_server::FleetServer;
use prost::Message;
use rcgen::KeyPair;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tonic::service::Routes;

use super::enrolment::Gate;
use super::links::Links;
use super::store::{Store, decode};
use super::view::View;
use super::{Hub, chunks, fleet, nats, service};
use crate::api::remote::Listener;
use crate::api::tls::Authority;
use crate::api::tokens::Tokens;
use crate::api::{self, Entrances, MAX_MESSAGE, Offer};
use crate::config::{Loaded, Remote};
use crate::serve::{FAREWELL_LIMIT, Paths, Places, listen};
use crate::state::State;
use crate::systemd::activation::Activated;
use crate::systemd::manager::Manager;

/// The format of all that hubs keep in JetStream. Format 2 records callers, and reads the records
/// of format 1 as they are.
const FORMAT: u32 = 2;
const REQUEST_LIMIT: Duration = Duration::from_secs(2);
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
    let mut tasks = JoinSet::new();
    tasks.spawn(hub.clone().hear_news().await?);
    tasks.spawn(hub.clone().serve_pipes().await?);
    tasks.spawn(hub.clone().follow_state().await?);
    tasks.spawn(hub.clone().take_over());
    tasks.spawn(hub.clone().sweep());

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

pub(super) async fn open(
    config: Loaded,
    mut remote: Remote,
    client: async_nats::Client,
) -> anyhow::Result<(Arc<Hub>, Gate, Entrances)> {
    let usual = if client.server_info().cluster.is_some() { 3 } else { 1 };
    let replicas = config.hub.replicas.map_or(usual, |count| count.get().into());
    let context = ContextBuilder::new()
        .timeout(REQUEST_LIMIT)
        .ack_timeout(REQUEST_LIMIT)
        .build(client.clone());
    let state = Store::open(context.clone(), "cavvy_state", "cavvy.state.", true, replicas).await?;
    let meta = meta(&state).await?;
    let authority = || {
        anyhow::Ok(Authority::new(KeyPair::from_pem(&meta.ca_key_pem)?, Some(meta.ca_pem.clone()))?)
    };
    let (events, chunks) = tokio::join!(
        Store::open(context.clone(), "cavvy_events", "cavvy.events.", false, replicas),
        super::store::patiently(|| JetStore::open(context.clone(), replicas)),
    );

    let url = config.hub.url.as_ref().map(|url| url.0.clone());
    let host = url.as_deref().and_then(|url| url.parse::<hyper::Uri>().ok());
    remote.names.extend(
        host.as_ref().and_then(|url| url.host()).map(|host| host.trim_matches(['[', ']']).into()),
    );
    let listener = Listener::open(&remote, authority)?;
    let mut description = listener.description.clone();
    description.url = url.unwrap_or(description.url);
    let tokens = Arc::new(Tokens::decode(&[])?);
    let entrances = Entrances::new(&config, tokens.clone(), Some(listener))?;
    let hub = Arc::new(Hub {
        id: crate::random::id(),
        listener: description,
        nats: client,
        state,
        events: events?,
        chunks: Arc::new(chunks?),
        view: View::new(config.hub.lost_after.0).into(),
        changed: watch::Sender::new(()),
        stale: Default::default(),
        bells: Default::default(),
        links: Links::new(config.hub.max_links.get().into()),
        pipes: Default::default(),
        driving: Default::default(),
        tokens,
        tokens_revision: Default::default(),
        counters: Default::default(),
        stop: Default::default(),
        config,
    });
    let gate = Gate::new(hub.clone(), authority()?, remote.handshake.0)?;
    Ok((hub, gate, entrances))
}

/// The first hub makes the fleet's CA.
async fn meta(state: &Store) -> anyhow::Result<Meta> {
    loop {
        let stored = state.last("meta").await?;
        if stored.revision > 0 {
            let meta: Meta = decode(&stored)?;
            ensure!(
                meta.format <= FORMAT,
                "the fleet's state has format {}, and this cavvyd reads only up to {FORMAT}; upgrade it",
                meta.format
            );
            if meta.format == FORMAT {
                return Ok(meta);
            }
            // An older hub would show every session to every caller, and must refuse to start.
            let upgraded = Meta { format: FORMAT, ..meta }.encode_to_vec();
            state.append("meta", stored.revision, upgraded.into()).await?;
            continue;
        }
        let key = KeyPair::generate()?;
        let (ca_key_pem, ca_pem) = (key.serialize_pem(), Authority::new(key, None)?.pem);
        state
            .append("meta", 0, Meta { format: FORMAT, ca_key_pem, ca_pem }.encode_to_vec().into())
            .await?;
    }
}

pub(super) fn offer(hub: &Arc<Hub>, gate: Gate) -> Offer {
    let api =
        CavvyServer::new(service::Service(hub.clone())).max_decoding_message_size(MAX_MESSAGE);
    let (gate, shared) = (Arc::new(gate), hub.clone());
    Offer {
        routes: Routes::new(api)
            .add_service(FleetServer::new(fleet::Service { hub: hub.clone(), gate: gate.clone() }))
            .add_service(chunks::Service(hub.clone())),
        metrics: Arc::new(move || shared.metrics()),
        draining: hub.stop.clone(),
        annex: Some(gate),
    }
}
