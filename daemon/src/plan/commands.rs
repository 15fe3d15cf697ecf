//! Plans what runs on a session's files in place of its agent: a user's command, or cavvy's own git.

use std::sync::Arc;

use cavvy_files::patterns::SEPARATOR;

use super::credentials::CredentialSearch;
use super::restrictions::{self, AgentRole};
use super::{Plan, Planner, resources, secrets, workdir};
use crate::blocking::blocking;
use crate::config::Loaded;
use crate::harness::COMMAND;
use crate::journal::Record;
use crate::request::{Caller, OptionChanges, Options, Permissions, Refusal, RepoUrl};

impl Plan {
    /// The plan of a command in an agent's session. Its options hold for this turn only, so that the
    /// agent gains nothing by them.
    pub async fn for_command(
        planner: &Arc<Planner>,
        record: &Record,
        changes: OptionChanges,
        caller: Caller,
    ) -> Result<Self, Refusal> {
        let without_agent = without_agent(&planner.config.get(), record);
        let mut plan =
            Self::make(planner, &without_agent, changes, caller, AgentRole::Main).await?;
        // The rules are not for what a user types, but their files stay hidden from the agent's code.
        plan.policy.policies.deny(Vec::new());
        plan.launch.credentials.deny_rules = plan.options().deny_rules.clone();
        Ok(Self { stores_options: false, ..plan })
    }

    /// A plan that tells which of a session's files are hidden.
    pub async fn for_reading(planner: &Arc<Planner>, record: &Record) -> Result<Self, Refusal> {
        let (planner, record) = (planner.clone(), record.clone());
        blocking(move || Self::reading(&planner, &record, Caller::default(), |options| options))
            .await
    }

    /// A plan for cavvy's own git. It shows the workdir read-only at its real path, and has none of the
    /// session's grants but those that lead to `remote`.
    pub async fn for_git(
        planner: &Arc<Planner>,
        record: &Record,
        caller: Caller,
        remote: Option<RepoUrl>,
    ) -> Result<Self, Refusal> {
        let (planner, record) = (planner.clone(), record.clone());
        blocking(move || {
            let mut plan = Self::reading(&planner, &record, caller, |options| {
                let mut own = Options { show: options.show.clone(), ..options.without_grants() };
                own.hide = own.hide.into_iter().flat_map(showing_git).collect();
                own.hide.extend((!own.hide.is_empty()).then(|| SHOW_GIT.into()));
                if let Some(remote) = &remote {
                    let Options { allow_hosts, secrets, .. } = record.options.clone();
                    own.secrets = secrets.into_iter().filter(|it| remote.takes(it)).collect();
                    own.allow_hosts = allow_hosts;
                    own.allow_hosts.retain(|host| host != cavvy_egress::ASK);
                    own.allow_hosts.push(remote.target.to_string());
                }
                own
            })?;
            let (config, options) = (plan.config.clone(), plan.options().clone());
            let configured = config.profiles.values().chain([&config.defaults]);
            config.host.check_named(&plan.caller, &options, configured)?;
            plan.launch.network = config.host.network(&options)?;
            plan.secrets = secrets::values(&options, &plan.caller)?;
            plan.launch.spec.limits = resources::limits(&planner.sandboxes, &config, &options)?;
            plan.prepare_env(&planner)?;
            Ok(plan)
        })
        .await
    }

    fn reading(
        planner: &Planner,
        record: &Record,
        caller: Caller,
        adapt: impl FnOnce(Options) -> Options,
    ) -> Result<Self, Refusal> {
        let (config, changes) = (planner.config.get(), OptionChanges::default());
        workdir::check(&record.workdir, Permissions::ReadOnly, &config)?;
        let stored = without_agent(&config, record);
        let options =
            adapt(restrictions::effective_options(&config, &stored, changes, AgentRole::Main)?.0);
        let options = Options { permissions: Some(Permissions::ReadOnly), staged: None, ..options };
        let mut plan = Self::base(planner, record, options, caller);
        plan.launch.credentials = CredentialSearch::of(record, &record.options);
        let spec = &mut plan.launch.spec;
        (spec.workdir.target, spec.announce_writes) = (spec.workdir.source.clone(), false);
        Ok(plan)
    }
}

const SHOW_GIT: &str = "!/.git";

/// An exception holds only back to the last separator, so each part of the list needs its own.
fn showing_git(pattern: String) -> impl Iterator<Item = String> {
    (pattern == SEPARATOR).then(|| SHOW_GIT.into()).into_iter().chain([pattern])
}

/// The session as if it ran commands. No one is asked to approve what the user has typed.
fn without_agent(config: &Loaded, record: &Record) -> Record {
    let mut options = Options { harness: Some(COMMAND.into()), ..record.options.clone() };
    options.drop_model_fields();
    if options.permissions != Some(Permissions::ReadOnly) {
        options.permissions = config.host.lower(Options::default()).permissions;
    }
    Record { options, ..record.clone() }
}
