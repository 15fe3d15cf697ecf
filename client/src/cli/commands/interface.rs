//! `cavvy codex`, `cavvy claude` and `cavvy opencode`: gives the user's terminal to the runtime's
//! own interface, and follows the session's events beside it.

use std::io::{self, IsTerminal};
use std::time::Duration;

use cavvy::v1::interface_end::Kind as End;
use cavvy::v1::{Event, Follow, Image, OnAsk, Session, SessionOptions};
use cavvy::{AttachOptions, Client, Error, Events, Interface, InterfaceOutput, TurnOptions};
use futures_util::TryStreamExt;
use tokio::time::timeout;

use super::{Context, images, request};
use crate::args;
use crate::console::Overlay;
use crate::exit::Failure;
use crate::relay::{self, Relay};
use crate::signals::Signals;
use crate::terminal::Terminal;
use crate::view::interface::{self, News, Notices};
use crate::view::words;

const PROVIDER_FAILS: &str = "the provider fails, and cavvy keeps trying";
/// The keys that are cavvy's, with Ctrl. The last is so only while there are unread notices.
const DETACH: u8 = b'\\';
const SUSPEND: u8 = b'z';
const READ_NOTICES: u8 = b']';
/// The runtimes' own subcommands, which a user may type out of habit.
const SUBCOMMANDS: [&str; 20] = [
    "agents",
    "apply",
    "auth",
    "config",
    "doctor",
    "exec",
    "fork",
    "install",
    "login",
    "logout",
    "mcp",
    "models",
    "plugin",
    "resume",
    "review",
    "run",
    "serve",
    "setup-token",
    "update",
    "upgrade",
];
/// How long the summary waits for the session's last events.
const END_LIMIT: Duration = Duration::from_secs(3);

/// An interface to open.
#[derive(Default)]
struct Request {
    /// Absent for a new session.
    session: Option<Session>,
    prompt: String,
    images: Vec<Image>,
    settings: SessionOptions,
}

/// An interface that has this terminal.
struct Attached {
    client: Client,
    interface: Interface,
    /// Absent once the session has closed.
    events: Option<Events>,
    overlay: Overlay,
    notices: Notices,
    is_new: bool,
}

pub(super) async fn run(
    harness: &str,
    arguments: args::Interface,
    mut context: Context<'_>,
    signals: &mut Signals,
) -> Result<i32, Failure> {
    if !is_possible(context.terminal) {
        return Err(Failure::invalid(format!(
            "`cavvy {harness}` needs a terminal for its input and output, and prints no JSON; in a \
             script, use `cavvy run --harness {harness} PROMPT`"
        )));
    }
    let (client, request) = signals.or(prepare(harness, arguments, &mut context)).await?;
    show(client, request, context.terminal, signals).await
}

/// Attaches to a session's interface. `None` if it has none, or if this is no terminal for one.
pub(super) async fn attach(
    session: &str,
    context: &mut Context<'_>,
    signals: &mut Signals,
) -> Result<Option<i32>, Failure> {
    if !is_possible(context.terminal) {
        return Ok(None);
    }
    let client = signals.or(context.client()).await?;
    let session = signals.or(async { Ok(client.session(session).await?) }).await?;
    if !session.has_interface {
        return Ok(None);
    }
    let settings = SessionOptions { on_ask: OnAsk::Wait.into(), ..SessionOptions::default() };
    let request = Request { session: Some(session), settings, ..Request::default() };
    show(client, request, context.terminal, signals).await.map(Some)
}

fn is_possible(terminal: &Terminal) -> bool {
    let setup = terminal.screen.setup;
    !setup.json && setup.out_terminal && io::stdin().is_terminal()
}

