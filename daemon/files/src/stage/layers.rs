//! What an overlay's two layers mean together, read without mounting it.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};

use cavvy_beneath as beneath;
use rustix::fs::{FileType, Statx};
use rustix::io::Errno;

const OPAQUE: &str = "user.overlay.opaque";
/// The kernel puts this on a file that it has copied up.
const ORIGIN: &str = "user.overlay.origin";

/// One folder in both layers. Either may be missing.
#[derive(Clone, Copy)]
pub struct LayerPair<'a> {
    pub upper: Option<BorrowedFd<'a>>,
    pub lower: Option<BorrowedFd<'a>>,
}

impl<'a> LayerPair<'a> {
    /// The layer from which the overlay takes this name, if it shows it at all.
    pub fn holder(&self, name: &[u8]) -> Option<BorrowedFd<'a>> {
        match self.upper.and_then(|upper| beneath::status(upper, name).ok()) {
            Some(status) if is_whiteout(&status) => None,
            Some(_) => self.upper,
            None => self.lower.filter(|lower| beneath::status(lower, name).is_ok()),
        }
    }

    /// The bytes of a file beneath this folder, as the overlay shows it.
    pub fn read(&self, path: &[u8], limit: u64) -> Option<Vec<u8>> {
        beneath::read_all(self.open(path).ok()?, limit).ok()
    }

    /// Opens a regular file beneath this folder, as the overlay shows it.
    pub fn open(&self, path: &[u8]) -> Result<File, Errno> {
        let holder = |name| self.holder(name).ok_or(Errno::NOENT);
        let Some(slash) = path.iter().position(|&byte| byte == b'/') else {
            return Ok(beneath::open_file(holder(path)?, path)?.0);
        };
        let name = &path[..slash];
        beneath::open_folder(holder(name)?, name)?;
        let [upper, lower] =
            [self.upper, self.lower].map(|layer| beneath::open_folder(layer?, name).ok());
        let upper = upper.as_ref().map(AsFd::as_fd);
        let lower = lower.as_ref().map(AsFd::as_fd).filter(|_| !upper.is_some_and(is_opaque));
        LayerPair { upper, lower }.open(&path[slash + 1..])
    }
}

/// Whether an upper folder hides the lower one of the same name.
pub fn is_opaque(folder: BorrowedFd) -> bool {
    let mut value = [0; 1];
    rustix::fs::fgetxattr(folder, OPAQUE, &mut value) == Ok(1) && value == *b"y"
}

/// Whether an upper file began as the copy of a lower one, of this or another name.
pub fn is_copy(folder: BorrowedFd, name: &[u8]) -> bool {
    beneath::open_file(folder, name)
        .is_ok_and(|(file, _)| rustix::fs::fgetxattr(file, ORIGIN, &mut [0_u8; 0]).is_ok())
}

pub fn is_folder(status: &Statx) -> bool {
    beneath::file_type(status) == FileType::Directory
}

/// Whether it is of a type whose contents are tracked.
pub fn is_file(status: &Statx) -> bool {
    matches!(beneath::file_type(status), FileType::RegularFile | FileType::Symlink)
}

fn is_whiteout(status: &Statx) -> bool {
    beneath::file_type(status) == FileType::CharacterDevice
        && (status.stx_rdev_major, status.stx_rdev_minor) == (0, 0)
}
