//! Lists what belongs in a copy of a folder: all that is neither ignored nor hidden.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cavvy_beneath as beneath;
use cavvy_beneath::paths::{FileName, as_path, join, prefixes};
use rustix::fs::FileType;
use rustix::io::Errno;

use crate::git::repository::{common_folder, index_of, read_small};
use crate::hidden::HiddenPaths;
use crate::rules::{EXCLUDE_FILE, GIT, MAX_IGNORE_FILE_BYTES, RuleSources, ScopeRules};
use crate::search::{Query, Search};
use crate::{Credentials, Error, FoundSecrets, Globs, Limits, Scope, SecretFormat, Secrets};

const MAX_LEFT_OUT: usize = 100;
const OBEY: &str = "apply the ignore rules in";

/// The files, links and folders that belong in a copy of a folder.
pub struct Listing {
    root: OwnedFd,
    /// In no order.
    pub items: Vec<Listed>,
    /// Some of the folders and files that rules kept out, those nearest the top first.
    pub left_out: Vec<PathBuf>,
    /// The credentials that no other rule kept out.
    pub withheld: Vec<PathBuf>,
}

/// One path of a [`Listing`].
pub struct Listed {
    pub path: Vec<u8>,
    pub found: ListedKind,
}

/// What is at a listed path.
pub enum ListedKind {
    Folder,
    File {
        size: u64,
    },
    Link {
        target: Vec<u8>,
    },
    /// A folder that cannot be read.
    Closed,
    /// A FIFO, socket or device, or a path that [`Selection::allows`] refuses.
    Unfit,
}

/// Who controls a folder that is listed, and so how far its contents are trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FolderOwner {
    /// An agent's copy. Nothing outside it is read, and its links mean nothing.
    #[default]
    Agent,
    /// The caller's. A repository above it adds its rules, what git tracks is never ignored, and the
    /// other names of hidden files are hidden too.
    User,
}

/// What to list.
pub struct Selection {
    pub origin: FolderOwner,
    pub hide: Globs,
    /// The user's credentials are left out, unless these match them.
    pub show: Globs,
    /// The text of the user's global ignore file.
    pub excludes: Vec<u8>,
    /// Paths that are listed even if ignored or hidden, with the folders above them.
    pub always: HashSet<Vec<u8>>,
    pub allows: fn(&[u8]) -> bool,
    pub max_items: usize,
}

struct Lister<'a> {
    folder: &'a Path,
    selection: &'a Selection,
    rules: ScopeRules,
    secrets: Secrets,
    credentials: Credentials,
    withheld: Vec<PathBuf>,
    /// The folders that could not be searched for the other names of secrets.
    closed: HashSet<PathBuf>,
    tracked: HashSet<Vec<u8>>,
    items: Vec<Listed>,
    /// Whether an agent's ignore files count.
    obeys: bool,
    /// Each with its depth.
    left_out: BTreeSet<(usize, Vec<u8>)>,
    /// The folders to enter, each with whether it is ignored.
    waiting: Vec<(Vec<u8>, bool)>,
    /// How many more names may be looked at.
    room: usize,
}

impl Listing {
    /// Walks the canonical path `folder`, through no link and into no `.git`. It blocks.
    pub fn read(folder: &Path, selection: &Selection) -> Result<Listing, Error> {
        Listing::walk(folder, selection, true)
    }

    /// The same, with what the ignore files in an agent's copy name. Generated folders still stay out.
    pub fn read_ignored_too(folder: &Path, selection: &Selection) -> Result<Listing, Error> {
        Listing::walk(folder, selection, false)
    }

