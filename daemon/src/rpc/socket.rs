//! The daemon's Unix socket.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::Stream;
use tokio::net::{UnixListener, UnixSocket, UnixStream};

const BACKLOG: u32 = 1024;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// The right to a socket's path. Dropping it removes the socket.
pub struct Claim {
    path: PathBuf,
    _lock: File,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

pub fn bind(path: &Path) -> anyhow::Result<(UnixListener, Claim)> {
    let shown = path.display();
    let lock = path
        .parent()
        .map_or(Ok(()), crate::state::private_folder)
        .and_then(|()| File::options().append(true).create(true).open(lock_path(path)))
        .with_context(|| format!("cannot create the socket {shown}"))?;
    if lock.try_lock().is_err() {
        bail!(
            "another cavvyd is listening at {shown}; stop it with `cavvy shutdown`, or give this one its own --socket"
        );
    }
    match path.symlink_metadata() {
        Ok(found) if !found.file_type().is_socket() => {
            bail!("{shown} exists and is not a socket; name another --socket")
        }
        Ok(_) if std::os::unix::net::UnixStream::connect(path).is_ok() => {
            bail!("another program is listening at {shown}; name another --socket")
        }
        Ok(_) => std::fs::remove_file(path)
            .with_context(|| format!("cannot remove the old socket {shown}"))?,
        Err(_) => {}
    }
    let listen = || -> io::Result<_> {
        let socket = UnixSocket::new_stream()?;
        socket.bind(path)?;
        // No one can connect before `listen`, so the wider mode is never of use.
        std::fs::set_permissions(path, Permissions::from_mode(0o600))?;
        socket.listen(BACKLOG)
    };
    let listener = listen().with_context(|| {
        format!("cannot listen at {shown} (a socket's path may have 107 bytes)")
    })?;
    Ok((listener, Claim { path: path.into(), _lock: lock }))
}

fn lock_path(socket: &Path) -> PathBuf {
    socket.with_added_extension("lock")
}

/// The accepted connections. Out of descriptors, it waits instead of spinning or giving up.
pub(super) fn connections(listener: UnixListener) -> impl Stream<Item = io::Result<UnixStream>> {
    futures_util::stream::unfold(listener, |listener| async {
        loop {
            match listener.accept().await {
                Ok((connection, _)) => return Some((Ok(connection), listener)),
                Err(error) => tracing::warn!("cannot accept a client: {error}"),
            }
            tokio::time::sleep(ACCEPT_BACKOFF).await;
        }
    })
}
