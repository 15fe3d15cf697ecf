//! Adapters for the runtimes. A harness knows how to configure, start, prompt and resume one
//! runtime, and nothing of policy, cost, file changes or gRPC.
//!
//! An agent that speaks the Agent Client Protocol needs only a descriptor, which `acp` reads. Any
//! other needs a module with a `descriptor` and a `HarnessDriver`, listed in this file.

mod acp;
mod agent;
mod builtin;
mod claude;
mod codex;
pub mod command;
mod descriptor;
mod driver;
mod exit;
#[cfg(fuzzing)]
pub mod fuzzing;
mod generated_file;
pub mod install;
pub mod instructions;
mod interface;
mod interface_server;
mod lines;
mod locate;
mod mcp_server;
mod opencode;
mod own_program;
mod shortener;
mod tool_mapper;

use std::collections::BTreeMap;
use std::process::ExitStatus;
use std::sync::Arc;

use bytes::Bytes;
use cavvy_proto::v1::OutputStream;
use cavvy_wire::Wire;
use cavvy_wire::json::string;
use serde_json::Value;

pub use self::acp::{HarnessConfig, Mistake};
pub use self::agent::AgentProcess;
pub use self::descriptor::{Described, FlatHistory, Harness, UnreportedCall};
pub use self::generated_file::GeneratedFile;
use self::instructions::{Entry, Sources};
pub use self::interface::{InterfaceEvent, InterfaceLink, InterfaceProcesses, Typed, TypedInput};
pub use self::locate::{Program, ProgramSearch};
pub use self::mcp_server::{McpServer, START_LIMIT};
pub use self::tool_mapper::{MappedCall, NativeToolKind, NativeTools, ToolMapper, fold_name};
use crate::request::{Prompt, Reason, Refusal};
use crate::text;

/// The harness of `exec`, which has no model and no runtime.
pub const COMMAND: &str = "command";

/// The name under which runtimes know the gateway's tools, and how their reports then begin.
pub const HOST_SERVER: &str = "host";
pub const HOST_PREFIX: &str = "mcp__host__";
/// The prefix of the made-up tool names that replace calls which may not run.
pub const DENIED_TOOL_PREFIX: &str = "cavvy_denied_";
/// How long a runtime waits for a held reply or a host tool. This is about the most that a
/// JavaScript timer takes, and longer than any ask or tool may last.
const REPLY_TIMEOUT_MS: u64 = 24 * 86_400_000;

/// The limit on a reply that runtimes have for a model that they do not know.
const USUAL_OUTPUT: u64 = 32_000;

/// The runtimes insist on a key. This one is not real, and the gateway drops it.
const DUMMY_KEY: &str = "added-outside-the-sandbox";

/// The harnesses that have a model. Each loaded configuration has its own.
#[derive(Debug)]
pub struct HarnessRegistry {
    /// In the order in which one is chosen by default.
    harnesses: Vec<Arc<Harness>>,
    /// The tools of those that have no descriptor.
    pub tools: NativeTools,
}

impl Default for HarnessRegistry {
    fn default() -> Self {
        let coded = [codex::descriptor(), opencode::descriptor(), claude::descriptor()];
        let tools = NativeTools::new(coded.iter().flat_map(|harness| harness.tools.clone()));
        let all = coded.map(Arc::new).into_iter().chain(acp::SHIPPED.iter().cloned());
        Self { harnesses: all.chain([builtin::descriptor().into()]).collect(), tools }
    }
}

impl HarnessRegistry {
    /// Takes in a `[harnesses.NAME]` table. A descriptor replaces a shipped one of its name.
    pub fn configure(&mut self, name: &str, config: &HarnessConfig) -> Result<(), Mistake> {
        let wrong = |message: String| Err((None, message));
        if config.protocol.is_none() {
            return match self.get(name) {
                _ if config.describes() => wrong(format!(
                    "[harnesses.{name}] has keys of a descriptor, so it needs protocol = \"acp\" and \
                     the whole description of its agent"
                )),
                Err(unknown) => wrong(format!(
                    "{}. To add an agent, give it protocol = \"acp\"",
                    unknown.message
                )),
                Ok(_) => Ok(()),
            };
        }
        let place = self.iter().position(|harness| harness.name == name);
        if name == COMMAND || place.is_some_and(|at| self.harnesses[at].described.is_none()) {
            return wrong(format!("{name} is one of cavvy's own harnesses; choose another name"));
        }
        let harness = acp::harness(name, config)?.into();
        match place {
            Some(at) => self.harnesses[at] = harness,
            None => self.harnesses.insert(self.harnesses.len() - 1, harness),
        }
        Ok(())
    }

