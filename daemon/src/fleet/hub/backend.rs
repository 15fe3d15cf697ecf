//! Serves the public API with a fleet of runners.

use std::collections::HashMap;
use std::sync::Arc;

use cavvy_link::order::Work;
use cavvy_link::{Answer, SessionReply};
use cavvy_proto::v1::{self, PendingApproval, Storage, StorageSizes, preview_request};
use futures_util::{StreamExt, TryStreamExt};

use super::channel::Channel;
use super::cursor::Cursor;
use super::intake::AcceptedTurn;
use super::requirements::Requirements;
use super::state::{CasRetry, StoredSession};
use super::view::SessionDigest;
use super::{Hub, exec, record};
use crate::auth::tokens::{TokenStore, Tokens};
use crate::request::backend::{
    Backend, Input, Items, Result, TerminalInputs, TurnStream, previewed_session,
};
use crate::request::meta::Meta;
use crate::request::submission::{Source, Submission};
use crate::request::{Account, Caller, Reason, Refusal, no_running_turn};
use crate::text::non_empty;

/// The backend of a hub, which answers from its own records or asks a session's runner.
#[derive(Clone)]
pub struct HubBackend(pub Arc<Hub>);

fn refuse_upload(session: &StoredSession) -> Result<()> {
    let message = "the session works on an uploaded copy: `cavvy apply` brings its changes to your folder, and `cavvy undo` takes a turn back";
    record::upload(&session.record).map_or(Ok(()), |_| Err(Refusal::invalid(message)))
}

fn commits_at_the_client() -> Refusal {
    Refusal::invalid(
        "an uploaded session is committed by a daemon on the machine that has its folder; run `cavvy commit` there",
    )
}

/// A runner's streamed answer, for a client.
fn forward<T: Send + 'static>(channel: &Channel, items: tonic::Streaming<T>) -> Items<T> {
    let channel = channel.clone();
    items.map_err(move |status| channel.refusal(status)).boxed()
}

#[tonic::async_trait]
impl Backend for HubBackend {
    type Session = StoredSession;

    async fn find(&self, account: &Account, name: &str) -> Result<StoredSession> {
        self.0.session_for(account, name).await
    }

    fn id(session: &StoredSession) -> &str {
        &session.record.id
    }

    async fn create_session(&self, submission: Submission) -> Result<v1::Session> {
        self.0.open_session(submission).await
    }

    async fn send_turn(&self, submission: Submission) -> Result<v1::SendTurnResponse> {
        let AcceptedTurn { session, turn, .. } = self.0.submit(submission).await?;
        Ok(v1::SendTurnResponse { session, turn })
    }

    async fn stream_turn(&self, submission: Submission) -> Result<TurnStream> {
        if let Some(Work::Apply(_) | Work::Discard(_)) = &submission.work
            && let Source::Exactly(name) = &submission.source
        {
            refuse_upload(&self.find(&submission.caller.account, name).await?)?;
        }
        let AcceptedTurn { session, turn, .. } = self.0.submit(submission).await?;
        let cursor = Cursor::of_turn(self.0.clone(), session.clone(), turn).serving();
        Ok(TurnStream { session, turn, events: cursor.into_stream() })
    }

    async fn exec(&self, submission: Submission, input: TerminalInputs) -> Result<TurnStream> {
        exec::exec(&self.0, submission, input).await
    }

    /// An interface starts its turns on the runner, and a hub has to number every turn itself.
    async fn open_interface(
        &self,
        submission: Submission,
        _: v1::TerminalSettings,
        _: TerminalInputs,
    ) -> Result<Items<v1::InterfaceResponse>> {
        if let Source::Session(name) = &submission.source {
            self.find(&submission.caller.account, name).await?;
        }
        let message = "a hub cannot show a runtime's own interface; use `cavvy chat`, or give \
                       --server the remote listener of a daemon";
        Err(Refusal::new(Reason::CapabilityUnsupported, message))
    }

    async fn import_session(
        &self,
        caller: Caller,
        start: v1::ImportStart,
        file: Input,
    ) -> Result<v1::Session> {
        self.0.import(caller.account.id, start, file).await
    }

    async fn attach(
        &self,
        session: StoredSession,
        request: v1::AttachRequest,
    ) -> Result<Items<v1::Event>> {
        let cursor = Cursor::attach(self.0.clone(), session.record, &request).await?;
        Ok(if request.serve { cursor.serving() } else { cursor }.into_stream())
    }

    async fn cancel(
        &self,
        mut session: StoredSession,
        turn: Option<u32>,
    ) -> Result<v1::CancelResponse> {
        self.0.cancel(&mut session, turn).await
    }

    async fn say(&self, session: StoredSession, text: String) -> Result<v1::SayResponse> {
        if !record::is_running(&session.record) {
            return Err(no_running_turn());
        }
        let (channel, session) = self.0.runner_of(&session.record).await?;
        // This call has no time limit, since an input policy may hold it until its ask is answered.
        let said = channel.api().say(v1::SayRequest { session, text }).await;
        Ok(said.map_err(|status| channel.refusal(status))?.into_inner())
    }

