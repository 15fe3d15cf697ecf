//! Resolves a turn's file patterns, and adds the restrictions that come from outside its request:
//! those of the configuration, and Claude Code's deny rules.

use std::path::Path;
use std::sync::Arc;

use cavvy_files::patterns::{Outside, PatternBase, union};
use cavvy_policy::Policies;

use super::deny_rules;
use super::options::{self, SessionAge};
use crate::config::Loaded;
use crate::harness::{COMMAND, Harness};
use crate::journal::Record;
use crate::request::options::{OptionChanges, Options, Permissions, mount_path};
use crate::request::{Reason, Refusal};
use crate::text::sample;

/// Whether a turn is a user's or a sub-agent's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AgentRole {
    Main,
    /// A sub-agent, whose options already include all of its parent's restrictions.
    Sub,
}

/// The options of a session's next turn, and its harness unless it runs commands. It may block.
pub fn effective_options(
    config: &Loaded,
    record: &Record,
    mut changes: OptionChanges,
    agent: AgentRole,
) -> Result<(Options, Option<Arc<Harness>>), Refusal> {
    let home = cavvy_proto::paths::home();
    let base = pattern_base(&record.workdir, &record.first_path, home.as_deref());
    let mut options = record.options.clone();
    if agent == AgentRole::Main {
        options = with_configured(options, &config.defaults, base)?;
        resolve_all(&mut changes.options, base)?;
    }
    let age = if record.turns == 0 { SessionAge::New } else { SessionAge::Stored };
    let (mut options, harness) = options::merge(config, options, changes, age)?;
    resolve(&mut options, base, Outside::Skip).map_err(|(field, error)| {
        Refusal::invalid(format!(
            "under the session's `{field}`, {error}. --reset {field} drops it"
        ))
    })?;
    options.hide = union(Vec::new(), &options.hide);
    if agent == AgentRole::Main && harness.is_some() {
        deny_rules::add_from_settings(&mut options, config, base)?;
    }
    check_hidden_mounts(&config.defaults.hide, &options, base)?;
    Ok((options, harness))
}

/// `first_path` is the workdir's path inside the sandbox.
pub fn pattern_base<'a>(
    workdir: &'a str,
    first_path: &'a str,
    home: Option<&'a Path>,
) -> PatternBase<'a> {
    let alias = Some(Path::new(first_path)).filter(|_| first_path != workdir);
    PatternBase { workdir: workdir.as_ref(), alias, home }
}

/// Refuses a policy that has several patterns in one entry of `paths`. It may block.
pub fn check_paths(policies: &Policies, record: &Record) -> Result<(), Refusal> {
    let base = pattern_base(&record.workdir, &record.first_path, None);
    let checked = policies.check_paths(|glob| base.check_words(glob));
    checked.map_err(|error| Refusal::new(Reason::InvalidPolicy, error))
}

/// Adds the configured restrictions, unless the session already got exactly these. So an edit of
/// the configuration reaches every session, and a `--reset` lasts until the next edit.
fn with_configured(
    options: Options,
    defaults: &Options,
    base: PatternBase<'_>,
) -> Result<Options, Refusal> {
    let wrong = |error| {
        Refusal::invalid(format!("under `hide` in the configuration's [defaults], {error}"))
    };
    let hide = base.resolve(&defaults.hide, Outside::Skip).map_err(wrong)?;
    let mut configured = Options { hide, ..defaults.only_restrictions() };
    if options.harness.as_deref() == Some(COMMAND) {
        configured.drop_model_fields();
    }
    let json = serde_json::to_vec(&configured).map_err(Refusal::storage)?;
    let digest = (configured != Options::default()).then(|| blake3::hash(&json).to_string());
    if digest == options.configured {
        return Ok(options);
    }
    base.check(&configured.hide).map_err(wrong)?;
    Ok(Options { configured: digest, ..options.with(configured) })
}

fn resolve_all(options: &mut Options, base: PatternBase<'_>) -> Result<(), Refusal> {
    resolve(options, base, Outside::Refuse).map_err(|(field, error)| {
        let more =
            if field == "show" { ". --mount FILE shows a secret that is elsewhere" } else { "" };
        Refusal::invalid(format!("under `{field}`, {error}{more}"))
    })?;
    options.agents.iter_mut().try_for_each(|agent| resolve_all(&mut agent.options, base))
}

/// Makes each pattern relative to the workdir. An error comes with the name of its option.
pub fn resolve(
    options: &mut Options,
    base: PatternBase<'_>,
    outside: Outside,
) -> Result<(), (&'static str, cavvy_files::BadGlobs)> {
    let Options { hide, show, no_undo, .. } = options;
    for (field, patterns) in [("hide", hide), ("show", show), ("no_undo", no_undo)] {
        *patterns = base.resolve(patterns, outside).map_err(|error| (field, error))?;
    }
    Ok(())
}

/// Refuses a mount that would expose files outside the workdir which the configuration hides.
fn check_hidden_mounts(
    hide: &[String],
    options: &Options,
    base: PatternBase<'_>,
) -> Result<(), Refusal> {
    for mount in options.mounts.iter().filter(|_| !hide.is_empty()) {
        let path = crate::home::expand(mount_path(mount).as_ref());
        let real = path.canonicalize().unwrap_or_else(|_| path.clone());
        let around = PatternBase { workdir: &real, alias: Some(&path), ..base };
        // Files in the workdir stay hidden in a mount that contains the workdir.
        let is_shown = |glob: &&String| around.is_reached_by(glob) && !base.is_reached_by(glob);
        if let Some(pattern) = hide.iter().find(is_shown) {
            return Err(Refusal::invalid(format!(
                "the configuration hides {}, and only the workdir's files can be hidden, so the \
                 mount {} would show it; mount a folder beside it",
                sample(pattern),
                sample(mount)
            )));
        }
    }
    Ok(())
}

pub fn check_read_only(options: &Options) -> Result<(), Refusal> {
    match options.mounts.iter().find(|mount| mount.ends_with(":rw")) {
        Some(mount) if options.permissions == Some(Permissions::ReadOnly) => {
            Err(Refusal::invalid(format!(
                "a read-only session cannot have the writable mount {}; leave out :rw, drop the \
                 session's mounts with --reset mounts, or choose other --permissions",
                sample(mount)
            )))
        }
        _ => Ok(()),
    }
}
