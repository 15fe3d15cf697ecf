//! The calls that show file changes, take them back and put staged ones in place.

use std::path::Path;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};

use crate::v1::{self, FileChange, PlannedChange, Reason, preview_request};
use crate::{Client, Error, Turn};

impl Client {
    /// Streams the net changes of one finished turn, sorted by path. With `None` they are those
    /// of the whole session or, if it is staged, those that wait for [`Self::apply`].
    pub async fn diff(
        &self,
        session: &str,
        turn: Option<u32>,
    ) -> Result<BoxStream<'static, Result<FileChange, Error>>, Error> {
        let (session, turn) = (session.to_owned(), turn.unwrap_or(0));
        self.diff_with(v1::DiffRequest { session, turn, ..Default::default() }).await
    }

    /// As [`Self::diff`], with all the options of the call, such as a whole patch for `git apply`.
    /// That of an uploaded session needs the [`repository_of`] the uploaded folder.
    pub async fn diff_with(
        &self,
        request: v1::DiffRequest,
    ) -> Result<BoxStream<'static, Result<FileChange, Error>>, Error> {
        self.check_takes_paths(&request.session, &request.paths).await?;
        Ok(self.api().diff(request).await?.into_inner().err_into().boxed())
    }

    /// Streams a file as a session has it, in its stage if it has one. The path is from its workdir.
    pub async fn read_file(
        &self,
        session: &str,
        path: &Path,
    ) -> Result<BoxStream<'static, Result<Vec<u8>, Error>>, Error> {
        let path = path.as_os_str().as_encoded_bytes().to_vec();
        let request = v1::ReadFileRequest { session: session.to_owned(), path };
        Ok(self
            .api()
            .read_file(request)
            .await?
            .into_inner()
            .map_ok(|it| it.data)
            .err_into()
            .boxed())
    }

    /// Takes a turn's changes back, as a turn of its own. If files have changed again since, it
    /// is refused as `Conflict` unless it is forced.
    ///
    /// For an uploaded session it changes the copy. [`Self::plan_local_undo`] takes back an apply.
    pub async fn undo(&self, request: v1::UndoRequest) -> Result<Turn, Error> {
        Turn::accepted(self, self.api().undo(request).await?, None)
    }

    /// Writes a staged session's changes to its workdir, as a turn like [`Self::undo`].
    pub async fn apply(&self, request: v1::ApplyRequest) -> Result<Turn, Error> {
        self.check_takes_paths(&request.session, &request.paths).await?;
        Turn::accepted(self, self.api().apply(request).await?, None)
    }

    /// Drops a staged session's changes, as a turn like [`Self::undo`].
    pub async fn discard(&self, session: &str) -> Result<Turn, Error> {
        let request = v1::DiscardRequest { session: session.to_owned() };
        Turn::accepted(self, self.api().discard(request).await?, None)
    }

    /// Takes the files and the conversation back to the end of a turn, as a turn like
    /// [`Self::undo`]. A rewind to a later turn brings that one back.
    pub async fn rewind(&self, request: v1::RewindRequest) -> Result<Turn, Error> {
        Turn::accepted(self, self.api().rewind(request).await?, None)
    }

    /// Merges the workdir's changes into a staged session's files, as a turn like [`Self::undo`].
    /// The agent's next turn is told of the conflicts. See also [`Self::rebase_upload`].
    pub async fn rebase(&self, session: &str) -> Result<Turn, Error> {
        let request = v1::RebaseRequest { session: session.to_owned(), files: Vec::new() };
        Turn::accepted(self, self.api().rebase(request).await?, None)
    }

    /// Streams what an undo, a rewind or an apply would do, sorted by path, and changes nothing.
    pub async fn preview(
        &self,
        request: preview_request::Request,
    ) -> Result<BoxStream<'static, Result<PlannedChange, Error>>, Error> {
        if let preview_request::Request::Apply(apply) = &request {
            self.check_takes_paths(&apply.session, &apply.paths).await?;
        }
        let request = v1::PreviewRequest { request: Some(request) };
        Ok(self.api().preview(request).await?.into_inner().err_into().boxed())
    }

    /// An older daemon, hub or runner would ignore `paths` and act on everything. It gives itself
    /// away by accepting an absolute one.
    async fn check_takes_paths(&self, session: &str, paths: &[Vec<u8>]) -> Result<(), Error> {
        if paths.is_empty() {
            return Ok(());
        }
        let probe = v1::DiffRequest {
            session: session.into(),
            paths: vec![b"/".into()],
            ..Default::default()
        };
        match self.api().diff(probe).await.map_err(Error::from) {
            Err(Error::Refused(it)) if it.reason == Reason::InvalidRequest => Ok(()),
            Err(error) => Err(error),
            Ok(_) => Err(Error::Invalid(
                "nothing was touched, because the session's daemon is too old to take paths; restart it, or upgrade the hub and its runners".into(),
            )),
        }
    }
}

/// What a patch depends on in the git repository that holds a canonical path. It may block.
pub fn repository_of(folder: &Path) -> v1::PatchRepository {
    let cavvy_snapshot::RepositoryLayout { prefix, sha256 } =
        cavvy_snapshot::RepositoryLayout::of(folder);
    v1::PatchRepository { prefix, sha256 }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::FakeDaemon;

    #[tokio::test]
    async fn paths_are_not_sent_to_a_daemon_that_ignores_them() {
        let old = FakeDaemon::start(|(): ()| Ok(vec![Ok(FileChange::default())])).await;
        let apply = v1::ApplyRequest { paths: vec![b"a".into()], ..Default::default() };
        let diff = v1::DiffRequest { paths: apply.paths.clone(), ..Default::default() };
        let errors = [
            old.client.diff_with(diff).await.err(),
            old.client.preview(preview_request::Request::Apply(apply.clone())).await.err(),
            old.client.apply(apply).await.err(),
        ];
        for error in errors {
            assert!(error.unwrap().to_string().contains("too old to take paths"));
        }
        assert!(old.client.diff("a", None).await.is_ok());
    }
}
