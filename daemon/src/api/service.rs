//! The methods of `cavvy.v1.Cavvy`.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cavvy_proto::v1::cavvy_server::Cavvy;
use cavvy_proto::v1::{self, import_session_request};
use cavvy_proto::{SESSION_HEADER, TURN_HEADER};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::StreamReader;
use tonic::{Request, Response, Status, Streaming};

use super::access::{Principal, split};
use super::convert::{self, Asked};
use super::tokens::Tokens;
use super::{exec, files, owner, policies, runtimes, supervision};
use crate::blocking::blocking;
use crate::execute::Work;
use crate::execute::restore::FileRequest;
use crate::plan::workdir;
use crate::request::account::Account;
use crate::request::refusal::Refusal;
use crate::session::Sessions;
use crate::session::cursor::Cursor;
use crate::session::intake::Submitted;
use crate::session::request::{RequestKind, Source};

/// How long a client may take to send the message that says what it wants.
const FIRST_MESSAGE_LIMIT: Duration = Duration::from_secs(60);

pub type Events = BoxStream<'static, Result<v1::Event, Status>>;
type Reply<T> = Result<Response<T>, Status>;

pub struct Service {
    pub sessions: Sessions,
    pub tokens: Arc<Tokens>,
    pub listener: v1::Listener,
}

impl Service {
    async fn stream_turn(&self, asked: Asked) -> Reply<Events> {
        let Submitted { session, turn, cursor, .. } =
            self.sessions.submit(asked.try_into()?).await?;
        Ok(turn_response(&session, turn, events(cursor.serving())))
    }

    async fn stream_wish(
        &self,
        who: Principal,
        (session, wish): (String, FileRequest),
    ) -> Reply<Events> {
        let (source, kind) = (Source::Exactly(session), RequestKind::Files(wish));
        self.stream_turn(Asked {
            call: "",
            source,
            options: None,
            caller: convert::caller(&who, None),
            kind,
            keep: false,
            idempotency_key: String::new(),
        })
        .await
    }

    /// The whole id of a session that the caller may see. Every call that names one goes through
    /// this, or through [`Sessions::submit`].
    async fn id(&self, account: &Account, name: &str) -> Result<String, Refusal> {
        self.sessions.resolve(account, name).await
    }

    async fn describe(&self, session: &str) -> Reply<v1::Session> {
        Ok(Response::new(convert::describe(&self.sessions, session).await?))
    }
}

pub fn events(cursor: Cursor) -> Events {
    let next = |mut cursor: Cursor| async { Ok(cursor.next().await?.map(|event| (event, cursor))) };
    futures_util::stream::try_unfold(cursor, next).boxed()
}

pub fn turn_response(session: &str, turn: u32, events: Events) -> Response<Events> {
    let mut response = Response::new(events);
    response.metadata_mut().insert(SESSION_HEADER, session.parse().expect("an id is hexadecimal"));
    response.metadata_mut().insert(TURN_HEADER, turn.into());
    response
}

pub async fn first<T: Default>(
    requests: &mut (impl futures_util::Stream<Item = Result<T, Status>> + Unpin),
) -> Result<T, Status> {
    let message = tokio::time::timeout(FIRST_MESSAGE_LIMIT, requests.next()).await;
    message.ok().flatten().unwrap_or_else(|| Ok(T::default()))
}

pub async fn exec_start(
    requests: &mut Streaming<v1::ExecRequest>,
) -> Result<v1::ExecStart, Status> {
    match first(requests).await?.kind {
        Some(v1::exec_request::Kind::Start(start)) => Ok(start),
        _ => Err(Refusal::invalid("the first message of Exec must be `start`").into()),
    }
}

pub async fn import_start(
    requests: &mut Streaming<v1::ImportSessionRequest>,
) -> Result<v1::ImportStart, Status> {
    match first(requests).await?.kind {
        Some(import_session_request::Kind::Start(start)) => Ok(start),
        _ => Err(Refusal::invalid("the first message of ImportSession must be `start`").into()),
    }
}

#[tonic::async_trait]
impl Cavvy for Service {
    type RunStream = Events;
    type ResumeStream = Events;
    type ExecStream = Events;
    type AttachStream = Events;
    type ExportSessionStream = BoxStream<'static, Result<v1::ExportChunk, Status>>;
    type DiffStream = BoxStream<'static, Result<v1::FileChange, Status>>;
    type UndoStream = Events;
    type ApplyStream = Events;
    type DiscardStream = Events;
    type PreviewStream = files::Planned;
    type WatchStream = Events;
    type ListApprovalsStream = BoxStream<'static, Result<v1::PendingApproval, Status>>;
    type InstallStream = runtimes::Installation;

