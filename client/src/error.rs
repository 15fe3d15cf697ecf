//! What can go wrong, split by what a caller can do about it.

use std::collections::HashMap;
use std::error::Error as _;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use tonic::{Code, Status};

use crate::v1::Reason;

/// How long a broken stream is tried again before it fails with [`Error::Disconnected`].
pub(crate) const RECONNECT_LIMIT: Duration = Duration::from_secs(10);
/// The same, once a hub has said that it cannot reach a runner or NATS.
pub(crate) const UNREACHABLE_LIMIT: Duration = Duration::from_secs(60);
pub(crate) const RECONNECT_PAUSE: Duration = Duration::from_millis(50);

/// A failure of a call. A turn that fails is no error: its `Done` event says why it ended.
///
/// Messages may quote an agent or a file name, so escape them before they go to a terminal.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The daemon refused the request.
    #[error(transparent)]
    Refused(Refusal),
    /// No daemon listens at the socket, and none was to be started.
    #[error("no daemon answers at {}; start cavvyd there", socket.display())]
    #[non_exhaustive]
    NoDaemon {
        /// Where the daemon was looked for.
        socket: PathBuf,
    },
    /// The socket cannot be connected to.
    #[error("cannot connect to {}: {cause}", socket.display())]
    #[non_exhaustive]
    Unreachable {
        /// The socket.
        socket: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The server cannot be connected to.
    #[error("cannot connect to {server}: {cause}")]
    #[non_exhaustive]
    NoServer {
        /// The server's URL.
        server: String,
        /// What the system said.
        cause: io::Error,
    },
    /// The server is not trusted, or refuses the client's certificate. Nothing was sent to it.
    #[error("TLS with {server} failed: {cause}")]
    #[non_exhaustive]
    Tls {
        /// The server's URL.
        server: String,
        /// The cause and the remedy.
        cause: String,
    },
    /// Another user listens at the socket. Nothing was sent to it.
    #[error("{} is served by user {uid}, who is neither you nor root; use a socket of your own", socket.display())]
    #[non_exhaustive]
    ForeignServer {
        /// The socket.
        socket: PathBuf,
        /// The user who listens there.
        uid: u32,
    },
    /// The daemon could not be started. The text has what it wrote to its log.
    #[error("cannot start the daemon: {0}")]
    Start(String),
    /// The daemon was asked to stop, and its process was not seen to end.
    #[error("cannot stop the daemon: {0}")]
    Stop(String),
    /// The connection broke, so the request may or may not have been carried out.
    #[error("the connection to the daemon was lost: {0}")]
    Disconnected(String),
    /// The daemon's answer does not follow the API of this release.
    #[error("unexpected answer from the daemon: {0}")]
    Protocol(String),
    /// An argument cannot be used. Nothing was sent.
    #[error("{0}")]
    Invalid(String),
    /// The file to import could not be read.
    #[error("cannot read the file to import: {0}")]
    Read(io::Error),
    /// Only a hub has this call.
    #[error("this daemon is not a hub; name one with --server or --socket")]
    NotAHub,
    /// An upload could not read the folder, or an apply could not write to it.
    #[error("{0}")]
    Folder(String),
}

/// The daemon's refusal of a request.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Refusal {
    /// Why, for programs. It is `Unspecified` for a reason that only a later release knows.
    pub reason: Reason,
    /// The reason as the daemon spelt it, such as `MISSING_KEY`.
    pub word: String,
    /// The cause and the remedy, for people.
    pub message: String,
    /// The details that go with the reason.
    pub metadata: HashMap<String, String>,
}

impl Error {
    /// The daemon's reason, if this is a refusal.
    pub fn reason(&self) -> Option<Reason> {
        match self {
            Self::Refused(refusal) => Some(refusal.reason),
            _ => None,
        }
    }

    /// Whether the connection broke, or a hub cannot reach something just now.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(self, Self::Disconnected(_)) || self.reason() == Some(Reason::Unreachable)
    }

    /// How long a call that failed in this way is worth trying again.
    pub(crate) fn retry_limit(&self) -> Duration {
        if self.reason() == Some(Reason::Unreachable) { UNREACHABLE_LIMIT } else { RECONNECT_LIMIT }
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        if let Some((reason, metadata)) = cavvy_proto::status::reason(&status) {
            let word = status.metadata().get("cavvy-reason").and_then(|word| word.to_str().ok());
            let word = word.unwrap_or(reason.word()).to_owned();
            let message = status.message().to_owned();
            return Self::Refused(Refusal { reason, word, message, metadata });
        }
        let root = std::iter::successors(status.source(), |&error| error.source()).last();
        let cause = root.map_or_else(|| status.message().to_owned(), ToString::to_string);
        match status.code() {
            // These are the codes that tonic gives to a connection or a stream that ends early.
            Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal => {
                Self::Disconnected(cause)
            }
            Code::Unimplemented => Self::Protocol(
                "it lacks this call, so it may be an older release; stop it with `cavvy shutdown`"
                    .into(),
            ),
            code => Self::Protocol(format!("{code:?}: {cause}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_keeps_its_reason_and_metadata() {
        let metadata = HashMap::from([("provider".to_owned(), "local".to_owned())]);
        let status =
            cavvy_proto::status::refusal(Reason::MissingKey, "no key".into(), metadata.clone());
        let Error::Refused(refusal) = status.into() else { panic!("not a refusal") };
        let (word, message) = ("MISSING_KEY".into(), "no key".into());
        assert_eq!(refusal, Refusal { reason: Reason::MissingKey, word, message, metadata });
    }

    #[test]
    fn a_status_without_a_reason_is_no_refusal() {
        assert!(matches!(Status::unavailable("gone").into(), Error::Disconnected(_)));
        assert!(matches!(Status::out_of_range("too long").into(), Error::Protocol(_)));
    }
}
