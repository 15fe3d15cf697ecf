//! opencode's configuration.

use cavvy_wire::Wire;
use serde_json::{Value, json};

use super::{PORT, VERSION};
use crate::harness::instructions::opencode::literal_json;
use crate::harness::{
    DUMMY_KEY, REPLY_TIMEOUT_MS, RuntimeConfig, StartSpec, strings, with_owned_names,
};

/// The database has a folder of its own, because the usual one also holds logins and plugins.
pub(super) const CONVERSATION: &str = ".opencode-conversation";
pub(super) const DATABASE: &str = "opencode.db";
/// It looks here anyway, whereas a file that its configuration names costs a search for each call.
const INSTRUCTIONS: &str = ".config/opencode/AGENTS.md";

/// These turn off its use of the network, of the repository's configuration, and slow extras.
const SWITCHES: [&str; 9] = [
    "OPENCODE_PURE",
    "OPENCODE_DISABLE_PROJECT_CONFIG",
    "OPENCODE_DISABLE_MODELS_FETCH",
    "OPENCODE_DISABLE_AUTOUPDATE",
    "OPENCODE_DISABLE_LSP_DOWNLOAD",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS",
    "OPENCODE_DISABLE_EXTERNAL_SKILLS",
    "OPENCODE_DISABLE_FFF",
    "OPENCODE_EXPERIMENTAL_DISABLE_FILEWATCHER",
];

pub(super) fn start_spec(setup: &RuntimeConfig) -> StartSpec {
    let config = literal_json(&config(setup));
    let mut env = SWITCHES.map(|name| (name, "1".to_owned())).to_vec();
    env.extend([
        // Bun's top compiler tier costs more than it gains here, and what a pause keeps it from
        // doing after one turn would slow the next.
        ("BUN_JSC_useFTLJIT", "0".into()),
        ("OPENCODE_CONFIG_CONTENT", config),
        ("OPENCODE_MODELS_PATH", format!("{}/.config/opencode/models.json", setup.home)),
        ("OPENCODE_DB", format!("{}/{CONVERSATION}/{DATABASE}", setup.home)),
    ]);
    let lock = json!({"packages": {"": {"dependencies": {"@opencode-ai/plugin": VERSION}}}});
    StartSpec {
        read_only: Vec::new(),
        args: strings(&["serve", "--hostname", "127.0.0.1", "--port", &PORT.to_string()]),
        env: with_owned_names(env),
        files: with_owned_names([
            (INSTRUCTIONS, setup.instructions.clone()),
            // An empty catalogue and a finished npm install each save over a second of its start.
            (".config/opencode/models.json", "{}".into()),
            (".config/opencode/package-lock.json", lock.to_string()),
            (".config/opencode/node_modules/.keep", String::new()),
        ]),
        generated_file: None,
    }
}

/// The provider's name for opencode. It files Gemini's signatures under that name, and sends back
/// only those under `google`.
pub(super) fn provider_name(setup: &RuntimeConfig) -> &'static str {
    let is_gemini = setup.service == Some("gemini") || setup.model.contains("gemini");
    let is_generic = package(setup) == Wire::Chat.format().ai_sdk_package;
    if is_gemini && is_generic { "google" } else { "cavvy" }
}

/// The package that opencode alone would use. The generic one mishandles these providers' reasoning.
fn package(setup: &RuntimeConfig) -> &'static str {
    match (setup.wire, setup.service) {
        (Wire::Chat, Some("openrouter")) => "@openrouter/ai-sdk-provider",
        (Wire::Chat, Some("groq")) => "@ai-sdk/groq",
        (Wire::Chat, Some("mistral")) => "@ai-sdk/mistral",
        (wire, _) => wire.format().ai_sdk_package,
    }
}

fn config(setup: &RuntimeConfig) -> Value {
    let name = provider_name(setup);
    let model = format!("{name}/{}", setup.model);
    let mut config = json!({
        "provider": {name: provider(setup)},
        "enabled_providers": [name],
        "model": model,
        "small_model": model,
        "autoupdate": false,
        "share": "disabled",
        "snapshot": false,
        "lsp": false,
        "formatter": false,
        "agent": {"title": {"disable": true}},
        // A later rule wins, and `*` sorts first. `question` would block the turn.
        "permission": {"*": "allow", "question": "deny"},
    });
    if !setup.sources.has_skills {
        config["permission"]["skill"] = json!("deny");
    }
    if setup.interface {
        config["permission"]["question"] = json!("allow");
        // The rule for `*` would win over this agent's own.
        config["agent"]["plan"]["permission"] =
            json!({"edit": "deny", "task": {"general": "deny"}});
    }
    if !setup.network {
        config["permission"]["webfetch"] = json!("deny");
    }
    for tool in &setup.disable_tools {
        let key = match tool.as_str() {
            "agent" => "task",
            "web" => "webfetch",
            // One key covers all the tools that change files.
            "write" => "edit",
            other => other,
        };
        config["permission"][key] = json!("deny");
    }
    for (name, server) in setup.servers() {
        let command: Vec<_> = std::iter::once(&server.command).chain(&server.args).collect();
        config["mcp"][name] =
            json!({"type": "local", "command": command, "environment": server.env});
    }
    for (name, url) in setup.gateway_servers() {
        config["mcp"][name] =
            json!({"type": "remote", "url": url, "timeout": REPLY_TIMEOUT_MS, "oauth": false});
    }
    config
}

fn provider(setup: &RuntimeConfig) -> Value {
    // It compacts only when it knows the context's size, which 0 says that it does not.
    let context = setup.window().unwrap_or(0);
    let mut model = json!({"limit": {"context": context, "output": setup.output_limit()}});
    // Without this it withholds pictures. The gateway does that for a model that refuses them.
    model["modalities"] = json!({"input": ["text", "image"], "output": ["text"]});
    for (ours, theirs) in [("reasoning_effort", "reasoningEffort"), ("verbosity", "textVerbosity")]
    {
        if let Some(value) = setup.native_options.get(ours) {
            model["options"][theirs] = json!(value);
        }
    }
    if (setup.wire, setup.service) == (Wire::Chat, Some("openrouter"))
        && let Some(effort) = setup.native_options.get("reasoning_effort")
    {
        model["options"] = json!({"reasoning": {"effort": effort}});
    }
    json!({
        "npm": package(setup),
        "options": {"baseURL": format!("{}/v1", setup.gateway()), "apiKey": DUMMY_KEY, "headerTimeout": false, "chunkTimeout": false},
        "models": {&setup.model: model},
    })
}
