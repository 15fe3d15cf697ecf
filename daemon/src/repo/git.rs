//! git in a sandbox.

use std::io::{self, Cursor};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use crate::request::{Reason, Refusal};
use crate::runtime::JobSandbox;

/// The most that is read into memory from one command.
const MAX_OUTPUT: u64 = 256 << 20;
/// No hook or monitor runs, and nothing is written that outlives the command unasked.
const SETTINGS: [&str; 5] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "gc.auto=0",
    "maintenance.auto=false",
    "log.showSignature=false",
];

/// Runs git's commands in one sandbox.
pub struct Git {
    pub sandbox: JobSandbox,
    /// Each as `NAME=VALUE`. They win over every configuration file.
    pub settings: Vec<String>,
}

impl Git {
    pub fn new(sandbox: JobSandbox, settings: &[&str]) -> Self {
        let settings = SETTINGS.iter().chain(settings).map(|it| (*it).into()).collect();
        let mut git = Self { sandbox, settings };
        git.set("GIT_TERMINAL_PROMPT", "0");
        git.set("GIT_ALLOW_PROTOCOL", "https:http");
        git
    }

    /// Sets a variable for the commands that follow.
    pub fn set(&mut self, name: &str, value: impl Into<String>) {
        self.sandbox.env.retain(|(other, _)| other != name);
        self.sandbox.env.push((name.into(), value.into()));
    }

    pub async fn pipe(
        &self,
        args: &[&str],
        input: impl AsyncRead + Unpin,
        output: impl AsyncWrite + Unpin,
    ) -> Result<(), Refusal> {
        let settings = self.settings.iter().flat_map(|setting| ["-c", setting]);
        let argv = ["git"].into_iter().chain(settings).chain(args.iter().copied());
        let (name, argv) = (args[0], argv.map(String::from).collect());
        match self.sandbox.run(argv, input, output).await {
            Ok((status, _)) if status.success() => Ok(()),
            Ok((status, said)) => Err(failed(format!("git {name} ended with {status}:\n{said}"))),
            Err(error) => Err(failed(format!(
                "cannot run git {name}: {error}; the daemon's machine needs git, and room on its disk"
            ))),
        }
    }

    /// A command's output.
    pub async fn bytes(&self, args: &[&str], input: Vec<u8>) -> Result<Vec<u8>, Refusal> {
        let ((writer, reader), mut output) = (tokio::io::duplex(64 << 10), Vec::new());
        // A command that prints more fails, because its pipe is closed.
        let read = async { reader.take(MAX_OUTPUT).read_to_end(&mut output).await };
        let (ran, read) = tokio::join!(self.pipe(args, Cursor::new(input), writer), read);
        ran.and(read.map_err(Refusal::storage)).map(|_| output)
    }

    /// The same as text, without the end of its last line.
    pub async fn text(&self, args: &[&str], input: impl Into<Vec<u8>>) -> Result<String, Refusal> {
        let output = self.bytes(args, input.into()).await?;
        Ok(String::from_utf8_lossy(&output).trim_end_matches('\n').into())
    }

    /// The id of the object that a revision names, if it names one.
    pub async fn resolve(&self, revision: &str) -> Result<Option<String>, Refusal> {
        let found =
            self.text(&["cat-file", "--batch-check=%(objectname)"], format!("{revision}\n"));
        Ok(Some(found.await?).filter(|id| is_id(id)))
    }

    /// The contents of objects, in the order of their ids.
    pub async fn objects(&self, ids: &[&str]) -> Result<Vec<Vec<u8>>, Refusal> {
        let output = self.bytes(&["cat-file", "--batch=%(objectsize)"], lines(ids)).await?;
        let mut rest = &output[..];
        let mut next = |id| {
            let missing =
                || failed(format!("the repository lacks the object {id}; run `git fetch`"));
            let (size, body) = cut(rest, b'\n').ok_or_else(missing)?;
            let size = String::from_utf8_lossy(size).parse().map_err(|_| missing())?;
            let (object, after) = body.split_at_checked(size).ok_or_else(missing)?;
            rest = after.get(1..).unwrap_or_default();
            Ok(object.to_vec())
        };
        ids.iter().map(&mut next).collect()
    }
}

pub fn failed(message: impl std::fmt::Display) -> Refusal {
    Refusal::new(Reason::GitFailed, message)
}

pub fn unexpected(command: &str) -> Refusal {
    failed(format!(
        "cannot understand what git {command} has printed; check the repository with `git fsck`"
    ))
}

pub fn scratch_failed(error: io::Error) -> Refusal {
    Refusal::storage(format!("cannot prepare the commit in the state folder: {error}"))
}

pub fn is_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub fn lines(items: &[&str]) -> Vec<u8> {
    items.iter().flat_map(|item| item.bytes().chain([b'\n'])).collect()
}

/// What comes before and after the first `separator`.
pub fn cut(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    memchr::memchr(separator, bytes).map(|at| (&bytes[..at], &bytes[at + 1..]))
}

/// The records of a command's output under `-z`.
pub fn records(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split(|&byte| byte == 0).filter(|record| !record.is_empty())
}
