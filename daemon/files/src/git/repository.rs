//! Finds a repository's folders and its index from the top of a checkout, as git does.

use std::io;
use std::path::{Path, PathBuf};

use cavvy_beneath::paths::as_path;
use cavvy_beneath::{self as beneath, Follow};
use rustix::io::Errno;

use super::GitIndex;

const MAX_GIT_FILE_BYTES: u64 = 1 << 20;

pub fn index_of(top: &Path) -> Option<GitIndex> {
    let format = if config(top)?.contains("objectformat=sha256") { "sha256" } else { "sha1" };
    GitIndex::read(&git_folder(top).canonicalize().ok()?.join("index"), format)
}

/// A repository's configuration, in lower case and without blanks.
pub fn config(top: &Path) -> Option<String> {
    let text = read_small(&common_folder(top).join("config"), MAX_GIT_FILE_BYTES).ok()?;
    Some(String::from_utf8_lossy(&text).to_lowercase().replace([' ', '\t'], ""))
}

/// In a linked worktree or a submodule, `.git` is a file that names the folder.
pub fn git_folder(top: &Path) -> PathBuf {
    named_in(top, ".git", b"gitdir:").unwrap_or_else(|| top.join(".git"))
}

/// What a repository's worktrees share.
pub fn common_folder(top: &Path) -> PathBuf {
    let own = git_folder(top);
    named_in(&own, "commondir", b"").unwrap_or(own)
}

/// The path that one of git's files holds after `prefix`, from that file's folder.
fn named_in(folder: &Path, name: &str, prefix: &[u8]) -> Option<PathBuf> {
    let text = read_small(&folder.join(name), MAX_GIT_FILE_BYTES).ok()?;
    let path = text.strip_prefix(prefix)?.trim_ascii();
    (!path.is_empty()).then(|| folder.join(as_path(path)))
}

/// An agent may have chosen the path, so only a regular file with contents is opened. All else reads as empty.
pub fn read_small(file: &Path, limit: u64) -> io::Result<Vec<u8>> {
    match file.metadata() {
        Ok(status) if status.is_file() && status.len() > limit => {
            Err(io::Error::other(format!("it has over {} KiB; shorten it", limit >> 10)))
        }
        Ok(status) if status.is_file() && status.len() > 0 => {
            beneath::read_up_to(beneath::open_path(file, Follow::All)?, status.len())
        }
        Err(cause) if !Errno::from_io_error(&cause).is_some_and(beneath::is_gone) => Err(cause),
        Ok(_) | Err(_) => Ok(Vec::new()),
    }
}