    async fn close_session(&self, mut session: StoredSession) -> Result<v1::Session> {
        self.0.cancel(&mut session, None).await?;
        let close = async |channel: Channel, session| {
            channel.call(channel.api().close_session(v1::CloseSessionRequest { session })).await
        };
        let theirs = self.0.call_if_placed(&session.record, close).await?;
        self.0.mark_closed(&mut session).await?;
        Ok(record::describe(&session.record, theirs))
    }

    async fn detach_session(&self, mut session: StoredSession) -> Result<v1::Handle> {
        self.0.mark_closed(&mut session).await?;
        let detach = async |channel: Channel, session| {
            channel.call(channel.api().detach_session(v1::DetachSessionRequest { session })).await
        };
        let theirs = self.0.call_if_placed(&session.record, detach).await?.unwrap_or_default();
        let own = record::describe(&session.record, None).handle.unwrap_or_default();
        let native_session_id =
            non_empty(theirs.native_session_id).unwrap_or(own.native_session_id);
        Ok(v1::Handle { native_session_id, ..own })
    }

    async fn delete_session(&self, session: StoredSession, force: bool) -> Result<String> {
        self.0.remove(session, force).await
    }

    async fn get_session(&self, session: StoredSession) -> Result<v1::Session> {
        self.0.describe(&session.record).await
    }

    async fn export_session(&self, session: StoredSession) -> Result<Items<v1::ExportChunk>> {
        let (channel, session) = self.0.runner_of(&session.record).await?;
        let request = v1::ExportSessionRequest { session };
        Ok(forward(&channel, channel.call(channel.api().export_session(request)).await?))
    }

    async fn list_files(
        &self,
        session: StoredSession,
        request: v1::ListFilesRequest,
    ) -> Result<v1::ListFilesResponse> {
        let (channel, session) = self.0.runner_of(&session.record).await?;
        channel.call(channel.api().list_files(v1::ListFilesRequest { session, ..request })).await
    }

    async fn diff(
        &self,
        session: StoredSession,
        request: v1::DiffRequest,
    ) -> Result<Items<v1::FileChange>> {
        let (channel, session) = self.0.runner_of(&session.record).await?;
        let request = v1::DiffRequest { session, ..request };
        Ok(forward(&channel, channel.call(channel.api().diff(request)).await?))
    }

    async fn preview(
        &self,
        session: StoredSession,
        mut request: v1::PreviewRequest,
    ) -> Result<Items<v1::PlannedChange>> {
        if let Some(preview_request::Request::Apply(_)) = &request.request {
            refuse_upload(&session)?;
        }
        let (channel, local) = self.0.runner_of(&session.record).await?;
        *previewed_session(&mut request)? = local;
        Ok(forward(&channel, channel.call(channel.api().preview(request)).await?))
    }

    async fn read_file(
        &self,
        session: StoredSession,
        _: Caller,
        request: v1::ReadFileRequest,
    ) -> Result<Items<v1::FileChunk>> {
        let (channel, session) = self.0.runner_of(&session.record).await?;
        let request = v1::ReadFileRequest { session, ..request };
        Ok(forward(&channel, channel.call(channel.api().read_file(request)).await?))
    }

    async fn commit(
        &self,
        session: StoredSession,
        caller: Caller,
        request: v1::CommitRequest,
    ) -> Result<Items<v1::CommitResponse>> {
        if record::upload(&session.record).is_some() {
            return Err(commits_at_the_client());
        } else if !session.record.pending.is_empty() {
            return Err(crate::request::busy());
        }
        // The runner gets only the variables that a push may need.
        let named = request.secrets.iter().map(|entry| cavvy_proto::secret_name(entry));
        let named: Vec<_> =
            named.chain(session.record.variables.iter().map(String::as_str)).collect();
        let env =
            caller.env.into_iter().filter(|(name, _)| request.push && named.contains(&&**name));
        let caller = Some(v1::Caller { env: env.collect(), ..Default::default() });
        let (channel, session) = self.0.runner_of(&session.record).await?;
        let request = v1::CommitRequest { session, caller, ..request };
        Ok(forward(&channel, channel.call(channel.api().commit(request)).await?))
    }

    async fn commit_changes(
        &self,
        _: Caller,
        _: v1::CommitChangesStart,
        _: Items<v1::FileChange>,
    ) -> Result<v1::Committed> {
        Err(commits_at_the_client())
    }

    async fn list_sessions(
        &self,
        account: &Account,
        request: v1::ListSessionsRequest,
    ) -> Result<v1::ListSessionsResponse> {
        self.0.list(account, request).await
    }

    async fn list_approvals(&self, account: &Account, name: &str) -> Result<Vec<PendingApproval>> {
        self.0.approvals(account, name).await
    }

    fn follow_activity(&self, account: Account, meta: Meta) -> Result<Items<v1::Activity>> {
        let hub = self.0.clone();
        self.0.activity.follow(account, meta, move |id, turn| hub.clone().until_finished(id, turn))
    }

