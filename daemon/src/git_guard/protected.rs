//! The paths that a sandbox must not change, because the user's git obeys them.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

/// The names in a git folder that decide which programs git runs, and where it looks.
pub const CONTROL_FILES: [&str; 12] = [
    "config",
    "config.worktree",
    "commondir",
    "gitdir",
    "hooks",
    "info",
    "modules",
    "worktrees",
    "remotes",
    "branches",
    "objects/info/alternates",
    "objects/info/http-alternates",
];

/// The other folders that git itself keeps there.
pub const DATA_FOLDERS: [&str; 9] = [
    "objects",
    "refs",
    "logs",
    "reftable",
    "rr-cache",
    "lfs",
    "rebase-merge",
    "rebase-apply",
    "sequencer",
];

/// The paths that a sandbox must not change or create, and the folders that it can write to.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ProtectedPaths {
    /// As git names them, so that the symlinks and folders leading to them are protected too.
    pub named: BTreeSet<PathBuf>,
    /// The canonical paths of those that exist. Mounts make them read-only.
    pub frozen: BTreeSet<PathBuf>,
    /// Those that do not exist, on which nothing can be mounted.
    pub absent: BTreeSet<MissingPath>,
    /// The folders that the sandbox can write to.
    pub writable: Vec<PathBuf>,
}

/// A protected path that does not exist, split at its first missing component.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct MissingPath {
    /// The first name on the way that does not exist, as a canonical path.
    pub missing: PathBuf,
    /// The rest of the way.
    pub beyond: PathBuf,
}

impl MissingPath {
    pub fn path(&self) -> PathBuf {
        self.missing.iter().chain(&self.beyond).collect()
    }
}

impl ProtectedPaths {
    pub fn protect(&mut self, path: PathBuf) {
        if !self.named.insert(path.clone()) {
            return;
        }
        let route = cavvy_sandbox::route(&path);
        self.frozen.extend(route.end);
        let Some(missing) = route.missing else { return };
        match missing.symlink_metadata().map_err(|error| error.kind()) {
            // The sandbox could restore the folder's permissions.
            Err(ErrorKind::PermissionDenied) => {
                missing.parent().into_iter().for_each(|closed| self.protect(closed.to_owned()));
            }
            Err(ErrorKind::NotFound) => {
                self.absent.insert(MissingPath { missing, beyond: route.beyond });
            }
            // A file or a loop of links is in the way, and is already protected.
            Ok(_) | Err(_) => {}
        }
    }

    /// Drops the missing names that the sandbox could not create anyway.
    pub fn drop_uncreatable(&mut self) {
        let absent = std::mem::take(&mut self.absent);
        self.absent =
            absent.into_iter().filter(|it| self.writable_root(&it.missing).is_some()).collect();
    }

    /// The writable folder through which the sandbox can change this canonical path, if it can.
    pub fn writable_root<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let is_writable = |folder: &Path| self.writable.iter().any(|root| root == folder);
        let nearest = path.ancestors().find(|it| is_writable(it) || self.frozen.contains(*it));
        nearest.filter(|folder| is_writable(folder))
    }
}
