//! Keeps a link to one of the fleet's hubs.

use std::sync::Arc;
use std::time::Duration;

use cavvy_link::runner_server::RunnerServer;
use cavvy_link::transport::{self, Peer};
use cavvy_link::{Error, MAX_MESSAGE};
use cavvy_snapshot::DiskStore;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use super::backoff::{Backoff, FIRST_PAUSE, LONGEST_PAUSE};
use super::hub_sessions::HubSessions;
use super::service::Service;
use super::{KEEPALIVE_INTERVAL, MembershipStore, Runner};
use crate::blocking::blocking;
use crate::session::Sessions;

/// How long the hub gets to read the last events when the daemon stops.
const HUB_FLUSH_DELAY: Duration = Duration::from_millis(500);
const CHUNK_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// Runs until `stop`.
pub async fn run(membership: MembershipStore, sessions: Sessions, stop: CancellationToken) {
    let state = sessions.state();
    let (hub_sessions, folder) =
        (HubSessions::new(state.hub_markers()), state.fleet().join("chunks"));
    let chunks = match blocking(move || DiskStore::open(&folder)).await {
        Ok(chunks) => Arc::new(chunks),
        Err(error) => return tracing::error!("cannot work for the hub: {error}"),
    };
    let runner = Arc::new(Runner {
        sessions,
        membership,
        hub_sessions,
        terminals: Default::default(),
        chunks,
        probes: Default::default(),
        is_linked: watch::Sender::new(false),
    });
    let flushed = async {
        stop.cancelled().await;
        sleep(HUB_FLUSH_DELAY).await;
    };
    tokio::select! {
        () = runner.stay_linked() => {}
        () = runner.sweep_chunks() => {}
        () = flushed => {}
    }
}

impl Runner {
    async fn stay_linked(self: &Arc<Self>) {
        let (mut backoff, mut attempt) = (Backoff::new(), fastrand::usize(..1 << 16));
        let mut last_error = String::new();
        loop {
            let config = self.sessions.config();
            let configured: Vec<_> = config.runner.hubs.iter().map(|hub| hub.0.clone()).collect();
            let hubs =
                if configured.is_empty() { self.membership.current().hubs } else { configured };
            attempt += 1;
            let url = hubs.get(attempt % hubs.len().max(1)).cloned().unwrap_or_default();
            let began = Instant::now();
            let outcome = self.link(&url).await;
            match &outcome {
                Ok(()) => {
                    tracing::warn!("lost the link to the hub at {url}; turns go on");
                    last_error.clear();
                }
                Err(error) if last_error != error.to_string() => {
                    last_error = error.to_string();
                    tracing::warn!("{last_error}");
                }
                Err(_) => {}
            }
            sleep(backoff.after(outcome.map(|()| began.elapsed()))).await;
        }
    }

    /// Serves one link to its end.
    async fn link(self: &Arc<Self>, url: &str) -> Result<(), Error> {
        // The hub expects a heartbeat at once.
        self.probes.current(&self.sessions).await;
        let stream = match self.membership.current().link(url).await {
            // The certificate has expired, or the hub will say what else is wrong.
            Err(Error::CertificateRejected) => {
                self.membership.renew(url).await?;
                self.membership.current().link(url).await?
            }
            stream => stream?,
        };
        tracing::info!("serving the hub at {url} as {}", self.membership.current().name);
        let service =
            RunnerServer::new(Service(self.clone())).max_decoding_message_size(MAX_MESSAGE);
        let routes = Routes::new(service).add_service(cavvy_snapshot::serve(self.chunks.clone()));
        self.is_linked.send_replace(true);
        tokio::select! {
            _ = transport::serve(stream, routes.prepare(), Peer::Hub { silence: KEEPALIVE_INTERVAL }) => {}
            () = self.renew_in_time(url) => {}
        }
        self.is_linked.send_replace(false);
        Ok(())
    }

    async fn renew_in_time(&self, url: &str) {
        loop {
            sleep(self.membership.current().renewal_in().max(FIRST_PAUSE)).await;
            if let Err(error) = self.membership.renew(url).await {
                tracing::warn!("cannot renew the runner's certificate: {error}");
                sleep(LONGEST_PAUSE).await;
            }
        }
    }

    async fn sweep_chunks(&self) {
        loop {
            sleep(CHUNK_LIFETIME / 24).await;
            if let Err(error) = self.chunks.sweep(CHUNK_LIFETIME).await {
                tracing::warn!("cannot remove old chunks: {error}");
            }
        }
    }
}
