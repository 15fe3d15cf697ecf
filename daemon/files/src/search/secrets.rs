//! Finds the files that a user's patterns hide in a workdir, and their other names.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cavvy_beneath as beneath;
use cavvy_beneath::paths::as_path;
use rustix::fs::{FileType, Statx};

use super::pass::Walk;
use super::{Mark, Query, Search, matches};
use crate::file_state::identity;
use crate::{Error, FileState, Files, Globs, Secrets};

/// Each hidden name costs a sandbox a mount.
pub const MAX_SECRETS: usize = 4096;
const WILDCARDS: [char; 4] = ['*', '?', '[', '\\'];

/// What a search for secrets found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FoundSecrets {
    pub secrets: Secrets,
    /// The files, folders and links to hide, by their paths from the workdir, in order.
    pub paths: Vec<PathBuf>,
    /// The folders that could not be searched, and so may hold more.
    pub closed: Vec<PathBuf>,
    /// The patterns without wildcards that match nothing.
    pub unmatched: Vec<String>,
    /// Each hidden link that hides a whole folder, with that folder.
    pub linked_folders: Vec<(PathBuf, PathBuf)>,
}

impl Files {
    /// Searches all of a workdir, ignored folders included, but for the insides of `.git`. It may block.
    pub fn find_secrets(&self, workdir: &Path, globs: Globs) -> Result<FoundSecrets, Error> {
        self.search(workdir, globs, &HashMap::new())
    }

    /// As [`Files::find_secrets`], but a link that this session made hides only itself. Otherwise
    /// an agent could keep its changes from being undone.
    pub fn find_secrets_despite(
        &self,
        session: &str,
        workdir: &Path,
        globs: Globs,
    ) -> Result<FoundSecrets, Error> {
        let mut made = HashMap::<_, Vec<_>>::new();
        if !globs.is_empty() {
            for edit in self.shared.store.kept_edits(session)? {
                let is_link = |it: &FileState| it.file_type() == FileType::Symlink || it.linked;
                let is_new = |it: &FileState| {
                    edit.before.is_none_or(|was| was.identity != it.identity || was.mode != it.mode)
                };
                if let Some(link) = edit.after.filter(is_link).filter(is_new) {
                    made.entry(as_path(&edit.path).to_owned()).or_default().push(link);
                }
            }
        }
        self.search(workdir, globs, &made)
    }

    fn search(&self, workdir: &Path, globs: Globs, made: &Links) -> Result<FoundSecrets, Error> {
        if globs.is_empty() {
            return Ok(FoundSecrets::default());
        }
        let shared = self.shared();
        shared
            .searches
            .with(&shared, workdir, Query::Matches(globs), |it| FoundSecrets::of(it, made))
    }
}

impl FoundSecrets {
    /// Adds the other names of what a search has found.
    pub(crate) fn of(found: &Search, made: &Links) -> Result<FoundSecrets, Error> {
        let workdir = &found.folder;
        let root = beneath::open_root(workdir).map_err(Error::io("open", workdir))?;
        let search = Aliases { tree: found.tree(root.as_fd()), workdir, made };
        let marked = |wanted| found.known.marked(wanted).map(|path| as_path(path).to_owned());
        let mut secrets = Secrets::from(found.query.globs().clone());
        let (mut paths, closed): (BTreeSet<_>, Vec<_>) =
            (marked(Mark::Match).collect(), marked(Mark::Closed).collect());
        paths.extend(search.behind_links(&secrets.globs)?);
        search.check_count(paths.len() + closed.len())?;
        let unmatched = search.unmatched(&secrets.globs, &paths);
        let linked_folders = search.add_targets(&paths, &mut secrets)?;
        paths.extend(secrets.aliases.iter().cloned());

        let linked = search.linked_files(&paths)?;
        if !linked.is_empty() {
            let names = found.other_names(&linked)?.into_iter().map(|(path, _)| path);
            secrets.aliases.extend(names.filter(|it| !it.ancestors().any(|it| paths.contains(it))));
            paths.extend(secrets.aliases.iter().cloned());
        }
        search.check_count(paths.len() + closed.len())?;
        let paths = paths.into_iter().collect();
        Ok(FoundSecrets { secrets, paths, closed, unmatched, linked_folders })
    }
}

type Links = HashMap<PathBuf, Vec<FileState>>;

/// Finds the other names of hidden files.
struct Aliases<'a> {
    tree: Walk<'a>,
    workdir: &'a Path,
    /// The links that hide nothing else, each as some turn left it.
    made: &'a Links,
}

