//! The terminals that the daemon has given to a sandbox without namespaces. They are the host's, so
//! Landlock lets no path lead to them, and the broker answers an `open` of one with a copy.

use std::os::fd::OwnedFd;
use std::sync::{Mutex, PoisonError};

use rustix::fs::{fstat, major, minor};
use rustix::termios::isatty;

/// The major device number of the first 256 pseudo-terminals.
const FIRST_MAJOR: u32 = 136;

static GIVEN: Mutex<Vec<OwnedFd>> = Mutex::new(Vec::new());

/// Keeps a new program's input, if that is a terminal.
pub(super) fn remember(input: OwnedFd) {
    let mut given = GIVEN.lock().unwrap_or_else(PoisonError::into_inner);
    given.push(input);
    // One that has been hung up no longer counts as a terminal.
    given.retain(|fd| isatty(fd));
}

/// A copy of the descriptor of `/dev/pts/NUMBER`.
pub(super) fn find(number: u32) -> Option<OwnedFd> {
    let given = GIVEN.lock().unwrap_or_else(PoisonError::into_inner);
    let is_it = |fd: &&OwnedFd| fstat(fd).is_ok_and(|it| self::number(it.st_rdev) == Some(number));
    given.iter().find(is_it)?.try_clone().ok()
}

/// A pseudo-terminal's name in `/dev/pts`.
pub(super) fn number(device: u64) -> Option<u32> {
    Some(major(device).checked_sub(FIRST_MAJOR)? * 256 + minor(device))
}
