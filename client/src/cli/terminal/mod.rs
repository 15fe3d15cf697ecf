//! Writes standard output and standard error, in order, from a thread that may block.
//!
//! A reader that stops reading then holds up only the output: signals are still seen, and a turn
//! can still be cancelled. The thread starts with the first byte.

pub mod escape;
pub mod footer;
pub mod keyboard;
pub mod screen;

use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::fs::FileType;
use rustix::io::Errno;
use tokio::sync::{mpsc, oneshot, watch};

use self::screen::{OutputChunk, OutputSetup, Screen, Stream};
use crate::exit::Failure;

/// How many batches may wait for the thread. Then the command waits, and so does the daemon.
const QUEUE_LIMIT: usize = 8;
/// The time between two frames of the spinner.
pub const FRAME: Duration = Duration::from_millis(100);

/// Standard output and standard error: a [`Screen`], and the thread that writes it.
pub struct Terminal {
    pub screen: Screen,
    queue: mpsc::Sender<Vec<OutputChunk>>,
    /// `None` once the thread has been started.
    writer: Option<Writer>,
    result: oneshot::Receiver<io::Result<()>>,
    /// How many batches the thread has been given, and how many it has written.
    given: u64,
    written: watch::Receiver<u64>,
}

/// The writing thread's ends of the channels.
struct Writer {
    batches: mpsc::Receiver<Vec<OutputChunk>>,
    count: watch::Sender<u64>,
    report: oneshot::Sender<io::Result<()>>,
}

impl Writer {
    fn run(mut self) {
        let written = std::iter::from_fn(|| self.batches.blocking_recv()).try_for_each(|batch| {
            batch.iter().try_for_each(write).map(|()| self.count.send_modify(|count| *count += 1))
        });
        self.report.send(written).ok();
    }
}

impl Terminal {
    pub fn new(json: bool) -> Self {
        let (queue, batches) = mpsc::channel(QUEUE_LIMIT);
        let (count, written) = watch::channel(0);
        let (report, result) = oneshot::channel();
        let writer = Some(Writer { batches, count, report });
        Self { screen: Screen::new(detect(json)), queue, writer, result, given: 0, written }
    }

    /// Hands what the screen holds to the thread. Dropping the future loses nothing.
    pub async fn flush(&mut self) -> Result<(), Failure> {
        if self.screen.is_empty() {
            return Ok(());
        }
        self.start();
        let room = self.queue.reserve().await.map_err(|_| Failure::Unwritable)?;
        room.send(self.screen.take());
        self.given += 1;
        Ok(())
    }

    fn start(&mut self) {
        if let Some(writer) = self.writer.take() {
            // A failure drops the channels, which is how the rest of this type learns of it.
            std::thread::Builder::new().spawn(|| writer.run()).ok();
        }
    }

