//! Plans a restore from changes that were made in a copy elsewhere, which knows no mode but the executable bit.

use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use super::{Goal, Restore, RestoreRoot};
use crate::place::{FolderAccess, PathResolver};
use crate::{Content, Error, FileState, Files, off_thread};

/// A change to one path that was made in a copy of the folder.
#[derive(Clone)]
pub struct CopyEdit {
    pub path: PathBuf,
    pub before: Option<FileShape>,
    pub after: Option<FileShape>,
    /// A canonical path in a private folder that has the new bytes or target.
    pub source: Option<PathBuf>,
    /// Likewise for the earlier bytes, if they are needed for a merge.
    pub base_source: Option<PathBuf>,
    /// A conflict that the caller already knows.
    pub conflict: Option<&'static str>,
}

/// The type and contents of a path, without its other metadata. The hashes are BLAKE3, of a file's bytes or a
/// link's target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileShape {
    Folder,
    File { executable: bool, size: u64, hash: [u8; 32] },
    Link { hash: [u8; 32] },
}

impl Files {
    /// For each path in the canonical path `folder`, the first of its shapes that it has. `None` is that of an absent one.
    pub async fn recognize(
        &self,
        folder: PathBuf,
        paths: Vec<(PathBuf, Vec<Option<FileShape>>)>,
    ) -> Result<Vec<Option<Option<FileShape>>>, Error> {
        let shared = self.shared();
        off_thread(move || {
            let resolver = PathResolver::open(shared, RestoreRoot::Path(folder))?;
            let recognize = |(path, shapes): (PathBuf, Vec<Option<FileShape>>)| {
                let found = resolver.find(path.as_os_str().as_bytes(), FolderAccess::Look).ok()?;
                shapes.into_iter().find(|shape| match (shape, &found) {
                    (Some(FileShape::Folder), Some((_, status))) => {
                        FileState::new(status).is_folder()
                    }
                    (Some(shape), Some((place, status))) => {
                        let entry = shape.entry(Some(status.stx_mode.into()), 0);
                        resolver.matches(place, status, &entry)
                    }
                    (shape, found) => shape.is_none() && found.is_none(),
                })
            };
            Ok(paths.into_iter().map(recognize).collect())
        })
        .await
    }

    /// Compares the canonical path `folder` with what the edits need. It only reads.
    ///
    /// What exists keeps its permissions but for the executable bits, and what is new obeys `umask`.
    pub async fn plan_edits(
        &self,
        folder: PathBuf,
        edits: Vec<CopyEdit>,
        umask: u32,
    ) -> Result<Restore, Error> {
        let shared = self.shared();
        off_thread(move || {
            let resolver = PathResolver::open(shared.clone(), RestoreRoot::Path(folder.clone()))?;
            let goal = |edit: CopyEdit| {
                // The survey meets any failure again, and judges it.
                let found = resolver.find(edit.path.as_os_str().as_bytes(), FolderAccess::Look);
                let mode = found.ok().flatten().map(|(_, status)| status.stx_mode.into());
                let entry = |shape: FileShape| shape.entry(mode, umask);
                let (expected, wanted) = (edit.before.map(entry), edit.after.map(entry));
                Goal {
                    source: edit.source,
                    base_source: edit.base_source,
                    conflict: edit.conflict,
                    is_from_copy: true,
                    ..Goal::new(edit.path.into_os_string().into_vec(), expected, wanted)
                }
            };
            super::plan_apply(shared, &folder, edits.into_iter().map(goal).collect())
        })
        .await
    }
}

impl FileShape {
    fn entry(self, found: Option<u32>, umask: u32) -> FileState {
        let mode = |kind: FileType, fresh: u32| {
            let own = found.filter(|&mode| FileType::from_raw_mode(mode) == kind);
            own.unwrap_or(kind.as_raw_mode() | fresh)
        };
        let (mode, size, hash) = match self {
            FileShape::Folder => {
                return FileState::folder(mode(FileType::Directory, 0o777 & !umask));
            }
            FileShape::Link { hash } => (mode(FileType::Symlink, 0o777), 0, hash),
            FileShape::File { executable, size, hash } => {
                let mode = mode(FileType::RegularFile, 0o666 & !umask);
                let mode = match (mode & 0o100 != 0, executable) {
                    (false, true) => mode | 0o100 | (mode & 0o044) >> 2,
                    (true, false) => mode & !0o111,
                    (true, true) | (false, false) => mode,
                };
                (mode, size, hash)
            }
        };
        FileState { mode, size, content: Content::Hashed(hash), ..FileState::default() }
    }
}
