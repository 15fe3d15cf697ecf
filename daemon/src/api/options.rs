//! A session's settings, between the API's form and the daemon's.

use std::time::Duration;

use cavvy_proto::v1;

use super::convert::given;
use crate::plan::options::OptionChanges;
use crate::request::options::{
    GitAccess, OnAsk, Options, Permissions, PolicyFile, Size, Span, SubAgent, Tool,
};
use crate::request::refusal::Refusal;

pub fn changes(mut options: v1::SessionOptions) -> Result<OptionChanges, Refusal> {
    let (reset, profiles) =
        (std::mem::take(&mut options.reset), std::mem::take(&mut options.profiles));
    Ok(OptionChanges { options: from_api(options)?, reset, profiles })
}

/// A daemon must not run where it was asked to choose a runner, or to work on a copy.
pub fn no_fleet(is_plain: bool) -> Result<(), Refusal> {
    let message = "a runner, its labels and an upload need a hub, and this is a daemon; name a \
                   hub with --server";
    is_plain.then_some(()).ok_or_else(|| Refusal::invalid(message))
}

/// Fails for a value from a later release, which must not be taken for "not chosen".
pub fn known<T: TryFrom<i32>>(value: i32, field: &str) -> Result<T, Refusal> {
    T::try_from(value).map_err(|_| {
        Refusal::invalid(format!(
            "this daemon does not know that value of `{field}`; upgrade cavvyd"
        ))
    })
}

pub fn on_ask(value: i32) -> Result<Option<OnAsk>, Refusal> {
    Ok(match known(value, "on_ask")? {
        v1::OnAsk::Unspecified => None,
        v1::OnAsk::Wait => Some(OnAsk::Wait),
        v1::OnAsk::Deny => Some(OnAsk::Deny),
    })
}

pub fn policy_files(files: Vec<v1::PolicyFile>) -> Vec<PolicyFile> {
    files.into_iter().map(|v1::PolicyFile { name, text }| PolicyFile { name, text }).collect()
}

fn span(timeout: Option<prost_types::Duration>) -> Result<Option<Span>, Refusal> {
    let read = |timeout| {
        let span = Duration::try_from(timeout).ok().filter(|timeout| *timeout <= Span::MAX);
        span.map(Span).ok_or_else(|| {
            Refusal::invalid("the timeout must be more than 0 and less than a hundred years")
        })
    };
    timeout.map(read).transpose()
}

fn tool(tool: v1::Tool) -> Result<Tool, Refusal> {
    let v1::Tool { name, description, input_schema, repeatable, command, timeout } = tool;
    Ok(Tool { name, description, input_schema, repeatable, command, timeout: span(timeout)? })
}

fn sub_agent(agent: v1::SubAgent) -> Result<SubAgent, Refusal> {
    let options = agent.options.unwrap_or_default();
    if !(options.workdir.is_empty() && options.profiles.is_empty() && options.reset.is_empty()) {
        return Err(Refusal::invalid("a sub-agent has no `workdir`, `profiles` or `reset`"));
    }
    Ok(SubAgent { name: agent.name, description: agent.description, options: from_api(options)? })
}

fn from_api(options: v1::SessionOptions) -> Result<Options, Refusal> {
    no_fleet(
        options.runner.is_empty() && options.runner_labels.is_empty() && options.upload.is_empty(),
    )?;
    let numbers = options.supervision.unwrap_or_default();
    Ok(Options {
        permissions: match known(options.permissions, "permissions")? {
            v1::Permissions::Unspecified => None,
            v1::Permissions::ReadOnly => Some(Permissions::ReadOnly),
            v1::Permissions::Ask => Some(Permissions::Ask),
            v1::Permissions::Edit => Some(Permissions::Edit),
            v1::Permissions::Full => Some(Permissions::Full),
        },
        git: match known(options.git, "git")? {
            v1::GitAccess::Unspecified => None,
            v1::GitAccess::ReadOnly => Some(GitAccess::ReadOnly),
            v1::GitAccess::Write => Some(GitAccess::Write),
        },
        on_ask: on_ask(options.on_ask)?,
        harness: given(options.harness),
        model: given(options.model),
        name: given(options.name),
        timeout: span(options.timeout)?,
        memory: options.memory.map(Size),
        native_options: options.native_options.into_iter().collect(),
        policies: policy_files(options.policies),
        tools: options.tools.into_iter().map(tool).collect::<Result<_, _>>()?,
        agents: options.agents.into_iter().map(sub_agent).collect::<Result<_, _>>()?,
        staged: options.staged,
        background: options.background,
        track_all: options.track_all,
        no_undo: options.no_undo,
        mounts: options.mounts,
        env: options.env,
        hide: options.hide,
        deny_rules: options.deny_rules,
        show: options.show,
        allow_hosts: options.allow_hosts,
        forward_in: options.forward_in,
        forward_out: options.forward_out,
        pids: options.pids,
        cpus: options.cpus,
        instructions: options.instructions,
        disable_tools: options.disable_tools,
        provider_tools: options.provider_tools,
        max_iterations: options.max_iterations,
        max_cost: options.max_cost,
        max_session_cost: options.max_session_cost,
        output_schema: options.output_schema,
        continuation: options.continuation,
        until: options.until,
        goal: options.goal,
        repeat_guard: options.repeat_guard,
        failure_guard: options.failure_guard,
        start_iterations: numbers.start_iterations,
        iterations_per_task: numbers.iterations_per_task,
        max_prose: numbers.max_prose,
        max_repeats: numbers.max_repeats,
        max_failures: numbers.max_failures,
        configured: None,
    })
}

