//! Finds the daemon's socket, and checks who listens there on every connection.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use hyper_util::rt::TokioIo;
use rustix::event::{PollFd, PollFlags, Timespec};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::{Instant, sleep};
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};

use crate::remote::{Credentials, Server, variable};
use crate::v1::cavvy_client::CavvyClient;
use crate::{Client, Error, launch};

/// How long to wait for room in the backlog of a busy daemon.
const BACKLOG_LIMIT: Duration = Duration::from_secs(10);
const BACKLOG_POLL: Duration = Duration::from_millis(2);
/// A daemon that is silent for this long during a call is pinged. If it then stays silent for
/// as long again, the connection counts as broken.
const SILENCE_LIMIT: Duration = Duration::from_secs(30);
/// A server drops a connection that stays without a call, so a spare one is used only this soon.
const SPARE_LIMIT: Duration = Duration::from_millis(500);

/// The generated gRPC client, on a connection that [`Connector`] has made.
pub type Api = CavvyClient<Transport>;

pub(crate) type Transport = InterceptedService<Channel, Authorization>;

/// Adds the token, if there is one, to each call.
#[derive(Debug, Clone)]
pub struct Authorization(Option<AsciiMetadataValue>);

impl Interceptor for Authorization {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(value) = &self.0 {
            request.metadata_mut().insert("authorization", value.clone());
        }
        Ok(request)
    }
}

/// Says how to reach the daemon. [`Client::connect`] serves where the defaults do.
#[derive(Debug, Clone)]
#[must_use]
pub struct Connector {
    server: Option<String>,
    credentials: Option<Credentials>,
    socket: Option<PathBuf>,
    may_start: bool,
}

impl Default for Connector {
    fn default() -> Self {
        Self::new()
    }
}

impl Connector {
    /// Uses `CAVVY_SERVER` if it is set, or else `CAVVY_SOCKET`. With neither it uses the user's
    /// default socket. If no daemon answers there, a member of the system daemon's group who has
    /// no configuration of their own gets that daemon, and anyone else gets a new one.
    pub fn new() -> Self {
        Self {
            server: variable("CAVVY_SERVER").map(|url| url.to_string_lossy().into()),
            credentials: None,
            socket: variable("CAVVY_SOCKET").map(PathBuf::from),
            may_start: true,
        }
    }

    /// Uses this socket. No daemon is started for it.
    pub fn socket(self, path: impl Into<PathBuf>) -> Self {
        Self { socket: Some(path.into()), server: None, ..self }
    }

    /// Uses the daemon at `https://HOST:PORT`. Workdirs and mounts are then its machine's paths.
    /// Of this process's environment it gets only the locale, and the variables that a call names.
    pub fn server(self, url: impl Into<String>) -> Self {
        Self { server: Some(url.into()), ..self }
    }

    /// Uses these with a server, instead of [`Credentials::from_env`].
    pub fn credentials(self, credentials: Credentials) -> Self {
        Self { credentials: Some(credentials), ..self }
    }

    /// Whether it leads to a server, and not to a socket.
    pub fn is_remote(&self) -> bool {
        self.server.is_some()
    }

    /// Fails with [`Error::NoDaemon`] instead of starting one.
    pub fn never_start(self) -> Self {
        Self { may_start: false, ..self }
    }

    /// Connects, and checks a server's certificate, or that a local daemon runs as this user or
    /// as root or is the system's.
    pub async fn connect(self) -> Result<Client, Error> {
        let target = match self.server {
            Some(url) => {
                let credentials = self.credentials.unwrap_or_else(Credentials::from_env);
                Target::Remote(Server::new(&url, &credentials)?)
            }
            None => {
                let system = match self.socket {
                    Some(_) => None,
                    None => crate::system::in_place_of_own().await,
                };
                let socket = self.socket.or(system);
                let may_start = self.may_start && socket.is_none();
                let unknown = "cannot tell where the daemon's socket is; set HOME, \
                               XDG_RUNTIME_DIR or CAVVY_SOCKET";
                let socket = socket.or_else(cavvy_proto::paths::default_socket);
                Target::Local { socket: socket.ok_or(Error::Invalid(unknown.into()))?, may_start }
            }
        };
        let dialer = Dialer { target, spare: Mutex::new(None) };
        dialer.reach().await?;
        Ok(Client::new(Arc::new(dialer)))
    }
}

/// Makes the connections of one client.
#[derive(Debug)]
pub(crate) struct Dialer {
    target: Target,
    /// The connection that showed that the daemon answers. The next channel to dial takes it.
    spare: Mutex<Option<(Stream, Instant)>>,
}

#[derive(Debug)]
enum Target {
    Local { socket: PathBuf, may_start: bool },
    Remote(Server),
}

type Stream = Either<UnixStream, Box<TlsStream<TcpStream>>>;

