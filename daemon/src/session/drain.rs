//! Drains a daemon for a client.

use std::future::ready;
use std::time::Duration;

use cavvy_proto::v1::DrainProgress;

use super::Sessions;
use crate::request::backend::{Items, Result};
use crate::request::drain::{self, NAMED_SESSIONS};

const POLL: Duration = Duration::from_millis(50);

pub fn begin(sessions: Sessions) -> Items<DrainProgress> {
    sessions.shutdown().drain.begin();
    tracing::info!("draining: no new turn is taken");
    drain::follow(POLL, move || ready(progress(&sessions)))
}

fn progress(sessions: &Sessions) -> Result<DrainProgress> {
    let approvals = sessions.pending().approvals(None).len();
    let status = sessions.shutdown().drain.subscribe();
    let status = status.borrow();
    let state = status.state();
    if !state.draining {
        return Err(drain::undone());
    } else if state.drained {
        return Ok(DrainProgress { waits_for_hub: status.waits_for_hub(), ..Default::default() });
    }
    Ok(DrainProgress {
        running: status.turns.values().sum(),
        waiting_approvals: approvals as u32,
        sessions: status.turns.keys().take(NAMED_SESSIONS).cloned().collect(),
        waits_for_hub: false,
    })
}
