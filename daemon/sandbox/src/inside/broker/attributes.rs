//! Changes a file's mode, owner, times or extended attributes for the sandbox.

use std::path::PathBuf;

use cavvy_beneath::proc_path;
use cavvy_files::WriteIntent;
use libc::c_long;
use rustix::fs::{self, AtFlags, CWD, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::{Errno, Result};

use super::caller::{Caller, if_writable};
use super::lookup::{Handle, LastLink};
use super::workdir::Workdir;
use crate::inside::seccomp::SYS_FCHMODAT2;

/// The kernel's limit on the value of an extended attribute.
const MAX_VALUE: u64 = 64 << 10;

pub(super) const CALLS: &[c_long] = &[
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    SYS_FCHMODAT2,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_utimensat,
    libc::SYS_setxattr,
    libc::SYS_lsetxattr,
    libc::SYS_fsetxattr,
    libc::SYS_removexattr,
    libc::SYS_lremovexattr,
    libc::SYS_fremovexattr,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chmod,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lchown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_utime,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_utimes,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_futimesat,
];

/// Each has the index of the first argument that describes it, unless that is always 1.
enum Change {
    Mode(usize),
    Owner(usize),
    /// With the nanoseconds in a unit of a time's fraction, if it has one.
    Times(usize, Option<i64>),
    SetExtended,
    RemoveExtended,
}

/// Without `writable`, the mounts decide what may be changed.
pub(super) fn change(
    caller: &Caller,
    workdir: &Workdir,
    writable: Option<&[PathBuf]>,
) -> Result<()> {
    let (file, change) = decode(caller)?;
    writable.map(|writable| if_writable(&file.fd, writable)).transpose()?;
    let file = workdir.prepare(file, WriteIntent::Attributes)?;
    let path = proc_path(&file.fd);
    match change {
        Change::Mode(index) => fs::chmod(path, Mode::from_raw_mode(caller.int(index) as u32)),
        Change::Owner(index) => {
            let id = |index| Some(caller.int(index) as u32).filter(|id| *id != u32::MAX);
            fs::chown(path, id(index).map(Uid::from_raw), id(index + 1).map(Gid::from_raw))
        }
        Change::Times(index, unit) => {
            fs::utimensat(CWD, path, &times(caller, index, unit)?, AtFlags::empty())
        }
        Change::SetExtended => {
            let value = match caller.arguments[3] {
                0 => Vec::new(),
                size @ 1..=MAX_VALUE => caller.bytes(2, size as usize)?,
                _ => return Err(Errno::TOOBIG),
            };
            let flags = XattrFlags::from_bits_retain(caller.int(4) as u32);
            fs::setxattr(path, caller.string(1)?, &value, flags)
        }
        Change::RemoveExtended => fs::removexattr(path, caller.string(1)?),
    }
}

fn decode(caller: &Caller) -> Result<(Handle, Change)> {
    let open = |from, index, flags: i32| {
        let follows = flags & libc::AT_SYMLINK_NOFOLLOW == 0;
        caller.file(from, index, flags, if follows { LastLink::Follow } else { LastLink::Keep })
    };
    let link = || open(libc::AT_FDCWD, 0, libc::AT_SYMLINK_NOFOLLOW);
    let first = caller.int(0);
    let itself = || caller.descriptor(first).and_then(Handle::of);
    let at_or_itself = |flags| match caller.arguments[1] {
        0 => itself(),
        _ => open(first, 1, flags),
    };
    Ok(match caller.call {
        libc::SYS_fchmod => (itself()?, Change::Mode(1)),
        libc::SYS_fchmodat => (open(first, 1, 0)?, Change::Mode(2)),
        SYS_FCHMODAT2 => (open(first, 1, caller.int(3))?, Change::Mode(2)),
        libc::SYS_fchown => (itself()?, Change::Owner(1)),
        libc::SYS_fchownat => (open(first, 1, caller.int(4))?, Change::Owner(2)),
        libc::SYS_utimensat => (at_or_itself(caller.int(3))?, Change::Times(2, Some(1))),
        libc::SYS_setxattr => (open(libc::AT_FDCWD, 0, 0)?, Change::SetExtended),
        libc::SYS_lsetxattr => (link()?, Change::SetExtended),
        libc::SYS_fsetxattr => (itself()?, Change::SetExtended),
        libc::SYS_removexattr => (open(libc::AT_FDCWD, 0, 0)?, Change::RemoveExtended),
        libc::SYS_lremovexattr => (link()?, Change::RemoveExtended),
        libc::SYS_fremovexattr => (itself()?, Change::RemoveExtended),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chmod => (open(libc::AT_FDCWD, 0, 0)?, Change::Mode(1)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chown => (open(libc::AT_FDCWD, 0, 0)?, Change::Owner(1)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_lchown => (link()?, Change::Owner(1)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_utime => (open(libc::AT_FDCWD, 0, 0)?, Change::Times(1, None)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_utimes => (open(libc::AT_FDCWD, 0, 0)?, Change::Times(1, Some(1000))),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_futimesat => (at_or_itself(0)?, Change::Times(2, Some(1000))),
        _ => return Err(Errno::NOSYS),
    })
}

fn times(caller: &Caller, index: usize, unit: Option<i64>) -> Result<Timestamps> {
    let [last_access, last_modification] = if caller.arguments[index] == 0 {
        [Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW }; 2]
    } else {
        let bytes = caller.bytes(index, if unit.is_some() { 32 } else { 16 })?;
        let words: Vec<_> = bytes.as_chunks().0.iter().copied().map(i64::from_ne_bytes).collect();
        let time = |tv_sec, part: i64| Timespec {
            tv_sec,
            tv_nsec: part.saturating_mul(unit.unwrap_or_default()),
        };
        match (unit, &words[..]) {
            (None, &[access, change]) => [time(access, 0), time(change, 0)],
            (Some(_), &[access, a, change, b]) => [time(access, a), time(change, b)],
            _ => return Err(Errno::FAULT),
        }
    };
    Ok(Timestamps { last_access, last_modification })
}
