//! Any command as the harness: its input, output and exit code pass through.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use bytes::{Bytes, BytesMut};
use cavvy_proto::v1::{Output, OutputStream, TerminalSettings};
use cavvy_sandbox::{Command, Control, Error, Process};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;

use super::{Fault, Report};
use crate::request::backend::{TerminalInput, TerminalInputs};
use crate::terminal;

/// The most that one event carries, which is what a pipe holds.
const CHUNK: usize = 64 << 10;
/// Chunks that wait in each direction. After that, the writer waits.
const QUEUED_CHUNKS: usize = 32;

/// The command's end of the channels that carry its input and output.
#[derive(Debug)]
pub struct CommandStreams {
    stdin: mpsc::Receiver<Bytes>,
    output: mpsc::Sender<(OutputStream, Bytes)>,
    terminal: Option<watch::Receiver<TerminalSettings>>,
}

/// The caller's end of the channels that carry a command's input and output. Each chunk of output
/// arrives here before its event is journaled, so the caller gets all of it although the journal
/// keeps only its two ends, and a slow caller slows the command and not the session. The command
/// goes on if this is dropped, unless it is on a terminal, which is then hung up.
pub struct CallerStreams {
    stdin: mpsc::Sender<Bytes>,
    output: mpsc::Receiver<(OutputStream, Bytes)>,
    terminal: Option<watch::Sender<TerminalSettings>>,
}

/// A command's output. Its input is passed on for as long as this is kept.
pub struct CommandOutput {
    pub chunks: mpsc::Receiver<(OutputStream, Bytes)>,
    _feeder: AbortOnDropHandle<()>,
}

/// With settings, the command runs on a terminal.
pub fn connection(terminal: Option<TerminalSettings>) -> (CallerStreams, CommandStreams) {
    let (stdin_in, stdin_out) = mpsc::channel(4);
    // What waits here still has to be shown after Ctrl-C.
    let (output_in, output_out) = mpsc::channel(if terminal.is_some() { 2 } else { QUEUED_CHUNKS });
    let (terminal_in, terminal_out) = terminal.map(watch::channel).unzip();
    (
        CallerStreams { stdin: stdin_in, output: output_out, terminal: terminal_in },
        CommandStreams { stdin: stdin_out, output: output_in, terminal: terminal_out },
    )
}

impl CallerStreams {
    pub fn has_terminal(&self) -> bool {
        self.terminal.is_some()
    }

    pub fn feed(self, mut input: TerminalInputs) -> CommandOutput {
        let Self { stdin, output, terminal } = self;
        let feeder = tokio::spawn(async move {
            while let Some(next) = input.next().await {
                match (next, &terminal) {
                    // Input that the command no longer reads is dropped.
                    (TerminalInput::Bytes(bytes), _) => drop(stdin.send(bytes.into()).await),
                    (TerminalInput::Resize(size), Some(terminal)) => {
                        terminal.send_modify(|settings| settings.size = Some(size));
                    }
                    (TerminalInput::Resize(_) | TerminalInput::Redraw, _) => {}
                }
            }
        });
        CommandOutput { chunks: output, _feeder: AbortOnDropHandle::new(feeder) }
    }
}

impl CommandOutput {
    pub fn into_stream(self) -> BoxStream<'static, Output> {
        let Self { chunks, _feeder: feeder } = self;
        let output = move |(stream, bytes): (OutputStream, Bytes)| {
            let _lives_with_the_stream = &feeder;
            Output { stream: stream.into(), data: bytes.into(), ..Output::default() }
        };
        ReceiverStream::new(chunks).map(output).boxed()
    }
}

/// Runs a command to its end. The last report is `Exited` or `Lost`.
pub async fn run(
    sandbox: Control,
    command: Command,
    streams: CommandStreams,
    reports: mpsc::Sender<Report>,
) {
    let sink = Sink { caller: streams.output, reports };
    let (input, output) = (streams.stdin, &sink.caller);
    let (ended, newline) = match streams.terminal {
        Some(settings) => {
            let journal = |bytes| sink.journal(OutputStream::Stdout, bytes);
            let streams = terminal::exec::Streams { settings, input, output };
            (terminal::exec::run(&sandbox, command, streams, journal).await, "\r\n")
        }
        None => (async { Ok(pump(sandbox.spawn(command).await?, input, &sink).await) }.await, "\n"),
    };
    let last = match ended {
        Ok(status) => Report::Exited(status),
        Err(Error::Spawn { program, source }) => {
            let (code, why) = match source.kind() {
                io::ErrorKind::NotFound => (127, "no such command in the sandbox".to_owned()),
                _ => (126, source.to_string()),
            };
            let message = format!("cavvy: cannot run {program:?}: {why}{newline}");
            sink.put(OutputStream::Stderr, message.into()).await;
            Report::Exited(ExitStatus::from_raw(code << 8))
        }
        Err(error) => Report::Lost(Fault::Other(format!("did not start: {error}"))),
    };
    let _ = sink.reports.send(last).await;
}

