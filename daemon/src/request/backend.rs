//! The interface between the public API and what carries its calls out.

use std::collections::HashMap;
use std::io;

use cavvy_proto::v1::{self, Follow, PendingApproval, preview_request};
use futures_util::stream::BoxStream;

use super::account::Account;
use super::caller::Caller;
use super::meta::Meta;
use super::refusal::{Refusal, no_turn};
use super::submission::Submission;

/// A backend's answer to a call.
pub type Result<T> = std::result::Result<T, Refusal>;
/// A streamed answer, which ends at its first refusal.
pub type Items<T> = BoxStream<'static, Result<T>>;
/// The bytes that a client streams in. An error means that they were cut short.
pub type Input = BoxStream<'static, io::Result<Vec<u8>>>;
/// What a client streams in for a program.
pub type TerminalInputs = BoxStream<'static, TerminalInput>;

/// One message from a client to its program. A command without a terminal takes only bytes.
pub enum TerminalInput {
    Bytes(Vec<u8>),
    Resize(v1::TerminalSize),
    Redraw,
}

/// What serves the calls of `cavvy.v1.Cavvy`: a daemon's own sessions, or a hub's runners.
///
/// The API has checked the caller's role before it calls a method, and masks the answer afterwards.
/// A backend keeps each account to the sessions that it may see: in [`Self::find`], and in each
/// other method that is given an account or a caller.
#[tonic::async_trait]
pub trait Backend: Clone + Send + Sync + 'static {
    /// A session that the caller may see. Methods that take one ignore the name in their request.
    type Session: Send;

    /// The account's session with this id, or with an id that begins so. Another's session is
    /// refused exactly as one that does not exist.
    async fn find(&self, account: &Account, name: &str) -> Result<Self::Session>;
    /// A session's whole id.
    fn id(session: &Self::Session) -> &str;

    /// Takes a submission that has no work.
    async fn create_session(&self, submission: Submission) -> Result<v1::Session>;
    /// Adds a turn, and does not follow it.
    async fn send_turn(&self, submission: Submission) -> Result<v1::SendTurnResponse>;
    /// Adds a turn whose caller follows it, and replies to its requests.
    async fn stream_turn(&self, submission: Submission) -> Result<TurnStream>;
    /// Takes a submission whose work is a command. Its events have all of the command's output.
    async fn exec(&self, submission: Submission, input: TerminalInputs) -> Result<TurnStream>;
    /// Takes a submission with a first prompt, or with no work.
    async fn open_interface(
        &self,
        submission: Submission,
        settings: v1::TerminalSettings,
        input: TerminalInputs,
    ) -> Result<Items<v1::InterfaceResponse>>;
    async fn import_session(
        &self,
        caller: Caller,
        start: v1::ImportStart,
        file: Input,
    ) -> Result<v1::Session>;

    async fn attach(
        &self,
        session: Self::Session,
        request: v1::AttachRequest,
    ) -> Result<Items<v1::Event>>;
    /// Cancels one turn, or all.
    async fn cancel(&self, session: Self::Session, turn: Option<u32>)
    -> Result<v1::CancelResponse>;
    async fn say(&self, session: Self::Session, text: String) -> Result<v1::SayResponse>;
    async fn close_session(&self, session: Self::Session) -> Result<v1::Session>;
    async fn detach_session(&self, session: Self::Session) -> Result<v1::Handle>;
    /// Returns the session's whole id.
    async fn delete_session(&self, session: Self::Session, force: bool) -> Result<String>;
    async fn get_session(&self, session: Self::Session) -> Result<v1::Session>;
    async fn export_session(&self, session: Self::Session) -> Result<Items<v1::ExportChunk>>;
    async fn list_files(
        &self,
        session: Self::Session,
        request: v1::ListFilesRequest,
    ) -> Result<v1::ListFilesResponse>;
    async fn diff(
        &self,
        session: Self::Session,
        request: v1::DiffRequest,
    ) -> Result<Items<v1::FileChange>>;
    async fn preview(
        &self,
        session: Self::Session,
        request: v1::PreviewRequest,
    ) -> Result<Items<v1::PlannedChange>>;

    async fn read_file(
        &self,
        session: Self::Session,
        caller: Caller,
        request: v1::ReadFileRequest,
    ) -> Result<Items<v1::FileChunk>>;
    async fn commit(
        &self,
        session: Self::Session,
        caller: Caller,
        request: v1::CommitRequest,
    ) -> Result<Items<v1::CommitResponse>>;
    async fn commit_changes(
        &self,
        caller: Caller,
        start: v1::CommitChangesStart,
        changes: Items<v1::FileChange>,
    ) -> Result<v1::Committed>;

    async fn list_sessions(
        &self,
        account: &Account,
        request: v1::ListSessionsRequest,
    ) -> Result<v1::ListSessionsResponse>;
    /// The approvals that wait in one session or, with an empty name, in all the account's.
    async fn list_approvals(&self, account: &Account, name: &str) -> Result<Vec<PendingApproval>>;
    /// The starts, approvals and ends from now on, in the account's sessions that have these tags.
    fn follow_activity(&self, account: Account, meta: Meta) -> Result<Items<v1::Activity>>;
    /// `by` names the caller in the event that resolves the approval.
    async fn answer_approval(
        &self,
        account: &Account,
        by: String,
        request: v1::AnswerApprovalRequest,
    ) -> Result<v1::AnswerApprovalResponse>;
    async fn reply(&self, account: &Account, request: v1::ReplyRequest) -> Result<()>;
    async fn get_usage(
        &self,
        caller: Caller,
        request: v1::GetUsageRequest,
    ) -> Result<v1::GetUsageResponse>;
    async fn get_storage(&self, account: &Account) -> Result<v1::Storage>;
    /// Returns what was freed.
    async fn prune_storage(&self, account: Account) -> Result<v1::StorageSizes>;

    async fn watch(&self, caller: Caller, request: v1::WatchRequest) -> Result<Items<v1::Event>>;
    async fn doctor(&self, caller: Caller, variables: Vec<String>) -> Result<Vec<v1::Check>>;
    async fn list_harnesses(&self, caller: Caller) -> Result<Vec<v1::Harness>>;
    /// `env` is for npm.
    async fn install(
        &self,
        caller: Caller,
        harness: String,
        env: HashMap<String, String>,
    ) -> Result<Items<v1::InstallProgress>>;
    /// Refuses new turns, and follows the accepted ones until they have ended.
    async fn drain(&self) -> Result<Items<v1::DrainProgress>>;
    async fn undo_drain(&self) -> Result<()>;
    async fn shut_down(&self);
}

