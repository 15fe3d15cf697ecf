//! Maps a model's tool call to names and paths that are the same on every harness.
//!
//! The tools of codex, opencode and Claude Code form one table, which ignores case, because a runtime
//! may accept another's name for a tool: opencode runs `Bash` as `bash`. An agent with a descriptor
//! has a table of its own.

mod declared;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cavvy_policy::Call;
use cavvy_wire::{CallForm, NativeCall, strict_json};
use serde_json::{Value, json};

pub(super) use self::declared::DeclaredTools;
use super::{HOST_SERVER, with_owned_names};

/// Stands for a server's name in a descriptor's prefix of MCP tools.
pub(super) const SERVER: &str = "${SERVER}";
const PATH_KEYS: [&str; 4] = ["path", "file_path", "filePath", "notebook_path"];
const PATCH_HEADS: [&str; 4] =
    ["*** Add File:", "*** Update File:", "*** Delete File:", "*** Move to:"];
const SHELLS: [&str; 4] = ["sh", "bash", "dash", "zsh"];

/// What one of a runtime's own tools does.
#[derive(Debug, Clone)]
pub enum NativeToolKind {
    /// Runs the command line in this argument.
    Shell(String),
    /// Sends input to a command that is running.
    Stdin,
    Patch,
    /// Acts on a path, as our tool of this name does.
    File(String),
    /// Has no path, and counts as our tool of this name.
    Plain(String),
    /// Touches nothing.
    Inert,
    /// The same, and offered only in the runtime's own interface. A host tool may have its name.
    Interface,
    /// The runtime's replacement for a call to a tool that it lacks, whose name is in this
    /// argument.
    UnknownCall(String),
    /// Runs a script that calls other tools. Policies cannot judge it.
    Script,
    /// Only polls or waits. Policies treat it as an unknown tool.
    Wait,
}

/// The runtimes' own tools, by name. Clones share the table.
#[derive(Debug, Clone, Default)]
pub struct NativeTools {
    kinds: Arc<[(String, NativeToolKind)]>,
    declared: Option<Arc<DeclaredTools>>,
}

impl NativeTools {
    /// These tools and no others.
    pub(super) fn declared(
        kinds: impl Iterator<Item = (String, NativeToolKind)>,
        declared: DeclaredTools,
    ) -> Self {
        Self { kinds: kinds.collect(), declared: Some(declared.into()) }
    }

    /// The tools that cavvy names, and these others.
    pub(super) fn new(others: impl Iterator<Item = (String, NativeToolKind)>) -> Self {
        let files = ["read", "write", "edit", "glob", "grep"]
            .map(|name| (name, NativeToolKind::File(name.into())));
        let plain = ["agent", "web"].map(|name| (name, NativeToolKind::Plain(name.into())));
        let shell = [("bash", NativeToolKind::Shell("command".into()))];
        let ours = with_owned_names(shell.into_iter().chain(files).chain(plain));
        Self { kinds: ours.into_iter().chain(others).collect(), declared: None }
    }

    pub fn kind(&self, name: &str) -> Option<&NativeToolKind> {
        self.kinds.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, kind)| kind)
    }

    /// Whether policies know a runtime's tool of this name.
    pub fn contains(&self, name: &str) -> bool {
        !matches!(self.kind(name), None | Some(NativeToolKind::Script | NativeToolKind::Wait))
    }

    /// Whether a host tool of this name could be taken for another tool.
    pub fn reserves(&self, name: &str) -> bool {
        let name = fold_name(name);
        !matches!(self.kind(&name), None | Some(NativeToolKind::Wait | NativeToolKind::Interface))
            || ["host_", "mcp__", "cavvy_"].iter().any(|prefix| name.starts_with(prefix))
    }

    /// A tool's name without what the runtime puts before those of this MCP server, if it has that.
    fn of_server<'a>(&self, server: &str, name: &'a str) -> Option<&'a str> {
        let prefixes = match &self.declared {
            Some(it) => Vec::from_iter(it.mcp_prefix.iter().map(|it| it.replace(SERVER, server))),
            None => vec![format!("mcp__{server}__"), format!("{server}_")],
        };
        let is_prefix = |prefix: &String| fold_name(name).starts_with(&fold_name(prefix));
        name.get(prefixes.into_iter().find(is_prefix)?.len()..)
    }

    /// The name that the model called, even if the runtime has renamed the call.
    pub fn called_name(&self, call: &NativeCall) -> String {
        let original = || {
            let NativeToolKind::UnknownCall(key) = self.kind(&call.name)? else { return None };
            serde_json::from_str::<Value>(&call.arguments).ok()?[key].as_str().map(str::to_owned)
        };
        original().unwrap_or_else(|| call.name.clone())
    }
}

/// A tool's name without the differences that a runtime may ignore.
pub fn fold_name(name: &str) -> String {
    name.to_lowercase().replace('-', "_")
}

