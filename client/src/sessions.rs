//! The calls that list, close, remove, export and import sessions.

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::oneshot;

use crate::v1::{self, Handle, Session, SessionFilter, import_session_request};
use crate::{Client, Error};

/// The most sessions that the API gives in one page.
const PAGE_LIMIT: usize = 200;
/// The most bytes of an imported file in one message.
const IMPORT_LIMIT: usize = 256 << 10;

impl Client {
    /// Cancels one turn, or with `None` the running turn and all that wait behind it.
    pub async fn cancel(
        &self,
        session: &str,
        turn: Option<u32>,
    ) -> Result<v1::CancelResponse, Error> {
        let request = v1::CancelRequest { session: session.to_owned(), turn: turn.unwrap_or(0) };
        Ok(self.api().cancel(request).await?.into_inner())
    }

    /// Cancels a session's turns and stops its runtime. It stays resumable.
    pub async fn close(&self, session: &str) -> Result<Session, Error> {
        let request = v1::CloseSessionRequest { session: session.to_owned() };
        Ok(self.api().close_session(request).await?.into_inner())
    }

    /// Returns a session's handle at once, and lets it close when its turns have ended.
    pub async fn detach(&self, session: &str) -> Result<Handle, Error> {
        let request = v1::DetachSessionRequest { session: session.to_owned() };
        Ok(self.api().detach_session(request).await?.into_inner())
    }

    /// Removes a session and returns its full id. One that has a turn is refused as
    /// `SessionBusy`, unless `force` cancels the turn. What its applies on this machine have kept
    /// goes too.
    pub async fn remove(&self, session: &str, force: bool) -> Result<String, Error> {
        let request = v1::DeleteSessionRequest { session: session.to_owned(), force };
        let removed = self.api().delete_session(request).await?.into_inner().session;
        // A hub that answers with another session's id must not get that session's files removed.
        if removed.starts_with(&session.to_ascii_lowercase()) {
            crate::apply::forget(&removed).await?;
        }
        Ok(removed)
    }

    /// Describes one session.
    pub async fn session(&self, session: &str) -> Result<Session, Error> {
        let request = v1::GetSessionRequest { session: session.to_owned() };
        Ok(self.api().get_session(request).await?.into_inner())
    }

    /// Lists sessions, the most recently used first. Pages are fetched as they are needed.
    pub fn sessions(&self, limit: Option<usize>) -> BoxStream<'static, Result<Session, Error>> {
        self.sessions_matching(SessionFilter::default(), limit)
    }

    /// As [`Self::sessions`], but only those that match, such as the agents' of one folder.
    pub fn sessions_matching(
        &self,
        filter: SessionFilter,
        limit: Option<usize>,
    ) -> BoxStream<'static, Result<Session, Error>> {
        let limit = limit.unwrap_or(usize::MAX);
        let page_size = limit.min(PAGE_LIMIT) as u32;
        // An older daemon ignores these two conditions.
        let (meta, waiting) = (filter.meta.clone(), filter.waiting);
        let matches = move |session: &Session| {
            let tag = |name| session.options.as_ref()?.meta.get(name);
            let is_tagged = meta.iter().all(|(name, value)| tag(name) == Some(value));
            std::future::ready(is_tagged && (!waiting || session.waiting_approvals > 0))
        };
        let api = self.api();
        let pages = stream::try_unfold(Some(String::new()), move |page| {
            let (mut api, filter) = (api.clone(), Some(filter.clone()));
            async move {
                let Some(page) = page else { return Ok(None) };
                let request = v1::ListSessionsRequest { page_size, page: page.clone(), filter };
                let answer = api.list_sessions(request).await?.into_inner();
                let next = Some(answer.next_page).filter(|next| !next.is_empty());
                if next == Some(page) {
                    return Err(Error::Protocol("a page of sessions leads to itself".into()));
                }
                Ok(Some((stream::iter(answer.sessions).map(Ok), next)))
            }
        });
        pages.try_flatten().try_filter(matches).take(limit).boxed()
    }

    /// Streams the file that holds a session. It is whole only if the stream ends with no error.
    pub async fn export(
        &self,
        session: &str,
    ) -> Result<BoxStream<'static, Result<Vec<u8>, Error>>, Error> {
        let request = v1::ExportSessionRequest { session: session.to_owned() };
        let chunks = self.api().export_session(request).await?.into_inner();
        Ok(chunks.map_ok(|chunk| chunk.data).err_into().boxed())
    }

    /// Stores an exported file as a new session that goes on in `workdir`, an absolute path.
    pub async fn import(
        &self,
        workdir: &str,
        file: impl AsyncRead + Send + Unpin + 'static,
    ) -> Result<Session, Error> {
        self.import_on("", workdir, file).await
    }

    /// The same on a hub's runner. With an empty name the hub chooses.
    pub async fn import_on(
        &self,
        runner: &str,
        workdir: &str,
        file: impl AsyncRead + Send + Unpin + 'static,
    ) -> Result<Session, Error> {
        let (failed, failure) = oneshot::channel();
        let data = stream::unfold((file, failed), |(mut file, failed)| async move {
            let mut bytes = Vec::with_capacity(IMPORT_LIMIT);
            match file.read_buf(&mut bytes).await {
                Ok(0) => None,
                Ok(_) => Some((import_session_request::Kind::Data(bytes), (file, failed))),
                Err(error) => {
                    // Ending the stream would pass the part that was read for the whole file.
                    failed.send(error).ok();
                    std::future::pending().await
                }
            }
        });
        let start = import_session_request::Kind::Start(v1::ImportStart {
            workdir: workdir.into(),
            runner: runner.into(),
        });
        let requests = stream::iter([start]).chain(data);
        let requests = requests.map(|kind| v1::ImportSessionRequest { kind: Some(kind) }).boxed();
        let mut api = self.api();
        tokio::select! {
            Ok(error) = failure => Err(Error::Read(error)),
            answer = api.import_session(requests) => Ok(answer?.into_inner()),
        }
    }
}