    async fn run(&self, request: Request<v1::RunRequest>) -> Reply<Events> {
        let who = Principal::of(&request);
        let v1::RunRequest { prompt, options, caller, keep, idempotency_key } =
            request.into_inner();
        let caller = convert::caller(&who, caller);
        let kind = RequestKind::Work(Work::Prompt(prompt));
        self.stream_turn(Asked {
            call: "Run",
            source: Source::New,
            options,
            caller,
            kind,
            keep,
            idempotency_key,
        })
        .await
    }

    async fn resume(&self, request: Request<v1::ResumeRequest>) -> Reply<Events> {
        let who = Principal::of(&request);
        let v1::ResumeRequest { source, prompt, options, caller, keep, idempotency_key } =
            request.into_inner();
        let caller = convert::caller(&who, caller);
        let source = convert::resumed(source)?;
        let kind = RequestKind::Work(Work::Prompt(prompt));
        self.stream_turn(Asked {
            call: "Resume",
            source,
            options,
            caller,
            kind,
            keep,
            idempotency_key,
        })
        .await
    }

    async fn exec(&self, request: Request<Streaming<v1::ExecRequest>>) -> Reply<Events> {
        exec::exec(&self.sessions, Principal::of(&request), request.into_inner()).await
    }

    async fn create_session(
        &self,
        request: Request<v1::CreateSessionRequest>,
    ) -> Reply<v1::Session> {
        let who = Principal::of(&request);
        let v1::CreateSessionRequest { source, options, caller, idempotency_key } =
            request.into_inner();
        let caller = convert::caller(&who, caller);
        let source = convert::opened(source)?;
        let asked = Asked {
            call: "CreateSession",
            source,
            options,
            caller,
            kind: RequestKind::Open,
            keep: true,
            idempotency_key,
        };
        self.describe(&self.sessions.submit(asked.try_into()?).await?.session).await
    }

    async fn send_turn(
        &self,
        request: Request<v1::SendTurnRequest>,
    ) -> Reply<v1::SendTurnResponse> {
        let who = Principal::of(&request);
        let v1::SendTurnRequest { session, prompt, options, caller, idempotency_key } =
            request.into_inner();
        let caller = convert::caller(&who, caller);
        let (source, kind) = (Source::Exactly(session), RequestKind::Work(Work::Prompt(prompt)));
        let asked =
            Asked { call: "SendTurn", source, options, caller, kind, keep: true, idempotency_key };
        let Submitted { session, turn, .. } = self.sessions.submit(asked.try_into()?).await?;
        Ok(Response::new(v1::SendTurnResponse { session, turn }))
    }

    async fn attach(&self, request: Request<v1::AttachRequest>) -> Reply<Events> {
        let account = Principal::of(&request).account();
        let (request, follow, turn) = convert::attachment(request)?;
        let session = self.id(&account, &request.session).await?;
        let cursor = self.sessions.attach(&session, request.from_seq, follow, turn).await?;
        Ok(Response::new(events(if request.serve { cursor.serving() } else { cursor })))
    }

    async fn cancel(&self, request: Request<v1::CancelRequest>) -> Reply<v1::CancelResponse> {
        let (account, v1::CancelRequest { session, turn }) = split(request);
        let session = self.id(&account, &session).await?;
        let cancelled = self.sessions.cancel(&session, (turn > 0).then_some(turn)).await?;
        Ok(Response::new(v1::CancelResponse {
            ended: cancelled.ended,
            withdrawn: cancelled.withdrawn,
        }))
    }

    async fn close_session(&self, request: Request<v1::CloseSessionRequest>) -> Reply<v1::Session> {
        let (account, request) = split(request);
        let session = self.id(&account, &request.session).await?;
        self.sessions.close(&session).await?;
        self.describe(&session).await
    }

    async fn detach_session(
        &self,
        request: Request<v1::DetachSessionRequest>,
    ) -> Reply<v1::Handle> {
        let (account, request) = split(request);
        let session = self.id(&account, &request.session).await?;
        self.sessions.detach(&session).await?;
        Ok(Response::new(convert::handle(&self.sessions.get(&session).await?.record)))
    }

    async fn delete_session(
        &self,
        request: Request<v1::DeleteSessionRequest>,
    ) -> Reply<v1::DeleteSessionResponse> {
        let (account, v1::DeleteSessionRequest { session, force }) = split(request);
        let session = self.id(&account, &session).await?;
        Ok(Response::new(v1::DeleteSessionResponse {
            session: self.sessions.remove(&session, force).await?,
        }))
    }

