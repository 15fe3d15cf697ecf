//! Finds the other names that a file has in the workdir.

use std::collections::{BTreeSet, HashMap};

use cavvy_beneath as beneath;
use cavvy_beneath::paths::join;
use rustix::fs::{FileType, Statx};

use crate::entry::identity;
use crate::place::{Access, Ground};
use crate::rules::has_generated_name;

/// The names under which each file with several has been seen. They may be out of date.
#[derive(Default)]
pub struct Links {
    names: HashMap<u64, BTreeSet<Vec<u8>>>,
    searched: bool,
}

impl Links {
    pub fn add(&mut self, status: &Statx, path: &[u8]) {
        self.names.entry(identity(status)).or_default().insert(path.to_vec());
    }

    /// Gives nothing unless every one of the file's names is found.
    pub fn all_names(
        &mut self,
        ground: &Ground,
        path: &[u8],
        status: &Statx,
        may_search: bool,
    ) -> Option<Vec<Vec<u8>>> {
        self.add(status, path);
        let names = self.names.get_mut(&identity(status))?;
        names.retain(|name| {
            matches!(ground.locate(name, Access::Look), Ok(Some((_, found))) if identity(&found) == identity(status))
        });
        if names.len() >= status.stx_nlink as usize {
            return Some(names.iter().cloned().collect());
        }
        if !may_search || std::mem::replace(&mut self.searched, true) {
            return None;
        }
        self.search(ground);
        self.all_names(ground, path, status, false)
    }

    /// Walks the workdir once. A name in a generated folder, in a `.git` or among the secrets counts as outside.
    fn search(&mut self, ground: &Ground) {
        let (mut waiting, mut room) = (vec![Vec::new()], ground.shared.limits.max_files);
        while let Some(path) = waiting.pop() {
            let Ok(folder) = ground.folder(&path) else { continue };
            let names = beneath::list(&folder, room).unwrap_or_default();
            room = room.saturating_sub(names.len());
            for (name, _) in names.iter().take(room) {
                let path = join(&path, name);
                let Ok(status) = beneath::status(&folder, name) else { continue };
                match beneath::file_type(&status) {
                    _ if ground.hidden.has_file(&status)
                        || ground.hidden.secrets.has_file(&path) => {}
                    FileType::Directory if !has_generated_name(&path) => waiting.push(path),
                    FileType::RegularFile if status.stx_nlink > 1 => self.add(&status, &path),
                    _ => {}
                }
            }
        }
    }
}
