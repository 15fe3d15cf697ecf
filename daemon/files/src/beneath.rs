//! Access to names that an agent controls: beneath a descriptor, through no link, and without blocking.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, RawDir, ResolveFlags, SeekFrom, Statx, StatxFlags,
    openat2, statx,
};
use rustix::io::{Errno, Result};

use crate::tree::Name;

const CONFINED: ResolveFlags = ResolveFlags::BENEATH.union(ResolveFlags::NO_SYMLINKS);
const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);
const LISTING_BUFFER_BYTES: usize = 32 << 10;

/// Opens a folder by its canonical path.
pub fn open_root(path: &Path) -> Result<OwnedFd> {
    openat2(CWD, path, FOLDER, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

pub fn open_folder(parent: impl AsFd, path: &[u8]) -> Result<OwnedFd> {
    open_confined(parent, path, FOLDER)
}

/// A handle for the names in a folder, which need not be readable.
pub fn reach_folder(parent: impl AsFd, path: &[u8]) -> Result<OwnedFd> {
    open_confined(parent, if path.is_empty() { b"." } else { path }, FOLDER | OFlags::PATH)
}

/// The kernel gives `EXDEV` for a name that is moved out of the folder while it is being opened. That name has gone.
fn open_confined(parent: impl AsFd, path: &[u8], flags: OFlags) -> Result<OwnedFd> {
    openat2(parent, path, flags, Mode::empty(), CONFINED)
        .map_err(|errno| if errno == Errno::XDEV { Errno::NOENT } else { errno })
}

/// Opens a regular file and takes its status. Anything else gives `EINVAL`.
pub fn open_file(parent: impl AsFd, path: &[u8]) -> Result<(File, Statx)> {
    let flags = OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let open = |flags| open_confined(&parent, path, flags);
    // Only a file's owner may spare its access time.
    let file = open(flags | OFlags::NOATIME)
        .or_else(|errno| if errno == Errno::PERM { open(flags) } else { Err(errno) })?;
    let status = status(&file, b"")?;
    if file_type(&status) == FileType::RegularFile {
        Ok((file.into(), status))
    } else {
        Err(Errno::INVAL)
    }
}

/// The bytes of a regular file of at most `limit` bytes. A larger one gives `EFBIG`.
pub fn read(parent: impl AsFd, path: &[u8], limit: u64) -> Result<Vec<u8>> {
    let (file, status) = open_file(parent, path)?;
    if status.stx_size > limit {
        return Err(Errno::FBIG);
    }
    read_up_to(file, status.stx_size).map_err(|_| Errno::IO)
}

pub fn read_up_to(source: impl Read, size: u64) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(size as usize);
    source.take(size).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Copies the first `size` bytes to an empty file. Holes stay holes.
pub fn copy_data(mut input: &File, mut output: &File, size: u64) -> io::Result<()> {
    let mut end = 0;
    while let start = next_data(input, end, size)?
        && start < size
    {
        end = rustix::fs::seek(input, SeekFrom::Hole(start))?.clamp(start + 1, size);
        input.seek(io::SeekFrom::Start(start))?;
        output.seek(io::SeekFrom::Start(start))?;
        if io::copy(&mut input.take(end - start), &mut output)? < end - start {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    output.set_len(size)
}

/// Where the next data starts, or `size` if only a hole is left.
pub fn next_data(file: &File, offset: u64, size: u64) -> io::Result<u64> {
    match rustix::fs::seek(file, SeekFrom::Data(offset)) {
        Err(Errno::NXIO) => Ok(size),
        found => Ok(found?.min(size)),
    }
}

/// It names the file only while the descriptor is open, so the descriptor is borrowed.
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
pub fn list(folder: impl AsFd, limit: usize) -> Result<Vec<(Name, FileType)>> {
    let mut buffer = [MaybeUninit::uninit(); LISTING_BUFFER_BYTES];
    let mut reader = RawDir::new(folder, &mut buffer);
    let mut names = Vec::new();
    while names.len() <= limit
        && let Some(entry) = reader.next()
    {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if name != b"." && name != b".." {
            names.push((Name::from(name), entry.file_type()));
        }
    }
    names.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    Ok(names)
}

pub fn lists(names: &[(Name, FileType)], wanted: &[u8]) -> bool {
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

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_folder_that_is_moved_away_while_it_is_opened_has_gone() {
        let scratch = tempfile::tempdir().unwrap();
        let (inside, outside) = (scratch.path().join("a/moved"), scratch.path().join("moved"));
        fs::create_dir_all(&inside).unwrap();
        let parent = File::open(scratch.path().join("a")).unwrap();
        std::thread::scope(|scope| {
            let mover = scope.spawn(|| {
                for _ in 0..5000 {
                    fs::rename(&inside, &outside).unwrap();
                    fs::rename(&outside, &inside).unwrap();
                }
            });
            while !mover.is_finished() {
                let errno = open_folder(&parent, b"moved").err();
                assert!(errno.is_none_or(is_gone), "{errno:?}");
            }
        });
    }
}
