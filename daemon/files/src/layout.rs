//! What a patch has to know of the repository in which `git apply` will run.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::git::repository::{config, git_folder};

/// Where a workdir lies in its repository, and how that names objects. The default is right outside a
/// repository.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RepositoryLayout {
    /// The workdir's path from the repository's top, with no slash at either end.
    pub prefix: Vec<u8>,
    /// Whether objects are named by SHA-256, and not by SHA-1.
    pub sha256: bool,
}

impl RepositoryLayout {
    /// Looks for the repository of a canonical path as git does: upwards, within one file system. It may block.
    pub fn of(workdir: &Path) -> RepositoryLayout {
        let device = |folder: &Path| folder.metadata().ok().map(|found| found.dev());
        let own = workdir.ancestors().find_map(device);
        let mut tops = workdir.ancestors().filter(|folder| device(folder) == own);
        let found = tops.find_map(|top| {
            let prefix = workdir.strip_prefix(top).ok()?.as_os_str().as_bytes().to_vec();
            git_folder(top).join("HEAD").symlink_metadata().ok()?;
            let config = config(top).unwrap_or_default();
            let sha256 = config.lines().any(|line| line.starts_with("objectformat=sha256"));
            Some(RepositoryLayout { prefix, sha256 })
        });
        found.unwrap_or_default()
    }
}
