//! The description of a harness. Code outside `harness` learns all that it knows of a runtime from
//! one of these.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use cavvy_proto::v1::UserConfig;
use cavvy_wire::{NativeCall, Wire};

use super::driver::HarnessDriver;
use super::interface::InterfaceDriver;
use super::strings;
use super::tool_mapper::{NativeToolKind, NativeTools};
use crate::gateway::RuntimeConventions;

/// npm's name for this machine's architecture.
pub(super) const NPM_ARCH: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "x64" };

/// The facts about one agent runtime, and the driver that talks to it.
#[derive(Debug)]
pub struct Harness {
    pub name: String,
    /// Whether its runtime is a part of the daemon, so that there is nothing to install.
    pub is_builtin: bool,
    pub package: Package,
    pub default_model: String,
    /// The `PROVIDER/NAME` that its user's own settings choose.
    pub preferred_model: fn(&UserConfig) -> Option<String>,
    /// Our names for the tools that can be left out.
    pub disable_tools: Vec<String>,
    pub provider_tools: Vec<String>,
    /// Its tools that cavvy has another name for, or none, in lower case.
    pub(super) tools: Vec<(String, NativeToolKind)>,
    pub native_options: Vec<NativeOption>,
    /// About how many tokens its own instructions and tools take.
    pub prompt_tokens: u64,
    /// Where the folder that outlives the sandbox appears, below the home.
    pub conversation_folder: String,
    /// The names of folders in that one, each with the path below the home that leads to it.
    pub conversation_links: Vec<(String, String)>,
    /// The folders below the home in which it keeps other files of its own.
    pub state_folders: Vec<String>,
    /// Its folder in the user's real home, which holds logins. No toolchain mounts it whole.
    pub home_folder: Option<String>,
    /// Its format, if it speaks only one.
    pub wire: Option<Wire>,
    /// Names in the workdir that the runtime would obey whatever it is told, each with the
    /// content to show in place of a file.
    pub masks: Vec<(String, String)>,
    pub conventions: Arc<RuntimeConventions>,
    /// Present if it compacts by sending its history as one text, without the calls' ids.
    pub flat_history: Option<Arc<FlatHistory>>,
    /// Present if it reports only some of its tool calls. It reads the result of another.
    pub unreported_call: Option<fn(&NativeCall, &str) -> UnreportedCall>,
    /// Whether killing it at once would lose what it has not stored yet.
    pub(super) stores_late: bool,
    pub driver: Box<dyn HarnessDriver>,
    /// Present if it has a terminal interface of its own.
    pub interface: Option<InterfaceDriver>,
    /// Present if it was made from a `[harnesses.NAME]` table, or from a shipped one.
    pub described: Option<Arc<Described>>,
}

/// What is particular to an agent that has a descriptor in place of code. The gateway tells of its
/// tool calls and its errors.
#[derive(Debug)]
pub struct Described {
    /// All of its tools that policies know. Those of other runtimes mean nothing to it.
    pub tools: NativeTools,
    /// It matches the result of a command that has failed.
    pub failed_command: Option<regex::Regex>,
    /// A request without tools that has these words asks for a summary of the conversation.
    pub summary_words: Option<String>,
    /// It matches what the agent would take for a tool call in a reply's text.
    pub text_calls: Option<regex::Regex>,
    pub mounts: Vec<PathBuf>,
    pub has_instructions: bool,
    pub has_mcp: bool,
    pub has_read_only_files: bool,
    /// Whether it can be told to compact.
    pub compacts: bool,
    /// Our names for all of its tools, if each can be disabled.
    pub(super) all_tools: Option<Vec<String>>,
    /// It changes with the descriptor.
    pub(super) digest: blake3::Hash,
}

impl Described {
    /// Whether these disabled tools are all that it has.
    pub fn has_no_tools(&self, disabled: &[String]) -> bool {
        self.all_tools.as_ref().is_some_and(|all| all.iter().all(|name| disabled.contains(name)))
    }
}

impl Harness {
    /// The provider of its default model.
    pub fn default_provider(&self) -> &str {
        self.default_model.split('/').next().unwrap_or_default()
    }

    /// A harness with every other fact empty.
    pub(super) fn new(name: &str, driver: impl HarnessDriver + 'static) -> Self {
        Self {
            name: name.into(),
            is_builtin: false,
            package: Package::default(),
            default_model: String::new(),
            preferred_model: |_| None,
            disable_tools: Vec::new(),
            provider_tools: Vec::new(),
            tools: Vec::new(),
            native_options: Vec::new(),
            prompt_tokens: 7000,
            conversation_folder: String::new(),
            conversation_links: Vec::new(),
            state_folders: Vec::new(),
            home_folder: None,
            wire: None,
            masks: Vec::new(),
            conventions: Arc::default(),
            flat_history: None,
            unreported_call: None,
            stores_late: false,
            driver: Box::new(driver),
            interface: None,
            described: None,
        }
    }
}

impl PartialEq for Harness {
    fn eq(&self, other: &Self) -> bool {
        let digest = |harness: &Self| harness.described.as_ref().map(|it| it.digest);
        self.name == other.name && digest(self) == digest(other)
    }
}

/// How a tool call went that the runtime did not report.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum UnreportedCall {
    Succeeded,
    Failed,
    /// It needs no events, because the calls that it made have theirs.
    Covered,
}

/// A runtime's npm package.
#[derive(Debug, Default)]
pub struct Package {
    pub name: String,
    /// The version that the tests run, and that `install` fetches.
    pub version: String,
    /// The packages that `install` fetches with it, each as `NAME@VERSION`.
    pub(super) others: Vec<String>,
    /// Its program, if that has another name than the harness.
    pub(super) command: Option<String>,
    /// The other programs that it starts.
    pub(super) programs: BTreeSet<String>,
    /// The oldest major and minor version of Node.js that runs it.
    pub(super) node: (u32, u32),
    /// The places of the native program below `node_modules`, best first.
    pub(super) native: Vec<String>,
    /// If this file is in the folder above the program's own, that whole folder is mounted.
    pub(super) bundle_marker: Option<String>,
    /// Programs that it expects beside itself when it has no such folder.
    pub(super) companions: Vec<String>,
    /// Whether its search tools need an `rg` that it does not bring.
    pub(super) needs_ripgrep: bool,
}

/// A runtime's own setting that a user may choose. Only those listed can be, which is what keeps
/// them from overriding the ones that cavvy manages.
#[derive(Debug)]
pub struct NativeOption {
    pub name: String,
    /// The valid values. With none, it is a number.
    pub values: Vec<String>,
}

impl NativeOption {
    pub(super) fn new(name: &str, values: &[&str]) -> Self {
        Self { name: name.into(), values: strings(values) }
    }
}

/// The labels of a compaction request that holds the whole history as one text.
#[derive(Debug)]
pub struct FlatHistory {
    /// What the text begins with.
    pub start: String,
    /// What follows the history in the text.
    pub end: String,
    pub user: String,
    /// It is followed by `NAME(ARGUMENTS)`.
    pub call: String,
    pub result: String,
    pub error: String,
    /// Each text that can follow a result.
    pub after_result: Vec<String>,
    /// What precedes the name in a call to a tool that the runtime lacks.
    pub unknown_call: String,
    /// What replaces a result that the runtime has dropped.
    pub cleared_result: String,
    /// How much of a result is kept, in UTF-16 units. An error is kept whole.
    pub kept_units: usize,
}
