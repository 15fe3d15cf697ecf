//! What a session does differently under `isolation = "landlock"`.

use std::path::Path;

use cavvy_policy::{Phase, Policies};
use cavvy_sandbox::{HOME, Isolation, OWN, Spec, relocate};

use crate::config::HostCeiling;
use crate::harness::{Harness, RuntimeConfig};
use crate::request::{Options, Reason, Refusal};

/// Added to the model's instructions.
pub const NOTE: &str = "This sandbox cannot use /tmp itself. Use the folder in $TMPDIR wherever you \
    would use /tmp.";

/// Refuses the options that only mounts can enforce. The sandbox itself refuses the cases that
/// depend on which files exist.
pub fn check(host: &HostCeiling, options: &Options) -> Result<(), Refusal> {
    let asked = [("--hide", !options.hide.is_empty()), ("--staged", options.staged == Some(true))];
    match asked.iter().find(|(_, given)| *given && host.isolation == Isolation::Landlock) {
        Some((flag, _)) => Err(Refusal::new(
            Reason::SandboxUnavailable,
            format!(
                "isolation = \"landlock\" cannot enforce {flag}, which needs mounts; leave it out, \
                 or use a host with user namespaces"
            ),
        )),
        None => Ok(()),
    }
}

/// Only a mount can keep an agent from replacing a file of its home.
pub fn check_harness(
    host: &HostCeiling,
    harness: &Harness,
    policies: &Policies,
) -> Result<(), Refusal> {
    let needs_mounts = harness.described.as_ref().is_some_and(|it| it.has_read_only_files);
    if !(needs_mounts && host.isolation == Isolation::Landlock && policies.gates(Phase::ToolCall)) {
        return Ok(());
    }
    let message = format!(
        "isolation = \"landlock\" cannot keep {} from changing its own settings, and so from running what no \
         policy or approval has allowed; use another harness, or a host with user namespaces",
        harness.name
    );
    Err(Refusal::new(Reason::SandboxUnavailable, message))
}

pub fn exposes_git(host: &HostCeiling) -> bool {
    host.isolation == Isolation::Landlock && host.unprotected_git
}

/// A runtime's setup, with its paths moved to the sandbox's private folder `own`.
pub fn relocated(setup: &RuntimeConfig, own: &Path) -> RuntimeConfig {
    let moved = |text: String, folder| {
        text.replace(&format!("{OWN}/{folder}/"), &format!("{}/{folder}/", own.display()))
    };
    RuntimeConfig {
        home: relocate(HOME.as_ref(), own).to_string_lossy().into(),
        instructions: ["skills", "home"].into_iter().fold(setup.instructions.clone(), moved),
        ..setup.clone()
    }
}

/// Points git's configuration at the private folder `own`. With `unprotected_git`, it also drops
/// the write protections, which Landlock could not enforce.
pub fn adapt(host: &HostCeiling, spec: &mut Spec, own: &Path) {
    if host.isolation == Isolation::Namespaces {
        return;
    }
    for (_, content) in spec.files.iter_mut().filter(|(path, _)| path.ends_with(".gitconfig")) {
        // The path lies between quotes there.
        let own = own.to_string_lossy().replace('\\', "\\\\").replace('"', "\\\"");
        *content = content.replace(&format!("{OWN}/git/"), &format!("{own}/git/"));
    }
    if host.unprotected_git {
        spec.guards.frozen.clear();
        spec.guards.replaced.retain(|(path, _)| path.is_dir());
    }
}
