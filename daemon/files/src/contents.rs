//! The bytes of one side of a change, wherever they are.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use cavvy_beneath as beneath;
use cavvy_beneath::paths::split;
use rustix::fs::{FileType, Statx};

use crate::net_edits::{Delta, Side};
use crate::store::Store;
use crate::{Content, FileState};

/// Reads the old or new bytes of a changed file, from the store or else from the workdir.
pub struct Contents<'a> {
    pub store: &'a Store,
    /// Where a file that the store lacks may still be: a workdir, and a stage's upper folder.
    folders: Vec<OwnedFd>,
    /// For contents that the store lacks, a file that still begins with them.
    holders: HashMap<Content, Side>,
}

/// A file in one of the folders. It fails at its end if it was written meanwhile.
struct InPlace {
    file: File,
    entry: FileState,
}

/// Fails unless its source gives exactly so many bytes.
struct Exact {
    source: Box<dyn Read>,
    left: u64,
}

impl<'a> Contents<'a> {
    pub fn new(store: &'a Store, folders: &[PathBuf]) -> Contents<'a> {
        let folders = folders.iter().filter_map(|path| beneath::open_root(path).ok()).collect();
        Contents { store, folders, holders: HashMap::new() }
    }

    /// Notes where the files are that these changes have only moved, or added to.
    pub fn follow(&mut self, deltas: &[Delta]) {
        for Delta { before, after } in deltas {
            let Some(after) = after else { continue };
            let grown = before
                .iter()
                .map(|it| it.entry)
                .filter(|it| it.has_grown_into(&after.entry) && !self.store.has(it));
            let moved = after.entry.content.stamp().map(Content::Stamped);
            for content in grown.map(|it| it.content).chain(moved) {
                self.holders.insert(content, Side { path: after.path.clone(), entry: after.entry });
            }
        }
    }

    fn in_other_file(&self, entry: &FileState) -> Option<Box<dyn Read>> {
        let holder = self.holders.get(&entry.content)?;
        let open = || Some(self.in_folders(&holder.path, &holder.entry)?.take(entry.size));
        if let Content::Hashed(hash) = entry.content {
            (blake3::Hasher::new().update_reader(open()?).ok()?.finalize() == hash).then_some(())?;
        }
        Some(Box::new(open()?))
    }

    fn in_folders(&self, path: &[u8], entry: &FileState) -> Option<Box<dyn Read>> {
        self.folders.iter().find_map(|folder| in_place(folder, path, entry))
    }

    /// The store's copy, or else the file at `path` if it is still what the entry describes. A link gives its
    /// target, and a secret nothing.
    pub fn open(&self, path: &[u8], entry: &FileState) -> Option<Box<dyn Read>> {
        let source: Box<dyn Read> = if entry.is_secret() {
            return None;
        } else if entry.size == 0 {
            Box::new(io::empty())
        } else if let Some(stored) = self.store.get(entry) {
            stored.into_reader(entry.size)
        } else {
            self.in_folders(path, entry).or_else(|| self.in_other_file(entry))?
        };
        Some(Box::new(Exact { source, left: entry.size }))
    }

    /// All of a side, whose size the caller has checked.
    pub fn read(&self, path: &[u8], entry: &FileState) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(path, entry)?.read_to_end(&mut bytes).ok()?;
        Some(bytes)
    }
}

fn in_place(folder: &OwnedFd, path: &[u8], entry: &FileState) -> Option<Box<dyn Read>> {
    let (parent, name) = split(path);
    let parent = beneath::open_folder(folder, parent).ok()?;
    let is_there = || beneath::status(&parent, name).is_ok_and(|now| describes(entry, &now));
    if entry.file_type() == FileType::Symlink {
        let target = rustix::fs::readlinkat(&parent, name, Vec::new()).ok()?;
        return is_there().then(|| Box::new(Cursor::new(target.into_bytes())) as _);
    }
    let (file, status) = is_there().then(|| beneath::open_file(&parent, name))?.ok()?;
    describes(entry, &status).then(|| Box::new(InPlace { file, entry: *entry }) as _)
}

/// The identity is left out, since a stage gives a copied file that of its original.
fn describes(entry: &FileState, status: &Statx) -> bool {
    entry.same_status(&FileState { identity: entry.identity, ..FileState::new(status) })
}

fn changed() -> io::Error {
    io::Error::other("it changed while it was being read")
}

impl Read for InPlace {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.file.read(buffer)? {
            0 if !describes(&self.entry, &beneath::status(&self.file, b"")?) => Err(changed()),
            count => Ok(count),
        }
    }
}

impl Read for Exact {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.left = self.left.checked_sub(count as u64).ok_or_else(changed)?;
        if count == 0 && self.left > 0 && !buffer.is_empty() { Err(changed()) } else { Ok(count) }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::FileExt;
    use std::time::SystemTime;

    use super::*;
    use crate::Limits;

    #[test]
    fn a_file_that_the_store_lacks_is_read_only_while_it_is_unchanged() {
        let scratch = tempfile::tempdir().unwrap();
        let store = Store::open(&scratch.path().join("store"), &Limits::default()).unwrap();
        let contents = Contents::new(&store, &[scratch.path().canonicalize().unwrap()]);
        let entry = |name| FileState::new(&beneath::status(&contents.folders[0], name).unwrap());

        std::os::unix::fs::symlink("target", scratch.path().join("link")).unwrap();
        assert_eq!(contents.read(b"link", &entry(b"link")).unwrap(), b"target");

        let writes: [fn(&File) -> io::Result<()>; 3] = [
            |file| file.set_len(2),
            |file| file.set_len(9),
            |file| file.write_all_at(b"n", 0).and(file.set_modified(SystemTime::UNIX_EPOCH)),
        ];
        for write in writes {
            fs::write(scratch.path().join("file"), "text").unwrap();
            let entry = entry(b"file");
            assert_eq!(contents.read(b"file", &entry).unwrap(), b"text");
            assert_eq!(
                contents.read(b"file", &FileState { content: Content::Hidden, ..entry }),
                None
            );
            let mut reader = contents.open(b"file", &entry).unwrap();
            write(&File::options().write(true).open(scratch.path().join("file")).unwrap()).unwrap();
            assert!(reader.read_to_end(&mut Vec::new()).is_err());
            assert!(contents.open(b"file", &entry).is_none());
        }
    }
}
