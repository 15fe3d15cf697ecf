//! What the daemon and the agent say to each other.

use std::collections::BTreeMap;
use std::path::PathBuf;

use cavvy_wire::{Image, Wire};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The release. The daemon and the agent have to be of the same one.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The file that the agent reads when it starts.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Settings {
    pub version: String,
    /// The gateway's URL, with no path.
    pub gateway: String,
    pub workdir: PathBuf,
    /// The folder for transcripts.
    pub folder: PathBuf,
    /// The conversation to resume.
    pub conversation: Option<String>,
    pub model: String,
    pub wire: Wire,
    pub context_window: Option<u64>,
    pub max_output_tokens: Option<u64>,
    pub reasoning_effort: Option<String>,
    pub reasoning_summary: Option<String>,
    pub instructions: String,
    pub disable_tools: Vec<String>,
    pub host_tools: bool,
    /// The MCP servers that the gateway serves at `/mcp/NAME`.
    pub gateway_servers: Vec<String>,
    pub mcp_servers: BTreeMap<String, Server>,
}

impl Settings {
    pub(crate) fn parse(json: &[u8]) -> Result<Self, String> {
        let unreadable = |error| format!("cannot read its settings: {error}");
        let settings: Value = serde_json::from_slice(json).map_err(unreadable)?;
        if settings["version"] != VERSION {
            return Err(format!("cavvyd was just replaced by version {VERSION}; try again"));
        }
        serde_json::from_value(settings).map_err(unreadable)
    }
}

/// An MCP server that speaks on its standard streams.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Server {
    pub command: String,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
}

/// A line of the agent's standard input.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Order {
    Prompt {
        text: String,
        #[serde(default)]
        images: Vec<Image>,
    },
    /// Replace the conversation with a summary of it.
    Compact,
}

/// A line of the agent's standard output.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Event {
    /// The first event, once the transcript exists.
    Conversation {
        id: String,
    },
    /// The only event, if the conversation to resume has no transcript.
    MissingConversation,
    /// An MCP server did not start, and the agent goes on without its tools.
    ServerFailed {
        name: String,
        reason: String,
    },
    /// The text that follows is a new message.
    NewMessage,
    Text {
        delta: String,
    },
    Reasoning {
        delta: String,
    },
    ToolCall {
        id: String,
        name: String,
        input: Value,
    },
    ToolResult {
        id: String,
        output: String,
        is_error: bool,
        failed: bool,
    },
    Compacted,
    /// The last event of an order.
    Finished {
        error: Option<String>,
    },
}

/// Where events go.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(Event);
