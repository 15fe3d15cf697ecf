//! Creates, binds and connects a sandbox's sockets.
//!
//! Init keeps a copy of each until it listens or is connected, and works on that copy. Taking one
//! from the caller when it is needed would be simpler, but Docker forbids `pidfd_getfd`.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::fs::fstat;
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::Answer;
use super::caller::{Caller, if_writable};
use crate::landlock_mode::Loopback;

/// Init does not see a socket being closed. Beyond this many, it forgets the oldest unused one.
const MAX_UNUSED: usize = 512;
/// The size of `struct sockaddr_un`.
const MAX_ADDRESS: usize = 110;

/// The broker's copies of the sandbox's sockets, in Landlock mode.
pub(in crate::inside) struct Sockets {
    loopback: Loopback,
    /// The oldest first. The lock also keeps a probe from getting in the way of a bind.
    unused: Mutex<Unused>,
}

type Unused = VecDeque<Arc<Socket>>;

struct Socket {
    fd: OwnedFd,
    identity: (u64, u64),
    is_tcp: bool,
}

impl Socket {
    /// It is 0 for a TCP socket that is not bound.
    fn port(&self) -> Option<u16> {
        Some(SocketAddrV4::try_from(net::getsockname(&self.fd).ok()?).ok()?.port())
    }
}

impl Sockets {
    pub(in crate::inside) fn new(loopback: Loopback) -> Self {
        Self { loopback, unused: Mutex::default() }
    }

