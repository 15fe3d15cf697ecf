//! Fills in a descriptor for one start of its agent.

use serde_json::{Map, Value, json};

use super::descriptor::HarnessConfig;
use super::template::{Placeholder, Template};
use crate::harness::instructions::Entry;
use crate::harness::{McpServer, RuntimeConfig, StartSpec};

/// The window that an agent is told for a model whose own is not known.
const USUAL_WINDOW: u64 = 128_000;
/// The folder of the home with a script for each `${PROGRAM:NAME}`. Without one, the program would
/// run on whichever Node.js the workdir has put on PATH.
const LAUNCHERS: &str = ".programs";

pub(super) fn start_spec(config: &HarnessConfig, setup: &RuntimeConfig) -> StartSpec {
    let plain = |template: &Template| {
        template.fill(|placeholder| match value(config, setup, placeholder) {
            Value::String(text) => text,
            other => other.to_string(),
        })
    };
    // A text in a file stands between double quotes, and JSON, TOML and YAML escape it alike.
    let escaped = |template: &Template| {
        template.fill(|placeholder| {
            let json = value(config, setup, placeholder).to_string();
            json.strip_prefix('"').and_then(|it| it.strip_suffix('"')).unwrap_or(&json).into()
        })
    };
    let files = config.files.iter().map(|(path, text)| (path.get_ref().0.clone(), escaped(text)));
    let instructions = config.instructions.iter();
    let instructions = instructions.map(|it| (it.get_ref().0.clone(), setup.instructions.clone()));
    let (fixed, files): (Vec<_>, _) = files.partition(|_| config.read_only_files);
    let entry = |text: String, is_executable| Entry::File { bytes: text.into(), is_executable };
    let fixed = fixed.into_iter().map(|(path, text)| (path, entry(text, false)));
    let launchers = setup.programs.iter().map(|(name, argv)| {
        let line = shlex::try_join(argv.iter().map(String::as_str)).unwrap_or_default();
        (format!("{LAUNCHERS}/{name}"), entry(format!("#!/bin/sh\nexec {line} \"$@\"\n"), true))
    });
    StartSpec {
        read_only: fixed.chain(launchers).collect(),
        args: config.args.iter().map(plain).collect(),
        env: config.env.iter().map(|(name, text)| (name.get_ref().clone(), plain(text))).collect(),
        files: files.into_iter().chain(instructions).collect(),
        generated_file: None,
    }
}

fn value(config: &HarnessConfig, setup: &RuntimeConfig, placeholder: &Placeholder) -> Value {
    let tools = |enabled: bool| {
        let is_enabled = |name: &str| !setup.disables(name) && (name != "web" || setup.network);
        let tools = config.tools.iter();
        let tools =
            tools.filter(|(_, it)| enabled == it.our_name().map_or(!it.is_off(), is_enabled));
        tools.map(|(name, _)| json!(name)).collect()
    };
    let scaled = |tokens: u64, factor: f64| match tokens as f64 * factor {
        tokens @ 1.0.. => json!(tokens as u64),
        share => json!(share),
    };
    match placeholder {
        Placeholder::Gateway => json!(setup.gateway()),
        Placeholder::Model => json!(setup.model),
        Placeholder::Home => json!(setup.home),
        Placeholder::Workdir => json!(setup.cwd),
        Placeholder::ContextWindow(factor) => {
            scaled(setup.window().unwrap_or(USUAL_WINDOW), *factor)
        }
        Placeholder::MaxOutputTokens(factor) => scaled(setup.output_limit(), *factor),
        Placeholder::EnabledTools => tools(true),
        Placeholder::DisabledTools => tools(false),
        Placeholder::McpServers => servers_by_name(config, setup),
        Placeholder::HasPty => json!(setup.has_pty),
        Placeholder::Program(name) => json!(format!("{}/{LAUNCHERS}/{name}", setup.home)),
    }
}

/// The MCP servers in the form that agents' own settings have.
fn servers_by_name(config: &HarnessConfig, setup: &RuntimeConfig) -> Value {
    let Some(mcp) = config.mcp.as_ref().map(|mcp| mcp.get_ref()) else { return json!({}) };
    let url_key = mcp.url_key.as_deref().unwrap_or("url");
    let remote = setup.gateway_servers().map(|(name, url)| (name, json!({url_key: url})));
    let local = setup.servers().map(|(name, McpServer { command, args, env, .. })| {
        (name, json!({"command": command, "args": args, "env": env}))
    });
    let with_settings = |(name, mut server): (&str, Value)| {
        mcp.settings.iter().for_each(|(key, value)| server[key] = value.clone());
        (name.to_owned(), server)
    };
    remote.chain(local).map(with_settings).collect::<Map<_, _>>().into()
}

/// The MCP servers for `session/new`, unless the agent has them from its settings.
pub(super) fn listed_servers(config: &HarnessConfig, setup: &RuntimeConfig) -> Vec<Value> {
    if config.mcp.is_none() || config.uses(&Placeholder::McpServers) {
        return Vec::new();
    }
    let remote = (setup.gateway_servers())
        .map(|(name, url)| json!({"type": "http", "name": name, "url": url, "headers": []}));
    let local = setup.servers().map(|(name, McpServer { command, args, env, .. })| {
        let env = env.iter().map(|(name, value)| json!({"name": name, "value": value}));
        json!({"name": name, "command": command, "args": args, "env": Vec::from_iter(env)})
    });
    remote.chain(local).collect()
}
