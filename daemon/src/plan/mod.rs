//! Works out all that a turn needs, so that a request that cannot work is refused before
//! anything starts.
//!
//! `options` merges a request's options with its session's, and `restrictions` adds what the
//! configuration and Claude Code's `deny_rules` impose. The other modules each check one subject.

pub mod choice;
mod commands;
pub mod config_check;
mod credentials;
mod deny_rules;
pub mod host_tools;
mod http_servers;
mod instructions;
pub mod landlock;
pub mod options;
pub mod policies;
pub mod programs;
mod protection;
mod resources;
pub mod restrictions;
mod sandbox_note;
mod secrets;
mod settings;
pub mod subagents;
mod window;
pub mod workdir;
mod workspace;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cavvy_files::Files;
use cavvy_policy::Phase;
use cavvy_proto::v1::event::Kind;
use cavvy_sandbox::{Factory, Mount, Spec};
use cavvy_wire::ToolSpec;

use self::credentials::CredentialSearch;
pub use self::credentials::Credentials;
use self::policies::PolicyPlan;
pub use self::protection::ProtectionOptions;
use self::restrictions::AgentRole;
pub use self::settings::Settings;
use self::workspace::WorkspacePlan;
use crate::blocking::blocking;
use crate::config::{CurrentConfig, Loaded};
use crate::events::notice;
use crate::gateway::{
    self, EXTENDED_CONTEXT, HttpClients, HttpServer, Provider, RetryPolicy, Route,
};
use crate::git_guard::WritableSince;
use crate::harness::{Harness, Program, ProgramSearch, RuntimeConfig};
use crate::journal::{Action, Record};
use crate::request::{
    Caller, CallerId, OnAsk, OptionChanges, Options, Permissions, Reason, Refusal,
};
use crate::toolchains::{EnvRequest, SandboxEnv, Toolchains, Workspace};
use crate::turn::Schema;

/// The shared resources that planning needs: the configuration, installed programs and the file
/// tracker.
pub struct Planner {
    pub config: CurrentConfig,
    /// The folder of the runtimes that `cavvy install` has fetched.
    pub runtimes: PathBuf,
    pub files: Files,
    pub toolchains: Arc<Toolchains>,
    pub clients: HttpClients,
    pub sandboxes: Arc<Factory>,
    pub writable_since: WritableSince,
}

/// Everything that one turn needs, checked before it is accepted.
pub struct Plan {
    pub role: AgentRole,
    /// The configuration that was in force when planning began.
    pub config: Arc<Loaded>,
    pub settings: Arc<Settings>,
    /// The caller, with only the provider keys that this turn needs.
    pub caller: Caller,
    pub launch: Launch,
    /// They are no part of the launch, so a warm sandbox does not hold them.
    pub secrets: cavvy_egress::SecretValues,
    /// Absent for a command.
    pub route: Option<Route>,
    pub schema: Option<Schema>,
    pub policy: PolicyPlan,
    pub notices: Vec<Kind>,
    /// The conversation that a new sandbox resumes, if the user has chosen it in an interface.
    pub conversation: Option<String>,
    /// Whether its options become the session's.
    pub stores_options: bool,
    workspace: WorkspacePlan,
}

/// What planning decides about a sandbox. A warm one is reused only if this, its protections and
/// its mounts' sources are unchanged.
#[derive(Debug, Clone, PartialEq)]
pub struct Launch {
    /// A different caller gets a new sandbox, so that processes which one caller left running
    /// cannot use another's key through the gateway.
    pub caller: CallerId,
    pub spec: Spec,
    /// Whether the workdir is seen through the session's stage.
    pub staged: bool,
    pub protection: ProtectionOptions,
    pub credentials: CredentialSearch,
    pub network: cavvy_egress::NetworkRules,
    pub sandbox_env: SandboxEnv,
    pub agent: Option<AgentLaunch>,
}

/// The part of a [`Launch`] that starts an agent: its harness, program, setup and host tools.
#[derive(Debug, Clone, PartialEq)]
pub struct AgentLaunch {
    pub harness: Arc<Harness>,
    pub program: Program,
    pub setup: Arc<RuntimeConfig>,
    pub tool_specs: Arc<[ToolSpec]>,
    pub http_servers: Vec<HttpServer>,
}