    /// Blocks until all output so far has been written, or until the limit.
    pub fn settle_within(&mut self, limit: Duration) {
        let deadline = Instant::now() + limit;
        while !(self.queue.is_closed()
            || self.screen.is_empty() && *self.written.borrow() == self.given)
            && Instant::now() < deadline
        {
            self.start();
            if let Some(room) = self.queue.try_reserve().ok().filter(|_| !self.screen.is_empty()) {
                room.send(self.screen.take());
                self.given += 1;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Flushes if a whole batch has been gathered.
    pub async fn flush_if_full(&mut self) -> Result<(), Failure> {
        if self.screen.is_full() { self.flush().await } else { Ok(()) }
    }

    /// Waits until all output so far has been written. Dropping the future loses nothing.
    pub async fn settle(&mut self) -> Result<(), Failure> {
        self.flush().await?;
        let written = self.written.wait_for(|written| *written == self.given).await;
        written.map(drop).map_err(|_| Failure::Unwritable)
    }

    /// Finds the terminal's present size.
    pub fn measure(&mut self) {
        self.screen.setup.err_columns = columns(io::stderr());
        self.screen.setup.err_rows = rows(io::stderr());
    }

    /// Flushes if there is something to flush, and otherwise waits for a write to fail.
    pub async fn advance(&mut self) -> Result<(), Failure> {
        if self.screen.is_empty() {
            self.queue.closed().await;
            return Err(Failure::Unwritable);
        }
        self.flush().await
    }

    /// Draws the spinner's next frame, for the terminal's present width.
    pub fn spin(&mut self, label: &str) {
        self.measure();
        self.screen.spin(label);
    }

    /// Waits for work, with a spinner if there is a label.
    pub async fn spin_while<T>(
        &mut self,
        label: Option<&str>,
        work: impl Future<Output = T>,
    ) -> Result<T, Failure> {
        let (mut work, label) = (std::pin::pin!(work), label.filter(|_| self.screen.setup.spinner));
        loop {
            tokio::select! {
                outcome = &mut work => {
                    self.screen.hide_spinner();
                    return Ok(outcome);
                }
                () = tokio::time::sleep(FRAME), if label.is_some() => {}
            }
            self.spin(label.unwrap_or_default());
            self.flush().await?;
        }
    }

    /// Waits until everything is written, or says why it was not.
    pub async fn finish(mut self) -> io::Result<()> {
        self.screen.hide_spinner();
        self.flush().await.ok();
        drop(self.queue);
        if self.writer.is_some() {
            return Ok(());
        }
        self.result.await.unwrap_or_else(|_| Err(io::Error::other("no thread could be started")))
    }
}

fn write(piece: &OutputChunk) -> io::Result<()> {
    let (out, err) = (io::stdout(), io::stderr());
    let file = match piece.stream {
        Stream::Out => out.as_fd(),
        Stream::Err => err.as_fd(),
    };
    let mut rest = &piece.bytes[..];
    while !rest.is_empty() {
        match blocking(file, PollFlags::OUT, || rustix::io::write(file, rest))? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => rest = &rest[written..],
        }
    }
    Ok(())
}

/// Makes a call block, even on a descriptor that the parent process left non-blocking.
pub fn blocking<T>(
    file: impl AsFd,
    ready: PollFlags,
    mut call: impl FnMut() -> rustix::io::Result<T>,
) -> rustix::io::Result<T> {
    loop {
        match call() {
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => {
                let mut files = [PollFd::new(&file, ready)];
                rustix::io::retry_on_intr(|| rustix::event::poll(&mut files, None))?;
            }
            other => return other,
        }
    }
}

/// Writes a message straight to standard error, bypassing the queue.
pub fn complain(message: &str) {
    io::stderr().write_all(format!("cavvy: {}\n", escape::text(message)).as_bytes()).ok();
}

fn detect(json: bool) -> OutputSetup {
    let (out, err) = (io::stdout(), io::stderr());
    let (out_terminal, err_terminal) = (out.is_terminal(), err.is_terminal());
    let capable = std::env::var_os("TERM").is_none_or(|term| term != "dumb");
    let colour = capable && cavvy_proto::variable("NO_COLOR").is_none();
    let shared = match (rustix::fs::fstat(&out), rustix::fs::fstat(&err)) {
        (Ok(out), Ok(err)) => {
            // What goes into a pipe may come out on the same terminal, as it does through `tee`.
            let stored = FileType::from_raw_mode(out.st_mode) == FileType::RegularFile;
            (out.st_dev, out.st_ino) == (err.st_dev, err.st_ino) || (err_terminal && !stored)
        }
        _ => true,
    };
    OutputSetup {
        json,
        out_terminal,
        err_terminal,
        out_colour: colour && out_terminal,
        err_colour: colour && err_terminal,
        out_columns: out_terminal.then(|| columns(&out)).flatten(),
        err_columns: err_terminal.then(|| columns(&err)).flatten(),
        err_rows: err_terminal.then(|| rows(&err)).flatten(),
        spinner: capable && err_terminal && !json,
        shared,
    }
}

fn rows(terminal: impl AsFd) -> Option<usize> {
    Some(rustix::termios::tcgetwinsize(terminal).ok()?.ws_row.into()).filter(|&rows| rows > 0)
}

fn columns(terminal: impl AsFd) -> Option<usize> {
    let size = rustix::termios::tcgetwinsize(terminal).ok()?;
    Some(size.ws_col.into()).filter(|&columns| columns > 0)
}
