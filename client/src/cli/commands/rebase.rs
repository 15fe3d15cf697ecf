//! Merges the user's changes into a staged or uploaded session's files.

use cavvy::Client;
use cavvy::v1::event::Kind;
use cavvy::v1::{Done, Event, StopReason};

use super::{Context, uploads};
use crate::exit::Failure;
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Style};
use crate::view::json::EventLines;
use crate::view::{changes, warn};

/// `cavvy rebase`. With `--json` it prints one `done`.
pub(super) async fn command(id: String, context: Context<'_>) -> Result<(), Failure> {
    let (client, screen) = (context.client().await?, &mut context.terminal.screen);
    let (session, done) = run(&client, &id, screen).await?;
    if screen.setup.json {
        let time = Some(std::time::SystemTime::now().into());
        let event = Event { session, time, kind: Some(Kind::Done(done)), ..Event::default() };
        EventLines::default().show(&event, screen);
    }
    Ok(())
}

/// Waits for the rebase, and reports it on standard error. Returns the session's whole id too.
pub(super) async fn run(
    client: &Client,
    id: &str,
    screen: &mut Screen,
) -> Result<(String, Done), Failure> {
    let session = client.session(id).await?;
    let done = if session.upload.is_some() {
        uploads::check_id(&session, id)?;
        client.rebase_upload(&session, &uploads::own_folder(&session)?).await?
    } else {
        client.rebase(&session.id).await?.finish().await?
    };
    if done.stop_reason() != StopReason::Done {
        return Err(Failure::failed("CONFLICT", format!("the rebase failed: {}", done.text)));
    }
    if !screen.setup.json {
        screen.note(&[(Style::Plain, &escape::name(&format!("{}.", done.text)))]);
        changes::list(&done.files, screen);
    }
    if session.upload.is_some() && !done.skipped.is_empty() {
        let why = "they are not uploaded, too large or no plain files";
        warn(&format!("these stay conflicts, as {why}: {:?}", done.skipped), screen);
    }
    Ok((session.id, done))
}
