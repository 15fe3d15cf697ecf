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
}

/// A repository's index file, with what is needed to parse it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct IndexFile {
    pub file: PathBuf,
    pub(super) object_format: String,
    pub(super) top: PathBuf,
}

impl IndexFile {
    /// A copy of the index that marks each file that the sandbox cannot read as assume-unchanged.
    pub fn stand_in(&self, workdir: &Path, is_covered: impl Fn(&Path) -> bool) -> Option<Vec<u8>> {
        let index = GitIndex::read(&self.file, &self.object_format)?;
        Some(index.assuming_unchanged(|path| {
            let path = self.top.join(path);
            path.strip_prefix(workdir).ok().is_none_or(&is_covered)
        }))
    }
}
