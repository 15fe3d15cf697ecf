//! Why tracking failed.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A failure that ends a recording, or a call on the store.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The tree is past [`Limits::max_files`](crate::Limits::max_files).
    #[error(
        "{workdir:?} holds more than {limit} files and folders; use a smaller folder, or list more in .gitignore"
    )]
    TooManyFiles { workdir: PathBuf, limit: usize },
    /// The patterns for secrets match more than a sandbox can cover.
    #[error(
        "more than {limit} files and folders would have to be hidden in {workdir:?}; hide the folders that hold them"
    )]
    TooManySecrets { workdir: PathBuf, limit: usize },
    /// There are more credentials than a sandbox can cover.
    #[error(
        "more than {limit} files in {workdir:?} look like secrets; `--hide` the folders that hold them, or `--show` those"
    )]
    TooManyCredentials { workdir: PathBuf, limit: usize },
    /// The search for credentials is past ten times [`Limits::max_files`](crate::Limits::max_files).
    #[error(
        "{workdir:?} holds more than {limit} files and folders to search for secrets; `--show` the large folders that have none, or raise files.max_files"
    )]
    TooLargeToSearch { workdir: PathBuf, limit: usize },
    /// The workdir is a hidden path, or lies inside one.
    #[error("{workdir:?} is private to the daemon; use another folder")]
    Hidden { workdir: PathBuf },
    /// The store has a format that this version does not know.
    #[error(
        "the file store in {dir:?} has format {found:?}, which this cavvyd cannot read; upgrade cavvyd"
    )]
    Format { dir: PathBuf, found: String },
    /// The index that a recovery point points to was collected, or damaged by a power cut.
    #[error(
        "the record of the folder's earlier state is gone or damaged, so its changes cannot be listed"
    )]
    BaselineLost,
    /// The turn was never kept, or its record was forgotten, collected or damaged.
    #[error("the file changes of turn {turn} of session {session} are no longer kept")]
    NotKept { session: String, turn: u32 },
    /// These paths, of which there is at least one, are not as a restore expected, or cannot be restored. Nothing was touched.
    #[error(
        "{} path(s) changed in the meantime or cannot be restored, the first being {:?}; nothing was touched, and force goes ahead",
        paths.len(),
        paths.first().map_or(Path::new(""), PathBuf::as_path)
    )]
    Conflict { paths: Vec<PathBuf> },
    /// The paths that a caller chose cannot be used. The text says why.
    #[error("{0}")]
    BadPaths(String),
    /// The files of a restore do not fit on their disk. Nothing was touched.
    #[error(
        "{folder:?} needs {needed} bytes for this, and its disk has {free}; nothing was touched, so free some and try again"
    )]
    NoRoom { folder: PathBuf, needed: u64, free: u64 },
    /// The system refused an operation.
    #[error("cannot {action} {path:?}: {cause}")]
    Io { action: &'static str, path: PathBuf, cause: Arc<io::Error> },
    /// The tracker ended without an answer.
    #[error("the file tracker stopped unexpectedly; see the daemon's log")]
    Stopped,
}

impl Error {
    pub(crate) fn invalid(action: &'static str, path: &Path, reason: &'static str) -> Error {
        Error::io(action, path)(io::Error::new(io::ErrorKind::InvalidInput, reason))
    }

    pub(crate) fn io<E: Into<io::Error>>(
        action: &'static str,
        path: &Path,
    ) -> impl FnOnce(E) -> Error {
        move |cause| Error::Io { action, path: path.to_owned(), cause: Arc::new(cause.into()) }
    }
}

pub(crate) fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
