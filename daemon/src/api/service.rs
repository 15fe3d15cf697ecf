//! The methods of `cavvy.v1.Cavvy`, for a daemon and a hub alike.
//!
//! A handler converts its request, makes one call to the backend, and masks the answer.

use std::sync::Arc;

use cavvy_link::order::Work;
use cavvy_link::{Command, Nothing};
use cavvy_proto::v1::cavvy_server::Cavvy;
use cavvy_proto::{SESSION_HEADER, TURN_HEADER, v1};
use futures_util::{StreamExt, stream};
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Streaming};

use super::access::{Principal, Role};
use super::console::Console;
use super::{attempts, audit, convert, policies, tokens};
use crate::auth::tokens::TokenStore;
use crate::blocking::blocking;
use crate::grpc::{Reply, first_message, respond, respond_with_stream};
use crate::request::Refusal;
use crate::request::backend::{Backend, TerminalInput, TurnStream, previewed_session};
use crate::request::submission::{Source, Submission};
use crate::text::non_empty;

type Events = BoxStream<v1::Event>;

/// The public API in front of a backend.
pub struct Service<B, S> {
    pub backend: B,
    pub tokens: S,
    /// What `GetListener` answers.
    pub listener: v1::Listener,
    pub console: Arc<Console>,
}

impl<B: Backend, S> Service<B, S> {
    /// The session that a request names, if its caller may see that, and the request's message.
    async fn find<T>(
        &self,
        request: Request<T>,
        name: fn(&T) -> &str,
    ) -> Result<(B::Session, T), Refusal> {
        let (notes, (who, message)) = (audit::Notes::of(&request), split(request));
        let session = self.backend.find(&who.account(), name(&message)).await?;
        notes.session(B::id(&session));
        Ok((session, message))
    }

    /// Runs an undo, an apply or a discard as a turn.
    async fn change_files(&self, who: Principal, session: String, work: Work) -> Reply<Events> {
        let caller = convert::caller(&who, None);
        let submission = Submission::new(caller, Source::Exactly(session), Some(work));
        respond_with_turn(self.backend.stream_turn(submission).await?)
    }
}

fn split<T>(request: Request<T>) -> (Principal, T) {
    (Principal::of(&request), request.into_inner())
}

fn respond_with_turn(TurnStream { session, turn, events }: TurnStream) -> Reply<Events> {
    let mut response = respond_with_stream(events)?;
    response.metadata_mut().insert(SESSION_HEADER, session.parse().expect("an id is hexadecimal"));
    response.metadata_mut().insert(TURN_HEADER, turn.into());
    Ok(response)
}

#[tonic::async_trait]
impl<B: Backend, S: TokenStore> Cavvy for Service<B, S> {
    type RunStream = Events;
    type ResumeStream = Events;
    type CompactStream = Events;
    type ExecStream = Events;
    type OpenInterfaceStream = BoxStream<v1::InterfaceResponse>;
    type FollowAttemptsStream = BoxStream<v1::AttemptUpdate>;
    type AttachStream = Events;
    type ExportSessionStream = BoxStream<v1::ExportChunk>;
    type DiffStream = BoxStream<v1::FileChange>;
    type UndoStream = Events;
    type ApplyStream = Events;
    type DiscardStream = Events;
    type RewindStream = Events;
    type RebaseStream = Events;
    type PreviewStream = BoxStream<v1::PlannedChange>;
    type ReadFileStream = BoxStream<v1::FileChunk>;
    type CommitStream = BoxStream<v1::CommitResponse>;
    type WatchStream = Events;
    type ListApprovalsStream = BoxStream<v1::PendingApproval>;
    type FollowActivityStream = BoxStream<v1::Activity>;
    type ListAuditStream = BoxStream<v1::AuditRecord>;
    type DrainStream = BoxStream<v1::DrainProgress>;
    type InstallStream = BoxStream<v1::InstallProgress>;

