//! Two lists of paths for each workdir, in which each path is followed by a zero byte.
//!
//! `guarded/HASH` has the folders that look generated only because of what a turn did, and whose files are still kept.
//! `guarded/HASH.covered` has the credentials that were hidden from a sandbox.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::Store;
use crate::error::unless_missing;

pub const FOLDER: &str = "guarded";
const COVERED: &str = "covered";
/// Past this, the list gets the empty path, which stands for every folder.
const MAX_BYTES: usize = 64 << 10;

impl Store {
    pub fn guarded(&self, workdir: &Path) -> io::Result<BTreeSet<Vec<u8>>> {
        read(&self.guarded_path(workdir))
    }

    pub fn covered(&self, workdir: &Path) -> io::Result<BTreeSet<Vec<u8>>> {
        read(&self.guarded_path(workdir).with_extension(COVERED))
    }

    pub fn set_covered(&self, workdir: &Path, paths: &BTreeSet<Vec<u8>>) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(self.dir.join(FOLDER))?;
        file.write_all(&paths.iter().flat_map(|it| [it, &[0][..]].concat()).collect::<Vec<_>>())?;
        Ok(file.persist(self.guarded_path(workdir).with_extension(COVERED)).map(drop)?)
    }

    pub fn guard(&self, workdir: &Path, mut folders: BTreeSet<&[u8]>) -> io::Result<()> {
        if folders.is_empty() {
            return Ok(());
        }
        let known = self.guarded(workdir)?;
        folders.retain(|folder| !known.contains(*folder) && !known.contains(&b""[..]));
        let mut bytes: Vec<_> = folders.iter().flat_map(|it| [it, &[0][..]].concat()).collect();
        if bytes.len() + known.iter().map(Vec::len).sum::<usize>() > MAX_BYTES {
            bytes.truncate(usize::from(!folders.is_empty()));
            bytes.fill(0);
        }
        File::options()
            .append(true)
            .create(true)
            .open(self.guarded_path(workdir))?
            .write_all(&bytes)
    }

    fn guarded_path(&self, workdir: &Path) -> PathBuf {
        let hash = blake3::hash(workdir.as_os_str().as_encoded_bytes());
        self.dir.join(FOLDER).join(&hash.to_hex()[..32])
    }
}

fn read(list: &Path) -> io::Result<BTreeSet<Vec<u8>>> {
    let bytes = unless_missing(fs::read(list))?.unwrap_or_default();
    let paths = bytes.split_inclusive(|&byte| byte == 0);
    Ok(paths.filter_map(|path| Some(path.strip_suffix(&[0])?.to_vec())).collect())
}