/// Turns the tool calls of one session into the form that policies judge.
#[derive(Debug, Default)]
pub struct ToolMapper {
    pub native: NativeTools,
    /// The workdir's path inside the sandbox.
    pub cwd: PathBuf,
    /// Each host tool's name, and whether it touches nothing.
    pub host_tools: Vec<(String, bool)>,
    /// The configured MCP servers.
    pub servers: Vec<String>,
}

/// A tool call in the form that policies judge, and whether it is to a host tool.
pub struct MappedCall {
    pub call: Call,
    pub is_host: bool,
}

impl ToolMapper {
    pub fn map_call(&self, native: &NativeCall) -> MappedCall {
        let space = native.namespace.as_ref().filter(|space| space.starts_with("mcp__"));
        let name = space.map_or(native.name.clone(), |space| {
            format!("{}__{}", space.trim_end_matches('_'), native.name)
        });
        let (folded, text) = (fold_name(&name), native.arguments.trim());
        let kind = self.native.kind(&folded);
        let input = match native.form {
            CallForm::Function if text.is_empty() => Some(json!({})),
            CallForm::Function => strict_json::parse(text.as_bytes()).ok().filter(Value::is_object),
            CallForm::Freeform if matches!(kind, Some(NativeToolKind::Patch)) => {
                Some(json!({"patch": native.arguments}))
            }
            CallForm::Freeform | CallForm::Other => None,
        };
        let mut call = Call {
            names: vec![name],
            opaque: input.is_none().then(|| "its arguments cannot be read".into()),
            input: input.unwrap_or_else(|| json!({"input": native.arguments})),
            ..Call::default()
        };
        let declared = self.native.declared.as_deref();
        if let Some((declared, input)) =
            declared.filter(|_| kind.is_none()).zip(call.input.as_object_mut())
        {
            input.retain(|key, _| !declared.own_mcp_arguments.contains(key));
        }
        // Only the built-in agent has host tools under their own names.
        let own = self.native.of_server(HOST_SERVER, &folded).filter(|_| kind.is_none());
        let own = own.or(declared.is_none().then_some(&folded));
        if let Some((name, inert)) =
            self.host_tools.iter().find(|(name, _)| Some(&*fold_name(name)) == own)
        {
            (call.names, call.inert) = (vec![name.clone()], *inert);
            return MappedCall { call, is_host: true };
        }
        let problem = match (kind, declared) {
            (Some(kind), Some(declared)) => {
                let renamed = declared.rename(&folded, &mut call.input);
                renamed
                    .and(self.map_native(kind, &mut call))
                    .and_then(|()| declared::check(&call, &self.cwd.to_string_lossy()))
                    .err()
            }
            (Some(kind), None) => self.map_native(kind, &mut call).err(),
            (None, _) => self.map_mcp(&mut call).err(),
        };
        call.opaque = call.opaque.or(problem.map(str::to_owned));
        MappedCall { call, is_host: false }
    }

    /// A call that reads this file.
    pub fn read_of(&self, path: &Path) -> Call {
        let path = path.to_string_lossy();
        let (input, paths) = (json!({"path": path}), vec![self.relative(&path)]);
        Call { names: vec!["read".into()], input, paths, ..Call::default() }
    }

