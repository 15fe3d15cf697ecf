//! A store in a folder, with a file for each chunk.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, SystemTime};

use bytes::Bytes;

use crate::{Error, MAX_CHUNK_BYTES, Name, Store, name_all, off_thread, verified};

/// A [`Store`] in a local folder, which one process uses as a cache. Nothing is synced: a chunk that a power
/// cut damaged is removed when it is read.
///
/// A file's time of modification is its last use.
#[derive(Clone)]
pub struct DiskStore(Arc<Folder>);

struct Folder {
    path: PathBuf,
    /// Keeps a sweep from removing a chunk just as it is used.
    sweeping: RwLock<()>,
}

impl DiskStore {
    /// Opens or creates the store. It may block.
    pub fn open(folder: impl AsRef<Path>) -> Result<DiskStore, Error> {
        let path = folder.as_ref().join("v1");
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&path)
            .map_err(Error::io("make", &path))?;
        Ok(DiskStore(Arc::new(Folder { path, sweeping: RwLock::default() })))
    }

    /// Removes the chunks that were not put or found by `missing` for this long, and counts them.
    pub async fn sweep(&self, older_than: Duration) -> Result<u64, Error> {
        let folder = Arc::clone(&self.0);
        off_thread(move || folder.sweep(older_than).map_err(Error::io("sweep", &folder.path))).await
    }
}

impl Store for DiskStore {
    async fn missing(&self, names: &[Name]) -> Result<Vec<Name>, Error> {
        let (folder, names) = (Arc::clone(&self.0), names.to_vec());
        off_thread(move || {
            let mut missing = Vec::new();
            for name in names {
                if !folder.touch(name).map_err(Error::io("open", &folder.file(name)))? {
                    missing.push(name);
                }
            }
            Ok(missing)
        })
        .await
    }

    async fn put(&self, chunks: Vec<Bytes>) -> Result<(), Error> {
        let folder = Arc::clone(&self.0);
        off_thread(move || {
            name_all(chunks)?.into_iter().try_for_each(|(name, chunk)| {
                folder.write(name, &chunk).map_err(Error::io("write", &folder.file(name)))
            })
        })
        .await
    }

    async fn get(&self, name: Name) -> Result<Bytes, Error> {
        let path = self.0.file(name);
        off_thread(move || match read(&path) {
            Ok(chunk) => verified(name, chunk.into()).inspect_err(|_| _ = fs::remove_file(&path)),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Err(Error::NotFound(name)),
            Err(cause) => Err(Error::io("read", &path)(cause)),
        })
        .await
    }
}

impl Folder {
    fn file(&self, name: Name) -> PathBuf {
        let digits = name.to_string();
        self.path.join(&digits[..2]).join(&digits[2..])
    }

    fn touch(&self, name: Name) -> io::Result<bool> {
        let _using = self.sweeping.read().unwrap_or_else(PoisonError::into_inner);
        let file = match File::open(self.file(name)) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(false),
            opened => opened?,
        };
        file.set_modified(SystemTime::now())?;
        // An empty file is what a power cut usually leaves.
        Ok(file.metadata()?.len() > 0 || name == Name::of(b""))
    }

    fn write(&self, name: Name, chunk: &[u8]) -> io::Result<()> {
        let _using = self.sweeping.read().unwrap_or_else(PoisonError::into_inner);
        let path = self.file(name);
        let shard = path.parent().expect("a chunk lies in a folder");
        fs::create_dir_all(shard)?;
        let mut draft = tempfile::NamedTempFile::new_in(shard)?;
        draft.write_all(chunk)?;
        draft.persist(&path)?;
        Ok(())
    }

    fn sweep(&self, older_than: Duration) -> io::Result<u64> {
        let mut removed = 0;
        for shard in fs::read_dir(&self.path)? {
            let _alone = self.sweeping.write().unwrap_or_else(PoisonError::into_inner);
            for file in fs::read_dir(shard?.path())? {
                let file = file?;
                let used = file.metadata().and_then(|status| status.modified());
                if used.is_ok_and(|used| used.elapsed().is_ok_and(|age| age >= older_than)) {
                    fs::remove_file(file.path())?;
                    removed += 1;
                }
            }
        }
        Ok(removed)
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let size = file.metadata()?.len().min(MAX_CHUNK_BYTES as u64 + 1);
    cavvy_beneath::read_up_to(file, size)
}