async fn prepare(
    harness: &str,
    arguments: args::Interface,
    context: &mut Context<'_>,
) -> Result<(Client, Request), Failure> {
    let args::Interface { prompt, images, latest, session, mut settings, agent } = arguments;
    let is_argument = |word: &&str| {
        SUBCOMMANDS.contains(word) || word.starts_with('-') && !word.contains(char::is_whitespace)
    };
    if let Some(word) = prompt.as_deref().filter(is_argument) {
        return Err(Failure::invalid(format!(
            "{word:?} would be sent as a prompt, since {harness}'s own subcommands and options do not \
             pass; `cavvy {harness} -c` resumes, `--mount` adds a folder, `cavvy run` runs without the \
             interface, and `cavvy {harness} --help` has the rest"
        )));
    }
    let files = [&agent.file, &agent.output_schema].into_iter().flatten();
    if files.chain(&settings.policy).chain(&images).any(|file| crate::input::is_dash(file)) {
        return Err(Failure::invalid("the interface has standard input, so `-` cannot serve"));
    }
    if settings.fleet.upload {
        return Err(Failure::invalid("a hub shows no interface; use `cavvy chat --upload`"));
    }
    let images = images::read(&images).await?;
    let client = context.client().await?;
    let session = match session {
        Some(session) => Some(client.session(&session).await?),
        None if latest => {
            let here = context.here(settings.workdir.take().as_deref())?;
            Some(here.latest(&client, harness, &mut context.terminal.screen).await?)
        }
        None => None,
    };
    let mut settings = request::settings(session.is_none(), true, settings, Some(agent)).await?;
    let stored = session.as_ref().and_then(|session| session.options.as_ref());
    let named = stored.into_iter().chain([&settings]).map(|options| &options.harness);
    if let Some(other) = named.into_iter().find(|other| !other.is_empty() && *other != harness) {
        return Err(Failure::invalid(format!(
            "the session's harness is {other}, and not {harness}; use that harness's command, or `cavvy chat`"
        )));
    }
    settings.harness = harness.into();
    Ok((client, Request { session, prompt: prompt.unwrap_or_default(), images, settings }))
}

async fn show(
    client: Client,
    request: Request,
    terminal: &mut Terminal,
    signals: &mut Signals,
) -> Result<i32, Failure> {
    let mut attached = signals.or(Attached::open(client, request, terminal)).await?;
    let outcome = signals.or(attached.relay()).await;
    signals.or(attached.finish(outcome, terminal)).await
}

impl Attached {
    async fn open(
        client: Client,
        request: Request,
        terminal: &mut Terminal,
    ) -> Result<Self, Failure> {
        let Request { session: known, prompt, images, settings } = request;
        let (relay, input) = Relay::new()?;
        if !relay.is_interactive() {
            return Err(Failure::invalid(
                "an interface needs the terminal; run it in the foreground",
            ));
        }
        terminal.flush().await?;
        let id = known.as_ref().map(|it| it.id.as_str());
        let options = TurnOptions::new(settings).images(images);
        let interface =
            client.open_interface(id, &prompt, relay::settings(), input, options).await?;
        let session = interface.session();
        let known = known.filter(|known| known.id == session.id);
        let seq = known.as_ref().map_or(0, |known| known.last_seq);
        let options = AttachOptions::new().from_seq(seq + 1).follow(Follow::Session);
        let events = client.attach(&session.id, options).await.map_err(Failure::after_start)?;

        let mut overlay = Overlay::new(client.clone(), relay, terminal.screen.setup);
        let mut notices = Notices::default();
        session.notices.iter().for_each(|notice| notices.add(&notice.message));
        // The last turn may have run while nobody was attached.
        if let Some(known) = known.as_ref().filter(|known| known.has_interface && known.turns > 0) {
            let options = AttachOptions::new().turn(known.turns).follow(Follow::None);
            let mut last = client.attach(&known.id, options).await.map_err(Failure::after_start)?;
            while let Some(event) = last.next().await.map_err(Failure::after_start)? {
                notices.follow(&event);
            }
        }
        let mut waiting =
            client.approvals(Some(&session.id)).await.map_err(Failure::after_start)?;
        while let Some(pending) = waiting.try_next().await.map_err(Failure::after_start)? {
            overlay.ask(pending.approval.unwrap_or_default());
        }
        interface::greeting(session, &mut terminal.screen);
        notices.print(&mut terminal.screen);
        terminal.settle().await?;
        overlay.shortcuts = vec![DETACH, SUSPEND];
        let is_new = known.is_none();
        Ok(Self { client, interface, events: Some(events), overlay, notices, is_new })
    }