    /// The tools by which the calls of this harness are judged.
    pub fn tools_of(&self, name: &str) -> &NativeTools {
        let described = self.get(name).ok().and_then(|harness| harness.described.as_ref());
        described.map_or(&self.tools, |described| &described.tools)
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Arc<Harness>> {
        self.harnesses.iter()
    }

    pub fn get(&self, name: &str) -> Result<&Arc<Harness>, Refusal> {
        self.iter().find(|harness| harness.name == name).ok_or_else(|| {
            let known: Vec<_> = self.iter().map(|harness| harness.name.as_str()).collect();
            let nearest = text::nearest(name, known.iter().copied()).unwrap_or_default();
            let message = format!(
                "unknown harness {}; did you mean {nearest}? The known ones are {}, and `cavvy exec` runs any command",
                text::sample(name),
                known.join(", ")
            );
            Refusal::new(Reason::UnknownHarness, message)
        })
    }
}

/// Everything that a runtime is configured from. When it changes, the runtime is restarted.
#[derive(Debug, Clone, PartialEq)]
pub struct RuntimeConfig {
    /// The workdir's path inside the sandbox.
    pub cwd: String,
    /// The home's path there.
    pub home: String,
    /// The words there that start each of the other programs that it needs, by name.
    pub programs: BTreeMap<String, Vec<String>>,
    /// The model's name at its provider.
    pub model: String,
    /// Whether the model was named with `[1m]`.
    pub extended_context: bool,
    /// The name of the service that the provider is known to be.
    pub service: Option<&'static str>,
    /// The format that the provider prefers, for a runtime that has a choice.
    pub wire: Wire,
    /// The model's limits in tokens, as far as they are known.
    pub context_window: Option<u64>,
    pub max_output: Option<u64>,
    pub instructions: String,
    /// The files of the user's and the repository's that it loads by itself.
    pub sources: Arc<Sources>,
    pub disable_tools: Vec<String>,
    pub provider_tools: Vec<String>,
    pub native_options: BTreeMap<String, String>,
    /// Each with its command as the sandbox sees it.
    pub mcp_servers: BTreeMap<String, McpServer>,
    /// The names of the MCP servers over HTTP, which the gateway serves at `/mcp/NAME`.
    pub http_servers: Vec<String>,
    /// Whether its commands can reach any host.
    pub network: bool,
    /// Whether they can open a pseudo-terminal.
    pub has_pty: bool,
    /// Whether the gateway has tools to offer, as the MCP server `host` at `/mcp`.
    pub host_tools: bool,
    /// Whether the gateway has to see each tool call by itself, and not inside a script.
    pub direct_tools: bool,
    /// Whether policy files or deny rules match tool calls, and whether they match results. A tool
    /// that would get round them is then not offered.
    pub rules_on_calls: bool,
    pub rules_on_results: bool,
    /// Whether it runs with its own terminal interface.
    pub interface: bool,
}

impl RuntimeConfig {
    fn gateway(&self) -> String {
        format!("http://127.0.0.1:{}", crate::gateway::PORT)
    }

    /// The name and URL of each MCP server that is on the gateway.
    fn gateway_servers(&self) -> impl Iterator<Item = (&str, String)> {
        let url = format!("{}/mcp", self.gateway());
        let host = self.host_tools.then(|| (HOST_SERVER, url.clone()));
        self.http_servers.iter().map(move |name| (&**name, format!("{url}/{name}"))).chain(host)
    }

