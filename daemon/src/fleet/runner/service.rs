//! The methods of `cavvy.link.v1.Runner`.

use std::sync::Arc;

use bytes::Bytes;
use cavvy_link::{self as link, Nothing, runner_server};
use cavvy_proto::v1;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio_util::io::StreamReader;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use super::Runner;
use crate::blocking::blocking;
use crate::grpc::{Reply, first_message, respond, respond_with_stream};
use crate::request::backend::{Backend, previewed_session};
use crate::request::{Account, Caller, Refusal};
use crate::session::registry::run_to_completion;
use crate::session::{approvals, harnesses, watch};

/// The gRPC service that a runner offers its hub.
pub(super) struct Service(pub Arc<Runner>);

impl Service {
    /// Takes the place of [`Backend::find`]: the hub may name only the sessions that it has placed.
    async fn find(&self, local: String) -> Result<String, Refusal> {
        self.0.hub_sessions.check(&local).await?;
        Ok(local)
    }
}

/// A session must not be left half made because the link broke.
async fn respond_uncancelled<T: Send + 'static>(
    work: impl Future<Output = Result<T, Status>> + Send + 'static,
) -> Reply<T> {
    run_to_completion(async { Ok(work.await) }).await?.map(Response::new)
}

#[tonic::async_trait]
impl runner_server::Runner for Service {
    async fn heartbeats(&self, request: Request<link::Hello>) -> Reply<BoxStream<link::Heartbeat>> {
        self.0.membership.add_hubs(request.get_ref().hubs.clone()).await;
        respond_with_stream(self.0.clone().heartbeats(request.into_inner()).map(Ok))
    }

    async fn ledger(
        &self,
        request: Request<Streaming<link::LedgerAnswer>>,
    ) -> Reply<BoxStream<link::LedgerReport>> {
        respond_with_stream(super::ledger::reports(self.0.sessions.clone(), request.into_inner()))
    }

    async fn holdings(&self, _: Request<Nothing>) -> Reply<BoxStream<link::SessionRef>> {
        respond_with_stream(stream::iter(self.0.hub_sessions.all().await?).map(Ok))
    }

    async fn release(&self, request: Request<link::SessionRef>) -> Reply<Nothing> {
        let (runner, local) = (self.0.clone(), self.find(request.into_inner().local).await?);
        respond_uncancelled(async move {
            // It may never have been made.
            let _ = async { runner.sessions.handle(&local).await?.close().await }.await;
            runner.hub_sessions.remove(&local).await?;
            tracing::warn!(session = local, "the hub has gone on without it; it is kept here");
            Ok(Nothing {})
        })
        .await
    }

    async fn follow_drain(&self, _: Request<Nothing>) -> Reply<BoxStream<link::DrainState>> {
        respond_with_stream(self.0.drain_states().map(Ok))
    }

    async fn settle(&self, request: Request<link::DrainState>) -> Reply<Nothing> {
        self.0.sessions.shutdown().drain.settle(request.into_inner());
        Ok(Response::new(Nothing {}))
    }

    async fn resolve(&self, request: Request<link::Path>) -> Reply<link::Path> {
        Ok(Response::new(link::Path { path: self.0.resolve(request.into_inner().path).await? }))
    }

    async fn check(&self, request: Request<link::Assignment>) -> Reply<Nothing> {
        let runner = self.0.clone();
        respond_uncancelled(async move {
            Ok(runner.check(request.into_inner()).await.map(|()| Nothing {})?)
        })
        .await
    }

    async fn begin(&self, request: Request<link::Assignment>) -> Reply<v1::Session> {
        let runner = self.0.clone();
        respond_uncancelled(async move { runner.begin(request.into_inner()).await }).await
    }

    async fn events(
        &self,
        request: Request<link::EventsRequest>,
    ) -> Reply<BoxStream<link::EventBatch>> {
        respond_with_stream(self.0.clone().events(request.into_inner()).await?)
    }

    async fn terminal(
        &self,
        request: Request<Streaming<link::TerminalInput>>,
    ) -> Reply<BoxStream<v1::Output>> {
        let mut input = request.into_inner();
        let session_ref = first_message(&mut input).await?.session_ref.unwrap_or_default();
        respond_with_stream(self.0.terminals.claim(session_ref, input)?.map(Ok))
    }

    async fn serve(&self, request: Request<link::SessionRef>) -> Reply<BoxStream<Nothing>> {
        let local = self.find(request.into_inner().local).await?;
        respond_with_stream(self.0.clone().serve(&local).map(Ok))
    }

    async fn save(&self, request: Request<link::SaveRequest>) -> Reply<link::Saved> {
        self.0.hub_sessions.check(&request.get_ref().local).await?;
        let runner = self.0.clone();
        respond_uncancelled(async move { runner.save(request.into_inner()).await }).await
    }

    async fn import(&self, request: Request<Streaming<link::ImportPiece>>) -> Reply<v1::Session> {
        let mut pieces = request.into_inner();
        let assignment = first_message(&mut pieces).await?.assignment.unwrap_or_default();
        let file = pieces.map_ok(|piece| Bytes::from(piece.data)).map_err(std::io::Error::other);
        respond(self.0.import(assignment, StreamReader::new(file)).await)
    }

    async fn answer_approval(&self, request: Request<link::Answer>) -> Reply<Nothing> {
        let link::Answer { local, request, by } = request.into_inner();
        let (local, request) = (self.find(local).await?, request.unwrap_or_default());
        approvals::answer(&self.0.sessions, |session| session == local, by, request)?;
        Ok(Response::new(Nothing {}))
    }

