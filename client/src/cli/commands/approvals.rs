//! The commands that answer approvals, send a message to a running turn, and check policies.

use std::path::Path;

use cavvy::Decision;
use cavvy::v1::{PolicySample, Verdict};
use futures_util::TryStreamExt;

use super::Context;
use crate::args::PolicyCheck;
use crate::exit::{self, Failure};
use crate::input::{self, Piped};
use crate::terminal::screen::{Stream, Style};
use crate::view::json::{self, Object};
use crate::view::{self, approvals, words};

pub(super) async fn list(session: Option<String>, context: Context<'_>) -> Result<(), Failure> {
    let mut waiting = context.client().await?.approvals(session.as_deref()).await?;
    let (terminal, mut count) = (context.terminal, 0);
    while let Some(pending) = waiting.try_next().await.map_err(Failure::after_start)? {
        let (screen, approval) = (&mut terminal.screen, pending.approval.unwrap_or_default());
        if screen.setup.json {
            json::approval(&pending.session, &approval).show(screen);
        } else {
            approvals::banner(&pending.session, &approval, Stream::Out, screen);
            approvals::commands(&approval, Stream::Out, screen);
        }
        count += 1;
        terminal.flush().await?;
    }
    if count == 0 && !terminal.screen.setup.json {
        terminal.screen.note(&[(Style::Dim, "No approval is waiting.")]);
    }
    Ok(())
}

pub(super) async fn answer(
    id: String,
    decision: Decision,
    reason: Option<String>,
    context: Context<'_>,
) -> Result<(), Failure> {
    let client = context.client().await?;
    let session = match reason {
        Some(reason) => client.refuse(&id, &reason).await?,
        None => client.answer(&id, decision).await?,
    };
    let sentence = match decision {
        Decision::Approve => format!("Approved {id} in session {session}."),
        Decision::ApproveAlways => format!("Approved {id} for the rest of session {session}."),
        Decision::Refuse => format!("Refused {id} in session {session}."),
    };
    let verdict = words::verdict(Verdict::from(decision).into());
    let object = Object::of_type("answered")
        .with("session", session)
        .with("id", id)
        .with("verdict", verdict);
    view::outcome(object, &sentence, &mut context.terminal.screen);
    Ok(())
}

pub(super) async fn say(
    session: String,
    text: String,
    piped: Piped,
    context: Context<'_>,
) -> Result<(), Failure> {
    let text = input::prompt(text, piped).await?;
    let client = context.client().await?;
    // The argument may be a prefix, and the report names the whole id.
    let session = client.session(&session).await?.id;
    let turn = client.say(&session, &text).await?;
    let object = Object::of_type("said").with("session", &session).with("turn", turn);
    let sentence = format!("Turn {turn} of session {session} has the message.");
    view::outcome(object, &sentence, &mut context.terminal.screen);
    Ok(())
}

pub(super) async fn check(check: PolicyCheck, context: Context<'_>) -> Result<i32, Failure> {
    let text = check.text.unwrap_or_default();
    input::reads_stdin_once(check.files.iter().map(AsRef::as_ref).chain([Path::new(&text)]))?;
    let text = input::prompt(text, Piped::Ignored).await?;
    let sample = check.on.map(|(phase, tool)| PolicySample {
        phase: phase.into(),
        tool,
        text,
        labels: check.label.into_iter().collect(),
        cost: check.cost.unwrap_or_default(),
        workdir: std::env::current_dir().unwrap_or_default().to_string_lossy().into(),
    });
    let files = input::policies(&check.files).await?;
    let answer = context.client().await?.check_policy(files, sample).await?;
    let screen = &mut context.terminal.screen;
    if screen.setup.json {
        json::policy_check(&answer).show(screen);
    } else {
        approvals::policy_check(&answer, screen);
    }
    Ok(exit::of_policy_action(&answer.action))
}