impl Plan {
    pub async fn make(
        planner: &Arc<Planner>,
        record: &Record,
        mut changes: OptionChanges,
        caller: Caller,
        role: AgentRole,
    ) -> Result<Self, Refusal> {
        let model = changes.options.model.take();
        changes.options.model = model.map(|it| choice::aliased(&it, &caller).unwrap_or(it));
        let (config, stored) = (planner.config.get(), record.clone());
        let (options, harness) =
            blocking(move || restrictions::effective_options(&config, &stored, changes, role))
                .await?;
        let mut plan = Self { role, ..Self::base(planner, record, options, caller) };
        plan.launch.spec.limits =
            resources::limits(&planner.sandboxes, &plan.config, plan.options())?;
        // A missing workdir or runtime is reported before a missing key.
        let agent = match harness {
            Some(harness) => Some((harness, plan.provider().await)),
            None => None,
        };
        let captured = (planner.clone(), record.clone());
        let plan = blocking(move || {
            let (planner, record) = captured;
            plan.config.host.check(plan.options())?;
            let configured = plan.config.profiles.values().chain([&plan.config.defaults]);
            plan.config.host.check_named(&plan.caller, plan.options(), configured)?;
            restrictions::check_read_only(plan.options())?;
            landlock::check(&plan.config.host, plan.options())?;
            ProtectionOptions::check(plan.options())?;
            plan.policy = PolicyPlan::of(&plan.config, plan.options(), &record.first_path)?;
            restrictions::check_paths(&plan.policy.policies, &record)?;
            if role == AgentRole::Main && agent.is_some() {
                policies::check_tools(&plan.config, plan.options(), &plan.policy.policies)?;
            }
            let granted = secrets::without_repo_login(plan.options()).into_owned();
            plan.launch.network = plan.config.host.network(&granted)?;
            plan.secrets = secrets::values(&granted, &plan.caller)?;
            let permissions = plan.options().permissions.unwrap_or_default();
            workdir::check(&record.workdir, permissions, &plan.config)?;
            plan.add_workspace(&planner, agent.as_ref().map(|(harness, _)| &**harness))?;
            if let Some((harness, provider)) = agent {
                plan.add_agent(&planner, &record, harness, provider)?;
            }
            plan.prepare_env(&planner)?;
            plan.add_instructions(&planner)?;
            Ok::<_, Refusal>(plan)
        })
        .await?;
        subagents::check_plans(planner, record, &plan).await?;
        Ok(plan)
    }

    /// The plan of an undo, an apply or a discard, which needs no runtime and no key.
    pub async fn for_files(
        planner: &Planner,
        record: &Record,
        action: Action,
        on_ask: Option<OnAsk>,
        caller: Caller,
    ) -> Result<Self, Refusal> {
        let options =
            Options { on_ask: on_ask.or(record.options.on_ask), ..record.options.clone() };
        let mut plan = Self::base(planner, record, options, caller);
        plan.launch.spec.workdir.access = cavvy_sandbox::Access::Writable;
        if action != Action::Discard {
            plan.config.host.check_writing("an undo or an apply")?;
            let (record, config) = (record.clone(), plan.config.clone());
            plan.policy.policies = blocking(move || {
                workdir::check(&record.workdir, Permissions::ReadOnly, &config)?;
                // Policies apply only to an apply, so a stored policy that no longer loads does not
                // prevent an undo.
                if action != Action::Apply {
                    return Ok(Default::default());
                }
                policies::policies(&config, &record.options).map_err(|mut refusal| {
                    refusal.message += ". That is the session's copy; first give it a turn with \
                                        --reset policies and the corrected files";
                    refusal
                })
            })
            .await?;
        }
        plan.policy.tool_mapper.cwd = record.first_path.clone().into();
        Ok(plan)
    }

    fn base(planner: &Planner, record: &Record, options: Options, caller: Caller) -> Self {
        let config = planner.config.get();
        let launch = Launch {
            caller: caller.account.id.clone(),
            spec: spec(&config, record, &options),
            staged: options.staged == Some(true),
            protection: ProtectionOptions::of(&options),
            credentials: CredentialSearch::of(record, &options),
            network: cavvy_egress::NetworkRules::default(),
            sandbox_env: SandboxEnv::default(),
            agent: None,
        };
        Self {
            role: AgentRole::Main,
            config,
            launch,
            settings: Settings::of(options).into(),
            caller,
            secrets: cavvy_egress::SecretValues::default(),
            route: None,
            schema: None,
            policy: PolicyPlan::default(),
            notices: Vec::new(),
            conversation: None,
            stores_options: true,
            workspace: WorkspacePlan::default(),
        }
    }

    fn add_workspace(
        &mut self,
        planner: &Planner,
        harness: Option<&Harness>,
    ) -> Result<(), Refusal> {
        let rules = planner.toolchains.mount_rules(&self.config);
        self.workspace = WorkspacePlan::of(&self.launch.spec, self.options(), &self.config, rules)?;
        self.workspace.cover(&mut self.launch.spec, harness);
        self.launch.credentials.workspace = self.workspace.folders.clone();
        self.notices.append(&mut self.workspace.notices);
        Ok(())
    }

