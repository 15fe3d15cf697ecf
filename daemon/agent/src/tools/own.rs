//! The agent's own tools: what the model is told of them, and how their arguments are read.
//!
//! Policies judge a call by these names and arguments, so no other spelling is accepted.

use std::path::Path;

use cavvy_wire::ToolSpec;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{ToolOutput, bash, edit, file, read, search};

/// The names of the agent's own tools.
pub const TOOLS: [&str; 6] = ["bash", "read", "write", "edit", "glob", "grep"];

const PATH: &str = "An absolute path, or one relative to the working directory.";

/// An argument's name, with `?` after an optional one, its type and its description.
type Argument<'a> = (&'a str, &'a str, &'a str);

pub(super) fn describe() -> [ToolSpec; 6] {
    let timeout = format!(
        "Seconds after which the command is killed. The default is {}, and the maximum {}.",
        bash::DEFAULT_TIMEOUT.as_secs(),
        bash::MAX_TIMEOUT.as_secs()
    );
    let limit = format!("The number of lines. The default is {}.", read::DEFAULT_LINES);
    [
        tool(
            "bash",
            "Runs a command in a new bash, in the working directory, with no terminal and no input. Returns its \
             output and errors together, without the middle if they are long. `cd` and variables do not last \
             to the next call. Start a server with `&`, and send its output to a file.",
            &[("command", "string", "The command."), ("timeout?", "integer", &timeout)],
        ),
        tool(
            "read",
            "Reads a text file, or lists a folder. Each line comes after its number and a tab, which are not in the file.",
            &[
                ("path", "string", PATH),
                ("offset?", "integer", "The first line to read, from 1."),
                ("limit?", "integer", &limit),
            ],
        ),
        tool(
            "write",
            "Creates a file, with any folders above it, or replaces all of its content.",
            &[("path", "string", PATH), ("content", "string", "The whole content.")],
        ),
        tool(
            "edit",
            "Replaces text in a file. Read the file first.",
            &[
                ("path", "string", PATH),
                (
                    "old_string",
                    "string",
                    "The exact text, indentation included. It must occur once, unless replace_all is set.",
                ),
                ("new_string", "string", "The text to put in its place."),
                ("replace_all?", "boolean", "Replace every occurrence."),
            ],
        ),
        tool(
            "glob",
            "Finds files by name. It skips what git ignores.",
            &[
                (
                    "pattern",
                    "string",
                    "Such as src/**/*.{c,h}. One with no slash matches a name at any depth.",
                ),
                ("path?", "string", "The folder to search. The default is the working directory."),
            ],
        ),
        tool(
            "grep",
            "Finds the lines that match a regular expression, as PATH:LINE:TEXT. It skips binary files and what git ignores.",
            &[
                ("pattern", "string", "In ripgrep's syntax. Begin it with (?i) to ignore case."),
                (
                    "path?",
                    "string",
                    "The file or folder to search. The default is the working directory.",
                ),
                ("include?", "string", "A glob for the files to search, such as *.{ts,tsx}."),
            ],
        ),
    ]
}

fn tool(name: &str, description: &str, arguments: &[Argument<'_>]) -> ToolSpec {
    let properties = arguments.iter().map(|(name, kind, description)| {
        (name.trim_end_matches('?'), json!({"type": kind, "description": description}))
    });
    let required = arguments.iter().map(|(name, ..)| *name).filter(|name| !name.ends_with('?'));
    let schema = json!({"type": "object", "properties": Value::from_iter(properties), "required": Value::from_iter(required)});
    ToolSpec { name: name.into(), description: description.into(), input_schema: schema }
}

pub(super) async fn run(name: &str, input: Value, workdir: &Path) -> ToolOutput {
    let outcome = async {
        let output = match name {
            "bash" => return bash::run(parse(input)?, workdir).await,
            "read" => read::run(parse(input)?, workdir),
            "write" => file::write(parse(input)?, workdir),
            "edit" => edit::run(parse(input)?, workdir),
            "glob" => search::glob(parse(input)?, workdir),
            "grep" => search::grep(parse(input)?, workdir),
            _ => Err(format!("There is no tool named {name:?}.")),
        };
        output.map(ToolOutput::success)
    };
    outcome.await.unwrap_or_else(ToolOutput::failure)
}

fn parse<T: DeserializeOwned>(mut input: Value) -> Result<T, String> {
    // Taken as it stands, this would make a folder named `~` in the workdir.
    if input["path"].as_str().is_some_and(|path| path.split('/').next() == Some("~")) {
        return Err("`~` is not expanded in a path. Give the whole path.".into());
    }
    // Small models quote numbers and truth values.
    for name in ["timeout", "offset", "limit", "replace_all"] {
        if let Some(value) = input.get_mut(name)
            && let Some(bare) = value.as_str().and_then(|text| serde_json::from_str(text).ok())
        {
            *value = bare;
        }
    }
    serde_json::from_value(input).map_err(|error| format!("The arguments are wrong: {error}."))
}
