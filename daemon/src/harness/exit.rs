//! Runs a driver until its runtime's process exits, and explains that exit.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use cavvy_sandbox::Exit;
use nix::sys::signal::Signal;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::Fault;

/// How much of the end of a runtime's standard error explains its death.
const STDERR_TAIL: usize = 2000;
/// How long an exit, the last output and the last errors may lag behind one another.
const EXIT_GRACE: Duration = Duration::from_millis(500);

pub(super) async fn run_until_exit<T>(
    driver: impl Future<Output = Result<T, Fault>>,
    stderr: pipe::Receiver,
    mut exit: Exit,
) -> Result<T, Fault> {
    let (tail_out, tail) = watch::channel(Vec::new());
    let reader = AbortOnDropHandle::new(tokio::spawn(keep_tail(stderr, tail_out)));
    let mut driver = std::pin::pin!(driver);
    let (outcome, status) = tokio::select! {
        outcome = &mut driver => (outcome, None),
        // A child that it left behind may hold its output open.
        status = exit.wait() => (timeout(EXIT_GRACE, &mut driver).await.unwrap_or(Err(Fault::Closed)), Some(status)),
    };
    if !matches!(outcome, Err(Fault::Closed)) {
        return outcome;
    }
    let status = match status {
        Some(status) => Some(status),
        None => timeout(EXIT_GRACE, exit.wait()).await.ok(),
    };
    let _ = timeout(EXIT_GRACE, reader).await;
    let tail = String::from_utf8_lossy(&tail.borrow()).trim().to_owned();
    let words = if tail.is_empty() { String::new() } else { format!(": {tail}") };
    let death = status.map_or_else(|| "closed its output".into(), describe);
    Err(Fault::Other(format!("{death}{words}")))
}

fn describe(status: ExitStatus) -> String {
    let signal = status.signal().and_then(|signal| Signal::try_from(signal).ok());
    match (status.code(), signal) {
        (Some(code), _) => format!("exited with status {code}"),
        (None, Some(signal)) => format!("was killed by signal {} ({signal})", signal as i32),
        (None, None) => format!("ended with {status}"),
    }
}

async fn keep_tail(mut stderr: pipe::Receiver, tail: watch::Sender<Vec<u8>>) {
    let mut buffer = vec![0; 8192];
    while let Ok(length @ 1..) = stderr.read(&mut buffer).await {
        tail.send_modify(|tail| {
            tail.extend_from_slice(&buffer[..length]);
            tail.drain(..tail.len().saturating_sub(STDERR_TAIL));
        });
    }
}
