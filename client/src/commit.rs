//! Turns a session's changes into a commit on a branch.

use std::path::Path;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::oneshot;

use crate::turn::with_caller;
use crate::v1::commit_changes_request::Kind as Brought;
use crate::v1::commit_response::Kind;
use crate::v1::{self, CommitRequest, Committed, SessionOptions};
use crate::{Client, Error, TurnOptions};

/// A commit that has been made.
#[non_exhaustive]
pub struct Commit {
    /// Its id, its branch, and what it lacks.
    pub committed: Committed,
    /// The bytes of the git bundle. It is empty unless the request asked for one.
    pub bundle: BoxStream<'static, Result<Vec<u8>, Error>>,
}

impl Client {
    /// Commits a session's changes on a branch of its repository. An uploaded session takes
    /// [`Self::commit_upload`].
    ///
    /// Unless the request has a `caller`, it carries this process's PATH and the secrets' values.
    pub async fn commit(&self, request: CommitRequest) -> Result<Commit, Error> {
        let settings = SessionOptions { secrets: request.secrets.clone(), ..Default::default() };
        let options = request
            .caller
            .clone()
            .into_iter()
            .fold(TurnOptions::new(settings), TurnOptions::caller);
        let response = with_caller(self, &options, None, |caller| {
            let request = CommitRequest { caller: Some(caller), ..request.clone() };
            async move { self.api().commit(request).await }
        });
        let mut messages = response.await?.into_inner().err_into().map_ok(|it| it.kind);
        let Some(Some(Kind::Committed(committed))) = messages.try_next().await? else {
            return Err(Error::Protocol("it did not name the commit".into()));
        };
        let mut bundle = messages.map_ok(|kind| match kind {
            Some(Kind::Bundle(bytes)) => bytes,
            _ => Vec::new(),
        });
        if !request.bundle {
            // The daemon records a push at the end of the stream.
            bundle.try_next().await?;
        }
        Ok(Commit { committed, bundle: bundle.boxed() })
    }

    /// Commits the changes of a session that was uploaded to this hub. `local` is a daemon on the machine
    /// that has `folder`, the absolute path that was uploaded.
    pub async fn commit_upload(
        &self,
        local: &Client,
        folder: &Path,
        mut request: CommitRequest,
    ) -> Result<Committed, Error> {
        let session = self.session(&request.session).await?;
        if request.message.trim().is_empty() {
            request.message = session.title.lines().next().unwrap_or_default().into();
        }
        request.session.clone_from(&session.id);
        request.caller.get_or_insert_with(|| local.environment(&[]).caller());
        let patch = Some(v1::PatchOptions { contents: true, ..Default::default() });
        let diff = self
            .diff_with(v1::DiffRequest { session: session.id, patch, ..Default::default() })
            .await?;

        let (report, mut failure) = oneshot::channel();
        let changes = stream::unfold(Some((diff, report)), |state| async {
            let (mut diff, report) = state?;
            match diff.try_next().await {
                Ok(Some(change)) => Some((Brought::Change(change), Some((diff, report)))),
                Ok(None) => Some((Brought::End(true), None)),
                Err(error) => report.send(error).ok().and(None),
            }
        });
        let start = v1::CommitChangesStart {
            workdir: folder.to_string_lossy().into(),
            request: Some(request),
        };
        let messages = stream::iter([Brought::Start(start)]).chain(changes);
        let messages = messages.map(|kind| v1::CommitChangesRequest { kind: Some(kind) }).boxed();
        match local.api().commit_changes(messages).await {
            Ok(response) => Ok(response.into_inner()),
            Err(status) => Err(failure.try_recv().unwrap_or_else(|_| status.into())),
        }
    }
}