    /// `None` if the user detaches.
    async fn relay(&mut self) -> Result<Option<End>, Failure> {
        self.overlay.relay.resume();
        loop {
            let is_full = self.overlay.relay.is_full();
            tokio::select! {
                biased;
                shortcut = self.overlay.step() => match shortcut? {
                    Some(DETACH) => return Ok(None),
                    Some(SUSPEND) => self.overlay.stop().await?,
                    Some(_) => self.show_notices("notices"),
                    None => {}
                },
                event = next(&mut self.events) => self.follow(&event.map_err(Failure::after_start)?),
                output = self.interface.next(), if !is_full => {
                    match output.map_err(Failure::after_start)? {
                        Some(InterfaceOutput::Bytes(bytes)) => self.overlay.push(&bytes),
                        Some(InterfaceOutput::End(end)) => return Ok(end.kind),
                        None => return Ok(None),
                    }
                }
            }
        }
    }

    fn follow(&mut self, event: &Event) {
        let unread = self.notices.unread;
        self.overlay.follow(event);
        let news = self.notices.follow(event);
        if news.is_some() {
            self.overlay.withdraw(PROVIDER_FAILS);
        }
        if news == Some(News::TurnEnded) {
            self.show_notices("the turn has ended");
        } else if news == Some(News::ProviderFails) {
            self.show_notices(PROVIDER_FAILS);
        } else if self.notices.unread != unread {
            let notices = words::count(self.notices.unread, "notice");
            self.set_title(&format!("cavvy has {notices}: press Ctrl-]"));
            self.overlay.shortcuts = vec![DETACH, SUSPEND, READ_NOTICES];
        }
    }

    fn show_notices(&mut self, title: &'static str) {
        self.overlay.tell(title, self.notices.read());
        self.overlay.shortcuts = vec![DETACH, SUSPEND];
        self.set_title("cavvy");
    }

    /// The window's title is the one place that is no part of the interface's screen.
    fn set_title(&mut self, title: &str) {
        self.overlay.push(format!("\x1b]0;{title}\x07").as_bytes());
    }

    async fn finish(
        mut self,
        outcome: Result<Option<End>, Failure>,
        terminal: &mut Terminal,
    ) -> Result<i32, Failure> {
        let restored = self.overlay.relay.suspend().await;
        let Self { client, interface, mut events, mut notices, is_new, .. } = self;
        let (session, screen) = (interface.session().clone(), &mut terminal.screen);
        drop(interface);
        let outcome = match outcome.and_then(|end| restored.map(|()| end)) {
            Ok(Some(End::ExitCode(code))) => Ok(code),
            Ok(Some(End::Failure(cause))) => Err(Failure::failed("INTERFACE_FAILED", cause)),
            left => {
                notices.print(screen);
                let why = match left {
                    Ok(Some(_)) => "another terminal has taken over;",
                    Err(Failure::Failed(_)) => "the connection is lost; if the daemon still runs,",
                    Ok(None) | Err(_) => "detached;",
                };
                interface::detached(why, &session, screen);
                return left.map(|_| 0);
            }
        };
        // The session has closed, so its events end with those of the turn that the exit has cut short.
        if let Some(events) = events.as_mut().filter(|_| outcome.is_ok()) {
            let rest = async {
                while let Ok(Some(event)) = events.next().await {
                    notices.follow(&event);
                }
            };
            timeout(END_LIMIT, rest).await.ok();
        }
        notices.print(screen);
        match client.session(&session.id).await {
            Ok(session) if session.turns == 0 && is_new => {
                drop(client.remove(&session.id, false).await)
            }
            Ok(session) => {
                let files =
                    async { client.diff(&session.id, None).await?.try_collect::<Vec<_>>().await };
                interface::summary(&session, files.await.ok().as_deref(), screen);
            }
            Err(_) => {}
        }
        outcome
    }
}

/// Waits for ever once the events have ended. Dropping the future loses nothing.
async fn next(events: &mut Option<Events>) -> Result<Event, Error> {
    if let Some(open) = events
        && let Some(event) = open.next().await?
    {
        return Ok(event);
    }
    *events = None;
    std::future::pending().await
}
