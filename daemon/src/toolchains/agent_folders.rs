//! Remembers the folders that agents could write to, so that a later session in another folder does
//! not trust the links and scripts there.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::lock::lock;

/// A daemon starts with the latest this many of the folders that still exist.
const MAX_KEPT: usize = 65_536;

/// The list on disk of the folders that agents could write to, by path.
#[derive(Default)]
pub(super) struct AgentFolders {
    /// Canonical paths, each with a zero byte before it, so a partial write spoils no other.
    file: PathBuf,
    folders: Mutex<HashSet<PathBuf>>,
}

impl AgentFolders {
    pub fn load(file: PathBuf) -> io::Result<Self> {
        let bytes = match std::fs::read(&file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            other => other?,
        };
        let all = bytes.rsplit(|&byte| byte == 0).map(|path| Path::new(OsStr::from_bytes(path)));
        // One that cannot be looked at may be on a disk that comes back.
        let exists = |path: &&Path| path.is_absolute() && path.try_exists().unwrap_or(true);
        let kept: Vec<_> = all.filter(exists).take(MAX_KEPT).collect();
        let shorter: Vec<_> = kept.iter().rev().flat_map(|path| record(path)).collect();
        let next = file.with_extension("new");
        // If the disk is full, the longer list serves as well.
        if shorter.len() < bytes.len() && std::fs::write(&next, shorter).is_ok() {
            std::fs::rename(next, &file)?;
        }
        Ok(Self { folders: Mutex::new(kept.into_iter().map(Into::into).collect()), file })
    }

    /// Says whether the folder is new.
    pub fn add(&self, folder: &Path) -> io::Result<bool> {
        if lock(&self.folders).contains(folder) {
            return Ok(false);
        }
        let mut file = std::fs::File::options().append(true).create(true).open(&self.file)?;
        file.write_all(&record(folder))?;
        Ok(lock(&self.folders).insert(folder.into()))
    }

    /// The innermost such folder that is or holds this path.
    pub fn containing<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let folders = lock(&self.folders);
        path.ancestors().find(|folder| folders.contains(*folder))
    }
}

fn record(folder: &Path) -> Vec<u8> {
    [&[0], folder.as_os_str().as_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_65536_folders_are_known_at_a_start() {
        let root = tempfile::tempdir().unwrap();
        let (file, oldest) = (root.path().join("list"), root.path());
        for (count, is_known) in [(65_536, true), (65_537, false)] {
            let later = record(&file).repeat(count - 1);
            std::fs::write(&file, [record(oldest), later].concat()).unwrap();
            assert_eq!(
                AgentFolders::load(file.clone()).unwrap().containing(oldest).is_some(),
                is_known
            );
        }
    }
}
