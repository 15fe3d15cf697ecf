//! The commands about the daemon and its runtimes.

use std::path::Path;
use std::time::{Duration, Instant};

use cavvy::Error;
use cavvy::v1::InstallProgress;
use cavvy_proto::paths::SYSTEM_SOCKET;
use futures_util::TryStreamExt;

use super::Context;
use crate::exit::Failure;
use crate::terminal::screen::Style;
use crate::terminal::{FRAME, escape};
use crate::view::json::{self, Object};
use crate::view::{self, tables, words};

/// The least time between two lines of progress that say the same, where there is no spinner.
const PROGRESS_PAUSE: Duration = Duration::from_secs(5);
const SYSTEM_STOP: &str =
    "this daemon is the system's; to stop it, run `sudo systemctl stop cavvyd.socket cavvyd`";

pub(super) async fn harnesses(context: Context<'_>) -> Result<(), Failure> {
    let harnesses = context.client().await?.harnesses().await?;
    let screen = &mut context.terminal.screen;
    for (index, harness) in harnesses.iter().enumerate() {
        if screen.setup.json {
            json::harness(harness).show(screen);
        } else {
            if index > 0 {
                screen.print("");
            }
            tables::harness(harness, screen);
        }
    }
    Ok(())
}

pub(super) async fn install(harness: String, context: Context<'_>) -> Result<(), Failure> {
    let mut updates = context.client().await?.install(&harness).await?;
    let terminal = context.terminal;
    let setup = terminal.screen.setup;
    let mut frames = tokio::time::interval(FRAME);
    frames.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut latest = InstallProgress::default();
    let mut printed = Instant::now();
    loop {
        tokio::select! {
            _ = frames.tick(), if setup.spinner => terminal.spin(&describe(&latest)),
            update = updates.try_next() => {
                let Some(update) = update.map_err(Failure::after_start)? else { break };
                let is_due = update.message != latest.message || printed.elapsed() >= PROGRESS_PAUSE;
                latest = update;
                if latest.program.is_empty() && setup.json {
                    let progress = Object::of_type("progress").with("message", &latest.message);
                    progress.with("bytes", latest.bytes).show(&mut terminal.screen);
                } else if latest.program.is_empty() && !setup.spinner && is_due {
                    terminal.screen.note(&[(Style::Plain, &describe(&latest))]);
                    printed = Instant::now();
                }
            }
        }
        terminal.flush().await?;
    }
    if latest.program.is_empty() {
        return Err(Error::Protocol("the installation ended without a program".into()).into());
    }
    let object =
        Object::of_type("installed").with("harness", &harness).with("program", &latest.program);
    let sentence = match harness.as_str() {
        "builtin" => "There is nothing to install: builtin is a part of cavvyd.".into(),
        _ => format!("Installed {harness} at {}", latest.program),
    };
    view::outcome(object, &sentence, &mut terminal.screen);
    Ok(())
}

fn describe(progress: &InstallProgress) -> String {
    let message = escape::name(&progress.message);
    match progress.bytes {
        0 => message,
        bytes => format!("{message} · {}", words::bytes(bytes)),
    }
}

pub(super) async fn shutdown(context: Context<'_>) -> Result<(), Failure> {
    let stopping = async {
        let client = context.connector.never_start().connect().await?;
        let socket = client.socket().map(Path::to_owned);
        if socket.as_deref() == Some(SYSTEM_SOCKET.as_ref()) {
            return client.shutdown().await.map(|()| socket).map_err(|error| match error {
                Error::Refused(mut refusal) => {
                    refusal.message = SYSTEM_STOP.into();
                    Error::Refused(refusal)
                }
                other => other,
            });
        }
        client.shutdown().await.map(|()| socket)
    };
    let (was_running, sentence) = match stopping.await {
        // A daemon removes the socket that it has made.
        Ok(Some(socket)) if socket.exists() => (
            true,
            "The daemon has stopped. systemd keeps its socket, and starts it again for the next client.",
        ),
        Ok(_) => (true, "The daemon has stopped."),
        Err(Error::NoDaemon { .. }) => (false, "No daemon is running."),
        Err(error) => return Err(error.into()),
    };
    let object = Object::of_type("shutdown").with("was_running", was_running);
    view::outcome(object, sentence, &mut context.terminal.screen);
    Ok(())
}