    fn prepare_env(&mut self, planner: &Planner) -> Result<(), Refusal> {
        let Launch { spec, sandbox_env, agent, network, .. } = &mut self.launch;
        let options = secrets::with_placeholders(self.settings.options(), network);
        let agent = agent.as_ref().map(|agent| (&*agent.harness, &*agent.setup));
        let (options, workspaces) = (&*options, &self.workspace.shown);
        let env_request = EnvRequest { caller: &self.caller, options, agent, workspaces };
        let notices;
        (*sandbox_env, notices) = planner.toolchains.prepare(spec, env_request, &self.config)?;
        self.notices.extend(notices.into_iter().map(|(code, message)| notice(code, message)));
        Ok(())
    }

    /// Refuses an interface that the harness lacks, or that would free a caller of the host's rules.
    pub fn check_interface(&self) -> Result<(), Refusal> {
        let (harness, caller) = (&self.settings.harness, &self.caller);
        if self.launch.agent.as_ref().is_none_or(|agent| agent.harness.interface.is_none()) {
            let message =
                format!("the harness {harness} has no interface of its own; use `cavvy chat`");
            return Err(Refusal::new(Reason::CapabilityUnsupported, message));
        }
        if self.config.policies.gates(Phase::ToolCall)
            && (caller.remote || !caller.account.sees_all)
        {
            let message = format!(
                "this host has policies on tool calls, which cannot judge the commands that you would run in \
                 {harness}'s interface; use `cavvy chat`"
            );
            return Err(Refusal::new(Reason::CapabilityUnsupported, message));
        }
        Ok(())
    }

    /// Refuses a compaction that the harness cannot order.
    pub fn check_compaction(&self) -> Result<(), Refusal> {
        let described = self.launch.agent.as_ref().and_then(|it| it.harness.described.as_ref());
        if described.is_none_or(|described| described.compacts) {
            return Ok(());
        }
        let harness = &self.settings.harness;
        let message =
            format!("{harness} cannot be told to compact; it does so by itself, or not at all");
        Err(Refusal::new(Reason::CapabilityUnsupported, message))
    }

    /// The workspaces around the workdir that the sandbox can read.
    pub fn workspaces(&self) -> &[Workspace] {
        &self.workspace.shown
    }

    fn options(&self) -> &Options {
        self.settings.options()
    }

    async fn provider(&mut self) -> Result<Provider, Refusal> {
        let name = options::split_model(&self.settings.model)?.0.to_owned();
        // The first entry for each provider wins. Those of other providers are kept only for
        // sub-agents.
        let (mut seen, others) = (HashSet::new(), !self.options().agents.is_empty());
        self.caller.providers.retain(|access| {
            (others || access.provider == name) && seen.insert(access.provider.clone())
        });
        let (config, brought) = (&self.config, self.caller.access(&name));
        let provider = Provider::resolve(&name, config.providers(), brought).await?;
        if brought.is_some() && config.providers().all(|(configured, _)| configured != name) {
            config.host.check_brought_url(&self.caller, provider.base_url())?;
        }
        if provider.is_implied && self.caller.remote {
            let message = format!(
                "the server does not offer {name} to remote callers; give it [providers.{name}]"
            );
            return Err(Refusal::new(Reason::UnknownProvider, message));
        }
        Ok(provider)
    }

