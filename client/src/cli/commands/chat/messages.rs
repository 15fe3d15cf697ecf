//! Sends the user's messages in order, each as a new prompt or into the running turn.

use std::collections::VecDeque;

use cavvy::v1::{Image, Reason, User, UserSource};
use cavvy::{Error, TurnOptions};
use tokio::time::Instant;

use super::{Chat, ExitMode};
use crate::exit::Failure;
use crate::view::chat;

/// How many messages may wait to be sent, and how many are remembered as shown.
const QUEUE_LIMIT: usize = 64;
/// What the daemon puts before a message that goes into a running turn.
const SAID: &str = "The owner says: ";

/// The user's messages that wait to be sent, are being sent, or have been echoed already.
#[derive(Default)]
pub struct Messages {
    pub waiting: VecDeque<String>,
    sending: Option<(Delivery, String)>,
    /// They go with the first prompt that is accepted.
    images: Vec<Image>,
    /// The turn that could not take the first waiting message, which is thus the next prompt.
    missed: Option<u32>,
    /// Whether Ctrl-C came while a prompt was on its way.
    cancel_when_accepted: bool,
    /// Messages that are on the screen already, and whose events have not come.
    shown: VecDeque<String>,
}

/// Whether a message starts a turn, or goes into the running one.
#[derive(Clone, Copy, PartialEq)]
enum Delivery {
    Prompt,
    Say,
}

impl Messages {
    pub fn with_images(images: Vec<Image>) -> Self {
        Self { images, ..Self::default() }
    }

    fn add(&mut self, text: &str) -> Result<(), Failure> {
        if self.waiting.len() >= QUEUE_LIMIT {
            return Err(Failure::invalid(format!("{QUEUE_LIMIT} messages are waiting already")));
        }
        self.waiting.push_back(text.to_owned());
        Ok(())
    }

    pub fn is_prompting(&self) -> bool {
        matches!(self.sending, Some((Delivery::Prompt, _)))
    }

    pub fn was_shown(&mut self, user: &User) -> bool {
        let text = match user.source() {
            UserSource::Prompt => &user.text,
            UserSource::Say => user.text.strip_prefix(SAID).unwrap_or(&user.text),
            UserSource::Nudge | UserSource::Continuation | UserSource::Unspecified => return false,
        };
        let position = self.shown.iter().position(|shown| shown == text);
        position.and_then(|position| self.shown.remove(position)).is_some()
    }

    /// The messages that the daemon has not confirmed.
    pub fn unsent(&self) -> impl Iterator<Item = &String> {
        self.sending.iter().map(|(_, text)| text).chain(&self.waiting)
    }
}

impl Chat<'_> {
    pub(super) fn queue(&mut self, text: String) {
        if let Err(failure) = self.messages.add(&text) {
            return self.fail(&text, failure);
        }
        if self.piped.is_none() {
            if self.messages.shown.len() == QUEUE_LIMIT {
                self.messages.shown.pop_front();
            }
            self.messages.shown.push_back(text);
        }
    }

    /// Sends the next message, if the one before it has arrived and something can take it.
    pub(super) fn send(&mut self) {
        let turns = &self.turns;
        let delivery = match () {
            () if self.messages.sending.is_some() || self.exit_mode == Some(ExitMode::Quit) => {
                return;
            }
            () if !self.is_running() || self.messages.missed == Some(turns.accepted) => {
                Delivery::Prompt
            }
            // A running turn takes only text.
            () if !self.messages.images.is_empty() => Delivery::Prompt,
            () if turns.started > turns.ended.max(turns.cancelled) => Delivery::Say,
            // The turn has yet to start, or is ending. A conversation that is leaving cannot wait.
            () if self.exit_mode.is_some() => Delivery::Prompt,
            () => return,
        };
        let Some(text) = self.messages.waiting.pop_front() else { return };
        self.messages.sending = Some((delivery, text.clone()));
        let ((client, session), latest) = (self.client_and_id(), self.turns.accepted);
        if delivery == Delivery::Prompt {
            self.turns.began = Instant::now();
        }
        let options =
            TurnOptions::new(self.settings.clone()).images(self.messages.images.clone()).keep(true);
        let call = async move {
            match delivery {
                Delivery::Prompt => Ok(client.resume(&session[..], &text, options).await?.number()),
                Delivery::Say => client.say(&session, &text).await,
            }
        };
        self.job(call, move |chat, outcome| chat.sent(outcome, latest));
    }

    fn sent(&mut self, outcome: Result<u32, Error>, latest: u32) {
        let Some((delivery, text)) = self.messages.sending.take() else { return };
        let cancel_when_accepted = std::mem::take(&mut self.messages.cancel_when_accepted);
        match outcome {
            Ok(turn) if delivery == Delivery::Prompt => {
                self.accepted(turn);
                self.messages.images.clear();
                if cancel_when_accepted {
                    self.cancel();
                }
            }
            Ok(_) => {}
            Err(error)
                if delivery == Delivery::Say && error.reason() == Some(Reason::NoRunningTurn) =>
            {
                self.messages.missed = Some(latest);
                self.messages.waiting.push_front(text);
            }
            Err(error) => self.fail(&text, error.into()),
        }
    }

    pub(super) fn accepted(&mut self, turn: u32) {
        (self.turns.accepted, self.turns.own) = (self.turns.accepted.max(turn), turn);
    }

    /// Cancels the running turn, and any that wait behind it.
    pub(super) fn cancel(&mut self) {
        self.messages.cancel_when_accepted = self.messages.is_prompting();
        self.turns.cancelled = self.turns.accepted;
        // Whoever stops the agent does not want it started again by what they had typed.
        for text in self.messages.waiting.drain(..) {
            chat::unsent(&text, &mut self.terminal.screen);
        }
        let (client, session) = self.client_and_id();
        self.job(async move { client.cancel(&session, None).await }, |chat, outcome| {
            if let Err(error) = outcome {
                chat.turns.cancelled = 0;
                chat.complain(error);
            }
        });
    }

    fn fail(&mut self, text: &str, failure: Failure) {
        self.complain(failure);
        chat::unsent(text, &mut self.terminal.screen);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_65th_waiting_message_is_refused() {
        let mut messages = Messages::default();
        (0..64).for_each(|_| messages.add("early").unwrap());
        assert!(messages.add("late").is_err());
        // A message that its turn could not take comes back, even to a full queue.
        messages.waiting.push_front("early".into());
        assert!(messages.add("late").is_err());
        assert_eq!(messages.waiting, ["early"; 65]);
    }
}
