//! The `bash` tool.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use serde::Deserialize;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::ToolOutput;
use super::cut::{Ends, MAX_OUTPUT};

pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
pub(super) const MAX_TIMEOUT: Duration = Duration::from_secs(3600);
/// How long a command that has timed out gets to clean up, and then to die.
const GRACE: Duration = Duration::from_secs(1);
/// What a pipe holds.
const CHUNK: usize = 64 << 10;

/// No one is there to page, to edit or to type a password.
const UNATTENDED: [(&str, &str); 5] = [
    ("TERM", "dumb"),
    ("PAGER", "cat"),
    ("GIT_PAGER", "cat"),
    ("GIT_EDITOR", "true"),
    ("GIT_TERMINAL_PROMPT", "0"),
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Input {
    command: String,
    timeout: Option<f64>,
}

pub(super) async fn run(input: Input, workdir: &Path) -> Result<ToolOutput, String> {
    let asked = input.timeout.filter(|seconds| *seconds > 0.0);
    let limit = asked.map_or(DEFAULT_TIMEOUT, |seconds| {
        Duration::from_secs_f64(seconds.min(MAX_TIMEOUT.as_secs_f64()))
    });
    let mut job = Job::start(&input.command, workdir).map_err(|error| match error.kind() {
        io::ErrorKind::ArgumentListTooLong => {
            "The command is too long. Write it to a file, and run that.".into()
        }
        _ => format!("Cannot start the command: {error}."),
    })?;
    let note = match timeout(limit, job.wait()).await {
        Ok(status) => {
            describe(status.map_err(|error| format!("Cannot wait for the command: {error}."))?)
        }
        Err(_) => {
            job.kill().await;
            let longer = if limit < MAX_TIMEOUT { "give it a longer one, or " } else { "" };
            Some(format!(
                "[killed after its timeout of {limit:?}; {longer}run it in the background]"
            ))
        }
    };
    let mut output = job.finish();
    if let Some(note) = &note {
        output.extend([if output.is_empty() || output.ends_with('\n') { "" } else { "\n" }, note]);
    }
    Ok(ToolOutput { output, is_error: note.is_some(), failed: false })
}

fn describe(status: ExitStatus) -> Option<String> {
    match (status.code(), status.signal()) {
        (Some(0), _) => None,
        (Some(code), _) => Some(format!("[exit code {code}]")),
        (None, signal) => Some(format!("[killed by signal {}]", signal.unwrap_or_default())),
    }
}

/// A shell that leads a process group, with one pipe for its output and its errors.
struct Job {
    child: Child,
    group: Option<Pid>,
    pipe: pipe::Receiver,
    output: Ends,
}

impl Job {
    fn start(line: &str, workdir: &Path) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        let spawn = |shell: &str| {
            let mut command = Command::new(shell);
            command.args(["-c", "--", line]).current_dir(workdir).envs(UNATTENDED).process_group(0);
            command
                .stdin(Stdio::null())
                .stdout(writer.try_clone()?)
                .stderr(writer.try_clone()?)
                .spawn()
        };
        let child = match spawn("bash") {
            Err(error) if error.kind() == io::ErrorKind::NotFound => spawn("sh"),
            child => child,
        }?;
        let group = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        Ok(Self {
            child,
            group,
            pipe: pipe::Receiver::from_owned_fd(reader.into())?,
            output: Ends::new(MAX_OUTPUT),
        })
    }

    /// Collects output until the shell exits. Cancel-safe.
    async fn wait(&mut self) -> io::Result<ExitStatus> {
        let mut buffer = vec![0; CHUNK];
        loop {
            tokio::select! {
                status = self.child.wait() => return status,
                Ok(length @ 1..) = self.pipe.read(&mut buffer) => self.output.push(&buffer[..length]),
            }
        }
    }

    async fn kill(&mut self) {
        for signal in [Signal::TERM, Signal::KILL] {
            // This fails only if the whole group has gone.
            let _ = self.group.map(|group| kill_process_group(group, signal));
            let _ = timeout(GRACE, self.wait()).await;
        }
    }

    /// A child in the background may hold the pipe for ever, so the output ends with what is there.
    fn finish(self) -> String {
        let Self { mut pipe, mut output, .. } = self;
        let mut rest = vec![0; rustix::io::ioctl_fionread(&pipe).unwrap_or(0) as usize];
        let length = rustix::io::read(&pipe, &mut rest[..]).unwrap_or(0);
        output.push(&rest[..length]);
        // Such a child must neither block on a full pipe nor die of a closed one.
        tokio::spawn(async move { tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await });
        // Some servers end a string at a zero byte, or refuse it.
        output.text().replace('\0', "\u{2400}")
    }
}
