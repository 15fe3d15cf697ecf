//! `cavvy drain`: lets the running turns end, and starts no new one.

use cavvy::Error;
use cavvy::v1::DrainProgress;
use futures_util::TryStreamExt;

use super::Context;
use crate::exit::Failure;
use crate::signals::Signals;
use crate::terminal::screen::Style;
use crate::terminal::{Terminal, escape};
use crate::view::json::Object;
use crate::view::{self, words};

const STAYS_ON: &str =
    "The drain stays on, so new turns are refused. `cavvy drain --undo` ends it.";

pub(super) async fn run(
    undo: bool,
    Context { connector, terminal }: Context<'_>,
    signals: &mut Signals,
) -> Result<i32, Failure> {
    let connecting = async { Ok(connector.never_start().connect().await) };
    let (draining, sentence) = match signals.or(connecting).await? {
        Err(Error::NoDaemon { .. }) => (false, "No daemon is running."),
        Err(error) => return Err(error.into()),
        Ok(client) if undo => {
            signals.or(async { Ok(client.undo_drain().await?) }).await?;
            (false, "New turns are taken again.")
        }
        Ok(client) => {
            let waited = signals.or(wait(&client, terminal)).await;
            if let Err(Failure::Signalled(_)) = waited {
                terminal.screen.note(&[(Style::Plain, STAYS_ON)]);
            }
            waited?;
            (true, "Drained: no turn is running, and new ones are refused.")
        }
    };
    let object = Object::of_type("drain").with("draining", draining);
    view::outcome(object, sentence, &mut terminal.screen);
    Ok(0)
}

async fn wait(client: &cavvy::Client, terminal: &mut Terminal) -> Result<(), Failure> {
    let mut updates = client.drain().await?;
    while let Some(progress) = updates.try_next().await.map_err(Failure::after_start)? {
        let screen = &mut terminal.screen;
        if progress == DrainProgress::default() {
            break;
        } else if screen.setup.json {
            Object::of_type("draining")
                .with("running", progress.running)
                .with("waiting_approvals", progress.waiting_approvals)
                .with("sessions", &progress.sessions)
                .with("waits_for_hub", progress.waits_for_hub)
                .show(screen);
        } else {
            screen.note(&[(Style::Plain, &escape::name(&describe(&progress)))]);
        }
        terminal.flush().await?;
    }
    Ok(())
}

fn describe(progress: &DrainProgress) -> String {
    if progress.running == 0 {
        return "Waiting for the hub to store the last events and files.".into();
    }
    let (turns, sessions) =
        (words::count(progress.running as usize, "turn"), progress.sessions.join(", "));
    let asks = match progress.waiting_approvals {
        0 => String::new(),
        count => {
            format!(" `cavvy approvals` lists {} to answer.", words::count(count as usize, "ask"))
        }
    };
    format!("Waiting for {turns}, in {sessions}.{asks}")
}
