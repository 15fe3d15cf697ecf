//! Stores a folder as a tree.
//!
//! Threads read each file once, and what they read is what is offered to the store. So a file that is being written
//! cannot leave the tree with a name whose chunk was never seen.

use std::collections::HashSet;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use cavvy_beneath::paths::{as_path, split};
use cavvy_files::{FolderOwner, Globs, Listed, ListedKind, Listing, Selection};
use futures_util::future::{try_join, try_join_all};
use futures_util::stream::{self, StreamExt, TryStreamExt};
use tokio::sync::mpsc;

use crate::format::{self, Node, RootChunk, TreeEntry, too_large};
use crate::store::Batch;
use crate::{
    Error, MAX_CHUNK_BYTES, MAX_ENTRIES, MAX_FILE_BYTES, MAX_TREE_BYTES, Name, Store, off_thread,
};

const MAX_READERS: usize = 4;
const BATCHES_UNDER_WAY: usize = 4;

/// What [`pack`] takes and leaves out.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub origin: FolderOwner,
    /// A tree whose paths are looked at even if they are now ignored or hidden. One that cannot be read any more
    /// stays as it was.
    pub earlier: Option<Name>,
    /// Another tree whose paths are looked at: the one that the result will be compared with.
    pub base: Option<Name>,
    /// Patterns as in `.gitignore`, for what to leave out.
    pub hide: Vec<String>,
    /// The same, for those of a user's credentials that are to be sent.
    pub show: Vec<String>,
    /// The text of the user's global ignore file.
    pub excludes: Vec<u8>,
}

/// How far a pack has come, in bytes of files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub files: u64,
    pub total: u64,
    /// What the store is known to have.
    pub done: u64,
    /// The part of that which had to be sent.
    pub sent: u64,
}

/// The result of [`pack`]: the tree's name, and what is not in the tree.
#[derive(Clone, Debug)]
pub struct Packed {
    pub tree: Name,
    pub progress: Progress,
    /// What could not be read, or cannot be in a tree, in order.
    pub skipped: Vec<PathBuf>,
    /// Some of what is generated, hidden or ignored, and so not in the tree.
    pub left_out: Vec<PathBuf>,
    /// The credentials that were left out although they are not ignored.
    pub withheld: Vec<PathBuf>,
}

/// Stores a folder, but for `.git` and what is generated or hidden. What is ignored is stored only of an agent's
/// copy, and only if the tree then stays within its limits.
pub async fn pack(
    folder: &Path,
    options: &Options,
    store: &impl Store,
    report: &mut (dyn FnMut(Progress) + Send),
) -> Result<Packed, Error> {
    let earlier = match options.earlier {
        Some(tree) => format::read_tree(store, tree).await?,
        None => Vec::new(),
    };
    let base = match options.base.filter(|base| Some(*base) != options.earlier) {
        Some(tree) => format::read_tree(store, tree).await?,
        None => Vec::new(),
    };
    let selection = Selection {
        origin: options.origin,
        hide: Globs::new(&options.hide)?,
        show: Globs::new(&options.show)?,
        excludes: options.excludes.clone(),
        always: earlier.iter().chain(&base).map(|entry| entry.path.clone()).collect(),
        allows: format::is_allowed,
        max_items: MAX_ENTRIES,
    };
    let folder = folder.to_owned();
    let work = Arc::new(off_thread(move || Work::list(&folder, &selection)).await?);
    let mut progress = work.measure()?;
    report(progress);

    let (sender, mut batches) = mpsc::channel(1);
    let count = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_READERS);
    let mut readers = Vec::new();
    for sender in std::iter::repeat_n(sender, count) {
        let reader = Reader { work: Arc::clone(&work), sender, batch: Batch::default() };
        readers.push(off_thread(move || reader.run()));
    }
    let offer =
        |batch: Batch| async move { Ok::<_, Error>((batch.bytes, batch.offer(store).await?)) };
    let mut offers = stream::poll_fn(move |context| batches.poll_recv(context))
        .map(offer)
        .buffer_unordered(BATCHES_UNDER_WAY)
        .boxed();
    let send = async {
        while let Some((done, sent)) = offers.try_next().await? {
            (progress.done, progress.sent) = (progress.done + done, progress.sent + sent);
            report(progress);
        }
        Ok(())
    };
    let (parts, ()) = try_join(try_join_all(readers), send).await?;

    let (pages, skipped) = off_thread(move || Part::join(parts, earlier)).await?;
    let pages = Batch::default().finish(pages, store).await?;
    let tree = RootChunk::Tree { pages }.write(store).await?;
    let Listing { left_out, withheld, .. } = &work.listing;
    Ok(Packed { tree, progress, skipped, left_out: left_out.clone(), withheld: withheld.clone() })
}

