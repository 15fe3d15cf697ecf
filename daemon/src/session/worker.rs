//! Takes a session's turns from their place in the queue to their `done`, one at a time.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cavvy_proto::v1::StopReason;
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio_util::sync::CancellationToken;

use super::drive::{Drive, Driven};
use super::events::{self, Changes, notice};
use super::log::Log;
use super::plan::{Launch, Plan};
use super::runtime::Runtime;
use super::turn::{Ending, Tally};
use super::{Services, Status, Work};
use crate::blocking::blocking;
use crate::journal::{self, Conversation};
use crate::refusal::Refusal;
use crate::state::Moment;

/// How many events one write holds when a turn ends with many unreported changes.
const LATE_BATCH: usize = 1024;

/// An accepted turn.
pub struct Job {
    pub plan: Plan,
    pub work: Work,
    pub ticket: Ticket,
    pub cancel: CancellationToken,
}

/// A turn counts against one of the daemon's two limits.
pub enum Ticket {
    Running(OwnedSemaphorePermit),
    Waiting(OwnedSemaphorePermit),
}

/// What a turn works with. The session's task has it between turns, and lends it to each.
pub struct Worker {
    pub services: Arc<Services>,
    pub session: String,
    pub workdir: String,
    pub log: Log,
    pub runtime: Option<Runtime>,
    pub status: watch::Sender<Status>,
    /// Whether the runtime should outlive the current turn.
    pub stay_warm: Arc<AtomicBool>,
}

impl Worker {
    /// Makes sure that there is a sandbox for this launch, with the runtime started in it.
    pub async fn warm_up(&mut self, launch: &Launch) -> Result<(), Refusal> {
        if self.runtime.as_mut().is_some_and(|runtime| runtime.fits(launch)) {
            return Ok(());
        }
        self.cool_down().await;
        let folder = self.services.state.conversation(&self.session);
        let mut resume = self.log.conversation.clone();
        if let Some((agent, Conversation { id, established: false })) =
            launch.agent.as_ref().zip(resume.clone())
        {
            // The earlier turns may all have ended before the runtime stored anything.
            let (holds, folder) = (agent.harness.holds_conversation, folder.clone());
            if !blocking(move || super::checkpoint::has_file(&folder, |name| holds(name, &id)))
                .await
            {
                resume = None;
            }
        }
        self.runtime = Some(
            Runtime::start(launch.clone(), folder, resume.map(|conversation| conversation.id))
                .await?,
        );
        Ok(())
    }

    pub async fn cool_down(&mut self) {
        if let Some(runtime) = self.runtime.take()
            && let Err(error) = runtime.stop().await
        {
            tracing::error!(session = self.session, "{error}");
        }
    }

    /// Commits the pending events and lets clients see them.
    pub async fn publish(&mut self) -> Result<(), journal::Error> {
        self.log.flush().await?;
        let last_seq = self.log.last_seq;
        self.status.send_if_modified(|status| {
            std::mem::replace(&mut status.last_seq, last_seq) != last_seq
        });
        Ok(())
    }

    /// Runs a turn and journals its `done`, which the caller publishes. After an error the turn
    /// has no `done`.
    pub async fn run(
        &mut self,
        Job { plan, work, ticket, cancel }: Job,
    ) -> Result<(), journal::Error> {
        let prompt = work.describe();
        let slot = match ticket {
            Ticket::Running(slot) => Ok(slot),
            Ticket::Waiting(_place) => self.wait_for_slot(&plan, &cancel).await,
        };
        let isolation: &[_] = if slot.is_ok() { &cavvy_sandbox::LAYERS } else { &[] };
        self.log.begin(events::started(&self.workdir, &plan.options, isolation), &prompt);
        let _slot = match slot {
            Ok(slot) => slot,
            Err(ending) => {
                return self.log.finish(ending, Tally::default(), Changes::default()).await;
            }
        };
        self.status.send_modify(|status| status.state = cavvy_proto::v1::SessionState::Running);

        let background = plan.options.background == Some(true);
        let Driven { mut ending, tally, recording } = Drive::run(self, plan, work, &cancel).await;
        self.settle(ending.reason, background).await;
        let changes = match recording {
            Some(recording) => self.net_changes(recording).await,
            None => Ok(Changes::default()),
        };
        let room =
            self.services.state.check_room(Moment::TurnEnd).map_err(|refusal| refusal.message);
        if let Some(problem) = room.as_ref().err().or(changes.as_ref().err()) {
            match ending.reason {
                StopReason::Done => ending = Ending::error(problem),
                _ => ending.text += &format!("; also, {problem}"),
            }
        }
        self.log.finish(ending, tally, changes.unwrap_or_default()).await
    }

    async fn wait_for_slot(
        &mut self,
        plan: &Plan,
        cancel: &CancellationToken,
    ) -> Result<OwnedSemaphorePermit, Ending> {
        let services = self.services.clone();
        let wait = async {
            if let Ok(slot) = services.running.clone().try_acquire_owned() {
                return Ok(slot);
            }
            self.status.send_modify(|status| status.state = cavvy_proto::v1::SessionState::Queued);
            let limit = services.config.host.max_running;
            self.log.push(notice(
                "queued",
                format!("waiting, because the daemon runs at most {limit} turns at once"),
            ));
            self.publish().await.map_err(Ending::error)?;
            tokio::select! {
                Ok(slot) = services.running.clone().acquire_owned() => Ok(slot),
                () = cancel.cancelled() => Err(cancelled()),
                () = services.draining.cancelled() => Err(interrupted()),
            }
        };
        let slot = match (cancel.is_cancelled(), services.draining.is_cancelled()) {
            (true, _) => return Err(cancelled()),
            (_, true) => return Err(interrupted()),
            _ => wait.await?,
        };
        self.warm_up(&plan.launch).await.map_err(Ending::error)?;
        Ok(slot)
    }

    /// Makes sure that nothing is written after `done`, unless the session asked for that.
    async fn settle(&mut self, reason: StopReason, background: bool) {
        // After any other ending, the runtime may be in the middle of something.
        let mut keep = reason == StopReason::Done && self.stay_warm.load(Ordering::Relaxed);
        if let Some(runtime) = self.runtime.as_ref().filter(|_| keep && !background) {
            keep = runtime.sandbox.control().pause().await.is_ok();
        }
        if !keep {
            self.cool_down().await;
        }
    }

    async fn net_changes(&mut self, recording: cavvy_files::Recording) -> Result<Changes, String> {
        let outcome = recording
            .finish()
            .await
            .map_err(|error| format!("cannot list the changed files: {error}"))?;
        for update in outcome.late {
            self.log.push_update(update);
            if self.log.pending_events() >= LATE_BATCH {
                self.publish().await.map_err(|error| error.to_string())?;
            }
        }
        Ok(Changes { files: outcome.files, skipped: outcome.skipped })
    }
}

pub fn cancelled() -> Ending {
    Ending::new(StopReason::Cancelled, "the turn was cancelled")
}

pub fn interrupted() -> Ending {
    Ending::new(StopReason::Interrupted, "the daemon stopped during the turn")
}
