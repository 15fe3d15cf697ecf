//! A request to the sessions, and what comes back.

use cavvy_files::ChosenPaths;
use cavvy_link::order;
use cavvy_proto::v1;
use tokio_util::sync::CancellationToken;

use crate::enforce::ParentTurn;
use crate::execute::{FileRequest, Work, changed_files};
use crate::harness::InterfaceLink;
use crate::harness::command::{self, CallerStreams};
use crate::journal::Receipt;
use crate::request::options::api::{self as options, ApiValue};
use crate::request::submission::{
    Source, Submission, check_command, check_idempotency_key, check_prompt,
};
use crate::request::{Caller, CallerId, OptionChanges, Options, Prompt, Refusal, SessionId};
use crate::text::non_empty;

/// A request to open a session, to run a turn in it, or both.
pub struct Request {
    pub source: Source,
    /// The workdir as the caller gave it.
    pub workdir: Option<String>,
    pub changes: OptionChanges,
    pub caller: Caller,
    pub kind: RequestKind,
    /// Whether the session stays open afterwards. An undo, an apply, a discard or a compaction does
    /// not change that.
    pub keep: bool,
    pub receipt: Option<Receipt>,
    /// Cancelled if the caller stops waiting for the answer.
    pub abandoned: CancellationToken,
    pub sender: Sender,
}

/// Where a request comes from.
pub enum Sender {
    /// A client of this daemon's API.
    Client,
    /// A turn that starts a sub-agent, in a new session.
    Parent(ParentTurn),
    /// The hub, with what it has chosen if the request makes a session or a fork.
    Hub(Option<HubIdentity>),
    /// The same, but the request is only planned, to see whether it would be refused.
    HubDryRun(Option<HubIdentity>),
}

impl Sender {
    pub fn is_dry_run(&self) -> bool {
        matches!(self, Self::HubDryRun(_))
    }

    pub fn hub_identity(&self) -> Option<&HubIdentity> {
        match self {
            Self::Hub(identity) | Self::HubDryRun(identity) => identity.as_ref(),
            Self::Client | Self::Parent(_) => None,
        }
    }
}

/// What a hub has chosen for a session that it makes on this runner.
pub struct HubIdentity {
    pub id: SessionId,
    /// It differs from the caller if an admin's turn moves the session to this runner.
    pub creator: CallerId,
    /// Where the workdir should appear in the sandbox, if it can.
    pub first_path: Option<String>,
}

/// What a request adds to its session.
pub enum RequestKind {
    /// Nothing: it only opens the session.
    Open,
    /// It opens the runtime's own interface, unless one is open. With no link, it only starts the
    /// open one again.
    Interface(Option<InterfaceLink>),
    Work(Work),
    Files(FileRequest),
}

impl RequestKind {
    pub(super) fn check(&self) -> Result<(), Refusal> {
        match self {
            Self::Work(Work::Prompt(prompt)) => check_prompt(&prompt.text),
            Self::Work(Work::Command(argv, _)) => check_command(argv),
            // A picture may be all that the user has typed.
            Self::Work(Work::Typed(typed)) if typed.text().trim().is_empty() => Ok(()),
            Self::Work(Work::Typed(typed)) => check_prompt(&typed.text()),
            Self::Open | Self::Interface(_) | Self::Work(Work::Compact) | Self::Files(_) => Ok(()),
        }
    }
}

/// The place of an accepted request's turn in its session.
#[derive(Debug, Clone, Copy, Default)]
pub struct Accepted {
    pub turn: u32,
    /// No event of the turn comes before this one.
    pub from_seq: u64,
}

/// How much of its first prompt a session keeps as its title.
pub const MAX_TITLE: usize = 120;

