//! Serves the public API with this daemon's own sessions.

use std::collections::HashMap;
use std::path::PathBuf;

use bytes::Bytes;
use cavvy_files::Step;
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{self, PendingApproval, SessionState, preview_request};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::StreamReader;

use super::intake::Submitted;
use super::queries::{page_after, page_size, page_start};
use super::registry::run_to_completion;
use super::request::{Request, Sender, apply, rewind, undo};
use super::{Sessions, approvals, describe, harnesses, watch};
use crate::blocking::blocking;
use crate::events::change_kind;
use crate::history::memory::Memory;
use crate::plan::workdir;
use crate::request::backend::{
    Backend, Input, Items, Result, TerminalInputs, TurnStream, empty_preview,
};
use crate::request::meta::Meta;
use crate::request::options::api::{no_fleet, slim};
use crate::request::submission::Submission;
use crate::request::{Account, Caller, Refusal, no_running_turn};
use crate::terminal;

const MAX_SAY: usize = 64 << 10;

impl Sessions {
    async fn submit_for_client(&self, submission: Submission) -> Result<Submitted> {
        self.submit(Request::new(submission, Sender::Client)?.0).await
    }

    async fn check_workdir(&self, caller: &Caller, path: &str) -> Result<()> {
        self.refresh().await?;
        workdir::admit(self.config(), caller, path).await
    }
}

#[tonic::async_trait]
impl Backend for Sessions {
    /// Its whole id.
    type Session = String;

    async fn find(&self, account: &Account, name: &str) -> Result<String> {
        if self.is_live_for(account, name) {
            return Ok(name.into());
        }
        Ok(self.record_for(account, name).await?.id.into())
    }

    fn id(session: &String) -> &str {
        session
    }

    async fn create_session(&self, submission: Submission) -> Result<v1::Session> {
        self.get_session(self.submit_for_client(submission).await?.session).await
    }

    async fn send_turn(&self, submission: Submission) -> Result<v1::SendTurnResponse> {
        let Submitted { session, turn, .. } = self.submit_for_client(submission).await?;
        Ok(v1::SendTurnResponse { session, turn })
    }

    async fn stream_turn(&self, submission: Submission) -> Result<TurnStream> {
        let Submitted { session, turn, cursor, .. } = self.submit_for_client(submission).await?;
        Ok(TurnStream { session, turn, events: cursor.serving().into_stream() })
    }

    async fn exec(&self, submission: Submission, input: TerminalInputs) -> Result<TurnStream> {
        let (request, streams) = Request::new(submission, Sender::Client)?;
        let streams = streams.expect("the work of an exec is a command");
        let Submitted { session, turn, cursor, repeated } = self.submit(request).await?;
        let (has_terminal, output) = (streams.has_terminal(), streams.feed(input));
        if has_terminal && !repeated {
            let events = terminal::exec::interleave(cursor.into_stream(), output.into_stream());
            return Ok(TurnStream { session, turn, events });
        }
        // The journal has only the start and the end of the output, so each event gets its chunk
        // from the terminal. A chunk is queued before its event is journaled, so it is there in
        // time.
        let mut output = (!repeated).then_some(output);
        let fill = move |mut event: v1::Event| {
            if let (Some(Kind::Output(kept)), Some(output)) = (&mut event.kind, &mut output) {
                if kept.tail {
                    kept.data.clear();
                } else if let Ok((stream, bytes)) = output.chunks.try_recv() {
                    let (stream, data) = (stream.into(), bytes.into());
                    *kept = v1::Output { stream, data, ..Default::default() };
                }
            }
            event
        };
        Ok(TurnStream { session, turn, events: cursor.into_stream().map_ok(fill).boxed() })
    }

    async fn open_interface(
        &self,
        submission: Submission,
        settings: v1::TerminalSettings,
        input: TerminalInputs,
    ) -> Result<Items<v1::InterfaceResponse>> {
        let (session, output) = Self::open_interface(self, submission, settings, input).await?;
        let first = stream::iter([v1::interface_response::Kind::Session(session)]);
        let responses = first.chain(output);
        Ok(responses.map(|kind| Ok(v1::InterfaceResponse { kind: Some(kind) })).boxed())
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
        self.import(start.workdir, caller.account.id, None, file).await
    }

    async fn attach(
        &self,
        session: String,
        request: v1::AttachRequest,
    ) -> Result<Items<v1::Event>> {
        let cursor = self.cursor(&session, &request).await?;
        Ok(if request.serve { cursor.serving() } else { cursor }.into_stream())
    }

