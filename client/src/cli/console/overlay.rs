//! Asks for approvals over a program that has the terminal.
//!
//! Only the user can answer. The program's screen is covered and its modes are undone, the
//! terminal's replies never count as keys, and a dialog takes no key until the keyboard has rested
//! since it was drawn.

use std::collections::VecDeque;
use std::time::Duration;

use cavvy::v1::event::Kind;
use cavvy::v1::{Approval, Event, Reason};
use cavvy::{Client, Decision, Error};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until};

use super::dialog::{Content, Dialog, Reply};
use super::keys::{ESCAPE_GAP, KeyParser};
use super::routing::{Origin, Router};
use crate::exit::Failure;
use crate::relay::{self, Relay, Step};
use crate::terminal::screen::{OutputSetup, Screen};

/// How long the keyboard must rest in the middle of a line before a dialog appears.
const TYPING_PAUSE: Duration = Duration::from_secs(1);
/// How long it must rest after that, before keys count. Nobody reads a dialog faster.
const READING_PAUSE: Duration = Duration::from_millis(400);
/// How often a dialog steps aside for a moment, so that the program learns its cursor's position.
const QUERIES_LIMIT: usize = 4;
const CURSOR_QUERY: &[u8] = b"\x1b[6n";
/// How many approvals wait for the dialog. A turn has fewer.
const ASKS_LIMIT: usize = 1024;

/// An approval that was answered, and what the daemon said to that.
type Outcome = (Approval, Result<String, Error>);

/// A [`Relay`], and the dialogs that cover its program.
pub struct Overlay {
    pub relay: Relay,
    /// The keys that are reported and not passed on, when they are pressed with Ctrl.
    pub shortcuts: Vec<u8>,
    client: Client,
    painter: Screen,
    router: Router,
    /// The oldest first. Each has a warning if an answer to it has failed.
    asks: VecDeque<(Approval, String)>,
    /// Notices that wait for the screen.
    page: Option<Content>,
    open: Option<OpenDialog>,
    /// It stays set between two dialogs, so that the program does not show for a moment.
    is_covering: bool,
    answers: FuturesUnordered<BoxFuture<'static, Outcome>>,
    last_read: Instant,
    /// When a dialog may appear.
    due: Instant,
}

struct OpenDialog {
    dialog: Dialog,
    keys: KeyParser,
    attention: Attention,
    queries: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Attention {
    /// The terminal may not have shown it yet.
    Drawing,
    Deaf {
        until: Instant,
    },
    Listening,
}

impl Overlay {
    pub fn new(client: Client, relay: Relay, setup: OutputSetup) -> Self {
        Self {
            relay,
            shortcuts: Vec::new(),
            client,
            painter: Screen::new(OutputSetup { err_colour: setup.out_colour, ..setup }),
            router: Router::default(),
            asks: VecDeque::new(),
            page: None,
            open: None,
            is_covering: false,
            answers: FuturesUnordered::new(),
            last_read: Instant::now(),
            due: Instant::now(),
        }
    }

    /// Takes the program's next output.
    pub fn push(&mut self, bytes: &[u8]) {
        self.relay.push(bytes);
        // Only the terminal knows the answer, and some programs give up if it is late.
        if let Some(open) = self.open.as_mut().filter(|open| open.queries < QUERIES_LIMIT)
            && bytes.windows(CURSOR_QUERY.len()).any(|window| window == CURSOR_QUERY)
        {
            open.queries += 1;
            self.relay.resume();
            self.relay.cover();
            self.draw();
        }
    }

    /// Follows the approvals of a session's events.
    pub fn follow(&mut self, event: &Event) {
        match &event.kind {
            Some(Kind::Approval(approval)) => self.ask(approval.clone()),
            Some(Kind::ApprovalResolved(resolved)) => self.forget(|ask| ask.id == resolved.id),
            Some(Kind::Done(_)) => self.forget(|_| true),
            _ => {}
        }
    }

    pub fn ask(&mut self, approval: Approval) {
        let shown = self.open.as_ref().and_then(|open| open.dialog.approval());
        let mut known = self.asks.iter().map(|(ask, _)| ask).chain(shown);
        if self.asks.len() < ASKS_LIMIT && !known.any(|ask| ask.id == approval.id) {
            self.asks.push_back((approval, String::new()));
        }
    }

    /// Shows messages until the user has read them.
    pub fn tell(&mut self, title: &'static str, messages: Vec<String>) {
        self.page = Some(Content::Notices(title, messages));
    }

    /// Takes away the messages with this title, read or not.
    pub fn withdraw(&mut self, title: &str) {
        let is_it = |content: &Content| matches!(content, Content::Notices(it, _) if *it == title);
        self.page.take_if(|page| is_it(page));
        self.open.take_if(|open| is_it(&open.dialog.content));
    }

    /// Stops this process until the user's shell continues it.
    pub async fn stop(&mut self) -> Result<(), Failure> {
        self.relay.stop().await?;
        if self.open.is_some() {
            self.relay.cover();
            self.draw();
        }
        Ok(())
    }

