//! The daemon's own files, which no workdir may reveal, and the user's secrets.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Statx};

use crate::entry::identity;
use crate::{Error, Secrets, beneath};

/// Hidden files are known by identity as well as by path, since an agent can rename a folder above them.
#[derive(Clone)]
pub struct Hidden {
    paths: Vec<PathBuf>,
    identities: Vec<u64>,
    /// Unlike the rest, these are listed.
    pub secrets: Secrets,
}

impl Hidden {
    pub fn new(paths: Vec<PathBuf>) -> Hidden {
        Hidden { identities: identities(&paths).collect(), paths, secrets: Secrets::default() }
    }

    pub fn add(&mut self, paths: &[PathBuf]) {
        let new: Vec<_> = paths.iter().filter(|path| !self.paths.contains(path)).cloned().collect();
        self.identities.extend(identities(&new));
        self.paths.extend(new);
    }

    /// Paths are only ever added, so this tells two of a daemon's lists apart.
    pub fn count(&self) -> usize {
        self.paths.len()
    }

    /// The same files as seen from a workdir, with relative paths.
    pub fn within(&self, workdir: &Path) -> Result<Hidden, Error> {
        if self.paths.iter().any(|path| workdir.starts_with(path)) {
            return Err(Error::Hidden { workdir: workdir.to_owned() });
        }
        let paths = self
            .paths
            .iter()
            .filter_map(|path| path.strip_prefix(workdir).ok())
            .map(Path::to_owned)
            .collect();
        Ok(Hidden {
            paths,
            secrets: self.secrets.clone(),
            identities: identities(&self.paths).chain(self.identities.iter().copied()).collect(),
        })
    }

    pub fn has_path(&self, path: &[u8]) -> bool {
        self.paths.iter().any(|hidden| hidden.as_os_str().as_bytes() == path)
    }

    pub fn has_file(&self, status: &Statx) -> bool {
        self.identities.contains(&identity(status))
    }
}

fn identities(paths: &[PathBuf]) -> impl Iterator<Item = u64> {
    paths
        .iter()
        .filter_map(|path| beneath::status(CWD, path.as_os_str().as_bytes()).ok())
        .map(|found| identity(&found))
}