    async fn cancel(&self, session: String, turn: Option<u32>) -> Result<v1::CancelResponse> {
        self.handle(&session).await?.cancel(turn).await
    }

    async fn say(&self, session: String, text: String) -> Result<v1::SayResponse> {
        if text.trim().is_empty() || text.len() > MAX_SAY {
            return Err(Refusal::invalid("the message must not be empty, and may have 64 KiB"));
        }
        let handle = self.handle(&session).await?;
        let running = || handle.status.borrow().enforcer.upgrade().filter(|it| it.is_open());
        // A turn that was just accepted takes messages from its first event on.
        let last_seq = handle.status.borrow().last_seq;
        if running().is_none() {
            handle
                .until(|status| status.state != SessionState::Running || status.last_seq > last_seq)
                .await;
        }
        let enforcer = running().ok_or_else(no_running_turn)?;
        let turn = run_to_completion(async move { enforcer.say(text).await }).await?;
        Ok(v1::SayResponse { turn })
    }

    async fn close_session(&self, session: String) -> Result<v1::Session> {
        self.handle(&session).await?.close().await?;
        self.get_session(session).await
    }

    async fn detach_session(&self, session: String) -> Result<v1::Handle> {
        self.handle(&session).await?.release().await?;
        Ok(describe::handle(&self.record(&session).await?))
    }

    async fn delete_session(&self, session: String, force: bool) -> Result<String> {
        self.remove(&session, force).await
    }

    async fn get_session(&self, session: String) -> Result<v1::Session> {
        let record = self.record(&session).await?;
        let (id, session) = (record.id.clone(), self.describe(record));
        let memory = std::mem::take(&mut *Memory::load(self.journal(), &id).await?.state());
        Ok(v1::Session {
            labels: memory.labels.into_iter().collect(),
            tasks: memory.tasks.into_iter().map(v1::Task::from).collect(),
            goal: memory.goal,
            parent: memory.parent,
            ..session
        })
    }

    async fn export_session(&self, session: String) -> Result<Items<v1::ExportChunk>> {
        let pieces = ReceiverStream::new(self.export(&session).await?);
        Ok(pieces.map_ok(|data| v1::ExportChunk { data }).boxed())
    }

    async fn list_files(
        &self,
        session: String,
        request: v1::ListFilesRequest,
    ) -> Result<v1::ListFilesResponse> {
        self.files(&session, request.turn, &request.page).await
    }

    async fn diff(
        &self,
        session: String,
        request: v1::DiffRequest,
    ) -> Result<Items<v1::FileChange>> {
        self.changes(v1::DiffRequest { session, ..request }).await
    }

    async fn preview(
        &self,
        session: String,
        request: v1::PreviewRequest,
    ) -> Result<Items<v1::PlannedChange>> {
        let request = match request.request.ok_or_else(empty_preview)? {
            preview_request::Request::Undo(request) => undo(&request),
            preview_request::Request::Apply(request) => apply(&request)?,
            preview_request::Request::Rewind(request) => rewind(&request),
        };
        let planned = |step: Step| v1::PlannedChange {
            path: step.path.to_string_lossy().into(),
            kind: change_kind(&step.kind).into(),
            conflict: step.conflict.unwrap_or_default(),
            unrestorable: step.unrestorable,
            left_out: false,
            merged: step.is_merged,
            hunks: step.hunks,
        };
        let left_out = |folder: PathBuf| v1::PlannedChange {
            path: folder.to_string_lossy().into(),
            left_out: true,
            ..Default::default()
        };
        let (handle, sessions) = (self.handle(&session).await?, self.clone());
        // A stage that it mounts must be unmounted before the session's next turn.
        let preview = run_to_completion(async move {
            sessions.refresh().await?;
            handle.preview(request).await
        })
        .await?;
        let changes = preview.steps.into_iter().map(planned);
        Ok(stream::iter(changes.chain(preview.withheld.into_iter().map(left_out))).map(Ok).boxed())
    }

    async fn read_file(
        &self,
        session: String,
        caller: Caller,
        request: v1::ReadFileRequest,
    ) -> Result<Items<v1::FileChunk>> {
        self.read(caller, v1::ReadFileRequest { session, ..request }).await
    }

    async fn commit(
        &self,
        session: String,
        caller: Caller,
        request: v1::CommitRequest,
    ) -> Result<Items<v1::CommitResponse>> {
        self.commit_session(caller, v1::CommitRequest { session, ..request }).await
    }