impl Request {
    /// Checks a submission. If its work is a command, the caller's end of that comes with it.
    pub fn new(
        submission: Submission,
        sender: Sender,
    ) -> Result<(Self, Option<CallerStreams>), Refusal> {
        let Submission { call, source, work, images, options, caller, keep, idempotency_key } =
            submission;
        let mut terminal = None;
        let kind = match work {
            None => RequestKind::Open,
            Some(order::Work::Prompt(text)) => {
                RequestKind::Work(Work::Prompt(Prompt::new(text, &images)?))
            }
            Some(order::Work::Command(command)) => {
                let (outer, streams) = command::connection(command.terminal);
                terminal = Some(outer);
                RequestKind::Work(Work::Command(command.words, streams))
            }
            Some(order::Work::Compact(_)) => RequestKind::Work(Work::Compact),
            Some(order::Work::Undo(request)) => RequestKind::Files(undo(&request)),
            Some(order::Work::Apply(request)) => RequestKind::Files(apply(&request)?),
            Some(order::Work::Discard(_)) => RequestKind::Files(FileRequest::Discard),
            Some(order::Work::Rewind(request)) => RequestKind::Files(rewind(&request)),
            Some(order::Work::Rebase(request)) => {
                RequestKind::Files(FileRequest::Rebase(changed_files(request.files)?))
            }
        };
        let mut options = options.unwrap_or_default();
        let workdir = non_empty(std::mem::take(&mut options.workdir));
        let (changes, abandoned) = (options::changes(options)?, CancellationToken::new());
        check_idempotency_key(&idempotency_key)?;
        let mut request =
            Self { source, workdir, changes, caller, kind, keep, receipt: None, abandoned, sender };
        request.receipt = non_empty(idempotency_key).map(|key| Receipt {
            caller: request.caller.account.id.clone(),
            key,
            fingerprint: fingerprint(call, &request),
        });
        Ok((request, terminal))
    }
}

pub(super) fn undo(&v1::UndoRequest { turn, force, .. }: &v1::UndoRequest) -> FileRequest {
    FileRequest::Undo { turn: (turn > 0).then_some(turn), force }
}

pub(super) fn apply(request: &v1::ApplyRequest) -> Result<FileRequest, Refusal> {
    let &v1::ApplyRequest { force, on_ask, all, .. } = request;
    let paths = ChosenPaths::new(&request.paths)?;
    Ok(FileRequest::Apply { force, all, on_ask: ApiValue::from_api(on_ask)?, paths })
}

pub(super) fn rewind(
    &v1::RewindRequest { to, force, files_only, .. }: &v1::RewindRequest,
) -> FileRequest {
    FileRequest::Rewind { to, force, conversation: !files_only }
}

/// A digest of what a request asks for. It leaves out the caller, whose key may have been renewed
/// and must not be stored in any form, and empty options, of which later releases have more.
fn fingerprint(call: &str, request: &Request) -> [u8; 32] {
    let source = match &request.source {
        Source::New => Vec::new(),
        Source::Session(id) | Source::Exactly(id) => vec![id],
        Source::NativeHandle(handle) => vec![&handle.conversation, &handle.workdir],
    };
    let work = match &request.kind {
        RequestKind::Open
        | RequestKind::Interface(_)
        | RequestKind::Work(Work::Compact | Work::Typed(_))
        | RequestKind::Files(_) => &[][..],
        RequestKind::Work(Work::Prompt(prompt)) => std::slice::from_ref(&prompt.text),
        RequestKind::Work(Work::Command(argv, _)) => argv,
    };
    // A client chooses this by whether it has a terminal.
    let options = Options { on_ask: None, ..request.changes.options.clone() };
    let all = serde_json::json!([
        call,
        source,
        request.workdir,
        options,
        request.changes.reset,
        request.changes.profiles,
        work,
        request.keep
    ]);
    let mut hasher = blake3::Hasher::new();
    hasher.update(all.to_string().as_bytes());
    if let RequestKind::Work(Work::Prompt(prompt)) = &request.kind {
        for image in &prompt.images {
            hasher.update(b" ").update(image.data.as_bytes());
        }
    }
    hasher.finalize().into()
}
