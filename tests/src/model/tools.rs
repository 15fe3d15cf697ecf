//! Turns "run this" and "write that" into a call to a tool that the request offers.

use serde_json::{Value, json};

use super::Request;
use super::wire::Block;

/// How long codex waits for a command before it lets the model go on. This is its maximum.
const CODEX_YIELD_MS: u64 = 30_000;

const SHELLS: [&str; 4] = ["bash", "Bash", "run_shell_command", "shell"];

pub(super) fn shell(request: &Request, command: &str) -> Result<Block, String> {
    let offered = request.tool_names();
    let codex = json!({"cmd": command, "yield_time_ms": CODEX_YIELD_MS});
    if offered.contains(&"exec_command") {
        Ok(function("exec_command", codex))
    } else if offered.contains(&"exec") {
        Ok(freeform(request, "exec", format!("text(await tools.exec_command({codex}))")))
    } else if let Some(name) = SHELLS.into_iter().find(|name| offered.contains(name)) {
        Ok(function(name, json!({"command": command})))
    } else {
        Err(format!("the script needs a shell, but the request offers only {offered:?}"))
    }
}

pub(super) fn write(request: &Request, path: &str, content: &str) -> Result<Block, String> {
    let tools = request.tools();
    let offered = |name: &str| tools.iter().find(|tool| tool["name"] == name);
    if let Some(tool) = offered("write") {
        let key = if schema(tool)["properties"]["path"].is_null() { "filePath" } else { "path" };
        return Ok(function("write", json!({key: path, "content": content})));
    }
    if let Some(name) = ["Write", "write_file"].into_iter().find(|name| offered(name).is_some()) {
        return Ok(function(name, json!({"file_path": path, "content": content})));
    }
    // A patch can only make a file that ends in a newline.
    if let Some(tool) = offered("apply_patch").filter(|_| content.ends_with('\n')) {
        let lines: String = content.split_inclusive('\n').flat_map(|line| ["+", line]).collect();
        let patch = format!("*** Begin Patch\n*** Add File: {path}\n{lines}*** End Patch\n");
        return Ok(if schema(tool)["properties"]["patchText"].is_null() {
            freeform(request, "apply_patch", patch)
        } else {
            function("apply_patch", json!({"patchText": patch}))
        });
    }
    shell(request, &format!("printf %s {} > {}", quote(content), quote(path)))
}

/// Makes text one word of a shell command.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

fn function(name: &str, input: Value) -> Block {
    Block::Call { name: name.to_owned(), namespace: None, input }
}

fn schema(tool: &Value) -> &Value {
    tool.get("parameters").or(tool.get("parametersJsonSchema")).unwrap_or(&tool["input_schema"])
}

/// A call to a tool that takes text, or to a function that stands for one by its only argument.
fn freeform(request: &Request, name: &'static str, input: String) -> Block {
    let tool = request.tools().into_iter().find(|tool| tool["name"] == name);
    if let Some(argument) = tool.and_then(|tool| schema(tool)["required"][0].as_str()) {
        return function(name, json!({argument: input}));
    }
    Block::CustomCall { name, input }
}
