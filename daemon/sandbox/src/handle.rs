//! The daemon's side of a sandbox.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use rustix::process::{Signal, WaitId, WaitIdOptions, pidfd_send_signal, waitid};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::unix::pipe;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::channel::{self, Reply, Request};
use crate::layout::{self, Spec};
use crate::plan::Command;
use crate::{Error, inside, sys};

/// How long init may take to answer.
const REPLY_LIMIT: Duration = Duration::from_secs(30);
/// How long killed processes may take to go. Only one that is stuck in the kernel takes longer.
const STOP_LIMIT: Duration = Duration::from_secs(10);

/// A running sandbox. Dropping it kills every process inside.
pub struct Sandbox {
    init: Init,
    control: Control,
    listener: Option<TcpListener>,
}

impl Sandbox {
    /// Builds a sandbox with every layer applied and nothing running in it yet.
    pub async fn start(spec: Spec) -> Result<Self, Error> {
        // In a task of its own, a start that is abandoned half-way still gets its init reaped.
        tokio::spawn(Self::build(spec)).await.map_err(io::Error::other)?
    }

    async fn build(spec: Spec) -> Result<Self, Error> {
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .map_err(io::Error::from)?;
        rustix::io::ioctl_fionbio(&ours, true).map_err(io::Error::from)?;
        let socket = sys::register(ours)?;
        let plan = tokio::task::spawn_blocking(move || layout::plan(&spec));
        let mut helper = tokio::process::Command::new("/proc/self/exe")
            .arg0(inside::NAME)
            .env_clear()
            .stdin(theirs)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .map_err(|error| Error::Build(format!("cannot start the helper process: {error}")))?;

        let forked =
            reply(&socket).await.and_then(|fd| Ok(Init(Arc::new(sys::register(expected(fd)?)?))));
        tokio::spawn(async move { helper.wait().await });
        let init = forked?;
        let plan = plan
            .await
            .map_err(io::Error::other)?
            .map_err(|error| Error::Build(error.to_string()))?;
        let control = Control(Arc::new(Mutex::new(Some(socket))));
        let listener = control.ask(&Request::Build(plan), &[]).await?.map(listener).transpose()?;
        Ok(Self { init, control, listener })
    }

    /// The listener that [`Spec::listen`] asked for. Only this sandbox can connect to it.
    pub fn take_listener(&mut self) -> Option<TcpListener> {
        self.listener.take()
    }

    pub fn control(&self) -> &Control {
        &self.control
    }

    /// Whether init is still there. Only something on the host can have ended it.
    pub fn is_alive(&self) -> bool {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        matches!(waitid(WaitId::PidFd(self.init.0.as_fd()), peek), Ok(None))
    }

    /// Kills every process inside and waits until they are gone.
    pub async fn stop(self) -> Result<(), Error> {
        self.init.kill();
        // The kernel lets init exit only after everything else in its PID namespace has.
        timeout(STOP_LIMIT, self.init.0.readable())
            .await
            .map_err(|_| {
                io::Error::new(io::ErrorKind::TimedOut, "a killed process is stuck in the kernel")
            })??
            .retain_ready();
        Ok(())
    }
}

/// The pidfd of init, which is a child of the daemon.
struct Init(Arc<AsyncFd<OwnedFd>>);

impl Init {
    fn kill(&self) {
        // This fails only if init has exited already.
        let _ = pidfd_send_signal(self.0.get_ref(), Signal::KILL);
    }
}

impl Drop for Init {
    fn drop(&mut self) {
        self.kill();
        let pidfd = self.0.clone();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                if pidfd.readable().await.is_ok() {
                    let _ = waitid(
                        WaitId::PidFd(pidfd.as_fd()),
                        WaitIdOptions::EXITED | WaitIdOptions::NOHANG,
                    );
                }
            });
        }
    }
}

/// Asks things of a sandbox's init. A request that is abandoned before its reply closes the
/// socket, and so ends the sandbox: a later request could not tell the replies apart.
#[derive(Clone)]
pub struct Control(Arc<Mutex<Option<AsyncFd<OwnedFd>>>>);

