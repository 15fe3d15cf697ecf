//! Counts the turns that have been accepted and have not ended, and admits none during a drain.

use std::collections::BTreeMap;

use cavvy_link::DrainState;
use tokio::sync::watch;

use crate::request::{Reason, Refusal};

/// A daemon's drain. Clones share it.
#[derive(Clone, Default)]
pub struct Drain(watch::Sender<DrainStatus>);

/// Whether a daemon takes turns, and what its drain waits for.
#[derive(Default)]
pub struct DrainStatus {
    phase: Phase,
    /// The number of unfinished turns of each session that has any. Sub-agents' are not counted.
    pub turns: BTreeMap<String, u32>,
    /// How many links to a hub follow the drain, and the state that a hub has last settled.
    hubs: u32,
    settled: Option<DrainState>,
}

#[derive(Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    #[default]
    Serving,
    Draining,
    /// The drain cannot be undone.
    Stopping,
    /// All sessions have closed.
    Leaving,
}

/// Held for a turn from its acceptance until its `done` is in the journal.
pub struct Admission {
    drain: Drain,
    session: String,
}

/// While this is held, a drain also waits until the hub has all that it needs.
pub struct HubFollower(Drain);

impl DrainStatus {
    pub fn state(&self) -> DrainState {
        let draining = self.phase > Phase::Serving;
        let drained = draining && self.turns.is_empty();
        DrainState { draining, drained, leaving: drained && self.phase == Phase::Leaving }
    }

    pub fn waits_for_hub(&self) -> bool {
        self.hubs > 0 && self.settled != Some(self.state())
    }

    fn check(&self) -> Result<(), Refusal> {
        match self.phase {
            Phase::Serving => Ok(()),
            Phase::Draining => Err(Refusal::new(
                Reason::Draining,
                "the daemon is draining, and takes no new turn; try again once it has restarted, \
                 or have an admin run `cavvy drain --undo`",
            )),
            Phase::Stopping | Phase::Leaving => Err(Refusal::shutting_down()),
        }
    }
}

impl Drain {
    pub fn subscribe(&self) -> watch::Receiver<DrainStatus> {
        self.0.subscribe()
    }

    /// Refuses if a new turn would not be admitted now.
    pub fn check(&self) -> Result<(), Refusal> {
        self.0.borrow().check()
    }

    pub fn admit(&self, session: &str) -> Result<Admission, Refusal> {
        let mut outcome = Ok(());
        self.0.send_if_modified(|status| {
            outcome = status.check();
            if outcome.is_ok() {
                *status.turns.entry(session.into()).or_default() += 1;
            }
            outcome.is_ok()
        });
        outcome.map(|()| Admission { drain: self.clone(), session: session.into() })
    }

    pub fn begin(&self) {
        self.advance(Phase::Draining);
    }

    pub fn begin_for_good(&self) {
        self.advance(Phase::Stopping);
    }

    fn advance(&self, phase: Phase) {
        self.0.send_modify(|status| status.phase = status.phase.max(phase));
    }

    pub fn undo(&self) -> Result<(), Refusal> {
        self.0.send_modify(|status| {
            if status.phase == Phase::Draining {
                (status.phase, status.settled) = (Phase::Serving, None);
            }
        });
        self.check()
    }

    /// Tells the hub, if one is linked, that the daemon exits next, and waits for its answer.
    pub async fn leave(&self) {
        self.advance(Phase::Leaving);
        let _ = self.subscribe().wait_for(|status| !status.waits_for_hub()).await;
    }

    pub fn follow_as_hub(&self) -> HubFollower {
        self.0.send_modify(|status| status.hubs += 1);
        HubFollower(self.clone())
    }

    pub fn settle(&self, state: DrainState) {
        self.0.send_modify(|status| {
            if status.state() == state {
                status.settled = Some(state);
            }
        });
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.drain.0.send_modify(|status| match status.turns.get_mut(&self.session) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = status.turns.remove(&self.session),
        });
    }
}

impl Drop for HubFollower {
    fn drop(&mut self) {
        self.0.0.send_modify(|status| status.hubs -= 1);
    }
}