    pub(super) fn create(&self, caller: &Caller) -> Result<Answer> {
        let flags = caller.int(1) & (libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
        let (family, kind, protocol) = (caller.int(0), caller.int(1) & !flags, caller.int(2));
        let fd = match (family, kind, protocol) {
            (libc::AF_INET, libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => {
                let made = self.loopback.socket();
                made.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?
            }
            (libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_SEQPACKET, 0) => {
                let kind = SocketType::from_raw(kind as u32);
                net::socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)?
            }
            (libc::AF_INET | libc::AF_UNIX, ..) => return Err(Errno::PROTONOSUPPORT),
            _ => return Err(Errno::AFNOSUPPORT),
        };
        rustix::io::ioctl_fionbio(&fd, flags & libc::SOCK_NONBLOCK != 0)?;
        let theirs = rustix::io::fcntl_dupfd_cloexec(&fd, 0)?;
        let socket = Socket { identity: identity(&fd)?, fd, is_tcp: family == libc::AF_INET };
        let mut unused = self.unused();
        unused.push_back(Arc::new(socket));
        if unused.len() > MAX_UNUSED {
            unused.pop_front();
        }
        Ok(Answer::Descriptor { fd: theirs, close_on_exec: flags & libc::SOCK_CLOEXEC != 0 })
    }

    pub(super) fn bind(&self, caller: &Caller) -> Result<Answer> {
        let socket = self.find(caller)?.ok_or(Errno::INVAL)?;
        if !socket.is_tcp {
            // Landlock judges the path, and refuses a TCP socket that has been swapped in.
            return Ok(Answer::Proceed);
        }
        let address = self.inet(caller, Errno::ADDRNOTAVAIL)?;
        let mut unused = self.unused();
        // A program that looks for a free port binds it and closes it, which init's copy outlives.
        unused.retain(|other| {
            address.port() == 0
                || Arc::ptr_eq(other, &socket)
                || other.port() != Some(address.port())
        });
        net::bind(&socket.fd, &address).map(|()| Answer::Done)
    }

    pub(super) fn listen(&self, caller: &Caller) -> Result<Answer> {
        // Some programs call this again on a socket that listens.
        let Some(socket) = self.find(caller)? else { return Ok(Answer::Done) };
        let mut unused = self.unused();
        if !socket.is_tcp {
            // An abstract name is open to every process of the host.
            SocketAddrUnix::try_from(net::getsockname(&socket.fd)?)?.path().ok_or(Errno::ACCESS)?;
        } else if socket.port() == Some(0) {
            // The kernel would choose a port on every interface.
            net::bind(&socket.fd, &SocketAddrV4::new(self.loopback.address, 0))?;
        } else if net::getsockname(&socket.fd).and_then(SocketAddrV4::try_from)?.ip()
            != &self.loopback.address
        {
            // A connection that failed has left its port behind.
            return Err(Errno::INVAL);
        }
        net::listen(&socket.fd, caller.int(1))?;
        unused.retain(|other| !Arc::ptr_eq(other, &socket));
        Ok(Answer::Done)
    }

    pub(super) fn connect(&self, caller: &Caller, writable: &[PathBuf]) -> Result<Answer> {
        let socket = self.find(caller)?.ok_or(Errno::ISCONN)?;
        let outcome = if socket.is_tcp {
            let address = self.inet(caller, Errno::NETUNREACH)?;
            self.probe(address).and_then(|()| net::connect(&socket.fd, &address))
        } else {
            let address = address(caller, libc::AF_UNIX)?;
            let path = address.split(|&byte| byte == 0).next().filter(|path| !path.is_empty());
            let file = caller.open(path.ok_or(Errno::CONNREFUSED)?)?;
            net::connect(&socket.fd, &SocketAddrUnix::new(if_writable(&file, writable)?)?)
        };
        if matches!(outcome, Ok(()) | Err(Errno::INPROGRESS)) {
            self.unused().retain(|other| !Arc::ptr_eq(other, &socket));
        }
        outcome.map(|()| Answer::Done)
    }

    /// Fails at once unless something listens on this very address. The key is what keeps other
    /// servers out of reach, but the kernel would leave the caller waiting for an answer.
    fn probe(&self, address: SocketAddrV4) -> Result<()> {
        let unused = self.unused();
        let bind = |ip| {
            let flags = SocketFlags::CLOEXEC;
            let probe = net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;
            net::sockopt::set_socket_reuseaddr(&probe, true)?;
            net::bind(&probe, &SocketAddrV4::new(ip, address.port()))
        };
        // Only a server on all addresses takes the port of the next one too.
        let next = Ipv4Addr::from_bits(address.ip().to_bits() + 1);
        let listens = bind(*address.ip()) == Err(Errno::ADDRINUSE)
            && bind(next).is_ok()
            && unused.iter().all(|other| other.port() != Some(address.port()));
        listens.then_some(()).ok_or(Errno::CONNREFUSED)
    }

    /// The sandbox's own address, for any by which a program means this machine.
    fn inet(&self, caller: &Caller, otherwise: Errno) -> Result<SocketAddrV4> {
        let [high, low, a, b, c, d, ..] = address(caller, libc::AF_INET)?[..] else {
            return Err(Errno::INVAL);
        };
        let (asked, port) = (Ipv4Addr::new(a, b, c, d), u16::from_be_bytes([high, low]));
        let is_local = asked.is_loopback() || asked.is_unspecified();
        is_local.then(|| SocketAddrV4::new(self.loopback.address, port)).ok_or(otherwise)
    }

    fn find(&self, caller: &Caller) -> Result<Option<Arc<Socket>>> {
        let wanted = identity(&caller.descriptor(caller.int(0))?)?;
        Ok(self.unused().iter().rfind(|socket| socket.identity == wanted).cloned())
    }

    fn unused(&self) -> MutexGuard<'_, Unused> {
        self.unused.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn identity(fd: &OwnedFd) -> Result<(u64, u64)> {
    fstat(fd).map(|found| (found.st_dev, found.st_ino))
}

/// The bytes of a call's address that follow its family.
fn address(caller: &Caller, family: i32) -> Result<Vec<u8>> {
    let length = usize::try_from(caller.int(2)).map_err(|_| Errno::INVAL)?;
    let bytes = caller.bytes(1, length.min(MAX_ADDRESS))?;
    Ok(bytes.strip_prefix(&(family as u16).to_ne_bytes()).ok_or(Errno::AFNOSUPPORT)?.into())
}
