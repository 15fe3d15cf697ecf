//! Keeps the conversation that each turn starts from, and puts an earlier one back.

use std::sync::Arc;

use super::Executor;
use super::worker::Worker;
use crate::blocking::blocking;
use crate::history::checkpoint::Checkpoint;
use crate::history::earlier::{Earlier, Saved};
use crate::journal::Record;
use crate::request::{Reason, Refusal};
use crate::turn::Ending;

/// The work that saves a checkpoint, which can go on beside the next turn. A failure concerns only
/// a rewind, which reports it. Before a rewind no older conversation is removed, since that may be
/// the one that it wants.
pub(super) async fn save(
    worker: &mut Worker,
    checkpoint: Option<Arc<Checkpoint>>,
    is_rewind: bool,
) -> impl Future<Output = ()> + use<> {
    let mut work = None;
    if let Some(checkpoint) = checkpoint
        && let Ok(memory) = worker.log.memory().await
    {
        let saved =
            Saved::new(checkpoint.conversation.clone(), worker.log.note.clone(), memory.count());
        work = Some((earlier(worker), checkpoint, saved));
    }
    async move {
        let Some((earlier, checkpoint, saved)) = work else { return };
        let save = move || {
            earlier.save(checkpoint.turns, saved, checkpoint.files())?;
            if is_rewind { Ok(()) } else { earlier.trim() }
        };
        if let Err(error) = blocking(save).await {
            tracing::warn!("cannot keep a conversation for a rewind: {error}");
        }
    }
}

/// Refuses a rewind to a turn whose conversation is not kept.
pub(super) async fn check(executor: &Executor, record: &Record, to: u32) -> Result<(), Refusal> {
    let earlier = Earlier(executor.state.earlier_conversations(&record.id));
    // The last turn's is saved when the rewind begins.
    let is_known = to == record.turns || (to == 0 && record.forked_from.is_none());
    if is_known || blocking(move || earlier.read(to).is_some()).await {
        return Ok(());
    }
    let message = format!(
        "the conversation as it was after turn {to} is not kept, because it is too old or too large, \
         or the turn ran elsewhere; `cavvy undo --to {to}` takes back only the files"
    );
    Err(Refusal::new(Reason::ChangesUnavailable, message))
}

/// An earlier conversation that is ready to take the place of the current one.
pub(super) struct Prepared(Saved);

impl Prepared {
    /// Does all that can fail for lack of data, before any file is touched.
    pub async fn new(worker: &Worker, to: u32) -> Result<Self, Ending> {
        let (earlier, last) = (earlier(worker), worker.log.finished);
        let has_conversation = worker.log.conversation.is_some();
        let prepare = move || {
            if has_conversation && earlier.read(last).is_none() {
                return Err("the current one could not be saved first; see the daemon's log".into());
            }
            let is_blank = to == 0 || (to == last && !has_conversation);
            let saved =
                earlier.read(to).or(is_blank.then(Saved::default)).ok_or("it is not kept")?;
            earlier.assemble(&saved).map_err(|error| {
                _ = earlier.drop_assembled();
                error.to_string()
            })?;
            Ok(Self(saved))
        };
        blocking(prepare).await.map_err(|why: String| {
            Ending::error(format!(
                "nothing was touched, because the conversation cannot be taken back: {why}"
            ))
        })
    }

    pub async fn install(self, worker: &mut Worker) -> Result<(), Ending> {
        let Self(Saved { conversation, note, memos, .. }) = self;
        worker.stop_runtime().await;
        let (earlier, live) =
            (earlier(worker), worker.executor.state.conversation(&worker.session));
        blocking(move || earlier.install(&live)).await.map_err(|error| {
            Ending::error(format!("cannot take the conversation back: {error}"))
        })?;
        worker.log.save_conversation(conversation);
        worker.log.save_note(&note);
        worker.publish().await.map_err(Ending::error)?;
        let memory = worker.log.memory().await.map_err(Ending::error)?;
        memory.rewind(memos).await.map_err(Ending::error)
    }
}

fn earlier(worker: &Worker) -> Earlier {
    Earlier(worker.executor.state.earlier_conversations(&worker.session))
}
