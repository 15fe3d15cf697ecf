//! Finds the daemon's socket, and checks who listens there on every connection.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use hyper_util::rt::TokioIo;
use rustix::event::{PollFd, PollFlags, Timespec};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep};
use tonic::transport::{Channel, Endpoint};

use crate::v1::cavvy_client::CavvyClient;
use crate::{Client, Error, launch};

/// How long to wait for room in the backlog of a busy daemon.
const BACKLOG_LIMIT: Duration = Duration::from_secs(10);
const BACKLOG_POLL: Duration = Duration::from_millis(2);
/// A daemon that is silent for this long during a call is pinged. If it then stays silent for
/// as long again, the connection counts as broken.
const SILENCE_LIMIT: Duration = Duration::from_secs(30);

/// Says how to reach the daemon. [`Client::connect`] serves where the defaults do.
#[derive(Debug, Clone)]
#[must_use]
pub struct Connector {
    socket: Option<PathBuf>,
    may_start: bool,
}

impl Default for Connector {
    fn default() -> Self {
        Self::new()
    }
}

impl Connector {
    /// Uses `CAVVY_SOCKET` if it is set. Otherwise it uses the user's default socket, and starts
    /// a daemon if none answers there.
    pub fn new() -> Self {
        let socket = std::env::var_os("CAVVY_SOCKET").filter(|path| !path.is_empty());
        Self { socket: socket.map(PathBuf::from), may_start: true }
    }

    /// Uses this socket. No daemon is started for it.
    pub fn socket(self, path: impl Into<PathBuf>) -> Self {
        Self { socket: Some(path.into()), ..self }
    }

    /// Fails with [`Error::NoDaemon`] instead of starting one.
    pub fn never_start(self) -> Self {
        Self { may_start: false, ..self }
    }

    /// Connects, and checks that the daemon runs as this user or as root.
    pub async fn connect(self) -> Result<Client, Error> {
        let may_start = self.may_start && self.socket.is_none();
        let socket = self.socket.or_else(cavvy_proto::paths::default_socket).ok_or_else(|| {
            Error::Invalid(
                "cannot tell where the daemon's socket is; set HOME, XDG_RUNTIME_DIR or CAVVY_SOCKET"
                    .into(),
            )
        })?;
        let dialer = Dialer { socket, may_start, spare: Mutex::new(None) };
        dialer.reach().await?;
        Ok(Client::new(Arc::new(dialer)))
    }
}

/// Makes the connections of one client.
#[derive(Debug)]
pub(crate) struct Dialer {
    socket: PathBuf,
    may_start: bool,
    /// The connection that showed that the daemon answers. The next channel to dial takes it.
    spare: Mutex<Option<UnixStream>>,
}

impl Dialer {
    /// Makes sure that a daemon answers, starting one where that is allowed.
    pub(crate) async fn reach(&self) -> Result<(), Error> {
        let stream = match dial(&self.socket).await {
            Err(Error::NoDaemon { .. }) if self.may_start => launch::start(&self.socket).await?,
            other => other?,
        };
        *self.spare.lock().unwrap_or_else(PoisonError::into_inner) = Some(stream);
        Ok(())
    }

    pub(crate) async fn stream(&self) -> Result<UnixStream, Error> {
        let spare = self.spare.lock().unwrap_or_else(PoisonError::into_inner).take();
        match spare.filter(is_open) {
            Some(stream) => Ok(stream),
            None => dial(&self.socket).await,
        }
    }

    /// A channel with a connection of its own, made on first use and again after a break.
    pub(crate) fn channel(self: &Arc<Self>) -> CavvyClient<Channel> {
        let dialer = Arc::clone(self);
        let connector = tower::service_fn(move |_| {
            let dialer = Arc::clone(&dialer);
            async move { dialer.stream().await.map(TokioIo::new) }
        });
        let endpoint = Endpoint::from_static("http://localhost")
            .http2_keep_alive_interval(SILENCE_LIMIT)
            .keep_alive_timeout(SILENCE_LIMIT);
        CavvyClient::new(endpoint.connect_with_connector_lazy(connector))
    }
}

/// Connects to a socket whose server is this user or root.
pub(crate) async fn dial(socket: &Path) -> Result<UnixStream, Error> {
    let unreachable = |cause: io::Error| match cause.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            Error::NoDaemon { socket: socket.to_owned() }
        }
        _ => Error::Unreachable { socket: socket.to_owned(), cause },
    };
    let deadline = Instant::now() + BACKLOG_LIMIT;
    let stream = loop {
        match UnixStream::connect(socket).await {
            Err(error) if error.kind() == ErrorKind::WouldBlock && Instant::now() < deadline => {
                sleep(BACKLOG_POLL).await;
            }
            other => break other.map_err(unreachable)?,
        }
    };
    let uid = stream.peer_cred().map_err(unreachable)?.uid();
    if uid != 0 && uid != rustix::process::geteuid().as_raw() {
        return Err(Error::ForeignServer { socket: socket.to_owned(), uid });
    }
    Ok(stream)
}

fn is_open(stream: &UnixStream) -> bool {
    let mut hangup = [PollFd::new(stream, PollFlags::RDHUP)];
    rustix::event::poll(&mut hangup, Some(&Timespec::default())) == Ok(0)
}

#[cfg(test)]
mod tests {
    use tokio::net::UnixListener;

    use super::*;

    #[tokio::test]
    async fn an_explicit_socket_is_used_only_while_something_listens() {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("cavvy.sock");
        let connect = || Connector::new().socket(&socket).connect();
        assert!(matches!(connect().await, Err(Error::NoDaemon { .. })));
        let listener = UnixListener::bind(&socket).unwrap();
        connect().await.unwrap();
        drop(listener);
        assert!(matches!(connect().await, Err(Error::NoDaemon { .. })));
        assert!(!folder.path().join("start.lock").exists());
    }

    #[tokio::test]
    async fn a_spare_connection_is_dropped_once_its_daemon_has_gone() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        assert!(is_open(&ours));
        drop(theirs);
        assert!(!is_open(&ours));
    }
}
