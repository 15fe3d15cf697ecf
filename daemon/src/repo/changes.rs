//! Writes the old and new versions of changed files into folders, from which git can add them.
//!
//! The changes may come from another machine, so no path in them is trusted.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use cavvy_beneath as beneath;
use cavvy_beneath::paths::{ancestors, join, split};
use cavvy_files::ChosenPaths;
use cavvy_proto::v1::{ChangeKind, FileChange};
use futures_util::TryStreamExt;
use rustix::fs::{AtFlags, FileType, Mode};
use rustix::io::Errno;
use tempfile::TempDir;
use tokio::runtime::Handle;
use tokio::time::{Instant, timeout_at};

use super::git::scratch_failed;
use super::{TIME_LIMIT, has_room};
use crate::blocking::blocking;
use crate::request::Refusal;
use crate::request::backend::Items;

const MAX_CHANGES: usize = 200_000;
/// How many versions one path may have.
const MAX_FOLDERS: usize = 512;
const MAX_PATH: usize = 4096;
/// The files that tell git how to add their neighbours.
const RULE_FILES: [&[u8]; 2] = [b".gitattributes", b".gitignore"];
const MAX_TEXT_BYTES: u64 = 16 << 20;

/// Changes whose contents are in a scratch folder, which is removed on drop.
pub struct Changes {
    pub(super) scratch: TempDir,
    pub(super) folders: Vec<Folder>,
    /// In the order in which they were made.
    pub(super) list: Vec<Change>,
    /// The paths that came without contents, each with the reason.
    pub(super) left_out: Vec<(Vec<u8>, String)>,
    /// The paths whose last version has the markers that a rebase puts around a conflict.
    pub(super) marked: Vec<Vec<u8>>,
    /// The workdir's path in its repository.
    prefix: Vec<u8>,
    chosen: ChosenPaths,
}

pub(super) struct Change {
    pub before: Option<Version>,
    pub after: Option<Version>,
    /// A rule file is written out even if it is not.
    is_chosen: bool,
}

pub(super) struct Version {
    /// From the repository's top.
    pub path: Vec<u8>,
    /// An index into [`Changes::folders`].
    pub folder: usize,
}

/// A sparse checkout with one side of the changes. A path that has changed twice needs a second.
pub(super) struct Folder {
    pub root: OwnedFd,
    pub paths: Vec<Vec<u8>>,
    is_old: bool,
}

/// The bytes of one change, across the messages that carry them.
struct Contents<N> {
    next: N,
    bytes: Cursor<Vec<u8>>,
    continues: bool,
}

impl Changes {
    /// Reads a diff that has contents. `top` is the checkout whose rules hold where the changes have none.
    pub async fn receive(
        mut diff: Items<FileChange>,
        scratch: PathBuf,
        top: PathBuf,
        prefix: Vec<u8>,
        chosen: ChosenPaths,
    ) -> Result<Self, Refusal> {
        let (runtime, deadline) = (Handle::current(), Instant::now() + TIME_LIMIT);
        let mut next = move || {
            let next = runtime.block_on(async { timeout_at(deadline, diff.try_next()).await });
            next.map_err(|_| malformed("they took over 9 minutes to arrive"))?
        };
        blocking(move || {
            let scratch = tempfile::tempdir_in(scratch).map_err(scratch_failed)?;
            let (folders, list, left_out, marked) = Default::default();
            let mut changes = Self { scratch, folders, list, left_out, marked, prefix, chosen };
            std::fs::create_dir(changes.versions()).map_err(scratch_failed)?;
            while let Some(change) = next()? {
                if changes.list.len() + changes.left_out.len() == MAX_CHANGES {
                    return Err(malformed("they are over 200,000 files; name some paths"));
                }
                let added = changes.add(change, &mut next);
                added.map_err(|error| error.downcast().unwrap_or_else(scratch_failed))?;
            }
            changes.add_rules(&top).map_err(scratch_failed)?;
            changes.list.retain(|change| change.is_chosen);
            let left_out = changes.left_out.iter().map(|(path, _)| &path[..]);
            let paths = changes.list.iter().flat_map(Change::paths).chain(left_out);
            changes.chosen.check(paths.map(|path| changes.in_workdir(path)))?;
            changes.marked = changes.with_markers();
            Ok(changes)
        })
        .await
    }

    /// Each path from the workdir with what happens to it. A rename is a deletion and a creation.
    pub fn kinds(&self) -> impl Iterator<Item = (String, &'static str)> {
        let name =
            move |it: &Version| String::from_utf8_lossy(self.in_workdir(&it.path)).into_owned();
        self.list.iter().flat_map(move |Change { before, after, .. }| {
            match (before.as_ref().map(name), after.as_ref().map(name)) {
                (Some(old), Some(new)) if old == new => [Some((new, "modified")), None],
                (old, new) => [old.map(|it| (it, "deleted")), new.map(|it| (it, "created"))],
            }
            .into_iter()
            .flatten()
        })
    }

