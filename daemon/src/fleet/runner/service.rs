//! The methods of `cavvy.link.v1.Runner`.

use std::sync::Arc;

use bytes::Bytes;
use cavvy_link::{self as link, Nothing, runner_server};
use cavvy_proto::v1;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::StreamReader;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use super::Runner;
use crate::api::service::first;
use crate::api::{convert, files, runtimes, supervision};
use crate::blocking::blocking;
use crate::request::account::Account;
use crate::request::caller::Caller;
use crate::request::refusal::Refusal;
use crate::session::Sessions;
use crate::session::registry::run_to_completion;

type Reply<T> = Result<Response<T>, Status>;

pub(super) struct Service(pub Arc<Runner>);

impl Service {
    /// The sessions, for a call about one of the hub's.
    async fn about(&self, local: &str) -> Result<&Sessions, Refusal> {
        self.0.holdings.check(local).await.map(|()| &self.0.sessions)
    }
}

fn streamed<T: 'static, E: Into<Status> + 'static>(
    items: impl Stream<Item = Result<T, E>> + Send + 'static,
) -> Reply<BoxStream<T>> {
    Ok(Response::new(Box::pin(items.err_into())))
}

fn listed<T: 'static>(items: impl Stream<Item = T> + Send + 'static) -> Reply<BoxStream<T>> {
    streamed(items.map(Ok::<_, Status>))
}

/// A session must not be left half made because the link broke.
async fn finish_regardless<T: Send + 'static>(
    work: impl Future<Output = Result<T, Status>> + Send + 'static,
) -> Reply<T> {
    run_to_completion(async { Ok(work.await) }).await?.map(Response::new)
}

#[tonic::async_trait]
impl runner_server::Runner for Service {
    async fn heartbeats(&self, request: Request<link::Hello>) -> Reply<BoxStream<link::Heartbeat>> {
        self.0.member.learn(request.get_ref().hubs.clone()).await;
        listed(self.0.clone().heartbeats(request.into_inner()))
    }

    async fn holdings(&self, _: Request<Nothing>) -> Reply<BoxStream<link::Holding>> {
        listed(stream::iter(self.0.holdings.all().await?))
    }

    async fn release(&self, request: Request<link::Holding>) -> Reply<Nothing> {
        let (runner, local) = (self.0.clone(), request.into_inner().local);
        self.about(&local).await?;
        finish_regardless(async move {
            // It may never have been made.
            let _ = runner.sessions.close(&local).await;
            runner.holdings.remove(&local).await?;
            tracing::warn!(session = local, "the hub has gone on without it; it is kept here");
            Ok(Nothing {})
        })
        .await
    }

    async fn resolve(&self, request: Request<link::Path>) -> Reply<link::Path> {
        Ok(Response::new(link::Path { path: self.0.resolve(request.into_inner().path).await? }))
    }

    async fn check(&self, request: Request<link::Assignment>) -> Reply<Nothing> {
        let runner = self.0.clone();
        finish_regardless(async move {
            Ok(runner.check(request.into_inner()).await.map(|()| Nothing {})?)
        })
        .await
    }

    async fn begin(&self, request: Request<link::Assignment>) -> Reply<v1::Session> {
        let runner = self.0.clone();
        finish_regardless(async move { runner.begin(request.into_inner()).await }).await
    }

    async fn events(
        &self,
        request: Request<link::EventsRequest>,
    ) -> Reply<BoxStream<link::EventBatch>> {
        streamed(self.0.clone().events(request.into_inner()).await?)
    }

    async fn terminal(
        &self,
        request: Request<Streaming<link::TerminalInput>>,
    ) -> Reply<BoxStream<v1::Output>> {
        let mut input = request.into_inner();
        let holding = first(&mut input).await?.holding.unwrap_or_default();
        listed(self.0.terminals.claim(holding, input)?)
    }

    async fn serve(&self, request: Request<link::Holding>) -> Reply<BoxStream<Nothing>> {
        let local = request.into_inner().local;
        self.about(&local).await?;
        listed(self.0.clone().serve(&local))
    }

    async fn save(&self, request: Request<link::SaveRequest>) -> Reply<link::Saved> {
        self.about(&request.get_ref().local).await?;
        let runner = self.0.clone();
        finish_regardless(async move { runner.save(request.into_inner()).await }).await
    }

    async fn import(&self, request: Request<Streaming<link::ImportPiece>>) -> Reply<v1::Session> {
        let mut pieces = request.into_inner();
        let assignment = first(&mut pieces).await?.assignment.unwrap_or_default();
        let file = pieces.map_ok(|piece| Bytes::from(piece.data)).map_err(std::io::Error::other);
        Ok(Response::new(self.0.import(assignment, StreamReader::new(file)).await?))
    }

