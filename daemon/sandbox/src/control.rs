//! The daemon's requests to a running sandbox.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;

use tokio::io::AsyncReadExt;
use tokio::io::unix::AsyncFd;
use tokio::net::unix::pipe;
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::{Mutex, watch};

use crate::Error;
use crate::channel::{self, Request, expected, interpret};
use crate::landlock_mode::{Loopback, PrivateDirs};
use crate::plan::Command;
use crate::pty::Pty;

/// The daemon's handle for requests to a sandbox's init. A request that is abandoned before its
/// reply closes the socket, and so ends the sandbox: a later request could not tell the replies
/// apart.
#[derive(Clone)]
pub struct Control {
    socket: Arc<Mutex<Option<AsyncFd<OwnedFd>>>>,
    /// What a sandbox without namespaces has in their place.
    on_host: Option<Arc<(PrivateDirs, Loopback)>>,
    paused: watch::Sender<bool>,
}

impl Control {
    pub(crate) fn new(
        socket: AsyncFd<OwnedFd>,
        on_host: Option<Arc<(PrivateDirs, Loopback)>>,
    ) -> Self {
        Self {
            socket: Arc::new(Mutex::new(Some(socket))),
            on_host,
            paused: watch::Sender::new(false),
        }
    }

    /// Starts a program, with a pipe for each standard stream.
    pub async fn spawn(&self, command: Command) -> Result<Process, Error> {
        let pipe = || io::pipe().map(|(reader, writer)| (reader.into(), writer.into()));
        self.spawn_with(command, pipe()?, pipe()?).await
    }

    /// The same with sockets for input and output, which no other process can open through `/proc`.
    pub async fn spawn_private(&self, command: Command) -> Result<Process, Error> {
        let pair = || {
            std::os::unix::net::UnixStream::pair().map(|(one, other)| (one.into(), other.into()))
        };
        self.spawn_with(command, pair()?, pair()?).await
    }

    /// Each stream is its reading end and its writing end.
    async fn spawn_with(
        &self,
        command: Command,
        stdin: (OwnedFd, OwnedFd),
        stdout: (OwnedFd, OwnedFd),
    ) -> Result<Process, Error> {
        for own in [&stdin.1, &stdout.0] {
            rustix::io::ioctl_fionbio(own, true).map_err(io::Error::from)?;
        }
        let stderr = io::pipe()?;
        let exit =
            self.start(command, [stdin.0.as_fd(), stdout.1.as_fd(), stderr.1.as_fd()]).await?;
        Ok(Process {
            stdin: pipe::Sender::from_owned_fd_unchecked(stdin.1)?,
            stdout: pipe::Receiver::from_owned_fd_unchecked(stdout.0)?,
            stderr: pipe::Receiver::from_owned_fd(stderr.0.into())?,
            exit,
        })
    }

    /// Starts a program as the leader of a session, on a new pseudo-terminal. It is cancel-safe.
    pub async fn spawn_on_terminal(
        &self,
        command: Command,
        rows: u16,
        columns: u16,
    ) -> Result<(Pty, Exit), Error> {
        let control = self.clone();
        let starting = tokio::spawn(async move {
            let pty = match control.on_host {
                None => Pty::open(control.open("/dev/pts".into()).await?, "ptmx".as_ref()),
                Some(_) => Pty::open(rustix::fs::CWD, "/dev/ptmx".as_ref()),
            };
            let pty = pty.map_err(|error| {
                let cause =
                    format!("cannot open a pseudo-terminal: {error}; close some of those in use");
                let program = command.argv.first().cloned().unwrap_or_default();
                Error::Spawn { program, source: io::Error::other(cause) }
            })?;
            pty.resize(rows, columns);
            let exit = control.start(command, [pty.slave.as_fd(); 3]).await?;
            Ok((pty, exit))
        });
        starting.await.map_err(io::Error::other)?
    }

