//! A hub in the test's own process, on its private NATS server, and runners that misbehave.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use cavvy_link::state::RunnerRecord;
use cavvy_link::transport::Route;
use tempfile::TempDir;
use tonic::Status;

use super::enrolment::Gate;
use super::line::Line;
use super::private::Private;
use super::view::Runner;
use super::{Hub, nats};
use crate::api::Entrances;
use crate::blocking::blocking;
use crate::config::{Loaded, Presence, Remote};

pub const SECOND: Duration = Duration::from_secs(1);

pub struct Bench {
    pub hub: Arc<Hub>,
    pub gate: Gate,
    pub entrances: Entrances,
    pub nats: Nats,
}

pub struct Nats {
    server: Option<Private>,
    pub folder: TempDir,
}

impl Bench {
    /// `config` goes on from the `[hub]` table. None of the hub's tasks runs.
    pub async fn start(config: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("config.toml");
        std::fs::write(&file, format!("[hub]\n{config}")).unwrap();
        let config = Loaded::read(Some((file, Presence::Required)), Vec::new()).unwrap();
        let (client, server) = nats::connect(&config.hub, folder.path()).await.unwrap();
        let remote = Remote::at(([127, 0, 0, 1], 0).into());
        let (hub, gate, entrances) = crate::serve::hub::open(config, remote, client).await.unwrap();
        Self { hub, gate, entrances, nats: Nats { server, folder } }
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
pub fn enlist(hub: &Hub) {
    let record =
        RunnerRecord { id: "a".into(), report: Some(Default::default()), ..Default::default() };
    hub.view().runners.insert("a".into(), Runner { revision: 1, record });
}

/// The way to a runner that never answers.
pub fn silent() -> Line {
    Line { name: "a".into(), route: Route::new(tower::service_fn(|_| std::future::pending())) }
}

/// The way to a runner whose link has broken.
pub fn broken() -> Line {
    let fail = tower::service_fn(|_| async { Err(Status::unavailable("the link has broken")) });
    Line { name: "a".into(), route: Route::new(fail) }
}
