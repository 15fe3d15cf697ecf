//! Sends a folder to a hub.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use cavvy_snapshot::patterns::{Outside, PatternBase};
use cavvy_snapshot::{FolderOwner, Options, Packed, RemoteStore};
use tokio::time::{Instant, sleep};

use crate::error::UNREACHABLE_LIMIT;
use crate::fleet::hub_error;
use crate::v1::chunks_client::ChunksClient;
use crate::v1::{self, Reason};
use crate::{Client, Error};

pub use cavvy_snapshot::Progress as UploadProgress;

const RETRY_PAUSE: Duration = Duration::from_millis(500);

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
    /// The secrets that were left out, though git does not ignore them.
    pub withheld: Vec<PathBuf>,
}

impl Client {
    /// Sends what the hub lacks of a folder, except `.git`, ignored files, secrets, and what the
    /// patterns in `hide` match. An unreachable hub is tried again for a minute.
    pub async fn upload(
        &self,
        folder: &Path,
        hide: &[String],
        report: impl FnMut(UploadProgress) + Send,
    ) -> Result<Uploaded, Error> {
        self.upload_showing(folder, hide, &[], report).await
    }

    /// Like [`upload`](Self::upload), but sends the secrets that the patterns in `show` match.
    pub async fn upload_showing(
        &self,
        folder: &Path,
        hide: &[String],
        show: &[String],
        mut report: impl FnMut(UploadProgress) + Send,
    ) -> Result<Uploaded, Error> {
        let refuse = |why: &str| Error::Invalid(format!("cannot upload {folder:?}: {why}"));
        let folder = tokio::fs::canonicalize(folder).await;
        let folder = folder.map_err(|cause| refuse(&cause.to_string()))?;
        let workdir = folder.to_str().ok_or_else(|| refuse("its name is not UTF-8"))?.to_owned();
        if holds_home(&folder) {
            return Err(refuse("it holds your whole home folder; name a project's folder"));
        }
        let options = Options {
            origin: FolderOwner::User,
            hide: upload_patterns(&folder, hide)?,
            show: upload_patterns(&folder, show)?,
            excludes: global_ignore_file(&folder).await.map_err(|why| refuse(&why))?,
            ..Options::default()
        };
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
                Ok(Packed { tree, progress, skipped, withheld, .. }) => {
                    let tree = tree.to_string();
                    return Ok(Uploaded { tree, workdir, progress, skipped, withheld });
                }
                Err(error) => {
                    let deadline = *deadline.get_or_insert(Instant::now() + UNREACHABLE_LIMIT);
                    if !error.is_transient() || Instant::now() >= deadline {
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
        probe.map_err(hub_error)?;
        cavvy_snapshot::pack(folder, options, &self.chunks(), report).await.map_err(snapshot_error)
    }

    pub(crate) fn chunks(&self) -> RemoteStore {
        RemoteStore::new(ChunksClient::new(self.transport()))
    }
}

/// Patterns as paths from a folder that is uploaded. A runner cannot tell where `~/` or a link of
/// this machine leads, so a session's settings need them in this form.
pub fn upload_patterns(folder: &Path, patterns: &[String]) -> Result<Vec<String>, Error> {
    let workdir = folder.canonicalize().unwrap_or_else(|_| folder.into());
    let home = cavvy_proto::paths::home();
    let base = PatternBase { workdir: &workdir, alias: None, home: home.as_deref() };
    base.resolve(patterns, Outside::Refuse).map_err(|error| Error::Invalid(error.to_string()))
}

/// The text of the file that `core.excludesFile` names for a folder, or else of git's default one.
async fn global_ignore_file(folder: &Path) -> Result<Vec<u8>, String> {
    let mut git = std::process::Command::new("git");
    git.args(["config", "--null", "--path", "--get", "core.excludesFile"]);
    git.current_dir(folder).stdin(Stdio::null());
    let asked = tokio::task::spawn_blocking(move || git.output()).await;
    let named = match asked.map_err(|cause| cause.to_string())? {
        Ok(output) if output.status.success() => {
            let name = output.stdout.strip_suffix(&[0]).unwrap_or(&output.stdout);
            Some(folder.join(OsStr::from_bytes(name)))
        }
        Ok(output) if output.status.code() != Some(1) => {
            let said = String::from_utf8_lossy(&output.stderr);
            return Err(format!("git cannot tell what it ignores: {}", said.trim()));
        }
        // The key is not set, or there is no git.
        Ok(_) | Err(_) => None,
    };
    let settings = cavvy_proto::variable("XDG_CONFIG_HOME").map(PathBuf::from);
    let settings = settings.or_else(|| Some(cavvy_proto::paths::home()?.join(".config")));
    let file = named.or(settings.map(|folder| folder.join("git/ignore")));
    match file.filter(|file| file.is_file()) {
        Some(file) => tokio::fs::read(&file)
            .await
            .map_err(|cause| format!("cannot read the global ignore file {file:?}: {cause}")),
        None => Ok(Vec::new()),
    }
}

/// Whether a canonical path is the user's home folder, or above it.
pub fn holds_home(folder: &Path) -> bool {
    let home = cavvy_proto::paths::home().and_then(|home| home.canonicalize().ok());
    home.unwrap_or_else(|| "/".into()).starts_with(folder)
}

pub(crate) fn snapshot_error(error: cavvy_snapshot::Error) -> Error {
    match hub_error(error.into()) {
        Error::Refused(refusal) if refusal.reason == Reason::StorageFailed => {
            Error::Folder(refusal.message)
        }
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use cavvy_snapshot::Name;
    use tonic::Status;

    use super::*;
    use crate::fixture::{FakeDaemon, Fault, Faults, Outage};

    /// Uploads one file to a hub that has every chunk, whenever `check` lets it answer.
    async fn upload(
        check: impl Fn(&[Vec<u8>]) -> Result<(), Status> + Send + Sync + 'static,
    ) -> Result<Uploaded, Error> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("file"), "text").unwrap();
        let answer = move |asked: v1::ChunkNames| check(&asked.names).map(|()| vec![Ok(())]);
        FakeDaemon::start(answer).await.client.upload(folder.path(), &[], |_| {}).await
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
            let passing = upload(move |_| outage.check()).await.err().map(|it| it.is_transient());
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
