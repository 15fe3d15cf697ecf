//! What the unit tests of several modules need: a paused clock, sessions and a record.

use std::path::Path;
use std::pin::pin;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use tokio::time::advance;

use crate::config::{Loaded, Presence};
use crate::journal::Record;
use crate::session::Sessions;
use crate::state::State;

/// The step of tokio's clock.
pub const TICK: Duration = Duration::from_millis(1);

/// The outcome of work that must still wait a tick before `limit`, and be over a tick after it.
/// The clock must be paused.
pub async fn given_up_at<T>(limit: Duration, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    for step in [limit - TICK, TICK] {
        assert!(work.as_mut().now_or_never().is_none(), "it ended before {limit:?}");
        advance(step).await;
    }
    // This timer fires no sooner than the work's own, and the work is polled first.
    let last_look = tokio::time::timeout(TICK, work);
    advance(TICK).await;
    last_look.await.unwrap_or_else(|_| panic!("it went on after {limit:?}"))
}

/// Sessions whose state is in this folder, with an empty `config.toml` there.
pub fn sessions(folder: &Path) -> Sessions {
    let file = folder.join("config.toml");
    std::fs::write(&file, "").unwrap();
    let config = Loaded::read(Some((file, Presence::Required)), Vec::new()).unwrap();
    let state = State::open(&folder.join("state"), Duration::ZERO).unwrap();
    Sessions::open(config, state, cavvy_sandbox::Delegation::Off).unwrap()
}

/// A session without turns, which was last used at this time.
pub fn record(id: &str, updated: SystemTime) -> Record {
    Record {
        id: id.into(),
        creator: crate::request::Account::owner().id,
        workdir: "/work".into(),
        first_path: "/work".into(),
        options: Default::default(),
        forked_from: None,
        title: String::new(),
        conversation: None,
        created: updated,
        updated,
        turns: 0,
        finished: 0,
        last_seq: 0,
        last_stop: Default::default(),
        cost: Default::default(),
        note: String::new(),
    }
}
