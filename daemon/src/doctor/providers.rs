//! Checks that each provider has a key, by looking for it as a turn would.

use std::collections::BTreeSet;

use cavvy_proto::v1::Check;
use cavvy_proto::{USUAL_PROVIDERS, UsualProvider};
use futures_util::future::join_all;

use super::{ok, warning};
use crate::gateway::{Provider, ProviderVariables};
use crate::request::{Caller, Reason};
use crate::runtime::Launcher;

const ALWAYS_SHOWN: [&str; 3] = ["openai", "anthropic", "litellm_proxy"];

pub(super) async fn checks(
    launcher: &Launcher,
    caller: &Caller,
    variables: &[String],
) -> Vec<Check> {
    // The others are left out until one of their variables is set.
    let is_shown = |usual: &&UsualProvider| {
        let found = ProviderVariables::of(usual, caller.access(usual.name));
        ALWAYS_SHOWN.contains(&usual.name) || found.key.is_some() || found.base_url.is_some()
    };
    let mut names = BTreeSet::from_iter(USUAL_PROVIDERS.iter().filter(is_shown).map(|it| it.name));
    let config = launcher.config.get();
    names.extend(config.providers().map(|(name, _)| name));
    let checks = names.into_iter().map(|name| provider(launcher, name, caller, variables));
    join_all(checks.collect::<Vec<_>>()).await
}

async fn provider(launcher: &Launcher, name: &str, caller: &Caller, variables: &[String]) -> Check {
    let check = format!("provider.{name}");
    let config = launcher.config.get();
    let configured = config.providers().any(|(other, _)| other == name);
    let usual = USUAL_PROVIDERS.iter().find(|usual| usual.name == name && !configured);
    let brought = caller.access(name);
    let refusal = match Provider::resolve(name, config.providers(), brought).await {
        Ok(provider) => {
            if let Err(refusal) = config.host.check_brought_url(caller, provider.base_url())
                && brought.is_some()
                && !configured
            {
                return warning(&check, refusal, "use a provider of the daemon's configuration");
            }
            let origin = provider.origin();
            let is_set = |key: &&str| variables.iter().any(|name| name == key);
            let key = match usual {
                Some(usual) if ProviderVariables::of(usual, brought).key.is_none() => {
                    return ok(&check, format!("no key is needed, for {origin}"));
                }
                Some(usual) => usual.key_variables().find(is_set).unwrap_or(usual.key_variable),
                None => "any key that its configuration names",
            };
            return ok(&check, format!("{key} was found, for {origin}"));
        }
        Err(refusal) => refusal,
    };
    let variable = refusal.metadata.get("api_key_env").map(String::as_str);
    match variable.or(usual.map(|usual| usual.key_variable)) {
        Some(variable) if configured && variables.iter().any(|name| name == variable) => {
            ok(&check, format!("{variable} was found in the caller's environment"))
        }
        Some(_) if refusal.reason == Reason::MissingKey && caller.remote => {
            let remedy = format!("give the server a key under [providers.{name}] to use it");
            warning(&check, "no key was found", remedy)
        }
        Some(variable) if refusal.reason == Reason::MissingKey => {
            warning(&check, "no key was found", format!("set {variable} to use it"))
        }
        _ if configured => warning(&check, refusal, format!("correct [providers.{name}]")),
        _ => warning(&check, refusal, "correct its variables"),
    }
}
