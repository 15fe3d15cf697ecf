//! What a sandbox sees of the repositories in and around its workdir, as plain data.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use cavvy_files::GitIndex;
use cavvy_sandbox::Mount;

use super::protected::ProtectedPaths;
use super::repository::Repository;

/// The mounts, replaced files and protected paths with which git works safely in one sandbox.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GitView {
    pub protected: ProtectedPaths,
    /// What git needs from outside the workdir.
    pub mounts: Vec<Mount>,
    /// Files and folders of the host, each with the text to show in its place.
    pub replaced: BTreeMap<PathBuf, String>,
    /// The same for the logs that git may add to.
    pub logs: BTreeMap<PathBuf, String>,
    /// Files to create inside.
    pub files: Vec<(PathBuf, String)>,
    pub variables: Vec<(String, String)>,
    /// The indexes that list files which the sandbox cannot read.
    pub indexes: Vec<IndexFile>,
    /// Codes and messages for the user.
    pub notices: Vec<(&'static str, String)>,
    /// The checkouts that are protected.
    pub(super) checkouts: BTreeSet<PathBuf>,
    /// The repository that the sandbox can commit to, and its index.
    pub(super) commit_target: Option<(Repository, IndexFile)>,
    /// The files of that repository's checkout which its commits have to leave alone.
    pub unchangeable: Unchangeable,
    pub(super) signing: Signing,
    /// The repository that the workdir belongs to.
    pub(super) own: Option<Repository>,
    /// The same if the sandbox gets it, or else why not.
    pub shown: Option<Result<Repository, String>>,
    pub(super) home: Option<PathBuf>,
}

/// The files and folders that a sandbox cannot change, by their paths from the workdir.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Unchangeable {
    pub(super) protected: BTreeSet<PathBuf>,
    /// It sees something else in their place.
    pub(super) hidden: BTreeSet<PathBuf>,
}

/// What the user's git would sign.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Signing {
    pub commits: bool,
    pub tags: bool,
}

impl GitView {
    pub fn signs_commits(&self) -> bool {
        self.signing.commits
    }

    pub fn can_commit(&self) -> bool {
        self.commit_target.is_some()
    }
}

impl Unchangeable {
    pub fn all(&self) -> impl Iterator<Item = &PathBuf> {
        self.protected.iter().chain(&self.hidden)
    }

    pub(super) fn contains(&self, path: &Path) -> bool {
        path.ancestors().any(|it| self.protected.contains(it) || self.hidden.contains(it))
    }

    pub(super) fn is_hidden(&self, path: &Path) -> bool {
        path.ancestors().any(|it| self.hidden.contains(it))
    }
}

/// A repository's index file, with what is needed to parse it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct IndexFile {
    pub file: PathBuf,
    pub(super) object_format: String,
    pub(super) top: PathBuf,
}

impl IndexFile {
    pub(super) fn of(Repository { top, folder, .. }: &Repository, object_format: &str) -> Self {
        Self { file: folder.join("index"), object_format: object_format.into(), top: top.clone() }
    }

    /// A copy of the index that marks each file that the sandbox cannot read as assume-unchanged.
    pub fn stand_in(&self, workdir: &Path, is_covered: impl Fn(&Path) -> bool) -> Option<Vec<u8>> {
        let index = GitIndex::read(&self.file, &self.object_format)?;
        Some(index.assuming_unchanged(|path| {
            let path = self.top.join(path);
            path.strip_prefix(workdir).ok().is_none_or(&is_covered)
        }))
    }
}
