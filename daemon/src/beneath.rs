//! Opens files in folders that an agent can write, where any name may be a link to a private
//! key, a FIFO that never ends, or both in turn.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

/// A folder that no lookup can leave.
pub struct Folder(OwnedFd);

/// The descriptor of a canonical path's folder. It fails if the path has since gained a link.
pub fn handle(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    Ok(openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        handle(path).map(Self)
    }

    /// Opens a regular file for reading. A link may be followed only to another name beneath.
    pub fn file(&self, name: &Path) -> io::Result<File> {
        self.open_file(name, ResolveFlags::NO_MAGICLINKS)
    }

    /// Like [`Self::file`], but follows no link at all.
    pub fn plain_file(&self, name: &Path) -> io::Result<File> {
        self.open_file(name, ResolveFlags::NO_SYMLINKS)
    }

    fn open_file(&self, name: &Path, resolve: ResolveFlags) -> io::Result<File> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file =
            match openat2(&self.0, name, flags, Mode::empty(), resolve | ResolveFlags::BENEATH) {
                Err(rustix::io::Errno::XDEV) => {
                    return Err(io::Error::other("it is a link that leaves the folder"));
                }
                opened => File::from(opened?),
            };
        if file.metadata()?.is_file() {
            Ok(file)
        } else {
            Err(io::Error::other("it is not a regular file"))
        }
    }
}

/// Reads a user's text of at most `limit` bytes.
pub fn read_text(file: File, limit: u64) -> io::Result<String> {
    Ok(cavvy_proto::text::decode_lossy(&read(file, limit)?))
}

/// Reads a file of at most `limit` bytes.
pub fn read(file: File, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(io::Error::other(format!("it is larger than {} KiB", limit >> 10)));
    }
    Ok(bytes)
}
