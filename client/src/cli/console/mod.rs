//! Terminal input: prompts for approvals, and reads the chat's messages.
//!
//! An approval is shown as a banner, and only a line that was begun after that can answer it. So a
//! banner waits until the output before it has been written and the typing has paused, and all
//! input up to then goes where it would have gone without the question. While a program has
//! the terminal, `overlay` asks in a `dialog` instead.

mod approval_queue;
mod dialog;
mod editing;
mod editor;
mod history;
mod keys;
mod lines;
mod overlay;
mod routing;

use std::collections::VecDeque;
use std::future::pending;
use std::time::Duration;

use cavvy::v1::event::Kind;
use cavvy::v1::{Event, Reason};
use cavvy::{Client, Decision, Error};
use futures_util::future::BoxFuture;
use futures_util::stream::{BoxStream, FuturesUnordered};
use futures_util::{StreamExt, TryStreamExt};
use tokio::time::{Instant, sleep_until};

use self::approval_queue::{ApprovalQueue, PromptState};
use self::editing::Editing;
use self::lines::{Lines, OtherInput};
pub use self::overlay::Overlay;
use crate::exit::Failure;
use crate::terminal::Terminal;
pub use crate::terminal::keyboard::is_attended;
use crate::terminal::keyboard::{self, Keyboard, MARK_PASTES, TerminalRead, UNMARK_PASTES};
use crate::terminal::screen::{Screen, Stream, Style};
use crate::view::chat::{HelpLine, StatusLine};
use crate::view::{self, approvals};

/// How long the keyboard must rest in the middle of a line before a banner appears. Otherwise the
/// rest of a sentence would answer it.
const TYPING_PAUSE: Duration = Duration::from_secs(1);

/// How long the next banner waits after an answer, so that a doubled one cannot approve it unread.
const REPEAT_PAUSE: Duration = Duration::from_millis(400);

/// What was typed, other than an answer.
#[derive(Debug, PartialEq)]
pub enum UserInput {
    Line(String),
    Interrupt,
    End,
    Suspend,
    HungUp,
}

/// Who edits the line that is being typed.
enum InputMode {
    /// This program edits the line.
    Editing(Box<Editing>),
    /// The kernel does.
    Lines(Lines),
}

/// Prompts for approvals at the terminal, sends the answers, and passes other input on.
pub struct Console {
    client: Client,
    keyboard: Option<Keyboard>,
    mode: InputMode,
    queue: ApprovalQueue,
    /// The slash commands. One typed at an approval prompt does not answer it.
    commands: Vec<HelpLine>,
    typed: VecDeque<UserInput>,
    last_read: Instant,
    /// When the next banner may appear.
    due: Instant,
    /// Whether the blank line above the next banner has been given to the screen.
    is_announced: bool,
    answers: FuturesUnordered<BoxFuture<'static, (String, Result<String, Error>)>>,
}

impl Console {
    /// A console that reads the terminal only for answers. With no terminal, or under `--json`,
    /// it asks nothing and every event passes.
    pub fn new(client: Client, screen: &Screen) -> Self {
        let keyboard = if screen.setup.json { None } else { Keyboard::open() };
        let mut queue = ApprovalQueue::default();
        if keyboard.is_none() {
            queue.pass_all();
        }
        Self {
            client,
            keyboard,
            mode: InputMode::Lines(Lines::default()),
            queue,
            commands: Vec::new(),
            typed: VecDeque::new(),
            last_read: Instant::now(),
            due: Instant::now(),
            is_announced: false,
            answers: FuturesUnordered::new(),
        }
    }

    /// Whether standard input is the keyboard that answers come from.
    pub fn has_stdin(&self) -> bool {
        self.keyboard.is_some() && std::io::IsTerminal::is_terminal(&std::io::stdin())
    }

