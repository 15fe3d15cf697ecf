//! The drain of the whole fleet, which all hubs obey until it is undone.

use std::sync::Arc;
use std::time::Duration;

use cavvy_link::state::FleetDrain;
use cavvy_proto::v1::DrainProgress;
use tokio::time::{Instant, sleep_until};

use super::Hub;
use super::view::SessionDigest;
use crate::request::backend::Items;
use crate::request::drain::{self, NAMED_SESSIONS};
use crate::request::{Account, Reason, Refusal};

/// Each look asks the busy runners for their approvals.
const POLL: Duration = Duration::from_millis(500);
/// How long other hubs get to learn of a drain, and this one of the turns that they took before.
const SPREAD_TIME: Duration = Duration::from_secs(1);

impl Hub {
    pub async fn set_draining(&self, draining: bool) -> Result<(), Refusal> {
        let mut entry = self.read::<FleetDrain>("drain".into()).await?;
        self.edit(&mut entry, |record| record.draining = draining).await
    }

    pub fn refuse_if_draining(&self) -> Result<(), Refusal> {
        let message = "the fleet is draining, and takes no new turn; try again later, or have an \
                       admin run `cavvy drain --undo`";
        if self.view().is_draining { Err(Refusal::new(Reason::Draining, message)) } else { Ok(()) }
    }

    pub async fn drain(self: Arc<Self>) -> Result<Items<DrainProgress>, Refusal> {
        self.set_draining(true).await?;
        let spread = Instant::now() + SPREAD_TIME;
        Ok(drain::follow(POLL, move || self.clone().drain_progress(spread)))
    }

    async fn drain_progress(self: Arc<Self>, spread: Instant) -> Result<DrainProgress, Refusal> {
        if self.unfinished_turns()?.running == 0 {
            sleep_until(spread).await;
        }
        let mut progress = self.unfinished_turns()?;
        if progress.running > 0 {
            progress.waiting_approvals = self.approvals(&Account::owner(), "").await?.len() as u32;
        }
        Ok(progress)
    }

    /// Turns that only a draining runner could take stay in the queue, and are not counted.
    fn unfinished_turns(&self) -> Result<DrainProgress, Refusal> {
        let view = self.view();
        if !view.is_draining {
            return Err(drain::undone());
        }
        let goes_on = |(_, session): &(&String, &SessionDigest)| {
            session.requirements.as_ref().is_none_or(|next| !next.waits_for_a_drain(&view))
        };
        let busy = view.active.iter().map(|id| (id, &view.sessions[id])).filter(goes_on);
        Ok(DrainProgress {
            running: busy.clone().map(|(_, session)| session.pending.len() as u32).sum(),
            sessions: busy.take(NAMED_SESSIONS).map(|(id, _)| id.clone()).collect(),
            ..DrainProgress::default()
        })
    }
}
