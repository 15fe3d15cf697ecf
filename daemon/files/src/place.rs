//! Resolves a path one folder at a time from the root, through no link and no hidden folder.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cavvy_beneath::paths::{ancestors, as_path, components, split};
use cavvy_beneath::{self as beneath, proc_path};
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, Statx};
use rustix::io::Errno;

use crate::file_state::identity_of;
use crate::hidden::HiddenPaths;
use crate::{Error, Shared};

type Result<T, E = Errno> = std::result::Result<T, E>;

/// Stands for a hidden path, and is an error that no call here gives by itself.
pub const HIDDEN: Errno = Errno::KEYREJECTED;

/// The folder that a restore works in.
#[derive(Debug)]
pub enum RestoreRoot {
    /// A canonical path. A link in it is refused.
    Path(PathBuf),
    /// A folder's descriptor, which may be `O_PATH` and may belong to another mount namespace.
    Open(OwnedFd),
}

/// An open folder beneath which paths are resolved: the one that is restored, or whose changes are recorded.
pub struct PathResolver {
    pub shared: Arc<Shared>,
    pub hidden: HiddenPaths,
    root: OwnedFd,
    /// It is empty for a folder that was given open.
    path: PathBuf,
}

/// How far the modes of folders that lock their owner out may be relaxed, while a path is resolved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FolderAccess {
    /// Not at all.
    Look,
    /// They are made searchable for a moment.
    Search,
    /// The last one is also made writable.
    Write,
}

/// A name in an open folder.
pub struct NameInFolder {
    pub folder: OwnedFd,
    pub name: Vec<u8>,
    _override: Option<ModeOverride>,
}

/// A name with its status, or `None` if nothing has that name.
pub type Located = Option<(NameInFolder, Statx)>;

/// Permission bits that were added to a file or folder for its owner. Dropping it puts the mode back.
pub struct ModeOverride {
    handle: OwnedFd,
    mode: u32,
}

impl PathResolver {
    pub fn open(shared: Arc<Shared>, root: RestoreRoot) -> Result<PathResolver, Error> {
        let (hidden, root, path) = match root {
            RestoreRoot::Path(path) => {
                let hidden = shared.hidden.within(&path)?;
                (hidden, beneath::reach_root(&path).map_err(Error::io("open", &path))?, path)
            }
            RestoreRoot::Open(root) => (shared.hidden.clone(), root, PathBuf::new()),
        };
        Ok(PathResolver { shared, hidden, root, path })
    }

    pub fn place(&self, path: &[u8], access: FolderAccess) -> Result<NameInFolder> {
        let (parent, name) = split(path);
        if self.hidden.secrets.has_file(path)
            || ancestors(path).chain([path]).any(|path| self.hidden.has_path(path))
        {
            return Err(HIDDEN);
        }
        let mut folder = rustix::io::fcntl_dupfd_cloexec(&self.root, 0)?;
        let mut names = components(parent);
        loop {
            let (status, next) = (beneath::status(&folder, b"")?, names.next());
            if self.hidden.has_file(&status) {
                return Err(HIDDEN);
            }
            let relaxed = match (access, next) {
                (FolderAccess::Look, _) => None,
                (FolderAccess::Write, None) => ModeOverride::take(&folder, &status, 0o300),
                (FolderAccess::Search | FolderAccess::Write, _) => {
                    ModeOverride::take(&folder, &status, 0o100)
                }
            };
            let Some(next) = next else {
                return Ok(NameInFolder { folder, name: name.to_vec(), _override: relaxed });
            };
            folder = beneath::reach_folder(&folder, next)?;
        }
    }