    /// The MCP servers as the runtime is to start them.
    fn servers(&self) -> impl Iterator<Item = (&str, McpServer)> {
        self.mcp_servers.iter().map(|(name, server)| (&**name, server.logged(&self.home, name)))
    }

    fn disables(&self, tool: &str) -> bool {
        self.disable_tools.iter().any(|name| name == tool)
    }

    /// Whether an interface may attach a file that the user mentions. No rule would judge that.
    fn attaches_files(&self) -> bool {
        !(self.rules_on_calls || self.rules_on_results || self.disables("read"))
    }

    fn searches_the_web(&self) -> bool {
        self.provider_tools.iter().any(|name| name == "web_search")
    }

    fn number(&self, option: &str) -> Option<u64> {
        self.native_options.get(option)?.parse().ok()
    }

    fn window(&self) -> Option<u64> {
        self.number("context_window").or(self.context_window).filter(|window| *window > 0)
    }

    /// The limit on a reply. A runtime keeps that much of the window free, so it is at most a
    /// quarter of it, or half if the user has chosen it.
    fn output_limit(&self) -> u64 {
        let window = self.window().unwrap_or(u64::MAX);
        match self.number("max_output_tokens") {
            Some(chosen) => chosen.min(window / 2),
            None => self.max_output.unwrap_or(u64::MAX).min(USUAL_OUTPUT).min(window / 4),
        }
    }
}

/// The arguments, variables and files with which a runtime starts. It is built again for every
/// start, because an agent can edit its home.
#[derive(Debug, Default)]
pub struct StartSpec {
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
    /// Contents by their path below the home.
    pub files: Vec<(String, String)>,
    /// The same for those that it must not change, or has to execute.
    pub read_only: Vec<(String, Entry)>,
    pub generated_file: Option<GeneratedFile>,
}

/// What a runtime is asked to do. It ends each with `Report::Finished`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Order {
    Prompt(Prompt),
    /// Replace the conversation with a summary of it.
    Compact,
    /// Go on with what the user has typed into the interface, and tell the model the note with it.
    Typed {
        typed: Arc<Typed>,
        note: String,
    },
}

/// One thing that a runtime or a command did, in a form that is the same for every harness.
#[derive(Debug, Clone, PartialEq)]
pub enum Report {
    /// The runtime's id for the conversation.
    Conversation(String),
    /// The text that follows is a new message.
    NewMessage,
    /// The message reached the output limit, and the runtime itself may ask for the rest.
    Cut,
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
        /// The tool itself failed. A command that exits with another status than 0 is only an
        /// error.
        failed: bool,
    },
    /// A call has begun that only the gateway can name. The id may be the runtime's own.
    ToolBegan(String),
    ToolEnded {
        id: String,
        output: String,
        failed: bool,
    },
    Compacted,
    /// Something that the user should know, with its notice's code.
    Notice(&'static str, String),
    /// The runtime is done with the prompt.
    Finished(Result<(), String>),
    /// The user has stopped it in its interface. This comes in place of `Finished`.
    Interrupted,
    /// The runtime can do nothing more. This is its last report.
    Lost(Fault),
    Output(OutputStream, Bytes),
    Exited(ExitStatus),
}

impl Report {
    fn tool_call(id: &Value, name: &str, native_name: &str, input: Value) -> Self {
        Self::ToolCall { id: string(id), name: name.into(), native_name: native_name.into(), input }
    }
}

/// Why a runtime cannot go on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fault {
    /// It does not have the conversation that it was asked to resume.
    MissingConversation,
    /// It closed its end, most likely by exiting.
    Closed,
    /// The rest of a sentence that starts with the runtime's name, such as `exited with status 1`.
    Other(String),
}

fn strings(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|&text| text.into()).collect()
}

fn with_owned_names<T>(pairs: impl IntoIterator<Item = (&'static str, T)>) -> Vec<(String, T)> {
    pairs.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

/// A tool's arguments as an object, with `path` beside whatever the runtime calls that.
fn with_path(input: &Value, native: &str) -> Value {
    let mut input = input.as_object().cloned().unwrap_or_default();
    if let Some(path) = input.get(native).cloned() {
        input.insert("path".into(), path);
    }
    input.into()
}
