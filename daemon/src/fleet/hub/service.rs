//! The methods of `cavvy.v1.Cavvy`, as a hub serves them.

use std::sync::Arc;

use cavvy_link::order::Work;
use cavvy_link::{Answer, Nothing, SessionReply};
use cavvy_proto::v1::cavvy_server::Cavvy;
use cavvy_proto::v1::{self, preview_request};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use tonic::{Request, Response, Status, Streaming};

use super::cursor::Cursor;
use super::intake::{Accepted, Asked};
use super::line::Line;
use super::placement::Wish;
use super::state::Contest;
use super::{Hub, exec, record};
use crate::api::access::{Principal, split};
use crate::api::service::{Events, import_start, turn_response};
use crate::api::tokens::Tokens;
use crate::api::{convert, files, owner, policies};
use crate::blocking::blocking;
use crate::request::account::Account;
use crate::request::refusal::{Refusal, no_running_turn};
use crate::session::request::Source;

type Reply<T> = Result<Response<T>, Status>;
type Items<T> = BoxStream<'static, Result<T, Status>>;

pub struct Service(pub Arc<Hub>);

impl Service {
    async fn stream_turn(&self, asked: Asked) -> Reply<Events> {
        let Accepted { session, turn, .. } = self.0.submit(asked).await?;
        let cursor = Cursor::of_turn(self.0.clone(), session.clone(), turn).serving();
        Ok(turn_response(&session, turn, cursor.into_stream()))
    }

    async fn stream_wish(&self, account: Account, session: String, work: Work) -> Reply<Events> {
        if !matches!(work, Work::Undo(_)) {
            self.refuse_upload(&account, &session).await?;
        }
        let (source, work) = (Source::Exactly(session), Some(work));
        self.stream_turn(Asked {
            account,
            source,
            work,
            options: None,
            caller: None,
            keep: false,
            idempotency_key: String::new(),
        })
        .await
    }

    async fn refuse_upload(&self, account: &Account, session: &str) -> Result<(), Refusal> {
        let message = "the session works on an uploaded copy: `cavvy apply` brings its changes to your folder, and `cavvy undo` takes a turn back";
        record::upload(&self.0.session_for(account, session).await?.record)
            .map_or(Ok(()), |_| Err(Refusal::invalid(message)))
    }

    /// The runner of the session that a request names. The name becomes the runner's own for it.
    async fn forward(&self, account: &Account, session: &mut String) -> Result<Line, Refusal> {
        let (line, local) =
            self.0.owner(&self.0.session_for(account, session).await?.record).await?;
        *session = local;
        Ok(line)
    }

    /// Changes a copy of the tokens, which takes effect on every hub once it is stored.
    async fn change_tokens<T, F: Future<Output = Result<T, Refusal>>>(
        &self,
        change: impl Fn(Arc<Tokens>) -> F,
    ) -> Reply<T> {
        let contest = Contest::begin();
        loop {
            let stored = self.0.state.last("tokens").await?;
            let tokens = Arc::new(Tokens::decode(&stored.bytes).map_err(Refusal::storage)?);
            let outcome = change(tokens.clone()).await?;
            if self.0.write("tokens", stored.revision, tokens.encode()).await?.is_some() {
                return Ok(Response::new(outcome));
            }
            contest.go_on()?;
        }
    }
}

fn passed_on<T: Send + 'static>(line: Line, items: Streaming<T>) -> Reply<Items<T>> {
    Ok(Response::new(items.map_err(move |status| line.refusal(status).into()).boxed()))
}

#[tonic::async_trait]
impl Cavvy for Service {
    type RunStream = Events;
    type ResumeStream = Events;
    type ExecStream = Events;
    type AttachStream = Events;
    type ExportSessionStream = Items<v1::ExportChunk>;
    type DiffStream = Items<v1::FileChange>;
    type UndoStream = Events;
    type ApplyStream = Events;
    type DiscardStream = Events;
    type PreviewStream = Items<v1::PlannedChange>;
    type WatchStream = Events;
    type ListApprovalsStream = Items<v1::PendingApproval>;
    type InstallStream = Items<v1::InstallProgress>;