    async fn run(&self, request: Request<v1::RunRequest>) -> Reply<Events> {
        let (who, v1::RunRequest { prompt, images, options, caller, keep, idempotency_key }) =
            split(request);
        let (source, work) = (Source::New, Some(Work::Prompt(prompt)));
        let caller = convert::caller(&who, caller);
        let submission = Submission {
            call: "Run",
            source,
            work,
            images,
            options,
            caller,
            keep,
            idempotency_key,
        };
        respond_with_turn(self.backend.stream_turn(submission).await?)
    }

    async fn run_attempts(
        &self,
        request: Request<v1::RunAttemptsRequest>,
    ) -> Reply<v1::RunAttemptsResponse> {
        let (who, request) = split(request);
        let attempts = attempts::run(self.backend.clone(), &who, request).await?;
        Ok(Response::new(v1::RunAttemptsResponse { attempts }))
    }

    async fn follow_attempts(
        &self,
        request: Request<v1::FollowAttemptsRequest>,
    ) -> Reply<Self::FollowAttemptsStream> {
        let (who, request) = split(request);
        respond_with_stream(
            attempts::follow(&self.backend, &who.account(), request.sessions).await?,
        )
    }

    async fn resume(&self, request: Request<v1::ResumeRequest>) -> Reply<Events> {
        let (who, request) = split(request);
        let v1::ResumeRequest { source, prompt, images, options, caller, keep, idempotency_key } =
            request;
        let (source, work) = (convert::resumed(source)?, Some(Work::Prompt(prompt)));
        let caller = convert::caller(&who, caller);
        let submission = Submission {
            call: "Resume",
            source,
            work,
            images,
            options,
            caller,
            keep,
            idempotency_key,
        };
        respond_with_turn(self.backend.stream_turn(submission).await?)
    }

    async fn compact(&self, request: Request<v1::CompactRequest>) -> Reply<Events> {
        let (who, v1::CompactRequest { session, options, caller, idempotency_key }) =
            split(request);
        let (source, work) = (Source::Exactly(session), Some(Work::Compact(Nothing {})));
        let base = Submission::new(convert::caller(&who, caller), source, work);
        let submission = Submission { call: "Compact", options, idempotency_key, ..base };
        respond_with_turn(self.backend.stream_turn(submission).await?)
    }

    async fn exec(&self, request: Request<Streaming<v1::ExecRequest>>) -> Reply<Events> {
        use v1::exec_request::Kind;
        let (who, mut messages) = split(request);
        let Some(Kind::Start(start)) = first_message(&mut messages).await?.kind else {
            return Err(Refusal::invalid("the first message of Exec must be `start`").into());
        };
        let submission = Submission {
            call: "Exec",
            source: non_empty(start.session).map_or(Source::New, Source::Session),
            work: Some(Work::Command(Command { words: start.command, terminal: start.terminal })),
            images: Vec::new(),
            options: start.options,
            caller: convert::caller(&who, start.caller),
            keep: start.keep,
            idempotency_key: start.idempotency_key,
        };
        let input = convert::terminal_inputs(messages, |message| match message.kind? {
            Kind::Stdin(bytes) => Some(TerminalInput::Bytes(bytes)),
            Kind::Resize(size) => Some(TerminalInput::Resize(size)),
            Kind::Start(_) => None,
        });
        respond_with_turn(self.backend.exec(submission, input).await?)
    }

