//! Wakes the thread that feeds a recording.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;

use crate::watcher::Watcher;

/// An eventfd on which one thread sleeps.
pub struct Waker(OwnedFd);

impl Waker {
    pub fn new() -> std::io::Result<Waker> {
        Ok(Waker(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn wake(&self) {
        // It fails only when the counter is full, and then the tracker wakes anyway.
        _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    pub fn reset(&self) {
        _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    /// Sleeps until it is woken, the watcher has an event, or the time has come.
    pub fn wait(&self, watcher: Option<&Watcher>, until: Option<Instant>) -> Result<(), Errno> {
        let watcher = watcher.filter(|watcher| !watcher.has_overflowed());
        let descriptors = [Some(self.0.as_fd()), watcher.map(Watcher::descriptor)];
        let mut waits: Vec<_> = descriptors
            .into_iter()
            .flatten()
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        let timeout = until.and_then(|until| {
            Timespec::try_from(until.saturating_duration_since(Instant::now())).ok()
        });
        match poll(&mut waits, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(errno),
        }
    }
}
