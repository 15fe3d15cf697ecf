//! Why a request is turned down before anything starts.

use std::collections::HashMap;
use std::fmt::Display;

pub use cavvy_proto::v1::Reason;

/// A reason for programs, and for people a message that names the cause and the remedy.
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
