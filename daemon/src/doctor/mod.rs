//! Finds out what works on this machine, by trying it. It contacts no provider.

mod machine;
mod providers;
mod runtimes;
mod sandbox;
mod scratch;

use std::fmt::Display;
use std::sync::Arc;

use cavvy_proto::v1::{Check, Health};

use crate::blocking::blocking;
use crate::request::Caller;
use crate::runtime::Launcher;

/// Runs every check. `variables` are the names of the caller's environment variables.
pub async fn run_checks(
    launcher: &Arc<Launcher>,
    caller: Caller,
    variables: &[String],
) -> Vec<Check> {
    let layers = sandbox::layers(launcher).await;
    let sandboxed = layers.iter().all(|check| check.health() != Health::Failed);
    let shared = launcher.clone();
    let (overlay, machine, runtimes, providers) = tokio::join!(
        sandbox::overlay(launcher, sandboxed),
        blocking(move || machine::checks(&shared)),
        runtimes::checks(launcher, &caller, sandboxed),
        providers::checks(launcher, &caller, variables),
    );
    let (version, pid) = (env!("CARGO_PKG_VERSION"), std::process::id());
    let daemon = ok("daemon", format!("cavvyd {version}, process {pid}"));
    [vec![daemon], layers, vec![overlay], machine, runtimes, providers].concat()
}

/// The sandbox's layers, and the harnesses with their versions, that work on this machine.
pub async fn capabilities(launcher: &Arc<Launcher>) -> (Vec<String>, Vec<(String, String)>) {
    let layers = sandbox::layers(launcher).await;
    if let Some(check) = layers.iter().find(|check| check.health() == Health::Failed) {
        tracing::error!("no sandbox can be built: {}; {}", check.detail, check.remedy);
        return Default::default();
    }
    let passed = layers.into_iter().filter(|check| check.health() == Health::Ok);
    (passed.map(|check| check.name).collect(), runtimes::versions(launcher).await)
}

fn ok(name: &str, detail: impl Display) -> Check {
    check(name, Health::Ok, detail, "")
}

fn warning(name: &str, detail: impl Display, remedy: impl Display) -> Check {
    check(name, Health::Warning, detail, remedy)
}

fn failed(name: &str, detail: impl Display, remedy: impl Display) -> Check {
    check(name, Health::Failed, detail, remedy)
}

/// The result of a check that needs a sandbox, when none can be built.
fn untried(name: &str, detail: impl Display) -> Check {
    warning(name, detail, "cure the sandbox's failure first")
}

fn check(name: &str, health: Health, detail: impl Display, remedy: impl Display) -> Check {
    Check {
        name: name.into(),
        health: health.into(),
        detail: detail.to_string(),
        remedy: remedy.to_string(),
    }
}
