//! Finds out who is at the other end of a TCP connection from this machine.
//!
//! A sandbox has no network but the connections that the daemon makes for it. So a connection whose
//! other end the daemon holds may be an agent's, whichever port, name or proxy led to it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use tokio::sync::Semaphore;

use crate::blocking::blocking;
use crate::request::{Reason, Refusal};

/// The kernel's list can skip a line while sockets come and go.
const ATTEMPTS: usize = 3;

/// Anyone can cause a search, and each holds a thread that the rest of the daemon needs.
static SEARCHES: Semaphore = Semaphore::const_new(2);

/// The user who has connected, unless that is on another machine.
pub async fn user(peer: SocketAddr, local: SocketAddr) -> Result<Option<u32>, Refusal> {
    let address = peer.ip().to_canonical();
    if !address.is_loopback() && address != local.ip().to_canonical() {
        return Ok(None);
    }
    let permit = SEARCHES.acquire().await;
    blocking(move || {
        let _permit = permit;
        local_user(peer, local).map(Some)
    })
    .await
}

fn local_user(peer: SocketAddr, local: SocketAddr) -> Result<u32, Refusal> {
    let refused = |message| Refusal::new(Reason::Denied, message);
    let (uid, inode) = (0..ATTEMPTS)
        .find_map(|_| find(peer, local))
        .ok_or_else(|| refused("/proc/net/tcp does not say who has connected to the console"))?;
    if is_own(inode) || find(peer, local) != Some((uid, inode)) {
        return Err(refused("a sandbox may not reach the console"));
    }
    Ok(uid)
}

/// The owner and the inode of the socket at `from` that is connected to `to`, while it is open.
fn find(from: SocketAddr, to: SocketAddr) -> Option<(u32, u64)> {
    ["/proc/self/net/tcp", "/proc/self/net/tcp6"].into_iter().find_map(|table| {
        BufReader::new(File::open(table).ok()?).lines().map_while(Result::ok).find_map(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            let is_at = |at: usize, wanted: SocketAddr| {
                let found = fields.get(at).and_then(|field| address(field));
                found == Some((wanted.ip().to_canonical(), wanted.port()))
            };
            let (uid, inode) = (fields.get(7)?.parse().ok()?, fields.get(9)?.parse().ok()?);
            (inode != 0 && is_at(1, from) && is_at(2, to)).then_some((uid, inode))
        })
    })
}

/// The kernel prints an address as 32-bit numbers in the machine's byte order.
fn address(field: &str) -> Option<(IpAddr, u16)> {
    let (words, port) = field.split_once(':')?;
    let word = |at| Some(u32::from_str_radix(words.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..words.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let address = <[u8; 4]>::try_from(&*bytes).map(IpAddr::from);
    let address = address.or_else(|_| <[u8; 16]>::try_from(&*bytes).map(IpAddr::from)).ok()?;
    Some((address.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

/// Whether this process may hold the socket.
fn is_own(inode: u64) -> bool {
    let name = format!("socket:[{inode}]");
    let Ok(open) = fs::read_dir("/proc/self/fd") else { return true };
    open.flatten().any(|entry| fs::read_link(entry.path()).is_ok_and(|it| it == Path::new(&name)))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[tokio::test]
    async fn only_another_process_s_open_socket_has_a_user() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let local = listener.local_addr().unwrap();
        let client = TcpStream::connect(local).unwrap();
        let (_accepted, peer) = listener.accept().unwrap();
        assert!(user(peer, local).await.unwrap_err().message.contains("sandbox"));

        let mut cat = std::process::Command::new("cat");
        let mut holder = cat.stdin(std::os::fd::OwnedFd::from(client)).spawn().unwrap();
        drop(cat);
        assert_eq!(user(peer, local).await.unwrap(), Some(rustix::process::geteuid().as_raw()));
        holder.kill().unwrap();
        holder.wait().unwrap();
        assert_eq!(user("192.0.2.1:1".parse().unwrap(), local).await.unwrap(), None);
        assert!(user("127.0.0.1:1".parse().unwrap(), local).await.is_err());
    }

    #[test]
    #[cfg(target_endian = "little")]
    fn an_address_is_read_in_either_family() {
        let read = |field| address(field).map(|it| SocketAddr::from(it).to_string());
        assert_eq!(read("00000000000000000000000001000000:1F90").unwrap(), "[::1]:8080");
        assert_eq!(read("0000000000000000FFFF00000100007F:0050").unwrap(), "127.0.0.1:80");
    }
}
