//! The paths that a sandbox must not change, because the user's git obeys them.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

/// What a git folder holds that decides which programs git runs, and where it looks.
pub const OBEYED: [&str; 12] = [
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
pub const DATA: [&str; 9] = [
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

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Shield {
    /// As git names them, so that the links and folders on the way are held too.
    pub named: BTreeSet<PathBuf>,
    /// The canonical paths of those that exist. Mounts make them read-only.
    pub frozen: BTreeSet<PathBuf>,
    /// Those that do not exist, on which nothing can be mounted.
    pub absent: BTreeSet<Absent>,
    /// The folders that the sandbox can write to.
    pub writable: Vec<PathBuf>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Absent {
    /// The first name on the way that does not exist, as a canonical path.
    pub missing: PathBuf,
    /// The rest of the way.
    pub beyond: PathBuf,
}

impl Absent {
    pub fn path(&self) -> PathBuf {
        self.missing.iter().chain(&self.beyond).collect()
    }
}

impl Shield {
    pub fn protect(&mut self, path: PathBuf) {
        if !self.named.insert(path.clone()) {
            return;
        }
        let route = cavvy_sandbox::route(&path);
        self.frozen.extend(route.end);
        let Some(missing) = route.missing else { return };
        match missing.symlink_metadata().map_err(|error| error.kind()) {
            // The sandbox could open a closed folder again.
            Err(ErrorKind::PermissionDenied) => {
                missing.parent().into_iter().for_each(|closed| self.protect(closed.to_owned()));
            }
            Err(ErrorKind::NotFound) => {
                self.absent.insert(Absent { missing, beyond: route.beyond });
            }
            // A file or a loop of links is in the way, and is held in place.
            Ok(_) | Err(_) => {}
        }
    }

    /// Drops the missing names that the sandbox could not create anyway.
    pub fn settle(&mut self) {
        let absent = std::mem::take(&mut self.absent);
        self.absent = absent.into_iter().filter(|it| self.root_of(&it.missing).is_some()).collect();
    }

    /// The writable folder through which the sandbox can change this canonical path, if it can.
    pub fn root_of<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let is_writable = |folder: &Path| self.writable.iter().any(|root| root == folder);
        let nearest = path.ancestors().find(|it| is_writable(it) || self.frozen.contains(*it));
        nearest.filter(|folder| is_writable(folder))
    }
}
