//! Reads one file as a session has it.

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use cavvy_beneath as beneath;
use cavvy_proto::v1::{FileChunk, ReadFileRequest};
use futures_util::{Stream, StreamExt, TryStreamExt};
use rustix::io::Errno;
use tokio_util::io::ReaderStream;

use super::Sessions;
use crate::blocking::blocking;
use crate::journal::Record;
use crate::plan::{Plan, workdir};
use crate::request::backend::Items;
use crate::request::{Caller, Reason, Refusal};
use crate::runtime::Protections;

const PIECE_BYTES: usize = 256 << 10;

impl Sessions {
    pub(super) async fn read(
        &self,
        caller: Caller,
        ReadFileRequest { session, path }: ReadFileRequest,
    ) -> Result<Items<FileChunk>, Refusal> {
        let record = self.readable_record(&caller, &session).await?;
        let given = beneath::paths::as_path(&path);
        let names = given.components().filter(|part| *part != Component::CurDir);
        let path: PathBuf = names.collect();
        let shown = crate::text::sample(&given.to_string_lossy());
        if !path.components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(Refusal::invalid(format!(
                "{shown} is not in the workdir; give a path from there"
            )));
        }
        let plan = Plan::for_reading(self.planner(), &record).await?;
        let protections = Protections::inspect(self.launcher(), &record.id, &plan.launch).await?;
        let stage = record.is_staged().then(|| self.data().stage(&record)).transpose()?;
        let opened = blocking(move || {
            let on_host = Path::new(&record.workdir).join(&path);
            // git's own files are shown to a sandbox only without their logins.
            if protections.hides(&path)
                || protections.git.replaced.keys().any(|file| on_host.starts_with(file))
                || path.iter().any(|name| name.eq_ignore_ascii_case(".git"))
                || crate::dir_tree::any_holds(&plan.config.hidden, &on_host)
            {
                return Err(Errno::PERM);
            }
            let path = path.as_os_str().as_bytes();
            match stage {
                Some(stage) => stage.open(path),
                None => Ok(beneath::open_file(beneath::reach_root(&protections.workdir)?, path)?.0),
            }
        });
        let file = opened.await.map_err(|errno| {
            let (reason, why) = match errno {
                Errno::PERM => {
                    (Reason::Denied, "it is hidden from the session, or is git's own".into())
                }
                Errno::NOENT | Errno::NOTDIR => {
                    (Reason::FileNotFound, "the session has no such file".into())
                }
                Errno::LOOP => {
                    (Reason::InvalidRequest, "its path has a symbolic link; name the target".into())
                }
                Errno::INVAL => (Reason::InvalidRequest, "it is not a regular file".into()),
                other => (Reason::InvalidRequest, other.to_string()),
            };
            Refusal::new(reason, format!("cannot read {shown}: {why}"))
        })?;
        Ok(pieces(file.into()).map_ok(|data| FileChunk { data }).boxed())
    }

    /// A session's record, if the caller may still use its workdir.
    pub(super) async fn readable_record(
        &self,
        caller: &Caller,
        id: &str,
    ) -> Result<Record, Refusal> {
        self.refresh().await?;
        // Loading it ends a turn that a crash has left.
        self.handle(id).await?;
        let (config, record) = (self.config(), self.record(id).await?);
        if !workdir::is_copy(&config, &record) {
            workdir::admit(config, caller, &record.workdir).await?;
        }
        Ok(record)
    }
}

pub(super) fn pieces(file: tokio::fs::File) -> impl Stream<Item = Result<Vec<u8>, Refusal>> {
    ReaderStream::with_capacity(file, PIECE_BYTES).map_ok(Vec::from).map_err(Refusal::storage)
}