    async fn get_session(&self, request: Request<v1::GetSessionRequest>) -> Reply<v1::Session> {
        let who = Principal::of(&request);
        let session = self.id(&who.account(), &request.into_inner().session).await?;
        Ok(self.describe(&session).await?.map(|session| who.sees(session)))
    }

    async fn list_sessions(
        &self,
        request: Request<v1::ListSessionsRequest>,
    ) -> Reply<v1::ListSessionsResponse> {
        let who = Principal::of(&request);
        let v1::ListSessionsRequest { page_size, page } = request.into_inner();
        let (sessions, next_page) = self.sessions.list(&who.account(), &page, page_size).await?;
        let listed = |summary| {
            let mut session = convert::session(summary);
            session.options.iter_mut().for_each(crate::request::options::api::slim);
            who.sees(session)
        };
        let sessions = sessions.into_iter().map(listed).collect();
        Ok(Response::new(v1::ListSessionsResponse {
            sessions,
            next_page: next_page.unwrap_or_default(),
        }))
    }

    async fn list_files(
        &self,
        request: Request<v1::ListFilesRequest>,
    ) -> Reply<v1::ListFilesResponse> {
        let (account, v1::ListFilesRequest { session, turn, page }) = split(request);
        let session = self.id(&account, &session).await?;
        Ok(Response::new(self.sessions.files(&session, turn, &page).await?))
    }

    async fn export_session(
        &self,
        request: Request<v1::ExportSessionRequest>,
    ) -> Reply<Self::ExportSessionStream> {
        let (account, request) = split(request);
        let session = self.id(&account, &request.session).await?;
        let pieces = ReceiverStream::new(self.sessions.export(&session).await?);
        Ok(Response::new(
            pieces.map_ok(|data| v1::ExportChunk { data }).map_err(Status::from).boxed(),
        ))
    }

    async fn import_session(
        &self,
        request: Request<Streaming<v1::ImportSessionRequest>>,
    ) -> Reply<v1::Session> {
        use import_session_request::Kind;
        let caller = convert::caller(&Principal::of(&request), None);
        let mut requests = request.into_inner();
        let start = import_start(&mut requests).await?;
        crate::request::options::api::no_fleet(start.runner.is_empty())?;
        let file =
            StreamReader::new(requests.map(|request| match request.map(|request| request.kind) {
                Ok(Some(Kind::Data(data))) => Ok(Bytes::from(data)),
                _ => Err(std::io::Error::from(std::io::ErrorKind::InvalidData)),
            }));
        self.sessions.refresh().await?;
        workdir::admit(self.sessions.config(), &caller, &start.workdir).await?;
        let imported = self.sessions.import(start.workdir, caller.account.id, None, file).await?;
        Ok(Response::new(convert::session(imported)))
    }

    async fn diff(&self, request: Request<v1::DiffRequest>) -> Reply<Self::DiffStream> {
        let (account, mut request) = split(request);
        request.session = self.id(&account, &request.session).await?;
        let changes = self.sessions.diff(request).await?;
        Ok(Response::new(changes.map_err(Status::from).boxed()))
    }

    async fn undo(&self, request: Request<v1::UndoRequest>) -> Reply<Events> {
        self.stream_wish(Principal::of(&request), files::undo(request.into_inner())).await
    }

    async fn apply(&self, request: Request<v1::ApplyRequest>) -> Reply<Events> {
        self.stream_wish(Principal::of(&request), files::apply(request.into_inner())?).await
    }

    async fn discard(&self, request: Request<v1::DiscardRequest>) -> Reply<Events> {
        self.stream_wish(
            Principal::of(&request),
            (request.into_inner().session, FileRequest::Discard),
        )
        .await
    }

    async fn preview(&self, request: Request<v1::PreviewRequest>) -> Reply<files::Planned> {
        let (account, mut request) = split(request);
        let session = files::previewed(&mut request)?;
        *session = self.id(&account, session).await?;
        Ok(Response::new(files::preview(&self.sessions, request).await?))
    }

    async fn watch(&self, request: Request<v1::WatchRequest>) -> Reply<Events> {
        let caller = convert::caller(&Principal::of(&request), None);
        self.sessions.refresh().await?;
        workdir::admit(self.sessions.config(), &caller, &request.get_ref().path).await?;
        Ok(Response::new(files::watch(&self.sessions, request.into_inner()).await?))
    }

    async fn list_approvals(
        &self,
        request: Request<v1::ListApprovalsRequest>,
    ) -> Reply<Self::ListApprovalsStream> {
        let (account, request) = split(request);
        let pending = supervision::approvals(&self.sessions, &account, request).await?;
        Ok(Response::new(futures_util::stream::iter(pending).map(Ok).boxed()))
    }

