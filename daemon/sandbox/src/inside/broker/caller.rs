//! The thread that waits for an answer to a system call.
//!
//! Its other threads can change its memory and its descriptors at any time. So each argument is
//! read once, and what is checked is the copy or the open file that is then used.

use std::cell::Cell;
use std::fs::File;
use std::io::{IoSliceMut, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use cavvy_beneath::proc_path;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::io::{Errno, Result};

pub(super) const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
/// Nearly every path is shorter, and reading less is faster.
const SHORT_PATH: usize = 256;
/// The smallest page size.
const PAGE: usize = 4096;

/// A path as the caller wrote it, and the descriptor that it starts from.
pub(super) type GivenPath = (i32, Vec<u8>);

/// A system call that seccomp holds, and the thread that made it.
pub(super) struct Caller {
    pub id: u64,
    pub thread: u32,
    pub call: libc::c_long,
    pub arguments: [u64; 6],
    /// The last two paths that were looked up for it.
    pub paths: Cell<[Option<GivenPath>; 2]>,
}

impl Caller {
    pub(super) fn of(call: &libc::seccomp_notif) -> Self {
        let (arguments, paths) = (call.data.args, Cell::default());
        Self { id: call.id, thread: call.pid, call: call.data.nr.into(), arguments, paths }
    }

    pub(super) fn note_path(&self, path: GivenPath) {
        let [_, last] = self.paths.take();
        self.paths.set([last, Some(path)]);
    }

    pub(super) fn int(&self, index: usize) -> i32 {
        self.arguments[index] as i32
    }

    /// Up to `limit` bytes from where an argument points.
    pub(super) fn bytes(&self, index: usize, limit: usize) -> Result<Vec<u8>> {
        let (mut bytes, base) = (vec![0; limit], self.arguments[index] as usize);
        // A short string may end just before memory that cannot be read, and a piece is read whole or not at all.
        let first = limit.min(PAGE - base % PAGE);
        let pieces = [(base, first), (base.wrapping_add(first), limit - first)];
        let length = process_vm_readv(
            Pid::from_raw(self.thread as i32),
            &mut [IoSliceMut::new(&mut bytes)],
            &pieces.map(|(base, len)| RemoteIoVec { base, len }),
        )
        .map_err(|errno| Errno::from_raw_os_error(errno as i32))?;
        bytes.truncate(length);
        Ok(bytes)
    }

    /// The C string that an argument points to.
    pub(super) fn string(&self, index: usize) -> Result<Vec<u8>> {
        for limit in [SHORT_PATH, libc::PATH_MAX as usize] {
            let mut bytes = self.bytes(index, limit)?;
            if let Some(end) = bytes.iter().position(|&byte| byte == 0) {
                bytes.truncate(end);
                return Ok(bytes);
            }
        }
        Err(Errno::NAMETOOLONG)
    }

    /// What one of its descriptors, or `AT_FDCWD`, refers to.
    pub(super) fn descriptor(&self, fd: i32) -> Result<OwnedFd> {
        let name = if fd == libc::AT_FDCWD { "cwd".into() } else { format!("fd/{fd}") };
        openat(CWD, self.own(&name), HANDLE, Mode::empty())
            .map_err(|error| if error == Errno::NOENT { Errno::BADF } else { error })
    }

    /// Gives the broker the caller's umask, for a call that makes something.
    pub(super) fn adopt_umask(&self) -> Result<()> {
        let mask = field(&self.read("status")?, "Umask", 8)?;
        rustix::process::umask(Mode::from_raw_mode(mask as u32));
        Ok(())
    }

    /// Whether a signal waits that this very thread will take.
    pub(super) fn has_signal(&self) -> Result<bool> {
        let status = self.read("status")?;
        let is_alone = field(&status, "Threads", 10)? == 1;
        let shared = if is_alone { field(&status, "ShdPnd", 16)? } else { 0 };
        Ok((field(&status, "SigPnd", 16)? | shared) & !field(&status, "SigBlk", 16)? != 0)
    }

    /// Whether a thread belongs to its process.
    pub(super) fn has_thread(&self, id: u64) -> bool {
        rustix::fs::stat(self.own(&format!("task/{id}"))).is_ok()
    }

    /// The beginning of its arguments, each ended by a NUL.
    pub(super) fn command_line(&self) -> String {
        self.read("cmdline").unwrap_or_default()
    }

    /// The number of its controlling terminal, which in a sandbox can only be a pseudo-terminal.
    pub(super) fn terminal(&self) -> Result<u32> {
        let stat = self.read("stat")?;
        // The fields follow the name, which is in brackets and can hold any of its own.
        let device = stat.rsplit(") ").next().and_then(|rest| rest.split(' ').nth(4)?.parse().ok());
        device.and_then(crate::inside::terminals::number).ok_or(Errno::NXIO)
    }

    fn read(&self, name: &str) -> Result<String> {
        let mut bytes = [0; 4096];
        let length = File::open(self.own(name)).and_then(|mut file| file.read(&mut bytes));
        Ok(String::from_utf8_lossy(&bytes[..length.map_err(|_| Errno::SRCH)?]).into())
    }

    fn own(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.thread)
    }
}

/// A number in the text of `/proc/PID/status`.
pub(super) fn field(status: &str, name: &str, radix: u32) -> Result<u64> {
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.and_then(|value| u64::from_str_radix(value.trim(), radix).ok()).ok_or(Errno::SRCH)
}

/// Where an open file is now.
pub(super) fn place(file: &impl AsFd) -> Result<PathBuf> {
    std::fs::read_link(proc_path(file))
        .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
}

/// Its [`proc_path`], if the file lies where the sandbox may write. Landlock lets the sandbox move
/// nothing across that border.
pub(super) fn if_writable(file: &OwnedFd, writable: &[PathBuf]) -> Result<String> {
    let place = place(file)?;
    writable
        .iter()
        .any(|root| place.starts_with(root))
        .then(|| proc_path(file))
        .ok_or(Errno::ACCESS)
}