    async fn run(&self, request: Request<v1::RunRequest>) -> Reply<Events> {
        let (account, request) = split(request);
        let v1::RunRequest { prompt, options, caller, keep, idempotency_key } = request;
        let (source, work) = (Source::New, Some(Work::Prompt(prompt)));
        self.stream_turn(Asked { account, source, work, options, caller, keep, idempotency_key })
            .await
    }

    async fn resume(&self, request: Request<v1::ResumeRequest>) -> Reply<Events> {
        let (account, request) = split(request);
        let v1::ResumeRequest { source, prompt, options, caller, keep, idempotency_key } = request;
        let (source, work) = (convert::resumed(source)?, Some(Work::Prompt(prompt)));
        self.stream_turn(Asked { account, source, work, options, caller, keep, idempotency_key })
            .await
    }

    async fn exec(&self, request: Request<Streaming<v1::ExecRequest>>) -> Reply<Events> {
        let (account, requests) = split(request);
        exec::exec(&self.0, account, requests).await
    }

    async fn create_session(
        &self,
        request: Request<v1::CreateSessionRequest>,
    ) -> Reply<v1::Session> {
        let (account, request) = split(request);
        let v1::CreateSessionRequest { source, options, caller, idempotency_key } = request;
        let asked = Asked {
            account,
            source: convert::opened(source)?,
            work: None,
            options,
            caller,
            keep: true,
            idempotency_key,
        };
        Ok(Response::new(self.0.open_session(asked).await?))
    }

    async fn send_turn(
        &self,
        request: Request<v1::SendTurnRequest>,
    ) -> Reply<v1::SendTurnResponse> {
        let (account, request) = split(request);
        let v1::SendTurnRequest { session, prompt, options, caller, idempotency_key } = request;
        let (source, work) = (Source::Exactly(session), Some(Work::Prompt(prompt)));
        let asked = Asked { account, source, work, options, caller, keep: true, idempotency_key };
        let Accepted { session, turn, .. } = self.0.submit(asked).await?;
        Ok(Response::new(v1::SendTurnResponse { session, turn }))
    }

    async fn attach(&self, request: Request<v1::AttachRequest>) -> Reply<Events> {
        let account = Principal::of(&request).account();
        let (request, follow, turn) = convert::attachment(request)?;
        let record = self.0.session_for(&account, &request.session).await?.record;
        let cursor = Cursor::attach(self.0.clone(), record, request.from_seq, follow, turn).await?;
        Ok(Response::new(if request.serve { cursor.serving() } else { cursor }.into_stream()))
    }

    async fn cancel(&self, request: Request<v1::CancelRequest>) -> Reply<v1::CancelResponse> {
        let (account, v1::CancelRequest { session, turn }) = split(request);
        let mut session = self.0.session_for(&account, &session).await?;
        Ok(Response::new(self.0.cancel(&mut session, (turn > 0).then_some(turn)).await?))
    }

    async fn close_session(&self, request: Request<v1::CloseSessionRequest>) -> Reply<v1::Session> {
        let (account, request) = split(request);
        let session = self.0.session_for(&account, &request.session).await?;
        Ok(Response::new(self.0.close(session).await?))
    }

    async fn detach_session(
        &self,
        request: Request<v1::DetachSessionRequest>,
    ) -> Reply<v1::Handle> {
        let (account, request) = split(request);
        let session = self.0.session_for(&account, &request.session).await?;
        Ok(Response::new(self.0.detach(session).await?))
    }

    async fn delete_session(
        &self,
        request: Request<v1::DeleteSessionRequest>,
    ) -> Reply<v1::DeleteSessionResponse> {
        let (account, v1::DeleteSessionRequest { session, force }) = split(request);
        Ok(Response::new(v1::DeleteSessionResponse {
            session: self.0.remove(&account, &session, force).await?,
        }))
    }

    async fn get_session(&self, request: Request<v1::GetSessionRequest>) -> Reply<v1::Session> {
        let who = Principal::of(&request);
        let session = self.0.session_for(&who.account(), &request.into_inner().session).await?;
        Ok(Response::new(who.sees(self.0.describe(&session.record).await?)))
    }

