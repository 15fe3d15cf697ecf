//! Applies an uploaded session's changes to a folder on this machine, and undoes such applies.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cavvy_snapshot::{ApplyTarget, ChosenPaths, Force, LedgerDir, Name, Plan, Step};
use tokio_util::sync::CancellationToken;

use crate::fleet::hub_error;
use crate::upload::snapshot_error;
use crate::v1::{self, ChangeKind, Done, FileChange, PlannedChange, Reason, Session, StopReason};
use crate::{Client, Error, Turn};

/// How many conflicts a refusal names.
const NAMED_CONFLICTS: usize = 20;

/// The changes of an uploaded session, or the undo of them, compared with a folder. Nothing has
/// been touched until it is run.
pub struct LocalApply {
    client: Client,
    /// Tells the hub which tree the folder now has. Absent if the hub's record is not to change.
    mark: Option<v1::MarkAppliedRequest>,
    plan: Plan,
    is_undo: bool,
    left_out: Vec<String>,
    /// What a refusal for conflicts ends with.
    advice: String,
}

impl Client {
    /// Plans to write to `folder` what an uploaded session's finished turns have changed since the
    /// upload or the last apply, and what was applied and has been reverted. An apply to another
    /// folder than the session's own does not count as one.
    ///
    /// The session's own `workdir` comes from the hub, which may lie. Check it before passing it as
    /// `folder`.
    pub async fn plan_local_apply(
        &self,
        session: &Session,
        folder: &Path,
    ) -> Result<LocalApply, Error> {
        self.plan_local_apply_of(session, folder, &[]).await
    }

    /// As [`Self::plan_local_apply`], but for these files and folders alone, unless there are none.
    /// Their paths are from `folder`. The other changes stay unapplied.
    pub async fn plan_local_apply_of(
        &self,
        session: &Session,
        folder: &Path,
        paths: &[Vec<u8>],
    ) -> Result<LocalApply, Error> {
        let chosen = ChosenPaths::new(paths).map_err(|error| snapshot_error(error.into()))?;
        let Some(v1::Upload { base, tree, left_out, .. }) = &session.upload else {
            return Err(not_uploaded(session));
        };
        let own = Path::new(session.options.as_ref().map_or("", |options| &options.workdir));
        let is_own = tokio::fs::canonicalize(folder).await.is_ok_and(|real| real == own);
        let nowhere =
            "there is no place to keep what an apply replaces; set HOME or XDG_STATE_HOME";
        let kept = ledger_dir(&session.id).ok_or_else(|| Error::Folder(nowhere.into()))?;
        let moment = (session.turns, session.last_seq);
        let target = ApplyTarget { folder, is_own, kept: &kept, moment };
        let trees = [name(base)?, name(tree)?];
        let plan = cavvy_snapshot::plan_apply_of(&self.chunks(), trees, target, &chosen).await;
        let plan = plan.map_err(snapshot_error)?;
        let has_agent = session.options.as_ref().is_some_and(|it| it.harness != "command");
        Ok(LocalApply {
            client: self.clone(),
            mark: plan.trees().map(|(_, after)| mark(session, after.to_string())),
            plan,
            advice: if is_own {
                cavvy_proto::status::rebase_advice(&session.id, has_agent)
            } else {
                String::new()
            },
            is_undo: false,
            left_out: left_out.clone(),
        })
    }

    /// Merges what has changed in `folder`, which must be the one that was uploaded, into the files
    /// that the session has changed too. That is a turn, and this waits for its end. It uploads the
    /// folder again, by the session's rules, and the agent's next turn is told of the conflicts.
    ///
    /// The answer's `skipped` has the files that stay conflicts, since they could not be sent.
    pub async fn rebase_upload(&self, session: &Session, folder: &Path) -> Result<Done, Error> {
        let apply = self.plan_local_apply(session, folder).await?;
        let Some((base, _)) = apply.plan.trees() else {
            return Err(Error::Invalid(format!("{folder:?} is not the folder that was uploaded")));
        };
        let (options, chunks) = (session.options.clone().unwrap_or_default(), self.chunks());
        let current = self.upload_showing(folder, &options.hide, &options.show, |_| {}).await?;
        let trees = [base, name(&current.tree)?];
        let rebase = cavvy_snapshot::plan_rebase(&chunks, trees, &apply.plan).await;
        let mut rebase = rebase.map_err(snapshot_error)?;
        let (files, skipped) = (std::mem::take(&mut rebase.files), names(&rebase.left));
        let paths: Vec<_> = files.iter().map(|file| file.path.clone()).collect();
        let base = rebase.base(&chunks, &paths).await.map_err(snapshot_error)?;
        let request = v1::RebaseRequest { session: session.id.clone(), files };
        let done = Turn::accepted(self, self.api().rebase(request).await?, None)?.finish().await?;
        // With the new base, a tree from before the merge would take the user's changes back.
        let is_saved = self.session(&session.id).await?.upload.is_some_and(|it| !it.unsaved);
        if let Some(base) = base.filter(|_| is_saved && done.stop_reason() == StopReason::Done) {
            self.fleet().mark_applied(mark(session, base.to_string())).await.map_err(hub_error)?;
        }
        Ok(Done { skipped, ..done })
    }

