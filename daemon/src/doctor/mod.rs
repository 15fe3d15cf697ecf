//! Finds out what works on this machine, by trying it. It contacts no provider.

mod machine;
mod providers;
mod runtimes;
mod sandbox;
mod trial;

use std::fmt::Display;
use std::sync::Arc;

use cavvy_proto::v1::{Check, Health};

use crate::blocking::blocking;
use crate::session::{Caller, Services};

/// `variables` are the names of those that the caller has.
pub async fn examine(services: &Arc<Services>, caller: Caller, variables: &[String]) -> Vec<Check> {
    let layers = sandbox::layers(services).await;
    let sandboxed = layers.iter().all(|check| check.health() != Health::Failed);
    let shared = services.clone();
    let (overlay, machine, runtimes, providers) = tokio::join!(
        sandbox::overlay(services, sandboxed),
        blocking(move || machine::checks(&shared)),
        runtimes::checks(services, &caller, sandboxed),
        providers::checks(services, &caller, variables),
    );
    let (version, pid) = (env!("CARGO_PKG_VERSION"), std::process::id());
    let daemon = ok("daemon", format!("cavvyd {version}, process {pid}"));
    [vec![daemon], layers, vec![overlay], machine, runtimes, providers].concat()
}

/// The sandbox's layers, and the harnesses with their versions, that a trial shows to work.
pub async fn probe(services: &Arc<Services>) -> (Vec<String>, Vec<(String, String)>) {
    let layers = sandbox::layers(services).await;
    if let Some(check) = layers.iter().find(|check| check.health() == Health::Failed) {
        tracing::error!("no sandbox can be built: {}; {}", check.detail, check.remedy);
        return Default::default();
    }
    let passed = layers.into_iter().filter(|check| check.health() == Health::Ok);
    (passed.map(|check| check.name).collect(), runtimes::versions(services).await)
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

/// For what could not be tried.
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
