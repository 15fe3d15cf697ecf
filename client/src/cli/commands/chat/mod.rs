//! `cavvy chat`: a conversation with one session.
//!
//! One stream follows the whole session, whoever starts its turns. Every other call is a job that
//! runs beside it, so that keys are always handled.

mod input;
mod messages;
mod quit;
mod slash;

use cavvy::v1::event::Kind;
use cavvy::v1::{Event, Follow, Session, SessionOptions, StopReason, Task, Usage};
use cavvy::{AttachOptions, Client, Error, Events, Source, TurnOptions};
use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep_until};

use self::input::{PipedLines, TerminalSignals};
use self::messages::Messages;
use self::quit::ExitMode;
use super::{Context, images, request, uploads};
use crate::args;
use crate::console::{Console, UserInput};
use crate::exit::{ExitCodes, Failure, Signal};
use crate::signals::Signals;
use crate::terminal::screen::{Stream, Style};
use crate::terminal::{FRAME, Terminal, escape};
use crate::view::chat::StatusLine;
use crate::view::{self, AnswerFormat, EventView, TranscriptMode, chat, json};

/// How many turns of an existing session are shown again.
const REPLAY_LIMIT: u32 = 3;

/// Applies the result of a finished background call to the chat.
type JobCallback = Box<dyn FnOnce(&mut Chat<'_>) + Send>;

/// The state of one `cavvy chat`.
struct Chat<'a> {
    client: Client,
    session: Session,
    /// Whether this conversation made the session, which is then removed if it stays empty.
    is_new: bool,
    /// What goes with each prompt.
    settings: SessionOptions,
    terminal: &'a mut Terminal,
    console: Console,
    /// Standard input, unless it is the terminal that the console reads.
    piped: Option<PipedLines>,
    view: EventView,
    /// Absent while the session is closed.
    events: Option<Events>,
    is_attaching: bool,
    next_seq: u64,
    jobs: FuturesUnordered<BoxFuture<'static, JobCallback>>,
    messages: Messages,
    turns: Turns,
    usage: Usage,
    tasks: Vec<Task>,
    /// What a scan of the workdir last said.
    progress: Option<String>,
    /// Whether the last key was a Ctrl-C with nothing to cancel, so that another leaves the chat.
    is_warned: bool,
    /// Whether a terminal with no footer has been shown its prompt.
    is_prompting: bool,
    exit_mode: Option<ExitMode>,
    /// Whether the request to close, detach or remove the session has been sent.
    is_daemon_told: bool,
    code: i32,
    /// Ends the conversation at once.
    failure: Option<Failure>,
}

/// The numbers of the latest turns.
struct Turns {
    accepted: u32,
    /// The last that this conversation asked for.
    own: u32,
    started: u32,
    cancelled: u32,
    ended: u32,
    began: Instant,
}

pub(super) async fn run(
    mut arguments: args::Chat,
    context: Context<'_>,
    signals: &mut Signals,
) -> Result<i32, Failure> {
    let mut others = TerminalSignals::listen()
        .map_err(|error| Failure::invalid(format!("cannot listen for signals: {error}")))?;
    let prompt = arguments.prompt.take();
    let mut chat = signals.or(Chat::open(arguments, context)).await?;
    if let Some(prompt) = prompt {
        if chat.console.is_editing() {
            chat::echo(&prompt, &mut chat.terminal.screen);
        }
        chat.queue(prompt);
    }
    let outcome = chat.event_loop(signals, &mut others).await;
    chat.finish(outcome).await
}

