//! Programs on a pseudo-terminal of a sandbox.
//!
//! A [`Terminal`] keeps a screen for clients that come and go. `exec` has the simpler case of one
//! command for one caller.

mod attachment;
pub mod exec;
mod program;
mod submit_keys;

use std::process::ExitStatus;

use cavvy_proto::v1;
use cavvy_sandbox::{Command, Control, Pty};
use cavvy_screen::Screen;
use tokio::sync::watch;

use self::program::{Program, size};
use self::submit_keys::SubmitKeys;

/// How many rows that have scrolled off the screen a new client gets.
const HISTORY: usize = 500;
/// The output that may wait for a client, and the input that may wait for a program. After that,
/// the writer waits.
const MAX_UNSENT: usize = 256 << 10;
const MAX_TYPED: usize = 64 << 10;
/// How much output the model takes at once. A few bytes can make it clear a whole screen.
const READ: usize = 4 << 10;

/// A screen on which programs run one after another, and which at most one client sees.
#[derive(Clone)]
pub struct Terminal {
    state: watch::Sender<State>,
}

struct State {
    /// Those of the latest client.
    settings: v1::TerminalSettings,
    screen: Screen,
    typed: Vec<u8>,
    submit_keys: SubmitKeys,
    client: Option<Client>,
    /// How many clients there have been, and how many programs.
    clients: u64,
    programs: u64,
    end: Option<Result<ExitStatus, String>>,
}

struct Client {
    number: u64,
    unsent: Vec<u8>,
}

impl State {
    fn send(&mut self, bytes: &[u8]) {
        if let Some(client) = &mut self.client {
            client.unsent.extend_from_slice(bytes);
        }
    }

    fn output(&mut self, bytes: &[u8]) {
        let shown = self.screen.feed(bytes);
        self.send(&shown);
        if self.client.is_none() && self.typed.len() < MAX_TYPED {
            self.typed.extend_from_slice(self.screen.answers());
        }
    }

    fn has_room(&self) -> bool {
        self.client.as_ref().is_none_or(|client| client.unsent.len() < MAX_UNSENT)
    }

    fn resize(&mut self, new: v1::TerminalSize) {
        self.settings.size = Some(new);
        self.screen.resize(size(Some(new)));
    }
}

impl Terminal {
    pub fn new(settings: v1::TerminalSettings) -> Self {
        let screen = Screen::new(size(settings.size), HISTORY);
        let (typed, submit_keys, client, end) = Default::default();
        let state =
            State { settings, screen, typed, submit_keys, client, clients: 0, programs: 0, end };
        Self { state: watch::Sender::new(state) }
    }

    /// Runs a program to its end, on a new pseudo-terminal and with the terminal's variables.
    /// Dropping the future hangs it up. Either way its modes are undone. Input from before its
    /// start is kept for it.
    pub async fn run(
        &self,
        sandbox: &Control,
        command: Command,
    ) -> Result<ExitStatus, cavvy_sandbox::Error> {
        let settings = self.state.borrow().settings.clone();
        let Program { pty, mut exit } = Program::start(sandbox, command, settings).await?;
        self.state.send_modify(|state| state.programs += 1);
        let _running = Running { terminal: self, number: self.state.borrow().programs };
        let relaying = async {
            tokio::join!(self.read(&pty), self.write(&pty), self.follow_size(&pty));
            std::future::pending().await
        };
        let status = tokio::select! {
            status = exit.wait() => status,
            never = relaying => never,
        };
        for piece in pty.read_rest().chunks(READ) {
            self.state.send_modify(|state| state.output(piece));
            tokio::task::yield_now().await;
        }
        Ok(status)
    }

    /// Shows a line of cavvy's own. It is for the time while no program runs.
    pub fn show(&self, text: &str) {
        let text = text.replace(|it: char| it.is_control() && it != '\n', " ");
        let line = format!("{}\r\n", text.trim_end().replace('\n', "\r\n"));
        self.state.send_modify(|state| state.output(line.as_bytes()));
    }

    /// Ends the client's stream after the output so far, with the exit status or the cause. The
    /// terminal stays closed: a later client gets the last screen and the same end.
    pub fn close(&self, end: Result<ExitStatus, String>) {
        self.state.send_modify(|state| _ = state.end.get_or_insert(end));
    }

    /// Uses up one of the user's presses of a key that can send a prompt, if any is left.
    pub fn take_submit_key(&self) -> bool {
        self.state.send_if_modified(|state| state.submit_keys.take())
    }

    /// Returns once there is a client.
    pub async fn attached(&self) {
        self.until(|state| state.client.is_some()).await;
    }

    /// Returns once there is no client, as is the case before the first.
    pub async fn detached(&self) {
        self.until(|state| state.client.is_none()).await;
    }

    async fn until(&self, holds: impl FnMut(&State) -> bool) {
        // It cannot fail, since this is a sender.
        let _ = self.state.subscribe().wait_for(holds).await;
    }

    async fn read(&self, pty: &Pty) {
        while let Ok(bytes) = pty.read(READ).await {
            self.state.send_modify(|state| state.output(&bytes));
            self.until(State::has_room).await;
            tokio::task::yield_now().await;
        }
    }

    async fn write(&self, pty: &Pty) {
        let mut typed = Vec::new();
        while pty.write(&typed).await.is_ok() {
            self.until(|state| !state.typed.is_empty()).await;
            self.state.send_modify(|state| typed = std::mem::take(&mut state.typed));
        }
    }

    async fn follow_size(&self, pty: &Pty) {
        loop {
            let now = size(self.state.borrow().settings.size);
            pty.resize(now.rows(), now.columns());
            self.until(|state| size(state.settings.size) != now).await;
        }
    }
}

/// Cleans up after a program, however its run ends.
struct Running<'a> {
    terminal: &'a Terminal,
    number: u64,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.terminal.state.send_modify(|state| {
            // An aborted task may be dropped only after the next program has begun.
            if state.programs == self.number {
                let reset = state.screen.end_program();
                state.send(&reset);
                state.typed.clear();
            }
        });
    }
}
