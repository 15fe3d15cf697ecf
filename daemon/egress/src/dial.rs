//! Looks names up and makes connections, each within a limit.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::host::{Host, LOOPBACK, Target};

/// The limit on a look-up, on making a connection and on an upstream proxy's answer.
const STEP_LIMIT: Duration = Duration::from_secs(30);
/// How long an address has to itself before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 16;
/// A look-up holds a thread, which the rest of the daemon needs, and cannot be cancelled. Further
/// ones wait.
static LOOKUPS: Semaphore = Semaphore::const_new(64);

/// How many look-ups one sandbox may have running, so that slow names hold up no other.
const SHARE: usize = 8;

/// One sandbox's part of the look-ups.
pub(crate) fn share() -> Arc<Semaphore> {
    Arc::new(Semaphore::new(SHARE))
}

pub(crate) async fn limited<T>(step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(STEP_LIMIT, step).await.map_err(|_| io::ErrorKind::TimedOut)?
}

/// `share` is the sandbox's part of the look-ups, for a name that it chose.
pub(crate) async fn resolve(
    target: &Target,
    share: Option<Arc<Semaphore>>,
) -> io::Result<Vec<SocketAddr>> {
    let port = target.port;
    let name = match &target.host {
        Host::Address(address) => return Ok(vec![(*address, port).into()]),
        host if host.is_this_machine() => return Ok(LOOPBACK.map(|ip| (ip, port).into()).into()),
        Host::Name(name) => name.clone(),
    };
    look_up(share, move || std::net::ToSocketAddrs::to_socket_addrs(&(name, port))).await
}

async fn look_up(
    share: Option<Arc<Semaphore>>,
    find: impl FnOnce() -> io::Result<std::vec::IntoIter<SocketAddr>> + Send + 'static,
) -> io::Result<Vec<SocketAddr>> {
    limited(async {
        let share = match share {
            Some(share) => Some(share.acquire_owned().await.map_err(io::Error::other)?),
            None => None,
        };
        let thread = LOOKUPS.acquire().await.map_err(io::Error::other)?;
        let found = tokio::task::spawn_blocking(move || {
            let _held = (thread, share);
            find()
        });
        Ok(found.await??.take(MAX_ADDRESSES).collect())
    })
    .await
}

/// Connects to whichever address answers first, with the earlier ones preferred.
pub(crate) async fn connect(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let (mut waiting, mut trying) = (addresses.iter(), FuturesUnordered::new());
    let mut first_error = None;
    limited(async {
        loop {
            trying.extend(waiting.next().map(|&address| TcpStream::connect(address)));
            tokio::select! {
                outcome = trying.next() => match outcome {
                    Some(Ok(stream)) => return stream.set_nodelay(true).map(|()| stream),
                    Some(Err(error)) => first_error = first_error.take().or(Some(error)),
                    None => return Err(first_error.take().unwrap_or(io::Error::other("it has no address"))),
                },
                () = sleep(HEAD_START), if waiting.len() > 0 => {}
            }
        }
    })
    .await
}

/// Connects to a target that the user chose, and that no rule has to be asked about.
pub(crate) async fn trusted(target: &Target) -> io::Result<TcpStream> {
    connect(&resolve(target, None).await?).await
}

#[cfg(test)]
mod tests {
    use super::*;

    use std::sync::mpsc::sync_channel;

    use futures_util::FutureExt;
    use tokio::task::unconstrained;
    use tokio::time::Instant;

    fn addresses(count: u16) -> io::Result<std::vec::IntoIter<SocketAddr>> {
        Ok(Vec::from_iter((0..count).map(|port| (LOOPBACK[0], port).into())).into_iter())
    }

    /// Starts look-ups that last until they are let go, and says how many got a thread at once.
    async fn running(shares: Vec<Arc<Semaphore>>) -> usize {
        let (free, mut begun) = (LOOKUPS.available_permits(), Vec::new());
        for share in shares {
            let (release, released) = sync_channel::<()>(0);
            let find = move || released.recv().map_or_else(|_| addresses(1), |()| addresses(0));
            let mut found = Box::pin(unconstrained(look_up(Some(share), find)));
            assert!((&mut found).now_or_never().is_none());
            begun.push((release, found));
        }
        let running = free - LOOKUPS.available_permits();
        for (release, found) in begun {
            drop(release);
            assert_eq!(found.await.unwrap().len(), 1);
        }
        running
    }

    /// The daemon's places are one static, so no other test may look a name up.
    #[tokio::test]
    async fn look_ups_are_limited_in_number_and_in_their_addresses() {
        for past in [0, 1] {
            assert_eq!(running(vec![share(); 8 + past]).await, 8);
            assert_eq!(running((0..64 + past).map(|_| share()).collect()).await, 64);
            let found = look_up(None, move || addresses(16 + past as u16)).await;
            assert_eq!(found.unwrap().len(), 16);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_step_may_take_30_seconds() {
        for (millis, in_time) in [(29_999, true), (30_001, false)] {
            let step = sleep(Duration::from_millis(millis)).map(Ok);
            assert_eq!(limited(step).await.is_ok(), in_time);
        }
        let (began, taken) = (Instant::now(), Arc::new(Semaphore::new(0)));
        let error = look_up(Some(taken), || addresses(1)).await.unwrap_err();
        assert_eq!((error.kind(), began.elapsed().as_secs()), (io::ErrorKind::TimedOut, 30));
    }
}
