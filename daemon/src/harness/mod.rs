//! Adapters for the runtimes. A harness knows how to configure, start, prompt and resume one
//! runtime, and nothing of policy, cost, file changes or gRPC.

mod agent;
mod builtin;
mod claude;
mod codex;
pub mod command;
#[cfg(fuzzing)]
pub mod fuzzing;
pub mod install;
pub mod instructions;
mod lines;
mod locate;
mod opencode;
mod probe;
mod vocabulary;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitStatus;

use bytes::Bytes;
use cavvy_proto::v1::OutputStream;
use cavvy_wire::Wire;
use futures_util::future::BoxFuture;
use serde::Deserialize;
use serde_json::Value;

pub use self::agent::Agent;
use self::agent::Link;
pub use self::locate::{Package, Program, Search};
pub use self::probe::Probe;
pub use self::vocabulary::{Understood, Vocabulary};
use crate::request::refusal::{Reason, Refusal};
use crate::text;

/// Every harness that has a model, in the order in which one is chosen by default.
pub const HARNESSES: [&Harness; 4] =
    [&codex::HARNESS, &opencode::HARNESS, &claude::HARNESS, BUILTIN];

/// The harness that needs nothing installed.
pub const BUILTIN: &Harness = &builtin::HARNESS;

/// The harness of `exec`, which has no model and no runtime.
pub const COMMAND: &str = "command";

/// The name under which runtimes know the gateway's tools, and how their reports then begin.
pub const HOST_SERVER: &str = "host";
pub const HOST_PREFIX: &str = "mcp__host__";
/// How long a runtime waits for a held reply or a host tool. This is about the most that a
/// JavaScript timer takes, and longer than any ask or tool may last.
const PATIENCE_MS: u64 = 24 * 86_400_000;

/// The runtimes insist on a key. This one is worth nothing, and the gateway drops it.
const NO_KEY: &str = "added-outside-the-sandbox";

#[derive(Debug)]
pub struct Harness {
    pub name: &'static str,
    pub package: Package,
    pub default_model: &'static str,
    /// The repository's instructions. In each folder the first of these that exists is read.
    pub instruction_files: &'static [&'static str],
    /// Our names for the tools that can be left out.
    pub disable_tools: &'static [&'static str],
    pub provider_tools: &'static [&'static str],
    pub native_options: &'static [NativeOption],
    /// Where the folder that outlives the sandbox appears, below the home.
    pub conversation_folder: &'static str,
    /// Whether a file of this name in that folder can hold the conversation with this id.
    pub holds_conversation: fn(name: &str, id: &str) -> bool,
    /// The usual providers whose format it cannot speak.
    pub foreign_providers: &'static [&'static str],
    /// Names in the workdir that the runtime would obey whatever it is told, each with the
    /// content to show in place of a file.
    pub masks: &'static [(&'static str, &'static str)],
    /// Whether it compacts by sending its history as one text, without the calls' ids.
    pub flattens_history: bool,
    /// Whether killing it in the middle of a turn would lose what it has not stored yet.
    stores_late: bool,
    /// Says how to start the runtime, on an earlier conversation if an id is given.
    pub recipe: fn(&Setup, Option<&str>) -> Recipe,
    /// Talks to the started runtime until there are no more prompts.
    drive: fn(Link) -> BoxFuture<'static, Result<(), Fault>>,
}

impl PartialEq for Harness {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

pub fn named(name: &str) -> Result<&'static Harness, Refusal> {
    HARNESSES.into_iter().find(|harness| harness.name == name).ok_or_else(|| {
        let known = HARNESSES.map(|harness| harness.name);
        let (nearest, known) = (text::nearest(name, known).unwrap_or_default(), known.join(", "));
        let message = format!(
            "unknown harness {}; did you mean {nearest}? The known ones are {known}, and `cavvy exec` runs any command",
            text::sample(name)
        );
        Refusal::new(Reason::UnknownHarness, message)
    })
}

