//! The calls of an agent with a descriptor, which spells and reads them in its own way.

use std::collections::BTreeMap;

use cavvy_policy::Call;
use cavvy_wire::{NativeCall, strict_json};
use serde_json::{Value, json};

use super::{PATH_KEYS, SHELLS, ToolMapper, fold_name};

/// How a descriptor says that its agent spells calls.
#[derive(Debug)]
pub(in crate::harness) struct DeclaredTools {
    /// For each tool, our names for its arguments. An empty one leaves the argument out.
    pub arguments: BTreeMap<String, BTreeMap<String, String>>,
    /// The tools that look elsewhere for a relative path that does not exist.
    pub searches_paths: Vec<String>,
    pub mcp_prefix: Option<String>,
    pub own_mcp_arguments: Vec<String>,
}

impl DeclaredTools {
    pub(super) fn rename(&self, tool: &str, input: &mut Value) -> Result<(), &'static str> {
        let Some((names, input)) = self.arguments.get(tool).zip(input.as_object_mut()) else {
            return Ok(());
        };
        // The agent would ignore an argument under our name, and a policy would believe it.
        if names.values().any(|ours| input.contains_key(ours) && !names.contains_key(ours)) {
            return Err("it has an argument that the tool lacks");
        }
        let values =
            names.iter().filter_map(|(own, ours)| Some((ours.clone(), input.remove(own)?)));
        let values: Vec<_> = values.filter(|(ours, _)| !ours.is_empty()).collect();
        input.extend(values);
        Ok(())
    }
}

impl ToolMapper {
    /// Leaves a tool that would search for a path only the file that the policies see.
    pub fn make_absolute(&self, call: &mut NativeCall) {
        let Some(declared) = &self.native.declared else { return };
        let tool = fold_name(&call.name);
        let input = strict_json::parse(call.arguments.as_bytes()).ok();
        let Some(Value::Object(mut input)) =
            input.filter(|_| declared.searches_paths.contains(&tool))
        else {
            return;
        };
        for (key, value) in &mut input {
            let ours =
                declared.arguments.get(&tool).and_then(|names| names.get(key)).unwrap_or(key);
            if let Some(path) = value.as_str().filter(|_| PATH_KEYS.contains(&&**ours)) {
                *value = json!(self.cwd.join(path).to_string_lossy());
            }
        }
        call.arguments = Value::from(input).to_string();
    }
}

/// Refuses a call that the agent may take for something else than the policies do.
pub(super) fn check(call: &Call, cwd: &str) -> Result<(), &'static str> {
    match (&*call.names[0], &call.input["path"]) {
        ("bash", _) if is_unwrapped(call.input["command"].as_str().unwrap_or_default()) => {
            Err("the agent may take its shell off it, and run the rest in another way")
        }
        ("read" | "write" | "edit", Value::Null) => Err("it names no path"),
        ("read" | "write" | "edit" | "glob" | "grep", Value::String(path)) => {
            let own = path.strip_prefix(cwd).filter(|rest| rest.starts_with('/')).unwrap_or(path);
            if is_odd(own) { Err("the agent may take its path for another") } else { Ok(()) }
        }
        ("read" | "write" | "edit" | "glob" | "grep", path) if !path.is_null() => {
            Err("its path is no text")
        }
        _ => Ok(()),
    }
}

/// Agents drop a leading `@`, expand `~`, and undo the escapes of a shell or a URL.
fn is_odd(path: &str) -> bool {
    let is_special =
        |c: char| "\\%".contains(c) || c.is_control() || (c.is_whitespace() && c != ' ');
    path.starts_with(['@', '~'])
        || path.starts_with("file:")
        || path.trim() != path
        || path.contains(is_special)
}

/// Gemini CLI runs all that follows `bash -c`, without its outer quotes. That is what a shell would
/// do only for one plainly quoted word.
fn is_unwrapped(line: &str) -> bool {
    let line = line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    let Some((program, rest)) = line.split_once(char::is_whitespace) else { return false };
    let name =
        program.trim_matches(['"', '\'']).rsplit('/').next().unwrap_or_default().to_lowercase();
    if ["cmd", "powershell", "pwsh"].contains(&name.trim_end_matches(".exe")) {
        return true;
    }
    let (option, script) = rest.trim_start().split_once(char::is_whitespace).unwrap_or_default();
    if !(SHELLS.contains(&&*name) && option.eq_ignore_ascii_case("-c")) {
        return false;
    }
    let inside = |quote| script.trim_start().strip_prefix(quote)?.strip_suffix(quote);
    let plain = inside('\'').filter(|it| !it.contains('\''));
    let plain = plain.or(inside('"').filter(|it| !it.contains(['"', '\\'])));
    option == "-C" || plain.is_none_or(is_unwrapped)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_around_a_line_is_doubted_unless_its_script_is_one_plain_word() {
        for line in [
            "bash -c git init",
            "/bin/sh -c 'a' ; 'b'",
            "sh -c \"sh -c git init\"",
            "BASH -C 'a'",
            "pwsh -Command a",
        ] {
            assert!(is_unwrapped(line), "{line}");
        }
        for line in
            ["bash -c 'git init'", "sh -c \"make all\"", "bash script.sh", "git -c a=b init"]
        {
            assert!(!is_unwrapped(line), "{line}");
        }
    }
}