    async fn answer_approval(&self, request: Request<link::Answer>) -> Reply<Nothing> {
        let link::Answer { local, request, by } = request.into_inner();
        let (sessions, request) = (self.about(&local).await?, request.unwrap_or_default());
        supervision::answer(sessions, |session| session == local, by, request)?;
        Ok(Response::new(Nothing {}))
    }

    async fn reply(&self, request: Request<link::SessionReply>) -> Reply<Nothing> {
        let link::SessionReply { local, request } = request.into_inner();
        let (sessions, request) = (self.about(&local).await?, request.unwrap_or_default());
        supervision::reply(sessions, |session| session == local, request)?;
        Ok(Response::new(Nothing {}))
    }

    async fn cancel(&self, request: Request<v1::CancelRequest>) -> Reply<v1::CancelResponse> {
        let v1::CancelRequest { session, turn } = request.into_inner();
        drop(self.0.settled(&session).await);
        self.about(&session).await?.cancel(&session, (turn > 0).then_some(turn)).await?;
        Ok(Response::new(v1::CancelResponse::default()))
    }

    async fn close_session(&self, request: Request<v1::CloseSessionRequest>) -> Reply<v1::Session> {
        let session = request.into_inner().session;
        self.about(&session).await?.close(&session).await?;
        Ok(Response::new(convert::describe(&self.0.sessions, &session).await?))
    }

    async fn detach_session(
        &self,
        request: Request<v1::DetachSessionRequest>,
    ) -> Reply<v1::Handle> {
        let session = request.into_inner().session;
        self.about(&session).await?.detach(&session).await?;
        Ok(Response::new(convert::handle(&self.0.sessions.get(&session).await?.record)))
    }

    async fn delete_session(
        &self,
        request: Request<v1::DeleteSessionRequest>,
    ) -> Reply<v1::DeleteSessionResponse> {
        let v1::DeleteSessionRequest { session, force } = request.into_inner();
        let session = self.about(&session).await?.remove(&session, force).await?;
        Ok(Response::new(v1::DeleteSessionResponse { session }))
    }

    async fn get_session(&self, request: Request<v1::GetSessionRequest>) -> Reply<v1::Session> {
        let session = request.into_inner().session;
        Ok(Response::new(convert::describe(self.about(&session).await?, &session).await?))
    }

    async fn list_files(
        &self,
        request: Request<v1::ListFilesRequest>,
    ) -> Reply<v1::ListFilesResponse> {
        let v1::ListFilesRequest { session, turn, page } = request.into_inner();
        Ok(Response::new(self.about(&session).await?.files(&session, turn, &page).await?))
    }

    async fn export_session(
        &self,
        request: Request<v1::ExportSessionRequest>,
    ) -> Reply<BoxStream<v1::ExportChunk>> {
        let session = request.into_inner().session;
        let pieces = ReceiverStream::new(self.about(&session).await?.export(&session).await?);
        streamed(pieces.map_ok(|data| v1::ExportChunk { data }))
    }

    async fn diff(&self, request: Request<v1::DiffRequest>) -> Reply<BoxStream<v1::FileChange>> {
        let request = request.into_inner();
        streamed(self.about(&request.session).await?.diff(request).await?)
    }

    async fn preview(
        &self,
        request: Request<v1::PreviewRequest>,
    ) -> Reply<BoxStream<v1::PlannedChange>> {
        let mut request = request.into_inner();
        let sessions = self.about(files::previewed(&mut request)?).await?;
        streamed(files::preview(sessions, request).await?)
    }

    async fn watch(&self, request: Request<v1::WatchRequest>) -> Reply<BoxStream<v1::Event>> {
        let request = request.into_inner();
        let path = self.0.resolve(request.path).await?;
        streamed(files::watch(&self.0.sessions, v1::WatchRequest { path, ..request }).await?)
    }

    async fn list_approvals(
        &self,
        request: Request<v1::ListApprovalsRequest>,
    ) -> Reply<BoxStream<v1::PendingApproval>> {
        let (sessions, mut own) = (&self.0.sessions, Vec::new());
        for pending in
            supervision::approvals(sessions, &Account::owner(), request.into_inner()).await?
        {
            if self.about(&pending.session).await.is_ok() {
                own.push(pending);
            }
        }
        listed(stream::iter(own))
    }

    async fn say(&self, request: Request<v1::SayRequest>) -> Reply<v1::SayResponse> {
        let v1::SayRequest { session, text } = request.into_inner();
        let turn = self.about(&session).await?.say(&session, text).await?;
        Ok(Response::new(v1::SayResponse { turn }))
    }

    async fn list_harnesses(
        &self,
        _: Request<v1::ListHarnessesRequest>,
    ) -> Reply<v1::ListHarnessesResponse> {
        let sessions = self.0.sessions.clone();
        let harnesses = blocking(move || runtimes::list(&sessions, &Caller::default())).await;
        Ok(Response::new(v1::ListHarnessesResponse { harnesses }))
    }
}
