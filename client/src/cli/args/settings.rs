//! The flags that the commands which run turns share, and the session options that they give.

use std::path::{Path, PathBuf};
use std::time::Duration;

use cavvy::v1::{self, SessionOptions};
use clap::builder::NonEmptyStringValueParser as NonEmpty;
use clap::{Args, ValueEnum};

use super::values::{dollars, duration, pair, setting};
use crate::exit::Failure;
use crate::input;

// The options of a command that runs one turn.
#[derive(Debug, Args)]
pub struct TurnArgs {
    /// Return once the turn has started; it goes on
    #[arg(long)]
    pub detach: bool,
    /// Keep the runtime warm after the turn
    #[arg(long)]
    pub keep: bool,
    /// Make a repeat with the same key show the same turn, and run nothing
    #[arg(long, value_name = "KEY", value_parser = NonEmpty::new())]
    pub idempotency_key: Option<String>,
    #[command(flatten)]
    pub settings: SettingArgs,
}

// The settings of every session, whether an agent or a command runs in it.
#[derive(Debug, Args)]
pub struct SettingArgs {
    /// The workdir [default: the current folder, or an existing session's own]
    #[arg(short = 'C', long, value_name = "DIR")]
    pub workdir: Option<PathBuf>,
    /// Work in a fresh clone of this repository, which goes with the session
    #[arg(long, value_name = "URL[#REF]", value_parser = NonEmpty::new())]
    #[arg(conflicts_with_all = ["workdir", "upload"])]
    pub repo: Option<String>,
    /// What may be done in the workdir
    #[arg(long)]
    pub permissions: Option<Permissions>,
    /// Work on an overlay, and leave the workdir untouched until `cavvy apply`
    #[arg(long)]
    pub staged: bool,
    /// List and keep each file of ignored and generated folders too, such as node_modules
    #[arg(long)]
    pub track_all: bool,
    /// Let matching files be changed without being kept for undo; a pattern as in .gitignore
    #[arg(long, value_name = "GLOB", value_parser = NonEmpty::new())]
    pub no_undo: Vec<String>,
    /// How long a turn may run, such as 30s or 1h30m
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub timeout: Option<Duration>,
    /// Let a warm sandbox's processes run between turns
    #[arg(long)]
    pub background: bool,
    /// Tag the session, for `ls --meta`, `events --meta` and notifications
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
    pub meta: Vec<(String, String)>,
    /// Drop a stored or default setting, such as timeout or max-cost
    #[arg(long, value_name = "NAME", value_parser = setting)]
    pub reset: Vec<String>,
    /// Apply the settings of a [profiles.NAME] table of the daemon's configuration
    #[arg(long, value_name = "NAME", value_parser = NonEmpty::new())]
    pub profile: Vec<String>,
    /// Judge the session by this file of [[policy]] tables
    #[arg(long, value_name = "FILE")]
    pub policy: Vec<PathBuf>,
    /// What happens when a policy asks [default: wait on a terminal or with --detach, else deny]
    #[arg(long)]
    pub on_ask: Option<OnAsk>,
    #[command(flatten)]
    pub sandbox: SandboxArgs,
    #[command(flatten)]
    pub fleet: FleetArgs,
}

// Where a hub runs a session.
#[derive(Debug, Args)]
#[command(next_help_heading = "Hub options")]
pub struct FleetArgs {
    /// Run on this runner [default: the least loaded that fits]
    #[arg(long, value_name = "NAME", value_parser = NonEmpty::new())]
    pub runner: Option<String>,
    /// Run on a runner that has this label
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
    pub label: Vec<(String, String)>,
    /// Work in a copy of this machine's folder; `cavvy apply` brings the changes back
    #[arg(long, conflicts_with = "staged")]
    pub upload: bool,
}

/// The values of `--on-ask`.
#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum OnAsk {
    /// Wait for an answer, from here or from `cavvy approve`
    Wait,
    /// Refuse at once
    Deny,
}

