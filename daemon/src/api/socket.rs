//! The daemon's sockets, and who may use the Unix one.

use std::fs::{File, Permissions};
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::task::{self, Poll};
use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::Stream;
use nix::unistd::{Gid, Group};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpSocket, UnixListener, UnixSocket, UnixStream};
use tonic::transport::server::Connected;

use super::access::{Identity, Principal, Role};
use super::authorize::Authenticated;
use crate::request::{Reason, Refusal};

const BACKLOG: u32 = 1024;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// The lock that makes this daemon the only one at a socket's path. Dropping it removes the socket.
pub struct SocketLock {
    path: PathBuf,
    /// A socket unit that is started later puts its own socket at the path.
    inode: Option<u64>,
    _lock: File,
}

impl Drop for SocketLock {
    fn drop(&mut self) {
        if inode(&self.path) == self.inode {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

fn inode(path: &Path) -> Option<u64> {
    Some(path.symlink_metadata().ok()?.ino())
}

pub fn bind(path: &Path, group: Option<Gid>) -> anyhow::Result<(UnixListener, SocketLock)> {
    let shown = path.display();
    let lock_path = path.with_added_extension("lock");
    let new_folder = path.parent().filter(|folder| !folder.exists());
    let lock = path
        .parent()
        .map_or(Ok(()), crate::state::private_folder)
        .and_then(|()| File::options().append(true).create(true).open(&lock_path))
        .with_context(|| format!("cannot create the socket {shown}"))?;
    if lock.try_lock().is_err() {
        bail!(
            "another cavvyd is listening at {shown}; stop it with `cavvy shutdown`, or give this one its own --socket"
        );
    }
    let (address, _folder) = cavvy_proto::paths::socket_address(path)
        .with_context(|| format!("cannot create the socket {shown}"))?;
    match path.symlink_metadata() {
        Ok(found) if !found.file_type().is_socket() => {
            bail!("{shown} exists and is not a socket; name another --socket")
        }
        Ok(_) if std::os::unix::net::UnixStream::connect(&address).is_ok() => {
            bail!("another program is listening at {shown}; name another --socket")
        }
        Ok(_) => std::fs::remove_file(path)
            .with_context(|| format!("cannot remove the old socket {shown}"))?,
        Err(_) => {}
    }
    let listen = || -> io::Result<_> {
        let socket = UnixSocket::new_stream()?;
        socket.bind(&address)?;
        // No one can connect before `listen`, so the wider mode that `bind` gave cannot be used.
        std::fs::set_permissions(path, Permissions::from_mode(0o600))?;
        socket.listen(BACKLOG)
    };
    let listener = listen().with_context(|| {
        format!("cannot listen at {shown} (a socket's own name may have 80 bytes)")
    })?;
    let socket_lock = SocketLock { path: path.into(), inode: inode(path), _lock: lock };
    if let Some(group) = group {
        share(path, group, 0o660)?;
        new_folder.map(|folder| share(folder, group, 0o710)).transpose()?;
        let is_closed = |folder: &&Path| {
            let open = |gid| if gid == group.as_raw() { 0o010 } else { 0o001 };
            folder.metadata().is_ok_and(|found| found.mode() & open(found.gid()) == 0)
        };
        if let Some(folder) = path.ancestors().skip(1).find(is_closed) {
            let folder = folder.display();
            tracing::warn!("`socket_group` cannot enter {folder}; name a --socket elsewhere");
        }
    }
    Ok((listener, socket_lock))
}

/// Finds a group by its name or its number. It may block.
pub(super) fn group(name: &str) -> anyhow::Result<Gid> {
    let found = Group::from_name(name).with_context(|| format!("cannot look up {name:?}"))?;
    found.map(|group| group.gid).or(name.parse().ok().map(Gid::from_raw)).with_context(|| {
        format!("`socket_group` names {name:?}, which is no group; create it with groupadd")
    })
}

/// Gives a group access to a file that only its owner could use.
fn share(path: &Path, group: Gid, mode: u32) -> anyhow::Result<()> {
    std::os::unix::fs::lchown(path, None, Some(group.as_raw()))
        .and_then(|()| std::fs::set_permissions(path, Permissions::from_mode(mode)))
        .with_context(|| {
            format!("cannot give {} to `socket_group`; is this user a member?", path.display())
        })
}

pub(super) fn bind_tcp(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().with_context(|| format!("cannot listen at {address}"))
}

/// Accepts a client. After an error, such as a lack of descriptors, it pauses and tries again.
pub(super) async fn accept_with_retry<T, F: Future<Output = io::Result<T>>>(
    accept: impl Fn() -> F,
) -> T {
    loop {
        match accept().await {
            Ok(accepted) => return accepted,
            Err(error) => tracing::warn!("cannot accept a client: {error}"),
        }
        tokio::time::sleep(ACCEPT_BACKOFF).await;
    }
}

pub(super) fn connections(
    listener: UnixListener,
    group: Option<Gid>,
) -> impl Stream<Item = io::Result<Connection>> {
    futures_util::stream::unfold(listener, move |listener| async move {
        let (stream, _) = accept_with_retry(|| listener.accept()).await;
        let peer = Peer(identify(&stream, group));
        Some((Ok(Connection { stream, peer }), listener))
    })
}

/// Checks the peer's user and groups. The socket's mode does that too, but it can be changed, and
/// does not apply to root.
fn identify(stream: &UnixStream, group: Option<Gid>) -> Result<Authenticated, Refusal> {
    let is_member = |gid| {
        group.map(Gid::as_raw).is_some_and(|group| {
            gid == group
                || cavvy_sandbox::peer_groups(stream.as_fd()).is_ok_and(|all| all.contains(&group))
        })
    };
    let (role, uid) = match stream.peer_cred() {
        Ok(peer) if peer.uid() == rustix::process::geteuid().as_raw() => (Role::Owner, peer.uid()),
        Ok(peer) if is_member(peer.gid()) => (Role::Member, peer.uid()),
        peer => {
            let message = match group {
                None => "this daemon serves only the user who started it; start your own".into(),
                Some(group) => format!(
                    "this daemon serves only its own user and the group {group}; join that group \
                     and log in again, or start your own"
                ),
            };
            let caller =
                peer.map(|peer| (super::audit::CALLER.into(), format!("uid:{}", peer.uid())));
            let metadata = caller.into_iter().collect();
            return Err(Refusal { metadata, ..Refusal::new(Reason::NotOwner, message) });
        }
    };
    Ok(Authenticated { principal: Principal::new(role, Identity::User(uid)), lease: None })
}

/// Who sent a request that came through one of [`connections`].
pub(super) fn peer_of(extensions: &tonic::Extensions) -> Result<Authenticated, Refusal> {
    extensions.get::<Peer>().expect("tonic adds a connection's peer to its requests").0.clone()
}

/// The outcome of authenticating a Unix socket's peer.
#[derive(Clone)]
pub(super) struct Peer(Result<Authenticated, Refusal>);

/// An accepted connection to the Unix socket.
pub(super) struct Connection {
    stream: UnixStream,
    peer: Peer,
}

impl Connected for Connection {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}

type Progress<T> = Poll<io::Result<T>>;

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut task::Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Progress<()> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut task::Context<'_>,
        bytes: &[u8],
    ) -> Progress<usize> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut task::Context<'_>,
        pieces: &[io::IoSlice<'_>],
    ) -> Progress<usize> {
        Pin::new(&mut self.stream).poll_write_vectored(context, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Progress<()> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Progress<()> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
