//! The socket that systemd listens on for the daemon. It stays systemd's, so that clients can
//! connect while no daemon runs, and nothing here removes it or changes its mode.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use rustix::net::{SocketType, sockopt};

const REMEDY: &str = "the socket unit needs one ListenStream= with a path, and Accept=no";

/// A socket that the service manager has passed.
pub struct ActivatedSocket {
    pub(crate) listener: UnixListener,
    pub(crate) path: PathBuf,
}

impl ActivatedSocket {
    /// Call it before the process has opened a descriptor of its own.
    pub fn take() -> anyhow::Result<Option<Self>> {
        let count = sd_notify::listen_fds().context("cannot take the socket in LISTEN_FDS")?.len();
        ensure!(count <= 1, "the daemon was passed {count} sockets; {REMEDY}");
        if count == 0 {
            return Ok(None);
        }
        let socket = cavvy_sandbox::take_passed_descriptor()?;
        let wrong = || format!("the daemon cannot serve the socket that it was passed; {REMEDY}");
        let activated = recognise(socket).with_context(wrong)?;
        activated.listener.set_nonblocking(true)?;
        Ok(Some(activated))
    }
}

fn recognise(socket: OwnedFd) -> Option<ActivatedSocket> {
    let listens = sockopt::socket_type(&socket) == Ok(SocketType::STREAM)
        && sockopt::socket_acceptconn(&socket) == Ok(true);
    let listener = UnixListener::from(socket);
    let path = listener.local_addr().ok()?.as_pathname()?.to_owned();
    listens.then_some(ActivatedSocket { listener, path })
}