    async fn answer_approval(
        &self,
        request: Request<v1::AnswerApprovalRequest>,
    ) -> Reply<v1::AnswerApprovalResponse> {
        let by = Principal::of(&request).name().await;
        let (account, request) = split(request);
        let may_answer = |session: &str| self.sessions.is_live_for(&account, session);
        Ok(Response::new(supervision::answer(&self.sessions, may_answer, by, request)?))
    }

    async fn check_policy(
        &self,
        request: Request<v1::CheckPolicyRequest>,
    ) -> Reply<v1::CheckPolicyResponse> {
        Ok(Response::new(blocking(move || policies::check(request.into_inner())).await?))
    }

    async fn reply(&self, request: Request<v1::ReplyRequest>) -> Reply<v1::ReplyResponse> {
        let (account, request) = split(request);
        let may_reply = |session: &str| self.sessions.is_live_for(&account, session);
        Ok(Response::new(supervision::reply(&self.sessions, may_reply, request)?))
    }

    async fn say(&self, request: Request<v1::SayRequest>) -> Reply<v1::SayResponse> {
        let (account, v1::SayRequest { session, text }) = split(request);
        let session = self.id(&account, &session).await?;
        Ok(Response::new(v1::SayResponse { turn: self.sessions.say(&session, text).await? }))
    }

    async fn get_storage(&self, request: Request<v1::GetStorageRequest>) -> Reply<v1::Storage> {
        Ok(Response::new(self.sessions.storage(&split(request).0).await?))
    }

    async fn prune_storage(
        &self,
        request: Request<v1::PruneStorageRequest>,
    ) -> Reply<v1::PruneStorageResponse> {
        let freed = Some(self.sessions.prune(split(request).0).await?);
        Ok(Response::new(v1::PruneStorageResponse { freed }))
    }

    async fn doctor(&self, request: Request<v1::DoctorRequest>) -> Reply<v1::DoctorResponse> {
        let who = Principal::of(&request);
        let v1::DoctorRequest { caller, variables } = request.into_inner();
        let (sessions, caller) = (&self.sessions, convert::caller(&who, caller));
        sessions.refresh().await?;
        let checks = crate::doctor::run_checks(sessions.launcher(), caller, &variables).await;
        Ok(Response::new(v1::DoctorResponse { checks }))
    }

    async fn list_harnesses(
        &self,
        request: Request<v1::ListHarnessesRequest>,
    ) -> Reply<v1::ListHarnessesResponse> {
        let (sessions, caller) = (
            self.sessions.clone(),
            convert::caller(&Principal::of(&request), request.into_inner().caller),
        );
        sessions.refresh().await?;
        let harnesses = blocking(move || runtimes::list(&sessions, &caller)).await;
        Ok(Response::new(v1::ListHarnessesResponse { harnesses }))
    }

    async fn install(&self, request: Request<v1::InstallRequest>) -> Reply<Self::InstallStream> {
        self.sessions.refresh().await?;
        Ok(Response::new(runtimes::install(
            self.sessions.clone(),
            Principal::of(&request),
            request.into_inner(),
        )?))
    }

    async fn shutdown(&self, _: Request<v1::ShutdownRequest>) -> Reply<v1::ShutdownResponse> {
        self.sessions.halt().await;
        Ok(Response::new(v1::ShutdownResponse { pid: std::process::id() }))
    }

    async fn create_token(
        &self,
        request: Request<v1::CreateTokenRequest>,
    ) -> Reply<v1::CreateTokenResponse> {
        Ok(Response::new(owner::create(self.tokens.clone(), request.into_inner()).await?))
    }

    async fn list_tokens(
        &self,
        _: Request<v1::ListTokensRequest>,
    ) -> Reply<v1::ListTokensResponse> {
        Ok(Response::new(owner::list(&self.tokens)))
    }

    async fn revoke_token(
        &self,
        request: Request<v1::RevokeTokenRequest>,
    ) -> Reply<v1::RevokeTokenResponse> {
        Ok(Response::new(owner::revoke(self.tokens.clone(), request.into_inner()).await?))
    }

    async fn get_listener(&self, _: Request<v1::GetListenerRequest>) -> Reply<v1::Listener> {
        Ok(Response::new(self.listener.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_first_message_may_take_60_seconds() {
        for (millis, expected) in [(59_999, "start"), (60_001, "")] {
            let mut requests = Box::pin(futures_util::stream::once(async {
                tokio::time::sleep(Duration::from_millis(millis)).await;
                Ok("start")
            }));
            assert_eq!(first(&mut requests).await.unwrap(), expected);
        }
    }
}
