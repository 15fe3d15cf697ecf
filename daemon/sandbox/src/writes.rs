//! The daemon's side of a sandbox's changes to its workdir.
//!
//! For each, the broker sends an intent and gets a verdict. Unless that is a refusal, it makes the
//! call and sends whether it succeeded.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use cavvy_files::{WriteIntent, WriteVerdict};
use rustix::io::retry_on_intr;
use rustix::net::{self, RecvFlags, SendFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::plan::WorkdirView;

/// More than two paths of the greatest length, each with a mount's part before it.
const MAX_MESSAGE: usize = 20 << 10;
/// How long a message is polled for. Waking a thread on an idle processor costs more than most answers take.
const SPIN: Duration = Duration::from_micros(150);

/// The socket on which the daemon is asked about each change to the workdir, before the broker
/// makes it.
pub struct WriteRequests(OwnedFd);

impl WriteRequests {
    /// Both ends, if there is anything to announce.
    pub(crate) fn pair(views: &[WorkdirView]) -> io::Result<Option<(Self, OwnedFd)>> {
        if views.is_empty() {
            return Ok(None);
        }
        let (ours, theirs) = crate::channel::pair()?;
        Ok(Some((Self(ours), theirs)))
    }

    /// Blocks until the sandbox is about to change something. Gives nothing once it has ended.
    pub fn next(&self) -> Option<WriteIntent> {
        receive(&self.0).ok()
    }

    /// Answers the last intent, and blocks until its call has ended. Says whether it may have succeeded.
    pub fn answer(&self, verdict: WriteVerdict) -> bool {
        send(&self.0, &verdict).is_ok()
            && !matches!(verdict, WriteVerdict::Refuse(_))
            && receive(&self.0).unwrap_or(true)
    }
}

pub(crate) fn send(socket: &OwnedFd, message: &impl Serialize) -> io::Result<()> {
    let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
    retry_on_intr(|| net::send(socket, &bytes, SendFlags::NOSIGNAL))?;
    Ok(())
}

pub(crate) fn receive<T: DeserializeOwned>(socket: &OwnedFd) -> io::Result<T> {
    let mut bytes = Vec::with_capacity(MAX_MESSAGE);
    let mut recv =
        |flags| net::recv(socket, rustix::buffer::spare_capacity(&mut bytes), flags).map(drop);
    let began = Instant::now();
    while recv(RecvFlags::DONTWAIT).is_err() {
        if began.elapsed() > SPIN {
            retry_on_intr(|| recv(RecvFlags::empty()))?;
            break;
        }
        std::thread::yield_now();
    }
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}
