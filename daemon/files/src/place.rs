//! The way to a name: one folder at a time from the root, through no link and no hidden folder.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cavvy_beneath::paths::{ancestors, as_path, components, split};
use cavvy_beneath::{self as beneath, proc_path};
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, Statx};
use rustix::io::{Errno, Result};

use crate::entry::identity;
use crate::hidden::Hidden;
use crate::{Error, Shared};

/// Stands for a hidden path, and is an error that no call here gives by itself.
pub const HIDDEN: Errno = Errno::KEYREJECTED;

/// The folder that a restore works in.
#[derive(Debug)]
pub enum Root {
    /// A canonical path. A link in it is refused.
    Path(PathBuf),
    /// A folder's descriptor, which may be `O_PATH` and may belong to another mount namespace.
    Open(OwnedFd),
}

/// The folder that is restored, or whose changes are kept.
pub struct Ground {
    pub shared: Arc<Shared>,
    pub hidden: Hidden,
    root: OwnedFd,
    /// It is empty for a folder that was given open.
    path: PathBuf,
}

/// What may be done to folders whose modes shut their owner out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Nothing.
    Look,
    /// They are made searchable for a moment.
    Search,
    /// The last one is also made writable.
    Write,
}

/// A name in an open folder.
pub struct Place {
    pub folder: OwnedFd,
    pub name: Vec<u8>,
    _loan: Option<Loan>,
}

/// Permissions that an owner has been given, until this is dropped.
pub struct Loan {
    handle: OwnedFd,
    mode: u32,
}

impl Ground {
    pub fn open(shared: Arc<Shared>, root: Root) -> std::result::Result<Ground, Error> {
        let (hidden, root, path) = match root {
            Root::Path(path) => {
                let hidden = shared.hidden.within(&path)?;
                (hidden, beneath::reach_root(&path).map_err(Error::io("open", &path))?, path)
            }
            Root::Open(root) => (shared.hidden.clone(), root, PathBuf::new()),
        };
        Ok(Ground { shared, hidden, root, path })
    }

    pub fn place(&self, path: &[u8], access: Access) -> Result<Place> {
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
            let loan = match (access, next) {
                (Access::Look, _) => None,
                (Access::Write, None) => Loan::take(&folder, &status, 0o300),
                (Access::Search | Access::Write, _) => Loan::take(&folder, &status, 0o100),
            };
            let Some(next) = next else {
                return Ok(Place { folder, name: name.to_vec(), _loan: loan });
            };
            folder = beneath::reach_folder(&folder, next)?;
        }
    }

    /// The place and status of a path, or nothing if it does not exist or lies behind a link.
    pub fn find(&self, path: &[u8], access: Access) -> Result<Option<(Place, Statx)>> {
        match self.place(path, access).and_then(|place| Ok((place.status()?, place))) {
            Ok((Some(status), _)) if self.hidden.has_file(&status) => Err(HIDDEN),
            Ok((status, place)) => Ok(status.map(|status| (place, status))),
            Err(errno) if beneath::is_gone(errno) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    /// As [`Ground::find`], in one step where the folders are open, and for hidden paths too.
    pub fn locate(&self, path: &[u8], access: Access) -> Result<Option<(Place, Statx)>> {
        let (parent, name) = split(path);
        let found =
            beneath::reach_folder(&self.root, parent).map(|folder| Place::new(folder, name));
        match found.and_then(|place| Ok((place.status()?, place))) {
            Ok((status, place)) => Ok(status.map(|status| (place, status))),
            Err(errno) if beneath::is_gone(errno) => Ok(None),
            Err(Errno::ACCESS | Errno::NAMETOOLONG) => self.find(path, access),
            Err(errno) => Err(errno),
        }
    }

    /// Whether the nearest folder above a path is known to refuse new names, even with a loan.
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

    pub fn folder(&self, path: &[u8]) -> Result<OwnedFd> {
        beneath::open_folder(&self.root, path)
    }

    /// Removes a file without keeping it, which is only right for a draft.
    pub fn unlink(&self, path: &[u8]) -> Result<()> {
        let place = self.place(path, Access::Write)?;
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
        let of = |folder: &OwnedFd| beneath::status(folder, b"").map(|status| identity(&status));
        beneath::reach_root(&self.path).is_ok_and(|named| of(&named) == of(&self.root))
    }

    /// Its device, if the store could link to files on that. A link cannot lead from one mount to another.
    pub fn linkable_device(&self) -> Option<u64> {
        let flags = fs::StatxFlags::MNT_ID;
        let own = fs::statx(&self.root, "", AtFlags::EMPTY_PATH, flags).ok()?;
        let store = fs::statx(CWD, self.shared.store.dir(), AtFlags::empty(), flags).ok()?;
        (own.stx_mnt_id == store.stx_mnt_id).then(|| crate::entry::device(&store))
    }

    pub fn free_bytes(&self) -> Option<u64> {
        let disk = fs::fstatvfs(&self.root).ok().filter(|disk| disk.f_blocks > 0)?;
        Some(disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    pub fn failure(&self, action: &'static str, path: &[u8], cause: std::io::Error) -> Error {
        Error::io(action, &self.path.join(as_path(path)))(cause)
    }
}

impl Place {
    pub fn new(folder: OwnedFd, name: &[u8]) -> Place {
        Place { folder, name: name.to_vec(), _loan: None }
    }

    /// A want's source, which is readable while the loan lasts.
    pub fn source(path: &Path) -> Result<(Place, Statx, Option<Loan>)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let place = Place::new(beneath::reach_root(parent)?, name.as_bytes());
        let (handle, status) = place.handle()?;
        Ok((place, status, Loan::take(&handle, &status, 0o400)))
    }

    pub fn status(&self) -> Result<Option<Statx>> {
        match beneath::status(&self.folder, &self.name) {
            Err(Errno::NOENT) => Ok(None),
            status => status.map(Some),
        }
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

impl Loan {
    /// If the mode cannot be changed, the operation that needed it reports the failure.
    pub fn take(handle: &OwnedFd, status: &Statx, bits: u32) -> Option<Loan> {
        let mode = u32::from(status.stx_mode);
        let needed = fs::Access::from_bits_truncate((bits >> 6) as _);
        if mode & bits == bits
            || fs::accessat(CWD, proc_path(handle), needed, AtFlags::EACCESS).is_ok()
        {
            return None;
        }
        let handle = handle.try_clone().ok()?;
        set_mode(&handle, mode | bits).ok().map(|()| Loan { handle, mode })
    }
}

impl Drop for Loan {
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

/// The names in the folder that has this place.
pub fn names_in(ground: &Ground, place: &Place, access: Access) -> Result<Vec<Vec<u8>>> {
    let (handle, status) = place.handle()?;
    let may_lend = access != Access::Look && beneath::file_type(&status) == FileType::Directory;
    let _loan = may_lend.then(|| Loan::take(&handle, &status, 0o500));
    let names =
        beneath::list(beneath::open_folder(&handle, b".")?, ground.shared.limits.max_files)?;
    Ok(names.iter().map(|(name, _)| name.to_vec()).collect())
}
