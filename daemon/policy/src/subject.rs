//! What is judged, and what is known of the session at that moment.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::Value;

/// A point at which something is held until the policies have judged it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Input,
    ToolCall,
    ToolResult,
    Output,
    Files,
    Network,
}

impl Phase {
    pub fn word(self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::ToolCall => "tool_call",
            Self::ToolResult => "tool_result",
            Self::Output => "output",
            Self::Files => "files",
            Self::Network => "network",
        }
    }
}

/// A tool call, in terms that are the same on every harness.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Call {
    /// Our names for the tool, the main one first: a patch that adds a file is `edit` and `write`.
    pub names: Vec<String>,
    /// The arguments: `command` for `bash`, and `path` for file tools.
    pub input: Value,
    /// Every path that a file tool names, relative to the workdir where it is inside.
    pub paths: Vec<String>,
    /// It changes nothing and reads nothing, so the built-in policies let it pass.
    pub inert: bool,
    /// Why the call cannot be understood. It is then asked about whenever any policy is on
    /// `tool_call`, unless one denies it.
    pub opaque: Option<String>,
    /// `command` is typed into a running program, and may be a piece of a line or no shell at all.
    pub typed: bool,
    /// `command` gets a standard input that is not judged.
    pub fed: bool,
}

/// One of the net changes of a staged run.
#[derive(Debug, Clone)]
pub struct FileChange {
    pub path: String,
    /// `created`, `modified` or `deleted`. A rename is a deletion and a creation.
    pub kind: String,
}

/// The thing that policies judge, in one [`Phase`].
#[derive(Debug, Clone)]
pub enum Subject {
    Input(String),
    ToolCall(Call),
    ToolResult { call: Call, output: String },
    Output(String),
    Files(Vec<FileChange>),
    Network { host: String, port: u16 },
}

/// The session as it was before this evaluation.
#[derive(Debug, Clone, Default)]
pub struct Context {
    pub labels: BTreeMap<String, String>,
    pub turn: u32,
    /// In US dollars, or `None` if the price is unknown.
    pub turn_cost: Option<f64>,
    pub session_cost: Option<f64>,
    /// The model calls of this turn so far.
    pub calls: u32,
    pub harness: String,
    pub model: String,
    /// A sub-agent's name, or empty.
    pub agent: String,
    /// The workdir's path in the sandbox.
    pub workdir: PathBuf,
}

impl Subject {
    pub fn phase(&self) -> Phase {
        match self {
            Self::Input(_) => Phase::Input,
            Self::ToolCall(_) => Phase::ToolCall,
            Self::ToolResult { .. } => Phase::ToolResult,
            Self::Output(_) => Phase::Output,
            Self::Files(_) => Phase::Files,
            Self::Network { .. } => Phase::Network,
        }
    }

    /// The main name of the tool, for a call or a result.
    pub fn tool(&self) -> Option<&str> {
        self.call()?.names.first().map(String::as_str)
    }

    /// All that a person needs in order to decide. Nothing is cut, and control characters are
    /// left for whoever displays it to escape.
    pub fn preview(&self) -> String {
        match self {
            Self::Input(text) | Self::Output(text) => text.clone(),
            Self::ToolCall(call) => call.preview(),
            Self::ToolResult { output, .. } => output.clone(),
            Self::Files(changes) => {
                changes.iter().map(FileChange::preview).collect::<Vec<_>>().join("\n")
            }
            Self::Network { host, port } => address(host, *port),
        }
    }

