//! Why a tree could not be stored or read.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use cavvy_proto::status::refusal;
use cavvy_proto::v1::Reason;
use tonic::Status;

use crate::{BadName, Name};

/// Why an operation on a tree, a blob or a store failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    BadName(#[from] BadName),
    #[error("chunk {0} is not stored; upload the folder again")]
    NotFound(Name),
    #[error("chunk {0} does not match its name; upload the folder again")]
    Damaged(Name),
    #[error("the uploaded tree cannot be used: {0}")]
    Malformed(String),
    #[error("the upload has format {0}, which this release cannot read; upgrade cavvy")]
    NewerFormat(u8),
    /// A limit was passed. The text says which.
    #[error("{0}")]
    TooLarge(String),
    #[error("cannot hide files: {0}")]
    Globs(#[from] cavvy_files::BadGlobs),
    #[error(transparent)]
    Files(#[from] cavvy_files::Error),
    #[error("cannot {action} {path:?}: {cause}")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("cannot read what was to be stored: {0}")]
    Source(io::Error),
    /// The store's own servers failed.
    #[error("cannot reach the store of uploads: {0}; try again")]
    Unreachable(String),
    /// What a remote store answered.
    #[error("{}", .0.message())]
    Remote(Box<Status>),
    #[error("this machine does not keep an apply {0} of that session")]
    NoSuchApply(u32),
    #[error("the work on a tree stopped unexpectedly")]
    Stopped,
}

impl Error {
    pub(crate) fn io<E: Into<io::Error>>(
        action: &'static str,
        path: &Path,
    ) -> impl FnOnce(E) -> Error {
        move |cause| Error::Io { action, path: path.to_owned(), cause: cause.into() }
    }

    pub(crate) fn malformed(why: impl Into<String>) -> Error {
        Error::Malformed(why.into())
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Error {
        Error::Remote(Box::new(status))
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Status {
        use cavvy_files::Error as Files;
        let reason = match error {
            Error::Remote(status) => return *status,
            Error::NotFound(_) | Error::Damaged(_) => Reason::ChunkNotFound,
            Error::BadName(_)
            | Error::Malformed(_)
            | Error::TooLarge(_)
            | Error::Globs(_)
            | Error::Files(
                Files::BadPaths(_)
                | Files::TooManyFiles { .. }
                | Files::TooManySecrets { .. }
                | Files::TooManyCredentials { .. }
                | Files::TooLargeToSearch { .. },
            ) => Reason::InvalidRequest,
            Error::NoSuchApply(_) => Reason::ChangesUnavailable,
            Error::NewerFormat(_) => Reason::NewerFormat,
            Error::Unreachable(_) => Reason::Unreachable,
            Error::Files(Files::Conflict { .. }) => Reason::Conflict,
            Error::Files(_) | Error::Io { .. } | Error::Source(_) | Error::Stopped => {
                Reason::StorageFailed
            }
        };
        refusal(reason, error.to_string(), HashMap::new())
    }
}