    async fn reply(&self, request: Request<link::SessionReply>) -> Reply<Nothing> {
        let link::SessionReply { local, request } = request.into_inner();
        let (local, request) = (self.find(local).await?, request.unwrap_or_default());
        approvals::reply(&self.0.sessions, |session| session == local, request)?;
        Ok(Response::new(Nothing {}))
    }

    async fn cancel(&self, request: Request<v1::CancelRequest>) -> Reply<v1::CancelResponse> {
        let v1::CancelRequest { session, turn } = request.into_inner();
        drop(self.0.lock_session(&session).await);
        self.0.sessions.cancel(self.find(session).await?, (turn > 0).then_some(turn)).await?;
        Ok(Response::new(v1::CancelResponse::default()))
    }

    async fn close_session(&self, request: Request<v1::CloseSessionRequest>) -> Reply<v1::Session> {
        let session = self.find(request.into_inner().session).await?;
        respond(self.0.sessions.close_session(session).await)
    }

    async fn detach_session(
        &self,
        request: Request<v1::DetachSessionRequest>,
    ) -> Reply<v1::Handle> {
        let session = self.find(request.into_inner().session).await?;
        respond(self.0.sessions.detach_session(session).await)
    }

    async fn delete_session(
        &self,
        request: Request<v1::DeleteSessionRequest>,
    ) -> Reply<v1::DeleteSessionResponse> {
        let v1::DeleteSessionRequest { session, force } = request.into_inner();
        let session = self.0.sessions.delete_session(self.find(session).await?, force).await?;
        Ok(Response::new(v1::DeleteSessionResponse { session }))
    }

    async fn get_session(&self, request: Request<v1::GetSessionRequest>) -> Reply<v1::Session> {
        let session = self.find(request.into_inner().session).await?;
        respond(self.0.sessions.get_session(session).await)
    }

    async fn list_files(
        &self,
        request: Request<v1::ListFilesRequest>,
    ) -> Reply<v1::ListFilesResponse> {
        let session = self.find(request.get_ref().session.clone()).await?;
        respond(self.0.sessions.list_files(session, request.into_inner()).await)
    }

    async fn export_session(
        &self,
        request: Request<v1::ExportSessionRequest>,
    ) -> Reply<BoxStream<v1::ExportChunk>> {
        let session = self.find(request.into_inner().session).await?;
        respond_with_stream(self.0.sessions.export_session(session).await?)
    }

    async fn diff(&self, request: Request<v1::DiffRequest>) -> Reply<BoxStream<v1::FileChange>> {
        let session = self.find(request.get_ref().session.clone()).await?;
        respond_with_stream(self.0.sessions.diff(session, request.into_inner()).await?)
    }

    async fn preview(
        &self,
        mut request: Request<v1::PreviewRequest>,
    ) -> Reply<BoxStream<v1::PlannedChange>> {
        let session = self.find(previewed_session(request.get_mut())?.clone()).await?;
        respond_with_stream(self.0.sessions.preview(session, request.into_inner()).await?)
    }

    async fn watch(&self, request: Request<v1::WatchRequest>) -> Reply<BoxStream<v1::Event>> {
        self.0.sessions.refresh().await?;
        respond_with_stream(watch::stream(&self.0.sessions, request.into_inner(), true).await?)
    }

    async fn read_file(
        &self,
        request: Request<v1::ReadFileRequest>,
    ) -> Reply<BoxStream<v1::FileChunk>> {
        let session = self.find(request.get_ref().session.clone()).await?;
        let caller = Caller { remote: true, ..Caller::default() };
        respond_with_stream(self.0.sessions.read_file(session, caller, request.into_inner()).await?)
    }

    async fn commit(
        &self,
        request: Request<v1::CommitRequest>,
    ) -> Reply<BoxStream<v1::CommitResponse>> {
        let mut request = request.into_inner();
        let session = self.find(request.session.clone()).await?;
        let env = request.caller.take().unwrap_or_default().env.into_iter().collect();
        let caller = Caller { env, remote: true, ..Caller::default() };
        respond_with_stream(self.0.sessions.commit(session, caller, request).await?)
    }

    async fn list_approvals(
        &self,
        request: Request<v1::ListApprovalsRequest>,
    ) -> Reply<BoxStream<v1::PendingApproval>> {
        let (name, mut own) = (request.into_inner().session, Vec::new());
        for pending in self.0.sessions.list_approvals(&Account::owner(), &name).await? {
            if self.0.hub_sessions.check(&pending.session).await.is_ok() {
                own.push(pending);
            }
        }
        respond_with_stream(stream::iter(own).map(Ok))
    }

    async fn say(&self, request: Request<v1::SayRequest>) -> Reply<v1::SayResponse> {
        let v1::SayRequest { session, text } = request.into_inner();
        respond(self.0.sessions.say(self.find(session).await?, text).await)
    }

    async fn list_harnesses(
        &self,
        _: Request<v1::ListHarnessesRequest>,
    ) -> Reply<v1::ListHarnessesResponse> {
        let sessions = self.0.sessions.clone();
        let harnesses = blocking(move || harnesses::list(&sessions, &Caller::default())).await;
        Ok(Response::new(v1::ListHarnessesResponse { harnesses }))
    }
}
