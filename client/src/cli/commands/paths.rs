//! Turns the paths that a user types into paths from a session's workdir.

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use crate::exit::Failure;

/// As in git, a relative path starts at the current folder, or at that of `-C`. If that is outside
/// the workdir and the path does not lead into it, it starts at the workdir.
pub(super) fn from_workdir(
    paths: &[PathBuf],
    workdir: &Path,
    start: Option<&Path>,
) -> Result<Vec<Vec<u8>>, Failure> {
    let workdir = workdir.canonicalize().unwrap_or_else(|_| workdir.into());
    let start = start.unwrap_or(Path::new(".")).canonicalize().unwrap_or_else(|_| workdir.clone());
    let convert = |path: &PathBuf| {
        let from_top =
            || within(&workdir, &workdir.join(path)).filter(|_| !start.starts_with(&workdir));
        match within(&workdir, &start.join(path)).or_else(from_top) {
            Some(inside) if inside.as_os_str().is_empty() => Ok(b".".to_vec()),
            Some(inside) => Ok(inside.as_os_str().as_bytes().to_vec()),
            None => Err(Failure::invalid(format!(
                "{path:?} is outside the session's workdir, {workdir:?}"
            ))),
        }
    };
    paths.iter().map(convert).collect()
}

/// Links are followed only on the way to the workdir, since the file may be one, or not exist.
fn within(workdir: &Path, path: &Path) -> Option<PathBuf> {
    let mut plain = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => _ = plain.pop(),
            other => plain.push(other),
        }
    }
    let is_top = |it: &&Path| *it == workdir || it.canonicalize().is_ok_and(|real| real == workdir);
    Some(plain.strip_prefix(plain.ancestors().filter(is_top).last()?).ok()?.into())
}