    /// The place and status of a path, or nothing if it does not exist or lies behind a link.
    pub fn find(&self, path: &[u8], access: FolderAccess) -> Result<Located> {
        match self.place(path, access).and_then(|place| Ok((place.status()?, place))) {
            Ok((Some(status), _)) if self.hidden.has_file(&status) => Err(HIDDEN),
            Ok((status, place)) => Ok(status.map(|status| (place, status))),
            Err(errno) if beneath::is_gone(errno) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    /// As [`PathResolver::find`], in one step where the folders are open, and for hidden paths too.
    pub fn locate(&self, path: &[u8], access: FolderAccess) -> Result<Located> {
        let (parent, name) = split(path);
        let found =
            beneath::reach_folder(&self.root, parent).map(|folder| NameInFolder::new(folder, name));
        match found.and_then(|place| Ok((place.status()?, place))) {
            Ok((status, place)) => Ok(status.map(|status| (place, status))),
            Err(errno) if beneath::is_gone(errno) => Ok(None),
            Err(Errno::ACCESS | Errno::NAMETOOLONG) => self.find(path, access),
            Err(errno) => Err(errno),
        }
    }

    /// Whether the nearest folder above a path is known to refuse new names, even if its mode is relaxed.
    pub fn is_read_only_at(&self, path: &[u8]) -> bool {
        let mut above = ancestors(path).rev().chain([&b""[..]]);
        let Some(folder) = above.find_map(|it| beneath::reach_folder(&self.root, it).ok()) else {
            return false;
        };
        let is_own = |status: Statx| status.stx_uid == rustix::process::geteuid().as_raw();
        match fs::accessat(CWD, proc_path(&folder), fs::Access::WRITE_OK, AtFlags::EACCESS) {
            Err(Errno::ACCESS) => !beneath::status(&folder, b"").is_ok_and(is_own),
            result => matches!(result, Err(Errno::ROFS | Errno::PERM)),
        }
    }

    /// The names in the folder that has this place.
    pub fn names_in(&self, place: &NameInFolder, access: FolderAccess) -> Result<Vec<Vec<u8>>> {
        let (handle, status) = place.handle()?;
        let may_relax =
            access != FolderAccess::Look && beneath::file_type(&status) == FileType::Directory;
        let _override = may_relax.then(|| ModeOverride::take(&handle, &status, 0o500));
        let names =
            beneath::list(beneath::open_folder(&handle, b".")?, self.shared.limits.max_files)?;
        Ok(names.iter().map(|(name, _)| name.to_vec()).collect())
    }

    pub fn folder(&self, path: &[u8]) -> Result<OwnedFd> {
        beneath::open_folder(&self.root, path)
    }

    /// Removes a file without keeping it, which is only right for a draft.
    pub fn unlink(&self, path: &[u8]) -> Result<()> {
        let place = self.place(path, FolderAccess::Write)?;
        fs::unlinkat(&place.folder, &*place.name, AtFlags::empty())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether it was given as a descriptor, through which a stage's files have other identities.
    pub fn is_overlay(&self) -> bool {
        self.path.as_os_str().is_empty()
    }

    pub fn is_at_its_path(&self) -> bool {
        beneath::reach_root(&self.path)
            .is_ok_and(|named| identity_of(named) == identity_of(&self.root))
    }

    /// Its device, if the store could link to files on that. A link cannot lead from one mount to another.
    pub fn linkable_device(&self) -> Option<u64> {
        let flags = fs::StatxFlags::MNT_ID;
        let own = fs::statx(&self.root, "", AtFlags::EMPTY_PATH, flags).ok()?;
        let store = fs::statx(CWD, self.shared.store.dir(), AtFlags::empty(), flags).ok()?;
        (own.stx_mnt_id == store.stx_mnt_id).then(|| crate::file_state::device(&store))
    }

    pub fn free_bytes(&self) -> Option<u64> {
        let disk = fs::fstatvfs(&self.root).ok().filter(|disk| disk.f_blocks > 0)?;
        Some(disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    pub fn failure(&self, action: &'static str, path: &[u8], cause: std::io::Error) -> Error {
        Error::io(action, &self.path.join(as_path(path)))(cause)
    }
}

impl NameInFolder {
    pub fn new(folder: OwnedFd, name: &[u8]) -> NameInFolder {
        NameInFolder { folder, name: name.to_vec(), _override: None }
    }

    /// The file that a goal's contents come from. It is readable until the override is dropped.
    pub fn source(path: &Path) -> Result<(NameInFolder, Statx, Option<ModeOverride>)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let place = NameInFolder::new(beneath::reach_root(parent)?, name.as_bytes());
        let (handle, status) = place.handle()?;
        Ok((place, status, ModeOverride::take(&handle, &status, 0o400)))
    }

    pub fn status(&self) -> Result<Option<Statx>> {
        match beneath::status(&self.folder, &self.name) {
            Err(Errno::NOENT) => Ok(None),
            status => status.map(Some),
        }
    }

    /// Opens it for reading, if it is a regular file.
    pub fn open(&self) -> Result<(std::fs::File, Statx)> {
        beneath::open_file(&self.folder, &self.name)
    }

    /// Takes hold of whatever has the name, even a link, so that it cannot be swapped after a check.
    pub fn handle(&self) -> Result<(OwnedFd, Statx)> {
        let handle = beneath::reach_name(&self.folder, &self.name)?;
        let status = beneath::status(&handle, b"")?;
        Ok((handle, status))
    }

    pub fn target(&self) -> Result<Vec<u8>> {
        Ok(fs::readlinkat(&self.folder, &*self.name, Vec::new())?.into_bytes())
    }
}

impl ModeOverride {
    /// If the mode cannot be changed, the operation that needed it reports the failure.
    pub fn take(handle: &OwnedFd, status: &Statx, bits: u32) -> Option<ModeOverride> {
        let mode = u32::from(status.stx_mode);
        let needed = fs::Access::from_bits_truncate((bits >> 6) as _);
        if mode & bits == bits
            || fs::accessat(CWD, proc_path(handle), needed, AtFlags::EACCESS).is_ok()
        {
            return None;
        }
        let handle = handle.try_clone().ok()?;
        set_mode(&handle, mode | bits).ok().map(|()| ModeOverride { handle, mode })
    }
}

impl Drop for ModeOverride {
    fn drop(&mut self) {
        if let Err(error) = set_mode(&self.handle, self.mode) {
            tracing::warn!(%error, "cannot put a mode back after a restore");
        }
    }
}

/// `fchmod` does not take an `O_PATH` descriptor.
pub fn set_mode(handle: impl AsFd, mode: u32) -> Result<()> {
    fs::chmod(proc_path(&handle), Mode::from_raw_mode(mode & 0o7777))
}
