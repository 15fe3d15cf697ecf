//! Lists, measures and removes folders that an agent may have written. All of it may block.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

/// Each level of a walk holds a descriptor.
pub const MAX_DEPTH: usize = 24;

/// The regular files in a folder, by relative path and with their sizes. No link is followed.
pub fn files(root: &Path) -> impl Iterator<Item = io::Result<(PathBuf, u64)>> {
    WalkDir::new(root).max_depth(MAX_DEPTH).into_iter().filter_map(|entry| {
        let file = entry.and_then(|entry| {
            let size = entry.file_type().is_file().then(|| entry.metadata()).transpose()?;
            Ok(size.map(|found| (entry.relative_path().to_owned(), found.len())))
        });
        file.map_err(io::Error::other).transpose()
    })
}

/// The size of the files that can be found.
pub fn size(root: &Path) -> u64 {
    files(root).flatten().fold(0, |total, (_, size)| total.saturating_add(size))
}

/// Whether a canonical path is in one of `roots`, whose links are followed now.
pub fn any_holds(roots: &[PathBuf], path: &Path) -> bool {
    roots.iter().any(|root| root.canonicalize().is_ok_and(|real| path.starts_with(real)))
}

/// Removes a folder in which nothing runs, even if its subfolders were made inaccessible.
pub fn remove(root: &Path) -> io::Result<()> {
    match std::fs::remove_dir_all(root) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            let mut folders = vec![root.to_owned()];
            while let Some(folder) = folders.pop() {
                std::fs::set_permissions(&folder, std::fs::Permissions::from_mode(0o700))?;
                let entries = std::fs::read_dir(folder)?.flatten();
                let inner = entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir()));
                folders.extend(inner.map(|entry| entry.path()));
            }
            std::fs::remove_dir_all(root)
        }
        other => other,
    }
}
