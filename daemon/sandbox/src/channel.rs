//! The typed conversation between the daemon and init: one reply for each request, on a
//! `SOCK_SEQPACKET` socket that also carries descriptors.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Seek, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::timeout;

use crate::error::{Error, Failure};
use crate::landlock_mode::LandlockPlan;
use crate::plan::{Command, Plan, RootStep};

/// A longer message travels in a memory file, because a packet must fit the socket's buffer.
const MAX_PACKET: usize = 16 * 1024;
/// The limit on such a file.
const MAX_MESSAGE: u64 = 64 << 20;
const MAX_DESCRIPTORS: usize = 7;
/// The whole packet of a message that is in its last descriptor.
const IN_FILE: &[u8] = b"@";

/// How long init may take to answer.
const REPLY_LIMIT: Duration = Duration::from_secs(30);

/// A message from the daemon to init.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Sent first: the entries of the root's base, and whether the plan may be long in coming.
    MountBase {
        base: Vec<RootStep>,
        ahead: bool,
    },
    /// Sent next, with the four files of the sandbox's cgroup if it has one, the socket for the
    /// workdir's changes if those are announced, and the one for refused changes. The reply carries
    /// the listener, if the plan has one.
    Build {
        plan: Plan,
        nproc: Option<u64>,
    },
    /// Sent instead of both to an init without namespaces, with the same files.
    Confine(LandlockPlan),
    /// Carries standard input, output and error, and a pipe for the exit code. An input that is a
    /// terminal becomes the program's controlling terminal.
    Spawn(Command),
    /// The reply carries an unconnected TCP socket of the sandbox's network.
    Socket {
        ipv6: bool,
    },
    /// The reply carries a descriptor of this folder as the sandbox sees it.
    Open(PathBuf),
    /// The reply carries a descriptor of it.
    Namespace(Namespace),
    Pause,
    Resume,
    /// Kills every process but init. The reply comes when they are gone.
    Clear,
}

/// One of a sandbox's namespaces, which the daemon can ask a descriptor for.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Namespace {
    User,
    Mount,
}

/// A message from init to the daemon.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    /// Sent unasked by the first helper process, with init's id and pidfd.
    Forked(u32),
    Done,
    Unbuilt(Failure),
    Errno(i32),
}

/// The two ends of a socket that keeps messages apart.
pub(crate) fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub(crate) fn send(
    socket: impl AsFd,
    message: &impl Serialize,
    fds: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    if json.len() <= MAX_PACKET {
        return send_packet(socket.as_fd(), &json, fds);
    }
    let file = memory_file(&json)?;
    send_packet(socket.as_fd(), IN_FILE, &[fds, &[file.as_fd()]].concat())
}

fn memory_file(content: &[u8]) -> io::Result<OwnedFd> {
    let mut file = File::from(memfd_create("cavvy-message", MemfdFlags::CLOEXEC)?);
    file.write_all(content)?;
    file.rewind()?;
    Ok(file.into())
}

fn send_packet(socket: BorrowedFd<'_>, packet: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(io::Error::other("too many descriptors for one message"));
    }
    sendmsg(socket, &[IoSlice::new(packet)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Receives one message. A closed socket is an error.
pub(crate) fn receive<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut packet = vec![0; MAX_PACKET];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let length = recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut packet)],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    )?
    .bytes;
    packet.truncate(length);
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            fds.extend(received);
        }
    }
    if packet.is_empty() {
        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "its init has exited"));
    }
    if packet == IN_FILE {
        packet.clear();
        let file = fds.pop().ok_or_else(|| io::Error::other("a message's file is missing"))?;
        File::from(file).take(MAX_MESSAGE).read_to_end(&mut packet)?;
    }
    Ok((serde_json::from_slice(&packet)?, fds))
}

/// Waits for init's next reply, on the daemon's side.
pub(crate) async fn reply(socket: &AsyncFd<OwnedFd>) -> io::Result<(Reply, Vec<OwnedFd>)> {
    timeout(REPLY_LIMIT, socket.async_io(Interest::READABLE, |fd| receive(fd)))
        .await
        .map_err(|_| io::Error::new(io::ErrorKind::TimedOut, "its init does not answer"))?
}

pub(crate) fn interpret((reply, mut fds): (Reply, Vec<OwnedFd>)) -> Result<Option<OwnedFd>, Error> {
    match reply {
        Reply::Forked(_) | Reply::Done => Ok(fds.pop()),
        Reply::Unbuilt(failure) => Err(failure.into()),
        Reply::Errno(errno) => Err(io::Error::from_raw_os_error(errno).into()),
    }
}

pub(crate) fn expected(fd: Option<OwnedFd>) -> io::Result<OwnedFd> {
    fd.ok_or_else(|| {
        io::Error::other("a descriptor did not arrive; raise the daemon's limit on open files")
    })
}

#[cfg(test)]
mod tests {
    use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

    use super::*;

    #[test]
    fn messages_of_any_size_arrive_with_their_descriptors() {
        let (a, b) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .unwrap();
        for length in [0, MAX_PACKET - 2, MAX_PACKET - 1, 2 << 20] {
            let text = "x".repeat(length);
            send(&a, &text, &[a.as_fd(); 4]).unwrap();
            let (received, fds): (String, _) = receive(&b).unwrap();
            assert_eq!((received, fds.len()), (text, 4));
        }
        drop(a);
        assert_eq!(receive::<String>(&b).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }

    #[tokio::test(start_paused = true)]
    async fn init_has_30_seconds_to_answer() {
        let (ours, _inits) = std::os::unix::net::UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        let (socket, began) =
            (crate::sys::register(ours.into()).unwrap(), tokio::time::Instant::now());
        let error = reply(&socket).await.err().unwrap();
        assert_eq!((error.kind(), began.elapsed().as_secs()), (io::ErrorKind::TimedOut, 30));
    }
}