impl Dialer {
    pub(crate) fn is_remote(&self) -> bool {
        matches!(self.target, Target::Remote(_))
    }

    pub(crate) fn socket(&self) -> Option<&Path> {
        match &self.target {
            Target::Local { socket, .. } => Some(socket),
            Target::Remote(_) => None,
        }
    }

    /// Makes sure that a daemon answers, starting one where that is allowed.
    pub(crate) async fn reach(&self) -> Result<(), Error> {
        let stream = match (self.dial().await, &self.target) {
            (Err(Error::NoDaemon { .. }), Target::Local { socket, may_start: true }) => {
                Either::Left(launch::start(socket).await?)
            }
            (other, _) => other?,
        };
        *self.spare.lock().unwrap_or_else(PoisonError::into_inner) = Some((stream, Instant::now()));
        Ok(())
    }

    async fn dial(&self) -> Result<Stream, Error> {
        Ok(match &self.target {
            Target::Local { socket, .. } => Either::Left(dial(socket).await?),
            Target::Remote(server) => Either::Right(Box::pin(server.dial()).await?.into()),
        })
    }

    async fn stream(&self) -> Result<Stream, Error> {
        let spare = self.spare.lock().unwrap_or_else(PoisonError::into_inner).take();
        match spare {
            Some((Either::Left(stream), _)) if is_open(&stream) => Ok(Either::Left(stream)),
            Some((stream @ Either::Right(_), made)) if made.elapsed() < SPARE_LIMIT => Ok(stream),
            _ => self.dial().await,
        }
    }

    /// The process that made the socket, if it is on this machine.
    pub(crate) async fn pid(&self) -> Result<Option<i32>, Error> {
        Ok(match self.stream().await? {
            Either::Left(stream) => stream.peer_cred().ok().and_then(|peer| peer.pid()),
            Either::Right(_) => None,
        })
    }

    /// A channel with a connection of its own, made on first use and again after a break.
    pub(crate) fn channel(self: &Arc<Self>) -> Api {
        CavvyClient::new(self.transport())
    }

    pub(crate) fn transport(self: &Arc<Self>) -> Transport {
        let dialer = Arc::clone(self);
        let connector = tower::service_fn(move |_| {
            let dialer = Arc::clone(&dialer);
            async move { dialer.stream().await.map(TokioIo::new) }
        });
        let mut endpoint = Endpoint::from_static("http://localhost")
            .http2_keep_alive_interval(SILENCE_LIMIT)
            .keep_alive_timeout(SILENCE_LIMIT);
        let mut authorization = None;
        if let Target::Remote(server) = &self.target {
            endpoint = endpoint.origin(server.origin.clone());
            authorization.clone_from(&server.authorization);
        }
        let channel = endpoint.connect_with_connector_lazy(connector);
        InterceptedService::new(channel, Authorization(authorization))
    }
}

/// Connects to a socket whose server is this user, root or the system's daemon.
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
    if uid != 0 && uid != rustix::process::geteuid().as_raw() && !is_systems(socket, uid) {
        return Err(Error::ForeignServer { socket: socket.to_owned(), uid });
    }
    Ok(stream)
}

/// Whether this is the system's socket, in a folder where only root or its server's user could
/// have put it. Only root can make that folder. No other path counts, because every user has a
/// folder that only they can write.
fn is_systems(socket: &Path, uid: u32) -> bool {
    let is_guarded = |folder: &Path| {
        folder.symlink_metadata().is_ok_and(|found| {
            found.is_dir() && [0, uid].contains(&found.uid()) && found.mode() & 0o022 == 0
        })
    };
    socket == Path::new(cavvy_proto::paths::SYSTEM_SOCKET)
        && socket.ancestors().skip(1).take(2).all(is_guarded)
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

    #[tokio::test(start_paused = true)]
    async fn a_full_backlog_is_waited_for_for_10_seconds() {
        let folder = tempfile::tempdir().unwrap();
        let (socket, busy) =
            (folder.path().join("s"), tokio::net::UnixSocket::new_stream().unwrap());
        busy.bind(&socket).unwrap();
        let _listener = busy.listen(0).unwrap();
        let _first = dial(&socket).await.unwrap();
        let began = Instant::now();
        assert!(matches!(dial(&socket).await, Err(Error::Unreachable { .. })));
        assert_eq!(began.elapsed(), Duration::from_secs(10));
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_to_a_daemon_that_answers_no_ping_fails_after_a_minute() {
        crate::fixture::pace_the_clock();
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("s");
        let _silent = UnixListener::bind(&socket).unwrap();
        let client = Connector::new().socket(socket).connect().await.unwrap();
        let began = Instant::now();
        assert!(matches!(client.session("abcd").await, Err(Error::Disconnected(_))));
        assert_eq!(began.elapsed().as_secs(), 60);
    }
}
