//! The daemon's own files, which no workdir may reveal, and the user's secrets.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cavvy_beneath as beneath;
use cavvy_beneath::paths::as_path;
use rustix::fs::{CWD, Statx};

use crate::file_state::identity;
use crate::{Error, Globs};

/// The paths that a tracker must not enter, read or report. They are known by inode as well as by path, since
/// an agent can rename a folder above them.
#[derive(Clone)]
pub struct HiddenPaths {
    paths: Vec<PathBuf>,
    identities: Vec<u64>,
    /// Changes to these are listed, but their contents are never read.
    pub secrets: Secrets,
}

impl HiddenPaths {
    pub fn new(paths: Vec<PathBuf>) -> HiddenPaths {
        HiddenPaths { identities: identities(&paths).collect(), paths, secrets: Secrets::default() }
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
    pub fn within(&self, workdir: &Path) -> Result<HiddenPaths, Error> {
        if self.paths.iter().any(|path| workdir.starts_with(path)) {
            return Err(Error::Hidden { workdir: workdir.to_owned() });
        }
        let inside = self.paths.iter().filter_map(|path| path.strip_prefix(workdir).ok());
        Ok(HiddenPaths {
            paths: inside.map(Path::to_owned).collect(),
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

/// The files that a user hides from an agent: patterns, and the other names of the files that match.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Secrets {
    pub(crate) globs: Globs,
    /// Hard links to matching files, and the targets of hidden symbolic links.
    pub(crate) aliases: BTreeSet<PathBuf>,
}

impl Secrets {
    /// Whether this path from the workdir is hidden.
    pub fn contains(&self, path: &Path, is_folder: bool) -> bool {
        self.globs.contains(path, is_folder)
            || (!self.aliases.is_empty() && path.ancestors().any(|it| self.aliases.contains(it)))
    }

    /// These secrets, and the further paths.
    pub fn and(mut self, paths: impl IntoIterator<Item = PathBuf>) -> Secrets {
        self.aliases.extend(paths);
        self
    }

    pub fn is_empty(&self) -> bool {
        self.globs.is_empty()
    }

    pub(crate) fn has_file(&self, path: &[u8]) -> bool {
        self.contains(as_path(path), false)
    }
}

impl From<Globs> for Secrets {
    fn from(globs: Globs) -> Secrets {
        Secrets { globs, aliases: BTreeSet::new() }
    }
}

fn identities(paths: &[PathBuf]) -> impl Iterator<Item = u64> {
    paths
        .iter()
        .filter_map(|path| beneath::status(CWD, path.as_os_str().as_bytes()).ok())
        .map(|found| identity(&found))
}
