//! Finds the folders that a checkout's git uses, and checks that they link back to it.
//!
//! An agent can write a `.git` that names any folder. It cannot write the link back from there.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::config_file::ConfigFile;
use super::{exists, read};

/// A checkout and its git folders. All paths are canonical.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Repository {
    /// The checkout, which holds `.git`.
    pub top: PathBuf,
    /// The folder with `HEAD` and the index.
    pub folder: PathBuf,
    /// The folder with objects, hooks and configuration. It differs in a linked worktree.
    pub common: PathBuf,
}

impl Repository {
    /// Follows the pointers as git would, without checking them.
    pub fn at(top: &Path) -> Option<Self> {
        let folder = named_folder(top).canonicalize().ok().filter(|folder| folder.is_dir())?;
        let common = match pointer(&folder.join("commondir"), "") {
            Some(named) => named.canonicalize().ok()?,
            None => folder.clone(),
        };
        Some(Self { top: top.to_owned(), folder, common })
    }

    /// The commit that is checked out, unless the branch is new or a reftable has it.
    pub fn head(&self) -> Option<String> {
        let head = read(&self.folder.join("HEAD")).ok()?;
        let packed = |name: &str| {
            let all = read(&self.common.join("packed-refs")).ok()?;
            let mut lines = all.lines().filter_map(|line| line.split_once(' '));
            lines.find(|line| line.1 == name).map(|line| line.0.to_owned())
        };
        let commit = match head.trim_end().strip_prefix("ref: ") {
            Some(name) if !name.starts_with("refs/") || name.contains("..") => return None,
            Some(name) => read(&self.common.join(name)).ok().or_else(|| packed(name))?,
            None => head,
        };
        let commit = commit.trim_end();
        let is_hash = commit.chars().all(|c| c.is_ascii_hexdigit());
        (is_hash && matches!(commit.len(), 40 | 64)).then(|| commit.to_owned())
    }

    /// Whether it may be shown to a sandbox whose workdir is this one.
    pub fn is_genuine(&self, workdir: &Path) -> bool {
        let Self { top, folder, common } = self;
        if folder.starts_with(workdir) {
            return common.starts_with(workdir);
        }
        let links_back = if folder == common {
            *folder == top.join(".git") || checkout_of(folder).as_ref() == Some(top)
        } else {
            folder.parent() == Some(&common.join("worktrees"))
                && linked_checkout(folder).as_ref() == Some(top)
        };
        links_back
            && exists(&folder.join("HEAD"))
            && [folder, common].iter().all(|it| owner(it) == owner(workdir))
    }
}

/// Where the checkout's `.git` leads, which need not exist.
pub fn named_folder(top: &Path) -> PathBuf {
    let dot_git = top.join(".git");
    pointer(&dot_git, "gitdir: ").unwrap_or(dot_git)
}

/// The checkout that a submodule's git folder names as its own.
pub fn checkout_of(folder: &Path) -> Option<PathBuf> {
    let named = |name| {
        ConfigFile::read(folder.join(name), false).get("core.worktree").map(|it| folder.join(it))
    };
    let named = named("config.worktree").or_else(|| named("config"))?;
    // A checkout below a folder that cannot be searched for now still needs protection.
    named.canonicalize().ok().or_else(|| Some(cavvy_proto::paths::lexical(&named)))
}

/// The checkout that a linked worktree's git folder names as its own.
pub fn linked_checkout(folder: &Path) -> Option<PathBuf> {
    pointer(&folder.join("gitdir"), "")?.parent()?.canonicalize().ok()
}

/// The top of the repository that a workdir without a `.git` is a part of.
///
/// As in git, it has to be the workdir's owner's. One that holds a whole home folder is left out.
pub fn enclosing<'a>(workdir: &'a Path, homes: &[PathBuf]) -> Option<&'a Path> {
    let top = workdir.ancestors().skip(1).find(|folder| exists(&folder.join(".git")))?;
    let is_ours = [top, &top.join(".git")].iter().all(|path| owner(path) == owner(workdir));
    let is_wide = top.parent().is_none() || homes.iter().any(|home| home.starts_with(top));
    (is_ours && !is_wide && cavvy_files::is_part_of_repository(workdir)).then_some(top)
}

/// The path in a file of one line. A relative one starts at the file's folder.
fn pointer(file: &Path, prefix: &str) -> Option<PathBuf> {
    let text = read(file).ok()?;
    Some(file.parent()?.join(text.strip_prefix(prefix)?.trim_end_matches(['\r', '\n'])))
}

fn owner(path: &Path) -> Option<u32> {
    path.symlink_metadata().ok().map(|found| found.uid())
}
