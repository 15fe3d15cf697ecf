//! The threads of init that carry out the calls which the filter hands over.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use super::attributes;
use super::caller::Caller;
use super::sockets::Sockets;
use crate::landlocked::Loopback;
use crate::sys;

/// A call can block, as one that connects to a busy server does. Beyond these, calls wait.
const THREADS: usize = 4;

pub(super) enum Answer {
    Done,
    /// The call returns a copy of this.
    Descriptor {
        fd: OwnedFd,
        close_on_exec: bool,
    },
    /// The kernel carries the call out, with whatever its arguments have become.
    Proceed,
}

struct Mediator {
    listener: OwnedFd,
    writable: Vec<PathBuf>,
    sockets: Sockets,
}

/// The threads end with the process.
pub(super) fn start(
    listener: OwnedFd,
    writable: Vec<PathBuf>,
    loopback: Loopback,
) -> io::Result<()> {
    let mediator = Arc::new(Mediator { listener, writable, sockets: Sockets::new(loopback) });
    for _ in 0..THREADS {
        let mediator = mediator.clone();
        std::thread::Builder::new().spawn(move || mediator.serve())?;
    }
    Ok(())
}

impl Mediator {
    fn serve(&self) {
        let listener = self.listener.as_fd();
        loop {
            // This fails if the caller was interrupted, and for the moment in which init outlives
            // the last process.
            let Ok(call) = sys::next_call(listener) else {
                std::thread::yield_now();
                continue;
            };
            let caller =
                Caller { thread: call.pid, call: call.data.nr.into(), arguments: call.data.args };
            let fail = |errno| sys::answer_call(listener, call.id, errno, false);
            // The caller may have been killed meanwhile.
            let _ = match self.perform(&caller) {
                Ok(Answer::Done) => sys::answer_call(listener, call.id, 0, false),
                Ok(Answer::Proceed) => sys::answer_call(listener, call.id, 0, true),
                Ok(Answer::Descriptor { fd, close_on_exec }) => {
                    sys::answer_call_with(listener, call.id, fd.as_fd(), close_on_exec)
                        .or_else(|error| fail(error.raw_os_error().unwrap_or(libc::EMFILE)))
                }
                Err(errno) => fail(errno.raw_os_error()),
            };
        }
    }

    fn perform(&self, caller: &Caller) -> rustix::io::Result<Answer> {
        match caller.call {
            libc::SYS_socket => self.sockets.create(caller),
            libc::SYS_bind => self.sockets.bind(caller),
            libc::SYS_listen => self.sockets.listen(caller),
            libc::SYS_connect => self.sockets.connect(caller, &self.writable),
            _ => attributes::change(caller, &self.writable).map(|()| Answer::Done),
        }
    }
}