/// A turn that has been accepted, and its events.
pub struct TurnStream {
    pub session: String,
    pub turn: u32,
    pub events: Items<v1::Event>,
}

/// Where a client's stream of events ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Until {
    Seq(u64),
    EndOfTurn(u32),
    Closed,
}

impl Until {
    /// The end that a request asks for, in a session that has accepted `turns` and ended
    /// `finished` of them. `None` stands for the last event that is stored now.
    pub fn of(
        request: &v1::AttachRequest,
        id: &str,
        turns: u32,
        finished: u32,
    ) -> Result<Option<Self>> {
        Ok(match (request.turn, request.follow()) {
            (0, Follow::Session) => Some(Self::Closed),
            (0, Follow::Unspecified) if finished < turns => Some(Self::EndOfTurn(finished + 1)),
            (0, _) => None,
            (turn, _) if turn > turns => return Err(no_turn(id, "no turn", turn)),
            (turn, Follow::None) if turn > finished => None,
            (turn, _) => Some(Self::EndOfTurn(turn)),
        })
    }
}

/// The field of a preview that names its session.
pub fn previewed_session(request: &mut v1::PreviewRequest) -> Result<&mut String> {
    match &mut request.request {
        Some(preview_request::Request::Undo(undo)) => Ok(&mut undo.session),
        Some(preview_request::Request::Apply(apply)) => Ok(&mut apply.session),
        Some(preview_request::Request::Rewind(rewind)) => Ok(&mut rewind.session),
        None => Err(empty_preview()),
    }
}

pub fn empty_preview() -> Refusal {
    Refusal::invalid("Preview needs an `undo`, an `apply` or a `rewind`")
}