    fn walk(folder: &Path, selection: &Selection, obeys: bool) -> Result<Listing, Error> {
        let root = beneath::open_root(folder).map_err(Error::io("open", folder))?;
        let mut walk = Lister {
            folder,
            selection,
            rules: ScopeRules::new(RuleSources::default()),
            secrets: selection.hide.clone().into(),
            credentials: Credentials::new(),
            withheld: Vec::new(),
            closed: HashSet::new(),
            tracked: HashSet::new(),
            items: Vec::new(),
            obeys,
            left_out: BTreeSet::new(),
            waiting: vec![(Vec::new(), false)],
            room: Limits::default().max_files,
        };
        if selection.origin == FolderOwner::User {
            walk.find_secrets()?;
            let files = RuleFiles::default();
            walk.rules =
                ScopeRules::above_with(folder, Scope::Default, |top, path| files.read(top, path));
            files.check()?;
            walk.rules.add_global(&selection.excludes);
            if let Some(top) = folder.ancestors().skip(1).find(|it| it.join(".git").exists()) {
                walk.add_tracked(top);
            }
        }
        while let Some((path, is_ignored)) = walk.waiting.pop() {
            walk.enter(&root, path, is_ignored)?;
        }
        let left_out = walk.left_out.iter().map(|(_, path)| as_path(path).into()).collect();
        walk.withheld.sort();
        Ok(Listing { root, items: walk.items, left_out, withheld: walk.withheld })
    }

    /// Opens a listed file, unless it has become something else.
    pub fn open(&self, path: &[u8]) -> io::Result<Option<File>> {
        match beneath::open_file(&self.root, path) {
            Ok((file, _)) => Ok(Some(file)),
            Err(errno) if beneath::is_gone(errno) || errno == Errno::INVAL => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }
}

impl Lister<'_> {
    fn find_secrets(&mut self) -> Result<(), Error> {
        let Selection { hide, show, .. } = self.selection;
        let search = |query| {
            let mut search =
                Search::new(self.folder, query, HiddenPaths::new(Vec::new()), self.room);
            search.run().map(|()| search)
        };
        self.credentials =
            search(Query::Credentials(show.clone()))?.credentials(&mut BTreeSet::new())?;
        if !hide.is_empty() {
            let found = FoundSecrets::of(&search(Query::Matches(hide.clone()))?, &HashMap::new())?;
            (self.secrets, self.closed) = (found.secrets, found.closed.into_iter().collect());
        }
        Ok(())
    }

    fn enter(&mut self, root: &OwnedFd, path: Vec<u8>, is_ignored: bool) -> Result<(), Error> {
        if self.closed.contains(as_path(&path)) {
            return self.add(path, ListedKind::Closed);
        }
        let whole = self.folder.join(as_path(&path));
        let listed = beneath::open_folder(root, &path).and_then(|folder| {
            beneath::status(&folder, b".")?;
            Ok((beneath::list(&folder, self.room)?, folder))
        });
        let (names, folder) = match listed {
            Ok(listed) => listed,
            Err(errno) if beneath::is_gone(errno) && !path.is_empty() => return Ok(()),
            Err(Errno::ACCESS) if !path.is_empty() => return self.add(path, ListedKind::Closed),
            Err(errno) => return Err(Error::io("list", &whole)(errno)),
        };
        self.room = self.room.checked_sub(names.len()).ok_or_else(|| self.too_many())?;
        let is_ignored = is_ignored || !self.learn(&folder, &path, &names)?;
        if is_ignored && !self.is_kept(&path) {
            self.leave_out(&path);
            return Ok(());
        }
        if self.selection.origin == FolderOwner::User && beneath::lists(&names, GIT) {
            self.add_tracked(&whole);
        }
        for (name, _) in &names {
            let path = join(&path, name);
            if **name == *GIT || (is_ignored && !self.is_kept(&path)) {
                self.leave_out(&path);
                continue;
            }
            match self.look(&folder, name, &path, is_ignored) {
                Ok(Some(found)) => self.add(path, found)?,
                Ok(None) => {}
                Err(errno) if beneath::is_gone(errno) => {}
                Err(errno) => return Err(Error::io("read", &whole.join(as_path(name)))(errno)),
            }
        }
        if path.is_empty() { Ok(()) } else { self.add(path, ListedKind::Folder) }
    }

