//! Tells what git has of a few files, without reading an unchanged index again.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use cavvy_beneath as beneath;
use rustix::fs::CWD;

use super::repository::{git_folder, index_of};
use super::{GitIndex, Oid};
use crate::FileState;

/// A cache of what git tracks, by the top folder of each repository.
#[derive(Default)]
pub struct Tracked(HashMap<PathBuf, Repository>);

#[derive(Default)]
struct Repository {
    /// The status of the index that the answers are from.
    status: Option<FileState>,
    index: Option<Option<GitIndex>>,
    answers: HashMap<Vec<u8>, Option<Oid>>,
}

impl Tracked {
    /// The blob that the nearest repository has for an absolute path, or for the first file beneath it.
    pub fn blob(&mut self, path: &Path) -> Option<Oid> {
        let top = path.ancestors().skip(1).find(|it| it.join(".git").symlink_metadata().is_ok())?;
        let inside = path.strip_prefix(top).ok()?.as_os_str().as_encoded_bytes();
        let file = git_folder(top).join("index");
        let status =
            FileState::new(&beneath::status(CWD, file.as_os_str().as_encoded_bytes()).ok()?);
        let repository = self.0.entry(top.to_owned()).or_default();
        if !repository.status.is_some_and(|known| known.same_status(&status)) {
            *repository = Repository { status: Some(status), ..Repository::default() };
        }
        let Repository { index, answers, .. } = repository;
        *answers
            .entry(inside.to_vec())
            .or_insert_with(|| index.get_or_insert_with(|| index_of(top)).as_ref()?.blob(inside))
    }

    /// Frees the indexes, and keeps the answers.
    pub fn shrink(&mut self) {
        self.0.values_mut().for_each(|repository| repository.index = None);
    }
}
