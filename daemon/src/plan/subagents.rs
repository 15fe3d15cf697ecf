//! The settings of a sub-agent, which never has more rights than its parent.

use std::sync::Arc;

use super::restrictions::AgentRole;
use super::{Plan, Planner, host_tools};
use crate::blocking::blocking;
use crate::config::Config;
use crate::journal::Record;
use crate::request::{Excess, OptionChanges, Options, Permissions, Reason, Refusal};
use crate::text::sample;

/// How many levels of sub-agents there may be, and how many agents may be declared in all.
const MAX_DEPTH: usize = 3;
const MAX_AGENTS: usize = 32;

/// Refuses a tree of sub-agents that is too large or too deep, has a bad or repeated name, or
/// belongs to a staged session.
pub fn check(options: &Options) -> Result<(), Refusal> {
    let (mut level, mut count) = (vec![options], 0);
    for _ in 0..=MAX_DEPTH {
        for agents in level.iter().map(|parent| &parent.agents) {
            for (at, agent) in agents.iter().enumerate() {
                let name = &agent.name;
                if !host_tools::is_name(name)
                    || agents[..at].iter().any(|other| other.name == *name)
                {
                    return Err(Refusal::invalid(format!(
                        "a sub-agent needs a name of its own, of up to 48 letters, digits, `-` and `_`, and one has {}",
                        sample(name)
                    )));
                }
            }
        }
        level =
            level.iter().flat_map(|parent| &parent.agents).map(|agent| &agent.options).collect();
        count += level.len();
    }
    if !level.is_empty() || count > MAX_AGENTS {
        return Err(Refusal::invalid(format!(
            "there may be {MAX_AGENTS} sub-agents in all, {MAX_DEPTH} levels deep"
        )));
    }
    if count > 0 && options.staged == Some(true) {
        let message = "a staged session cannot have sub-agents, because two sandboxes cannot share its overlay";
        return Err(Refusal::new(Reason::CapabilityUnsupported, message));
    }
    Ok(())
}

/// Plans a turn of each sub-agent, so that one which cannot work is refused with its parent.
pub async fn check_plans(
    planner: &Arc<Planner>,
    parent: &Record,
    plan: &Plan,
) -> Result<(), Refusal> {
    for name in plan.options().agents.iter().map(|agent| &agent.name) {
        let options = child_options(&planner.config.get(), plan.options(), name)?;
        let record = Record { options, turns: 0, ..parent.clone() };
        let planned = async {
            let (changes, caller) = (OptionChanges::default(), plan.caller.clone());
            Box::pin(Plan::make(planner, &record, changes, caller, AgentRole::Sub)).await?;
            check_labels(plan, &record.options).await
        };
        planned.await.map_err(|refusal| Refusal {
            message: format!("the sub-agent {name} cannot start: {refusal}"),
            ..refusal
        })?;
    }
    Ok(())
}

async fn check_labels(parent: &Plan, child: &Options) -> Result<(), Refusal> {
    for file in child.policies.iter().filter(|file| !parent.options().policies.contains(file)) {
        let (policies, file) = (parent.policy.policies.clone(), file.clone());
        blocking(move || {
            let checked = policies.check_child(&file.name, &file.text);
            checked.map_err(|error| Refusal::new(Reason::InvalidPolicy, error))
        })
        .await?;
    }
    Ok(())
}

/// The parent's model, unless the child's harness has one of its own, or the model is that of
/// another maker's runtime: Claude Code under codex is there to bring in Claude.
fn model_for(config: &Config, parent: &Options, harness: &str) -> Option<String> {
    let configured = config.harness(harness).and_then(|own| own.model.clone());
    let provider = parent.model.as_deref().and_then(|model| Some(model.split_once('/')?.0));
    let makers =
        || config.harness_registry.iter().filter(|it| it.wire.is_some() && it.described.is_none());
    let is_foreign = makers().any(|own| own.name == harness)
        && makers()
            .any(|other| other.name != harness && provider == Some(other.default_provider()));
    if parent.harness.as_deref() == Some(harness) {
        parent.model.clone()
    } else {
        configured.or(parent.model.clone().filter(|_| !is_foreign))
    }
}

/// The complete options of the sub-agent with this name. The daemon's defaults do not apply.
pub fn child_options(config: &Config, parent: &Options, name: &str) -> Result<Options, Refusal> {
    let agent = parent.agents.iter().find(|agent| agent.name == name);
    let missing = || Refusal::invalid(format!("there is no sub-agent {}", sample(name)));
    let mut own = agent.ok_or_else(missing)?.options.clone();
    let mut inherited = parent.inherited_by(&own).map_err(|excess| match excess {
        Excess::MoreThanParent(field) => Refusal::invalid(format!(
            "the sub-agent {name} asks for more under `{field}` than its parent has; give the parent the same, or leave it out"
        )),
        Excess::Unsupported(field) => Refusal::new(Reason::CapabilityUnsupported, format!("the sub-agent {name} cannot have `{field}`")),
    })?;

    // A second copy of a parent's policy file would be evaluated last, and so override the labels
    // that the other files set.
    own.policies.retain(|file| parent.policies.iter().all(|above| above.text != file.text));
    let harness = own.harness.as_ref().or(parent.harness.as_ref());
    inherited.model = model_for(config, parent, harness.map_or("", String::as_str));
    inherited.name = Some(name.into());
    let is_read_only = own.permissions == Some(Permissions::ReadOnly);
    for mount in inherited.mounts.iter_mut().filter(|_| is_read_only) {
        if let Some(path) = mount.strip_suffix(":rw") {
            *mount = format!("{path}:ro");
        }
    }
    Ok(inherited.with(own).within(parent))
}
