//! Lists a session's file changes, with short diffs or as a whole patch.

use std::path::PathBuf;

use cavvy_files::{
    Change, ChosenPaths, Diff, Extent, Patch, PatchOptions, PatchPiece, RepositoryLayout,
};
use cavvy_proto::v1::{self, FileChange};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::Sessions;
use crate::blocking::blocking;
use crate::events;
use crate::journal::{Action, PastTurn, Record};
use crate::plan::{ProtectionOptions, workdir};
use crate::request::backend::Items;
use crate::request::{Reason, Refusal, SessionId};

/// As long as a path can be.
const MAX_PREFIX_BYTES: usize = 4096;

/// One request for a session's changes.
#[derive(Clone)]
struct Query {
    sessions: Sessions,
    id: SessionId,
    files: cavvy_files::Files,
    /// Where the session's files are.
    folders: Vec<PathBuf>,
    extent: Extent,
    patch: Option<PatchOptions>,
}

impl Sessions {
    /// The net changes of one turn, or of the whole session.
    pub async fn changes(&self, request: v1::DiffRequest) -> Result<Items<FileChange>, Refusal> {
        let chosen = ChosenPaths::new(&request.paths)?;
        let is_chosen = move |change: &FileChange| {
            let (from, to) = paths(change);
            std::future::ready(chosen.contains(to) || from.is_some_and(|it| chosen.contains(it)))
        };
        Ok(self.all_changes(request).await?.try_filter(is_chosen).boxed())
    }

    async fn all_changes(&self, request: v1::DiffRequest) -> Result<Items<FileChange>, Refusal> {
        let (data, record) = (self.data(), self.handle(&request.session).await?.record());
        self.refresh().await?;
        data.config.get().host.check_workdir(&record.workdir)?;
        let is_staged = record.is_staged();
        let stage = is_staged.then(|| data.stage(&record)).transpose()?;
        let query = Query {
            sessions: self.clone(),
            id: record.id.clone(),
            files: ProtectionOptions::of(&record.options).files(&data.files)?,
            folders: stage.as_ref().map_or(vec![(&record.workdir).into()], |it| it.folders()),
            extent: if request.all { Extent::All } else { Extent::Ordinary },
            patch: match request.patch {
                Some(options) => Some(self.patch_options(&record, options).await?),
                None => None,
            },
        };
        let has_contents = query.patch.as_ref().is_some_and(|it| it.contents);
        if request.turn > 0 {
            Refusal::check([(
                has_contents,
                "`contents` are for a whole session; leave out `turn`",
            )])?;
            return query.turn(request.turn).await;
        }
        let mut pending = None;
        if let Some(stage) = stage {
            pending = match query.patch.clone() {
                Some(options) => stage.patch(query.extent, options).await?.map(pieces),
                None => {
                    Some(stage.pending(query.extent).await?).filter(|it| !it.is_empty()).map(list)
                }
            };
            if let Some(pending) = pending.take_if(|_| !has_contents) {
                return Ok(pending);
            }
        }
        let in_workdir = |turn: &PastTurn| {
            // A process that outlived its turn may have added to it.
            (turn.changed || query.files.has_turn(&record.id, turn.turn))
                && turn.action != Action::Discard
                // What a rebase brings into an upload is the user's own.
                && !(has_contents && turn.action == Action::Rebase)
                && !turn.action.is_staged(record.is_staged())
        };
        let past = data.journal.past_turns(record.id.clone()).await?;
        let turns: Vec<_> = past.into_iter().filter(in_workdir).map(|turn| turn.turn).collect();
        let net = query.kept(&turns).await?;
        if has_contents {
            let message = "the contents of some of the session's changes are gone, because its undo data was \
                           removed or it was moved here; commit its files with git itself";
            let net = net.ok_or_else(|| Refusal::new(Reason::ChangesUnavailable, message))?;
            return Ok(net.chain(stream::iter(pending).flatten()).boxed());
        }
        let each = move |turn| query.clone().turn(turn);
        Ok(net.unwrap_or_else(|| stream::iter(turns).then(each).try_flatten().boxed()))
    }

    async fn patch_options(
        &self,
        record: &Record,
        options: v1::PatchOptions,
    ) -> Result<PatchOptions, Refusal> {
        let workdir = PathBuf::from(&record.workdir);
        let layout = match options.repository {
            Some(given) => checked(given)?,
            None if workdir::is_copy(&self.config(), record) && !self.is_clone(record) => {
                RepositoryLayout::default()
            }
            None => blocking(move || RepositoryLayout::of(&workdir)).await,
        };
        Ok(PatchOptions { layout, text_only: options.text_only, contents: options.contents })
    }

