//! What a model's tool call means, in names that are the same on every harness.
//!
//! One table serves all runtimes, and ignores case, because a runtime may accept another's name
//! for a tool: opencode runs `Bash` as `bash`.

use std::path::{Component, Path, PathBuf};

use cavvy_policy::Call;
use cavvy_wire::{CallForm, NativeCall, strict_json};
use serde_json::{Value, json};

use super::HOST_PREFIX;

#[derive(Clone, Copy)]
enum Kind {
    /// With the argument that holds the command.
    Shell(&'static str),
    /// Input for a command that is running.
    Typing,
    Patch,
    File(&'static str),
    Plain(&'static str),
    /// It touches nothing.
    Inert,
}

const TOOLS: [(&str, Kind); 23] = [
    ("bash", Kind::Shell("command")),
    ("exec_command", Kind::Shell("cmd")),
    ("write_stdin", Kind::Typing),
    ("apply_patch", Kind::Patch),
    ("read", Kind::File("read")),
    ("view_image", Kind::File("read")),
    ("write", Kind::File("write")),
    ("edit", Kind::File("edit")),
    ("glob", Kind::File("glob")),
    ("grep", Kind::File("grep")),
    ("agent", Kind::Plain("agent")),
    ("task", Kind::Plain("agent")),
    ("web", Kind::Plain("web")),
    ("websearch", Kind::Plain("web")),
    ("webfetch", Kind::Plain("web")),
    ("read_mcp_resource", Kind::Plain("read_mcp_resource")),
    ("todowrite", Kind::Inert),
    ("update_plan", Kind::Inert),
    ("list_agent_models", Kind::Inert),
    ("request_user_input", Kind::Inert),
    ("list_mcp_resources", Kind::Inert),
    ("list_mcp_resource_templates", Kind::Inert),
    ("invalid", Kind::Inert),
];

const PATH_KEYS: [&str; 3] = ["path", "file_path", "filePath"];
const PATCH_HEADS: [&str; 4] =
    ["*** Add File:", "*** Update File:", "*** Delete File:", "*** Move to:"];
const SHELLS: [&str; 4] = ["sh", "bash", "dash", "zsh"];

#[derive(Debug, Default)]
pub struct Vocabulary {
    /// The workdir's path inside the sandbox.
    pub cwd: PathBuf,
    /// Each host tool's name, and whether it touches nothing.
    pub host_tools: Vec<(String, bool)>,
    /// The configured MCP servers.
    pub servers: Vec<String>,
}

pub struct Understood {
    pub call: Call,
    pub is_host: bool,
}

impl Vocabulary {
    /// Names that fold alike may be the same to a runtime.
    pub fn fold(name: &str) -> String {
        name.to_lowercase().replace('-', "_")
    }

    /// Whether a host tool of this name could be taken for another tool.
    pub fn reserves(name: &str) -> bool {
        let name = Self::fold(name);
        Self::is_native(&name)
            || name == "exec"
            || ["host_", "mcp__", "cavvy_"].iter().any(|prefix| name.starts_with(prefix))
    }

    /// Whether a runtime has a tool of this name.
    pub fn is_native(name: &str) -> bool {
        TOOLS.iter().any(|(native, _)| native.eq_ignore_ascii_case(name))
    }

    pub fn understand(&self, native: &NativeCall) -> Understood {
        let space = native.namespace.as_ref().filter(|space| space.starts_with("mcp__"));
        let name = space.map_or(native.name.clone(), |space| {
            format!("{}__{}", space.trim_end_matches('_'), native.name)
        });
        let (folded, text) = (Self::fold(&name), native.arguments.trim());
        let input = match native.form {
            CallForm::Function if text.is_empty() => Some(json!({})),
            CallForm::Function => strict_json::parse(text.as_bytes()).ok().filter(Value::is_object),
            CallForm::Freeform if folded == "apply_patch" => {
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
        let own =
            folded.strip_prefix(HOST_PREFIX).or(folded.strip_prefix("host_")).unwrap_or(&folded);
        if let Some((name, inert)) =
            self.host_tools.iter().find(|(name, _)| Self::fold(name) == own)
        {
            (call.names, call.inert) = (vec![name.clone()], *inert);
            return Understood { call, is_host: true };
        }
        let problem = match TOOLS.iter().find(|(known, _)| *known == folded) {
            Some((_, kind)) => self.explain(*kind, &mut call).err(),
            None => self.of_server(&mut call).err(),
        };
        call.opaque = call.opaque.or(problem.map(str::to_owned));
        Understood { call, is_host: false }
    }

    fn explain(&self, kind: Kind, call: &mut Call) -> Result<(), &'static str> {
        let text = |key: &str| call.input[key].as_str().map(str::to_owned);
        match kind {
            Kind::Inert => call.inert = true,
            Kind::Plain(name) => call.names = vec![name.into()],
            Kind::Typing if call.input["chars"].is_null() || call.input["chars"] == "" => {
                call.inert = true
            }
            Kind::Typing | Kind::Shell(_) => {
                let command = text(if let Kind::Shell(key) = kind { key } else { "chars" });
                let shell = text("shell").map(PathBuf::from);
                (call.names, call.typed) = (vec!["bash".into()], matches!(kind, Kind::Typing));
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
            Kind::Patch => {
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
            Kind::File(name) => {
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

    fn of_server(&self, call: &mut Call) -> Result<(), &'static str> {
        let name = &call.names[0];
        let spelled = |server: &String| {
            let is_prefix = |prefix: &String| Self::fold(name).starts_with(&Self::fold(prefix));
            let prefix =
                [format!("mcp__{server}__"), format!("{server}_")].into_iter().find(is_prefix)?;
            Some(format!("mcp__{server}__{}", name.get(prefix.len()..)?))
        };
        call.names = vec![self.servers.iter().find_map(spelled).ok_or("no such tool is known")?];
        Ok(())
    }

    /// A path from the workdir if it lies there. Links are not followed.
    pub fn relative(&self, path: &str) -> String {
        let mut plain = PathBuf::new();
        for part in self.cwd.join(path).components() {
            match part {
                Component::ParentDir => drop(plain.pop()),
                part => plain.push(part),
            }
        }
        plain.strip_prefix(&self.cwd).unwrap_or(&plain).to_string_lossy().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn understand(name: &str, arguments: &str) -> Call {
        let vocabulary = Vocabulary {
            cwd: "/w".into(),
            host_tools: vec![("look-up".into(), false)],
            servers: vec!["docs".into()],
        };
        let (namespace, name) =
            name.split_once('.').map_or((None, name), |(space, name)| (Some(space.into()), name));
        let form = if arguments.starts_with('{') { CallForm::Function } else { CallForm::Freeform };
        vocabulary
            .understand(&NativeCall {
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
            let call = understand(name, arguments);
            assert_eq!(
                (&*call.names.join(" "), &*call.paths.join(" "), call.opaque),
                (names, paths, None),
                "{name}"
            );
            assert!(names != "bash" || call.input["command"] == "ls");
        }
        assert!(understand("write_stdin", r#"{"chars":""}"#).inert);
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
            assert!(understand(name, arguments).opaque.is_some(), "{name} {arguments}");
        }
    }
}
