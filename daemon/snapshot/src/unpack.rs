//! Writes a tree into a new folder.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use bytes::Bytes;
use cavvy_beneath as beneath;
use cavvy_beneath::paths::{as_path, split};
use futures_util::StreamExt;
use futures_util::future::join;
use rustix::fs::{self, Mode, OFlags};
use tokio::sync::mpsc;

use crate::format::{self, Node, TreeEntry};
use crate::{Error, Name, Store, off_thread};

const CHUNKS_WAITING: usize = 16;
const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// Writes a tree into `folder`, which must be empty or absent. A failure leaves a part of it there.
pub async fn unpack(store: &impl Store, tree: Name, folder: &Path) -> Result<(), Error> {
    write(store, format::read_tree(store, tree).await?, folder).await
}

pub(crate) async fn write(
    store: &impl Store,
    entries: Vec<TreeEntry>,
    folder: &Path,
) -> Result<(), Error> {
    let mut chunks = store.get_all(entries.iter().flat_map(TreeEntry::chunks).copied().collect());
    let (sender, mut fetched) = mpsc::channel(CHUNKS_WAITING);
    let fetch = async move {
        while let Some(chunk) = chunks.next().await {
            if sender.send(chunk).await.is_err() {
                break;
            }
        }
    };
    let folder = folder.to_owned();
    let write = off_thread(move || {
        let root = open_empty(&folder).map_err(Error::io("unpack into", &folder))?;
        let mut next = || fetched.blocking_recv().unwrap_or(Err(Error::Stopped));
        entries.iter().try_for_each(|entry| create(&root, &folder, entry, &mut next))
    });
    join(write, fetch).await.0
}

fn open_empty(folder: &Path) -> io::Result<OwnedFd> {
    std::fs::create_dir_all(folder)?;
    if std::fs::read_dir(folder)?.next().is_some() {
        return Err(io::ErrorKind::DirectoryNotEmpty.into());
    }
    Ok(fs::open(folder, FOLDER, Mode::empty())?)
}

/// Every name is made anew, so none is written through a link even where names differ only in case.
fn create(
    root: &OwnedFd,
    folder: &Path,
    entry: &TreeEntry,
    next: &mut impl FnMut() -> Result<Bytes, Error>,
) -> Result<(), Error> {
    let failed = |cause: io::Error| Error::io("write", &folder.join(as_path(&entry.path)))(cause);
    let refused = |errno: rustix::io::Errno| failed(errno.into());
    let (parent, name) = split(&entry.path);
    let parent = beneath::reach_folder(root, parent).map_err(refused)?;
    match &entry.node {
        Node::Folder => fs::mkdirat(parent, name, Mode::from_raw_mode(0o755)).map_err(refused),
        Node::Link { target } => fs::symlinkat(&**target, parent, name).map_err(refused),
        Node::File { executable, size, chunks, .. } => {
            let mode = if *executable { 0o755 } else { 0o644 };
            let mut file = beneath::create_file(parent, name, mode).map_err(refused)?;
            (0..chunks.len()).try_for_each(|index| {
                let chunk = next()?;
                format::check_length(&chunk, *size, index)?;
                file.write_all(&chunk).map_err(failed)
            })
        }
    }
}