    /// Plans to take back an apply of an uploaded session on this machine, or the undo of one.
    /// Those that changed something are numbered together, from 1.
    ///
    /// Without a `number` it is the last. There is then no plan if there is none, if a turn has
    /// come since, or if a session of several turns has had its apply undone: that is for
    /// [`Self::undo`].
    pub async fn plan_local_undo(
        &self,
        session: &Session,
        number: Option<u32>,
    ) -> Result<Option<LocalApply>, Error> {
        let (Some(upload), Some(kept)) = (&session.upload, ledger_dir(&session.id)) else {
            return number.map_or(Ok(None), |_| Err(not_uploaded(session)));
        };
        let plan =
            cavvy_snapshot::plan_undo(&kept, number, (session.turns, session.last_seq)).await;
        let Some(plan) = plan.map_err(snapshot_error)? else { return Ok(None) };
        let base = plan.base_after(&self.chunks(), name(&upload.base)?).await;
        let base = match base.map_err(snapshot_error) {
            // The hub has dropped the earlier tree. The next apply uses this machine's own record.
            Err(Error::Refused(it)) if it.reason == Reason::ChunkNotFound => None,
            base => base?,
        };
        Ok(Some(LocalApply {
            client: self.clone(),
            mark: base.map(|base| mark(session, base.to_string())),
            plan,
            is_undo: true,
            left_out: Vec::new(),
            advice: String::new(),
        }))
    }
}

impl LocalApply {
    /// What it would do, sorted by path.
    pub fn changes(&self) -> impl Iterator<Item = PlannedChange> {
        self.plan.steps().iter().map(|step| PlannedChange {
            path: step.path.to_string_lossy().into(),
            kind: kind(step).into(),
            conflict: step.conflict.clone().unwrap_or_default(),
            unrestorable: step.unrestorable,
            left_out: false,
            merged: step.is_merged,
            hunks: step.hunks.clone(),
        })
    }

    /// The canonical path of the folder that it writes to.
    pub fn folder(&self) -> &Path {
        self.plan.folder()
    }

    /// Writes the changes, and keeps what they replace for [`Client::plan_local_undo`]. A conflict,
    /// or a file that cannot be kept or written, is refused as `Conflict` with nothing touched,
    /// unless `force` overwrites the first and leaves the second.
    ///
    /// The answer has `text`, `files` without diffs, in `skipped` what stays on the runner, in
    /// `outside` the applied files that stay as the user has made them since, and in `unrestorable`
    /// the paths that could not be written. If there are any of those, or the future is dropped,
    /// another run goes on from there.
    pub async fn run(self, force: bool) -> Result<Done, Error> {
        Ok(self.run_numbered(force).await?.0)
    }

    /// As [`Self::run`], with the number under which it can be undone if it changed anything.
    pub async fn run_numbered(self, force: bool) -> Result<(Done, Option<u32>), Error> {
        let (steps, folder) = (self.plan.steps().to_vec(), self.folder().to_owned());
        if !force {
            refuse_conflicts(&steps, &self.advice)?;
        }
        let merged = match steps.iter().filter(|step| step.is_merged).count() {
            0 => String::new(),
            count => format!(" ({count} merged)"),
        };
        let outside = names(self.plan.edited());
        let dropped = CancellationToken::new();
        let _guard = dropped.clone().drop_guard();
        let force = if force { Force::Yes } else { Force::No };
        // A task of its own holds the lock until the last file is written and on record.
        let run = tokio::spawn(self.plan.run(force, move || dropped.is_cancelled()));
        let (restored, number) = run.await.map_err(join_error)?.map_err(snapshot_error)?;
        let left = restored.left;
        if let Some(mark) = self.mark.filter(|_| left.is_empty()) {
            match self.client.fleet().mark_applied(mark).await.map_err(hub_error) {
                // The hub has dropped the earlier tree. The next apply uses this machine's own
                // record.
                Err(Error::Refused(it)) if self.is_undo && it.reason == Reason::ChunkNotFound => {}
                marked => _ = marked?,
            }
        }
        let unrestorable = names(&left);
        let written = move || {
            let steps = steps.iter().filter(|step| {
                left.binary_search_by(|it| bytes(it).cmp(bytes(&step.path))).is_err()
            });
            Vec::from_iter(steps.map(|step| change(&folder, step)))
        };
        let files = tokio::task::spawn_blocking(written).await.map_err(join_error)?;
        let noun = if files.len() == 1 { "file was" } else { "files were" };
        let verb = if self.is_undo { "restored" } else { "applied" };
        let done = Done {
            stop_reason: StopReason::Done.into(),
            text: format!("{} {noun} {verb}{merged}", files.len()),
            files,
            unrestorable,
            outside,
            skipped: self.left_out,
            ..Done::default()
        };
        Ok((done, number))
    }
}

