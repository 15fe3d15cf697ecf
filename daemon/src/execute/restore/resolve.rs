//! Checks a request against the session's past turns, and works out which of them it takes back.

use std::sync::Arc;
use std::time::SystemTime;

use cavvy_files::{ChosenPaths, Extent};
use cavvy_proto::v1::{Event, StopReason};
use prost::Message;

use super::{FileOperation, FileRequest};
use crate::blocking::blocking;
use crate::execute::undo_target::{self, redone, with_attempts};
use crate::execute::{Executor, rewind};
use crate::journal::{Action, PastTurn, Record};
use crate::request::{Reason, Refusal, no_turn};

impl FileOperation {
    pub async fn resolve(
        executor: &Executor,
        record: &Record,
        file_request: FileRequest,
    ) -> Result<Self, Refusal> {
        let has_agent = record.options.harness.as_deref() != Some(crate::harness::COMMAND);
        let new = |action, force| Self {
            action,
            force,
            extent: Extent::Ordinary,
            targets: Vec::new(),
            paths: ChosenPaths::default(),
            sent: None,
            session: record.id.clone(),
            has_agent,
        };
        let staged = |operation| match record.is_staged() {
            true => Ok(operation),
            false => Err(Refusal::invalid(
                "this session is not staged, so its changes are in its workdir already; `cavvy undo` takes them back",
            )),
        };
        let past = || executor.journal.past_turns(record.id.clone());
        match file_request {
            FileRequest::Apply { force, all, paths, .. } => {
                let extent = if all { Extent::All } else { Extent::Ordinary };
                staged(Self { extent, paths, ..new(Action::Apply, force) })
            }
            FileRequest::Discard => {
                staged(Self { extent: Extent::All, ..new(Action::Discard, false) })
            }
            FileRequest::Rebase(sent) => {
                let upload = executor.config.get().host.upload(&record.id);
                if upload.is_some_and(|folder| folder.as_os_str() == &record.workdir[..]) {
                    return Ok(Self { sent: Some(sent), ..new(Action::Rebase, false) });
                }
                Refusal::check([(
                    !sent.is_empty(),
                    "only an uploaded session takes `files`; leave them out",
                )])?;
                staged(new(Action::Rebase, false))
            }
            FileRequest::Rewind { to, force, conversation } => {
                new(Action::Rewind { to, conversation }, force)
                    .back_to(to, executor, record, past().await?)
                    .await
            }
            FileRequest::Undo { turn, force } => {
                let past = past().await?;
                let last = past.last().filter(|it| turn.is_none_or(|turn| turn == it.turn));
                // Right after a rewind, its undo brings the conversation back too.
                if let Some(&PastTurn {
                    turn,
                    action: Action::Rewind { conversation: true, .. },
                    stop: StopReason::Done,
                    ..
                }) = last
                {
                    let rewind = new(Action::Rewind { to: turn - 1, conversation: true }, force);
                    return rewind.back_to(turn - 1, executor, record, past).await;
                }
                let (action, targets) = undo_targets(executor, record, past.into(), turn).await?;
                Ok(Self { targets, ..new(action, force) })
            }
        }
    }

    /// Gives a rewind the turns to take back.
    async fn back_to(
        self,
        to: u32,
        executor: &Executor,
        record: &Record,
        mut past: Vec<PastTurn>,
    ) -> Result<Self, Refusal> {
        if to > record.turns {
            return Err(no_turn(&record.id, "no turn", to));
        }
        let (files, id) = (executor.files.clone(), record.id.clone());
        let past = blocking(move || {
            // A process that outlived its turn may have added to it.
            past.iter_mut().for_each(|it| it.changed = it.changed || files.has_turn(&id, it.turn));
            past
        });
        let targets = undo_target::after(&past.await, to, record.is_staged()).map_err(|turn| {
            let message = format!(
                "the files of turn {to} cannot be had back, because turn {turn} discarded staged \
                 changes or undid their apply; choose turn {turn} or a later one"
            );
            Refusal::new(Reason::ChangesUnavailable, message)
        })?;
        refuse_imported(executor, record, &targets).await?;
        if self.conversation_to().is_some() {
            rewind::check(executor, record, to).await?;
        }
        Ok(Self { targets, ..self })
    }
}

/// The action that undoes this turn or the default one, and the turns that it takes back.
async fn undo_targets(
    executor: &Executor,
    record: &Record,
    past: Arc<[PastTurn]>,
    turn: Option<u32>,
) -> Result<(Action, Vec<PastTurn>), Refusal> {
    let target = match turn {
        Some(number) => undo_target::find(&past, number),
        None => default_target(executor, record, past.clone()).await,
    };
    let target = target.ok_or_else(|| nothing_to_undo(record, turn))?;
    if target.action == Action::Discard {
        return Err(Refusal::new(Reason::ChangesUnavailable, "a discard cannot be undone"));
    } else if target.action == Action::Rebase {
        let message = "a rebase cannot be undone, since an apply would then take your own changes back; name another turn with --turn or --to";
        return Err(Refusal::new(Reason::ChangesUnavailable, message));
    }
    let action =
        Action::Undo { turn: target.turn, staged: target.action.is_staged(record.is_staged()) };
    let targets = with_attempts(&past, redone(&past, target), record.is_staged());
    refuse_imported(executor, record, &targets).await?;
    Ok((action, targets))
}

async fn default_target(
    executor: &Executor,
    record: &Record,
    past: Arc<[PastTurn]>,
) -> Option<PastTurn> {
    let (files, id) = (executor.files.clone(), record.id.clone());
    // A turn whose changes are no longer kept is not skipped: the undo says that it lacks them.
    let has_changes =
        move |turn: &PastTurn| files.can_undo_any(&id, turn.turn).unwrap_or(turn.changed);
    blocking(move || undo_target::by_default(&past, has_changes)).await
}

fn nothing_to_undo(record: &Record, asked: Option<u32>) -> Refusal {
    let which = asked.map(|turn| format!(" {turn}")).unwrap_or_default();
    let message = format!("the session {} has no finished turn{which} to undo", record.id);
    Refusal::new(Reason::SessionNotFound, message)
}

/// Refuses to undo a turn that came with an import, and so is older than its session.
async fn refuse_imported(
    executor: &Executor,
    record: &Record,
    targets: &[PastTurn],
) -> Result<(), Refusal> {
    let Executor { journal, files, .. } = executor;
    let Some(&PastTurn { turn, .. }) = targets.iter().find(|target| target.changed) else {
        return Ok(());
    };
    let (files, id) = (files.clone(), record.id.clone());
    if blocking(move || files.has_turn(&id, turn)).await {
        return Ok(());
    }
    let first = journal.first_seq(record.id.clone(), turn).await?.unwrap_or(1);
    let rows = journal.rows(record.id.clone(), first).await?;
    let began = rows.first().and_then(|row| Event::decode(&row.body[..]).ok()?.time);
    if began.and_then(|time| SystemTime::try_from(time).ok()).is_none_or(|it| it >= record.created)
    {
        return Ok(());
    }
    let message = format!(
        "turn {turn} ran before the session was imported or moved here, and what an undo needs \
         stays behind; undo it where it ran"
    );
    Err(Refusal::new(Reason::ChangesUnavailable, message))
}