    fn in_workdir<'a>(&self, path: &'a [u8]) -> &'a [u8] {
        path.get(self.prefix.len() + usize::from(!self.prefix.is_empty())..).unwrap_or_default()
    }

    /// The folder that holds the [`Folder`]s, each under its index.
    pub(super) fn versions(&self) -> PathBuf {
        self.scratch.path().join("versions")
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &[u8]> {
        self.folders.iter().flat_map(|folder| &folder.paths).map(Vec::as_slice)
    }

    fn add(
        &mut self,
        change: FileChange,
        next: impl FnMut() -> Result<Option<FileChange>, Refusal>,
    ) -> io::Result<()> {
        let kind = change.kind();
        let path = change.path_bytes.unwrap_or(change.path.into_bytes());
        let from = change.from_bytes.or(change.from.map(String::into_bytes));
        let bytes = Cursor::new(change.patch.unwrap_or_default());
        let mut contents = Contents { next, bytes, continues: change.patch_continues };
        let names = || from.iter().chain([&path]);
        let is_chosen = names().any(|name| self.chosen.contains(name));
        let has_rules =
            change.diff_omitted.is_none() && names().any(|it| RULE_FILES.contains(&split(it).1));
        if !is_chosen && !has_rules {
            return io::copy(&mut contents, &mut io::sink()).map(drop);
        } else if let Some(reason) = change.diff_omitted {
            self.left_out.push((
                join(&self.prefix, &path[..path.len().min(MAX_PATH)]),
                crate::events::name(&reason),
            ));
            return Ok(());
        }
        if change.before.is_none() != (kind == ChangeKind::Created) {
            return Err(io::Error::other(malformed("one has no old version; upgrade the runner")));
        }
        let old = change.before.map(|old| (from.as_deref().unwrap_or(&path), old.mode, old.size));
        let before = old.map(|old| self.write(true, old, &mut contents)).transpose()?;
        let new = (kind != ChangeKind::Deleted).then_some((&path[..], change.mode, change.size));
        let after = new.map(|new| self.write(false, new, &mut contents)).transpose()?;
        if contents.read(&mut [0])? > 0 {
            return Err(io::Error::other(malformed(
                "one is longer than it says; upgrade the runner",
            )));
        }
        self.list.push(Change { before, after, is_chosen });
        Ok(())
    }

    /// Whether a path from the repository's top is among those that the commit is limited to.
    pub(super) fn chooses(&self, path: &[u8]) -> bool {
        let is_inside = self.prefix.is_empty() || ancestors(path).any(|it| it == self.prefix);
        is_inside && self.chosen.contains(self.in_workdir(path))
    }

    fn write(
        &mut self,
        is_old: bool,
        (path, mode, size): (&[u8], u32, u64),
        contents: impl Read,
    ) -> io::Result<Version> {
        let is_name = |name: &[u8]| {
            !(matches!(name, b"" | b"." | b"..") || name.eq_ignore_ascii_case(b".git"))
        };
        let is_link = FileType::from_raw_mode(mode) == FileType::Symlink;
        if !path.split(|&byte| byte == b'/').all(is_name) || (is_link && size > MAX_PATH as u64) {
            return Err(io::Error::other(malformed("one has a path that git cannot take")));
        } else if !has_room(self.scratch.path(), size) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let (path, mut contents) = (join(&self.prefix, path), contents.take(size));
        let target = is_link.then(|| beneath::read_up_to(&mut contents, size)).transpose()?;
        for index in 0..MAX_FOLDERS {
            if index == self.folders.len() {
                let folder = self.versions().join(index.to_string());
                std::fs::create_dir(&folder)?;
                let root = beneath::open_root(&folder)?;
                self.folders.push(Folder { root, paths: Vec::new(), is_old });
            }
            let folder = &mut self.folders[index];
            let created =
                (folder.is_old == is_old).then(|| folder.create(&path, mode, target.as_deref()));
            let file = match created {
                None | Some(Err(Errno::EXIST | Errno::NOTDIR | Errno::LOOP)) => continue,
                Some(created) => created?,
            };
            file.map(|mut file| io::copy(&mut contents, &mut file)).transpose()?;
            if contents.limit() > 0 {
                return Err(io::Error::other(malformed("one was cut short; try again")));
            }
            folder.paths.push(path.clone());
            return Ok(Version { path, folder: index });
        }
        Err(io::Error::other(malformed(
            "one file has too many versions in them; apply them, and use git",
        )))
    }

    fn with_markers(&self) -> Vec<Vec<u8>> {
        let has_markers = |version: &Option<Version>| {
            version
                .as_ref()
                .and_then(|it| self.read(it))
                .is_some_and(|it| cavvy_files::has_markers(&it))
        };
        let mut marked = BTreeMap::new();
        for change @ Change { before, after, .. } in &self.list {
            let is_marked = has_markers(after) && !has_markers(before);
            marked.extend(change.paths().map(|path| (path, false)));
            marked.extend(after.iter().map(|it| (&it.path[..], is_marked)));
        }
        marked
            .into_iter()
            .filter(|(_, is_marked)| *is_marked)
            .map(|(path, _)| path.into())
            .collect()
    }

    fn read(&self, Version { path, folder }: &Version) -> Option<Vec<u8>> {
        beneath::read(&self.folders[*folder].root, path, MAX_TEXT_BYTES).ok()
    }

    /// Gives each folder the rule files above its files: the checkout's, or else the session's last
    /// version. Only the first folder of old versions keeps the rules from before the session.
    fn add_rules(&self, top: &Path) -> io::Result<()> {
        let (checkout, mut last) = (beneath::reach_root(top)?, BTreeMap::new());
        for change in &self.list {
            last.extend(change.paths().map(|path| (path, None)));
            last.extend(change.after.iter().map(|it| (&it.path[..], Some(it))));
        }
        let first_old = self.folders.iter().position(|folder| folder.is_old);
        for (index, folder) in self.folders.iter().enumerate() {
            let above = folder.paths.iter().flat_map(|path| ancestors(path)).chain([&b""[..]]);
            let above = BTreeSet::from_iter(above);
            for path in above.iter().flat_map(|above| RULE_FILES.map(|name| join(above, name))) {
                // As git does, this passes over a link.
                let rules = match last.get(&path[..]) {
                    None => beneath::read(&checkout, &path, MAX_TEXT_BYTES).ok(),
                    Some(Some(last)) if last.folder != index && first_old != Some(index) => {
                        self.read(last)
                    }
                    Some(_) => None,
                };
                let Some(rules) = rules else { continue };
                let (parent, name) =
                    (beneath::reach_folder(&folder.root, split(&path).0)?, split(&path).1);
                if !folder.is_old {
                    let _ = rustix::fs::unlinkat(&parent, name, AtFlags::empty());
                }
                if let Ok(mut file) = beneath::create_file(&parent, name, 0o644) {
                    io::copy(&mut &rules[..], &mut file)?;
                }
            }
        }
        Ok(())
    }
}