    /// If a command's input and the answers come from one terminal, returns the command's part.
    pub fn share_stdin(&mut self) -> Option<BoxStream<'static, Vec<u8>>> {
        let is_foreground = self.keyboard.as_ref().is_some_and(Keyboard::is_foreground);
        (self.has_stdin() && is_foreground).then(|| {
            let (lines, input) = Lines::for_command();
            self.mode = InputMode::Lines(lines);
            input
        })
    }

    /// Takes messages too from now on, with a line editor if the terminal can show one.
    pub fn take_messages(&mut self, commands: Vec<HelpLine>, screen: &mut Screen) {
        self.commands.clone_from(&commands);
        self.mode = InputMode::Editing(Box::new(Editing::new(commands)));
        if !(screen.setup.spinner && screen.setup.out_terminal && self.enter(screen)) {
            self.mode = InputMode::Lines(Lines::of(OtherInput::Messages));
        }
    }

    /// Sets the terminal up for the line editor, if there is one, and says whether it has.
    pub fn enter(&mut self, screen: &mut Screen) -> bool {
        let keyboard =
            self.keyboard.as_mut().filter(|_| matches!(self.mode, InputMode::Editing(_)));
        let entered = keyboard.is_some_and(|keyboard| keyboard.enter_raw_mode().is_ok());
        if entered {
            screen.begin_footer(MARK_PASTES);
        }
        entered
    }

    /// Leaves the terminal as it was found, once the screen has been written.
    pub fn leave(&mut self, screen: &mut Screen) {
        screen.end_footer(UNMARK_PASTES);
        self.keyboard.iter_mut().for_each(Keyboard::restore);
    }

    /// Prepares for a stream that begins with a session's stored events, at `from`.
    pub async fn replay(&mut self, session: &str, from: u64) -> Result<(), Error> {
        if self.keyboard.is_none() {
            return Ok(());
        }
        let mut waiting = Vec::new();
        if from > 1 {
            let pending = self.client.approvals(Some(session)).await?.map_ok(|pending| Event {
                session: pending.session,
                kind: pending.approval.map(Kind::Approval),
                ..Default::default()
            });
            waiting = pending.try_collect().await?;
        }
        self.queue.replay(from, self.client.session(session).await?.last_seq, waiting);
        Ok(())
    }

    pub fn push(&mut self, event: Event) {
        self.queue.push(event);
    }

    /// Asks nothing further, and lets the events that were held back pass.
    pub fn stop_asking(&mut self) {
        self.queue.pass_all();
    }

    /// The next event to show. Call it until there is none before each [`Self::step`].
    pub fn pop(&mut self) -> Option<Event> {
        let was_asking = self.is_asking();
        let event = self.queue.pop();
        if was_asking && !self.is_asking() {
            // An answer that is on its way was meant for this question, and not for the next.
            self.due = Instant::now() + TYPING_PAUSE;
            match &mut self.mode {
                InputMode::Editing(editing) => drop(editing.answer.take()),
                InputMode::Lines(lines) => {
                    lines.drop_answer();
                    self.keyboard.iter().for_each(|keyboard| drop(keyboard.take_typed()));
                }
            }
        }
        event
    }

    /// The next thing that was typed. Call it until there is none before each [`Self::step`].
    pub fn typed(&mut self, screen: &mut Screen) -> Option<UserInput> {
        // Keys are pressed one at a time, since each can change what the next one means.
        while self.typed.is_empty() {
            let is_answer = self.is_asking();
            let InputMode::Editing(editing) = &mut self.mode else { break };
            let key = editing.unhandled.pop_front()?;
            if let Some(typed) = editing.press(&key, is_answer, screen) {
                self.deliver(typed, screen);
            }
        }
        self.typed.pop_front()
    }

    pub fn is_asking(&self) -> bool {
        self.queue.state == PromptState::Shown
    }

    pub fn is_editing(&self) -> bool {
        matches!(self.mode, InputMode::Editing(_))
    }

    /// Empties the line editor, and returns what it had.
    pub fn take_message(&mut self) -> String {
        match &mut self.mode {
            InputMode::Editing(editing) => editing.message.take(),
            InputMode::Lines(_) => String::new(),
        }
    }

    /// Shows the prompt, writes output, and waits until one thing has happened. Dropping the
    /// future loses nothing.
    pub async fn step(
        &mut self,
        status: &StatusLine,
        terminal: &mut Terminal,
    ) -> Result<(), Failure> {
        let is_waiting =
            self.queue.state == PromptState::Unshown && self.queue.question().is_some();
        let is_due = is_waiting && self.due <= Instant::now();
        if is_due && !std::mem::replace(&mut self.is_announced, true) {
            // Once this has been written, the terminal is known to be taking output.
            terminal.screen.note(&[]);
        }
        self.prompt(status, &mut terminal.screen);
        let is_asking = self.is_asking();
        let read = async {
            match (&self.keyboard, &mut self.mode) {
                (Some(keyboard), InputMode::Lines(lines)) if !is_asking => {
                    lines.read(keyboard).await
                }
                (Some(keyboard), _) => keyboard.read().await,
                (None, _) => pending().await,
            }
        };
        let written =
            async { if is_due { terminal.settle().await } else { terminal.advance().await } };
        tokio::select! {
            biased;
            Some((id, outcome)) = self.answers.next() => {
                self.answered(&id, outcome, &mut terminal.screen);
            }
            read = read => self.take(read, &mut terminal.screen),
            written = written => {
                written?;
                if is_due {
                    terminal.measure();
                    self.ask(&mut terminal.screen);
                }
            }
            () = sleep_until(self.due), if is_waiting && !is_due => {}
        }
        Ok(())
    }

    fn prompt(&self, status: &StatusLine, screen: &mut Screen) {
        let question = self.queue.question().filter(|_| self.is_asking());
        let choices = question.map(|(_, approval)| approvals::choices(approval));
        match (&self.mode, choices) {
            (InputMode::Editing(editing), _) => editing.draw(status, choices, screen),
            (InputMode::Lines(_), Some(choices)) if !screen.is_open() => {
                screen.write(Stream::Err, Style::Yellow, &format!("allow? {choices}: "));
            }
            (InputMode::Lines(_), _) => {}
        }
    }

    fn ask(&mut self, screen: &mut Screen) {
        let (Some(keyboard), Some((session, approval))) = (&self.keyboard, self.queue.question())
        else {
            return;
        };
        let early = keyboard.take_typed();
        if !early.is_empty() {
            return self.take(TerminalRead::Bytes(early), screen);
        }
        screen.undo_modes();
        approvals::banner(session, approval, Stream::Err, screen);
        if !keyboard.is_foreground() {
            approvals::commands(approval, Stream::Err, screen);
        }
        (self.queue.state, self.is_announced) = (PromptState::Shown, false);
    }

    fn take(&mut self, read: TerminalRead, screen: &mut Screen) {
        let bytes = match read {
            TerminalRead::Bytes(bytes) => bytes,
            TerminalRead::End if self.is_asking() => return self.deliver(UserInput::End, screen),
            TerminalRead::End => return self.end_input(UserInput::End),
            TerminalRead::HungUp => {
                self.keyboard = None;
                self.queue.pass_all();
                return self.end_input(UserInput::HungUp);
            }
        };
        let now = Instant::now();
        let gap = now - std::mem::replace(&mut self.last_read, now);
        self.due =
            if matches!(bytes.last(), Some(b'\r' | b'\n')) { now } else { now + TYPING_PAUSE };
        if let InputMode::Editing(editing) = &mut self.mode {
            return editing.read(&bytes, gap);
        }
        for piece in bytes.split_inclusive(|byte| matches!(byte, b'\r' | b'\n')) {
            let is_answer = self.is_asking();
            if let InputMode::Lines(lines) = &mut self.mode
                && let Some(line) = lines.push(piece, is_answer)
            {
                screen.line_was_typed();
                self.deliver(UserInput::Line(line), screen);
            }
        }
    }

    fn end_input(&mut self, typed: UserInput) {
        let is_wanted = match &mut self.mode {
            InputMode::Editing(_) => true,
            InputMode::Lines(lines) => lines.end(),
        };
        self.typed.extend(is_wanted.then_some(typed));
    }

    fn deliver(&mut self, typed: UserInput, screen: &mut Screen) {
        let question = self.queue.question().filter(|_| self.is_asking());
        let is_command = |line: &str| self.commands.iter().any(|(name, _)| *name == line.trim());
        let (answer, approval) = match (&typed, question) {
            (UserInput::Line(line), Some((_, approval))) if !is_command(line) => {
                (&line[..], approval)
            }
            (UserInput::End, Some((_, approval))) => ("", approval),
            _ => return self.typed.push_back(typed),
        };
        let decision = match answer.trim().to_ascii_lowercase().as_str() {
            "y" | "yes" => Decision::Approve,
            "a" | "always" if approval.always.is_empty() => {
                return view::warn("\"always\" is not allowed for this one", screen);
            }
            "a" | "always" => Decision::ApproveAlways,
            _ => Decision::Refuse,
        };
        let (client, id) = (self.client.clone(), approval.id.clone());
        let reason = approvals::reason_in(answer).map(String::from);
        self.answers.push(Box::pin(async move {
            let outcome = match reason {
                Some(reason) => client.refuse(&id, &reason).await,
                None => client.answer(&id, decision).await,
            };
            (id, outcome)
        }));
        self.queue.state = PromptState::Answered;
        self.due = Instant::now() + REPEAT_PAUSE;
    }

    /// Reports an answer that the daemon refused. An accepted one is shown by its event.
    fn answered(&mut self, id: &str, outcome: Result<String, Error>, screen: &mut Screen) {
        let Err(error) = outcome else { return };
        let is_late = error.reason() == Some(Reason::NotPending);
        let why = if is_late { "the question had ended".into() } else { error.to_string() };
        view::warn(&format!("your answer did not count: {why}"), screen);
        match self.queue.question().filter(|(_, approval)| approval.id == id) {
            Some(_) if is_late => self.queue.dismiss(),
            Some(_) => self.queue.state = PromptState::Unshown,
            None => {}
        }
    }
}
