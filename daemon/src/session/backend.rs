//! Serves the public API with this daemon's own sessions.

use std::collections::HashMap;
use std::path::PathBuf;

use bytes::Bytes;
use cavvy_files::Step;
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{self, PendingApproval, preview_request};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::StreamReader;
use tokio_util::task::AbortOnDropHandle;

use super::intake::Submitted;
use super::request::{Cancelled, Request, Sender, apply, undo};
use super::{Sessions, approvals, describe, harnesses, watch};
use crate::blocking::blocking;
use crate::events::change_kind;
use crate::harness::command::CallerStreams;
use crate::plan::workdir;
use crate::request::account::Account;
use crate::request::backend::{
    Attachment, Backend, Input, Items, Result, TurnStream, empty_preview,
};
use crate::request::caller::Caller;
use crate::request::options::api::{no_fleet, slim};
use crate::request::submission::Submission;

/// The backend of a daemon, which runs the turns itself.
pub struct LocalBackend(pub Sessions);

impl LocalBackend {
    async fn submit(&self, submission: Submission) -> Result<Submitted> {
        self.0.submit(Request::new(submission, Sender::Client)?.0).await
    }

    async fn check_workdir(&self, caller: &Caller, path: &str) -> Result<()> {
        self.0.refresh().await?;
        workdir::admit(self.0.config(), caller, path).await
    }
}

#[tonic::async_trait]
impl Backend for LocalBackend {
    /// Its whole id.
    type Session = String;

    async fn find(&self, account: &Account, name: &str) -> Result<String> {
        self.0.resolve(account, name).await
    }

    async fn create_session(&self, submission: Submission) -> Result<v1::Session> {
        describe::with_memory(&self.0, &self.submit(submission).await?.session).await
    }

    async fn send_turn(&self, submission: Submission) -> Result<v1::SendTurnResponse> {
        let Submitted { session, turn, .. } = self.submit(submission).await?;
        Ok(v1::SendTurnResponse { session, turn })
    }

    async fn stream_turn(&self, submission: Submission) -> Result<TurnStream> {
        let Submitted { session, turn, cursor, .. } = self.submit(submission).await?;
        Ok(TurnStream { session, turn, events: cursor.serving().into_stream() })
    }

    async fn exec(&self, submission: Submission, mut input: Input) -> Result<TurnStream> {
        let (request, terminal) = Request::new(submission, Sender::Client)?;
        let CallerStreams { stdin, output } = terminal.expect("the work of an exec is a command");
        let Submitted { session, turn, cursor, repeated } = self.0.submit(request).await?;
        let feeder = AbortOnDropHandle::new(tokio::spawn(async move {
            while let Some(Ok(bytes)) = input.next().await {
                // Input that the command no longer reads is dropped.
                let _ = stdin.send(bytes.into()).await;
            }
        }));
        // The journal has only the start and the end of the output, so each event gets its chunk
        // from the terminal. A chunk is queued before its event is journaled, so it is there in
        // time.
        let mut output = (!repeated).then_some(output);
        let fill = move |mut event: v1::Event| {
            let _lives_with_the_stream = &feeder;
            if let (Some(Kind::Output(kept)), Some(output)) = (&mut event.kind, &mut output) {
                if kept.tail {
                    kept.data.clear();
                } else if let Ok((stream, bytes)) = output.try_recv() {
                    let (stream, data) = (stream.into(), bytes.into());
                    *kept = v1::Output { stream, data, ..Default::default() };
                }
            }
            event
        };
        Ok(TurnStream { session, turn, events: cursor.into_stream().map_ok(fill).boxed() })
    }

    async fn import_session(
        &self,
        caller: Caller,
        start: v1::ImportStart,
        file: Input,
    ) -> Result<v1::Session> {
        no_fleet(start.runner.is_empty())?;
        self.check_workdir(&caller, &start.workdir).await?;
        let file = StreamReader::new(file.map_ok(Bytes::from));
        self.0.import(start.workdir, caller.account.id, None, file).await.map(describe::session)
    }

    async fn attach(&self, session: String, how: Attachment) -> Result<Items<v1::Event>> {
        let cursor = self.0.attach(&session, how.from_seq, how.follow, how.turn).await?;
        Ok(if how.serve { cursor.serving() } else { cursor }.into_stream())
    }

    async fn cancel(&self, session: String, turn: Option<u32>) -> Result<v1::CancelResponse> {
        let Cancelled { ended, withdrawn } = self.0.cancel(&session, turn).await?;
        Ok(v1::CancelResponse { ended, withdrawn })
    }

    async fn say(&self, session: String, text: String) -> Result<v1::SayResponse> {
        Ok(v1::SayResponse { turn: self.0.say(&session, text).await? })
    }

    async fn close_session(&self, session: String) -> Result<v1::Session> {
        self.0.close(&session).await?;
        self.get_session(session).await
    }