impl std::fmt::Debug for LocalApply {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("LocalApply").field("folder", &self.folder()).finish_non_exhaustive()
    }
}

/// Removes what this machine has kept for a session that is gone.
pub(crate) async fn forget(session: &str) -> Result<(), Error> {
    let (Some(records), Some(kept)) = (cavvy_proto::paths::upload_records(), ledger_dir(session))
    else {
        return Ok(());
    };
    // This is the link that records which folder was uploaded.
    tokio::fs::remove_file(records.join(session)).await.ok();
    kept.remove().await.map_err(snapshot_error)
}

fn ledger_dir(session: &str) -> Option<LedgerDir> {
    LedgerDir::of(&cavvy_proto::paths::upload_records()?, session)
}

fn name(tree: &str) -> Result<Name, Error> {
    tree.parse::<Name>().map_err(|error| Error::Protocol(error.to_string()))
}

fn mark(session: &Session, tree: String) -> v1::MarkAppliedRequest {
    v1::MarkAppliedRequest { session: session.id.clone(), tree }
}

fn not_uploaded(session: &Session) -> Error {
    Error::Invalid(format!("session {} has no uploaded workdir", session.id))
}

fn join_error(error: tokio::task::JoinError) -> Error {
    Error::Folder(io::Error::from(error).to_string())
}

fn names(paths: &[PathBuf]) -> Vec<String> {
    paths.iter().map(|path| path.to_string_lossy().into()).collect()
}

fn refuse_conflicts(steps: &[Step], advice: &str) -> Result<(), Error> {
    let line = |step: &Step| {
        let lost = step.unrestorable.then_some("It cannot be written, or was not kept.");
        Some(format!("\n  {:?}: {}", step.path, step.conflict.as_deref().or(lost)?))
    };
    let mut lines = steps.iter().filter_map(line);
    let mut list: String = lines.by_ref().take(NAMED_CONFLICTS).collect();
    if list.is_empty() {
        return Ok(());
    }
    if let more @ 1.. = lines.count() {
        list += &format!("\n  and {more} more");
    }
    let why = if steps.iter().any(|step| step.unrestorable) {
        "because some files would have to be left as they are; --force does the rest"
    } else {
        "because of conflicts; --force goes ahead anyway"
    };
    let can_resolve = steps.iter().any(|step| step.conflict.is_some() && !step.unrestorable);
    let (hunks, advice) =
        (cavvy_snapshot::first_hunks(steps), if can_resolve { advice } else { "" });
    let message = format!("nothing was touched, {why}:{list}{hunks}{advice}");
    Err(cavvy_proto::status::refusal(Reason::Conflict, message, Default::default()).into())
}

fn change(folder: &Path, step: &Step) -> FileChange {
    let status = folder.join(&step.path).symlink_metadata().ok();
    let status = status.filter(|_| step.kind != cavvy_snapshot::ChangeKind::Deleted);
    FileChange {
        path: step.path.to_string_lossy().into(),
        path_bytes: step.path.to_str().is_none().then(|| bytes(&step.path).to_vec()),
        kind: kind(step).into(),
        mode: status.as_ref().map_or(0, MetadataExt::mode),
        size: status.map_or(0, |status| status.len()),
        ..Default::default()
    }
}

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

fn kind(step: &Step) -> ChangeKind {
    use cavvy_snapshot::ChangeKind as Local;
    match step.kind {
        Local::Created => ChangeKind::Created,
        Local::Deleted => ChangeKind::Deleted,
        Local::Modified | Local::Renamed { .. } => ChangeKind::Modified,
    }
}