    fn add_agent(
        &mut self,
        planner: &Planner,
        record: &Record,
        harness: Arc<Harness>,
        provider: Result<Provider, Refusal>,
    ) -> Result<(), Refusal> {
        let config = self.config.clone();
        let host = &config.host;
        let path = host.search_path(self.caller.search_path());
        let search = ProgramSearch {
            path: &path,
            runtimes: &planner.runtimes,
            workdir: Some(record.workdir.as_ref()),
        };
        let configured = config.harness(&harness.name).and_then(|own| own.command.as_deref());
        let program = programs::find(host, &search, |search| {
            let mount_rules = planner.toolchains.mount_rules(&config);
            mount_rules.find(search, &harness.name, |search| search.runtime(&harness, configured))
        })?;
        landlock::check_harness(host, &harness, &self.policy.policies)?;
        let route = self.route(planner, &harness, provider?)?;
        self.schema = self.options().output_schema.as_deref().map(Schema::compile).transpose()?;

        let mut disable_tools = self.options().disable_tools.clone();
        if program.lacks_ripgrep {
            disable_tools.extend(["glob".into(), "grep".into()]);
            let message = format!(
                "{} cannot offer glob and grep without `rg`; install ripgrep",
                harness.name
            );
            self.notices.push(notice("no_ripgrep", message));
        }
        // Its search tool would take the model's plain answer for the results.
        if harness.wire.is_some_and(|wire| route.provider.wire_for(wire) != wire)
            && harness.disable_tools.iter().any(|tool| tool == "web")
            && route.provider_tools.iter().any(|tool| tool == "web_search")
        {
            disable_tools.push("web".into());
            let message =
                "web_search is not offered, because it cannot be translated for this provider";
            self.notices.push(notice("translation", message));
        }
        let tool_specs = self.policy.host_tools.tool_specs();
        let (mut http_servers, mut mcp_servers): (Vec<_>, _) = Default::default();
        if harness.described.as_ref().is_none_or(|described| described.has_mcp) {
            http_servers = http_servers::of(&config, &self.caller, &planner.clients)?;
            mcp_servers = self.mcp_servers(planner, &search)?;
        } else if config.mcp_servers().next().is_some() {
            let name = &harness.name;
            let message =
                format!("{name} gets no MCP server, because [harnesses.{name}] has no `mcp`");
            self.notices.push(notice("mcp_failed", message));
        }
        let setup = RuntimeConfig {
            cwd: record.first_path.clone(),
            home: cavvy_sandbox::HOME.into(),
            programs: BTreeMap::new(),
            model: route.model.clone(),
            extended_context: self.settings.model.ends_with(EXTENDED_CONTEXT),
            service: route.provider.service(),
            wire: route.provider.preferred_wire(),
            context_window: route.price.as_ref().and_then(|price| price.context_window),
            max_output: route.price.as_ref().and_then(|price| price.max_output),
            instructions: String::new(),
            sources: Arc::default(),
            http_servers: http_servers.iter().map(|server| server.name.clone()).collect(),
            disable_tools,
            provider_tools: self.options().provider_tools.clone(),
            native_options: self.options().native_options.clone(),
            mcp_servers,
            network: self.launch.network.has_hosts(),
            has_pty: host.isolation == cavvy_sandbox::Isolation::Namespaces,
            host_tools: !tool_specs.is_empty(),
            direct_tools: self.policy.needs_direct_tools(),
            rules_on_calls: self.policy.policies.has_rules_on(Phase::ToolCall),
            rules_on_results: self.policy.policies.has_rules_on(Phase::ToolResult),
            interface: false,
        };
        self.launch.spec.mounts.extend(program.mounts.iter().cloned());
        let rules = planner.toolchains.mount_rules(&config);
        self.launch.spec.mounts.extend(programs::described_mounts(&harness, rules)?);
        self.launch.spec.listen = Some(gateway::PORT);
        self.launch.agent = Some(AgentLaunch {
            harness,
            program,
            setup: Arc::new(setup),
            tool_specs,
            http_servers,
        });
        self.route = Some(route);
        Ok(())
    }

    fn route(
        &self,
        planner: &Planner,
        harness: &Harness,
        provider: Provider,
    ) -> Result<Route, Refusal> {
        let (model, config) = (&self.settings.model, &self.config);
        let (provider_name, given) = options::split_model(model)?;
        let name = given.trim_end_matches(EXTENDED_CONTEXT);
        let provider = provider.serving(name);
        let price = config.price(provider_name, name, provider.price(provider_name));
        let limited =
            self.options().max_cost.is_some() || self.options().max_session_cost.is_some();
        if limited && price.is_none() {
            let message = format!(
                "cannot keep a cost limit, because the price of {model} is unknown; add [prices.\"{name}\"] with \
                 `input` and `output` to the configuration"
            );
            return Err(Refusal::new(Reason::UnknownPrice, message));
        }
        let limits = &config.limits;
        Ok(Route {
            client: planner.clients.for_url(provider.base_url()).map_err(Refusal::invalid)?,
            provider,
            model: name.into(),
            price,
            one_at_a_time: limited,
            conventions: harness.conventions.clone(),
            provider_tools: self.options().provider_tools.clone(),
            retry_policy: RetryPolicy {
                retries: limits.retries,
                retry_wait: limits.retry_wait.0,
                silence: limits.provider_silence.0,
            },
        })
    }
}

fn spec(config: &Loaded, record: &Record, options: &Options) -> Spec {
    let access = match options.permissions.unwrap_or_default() {
        Permissions::ReadOnly => cavvy_sandbox::Access::ReadOnly,
        Permissions::Ask | Permissions::Edit | Permissions::Full => cavvy_sandbox::Access::Writable,
    };
    let (source, target) =
        (Path::new(&record.workdir).into(), Path::new(&record.first_path).into());
    Spec {
        hidden: config.hidden.clone(),
        host_home: crate::home::real_paths().first().cloned(),
        announce_writes: true,
        ..Spec::of(Mount { source, target, access })
    }
}
