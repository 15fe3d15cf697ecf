//! A sandbox's share of the host's loopback: an address of its own, and a key.
//!
//! The address lets every sandbox use the same ports. The key is the boundary: all of its sockets
//! sign their segments with it (RFC 2385), and the kernel drops a segment whose signature is wrong,
//! missing or unexpected. So they connect to one another and to nothing else, whoever holds a port.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use crate::sys;

/// A dropped attempt to connect gets no answer. With this many retries it fails within seconds.
const RETRIES: i32 = 3;

/// A sandbox's address on the host's loopback, and the key that signs its TCP segments.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Loopback {
    pub address: Ipv4Addr,
    key: [u8; 32],
}

impl Loopback {
    pub(crate) fn random() -> io::Result<Self> {
        let (mut key, mut place) = ([0; 32], [0; 3]);
        getrandom(&mut key, GetRandomFlags::empty())?;
        getrandom(&mut place, GetRandomFlags::empty())?;
        // This avoids the usual addresses at the range's start, and the broadcast at its end.
        let address = Ipv4Addr::new(127, 64 + place[0] % 128, place[1], 1 + place[2] % 254);
        Ok(Self { address, key })
    }

    /// An unbound TCP socket that has the key.
    pub(crate) fn socket(&self) -> io::Result<OwnedFd> {
        let socket =
            socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        // This is `struct tcp_md5sig`. A prefix of length 0 demands the key of every peer.
        const HAS_PREFIX: u8 = 1;
        let mut option = [0; 216];
        option[..2].copy_from_slice(&(libc::AF_INET as u16).to_ne_bytes());
        option[128] = HAS_PREFIX;
        option[130..132].copy_from_slice(&(self.key.len() as u16).to_ne_bytes());
        option[136..][..self.key.len()].copy_from_slice(&self.key);
        sys::set_tcp_option(socket.as_fd(), libc::TCP_MD5SIG_EXT, &option)?;
        sys::set_tcp_option(socket.as_fd(), libc::TCP_SYNCNT, &RETRIES.to_ne_bytes())?;
        Ok(socket)
    }
}

impl std::fmt::Debug for Loopback {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.address.fmt(formatter)
    }
}
