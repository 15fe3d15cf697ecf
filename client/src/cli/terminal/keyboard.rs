//! The terminal's input, and its modes.

use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::termios::{self, InputModes, LocalModes, OptionalActions, SpecialCodeIndex, Termios};
use tokio::net::unix::pipe;

/// The sequences that turn bracketed paste on and off.
pub const MARK_PASTES: &str = "\x1b[?2004h";
pub const UNMARK_PASTES: &str = "\x1b[?2004l";
/// The size of the kernel's input buffer for a terminal.
const READ_LIMIT: usize = 4096;
/// How often a background job looks whether it has come to the foreground.
const FOREGROUND_PAUSE: Duration = Duration::from_millis(250);

/// The result of one read from the terminal.
pub enum TerminalRead {
    Bytes(Vec<u8>),
    /// Ctrl-D, where the kernel edits the lines.
    End,
    HungUp,
}

/// The input side of the user's terminal. Dropping it puts the terminal's modes back.
pub struct Keyboard {
    /// Tokio's pipe type serves only to wait for input, so this need not be a pipe or non-blocking.
    file: pipe::Receiver,
    /// The modes to restore, while they are changed.
    saved: Option<Termios>,
}

/// Whether somebody is at a terminal, and could see a question and answer it.
pub fn is_attended() -> bool {
    device().is_some()
}

/// The terminal that answers are read from: standard input, or the controlling terminal if standard
/// input is redirected.
fn device() -> Option<OwnedFd> {
    if !io::stderr().is_terminal() {
        return None;
    }
    if io::stdin().is_terminal() {
        return io::stdin().as_fd().try_clone_to_owned().ok();
    }
    let flags = OFlags::RDONLY | OFlags::NOCTTY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    rustix::fs::open("/dev/tty", flags, Mode::empty()).ok()
}

impl Keyboard {
    pub fn open() -> Option<Self> {
        Some(Self { file: pipe::Receiver::from_owned_fd_unchecked(device()?).ok()?, saved: None })
    }

    /// Standard input, if it is a terminal and this job is in its foreground.
    pub fn of_stdin() -> Option<Self> {
        let stdin = Some(io::stdin()).filter(IsTerminal::is_terminal)?.as_fd().try_clone_to_owned();
        let file = stdin.and_then(pipe::Receiver::from_owned_fd_unchecked).ok()?;
        Some(Self { file, saved: None }).filter(Self::is_foreground)
    }

    /// A job in the background would be stopped for reading, or for changing a mode.
    pub fn is_foreground(&self) -> bool {
        !termios::tcgetpgrp(&self.file).is_ok_and(|group| group != rustix::process::getpgrp())
    }

    /// Waits for input. Dropping the future loses nothing.
    pub async fn read(&self) -> TerminalRead {
        while self.file.readable().await.is_ok() {
            if !self.is_foreground() {
                tokio::time::sleep(FOREGROUND_PAUSE).await;
                continue;
            }
            let attempt = || self.read_now().ok_or(io::ErrorKind::WouldBlock.into());
            if let Ok(read) = self.file.try_io(attempt) {
                return read;
            }
        }
        TerminalRead::HungUp
    }

    /// What has been typed by now, also in a line that has not been ended.
    pub fn take_typed(&self) -> Vec<u8> {
        if !self.is_foreground() {
            return Vec::new();
        }
        let by_line = termios::tcgetattr(&self.file).ok();
        let by_line = by_line.filter(|modes| modes.local_modes.contains(LocalModes::ICANON));
        if let Some(mut modes) = by_line.clone() {
            disable_canonical_mode(&mut modes);
            self.set(&modes).ok();
        }
        let read = self.read_now();
        if let Some(modes) = by_line {
            self.set(&modes).ok();
        }
        match read {
            Some(TerminalRead::Bytes(bytes)) => bytes,
            Some(TerminalRead::End | TerminalRead::HungUp) | None => Vec::new(),
        }
    }

    /// Makes every key arrive at once, unechoed, and with no meaning to the kernel.
    pub fn enter_raw_mode(&mut self) -> io::Result<()> {
        let mut modes = self.saved.clone().map_or_else(|| termios::tcgetattr(&self.file), Ok)?;
        self.saved = Some(modes.clone());
        disable_canonical_mode(&mut modes);
        modes.local_modes -= LocalModes::ECHO | LocalModes::ISIG | LocalModes::IEXTEN;
        modes.input_modes -= InputModes::IXON | InputModes::ICRNL | InputModes::INLCR;
        self.set(&modes)
    }

    /// The same, and leaves the output as it is too, for a program that has a terminal of its own.
    pub fn enter_relay_mode(&mut self) -> io::Result<()> {
        let mut modes = self.saved.clone().map_or_else(|| termios::tcgetattr(&self.file), Ok)?;
        self.saved = Some(modes.clone());
        modes.make_raw();
        self.set(&modes)
    }

    pub fn restore(&mut self) {
        if let Some(saved) = self.saved.take().filter(|_| self.is_foreground()) {
            // It fails only on a terminal that has gone.
            self.set(&saved).ok();
        }
    }

    fn set(&self, modes: &Termios) -> io::Result<()> {
        let set = || termios::tcsetattr(&self.file, OptionalActions::Now, modes);
        Ok(rustix::io::retry_on_intr(set)?)
    }

    fn read_now(&self) -> Option<TerminalRead> {
        let mut files = [PollFd::new(&self.file, PollFlags::IN)];
        let poll = || rustix::event::poll(&mut files, Some(&Timespec::default()));
        if rustix::io::retry_on_intr(poll) == Ok(0) {
            return None;
        }
        let mut bytes = Vec::with_capacity(READ_LIMIT);
        let read = || rustix::io::read(&self.file, rustix::buffer::spare_capacity(&mut bytes));
        match rustix::io::retry_on_intr(read) {
            Err(Errno::AGAIN) => None,
            Ok(1..) => Some(TerminalRead::Bytes(bytes)),
            Ok(0) if !files[0].revents().contains(PollFlags::HUP) => Some(TerminalRead::End),
            Ok(0) | Err(_) => Some(TerminalRead::HungUp),
        }
    }
}

fn disable_canonical_mode(modes: &mut Termios) {
    modes.local_modes -= LocalModes::ICANON;
    modes.special_codes[SpecialCodeIndex::VMIN] = 1;
    modes.special_codes[SpecialCodeIndex::VTIME] = 0;
}

impl Drop for Keyboard {
    fn drop(&mut self) {
        // This sequence normally goes through the output's queue, which a panic leaves unwritten.
        if self.saved.is_some() && std::thread::panicking() {
            io::stderr().write_all(UNMARK_PASTES.as_bytes()).ok();
        }
        self.restore();
    }
}
