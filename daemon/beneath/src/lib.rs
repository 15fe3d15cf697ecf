//! Opens names that an agent controls. Any of them may be a link to a private key, a FIFO that never ends, or each
//! in turn, so nothing here checks a path and then opens it, and nothing blocks.
//!
//! A function that takes a `parent` stays beneath that folder. One that takes only a path needs a canonical one.
//! Both refuse every symbolic link, unless they say otherwise. `open_*` gives a descriptor for reading, and `reach_*`
//! an `O_PATH` one, for which the file need not be readable.

pub mod paths;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, RawDir, ResolveFlags, Statx, StatxFlags, openat, openat2,
    statx,
};
use rustix::io::{Errno, Result};

use self::paths::FileName;

const CONFINED: ResolveFlags = ResolveFlags::BENEATH.union(ResolveFlags::NO_SYMLINKS);
const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
/// With these flags a FIFO does not block, and a terminal does not become the daemon's.
const FILE: OFlags = OFlags::NONBLOCK.union(OFlags::NOCTTY).union(OFlags::CLOEXEC);
const LISTING_BUFFER_BYTES: usize = 32 << 10;

/// Which symbolic links [`open_path`] follows.
#[derive(Clone, Copy)]
pub enum Follow {
    Never,
    /// Those to the folders on the way, but not one in place of the file.
    Folders,
    All,
}

/// Opens a folder.
pub fn open_root(path: &Path) -> Result<OwnedFd> {
    canonical(path, FOLDER)
}

/// A handle for the names in a folder.
pub fn reach_root(path: &Path) -> Result<OwnedFd> {
    canonical(path, FOLDER | HANDLE)
}

/// A handle for a file of any type but a link.
pub fn reach_path(path: &Path) -> Result<OwnedFd> {
    canonical(path, HANDLE)
}

/// Opens a regular file.
pub fn open_path(path: &Path, follow: Follow) -> io::Result<File> {
    regular(match follow {
        Follow::Never => canonical(path, FILE),
        Follow::Folders => openat(CWD, path, FILE | OFlags::NOFOLLOW, Mode::empty()),
        Follow::All => openat(CWD, path, FILE, Mode::empty()),
    }?)
}

/// Opens a folder. The empty path is `parent` itself.
pub fn open_folder(parent: impl AsFd, path: &[u8]) -> Result<OwnedFd> {
    confined(parent, if path.is_empty() { b"." } else { path }, FOLDER)
}

/// A handle for the names in a folder. The empty path is `parent` itself.
pub fn reach_folder(parent: impl AsFd, path: &[u8]) -> Result<OwnedFd> {
    confined(parent, if path.is_empty() { b"." } else { path }, FOLDER | HANDLE)
}

/// A handle for whatever has this name. For a link, that is the link itself.
pub fn reach_name(parent: impl AsFd, path: &[u8]) -> Result<OwnedFd> {
    confined(parent, path, HANDLE | OFlags::NOFOLLOW)
}

/// Opens a regular file and takes its status. Anything else gives `EINVAL`.
pub fn open_file(parent: impl AsFd, path: &[u8]) -> Result<(File, Statx)> {
    let open = |flags| confined(&parent, path, flags);
    // Only a file's owner may spare its access time.
    let file = open(FILE | OFlags::NOATIME)
        .or_else(|errno| if errno == Errno::PERM { open(FILE) } else { Err(errno) })?;
    let status = status(&file, b"")?;
    if file_type(&status) == FileType::RegularFile {
        Ok((file.into(), status))
    } else {
        Err(Errno::INVAL)
    }
}

/// Opens a regular file, and follows the links that stay beneath `parent`.
pub fn open_linked_file(parent: impl AsFd, path: &[u8]) -> io::Result<File> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
    match openat2(parent, path, FILE, Mode::empty(), resolve) {
        Err(Errno::XDEV) => Err(io::Error::other("it is a link that leaves the folder")),
        opened => regular(opened?),
    }
}

/// Creates a file for writing. A name that is taken, even by a dangling link, gives `EEXIST`.
pub fn create_file(parent: impl AsFd, name: &[u8], mode: u32) -> Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(openat2(parent, name, flags, Mode::from_raw_mode(mode), CONFINED)?.into())
}

fn canonical(path: &Path, flags: OFlags) -> Result<OwnedFd> {
    openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

/// The kernel gives `EXDEV` for a name that is moved out of the folder while it is being opened. That name has gone.
fn confined(parent: impl AsFd, path: &[u8], flags: OFlags) -> Result<OwnedFd> {
    openat2(parent, path, flags, Mode::empty(), CONFINED)
        .map_err(|errno| if errno == Errno::XDEV { Errno::NOENT } else { errno })
}

fn regular(opened: OwnedFd) -> io::Result<File> {
    let file = File::from(opened);
    file.metadata()?
        .is_file()
        .then_some(file)
        .ok_or_else(|| io::Error::other("it is not a regular file"))
}

/// Reads an open file to its end. More than `limit` bytes are an error.
pub fn read_all(file: File, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(io::Error::other(format!("it is larger than {} KiB", limit >> 10)));
    }
    Ok(bytes)
}

/// The bytes of a regular file of at most `limit` bytes. A larger one gives `EFBIG`.
pub fn read(parent: impl AsFd, path: &[u8], limit: u64) -> Result<Vec<u8>> {
    let (file, status) = open_file(parent, path)?;
    if status.stx_size > limit {
        return Err(Errno::FBIG);
    }
    read_up_to(file, status.stx_size).map_err(|_| Errno::IO)
}

/// Reads the first `size` bytes, or all if there are fewer.
pub fn read_up_to(source: impl Read, size: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(size as usize);
    source.take(size).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// A path that leads to exactly this open file, for as long as the descriptor is open.
pub fn proc_path(handle: &impl AsFd) -> String {
    format!("/proc/self/fd/{}", handle.as_fd().as_raw_fd())
}

/// The status of one name in a folder, or of the descriptor itself if the name is empty.
pub fn status(parent: impl AsFd, name: &[u8]) -> Result<Statx> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::EMPTY_PATH;
    statx(parent, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)
}

pub fn file_type(status: &Statx) -> FileType {
    FileType::from_raw_mode(status.stx_mode.into())
}

/// The names in a freshly opened folder, in order. It stops after one more than `limit`.
pub fn list(folder: impl AsFd, limit: usize) -> Result<Vec<(FileName, FileType)>> {
    let mut buffer = [MaybeUninit::uninit(); LISTING_BUFFER_BYTES];
    let mut reader = RawDir::new(folder, &mut buffer);
    let mut names = Vec::new();
    while names.len() <= limit
        && let Some(entry) = reader.next()
    {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if name != b"." && name != b".." {
            names.push((FileName::from(name), entry.file_type()));
        }
    }
    names.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    Ok(names)
}

/// Whether a result of [`list`] has this name.
pub fn lists(names: &[(FileName, FileType)], wanted: &[u8]) -> bool {
    names.binary_search_by(|(name, _)| (**name).cmp(wanted)).is_ok()
}

/// Whether the error means that the name is no longer what it was a moment ago.
pub fn is_gone(errno: Errno) -> bool {
    matches!(errno, Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
}

/// Whether the error is about the daemon's resources, and says nothing of the file.
pub fn is_exhaustion(errno: Errno) -> bool {
    matches!(errno, Errno::MFILE | Errno::NFILE | Errno::NOMEM)
}