impl Change {
    fn paths(&self) -> impl Iterator<Item = &[u8]> {
        self.before.iter().chain(&self.after).map(|version| &version.path[..])
    }
}

impl Folder {
    /// Makes a link if there is a `target`, and otherwise returns an empty file.
    fn create(&self, path: &[u8], mode: u32, target: Option<&[u8]>) -> Result<Option<File>, Errno> {
        let parent = |path| beneath::reach_folder(&self.root, split(path).0);
        for folder in ancestors(path) {
            match rustix::fs::mkdirat(parent(folder)?, split(folder).1, Mode::RWXU) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(errno) => return Err(errno),
            }
        }
        match target {
            Some(target) => {
                rustix::fs::symlinkat(target, parent(path)?, split(path).1).map(|()| None)
            }
            None => beneath::create_file(&self.root, path, 0o600 | (mode & 0o100)).map(Some),
        }
    }
}

impl<N: FnMut() -> Result<Option<FileChange>, Refusal>> Read for Contents<N> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.bytes.read(buffer)?;
            if count > 0 || !self.continues {
                return Ok(count);
            }
            let next = (self.next)().map_err(io::Error::other)?.unwrap_or_default();
            (self.bytes, self.continues) =
                (Cursor::new(next.patch.unwrap_or_default()), next.patch_continues);
        }
    }
}

fn malformed(why: &str) -> Refusal {
    Refusal::invalid(format!("cannot commit these changes: {why}"))
}

#[cfg(test)]
mod tests {
    use futures_util::{StreamExt, stream};

    use super::*;

    fn created(path: &str, mode: u32, text: &str) -> FileChange {
        let (kind, size, patch) =
            (ChangeKind::Created.into(), text.len() as u64, Some(text.into()));
        FileChange { path: path.into(), kind, mode, size, patch, ..FileChange::default() }
    }

    async fn receive(root: &Path, diff: Vec<FileChange>) -> Result<Changes, Refusal> {
        Changes::receive(
            stream::iter(diff).map(Ok).boxed(),
            root.into(),
            root.into(),
            Vec::new(),
            Default::default(),
        )
        .await
    }

    #[tokio::test]
    async fn nothing_is_written_outside_the_scratch_folder() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path().canonicalize().unwrap();
        for path in ["../../../x", "/x", "a/.GIT/config", "a//b", ""] {
            assert!(receive(&root, vec![created(path, 0o100644, "x")]).await.is_err(), "{path}");
        }
        let link = created("a", 0o120777, root.to_str().unwrap());
        drop(receive(&root, vec![link, created("a/x", 0o100644, "x")]).await.unwrap());
        assert_eq!(root.read_dir().unwrap().count(), 0);
    }

    #[tokio::test]
    async fn a_file_must_have_the_size_that_it_names_and_at_most_512_versions() {
        let root = tempfile::tempdir().unwrap();
        let (root, file) = (root.path().canonicalize().unwrap(), created("a", 0o100644, "xy"));
        for (size, count, is_taken) in
            [(1, 1, false), (3, 1, false), (2, 512, true), (2, 513, false)]
        {
            let diff = vec![FileChange { size, ..file.clone() }; count];
            assert_eq!(receive(&root, diff).await.is_ok(), is_taken, "{size} {count}");
        }
    }
}