    async fn list_sessions(
        &self,
        request: Request<v1::ListSessionsRequest>,
    ) -> Reply<v1::ListSessionsResponse> {
        let who = Principal::of(&request);
        let mut page = self.0.list(&who.account(), request.into_inner()).await?;
        page.sessions = page.sessions.into_iter().map(|session| who.sees(session)).collect();
        Ok(Response::new(page))
    }

    async fn list_files(
        &self,
        request: Request<v1::ListFilesRequest>,
    ) -> Reply<v1::ListFilesResponse> {
        let (account, mut request) = split(request);
        let line = self.forward(&account, &mut request.session).await?;
        Ok(Response::new(line.ask(line.api().list_files(request)).await?))
    }

    async fn export_session(
        &self,
        request: Request<v1::ExportSessionRequest>,
    ) -> Reply<Items<v1::ExportChunk>> {
        let (account, mut request) = split(request);
        let line = self.forward(&account, &mut request.session).await?;
        passed_on(line.clone(), line.ask(line.api().export_session(request)).await?)
    }

    async fn import_session(
        &self,
        request: Request<Streaming<v1::ImportSessionRequest>>,
    ) -> Reply<v1::Session> {
        let (account, mut requests) = split(request);
        let start = import_start(&mut requests).await?;
        Ok(Response::new(self.0.import(account.id, start, requests).await?))
    }

    async fn diff(&self, request: Request<v1::DiffRequest>) -> Reply<Items<v1::FileChange>> {
        let (account, mut request) = split(request);
        let line = self.forward(&account, &mut request.session).await?;
        passed_on(line.clone(), line.ask(line.api().diff(request)).await?)
    }

    async fn undo(&self, request: Request<v1::UndoRequest>) -> Reply<Events> {
        let (account, undo) = split(request);
        self.stream_wish(account, undo.session.clone(), Work::Undo(undo)).await
    }

    async fn apply(&self, request: Request<v1::ApplyRequest>) -> Reply<Events> {
        let (account, apply) = split(request);
        self.stream_wish(account, apply.session.clone(), Work::Apply(apply)).await
    }

    async fn discard(&self, request: Request<v1::DiscardRequest>) -> Reply<Events> {
        let (account, request) = split(request);
        self.stream_wish(account, request.session, Work::Discard(Nothing {})).await
    }

    async fn preview(
        &self,
        request: Request<v1::PreviewRequest>,
    ) -> Reply<Items<v1::PlannedChange>> {
        let (account, mut request) = split(request);
        if let Some(preview_request::Request::Apply(apply)) = &request.request {
            self.refuse_upload(&account, &apply.session).await?;
        }
        let line = self.forward(&account, files::previewed(&mut request)?).await?;
        passed_on(line.clone(), line.ask(line.api().preview(request)).await?)
    }

    async fn watch(&self, request: Request<v1::WatchRequest>) -> Reply<Events> {
        let mut request = request.into_inner();
        let wish = Wish { runner: std::mem::take(&mut request.runner), ..Wish::default() };
        let request = &request;
        let watch = |line: Line, _| async move {
            Ok((line.ask(line.api().watch(request.clone())).await?, line))
        };
        let (events, line) = self.0.first_that(&wish, watch).await?;
        // A runner must not seem to speak for a session.
        let events = events.map_ok(|event| v1::Event { session: String::new(), turn: 0, ..event });
        Ok(Response::new(events.map_err(move |status| line.refusal(status).into()).boxed()))
    }

    async fn list_approvals(
        &self,
        request: Request<v1::ListApprovalsRequest>,
    ) -> Reply<Items<v1::PendingApproval>> {
        let (account, request) = split(request);
        let pending = self.0.approvals(&account, &request.session).await?;
        Ok(Response::new(stream::iter(pending).map(Ok).boxed()))
    }

    async fn answer_approval(
        &self,
        request: Request<v1::AnswerApprovalRequest>,
    ) -> Reply<v1::AnswerApprovalResponse> {
        let by = Principal::of(&request).name().await;
        let (account, answer) = split(request);
        let (session, line, local, id) = self.0.asker(&account, "approval", &answer.id).await?;
        let request = Some(v1::AnswerApprovalRequest { id, ..answer });
        line.ask(line.api().answer_approval(Answer { local, request, by })).await?;
        Ok(Response::new(v1::AnswerApprovalResponse { session }))
    }