    async fn open_interface(
        &self,
        request: Request<Streaming<v1::InterfaceRequest>>,
    ) -> Reply<Self::OpenInterfaceStream> {
        use v1::interface_request::Kind;
        let (who, mut messages) = split(request);
        let Some(Kind::Start(start)) = first_message(&mut messages).await?.kind else {
            let message = "the first message of OpenInterface must be `start`";
            return Err(Refusal::invalid(message).into());
        };
        let source = non_empty(start.session).map_or(Source::New, Source::Session);
        let work = non_empty(start.prompt).map(Work::Prompt);
        let base = Submission::new(convert::caller(&who, start.caller), source, work);
        let submission = Submission {
            call: "OpenInterface",
            options: start.options,
            images: start.images,
            keep: true,
            ..base
        };
        let input = convert::terminal_inputs(messages, |message| match message.kind? {
            Kind::Input(bytes) => Some(TerminalInput::Bytes(bytes)),
            Kind::Resize(size) => Some(TerminalInput::Resize(size)),
            Kind::Redraw(_) => Some(TerminalInput::Redraw),
            Kind::Start(_) => None,
        });
        let settings = start.terminal.unwrap_or_default();
        respond_with_stream(self.backend.open_interface(submission, settings, input).await?)
    }

    async fn create_session(
        &self,
        request: Request<v1::CreateSessionRequest>,
    ) -> Reply<v1::Session> {
        let (who, v1::CreateSessionRequest { source, options, caller, idempotency_key }) =
            split(request);
        let base = Submission::new(convert::caller(&who, caller), convert::opened(source)?, None);
        let submission =
            Submission { call: "CreateSession", options, keep: true, idempotency_key, ..base };
        respond(self.backend.create_session(submission).await)
    }

    async fn send_turn(
        &self,
        request: Request<v1::SendTurnRequest>,
    ) -> Reply<v1::SendTurnResponse> {
        let (who, request) = split(request);
        let v1::SendTurnRequest { session, prompt, images, options, caller, idempotency_key } =
            request;
        let (source, work) = (Source::Exactly(session), Some(Work::Prompt(prompt)));
        let (caller, keep) = (convert::caller(&who, caller), true);
        let submission = Submission {
            call: "SendTurn",
            source,
            work,
            images,
            options,
            caller,
            keep,
            idempotency_key,
        };
        respond(self.backend.send_turn(submission).await)
    }

    async fn attach(&self, request: Request<v1::AttachRequest>) -> Reply<Events> {
        if request.get_ref().serve {
            // A turn waits for whoever serves it.
            Principal::of(&request).require(Role::Remote)?;
        }
        let (session, request) = self.find(request, |it| &it.session).await?;
        respond_with_stream(self.backend.attach(session, request).await?)
    }

    async fn cancel(&self, request: Request<v1::CancelRequest>) -> Reply<v1::CancelResponse> {
        let (session, request) = self.find(request, |it| &it.session).await?;
        respond(self.backend.cancel(session, (request.turn > 0).then_some(request.turn)).await)
    }

    async fn close_session(&self, request: Request<v1::CloseSessionRequest>) -> Reply<v1::Session> {
        let (session, _) = self.find(request, |it| &it.session).await?;
        respond(self.backend.close_session(session).await)
    }

    async fn detach_session(
        &self,
        request: Request<v1::DetachSessionRequest>,
    ) -> Reply<v1::Handle> {
        let (session, _) = self.find(request, |it| &it.session).await?;
        respond(self.backend.detach_session(session).await)
    }

    async fn delete_session(
        &self,
        request: Request<v1::DeleteSessionRequest>,
    ) -> Reply<v1::DeleteSessionResponse> {
        let (session, request) = self.find(request, |it| &it.session).await?;
        let session = self.backend.delete_session(session, request.force).await?;
        Ok(Response::new(v1::DeleteSessionResponse { session }))
    }

    async fn get_session(&self, request: Request<v1::GetSessionRequest>) -> Reply<v1::Session> {
        let who = Principal::of(&request);
        let (session, _) = self.find(request, |it| &it.session).await?;
        Ok(Response::new(who.mask(self.backend.get_session(session).await?)))
    }

    async fn list_sessions(
        &self,
        request: Request<v1::ListSessionsRequest>,
    ) -> Reply<v1::ListSessionsResponse> {
        let (who, request) = split(request);
        let mut page = self.backend.list_sessions(&who.account(), request).await?;
        page.sessions = page.sessions.into_iter().map(|session| who.mask(session)).collect();
        Ok(Response::new(page))
    }

