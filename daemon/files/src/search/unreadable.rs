//! Covers the files that a rule forbids an agent to read, but for what programs and git need.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cavvy_beneath as beneath;
use rustix::fs::FileType;

use super::credentials::Credentials;
use super::secrets::{FoundSecrets, MAX_SECRETS, is_real};
use super::{Query, Search};
use crate::credentials::{MAX_BYTES, Strictness, form_at};
use crate::git::{Objects, Tracked};
use crate::{Cover, Error, Files, Globs, SecretFormat};

/// A larger file that has been hidden stays so when git tracks it.
const MAX_COMPARED: u64 = 64 << 20;

impl Files {
    /// The covers for what `globs` match in the canonical path `workdir`. What git tracks gets none, and an env
    /// file gets placeholders. It may block.
    pub fn find_unreadable(&self, workdir: &Path, globs: Globs) -> Result<Credentials, Error> {
        if globs.is_empty() {
            return Ok(Credentials::new());
        }
        let shared = self.shared();
        let earlier = shared.store.covered(workdir).map_err(Error::io("search", workdir))?;
        let root = beneath::open_root(workdir).map_err(Error::io("open", workdir))?;
        let mut judge = CoverFinder {
            workdir,
            root: &root,
            earlier: &earlier,
            covered: earlier.clone(),
            found: Credentials::new(),
        };
        shared.searches.with(&shared, workdir, Query::Matches(globs), |it| judge.all(it))?;
        let CoverFinder { covered, found, .. } = judge;
        if found.len() > MAX_SECRETS {
            return Err(Error::TooManySecrets { workdir: workdir.into(), limit: MAX_SECRETS });
        } else if covered != earlier {
            shared.store.set_covered(workdir, &covered).map_err(Error::io("search", workdir))?;
        }
        Ok(found)
    }
}

struct CoverFinder<'a> {
    workdir: &'a Path,
    root: &'a OwnedFd,
    /// What was hidden before. An agent could have added it to git's index, so it stays hidden until git has its
    /// exact contents.
    earlier: &'a BTreeSet<Vec<u8>>,
    /// The same for the next turn.
    covered: BTreeSet<Vec<u8>>,
    found: Credentials,
}

impl CoverFinder<'_> {
    fn all(&mut self, search: &mut Search) -> Result<(), Error> {
        let FoundSecrets { paths, closed, .. } = FoundSecrets::of(search, &HashMap::new())?;
        self.found.extend(closed.into_iter().map(|path| (path, Cover::Unreadable)));
        // What a link leads to is among the paths under its real name.
        let paths: Vec<_> = paths.iter().filter(|path| is_real(self.workdir, path)).collect();
        let mut tracked = std::mem::take(&mut search.tracked);
        for path in paths {
            if self.one(path, &mut tracked) {
                let tree = search.tree(self.root.as_fd());
                tree.each(path, |path, _, _| self.one(path, &mut tracked))?;
            }
        }
        tracked.shrink();
        search.tracked = tracked;
        Ok(())
    }

    /// Covers a file or a folder if need be. Says whether it is a folder whose names are to be judged one by one.
    fn one(&mut self, path: &Path, tracked: &mut Tracked) -> bool {
        let (root, bytes, whole) =
            (self.root, path.as_os_str().as_bytes(), self.workdir.join(path));
        let Ok(status) = beneath::status(root, bytes) else { return false };
        let (kind, blob) = (beneath::file_type(&status), tracked.blob(&whole));
        let was_hidden =
            path.ancestors().any(|it| self.earlier.contains(it.as_os_str().as_bytes()));
        let read = |limit| beneath::read(root, bytes, limit).ok();
        let cover = match (kind, blob) {
            // An agent could close a folder to this search, and open it again.
            (FileType::Directory, Some(_)) if status.stx_mode & 0o500 == 0o500 => None,
            (FileType::Directory, _) => Some(Cover::Unreadable),
            (FileType::RegularFile, Some(blob)) => {
                let is_in_git = !was_hidden
                    || read(MAX_COMPARED).is_some_and(|it| Objects::is_blob(&it, &blob));
                (!is_in_git).then_some(Cover::Unreadable)
            }
            (FileType::RegularFile, None) => match form_at(&whole) {
                Some(form @ SecretFormat::Settings(strictness)) => form
                    .cover(status.stx_size, || read(MAX_BYTES))
                    .or((strictness == Strictness::Script).then_some(Cover::Unreadable)),
                _ => Some(Cover::Unreadable),
            },
            _ => None,
        };
        let Some(cover) = cover else {
            self.covered.remove(bytes);
            return kind == FileType::Directory;
        };
        self.covered.insert(bytes.to_vec());
        self.found.insert(path.into(), cover);
        false
    }
}
