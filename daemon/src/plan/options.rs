//! Merges a request's options with a session's, and refuses those that cannot work.

use std::sync::Arc;

use super::resources;
use crate::config::Config;
use crate::gateway::{EXTENDED_CONTEXT, resolve_alias};
use crate::harness::{COMMAND, Described, Harness};
use crate::request::{OptionChanges, Options, Reason, Refusal};
use crate::text::sample;

const MAX_INSTRUCTIONS: usize = 256 << 10;
const MAX_MODEL: usize = 256;
const MAX_LIST: usize = 32;

impl OptionChanges {
    /// These changes, with the settings of their profiles in place of the names.
    pub fn expanded(self, config: &Config) -> Result<Self, Refusal> {
        let mut options = Options::default();
        for name in &self.profiles {
            options = options.plus(config.profiles.get(name).cloned().ok_or_else(|| {
                let known: Vec<_> = config.profiles.keys().map(String::as_str).collect();
                let known = if known.is_empty() { "none".into() } else { known.join(", ") };
                Refusal::invalid(format!(
                    "unknown profile {}; the daemon's configuration has {known} under [profiles]",
                    sample(name)
                ))
            })?);
        }
        Ok(Self { options: options.plus(self.options), reset: self.reset, profiles: Vec::new() })
    }
}

/// Whether a session has had a turn, after which some settings are fixed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SessionAge {
    New,
    Stored,
}

/// The options of a new session with this harness, before a request's.
pub fn defaults_for(config: &Config, harness: &str) -> Result<Options, Refusal> {
    let mut options =
        config.host.lower(Options { configured: None, repo: None, ..config.defaults.clone() });
    if harness == COMMAND {
        options.drop_model_fields();
        return Ok(Options { harness: Some(COMMAND.into()), ..options });
    }
    let harness = config.harness_registry.get(harness)?;
    let own = config.harness(&harness.name);
    Ok(options.with(Options {
        harness: Some(harness.name.clone()),
        model: own.and_then(|own| own.model.clone()),
        native_options: own.map(|own| own.native_options.clone()).unwrap_or_default(),
        ..Options::default()
    }))
}

/// Applies a request's changes. The harness is absent for a session that runs commands.
pub fn merge(
    config: &Config,
    mut options: Options,
    changes: OptionChanges,
    age: SessionAge,
) -> Result<(Options, Option<Arc<Harness>>), Refusal> {
    let name = options.harness.clone().unwrap_or_default();
    if let Some(other) = changes.options.harness.as_ref().filter(|other| **other != name) {
        let other = sample(other);
        return Err(Refusal::invalid(format!(
            "this session uses {name} and cannot change to {other}; start a new one"
        )));
    }
    if age == SessionAge::Stored
        && changes.options.staged.is_some_and(|staged| staged != (options.staged == Some(true)))
    {
        return Err(Refusal::invalid(
            "a session is staged or not from its start; start a new one, or fork it with -C",
        ));
    }
    if changes.options.repo.is_some() && changes.options.repo != options.repo {
        return Err(Refusal::invalid("only a new session clones a repository; leave out --repo"));
    }
    for field in &changes.reset {
        options.reset(field)?;
    }
    // Continuation needs a caller that stays connected, so each request has to ask for it again.
    options.continuation = None;
    options.attempt_group = None;
    let mut options = options.with(changes.options);
    check_numbers(&options)?;
    crate::request::meta::check(&options.meta)?;
    resources::check(&options)?;
    if name == COMMAND {
        return match options.drop_model_fields().first() {
            Some(field) => Err(unsupported(format!(
                "a command has no model, so `{field}` does not apply to it"
            ))),
            None => Ok((options, None)),
        };
    }
    let harness = config.harness_registry.get(&name)?;
    let model = options.model.get_or_insert_with(|| harness.default_model.clone());
    // The session keeps the model that an alias stands for now.
    if let ("anthropic", name) = split_model(model)?
        && let alias = name.trim_end_matches(EXTENDED_CONTEXT)
        && let Some(resolved) = resolve_alias(alias)
    {
        *model = format!("anthropic/{resolved}{}", &name[alias.len()..]);
    }
    check_capabilities(&options, harness)?;
    Ok((options, Some(harness.clone())))
}

