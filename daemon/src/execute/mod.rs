//! Runs a session's accepted turns.
//!
//! `job` takes a turn from the queue to its `done`, using the session's `worker`. `turn_loop` runs a
//! prompt or a command, and `restore` an undo, an apply or a discard. `leases` orders the turns
//! that share a folder, `background` lets a sandbox run between turns, and `recovery` ends the turns
//! that a crash interrupted. `undo_target` chooses the turns that an undo takes back. `rewind` keeps
//! and restores earlier conversations, and `rebase` merges the user's changes into a session's files.
//! `shared_cost` adds up what attempts cost, and `drain` counts the turns that have not ended.

mod background;
mod drain;
mod job;
mod leases;
mod rebase;
pub mod recovery;
mod restore;
mod rewind;
mod shared_cost;
mod turn_loop;
mod undo_target;
mod worker;

use std::sync::{Arc, Weak};

use cavvy_files::Files;
use cavvy_proto::v1::SessionState;
use tokio::sync::{Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

pub use self::drain::{Admission, Drain};
pub use self::job::{Job, Slot, TurnTask};
use self::leases::WorkdirLeases;
pub use self::rebase::changed_files;
pub use self::restore::{FileOperation, FileRequest, Preview};
use self::shared_cost::SharedCosts;
pub use self::worker::Worker;
use crate::budget::Ledger;
use crate::config::CurrentConfig;
use crate::enforce::{Enforcer, PendingRequests, SubagentTask};
use crate::harness::command::CommandStreams;
use crate::harness::{InterfaceLink, Typed, TypedInput};
use crate::journal::Journal;
use crate::request::{Prompt, Refusal};
use crate::runtime::Launcher;
use crate::state::State;

/// The services that the running turns of all sessions share.
pub struct Executor {
    pub config: CurrentConfig,
    pub state: Arc<State>,
    pub journal: Journal,
    pub files: Files,
    pub launcher: Arc<Launcher>,
    pub pending: Arc<PendingRequests>,
    pub subagent_tasks: mpsc::Sender<SubagentTask>,
    /// A permit for each turn that may run at once.
    pub running: Arc<Semaphore>,
    pub leases: WorkdirLeases,
    pub ledger: Arc<Ledger>,
    pub shared_costs: SharedCosts,
    pub shutdown: Shutdown,
}

/// The three steps in which the daemon stops. Only the first can be undone.
#[derive(Default)]
pub struct Shutdown {
    /// No further turn is accepted.
    pub drain: Drain,
    /// Queued turns end, and sessions close.
    pub stopping: CancellationToken,
    /// Running turns end now.
    pub halting: CancellationToken,
}

/// What a turn is asked to do.
pub enum Work {
    Prompt(Prompt),
    Compact,
    Command(Vec<String>, CommandStreams),
    /// What the user has typed into the runtime's own interface.
    Typed(Arc<Typed>),
}

impl Work {
    pub fn compacts(&self) -> bool {
        matches!(self, Self::Compact) || self.typed() == Some(&TypedInput::Compact)
    }

    fn typed(&self) -> Option<&TypedInput> {
        if let Self::Typed(typed) = self { Some(&typed.input) } else { None }
    }

    /// Whether it is a command, or a shell line that the user has typed into an interface.
    pub fn is_command(&self) -> bool {
        matches!(self, Self::Command(..)) || matches!(self.typed(), Some(TypedInput::Shell(_)))
    }
}

/// A session's current state, which its actor and its worker publish and its clients wait on.
#[derive(Debug, Clone)]
pub struct Status {
    /// Whether the session stays open, and so its runtime warm, once its turns have ended.
    pub is_open: bool,
    /// The running turn's enforcer, which takes steering messages.
    pub enforcer: Weak<Enforcer>,
    /// The latest turn that has called the model, and the session's cost with its calls.
    pub running_cost: (u32, crate::journal::Cost),
    pub state: SessionState,
    /// How many turns it has accepted, and how many have ended.
    pub turns: u32,
    pub finished: u32,
    /// The last event that clients may see.
    pub last_seq: u64,
    /// The rows of the latest commit, unless they are large. Clients that keep up read these and
    /// need no query.
    pub recent: Arc<[crate::journal::Row]>,
    /// Set once the session has been removed or its journal has failed, so that no more events will
    /// come.
    pub gone: Option<Refusal>,
    /// The interface that was last opened. [`Status::interface`] tells whether it still is open.
    pub last_interface: Option<InterfaceLink>,
    /// Whether no turn is left, and the open interface has no sandbox.
    pub needs_interface: bool,
    /// What was known when the interface started. Its first turn journals the same.
    pub interface_notices: Vec<cavvy_proto::v1::Notice>,
}

impl Status {
    /// The runtime's own interface, while it is open.
    pub fn interface(&self) -> Option<&InterfaceLink> {
        self.last_interface.as_ref().filter(|link| !link.events.is_closed())
    }
}
