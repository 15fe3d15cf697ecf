//! Pauses a sandbox with the cgroup freezer. A frozen process cannot thaw itself, whereas a stopped
//! one may have set a timer that sends it `SIGCONT`.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::process::Command;

use rustix::io::Errno;

use super::processes;
use crate::sys;

/// The open control files of the cgroup that holds every process that init starts.
pub(super) struct Freezer {
    /// Whoever writes 0 to one of these moves there.
    outside: File,
    inside: File,
    freeze: File,
    events: File,
    state: State,
}

#[derive(PartialEq)]
enum State {
    /// Init is still in the cgroup.
    New,
    Frozen,
    Thawed,
}

impl Freezer {
    /// Takes the files that came with the plan, which a sandbox without a cgroup lacks.
    pub(super) fn of(fds: Vec<OwnedFd>) -> Option<Self> {
        let [outside, inside, freeze, events] = <[OwnedFd; 4]>::try_from(fds).ok()?.map(File::from);
        Some(Self { outside, inside, freeze, events, state: State::New })
    }

    /// Makes sure that the command's process is in the cgroup before it executes.
    pub(super) fn admit(&self, command: &mut Command) -> io::Result<()> {
        match self.state {
            State::New => {}
            // Init waits for that `exec`, and would wait for ever.
            State::Frozen => return Err(Errno::BUSY.into()),
            State::Thawed => sys::write_before_exec(command, self.inside.try_clone()?.into(), b"0"),
        }
        Ok(())
    }

    /// Returns once no thread can run.
    pub(super) fn freeze(&mut self) -> io::Result<()> {
        if self.state == State::New {
            self.outside.write_all_at(b"0", 0)?;
        }
        self.state = State::Frozen;
        self.freeze.write_all_at(b"1", 0)?;
        processes::until(|| {
            let mut events = [0; 256];
            let length = self.events.read_at(&mut events, 0)?;
            Ok(events[..length].split(|&byte| byte == b'\n').any(|line| line == b"frozen 1"))
        })
    }

    pub(super) fn thaw(&mut self) -> io::Result<()> {
        if self.state == State::Frozen {
            self.freeze.write_all_at(b"0", 0)?;
            self.state = State::Thawed;
        }
        Ok(())
    }
}
