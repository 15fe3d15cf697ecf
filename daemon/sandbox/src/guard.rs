//! Finds what must be held in place so that a path keeps its meaning.
//!
//! Covering a path is not enough where the sandbox can write: it could rename a folder on the
//! way, or replace a link, and put something of its own where the host expects the original.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{Mode, OFlags};

/// The kernel's own limit on links in one lookup.
const MAX_LINKS: usize = 40;
const MAX_GITFILE: u64 = 4096;

/// The way that a lookup takes.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Route {
    /// Every folder and link that it passes through.
    pub through: Vec<PathBuf>,
    /// The canonical path that it reaches, if that exists.
    pub end: Option<PathBuf>,
    /// Otherwise, the first name on the way that does not exist.
    pub missing: Option<PathBuf>,
}

pub(crate) fn route(path: &Path) -> Route {
    let mut through = Vec::new();
    let mut here = PathBuf::from("/");
    let mut ahead = names(path);
    let mut links = 0;
    while let Some(name) = ahead.pop_front() {
        if name == ".." {
            here.pop();
            continue;
        }
        let next = here.join(name);
        if next.symlink_metadata().is_err() || links > MAX_LINKS {
            return Route { through, end: None, missing: Some(next) };
        }
        through.push(next.clone());
        match next.read_link() {
            Ok(target) => {
                links += 1;
                if target.is_absolute() {
                    here = PathBuf::from("/");
                }
                ahead = names(&target).into_iter().chain(ahead).collect();
            }
            Err(_) => here = next,
        }
    }
    through.retain(|step| *step != here);
    Route { through, end: Some(here), missing: None }
}

fn names(path: &Path) -> VecDeque<OsString> {
    let named = |part: &Component<'_>| matches!(part, Component::Normal(_) | Component::ParentDir);
    path.components().filter(named).map(|part| part.as_os_str().to_owned()).collect()
}

/// The routes to a workdir's `.git` and, if that is a file, to the folder that it names.
pub(crate) fn git_routes(workdir: &Path) -> Vec<Route> {
    let dot_git = route(&workdir.join(".git"));
    let named =
        dot_git.end.as_deref().and_then(gitfile_target).map(|target| route(&workdir.join(target)));
    [Some(dot_git), named].into_iter().flatten().collect()
}

fn gitfile_target(path: &Path) -> Option<PathBuf> {
    if !path.symlink_metadata().ok()?.is_file() {
        return None;
    }
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = std::fs::File::from(rustix::fs::open(path, flags, Mode::empty()).ok()?);
    let mut text = String::new();
    file.take(MAX_GITFILE).read_to_string(&mut text).ok()?;
    Some(text.strip_prefix("gitdir: ")?.trim_end_matches(['\r', '\n']).into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_route_names_every_link_and_folder_on_the_way() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        std::fs::create_dir_all(root.join("real/deep")).unwrap();
        std::fs::create_dir(root.join("a")).unwrap();
        symlink("../real", root.join("a/link")).unwrap();
        symlink("loop", root.join("loop")).unwrap();

        let mut found = route(&root.join("a/link/deep"));
        found.through.retain(|step| !root.starts_with(step));
        let through = ["a", "a/link", "real"].map(|name| root.join(name)).to_vec();
        assert_eq!(found, Route { through, end: Some(root.join("real/deep")), missing: None });
        assert_eq!(route(&root.join("loop")).end, None);
        assert_eq!(route(&root.join("a/missing/b")).missing, Some(root.join("a/missing")));
    }
}
