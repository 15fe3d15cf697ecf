//! Sends a folder to a hub, and brings a session's changes back to it.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cavvy_tree::{Force, Kind, Name, Options, Origin, Packed, Plan, Remote, Step};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::events::UNREACHABLE_LIMIT;
use crate::fleet::of_hub;
use crate::v1::chunks_client::ChunksClient;
use crate::v1::{self, ChangeKind, Done, FileChange, PlannedChange, Reason, Session, StopReason};
use crate::{Client, Error};

pub use cavvy_tree::Progress as UploadProgress;

const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// How many conflicts a refusal names.
const NAMED_CONFLICTS: usize = 20;

/// A folder that a hub now has. It is kept for at least 12 hours, and while a session uses it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Uploaded {
    /// For `SessionOptions::upload`.
    pub tree: String,
    /// For `SessionOptions::workdir`: the folder's canonical path.
    pub workdir: String,
    /// How much there was, and how much had to be sent.
    pub progress: UploadProgress,
    /// What was left out because it is unreadable, or neither a file, a link nor a folder.
    pub skipped: Vec<PathBuf>,
}

/// The changes of an uploaded session, fetched and compared with a folder. Nothing has been
/// touched until it is run.
pub struct LocalApply {
    client: Client,
    folder: PathBuf,
    /// Absent for another folder than the session's own.
    mark: Option<v1::MarkAppliedRequest>,
    plan: Plan,
}

impl Client {
    /// Sends what the hub lacks of a folder, but for `.git`, what is ignored, and what the
    /// patterns in `hide` match. If the hub is away, it is tried again for a minute.
    pub async fn upload(
        &self,
        folder: &Path,
        hide: &[String],
        mut report: impl FnMut(UploadProgress) + Send,
    ) -> Result<Uploaded, Error> {
        let refuse = |why: &str| Error::Invalid(format!("cannot upload {folder:?}: {why}"));
        let folder = tokio::fs::canonicalize(folder).await;
        let folder = folder.map_err(|cause| refuse(&cause.to_string()))?;
        let workdir = folder.to_str().ok_or_else(|| refuse("its name is not UTF-8"))?.to_owned();
        if holds_home(&folder) {
            return Err(refuse("it holds your whole home folder; name a project's folder"));
        }
        let options = Options { origin: Origin::User, hide: hide.to_vec(), ..Options::default() };
        let (mut deadline, mut furthest) = (None, 0);
        loop {
            // A break after the upload has come further than before begins a new outage.
            let mut report = |progress: UploadProgress| {
                if progress.done > furthest {
                    (deadline, furthest) = (None, progress.done);
                }
                report(progress);
            };
            match self.upload_once(&folder, &options, &mut report).await {
                Ok(Packed { tree, progress, skipped }) => {
                    return Ok(Uploaded { tree: tree.to_string(), workdir, progress, skipped });
                }
                Err(error) => {
                    let deadline = *deadline.get_or_insert(Instant::now() + UNREACHABLE_LIMIT);
                    if !error.may_pass() || Instant::now() >= deadline {
                        return Err(error);
                    }
                }
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn upload_once(
        &self,
        folder: &Path,
        options: &Options,
        report: &mut (dyn FnMut(UploadProgress) + Send),
    ) -> Result<Packed, Error> {
        // A daemon that is no hub says so before anything is read.
        let probe = ChunksClient::new(self.transport()).missing(v1::ChunkNames::default()).await;
        probe.map_err(of_hub)?;
        cavvy_tree::pack(folder, options, &self.chunks(), report).await.map_err(of_tree)
    }

    /// Plans to write to `folder` what an uploaded session's finished turns have changed since the
    /// upload or the last apply. An apply to another folder than the session's own does not count
    /// as one.
    ///
    /// The session's own `workdir` is only the hub's word. Do not pass it on unchecked.
    pub async fn plan_local_apply(
        &self,
        session: &Session,
        folder: &Path,
    ) -> Result<LocalApply, Error> {
        let Some(v1::Upload { base, tree, .. }) = &session.upload else {
            return Err(Error::Invalid(format!("session {} has no uploaded workdir", session.id)));
        };
        let name = |text: &str| text.parse::<Name>().map_err(|it| Error::Protocol(it.to_string()));
        let plan = cavvy_tree::plan_apply(&self.chunks(), name(base)?, name(tree)?, folder).await;
        let own = Path::new(session.options.as_ref().map_or("", |options| &options.workdir));
        let is_own = tokio::fs::canonicalize(folder).await.is_ok_and(|real| real == own);
        let mark = is_own
            .then(|| v1::MarkAppliedRequest { session: session.id.clone(), tree: tree.clone() });
        Ok(LocalApply {
            client: self.clone(),
            folder: folder.into(),
            mark,
            plan: plan.map_err(of_tree)?,
        })
    }

    fn chunks(&self) -> Remote {
        Remote::new(ChunksClient::new(self.transport()))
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
        })
    }

    /// Writes the changes. A conflict is refused as `Conflict` with nothing
    /// touched, unless `force` overwrites the folder's own changes, of which no copy is kept.
    ///
    /// The answer has `text`, `files` without diffs, and in `unrestorable` the paths that could
    /// not be written. If there are any, or the future is dropped, another apply goes on from there.
    pub async fn run(self, force: bool) -> Result<Done, Error> {
        let steps = self.plan.steps().to_vec();
        if !force {
            refuse_conflicts(&steps)?;
        }
        let dropped = CancellationToken::new();
        let _guard = dropped.clone().drop_guard();
        let force = if force { Force::Yes } else { Force::No };
        let left =
            self.plan.run(force, move || dropped.is_cancelled()).await.map_err(of_tree)?.left;
        if let Some(mark) = self.mark.filter(|_| left.is_empty()) {
            self.client.fleet().mark_applied(mark).await.map_err(of_hub)?;
        }
        let unrestorable = left.iter().map(|path| path.to_string_lossy().into()).collect();
        let written = move || {
            let steps = steps.iter().filter(|step| {
                left.binary_search_by(|it| bytes(it).cmp(bytes(&step.path))).is_err()
            });
            Vec::from_iter(steps.map(|step| change(&self.folder, step)))
        };
        let files = tokio::task::spawn_blocking(written).await;
        let files = files.map_err(|error| Error::Folder(io::Error::from(error).to_string()))?;
        let noun = if files.len() == 1 { "file was" } else { "files were" };
        let text = format!("{} {noun} applied", files.len());
        Ok(Done {
            stop_reason: StopReason::Done.into(),
            text,
            files,
            unrestorable,
            ..Done::default()
        })
    }
}

impl std::fmt::Debug for LocalApply {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("LocalApply").field("folder", &self.folder).finish_non_exhaustive()
    }
}

