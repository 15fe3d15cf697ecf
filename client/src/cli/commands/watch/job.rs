//! One run of a watch's command, in a process group of its own so that all of it can be stopped.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::process::ExitStatus;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

/// How long a command has to end after a signal, before it is killed.
const STOP_LIMIT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(10);

/// A command that was started.
pub struct Job {
    child: Child,
    group: Pid,
}

impl Job {
    /// The input is a file, so a command that does not read it holds nothing up.
    pub fn start(words: &[OsString], input: &str) -> io::Result<Self> {
        let (program, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let mut file = File::from(memfd_create("changes", MemfdFlags::CLOEXEC)?);
        file.write_all(input.as_bytes())?;
        file.rewind()?;
        let child = Command::new(program).args(arguments).stdin(file).process_group(0).spawn()?;
        let group = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        Ok(Self { group: group.expect("it has not been waited for"), child })
    }

    /// Dropping the future loses nothing.
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.child.wait().await
    }

    pub fn signal(&self, signal: Signal) {
        // It fails only if all have ended.
        kill_process_group(self.group, signal).ok();
    }

    /// Sends a signal, and waits until the whole group has ended or has had to be killed.
    pub async fn stop(&mut self, signal: Signal) {
        self.signal(signal);
        // One that has read from the terminal is suspended, and would not see the signal.
        self.signal(Signal::CONT);
        let ended = async {
            self.child.wait().await.ok();
            while is_running(self.group) {
                sleep(POLL).await;
            }
        };
        if timeout(STOP_LIMIT, ended).await.is_err() {
            self.signal(Signal::KILL);
            self.child.wait().await.ok();
        }
    }
}

/// Zombies do not count, since in a container there may be no process that reaps orphans.
fn is_running(group: Pid) -> bool {
    let number = group.as_raw_nonzero().to_string();
    let is_member = |process: std::fs::DirEntry| {
        let stat = std::fs::read(process.path().join("stat")).unwrap_or_default();
        let stat = String::from_utf8_lossy(&stat);
        // The name, which may hold anything, is followed by the state, the parent and the group.
        let mut fields = stat.rsplit(") ").next().unwrap_or_default().split(' ');
        fields.next() != Some("Z") && fields.nth(1) == Some(&number)
    };
    test_kill_process_group(group).is_ok()
        && std::fs::read_dir("/proc").map_or(true, |all| all.flatten().any(is_member))
}
