//! Signals, and the ways out of a conversation.

use std::time::Duration;

use cavvy::Error;
use futures_util::StreamExt;
use tokio::time::timeout;

use super::Chat;
use super::input::{self, Heard};
use crate::console::Typed;
use crate::exit::{Codes, Failure, Signal};
use crate::view::chat;

/// How long the daemon gets to hear of it when the conversation breaks off.
const PARTING_LIMIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Leaving {
    /// The turns are cancelled and the runtime stops.
    Quit,
    /// The turns go on, and the session closes after them.
    Detach,
}

impl Chat<'_> {
    pub(super) fn interrupted(&mut self, was_warned: bool) {
        let is_cancelling = self.turns.cancelled > self.turns.ended;
        if self.leaving.is_some() || is_cancelling {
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
            Signal::Interrupt => self.typed(Typed::Interrupt),
            Signal::Terminate if self.leaving.is_none() => self.quit_for(signal),
            Signal::Terminate | Signal::Hangup => self.failure = Some(Failure::Signalled(signal)),
        }
    }

    /// As with `run` and `attach`, a signal cancels a turn only if it is this process's own.
    fn quit_for(&mut self, signal: Signal) {
        self.leaving = Some(if self.has_own_turn() { Leaving::Quit } else { Leaving::Detach });
        self.code = Codes::Usual.signalled(signal);
    }

    fn has_own_turn(&self) -> bool {
        self.turns.own > self.turns.ended || self.messages.is_prompting()
    }

    pub(super) async fn heard(&mut self, heard: Heard) {
        match heard {
            Heard::Leave => self.failure = Some(Failure::Signalled(Signal::Terminate)),
            Heard::Resized => self.terminal.measure(),
            Heard::Stop => {
                self.console.leave(&mut self.terminal.screen);
                timeout(PARTING_LIMIT, self.terminal.settle()).await.ok();
                input::stop();
                self.heard_continue();
            }
            Heard::Continued => self.heard_continue(),
        }
    }

    fn heard_continue(&mut self) {
        self.terminal.measure();
        self.console.enter(&mut self.terminal.screen);
    }

    /// Takes the next step out of the conversation, and says whether that was the last.
    pub(super) fn leave(&mut self) -> bool {
        let Some(leaving) = self.leaving else { return false };
        let is_sent = match leaving {
            Leaving::Quit => !self.messages.is_prompting(),
            Leaving::Detach => self.jobs.is_empty() && self.messages.waiting.is_empty(),
        };
        if is_sent && !std::mem::replace(&mut self.has_parted, true) {
            self.job(self.parting(leaving), |chat, parted| {
                chat.failure = parted.err().map(Failure::midway);
            });
            if self.is_empty() {
                self.events = None;
            }
        }
        self.has_parted
            && self.jobs.is_empty()
            && (leaving == Leaving::Detach || !self.is_running())
    }

    fn is_empty(&self) -> bool {
        self.is_new && self.turns.accepted == 0 && !self.messages.is_prompting()
    }

    fn parting(&self, leaving: Leaving) -> impl Future<Output = Result<(), Error>> + use<> {
        let ((client, session), is_empty) = (self.line(), self.is_empty());
        async move {
            match leaving {
                _ if is_empty => client.remove(&session, false).await.map(drop),
                Leaving::Quit => client.close(&session).await.map(drop),
                Leaving::Detach => client.detach(&session).await.map(drop),
            }
        }
    }

    /// A prompt that is still on its way would open the session again after it has been closed.
    async fn until_accepted(&mut self) {
        while self.messages.is_prompting()
            && let Some(sequel) = self.jobs.next().await
        {
            sequel(self);
        }
    }

    /// Puts the terminal back, and says what is left.
    pub(super) async fn part(mut self, outcome: Result<(), Failure>) -> Result<i32, Failure> {
        self.console.stop_asking();
        while let Some(event) = self.console.pop() {
            self.show(&event);
        }
        self.view.finish(&mut self.terminal.screen);
        self.console.leave(&mut self.terminal.screen);
        if !self.has_parted {
            // A chat whose reader or terminal has gone cancels its turn, as `run` does.
            let cancels = match outcome {
                Err(Failure::Unwritable) => self.piped.is_some() || self.has_own_turn(),
                Err(Failure::Signalled(Signal::Hangup)) => self.has_own_turn(),
                _ => false,
            };
            let leaving =
                *self.leaving.get_or_insert(if cancels { Leaving::Quit } else { Leaving::Detach });
            timeout(PARTING_LIMIT, self.until_accepted()).await.ok();
            timeout(PARTING_LIMIT, self.parting(leaving)).await.ok();
        } else if outcome == Err(Failure::Signalled(Signal::Hangup)) {
            // The request to close or detach may still be on its way.
            timeout(PARTING_LIMIT, self.jobs.by_ref().count()).await.ok();
        }
        let goes_on = self.is_running() && self.leaving != Some(Leaving::Quit);
        let session = (!self.is_empty()).then_some(&self.session);
        let screen = &mut self.terminal.screen;
        self.messages.unsent().for_each(|text| chat::unsent(text, screen));
        if let Some(session) = session.filter(|_| !screen.setup.json) {
            chat::farewell(session, goes_on, screen);
        }
        outcome.map(|()| self.code)
    }
}
