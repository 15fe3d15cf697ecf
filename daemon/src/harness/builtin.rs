//! The built-in harness. Its runtime is `cavvyd` itself, in the role that `cavvy_agent` gives it,
//! with a JSON message on each line in both directions.

use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use cavvy_agent::{Event, Prompt, Server, Settings};
use cavvy_sandbox::{Mount, OWN};
use serde_json::json;

use super::{
    Fault, Harness, Link, McpServer, NativeOption, Package, Program, Recipe, Report, Search, Setup,
};
use crate::lock::lock;
use crate::request::refusal::Refusal;

pub(super) const HARNESS: Harness = Harness {
    name: "builtin",
    // There is no such package to fetch: `Search` and `Install` take the running program.
    package: Package {
        name: "cavvyd",
        version: cavvy_agent::VERSION,
        native: Vec::new,
        bundle_marker: None,
        companions: &[],
        needs_ripgrep: false,
    },
    default_model: "openai/gpt-5.5",
    instruction_files: &["AGENTS.md", "CLAUDE.md"],
    disable_tools: &cavvy_agent::TOOLS,
    provider_tools: &[],
    native_options: &[
        NativeOption {
            name: "reasoning_effort",
            values: &["none", "minimal", "low", "medium", "high", "xhigh", "max"],
        },
        NativeOption { name: "reasoning_summary", values: &["auto", "concise", "detailed"] },
        NativeOption { name: "max_output_tokens", values: &[] },
        NativeOption { name: "context_window", values: &[] },
    ],
    conversation_folder: ".agent/transcripts",
    holds_conversation: |name, id| name == cavvy_agent::file_name(id),
    foreign_providers: &[],
    masks: &[],
    flattens_history: false,
    stores_late: false,
    recipe,
    drive: |link| Box::pin(drive(link)),
};

const SETTINGS: &str = ".agent/settings.json";
/// This leads to the daemon's program even after its name has gone.
const RUNNING: &str = "/proc/self/exe";

impl Harness {
    /// Whether its runtime is a part of the daemon.
    pub fn is_builtin(&self) -> bool {
        *self == HARNESS
    }
}

/// The daemon's own program. It may block.
pub(super) fn program(search: &Search<'_>) -> Result<Program, Refusal> {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    // An upgrade may have replaced the file, and an agent could replace one in its workdir.
    let in_place = std::env::current_exe().ok().filter(|path| {
        identity(path) == identity(RUNNING.as_ref())
            && !search.workdir.is_some_and(|workdir| path.starts_with(workdir))
    });
    let on_host = in_place.map_or_else(|| copy(&search.runtimes.join(HARNESS.name)), Ok).map_err(
        |error| {
            let folder = search.runtimes.display();
            Refusal::storage(format!(
                "cannot copy the running cavvyd to {folder}, for the builtin harness: {error}"
            ))
        },
    )?;
    let inside = Path::new(OWN).join("runtime").join(HARNESS.name);
    Ok(Program {
        mounts: vec![Mount::read_only(&on_host, &inside)],
        on_host,
        inside,
        lacks_ripgrep: false,
    })
}

/// Copies the running program into a folder, unless this daemon has done so before.
fn copy(folder: &Path) -> io::Result<PathBuf> {
    static COPIED: Mutex<bool> = Mutex::new(false);
    let mut copied = lock(&COPIED);
    let path = folder.join("cavvyd");
    if !(*copied && path.exists()) {
        crate::state::private_folder(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        io::copy(&mut File::open(RUNNING)?, file.as_file_mut())?;
        file.as_file().set_permissions(PermissionsExt::from_mode(0o500))?;
        file.persist(&path)?;
        *copied = true;
    }
    Ok(path)
}

fn recipe(setup: &Setup, conversation: Option<&str>) -> Recipe {
    let server =
        |(name, McpServer { command, args, env, .. })| (name, Server { command, args, env });
    let settings = Settings {
        version: cavvy_agent::VERSION.into(),
        gateway: setup.gateway(),
        workdir: setup.cwd.clone().into(),
        folder: Path::new(&setup.home).join(HARNESS.conversation_folder),
        conversation: conversation.map(str::to_owned),
        model: setup.model.clone(),
        wire: setup.wire,
        context_window: setup.number("context_window").or(setup.context_window),
        max_output_tokens: setup.number("max_output_tokens"),
        reasoning_effort: setup.native_options.get("reasoning_effort").cloned(),
        reasoning_summary: setup.native_options.get("reasoning_summary").cloned(),
        instructions: setup.instructions.clone(),
        disable_tools: setup.disable_tools.clone(),
        host_tools: setup.host_tools,
        mcp_servers: setup.mcp_servers.clone().into_iter().map(server).collect(),
    };
    Recipe {
        args: vec![cavvy_agent::ROLE.into(), format!("{}/{SETTINGS}", setup.home)],
        files: vec![(SETTINGS, json!(settings).to_string())],
        ..Recipe::default()
    }
}

async fn drive(mut link: Link) -> Result<(), Fault> {
    // An agent that lacks its conversation says so and exits, and a prompt would hide that.
    let opened = translate(link.stdout.json().await?)?;
    link.report([opened]).await;
    loop {
        tokio::select! {
            prompt = link.prompts.recv() => {
                let Some(text) = prompt else { return Ok(()) };
                link.send(&json!(Prompt { text })).await?;
            }
            event = link.stdout.json() => link.report([translate(event?)?]).await,
        }
    }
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
        Event::Compacted => Report::Compacted,
        Event::Finished { error } => Report::Finished(error.map_or(Ok(()), Err)),
    })
}
