//! Why a request is turned down before anything starts.

use std::collections::HashMap;
use std::fmt::Display;

pub use cavvy_proto::v1::Reason;

use crate::text::sample;

const SHORTEST_PREFIX: usize = 4;

/// The error for a rejected request: a reason code for programs, and a message for people that
/// names the cause and the remedy.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub reason: Reason,
    pub message: String,
    pub metadata: HashMap<String, String>,
}

impl Refusal {
    pub fn new(reason: Reason, message: impl Display) -> Self {
        Self { reason, message: message.to_string(), metadata: HashMap::new() }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(Reason::InvalidRequest, message)
    }

    /// Refuses with the message of the first of these problems that is present.
    pub fn check<const N: usize>(problems: [(bool, &str); N]) -> Result<(), Self> {
        let first = problems.into_iter().find(|(is_present, _)| *is_present);
        first.map_or(Ok(()), |(_, message)| Err(Self::invalid(message)))
    }

    pub fn storage(message: impl Display) -> Self {
        Self::new(Reason::StorageFailed, message)
    }

    pub fn shutting_down() -> Self {
        Self::new(Reason::ShuttingDown, "the daemon is stopping; try again once it has restarted")
    }
}

impl From<cavvy_files::Error> for Refusal {
    fn from(error: cavvy_files::Error) -> Self {
        match error {
            cavvy_files::Error::NotKept { .. } => Self::new(Reason::ChangesUnavailable, error),
            cavvy_files::Error::BadPaths(_) => Self::invalid(error),
            cavvy_files::Error::TooManyFiles { .. }
            | cavvy_files::Error::TooManySecrets { .. }
            | cavvy_files::Error::TooManyCredentials { .. }
            | cavvy_files::Error::TooLargeToSearch { .. }
            | cavvy_files::Error::Hidden { .. } => Self::new(Reason::WorkdirRefused, error),
            cavvy_files::Error::Io { ref cause, .. }
                if cause.raw_os_error() == Some(rustix::io::Errno::NOSYS.raw_os_error()) =>
            {
                let cure = "a filter around the daemon may refuse openat2, as systemd's RestrictSUIDSGID does; remove it";
                Self::new(Reason::SandboxUnavailable, format!("{error}; {cure}"))
            }
            _ => Self::storage(error),
        }
    }
}

pub fn not_found(id: &str) -> Refusal {
    let message =
        format!("no session has the id {}; `cavvy ls` lists those that exist", sample(id));
    Refusal::new(Reason::SessionNotFound, message)
}

/// Refuses a name that is too short to stand for a session's id.
pub fn check_prefix(name: &str) -> Result<(), Refusal> {
    if name.len() >= SHORTEST_PREFIX {
        return Ok(());
    }
    let message = format!(
        "{} is too short for a session's id; give at least its first {SHORTEST_PREFIX} characters",
        sample(name)
    );
    Err(Refusal::new(Reason::SessionNotFound, message))
}

pub fn ambiguous(name: &str) -> Refusal {
    let name = sample(name);
    Refusal::invalid(format!("several sessions' ids begin with {name}; give more of it"))
}

pub fn no_turn(session: &str, what: &str, turn: u32) -> Refusal {
    Refusal::new(Reason::SessionNotFound, format!("the session {session} has {what} {turn}"))
}

pub fn no_running_turn() -> Refusal {
    let message = "no turn of the session is running, so the message was not taken; send it with `cavvy resume`";
    Refusal::new(Reason::NoRunningTurn, message)
}

pub fn keeps_its_workdir() -> Refusal {
    Refusal::invalid("a session keeps its workdir; Resume or CreateSession make a fork in another")
}

pub fn needs_one_workdir() -> Refusal {
    Refusal::invalid(
        "a new session needs `options.workdir`, as an absolute path, or else `options.repo`",
    )
}

pub fn busy() -> Refusal {
    Refusal::new(
        Reason::SessionBusy,
        "the session has a turn that has not ended; wait for it, or cancel it",
    )
}

pub fn not_pending(what: &str, id: &str) -> Refusal {
    let message = format!(
        "no {what} with the id {} waits; it may have been answered, or have expired",
        sample(id)
    );
    Refusal::new(Reason::NotPending, message)
}
