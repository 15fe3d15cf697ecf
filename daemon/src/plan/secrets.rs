//! Takes the values of a session's `--secret` options from its caller, and from nowhere else.

use std::borrow::Cow;
use std::collections::BTreeSet;

use cavvy_egress::{HostPattern, NetworkRules, SecretValues};
use cavvy_proto::{is_locale_variable, is_network_variable, is_toolchain_variable};

use crate::request::{Caller, GitAccess, Options, Reason, Refusal, RepoUrl};

/// Refuses a secret whose value would enter the sandbox in another way.
pub fn check(options: &Options) -> Result<(), Refusal> {
    for name in options.secret_names() {
        let is_passed_on = [is_locale_variable, is_network_variable, is_toolchain_variable];
        if name == "PATH" || is_passed_on.iter().any(|is_listed| is_listed(name)) {
            return Err(Refusal::invalid(format!(
                "{name} cannot be a secret, because the sandbox needs it; export the credential \
                 under another name"
            )));
        }
        if options.env.iter().any(|entry| entry.split('=').next() == Some(name)) {
            return Err(Refusal::invalid(format!(
                "{name} is given to both --env and --secret, and --env would show it to the \
                 sandbox; leave one out, or drop the session's with --reset env or --reset secrets"
            )));
        }
    }
    Ok(())
}

/// No refusal quotes a value.
pub fn values(options: &Options, caller: &Caller) -> Result<SecretValues, Refusal> {
    check(options)?;
    let (mut values, mut missing) = (SecretValues::default(), BTreeSet::new());
    for name in options.secret_names() {
        match caller.env.get(name).filter(|value| !value.is_empty()) {
            Some(value) => values.insert(name, value).map_err(Refusal::invalid)?,
            None => _ = missing.insert(name),
        }
    }
    if missing.is_empty() {
        return Ok(values);
    }
    let missing = Vec::from_iter(missing);
    let message = format!(
        "the session takes the secret {} from its caller at every turn, and this one has no value \
         or an empty one; export it, or drop the session's secrets with --reset secrets",
        missing.join(", ")
    );
    let mut refusal = Refusal::new(Reason::MissingVariable, message);
    refusal.metadata.insert("variables".into(), missing.join(","));
    Err(refusal)
}

/// A login for cloning would let the agent push too, so it gets that only if it may commit, or is given
/// that host.
pub fn without_repo_login(options: &Options) -> Cow<'_, Options> {
    let repo = options.repo.as_ref().and_then(|repo| repo.parse::<RepoUrl>().ok());
    let is_given = |repo: &RepoUrl| {
        let mut hosts = options.allow_hosts.iter().flat_map(|host| host.parse::<HostPattern>());
        options.git == Some(GitAccess::Write) || hosts.any(|host| host.matches(&repo.target))
    };
    let Some(repo) = repo.filter(|repo| !is_given(repo)) else { return Cow::Borrowed(options) };
    let secrets = options.secrets.iter().filter(|secret| !repo.takes(secret)).cloned().collect();
    Cow::Owned(Options { secrets, ..options.clone() })
}

/// The options with each secret's placeholder among their variables, whose rules then bind it too.
pub fn with_placeholders<'a>(options: &'a Options, network: &NetworkRules) -> Cow<'a, Options> {
    let mut options = Cow::Borrowed(options);
    for rule in network.secrets() {
        options.to_mut().env.push(format!("{}={}", rule.name, rule.placeholder()));
    }
    options
}
