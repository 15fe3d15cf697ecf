//! The commands that look at sessions, or end them.

use std::num::{NonZeroU32, NonZeroUsize};
use std::time::SystemTime;

use cavvy::v1::{SessionFilter, SessionKind};
use futures_util::TryStreamExt;

use super::Context;
use crate::args::Ls;
use crate::exit::{ExitCodes, Failure};
use crate::terminal::screen::Style;
use crate::view::json::{self, Object};
use crate::view::{self, tables};

/// How many sessions the table has by default.
const TABLE_LIMIT: usize = 20;

pub(super) async fn list(ls: Ls, context: Context<'_>) -> Result<(), Failure> {
    let client = context.client().await?;
    let here = (ls.here || ls.workdir.is_some()).then(|| context.here(ls.workdir.as_deref()));
    let (here, terminal) = (here.transpose()?, context.terminal);
    let (is_json, limit) = (terminal.screen.setup.json, ls.limit.map(NonZeroUsize::get));
    let is_filtered = ls.waiting || !ls.meta.is_empty();
    let meta = super::activity::wanted_tags(ls.meta)?;
    let wanted = SessionFilter { meta, waiting: ls.waiting, ..SessionFilter::default() };
    if is_json && here.is_none() {
        let mut sessions = client.sessions_matching(wanted, limit);
        while let Some(session) = sessions.try_next().await? {
            json::session(&session).show(&mut terminal.screen);
            terminal.flush_if_full().await?;
        }
        return Ok(());
    }
    let find = async |kinds: &[SessionKind], limit| {
        let kinds = kinds.iter().map(|kind| (*kind).into()).collect();
        let filter = SessionFilter { kinds, ..wanted.clone() };
        match &here {
            Some(here) => here.sessions(&client, &filter, limit).await,
            None => Ok(client.sessions_matching(filter, limit).try_collect().await?),
        }
    };
    let (has_commands, by_default) =
        (ls.all || ls.exec || is_filtered, !ls.all && limit.is_none() && !is_json);
    let kinds = if has_commands { &[][..] } else { &[SessionKind::Agent, SessionKind::SubAgent] };
    let sessions = find(kinds, if by_default { Some(TABLE_LIMIT + 1) } else { limit }).await?;
    let screen = &mut terminal.screen;
    if is_json {
        sessions.iter().for_each(|session| json::session(session).show(screen));
        return Ok(());
    }
    let hides_some = !has_commands && !find(&[SessionKind::Command], Some(1)).await?.is_empty();
    if sessions.is_empty() && is_filtered {
        screen.note(&[(Style::Dim, "No session matches.")]);
    } else if sessions.is_empty() {
        let kind = if hides_some { "agent " } else { "" };
        let place = if here.is_some() { " here" } else { "" };
        let line = format!("There are no {kind}sessions{place}. `cavvy run PROMPT` starts one.");
        screen.note(&[(Style::Dim, &line)]);
    } else if by_default && sessions.len() > TABLE_LIMIT {
        tables::sessions(&sessions[..TABLE_LIMIT], SystemTime::now(), screen);
        screen.note(&[(Style::Dim, "There are older sessions. --all lists them.")]);
    } else {
        tables::sessions(&sessions, SystemTime::now(), screen);
    }
    if sessions.iter().any(|session| session.waiting_approvals > 0) {
        screen.note(&[(Style::Dim, "`cavvy approvals` shows what waits for an answer.")]);
    }
    if hides_some {
        screen.note(&[(Style::Dim, "--exec lists the sessions of commands too.")]);
    }
    Ok(())
}

pub(super) async fn show(session: String, context: Context<'_>) -> Result<(), Failure> {
    let session = context.client().await?.session(&session).await?;
    let screen = &mut context.terminal.screen;
    if screen.setup.json {
        json::session(&session).show(screen);
    } else {
        tables::session(&session, SystemTime::now(), screen);
    }
    Ok(())
}

pub(super) async fn cancel(
    session: String,
    turn: Option<NonZeroU32>,
    context: Context<'_>,
) -> Result<(), Failure> {
    let client = context.client().await?;
    // The argument may be a prefix, and the report names the whole id.
    let session = client.session(&session).await?.id;
    let answer = client.cancel(&session, turn.map(NonZeroU32::get)).await?;
    let turns: Vec<_> = answer.ended.iter().chain(&answer.withdrawn).map(u32::to_string).collect();
    let sentence = match &turns[..] {
        [] => format!("Session {session} has nothing to cancel."),
        [turn] => format!("Cancelled turn {turn} of session {session}."),
        _ => format!("Cancelled turns {} of session {session}.", turns.join(", ")),
    };
    let object = Object::of_type("cancelled")
        .with("session", &session)
        .with("ended", answer.ended)
        .with("withdrawn", answer.withdrawn);
    view::outcome(object, &sentence, &mut context.terminal.screen);
    Ok(())
}

pub(super) async fn close(session: String, context: Context<'_>) -> Result<(), Failure> {
    let session = context.client().await?.close(&session).await?;
    let sentence = format!("Closed session {}.", session.id);
    view::outcome(json::session(&session), &sentence, &mut context.terminal.screen);
    Ok(())
}

pub(super) async fn detach(session: String, context: Context<'_>) -> Result<(), Failure> {
    let handle = context.client().await?.detach(&session).await?;
    context.terminal.screen.print(&json::safe_line(&cavvy::handle::to_json(&handle)));
    Ok(())
}

/// Removes each session that can be removed, whatever happens to the others.
pub(super) async fn remove(
    sessions: Vec<String>,
    force: bool,
    context: Context<'_>,
) -> Result<i32, Failure> {
    let client = context.client().await?;
    let mut code = 0;
    for session in sessions {
        let screen = &mut context.terminal.screen;
        match client.remove(&session, force).await.map_err(Failure::from) {
            Ok(session) => {
                let object = Object::of_type("removed").with("session", &session);
                view::outcome(object, &format!("Removed session {session}."), screen);
            }
            Err(failure) => {
                view::failure(&failure, screen);
                code = ExitCodes::Usual.of_failure(&failure);
            }
        }
        context.terminal.flush().await?;
    }
    Ok(code)
}