impl Control {
    /// Starts a program, with a pipe for each standard stream.
    pub async fn spawn(&self, command: Command) -> Result<Process, Error> {
        let program = command.argv.first().cloned().unwrap_or_default();
        let (stdin, stdout, stderr, exit) = (io::pipe()?, io::pipe()?, io::pipe()?, io::pipe()?);
        let theirs = [stdin.0.as_fd(), stdout.1.as_fd(), stderr.1.as_fd(), exit.1.as_fd()];
        match self.ask(&Request::Spawn(command), &theirs).await {
            Err(Error::Control(source))
                if source.raw_os_error().is_some_and(|errno| errno != libc::EPIPE) =>
            {
                return Err(Error::Spawn { program, source });
            }
            other => other?,
        };
        Ok(Process {
            stdin: pipe::Sender::from_owned_fd(stdin.1.into())?,
            stdout: pipe::Receiver::from_owned_fd(stdout.0.into())?,
            stderr: pipe::Receiver::from_owned_fd(stderr.0.into())?,
            exit: Exit(pipe::Receiver::from_owned_fd(exit.0.into())?),
        })
    }

    /// Connects to a loopback port inside the sandbox.
    pub async fn connect(&self, port: u16) -> Result<TcpStream, Error> {
        let socket =
            TcpSocket::from_std_stream(expected(self.ask(&Request::Socket, &[]).await?)?.into());
        socket.set_nodelay(true)?;
        Ok(socket.connect(([127, 0, 0, 1], port).into()).await?)
    }

    /// Opens a folder as the sandbox sees it. The descriptor serves while the sandbox lives.
    pub async fn open(&self, folder: PathBuf) -> Result<OwnedFd, Error> {
        Ok(expected(self.ask(&Request::Open(folder), &[]).await?)?)
    }

    /// The files that processes have mapped shared, and so can write without a system call.
    pub async fn shared_mappings(&self) -> Result<Vec<PathBuf>, Error> {
        let mut list = Vec::new();
        // The file is in memory, so reading it does not block.
        io::Read::read_to_end(
            &mut File::from(expected(self.ask(&Request::Mapped, &[]).await?)?),
            &mut list,
        )?;
        Ok(list
            .split(|&byte| byte == b'\n')
            .filter(|line| !line.is_empty())
            .map(unescape)
            .collect())
    }

    /// Stops every process, and returns once none runs.
    pub async fn pause(&self) -> Result<(), Error> {
        self.ask(&Request::Pause, &[]).await.map(drop)
    }

    pub async fn resume(&self) -> Result<(), Error> {
        self.ask(&Request::Resume, &[]).await.map(drop)
    }

    async fn ask(
        &self,
        request: &Request,
        fds: &[BorrowedFd<'_>],
    ) -> Result<Option<OwnedFd>, Error> {
        let mut slot = self.0.lock().await;
        let socket =
            slot.take().ok_or_else(|| io::Error::other("an earlier request was not answered"))?;
        // With one request at a time, the socket's buffer always has room.
        channel::send(socket.get_ref(), request, fds)?;
        let reply = receive(&socket).await?;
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

/// The end of a [`Process`].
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

async fn reply(socket: &AsyncFd<OwnedFd>) -> Result<Option<OwnedFd>, Error> {
    interpret(receive(socket).await?)
}

async fn receive(socket: &AsyncFd<OwnedFd>) -> io::Result<(Reply, Vec<OwnedFd>)> {
    timeout(REPLY_LIMIT, socket.async_io(Interest::READABLE, |fd| channel::receive(fd)))
        .await
        .map_err(|_| io::Error::new(io::ErrorKind::TimedOut, "its init does not answer"))?
}

fn interpret((reply, mut fds): (Reply, Vec<OwnedFd>)) -> Result<Option<OwnedFd>, Error> {
    match reply {
        Reply::Forked | Reply::Done => Ok(fds.pop()),
        Reply::Unbuilt(failure) => Err(failure.into()),
        Reply::Errno(errno) => Err(io::Error::from_raw_os_error(errno).into()),
    }
}

fn expected(fd: Option<OwnedFd>) -> io::Result<OwnedFd> {
    fd.ok_or_else(|| {
        io::Error::other("a descriptor did not arrive; raise the daemon's limit on open files")
    })
}

fn listener(fd: OwnedFd) -> io::Result<TcpListener> {
    let listener = std::net::TcpListener::from(fd);
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

/// The kernel prints a line break in a mapped file's path as `\012`.
fn unescape(mut line: &[u8]) -> PathBuf {
    let mut path = Vec::with_capacity(line.len());
    while let Some((&byte, rest)) = line.split_first() {
        let (byte, rest) = line.strip_prefix(b"\\012").map_or((byte, rest), |rest| (b'\n', rest));
        path.push(byte);
        line = rest;
    }
    OsString::from_vec(path).into()
}
