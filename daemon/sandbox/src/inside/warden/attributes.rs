//! Changes a file's mode, owner or times for the sandbox. Landlock would let it do so anywhere.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use libc::c_long;
use rustix::fs::{self, AtFlags, CWD, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::{Errno, Result};

use super::caller::{Caller, if_writable};
use crate::inside::seccomp::SYS_FCHMODAT2;

pub(super) const CALLS: &[c_long] = &[
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    SYS_FCHMODAT2,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_utimensat,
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

/// Each has the index of the first argument that describes it.
enum Change {
    Mode(usize),
    Owner(usize),
    /// With the nanoseconds in a unit of a time's fraction, if it has one.
    Times(usize, Option<i64>),
}

pub(super) fn change(caller: &Caller, writable: &[PathBuf]) -> Result<()> {
    let (file, change) = decode(caller)?;
    let path = if_writable(&file, writable)?;
    match change {
        Change::Mode(index) => fs::chmod(path, Mode::from_raw_mode(caller.int(index) as u32)),
        Change::Owner(index) => {
            let id = |index| Some(caller.int(index) as u32).filter(|id| *id != u32::MAX);
            fs::chown(path, id(index).map(Uid::from_raw), id(index + 1).map(Gid::from_raw))
        }
        Change::Times(index, unit) => {
            fs::utimensat(CWD, path, &times(caller, index, unit)?, AtFlags::empty())
        }
    }
}

fn decode(caller: &Caller) -> Result<(OwnedFd, Change)> {
    let open = |from, index, flags: i32| {
        let path = caller.path(index)?;
        if flags & libc::AT_EMPTY_PATH != 0 && path.as_os_str().is_empty() {
            return caller.descriptor(from);
        }
        let follows = flags & libc::AT_SYMLINK_NOFOLLOW == 0;
        caller.open(from, &path, if follows { OFlags::empty() } else { OFlags::NOFOLLOW })
    };
    let first = caller.int(0);
    let at_or_itself = |flags| match caller.arguments[1] {
        0 => caller.descriptor(first),
        _ => open(first, 1, flags),
    };
    Ok(match caller.call {
        libc::SYS_fchmod => (caller.descriptor(first)?, Change::Mode(1)),
        libc::SYS_fchmodat => (open(first, 1, 0)?, Change::Mode(2)),
        SYS_FCHMODAT2 => (open(first, 1, caller.int(3))?, Change::Mode(2)),
        libc::SYS_fchown => (caller.descriptor(first)?, Change::Owner(1)),
        libc::SYS_fchownat => (open(first, 1, caller.int(4))?, Change::Owner(2)),
        libc::SYS_utimensat => (at_or_itself(caller.int(3))?, Change::Times(2, Some(1))),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chmod => (open(libc::AT_FDCWD, 0, 0)?, Change::Mode(1)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chown => (open(libc::AT_FDCWD, 0, 0)?, Change::Owner(1)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_lchown => (open(libc::AT_FDCWD, 0, libc::AT_SYMLINK_NOFOLLOW)?, Change::Owner(1)),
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
