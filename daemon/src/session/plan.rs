//! Works out all that a turn needs, so that a request that cannot work is refused before
//! anything starts.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use cavvy_proto::v1::event::Kind;
use cavvy_sandbox::{Mount, Spec};

use super::events::notice;
use super::schema::Schema;
use super::settings::{self, Age, Changes};
use super::{Services, workdir};
use crate::blocking::blocking;
use crate::gateway::{self, Access, Patience, Price, Provider, Route};
use crate::harness::instructions::Instructions;
use crate::harness::{Harness, McpServer, Program, Search, Setup};
use crate::journal::{Action, Record};
use crate::options::{Options, Permissions};
use crate::refusal::{Reason, Refusal};

const READ_ONLY_NOTE: &str = "The working directory is read-only in this session: every change to it fails, \
    and nothing can lift that. You can read, search and run commands, and write scratch files in /tmp.";

/// What a request brings from its caller's environment. It is never stored.
#[derive(Debug, Clone, Default)]
pub struct Caller {
    pub path: Option<String>,
    pub providers: Vec<Access>,
}

impl Caller {
    /// Where to look for programs.
    pub fn search_path(&self) -> String {
        self.path.clone().or_else(|| std::env::var("PATH").ok()).unwrap_or_default()
    }

    /// This caller, with what an earlier one brought where this one brings nothing.
    pub(super) fn or(mut self, earlier: Self) -> Self {
        self.providers.extend(earlier.providers);
        Self { path: self.path.or(earlier.path), providers: self.providers }
    }
}

pub struct Plan {
    pub options: Options,
    /// The part of the caller that this turn uses.
    pub caller: Caller,
    pub launch: Launch,
    /// Absent for a command.
    pub route: Option<Route>,
    pub schema: Option<Schema>,
    pub notices: Vec<Kind>,
}

/// All that a sandbox is built from. A warm one serves for as long as this stays the same.
#[derive(Debug, Clone, PartialEq)]
pub struct Launch {
    pub spec: Spec,
    /// Whether the workdir is seen through the session's stage.
    pub staged: bool,
    pub agent: Option<AgentLaunch>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct AgentLaunch {
    pub harness: &'static Harness,
    pub program: Program,
    pub setup: Arc<Setup>,
}

impl Plan {
    pub async fn make(
        services: &Arc<Services>,
        record: &Record,
        changes: Changes,
        caller: Caller,
    ) -> Result<Self, Refusal> {
        let age = if record.turns == 0 { Age::New } else { Age::Stored };
        let (options, harness) = settings::merge(record.options.clone(), changes, age)?;
        let mut plan = Self::bare(services, record, options, caller);
        // A missing workdir or runtime is reported before a missing key.
        let agent = match harness {
            Some(harness) => Some((harness, plan.provider(services).await)),
            None => None,
        };
        let (services, record) = (services.clone(), record.clone());
        blocking(move || {
            workdir::check(
                &record.workdir,
                plan.options.permissions.unwrap_or_default(),
                &services,
            )?;
            if let Some((harness, provider)) = agent {
                plan.add_agent(&services, &record, harness, provider)?;
            }
            Ok(plan)
        })
        .await
    }

    /// The plan of an undo, an apply or a discard, which needs no runtime and no key.
    pub async fn for_files(
        services: &Arc<Services>,
        record: &Record,
        action: Action,
        caller: Caller,
    ) -> Result<Self, Refusal> {
        let mut plan = Self::bare(services, record, record.options.clone(), caller);
        plan.launch.spec.workdir.access = cavvy_sandbox::Access::Writable;
        if action != Action::Discard {
            let (services, workdir) = (services.clone(), record.workdir.clone());
            blocking(move || workdir::check(&workdir, Permissions::ReadOnly, &services)).await?;
        }
        Ok(plan)
    }

    fn bare(services: &Services, record: &Record, options: Options, caller: Caller) -> Self {
        let launch = Launch {
            spec: spec(services, record, &options),
            staged: options.staged == Some(true),
            agent: None,
        };
        Self { launch, options, caller, route: None, schema: None, notices: Vec::new() }
    }

    fn model(&self) -> &str {
        self.options.model.as_deref().unwrap_or_default()
    }

    async fn provider(&mut self, services: &Services) -> Result<Provider, Refusal> {
        let name = settings::split_model(self.model())?.0.to_owned();
        self.caller.providers.retain(|access| access.provider == name);
        self.caller.providers.truncate(1);
        Provider::resolve(&name, services.config.providers(), self.caller.providers.first()).await
    }

