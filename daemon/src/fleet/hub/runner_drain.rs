//! Follows a runner's own drain: keeps turns off it, and lets it go once the hub has all its work.

use std::convert::Infallible;
use std::time::Duration;

use cavvy_link::state::{Batch, SessionRecord};
use cavvy_link::{DrainState, Nothing};
use tokio::time::{sleep, timeout};
use tonic::Streaming;

use super::channel::Channel;
use super::{Hub, bundles, record, runner_unreachable};
use crate::request::{Reason, Refusal};

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A runner cannot have its record written more often than this.
const CHANGE_PAUSE: Duration = Duration::from_millis(50);

impl Hub {
    /// Runs for as long as the runner's link.
    pub async fn follow_runner_drain(&self, channel: &Channel, id: &str) -> Infallible {
        loop {
            let Err(refusal) = self.read_drain_states(channel, id).await;
            // An older runner has no drain, whatever a later release on it has said before.
            if refusal.reason == Reason::CapabilityUnsupported
                && self.store_drain(&channel.name, id, false, false).await.is_ok()
            {
                return std::future::pending().await;
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn read_drain_states(&self, channel: &Channel, id: &str) -> Result<Infallible, Refusal> {
        let mut states = channel.call(channel.api().follow_drain(Nothing {})).await?;
        let mut state = next_state(channel, &mut states).await?;
        loop {
            self.store_drain(&channel.name, id, state.draining, false).await?;
            sleep(CHANGE_PAUSE).await;
            tokio::select! {
                next = next_state(channel, &mut states) => {
                    state = next?;
                    continue;
                }
                () = self.until_turns_are_stored(id), if state.drained => {}
            }
            if state.leaving {
                self.save_background_changes(channel, id).await?;
                self.store_drain(&channel.name, id, true, true).await?;
            }
            channel.call(channel.api().settle(state)).await?;
            state = next_state(channel, &mut states).await?;
        }
    }

    async fn store_drain(
        &self,
        name: &str,
        id: &str,
        drains_itself: bool,
        has_left: bool,
    ) -> Result<(), Refusal> {
        let mut entry = self.runner(name).await?;
        self.edit(&mut entry, |record| {
            if record.id == id {
                (record.drains_itself, record.has_left) = (drains_itself, has_left);
            }
        })
        .await
    }

    async fn until_turns_are_stored(&self, runner_id: &str) {
        let mut changes = self.changed.subscribe();
        while self.view().has_turns_on(runner_id) {
            let _ = timeout(RETRY_PAUSE, changes.changed()).await;
        }
    }

    /// Under `background`, processes may have written since the last turn.
    async fn save_background_changes(
        &self,
        channel: &Channel,
        runner_id: &str,
    ) -> Result<(), Refusal> {
        let ids: Vec<_> = {
            let view = self.view();
            let own = view.sessions.iter().filter(|(_, session)| {
                session.runner_id == runner_id
                    && session.has_background
                    && !session.roots.is_empty()
            });
            own.map(|(id, _)| id.clone()).collect()
        };
        for id in ids {
            let mut session = self.session(&id).await?;
            let before = session.record.clone();
            let binding =
                before.binding.as_ref().filter(|it| it.established && it.runner_id == runner_id);
            let Some((binding, upload)) = binding.zip(record::upload(&before)) else { continue };
            let (namespace, mut batch) = (record::chunk_namespace(&before), Batch::default());
            bundles::save(self, channel, &binding.local, namespace, upload, &mut batch, &mut 0)
                .await?;
            let store = |record: &mut SessionRecord| {
                if (&record.binding, record.finished) == (&before.binding, before.finished) {
                    record.unsaved = batch.bundle.is_none();
                    let origin = record.origin.get_or_insert_default();
                    origin.bundle = batch.bundle.clone().or(origin.bundle.take());
                }
            };
            self.edit(&mut session, store).await?;
        }
        Ok(())
    }
}

async fn next_state(
    channel: &Channel,
    states: &mut Streaming<DrainState>,
) -> Result<DrainState, Refusal> {
    let next = states.message().await.map_err(|status| channel.refusal(status))?;
    next.ok_or_else(|| runner_unreachable(&channel.name, "it no longer reports its drain"))
}
