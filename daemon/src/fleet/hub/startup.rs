//! Opens what the hubs of a fleet share in JetStream, and builds a hub on it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use async_nats::jetstream::context::ContextBuilder;
use cavvy_link::state::Meta;
use cavvy_proto::v1::Listener;
use cavvy_proto::v1::fleet_server::FleetServer;
use prost::Message;
use rcgen::KeyPair;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tonic::service::Routes;

use super::chunk_store::ChunkStore;
use super::enrolment::RunnerAcceptor;
use super::ledger::FleetLedger;
use super::links::Links;
use super::store::{StreamStore, decode, with_retries};
use super::view::FleetView;
use super::{Hub, chunks_service, fleet_service};
use crate::auth::authority::CertificateAuthority;
use crate::auth::tokens::Tokens;
use crate::config::{self, Loaded};

/// The format of all that hubs keep in JetStream. Format 2 records callers, and reads the records
/// of format 1 as they are.
const FORMAT: u32 = 2;
const REQUEST_LIMIT: Duration = Duration::from_secs(2);

/// A connection to NATS, with the fleet's streams open.
pub struct JetStream {
    client: async_nats::Client,
    state: StreamStore,
    events: StreamStore,
    chunks: ChunkStore,
    ledger: FleetLedger,
    meta: Meta,
}

impl JetStream {
    pub async fn open(config: &config::Hub, client: async_nats::Client) -> anyhow::Result<Self> {
        let usual = if client.server_info().cluster.is_some() { 3 } else { 1 };
        let replicas = config.replicas.map_or(usual, |count| count.get().into());
        let context = ContextBuilder::new()
            .timeout(REQUEST_LIMIT)
            .ack_timeout(REQUEST_LIMIT)
            .build(client.clone());
        let state =
            StreamStore::open(context.clone(), "cavvy_state", "cavvy.state.", true, replicas)
                .await?;
        let meta = meta(&state).await?;
        let (events, chunks, ledger) = tokio::join!(
            StreamStore::open(context.clone(), "cavvy_events", "cavvy.events.", false, replicas),
            with_retries(|| ChunkStore::open(context.clone(), replicas)),
            FleetLedger::open(context.clone(), replicas),
        );
        Ok(Self { client, state, events: events?, chunks: chunks?, ledger: ledger?, meta })
    }

    /// The fleet's CA.
    pub fn authority(&self) -> anyhow::Result<CertificateAuthority> {
        let key = KeyPair::from_pem(&self.meta.ca_key_pem)?;
        Ok(CertificateAuthority::new(key, Some(self.meta.ca_pem.clone()))?)
    }
}

impl Hub {
    /// The hub keeps `tokens` the same as the stored ones.
    pub fn new(
        config: Loaded,
        jetstream: JetStream,
        listener: Listener,
        tokens: Arc<Tokens>,
    ) -> Arc<Self> {
        Arc::new(Self {
            id: crate::random::id(),
            listener,
            nats: jetstream.client,
            state: jetstream.state,
            events: jetstream.events,
            chunks: jetstream.chunks,
            ledger: jetstream.ledger,
            view: FleetView::new(config.hub.lost_after.0).into(),
            changed: watch::Sender::new(()),
            stale: Default::default(),
            notifiers: Default::default(),
            activity: crate::activity::Feed::new(&config, None),
            announcements: Default::default(),
            links: Links::new(config.hub.max_links.get().into()),
            pipes: Default::default(),
            driving: Default::default(),
            tokens,
            tokens_revision: Default::default(),
            counters: Default::default(),
            stop: Default::default(),
            config,
        })
    }

    /// Reads the stored state, and starts the tasks that run for as long as the hub does. They call
    /// `on_tick` at least once a second.
    pub async fn spawn_tasks(self: &Arc<Self>, on_tick: fn()) -> anyhow::Result<JoinSet<()>> {
        let mut tasks = JoinSet::new();
        tasks.spawn(self.clone().subscribe_to_gossip().await?);
        tasks.spawn(self.clone().serve_pipes().await?);
        tasks.spawn(self.clone().follow_state().await?);
        tasks.spawn(self.clone().take_over(on_tick));
        tasks.spawn(self.clone().sweep());
        Ok(tasks)
    }

    /// Adds the gRPC services that only a hub has.
    pub fn add_services(self: &Arc<Self>, routes: Routes, acceptor: Arc<RunnerAcceptor>) -> Routes {
        routes
            .add_service(FleetServer::new(fleet_service::Service { hub: self.clone(), acceptor }))
            .add_service(chunks_service::Service(self.clone()))
    }
}

/// The first hub makes the fleet's CA.
async fn meta(state: &StreamStore) -> anyhow::Result<Meta> {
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
        let (ca_key_pem, ca_pem) = (key.serialize_pem(), CertificateAuthority::new(key, None)?.pem);
        state
            .append("meta", 0, Meta { format: FORMAT, ca_key_pem, ca_pem }.encode_to_vec().into())
            .await?;
    }
}
