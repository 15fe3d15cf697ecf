//! The daemon's side of a sandbox.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::unix::pipe;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Mutex, watch};
use tokio::time::error::Elapsed;
use tokio::time::timeout;

use crate::Error;
use crate::base::Base;
use crate::cgroup::{Cgroup, Controller};
use crate::channel::{self, Reply, Request};
use crate::covers::{self, CoverWatch};
use crate::gauge::Gauge;
use crate::helper::{Helper, Init};
use crate::inside::BROKER_THREADS;
use crate::landlocked::{Confinement, Isolation, Loopback, Quarters};
use crate::layout::{self, Spec};
use crate::limits::Limits;
use crate::plan::Command;
use crate::watchers::Watchers;
use crate::writes::Writes;

/// How long init may take to answer.
const REPLY_LIMIT: Duration = Duration::from_secs(30);
/// How long killed processes may take to go. Only one that is stuck in the kernel takes longer.
const STOP_LIMIT: Duration = Duration::from_secs(10);
/// How long init gets to end the processes itself, before the kernel is left to do it.
const CLEAR_LIMIT: Duration = Duration::from_millis(100);
/// How far `RLIMIT_NPROC` lies above the limit on processes. The kernel does not count the forks
/// that it refuses, so the limit has to be seen exceeded, even once the one that forked has exited.
const NPROC_SLACK: u64 = 8;
/// The connections that wait for the gateway.
const BACKLOG: u32 = 128;

/// A running sandbox. Dropping it kills every process inside.
pub struct Sandbox {
    init: Init,
    control: Control,
    listener: Option<TcpListener>,
    writes: Option<Writes>,
    gauge: Gauge,
    covers: Option<CoverWatch>,
    /// Whether it has an overlay, whose folders are not free until it has been unmounted.
    overlaid: bool,
}

impl Sandbox {
    /// Builds a sandbox with every layer applied and nothing running in it yet. It has no cgroup:
    /// one that is to run anything comes from a [`Factory`](crate::Factory).
    pub async fn start(spec: Spec) -> Result<Self, Error> {
        Self::start_in(Helper::start(None, Isolation::Namespaces), spec, None).await
    }

    /// With a folder of its `own` on the host, it has no namespaces.
    pub(crate) async fn start_in(
        helper: impl Future<Output = Result<Helper, Error>> + Send + 'static,
        spec: Spec,
        own: Option<PathBuf>,
    ) -> Result<Self, Error> {
        // In a task of its own, a start that is abandoned half-way still gets its init reaped.
        let building = match own {
            None => tokio::spawn(Self::build(helper, spec)),
            Some(own) => tokio::spawn(Self::confine(helper, spec, own)),
        };
        building.await.map_err(io::Error::other)?
    }

    async fn confine(
        helper: impl Future<Output = Result<Helper, Error>>,
        spec: Spec,
        own: PathBuf,
    ) -> Result<Self, Error> {
        let (limits, listen) = (spec.limits, spec.listen);
        let confinement = tokio::task::spawn_blocking(move || Confinement::of(&spec, own));
        let Helper { socket, init, cgroup, .. } = helper.await?;
        let confinement = confinement.await.map_err(io::Error::other)??;
        let files = limit(cgroup.as_deref(), &limits)?;

        let on_host = Arc::new((confinement.quarters.bare(), confinement.loopback));
        let control = Control::new(socket, Some(on_host));
        let (writes, theirs) = Writes::pair(&confinement.workdir_views)?.unzip();
        let files: Vec<_> =
            files.iter().map(AsFd::as_fd).chain(theirs.as_ref().map(AsFd::as_fd)).collect();
        control.ask(&Request::Confine(confinement), &files).await?;
        let mut listener = None;
        if let Some(port) = listen {
            let address = control.address(Ipv4Addr::LOCALHOST.into());
            let socket = control.socket(address).await?;
            socket.set_reuseaddr(true)?;
            let bound = socket.bind((address, port).into()).and_then(|()| socket.listen(BACKLOG));
            listener = Some(bound.map_err(|error| {
                Error::Build(format!(
                    "cannot listen on port {port}: {error}; stop the server that has it"
                ))
            })?);
        }
        Ok(Self {
            init,
            control,
            listener,
            writes,
            gauge: Gauge { cgroup, proc: None },
            covers: None,
            overlaid: false,
        })
    }

    async fn build(
        helper: impl Future<Output = Result<Helper, Error>>,
        spec: Spec,
    ) -> Result<Self, Error> {
        let (limits, overlaid) = (spec.limits, spec.stage.is_some() || !spec.caches.is_empty());
        let planning = tokio::task::spawn_blocking(move || {
            let base = Base::now();
            layout::plan(&spec, &base).map(|plan| (base, plan))
        });
        let helper = helper.await?;
        let planned = planning.await.map_err(io::Error::other)?;
        let (base, plan) = planned.map_err(|error| Error::Build(error.to_string()))?;
        // Looking at the plan's paths may have set off an automount, so the mounts are compared now.
        let Helper { socket, init, cgroup, .. } = helper.with_base(&base).await?;
        let (writes, theirs) = Writes::pair(&plan.workdir_views)?.unzip();
        let brokers = if writes.is_some() { BROKER_THREADS } else { 0 };
        let limits = Limits { pids: limits.pids.saturating_add(brokers), ..limits };
        let files = limit(cgroup.as_deref(), &limits)?;
        let counted = cgroup.as_ref().is_some_and(|cgroup| cgroup.has(Controller::Pids));
        let nproc = (!counted).then_some(1 + u64::from(limits.pids) + NPROC_SLACK);

        let (control, covers) = (Control::new(socket, None), covers::removable(&plan.entries));
        let files: Vec<_> =
            files.iter().map(AsFd::as_fd).chain(theirs.as_ref().map(AsFd::as_fd)).collect();
        let built = control.ask(&Request::Build { plan, nproc }, &files).await?;
        let listener = built.map(listener).transpose()?;
        let proc = if counted { None } else { Some(Arc::new(control.open("/proc".into()).await?)) };
        let covers = CoverWatch::start(covers, control.clone());
        Ok(Self {
            init,
            control,
            listener,
            writes,
            gauge: Gauge { cgroup, proc },
            covers,
            overlaid,
        })
    }