/// A runtime's own setting that a user may choose. Only those listed can be, which is what keeps
/// them from overriding the ones that cavvy manages.
#[derive(Debug)]
pub struct NativeOption {
    pub name: &'static str,
    /// The valid values. With none, it is a number.
    pub values: &'static [&'static str],
}

/// An `[mcp_servers.NAME]` table: a program that the runtime starts inside the sandbox.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct McpServer {
    pub command: String,
    #[serde(default)]
    pub args: Vec<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Other files and folders that it needs, shown read-only at their own paths.
    #[serde(default)]
    pub mounts: Vec<PathBuf>,
}

/// All that a runtime is configured from. When it changes, the runtime is started anew.
#[derive(Debug, Clone, PartialEq)]
pub struct Setup {
    /// The workdir's path inside the sandbox.
    pub cwd: String,
    /// The home's path there.
    pub home: String,
    /// The model's name at its provider.
    pub model: String,
    /// The format that the provider prefers, for a runtime that has a choice.
    pub wire: Wire,
    pub context_window: Option<u64>,
    pub instructions: String,
    pub disable_tools: Vec<String>,
    pub provider_tools: Vec<String>,
    pub native_options: BTreeMap<String, String>,
    /// Each with its command as the sandbox sees it.
    pub mcp_servers: BTreeMap<String, McpServer>,
    /// Whether its commands can reach any host.
    pub network: bool,
    /// Whether the gateway has tools to offer, as the MCP server `host` at `/mcp`.
    pub host_tools: bool,
    /// Whether the gateway has to see each tool call by itself, and not inside a script.
    pub direct_tools: bool,
}

impl Setup {
    fn gateway(&self) -> String {
        format!("http://127.0.0.1:{}", crate::gateway::PORT)
    }

    fn host_tools_url(&self) -> Option<String> {
        self.host_tools.then(|| format!("{}/mcp", self.gateway()))
    }

    fn disables(&self, tool: &str) -> bool {
        self.disable_tools.iter().any(|name| name == tool)
    }

    fn searches_the_web(&self) -> bool {
        self.provider_tools.iter().any(|name| name == "web_search")
    }

    fn number(&self, option: &str) -> Option<u64> {
        self.native_options.get(option)?.parse().ok()
    }
}

/// How to start a runtime. It is made anew for every start, because an agent can edit its home.
#[derive(Debug, Default)]
pub struct Recipe {
    pub args: Vec<String>,
    pub env: Vec<(&'static str, String)>,
    /// Contents by their path below the home.
    pub files: Vec<(&'static str, String)>,
    pub probe: Option<Probe>,
}

/// What a runtime or a command did.
#[derive(Debug, Clone, PartialEq)]
pub enum Report {
    /// The runtime's id for the conversation.
    Conversation(String),
    /// The text that follows is a new message.
    NewMessage,
    Text(String),
    Reasoning(String),
    ToolCall {
        id: String,
        name: String,
        native_name: String,
        input: Value,
    },
    ToolResult {
        id: String,
        output: String,
        is_error: bool,
        /// The tool itself failed. A command that exits with another status than 0 is only an error.
        failed: bool,
    },
    Compacted,
    /// The runtime is done with the prompt.
    Finished(Result<(), String>),
    /// The runtime can do nothing more. This is its last report.
    Lost(Fault),
    Output(OutputStream, Bytes),
    Exited(ExitStatus),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fault {
    /// It does not have the conversation that it was asked to resume.
    MissingConversation,
    /// It closed its end, most likely by exiting.
    Closed,
    /// Worded to follow the runtime's name.
    Other(String),
}

/// A tool's arguments as an object, with `path` beside whatever the runtime calls that.
fn with_path(input: &Value, native: &str) -> Value {
    let mut input = input.as_object().cloned().unwrap_or_default();
    if let Some(path) = input.get(native).cloned() {
        input.insert("path".into(), path);
    }
    input.into()
}
