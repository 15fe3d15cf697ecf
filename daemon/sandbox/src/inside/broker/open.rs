//! Opens a file that the caller may then change.

use std::os::fd::OwnedFd;

use cavvy_beneath::proc_path;
use cavvy_files::WriteIntent;
use rustix::fs::{self, Access, AtFlags, CWD, FileType, Mode, OFlags, StatVfsMountFlags};
use rustix::io::{Errno, Result};

use super::Answer;
use super::caller::Caller;
use super::lookup::{Handle, LastLink, Name, Target, is_in_proc};
use super::memory::ProcessMemory;
use super::workdir::Workdir;
use crate::inside::terminals;

/// The device number of `/dev/tty`.
const OWN_TERMINAL: (u32, u32) = (5, 0);
/// How often a name is looked up again that someone else keeps making and removing.
const ATTEMPTS: usize = 8;

/// The arguments of `open`, `openat` or `creat`.
pub(super) struct Call {
    from: i32,
    /// The index of the argument.
    path: usize,
    flags: OFlags,
    mode: Mode,
}

/// A FIFO that is to be opened for writing.
pub(in crate::inside) struct Fifo {
    file: Handle,
    flags: OFlags,
}

pub(super) fn decode(caller: &Caller) -> Option<Call> {
    let (from, path, flags, mode) = match caller.call {
        libc::SYS_openat => (caller.int(0), 1, caller.int(2), caller.int(3)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_open => (libc::AT_FDCWD, 0, caller.int(1), caller.int(2)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_creat => {
            (libc::AT_FDCWD, 0, libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC, caller.int(1))
        }
        _ => return None,
    };
    let (flags, mode) = (OFlags::from_bits_retain(flags as u32), Mode::from_raw_mode(mode as u32));
    Some(Call { from, path, flags, mode })
}

impl Call {
    pub(super) fn creates(&self) -> bool {
        self.flags.contains(OFlags::CREATE)
    }
}

pub(super) fn open(
    caller: &Caller,
    workdir: &Workdir,
    memory: Option<&ProcessMemory>,
    call: Call,
) -> Result<Answer> {
    let (path, flags) = (caller.string(call.path)?, call.flags);
    if flags.contains(OFlags::CREATE) && path.ends_with(b"/") {
        return caller.name(call.from, call.path).and(Err(Errno::ISDIR));
    }
    let must_be_new = flags.contains(OFlags::CREATE | OFlags::EXCL);
    let keeps_link = must_be_new || flags.contains(OFlags::NOFOLLOW);
    let last = if keeps_link { LastLink::Keep } else { LastLink::Follow };
    for _ in 0..ATTEMPTS {
        match caller.target(call.from, &path, last)? {
            Target::Existing(_) if must_be_new => break,
            // The broker could open init's own files there.
            Target::Existing(file)
                if file.kind() == FileType::RegularFile && is_in_proc(&file.fd)? =>
            {
                let opened = memory.ok_or(Errno::ACCESS)?.open(caller, &file.fd, flags)?;
                return Ok(hand_over(opened, flags));
            }
            Target::Existing(file) => return existing(caller, workdir, file, &call),
            Target::Missing(_) if !flags.contains(OFlags::CREATE) => return Err(Errno::NOENT),
            Target::Missing(name) => match create(caller, workdir, &name, &call) {
                Err(Errno::EXIST) => {}
                created => return created,
            },
        }
    }
    Err(Errno::EXIST)
}

fn create(caller: &Caller, workdir: &Workdir, name: &Name, call: &Call) -> Result<Answer> {
    caller.adopt_umask()?;
    if let Some(path) = workdir.path_of(name)? {
        workdir.announce(&WriteIntent::Write(path))?;
    }
    let flags = call.flags | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(hand_over(fs::openat(&name.folder, &*name.written, flags, call.mode)?, call.flags))
}

fn existing(caller: &Caller, workdir: &Workdir, file: Handle, call: &Call) -> Result<Answer> {
    let (flags, device) = (call.flags, file.status.st_rdev);
    let fd = match file.kind() {
        FileType::Directory if flags.contains(OFlags::TMPFILE) => {
            caller.adopt_umask()?;
            fs::openat(&file.fd, ".", flags | OFlags::CLOEXEC, call.mode)?
        }
        FileType::Directory => return Err(Errno::ISDIR),
        FileType::Symlink => return Err(Errno::LOOP),
        // The kernel lets a FIFO be written on a read-only mount, and its reader may be the host's.
        FileType::Fifo
            if flags.intersects(OFlags::RWMODE)
                && fs::fstatvfs(&file.fd)?.f_flag.contains(StatVfsMountFlags::RDONLY) =>
        {
            return Err(Errno::ROFS);
        }
        FileType::Fifo => return Fifo { file, flags }.open(),
        FileType::CharacterDevice if (fs::major(device), fs::minor(device)) == OWN_TERMINAL => {
            let number = caller.terminal()?;
            if let Some(given) = terminals::find(number) {
                given
            } else {
                let path = format!("/dev/pts/{number}");
                let terminal = caller.target(libc::AT_FDCWD, path.as_bytes(), LastLink::Keep);
                reopen(&terminal?.existing()?, flags)?
            }
        }
        FileType::CharacterDevice
            if let Some(given) = terminals::number(device).and_then(terminals::find) =>
        {
            given
        }
        FileType::RegularFile => {
            // The daemon asks for a lease on a file for an instant, which must not fail this call.
            let fd = reopen(&for_writing(workdir, file, flags)?, flags - OFlags::NONBLOCK)?;
            if flags.contains(OFlags::NONBLOCK) {
                fs::fcntl_setfl(&fd, flags)?;
            }
            fd
        }
        _ => reopen(&file, flags)?,
    };
    Ok(hand_over(fd, flags))
}

/// Gives the regular file to open with these flags. It must not be in `/proc`.
pub(super) fn for_writing(workdir: &Workdir, file: Handle, flags: OFlags) -> Result<Handle> {
    if !flags.intersects(OFlags::RWMODE | OFlags::TRUNC) {
        return Ok(file);
    }
    fs::accessat(CWD, proc_path(&file.fd), Access::WRITE_OK, AtFlags::empty())?;
    workdir.prepare(file, WriteIntent::Write)
}

impl Fifo {
    pub(super) fn open(self) -> Result<Answer> {
        match reopen(&self.file, self.flags | OFlags::NONBLOCK) {
            Err(Errno::NXIO) if !self.flags.contains(OFlags::NONBLOCK) => Ok(Answer::Wait(self)),
            opened => {
                let fd = opened?;
                fs::fcntl_setfl(&fd, self.flags)?;
                Ok(hand_over(fd, self.flags))
            }
        }
    }
}

pub(super) fn reopen(file: &Handle, flags: OFlags) -> Result<OwnedFd> {
    // Init leads a session, and would take a terminal for its own.
    let flags = (flags - OFlags::CREATE - OFlags::NOFOLLOW) | OFlags::NOCTTY | OFlags::CLOEXEC;
    fs::open(proc_path(&file.fd), flags, Mode::empty())
}

fn hand_over(fd: OwnedFd, flags: OFlags) -> Answer {
    Answer::Descriptor { fd, close_on_exec: flags.contains(OFlags::CLOEXEC) }
}