    async fn list_files(
        &self,
        request: Request<v1::ListFilesRequest>,
    ) -> Reply<v1::ListFilesResponse> {
        let (session, request) = self.find(request, |it| &it.session).await?;
        respond(self.backend.list_files(session, request).await)
    }

    async fn export_session(
        &self,
        request: Request<v1::ExportSessionRequest>,
    ) -> Reply<Self::ExportSessionStream> {
        let (session, _) = self.find(request, |it| &it.session).await?;
        respond_with_stream(self.backend.export_session(session).await?)
    }

    async fn import_session(
        &self,
        request: Request<Streaming<v1::ImportSessionRequest>>,
    ) -> Reply<v1::Session> {
        use v1::import_session_request::Kind;
        let (who, mut messages) = split(request);
        let Some(Kind::Start(start)) = first_message(&mut messages).await?.kind else {
            let message = "the first message of ImportSession must be `start`";
            return Err(Refusal::invalid(message).into());
        };
        let file = convert::input(messages, |message| match message.kind? {
            Kind::Data(bytes) => Some(bytes),
            Kind::Start(_) => None,
        });
        respond(self.backend.import_session(convert::caller(&who, None), start, file).await)
    }

    async fn diff(&self, request: Request<v1::DiffRequest>) -> Reply<Self::DiffStream> {
        if request.get_ref().patch.as_ref().is_some_and(|patch| patch.contents) {
            Principal::of(&request).require(Role::Remote)?;
        }
        let (session, request) = self.find(request, |it| &it.session).await?;
        respond_with_stream(self.backend.diff(session, request).await?)
    }

    async fn undo(&self, request: Request<v1::UndoRequest>) -> Reply<Events> {
        let (who, undo) = split(request);
        self.change_files(who, undo.session.clone(), Work::Undo(undo)).await
    }

    async fn apply(&self, request: Request<v1::ApplyRequest>) -> Reply<Events> {
        let (who, apply) = split(request);
        self.change_files(who, apply.session.clone(), Work::Apply(apply)).await
    }

    async fn discard(&self, request: Request<v1::DiscardRequest>) -> Reply<Events> {
        let (who, discard) = split(request);
        self.change_files(who, discard.session, Work::Discard(Nothing {})).await
    }

    async fn rewind(&self, request: Request<v1::RewindRequest>) -> Reply<Events> {
        let (who, rewind) = split(request);
        self.change_files(who, rewind.session.clone(), Work::Rewind(rewind)).await
    }

    async fn rebase(&self, request: Request<v1::RebaseRequest>) -> Reply<Events> {
        let (who, rebase) = split(request);
        self.change_files(who, rebase.session.clone(), Work::Rebase(rebase)).await
    }

    async fn preview(&self, request: Request<v1::PreviewRequest>) -> Reply<Self::PreviewStream> {
        let (who, mut request) = split(request);
        let session = self.backend.find(&who.account(), previewed_session(&mut request)?).await?;
        respond_with_stream(self.backend.preview(session, request).await?)
    }

    async fn watch(&self, request: Request<v1::WatchRequest>) -> Reply<Events> {
        let (who, request) = split(request);
        respond_with_stream(self.backend.watch(convert::caller(&who, None), request).await?)
    }

    async fn read_file(
        &self,
        request: Request<v1::ReadFileRequest>,
    ) -> Reply<Self::ReadFileStream> {
        let caller = convert::caller(&Principal::of(&request), None);
        let (session, request) = self.find(request, |it| &it.session).await?;
        respond_with_stream(self.backend.read_file(session, caller, request).await?)
    }

    async fn commit(&self, mut request: Request<v1::CommitRequest>) -> Reply<Self::CommitStream> {
        let caller = convert::caller(&Principal::of(&request), request.get_mut().caller.take());
        let (session, request) = self.find(request, |it| &it.session).await?;
        respond_with_stream(self.backend.commit(session, caller, request).await?)
    }

