//! Joins the user's terminal to a program that runs on a pseudo-terminal of the sandbox.
//!
//! The daemon has filtered the output, but it or its runner may be anybody's, so it is filtered
//! here again. That also tells which modes to undo, and keeps the screen for a redraw.

use std::collections::VecDeque;
use std::future::{pending, poll_fn};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::task::Poll;
use std::time::Duration;

use cavvy::TerminalInput;
use cavvy::v1::{TerminalSettings, TerminalSize};
use cavvy_screen::{Screen, Size};
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::signal::unix::{self, SignalKind};
use tokio::sync::mpsc;

use crate::exit::{Failure, Signal};
use crate::input;
use crate::terminal::Terminal;
use crate::terminal::keyboard::{Keyboard, MARK_PASTES, TerminalRead, UNMARK_PASTES};
use crate::terminal::screen::Stream;

/// How much output waits while the program is out of sight. Of more, only the screen is kept.
const HELD_LIMIT: usize = 4 << 20;
/// How many reads of the keyboard wait for a program that takes none. Then the terminal holds them.
const UNSENT_LIMIT: usize = 256;
/// How many bytes of cavvy's own lines wait for the main screen. Further ones are dropped.
const NOTES_LIMIT: usize = 64 << 10;
/// How long a terminal gets to take the sequences that restore it, when there is no time to wait.
const RESTORE_LIMIT: Duration = Duration::from_secs(1);
/// The usual signals that would end this process, beside those that every command handles.
const FATAL: [SignalKind; 4] = [
    SignalKind::quit(),
    SignalKind::user_defined1(),
    SignalKind::user_defined2(),
    SignalKind::alarm(),
];
const COVER: &str = "\x1b[?1049h\x1b[H\x1b[2J";
const UNCOVER: &str = "\x1b[m\x1b[?25h\x1b[?1049l";

/// What [`Relay::step`] has waited for.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// Input from the terminal. The program gets it only through [`Relay::send`].
    Keys(Vec<u8>),
    /// The terminal has a new size, so a cover has to be drawn again.
    Resized,
    /// Something was written or sent.
    Progress,
}

/// What the terminal shows.
#[derive(Clone, Copy, PartialEq)]
enum Showing {
    /// It is as it was found.
    Nothing,
    Program,
    /// A page of cavvy's own, on the alternate screen.
    Cover,
}

/// The user's terminal, while a program has it. Dropping it restores the terminal, also in a panic.
///
/// It begins suspended. Call [`Self::resume`], and then [`Self::step`] in a loop.
pub struct Relay {
    screen: Screen,
    showing: Showing,
    /// The output that came while the program was out of sight.
    held: Vec<u8>,
    /// Whether the terminal lacks some of what `screen` has had.
    is_behind: bool,
    notes: Vec<u8>,
    output: Terminal,
    /// Absent unless standard input is a terminal that this process may read.
    keyboard: Option<Keyboard>,
    /// The size that the program knows.
    size: TerminalSize,
    unsent: VecDeque<TerminalInput>,
    input: mpsc::Sender<TerminalInput>,
    resized: unix::Signal,
    continued: unix::Signal,
    /// Each with its number.
    fatal: Vec<(unix::Signal, i32)>,
}

/// The settings of the user's terminal, or the usual ones if there is none.
pub fn settings() -> TerminalSettings {
    cavvy::terminal_settings(size())
}

pub fn size() -> TerminalSize {
    let (out, err, input) = (io::stdout(), io::stderr(), io::stdin());
    let mut files = [out.as_fd(), err.as_fd(), input.as_fd()].into_iter();
    let size = files.find_map(|file| rustix::termios::tcgetwinsize(file).ok());
    size.map(|it| TerminalSize { rows: it.ws_row.into(), columns: it.ws_col.into() })
        .unwrap_or_default()
}

