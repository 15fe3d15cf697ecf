//! A `[harnesses.NAME]` table, and the checks of one that describes an agent.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use cavvy_wire::Wire;
use serde::Deserialize;
use serde_json::{Map, Value};
use toml::Spanned;

use super::template::{Placeholder, Template};
use super::tools::ToolEntry;
use crate::harness::tool_mapper::SERVER;
use crate::text;

/// A `[harnesses.NAME]` table: the program and the defaults of a harness, and with `protocol`
/// its whole description. `docs/reference/descriptors.md` explains each key.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HarnessConfig {
    /// A name to look for on PATH, or a path.
    pub command: Option<String>,
    /// The harness's own defaults, which come before those of `[defaults]`.
    pub model: Option<String>,
    pub native_options: BTreeMap<String, String>,
    pub(in crate::harness) protocol: Option<Protocol>,
    pub(super) args: Vec<Template>,
    pub(super) wire: Option<Wire>,
    pub(super) env: BTreeMap<Spanned<String>, Template>,
    pub(super) conversation: Option<Vec<Spanned<RelativePath>>>,
    pub(super) files: BTreeMap<Spanned<RelativePath>, Template>,
    pub(super) read_only_files: bool,
    pub(super) instructions: Option<Spanned<RelativePath>>,
    pub(super) skills: Vec<RelativePath>,
    pub(super) masks: Vec<RelativePath>,
    pub(super) mounts: Vec<Spanned<PathBuf>>,
    pub(super) tools: BTreeMap<String, ToolEntry>,
    pub(super) failed_command: Option<Spanned<String>>,
    pub(super) text_calls: Option<Spanned<String>>,
    pub(super) compact: Option<String>,
    pub(super) summary_words: Option<String>,
    pub(super) mcp: Option<Spanned<Mcp>>,
    pub(super) packages: Vec<NpmPackage>,
    pub(super) node: Option<Spanned<String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(in crate::harness) enum Protocol {
    Acp,
}

/// How an agent takes MCP servers.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Mcp {
    /// What it puts before the name of a server's tool.
    pub prefix: String,
    /// The arguments that it adds to each such tool, and keeps for itself.
    #[serde(default)]
    pub own_arguments: Vec<String>,
    /// The key of a server's URL in `${MCP_SERVERS}`, and what each server there has besides.
    pub url_key: Option<String>,
    #[serde(default)]
    pub settings: Map<String, Value>,
}

/// A path that stays below the folder that it starts from.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct RelativePath(pub String);

impl TryFrom<String> for RelativePath {
    type Error = String;

    fn try_from(path: String) -> Result<Self, String> {
        let plain = path.strip_prefix("~/").or(path.strip_prefix("./")).unwrap_or(&path);
        let plain = plain.trim_end_matches('/');
        let is_name = |name: &str| !matches!(name, "" | "." | ".." | "~");
        if plain.len() > 200 || plain.contains(['\0', '$']) || !plain.split('/').all(is_name) {
            let path = text::sample(&path);
            return Err(format!(
                "{path} must be a relative path without `..`, such as \".agent/x\""
            ));
        }
        Ok(Self(plain.into()))
    }
}

/// An npm package with its exact version.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct NpmPackage {
    pub name: String,
    pub version: String,
}

impl TryFrom<String> for NpmPackage {
    type Error = String;

    fn try_from(spec: String) -> Result<Self, String> {
        // npm would take anything else for an option, a path or a URL.
        let is_plain = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric())
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "._-+".contains(c))
        };
        let is_name = |name: &str| match name.strip_prefix('@') {
            Some(scoped) => {
                scoped.split_once('/').is_some_and(|it| is_plain(it.0) && is_plain(it.1))
            }
            None => is_plain(name),
        };
        let is_exact =
            |it: &str| it.starts_with(|c: char| c.is_ascii_digit()) && it.matches('.').count() > 1;
        let parts =
            spec.rsplit_once('@').filter(|it| is_name(it.0) && is_plain(it.1) && is_exact(it.1));
        let parts =
            parts.map(|(name, version)| Self { name: name.into(), version: version.into() });
        parts.ok_or(format!("{} must be an npm package as NAME@1.2.3", text::sample(&spec)))
    }
}

/// What is wrong with a table, and at which byte unless it is the table as a whole.
pub type Mistake = (Option<usize>, String);

fn at<T>(place: &Spanned<T>, message: impl Into<String>) -> Mistake {
    (Some(place.span().start), message.into())
}

pub(super) fn pattern(text: Option<&Spanned<String>>) -> Result<Option<regex::Regex>, Mistake> {
    let compile = |text: &Spanned<String>| {
        regex::Regex::new(text.get_ref()).map_err(|error| at(text, error.to_string()))
    };
    text.map(compile).transpose()
}

impl HarnessConfig {
    /// Whether it has any key that only a descriptor may have.
    pub(in crate::harness) fn describes(&self) -> bool {
        let (command, model) = (self.command.clone(), self.model.clone());
        let native_options = self.native_options.clone();
        *self != Self { command, model, native_options, ..Self::default() }
    }

