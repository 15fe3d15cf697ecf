//! A second process that cancels the editor's turns when this one dies, as by SIGKILL.
//!
//! It reads `+SESSION TURN` and `-SESSION TURN` from a pipe, and acts at the pipe's end.

use std::collections::HashSet;
use std::io::{self, PipeWriter, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use cavvy::{Connector, Error};
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::exit::Failure;

/// How long the watcher tries to reach a server, and its pause between two tries.
const CANCEL_LIMIT: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// The pipe to the watcher.
pub struct Watcher(PipeWriter);

impl Watcher {
    /// It gets this process's arguments and variables, so it finds the same daemon. Its process
    /// group is its own, since an editor may kill the whole of this one.
    pub fn start() -> Result<Self, Failure> {
        let (reader, writer) = io::pipe().map_err(unwatched)?;
        let mut command = Command::new(std::env::current_exe().map_err(unwatched)?);
        command.args(std::env::args_os().skip(1)).arg("--watcher").process_group(0);
        command.stdin(reader).stdout(Stdio::null()).stderr(Stdio::null());
        command.spawn().map_err(unwatched)?;
        Ok(Self(writer))
    }

    pub fn add(&self, session: &str, turn: u32) -> Result<(), Failure> {
        (&self.0).write_all(format!("+{session} {turn}\n").as_bytes()).map_err(unwatched)
    }

    pub fn remove(&self, session: &str, turn: u32) {
        // A watcher that is gone cancels nothing.
        (&self.0).write_all(format!("-{session} {turn}\n").as_bytes()).ok();
    }
}

fn unwatched(error: io::Error) -> Failure {
    let message = format!(
        "the process that cancels turns once the editor has gone is not running ({error}); start \
         the agent again"
    );
    Failure::failed("WRITE_FAILED", message)
}

/// The watcher's own work.
pub async fn run(connector: Connector) {
    let mut turns = HashSet::new();
    for line in io::stdin().lines().map_while(Result::ok) {
        match line.split_at_checked(1) {
            Some(("+", turn)) => _ = turns.insert(turn.to_owned()),
            Some(("-", turn)) => _ = turns.remove(turn),
            _ => {}
        }
    }
    let cancel = async |turn: &String| {
        let (session, number) = turn.split_once(' ')?;
        let number = number.parse().ok()?;
        loop {
            let attempt = async {
                let client = connector.clone().never_start().connect().await?;
                client.cancel(session, Some(number)).await
            };
            match attempt.await {
                Ok(_) | Err(Error::NoDaemon { .. } | Error::Refused(_)) => return Some(()),
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        }
    };
    timeout(CANCEL_LIMIT, join_all(turns.iter().map(cancel))).await.ok();
}