struct Sink {
    caller: mpsc::Sender<(OutputStream, Bytes)>,
    reports: mpsc::Sender<Report>,
}

impl Sink {
    async fn put(&self, stream: OutputStream, bytes: Bytes) {
        let _ = self.caller.send((stream, bytes.clone())).await;
        self.journal(stream, bytes).await;
    }

    async fn journal(&self, stream: OutputStream, bytes: Bytes) {
        let _ = self.reports.send(Report::Output(stream, bytes)).await;
    }
}

async fn pump(process: Process, mut input: mpsc::Receiver<Bytes>, sink: &Sink) -> ExitStatus {
    let Process { mut stdin, stdout, stderr, mut exit } = process;
    let _feeder = AbortOnDropHandle::new(tokio::spawn(async move {
        while let Some(bytes) = input.recv().await
            && stdin.write_all(&bytes).await.is_ok()
        {}
    }));
    let mut out = Source::new(OutputStream::Stdout, stdout);
    let mut err = Source::new(OutputStream::Stderr, stderr);
    let status = loop {
        let (stream, bytes) = tokio::select! {
            Some(bytes) = out.next(), if out.open => (out.stream, bytes),
            Some(bytes) = err.next(), if err.open => (err.stream, bytes),
            status = exit.wait() => break status,
        };
        sink.put(stream, bytes).await;
    };
    for mut source in [out, err] {
        // A child that it left behind may hold the pipe open and write for ever, so the output
        // ends with what is there now.
        let mut left = rustix::io::ioctl_fionread(&source.pipe).unwrap_or(0);
        while left > 0
            && let Some(bytes) = source.next().await
        {
            left = left.saturating_sub(bytes.len() as u64);
            sink.put(source.stream, bytes).await;
        }
        // In a sandbox that stays, such a child must not die of a closed pipe.
        tokio::spawn(
            async move { tokio::io::copy(&mut source.pipe, &mut tokio::io::sink()).await },
        );
    }
    status
}

struct Source {
    stream: OutputStream,
    pipe: pipe::Receiver,
    buffer: BytesMut,
    open: bool,
}

impl Source {
    fn new(stream: OutputStream, pipe: pipe::Receiver) -> Self {
        Self { stream, pipe, buffer: BytesMut::new(), open: true }
    }

    /// Cancel-safe.
    async fn next(&mut self) -> Option<Bytes> {
        if self.buffer.capacity() < CHUNK / 16 {
            self.buffer = BytesMut::with_capacity(CHUNK);
        }
        self.open = matches!(self.pipe.read_buf(&mut self.buffer).await, Ok(1..));
        self.open.then(|| self.buffer.split().freeze())
    }
}

/// What a command printed, each stream without its middle if it was long.
pub struct Captured {
    /// 128+N for signal N.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a command to its end with this input, and keeps about `limit` bytes of each output.
pub async fn capture(
    sandbox: Control,
    command: Command,
    stdin: Bytes,
    limit: usize,
) -> Result<Captured, String> {
    let (CallerStreams { stdin: input, .. }, streams) = connection(None);
    let _ = input.try_send(stdin);
    drop(input);
    let (sender, mut reports) = mpsc::channel(QUEUED_CHUNKS);
    let _running = AbortOnDropHandle::new(tokio::spawn(run(sandbox, command, streams, sender)));
    let mut kept = [Vec::new(), Vec::new()];
    loop {
        match reports.recv().await {
            Some(Report::Output(stream, bytes)) => {
                let kept = &mut kept[usize::from(stream == OutputStream::Stderr)];
                kept.extend_from_slice(&bytes);
                if kept.len() > 4 * limit {
                    kept.drain(limit..kept.len() - limit);
                }
            }
            Some(Report::Exited(status)) => {
                let text = |bytes: Vec<u8>| {
                    crate::text::without_middle(&String::from_utf8_lossy(&bytes), limit)
                        .into_owned()
                };
                let [stdout, stderr] = kept.map(text);
                let code = status.code().unwrap_or(128 + status.signal().unwrap_or_default());
                return Ok(Captured { code, stdout, stderr });
            }
            Some(Report::Lost(Fault::Other(cause))) => return Err(cause),
            _ => return Err("was lost".into()),
        }
    }
}
