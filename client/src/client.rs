//! Chooses a daemon and connects to it. The calls are in the modules of their subjects.

use std::path::PathBuf;
use std::sync::Arc;

use cavvy_proto::variable;

use crate::Error;
use crate::dialer::{Api, Dialer, Target, Transport};
use crate::environment::Environment;
use crate::remote::{Credentials, RemoteServer};

/// A connection to a daemon. Clones are cheap and share it.
///
/// Wherever a method names a session, an unambiguous prefix of 4 or more characters serves too.
#[derive(Debug, Clone)]
pub struct Client {
    pub(crate) dialer: Arc<Dialer>,
    transport: Transport,
    /// Whether a turn brings the user's own files if its settings do not say.
    pub(crate) brings_user_config: bool,
}

impl Client {
    /// Connects as [`Connector::new`] does, starting the user's daemon if none is running.
    pub async fn connect() -> Result<Self, Error> {
        Connector::new().connect().await
    }

    /// The connection with its credentials, for the generated clients of a hub's other services.
    pub fn transport(&self) -> Transport {
        self.transport.clone()
    }

    /// The part of this process's environment that the daemon may get or ask for.
    pub(crate) fn environment(&self, named: &[&str]) -> Environment {
        let all = Environment::of_process();
        if self.dialer.is_remote() { all.for_server(named) } else { all }
    }

    /// The generated gRPC client on this connection, for calls that have no method here. Its
    /// errors convert into [`Error`].
    pub fn api(&self) -> Api {
        Api::new(self.transport())
    }

    /// The daemon's socket, unless it is a server's.
    pub fn socket(&self) -> Option<&std::path::Path> {
        self.dialer.socket()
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
    brings_user_config: bool,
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
            brings_user_config: false,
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

    /// Uses this machine's own daemon in place of the server or the hub that was chosen.
    pub fn local(self) -> Self {
        Self { socket: self.socket.filter(|_| self.server.is_some()), server: None, ..self }
    }

    /// Whether it leads to a server, and not to a socket.
    pub fn is_remote(&self) -> bool {
        self.server.is_some()
    }

    /// The server that it leads to, if any.
    pub fn server_url(&self) -> Option<&str> {
        self.server.as_deref()
    }

    /// Fails with [`Error::NoDaemon`] instead of starting one.
    pub fn never_start(self) -> Self {
        Self { may_start: false, ..self }
    }

    /// Makes agents get this user's own instructions, skills and preferences, unless a turn's
    /// `user_config` is false. Otherwise they get them only where it is true.
    pub fn bring_user_config(self) -> Self {
        Self { brings_user_config: true, ..self }
    }

    /// Connects, and checks a server's certificate, or that a local daemon runs as this user or
    /// as root or is the system's.
    pub async fn connect(self) -> Result<Client, Error> {
        let target = match self.server {
            Some(url) => {
                let credentials = self.credentials.unwrap_or_else(Credentials::from_env);
                Target::Remote(RemoteServer::new(&url, &credentials)?)
            }
            None => {
                let system = match self.socket {
                    Some(_) => None,
                    None => crate::systemd::system_socket_to_use().await,
                };
                let socket = self.socket.or(system);
                let may_start = self.may_start && socket.is_none();
                let unknown = "cannot tell where the daemon's socket is; set HOME, \
                               XDG_RUNTIME_DIR or CAVVY_SOCKET";
                let socket = socket.or_else(cavvy_proto::paths::default_socket);
                Target::Local { socket: socket.ok_or(Error::Invalid(unknown.into()))?, may_start }
            }
        };
        let dialer = Arc::new(Dialer::new(target));
        dialer.reach().await?;
        Ok(Client {
            transport: dialer.transport(),
            dialer,
            brings_user_config: self.brings_user_config,
        })
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::UnixListener;
    use tokio::time::Instant;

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
