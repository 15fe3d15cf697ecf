//! Tells whether a file holds credentials.
//!
//! A sandbox gets a [`Cover`] in place of such a file. One that is shown is kept and undone like any other, but has no
//! diff.

mod form;
mod settings;

use std::cell::RefCell;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cavvy_beneath::paths::{as_path, split};
use rustix::fs::FileType;

pub use self::form::{Cover, MAX_BYTES, SecretFormat, is_in_private_folder, is_private_folder};
pub use self::settings::Strictness;
use crate::contents::Contents;
use crate::git::Tracked;
use crate::net_edits::{Delta, Side};

/// The form of the file at an absolute path.
pub fn form_at(path: &Path) -> Option<SecretFormat> {
    let folder = path.parent()?;
    if is_in_private_folder(folder) {
        return Some(SecretFormat::Whole);
    }
    SecretFormat::of(folder, path.file_name()?.as_bytes())
}

/// Whether a script or a command has a known token, or gives a secret's name a literal value.
pub fn script_has_secret(text: &str) -> bool {
    settings::mask(text, Strictness::Script).is_some()
}

/// Whether a file that a watch has read holds credentials.
pub(crate) fn are_in(path: &[u8], bytes: &[u8]) -> bool {
    form_at(as_path(path))
        .and_then(|it| it.cover(bytes.len() as u64, || Some(bytes.into())))
        .is_some()
}

/// Tells which changes must have no diff.
pub(crate) struct DiffFilter {
    workdir: PathBuf,
    tracked: RefCell<Tracked>,
    /// The folder that was last asked about, and whether it is private.
    last: RefCell<Option<(Vec<u8>, PathBuf, bool)>>,
}

impl DiffFilter {
    /// The workdir is the last of `folders`.
    pub fn new(folders: &[PathBuf]) -> Self {
        let workdir = folders.last().cloned().unwrap_or_default();
        Self { workdir, tracked: RefCell::default(), last: RefCell::default() }
    }

    /// Whether the diff would show credentials.
    pub fn withholds(&self, contents: &Contents, delta: &Delta) -> bool {
        let both = delta.before.as_ref().zip(delta.after.as_ref());
        !both.is_some_and(|(a, b)| a.entry.same_content(&b.entry))
            && self.has_secret(contents, delta)
    }

    /// Whether either side holds credentials.
    pub fn has_secret(&self, contents: &Contents, delta: &Delta) -> bool {
        delta.sides().any(|side| self.is_secret(contents, side))
    }

    fn is_secret(&self, contents: &Contents, Side { path, entry }: &Side) -> bool {
        let (above, name) = split(path);
        let mut last = self.last.borrow_mut();
        last.take_if(|(known, ..)| known != above);
        let (_, folder, is_private) = last.get_or_insert_with(|| {
            let folder = self.workdir.join(as_path(above));
            (above.to_vec(), folder.clone(), is_in_private_folder(&folder))
        });
        let form =
            if *is_private { Some(SecretFormat::Whole) } else { SecretFormat::of(folder, name) };
        entry.file_type() == FileType::RegularFile
            && form.and_then(|it| it.cover(entry.size, || contents.read(path, entry))).is_some()
            && self.tracked.borrow_mut().blob(&folder.join(as_path(name))).is_none()
    }
}
