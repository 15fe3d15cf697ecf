//! The daemon's end of a program's pseudo-terminal.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::buffer::spare_capacity;
use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::sys;

/// More than the kernel holds of a terminal's output.
const MAX_LEFT: usize = 256 << 10;

/// A pseudo-terminal. Dropping it hangs up the program on it.
pub struct Pty {
    master: AsyncFd<OwnedFd>,
    /// While it is open here, the terminal stays usable for a program that closes its own copies.
    pub(crate) slave: OwnedFd,
}

impl Pty {
    /// `ptmx` is a path from `folder`.
    pub(crate) fn open(folder: impl AsFd, ptmx: &Path) -> io::Result<Self> {
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let master = rustix::fs::openat(folder, ptmx, flags, Mode::empty())?;
        unlockpt(&master)?;
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let slave = ioctl_tiocgptpeer(&master, flags)?;
        let mut modes = termios::tcgetattr(&slave)?;
        modes.input_modes |= InputModes::IUTF8;
        termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
        Ok(Self { master: sys::register(master)?, slave })
    }

    /// The kernel tells the program with `SIGWINCH`.
    pub fn resize(&self, rows: u16, columns: u16) {
        let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        // It fails only for a descriptor that is no terminal.
        let _ = termios::tcsetwinsize(&self.master, size);
    }

    /// Waits for output, and returns what there is, up to about `most` bytes. It is cancel-safe.
    pub async fn read(&self, most: usize) -> io::Result<Vec<u8>> {
        let read = |master: &OwnedFd| {
            let mut bytes = Vec::with_capacity(most);
            if rustix::io::read(master, spare_capacity(&mut bytes))? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            self.read_more(&mut bytes);
            Ok(bytes)
        };
        self.master.async_io(Interest::READABLE, read).await
    }

    /// The output that a program has left at its exit. A child of its may go on writing for ever.
    pub fn read_rest(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(MAX_LEFT);
        self.read_more(&mut bytes);
        bytes
    }

    /// One read gives at most 4 KiB.
    fn read_more(&self, bytes: &mut Vec<u8>) {
        while bytes.len() < bytes.capacity()
            && matches!(rustix::io::read(&self.master, spare_capacity(bytes)), Ok(1..))
        {}
    }

    /// Types these bytes. It waits while the program does not read.
    pub async fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let write = |master: &OwnedFd| Ok(rustix::io::write(master, bytes)?);
            bytes = &bytes[self.master.async_io(Interest::WRITABLE, write).await?..];
        }
        Ok(())
    }
}
