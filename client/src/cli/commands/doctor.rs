//! `cavvy doctor`.

use cavvy::Error;
use cavvy::v1::{Check, Health};

use super::Context;
use crate::exit::Failure;
use crate::view::checks;

/// A daemon that cannot be reached is a finding like any other.
pub(super) async fn run(context: Context<'_>) -> Result<i32, Failure> {
    let asking = async { context.connector.connect().await?.doctor().await };
    let checks = asking.await.unwrap_or_else(|error| vec![unanswered(&error)]);
    checks::show(&checks, &mut context.terminal.screen);
    Ok(checks.iter().any(|check| check.health() == Health::Failed).into())
}

fn unanswered(error: &Error) -> Check {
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