    /// Waits until one thing has happened, and returns the shortcut if it was one. Dropping the
    /// future loses nothing.
    pub async fn step(&mut self) -> Result<Option<u8>, Failure> {
        self.arrange();
        let wake = match &mut self.open {
            Some(OpenDialog { attention: attention @ Attention::Drawing, .. }) => {
                self.relay.settle().await?;
                *attention = Attention::Deaf { until: Instant::now() + READING_PAUSE };
                return Ok(None);
            }
            Some(OpenDialog { attention: Attention::Deaf { until }, .. }) => Some(*until),
            Some(_) => None,
            None => (!self.asks.is_empty() || self.page.is_some()).then_some(self.due),
        };
        tokio::select! {
            biased;
            Some((approval, outcome)) = self.answers.next() => {
                if let Some(error) = outcome.err().filter(|it| it.reason() != Some(Reason::NotPending)) {
                    self.asks.push_back((approval, format!("your answer did not count: {error}")));
                }
            }
            step = self.relay.step() => match step? {
                Step::Keys(bytes) => return Ok(self.take(&bytes)),
                Step::Resized => self.draw(),
                Step::Progress => {}
            },
            // In a dialog, Esc does what Ctrl-C does.
            () = sleep_until(self.last_read + ESCAPE_GAP), if self.router.holds_escape() => {
                self.router = Router::default();
                self.press(b"\x03", ESCAPE_GAP);
            }
            () = sleep_until(wake.unwrap_or(self.due)), if wake.is_some() => {
                self.open.iter_mut().for_each(|open| open.attention = Attention::Listening);
                self.draw();
            }
        }
        Ok(None)
    }

    /// Opens the next dialog if its time has come. An approval goes before notices.
    fn arrange(&mut self) {
        if !self.asks.is_empty()
            && let Some(open) = self.open.take_if(|open| open.dialog.approval().is_none())
        {
            self.page = Some(open.dialog.content);
        }
        if self.open.is_some() {
            return;
        }
        let is_due = self.is_covering || self.due <= Instant::now();
        let ask = self.asks.pop_front_if(|_| is_due);
        let ask = ask.map(|(ask, warning)| (Content::Approval(ask.into()), warning));
        let next = ask.or_else(|| Some((self.page.take_if(|_| is_due)?, String::new())));
        if std::mem::replace(&mut self.is_covering, next.is_some()) && next.is_none() {
            self.relay.resume();
        }
        let Some((content, warning)) = next else { return };
        let mut dialog = Dialog::new(content);
        dialog.warning = warning;
        self.relay.cover();
        // The bell tells a user who is in another window.
        self.relay.draw("\x07");
        let (keys, attention) = (KeyParser::default(), Attention::Drawing);
        self.open = Some(OpenDialog { dialog, keys, attention, queries: 0 });
        self.draw();
    }

    fn forget(&mut self, is_over: impl Fn(&Approval) -> bool) {
        self.asks.retain(|(ask, _)| !is_over(ask));
        self.open.take_if(|open| open.dialog.approval().is_some_and(is_over));
    }

    fn draw(&mut self) {
        if let Some(OpenDialog { dialog, attention, .. }) = &mut self.open {
            let (size, setup) = (relay::size(), &mut self.painter.setup);
            [setup.err_rows, setup.err_columns] =
                [size.rows, size.columns].map(|cells| (cells > 0).then_some(cells as usize));
            self.relay.draw(&dialog.draw(&self.painter, *attention == Attention::Listening));
        }
    }

    /// Gives each part of the input to the program or to the dialog, or returns it as a shortcut.
    fn take(&mut self, bytes: &[u8]) -> Option<u8> {
        let now = Instant::now();
        let gap = now - std::mem::replace(&mut self.last_read, now);
        let (mut passed, mut typed, mut shortcut) = (Vec::new(), Vec::new(), None);
        self.router.push(bytes, gap, |piece| match piece.origin {
            Origin::Control(key) if self.shortcuts.contains(&key) => shortcut = Some(key),
            Origin::Terminal => passed.extend_from_slice(piece.bytes),
            _ if self.open.is_some() && !piece.is_rest => typed.extend_from_slice(piece.bytes),
            _ => {
                passed.extend_from_slice(piece.bytes);
                self.due = if piece.bytes == b"\r" { now } else { now + TYPING_PAUSE };
            }
        });
        if self.open.is_none() {
            passed.extend_from_slice(self.router.take_unfinished());
        }
        self.relay.send(&passed);
        // An Esc that comes too early makes the dialog wait, as other keys do.
        if !typed.is_empty() || self.router.holds_escape() {
            self.press(&typed, gap);
        }
        shortcut
    }

    fn press(&mut self, bytes: &[u8], gap: Duration) {
        let Some(open) = &mut self.open else { return };
        let keys = open.keys.push(bytes, gap);
        if open.attention != Attention::Listening {
            open.attention = Attention::Drawing;
            return;
        }
        let Some(reply) = keys.iter().find_map(|key| open.dialog.press(key)) else {
            return self.draw();
        };
        let content = self.open.take().map(|open| open.dialog.content);
        if let (Some(Content::Approval(approval)), Reply::Answer(decision, reason)) =
            (content, reply)
        {
            let client = self.client.clone();
            self.answers.push(Box::pin(async move {
                let outcome = match decision {
                    Decision::Refuse => client.refuse(&approval.id, &reason).await,
                    _ => client.answer(&approval.id, decision).await,
                };
                (*approval, outcome)
            }));
        }
    }
}
