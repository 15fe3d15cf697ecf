//! The commands about the daemon and its runtimes.

use std::path::Path;
use std::time::{Duration, Instant};

use cavvy::Error;
use cavvy::v1::{Check, Health, InstallProgress};
use cavvy_proto::paths::SYSTEM_SOCKET;
use futures_util::TryStreamExt;

use super::Context;
use crate::exit::Failure;
use crate::terminal::screen::Style;
use crate::terminal::{FRAME, escape};
use crate::view::json::{self, Object};
use crate::view::{self, checks, tables, words};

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
        let is_system = socket.as_deref() == Some(SYSTEM_SOCKET.as_ref());
        match client.shutdown().await {
            Err(Error::Refused(mut refusal)) if is_system => {
                refusal.message = SYSTEM_STOP.into();
                Err(Error::Refused(refusal))
            }
            stopped => stopped.map(|()| socket),
        }
    };
    let (was_running, sentence) = match stopping.await {
        // A daemon removes a socket of its own, so one that remains is systemd's.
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

/// A daemon that cannot be reached is reported as a failed check.
pub(super) async fn doctor(context: Context<'_>) -> Result<i32, Failure> {
    let asking = async { context.connector.connect().await?.doctor().await };
    let checks = asking.await.unwrap_or_else(|error| vec![failed_check(&error)]);
    checks::show(&checks, &mut context.terminal.screen);
    Ok(checks.iter().any(|check| check.health() == Health::Failed).into())
}

fn failed_check(error: &Error) -> Check {
    let remedy = match error {
        Error::NoDaemon { .. } => {
            "start cavvyd there, or leave out --socket and CAVVY_SOCKET so that one is started"
        }
        Error::Start(_) | Error::Refused(_) | Error::Tls { .. } | Error::Invalid(_) => {
            "correct what it names, and run `cavvy doctor` again"
        }
        Error::NoServer { .. } => "check the URL, and `listen` under [remote] on the server",
        _ => "check the socket's path and owner, and restart the daemon",
    };
    Check {
        name: "daemon".into(),
        health: Health::Failed.into(),
        detail: error.to_string(),
        remedy: remedy.into(),
    }
}