    fn map_native(&self, kind: &NativeToolKind, call: &mut Call) -> Result<(), &'static str> {
        let text = |key: &str| call.input[key].as_str().map(str::to_owned);
        match kind {
            NativeToolKind::Inert | NativeToolKind::Interface | NativeToolKind::UnknownCall(_) => {
                call.inert = true
            }
            NativeToolKind::Script | NativeToolKind::Wait => self.map_mcp(call)?,
            NativeToolKind::Plain(name) => call.names = vec![name.into()],
            NativeToolKind::Stdin if call.input["chars"].is_null() || call.input["chars"] == "" => {
                call.inert = true
            }
            NativeToolKind::Stdin | NativeToolKind::Shell(_) => {
                let command =
                    text(if let NativeToolKind::Shell(key) = kind { key } else { "chars" });
                let shell = text("shell").map(PathBuf::from);
                (call.names, call.typed) =
                    (vec!["bash".into()], matches!(kind, NativeToolKind::Stdin));
                call.input["command"] = json!(command.ok_or("it has no command")?);
                if let Some(input) = call.input.as_object_mut() {
                    input.retain(|key, _| key != "cmd" && key != "chars");
                }
                let is_shell = |path: PathBuf| {
                    ["", "/bin", "/usr/bin"].iter().any(|folder| {
                        SHELLS.iter().any(|name| path == Path::new(folder).join(name))
                    })
                };
                if !shell.is_none_or(is_shell) {
                    return Err("it names another program as its shell");
                }
            }
            NativeToolKind::Patch => {
                let patch: String = ["patch", "patchText", "input"]
                    .into_iter()
                    .filter_map(text)
                    .map(|patch| patch + "\n")
                    .collect();
                let named = |line: &str| {
                    PATCH_HEADS
                        .iter()
                        .find_map(|head| Some(line.trim().strip_prefix(head)?.trim().to_owned()))
                };
                let paths: Vec<_> = patch.lines().filter_map(named).collect();
                call.names = vec!["edit".into()];
                call.names.extend(patch.contains(PATCH_HEADS[0]).then(|| "write".into()));
                call.paths = paths.iter().map(|path| self.relative(path)).collect();
                call.input["path"] = json!(paths.first().ok_or("its patch names no file")?);
            }
            NativeToolKind::File(name) => {
                let mut paths: Vec<_> = PATH_KEYS.into_iter().filter_map(text).collect();
                paths.dedup();
                // An edit of nothing creates the file.
                let creates = ["old_string", "oldString"]
                    .into_iter()
                    .filter_map(text)
                    .any(|old| old.is_empty());
                call.names = vec![name.into()];
                call.names.extend((creates && name == "edit").then(|| "write".into()));
                call.paths = paths.iter().map(|path| self.relative(path)).collect();
                match &paths[..] {
                    [] => {}
                    [path] => call.input["path"] = json!(path),
                    _ => return Err("it names different paths"),
                }
            }
        }
        Ok(())
    }

    fn map_mcp(&self, call: &mut Call) -> Result<(), &'static str> {
        let name = &call.names[0];
        let spelled = |server: &String| {
            Some(format!("mcp__{server}__{}", self.native.of_server(server, name)?))
        };
        call.names = vec![self.servers.iter().find_map(spelled).ok_or("no such tool is known")?];
        Ok(())
    }

    /// A path from the workdir if it lies there. Links are not followed.
    pub fn relative(&self, path: &str) -> String {
        let plain = cavvy_proto::paths::lexical(&self.cwd.join(path));
        plain.strip_prefix(&self.cwd).unwrap_or(&plain).to_string_lossy().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map_call(name: &str, arguments: &str) -> Call {
        let tool_mapper = ToolMapper {
            native: crate::harness::HarnessRegistry::default().tools,
            cwd: "/w".into(),
            host_tools: vec![("look-up".into(), false)],
            servers: vec!["docs".into()],
        };
        let (namespace, name) =
            name.split_once('.').map_or((None, name), |(space, name)| (Some(space.into()), name));
        let form = if arguments.starts_with('{') { CallForm::Function } else { CallForm::Freeform };
        tool_mapper
            .map_call(&NativeCall {
                id: String::new(),
                name: name.into(),
                namespace,
                arguments: arguments.into(),
                form,
            })
            .call
    }

    #[test]
    fn each_runtimes_call_has_the_same_name() {
        for (name, arguments, names, paths) in [
            ("exec_command", r#"{"cmd":"ls","command":"decoy"}"#, "bash", ""),
            ("Bash", r#"{"command":"ls"}"#, "bash", ""),
            ("write_stdin", r#"{"chars":"ls"}"#, "bash", ""),
            ("Write", r#"{"file_path":"/w/a/../b"}"#, "write", "b"),
            ("read", r#"{"filePath":"../etc/x"}"#, "read", "/etc/x"),
            (
                "apply_patch",
                "*** Begin Patch\n  *** Add File: a\n*** Delete File: ./b",
                "edit write",
                "a b",
            ),
            ("apply_patch", r#"{"patchText":"*** Update File: a"}"#, "edit", "a"),
            ("task", "{}", "agent", ""),
            ("mcp__host.look_up", "{}", "look-up", ""),
            ("mcp__host__look-up", "{}", "look-up", ""),
            ("host_look-up", "{}", "look-up", ""),
            ("docs_find", "{}", "mcp__docs__find", ""),
            ("mcp__docs.find", "{}", "mcp__docs__find", ""),
        ] {
            let call = map_call(name, arguments);
            assert_eq!(
                (&*call.names.join(" "), &*call.paths.join(" "), call.opaque),
                (names, paths, None),
                "{name}"
            );
            assert!(names != "bash" || call.input["command"] == "ls");
        }
        assert!(map_call("write_stdin", r#"{"chars":""}"#).inert);
    }

    #[test]
    fn what_could_mean_something_else_is_opaque() {
        for (name, arguments) in [
            ("exec", "await tools.exec_command({cmd: 'ls'})"),
            ("unheard_of", "{}"),
            ("bash", r#"{"command":"ls","command":"rm x"}"#),
            ("bash", r#"{"command":["ls"]}"#),
            ("bash", r#"{"command":"ls""#),
            ("exec_command", r#"{"cmd":"ls","shell":"./bash"}"#),
            ("write", r#"{"path":"a","filePath":"b"}"#),
            ("apply_patch", "nothing"),
        ] {
            assert!(map_call(name, arguments).opaque.is_some(), "{name} {arguments}");
        }
    }
}
