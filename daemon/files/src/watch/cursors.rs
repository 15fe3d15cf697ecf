//! What a watch has told its client, as a file that outlives the daemon. A cursor is a place in one.
//!
//! A file has a header, the files that the client knew at first, and then a record for each change.
//! It is written by one watch only, and before the client hears of the change. It is not synced: after
//! a power cut a cursor may point past its end, and is then not known.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use crate::FileState;

const FORMAT: &[u8] = b"cavvy-cursors 1\n";
/// Past either bound, the oldest files that no watch is writing are removed.
const MAX_FILES: usize = 1024;
const MAX_BYTES: u64 = 256 << 20;
/// A watch begins a new file once the changes take this much more room than the first state did.
const MAX_GROWTH: u64 = 16 << 20;

/// The files that a client knows of.
pub type Known = BTreeMap<Vec<u8>, FileState>;
/// A digest of what a watch was asked for. A cursor serves only a watch with the same.
pub type Key = [u8; 32];

/// A place in a watch's changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    file: u128,
    offset: u64,
}

impl fmt::Display for Cursor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:032x}-{}", self.file, self.offset)
    }
}

impl FromStr for Cursor {
    type Err = ();

    fn from_str(text: &str) -> Result<Cursor, ()> {
        let (file, offset) = text.split_once('-').filter(|(file, _)| file.len() == 32).ok_or(())?;
        let file = u128::from_str_radix(file, 16).map_err(drop)?;
        Ok(Cursor { file, offset: offset.parse().map_err(drop)? })
    }
}

impl Cursor {
    fn path(self, dir: &Path) -> PathBuf {
        dir.join(format!("{:032x}", self.file))
    }

    /// What a client knew here, or nothing if the file is gone, damaged or of another watch.
    pub(super) fn known(self, dir: &Path, key: &Key) -> Option<Known> {
        let mut file = BufReader::new(File::open(self.path(dir)).ok()?).take(self.offset);
        let (mut known, mut record) = (Known::new(), vec![0; FORMAT.len() + key.len()]);
        file.read_exact(&mut record).ok()?;
        (record.strip_prefix(FORMAT)? == key).then_some(())?;
        while file.limit() > 0 {
            let mut length = [0; 4];
            file.read_exact(&mut length).ok()?;
            record.clear();
            file.by_ref().take(u32::from_le_bytes(length).into()).read_to_end(&mut record).ok()?;
            match postcard::from_bytes(&record).ok()? {
                (path, Some(state)) => known.insert(path, state),
                (path, None) => known.remove::<Vec<u8>>(&path),
            };
        }
        Some(known)
    }
}

/// The file that a running watch adds to. It is locked, which keeps it from being removed.
pub struct CursorFile {
    file: BufWriter<File>,
    /// The place after the last record.
    pub end: Cursor,
    first_bytes: u64,
}

impl CursorFile {
    pub fn create(dir: &Path, key: &Key, known: &Known, keep: Duration) -> io::Result<CursorFile> {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        remove_old(dir, keep)?;
        let mut random = [0; 16];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        let header = [FORMAT, key].concat();
        let end = Cursor { file: u128::from_le_bytes(random), offset: header.len() as u64 };
        let file =
            OpenOptions::new().write(true).create_new(true).mode(0o600).open(end.path(dir))?;
        file.lock()?;
        let mut created = CursorFile { file: BufWriter::new(file), end, first_bytes: 0 };
        created.file.write_all(&header)?;
        known.iter().try_for_each(|(path, state)| created.set(path, Some(*state)))?;
        created.first_bytes = created.end.offset;
        created.flush().map(|()| created)
    }

    pub fn set(&mut self, path: &[u8], state: Option<FileState>) -> io::Result<()> {
        let record = postcard::to_stdvec(&(path, state)).map_err(io::Error::other)?;
        let length = u32::try_from(record.len()).map_err(io::Error::other)?;
        self.end.offset += 4 + u64::from(length);
        self.file.write_all(&length.to_le_bytes())?;
        self.file.write_all(&record)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }

    pub fn is_outgrown(&self) -> bool {
        self.end.offset > 2 * self.first_bytes + MAX_GROWTH
    }
}

fn remove_old(dir: &Path, keep: Duration) -> io::Result<()> {
    let describe = |entry: io::Result<fs::DirEntry>| {
        let (path, found) = entry.and_then(|it| Ok((it.path(), it.metadata()?))).ok()?;
        Some((found.modified().ok()?.elapsed().unwrap_or_default(), found.len(), path))
    };
    let mut files: Vec<_> = fs::read_dir(dir)?.filter_map(describe).collect();
    files.sort();
    let mut bytes = 0;
    for (newer, (age, length, path)) in files.into_iter().enumerate() {
        bytes += length;
        let is_old = age > keep || newer + 1 >= MAX_FILES || bytes > MAX_BYTES;
        if is_old && File::open(&path).is_ok_and(|file| file.try_lock().is_ok()) {
            // Another watch may have been faster.
            _ = fs::remove_file(path);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cursor_is_known_only_while_its_file_is_whole_and_is_removed_only_when_unused() {
        let (dir, key) = (tempfile::tempdir().unwrap(), [1; 32]);
        let known = Known::from([(b"a".to_vec(), FileState::default())]);
        let create = || CursorFile::create(dir.path(), &key, &known, Duration::ZERO).unwrap();
        let mut file = create();
        let first = file.end;
        file.set(b"a", None).and(file.flush()).unwrap();
        let (last, _other) = (file.end, create());
        let at = |cursor: Cursor| cursor.known(dir.path(), &key);
        assert_eq!([at(first), at(last)], [Some(known.clone()), Some(Known::new())]);
        assert_eq!(last.to_string().parse(), Ok(last));
        assert_eq!(first.known(dir.path(), &[2; 32]), None);
        for offset in [0, last.offset - 1, last.offset + 1] {
            assert_eq!(at(Cursor { offset, ..last }), None);
        }
        drop(file);
        // Another test's child process shares the lock until it executes its program.
        let is_removed = |_| {
            std::thread::sleep(Duration::from_millis(10));
            create();
            at(first).is_none()
        };
        assert!((0..500).any(is_removed));
    }
}
