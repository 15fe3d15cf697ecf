//! A request to the sessions, and what comes back.

use tokio_util::sync::CancellationToken;

use crate::enforce::ParentTurn;
use crate::execute::Work;
use crate::execute::restore::FileRequest;
use crate::journal::Receipt;
use crate::request::account::CallerId;
use crate::request::caller::Caller;
use crate::request::ids::SessionId;
use crate::request::options::OptionChanges;

/// Which session a request means.
pub enum Source {
    New,
    /// A new session that is a sub-agent's.
    Child(ParentTurn),
    /// A session, or a fork of it if the request names another folder.
    Session(String),
    /// A session, and never a fork.
    Exactly(String),
    /// A handle without a session id.
    NativeHandle(NativeHandle),
}

/// What names a conversation when the session's id is not known.
pub struct NativeHandle {
    pub harness: String,
    pub conversation: String,
    pub workdir: String,
    pub model: Option<String>,
}

/// A request to open a session, to run a turn in it, or both.
pub struct Request {
    pub source: Source,
    /// The workdir as the caller gave it.
    pub workdir: Option<String>,
    pub changes: OptionChanges,
    pub caller: Caller,
    pub kind: RequestKind,
    /// Whether the session stays open afterwards. An errand on files leaves that as it is.
    pub keep: bool,
    pub receipt: Option<Receipt>,
    /// Cancelled if the caller stops waiting for the answer.
    pub abandoned: CancellationToken,
    /// What a hub has chosen for a new session or a fork.
    pub identity: Option<HubIdentity>,
    /// Whether it is only planned, to see if it would be refused.
    pub is_trial: bool,
    pub is_from_hub: bool,
}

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
    Work(Work),
    Files(FileRequest),
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Accepted {
    pub turn: u32,
    /// No event of the turn comes before this one.
    pub from_seq: u64,
}

#[derive(Debug, Default)]
pub struct Cancelled {
    pub ended: Vec<u32>,
    pub withdrawn: Vec<u32>,
}

/// How much of its first prompt a session keeps as its title.
pub const MAX_TITLE: usize = 120;