    async fn commit_changes(
        &self,
        request: Request<Streaming<v1::CommitChangesRequest>>,
    ) -> Reply<v1::Committed> {
        use v1::commit_changes_request::Kind;
        let (who, mut messages) = split(request);
        let Some(Kind::Start(mut start)) = first_message(&mut messages).await?.kind else {
            let message = "the first message of CommitChanges must be `start`";
            return Err(Refusal::invalid(message).into());
        };
        let caller = convert::caller(&who, start.request.as_mut().and_then(|it| it.caller.take()));
        let changes = stream::try_unfold(messages, |mut messages| async {
            match messages.message().await.ok().flatten().and_then(|message| message.kind) {
                Some(Kind::Change(change)) => Ok(Some((change, messages))),
                Some(Kind::End(_)) => Ok(None),
                _ => Err(Refusal::invalid(
                    "nothing was committed, because the changes were cut short",
                )),
            }
        });
        respond(self.backend.commit_changes(caller, start, changes.boxed()).await)
    }

    async fn list_approvals(
        &self,
        request: Request<v1::ListApprovalsRequest>,
    ) -> Reply<Self::ListApprovalsStream> {
        let (who, request) = split(request);
        let pending = self.backend.list_approvals(&who.account(), &request.session).await?;
        respond_with_stream(stream::iter(pending).map(Ok))
    }

    async fn answer_approval(
        &self,
        request: Request<v1::AnswerApprovalRequest>,
    ) -> Reply<v1::AnswerApprovalResponse> {
        let (who, request) = split(request);
        respond(self.backend.answer_approval(&who.account(), who.name().await, request).await)
    }

    async fn follow_activity(
        &self,
        request: Request<v1::FollowActivityRequest>,
    ) -> Reply<Self::FollowActivityStream> {
        let (who, request) = split(request);
        let meta = crate::request::meta::from_api(request.meta)?;
        let mut response = respond_with_stream(self.backend.follow_activity(who.account(), meta)?)?;
        // Some gRPC libraries show a refusal only at the first read, which would otherwise wait.
        response.metadata_mut().insert("cavvy-following", 1.into());
        Ok(response)
    }

    async fn check_policy(
        &self,
        request: Request<v1::CheckPolicyRequest>,
    ) -> Reply<v1::CheckPolicyResponse> {
        respond(blocking(move || policies::check(request.into_inner())).await)
    }

    async fn reply(&self, request: Request<v1::ReplyRequest>) -> Reply<v1::ReplyResponse> {
        let (who, request) = split(request);
        self.backend.reply(&who.account(), request).await?;
        Ok(Response::new(v1::ReplyResponse {}))
    }

    async fn say(&self, request: Request<v1::SayRequest>) -> Reply<v1::SayResponse> {
        let (session, request) = self.find(request, |it| &it.session).await?;
        respond(self.backend.say(session, request.text).await)
    }

    async fn get_usage(
        &self,
        request: Request<v1::GetUsageRequest>,
    ) -> Reply<v1::GetUsageResponse> {
        let (who, request) = split(request);
        respond(self.backend.get_usage(convert::caller(&who, None), request).await)
    }

    async fn get_storage(&self, request: Request<v1::GetStorageRequest>) -> Reply<v1::Storage> {
        respond(self.backend.get_storage(&Principal::of(&request).account()).await)
    }

    async fn prune_storage(
        &self,
        request: Request<v1::PruneStorageRequest>,
    ) -> Reply<v1::PruneStorageResponse> {
        let freed = Some(self.backend.prune_storage(Principal::of(&request).account()).await?);
        Ok(Response::new(v1::PruneStorageResponse { freed }))
    }

