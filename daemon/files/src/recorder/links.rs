//! Finds the other names that a file has in the workdir.

use std::collections::{BTreeSet, HashMap};

use cavvy_beneath as beneath;
use cavvy_beneath::paths::join;
use rustix::fs::{FileType, Statx};

use crate::file_state::identity;
use crate::place::{FolderAccess, PathResolver};
use crate::rules::has_generated_name;

/// The known paths of each file that has several hard links. They may be out of date.
#[derive(Default)]
pub struct HardLinks {
    names: HashMap<u64, BTreeSet<Vec<u8>>>,
    searched: bool,
}

impl HardLinks {
    pub fn add(&mut self, status: &Statx, path: &[u8]) {
        self.names.entry(identity(status)).or_default().insert(path.to_vec());
    }

    /// Gives nothing unless every one of the file's names is found.
    pub fn all_names(
        &mut self,
        resolver: &PathResolver,
        path: &[u8],
        status: &Statx,
        may_search: bool,
    ) -> Option<Vec<Vec<u8>>> {
        self.add(status, path);
        let names = self.names.get_mut(&identity(status))?;
        names.retain(|name| {
            matches!(resolver.locate(name, FolderAccess::Look), Ok(Some((_, found))) if identity(&found) == identity(status))
        });
        if names.len() >= status.stx_nlink as usize {
            return Some(names.iter().cloned().collect());
        }
        if !may_search || std::mem::replace(&mut self.searched, true) {
            return None;
        }
        self.search(resolver);
        self.all_names(resolver, path, status, false)
    }

    /// Walks the workdir once. A name in a generated folder, in a `.git` or among the secrets counts as outside.
    fn search(&mut self, resolver: &PathResolver) {
        let (mut waiting, mut room) = (vec![Vec::new()], resolver.shared.limits.max_files);
        while let Some(path) = waiting.pop() {
            let Ok(folder) = resolver.folder(&path) else { continue };
            let names = beneath::list(&folder, room).unwrap_or_default();
            room = room.saturating_sub(names.len());
            for (name, _) in names.iter().take(room) {
                let path = join(&path, name);
                let Ok(status) = beneath::status(&folder, name) else { continue };
                match beneath::file_type(&status) {
                    _ if resolver.hidden.has_file(&status)
                        || resolver.hidden.secrets.has_file(&path) => {}
                    FileType::Directory if !has_generated_name(&path) => waiting.push(path),
                    FileType::RegularFile if status.stx_nlink > 1 => self.add(&status, &path),
                    _ => {}
                }
            }
        }
    }
}
