//! Folders and blobs as chunks that are named by their hashes, so that only what is missing has to travel.
//!
//! One [`Name`] stands for a whole tree or blob; `format` says how. No store and no tree is trusted: each chunk is
//! checked against its name, and each path before it is used.

mod apply;
mod blob;
mod disk;
mod error;
mod format;
mod ledger;
mod name;
mod pack;
mod rebase;
mod remote;
mod service;
mod sides;
mod store;
mod transfer;
mod unpack;

pub use apply::{ApplyTarget, Plan, plan_apply, plan_apply_of, plan_undo};
pub use blob::{put_blob, read_blob};
pub use bytes::Bytes;
pub use cavvy_files::{
    ChangeKind, ChosenPaths, FolderOwner, Force, RepositoryLayout, Restored, Step, first_hunks,
    patterns,
};
pub use disk::DiskStore;
pub use error::Error;
pub use format::{MAX_ENTRIES, MAX_FILE_BYTES, MAX_TREE_BYTES, is_allowed};
pub use ledger::{LedgerDir, SessionProgress};
pub use name::{BadName, Name};
pub use pack::{Options, Packed, Progress, pack};
pub use rebase::{MAX_REBASE_BYTES, Rebase, plan_rebase};
pub use remote::RemoteStore;
pub use service::{Service, serve};
pub use store::{MAX_CHUNK_BYTES, Store, name_all, verified};
pub use transfer::{check, copy, names};
pub use unpack::unpack;

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|_| Error::Stopped)?
}