    async fn list_audit(
        &self,
        request: Request<v1::ListAuditRequest>,
    ) -> Reply<Self::ListAuditStream> {
        respond_with_stream(crate::audit::list(request.into_inner()).await?)
    }

    async fn doctor(&self, request: Request<v1::DoctorRequest>) -> Reply<v1::DoctorResponse> {
        let (who, v1::DoctorRequest { caller, variables }) = split(request);
        let checks = self.backend.doctor(convert::caller(&who, caller), variables).await?;
        Ok(Response::new(v1::DoctorResponse { checks }))
    }

    async fn list_harnesses(
        &self,
        request: Request<v1::ListHarnessesRequest>,
    ) -> Reply<v1::ListHarnessesResponse> {
        let (who, request) = split(request);
        let harnesses = self.backend.list_harnesses(convert::caller(&who, request.caller)).await?;
        Ok(Response::new(v1::ListHarnessesResponse { harnesses }))
    }

    async fn install(&self, request: Request<v1::InstallRequest>) -> Reply<Self::InstallStream> {
        let (who, mut request) = split(request);
        if who.role != Role::Owner {
            // npm runs on the host, and what it fetches then serves every caller.
            (request.caller, request.env) = Default::default();
        }
        let caller = convert::caller(&who, request.caller);
        respond_with_stream(self.backend.install(caller, request.harness, request.env).await?)
    }

    async fn drain(&self, request: Request<v1::DrainRequest>) -> Reply<Self::DrainStream> {
        if request.get_ref().undo {
            self.backend.undo_drain().await?;
            return respond_with_stream(stream::empty());
        }
        respond_with_stream(self.backend.drain().await?)
    }

    async fn shutdown(&self, _: Request<v1::ShutdownRequest>) -> Reply<v1::ShutdownResponse> {
        self.backend.shut_down().await;
        Ok(Response::new(v1::ShutdownResponse { pid: std::process::id() }))
    }

    async fn create_token(
        &self,
        request: Request<v1::CreateTokenRequest>,
    ) -> Reply<v1::CreateTokenResponse> {
        let request = request.into_inner();
        respond(self.tokens.update(move |all| tokens::create(all, &request)).await)
    }

    async fn set_token_budget(
        &self,
        request: Request<v1::SetTokenBudgetRequest>,
    ) -> Reply<v1::Token> {
        let request = request.into_inner();
        respond(self.tokens.update(move |all| tokens::set_budget(all, &request)).await)
    }

    async fn list_tokens(
        &self,
        _: Request<v1::ListTokensRequest>,
    ) -> Reply<v1::ListTokensResponse> {
        Ok(Response::new(tokens::list(self.tokens.current())))
    }

    async fn revoke_token(
        &self,
        request: Request<v1::RevokeTokenRequest>,
    ) -> Reply<v1::RevokeTokenResponse> {
        let name = request.into_inner().name;
        let name = self.tokens.update(move |all| all.revoke(&name).map(|()| name.clone())).await?;
        tracing::info!(name, "revoked a token");
        Ok(Response::new(v1::RevokeTokenResponse {}))
    }

    async fn get_identity(&self, request: Request<v1::GetIdentityRequest>) -> Reply<v1::Identity> {
        Ok(Response::new(Principal::of(&request).describe()))
    }

    async fn create_login(&self, request: Request<v1::CreateLoginRequest>) -> Reply<v1::Login> {
        let (who, request) = split(request);
        respond(self.console.create_login(&who, request).await)
    }

    async fn end_logins(
        &self,
        request: Request<v1::EndLoginsRequest>,
    ) -> Reply<v1::EndLoginsResponse> {
        let (who, request) = split(request);
        let ended = self.console.end_logins(&who, request.everyone).await?;
        Ok(Response::new(v1::EndLoginsResponse { ended }))
    }

    async fn get_listener(&self, _: Request<v1::GetListenerRequest>) -> Reply<v1::Listener> {
        Ok(Response::new(self.listener.clone()))
    }
}
