//! A session's file changes after the fact: keeping them for undo, and listing them.

use std::path::PathBuf;

use cavvy_files::{Change, Outcome};
use cavvy_proto::v1::FileChange;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};

use super::guards::Precautions;
use super::{Services, Sessions, events};
use crate::journal::{Action, PastTurn};
use crate::refusal::Refusal;

/// What a turn did to its files.
#[derive(Debug, Default)]
pub struct Changes {
    pub files: Vec<Change>,
    pub skipped: Vec<PathBuf>,
    pub unrestorable: Vec<PathBuf>,
    pub overlapped: bool,
    /// Whether anything changed, if only a folder.
    pub any: bool,
}

impl Changes {
    /// Changes that could not be listed. Undo then says that it lacks them, not that there are none.
    pub fn unknown() -> Self {
        Self { any: true, ..Self::default() }
    }

    /// Keeps an outcome for undo. If that fails, all its files are named as beyond it.
    pub async fn keep(services: &Services, session: &str, turn: u32, outcome: Outcome) -> Self {
        let any = !(outcome.files.is_empty() && outcome.folders.is_empty());
        let kept = if any { services.files.keep(session, turn, &outcome).await } else { Ok(()) };
        if let Err(error) = &kept {
            tracing::warn!(session, turn, "cannot keep the changes for undo: {error}");
        }
        let lost = outcome.files.iter().filter(|change| kept.is_err() || !change.restorable);
        let unrestorable = lost.map(|change| change.path.clone()).collect();
        Self {
            files: outcome.files,
            skipped: outcome.skipped,
            unrestorable,
            overlapped: false,
            any,
        }
    }
}

pub type FileChanges = BoxStream<'static, Result<FileChange, Refusal>>;

impl Sessions {
    /// The net changes of one turn, or of the whole session.
    pub async fn diff(&self, name: &str, turn: Option<u32>) -> Result<FileChanges, Refusal> {
        let (services, record) = (self.services(), self.find(name).await?.settings());
        services.config().host.check_workdir(&record.workdir)?;
        if let Some(turn) = turn {
            return self.listed(record.id, turn).await;
        }
        let whole =
            |changes: Vec<Change>| stream::iter(changes).map(events::file_change).map(Ok).boxed();
        let staged = record.options.staged == Some(true);
        if staged {
            let pending = services.staged(&record)?.pending().await?;
            if !pending.is_empty() {
                return Ok(whole(pending));
            }
        }
        let in_workdir = |turn: &PastTurn| {
            turn.changed
                && turn.action != Action::Discard
                && !turn.action.is_staged(&record.options)
        };
        let past = services.journal.past_turns(record.id.clone()).await?;
        let turns: Vec<_> = past.into_iter().filter(in_workdir).map(|turn| turn.turn).collect();
        match Precautions::of(&record.options).files(services)?.net(&record.id, &turns).await {
            Err(cavvy_files::Error::NotKept { .. }) => {
                let sessions = self.clone();
                let list = move |turn| {
                    let (sessions, id) = (sessions.clone(), record.id.clone());
                    async move { sessions.listed(id, turn).await }
                };
                Ok(stream::iter(turns).then(list).try_flatten().boxed())
            }
            net => Ok(whole(net?)),
        }
    }

    /// A turn's list from the journal, a page at a time.
    async fn listed(&self, session: String, turn: u32) -> Result<FileChanges, Refusal> {
        let first = self.files(&session, turn, "").await?;
        let rest = stream::try_unfold(
            (self.clone(), session, first.next_page),
            move |(sessions, session, page)| async move {
                if page.is_empty() {
                    return Ok(None);
                }
                let page = sessions.files(&session, turn, &page).await?;
                Ok::<_, Refusal>(Some((
                    stream::iter(page.files).map(Ok),
                    (sessions, session, page.next_page),
                )))
            },
        );
        Ok(stream::iter(first.files).map(Ok).chain(rest.try_flatten()).boxed())
    }
}
