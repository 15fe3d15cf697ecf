//! SIGINT, SIGTERM and the loss of the terminal, as something to wait for.

use std::future::pending;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

use futures_util::future::OptionFuture;
use tokio::io::Interest;
use tokio::net::unix::pipe;
use tokio::signal::unix::{self, SignalKind};

use crate::exit::{Failure, Signal};

/// Listens for each [`Signal`].
pub struct Signals {
    interrupt: unix::Signal,
    terminate: unix::Signal,
    /// Absent under `nohup`, and once it has come: the shell and the kernel each send a SIGHUP.
    hangup: Option<Hangup>,
}

impl Signals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self {
            interrupt: unix::signal(SignalKind::interrupt())?,
            terminate: unix::signal(SignalKind::terminate())?,
            hangup: (!is_ignored(SignalKind::hangup())).then(Hangup::listen).transpose()?,
        })
    }

    pub async fn next(&mut self) -> Signal {
        let hangup = OptionFuture::from(self.hangup.as_mut().map(Hangup::wait));
        tokio::select! {
            _ = self.interrupt.recv() => Signal::Interrupt,
            _ = self.terminate.recv() => Signal::Terminate,
            Some(()) = hangup => {
                self.ignore_hangup();
                Signal::Hangup
            }
        }
    }

    /// Ignores SIGHUP from now on, for work that must finish even if the terminal closes.
    pub fn ignore_hangup(&mut self) {
        self.hangup = None;
    }

    /// Does some work, and gives it up at the first signal.
    pub async fn or<T>(
        &mut self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        tokio::select! {
            biased;
            signal = self.next() => Err(Failure::Signalled(signal)),
            result = work => result,
        }
    }
}

struct Hangup {
    signal: unix::Signal,
    /// The terminal that the output goes to. Tokio's pipe type serves only to wait for it to close.
    terminal: Option<pipe::Receiver>,
}

impl Hangup {
    fn listen() -> io::Result<Self> {
        let (err, out) = (io::stderr(), io::stdout());
        let terminal = [err.as_fd(), out.as_fd()].into_iter().find(IsTerminal::is_terminal);
        let terminal = terminal.map(|terminal| {
            terminal.try_clone_to_owned().and_then(pipe::Receiver::from_owned_fd_unchecked)
        });
        Ok(Self { signal: unix::signal(SignalKind::hangup())?, terminal: terminal.transpose()? })
    }

    async fn wait(&mut self) {
        let closed = async {
            let Some(terminal) = &self.terminal else { return pending().await };
            while terminal.ready(Interest::READABLE).await.is_ok_and(|it| !it.is_read_closed()) {
                // Typed input is left for its reader.
                terminal.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into())).ok();
            }
        };
        tokio::select! {
            _ = self.signal.recv() => {}
            () = closed => {}
        }
    }
}

/// Whether this process was started with the signal ignored. `sigaction` would need `unsafe`.
fn is_ignored(signal: SignalKind) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|digits| u128::from_str_radix(digits.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal.as_raw_value() - 1) & 1 == 1)
}