/// Whether a canonical path is the user's home folder, or above it.
pub fn holds_home(folder: &Path) -> bool {
    let home = cavvy_proto::paths::home().and_then(|home| home.canonicalize().ok());
    home.unwrap_or_else(|| "/".into()).starts_with(folder)
}

fn refuse_conflicts(steps: &[Step]) -> Result<(), Error> {
    let line = |step: &Step| Some(format!("\n  {:?}: {}", step.path, step.conflict.as_ref()?));
    let mut lines = steps.iter().filter_map(line);
    let mut list: String = lines.by_ref().take(NAMED_CONFLICTS).collect();
    if list.is_empty() {
        return Ok(());
    }
    if let more @ 1.. = lines.count() {
        list += &format!("\n  and {more} more");
    }
    let message =
        format!("nothing was touched, because of conflicts; --force goes ahead anyway:{list}");
    Err(cavvy_proto::status::refusal(Reason::Conflict, message, Default::default()).into())
}

fn change(folder: &Path, step: &Step) -> FileChange {
    let status = folder.join(&step.path).symlink_metadata().ok();
    let status = status.filter(|_| step.kind != Kind::Deleted);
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
    match step.kind {
        Kind::Created => ChangeKind::Created,
        Kind::Deleted => ChangeKind::Deleted,
        Kind::Modified | Kind::Renamed { .. } => ChangeKind::Modified,
    }
}

fn of_tree(error: cavvy_tree::Error) -> Error {
    match of_hub(error.into()) {
        Error::Refused(refusal) if refusal.reason == Reason::StorageFailed => {
            Error::Folder(refusal.message)
        }
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use tonic::Status;

    use super::*;
    use crate::fixture::{Fake, Fault, Faults, Outage};

    /// Uploads one file to a hub that has every chunk, whenever `check` lets it answer.
    async fn upload(
        check: impl Fn(&[Vec<u8>]) -> Result<(), Status> + Send + Sync + 'static,
    ) -> Result<Uploaded, Error> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("file"), "text").unwrap();
        let answer = move |asked: v1::ChunkNames| check(&asked.names).map(|()| vec![Ok(())]);
        Fake::start(answer).await.client.upload(folder.path(), &[], |_| {}).await
    }

    #[tokio::test(start_paused = true)]
    async fn an_upload_is_tried_again_for_a_minute() {
        let cases: [(Faults, bool); 4] = [
            (&[(Fault::Broken, 58)], true),
            (&[(Fault::Broken, 62)], false),
            (&[(Fault::Unreachable, 58)], true),
            (&[(Fault::Unreachable, 62)], false),
        ];
        for (faults, is_outlasted) in cases {
            let outage = Outage::of(faults);
            let passing = upload(move |_| outage.check()).await.err().map(|it| it.may_pass());
            assert_eq!(passing, (!is_outlasted).then_some(true), "{faults:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_minute_begins_anew_when_the_upload_has_come_further() {
        let cases: [(Faults, bool); 2] =
            [(&[(Fault::Broken, 98)], true), (&[(Fault::Broken, 108)], false)];
        for (faults, is_outlasted) in cases {
            let (first, second) = (Outage::of(&[(Fault::Broken, 40)]), Outage::of(faults));
            // Between the two, the hub answers for the file and not for the tree that lists it.
            let is_file = |name: &Vec<u8>| name == Name::of(b"text").as_bytes();
            let check = move |names: &[Vec<u8>]| {
                if names.iter().all(is_file) { first.check() } else { second.check() }
            };
            assert_eq!(upload(check).await.is_ok(), is_outlasted, "{faults:?}");
        }
    }
}