    async fn start(
        &self,
        mut command: Command,
        [stdin, stdout, stderr]: [BorrowedFd<'_>; 3],
    ) -> Result<Exit, Error> {
        if let Some((private_dirs, _)) = self.on_host.as_deref() {
            private_dirs.adapt(&mut command);
        }
        let (program, exit) = (command.argv.first().cloned().unwrap_or_default(), io::pipe()?);
        match self.ask(&Request::Spawn(command), &[stdin, stdout, stderr, exit.1.as_fd()]).await {
            Err(Error::Control(source))
                if source.raw_os_error().is_some_and(|errno| errno != libc::EPIPE) =>
            {
                return Err(Error::Spawn { program, source });
            }
            other => other?,
        };
        Ok(Exit(pipe::Receiver::from_owned_fd(exit.0.into())?))
    }

    /// Connects to a loopback port inside the sandbox. It is cancel-safe.
    pub async fn connect(&self, port: u16) -> Result<TcpStream, Error> {
        let address = self.address(Ipv4Addr::LOCALHOST.into());
        Ok(self.socket(address).await?.connect((address, port).into()).await?)
    }

    /// What a [socket](Self::socket) has to use for a loopback address of the sandbox's.
    pub fn address(&self, inside: IpAddr) -> IpAddr {
        let own = self.on_host.as_deref().filter(|_| inside.is_ipv4());
        own.map_or(inside, |(_, loopback)| loopback.address.into())
    }

    /// An unbound TCP socket of the sandbox's network, for addresses of the same family as this
    /// one. The daemon owns that network, so it may bind any port there. It is cancel-safe.
    pub async fn socket(&self, like: IpAddr) -> Result<TcpSocket, Error> {
        let fd = match self.on_host.as_deref() {
            None => {
                let (control, request) = (self.clone(), Request::Socket { ipv6: like.is_ipv6() });
                let asked = tokio::spawn(async move { control.ask(&request, &[]).await });
                expected(asked.await.map_err(io::Error::other)??)?
            }
            Some((_, loopback)) if like.is_ipv4() => {
                let fd = loopback.socket()?;
                rustix::io::ioctl_fionbio(&fd, true).map_err(io::Error::from)?;
                fd
            }
            Some(_) => return Err(io::Error::from_raw_os_error(libc::EAFNOSUPPORT).into()),
        };
        let socket = TcpSocket::from_std_stream(fd.into());
        socket.set_nodelay(true)?;
        Ok(socket)
    }

    /// Whether the sandbox has mounts of its own. Without them, it cannot [open](Self::open) one.
    pub fn has_own_root(&self) -> bool {
        self.on_host.is_none()
    }

    /// Opens a folder as the sandbox sees it. The descriptor serves while the sandbox lives.
    pub async fn open(&self, folder: PathBuf) -> Result<OwnedFd, Error> {
        Ok(expected(self.ask(&Request::Open(folder), &[]).await?)?)
    }

    /// Stops every process, and returns once none runs.
    pub async fn pause(&self) -> Result<(), Error> {
        self.ask(&Request::Pause, &[]).await.map(|_| _ = self.paused.send_replace(true))
    }

    pub async fn resume(&self) -> Result<(), Error> {
        self.paused.send_replace(false);
        self.ask(&Request::Resume, &[]).await.map(drop)
    }

    pub(crate) async fn unpaused(&self) {
        // It cannot fail, since this is a sender.
        let _ = self.paused.subscribe().wait_for(|paused| !paused).await;
    }

    /// Ends the sandbox, without waiting for that.
    pub(crate) async fn close(&self) {
        self.socket.lock().await.take();
    }

    pub(crate) async fn ask(
        &self,
        request: &Request,
        fds: &[BorrowedFd<'_>],
    ) -> Result<Option<OwnedFd>, Error> {
        let mut slot = self.socket.lock().await;
        let socket =
            slot.take().ok_or_else(|| io::Error::other("an earlier request was not answered"))?;
        // With one request at a time, the socket's buffer always has room.
        channel::send(socket.get_ref(), request, fds)?;
        let reply = channel::reply(&socket).await?;
        *slot = Some(socket);
        interpret(reply)
    }
}

/// A program that runs in a sandbox.
pub struct Process {
    pub stdin: pipe::Sender,
    pub stdout: pipe::Receiver,
    pub stderr: pipe::Receiver,
    pub exit: Exit,
}

/// Waits for a [`Process`] to exit.
pub struct Exit(pipe::Receiver);

impl Exit {
    /// Waits for the process. It is cancel-safe, and gives the status once.
    pub async fn wait(&mut self) -> ExitStatus {
        let mut status = [0; 4];
        // Init writes the four bytes at once. If it has died, the kernel has killed the process.
        let whole = self.0.read(&mut status).await.is_ok_and(|length| length == status.len());
        ExitStatus::from_raw(if whole { i32::from_le_bytes(status) } else { libc::SIGKILL })
    }
}