/// What the readers share.
struct Work {
    folder: PathBuf,
    listing: Listing,
    next: AtomicUsize,
    /// Files may have grown since they were measured.
    bytes_read: AtomicU64,
}

impl Work {
    fn list(folder: &Path, selection: &Selection) -> Result<Work, Error> {
        let folder = match (selection.origin, folder.parent().zip(folder.file_name())) {
            // An agent's folder must not itself be a link.
            (FolderOwner::Agent, Some((parent, name))) if folder.is_absolute() => {
                parent.canonicalize().map(|parent| parent.join(name))
            }
            (FolderOwner::Agent | FolderOwner::User, _) => folder.canonicalize(),
        }
        .map_err(Error::io("open", folder))?;
        let work = |listing| Work {
            folder: folder.clone(),
            listing,
            next: 0.into(),
            bytes_read: 0.into(),
        };
        if selection.origin == FolderOwner::Agent {
            match Listing::read_ignored_too(&folder, selection).map(work) {
                Ok(whole) if whole.measure().is_ok() => return Ok(whole),
                Ok(_) | Err(cavvy_files::Error::TooManyFiles { .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(work(Listing::read(&folder, selection)?))
    }

    fn measure(&self) -> Result<Progress, Error> {
        let mut progress = Progress::default();
        for Listed { path, found } in &self.listing.items {
            let ListedKind::File { size } = *found else { continue };
            if size > MAX_FILE_BYTES {
                let message = format!("{:?} is too large: {}", as_path(path), too_large());
                return Err(Error::TooLarge(message));
            }
            (progress.files, progress.total) = (progress.files + 1, progress.total + size);
        }
        if progress.total > MAX_TREE_BYTES { Err(too_large()) } else { Ok(progress) }
    }
}

struct Reader {
    work: Arc<Work>,
    sender: mpsc::Sender<Batch>,
    batch: Batch,
}

/// What one reader found.
#[derive(Default)]
struct Part {
    entries: Vec<TreeEntry>,
    unreadable: Vec<Vec<u8>>,
    unfit: Vec<Vec<u8>>,
}

impl Reader {
    fn run(mut self) -> Result<Part, Error> {
        let (work, mut part) = (Arc::clone(&self.work), Part::default());
        while let Some(Listed { path, found }) =
            work.listing.items.get(work.next.fetch_add(1, Relaxed))
        {
            let node = match found {
                ListedKind::Folder => Some(Node::Folder),
                ListedKind::Link { target } => Some(Node::Link { target: target.clone() }),
                ListedKind::File { .. } => match self.file(path) {
                    Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::PermissionDenied => {
                        part.unreadable.push(path.clone());
                        None
                    }
                    read => read?,
                },
                ListedKind::Closed => {
                    part.unreadable.push(path.clone());
                    None
                }
                ListedKind::Unfit => {
                    part.unfit.push(path.clone());
                    None
                }
            };
            part.entries.extend(node.map(|node| TreeEntry { path: path.clone(), node }));
        }
        self.sender.blocking_send(self.batch).map_err(|_| Error::Stopped)?;
        Ok(part)
    }

    fn file(&mut self, path: &[u8]) -> Result<Option<Node>, Error> {
        let failed = |cause| Error::io("read", &self.work.folder.join(as_path(path)))(cause);
        let Some(file) = self.work.listing.open(path).map_err(failed)? else { return Ok(None) };
        let status = file.metadata().map_err(failed)?;
        let (mut size, mut chunks, mut whole) = (0, Vec::new(), blake3::Hasher::new());
        while size < status.len() && size == (chunks.len() * MAX_CHUNK_BYTES) as u64 {
            let wanted = (status.len() - size).min(MAX_CHUNK_BYTES as u64);
            let mut chunk = Vec::with_capacity(wanted as usize);
            let length = (&file).take(wanted).read_to_end(&mut chunk).map_err(failed)? as u64;
            if length == 0 {
                break;
            }
            if self.work.bytes_read.fetch_add(length, Relaxed) > MAX_TREE_BYTES {
                return Err(too_large());
            }
            if status.len() > MAX_CHUNK_BYTES as u64 {
                whole.update(&chunk);
            }
            let name = Name::of(&chunk);
            size += length;
            chunks.push(name);
            if let Some(full) = self.batch.add(name, chunk.into()) {
                self.sender.blocking_send(full).map_err(|_| Error::Stopped)?;
            }
        }
        let whole = (chunks.len() != 1).then(|| Name(whole.finalize().into()));
        let executable = status.permissions().mode() & 0o100 != 0;
        Ok(Some(Node::File { executable, size, chunks, whole }))
    }
}

impl Part {
    /// The pages of the tree, and what was skipped.
    fn join(
        parts: Vec<Part>,
        earlier: Vec<TreeEntry>,
    ) -> Result<(Vec<bytes::Bytes>, Vec<PathBuf>), Error> {
        let (mut entries, mut unreadable, mut skipped) = (Vec::new(), HashSet::new(), Vec::new());
        for part in parts {
            entries.extend(part.entries);
            skipped
                .extend(part.unreadable.iter().chain(&part.unfit).map(|it| as_path(it).to_owned()));
            unreadable.extend(part.unreadable);
        }
        for entry in earlier {
            if unreadable.contains(&entry.path) || unreadable.contains(split(&entry.path).0) {
                unreadable.insert(entry.path.clone());
                entries.push(entry);
            }
        }
        skipped.sort();
        Ok((format::paginate(entries)?, skipped))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bytes in a folder of sparse files, none of which is read.
    fn measured(sizes: &[u64], max_items: usize) -> Result<u64, Error> {
        let folder = tempfile::tempdir().unwrap();
        for (number, size) in sizes.iter().enumerate() {
            let file = std::fs::File::create(folder.path().join(number.to_string())).unwrap();
            file.set_len(*size).unwrap();
        }
        let selection = Selection {
            origin: FolderOwner::Agent,
            hide: Globs::default(),
            show: Globs::default(),
            excludes: Vec::new(),
            always: HashSet::new(),
            allows: format::is_allowed,
            max_items,
        };
        Ok(Work::list(folder.path(), &selection)?.measure()?.total)
    }

    #[test]
    fn a_folder_may_have_8_gib_and_4_in_one_file() {
        assert_eq!(measured(&[4 << 30, 4 << 30], 9).unwrap(), 8 << 30);
        for sizes in [&[(4 << 30) + 1][..], &[4 << 30, 4 << 30, 1]] {
            assert!(matches!(measured(sizes, 9), Err(Error::TooLarge(_))), "{sizes:?}");
        }
    }

    #[test]
    fn a_listing_stops_at_one_name_too_many() {
        assert_eq!(measured(&[1; 3], 3).unwrap(), 3);
        let refused = measured(&[1; 4], 3);
        assert!(matches!(refused, Err(Error::Files(cavvy_files::Error::TooManyFiles { .. }))));
    }
}