    async fn detach_session(&self, session: String) -> Result<v1::Handle> {
        self.0.detach(&session).await?;
        Ok(describe::handle(&self.0.get(&session).await?.record))
    }

    async fn delete_session(&self, session: String, force: bool) -> Result<String> {
        self.0.remove(&session, force).await
    }

    async fn get_session(&self, session: String) -> Result<v1::Session> {
        describe::with_memory(&self.0, &session).await
    }

    async fn export_session(&self, session: String) -> Result<Items<v1::ExportChunk>> {
        let pieces = ReceiverStream::new(self.0.export(&session).await?);
        Ok(pieces.map_ok(|data| v1::ExportChunk { data }).boxed())
    }

    async fn list_files(
        &self,
        session: String,
        request: v1::ListFilesRequest,
    ) -> Result<v1::ListFilesResponse> {
        self.0.files(&session, request.turn, &request.page).await
    }

    async fn diff(
        &self,
        session: String,
        request: v1::DiffRequest,
    ) -> Result<Items<v1::FileChange>> {
        self.0.diff(v1::DiffRequest { session, ..request }).await
    }

    async fn preview(
        &self,
        session: String,
        request: v1::PreviewRequest,
    ) -> Result<Items<v1::PlannedChange>> {
        let request = match request.request.ok_or_else(empty_preview)? {
            preview_request::Request::Undo(request) => undo(&request),
            preview_request::Request::Apply(request) => apply(&request)?,
        };
        let planned = |step: Step| v1::PlannedChange {
            path: step.path.to_string_lossy().into(),
            kind: change_kind(&step.kind).into(),
            conflict: step.conflict.unwrap_or_default(),
            unrestorable: step.unrestorable,
            left_out: false,
        };
        let left_out = |folder: PathBuf| v1::PlannedChange {
            path: folder.to_string_lossy().into(),
            left_out: true,
            ..Default::default()
        };
        let preview = self.0.preview(&session, request).await?;
        let changes = preview.steps.into_iter().map(planned);
        Ok(stream::iter(changes.chain(preview.withheld.into_iter().map(left_out))).map(Ok).boxed())
    }

    async fn list_sessions(
        &self,
        account: &Account,
        request: v1::ListSessionsRequest,
    ) -> Result<v1::ListSessionsResponse> {
        let (page, next_page) = self.0.list(account, &request.page, request.page_size).await?;
        let mut sessions: Vec<_> = page.into_iter().map(describe::session).collect();
        sessions.iter_mut().flat_map(|session| &mut session.options).for_each(slim);
        Ok(v1::ListSessionsResponse { sessions, next_page: next_page.unwrap_or_default() })
    }

    async fn list_approvals(&self, account: &Account, name: &str) -> Result<Vec<PendingApproval>> {
        let session = if name.is_empty() { None } else { Some(self.find(account, name).await?) };
        let mut waiting = self.0.pending().approvals(session.as_deref());
        waiting.retain(|pending| self.0.is_live_for(account, &pending.session));
        Ok(waiting)
    }

    async fn answer_approval(
        &self,
        account: &Account,
        by: String,
        request: v1::AnswerApprovalRequest,
    ) -> Result<v1::AnswerApprovalResponse> {
        approvals::answer(&self.0, |session| self.0.is_live_for(account, session), by, request)
    }

    async fn reply(&self, account: &Account, request: v1::ReplyRequest) -> Result<()> {
        approvals::reply(&self.0, |session| self.0.is_live_for(account, session), request)
    }

    async fn get_storage(&self, account: &Account) -> Result<v1::Storage> {
        self.0.storage(account).await
    }

    async fn prune_storage(&self, account: Account) -> Result<v1::StorageSizes> {
        self.0.prune(account).await
    }

    async fn watch(&self, caller: Caller, request: v1::WatchRequest) -> Result<Items<v1::Event>> {
        self.check_workdir(&caller, &request.path).await?;
        watch::stream(&self.0, request).await
    }

    async fn doctor(&self, caller: Caller, variables: Vec<String>) -> Result<Vec<v1::Check>> {
        self.0.refresh().await?;
        Ok(crate::doctor::run_checks(self.0.launcher(), caller, &variables).await)
    }

    async fn list_harnesses(&self, caller: Caller) -> Result<Vec<v1::Harness>> {
        self.0.refresh().await?;
        let sessions = self.0.clone();
        Ok(blocking(move || harnesses::list(&sessions, &caller)).await)
    }

    async fn install(
        &self,
        caller: Caller,
        harness: String,
        env: HashMap<String, String>,
    ) -> Result<Items<v1::InstallProgress>> {
        self.0.refresh().await?;
        harnesses::install(self.0.clone(), caller, &harness, env)
    }

    async fn shutdown(&self) {
        self.0.halt().await;
    }
}
