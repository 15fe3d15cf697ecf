//! What a patch has to know of the repository in which `git apply` will run.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::beneath;
use crate::tree::as_path;

const MAX_TEXT_BYTES: u64 = 1 << 20;

/// The default is right outside a repository.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// The workdir's path from the repository's top, with no slash at either end.
    pub prefix: Vec<u8>,
    /// Whether objects are named by SHA-256, and not by SHA-1.
    pub sha256: bool,
}

impl Layout {
    /// Looks for the repository of a canonical path as git does: upwards, within one file system. It may block.
    pub fn of(workdir: &Path) -> Layout {
        let device = |folder: &Path| folder.metadata().ok().map(|found| found.dev());
        let own = workdir.ancestors().find_map(device);
        let mut tops = workdir.ancestors().filter(|folder| device(folder) == own);
        let found = tops.find_map(|top| {
            let prefix = workdir.strip_prefix(top).ok()?.as_os_str().as_bytes().to_vec();
            let config = read(&common_folder(top)?.join("config")).unwrap_or_default();
            let config = String::from_utf8_lossy(&config).to_lowercase().replace([' ', '\t'], "");
            let sha256 = config.lines().any(|line| line.starts_with("objectformat=sha256"));
            Some(Layout { prefix, sha256 })
        });
        found.unwrap_or_default()
    }
}

/// The folder with a repository's configuration. A linked worktree and a submodule point to theirs.
fn common_folder(top: &Path) -> Option<PathBuf> {
    let pointer = |file: PathBuf, label: &[u8]| {
        Some(as_path(read(&file)?.strip_prefix(label)?.trim_ascii()).to_owned())
    };
    let own = top.join(pointer(top.join(".git"), b"gitdir:").unwrap_or(".git".into()));
    own.join("HEAD").symlink_metadata().ok()?;
    Some(own.join(pointer(own.join("commondir"), b"").unwrap_or_default()))
}

/// An agent may have chosen the path, so nothing but a regular file with contents is opened.
fn read(path: &Path) -> Option<Vec<u8>> {
    let path = path.canonicalize().ok()?;
    path.metadata().ok().filter(|found| found.is_file() && found.len() > 0)?;
    let folder = beneath::open_root(path.parent()?).ok()?;
    beneath::read(folder, path.file_name()?.as_bytes(), MAX_TEXT_BYTES).ok()
}