    pub(super) fn placeholders(&self) -> impl Iterator<Item = &Placeholder> {
        let templates = self.args.iter().chain(self.env.values()).chain(self.files.values());
        templates.flat_map(Template::placeholders)
    }

    pub(super) fn uses(&self, placeholder: &Placeholder) -> bool {
        let kind = std::mem::discriminant;
        self.placeholders().any(|used| kind(used) == kind(placeholder))
    }

    /// Finds what is well-formed in a descriptor but cannot work.
    pub(super) fn check(&self) -> Result<(), Mistake> {
        let lacks = [
            (
                self.command.as_ref().is_none_or(|it| it.is_empty()),
                "`command`, the agent's program",
            ),
            (self.wire.is_none(), "`wire`: \"chat\", \"responses\", \"messages\" or \"gemini\""),
            (
                self.conversation.is_none(),
                "`conversation`, the folders that hold its conversations",
            ),
            (!self.uses(&Placeholder::Gateway), "${GATEWAY} in `args`, `env` or `files`"),
            (!self.uses(&Placeholder::Model), "${MODEL} in `args`, `env` or `files`"),
            (
                self.uses(&Placeholder::McpServers) && self.mcp.is_none(),
                "`mcp`, since it uses ${MCP_SERVERS}",
            ),
            (
                self.tools.values().any(ToolEntry::is_off) && !self.disables_tools(),
                "${DISABLED_TOOLS} or ${ENABLED_TOOLS}, since one of its tools is \"off\"",
            ),
        ];
        if let Some((_, what)) = lacks.iter().find(|(is_lacking, _)| *is_lacking) {
            return Err((None, format!("this descriptor needs {what}")));
        }
        for name in self.env.keys() {
            if !text::is_variable_name(name.get_ref()) {
                return Err(at(name, "a variable's name has only letters, digits and `_`"));
            } else if name.get_ref() == "HOME" {
                return Err(at(name, "cavvy sets HOME; remove it"));
            }
        }
        for mount in &self.mounts {
            if !crate::home::expand(mount.get_ref()).is_absolute() {
                return Err(at(mount, "a mount must be an absolute path, or begin with `~/`"));
            }
        }
        if let Some(mcp) = self.mcp.as_ref().filter(|it| !it.get_ref().prefix.contains(SERVER)) {
            return Err(at(mcp, format!("`prefix` needs {SERVER}, as in \"mcp__{SERVER}__\"")));
        }
        self.check_json()?;
        self.check_home()
    }

    pub(super) fn disables_tools(&self) -> bool {
        self.uses(&Placeholder::DisabledTools) || self.uses(&Placeholder::EnabledTools)
    }

    fn check_json(&self) -> Result<(), Mistake> {
        for (path, content) in self.files.iter().filter(|it| it.0.get_ref().0.ends_with(".json")) {
            let sample = content.fill(|placeholder| match placeholder {
                Placeholder::Gateway
                | Placeholder::Model
                | Placeholder::Home
                | Placeholder::Workdir
                | Placeholder::Program(_) => "text".into(),
                _ => "1".into(),
            });
            serde_json::from_str::<Value>(&sample)
                .map_err(|error| at(path, format!("this file is not JSON: {error} of its text")))?;
        }
        Ok(())
    }

    /// No two of its paths in the home may overlap, since a file would then be kept or lost.
    fn check_home(&self) -> Result<(), Mistake> {
        let mut folders = self.conversation.iter().flatten();
        let paths = folders.clone().chain(self.files.keys()).chain(&self.instructions);
        let mut seen: Vec<&str> = self.skills.iter().map(|path| &*path.0).collect();
        for path in paths {
            let own = &*path.get_ref().0;
            let holds = |outer: &str, inner: &str| Path::new(inner).starts_with(outer);
            if let Some(other) = seen.iter().find(|it| holds(it, own) || holds(own, it)) {
                let message = format!("{own:?} overlaps {other:?}; name paths that are apart");
                return Err(at(path, message));
            }
            seen.push(own);
        }
        let endings = [".json", ".jsonl", ".toml", ".yaml", ".db", ".sqlite"];
        match folders.find(|path| endings.iter().any(|it| path.get_ref().0.ends_with(it))) {
            Some(path) => Err(at(path, "`conversation` takes folders, and this is a file's name")),
            None => Ok(()),
        }
    }

    /// The oldest Node.js that runs it, as its major and minor version.
    pub(super) fn node(&self) -> Result<(u32, u32), Mistake> {
        let Some(version) = &self.node else { return Ok((0, 0)) };
        let mut numbers = version.get_ref().split('.').chain(["0"]).map(|it| it.parse().ok());
        let both = numbers.next().flatten().zip(numbers.next().flatten());
        both.ok_or_else(|| at(version, "`node` is a version, such as \"22.19\""))
    }
}