impl Relay {
    /// Also gives the program's input. If standard input is no terminal, that is simply it.
    pub fn new() -> Result<(Self, BoxStream<'static, TerminalInput>), Failure> {
        let listen = |kind| {
            unix::signal(kind)
                .map_err(|error| Failure::invalid(format!("cannot take signals: {error}")))
        };
        let (keyboard, size) = (Keyboard::of_stdin(), size());
        let (input, mut typed) = mpsc::channel(1);
        let stream = match keyboard {
            Some(_) => stream::poll_fn(move |context| typed.poll_recv(context)).boxed(),
            None => input::forwarded().map(TerminalInput::Bytes).boxed(),
        };
        let relay = Self {
            screen: Screen::new(Size::new(size.rows, size.columns), 0),
            showing: Showing::Nothing,
            held: Vec::new(),
            is_behind: false,
            notes: Vec::new(),
            output: Terminal::new(false),
            keyboard,
            size,
            unsent: VecDeque::new(),
            input,
            resized: listen(SignalKind::window_change())?,
            continued: listen(SignalKind::from_raw(rustix::process::Signal::CONT.as_raw()))?,
            fatal: FATAL
                .iter()
                .map(|&kind| Ok((listen(kind)?, kind.as_raw_value())))
                .collect::<Result<_, Failure>>()?,
        };
        Ok((relay, stream))
    }

    /// Whether standard input and standard output are both the user's terminal.
    pub fn is_interactive(&self) -> bool {
        self.keyboard.is_some() && io::stdout().is_terminal()
    }

    /// Takes the program's next output.
    pub fn push(&mut self, bytes: &[u8]) {
        if self.showing == Showing::Program {
            let shown = self.screen.feed(bytes);
            self.write(&shown);
            return self.show_notes();
        }
        self.held.extend_from_slice(bytes);
        if self.held.len() > HELD_LIMIT {
            self.screen.feed(&std::mem::take(&mut self.held));
            self.is_behind = true;
        }
    }

    /// Whether no more output should be pushed until [`Self::step`] has written some.
    pub fn is_full(&self) -> bool {
        self.output.screen.is_full()
    }