/// The provider, and the model's name there.
pub fn split_model(model: &str) -> Result<(&str, &str), Refusal> {
    if model.len() > MAX_MODEL {
        return Err(Refusal::invalid(format!("a model's name may have {MAX_MODEL} bytes")));
    }
    let plain = model.bytes().all(|byte| byte.is_ascii_graphic());
    model
        .split_once('/')
        .filter(|(provider, name)| plain && !provider.is_empty() && !name.is_empty())
        .ok_or_else(|| {
            Refusal::invalid(format!(
                "the model must be PROVIDER/NAME, such as openai/gpt-5.5, and is {}",
                sample(model)
            ))
        })
}

fn check_numbers(options: &Options) -> Result<(), Refusal> {
    let wrong_cost =
        |cost: Option<f64>| cost.is_some_and(|cost| !(cost.is_finite() && cost >= 0.0));
    Refusal::check([
        (options.timeout.is_some_and(|span| span.0.is_zero()), "the timeout must be more than 0"),
        (
            options.attempt_group.as_ref().is_some_and(|it| it.len() > 64),
            "attempt_group may have 64 bytes",
        ),
        (options.max_iterations == Some(0), "max_iterations must be 1 or more"),
        (
            wrong_cost(options.max_cost) || wrong_cost(options.max_session_cost),
            "a cost limit must be 0 or more",
        ),
        (
            options.disable_tools.len().max(options.provider_tools.len()) > MAX_LIST,
            "a list of tools may have 32 names",
        ),
        (
            options.instructions.as_ref().is_some_and(|text| text.len() > MAX_INSTRUCTIONS),
            "the instructions are larger than 256 KiB; put the rest in a file that the agent can read",
        ),
    ])
}

fn check_capabilities(options: &Options, harness: &Harness) -> Result<(), Refusal> {
    let name = &harness.name;
    let lacks = |what: &str, given: &str, known: &[String]| {
        let known = if known.is_empty() { "none".into() } else { known.join(", ") };
        unsupported(format!("{name} has no {what} {}; it has {known}", sample(given)))
    };
    if let Some(described) = &harness.described {
        check_described(options, harness, described)?;
    }
    if !options.disable_tools.is_empty() && harness.disable_tools.is_empty() {
        return Err(unsupported(format!(
            "{name} does everything through one shell, so it cannot disable a tool; use another harness, or \
             --permissions read-only"
        )));
    }
    let lists = [
        ("tool to disable named", &options.disable_tools, &harness.disable_tools),
        ("provider tool", &options.provider_tools, &harness.provider_tools),
    ];
    for (what, given, known) in lists {
        if let Some(tool) = given.iter().find(|tool| !known.contains(tool)) {
            return Err(lacks(what, tool, known));
        }
    }
    for (option, value) in &options.native_options {
        let Some(known) = harness.native_options.iter().find(|known| known.name == *option) else {
            return Err(lacks(
                "option",
                option,
                &harness.native_options.iter().map(|known| known.name.clone()).collect::<Vec<_>>(),
            ));
        };
        let (valid, expected) = match &known.values[..] {
            [] => (value.parse::<std::num::NonZeroU32>().is_ok(), "a whole number above 0".into()),
            values => (values.contains(value), format!("one of {}", values.join(", "))),
        };
        if !valid {
            return Err(Refusal::invalid(format!(
                "{option} must be {expected}, and is {}",
                sample(value)
            )));
        }
    }
    Ok(())
}

/// Refuses the options that need a key which the harness's descriptor lacks.
fn check_described(options: &Options, harness: &Harness, it: &Described) -> Result<(), Refusal> {
    let (has_goal, has_text) = (options.goal == Some(true), options.instructions.is_some());
    let needs = [
        (has_text && !it.has_instructions, "instructions", "`instructions`"),
        (has_goal && !it.has_instructions, "a goal", "`instructions`"),
        (has_goal && !it.has_mcp, "a goal", "`mcp`"),
        (!options.tools.is_empty() && !it.has_mcp, "host tools", "`mcp`"),
        (!options.agents.is_empty() && !it.has_mcp, "sub-agents", "`mcp`"),
        (
            !options.disable_tools.is_empty() && harness.disable_tools.is_empty(),
            "a tool to disable",
            "`tools` with ${DISABLED_TOOLS}",
        ),
    ];
    let Some((_, what, key)) = needs.iter().find(|(is_unmet, ..)| *is_unmet) else { return Ok(()) };
    let name = &harness.name;
    Err(unsupported(format!(
        "{name} cannot take {what}, because [harnesses.{name}] has no {key}; add that, or use another harness"
    )))
}

fn unsupported(message: String) -> Refusal {
    Refusal::new(Reason::CapabilityUnsupported, message)
}
