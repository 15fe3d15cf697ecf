//! A hub in the test's own process, on its private NATS server, and runners that misbehave.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use cavvy_link::state::RunnerRecord;
use cavvy_link::transport::Route;
use tempfile::TempDir;
use tonic::Status;

use super::channel::Channel;
use super::enrolment::RunnerAcceptor;
use super::private_nats::PrivateNats;
use super::view::KnownRunner;
use super::{Hub, nats};
use crate::api::Listeners;
use crate::blocking::blocking;
use crate::config::{Loaded, Presence, Remote};

pub const SECOND: Duration = Duration::from_secs(1);

/// A hub whose tasks and listeners have not been started.
pub struct TestHub {
    pub hub: Arc<Hub>,
    pub acceptor: RunnerAcceptor,
    pub listeners: Listeners,
    pub nats: Nats,
}

/// A test's private NATS server.
pub struct Nats {
    server: Option<PrivateNats>,
    pub folder: TempDir,
}

impl TestHub {
    /// `config` goes on from the `[hub]` table. None of the hub's tasks runs.
    pub async fn start(config: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("config.toml");
        std::fs::write(&file, format!("[hub]\n{config}")).unwrap();
        let config = Loaded::read(Some((file, Presence::Required)), Vec::new()).unwrap();
        let (client, server) = nats::connect(&config.hub, folder.path()).await.unwrap();
        let remote = Remote::at(([127, 0, 0, 1], 0).into());
        let (hub, acceptor, listeners) =
            crate::serve::hub::open(config, remote, client).await.unwrap();
        Self { hub, acceptor, listeners, nats: Nats { server, folder } }
    }

    /// The hub without its NATS server, and with the clock paused.
    pub async fn cut_off(self) -> Arc<Hub> {
        // The client would otherwise go on dialling a port that another test may get.
        self.hub.nats.drain().await.unwrap();
        self.nats.stop().await;
        tokio::time::pause();
        self.hub
    }
}

impl Nats {
    /// Returns when the server has exited and its files are gone.
    pub async fn stop(self) {
        drop(self.server);
        let lock = File::open(self.folder.path().join("nats/lock")).unwrap();
        blocking(move || lock.lock()).await.unwrap();
    }
}

/// Makes a runner known whose name and id are both `a`, and whose report is empty.
pub fn add_runner(hub: &Hub) {
    let record =
        RunnerRecord { id: "a".into(), report: Some(Default::default()), ..Default::default() };
    hub.view().runners.insert("a".into(), KnownRunner { revision: 1, record });
}

/// A channel to a runner that never answers.
pub fn silent() -> Channel {
    Channel { name: "a".into(), route: Route::new(tower::service_fn(|_| std::future::pending())) }
}

/// A channel to a runner whose link has broken.
pub fn broken() -> Channel {
    let fail = tower::service_fn(|_| async { Err(Status::unavailable("the link has broken")) });
    Channel { name: "a".into(), route: Route::new(fail) }
}