impl<'a> Chat<'a> {
    async fn open(arguments: args::Chat, context: Context<'a>) -> Result<Self, Failure> {
        let args::Chat { session: named, prompt: _, continues: _, images, settings, agent } =
            arguments;
        let files = [&agent.file, &agent.output_schema].into_iter().flatten();
        if files.chain(&settings.policy).chain(&images).any(|file| crate::input::is_dash(file)) {
            return Err(Failure::invalid("chat reads standard input itself, so `-` cannot serve"));
        }
        let (upload, images) = (settings.fleet.upload, images::read(&images).await?);
        let mut settings = request::settings(named.is_none(), false, settings, Some(agent)).await?;
        let client = context.client().await?;
        if upload {
            uploads::send_workdir(&mut settings, named.as_deref(), &client, context.terminal)
                .await?;
        }
        let source = named.clone().map(Source::Session);
        let session = client.open(source, TurnOptions::new(settings.clone())).await?;
        if upload {
            uploads::record_folder(&session.id, &settings.workdir);
        }
        let first = session.turns.saturating_sub(REPLAY_LIMIT) + 1;
        let (from, ended) = match first_seq(&client, &session, first).await? {
            Some(seq) => (seq, first - 1),
            None => (session.last_seq + 1, 0),
        };
        let options = AttachOptions::new().from_seq(from).follow(Follow::Session);
        let events = client.attach(&session.id, options).await?;

        let screen = &mut context.terminal.screen;
        let mut console = Console::new(client.clone(), screen);
        console.replay(&session.id, from).await?;
        if screen.setup.json {
            json::session(&session).show(screen);
        } else {
            chat::greeting(&session, ended, console.has_stdin(), screen);
        }
        let piped = (!console.has_stdin()).then(PipedLines::new);
        if piped.is_none() {
            console.take_messages(slash::hints(&session), screen);
        }
        let (accepted, began) = (session.turns, Instant::now());
        Ok(Self {
            is_new: named.is_none_or(|name| !session.id.starts_with(&name)),
            settings: request::with_each_prompt(settings, &session),
            view: EventView::transcript(screen, TranscriptMode::Chat, AnswerFormat::Text),
            terminal: context.terminal,
            events: Some(events),
            is_attaching: false,
            next_seq: from,
            jobs: FuturesUnordered::new(),
            messages: Messages::with_images(images),
            turns: Turns { accepted, own: 0, started: ended, cancelled: 0, ended, began },
            usage: Usage::default(),
            tasks: session.tasks.clone(),
            progress: None,
            is_warned: false,
            is_prompting: false,
            exit_mode: None,
            is_daemon_told: false,
            code: 0,
            failure: None,
            client,
            session,
            console,
            piped,
        })
    }

    async fn event_loop(
        &mut self,
        signals: &mut Signals,
        others: &mut TerminalSignals,
    ) -> Result<(), Failure> {
        let mut next_frame = Instant::now();
        loop {
            while let Some(event) = self.console.pop() {
                self.show(&event);
            }
            while let Some(typed) = self.console.typed(&mut self.terminal.screen) {
                self.typed(typed);
                self.send();
            }
            if let Some(failure) = self.failure.take() {
                return Err(failure);
            }
            self.send();
            self.follow();
            if self.leave() {
                return Ok(());
            }
            let is_ready = !self.is_running() && self.jobs.is_empty() && self.exit_mode.is_none();
            let status = self.status();
            self.prompt(is_ready, &status);
            let (spins, is_full) = (self.is_running(), self.terminal.screen.is_full());
            let event = OptionFuture::from(self.events.as_mut().map(Events::next));
            let line = OptionFuture::from(self.piped.as_mut().map(PipedLines::line));
            tokio::select! {
                biased;
                signal = signals.next() => self.signalled(signal),
                terminal_signal = others.next() => self.terminal_signal(terminal_signal).await,
                Some(callback) = self.jobs.next() => callback(self),
                Some(event) = event, if !is_full => match event.map_err(Failure::after_start)? {
                    Some(event) => {
                        self.next_seq = event.seq + 1;
                        self.console.push(event);
                    }
                    None => self.events = None,
                },
                Some(line) = line, if is_ready => match line? {
                    Some(line) => self.typed(UserInput::Line(line)),
                    None => self.exit_mode = Some(ExitMode::Detach),
                },
                stepped = self.console.step(&status, self.terminal) => stepped?,
                () = sleep_until(next_frame), if spins && self.console.is_editing() => {
                    next_frame = Instant::now() + FRAME;
                }
            }
        }
    }

    fn is_running(&self) -> bool {
        self.turns.accepted > self.turns.ended || self.messages.is_prompting()
    }

    /// Starts a call, and says what to do with its result.
    fn job<T: Send + 'static>(
        &mut self,
        call: impl Future<Output = T> + Send + 'static,
        then: impl FnOnce(&mut Chat<'_>, T) + Send + 'static,
    ) {
        let callback = |result| -> JobCallback { Box::new(|chat| then(chat, result)) };
        self.jobs.push(call.map(callback).boxed());
    }