    async fn check_policy(
        &self,
        request: Request<v1::CheckPolicyRequest>,
    ) -> Reply<v1::CheckPolicyResponse> {
        Ok(Response::new(blocking(move || policies::check(request.into_inner())).await?))
    }

    async fn reply(&self, request: Request<v1::ReplyRequest>) -> Reply<v1::ReplyResponse> {
        let (account, reply) = split(request);
        let (_, line, local, id) = self.0.asker(&account, "request", &reply.id).await?;
        let request = Some(v1::ReplyRequest { id, ..reply });
        line.ask(line.api().reply(SessionReply { local, request })).await?;
        Ok(Response::new(v1::ReplyResponse {}))
    }

    async fn say(&self, request: Request<v1::SayRequest>) -> Reply<v1::SayResponse> {
        let (account, v1::SayRequest { session, text }) = split(request);
        let record = self.0.session_for(&account, &session).await?.record;
        if !record.pending.first().is_some_and(|next| next.sent) {
            return Err(no_running_turn().into());
        }
        let (line, session) = self.0.owner(&record).await?;
        // An input policy may hold it for as long as its ask lasts.
        let said = line.api().say(v1::SayRequest { session, text }).await;
        Ok(Response::new(said.map_err(|status| line.refusal(status))?.into_inner()))
    }

    async fn get_storage(&self, request: Request<v1::GetStorageRequest>) -> Reply<v1::Storage> {
        Ok(Response::new(self.0.storage(&split(request).0).await?))
    }

    async fn prune_storage(
        &self,
        _: Request<v1::PruneStorageRequest>,
    ) -> Reply<v1::PruneStorageResponse> {
        Ok(Response::new(v1::PruneStorageResponse { freed: Some(self.0.prune().await?) }))
    }

    async fn doctor(&self, _: Request<v1::DoctorRequest>) -> Reply<v1::DoctorResponse> {
        Ok(Response::new(v1::DoctorResponse { checks: self.0.doctor() }))
    }

    async fn list_harnesses(
        &self,
        _: Request<v1::ListHarnessesRequest>,
    ) -> Reply<v1::ListHarnessesResponse> {
        let list = |line: Line, _| async move {
            line.ask(line.api().list_harnesses(v1::ListHarnessesRequest::default())).await
        };
        let mut all = self.0.first_that(&Wish::default(), list).await?;
        for harness in all.harnesses.iter_mut().filter(|harness| harness.program.is_empty()) {
            let wish = Wish { harness: harness.name.clone(), ..Wish::default() };
            let elsewhere = self.0.first_that(&wish, list).await.unwrap_or_default().harnesses;
            *harness = elsewhere
                .into_iter()
                .find(|other| other.name == harness.name)
                .unwrap_or(harness.clone());
        }
        Ok(Response::new(all))
    }

    async fn install(&self, _: Request<v1::InstallRequest>) -> Reply<Self::InstallStream> {
        Err(Refusal::invalid("a hub runs no runtime; run `cavvy install` on each runner's machine")
            .into())
    }

    async fn shutdown(&self, _: Request<v1::ShutdownRequest>) -> Reply<v1::ShutdownResponse> {
        self.0.stop.cancel();
        Ok(Response::new(v1::ShutdownResponse { pid: std::process::id() }))
    }

    async fn create_token(
        &self,
        request: Request<v1::CreateTokenRequest>,
    ) -> Reply<v1::CreateTokenResponse> {
        let request = request.into_inner();
        self.change_tokens(|tokens| owner::create(tokens, request.clone())).await
    }

    async fn list_tokens(
        &self,
        _: Request<v1::ListTokensRequest>,
    ) -> Reply<v1::ListTokensResponse> {
        Ok(Response::new(owner::list(&self.0.tokens)))
    }

    async fn revoke_token(
        &self,
        request: Request<v1::RevokeTokenRequest>,
    ) -> Reply<v1::RevokeTokenResponse> {
        let request = request.into_inner();
        self.change_tokens(|tokens| owner::revoke(tokens, request.clone())).await
    }

    async fn get_listener(&self, _: Request<v1::GetListenerRequest>) -> Reply<v1::Listener> {
        Ok(Response::new(self.0.listener.clone()))
    }
}
