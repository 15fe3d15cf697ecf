//! Loads and checks a turn's policies and host tools before it starts.

use std::path::Path;

use cavvy_policy::{Action, Builtin, Context, Origin, Phase, Policies, Subject};

use super::host_tools::HostTools;
use super::{deny_rules, subagents};
use crate::config::Loaded;
use crate::harness::ToolMapper;
use crate::request::{Options, Permissions, Reason, Refusal};
use crate::turn::LoopGuardRules;

const MAX_POLICY_FILES: usize = 32;
/// The limit on all of a session's settings, which must fit into one message.
const MAX_SETTINGS: usize = 2 << 20;
const MAX_UNTIL: usize = 64 << 10;

/// A turn's compiled policies and host tools.
#[derive(Default)]
pub struct PolicyPlan {
    pub policies: Policies,
    pub host_tools: HostTools,
    /// Maps each runtime's tool calls to the common names that policies use.
    pub tool_mapper: ToolMapper,
    /// Whether the gateway holds back each tool call until it has been checked.
    pub holds_calls: bool,
    /// How the names of the tools of MCP servers over HTTP begin.
    pub http_prefixes: Vec<String>,
}

impl PolicyPlan {
    /// `cwd` is the workdir's path inside the sandbox. It may block.
    pub fn of(config: &Loaded, options: &Options, cwd: &str) -> Result<Self, Refusal> {
        check(options)?;
        subagents::check(options)?;
        let harnesses = &config.harness_registry;
        let (mut policies, host_tools) =
            (policies(config, options)?, HostTools::of(options, &harnesses.tools)?);
        policies.deny(deny_rules::compile(&options.deny_rules, cwd.as_ref())?);
        let writes_directly =
            options.staged != Some(true) && options.permissions != Some(Permissions::ReadOnly);
        if policies.gates(Phase::Files) && writes_directly {
            let message = "a policy is on `files`, which are judged when staged changes are applied; start a session with --staged";
            return Err(Refusal::new(Reason::InvalidPolicy, message));
        }
        let names = host_tools.names();
        let over_http = config.mcp_servers().filter(|(_, server)| server.url.is_some());
        let http_prefixes: Vec<_> = over_http.map(|(name, _)| format!("mcp__{name}__")).collect();
        let holds_calls = policies.gates(Phase::ToolCall)
            || !http_prefixes.is_empty()
            || !names.is_empty()
            || LoopGuardRules::of(options).hold_calls();
        let servers = config.mcp_servers().map(|(name, _)| name.into()).collect();
        let native = harnesses.tools_of(options.harness.as_deref().unwrap_or_default()).clone();
        let tool_mapper = ToolMapper { native, cwd: cwd.into(), host_tools: names, servers };
        Ok(Self { policies, host_tools, tool_mapper, holds_calls, http_prefixes })
    }

    /// Whether the gateway runs the MCP tool of this name.
    pub fn is_over_http(&self, tool: &str) -> bool {
        self.http_prefixes.iter().any(|prefix| tool.starts_with(prefix))
    }

    /// Whether the agent would get this text without a question or a label, if it read the file at this path
    /// in the workdir. It may block.
    pub fn lets_read(&self, path: &Path, text: &str) -> bool {
        let call = || self.tool_mapper.read_of(path);
        let result = Subject::ToolResult { call: call(), output: text.into() };
        let (workdir, free) = (self.tool_mapper.cwd.clone(), Some(0.0));
        let context =
            Context { workdir, turn_cost: free, session_cost: free, ..Context::default() };
        [Subject::ToolCall(call()), result].iter().all(|subject| {
            let decision = self.policies.evaluate(subject, &context);
            matches!(decision.action, Action::Allow) && decision.labels.is_empty()
        })
    }

    /// Whether the runtime must make each tool call separately, and not from a script. Policies on
    /// results need that too, because they match on the tool's name.
    pub fn needs_direct_tools(&self) -> bool {
        self.holds_calls || self.policies.gates(Phase::ToolResult)
    }
}

pub fn policies(config: &Loaded, options: &Options) -> Result<Policies, Refusal> {
    let mut policies = config.policies.clone();
    for file in &options.policies {
        policies
            .load(Origin::Session, &file.name, &file.text)
            .map_err(|error| Refusal::new(Reason::InvalidPolicy, error))?;
    }
    match options.permissions.unwrap_or_default() {
        Permissions::Ask => policies.add(Builtin::Ask),
        Permissions::Edit => policies.add(Builtin::Edit),
        Permissions::ReadOnly | Permissions::Full => {}
    }
    if options.allow_hosts.iter().any(|host| host == "ask") {
        policies.add(Builtin::Network);
    }
    Ok(policies)
}

/// Refuses a policy on a tool that no agent of the session has, as one with a misspelt name.
pub fn check_tools(config: &Loaded, options: &Options, policies: &Policies) -> Result<(), Refusal> {
    let harnesses = &config.harness_registry;
    let (mut unvisited, mut names, mut tables) =
        (vec![options], Vec::new(), vec![&harnesses.tools]);
    while let Some(options) = unvisited.pop() {
        names.extend(
            HostTools::of(options, &harnesses.tools)?.names().into_iter().map(|(name, _)| name),
        );
        tables.extend(options.harness.iter().map(|name| harnesses.tools_of(name)));
        unvisited.extend(options.agents.iter().map(|agent| &agent.options));
    }
    let exists = |tool: &str| match tool.strip_prefix("mcp__") {
        Some(rest) => config.mcp_servers().any(|(name, _)| rest.starts_with(&format!("{name}__"))),
        None => names.iter().any(|name| name == tool) || tables.iter().any(|it| it.contains(tool)),
    };
    policies.check_tools(exists).map_err(|error| Refusal::new(Reason::InvalidPolicy, error))
}

fn check(options: &Options) -> Result<(), Refusal> {
    let counts =
        [options.start_iterations, options.max_prose, options.max_repeats, options.max_failures];
    let is_wrong =
        |line: &String| line.trim().is_empty() || line.contains('\0') || line.len() > MAX_UNTIL;
    Refusal::check([
        (
            counts.contains(&Some(0)),
            "start_iterations, max_prose, max_repeats and max_failures must be 1 or more",
        ),
        (
            options.until.as_ref().is_some_and(is_wrong),
            "`until` must be a shell line of at most 64 KiB; `--reset until` drops it",
        ),
        (options.policies.len() > MAX_POLICY_FILES, "a session may have 32 policy files"),
        (options.name.as_ref().is_some_and(|name| name.len() > 256), "a name may have 256 bytes"),
        (
            serde_json::to_vec(options).is_ok_and(|json| json.len() > MAX_SETTINGS),
            "the settings are larger than 2 MiB in all",
        ),
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_settings_may_have_2_mib() {
        let options = |size| Options { instructions: Some("x".repeat(size)), ..Options::default() };
        let room = (2 << 20) - serde_json::to_vec(&options(0)).unwrap().len();
        assert_eq!([room, room + 1].map(|size| check(&options(size)).is_ok()), [true, false]);
    }
}
