//! Plans a restore from changes that were made in a copy elsewhere, which knows no mode but the executable bit.

use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use super::{Restore, Root, Want, compare};
use crate::place::{Access, Ground};
use crate::{Content, Entry, Error, Files, off_thread};

/// What one path was in the copy, and what it has become.
#[derive(Clone)]
pub struct Edit {
    pub path: PathBuf,
    pub before: Option<Shape>,
    pub after: Option<Shape>,
    /// A canonical path in a private folder that has the new bytes or target.
    pub source: Option<PathBuf>,
}

/// The hashes are BLAKE3, of a file's bytes or a link's target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Shape {
    Folder,
    File { executable: bool, size: u64, hash: [u8; 32] },
    Link { hash: [u8; 32] },
}

impl Files {
    /// For each path in the canonical path `folder`, the first of its shapes that it has. `None` is that of an absent one.
    pub async fn recognize(
        &self,
        folder: PathBuf,
        paths: Vec<(PathBuf, Vec<Option<Shape>>)>,
    ) -> Result<Vec<Option<Option<Shape>>>, Error> {
        let shared = self.shared();
        off_thread(move || {
            let ground = Ground::open(shared, Root::Path(folder))?;
            let recognize = |(path, shapes): (PathBuf, Vec<Option<Shape>>)| {
                let found = ground.find(path.as_os_str().as_bytes(), Access::Look).ok()?;
                shapes.into_iter().find(|shape| match (shape, &found) {
                    (Some(Shape::Folder), Some((_, status))) => Entry::new(status).is_folder(),
                    (Some(shape), Some((place, status))) => {
                        let entry = shape.entry(Some(status.stx_mode.into()), 0);
                        compare::matches(&ground, place, status, &entry)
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
        edits: Vec<Edit>,
        umask: u32,
    ) -> Result<Restore, Error> {
        let shared = self.shared();
        off_thread(move || {
            let ground = Ground::open(shared.clone(), Root::Path(folder.clone()))?;
            let want = |edit: Edit| {
                // The survey meets any failure again, and judges it.
                let found = ground.find(edit.path.as_os_str().as_bytes(), Access::Look);
                let mode = found.ok().flatten().map(|(_, status)| status.stx_mode.into());
                let entry = |shape: Shape| shape.entry(mode, umask);
                let (expected, wanted) = (edit.before.map(entry), edit.after.map(entry));
                Want {
                    source: edit.source,
                    ..Want::new(edit.path.into_os_string().into_vec(), expected, wanted)
                }
            };
            super::plan(shared, Root::Path(folder), edits.into_iter().map(want))
        })
        .await
    }
}

impl Shape {
    fn entry(self, found: Option<u32>, umask: u32) -> Entry {
        let mode = |kind: FileType, fresh: u32| {
            let own = found.filter(|&mode| FileType::from_raw_mode(mode) == kind);
            own.unwrap_or(kind.as_raw_mode() | fresh)
        };
        let (mode, size, hash) = match self {
            Shape::Folder => return Entry::folder(mode(FileType::Directory, 0o777 & !umask)),
            Shape::Link { hash } => (mode(FileType::Symlink, 0o777), 0, hash),
            Shape::File { executable, size, hash } => {
                let mode = mode(FileType::RegularFile, 0o666 & !umask);
                let mode = match (mode & 0o100 != 0, executable) {
                    (false, true) => mode | 0o100 | (mode & 0o044) >> 2,
                    (true, false) => mode & !0o111,
                    (true, true) | (false, false) => mode,
                };
                (mode, size, hash)
            }
        };
        Entry { mode, size, content: Content::Hashed(hash), ..Entry::default() }
    }
}