    /// A turn's list from the journal, a page at a time.
    async fn listed(&self, session: SessionId, turn: u32) -> Result<Items<FileChange>, Refusal> {
        let first = self.files(&session, turn, "").await?;
        let next = move |(sessions, session, token): (Self, SessionId, String)| async move {
            if token.is_empty() {
                return Ok::<_, Refusal>(None);
            }
            let page = sessions.files(&session, turn, &token).await?;
            Ok(Some((stream::iter(page.files).map(Ok), (sessions, session, page.next_page))))
        };
        let rest = stream::try_unfold((self.clone(), session, first.next_page), next);
        Ok(stream::iter(first.files).map(Ok).chain(rest.try_flatten()).boxed())
    }
}

impl Query {
    async fn turn(self, turn: u32) -> Result<Items<FileChange>, Refusal> {
        // The journal has only the short diffs of ordinary files.
        if (self.patch.is_some() || self.extent == Extent::All)
            && let Some(kept) = self.kept(&[turn]).await?
        {
            return Ok(kept);
        }
        let listed = self.sessions.listed(self.id, turn).await?;
        Ok(match self.patch {
            Some(options) => listed.map_ok(move |it| as_piece(it, &options.layout)).boxed(),
            None => listed,
        })
    }

    /// The sum of these turns, if the store has them all.
    async fn kept(&self, turns: &[u32]) -> Result<Option<Items<FileChange>>, Refusal> {
        let Self { id, files, folders, extent, .. } = self;
        let changes = match self.patch.clone() {
            Some(options) => {
                files.patch(id, turns, *extent, folders.clone(), options).await.map(pieces)
            }
            None => files.net(id, turns, *extent, folders.clone()).await.map(list),
        };
        match changes {
            Err(cavvy_files::Error::NotKept { .. }) => Ok(None),
            changes => Ok(Some(changes?)),
        }
    }
}

fn checked(
    v1::PatchRepository { prefix, sha256 }: v1::PatchRepository,
) -> Result<RepositoryLayout, Refusal> {
    let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
    let is_path = prefix.is_empty() || prefix.split(|&byte| byte == b'/').all(is_name);
    if !is_path || prefix.len() > MAX_PREFIX_BYTES {
        return Err(Refusal::invalid(
            "`prefix` must be a path from the repository's top, such as crates/parser",
        ));
    }
    Ok(RepositoryLayout { prefix, sha256 })
}

fn list(changes: Vec<Change>) -> Items<FileChange> {
    stream::iter(changes).map(events::file_change).map(Ok).boxed()
}

fn pieces(patch: Patch) -> Items<FileChange> {
    let next = |mut patch: Patch| async move {
        Ok::<_, Refusal>(patch.next().await?.map(|piece| (message(piece), patch)))
    };
    stream::try_unfold(patch, next).boxed()
}

fn message(
    PatchPiece { path, kind, mode, size, before: old, bytes, continues }: PatchPiece,
) -> FileChange {
    let (diff, before, after) = (Diff::Text(String::new()), None, None);
    let change = Change { path, kind, mode, size, diff, before, after };
    FileChange {
        diff: None,
        diff_omitted: bytes.as_ref().err().map(|why| why.as_str().into()),
        patch: bytes.ok(),
        patch_continues: continues,
        before: old.map(|(mode, size)| v1::OldVersion { mode, size }),
        ..events::file_change(change)
    }
}

/// Makes a change from the journal a piece of a whole patch.
fn as_piece(mut change: FileChange, layout: &RepositoryLayout) -> FileChange {
    let (diff, (from, to)) = (change.diff.take(), paths(&change));
    let rewrite = |diff: String| cavvy_files::with_layout(&diff, from.unwrap_or(to), to, layout);
    change.patch = diff.map(rewrite).map(String::into_bytes);
    change
}

/// The path from which a file was renamed, if it was, and the one that it has.
fn paths(change: &FileChange) -> (Option<&[u8]>, &[u8]) {
    let from = change.from_bytes.as_deref().or(change.from.as_deref().map(str::as_bytes));
    (from, change.path_bytes.as_deref().unwrap_or(change.path.as_bytes()))
}
