//! Works out which session a command is for, before it runs.

use std::path::PathBuf;

use cavvy::v1::event::Kind;
use cavvy::v1::preview_request::Request as Preview;
use cavvy::v1::{Action, ApplyRequest, Follow, Session, SessionKind, SessionState, UndoRequest};
use cavvy::{AttachOptions, Client, Error};
use futures_util::TryStreamExt;

use super::Context;
use super::latest::{self, Here, own};
use crate::args::{Apply, Chat, Command, Commit, Diff, Rewind, SessionArg, SettingArgs, Undo};
use crate::exit::Failure;
use crate::terminal::escape;
use crate::view::words;

/// How many of a folder's latest sessions of a kind are considered.
const CANDIDATES: usize = 200;
/// How many sessions a refusal names.
const NAMED: usize = 5;

/// What a command needs of the session that it takes.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    Any,
    /// An agent's interface or a chat may be open, and have had no prompt.
    Turns,
    /// As `Turns`, and no command has changed files since.
    Undo,
    /// As `Turns`, and no other has staged changes, since a discard is for good.
    Discard,
    /// The one that has a turn, if there is one.
    Running,
}

/// Fills in the session that a command leaves out.
pub(super) async fn resolve(
    command: &mut Command,
    context: &mut Context<'_>,
) -> Result<(), Failure> {
    if let Command::Apply(Apply { session, paths, .. })
    | Command::Commit(Commit { session, paths, .. })
    | Command::Diff(Diff { session, paths, .. }) = command
    {
        take_session(session, paths);
    }
    let (session, need) = match command {
        Command::Run(run) if run.continues => {
            let harness = run.agent.harness.as_deref().unwrap_or_default();
            run.session = Some(continued(&mut run.turn.settings, harness, context).await?);
            return Ok(());
        }
        Command::Chat(chat) => return resolve_chat(chat, context).await,
        Command::Say { session, text, .. } => {
            shift(session, text, "cavvy say [SESSION] TEXT")?;
            (session, Need::Running)
        }
        Command::Export { session, file } => {
            shift(session, file, "cavvy export [SESSION] FILE")?;
            (session, Need::Turns)
        }
        Command::Cat { session, path } => {
            shift(session, path, "cavvy cat [SESSION] PATH")?;
            (session, Need::Turns)
        }
        Command::Apply(Apply { session, .. }) | Command::Commit(Commit { session, .. }) => {
            // There -C also says where an uploaded session's changes go.
            if let Some(named) = &session.named {
                session.id = named.clone();
                return Ok(());
            }
            (session, Need::Turns)
        }
        Command::Diff(diff) => (&mut diff.session, Need::Turns),
        Command::Log { session, .. } | Command::Compact(session) => (session, Need::Turns),
        Command::Undo(Undo { session, turn: None, apply: None, to: None, .. }) => {
            (session, Need::Undo)
        }
        Command::Undo(Undo { session, .. })
        | Command::Rewind(Rewind { session, .. })
        | Command::Rebase(session) => (session, Need::Turns),
        Command::Discard(session) => (session, Need::Discard),
        Command::Cancel { session, .. } => (session, Need::Running),
        Command::Attach { session, .. }
        | Command::Show(session)
        | Command::Close(session)
        | Command::Detach(session) => (session, Need::Any),
        _ => return Ok(()),
    };
    session.id = match (&session.named, &session.workdir) {
        (Some(_), Some(_)) => {
            return Err(Failure::invalid(
                "-C stands for a folder's latest session; give it or SESSION",
            ));
        }
        (Some(named), None) => named.clone(),
        (None, workdir) => {
            let (here, client) = (context.here(workdir.as_deref())?, context.client().await?);
            let chosen = choose(&here, &client, need).await?;
            here.announce(&chosen, &mut context.terminal.screen);
            context.terminal.flush().await?;
            chosen.id
        }
    };
    Ok(())
}

/// Tells a conversation's session from its first message, and carries out `--continue`, which keeps
/// to the harness if the arguments name one.
async fn resolve_chat(chat: &mut Chat, context: &mut Context<'_>) -> Result<(), Failure> {
    if chat.prompt.is_none() {
        chat.prompt = chat.session.take_if(|word| chat.continues || !looks_like_id(word));
    }
    if chat.continues && chat.session.is_some() {
        return Err(Failure::invalid(
            "--continue stands for a session, so give only the prompt, in quotes",
        ));
    } else if chat.continues {
        let harness = chat.agent.harness.as_deref().unwrap_or_default();
        chat.session = Some(continued(&mut chat.settings, harness, context).await?);
    }
    Ok(())
}

/// The session for `--continue`. `-C` only says where to look, and must not make a fork.
async fn continued(
    settings: &mut SettingArgs,
    harness: &str,
    context: &mut Context<'_>,
) -> Result<String, Failure> {
    let (here, client) = (context.here(settings.workdir.as_deref())?, context.client().await?);
    let session = here.latest(&client, harness, &mut context.terminal.screen).await?;
    context.terminal.flush().await?;
    settings.workdir = settings.fleet.upload.then(|| latest::workdir(&session).into());
    Ok(session.id)
}