    /// Passes input on to the program.
    pub fn send(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.unsent.push_back(TerminalInput::Bytes(bytes.into()));
        }
    }

    /// Puts whole lines of cavvy's own into the program's output, once that is on the main screen.
    pub fn note(&mut self, lines: &[u8]) {
        if self.notes.len() < NOTES_LIMIT {
            self.notes.extend(String::from_utf8_lossy(lines).replace('\n', "\r\n").bytes());
        }
        self.show_notes();
    }

    /// Shows the program, after [`Self::new`], [`Self::cover`] or [`Self::suspend`].
    pub fn resume(&mut self) {
        let redraw = match std::mem::replace(&mut self.showing, Showing::Program) {
            Showing::Program => return,
            Showing::Cover => {
                self.write([UNMARK_PASTES, UNCOVER].concat().as_bytes());
                if self.is_behind { self.screen.come_back() } else { self.screen.uncover() }
            }
            Showing::Nothing => self.screen.come_back(),
        };
        self.enter_raw_mode();
        self.write(&redraw);
        self.is_behind = false;
        let held = std::mem::take(&mut self.held);
        self.push(&held);
        self.follow_size();
    }

    /// Hides the program behind an empty page, for [`Self::draw`]. Keys then come in their plain
    /// encodings and pastes are marked. The program runs on, and its output waits.
    pub fn cover(&mut self) {
        self.resume_if_suspended();
        if std::mem::replace(&mut self.showing, Showing::Cover) == Showing::Program {
            let undo = self.screen.undo_modes();
            self.write(&[&undo, COVER.as_bytes(), MARK_PASTES.as_bytes()].concat());
        }
    }

    /// Writes on the cover, unfiltered. A line feed does not return the carriage.
    pub fn draw(&mut self, text: &str) {
        if self.showing == Showing::Cover {
            self.write(text.as_bytes());
        }
    }

    /// Waits until the terminal has taken all that was pushed or drawn.
    pub async fn settle(&mut self) -> Result<(), Failure> {
        self.output.settle().await
    }

    /// Gives the terminal back as it was found, with the cursor below the program's text.
    pub async fn suspend(&mut self) -> Result<(), Failure> {
        self.leave();
        let written = self.output.settle().await;
        self.keyboard.iter_mut().for_each(Keyboard::restore);
        written
    }

    /// Stops this process until the user's shell continues it. An interface has no shell above it
    /// in the sandbox, so its Ctrl-Z has to be answered with this, and not be sent.
    pub async fn stop(&mut self) -> Result<(), Failure> {
        self.suspend().await?;
        // The kernel ignores it where no shell could continue this process.
        let _ =
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::TSTP);
        self.resume();
        Ok(())
    }

    /// Writes, sends and reads until one thing has happened. Dropping the future loses nothing.
    pub async fn step(&mut self) -> Result<Step, Failure> {
        let is_reading = self.showing != Showing::Nothing && self.unsent.len() < UNSENT_LIMIT;
        let read = async {
            match self.keyboard.as_ref().filter(|_| is_reading) {
                Some(keyboard) => keyboard.read().await,
                None => pending().await,
            }
        };
        let fatal = poll_fn(|context| {
            let mut all = self.fatal.iter_mut();
            let came = all.find_map(|(signal, number)| {
                signal.poll_recv(context).is_ready().then_some(*number)
            });
            came.map_or(Poll::Pending, Poll::Ready)
        });
        tokio::select! {
            biased;
            room = self.input.clone().reserve_owned(), if !self.unsent.is_empty() => {
                // Input that the program no longer takes is dropped.
                room.ok().zip(self.unsent.pop_front()).map(|(room, next)| room.send(next));
            }
            signal = fatal => {
                self.restore();
                std::process::exit(128 + signal);
            }
            // A shell sets the terminal's modes when its job is stopped.
            _ = self.continued.recv() => self.enter_raw_mode(),
            _ = self.resized.recv() => {
                self.follow_size();
                return Ok(Step::Resized);
            }
            read = read => match read {
                TerminalRead::Bytes(bytes) => return Ok(Step::Keys(bytes)),
                TerminalRead::End | TerminalRead::HungUp => {
                    self.keyboard = None;
                    return Err(Failure::Signalled(Signal::Hangup));
                }
            },
            written = self.output.advance() => written?,
        }
        Ok(Step::Progress)
    }

    fn resume_if_suspended(&mut self) {
        if self.showing == Showing::Nothing {
            self.resume();
        }
    }

    fn write(&mut self, bytes: &[u8]) {
        self.output.screen.raw(Stream::Out, bytes);
    }

    fn enter_raw_mode(&mut self) {
        if let Some(keyboard) = &mut self.keyboard
            && self.showing != Showing::Nothing
        {
            // It fails only on a terminal that has gone, which the next read reports.
            keyboard.enter_relay_mode().ok();
        }
    }

    /// A program that is out of sight is not told, since it might wait for the answer to a query.
    fn follow_size(&mut self) {
        let now = size();
        if self.showing == Showing::Program && std::mem::replace(&mut self.size, now) != now {
            self.screen.resize(Size::new(now.rows, now.columns));
            self.unsent.push_back(TerminalInput::Resize(now));
        }
    }

    fn show_notes(&mut self) {
        if !self.notes.is_empty() && self.showing == Showing::Program && !self.screen.is_alternate()
        {
            let start = if self.screen.is_at_line_start() { "" } else { "\r\n" };
            let notes = [start.as_bytes(), &std::mem::take(&mut self.notes)].concat();
            self.push(&notes);
        }
    }

    fn leave(&mut self) {
        if self.showing != Showing::Nothing {
            self.resume();
            let is_seen = io::stdout().is_terminal();
            let last = if is_seen { self.screen.leave() } else { self.screen.undo_modes() };
            let notes = std::mem::take(&mut self.notes);
            self.write(&[last, notes].concat());
            self.showing = Showing::Nothing;
        }
    }

    fn restore(&mut self) {
        if std::thread::panicking() {
            // The model may be what has failed.
            let covered = if self.showing == Showing::Cover {
                [UNMARK_PASTES, UNCOVER].concat()
            } else {
                String::new()
            };
            self.write(&[covered.into(), self.screen.undo_modes()].concat());
        } else {
            self.leave();
        }
        self.output.settle_within(RESTORE_LIMIT);
        self.keyboard.iter_mut().for_each(Keyboard::restore);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.restore();
    }
}