    async fn answer_approval(
        &self,
        account: &Account,
        by: String,
        answer: v1::AnswerApprovalRequest,
    ) -> Result<v1::AnswerApprovalResponse> {
        let (session, channel, local, id) =
            self.0.resolve_public_id(account, "approval", &answer.id).await?;
        let request = Some(v1::AnswerApprovalRequest { id, ..answer });
        channel.call(channel.api().answer_approval(Answer { local, request, by })).await?;
        Ok(v1::AnswerApprovalResponse { session })
    }

    async fn reply(&self, account: &Account, reply: v1::ReplyRequest) -> Result<()> {
        let (_, channel, local, id) =
            self.0.resolve_public_id(account, "request", &reply.id).await?;
        let request = Some(v1::ReplyRequest { id, ..reply });
        channel.call(channel.api().reply(SessionReply { local, request })).await.map(drop)
    }

    /// What JetStream holds. Each runner reports its own state folder.
    async fn get_usage(
        &self,
        caller: Caller,
        request: v1::GetUsageRequest,
    ) -> Result<v1::GetUsageResponse> {
        self.0.usage(caller, &request).await
    }

    async fn get_storage(&self, account: &Account) -> Result<Storage> {
        let journal = self.0.events.bytes().await?
            + self.0.state.bytes().await?
            + self.0.ledger.bytes().await?;
        let uploads = self.0.chunks.bytes().await.map_err(Refusal::storage)?;
        let is_seen = |session: &&SessionDigest| account.sees(&session.creator);
        Ok(Storage {
            sizes: Some(StorageSizes { journal, uploads, ..StorageSizes::default() }),
            session_count: self.0.view().sessions.values().filter(is_seen).count() as u64,
            ..Storage::default()
        })
    }

    /// Unused chunks still stay for a day, because a client may be about to name those that it has
    /// sent.
    async fn prune_storage(&self, _: Account) -> Result<StorageSizes> {
        let size = async || self.0.chunks.bytes().await.map_err(Refusal::storage);
        let before = size().await?;
        self.0.sweep_chunks().await?;
        Ok(StorageSizes { uploads: before.saturating_sub(size().await?), ..Default::default() })
    }

    async fn watch(&self, _: Caller, mut request: v1::WatchRequest) -> Result<Items<v1::Event>> {
        let requirements =
            Requirements { runner: std::mem::take(&mut request.runner), ..Requirements::default() };
        let request = &request;
        let watch = |channel: Channel, _| async move {
            Ok(forward(&channel, channel.call(channel.api().watch(request.clone())).await?))
        };
        let events = self.0.try_runners(&requirements, watch).await?;
        // A runner must not be able to pass its events off as a session's.
        Ok(events.map_ok(|event| v1::Event { session: String::new(), turn: 0, ..event }).boxed())
    }

    async fn doctor(&self, _: Caller, _: Vec<String>) -> Result<Vec<v1::Check>> {
        Ok(self.0.doctor())
    }

    async fn list_harnesses(&self, _: Caller) -> Result<Vec<v1::Harness>> {
        let list = |channel: Channel, _| async move {
            channel.call(channel.api().list_harnesses(v1::ListHarnessesRequest::default())).await
        };
        let mut all = self.0.try_runners(&Requirements::default(), list).await?.harnesses;
        for harness in all.iter_mut().filter(|harness| harness.program.is_empty()) {
            let requirements =
                Requirements { harness: harness.name.clone(), ..Requirements::default() };
            let elsewhere =
                self.0.try_runners(&requirements, list).await.unwrap_or_default().harnesses;
            if let Some(other) = elsewhere.into_iter().find(|other| other.name == harness.name) {
                *harness = other;
            }
        }
        Ok(all)
    }

    async fn install(
        &self,
        _: Caller,
        _: String,
        _: HashMap<String, String>,
    ) -> Result<Items<v1::InstallProgress>> {
        Err(Refusal::invalid("a hub runs no runtime; run `cavvy install` on each runner's machine"))
    }

    async fn drain(&self) -> Result<Items<v1::DrainProgress>> {
        self.0.clone().drain().await
    }

    async fn undo_drain(&self) -> Result<()> {
        self.0.set_draining(false).await
    }

    async fn shut_down(&self) {
        self.0.stop.cancel();
    }
}

#[tonic::async_trait]
impl TokenStore for HubBackend {
    fn current(&self) -> &Tokens {
        &self.0.tokens
    }

    /// Changes a copy of the tokens, which takes effect on every hub once it is stored.
    async fn update<T: Send + 'static>(
        &self,
        change: impl for<'a> Fn(&'a Tokens) -> Result<T> + Send + Sync + 'static,
    ) -> Result<T> {
        let retry = CasRetry::begin();
        loop {
            let stored = self.0.state.last("tokens").await?;
            let tokens = Tokens::decode(&stored.bytes).map_err(Refusal::storage)?;
            let outcome = change(&tokens)?;
            if self.0.write("tokens", stored.revision, tokens.encode()).await?.is_some() {
                return Ok(outcome);
            }
            retry.check()?;
        }
    }
}