// What the sandbox holds, reaches and may use.
#[derive(Debug, Args)]
#[command(next_help_heading = "Sandbox options")]
pub struct SandboxArgs {
    /// Show a further file or folder, read-only unless :rw follows
    #[arg(long, value_name = "PATH[:rw]", value_parser = NonEmpty::new())]
    pub mount: Vec<String>,
    /// Set a variable; without a value it is yours, and is not stored
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = NonEmpty::new())]
    pub env: Vec<String>,
    /// Make matching files unreadable; a pattern as in .gitignore, such as 'private/'
    #[arg(long, value_name = "GLOB", value_parser = NonEmpty::new())]
    pub hide: Vec<String>,
    /// Let the agent read matching secrets, which are hidden by default, such as '.env.test'
    #[arg(long, value_name = "GLOB", value_parser = NonEmpty::new())]
    pub show: Vec<String>,
    /// What git may do to the repository
    #[arg(long)]
    pub git: Option<Git>,
    /// Let the sandbox reach this host, such as '*.example.com'; `ask` asks about others
    #[arg(long, value_name = "HOST[:PORT]", value_parser = NonEmpty::new())]
    pub allow_host: Vec<String>,
    /// Let requests to HOST use your variable NAME, of which the sandbox sees only a placeholder
    #[arg(long, value_name = "NAME@HOST", value_parser = NonEmpty::new())]
    pub secret: Vec<String>,
    /// Show a port of this machine's loopback in the sandbox, such as a database's
    #[arg(long, value_name = "PORT[:INSIDE]", value_parser = NonEmpty::new())]
    pub forward_in: Vec<String>,
    /// Show a port of the sandbox on this machine's loopback, such as a dev server's
    #[arg(long, value_name = "PORT[:INSIDE]", value_parser = NonEmpty::new())]
    pub forward_out: Vec<String>,
    /// Limit the sandbox's memory, such as 2G
    #[arg(long, value_name = "SIZE", value_parser = cavvy_proto::parse_size)]
    pub memory: Option<u64>,
    /// Limit its processes and threads
    #[arg(long, value_name = "N")]
    pub pids: Option<u32>,
    /// Limit its use of processors, such as 1.5
    #[arg(long, value_name = "N")]
    pub cpus: Option<f64>,
}

/// The values of `--git`.
#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum Git {
    /// Status, diff and log
    ReadOnly = v1::GitAccess::ReadOnly as isize,
    /// Commits too; hooks and configuration stay protected
    Write = v1::GitAccess::Write as isize,
}

// The options of a turn that talks to a model.
#[derive(Debug, Args)]
#[command(next_help_heading = "Agent options")]
pub struct AgentArgs {
    /// Take the settings from this TOML file; other options override it
    #[arg(long = "agent", value_name = "FILE")]
    pub file: Option<PathBuf>,
    /// A name from `cavvy harnesses`
    #[arg(long, value_name = "NAME", value_parser = NonEmpty::new())]
    pub harness: Option<String>,
    /// The model, such as openai/gpt-5.5; `run --attempts` takes several
    #[arg(long, value_name = "PROVIDER/NAME", value_parser = NonEmpty::new())]
    pub model: Vec<String>,
    /// Text added to the agent's instructions
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub instructions: Option<String>,
    /// Leave out your own instructions, skills, commands and preferences
    #[arg(long, overrides_with = "user_config")]
    pub no_user_config: bool,
    /// Bring them to a server, or back into a session that has left them out
    #[arg(long)]
    pub user_config: bool,
    /// Do not offer this tool to the model
    #[arg(long, value_name = "NAME")]
    pub disable_tool: Vec<String>,
    /// Let the provider run this tool on its side, such as web_search
    #[arg(long, value_name = "NAME")]
    pub provider_tool: Vec<String>,
    /// How many model calls a turn may make [default: 1000, for a goal 400]
    #[arg(long, value_name = "N")]
    pub max_iterations: Option<u32>,
    /// The cost after which a turn makes no further model call
    #[arg(long, value_name = "USD", value_parser = dollars)]
    pub max_cost: Option<f64>,
    /// The same, for all the session's turns together
    #[arg(long, value_name = "USD", value_parser = dollars)]
    pub max_session_cost: Option<f64>,
    /// A JSON Schema that the answer must match
    #[arg(long, value_name = "FILE")]
    pub output_schema: Option<PathBuf>,
    /// An option of the runtime's own, such as reasoning_effort=high
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
    pub option: Vec<(String, String)>,
    /// What to call the agent
    #[arg(long, value_parser = NonEmpty::new())]
    pub name: Option<String>,
    #[command(flatten)]
    pub unattended: UnattendedArgs,
}

// What keeps an agent going, and stops one that is stuck.
#[derive(Debug, Args)]
#[command(next_help_heading = "Unattended options")]
pub struct UnattendedArgs {
    /// Send the agent back to work while this shell line fails in the sandbox
    #[arg(long, value_name = "COMMAND", value_parser = NonEmpty::new())]
    pub until: Option<String>,
    /// Go on until the agent calls `finish`, with a task list and both guards
    #[arg(long)]
    pub goal: bool,
    /// A goal's first budget of model calls [default: 40]
    #[arg(long, value_name = "N")]
    pub start_iterations: Option<u32>,
    /// What the budget grows by for each task that is done [default: 40]
    #[arg(long, value_name = "N")]
    pub iterations_per_task: Option<u32>,
    /// End a goal at this reply in a row with no tool call [default: 4]
    #[arg(long, value_name = "N")]
    pub max_prose: Option<u32>,
    /// Refuse a tool call that repeats an earlier one
    #[arg(long)]
    pub repeat_guard: bool,
    /// End the turn at this identical call in a row with an identical result [default: 30], or
    /// under the repeat guard at this refusal [default: 4]
    #[arg(long, value_name = "N")]
    pub max_repeats: Option<u32>,
    /// End a turn whose tools keep failing
    #[arg(long)]
    pub failure_guard: bool,
    /// End the turn at this failed tool call in a row [default: 8]
    #[arg(long, value_name = "N")]
    pub max_failures: Option<u32>,
}

