//! For `cavvyd --check`: finds the settings with which no turn could be planned.

use std::path::Path;

use anyhow::Context;
use cavvy_files::patterns::{Outside, PatternBase};
use cavvy_proto::USUAL_PROVIDERS;

use super::options::{self, SessionAge};
use super::policies::{self, PolicyPlan};
use super::protection::ProtectionOptions;
use super::restrictions::{self, AgentRole};
use super::{landlock, subagents};
use crate::config::Loaded;
use crate::gateway::{EXTENDED_CONTEXT, Price, Provider};
use crate::harness::COMMAND;
use crate::harness::instructions::configured_skills;
use crate::home::expand;
use crate::request::{OptionChanges, Options, Refusal};
use crate::text::sample;
use crate::turn::Schema;

/// Stands for a workdir that is not known yet.
const WORKDIR: &str = "/nonexistent/workdir";

/// It may block.
pub fn check(config: &Loaded) -> anyhow::Result<()> {
    let plain = Options::default();
    check_some_run(config, &plain).context("[defaults]")?;
    for harness in config.harness_registry.iter() {
        let Some(own) = config.harness(&harness.name) else { continue };
        let table = || format!("[harnesses.{}]", harness.name);
        let mut mounts = harness.described.iter().flat_map(|described| &described.mounts);
        mounts.try_for_each(|path| check_path(path)).with_context(table)?;
        let (model, native_options) = (own.model.clone(), own.native_options.clone());
        let harness = Some(harness.name.clone());
        let options = Options { harness, model, native_options, ..Options::default() };
        check_run(config, options, plain.clone(), AgentRole::Main).with_context(table)?;
        own.command.as_deref().map_or(Ok(()), check_program).with_context(table)?;
    }
    for (name, profile) in &config.profiles {
        check_some_run(config, profile).with_context(|| format!("[profiles.{name}]"))?;
    }
    configured_skills(config.skills(), Path::canonicalize)?;
    for (name, server) in config.mcp_servers() {
        let table = || format!("[mcp_servers.{name}]");
        if let Some(url) = &server.url {
            super::http_servers::within_ceiling(config, url).with_context(table)?;
        }
        check_program(&server.command).with_context(table)?;
        server.mounts.iter().try_for_each(|path| check_path(path)).with_context(table)?;
    }
    Ok(())
}

/// Accepts a profile if it works with some harness, staged or not, wherever it leaves those open.
fn check_some_run(config: &Loaded, profile: &Options) -> Result<(), Refusal> {
    let chosen = profile.harness.as_deref().or(config.defaults.harness.as_deref());
    let any = config
        .harness_registry
        .iter()
        .rev()
        .map(|harness| &*harness.name)
        .filter(|_| chosen.is_none());
    let mut first_refusal = None;
    for harness in chosen.into_iter().chain(any) {
        for staged in [None, Some(true)] {
            let defaults = options::defaults_for(config, harness)?;
            let defaults = Options { staged: defaults.staged.or(staged), ..defaults };
            match check_run(config, defaults, profile.clone(), AgentRole::Main) {
                Ok(()) => return Ok(()),
                Err(refusal) => drop(first_refusal.get_or_insert(refusal)),
            }
        }
    }
    first_refusal.map_or(Ok(()), Err)
}

fn check_run(
    config: &Loaded,
    defaults: Options,
    more: Options,
    role: AgentRole,
) -> Result<(), Refusal> {
    let changes = OptionChanges { options: more, ..OptionChanges::default() };
    let (mut options, _) = options::merge(config, defaults, changes, SessionAge::New)?;
    let home = cavvy_proto::paths::home();
    let base = PatternBase { workdir: WORKDIR.as_ref(), alias: None, home: home.as_deref() };
    restrictions::resolve(&mut options, base, Outside::Skip)
        .map_err(|(field, error)| Refusal::invalid(format!("under `{field}`, {error}")))?;
    config.host.check(&options)?;
    restrictions::check_read_only(&options)?;
    landlock::check(&config.host, &options)?;
    super::secrets::check(&options)?;
    ProtectionOptions::check(&options)?;
    let PolicyPlan { policies, .. } = PolicyPlan::of(config, &options, WORKDIR)?;
    crate::toolchains::check_options(&options, config, WORKDIR.as_ref())?;
    if options.harness.as_deref() != Some(COMMAND) {
        check_model(config, &options)?;
        if role == AgentRole::Main {
            policies::check_tools(config, &options, &policies)?;
        }
        options.output_schema.as_deref().map(Schema::compile).transpose()?;
    }
    options.agents.iter().try_for_each(|agent| {
        let inherited = subagents::child_options(config, &options, &agent.name)?;
        check_run(config, inherited, Options::default(), AgentRole::Sub)
    })
}

fn check_model(config: &Loaded, options: &Options) -> Result<(), Refusal> {
    let model = options.model.as_deref().unwrap_or_default();
    let (provider, name) = options::split_model(model)?;
    let usual = USUAL_PROVIDERS.iter().map(|usual| usual.name);
    let known: Vec<_> = usual.chain(config.providers().map(|(name, _)| name)).collect();
    if !known.contains(&provider) {
        return Err(Refusal::invalid(format!(
            "unknown provider {}; use one of {}, or add it under [providers]",
            sample(provider),
            known.join(", ")
        )));
    }
    let name = name.trim_end_matches(EXTENDED_CONTEXT);
    let shipped = match Provider::find(provider, config.providers(), None) {
        Ok(found) => found.serving(name).price(provider),
        Err(_) => Price::shipped(provider, name),
    };
    let is_priced = config.price(provider, name, shipped).is_some();
    if !is_priced && options.max_cost.or(options.max_session_cost).is_some() {
        return Err(Refusal::invalid(format!(
            "cannot keep a cost limit, because the price of {model} is unknown; add [prices.\"{name}\"]"
        )));
    }
    Ok(())
}

/// A bare name may be on a caller's PATH.
fn check_program(command: &str) -> Result<(), Refusal> {
    if command.starts_with(['/', '~']) { check_path(command.as_ref()) } else { Ok(()) }
}

fn check_path(path: &Path) -> Result<(), Refusal> {
    let path = expand(path);
    let message = format!("cannot find {}; name an absolute path that exists", path.display());
    (path.is_absolute() && path.exists()).then_some(()).ok_or(Refusal::invalid(message))
}
