//! One command on a pseudo-terminal, for the caller of `Exec`.
//!
//! The caller gets the output directly, so a key's echo does not wait for the journal. The journal
//! gets it only until the first input, because from then on it may repeat what was typed.

use std::process::ExitStatus;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{self, OutputStream};
use cavvy_sandbox::{Command, Control, Error, Pty};
use cavvy_screen::Filter;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::{mpsc, watch};

use super::program::{Program, size};
use crate::request::backend::Items;

const READ: usize = 64 << 10;
/// Ctrl-D. A terminal has no lasting end of input, so once the caller's has ended it is repeated.
const END_OF_FILE: &[u8] = b"\x04";
const END_OF_FILE_PAUSE: Duration = Duration::from_millis(200);

/// The command's end of what connects it with its caller.
pub struct Streams<'a> {
    pub settings: watch::Receiver<v1::TerminalSettings>,
    pub input: mpsc::Receiver<Bytes>,
    pub output: &'a mpsc::Sender<(OutputStream, Bytes)>,
}

/// Runs a command to its end. It is hung up if the caller leaves. `journal` gets the output to keep.
pub async fn run<Kept: Future<Output = ()>>(
    sandbox: &Control,
    command: Command,
    Streams { mut settings, input, output }: Streams<'_>,
    journal: impl Fn(Bytes) -> Kept,
) -> Result<ExitStatus, Error> {
    let first = settings.borrow_and_update().clone();
    let Program { pty, mut exit } = Program::start(sandbox, command, first).await?;
    let (mut filter, has_input) = (Filter::default(), AtomicBool::new(false));
    let pass_on = |bytes: Vec<u8>| {
        let (journal, is_kept) = (&journal, !has_input.load(Ordering::Relaxed));
        async move {
            if !bytes.is_empty() {
                let bytes = Bytes::from(bytes);
                let _ = output.send((OutputStream::Stdout, bytes.clone())).await;
                if is_kept {
                    journal(bytes).await;
                }
            }
        }
    };
    let reading = async {
        loop {
            tokio::select! {
                Ok(bytes) = pty.read(READ) => pass_on(filter.feed(&bytes)).await,
                status = exit.wait() => break Some(status),
                () = output.closed() => break None,
            }
        }
    };
    let writing = async {
        // A new size takes effect before the keys that came after it.
        tokio::join!(biased; follow_size(&pty, settings), write(&pty, input, &has_input));
        std::future::pending().await
    };
    let status = tokio::select! {
        status = reading => status,
        never = writing => never,
    };
    pass_on([filter.feed(&pty.read_rest()), filter.reset()].concat()).await;
    drop(pty);
    Ok(match status {
        Some(status) => status,
        None => exit.wait().await,
    })
}

async fn write(pty: &Pty, mut input: mpsc::Receiver<Bytes>, has_input: &AtomicBool) {
    while let Some(bytes) = input.recv().await {
        has_input.fetch_or(!bytes.is_empty(), Ordering::Relaxed);
        let _ = pty.write(&bytes).await;
    }
    while pty.write(END_OF_FILE).await.is_ok() {
        tokio::time::sleep(END_OF_FILE_PAUSE).await;
    }
}

async fn follow_size(pty: &Pty, mut settings: watch::Receiver<v1::TerminalSettings>) {
    while settings.changed().await.is_ok() {
        let size = size(settings.borrow_and_update().size);
        pty.resize(size.rows(), size.columns());
    }
}

/// Puts the output between a turn's `started` and its `done`, as events with no sequence number.
/// The events that hold the journal's copy lose their data, unless there is no other: in a repeat.
pub fn interleave(
    events: Items<v1::Event>,
    output: BoxStream<'static, v1::Output>,
) -> Items<v1::Event> {
    let merge = Merge { events, output: output.fuse(), turn: None, is_live: false, done: None };
    stream::try_unfold(merge, |mut merge| async { Ok(merge.next().await?.map(|it| (it, merge))) })
        .boxed()
}

struct Merge {
    events: Items<v1::Event>,
    output: stream::Fuse<BoxStream<'static, v1::Output>>,
    /// The session and the turn, once that has started.
    turn: Option<(String, u32)>,
    /// Whether `output` has given anything.
    is_live: bool,
    /// It waits for the rest of the output.
    done: Option<v1::Event>,
}

impl Merge {
    async fn next(&mut self) -> crate::request::backend::Result<Option<v1::Event>> {
        if self.done.is_none() {
            let event = tokio::select! {
                event = self.events.try_next() => event?,
                Some(output) = self.output.next(), if self.turn.is_some() => {
                    return Ok(Some(self.event(output)));
                }
            };
            let Some(mut event) = event else { return Ok(None) };
            match &mut event.kind {
                Some(Kind::Started(_)) => self.turn = Some((event.session.clone(), event.turn)),
                Some(Kind::Output(kept)) if self.is_live => *kept = v1::Output::default(),
                // The command sends each piece before it journals that.
                Some(Kind::Output(_)) => {
                    if let Some(output) = self.output.next().await {
                        return Ok(Some(self.event(output)));
                    }
                }
                _ => {}
            }
            if self.turn.is_none() || !matches!(event.kind, Some(Kind::Done(_))) {
                return Ok(Some(event));
            }
            self.done = Some(event);
        }
        Ok(match self.output.next().await {
            Some(output) => Some(self.event(output)),
            None => self.done.take(),
        })
    }

    fn event(&mut self, output: v1::Output) -> v1::Event {
        self.is_live = true;
        let (session, turn) = self.turn.clone().unwrap_or_default();
        let (time, kind) = (Some(SystemTime::now().into()), Some(Kind::Output(output)));
        v1::Event { session, turn, time, kind, ..Default::default() }
    }
}
