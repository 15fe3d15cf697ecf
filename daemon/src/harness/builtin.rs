//! The built-in harness. Its runtime is `cavvyd` itself, in the role that `cavvy_agent` gives it,
//! with a JSON message on each line in both directions.

use std::path::Path;
use std::sync::Arc;

use cavvy_agent::{Event, Server, Settings};
use cavvy_wire::Wire;
use cavvy_wire::json::string;
use futures_util::future::BoxFuture;
use serde_json::json;

use super::descriptor::{Harness, NativeOption, Package};
use super::driver::{DriverIo, HarnessDriver};
use super::instructions::{self, Instructions};
use super::{Fault, McpServer, Order, Report, RuntimeConfig, StartSpec, strings};
use crate::gateway::RuntimeConventions;

const SETTINGS: &str = ".agent/settings.json";
const CONVERSATION: &str = ".agent/transcripts";

pub(super) fn descriptor() -> Harness {
    Harness {
        is_builtin: true,
        // There is no such package to fetch: the running program is used.
        package: Package {
            name: "cavvyd".into(),
            version: cavvy_agent::VERSION.into(),
            ..Package::default()
        },
        default_model: "openai/gpt-5.5".into(),
        state_folders: strings(&[".agents/skills", ".claude/skills"]),
        disable_tools: strings(&cavvy_agent::TOOLS),
        native_options: vec![
            NativeOption::new(
                "reasoning_effort",
                &["none", "minimal", "low", "medium", "high", "xhigh", "max"],
            ),
            NativeOption::new("reasoning_summary", &["auto", "concise", "detailed"]),
            NativeOption::new("max_output_tokens", &[]),
            NativeOption::new("context_window", &[]),
        ],
        prompt_tokens: 1000,
        conversation_folder: CONVERSATION.into(),
        conventions: Arc::new(RuntimeConventions {
            compaction_header: Some("x-cavvy-request".into()),
            ..RuntimeConventions::default()
        }),
        ..Harness::new("builtin", Builtin)
    }
}

#[derive(Debug)]
struct Builtin;

impl HarnessDriver for Builtin {
    fn gather(&self, found: &mut Instructions) {
        instructions::builtin::gather(found);
    }

    fn start_spec(&self, setup: &RuntimeConfig, conversation: Option<&str>) -> StartSpec {
        let server = |(name, McpServer { command, args, env, .. }): (&str, _)| {
            (name.into(), Server { command, args, env })
        };
        // Only Messages needs a limit. Without one, a provider allows what the model can do.
        let has_limit = setup.wire == Wire::Messages || setup.number("max_output_tokens").is_some();
        let settings = Settings {
            version: cavvy_agent::VERSION.into(),
            gateway: setup.gateway(),
            workdir: setup.cwd.clone().into(),
            folder: Path::new(&setup.home).join(CONVERSATION),
            conversation: conversation.map(str::to_owned),
            model: setup.model.clone(),
            wire: setup.wire,
            context_window: setup.window(),
            max_output_tokens: has_limit.then(|| setup.output_limit()),
            reasoning_effort: setup.native_options.get("reasoning_effort").cloned(),
            reasoning_summary: setup.native_options.get("reasoning_summary").cloned(),
            instructions: setup.instructions.clone(),
            disable_tools: setup.disable_tools.clone(),
            host_tools: setup.host_tools,
            gateway_servers: setup.http_servers.clone(),
            mcp_servers: setup.servers().map(server).collect(),
        };
        StartSpec {
            args: vec![cavvy_agent::ROLE.into(), format!("{}/{SETTINGS}", setup.home)],
            files: vec![(SETTINGS.into(), json!(settings).to_string())],
            ..StartSpec::default()
        }
    }

    fn drive(&self, io: DriverIo) -> BoxFuture<'static, Result<(), Fault>> {
        Box::pin(drive(io))
    }

    fn holds_conversation(&self, file: &str, id: &str) -> bool {
        file == cavvy_agent::file_name(id)
    }
}

async fn drive(mut io: DriverIo) -> Result<(), Fault> {
    // An agent that lacks its conversation says so and exits, and a prompt would hide that.
    let opened = io.stdout.json().await?;
    pass_on(&io, opened).await?;
    loop {
        tokio::select! {
            prompt = io.prompts.recv() => {
                let order = match prompt {
                    Some(Order::Prompt(it)) => cavvy_agent::Order::Prompt { text: it.text, images: it.images },
                    Some(Order::Compact) => cavvy_agent::Order::Compact,
                    Some(Order::Typed { .. }) | None => return Ok(()),
                };
                io.send(&json!(order)).await?;
            }
            event = io.stdout.json() => pass_on(&io, event?).await?,
        }
    }
}

async fn pass_on(io: &DriverIo, event: serde_json::Value) -> Result<(), Fault> {
    if event["type"] == "server_failed" {
        io.report_failed_server(&string(&event["name"]), &string(&event["reason"])).await;
    } else {
        io.report([translate(event)?]).await;
    }
    Ok(())
}

pub(super) fn translate(event: serde_json::Value) -> Result<Report, Fault> {
    let event = serde_json::from_value(event).map_err(|error| {
        Fault::Other(format!(
            "printed something that is not its protocol: {}",
            crate::text::sample(&error.to_string())
        ))
    })?;
    Ok(match event {
        Event::Conversation { id } => Report::Conversation(id),
        Event::MissingConversation => return Err(Fault::MissingConversation),
        Event::NewMessage => Report::NewMessage,
        Event::Text { delta } => Report::Text(delta),
        Event::Reasoning { delta } => Report::Reasoning(delta),
        Event::ToolCall { id, name, input } => {
            Report::ToolCall { id, native_name: name.clone(), name, input }
        }
        Event::ToolResult { id, output, is_error, failed } => {
            Report::ToolResult { id, output, is_error, failed }
        }
        Event::ServerFailed { reason, .. } => Report::Notice("mcp_failed", reason),
        Event::Compacted => Report::Compacted,
        Event::Finished { error } => Report::Finished(error.map_or(Ok(()), Err)),
    })
}