    /// What `matches` searches.
    pub(crate) fn text(&self) -> Cow<'_, str> {
        match self {
            Self::Input(text) | Self::Output(text) | Self::ToolResult { output: text, .. } => {
                text.into()
            }
            Self::ToolCall(call) => call.command().map(Cow::from).unwrap_or_else(|| {
                let paths = self.paths();
                let mut lines: Vec<&str> = paths.iter().map(String::as_str).collect();
                let mut values = vec![&call.input];
                while let Some(value) = values.pop() {
                    match value {
                        Value::String(text) if !paths.contains(text) => lines.push(text),
                        Value::Array(items) => values.extend(items.iter().rev()),
                        Value::Object(fields) => values.extend(fields.values().rev()),
                        _ => {}
                    }
                }
                lines.join("\n").into()
            }),
            Self::Files(_) => self.paths().join("\n").into(),
            Self::Network { host, port } => address(host, *port).into(),
        }
    }

    /// What `paths` is tried on.
    pub(crate) fn paths(&self) -> Vec<String> {
        let paths: Vec<&String> = match self {
            Self::ToolCall(call) | Self::ToolResult { call, .. } => call.paths.iter().collect(),
            Self::Files(changes) => changes.iter().map(|change| &change.path).collect(),
            Self::Input(_) | Self::Output(_) | Self::Network { .. } => Vec::new(),
        };
        paths.into_iter().map(|path| normal(path)).collect()
    }

    pub(crate) fn call(&self) -> Option<&Call> {
        match self {
            Self::ToolCall(call) | Self::ToolResult { call, .. } => Some(call),
            Self::Input(_) | Self::Output(_) | Self::Files(_) | Self::Network { .. } => None,
        }
    }
}

impl Call {
    pub(crate) fn is(&self, name: &str) -> bool {
        self.names.iter().any(|own| own == name)
    }

    /// The shell line of a call of `bash`.
    pub(crate) fn command(&self) -> Option<&str> {
        self.input.get("command")?.as_str().filter(|_| self.is("bash"))
    }

    fn preview(&self) -> String {
        let mut lines: Vec<String> = self.command().map(str::to_owned).into_iter().collect();
        let unnamed = |path: &&String| self.input.get("path").and_then(Value::as_str) != Some(path);
        lines.extend(self.paths.iter().filter(unnamed).map(|path| format!("path: {}", line(path))));
        match &self.input {
            Value::Object(arguments) => {
                let mut rest: Vec<_> = arguments.iter().collect();
                rest.retain(|(key, _)| *key != "command" || self.command().is_none());
                rest.sort_by_key(|(key, _)| *key != "path");
                lines.extend(rest.into_iter().map(|(key, value)| argument(key, value)));
            }
            Value::Null => {}
            Value::String(text) => lines.push(text.clone()),
            other => lines.push(other.to_string()),
        }
        lines.join("\n")
    }
}

impl FileChange {
    fn preview(&self) -> String {
        format!("{} {}", self.kind, line(&self.path))
    }
}

/// A path without `.`, repeated slashes, or a `..` that undoes a folder.
pub(crate) fn normal(path: &str) -> String {
    let absolute = path.starts_with('/');
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." if absolute || parts.last().is_some_and(|last| *last != "..") => {
                parts.pop();
            }
            _ => parts.push(part),
        }
    }
    match (absolute, parts.join("/")) {
        (true, path) => format!("/{path}"),
        (false, path) if path.is_empty() => ".".into(),
        (false, path) => path,
    }
}

/// The lines of a long value are indented, so that none can pass for another argument.
fn argument(key: &str, value: &Value) -> String {
    match value {
        Value::String(text) if text.contains('\n') => {
            format!("{}:\n  {}", line(key), text.replace('\n', "\n  "))
        }
        Value::String(text) => format!("{}: {text}", line(key)),
        other => format!("{}: {other}", line(key)),
    }
}

/// A name that holds a line break is quoted, so that it cannot pass for two entries.
fn line(name: &str) -> String {
    if name.contains('\n') { format!("{name:?}") } else { name.to_owned() }
}

pub(crate) fn address(host: &str, port: u16) -> String {
    if host.contains(':') && !host.starts_with('[') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}

/// An entry of a policy's `on`: a phase, and perhaps a tool.
#[derive(Debug)]
pub(crate) struct Trigger {
    pub phase: Phase,
    pub tool: Option<String>,
    /// The tool's name has a `=` before it, and so is no mistake.
    pub is_exact: bool,
}

impl Trigger {
    pub(crate) fn covers(&self, subject: &Subject) -> bool {
        let named = |tool: &String| subject.call().is_some_and(|call| call.is(tool));
        self.phase == subject.phase() && self.tool.as_ref().is_none_or(named)
    }
}