/// With one argument of `[SESSION] OTHER`, that is the other, unless the user has forgotten it.
fn shift<T: From<String>>(
    session: &mut SessionArg,
    other: &mut Option<T>,
    usage: &str,
) -> Result<(), Failure> {
    if other.is_none() {
        let word = session.named.take().filter(|word| !looks_like_id(word));
        let missing = || Failure::invalid(format!("the last argument is missing: `{usage}`"));
        *other = Some(word.ok_or_else(missing)?.into());
    }
    Ok(())
}

/// In `cavvy apply -- SESSION`, as a careful script writes it, the one word is no path.
fn take_session(session: &mut SessionArg, paths: &mut Vec<PathBuf>) {
    if let (None, [word]) = (&session.named, &paths[..])
        && word.to_str().is_some_and(looks_like_id)
        && session.workdir.clone().unwrap_or_default().join(word).symlink_metadata().is_err()
    {
        session.named = paths.pop().map(|word| word.to_string_lossy().into());
    }
}

/// A beginning that is too short counts, unless it could be a word such as `add`.
fn looks_like_id(word: &str) -> bool {
    word.len() <= 16
        && word.bytes().all(|byte| byte.is_ascii_hexdigit())
        && (word.len() >= 4 || word.bytes().any(|byte| byte.is_ascii_digit()))
}

async fn choose(here: &Here, client: &Client, need: Need) -> Result<Session, Failure> {
    let count = if matches!(need, Need::Running | Need::Discard) { CANDIDATES } else { NAMED };
    let mut sessions = here.sessions(client, &own(SessionKind::Agent), Some(count)).await?;
    let is_running =
        |it: &Session| matches!(it.state(), SessionState::Running | SessionState::Queued);
    let suits = |it: &Session| match need {
        Need::Any => true,
        Need::Turns | Need::Undo | Need::Discard => it.turns > 0,
        Need::Running => is_running(it),
    };
    if sessions.iter().any(suits) {
        sessions.retain(suits);
    }
    match need {
        Need::Running if sessions.len() > 1 && is_running(&sessions[0]) => {
            return Err(several("sessions of this folder are running", &sessions));
        }
        Need::Undo => refuse_after_command(here, client, sessions.first()).await?,
        Need::Discard => refuse_other_stages(client, &sessions).await?,
        Need::Any | Need::Turns | Need::Running => {}
    }
    latest::refuse_attempts(&sessions)?;
    sessions.into_iter().next().ok_or_else(|| here.has_none(""))
}

/// Refuses an undo if a command has changed files since the agent's last turn.
async fn refuse_after_command(
    here: &Here,
    client: &Client,
    agent: Option<&Session>,
) -> Result<(), Failure> {
    let since = agent.and_then(|agent| words::time(agent.updated));
    for command in
        here.sessions_since(client, &own(SessionKind::Command), since, CANDIDATES).await?
    {
        let undo = UndoRequest { session: command.id.clone(), ..UndoRequest::default() };
        if would_change(client, Preview::Undo(undo)).await? && !is_undone(client, &command).await? {
            let mut message = format!(
                "the latest changes here are a command's, so name the session:\n  cavvy undo {}",
                labelled(&command)
            );
            message.extend(agent.map(|agent| format!("\n  cavvy undo {}", labelled(agent))));
            return Err(Failure::invalid(message));
        }
    }
    Ok(())
}

async fn refuse_other_stages(client: &Client, sessions: &[Session]) -> Result<(), Failure> {
    let is_staged = |it: &&Session| it.options.as_ref().is_some_and(|options| options.staged());
    let Some(latest) = sessions.first().filter(is_staged) else { return Ok(()) };
    for other in sessions[1..].iter().filter(is_staged) {
        let apply = ApplyRequest { session: other.id.clone(), ..ApplyRequest::default() };
        if other.state() == SessionState::Running
            || would_change(client, Preview::Apply(apply)).await?
        {
            let both = [latest.clone(), other.clone()];
            return Err(several("sessions of this folder are staged", &both));
        }
    }
    Ok(())
}

/// Whether an undo or an apply would write anything. One that is refused would not.
async fn would_change(client: &Client, request: Preview) -> Result<bool, Error> {
    match client.preview(request).await {
        Ok(changes) => changes.try_any(|change| std::future::ready(!change.left_out)).await,
        Err(Error::Refused(_)) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Whether the last thing that the user did to a session was an undo.
async fn is_undone(client: &Client, session: &Session) -> Result<bool, Error> {
    let options = AttachOptions::new().turn(session.turns).follow(Follow::None);
    let mut events = client.attach(&session.id, options).await?;
    while let Some(event) = events.next().await? {
        if let Some(Kind::Started(started)) = event.kind {
            return Ok(matches!(started.action(), Action::Undo | Action::Rewind));
        }
    }
    Ok(false)
}

fn several(what: &str, sessions: &[Session]) -> Failure {
    let lines = sessions.iter().take(NAMED).map(|session| format!("\n  {}", labelled(session)));
    Failure::invalid(format!("several {what}, so name one:{}", lines.collect::<String>()))
}

fn labelled(session: &Session) -> String {
    format!("{}   # {}", escape::name(&session.id), latest::title(session))
}
