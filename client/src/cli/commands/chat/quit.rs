//! Ends a chat, on a command or a signal, and closes or detaches its session.

use std::time::Duration;

use cavvy::Error;
use futures_util::StreamExt;
use tokio::time::timeout;

use super::Chat;
use super::input::{self, TerminalSignal};
use crate::commands::latest;
use crate::console::UserInput;
use crate::exit::{ExitCodes, Failure, Signal};
use crate::view::chat;

/// How long each last step may take when the chat ends abruptly.
const QUIT_LIMIT: Duration = Duration::from_secs(2);

/// What happens to the session when the user leaves the chat.
#[derive(Clone, Copy, PartialEq)]
pub enum ExitMode {
    /// The turns are cancelled and the runtime stops.
    Quit,
    /// The turns go on, and the session closes after them.
    Detach,
}

impl Chat<'_> {
    pub(super) fn interrupted(&mut self, was_warned: bool) {
        let is_cancelling = self.turns.cancelled > self.turns.ended;
        if self.exit_mode.is_some() || is_cancelling {
            self.failure = Some(Failure::Signalled(Signal::Interrupt));
        } else if self.piped.is_some() || was_warned {
            self.quit_for(Signal::Interrupt);
        } else if self.is_running() {
            self.cancel();
        } else if self.console.take_message().is_empty() {
            self.is_warned = true;
            self.hint("Press Ctrl-C again to leave, or type /quit.");
        }
    }

    pub(super) fn signalled(&mut self, signal: Signal) {
        match signal {
            Signal::Interrupt => self.typed(UserInput::Interrupt),
            Signal::Terminate if self.exit_mode.is_none() => self.quit_for(signal),
            Signal::Terminate | Signal::Hangup => self.failure = Some(Failure::Signalled(signal)),
        }
    }

    /// As with `run` and `attach`, a signal cancels a turn only if it is this process's own.
    fn quit_for(&mut self, signal: Signal) {
        self.exit_mode = Some(if self.has_own_turn() { ExitMode::Quit } else { ExitMode::Detach });
        self.code = ExitCodes::Usual.signalled(signal);
    }

    fn has_own_turn(&self) -> bool {
        self.turns.own > self.turns.ended || self.messages.is_prompting()
    }

    pub(super) async fn terminal_signal(&mut self, terminal_signal: TerminalSignal) {
        match terminal_signal {
            TerminalSignal::Leave => self.failure = Some(Failure::Signalled(Signal::Terminate)),
            TerminalSignal::Resized => self.terminal.measure(),
            TerminalSignal::Stop => {
                self.console.leave(&mut self.terminal.screen);
                timeout(QUIT_LIMIT, self.terminal.settle()).await.ok();
                input::stop();
                self.resume_terminal();
            }
            TerminalSignal::Continued => self.resume_terminal(),
        }
    }

    fn resume_terminal(&mut self) {
        self.terminal.measure();
        self.console.enter(&mut self.terminal.screen);
    }

    /// Takes the next step out of the conversation, and says whether that was the last.
    pub(super) fn leave(&mut self) -> bool {
        let Some(exit_mode) = self.exit_mode else { return false };
        let is_sent = match exit_mode {
            ExitMode::Quit => !self.messages.is_prompting(),
            ExitMode::Detach => self.jobs.is_empty() && self.messages.waiting.is_empty(),
        };
        if is_sent && !std::mem::replace(&mut self.is_daemon_told, true) {
            self.job(self.tell_daemon(exit_mode), |chat, told| {
                chat.failure = told.err().map(Failure::after_start);
            });
            if self.is_empty() {
                self.events = None;
            }
        }
        self.is_daemon_told
            && self.jobs.is_empty()
            && (exit_mode == ExitMode::Detach || !self.is_running())
    }

    fn is_empty(&self) -> bool {
        self.is_new && self.turns.accepted == 0 && !self.messages.is_prompting()
    }

    fn tell_daemon(&self, exit_mode: ExitMode) -> impl Future<Output = Result<(), Error>> + use<> {
        let ((client, session), is_empty) = (self.client_and_id(), self.is_empty());
        async move {
            match exit_mode {
                _ if is_empty => client.remove(&session, false).await.map(drop),
                ExitMode::Quit => client.close(&session).await.map(drop),
                ExitMode::Detach => client.detach(&session).await.map(drop),
            }
        }
    }

    /// A prompt that is still on its way would open the session again after it has been closed.
    async fn until_accepted(&mut self) {
        while self.messages.is_prompting()
            && let Some(callback) = self.jobs.next().await
        {
            callback(self);
        }
    }

    /// Restores the terminal, and prints the unsent messages and how to come back.
    pub(super) async fn finish(mut self, outcome: Result<(), Failure>) -> Result<i32, Failure> {
        self.console.stop_asking();
        while let Some(event) = self.console.pop() {
            self.show(&event);
        }
        self.view.finish(&mut self.terminal.screen);
        self.console.leave(&mut self.terminal.screen);
        if !self.is_daemon_told {
            // A chat whose reader or terminal has gone cancels its turn, as `run` does.
            let cancels = match outcome {
                Err(Failure::Unwritable) => self.piped.is_some() || self.has_own_turn(),
                Err(Failure::Signalled(Signal::Hangup)) => self.has_own_turn(),
                _ => false,
            };
            let exit_mode = *self.exit_mode.get_or_insert(if cancels {
                ExitMode::Quit
            } else {
                ExitMode::Detach
            });
            timeout(QUIT_LIMIT, self.until_accepted()).await.ok();
            timeout(QUIT_LIMIT, self.tell_daemon(exit_mode)).await.ok();
        } else if outcome == Err(Failure::Signalled(Signal::Hangup)) {
            // The request to close or detach may still be on its way.
            timeout(QUIT_LIMIT, self.jobs.by_ref().count()).await.ok();
        }
        let goes_on = self.is_running() && self.exit_mode != Some(ExitMode::Quit);
        let session = (!self.is_empty()).then_some(&self.session);
        let screen = &mut self.terminal.screen;
        self.messages.unsent().for_each(|text| chat::unsent(text, screen));
        if let Some(session) = session.filter(|_| !screen.setup.json) {
            let is_here =
                crate::input::current_folder().as_deref() == Some(latest::workdir(session));
            chat::farewell(session, goes_on, is_here, screen);
        }
        outcome.map(|()| self.code)
    }
}