/// The values of `--permissions`.
#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum Permissions {
    /// The kernel refuses every change
    ReadOnly = v1::Permissions::ReadOnly as isize,
    /// Every tool but the reading ones is asked about
    Ask = v1::Permissions::Ask as isize,
    /// File tools run, and the others are asked about
    Edit = v1::Permissions::Edit as isize,
    /// Anything, inside the sandbox
    Full = v1::Permissions::Full as isize,
}

impl SettingArgs {
    /// Adds these flags to `others`, except for the workdir and `on_ask`, whose defaults depend on
    /// the command.
    pub async fn into_options(self, others: SessionOptions) -> Result<SessionOptions, Failure> {
        let Self { sandbox, fleet, .. } = self;
        let timeout = self.timeout.map(TryInto::try_into).transpose();
        // The shell does not expand a `~` that has `:rw` after it, so the daemon does.
        let absolute = |mount: String| {
            if mount.starts_with('~') { Ok(mount) } else { input::workdir(Some(Path::new(&mount))) }
        };
        Ok(SessionOptions {
            permissions: self.permissions.map_or(0, |it| it as i32),
            timeout: timeout.map_err(|_| Failure::invalid("--timeout is too long"))?,
            background: self.background.then_some(true),
            repo: self.repo.unwrap_or_default(),
            staged: self.staged.then_some(true),
            track_all: self.track_all.then_some(true),
            no_undo: self.no_undo,
            policies: input::policies(&self.policy).await?,
            meta: self.meta.into_iter().collect(),
            reset: self.reset,
            profiles: self.profile,
            runner: fleet.runner.unwrap_or_default(),
            runner_labels: fleet.label.into_iter().collect(),
            mounts: sandbox.mount.into_iter().map(absolute).collect::<Result<_, _>>()?,
            env: sandbox.env,
            hide: sandbox.hide,
            show: sandbox.show,
            git: sandbox.git.map_or(0, |it| it as i32),
            allow_hosts: sandbox.allow_host,
            secrets: sandbox.secret,
            forward_in: sandbox.forward_in,
            forward_out: sandbox.forward_out,
            memory: sandbox.memory,
            pids: sandbox.pids,
            cpus: sandbox.cpus,
            ..others
        })
    }
}

impl AgentArgs {
    /// The options that these flags give. The agent file is not read here.
    pub async fn into_options(self) -> Result<SessionOptions, Failure> {
        let mut output_schema = None;
        if let Some(file) = &self.output_schema {
            let schema = input::text(file).await?;
            serde_json::from_str::<serde::de::IgnoredAny>(&schema).map_err(|error| {
                let file = file.display();
                Failure::invalid(format!("the output schema {file} is not JSON: {error}"))
            })?;
            output_schema = Some(schema);
        }
        let unattended = self.unattended;
        let supervision = v1::Supervision {
            start_iterations: unattended.start_iterations,
            iterations_per_task: unattended.iterations_per_task,
            max_prose: unattended.max_prose,
            max_repeats: unattended.max_repeats,
            max_failures: unattended.max_failures,
        };
        if self.model.len() > 1 {
            return Err(Failure::invalid(
                "give --model once, or compare several with `run --attempts N`",
            ));
        }
        Ok(SessionOptions {
            name: self.name.unwrap_or_default(),
            until: unattended.until,
            goal: unattended.goal.then_some(true),
            repeat_guard: unattended.repeat_guard.then_some(true),
            failure_guard: unattended.failure_guard.then_some(true),
            supervision: Some(supervision).filter(|numbers| *numbers != Default::default()),
            harness: self.harness.unwrap_or_default(),
            model: self.model.concat(),
            instructions: self.instructions,
            user_config: (self.user_config || self.no_user_config).then_some(self.user_config),
            disable_tools: self.disable_tool,
            provider_tools: self.provider_tool,
            max_iterations: self.max_iterations,
            max_cost: self.max_cost,
            max_session_cost: self.max_session_cost,
            output_schema,
            native_options: self.option.into_iter().collect(),
            ..Default::default()
        })
    }
}