    fn add_agent(
        &mut self,
        services: &Services,
        record: &Record,
        harness: &'static Harness,
        provider: Result<Provider, Refusal>,
    ) -> Result<(), Refusal> {
        let (path, runtimes) = (self.caller.search_path(), services.state.runtimes());
        let search =
            Search { path: &path, runtimes: &runtimes, workdir: Some(record.workdir.as_ref()) };
        let configured =
            services.config.harness(harness.name).and_then(|own| own.command.as_deref());
        let program = search.runtime(harness, configured)?;
        let route = self.route(services, provider?)?;
        self.schema = self.options.output_schema.as_deref().map(Schema::compile).transpose()?;

        let mut disable_tools = self.options.disable_tools.clone();
        if program.lacks_ripgrep {
            disable_tools.extend(["glob".into(), "grep".into()]);
            let message = format!(
                "{} cannot offer glob and grep without `rg`; install ripgrep",
                harness.name
            );
            self.notices.push(notice("no_ripgrep", message));
        }
        let setup = Setup {
            cwd: record.first_path.clone(),
            model: route.model.clone(),
            wire: route.provider.preferred_wire(),
            context_window: route.price.as_ref().and_then(|price| price.context_window),
            instructions: self.instructions(services, record, harness)?,
            disable_tools,
            provider_tools: self.options.provider_tools.clone(),
            native_options: self.options.native_options.clone(),
            mcp_servers: self.mcp_servers(services, &search)?,
        };
        self.launch.spec.mounts.extend(program.mounts.iter().cloned());
        self.launch.spec.listen = Some(gateway::PORT);
        self.launch.agent = Some(AgentLaunch { harness, program, setup: Arc::new(setup) });
        self.route = Some(route);
        Ok(())
    }

    fn route(&self, services: &Services, provider: Provider) -> Result<Route, Refusal> {
        let (model, config) = (self.model(), &services.config);
        let name = settings::split_model(model)?.1;
        let price =
            config.price(model).or(config.price(name)).cloned().or_else(|| Price::shipped(name));
        let limited = self.options.max_cost.is_some() || self.options.max_session_cost.is_some();
        if limited && price.is_none() {
            let message = format!(
                "cannot keep a cost limit, because the price of {model} is unknown; add [prices.\"{name}\"] with \
                 `input` and `output` to the configuration"
            );
            return Err(Refusal::new(Reason::UnknownPrice, message));
        }
        let limits = &config.limits;
        Ok(Route {
            client: services.clients.for_url(provider.base_url()).map_err(Refusal::invalid)?,
            provider,
            model: name.into(),
            price,
            one_at_a_time: limited,
            provider_tools: self.options.provider_tools.clone(),
            patience: Patience {
                retries: limits.retries,
                retry_wait: limits.retry_wait.0,
                silence: limits.provider_silence.0,
            },
        })
    }

    fn instructions(
        &mut self,
        services: &Services,
        record: &Record,
        harness: &Harness,
    ) -> Result<String, Refusal> {
        let mut instructions = Instructions::default();
        instructions.add_repository(
            record.workdir.as_ref(),
            harness.instruction_files,
            &services.hidden,
        );
        instructions.add_skills(services.config.skills())?;
        if self.options.permissions == Some(Permissions::ReadOnly) {
            instructions.add(READ_ONLY_NOTE);
        }
        if let Some(text) = &self.options.instructions {
            instructions.add(text);
        }
        self.notices.extend(
            instructions.warnings.iter().map(|warning| notice("instructions_skipped", warning)),
        );
        self.launch.spec.mounts.append(&mut instructions.mounts);
        Ok(instructions.text())
    }

    fn mcp_servers(
        &mut self,
        services: &Services,
        search: &Search<'_>,
    ) -> Result<BTreeMap<String, McpServer>, Refusal> {
        let mut servers = BTreeMap::new();
        for (name, server) in services.config.mcp_servers() {
            let missing = |what: &dyn std::fmt::Display| {
                let message = format!("cannot find {what}; correct it under [mcp_servers.{name}]");
                Refusal::new(Reason::RuntimeNotFound, message)
            };
            for path in server.mounts.iter().map(|path| crate::config::expand(path)) {
                let source = path
                    .canonicalize()
                    .ok()
                    .filter(|_| path.is_absolute())
                    .ok_or_else(|| missing(&path.display()))?;
                self.launch.spec.mounts.push(Mount::read_only(source, path));
            }
            let program =
                search.program(&server.command).ok_or_else(|| missing(&server.command))?;
            self.launch.spec.mounts.extend(program.mounts);
            servers.insert(
                name.into(),
                McpServer { command: program.inside.to_string_lossy().into(), ..server.clone() },
            );
        }
        Ok(servers)
    }
}

fn spec(services: &Services, record: &Record, options: &Options) -> Spec {
    let access = match options.permissions.unwrap_or_default() {
        Permissions::ReadOnly => cavvy_sandbox::Access::ReadOnly,
        Permissions::Full => cavvy_sandbox::Access::Writable,
    };
    Spec {
        workdir: Mount {
            source: Path::new(&record.workdir).into(),
            target: Path::new(&record.first_path).into(),
            access,
        },
        stage: None,
        mounts: Vec::new(),
        files: Vec::new(),
        masks: Vec::new(),
        hidden: services.hidden.clone(),
        host_home: services.homes.first().cloned(),
        listen: None,
    }
}
