//! A program on a pseudo-terminal, as an emulator shows it.

use std::fs::File;
use std::time::Instant;

use cavvy_tests::DEADLINE;
use cavvy_tests::fixture::{Cli, Process, eventually};
use rustix::fs::{Mode, OFlags};
use rustix::termios::{LocalModes, tcgetattr};

pub const BANNER: &str = "approval required";

pub struct Screen {
    pub process: Process,
    emulator: vt100::Parser,
    seen: usize,
}

impl Screen {
    pub fn of(cli: Cli) -> Self {
        // It is tall enough for nothing to scroll away.
        Self { process: cli.spawn(), emulator: vt100::Parser::new(400, 160, 0), seen: 0 }
    }

    pub fn text(&mut self) -> String {
        let bytes = self.process.stdout_from(self.seen);
        self.seen += bytes.len();
        self.emulator.process(&bytes);
        self.emulator.screen().contents()
    }

    pub fn count(&mut self, text: &str) -> usize {
        self.text().matches(text).count()
    }

    #[track_caller]
    pub fn until(&mut self, what: &str, holds: impl Fn(&str) -> bool) {
        let start = Instant::now();
        while !holds(&self.text()) {
            assert!(start.elapsed() < DEADLINE, "waited in vain for {what}:\n{}", self.text());
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
    }

    /// Waits until the screen has the text this many times.
    #[track_caller]
    pub fn wait(&mut self, text: &str, times: usize) {
        self.until(&format!("{text:?} {times} times"), |all| all.matches(text).count() >= times);
    }

    /// Waits until a chat has shown the end of this many turns, and is ready for the next.
    #[track_caller]
    pub fn ready(&mut self, turns: usize) {
        self.until(&format!("the end of turn {turns}"), |all| {
            let ended = all.lines().filter(|line| line.contains(" changed · ")).count();
            ended == turns && all.trim_end().lines().rev().take(2).any(|l| l.starts_with("ready"))
        });
    }

    pub fn line(&mut self, line: &str) {
        self.process.send(format!("{line}\r"));
    }

    /// Answers the banner with this number, from 1.
    #[track_caller]
    pub fn answer(&mut self, banner: usize, answer: &str) {
        self.wait(BANNER, banner);
        self.line(answer);
    }

    /// The session that the screen names first.
    pub fn session(&mut self) -> String {
        self.wait("session ", 1);
        self.until("a whole id", |all| all.split_once("session ").unwrap().1.contains('\n'));
        self.text().split_once("session ").unwrap().1.split_whitespace().next().unwrap().into()
    }

    /// Makes the program end, asserts its code and that it has left the terminal as it found it,
    /// and returns the screen.
    #[track_caller]
    pub fn end(mut self, code: i32, cause: impl FnOnce(&mut Self)) -> String {
        let path = format!("/proc/{}/fd/2", self.process.pid());
        let flags = OFlags::RDONLY | OFlags::NOCTTY | OFlags::CLOEXEC;
        let terminal = File::from(rustix::fs::open(path, flags, Mode::empty()).unwrap());
        cause(&mut self);
        eventually("the program exits", || self.process.has_exited());
        let usual = LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
        assert!(tcgetattr(&terminal).unwrap().local_modes.contains(usual), "{}", self.text());
        drop(terminal);
        self.emulator.process(&self.process.finish().exited(code).stdout[self.seen..]);
        assert!(!self.emulator.screen().bracketed_paste());
        self.emulator.screen().contents()
    }

    #[track_caller]
    pub fn quit(self) -> String {
        self.end(0, |chat| chat.line("/quit"))
    }
}