    /// The listener that [`Spec::listen`] asked for. Only this sandbox can connect to it.
    pub fn take_listener(&mut self) -> Option<TcpListener> {
        self.listener.take()
    }

    /// What [`Spec::announce_writes`] asked for. Changes to the workdir wait until it answers.
    pub fn take_writes(&mut self) -> Option<Writes> {
        self.writes.take()
    }

    pub fn control(&self) -> &Control {
        &self.control
    }

    pub fn gauge(&self) -> Gauge {
        self.gauge.clone()
    }

    /// Whether init is still there. Only the host, or a want of memory, can have ended it.
    pub fn is_alive(&self) -> bool {
        self.init.is_alive()
    }

    /// Kills every process inside and waits until they are gone.
    pub async fn stop(mut self) -> Result<(), Error> {
        let covered = match self.covers.take() {
            Some(covers) => covers.stop().await,
            None => Ok(()),
        };
        let watchers = Watchers::below(self.init.pid);
        let killed = self.kill().await;
        let closed = timeout(STOP_LIMIT, watchers.close()).await;
        killed.and(covered)?;
        Ok(closed.map_err(stuck)?)
    }

    async fn kill(self) -> Result<(), Error> {
        // Init's own exit takes the namespaces down, which is slow and need not be waited for.
        let clear = timeout(CLEAR_LIMIT, self.control.ask(&Request::Clear, &[]));
        if !self.overlaid && matches!(clear.await, Ok(Ok(_))) {
            return Ok(());
        }
        self.init.kill();
        timeout(STOP_LIMIT, self.init.exited()).await.map_err(stuck)??;
        Ok(())
    }
}

fn stuck(_: Elapsed) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "a killed process is stuck in the kernel")
}

/// Gives the files of the cgroup that init needs.
fn limit(cgroup: Option<&Cgroup>, limits: &Limits) -> Result<Vec<impl AsFd + use<>>, Error> {
    let files = match cgroup {
        Some(cgroup) => cgroup.limit(limits).map(Vec::from),
        None if limits.memory.is_none() && limits.millicpus.is_none() => Ok(Vec::new()),
        None => Err(io::Error::other("it has no cgroup")),
    };
    files.map_err(|error| Error::Build(format!("cannot limit it: {error}")))
}

/// Asks things of a sandbox's init. A request that is abandoned before its reply closes the
/// socket, and so ends the sandbox: a later request could not tell the replies apart.
#[derive(Clone)]
pub struct Control {
    socket: Arc<Mutex<Option<AsyncFd<OwnedFd>>>>,
    /// What a sandbox without namespaces has in their place.
    on_host: Option<Arc<(Quarters, Loopback)>>,
    paused: watch::Sender<bool>,
}

impl Control {
    fn new(socket: AsyncFd<OwnedFd>, on_host: Option<Arc<(Quarters, Loopback)>>) -> Self {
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
        mut command: Command,
        stdin: (OwnedFd, OwnedFd),
        stdout: (OwnedFd, OwnedFd),
    ) -> Result<Process, Error> {
        for own in [&stdin.1, &stdout.0] {
            rustix::io::ioctl_fionbio(own, true).map_err(io::Error::from)?;
        }
        if let Some((quarters, _)) = self.on_host.as_deref() {
            quarters.adapt(&mut command);
        }
        let program = command.argv.first().cloned().unwrap_or_default();
        let (stderr, exit) = (io::pipe()?, io::pipe()?);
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
            stdin: pipe::Sender::from_owned_fd_unchecked(stdin.1)?,
            stdout: pipe::Receiver::from_owned_fd_unchecked(stdout.0)?,
            stderr: pipe::Receiver::from_owned_fd(stderr.0.into())?,
            exit: Exit(pipe::Receiver::from_owned_fd(exit.0.into())?),
        })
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

pub(crate) async fn receive(socket: &AsyncFd<OwnedFd>) -> io::Result<(Reply, Vec<OwnedFd>)> {
    timeout(REPLY_LIMIT, socket.async_io(Interest::READABLE, |fd| channel::receive(fd)))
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

fn listener(fd: OwnedFd) -> io::Result<TcpListener> {
    let listener = std::net::TcpListener::from(fd);
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn init_has_30_seconds_to_answer() {
        let (ours, _inits) = std::os::unix::net::UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        let (socket, began) =
            (crate::sys::register(ours.into()).unwrap(), tokio::time::Instant::now());
        let error = receive(&socket).await.err().unwrap();
        assert_eq!((error.kind(), began.elapsed().as_secs()), (io::ErrorKind::TimedOut, 30));
    }
}