impl Aliases<'_> {
    /// The matches of patterns that begin with the name of a linked folder, by that name.
    fn behind_links(&self, globs: &Globs) -> Result<Vec<PathBuf>, Error> {
        let (mut found, mut searched) = (Vec::new(), HashSet::new());
        for pattern in globs.texts().iter().filter(|it| !it.starts_with('!')) {
            let names: Vec<_> = pattern.split('/').filter(|it| !["", "."].contains(it)).collect();
            let Some((_, above)) = names.split_last().filter(|_| !names.contains(&"..")) else {
                continue;
            };
            let folder: PathBuf = above.iter().take_while(|it| !it.contains(WILDCARDS)).collect();
            let named = self.workdir.join(&folder);
            let Ok(real) = named.canonicalize() else { continue };
            if real == named || !real.is_dir() || folder.ancestors().any(|it| self.was_made(it)) {
                continue;
            }
            match real.strip_prefix(self.workdir) {
                Ok(_) if !searched.insert(folder.clone()) => {}
                Ok(real) => self.tree.each(real, |path, kind, _| {
                    let path = folder.join(path.strip_prefix(real).unwrap_or(path));
                    let matches = matches(globs, self.workdir, &path, kind);
                    found.extend(matches.then_some(path));
                    !matches
                })?,
                // Nothing outside the workdir is searched, but a mount may show it.
                Err(_) => {
                    let path: PathBuf = names.iter().collect();
                    let status = self.workdir.join(&path).metadata();
                    found.extend(
                        status.is_ok_and(|it| globs.contains(&path, it.is_dir())).then_some(path),
                    );
                }
            }
            self.check_count(found.len())?;
        }
        Ok(found)
    }

    fn unmatched(&self, globs: &Globs, paths: &BTreeSet<PathBuf>) -> Vec<String> {
        let plain =
            globs.texts().iter().filter(|it| !it.starts_with('!') && !it.contains(WILDCARDS));
        let matches = |pattern: &String| {
            // What lies in a hidden folder is not among the paths.
            let path = pattern.trim_start_matches('/');
            let is_within =
                !path.contains("..") && self.workdir.join(path).symlink_metadata().is_ok();
            is_within
                || Globs::new(std::slice::from_ref(pattern))
                    .is_ok_and(|alone| paths.iter().any(|path| alone.names(path, true)))
        };
        plain.filter(|pattern| !matches(pattern)).cloned().collect()
    }

    /// Hides what the links at and beneath these paths lead to in the workdir. Returns the links
    /// that lead to folders.
    fn add_targets(
        &self,
        paths: &BTreeSet<PathBuf>,
        secrets: &mut Secrets,
    ) -> Result<Vec<(PathBuf, PathBuf)>, Error> {
        let (mut waiting, mut folders) = (Vec::from_iter(paths.iter().cloned()), Vec::new());
        while let Some(path) = waiting.pop() {
            let Ok(whole) = self.workdir.join(&path).canonicalize() else { continue };
            let Ok(real) = whole.strip_prefix(self.workdir) else { continue };
            if real != path {
                if real.file_name().is_none()
                    || secrets.contains(real, whole.is_dir())
                    || self.was_made(&path)
                {
                    continue;
                }
                secrets.aliases.insert(real.to_owned());
                self.check_count(secrets.aliases.len())?;
                folders.extend(whole.is_dir().then(|| (path, real.to_owned())));
            }
            if whole.is_dir() {
                let mut links = BTreeSet::new();
                self.tree.each(real, |path, kind, _| {
                    links.extend((kind == FileType::Symlink).then(|| path.to_owned()));
                    true
                })?;
                waiting.extend(links);
            }
        }
        Ok(folders)
    }

    /// Whether this is still a link that the session made. A hard link's times are its file's.
    fn was_made(&self, path: &Path) -> bool {
        self.made.get(path).is_some_and(|links| {
            beneath::status(self.tree.root, path.as_os_str().as_bytes()).is_ok_and(|status| {
                let now = FileState::new(&status);
                links.iter().any(|link| match now.file_type() {
                    FileType::Symlink => link.same_status(&now),
                    _ => link.identity == now.identity,
                })
            })
        })
    }

    /// The identities of the files at and beneath these paths that have other names.
    fn linked_files(&self, paths: &BTreeSet<PathBuf>) -> Result<HashSet<u64>, Error> {
        let mut linked = HashSet::new();
        let mut note = |status: Option<Statx>| {
            let is_file = |status: &Statx| beneath::file_type(status) == FileType::RegularFile;
            linked.extend(
                status.filter(|it| is_file(it) && it.stx_nlink > 1).map(|it| identity(&it)),
            );
        };
        // The paths behind a link have their real names among these too.
        for path in paths.iter().filter(|it| is_real(self.workdir, it) && !self.was_made(it)) {
            let status = beneath::status(self.tree.root, path.as_os_str().as_bytes()).ok();
            note(status);
            if status.is_some_and(|status| beneath::file_type(&status) == FileType::Directory) {
                self.tree.each(path, |path, _, status| {
                    note(status().filter(|_| !self.was_made(path)));
                    true
                })?;
            }
        }
        Ok(linked)
    }

    fn check_count(&self, count: usize) -> Result<(), Error> {
        if count <= MAX_SECRETS {
            return Ok(());
        }
        Err(Error::TooManySecrets { workdir: self.workdir.to_owned(), limit: MAX_SECRETS })
    }
}

/// Whether a path from the workdir exists, and passes through no link.
pub fn is_real(workdir: &Path, path: &Path) -> bool {
    let whole = workdir.join(path);
    whole.canonicalize().is_ok_and(|real| real == whole)
}