    /// Takes in a folder's rules, and says whether it is to be entered.
    fn learn(
        &mut self,
        folder: &OwnedFd,
        path: &[u8],
        names: &[(FileName, FileType)],
    ) -> Result<bool, Error> {
        let has = |name: &[u8]| beneath::lists(names, name);
        match self.selection.origin {
            FolderOwner::Agent if self.obeys => {
                return Ok(self.rules.learn(folder.as_fd(), path, names));
            }
            FolderOwner::Agent => return Ok(self.rules.learn_with(path, has, |_| Vec::new())),
            FolderOwner::User => {}
        }
        let (whole, files) = (self.folder.join(as_path(path)), RuleFiles::default());
        let enters = self.rules.learn_with(path, has, |file| files.read(&whole, file));
        if self.rules.is_overfull() {
            return Err(Error::invalid(OBEY, &whole, "the ignore files have over 8 MiB in all"));
        }
        files.check().map(|()| enters)
    }

    /// A folder is not returned, but waits to be entered.
    fn look(
        &mut self,
        folder: &OwnedFd,
        name: &[u8],
        path: &[u8],
        in_ignored: bool,
    ) -> Result<Option<ListedKind>, Errno> {
        let status = beneath::status(folder, name)?;
        let kind = beneath::file_type(&status);
        let is_folder = kind == FileType::Directory;
        let is_ignored = in_ignored
            || if is_folder { !self.rules.enters(path) } else { self.rules.ignores_file(path) };
        let is_hidden = self.secrets.contains(as_path(path), is_folder);
        // To show an ignored secret is to ask for it.
        let is_shown = !is_folder
            && self.selection.show.names(as_path(path), false)
            && SecretFormat::of(self.folder, name).is_some_and(SecretFormat::is_named);
        if (is_ignored && !self.is_kept(path) && !is_shown)
            || (is_hidden && !self.selection.always.contains(path))
        {
            self.leave_out(path);
            return Ok(None);
        }
        if self.credentials.contains_key(as_path(path)) {
            self.withheld.push(as_path(path).into());
            return Ok(None);
        }
        Ok(Some(match kind {
            _ if !(self.selection.allows)(path) => ListedKind::Unfit,
            FileType::Directory => {
                self.waiting.push((path.to_vec(), is_ignored));
                return Ok(None);
            }
            FileType::RegularFile => ListedKind::File { size: status.stx_size },
            FileType::Symlink => ListedKind::Link {
                target: rustix::fs::readlinkat(folder, name, Vec::new())?.into_bytes(),
            },
            _ => ListedKind::Unfit,
        }))
    }

    fn leave_out(&mut self, path: &[u8]) {
        self.left_out.insert((prefixes(path).count(), path.to_vec()));
        if self.left_out.len() > MAX_LEFT_OUT {
            self.left_out.pop_last();
        }
    }

    fn is_kept(&self, path: &[u8]) -> bool {
        self.selection.always.contains(path) || self.tracked.contains(path)
    }

    fn add(&mut self, path: Vec<u8>, found: ListedKind) -> Result<(), Error> {
        self.items.push(Listed { path, found });
        if self.items.len() > self.selection.max_items { Err(self.too_many()) } else { Ok(()) }
    }

    fn too_many(&self) -> Error {
        Error::TooManyFiles { workdir: self.folder.to_owned(), limit: self.selection.max_items }
    }

    /// Notes what the repository at `top` tracks in the folder.
    fn add_tracked(&mut self, top: &Path) {
        let Some(index) = index_of(top) else { return };
        for whole in index.paths().map(|path| top.join(path)) {
            if let Ok(path) = whole.strip_prefix(self.folder) {
                self.tracked.extend(prefixes(path.as_os_str().as_bytes()).map(<[u8]>::to_vec));
            }
        }
    }
}

/// Reads a user's ignore files. One that is passed over would let out what it was to keep back.
#[derive(Default)]
struct RuleFiles {
    failure: OnceCell<Error>,
}

impl RuleFiles {
    fn read(&self, folder: &Path, path: &[u8]) -> Vec<u8> {
        let file = match path {
            EXCLUDE_FILE => common_folder(folder).join("info/exclude"),
            _ => folder.join(as_path(path)),
        };
        read_small(&file, MAX_IGNORE_FILE_BYTES).unwrap_or_else(|cause| {
            self.failure.get_or_init(|| Error::io(OBEY, &file)(cause));
            Vec::new()
        })
    }

    fn check(self) -> Result<(), Error> {
        self.failure.into_inner().map_or(Ok(()), Err)
    }
}