/// The settings for a client to see, with the defaults in place of what is not chosen.
pub fn to_api(options: Options) -> v1::SessionOptions {
    fn filled(mut options: Options) -> Options {
        options.permissions.get_or_insert_default();
        options.git.get_or_insert_default();
        options.on_ask.get_or_insert_default();
        let agent = |agent: SubAgent| SubAgent { options: filled(agent.options), ..agent };
        Options { agents: options.agents.into_iter().map(agent).collect(), ..options }
    }
    chosen(filled(options))
}

/// Leaves out the settings that can be large, as a list of sessions does.
pub fn slim(options: &mut v1::SessionOptions) {
    (options.instructions, options.output_schema) = (None, None);
    (options.policies, options.deny_rules, options.tools, options.agents) = Default::default();
}

/// The settings for a request, in which what is not chosen stays so.
pub fn chosen(options: Options) -> v1::SessionOptions {
    let duration = |span: Option<Span>| span.and_then(|span| span.0.try_into().ok());
    let tool = |Tool { name, description, input_schema, repeatable, command, timeout }| v1::Tool {
        name,
        description,
        input_schema,
        repeatable,
        command,
        timeout: duration(timeout),
    };
    let agent = |SubAgent { name, description, options }| v1::SubAgent {
        name,
        description,
        options: Some(chosen(options)),
    };
    let policy = |PolicyFile { name, text }| v1::PolicyFile { name, text };
    let git = match options.git {
        None => v1::GitAccess::Unspecified,
        Some(GitAccess::ReadOnly) => v1::GitAccess::ReadOnly,
        Some(GitAccess::Write) => v1::GitAccess::Write,
    };
    let on_ask = match options.on_ask {
        None => v1::OnAsk::Unspecified,
        Some(OnAsk::Wait) => v1::OnAsk::Wait,
        Some(OnAsk::Deny) => v1::OnAsk::Deny,
    };
    v1::SessionOptions {
        workdir: String::new(),
        reset: Vec::new(),
        profiles: Vec::new(),
        permissions: options.permissions.map(v1::Permissions::from).unwrap_or_default().into(),
        git: git.into(),
        on_ask: on_ask.into(),
        harness: options.harness.unwrap_or_default(),
        model: options.model.unwrap_or_default(),
        name: options.name.unwrap_or_default(),
        timeout: duration(options.timeout),
        memory: options.memory.map(|size| size.0),
        native_options: options.native_options.into_iter().collect(),
        policies: options.policies.into_iter().map(policy).collect(),
        tools: options.tools.into_iter().map(tool).collect(),
        agents: options.agents.into_iter().map(agent).collect(),
        staged: options.staged,
        background: options.background,
        track_all: options.track_all,
        no_undo: options.no_undo,
        mounts: options.mounts,
        env: options.env,
        hide: options.hide,
        deny_rules: options.deny_rules,
        show: options.show,
        allow_hosts: options.allow_hosts,
        forward_in: options.forward_in,
        forward_out: options.forward_out,
        pids: options.pids,
        cpus: options.cpus,
        instructions: options.instructions,
        disable_tools: options.disable_tools,
        provider_tools: options.provider_tools,
        max_iterations: options.max_iterations,
        max_cost: options.max_cost,
        max_session_cost: options.max_session_cost,
        output_schema: options.output_schema,
        continuation: options.continuation,
        until: options.until,
        goal: options.goal,
        repeat_guard: options.repeat_guard,
        failure_guard: options.failure_guard,
        supervision: Some(v1::Supervision {
            start_iterations: options.start_iterations,
            iterations_per_task: options.iterations_per_task,
            max_prose: options.max_prose,
            max_repeats: options.max_repeats,
            max_failures: options.max_failures,
        }),
        ..v1::SessionOptions::default()
    }
}
