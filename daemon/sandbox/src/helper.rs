//! Starts the helper, as far as that can be done without knowing what its sandbox is for.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::sync::Arc;

use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid,
};
use tokio::io::unix::AsyncFd;

use crate::base::{BaseRoot, MountWatch};
use crate::cgroup::{Cgroup, Subtree};
use crate::channel::{self, Reply, Request, expected, interpret};
use crate::{Error, Isolation, inside, sys};

/// An init that is in its namespaces and its cgroup, and waits for a plan.
pub(crate) struct Helper {
    pub socket: AsyncFd<OwnedFd>,
    pub init: Init,
    pub cgroup: Option<Arc<Cgroup>>,
    subtree: Option<Arc<Subtree>>,
    /// The base that it has mounted ahead, and a watch from before it copied the host's mounts.
    ahead: Option<(BaseRoot, MountWatch)>,
}

impl Helper {
    /// If this is abandoned half-way, init is not reaped.
    pub(crate) async fn start(
        subtree: Option<Arc<Subtree>>,
        isolation: Isolation,
    ) -> Result<Self, Error> {
        let (socket, mut command) = command()?;
        let (pid, pidfd, last_signal) = match isolation {
            Isolation::Namespaces => {
                let mut first =
                    tokio::process::Command::from(command).spawn().map_err(unstarted)?;
                tokio::spawn(async move { first.wait().await });
                match channel::reply(&socket).await? {
                    (Reply::Forked(pid), mut fds) => (pid, expected(fds.pop())?, Signal::KILL),
                    (Reply::Unbuilt(failure), _) => return Err(failure.into()),
                    (other, _) => {
                        return Err(Error::Build(format!("the helper began with {other:?}")));
                    }
                }
            }
            Isolation::Landlock => {
                let child = command.arg(inside::WITHOUT_NAMESPACES).spawn().map_err(unstarted)?;
                let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty());
                // This init has to end the sandbox's processes itself.
                (child.id(), pidfd.map_err(io::Error::from)?, Signal::TERM)
            }
        };
        let init = Init { pid, pidfd: Arc::new(sys::register(pidfd)?), last_signal };
        let mut cgroup = None;
        if let Some(subtree) = subtree.clone() {
            // The id stays init's, because only the drop of `init` reaps it.
            let enclosed = tokio::task::spawn_blocking(move || subtree.enclose(pid)).await;
            cgroup = Some(Arc::new(enclosed.map_err(io::Error::other)?.map_err(|error| {
                Error::Build(format!(
                    "cannot give it a cgroup: {error}; `cgroup = \"off\"` under [resources] does \
                     without"
                ))
            })?));
        }
        Ok(Self { socket, init, cgroup, subtree, ahead: None })
    }

    /// Mounts the base as it is now, for a sandbox that is yet to be asked for.
    pub(crate) async fn mount_base_ahead(mut self) -> Result<Self, Error> {
        let mounts = MountWatch::open()?;
        let base = tokio::task::spawn_blocking(BaseRoot::now).await.map_err(io::Error::other)?;
        self.mount_base(&base, true).await?;
        self.ahead = Some((base, mounts));
        Ok(self)
    }

    /// A helper that has mounted this base on the host's present mounts: this one, or else a new one.
    pub(crate) async fn with_base(mut self, base: &BaseRoot) -> Result<Self, Error> {
        if let Some((mounted, mounts)) = self.ahead.take() {
            if mounted == *base && mounts.saw_nothing() {
                return Ok(self);
            }
            self = Self::start(self.subtree.take(), Isolation::Namespaces).await?;
        }
        self.mount_base(base, false).await.map(|()| self)
    }

    async fn mount_base(&self, base: &BaseRoot, ahead: bool) -> Result<(), Error> {
        let request = Request::MountBase { base: base.entries.clone(), ahead };
        channel::send(self.socket.get_ref(), &request, &[])?;
        interpret(channel::reply(&self.socket).await?).map(drop)
    }
}

/// The command that starts a helper, and the daemon's end of its socket.
pub(crate) fn command() -> Result<(AsyncFd<OwnedFd>, std::process::Command), Error> {
    let (ours, theirs) = channel::pair()?;
    rustix::io::ioctl_fionbio(&ours, true).map_err(io::Error::from)?;
    let socket = sys::register(ours)?;
    let mut command = std::process::Command::new("/proc/self/exe");
    command.arg0(inside::NAME).env_clear();
    command.stdin(theirs).stdout(Stdio::null()).stderr(Stdio::null());
    Ok((socket, command))
}

fn unstarted(error: io::Error) -> Error {
    Error::Build(format!("cannot start the helper process: {error}"))
}

/// Init, which is a child of the daemon. Dropping it kills and reaps init.
pub(crate) struct Init {
    pub pid: u32,
    pidfd: Arc<AsyncFd<OwnedFd>>,
    /// The signal that ends it.
    last_signal: Signal,
}

impl Init {
    pub(crate) fn is_alive(&self) -> bool {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        matches!(waitid(WaitId::PidFd(self.pidfd.as_fd()), peek), Ok(None))
    }

    pub(crate) fn kill(&self) {
        // This fails only if init has exited already.
        let _ = pidfd_send_signal(self.pidfd.get_ref(), self.last_signal);
    }

    /// Init exits only after everything else in its sandbox has.
    pub(crate) async fn exited(&self) -> io::Result<()> {
        self.pidfd.readable().await?.retain_ready();
        Ok(())
    }
}

impl Drop for Init {
    fn drop(&mut self) {
        self.kill();
        let pidfd = self.pidfd.clone();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                if pidfd.readable().await.is_ok() {
                    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
                    let _ = waitid(WaitId::PidFd(pidfd.as_fd()), options);
                }
            });
        }
    }
}