    async fn commit_changes(
        &self,
        caller: Caller,
        start: v1::CommitChangesStart,
        changes: Items<v1::FileChange>,
    ) -> Result<v1::Committed> {
        self.check_workdir(&caller, &start.workdir).await?;
        self.commit_brought(caller, start, changes).await
    }

    async fn list_sessions(
        &self,
        account: &Account,
        request: v1::ListSessionsRequest,
    ) -> Result<v1::ListSessionsResponse> {
        let (after, size) = (page_start(&request.page)?, page_size(request.page_size));
        let mut filter = crate::request::SessionFilter::new(account, request.filter)?;
        if let Some(path) = &mut filter.workdir {
            // The folder may be gone, and still have sessions.
            let real = tokio::fs::canonicalize(&path).await.ok();
            if let Some(real) = real.as_deref().and_then(|real| real.to_str()) {
                *path = real.into();
            }
        }
        if let Some(waiting) = &mut filter.waiting {
            waiting.extend(self.pending().waiting_sessions());
        }
        let mut records = self.journal().sessions(filter, after, size + 1).await?;
        let more = records.len() > size as usize;
        records.truncate(size as usize);
        let next_page =
            records.last().filter(|_| more).map(|last| page_after(last.updated, &last.id));
        let mut sessions: Vec<_> =
            records.into_iter().map(|record| self.describe(record)).collect();
        sessions.iter_mut().flat_map(|session| &mut session.options).for_each(slim);
        Ok(v1::ListSessionsResponse { sessions, next_page: next_page.unwrap_or_default() })
    }

    async fn list_approvals(&self, account: &Account, name: &str) -> Result<Vec<PendingApproval>> {
        let session = if name.is_empty() { None } else { Some(self.find(account, name).await?) };
        let mut waiting = self.pending().approvals(session.as_deref());
        waiting.retain(|pending| self.is_live_for(account, &pending.session));
        Ok(waiting)
    }

    fn follow_activity(&self, account: Account, meta: Meta) -> Result<Items<v1::Activity>> {
        let sessions = self.clone();
        self.activity().follow(account, meta, move |session, turn| {
            let handle = sessions.loaded(&session);
            async move {
                if let Some(handle) = handle {
                    handle.until(|status| status.finished >= turn).await;
                }
            }
        })
    }

    async fn answer_approval(
        &self,
        account: &Account,
        by: String,
        request: v1::AnswerApprovalRequest,
    ) -> Result<v1::AnswerApprovalResponse> {
        approvals::answer(self, |session| self.is_live_for(account, session), by, request)
    }

    async fn reply(&self, account: &Account, request: v1::ReplyRequest) -> Result<()> {
        approvals::reply(self, |session| self.is_live_for(account, session), request)
    }

    async fn get_usage(
        &self,
        caller: Caller,
        request: v1::GetUsageRequest,
    ) -> Result<v1::GetUsageResponse> {
        // While an edit of the configuration is wrong, the budgets from before it are in force.
        let _ = self.refresh().await;
        self.ledger().report(&caller, &request).await
    }

    async fn get_storage(&self, account: &Account) -> Result<v1::Storage> {
        self.storage(account).await
    }

    async fn prune_storage(&self, account: Account) -> Result<v1::StorageSizes> {
        self.prune(account).await
    }

    async fn watch(&self, caller: Caller, request: v1::WatchRequest) -> Result<Items<v1::Event>> {
        self.refresh().await?;
        watch::stream(self, request, self.config().host.binds(&caller)).await
    }

    async fn doctor(&self, caller: Caller, variables: Vec<String>) -> Result<Vec<v1::Check>> {
        self.refresh().await?;
        Ok(crate::doctor::run_checks(self.launcher(), caller, &variables).await)
    }

    async fn list_harnesses(&self, caller: Caller) -> Result<Vec<v1::Harness>> {
        self.refresh().await?;
        let sessions = self.clone();
        Ok(blocking(move || harnesses::list(&sessions, &caller)).await)
    }

    async fn install(
        &self,
        caller: Caller,
        harness: String,
        env: HashMap<String, String>,
    ) -> Result<Items<v1::InstallProgress>> {
        self.refresh().await?;
        harnesses::install(self.clone(), caller, &harness, env)
    }

    async fn drain(&self) -> Result<Items<v1::DrainProgress>> {
        Ok(super::drain::begin(self.clone()))
    }

    async fn undo_drain(&self) -> Result<()> {
        self.shutdown().drain.undo()
    }

    async fn shut_down(&self) {
        self.halt().await;
    }
}