    /// Fetches the session's cost, which no event has until a turn ends.
    fn refresh_cost(&mut self, then: fn(&mut Chat<'_>)) {
        let ((client, session), ended) = (self.client_and_id(), self.turns.ended);
        self.job(async move { client.session(&session).await }, move |chat, latest| {
            if let Some(latest) = latest.ok().filter(|_| chat.turns.ended == ended) {
                chat.session.cost = latest.cost;
                chat.session.cost_estimated = latest.cost_estimated;
            }
            then(chat);
        });
    }

    /// The connection and the session's id, for a job to own.
    fn client_and_id(&self) -> (Client, String) {
        (self.client.clone(), self.session.id.clone())
    }

    fn complain(&mut self, failure: impl Into<Failure>) {
        view::failure(&failure.into(), &mut self.terminal.screen);
        self.fail_script();
    }

    /// Sets a failing exit code, but only with piped input. At a terminal the user saw the error.
    fn fail_script(&mut self) {
        if self.piped.is_some() && self.code == 0 {
            self.code = ExitCodes::Usual.failed();
        }
    }

    fn show(&mut self, event: &Event) {
        self.turns.accepted = self.turns.accepted.max(event.turn);
        self.progress = None;
        match &event.kind {
            Some(Kind::Started(_)) => {
                (self.turns.started, self.turns.began) = (event.turn, Instant::now());
            }
            Some(Kind::User(user)) if self.messages.was_shown(user) => return,
            Some(Kind::Notice(notice))
                if notice.code == "scanning" && self.console.is_editing() =>
            {
                return self.progress = Some(escape::name(&notice.message));
            }
            // A tool call means that a model call has been paid for.
            Some(Kind::ToolCall(_)) if self.console.is_editing() && self.jobs.is_empty() => {
                self.refresh_cost(|_| {});
            }
            Some(Kind::Tasks(list)) => self.tasks.clone_from(&list.tasks),
            Some(Kind::Done(done)) => {
                self.turns.ended = event.turn;
                if event.seq > self.session.last_seq {
                    self.session.cost = done.session_cost;
                    self.session.cost_estimated = done.session_cost_estimated;
                    let usage = done.usage.unwrap_or_default();
                    self.usage.input_tokens += usage.input_tokens;
                    self.usage.output_tokens += usage.output_tokens;
                    self.usage.calls += usage.calls;
                    if done.stop_reason() != StopReason::Done {
                        self.fail_script();
                    }
                }
            }
            _ => {}
        }
        self.is_prompting = false;
        self.view.show(event, &mut self.terminal.screen);
    }

    /// Follows the session again if a turn has opened it after it had closed.
    fn follow(&mut self) {
        if self.events.is_some() || self.is_attaching || self.turns.accepted <= self.turns.ended {
            return;
        }
        self.is_attaching = true;
        let options = AttachOptions::new().from_seq(self.next_seq).follow(Follow::Session);
        let (client, session) = self.client_and_id();
        self.job(async move { client.attach(&session, options).await }, |chat, attached| {
            chat.is_attaching = false;
            match attached {
                Ok(events) => chat.events = Some(events),
                Err(error) => chat.failure = Some(Failure::after_start(error)),
            }
        });
    }

    fn status(&self) -> StatusLine {
        let state = match self.exit_mode {
            Some(_) => chat::ChatState::Leaving,
            None if !self.is_running() => chat::ChatState::Ready,
            None if self.turns.cancelled > self.turns.ended => chat::ChatState::Cancelling,
            None => chat::ChatState::Running(self.turns.began.elapsed()),
        };
        let activity = self.progress.clone().or_else(|| self.view.activity());
        chat::status(state, &self.session, &self.tasks, self.messages.waiting.len(), activity)
    }

    /// On a terminal with no footer, the status is a line before each prompt.
    fn prompt(&mut self, is_ready: bool, (style, word, rest): &StatusLine) {
        let is_plain = self.piped.is_none() && !self.console.is_editing();
        if is_plain && is_ready && !std::mem::replace(&mut self.is_prompting, true) {
            self.terminal.screen.note(&[(*style, word), (Style::Dim, rest)]);
            self.terminal.screen.write(Stream::Err, Style::Cyan, "> ");
        }
    }

    fn typed(&mut self, typed: UserInput) {
        let was_warned = std::mem::take(&mut self.is_warned);
        self.is_prompting = false;
        match typed {
            UserInput::Line(line) if line.trim().is_empty() => {}
            UserInput::Line(line) => {
                if self.console.is_editing() {
                    chat::echo(&line, &mut self.terminal.screen);
                }
                if slash::is_command(&line) { self.command(&line) } else { self.queue(line) }
            }
            UserInput::Interrupt => self.interrupted(was_warned),
            UserInput::End if self.is_running() => {
                self.hint("A turn is running: /quit cancels it, and /detach lets it go on.");
            }
            UserInput::End => self.exit_mode = Some(ExitMode::Quit),
            UserInput::Suspend => input::suspend(),
            UserInput::HungUp => self.signalled(Signal::Hangup),
        }
    }

    fn hint(&mut self, text: &str) {
        self.terminal.screen.note(&[(Style::Dim, text)]);
    }
}

/// Where a turn begins in the journal, if it has begun.
async fn first_seq(client: &Client, session: &Session, turn: u32) -> Result<Option<u64>, Error> {
    if turn == 1 {
        return Ok(Some(1));
    }
    let options = AttachOptions::new().turn(turn).follow(Follow::None);
    Ok(client.attach(&session.id, options).await?.next().await?.map(|event| event.seq))
}
