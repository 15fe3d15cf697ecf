//! The thread that waits for an answer to a system call.
//!
//! Its other threads can change its memory and its descriptors at any time. So each argument is
//! read once, and what is checked is the copy or the open file that is then used.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::io::{Errno, Result};

const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

pub(super) struct Caller {
    pub thread: u32,
    pub call: libc::c_long,
    pub arguments: [u64; 6],
}

impl Caller {
    pub(super) fn int(&self, index: usize) -> i32 {
        self.arguments[index] as i32
    }

    /// Up to `limit` bytes from where an argument points.
    pub(super) fn bytes(&self, index: usize, limit: usize) -> Result<Vec<u8>> {
        let memory = File::open(self.own("mem")).map_err(|_| Errno::PERM)?;
        let mut bytes = vec![0; limit];
        let length = memory.read_at(&mut bytes, self.arguments[index]).map_err(|_| Errno::FAULT)?;
        bytes.truncate(length);
        Ok(bytes)
    }

    pub(super) fn path(&self, index: usize) -> Result<PathBuf> {
        let mut bytes = self.bytes(index, libc::PATH_MAX as usize)?;
        bytes.truncate(bytes.iter().position(|&byte| byte == 0).ok_or(Errno::NAMETOOLONG)?);
        Ok(OsString::from_vec(bytes).into())
    }

    /// What one of its descriptors, or `AT_FDCWD`, refers to.
    pub(super) fn descriptor(&self, fd: i32) -> Result<OwnedFd> {
        let name = if fd == libc::AT_FDCWD { "cwd".into() } else { format!("fd/{fd}") };
        openat(CWD, self.own(name), HANDLE, Mode::empty())
            .map_err(|error| if error == Errno::NOENT { Errno::BADF } else { error })
    }

    /// Looks a path up as it would, from one of its descriptors.
    pub(super) fn open(&self, from: i32, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        let flags = flags | HANDLE;
        if let Ok(rest) = path.strip_prefix("/proc/self") {
            openat(CWD, self.own(rest), flags, Mode::empty())
        } else if path.is_absolute() {
            openat(CWD, path, flags, Mode::empty())
        } else {
            openat(self.descriptor(from)?, path, flags, Mode::empty())
        }
    }

    fn own(&self, name: impl AsRef<Path>) -> PathBuf {
        Path::new("/proc").join(self.thread.to_string()).join(name)
    }
}

/// A path that leads to exactly this open file, if the file lies where the sandbox may write.
/// Landlock lets the sandbox move nothing across that border.
pub(super) fn if_writable(file: &OwnedFd, writable: &[PathBuf]) -> Result<PathBuf> {
    let exact = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
    let place = exact.read_link().map_err(|_| Errno::ACCESS)?;
    writable.iter().any(|root| place.starts_with(root)).then_some(exact).ok_or(Errno::ACCESS)
}
